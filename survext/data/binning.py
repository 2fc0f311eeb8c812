"""Divides follow-up into intervals, for the discrete-time and piecewise-exponential losses."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from survext._common.conversion import to_tensor
from survext._common.time_dtypes import promote_time_dtypes, searchsorted_times
from survext._validation.arguments import validate_positive_int
from survext._validation.columns import convert_column
from survext._validation.outcomes import check_outcome_values, validate_outcome_columns
from survext._validation.step_hazards import find_invalid_cuts
from survext._validation.violations import raise_if_invalid
from survext.data._partial_intervals import HAZARD_RATIO, IntervalExits, find_last_edge

# A censoring time is concentrated if it has at least this many rows, and over this fraction of the
# rows at risk. Counting such rows for all or none of an interval biases its hazard.
_MIN_CONCENTRATED_COUNT = 10
_MIN_CONCENTRATED_FRACTION = 0.1

# The most by which one interval's labels may bias a risk group's survival probability.
_MAX_SURVIVAL_BIAS = 0.02


class _ConcentratedCensoring(NamedTuple):
    time: Tensor
    censored_count: Tensor
    at_risk_count: Tensor


def _convert_labels(
    event: Any, time: Any, start: Any = None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns a bool `event`, `time` and `start`, with one shape: (n,) or (n, T)."""
    time = to_tensor("time", time).detach()
    if start is not None:
        start = to_tensor("start", start).detach().to(time.device)
    event = to_tensor("event", event).to(time.device)
    outcomes = validate_outcome_columns(event, time, start=start)
    outcomes = outcomes.broadcast_columns()
    check_outcome_values(outcomes)
    return outcomes.event == 1, outcomes.time, outcomes.start


def _split_outcomes(*labels: Tensor) -> Iterable[tuple[Tensor, ...]]:
    """Returns views of each outcome's column in `labels`, which are all (n,) or all (n, T)."""
    return [labels] if labels[0].ndim == 1 else zip(*(x.T for x in labels), strict=True)


def _find_concentrated_censoring(event: Tensor, time: Tensor) -> Iterator[_ConcentratedCensoring]:
    """Yields the concentrated censoring times above 0 of each outcome."""
    for is_event, exit_time in _split_outcomes(event, time):
        times, counts = exit_time[~is_event].unique(return_counts=True)
        is_candidate = (counts >= _MIN_CONCENTRATED_COUNT) & (times > 0)
        times, counts = times[is_candidate], counts[is_candidate]
        if len(times) > 0:
            at_risk_counts = len(exit_time) - torch.searchsorted(exit_time.sort().values, times)
            mask = counts.double() / at_risk_counts > _MIN_CONCENTRATED_FRACTION
            yield _ConcentratedCensoring(times[mask], counts[mask], at_risk_counts[mask])


def _reject_concentrated_censoring(event: Tensor, time: Tensor, edges: Tensor) -> None:
    for censoring in _find_concentrated_censoring(event, time):
        interval = searchsorted_times(censoring.time, edges, right=False)
        is_inside = (interval == searchsorted_times(censoring.time, edges)) & (
            interval < len(edges)
        )
        if is_inside.any():
            value, censored_count, at_risk_count = (x[is_inside][0].item() for x in censoring)
            raise ValueError(
                f"{censored_count} of the {at_risk_count} rows at risk are censored at time "
                f"{value}, inside interval {int(interval[is_inside][0])}, whose hazard would be "
                f"biased. Add {censoring.time[is_inside].tolist()} to edges, or use "
                "survext.loss.piecewise, which takes the times themselves"
            )


def _reject_biased_intervals(survival_bias: Tensor, bounds: Tensor) -> None:
    interval = int(survival_bias.argmax())
    if survival_bias[interval] > _MAX_SURVIVAL_BIAS:
        left, right = bounds[interval : interval + 2].tolist()
        raise ValueError(
            f"Interval {interval} of edges, ({left:g}, {right:g}], has too much censoring for a "
            f"discrete-time label: survival would be biased by {survival_bias[interval]:.3f} for "
            f"rows with {HAZARD_RATIO} times or 1/{HAZARD_RATIO} of the cohort's hazard. End edges "
            "earlier, as compute_quantile_edges does, or use more intervals, or use "
            "survext.loss.piecewise, which takes the times themselves"
        )


def discretize_time(event: Any, time: Any, edges: Any, start: Any = None) -> tuple[Tensor, Tensor]:
    """Converts times to the labels of `survext.loss.discrete.neg_log_likelihood`.

    An event gets the interval that contains it. A censored row gets that interval only if it
    covered at least half of it, and otherwise the one before, which may be -1. A row that outlasts
    the last edge is censored there.

    Where the rows show that this half rule would bias an interval's hazard, the threshold moves
    from the midpoint to the time at which the hazard equals the Nelson-Aalen estimate. So convert a
    whole data set in one call. ValueError is raised in two cases that no threshold suits:

    - A time strictly inside an interval has at least 10 censored rows, and they are over a tenth of
      the rows at risk.
    - Under a quarter of an interval's rows would reach its end uncensored, and its labels would
      bias survival by over 0.02 for rows with 3 times or a third of the cohort's hazard. A long
      interval that ends at `time.max()` often does that.

    Args:
        event: 1 or True where the row ends in an event, 0 or False where it is censored: (n,), or
            (n, T) for T outcomes.
        time: When the row ends: (n,) or (n, T).
        edges: The K right edges: positive and strictly increasing. Interval k is
            (edges[k - 1], edges[k]], and the first begins at 0.
        start: When the row begins, for delayed entry: (n,) or (n, T). A row is at risk only in the
            intervals that begin at or after `start`, so an event in the interval of entry becomes
            False. Give the loss the index of the first such interval, as `first_interval`.

    Returns:
        `event` as bool and `interval` as int64, both with the shape of `event`.

    Example:
        >>> discretize_time([1, 0, 0, 1], [1.2, 1.2, 1.8, 2.5], edges=[1, 2])
        (tensor([ True, False, False, False]), tensor([1, 0, 1, 1]))
    """
    event, time, start = _convert_labels(event, time, start)
    edges = convert_column("edges", edges, time.device)
    if len(edges) == 0:
        raise ValueError("edges must have at least one element")
    raise_if_invalid([find_invalid_cuts(edges, "edges")])
    _reject_concentrated_censoring(event, time, edges)

    interval = searchsorted_times(time, edges, right=False)
    first_interval = torch.zeros_like(interval)
    if start is not None:
        first_interval = searchsorted_times(start, pad(edges, (1, 0)), right=False)
    is_inside, last_interval = interval < len(edges), interval.clamp_max(len(edges) - 1)
    time, bounds = promote_time_dtypes(time, pad(edges, (1, 0)))
    left, right = bounds[last_interval], bounds[last_interval + 1]
    is_counted = event | (time - left >= right - time)
    for *labels, mask in _split_outcomes(event, time, interval, first_interval, is_counted):
        exits = IntervalExits(bounds[1:], *labels)
        mask.copy_(exits.correct_half_rule(mask))
        _reject_biased_intervals(exits.estimate_survival_bias(mask), bounds)
    is_event = event & is_inside & (first_interval <= interval)
    return is_event, torch.where(is_counted | (time >= right), last_interval, last_interval - 1)


def _select_quantiles(event_times: Tensor, end: Tensor, interval_count: int) -> Tensor:
    """Returns interval_count - 1 distinct event times before `end`, near the quantiles."""
    candidates, counts = event_times.unique(return_counts=True)
    candidate_count = int((candidates < end).sum())
    if candidate_count < interval_count - 1:
        raise ValueError(
            f"interval_count must be at most {candidate_count + 1}, because there are "
            f"{candidate_count} distinct event times between 0 and the end of follow-up; "
            f"got {interval_count}"
        )
    position = torch.arange(interval_count - 1, device=end.device)
    index = torch.searchsorted(counts.cumsum(0) * interval_count, (position + 1) * len(event_times))
    # Ties give equal indices. They are moved up, and then down from the end, to distinct ones.
    offset = (index - position).cummax(0).values.clamp_max(candidate_count - len(position))
    selected: Tensor = candidates[position + offset.clamp_min(0)]
    return selected


def _include_required_cuts(cuts: Tensor, required_cuts: Tensor, event_times: Tensor) -> Tensor:
    """Returns len(cuts) sorted cuts that include `required_cuts` if possible, or else `cuts`.

    Each added cut is offset by merging the two adjacent intervals with the fewest events. A merged
    interval may hold at most twice the events of the largest interval of `cuts`: a longer one would
    lose the hazard's shape, and bias the half rule of `discretize_time`.
    """

    def count_events(cuts: Tensor) -> Tensor:
        return torch.bucketize(event_times, cuts).bincount(minlength=len(cuts) + 1)

    max_event_count = 2 * count_events(cuts).max()
    result: Tensor = torch.cat([cuts, required_cuts]).unique()
    event_counts = count_events(result)
    while len(result) > len(cuts):
        merged_counts = event_counts[:-1] + event_counts[1:]
        merged_counts[torch.isin(result, required_cuts)] = max_event_count + 1
        index = int(merged_counts.argmin())
        if merged_counts[index] > max_event_count:
            return cuts
        event_counts[index + 1] = merged_counts[index]
        result, event_counts = (
            torch.cat([values[:index], values[index + 1 :]]) for values in (result, event_counts)
        )
    return result


def compute_quantile_edges(event: Any, time: Any, interval_count: int) -> Tensor:
    """Returns the right edges of intervals that hold about equal numbers of events.

    All edges are observed times. The censoring times that `discretize_time` would reject inside an
    interval replace other edges, if that at most doubles the number of events in the largest
    interval.

    The last edge is the latest time that half of the rows in the last interval would reach
    uncensored. That is `time.max()` if follow-up ends for most rows at once. A later edge would
    bias the discrete-time model, whose labels have no partial intervals.

    Args:
        event: 1 or True where the row ends in an event, 0 or False where it is censored: (n,), or
            (n, T) for T outcomes, whose events are pooled. For competing risks, pass `event > 0`.
        time: When the row ends: (n,) or (n, T).
        interval_count: K. ValueError is raised if there are too few distinct event times for it.

    Returns:
        (K,) strictly increasing times, in the dtype of `time`. They are the `edges` of
        `discretize_time`, and `edges[:-1]` are the `cuts` of the piecewise-exponential loss.

    Example:
        >>> compute_quantile_edges([1, 1, 1, 1, 0], [1, 2, 3, 4, 9], interval_count=2)
        tensor([2, 9])
    """
    interval_count = validate_positive_int("interval_count", interval_count)
    event, time, _ = _convert_labels(event, time)
    if not (time > 0).any():
        raise ValueError("time must have a positive value, to be the last edge")
    end = time.max()
    event_times = time[event & (time > 0)]
    cuts = _select_quantiles(event_times, end, interval_count)
    required_cuts = [
        censoring.time[censoring.time < end]
        for censoring in _find_concentrated_censoring(event, time)
    ]
    if required_cuts:
        cuts = _include_required_cuts(cuts, torch.cat(required_cuts), event_times)
    is_in_last_interval = time > (cuts[-1] if len(cuts) > 0 else 0)
    last_edge = find_last_edge(event[is_in_last_interval], time[is_in_last_interval])
    return torch.cat([cuts, last_edge[None]])
