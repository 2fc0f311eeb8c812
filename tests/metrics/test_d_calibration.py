"""D-calibration."""

import pytest
import torch
from torch.testing import assert_close

from survext import Calibration
from tests.support.calibration import simulate_cohort

GRIDS = {
    "fine": torch.linspace(0.4, 8, 20).double(),
    "coarse": torch.tensor([2.0, 5.0]).double(),
    "past_follow_up": torch.tensor([3.0, 6.0, 12.0, 1000.0]).double(),  # The curves reach 0.
    "low_risk": torch.linspace(0.05, 0.3, 6).double(),  # Most curves stay above 0.95.
}
SCENARIOS = {
    "continuous": {},
    "whole_times": {"whole_times": True},
    "delayed_entry": {"delayed_entry": True},
    "all": {"whole_times": True, "delayed_entry": True, "level_count": 2},
}


def run_test(**arguments):
    return Calibration().test_d_calibration(**arguments)


def make_arguments(row_count, scenario="continuous", grid="fine", seed=0, **miscalibration):
    cohort, new_time = simulate_cohort(row_count, seed, **SCENARIOS[scenario]), GRIDS[grid]
    curve_time = new_time.floor() if SCENARIOS[scenario].get("whole_times") else new_time
    survival = cohort.compute_survival(curve_time, **miscalibration)
    return {**cohort.labels, "new_time": new_time, "survival": survival}


def test_histogram_spreads_events_and_censorings(device):
    survival = torch.tensor([[0.75, 0.25]] * 3, device=device)
    test = run_test(
        event=[1, 0, 0], time=[2, 1, 5], new_time=[1, 2], survival=survival, bin_count=4
    )
    assert_close(test.observed, torch.tensor([0, 5 / 6, 5 / 6, 4 / 3], device=device))
    assert_close(test.expected, torch.full((4,), 0.75, device=device))


@pytest.mark.parametrize(
    ("scenario", "grid"),
    [
        ("continuous", "fine"),
        ("continuous", "coarse"),
        ("continuous", "low_risk"),
        ("whole_times", "fine"),
        ("all", "fine"),
    ],
)
def test_rejection_rate_of_true_curves_is_near_the_level(scenario, grid):
    tests = [run_test(**make_arguments(1000, scenario, grid, seed)) for seed in range(200)]
    p_values = torch.stack([test.p_value for test in tests])
    assert (p_values < 0.05).double().mean() <= 0.08
    assert 0.3 < (p_values < 0.5).double().mean() < 0.6


@pytest.mark.parametrize("grid", ["coarse", "past_follow_up"])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_coarse_grid_does_not_bias_a_large_sample(scenario, grid):
    assert run_test(**make_arguments(100_000, scenario, grid)).p_value > 0.01


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_miscalibrated_curves_are_rejected(scenario):
    test = run_test(**make_arguments(2000, scenario, hazard_ratio=0.7))
    assert test.p_value < 1e-4
    assert test.observed[:3].sum() > test.expected[:3].sum()


def test_case_weights_undo_outcome_dependent_sampling():
    p_values = []
    for seed in range(100):
        arguments = make_arguments(2000, seed=seed)
        weight = torch.where(arguments["event"] == 1, 1.0, 4.0 * (torch.rand(2000) < 0.25))
        p_values.append(run_test(**arguments, case_weight=weight).p_value)
    assert (torch.stack(p_values) < 0.05).double().mean() <= 0.1
    assert run_test(**arguments, case_weight=weight > 0).p_value < 1e-6


def test_equivalent_arguments_give_the_same_test(native_backend):
    arguments = make_arguments(300)
    survival = arguments.pop("survival").to(native_backend.device)
    expected = run_test(**arguments, survival=survival)
    assert_close(run_test(**arguments, risk=1 - survival), expected)
    assert_close(run_test(**arguments, survival=survival, start=[0] * 300), expected)
    scaled = run_test(**arguments, survival=survival, case_weight=[0.01] * 300)
    assert_close(scaled.statistic, expected.statistic)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"survival": [[0.9, 0.95, 0.5]] * 2}, "in row 0, column 1, but must be at most"),
        ({"survival": [[0.1, 0.2, 0.5]] * 2}, "Pass these curves as risk"),
        ({"event": [2, 0]}, "pass event > 0"),
        ({"start": [0.5, 1.5]}, "finer grid"),
        ({"bin_count": 1}, "bin_count must be at least 2"),
    ],
)
def test_invalid_argument_is_named(changes, message):
    valid = {"event": [1, 0], "time": [1, 2], "survival": [[0.9, 0.8, 0.5]] * 2}
    with pytest.raises(ValueError, match=message):
        run_test(**{**valid, **changes}, new_time=[1, 2, 3])


def test_without_checks_invalid_values_give_nan():
    calibration = Calibration(checks=False)
    test = calibration.test_d_calibration(event=[1], time=[-1], new_time=1, survival=[0.5])
    assert all(field.isnan().all() for field in test)
