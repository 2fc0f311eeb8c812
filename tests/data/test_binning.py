"""Interval edges from quantiles, and the conversion of times to interval indices."""

import numpy as np
import pytest
import torch
from torch import tensor
from torch.testing import assert_close

from survext.data import compute_quantile_edges, discretize_time
from survext.data._partial_intervals import IntervalExits


@pytest.mark.parametrize(
    ("event", "time", "expected"),
    [
        (1, 0, (True, 0)),
        (1, 2, (True, 0)),
        (1, 2.5, (True, 1)),
        (1, 6, (True, 1)),
        (1, 6.5, (False, 1)),
        (0, 0, (False, -1)),
        (0, 0.9, (False, -1)),
        (0, 1, (False, 0)),
        (0, 2, (False, 0)),
        (0, 3.9, (False, 0)),
        (0, 4, (False, 1)),
        (0, 60, (False, 1)),
    ],
)
def test_each_rule_of_discretize_time(event, time, expected):
    assert tuple(x.item() for x in discretize_time([event], [time], [2, 6])) == expected


def test_time_equal_to_an_edge_of_another_dtype_is_in_the_earlier_interval():
    assert discretize_time([1], np.array([0.7]), tensor([0.7, 1]))[1].item() == 0


def test_many_outcomes_equal_separate_calls(device):
    event, time = torch.rand(2000, 3, device=device) < 0.5, torch.rand(2000, 3, device=device)
    time = torch.where(event, time, time**3)  # The half rule is biased for these.
    edges = compute_quantile_edges(event, time, 4)
    assert_close(edges, compute_quantile_edges(event.flatten(), time.flatten(), 4))
    columns = [discretize_time(e, t, edges) for e, t in zip(event.T, time.T, strict=True)]
    expected = [torch.stack(labels, 1) for labels in zip(*columns, strict=True)]
    assert_close(list(discretize_time(event, time, edges)), expected)


@pytest.mark.parametrize(
    ("censored_count", "later_count", "edges", "raises"),
    [
        (10, 89, [4], True),
        (10, 90, [4], False),
        (9, 1, [4], False),
        (10, 1, [3, 4], False),
        (10, 1, [2], False),
    ],
)
def test_concentrated_censoring_inside_an_interval_raises(
    censored_count, later_count, edges, raises
):
    event = [1] * 500 + [0] * censored_count + [1] * later_count
    time = [1] * 500 + [3] * censored_count + [4] * later_count
    if raises:
        with pytest.raises(ValueError, match=r"10 of the 99 rows at risk .* Add \[3\] to edges"):
            discretize_time(event, time, edges)
    else:
        assert len(discretize_time(event, time, edges)[1]) == len(time)


def test_quantile_edges_balance_the_events_and_end_with_the_study():
    event, time = torch.arange(1000) < 600, torch.rand(1000).double() ** 2
    time[800:] = 1
    edges = compute_quantile_edges(event, time, 6)
    assert edges[-1] == time.max()
    assert torch.isin(edges, time).all()
    is_event, interval = discretize_time(event, time, edges)
    assert interval[is_event].bincount().tolist() == [100] * 6


def test_last_edge_is_reached_uncensored_by_half_of_the_last_interval():
    event, time = [1, 1] + [0] * 9, [1, 2, *range(11, 20)]
    assert compute_quantile_edges(event, time, 2).tolist() == [1, 15]


ROW_COUNT = 200_000
CENSORING = {
    "uniform": lambda: torch.rand(ROW_COUNT) * 8,
    "exponential": lambda: torch.empty(ROW_COUNT).exponential_(0.2),
    "administrative": lambda: tensor(4.3),
    "staggered_entry": lambda: 3 + torch.rand(ROW_COUNT) * 3,
    "whole_years": lambda: torch.randint(1, 7, (ROW_COUNT,)),
}


def simulate(censoring, rate, shape=1):
    """Returns `event` and `time`, for the survival function exp(-(rate * t) ** shape)."""
    event_time = torch.empty(ROW_COUNT, dtype=torch.float64).exponential_() ** (1 / shape) / rate
    censoring_time = CENSORING[censoring]().double()
    return event_time <= censoring_time, event_time.minimum(censoring_time)


def estimate_survival(is_event, interval, interval_count, first_interval=0):
    """The maximum of the discrete-time likelihood, for one intercept in each interval."""

    def count_up_to(indices):
        return indices.bincount(minlength=interval_count + 1).cumsum(0)[:interval_count]

    first_interval = torch.minimum(interval + 1, torch.as_tensor(first_interval))
    at_risk_count = count_up_to(first_interval) - count_up_to(interval + 1)
    return (1 - interval[is_event].bincount(minlength=interval_count) / at_risk_count).cumprod(0)


@pytest.mark.parametrize("interval_count", [2, 4, 10, 50])
@pytest.mark.parametrize("censoring", list(CENSORING))
@pytest.mark.parametrize(
    ("rates", "shape"), [((0.1, 0.4), 1), ((0.01, 0.04), 1), ((0.15, 0.3), 2)], ids=str
)
def test_quantile_edges_recover_the_survival_of_each_risk_group(
    rates, shape, censoring, interval_count
):
    event, time = simulate(censoring, tensor(rates).repeat(ROW_COUNT // 2), shape)
    edges = compute_quantile_edges(event, time, interval_count)
    if censoring == "whole_years" and interval_count < 6:
        with pytest.raises(ValueError, match="to edges"):
            discretize_time(event, time, edges)
        return
    is_event, interval = discretize_time(event, time, edges)
    for group, rate in enumerate(rates):
        survival = estimate_survival(is_event[group::2], interval[group::2], interval_count)
        assert_close(survival.double(), (-((rate * edges) ** shape)).exp(), rtol=0, atol=0.012)


@pytest.mark.parametrize("is_rounded", [False, True])
@pytest.mark.parametrize("censoring", ["uniform", "staggered_entry"])
def test_long_intervals_recover_the_survival_of_the_cohort(censoring, is_rounded):
    """Without a moved threshold, the survival at the last edge is off by over 0.015."""
    event, time = simulate(censoring, 0.3)
    if is_rounded:
        time = (time * 100).ceil() / 100
    edges = tensor([1.5, 5.5 if censoring == "staggered_entry" else 7]).double()
    survival = estimate_survival(*discretize_time(event, time, edges), 2)
    assert_close(survival.double(), (-0.3 * edges).exp(), rtol=0, atol=0.005)


@pytest.mark.parametrize(("rates", "edges"), [((0.1, 0.4), [25, 50]), ((0.01, 0.04), [30, 60])])
def test_interval_that_would_bias_a_risk_group_raises(device, rates, edges):
    event, time = simulate("exponential", tensor(rates).repeat(ROW_COUNT // 2))
    with pytest.raises(ValueError, match=r"Interval \d of edges, .* too much censoring"):
        discretize_time(event.to(device), time.to(device), edges)


def test_short_intervals_may_end_with_follow_up():
    event, time = simulate("uniform", tensor([0.1, 0.4]).repeat(ROW_COUNT // 2))
    edges = torch.linspace(0, time.max(), 11, dtype=torch.float64)[1:]
    is_event, interval = discretize_time(event, time, edges)
    for group, rate in enumerate([0.1, 0.4]):
        survival = estimate_survival(is_event[group::2], interval[group::2], 10)
        assert_close(survival.double(), (-rate * edges).exp(), rtol=0, atol=0.02)


@pytest.mark.parametrize("ratio", [3, 1 / 3])
def test_estimated_bias_is_that_of_a_simulated_risk_group(ratio):
    """With the threshold at the midpoint, the larger bias is the one at `ratio`."""
    rate, edges = 0.05 if ratio == 3 else 0.6, tensor([7.0]).double()
    event, time = simulate("uniform", rate)
    interval = (time > 7).long()
    exits = IntervalExits(edges, event, time, interval, torch.zeros_like(interval))
    estimate = exits.estimate_survival_bias(event | (time >= 3.5))
    event, time = simulate("uniform", rate * ratio)
    survival = 1 - (event & (time <= 7)).sum() / (event | (time >= 3.5)).sum()
    expected = (survival - (-rate * ratio * edges).exp()).abs()
    assert expected > 0.015
    assert_close(estimate, expected, rtol=0, atol=0.006)


def test_delayed_entry_does_not_move_the_threshold():
    event, time = simulate("uniform", 0.1)
    start = (torch.rand(ROW_COUNT).double() * 6 - 1).clamp_min(0)
    event, time, start = (x[start < time] for x in (event, time, start))
    edges = tensor([5.0]).double()
    survival = estimate_survival(*discretize_time(event, time, edges, start), 1, (start > 0).long())
    assert_close(survival.double(), (-0.1 * edges).exp(), rtol=0, atol=0.01)


def test_event_in_the_interval_of_entry_is_removed():
    is_event, interval = discretize_time([1] * 4, [3, 3, 3, 9], [2, 6], start=[-1, 2, 2.5, 7])
    assert (is_event.tolist(), interval.tolist()) == ([True, True, False, False], [1] * 4)


def test_labels_do_not_depend_on_the_order_of_rows():
    event, time = simulate("staggered_entry", 0.3)
    time, order = (time * 50).ceil(), torch.randperm(ROW_COUNT)
    expected = [x[order] for x in discretize_time(event, time, [75, 250])]
    assert_close(list(discretize_time(event[order], time[order], [75, 250])), expected)


def test_no_rows_give_no_labels():
    assert [len(x) for x in discretize_time(torch.zeros(0), torch.zeros(0), [1])] == [0, 0]


@pytest.mark.parametrize(
    ("censoring_times", "expected"),
    [
        ([15], [15, 20, 30, 50]),
        ([20], [10, 20, 30, 50]),
        ([41, 42], [20, 41, 42, 50]),
        ([41, 42, 43], [10, 20, 30, 42]),
        ([5, 15, 25, 35], [10, 20, 30, 35]),
    ],
)
def test_concentrated_censoring_replaces_edges_if_events_stay_balanced(censoring_times, expected):
    time = [*range(1, 41), 50] + censoring_times * 20
    assert compute_quantile_edges(torch.arange(len(time)) < 40, time, 4).tolist() == expected


@pytest.mark.parametrize("tied_time", [0, 1, 3, 5])
@pytest.mark.parametrize("interval_count", [1, 3, 5])
def test_tied_times_give_distinct_positive_edges(tied_time, interval_count):
    time = [1, 2, 3, 4, 5] + [tied_time] * 100
    edges = compute_quantile_edges([1] * 105, time, interval_count).tolist()
    assert edges == sorted(set(edges) - {0})
    assert (len(edges), edges[-1]) == (interval_count, 5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: compute_quantile_edges([1, 1, 1], [1, 2, 2], 3),
            "interval_count must be at most 2",
        ),
        (lambda: compute_quantile_edges([1], [0], 1), "time must have a positive value"),
        (lambda: compute_quantile_edges([1], [np.nan], 1), "time is nan in row 0"),
        (lambda: discretize_time([2], [1], [1]), "event is 2 in row 0"),
        (lambda: discretize_time([1], [1], [0, 1]), "edges is 0 in point 0"),
        (lambda: discretize_time([1], [1], []), "edges must have at least one element"),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()
