"""Times that differ only by rounding error are tied in `fit_cox` and the log-rank test."""

import pytest
import torch
from torch.testing import assert_close

from survext._common.outcomes import Outcomes
from survext.stats import compute_log_rank_test, fit_cox
from survext.stats._rounded_ties import restore_rounded_ties
from tests.support.cox_inference import simulate_cohort
from tests.support.simulated_device import DEVICE, SimulatedDevice


def assert_same_results(inputs, expected_inputs):
    fit, expected_fit = fit_cox(**inputs), fit_cox(**expected_inputs)
    assert_close(fit.coef.cpu(), expected_fit.coef)
    assert_close(fit.variance.cpu(), expected_fit.variance)
    test, expected_test = (
        compute_log_rank_test(each["event"], each["time"], each["x"][:, 0] > 0, start=each["start"])
        for each in (inputs, expected_inputs)
    )
    assert_close(test.statistic.cpu(), expected_test.statistic)


@pytest.mark.parametrize("options", [(), ("start",)])
@pytest.mark.parametrize("steps_per_year", [12, 365.25])
def test_differences_of_calendar_years_match_whole_numbers(device, options, steps_per_year):
    expected_inputs = {"start": None, **simulate_cohort(300, options=options, resolution=4)}
    inputs = {**expected_inputs, "x": expected_inputs["x"].to(device)}
    for name in ("time", *options):
        origin = 2000 + torch.randint(200, (300,)).double() / 10
        end = (origin * steps_per_year + inputs[name]) / steps_per_year
        inputs[name] = (end - origin).to(device)
    assert len(inputs["time"].unique()) > len(expected_inputs["time"].unique())
    assert_same_results(inputs, expected_inputs)


@pytest.mark.parametrize(
    "convert_rank",
    [lambda rank: 1.7e9 + rank / 1000, lambda rank: 1e-15 * rank, lambda rank: (rank / 5).exp()],
    ids=["unix_milliseconds", "tiny_unit", "long_tail"],
)
def test_distinct_times_stay_distinct(convert_rank):
    inputs = {**simulate_cohort(300), "start": None}
    rank = inputs["time"].argsort().argsort() + 1
    assert_same_results({**inputs, "time": convert_rank(rank.double())}, {**inputs, "time": rank})


def test_event_in_very_short_row_stays_at_risk(device):
    expected_inputs = simulate_cohort(100, options=("start",), resolution=3)
    row = int(expected_inputs["event"].nonzero()[0])
    inputs = {name: value.to(device, copy=True) for name, value in expected_inputs.items()}
    expected_inputs["start"][row] = expected_inputs["time"][row] - 0.5
    inputs["start"][row] = inputs["time"][row] - 1e-12
    assert_same_results(inputs, expected_inputs)


def test_ties_are_restored_without_copying_times_to_the_host():
    start = torch.tensor([0, 0.3, torch.nan], dtype=torch.float64)
    time = torch.tensor([0.1 + 0.2, 1, torch.nan], dtype=torch.float64)
    with SimulatedDevice() as simulation:
        outcomes = restore_rounded_ties(Outcomes(torch.ones(3), time, start).to(DEVICE))
        assert simulation.max_host_copy_size <= 1
        assert outcomes.time.tolist()[:2] == [0.3, 1]
