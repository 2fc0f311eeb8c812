"""The Aalen-Johansen estimator against R, autograd's jackknife, and a known incidence."""

import math
import pickle

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from torch.testing import assert_close

from survext import AalenJohansenEstimator, KaplanMeierEstimator
from tests.support.r_oracle import R_COMPETING_RISKS, load_outcomes, to_float64


def fit_estimator(*args, **kwargs):
    estimator = AalenJohansenEstimator()
    estimator(*args, **kwargs)
    return estimator


def compute_states_by_loop(weight, event, time, start, cause_count):
    """Returns (distinct times, 1 + C): survival and then the incidences."""
    state, states = torch.eye(1 + cause_count, dtype=torch.float64)[0], []
    for point in time.unique():
        at_risk = (weight * ((start < point) & (point <= time))).sum().clamp_min(1e-300)
        is_event = (time == point) & (event == torch.arange(1, 1 + cause_count)[:, None])
        flow = state[0] * (weight * is_event).sum(1) / at_risk
        state = state + torch.cat([-flow.sum()[None], flow])
        states.append(state)
    return torch.stack(states)


@pytest.mark.parametrize("name", R_COMPETING_RISKS)
def test_estimates_and_standard_errors_match_r(name, device):
    dataset = R_COMPETING_RISKS[name]
    outcomes = {key: value.to(device) for key, value in load_outcomes(dataset).items()}
    outcomes.pop("strata", None)
    estimator, times = fit_estimator(**outcomes), to_float64(dataset["times"]).to(device)
    actual = {
        "incidence": estimator.predict(times),
        "incidence_se": estimator.standard_error(times),
        "survival": estimator.predict_survival(times),
        "survival_se": estimator.survival_se[
            torch.bucketize(times, estimator.time, right=True) - 1
        ],
    }
    for key, expected in dataset["aalen_johansen"].items():
        assert_close(actual[key].cpu(), to_float64(expected), rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("has_start", [False, True])
@pytest.mark.parametrize("has_weight", [False, True])
@pytest.mark.parametrize("row_count", [1, 2, 5, 9, 60])
def test_variance_is_the_sum_of_squared_weight_derivatives(has_start, has_weight, row_count):
    """Small samples with `start` have empty risk sets, and risk sets in which every row fails."""
    for _ in range(4):
        event, time = torch.randint(4, (row_count,)), torch.randint(1, 9, (row_count,)).double()
        start = time - torch.randint(1, 4, (row_count,)) if has_start else None
        weight = torch.rand(row_count, dtype=torch.float64) + 0.1 if has_weight else None
        estimator = fit_estimator(event, time, start=start, weight=weight, cause_count=3)
        weight = torch.ones_like(time) if weight is None else weight
        arguments = event, time, -1 if start is None else start, 3
        expected = compute_states_by_loop(weight, *arguments)
        jacobian = torch.func.jacrev(compute_states_by_loop)(weight, *arguments)
        states = torch.cat([estimator.survival[:, None], estimator.incidence], 1)
        errors = torch.cat([estimator.survival_se[:, None], estimator.incidence_se], 1)
        assert_close(states, expected, rtol=0, atol=1e-13)
        assert_close(states.sum(1), torch.ones_like(estimator.time), rtol=0, atol=1e-13)
        assert_close(errors.square(), (jacobian * weight).square().sum(-1), rtol=0, atol=1e-13)


@pytest.mark.parametrize("method", ["log", "log-log", "plain"])
def test_intervals_cover_the_true_incidence(method):
    """The hazards are 0.3 and 0.7. Times are rounded up to quarters, and entry is delayed."""
    expected, covered = torch.tensor([0.3, 0.7]) * -math.expm1(-1), []
    for _ in range(300):
        failure, censoring = (4 * torch.empty(2, 400).exponential_()).ceil() / 4
        event = (1 + (torch.rand(400) < 0.7)) * (failure <= 2 * censoring)
        time, start = failure.minimum(2 * censoring), torch.randint(3, (400,)) / 4
        observed = start < time
        estimator = fit_estimator(event[observed], time[observed], start=start[observed])
        lower, upper = estimator.confidence_interval(1, method=method)
        covered.append((lower <= expected) & (expected <= upper))
    assert 0.925 <= torch.stack(covered).float().mean() <= 0.975


def test_interval_formulas_and_shapes():
    estimator = fit_estimator([1, 2, 0, 1, 1], [1.0, 2, 3, 4, 5])
    estimate, error = 0.2, math.sqrt(0.2 * 0.8 / 5)
    margin = 1.6448536269514722 * error * to_float64([-1, 1])
    expected = {
        "plain": (estimate + margin).clamp_min(0),
        "log": estimate * (margin / estimate).exp(),
        "log-log": estimate ** (margin / estimate / math.log(estimate)).exp(),
    }
    for method, limits in expected.items():
        actual = estimator.confidence_interval([[0.5, 1]], alpha=0.1, method=method)
        assert actual.shape == (2, 1, 2, 2)
        assert_close(actual[:, 0, 1, 0], limits)
        assert not actual[:, 0, 0].any() and not actual[:, 0, 1, 1].any()
    with pytest.raises(ValueError, match="alpha must be between 0 and 1"):
        estimator.confidence_interval(1, alpha=95)


def test_one_cause_is_the_complement_of_kaplan_meier():
    event, time = torch.rand(200) < 0.6, torch.randint(30, (200,))
    kaplan_meier = KaplanMeierEstimator()
    kaplan_meier(event, time)
    assert_close(fit_estimator(event, time).incidence, 1 - kaplan_meier.km_est[:, None])


def test_masked_rows_and_column_types_do_not_change_the_estimate():
    expected = fit_estimator(torch.tensor([1, 2, 0]), to_float64([1, 2, 3]))
    actual = fit_estimator(
        np.array([0, 7.5, 2, 1]), [3, math.nan, 2, 1], weight=np.array([1, 0, 1, 1], np.int8)
    )
    actual = pickle.loads(pickle.dumps(actual))
    assert_close(actual.incidence, expected.incidence)
    assert_close(actual.incidence_se, expected.incidence_se)


@pytest.mark.parametrize("row_count", [0, 3])
def test_sample_without_events_has_zero_incidence(row_count):
    estimator = fit_estimator(torch.zeros(row_count), torch.ones(row_count), cause_count=2)
    assert estimator.predict([5]).tolist() == estimator.standard_error([5]).tolist() == [[0, 0]]
    assert estimator.predict_survival(5) == 1


@pytest.mark.parametrize("code", [3, -1, 1.5, math.nan, math.inf])
def test_invalid_code_raises_or_gives_nan(code):
    with pytest.raises(ValueError, match=r"event is .* in row 1, but must be 0 .* from 1 to 2"):
        fit_estimator([1, code], [1, 2], cause_count=2)
    estimator = fit_estimator([1, code], [1, 2], cause_count=2, checks=False)
    assert estimator.predict([1]).isnan().tolist() == [[True, True]]


def test_predict_before_the_call_raises():
    with pytest.raises(ValueError, match="no estimate yet"):
        AalenJohansenEstimator().predict(1)


def test_plot_draws_curves_with_bands_or_stacked_areas():
    estimator = fit_estimator([1, 2, 0, 1], [1, 2, 3, 4])
    curves, areas = Figure().subplots(2)
    estimator.plot_incidence(curves, ["Death", "Transplant"])
    assert [line.get_label() for line in curves.lines] == ["Death", "Transplant"]
    assert curves.lines[0].get_ydata().tolist() == [0, 0.25, 0.25, 0.25, 0.75]
    assert len(curves.collections) == 2
    estimator.plot_incidence(areas, stacked=True)
    assert [area.get_paths()[0].vertices[:, 1].max() for area in areas.collections] == [0.75, 1]
    with pytest.raises(ValueError, match="labels must name 2 causes"):
        estimator.plot_incidence(curves, ["Death"])
