"""`merge_close_times`."""

import math

import pytest
import torch
from torch.testing import assert_close

from survext import neg_partial_log_likelihood
from survext.data import merge_close_times
from tests.support.r_oracle import R_DATASETS, load_outcomes, to_float64


def test_rounding_errors_no_longer_change_the_likelihood(device):
    dataset = R_DATASETS["heart"]
    fit, outcomes = dataset["fits"]["efron"], load_outcomes(dataset)
    log_hz = to_float64(dataset["x"]) @ to_float64(fit["coef"])
    age = 20 + 60 * torch.rand_like(log_hz)  # Years since entry, computed as a difference of ages.
    start, stop = ((age + outcomes[x] / 365.25 - age).to(device) for x in ("start", "time"))

    def compute_log_likelihood(start, stop):
        event = outcomes["event"]
        return -neg_partial_log_likelihood(log_hz, event, stop, start=start, reduction="sum").item()

    assert compute_log_likelihood(start, stop) != pytest.approx(fit["loglik"], abs=1e-3)
    merged = merge_close_times(start, stop)
    assert {x.device.type for x in merged} == {device}
    assert compute_log_likelihood(*merged) == pytest.approx(fit["loglik"], rel=1e-12)


@pytest.mark.parametrize(
    ("times", "tolerance", "expected"),
    [
        ([0.1 + 0.2, 1, 0.3], None, [0.3, 1, 0.3]),
        ([1e-8, 0, 1e-7], None, [0, 0, 1e-7]),  # Below a mean of 1, the tolerance is absolute.
        ([1e6, 1e6 + 0.01, 1e6 + 0.1], None, [1e6, 1e6, 1e6 + 0.1]),
        ([0.0, 0.125, 0.25, 0.5], 0.125, [0, 0, 0, 0.5]),
        ([0.1 + 0.2, 0.3], 0, [0.1 + 0.2, 0.3]),
        ([[math.inf, 0.1 + 0.2], [math.nan, 0.3]], None, [[math.inf, 0.3], [math.nan, 0.3]]),
        ([], None, []),
    ],
)
def test_each_time_becomes_the_smallest_of_its_cluster(times, tolerance, expected):
    merged = merge_close_times(times, tolerance=tolerance)
    assert_close(merged, to_float64(expected), rtol=0, atol=0, equal_nan=True)


def test_float32_merges_adjacent_values_and_is_not_modified():
    times = torch.tensor([7.3, 7.3, 7.301])
    times[1] = times[1].nextafter(times[2])
    original = times.clone()
    assert_close(merge_close_times(times), times[[0, 0, 2]], rtol=0, atol=0)
    assert torch.equal(times, original)


def test_integers_are_exact():
    times = torch.tensor([2**60, 2**60 + 1])
    assert torch.equal(merge_close_times(times), times)
    assert [x.tolist() for x in merge_close_times([3], [3 + 1e-12])] == [[3], [3]]


@pytest.mark.parametrize(
    ("times", "tolerance", "message"),
    [
        ([1.7e9 + torch.arange(5000).double()], None, "would merge every time from 1700000000"),
        ([torch.zeros(1), [0.0]], None, r"times\[0\] and times\[1\] must have the same"),
        ([[0.0]], -1, "tolerance must be"),
        ([], None, "at least one array"),
    ],
)
def test_invalid_arguments_are_rejected(times, tolerance, message):
    with pytest.raises((TypeError, ValueError), match=message):
        merge_close_times(*times, tolerance=tolerance)
