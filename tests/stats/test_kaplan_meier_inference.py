"""The standard errors, intervals and summaries of the Kaplan-Meier estimator."""

import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from survext import AalenJohansenEstimator, Calibration, KaplanMeierEstimator
from tests.support.estimator_oracle import REAL_DATASETS, SMALL_CASES, assert_matches_r
from tests.support.r_oracle import load_outcomes, to_float64

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"


def fit_kaplan_meier(event, time, device=None, **options):
    km = KaplanMeierEstimator(device)
    km(event, time, **options)
    return km


def make_axes():
    return pytest.importorskip("matplotlib.figure").Figure().subplots()


@pytest.mark.parametrize("name", REAL_DATASETS)
def test_matches_r_on_real_data(native_backend, name):
    outcomes, expected = load_outcomes(REAL_DATASETS[name]), REAL_DATASETS[name]["km"]
    outcomes.pop("strata", None)
    km = fit_kaplan_meier(**outcomes, device=native_backend.device, robust=False)
    time, tau = expected["time"], expected["tau"]
    assert_matches_r(km.count_at_risk(time), expected["n_risk"])
    assert_matches_r(km.standard_error(time), expected["se"])
    assert_matches_r(km.compute_quantile(), expected["median"], null=np.inf)
    assert_matches_r(km.compute_restricted_mean(tau), expected["restricted_mean"])
    assert_matches_r(km.compute_restricted_mean_standard_error(tau), expected["restricted_mean_se"])
    for method, limits in expected["limits"].items():
        interval = km.confidence_interval(time, method=method)
        assert_matches_r(interval, [limits["lower"], limits["upper"]])
        median_limits = [limits["median_lower"], limits["median_upper"]]
        assert_matches_r(km.compute_quantile_interval(method=method), median_limits, null=np.inf)
    if "start" not in outcomes:  # Otherwise R's values are clustered by subject.
        km(**outcomes, robust=True)
        assert_matches_r(km.standard_error(time), expected["robust_se"])


def test_matches_r_on_small_cases(device):
    for case in SMALL_CASES:
        options = {name: case.get(name) for name in ("start", "weight")}
        km = fit_kaplan_meier(case["event"], to_float64(case["time"]), device, **options)
        expected = case["km"]
        time, tau = expected["time"], expected["tau"]
        assert_matches_r(km.predict(time), expected["surv"])
        assert_matches_r(km.count_at_risk(time), expected["n_risk"])
        assert_matches_r(km.standard_error(time), expected["se"])
        for method, limits in expected["limits"].items():
            # At an estimate of 0 with a robust standard error of 0, R's arcsin limits are NaN.
            null = 0 if method == "arcsin" and expected["se"][-1] is not None else np.nan
            assert_matches_r(km.confidence_interval(time, 0.1, method), limits, null)
        median = torch.cat([km.compute_quantile()[None], km.compute_quantile_interval(alpha=0.1)])
        assert_matches_r(median, expected["median"], null=np.inf)
        quartiles = torch.stack([km.compute_quantile(0.25), km.compute_quantile(0.75)])
        assert_matches_r(quartiles, expected["quantiles"], null=np.inf)
        assert_matches_r(km.compute_restricted_mean(tau), expected["restricted_mean"])
        standard_error = km.compute_restricted_mean_standard_error(tau)
        assert_matches_r(standard_error, expected["restricted_mean_se"])


def test_median_of_an_even_uncensored_sample_is_a_midpoint_in_float32():
    for row_count in range(2, 60, 2):
        km = fit_kaplan_meier(torch.ones(row_count), torch.arange(row_count).float())
        assert km.compute_quantile() == (row_count - 1) / 2


@pytest.mark.parametrize("censoring_dist", [False, True])
def test_robust_standard_error_is_the_norm_of_the_derivatives(censoring_dist):
    time = torch.randint(1, 8, (30,)).double()
    start, weight = (time * torch.rand(30) ** 3).floor(), torch.rand(30).double() + 0.5
    labels = {"event": torch.rand(30) < 0.6, "time": time, "start": start}

    def fit(weight):
        return fit_kaplan_meier(**labels, weight=weight, censoring_dist=censoring_dist)

    km = fit(weight)
    changes = [
        fit(weight * factors).km_est - km.km_est for factors in 1 + 1e-7 * torch.eye(30).double()
    ]
    assert_close(
        km.standard_error(km.time), torch.stack(changes).norm(dim=0) / 1e-7, rtol=0, atol=1e-6
    )


def test_numbers_at_risk_between_entries_and_exits():
    km = fit_kaplan_meier([1, 0, 1], [2, 6, 9], start=[0, 4, -1], weight=[1, 10, 100])
    assert km.count_at_risk([0, 2, 3, 4, 5, 7, 10]).tolist() == [101, 101, 100, 100, 110, 100, 0]


@pytest.mark.parametrize("censoring_dist", [False, True])
def test_row_without_follow_up_is_never_at_risk(censoring_dist):
    km = fit_kaplan_meier([1, 0], [2, 2], start=[0, 2], censoring_dist=censoring_dist)
    assert km.predict(2) == censoring_dist


def test_weighted_estimate_reaches_exactly_zero_before_later_entries():
    km = fit_kaplan_meier(
        [1, 1, 1], [1.0, 4.0, 5.0], start=[0.0, 2.0, 3.0], weight=[0.7, 0.1, 0.2], robust=False
    )
    assert km.km_est.tolist() == [0, 0, 0]
    assert km.confidence_interval(1).isnan().all()


@pytest.mark.parametrize("options", [{}, {"weight": [0.5, 1, 2, 1]}], ids=str)
def test_results_survive_writes_to_the_inputs_and_pickling(options):
    event, time = torch.tensor([1, 0, 1, 0]), torch.tensor([1, 2, 3, 4])
    expected = fit_kaplan_meier(event, time, **options).confidence_interval([1, 3])
    km = fit_kaplan_meier(event, time, **options)
    event.fill_(1)
    time.fill_(9)
    assert_close(pickle.loads(pickle.dumps(km)).confidence_interval([1, 3]), expected)
    assert_close(km.confidence_interval([1, 3]), expected)
    km([0, 0], [5, 6])
    assert km.standard_error(3) == 0


def test_many_tied_rows_keep_only_the_distinct_counts():
    km = fit_kaplan_meier(torch.ones(100_000, dtype=torch.bool), torch.arange(100_000) % 4)
    assert km.count_at_risk([0, 3]).tolist() == [100_000, 25_000]
    assert len(pickle.dumps(km)) < 110_000  # `event` has 100,000 bytes.


def test_empty_and_invalid_samples():
    km = fit_kaplan_meier(torch.zeros(0), torch.zeros(0))
    assert km.confidence_interval(1).tolist() == [1, 1]
    assert km.compute_quantile() == torch.inf
    assert km.compute_restricted_mean_interval(3).tolist() == [3, 3]
    km = fit_kaplan_meier([2], [1], checks=False)
    assert km.standard_error(1).isnan()
    assert km.compute_quantile().isnan()
    assert km.compute_restricted_mean(2).isnan()


def test_invalid_options_are_named():
    km = fit_kaplan_meier([1, 0], [1, 2])
    with pytest.raises(ValueError, match="method must be one of"):
        km.confidence_interval(1, method="exact")
    with pytest.raises(ValueError, match="probability must be above 0"):
        km.compute_quantile(50)
    with pytest.raises(ValueError, match="tau must be finite"):
        km.compute_restricted_mean(np.inf)
    with pytest.raises(ValueError, match="no estimate yet"):
        KaplanMeierEstimator().standard_error(1)


def test_plot_has_a_band_until_the_estimate_is_zero():
    axes, km = make_axes(), fit_kaplan_meier([1, 1, 1], [1, 2, 3])
    km.plot_km(axes, alpha=0.5)  # matplotlib's transparency.
    assert axes.lines[0].get_alpha() == 0.5
    (band,) = axes.collections[0].get_paths()
    lower, upper = km.confidence_interval(2.5).tolist()
    is_inside = [band.contains_point((2.5, y)) for y in (lower - 0.01, lower + 0.01, upper - 0.01)]
    assert is_inside == [False, True, True]
    km.plot_km(axes, band=False)
    assert len(axes.collections) == 1


def load_stored(path):
    return torch.load(STORED_DIRECTORY / path, weights_only=False)


def test_estimators_of_version_0_2_give_their_results():
    stored = load_stored("format_2_estimators/estimators.pt")
    assert_close(stored["kaplan_meier"].predict(stored["new_time"]), stored["survival"])
    interval = stored["aalen_johansen"].confidence_interval(stored["new_time"])
    assert_close(interval, stored["incidence_interval"])


@pytest.mark.parametrize("version", [1, 2])
def test_old_pickle_raises_only_for_what_it_did_not_store(version):
    if version == 1:
        km = load_stored("format_1/kaplan_meier.pt")
    else:
        km = load_stored("format_2_estimators/estimators.pt")["kaplan_meier"]
    km = pickle.loads(pickle.dumps(km))
    assert km.compute_quantile(0.4) == km.time[km.km_est <= 0.6][0]
    assert km.compute_restricted_mean(km.time[0]) == km.time[0]
    axes = make_axes()
    km.plot_km(axes)
    assert (len(axes.lines), len(axes.collections)) == (1, 0)
    for method in (km.standard_error, km.count_at_risk, km.compute_restricted_mean_interval):
        with pytest.raises(ValueError, match=r"pickled before version 0\.3\.0"):
            method(1)


def test_missing_package_names_its_extra(monkeypatch):
    km, aalen_johansen = fit_kaplan_meier([1, 0], [1, 2]), AalenJohansenEstimator()
    aalen_johansen([1, 2], [1, 2])
    calibration = Calibration()
    calibration(event=[1, 0], time=[1, 2], new_time=1, risk=[0.6, 0.4])
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.setitem(sys.modules, "pandas", None)
    for plot in (km.plot_km, aalen_johansen.plot_incidence, calibration.plot_calibration):
        with pytest.raises(ModuleNotFoundError, match=r"survext\[plot\]"):
            plot()
    with pytest.raises(ModuleNotFoundError, match=r"survext\[pandas\]"):
        km.get_survival_table()
