"""Calibration by quantile bins, and the integrated calibration index."""

import pickle

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from survext import AalenJohansenEstimator, Calibration
from tests.support.calibration import FIRST_CAUSE_PROBABILITY, simulate_cohort

NEW_TIME = [2.0, 5.0]
SCENARIOS = {
    "continuous": {},
    "whole_times": {"whole_times": True},
    "tied_predictions": {"level_count": 3},
    "delayed_entry": {"delayed_entry": True},
    "competing": {"competing": True},
    "all": {"whole_times": True, "level_count": 4, "delayed_entry": True, "competing": True},
}


def calibrate(**arguments):
    calibration = Calibration()
    calibration(**arguments)
    return calibration


def make_arguments(cohort, scenario="continuous", **miscalibration):
    risk = 1 - cohort.compute_survival(NEW_TIME, **miscalibration)
    if not SCENARIOS[scenario].get("competing"):
        return {**cohort.labels, "new_time": NEW_TIME, "risk": risk}
    return {
        **cohort.labels,
        "new_time": NEW_TIME,
        "risk": risk * FIRST_CAUSE_PROBABILITY,
        "cause": 1,
    }


def split_into_bins(risk, row_count):
    return risk.argsort(stable=True).split(row_count.tolist())


def assert_same_result(actual, expected, **tolerances):
    for name in ("ici", "predicted_risk", "observed_risk", "standard_error", "row_count"):
        assert_close(getattr(actual, name), getattr(expected, name), equal_nan=True, **tolerances)


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_bins_match_aalen_johansen_estimator(device, scenario, is_weighted):
    cohort = simulate_cohort(150, **SCENARIOS[scenario])
    arguments = make_arguments(cohort, scenario)
    risk = arguments["risk"]
    weight = torch.rand(len(risk)).double() + 0.1 if is_weighted else None
    calibration = calibrate(**{**arguments, "risk": risk.to(device)}, case_weight=weight)
    assert calibration.observed_risk.device.type == device
    for index, new_time in enumerate(NEW_TIME):
        for bin_index, rows in enumerate(
            split_into_bins(risk[:, index], calibration.row_count[index])
        ):
            actual = [
                getattr(calibration, name)[index, bin_index].item()
                for name in ("predicted_risk", "observed_risk", "standard_error")
            ]
            if len(rows) == 0:
                assert np.isnan(actual).all()
                continue
            labels = {name: column[rows] for name, column in cohort.labels.items()}
            bin_weight = weight[rows] if is_weighted else None
            estimator = AalenJohansenEstimator()
            estimator(**labels, weight=bin_weight)
            expected = [
                np.average(risk[rows, index], weights=bin_weight),
                estimator.predict(new_time)[0].item(),
                estimator.standard_error(new_time)[0].item(),
            ]
            assert actual == pytest.approx(expected, abs=1e-7)
            is_at_risk = (labels["time"] >= new_time) & (labels.get("start", 0) < new_time)
            is_case = (labels["time"] <= new_time) & (labels["event"] == 1)
            assert calibration.at_risk_count[index, bin_index] == is_at_risk.sum()
            assert calibration.event_count[index, bin_index] == is_case.sum()


@pytest.mark.parametrize("miscalibration", [{}, {"hazard_ratio": 0.5}, {"slope": 1.6}], ids=str)
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_simulation_recovers_true_risks_and_ici(scenario, miscalibration):
    cohort = simulate_cohort(50_000, **SCENARIOS[scenario])
    arguments = make_arguments(cohort, scenario, **miscalibration)
    calibration, risk = calibrate(**arguments), arguments["risk"]
    true_risk = make_arguments(cohort, scenario)["risk"]
    assert_close(calibration.ici, (true_risk - risk).abs().mean(0), rtol=0, atol=0.007)
    for index, new_time in enumerate(NEW_TIME):
        # Delayed entry omits early events, so the sample's event times are not the truth.
        is_case = (cohort.event_time <= new_time) & (cohort.cause == 1)
        truth = true_risk[:, index] if "start" in arguments else is_case.double()
        bins = split_into_bins(risk[:, index], calibration.row_count[index])
        expected = torch.stack([truth[rows].mean() for rows in bins])
        assert_close(calibration.observed_risk[index], expected, rtol=0, atol=0.03, equal_nan=True)


@pytest.mark.parametrize("scenario", ["continuous", "all"])
def test_intervals_cover_true_risks(scenario):
    is_covered = []
    for seed in range(80):
        calibration = calibrate(
            **make_arguments(simulate_cohort(1000, seed, **SCENARIOS[scenario]), scenario)
        )
        lower, upper = calibration.confidence_interval()
        true_risk = calibration.predicted_risk
        is_covered.append(((lower <= true_risk) & (true_risk <= upper))[~true_risk.isnan()])
    assert 0.925 < torch.cat(is_covered).double().mean() < 0.975


def test_interval_is_wilsons_at_observed_risks_of_zero_and_one():
    event, time = [0] * 10 + [1] * 10, [9] * 10 + [1] * 10
    calibration = calibrate(
        event=event, time=time, new_time=5, risk=[0.1] * 10 + [0.9] * 10, bin_count=2
    )
    expected = torch.tensor([[[0, 0.7224672]], [[0.2775328, 1]]]).double()
    assert_close(calibration.confidence_interval(), expected, rtol=0, atol=1e-7)


def test_case_weights_undo_outcome_dependent_sampling():
    cohort = simulate_cohort(50_000)
    is_event = cohort.labels["event"] == 1
    weight = torch.where(is_event, 1.0, 4.0 * (torch.rand(50_000) < 0.25))
    assert calibrate(**make_arguments(cohort), case_weight=weight).ici.max() < 0.01
    assert calibrate(**make_arguments(cohort), case_weight=weight > 0).ici.min() > 0.05


def test_integer_weights_match_repeated_rows_and_zero_masks_invalid_values():
    cohort, weight = simulate_cohort(300, whole_times=True), torch.randint(3, (300,))
    columns = {**cohort.labels, "survival": cohort.compute_survival(NEW_TIME)}
    repeated = {name: column.repeat_interleave(weight, 0) for name, column in columns.items()}
    for column in columns.values():
        column[weight == 0] = -7
    actual = calibrate(**columns, new_time=NEW_TIME, case_weight=weight)
    expected = calibrate(**repeated, new_time=NEW_TIME)
    for name in ("ici", "predicted_risk", "observed_risk"):
        assert_close(getattr(actual, name), getattr(expected, name))
    # As in the other metrics, the standard errors are those of sampling weights of any scale.
    assert_same_result(actual, calibrate(**columns, new_time=NEW_TIME, case_weight=weight / 4))


def test_survival_and_risk_give_the_same_result(native_backend):
    cohort = simulate_cohort(205)
    survival = cohort.compute_survival(NEW_TIME).to(native_backend.device)
    arguments = {**cohort.labels, "new_time": NEW_TIME}
    expected = calibrate(**arguments, risk=1 - survival)
    assert_same_result(calibrate(**arguments, survival=survival), expected)


def test_result_is_independent_of_row_order_and_container():
    arguments = make_arguments(simulate_cohort(200, **SCENARIOS["all"]), "all")
    order = torch.randperm(len(arguments["risk"]))
    shuffled = {
        name: value[order].numpy() if isinstance(value, torch.Tensor) else value
        for name, value in arguments.items()
    }
    shuffled["risk"] = np.stack([shuffled["risk"], np.zeros_like(shuffled["risk"])], -1)
    assert_same_result(pickle.loads(pickle.dumps(calibrate(**shuffled))), calibrate(**arguments))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_narrow_predictions_give_float32(dtype):
    arguments = make_arguments(simulate_cohort(500))
    risk = arguments.pop("risk").to(dtype).requires_grad_()
    expected = Calibration()(**arguments, risk=risk.double()).float()
    assert_close(Calibration()(**arguments, risk=risk), expected)


def test_constant_prediction_fills_one_bin():
    calibration = calibrate(event=[1, 0, 1, 0], time=[1, 2, 3, 4], new_time=3, risk=[0.5] * 4)
    assert calibration.row_count.max() == 4
    assert calibration.ici.item() == pytest.approx(0.625 - 0.5)


def test_bin_that_enters_after_the_time_has_no_observed_risk():
    calibration = calibrate(
        event=[1, 0, 1, 0],
        time=[1, 5, 8, 9],
        start=[0, 0, 3, 4],
        new_time=3,
        risk=[0.4, 0.4, 0.9, 0.9],
        bin_count=2,
    )
    assert_close(calibration.observed_risk[0].float(), torch.tensor([0.5, np.nan]), equal_nan=True)
    assert calibration.ici.item() == pytest.approx(0.1)


VALID = {"event": [1, 0, 1], "time": [1, 2, 3], "new_time": [1, 2], "risk": [[0.1, 0.2]] * 3}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"risk": None}, TypeError, "exactly one of survival"),
        ({"survival": VALID["risk"]}, TypeError, "exactly one of survival"),
        ({"risk": [[0.9, 0.8]] * 3}, ValueError, "risk decreases .* as survival"),
        ({"risk": None, "survival": VALID["risk"]}, ValueError, "survival increases .* as risk"),
        ({"risk": None, "survival": [[0.9, 0.8]] * 3, "cause": 1}, ValueError, "requires risk"),
        ({"risk": [[0.1, 1.5]] * 3}, ValueError, "risk is 1.5 in row 0, column 1"),
        ({"risk": [[0.1, np.nan]] * 3}, ValueError, "risk is nan in row 0, column 1"),
        ({"risk": [0.1] * 3}, ValueError, r"K = 2.*got \(3,\)"),
        ({"risk": [[0.1, 0.2]] * 2}, ValueError, "risk must have 3 rows"),
        ({"event": [1, 0, 2]}, ValueError, "pass cause=k"),
        ({"time": [1, -2, 3]}, ValueError, "time is -2 in row 1"),
        ({"new_time": [2, 1]}, ValueError, "strictly increasing"),
        ({"new_time": [1, 4]}, ValueError, r"new_time is 4 .* time.max\(\) = 3"),
        ({"time": [4, 5, 6], "start": [1, 1, 2]}, ValueError, r"start.min\(\) = 1"),
        ({"case_weight": [1, -1, 1]}, ValueError, "case_weight is -1"),
        ({"case_weight": [0, 0, 0]}, ValueError, "non-zero weight"),
        ({"bin_count": 0}, ValueError, "bin_count must be at least 1"),
    ],
)
def test_invalid_argument_is_named(changes, error, message):
    with pytest.raises(error, match=message):
        Calibration()(**{**VALID, **changes})


def test_without_checks_invalid_values_give_nan():
    calibration = Calibration(checks=False)
    assert calibration(**{**VALID, "new_time": [1, 4]}).isnan().tolist() == [False, True]
    assert calibration(**{**VALID, "time": [1, -2, 3]}).isnan().tolist() == [True, True]
    with pytest.raises(ValueError, match="has no result"):
        calibration.confidence_interval()


def test_plot_shows_bins_and_intervals():
    axes = pytest.importorskip("matplotlib.figure").Figure().subplots()
    calibration = calibrate(**make_arguments(simulate_cohort(500)))
    calibration.plot_calibration(axes, time_index=1)
    ((markers, _, (bars,)),) = axes.containers
    expected = torch.stack([calibration.predicted_risk[1], calibration.observed_risk[1]], 1)
    assert_close(torch.tensor(markers.get_xydata()), expected)
    limits = torch.tensor(np.array(bars.get_segments()))[:, :, 1].T
    assert_close(limits, calibration.confidence_interval()[:, 1])
    assert axes.get_legend().get_texts()[0].get_text().startswith("t = 5, ICI = 0.0")
    calibration.plot_calibration(axes, alpha=None)
    assert len(axes.containers) == 3
    with pytest.raises(IndexError, match="time_index"):
        calibration.plot_calibration(axes, time_index=5)
