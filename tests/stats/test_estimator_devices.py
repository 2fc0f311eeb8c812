"""The estimators and Calibration compute on the device of their inputs."""

import pytest
import torch
from torch.testing import assert_close

from survext import Calibration, KaplanMeierEstimator
from survext.stats import compute_log_rank_test
from tests.support.calibration import simulate_cohort
from tests.support.simulated_device import DEVICE, SimulatedDevice

COHORT = simulate_cohort(300, delayed_entry=True, competing=True)
EVENT, TIME, START = (COHORT.labels[name] for name in ("event", "time", "start"))
NEW_TIME, WEIGHT = [2.0, 5.0], torch.linspace(0.5, 2, len(TIME))
SURVIVAL = COHORT.compute_survival(NEW_TIME)


def run_calibration(device):
    calibration, risk = Calibration(), (1 - SURVIVAL).to(device)
    ici = calibration(**COHORT.labels, new_time=NEW_TIME, risk=risk, cause=1, case_weight=WEIGHT)
    return [ici, calibration.confidence_interval()]


def run_d_calibration(device):
    labels = {"event": EVENT > 0, "time": TIME, "start": START}
    return Calibration().test_d_calibration(
        **labels, new_time=NEW_TIME, survival=SURVIVAL.to(device)
    )


def run_kaplan_meier(device):
    km, results = KaplanMeierEstimator(), []
    for options in ({}, {"start": START, "weight": WEIGHT, "censoring_dist": True}):
        km(EVENT > 0, TIME.to(device), **options)
        results += [km.confidence_interval(NEW_TIME), km.count_at_risk(NEW_TIME)]
        results += [km.compute_quantile_interval(), km.compute_restricted_mean_standard_error(3)]
    return results


def run_log_rank_test(device):
    row = torch.arange(len(TIME))
    return compute_log_rank_test(EVENT > 0, TIME.to(device), row % 3, row % 2, START)[:5]


@pytest.mark.parametrize(
    "run", [run_calibration, run_d_calibration, run_kaplan_meier, run_log_rank_test]
)
def test_copies_no_rows_to_the_host(run):
    expected = list(run("cpu"))
    with SimulatedDevice() as simulation:
        actual = run(DEVICE)
        assert simulation.max_host_copy_size <= 4
        assert all(result.device == DEVICE for result in actual)
        actual = [result.cpu() for result in actual]
    assert_close(actual, expected)
