"""The inverse probability of being under observation, for rows with delayed entry.

A row is at risk at t if start < t <= time. With N the total weight of the rows, Y(t) that of the
rows at risk and S the Kaplan-Meier estimate on these risk sets, the weight is
W(t) = N S(t-) / Y(t). Without delayed entry it equals 1 / G(t-).

The rows with the earliest `start` also count as at risk at that instant, which precedes every
event. So a `start` of 0 gives the weight 1 at time 0, as no `start` does.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from survext._common.cumulative_product import multiply_cumulatively_
from survext._common.outcomes import Outcomes
from survext._common.time_dtypes import searchsorted_times
from survext.stats._life_table import (
    LifeTable,
    accumulate_by_exit,
    build_life_table,
    count_at_risk,
)


class EntryWeights(NamedTuple):
    """W, and its factors. The first three fields are (R,), and the others (K,). All are float64."""

    per_rank: Tensor
    before_events: Tensor  # Y
    after_events: Tensor  # Y without the events at the time.
    per_time: Tensor
    at_risk_total: Tensor  # Y


def build_entry_table(outcomes: Outcomes) -> LifeTable:
    """`build_life_table`, with the rows of the earliest `start` at risk from the first rank on."""
    table, start = build_life_table(outcomes), outcomes.start
    if table.entry_rank is not None and start is not None and len(start) > 0:
        table.entry_rank.masked_fill_(start == start.min(), 0)
    return table


def count_thresholds(thresholds: Tensor, values: Tensor, max_value: int) -> Tensor:
    """Counts the `thresholds` that are at most each of `values`. Both are in [0, `max_value`].

    A lookup table is several times faster than a binary search for each value.
    """
    counts = values.new_zeros(max_value + 1)
    counts.index_add_(0, thresholds, torch.ones_like(thresholds, dtype=counts.dtype))
    return counts.cumsum_(0).index_select(0, values)


def count_survived_times(table: LifeTable, first_survivor_exit: Tensor) -> Tensor:
    """Returns (n,): the number of times at which each row has not yet exited."""
    return count_thresholds(first_survivor_exit, table.exit_index, 2 * len(table.first_row))


def compute_entry_index(
    table: LifeTable, start: Tensor, new_time: Tensor, first_survivor_exit: Tensor
) -> Tensor:
    """Returns (n,), int64: how many of the increasing `new_time` precede each row's entry."""
    earliest = start.min()
    earliest_index = searchsorted_times(earliest[None], new_time, right=False)
    entry_index = torch.where(
        start == earliest, earliest_index, searchsorted_times(start, new_time)
    )
    if start.dtype == table.time.dtype == new_time.dtype:
        return entry_index
    # Rounding to the dtype of `new_time` must not move an entry after its row's exit.
    return entry_index.minimum(count_survived_times(table, first_survivor_exit))


def accumulate_by_entry(entry_index: Tensor, values: Tensor, time_count: int) -> Tensor:
    """Reduces (..., n) to (..., K + 1). Element k sums the rows that have entered by time k."""
    sums = values.new_zeros(*values.shape[:-1], time_count + 1)
    return sums.scatter_add_(-1, entry_index.expand_as(values), values).cumsum_(-1)


def sum_remaining_rows(
    table: LifeTable, entry_index: Tensor | None, first_exit: Tensor, weight: Tensor | None
) -> Tensor:
    """Returns (K,): the weight of the rows that have entered, from exit index `first_exit` on."""
    if weight is None:
        values = torch.ones_like(table.rank, dtype=torch.float64)[None]
    else:  # A difference of sums has a rounding error. The exact count detects an empty set.
        values = torch.stack([weight, weight.sign()])
    exited = accumulate_by_exit(table, values)
    if entry_index is None:
        entered = exited[:, -1:]
    else:
        entered = accumulate_by_entry(entry_index, values, len(first_exit))[:, :-1]
    totals = entered - exited.gather(1, first_exit.long().expand(len(values), -1))
    return totals[0].clamp_min(0) * (totals[-1] > 0)


def estimate_entry_weights(
    table: LifeTable, entry_index: Tensor | None, left_rank: Tensor, weight: Tensor | None
) -> EntryWeights:
    """Returns W at the distinct times, and at K times that each follow `left_rank` distinct times.

    W is 0 where no row is at risk or S(t-) is 0. The exception is a time after a last exit that
    takes S to 0, where W keeps its last value, as 1 / G does.
    """
    before, after, _ = count_at_risk(table, weight)
    total_weight = len(table.rank) if weight is None else weight.sum()
    survival = multiply_cumulatively_((after / before).nan_to_num_(nan=1))
    scaled_survival = pad(survival, (1, 0), value=1).mul_(total_weight)
    per_rank = (scaled_survival[:-1] / before).nan_to_num_(posinf=0)
    if len(left_rank) == 0:
        return EntryWeights(per_rank, before, after, per_rank[:0], per_rank[:0])

    at_risk_total = sum_remaining_rows(table, entry_index, 2 * left_rank, weight)
    per_time = (scaled_survival[left_rank] / at_risk_total).nan_to_num_(posinf=0)
    last_rank = (table.rank if weight is None else table.rank * (weight > 0)).amax(0, keepdim=True)
    is_after_last_event = (left_rank > last_rank) & (scaled_survival[-1] == 0)
    per_time = torch.where(is_after_last_event, per_rank[last_rank], per_time)
    return EntryWeights(per_rank, before, after, per_time, at_risk_total)


def compute_rank_influence(
    table: LifeTable, weights: EntryWeights, rank_sums: Tensor, time_sum: Tensor, left_rank: Tensor
) -> Tensor:
    """Returns (k, n): the derivative of k sums in each row's weight, through the ranks' risk sets.

    `rank_sums`, (k, R), holds the terms of each sum that are proportional to W at each rank.
    `time_sum`, (k, 1), holds those that are proportional to W at a time that follows `left_rank`,
    (k, 1), ranks. The derivatives through N, and through Y at that time, are left to the caller.
    """
    inverse_before, inverse_after = (
        count.reciprocal().nan_to_num_(posinf=0)
        for count in (weights.before_events, weights.after_events)
    )
    # The terms that contain each rank's factor of S, which is after_events / before_events.
    dependent_sums = pad(rank_sums[:, 1:].flip(1).cumsum_(1).flip(1), (0, 1))
    dependent_sums += time_sum * (
        torch.arange(rank_sums.shape[1], device=time_sum.device) < left_rank
    )
    at_risk_terms = dependent_sums * (inverse_after - inverse_before) - rank_sums * inverse_before
    prefix_sums = pad(at_risk_terms.cumsum_(1), (1, 0))
    event_sums = prefix_sums[:, 1:] - dependent_sums.mul_(inverse_after)
    per_exit = torch.stack([event_sums, prefix_sums[:, 1:]], 2).flatten(1)
    influence = per_exit.gather(1, table.exit_index.expand(len(per_exit), -1))
    if table.entry_rank is not None:
        influence -= prefix_sums.gather(1, table.entry_rank.expand_as(influence))
    return influence
