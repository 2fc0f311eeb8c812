"""Baselines, cumulative incidence and event-free survival under competing risks."""

import io
import math

import pytest
import torch
from torch.testing import assert_close

import survext
from survext.loss.competing_risks import (
    baseline_cumulative_incidence_function,
    baseline_fine_gray_function,
    cumulative_incidence_function,
    fine_gray_incidence_function,
    path_cumulative_incidence,
    survival_function,
)
from tests.support.backends import move_to_device
from tests.support.competing_risks import (
    append_isolated_rows,
    compute_incidence_by_loop,
    make_cause_labels,
    simulate_delayed_entry,
)
from tests.support.r_oracle import R_COMPETING_RISKS, load_outcomes, to_float64

NEW_TIME = to_float64([7, 0, 2.5, 99, 4, 7])


def make_log_hz(*shape):
    return torch.randn(shape, dtype=torch.float64)


def make_baseline(options=(), row_count=90):
    labels = make_cause_labels(row_count, options, time_count=12)
    return baseline_cumulative_incidence_function(make_log_hz(row_count, 3), **labels)


def predict_incidence(baseline, log_hz, *args, **kwargs):
    """Returns the incidences, after asserting that they and the survival add up to 1."""
    incidence = cumulative_incidence_function(baseline, log_hz, *args, **kwargs)
    total = incidence.sum(-1) + survival_function(baseline, log_hz, *args, **kwargs)
    tolerance = 1e-12 if log_hz.dtype == torch.float64 else 5e-7
    assert_close(total, torch.ones_like(total), rtol=0, atol=tolerance)
    return incidence


@pytest.mark.parametrize("name", R_COMPETING_RISKS)
def test_predictions_match_r(native_backend, name):
    dataset, device = R_COMPETING_RISKS[name], native_backend.device
    labels = move_to_device(load_outcomes(dataset), device)
    x, new_x = (to_float64(dataset[key]).to(device) for key in ("x", "new_x"))
    arguments = dataset["times"], dataset["new_strata"]

    def assert_matches(actual, expected):
        assert_close(actual.cpu(), to_float64(expected), rtol=1e-9, atol=1e-12)

    coef = x.new_tensor([fit["breslow"]["coef"] for fit in dataset["cause_specific"]]).T
    baseline = baseline_cumulative_incidence_function(x @ coef, **labels, ties_method="breslow")
    expected = dataset["prediction"]
    assert_matches(predict_incidence(baseline, new_x @ coef, *arguments), expected["incidence"])
    assert_matches(survival_function(baseline, new_x @ coef, *arguments), expected["survival"])
    for index, fits in enumerate(dataset["fine_gray"]):
        for method in ("efron", "breslow"):
            coef = x.new_tensor(fits[method]["coef"])
            baseline = baseline_fine_gray_function(
                x @ coef, **labels, cause=index + 1, ties_method=method
            )
            incidence = fine_gray_incidence_function(baseline, new_x @ coef, *arguments)
            assert_matches(incidence, fits[method]["incidence"])


@pytest.mark.parametrize("eval_time", [None, to_float64([2, 5, 9])], ids=["vector", "grid"])
def test_baseline_holds_the_cox_baseline_of_each_cause(eval_time):
    labels = make_cause_labels(80, ("start", "strata", "weight"), time_count=12)
    log_hz = make_log_hz(80, 3) if eval_time is None else make_log_hz(80, 3, 3)
    baseline = baseline_cumulative_incidence_function(log_hz, **labels, eval_time=eval_time)
    for index in range(3):
        cause_labels = {**labels, "event": labels["event"] == index + 1, "eval_time": eval_time}
        expected = survext.baseline_survival_function(log_hz[..., index], **cause_labels)
        assert baseline.keys() == expected.keys()
        for stratum, stored in baseline.items():
            hazard = expected[stratum]["log_cumulative_hazard"].exp()
            assert_close(stored["time"], expected[stratum]["time"])
            assert_close(stored["baseline_cumulative_hazard"][:, index], hazard)
            assert_close(stored["baseline_hazard"][:, index].cumsum(0), hazard)
    for stratum, stored in baseline.items():
        at_zero = predict_incidence(baseline, 0 * make_log_hz(1, 3), stored["time"], [stratum])[0]
        assert_close(stored["baseline_cif"], at_zero)
        assert_close(stored["baseline_survival"], 1 - at_zero.sum(1))


@pytest.mark.parametrize("given", [None, 3, [0, 4, 4.5, 20]], ids=str)
@pytest.mark.parametrize("eval_time", [None, [2, 5, 8.5]], ids=["vector", "grid"])
def test_incidence_matches_loop(eval_time, given):
    baseline, strata = make_baseline(("strata",)), [8, -2, 8, 3]
    log_hz = make_log_hz(4, 3) if eval_time is None else make_log_hz(4, 3, 3)
    actual = predict_incidence(baseline, log_hz, NEW_TIME, strata, given, eval_time)
    for row, begin in enumerate(torch.tensor(given or -1).expand(4)):

        def get_log_hz(time, values=log_hz[row], begin=begin):
            if time <= begin:
                return None
            return values if eval_time is None else values[(time >= 5) + (time >= 8.5)]

        expected = compute_incidence_by_loop(baseline[strata[row]], get_log_hz, NEW_TIME)
        assert_close(actual[row], expected, rtol=1e-11, atol=1e-14)


@pytest.mark.parametrize("has_strata", [False, True])
def test_path_incidence_matches_loop(has_strata):
    """Subject "b" enters late and has a gap, and "a" changes stratum and has an empty row."""
    baseline = make_baseline(("strata",) if has_strata else ())
    ids, start, stop = list("babaac"), [6, 3, 1, 0, 3, 0], [8, 5, 4, 3, 3, 2]
    strata, log_hz = [3, 8, 3, -2, 3, 8], make_log_hz(6, 3)
    log_hz[4] = math.nan
    actual = path_cumulative_incidence(
        baseline, log_hz, ids, start, stop, NEW_TIME, strata if has_strata else None
    )
    for subject, rows in enumerate([[3, 1], [2, 0], [5]]):
        expected = torch.zeros(len(NEW_TIME), 3, dtype=torch.float64)
        for row in rows:
            end = math.inf if row == rows[-1] else stop[row]
            conditional = compute_incidence_by_loop(
                baseline[strata[row]] if has_strata else baseline,
                lambda time, row=row, end=end: log_hz[row] if start[row] < time <= end else None,
                NEW_TIME,
            )
            expected += (1 - expected.sum(1, keepdim=True)) * conditional
        assert_close(actual[subject], expected, rtol=1e-11, atol=1e-14)


def test_many_blocks_of_constant_paths_match_fixed_covariates():
    labels, log_hz = make_cause_labels(900, ("strata",)), make_log_hz(900, 3).float()
    baseline = baseline_cumulative_incidence_function(log_hz, **labels)
    row, new_time = torch.randperm(1800), [100, 850]
    subject, start = row // 2, row % 2 * 300
    actual = path_cumulative_incidence(
        baseline, log_hz[subject], subject, start, start + 300, new_time, labels["strata"][subject]
    )
    assert_close(actual, predict_incidence(baseline, log_hz, new_time, labels["strata"]))


@pytest.mark.parametrize("shift", [-50, 50, -2000, 2000])
def test_constant_in_log_hz_does_not_change_predictions(shift):
    labels, log_hz = make_cause_labels(60, time_count=12), (torch.randn(60, 3) * 64).round() / 64

    def predict(log_hz):
        baseline = baseline_cumulative_incidence_function(log_hz, **labels)
        fine_gray = baseline_fine_gray_function(log_hz[:, 0], **labels)
        return (
            predict_incidence(baseline, log_hz, NEW_TIME),
            fine_gray_incidence_function(fine_gray, log_hz[:, 0], NEW_TIME),
        )

    assert_close(predict(log_hz + torch.tensor([shift, -shift, 0])), predict(log_hz))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
def test_extreme_hazards_give_increasing_probabilities(dtype):
    extremes = torch.tensor([-math.inf, -800, -30, 0, 30, 800, math.inf])
    log_hz = torch.cartesian_prod(extremes, extremes, extremes).to(dtype)
    incidence = predict_incidence(make_baseline(), log_hz, torch.arange(14))
    assert incidence.min() == 0 and incidence.max() <= 1 and (incidence.diff(dim=1) >= 0).all()


@pytest.mark.parametrize("shift", [150, 400, 800, 1e6])
def test_huge_hazards_divide_the_first_jump_in_their_ratio(shift):
    event, time = torch.tensor([1, 2, 0]), torch.tensor([1, 1, 2])
    baseline = baseline_cumulative_incidence_function(torch.zeros(3, 2), event, time)
    log_hz = (to_float64([[0, -2]]) + shift).requires_grad_()
    incidence, expected = predict_incidence(baseline, log_hz, [2])[:, 0], log_hz.softmax(1)
    assert_close(incidence, expected)
    assert_close(*(torch.autograd.grad(value[0, 0], log_hz) for value in (incidence, expected)))


def test_both_models_recover_a_known_incidence():
    """Constant hazards in two groups, with times rounded up to tenths and with delayed entry."""
    group = torch.arange(40_000) % 2
    rates = to_float64([[0.2, 0.6], [0.5, 0.3]])
    failure = torch.empty(40_000).exponential_() / 0.8
    cause = 1 + (torch.rand(40_000) > rates[group, 0] / 0.8)
    failure, censoring = (10 * failure).ceil(), torch.randint(1, 40, (40_000,))
    labels = {"event": cause * (failure <= censoring), "time": failure.minimum(censoring)}
    labels["start"] = torch.randint(-5, 8, (40_000,)).clamp_min(0)
    observed = labels["start"] < labels["time"]
    labels, group = {key: value[observed] for key, value in labels.items()}, group[observed]
    expected = rates / 0.8 * -math.expm1(-0.8 * 2)

    baseline = baseline_cumulative_incidence_function(rates.log()[group], **labels)
    assert_close(predict_incidence(baseline, rates.log(), [20])[:, 0], expected, rtol=0, atol=0.01)
    baseline = baseline_fine_gray_function(torch.zeros(len(group)), **labels, strata=group)
    actual = fine_gray_incidence_function(baseline, to_float64([0, 0]), [20], [0, 1])
    assert_close(actual[:, 0], expected[:, 0], rtol=0, atol=0.012)


def test_predictions_are_differentiable_through_the_baselines():
    labels = make_cause_labels(12, time_count=5)

    def predict(log_hz):
        baseline = baseline_cumulative_incidence_function(log_hz, **labels)
        fine_gray = baseline_fine_gray_function(log_hz[:, 0], **labels)
        return (
            cumulative_incidence_function(baseline, log_hz, [2, 5], given=1),
            survival_function(baseline, log_hz, [2, 5]),
            path_cumulative_incidence(baseline, log_hz[:2], [0, 0], [0, 3], [2, 4], [2, 5]),
            fine_gray_incidence_function(fine_gray, log_hz[:, 0], [2, 5]),
        )

    assert torch.autograd.gradcheck(predict, make_log_hz(12, 3).requires_grad_(), fast_mode=True)


@pytest.mark.parametrize("training_count", [0, 4])
@pytest.mark.parametrize(("row_count", "time_count"), [(0, 2), (2, 0), (2, 2)])
def test_empty_inputs_and_baselines_without_events(training_count, row_count, time_count):
    training = (
        torch.zeros(training_count, 2),
        torch.zeros(training_count),
        torch.ones(training_count),
    )
    log_hz, times, row = torch.zeros(row_count, 2), torch.ones(time_count), torch.arange(row_count)
    baseline = baseline_cumulative_incidence_function(*training)
    expected = torch.zeros(row_count, time_count, 2)
    assert_close(predict_incidence(baseline, log_hz, times), expected)
    assert_close(path_cumulative_incidence(baseline, log_hz, row, row, row + 1, times), expected)
    baseline = baseline_fine_gray_function(training[0][:, 0], *training[1:])
    assert_close(fine_gray_incidence_function(baseline, log_hz[:, 0], times), expected[..., 0])


def test_baseline_loads_with_weights_only():
    baseline, buffer, log_hz = make_baseline(("strata",)), io.BytesIO(), make_log_hz(1, 3)
    torch.save(baseline, buffer)
    loaded = torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
    assert_close(*(predict_incidence(each, log_hz, NEW_TIME, [3]) for each in (loaded, baseline)))


def test_invalid_arguments_are_named():
    labels, log_hz = make_cause_labels(30, time_count=5), make_log_hz(30, 3)
    baseline = baseline_cumulative_incidence_function(log_hz, **labels)
    fine_gray = baseline_fine_gray_function(log_hz[:, 0], **labels)
    cox = survext.baseline_survival_function(log_hz[:, 0], labels["event"] > 0, labels["time"])
    for other in (fine_gray, cox):
        with pytest.raises(TypeError, match="result of baseline_cumulative_incidence_function"):
            cumulative_incidence_function(other, log_hz, [1])
    for other in (baseline, cox):
        with pytest.raises(TypeError, match="result of baseline_fine_gray_function"):
            fine_gray_incidence_function(other, log_hz[:, 0], [1])
    with pytest.raises(TypeError, match=r"survext\.loss\.competing_risks"):
        survext.survival_function_cox(baseline, log_hz[:, 0], [1])
    with pytest.raises(ValueError, match="the baseline has 3 causes, but the log hazards have 2"):
        survival_function(baseline, log_hz[:, :2], [1])
    with pytest.raises(ValueError, match=r"event is 3 .* from 1 to 2"):
        baseline_cumulative_incidence_function(log_hz[:, :2], **labels)
    invalid = baseline_cumulative_incidence_function(log_hz[:, :2], **labels, checks=False)
    assert cumulative_incidence_function(invalid, log_hz[:, :2], [5]).isnan().all()
    log_hz[4, 1] = math.nan
    with pytest.raises(ValueError, match="new_log_hz of cause 2 is NaN in row 4"):
        cumulative_incidence_function(baseline, log_hz, [5])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("has_strata", [False, True])
def test_fine_gray_incidence_ignores_isolated_censored_rows(has_strata):
    labels = simulate_delayed_entry(40000)
    if has_strata:
        labels["strata"] = torch.randint(2, labels["event"].shape)
    labels = append_isolated_rows(labels)
    baseline = baseline_fine_gray_function(torch.zeros(len(labels["event"])), **labels)
    new_strata = torch.arange(2) if has_strata else None
    risk = fine_gray_incidence_function(baseline, torch.zeros(2), [1 + 2], new_strata)
    assert_close(risk, torch.full((2, 1), -math.expm1(-0.8 * 2) / 4), rtol=0, atol=0.015)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("entry_time", [1, 1.2])
def test_fine_gray_hazard_matches_aalen_johansen_across_an_empty_risk_set(entry_time):
    """One cohort is censored at time 1, and another enters at `entry_time`."""
    start = to_float64([0, entry_time]).repeat_interleave(torch.tensor([60, 90]))
    duration = torch.empty_like(start).exponential_()
    event, time = torch.randint(1, 3, (150,)) * (duration < 1), start + duration.clamp_max(1)
    baseline = baseline_fine_gray_function(torch.zeros_like(time), event, time, start=start)
    jumps = baseline["log_cumulative_hazard"].exp().diff(prepend=to_float64([0]))
    estimator = survext.AalenJohansenEstimator()
    estimator(event, time, start=start)
    assert_close(1 - (1 - jumps).cumprod(0), estimator.predict(baseline["time"])[:, 0])


def test_fine_gray_baseline_warns_if_events_empty_a_risk_set():
    event, start, time = torch.tensor([[2, 1, 1], [0, 0, 5], [1, 2, 6]])
    with pytest.warns(UserWarning, match="1 rows with a competing event, from row 0"):
        baseline_fine_gray_function(torch.zeros(3), event, time, start=start)
