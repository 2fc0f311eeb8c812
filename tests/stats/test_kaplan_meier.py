"""The Kaplan-Meier estimator."""

import pytest
import torch
from torch.testing import assert_close

from survext import KaplanMeierEstimator
from tests.support.backends import move_to_device
from tests.support.input_factories import make_outcomes
from tests.support.r_oracle import R_DATASETS, load_outcomes, to_float64


def fit_kaplan_meier(event, time, **options):
    km = KaplanMeierEstimator()
    km(event, time, **options)
    return km


@pytest.mark.parametrize("name", R_DATASETS)
def test_matches_r(native_backend, name):
    inputs = move_to_device(load_outcomes(R_DATASETS[name]), native_backend.device)
    inputs.pop("strata", None)
    km, expected = fit_kaplan_meier(**inputs), R_DATASETS[name]["km"]
    assert torch.equal(km.time, inputs["time"].unique())
    actual = km.predict(expected["time"]).cpu()
    assert_close(actual, to_float64(expected["surv"]), rtol=1e-11, atol=1e-15)


@pytest.mark.parametrize("censoring_dist", [False, True])
@pytest.mark.parametrize("distinct_time_count", [None, 15])
def test_unit_weights_match_unweighted_estimate(
    native_backend, distinct_time_count, censoring_dist
):
    inputs = make_outcomes(300, distinct_time_count=distinct_time_count)
    inputs = move_to_device(inputs, native_backend.device)
    unweighted, weighted = (
        fit_kaplan_meier(**inputs, censoring_dist=censoring_dist, weight=weight)
        for weight in (None, torch.ones(300))
    )
    assert_close(weighted.km_est, unweighted.km_est, rtol=1e-14, atol=0)


def test_censoring_distribution_is_right_continuous_with_events_first():
    km = fit_kaplan_meier([1, 0, 1, 0], [1, 1, 2, 3], censoring_dist=True)
    assert_close(km.predict([0.5, 1, 2, 3]), torch.tensor([1, 2 / 3, 2 / 3, 0]))


def test_small_times_are_distinct():
    km = fit_kaplan_meier(torch.ones(3), torch.tensor([1e-8, 5e-8, 9e-8]))
    assert_close(km.predict(torch.tensor([0, 2e-8, 6e-8])), torch.tensor([1, 2 / 3, 1 / 3]))


def test_float32_new_time_does_not_merge_float64_times():
    km = fit_kaplan_meier(torch.ones(4), 1.7e9 + 10 * torch.arange(4).double())
    assert km.predict(torch.tensor(1.7e9)) == 0.75
    assert fit_kaplan_meier(torch.ones(2), [0.7, 0.9]).predict(torch.tensor(0.7)) == 0.5


def test_int64_times_are_compared_exactly():
    km = fit_kaplan_meier(torch.tensor([[1], [0], [1]]), 2**60 + torch.tensor([[1], [2], [3]]))
    assert_close(km.predict(2**60 + torch.tensor([0, 2, 3, 9])), torch.tensor([1, 2 / 3, 0, 0]))


@pytest.mark.parametrize("row_count", [0, 3])
def test_survival_is_one_without_events(row_count):
    assert fit_kaplan_meier(torch.zeros(row_count), torch.arange(row_count)).predict(5) == 1


def test_rows_with_zero_weight_are_ignored():
    km = fit_kaplan_meier([1, 7, 0], [1, torch.nan, 2], weight=[1, 0, 3])
    assert (km.time.tolist(), km.km_est.tolist()) == ([1, 2], [0.75, 0.75])


def test_invalid_event_raises_or_gives_nan():
    with pytest.raises(ValueError, match="event is 2 in row 0"):
        fit_kaplan_meier([2, 1, 0], [1, 2, 3])
    assert fit_kaplan_meier([2, 1, 0], [1, 2, 3], checks=False).predict(1).isnan()


def test_predict_requires_an_estimate():
    with pytest.raises(ValueError, match="no estimate yet"):
        KaplanMeierEstimator().predict(1)


def test_table_and_plot_show_the_estimate(capsys):
    axes = pytest.importorskip("matplotlib.figure").Figure().subplots()
    km = fit_kaplan_meier([1, 0], [1, 2])
    assert km.get_survival_table().to_dict("list") == {"Time": [1, 2], "Survival": [0.5, 0.5]}
    assert "Survival" in capsys.readouterr().out
    km.plot_km(axes, label="all")
    assert axes.lines[0].get_xydata().tolist() == [[0, 1], [1, 0.5], [2, 0.5]]
    assert (axes.lines[0].get_drawstyle(), axes.lines[0].get_label()) == ("steps-post", "all")
