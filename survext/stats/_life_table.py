"""Counts at each distinct time, and the product-limit estimates that follow from them.

There are n rows and R distinct times. A row's rank is the index of its time among the distinct
times. Events precede censorings at the same time, so a row's exit index, 2 * rank for an event and
2 * rank + 1 for a censoring, gives the order in which rows leave the risk set.

A curve has shape (R + 1,). Element r is its value just before the time of rank r, and element
r + 1 is its value at that time.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from survext._common.conversion import to_tensor
from survext._common.cumulative_product import multiply_cumulatively_
from survext._common.outcomes import Outcomes
from survext._common.time_dtypes import promote_time_dtypes, searchsorted_times
from survext._validation.columns import convert_column
from survext._validation.outcomes import check_outcome_values
from survext._validation.violations import find_nan, raise_if_invalid
from survext.ops.time_ranks import compute_time_ranks


class AtRiskCounts(NamedTuple):
    """The total weight at risk at each distinct time. Each field is (R,), float64."""

    before_events: Tensor
    after_events: Tensor
    after_censorings: Tensor


@dataclass(frozen=True, eq=False)
class LifeTable:
    """Sorted outcomes. One table serves any row weights, such as each bootstrap resample's."""

    event: Tensor  # (n,), bool
    time: Tensor  # (n,)
    rank: Tensor  # (n,), int32. Empty if the table was built without `per_row`.
    first_row: Tensor  # (R,), int32: the first event at each time, or else the first row.
    entry_rank: Tensor | None  # (n,): the first rank at which the row is at risk. None means 0.
    # `TimeRanks.at_risk_counts`, or None with `start`, for which the sort does not count.
    unweighted_counts: Tensor | None

    @functools.cached_property
    def distinct_time(self) -> Tensor:
        """(R,), ascending."""
        return self.time.index_select(0, self.first_row)

    @functools.cached_property
    def exit_index(self) -> Tensor:
        """(n,), int64."""
        return self.event.logical_not().long().add_(self.rank, alpha=2)


def build_life_table(outcomes: Outcomes, per_row: bool = True) -> LifeTable:
    """Sorts `outcomes`, ignoring `strata` and `weight`. Raises InvalidValueError if invalid.

    `per_row=False` skips the rows' ranks. The table then supports only unweighted curves.
    """
    event, time, start = outcomes.event, outcomes.time, outcomes.start
    if start is not None:
        check_outcome_values(outcomes)
    has_start = start is not None
    ranks = compute_time_ranks(
        event,
        time,
        None,
        check=True,
        include_rank=per_row or has_start,
        include_counts=not has_start,
    )
    entry_rank, counts = None, None if has_start else ranks.at_risk_counts
    if start is not None:
        points, start = promote_time_dtypes(time[ranks.first_row], start.contiguous())
        entry_rank = torch.searchsorted(points, start, right=True)
    return LifeTable(event.bool(), time, ranks.rank, ranks.first_row, entry_rank, counts)


def stratify_life_table(table: LifeTable, strata: Tensor) -> LifeTable:
    """Ranks the (stratum, time) pairs, so that no risk set has rows of two strata.

    `strata` is (n,), int64, from 0 up. Only `event`, `rank` and `entry_rank` of `table` are read,
    and its ranks are the times of the result.
    """
    ranks = compute_time_ranks(table.event, table.rank, strata, check=False, include_rank=True)
    rank_strata = strata.index_select(0, ranks.first_row)
    if table.entry_rank is None:
        rank_counts = torch.bincount(rank_strata)
        entry_rank = (rank_counts.cumsum(0) - rank_counts).index_select(0, strata)
    else:
        stride = 2**31  # Exceeds every rank.
        keys = table.rank.index_select(0, ranks.first_row).long().add_(rank_strata, alpha=stride)
        entry_rank = torch.searchsorted(keys, table.entry_rank.add(strata, alpha=stride))
    return LifeTable(table.event, table.rank, ranks.rank, ranks.first_row, entry_rank, None)


def _compute_suffix_sums(values: Tensor) -> Tensor:
    """Returns the inclusive suffix sums along the last dimension."""
    return values.flip(-1).cumsum_(-1).flip(-1)


def sum_by_rank(table: LifeTable, values: Tensor) -> Tensor:
    """Reduces (..., n) to (..., R)."""
    sums = values.new_zeros(*values.shape[:-1], len(table.first_row))
    return sums.scatter_add_(-1, table.rank.long().expand_as(values), values)


def accumulate_by_exit(table: LifeTable, values: Tensor) -> Tensor:
    """Reduces (..., n) to (..., 2 R + 1). Element i sums the rows whose exit index is below i."""
    sums = values.new_zeros(*values.shape[:-1], 2 * len(table.first_row) + 1)
    sums[..., 1:].scatter_add_(-1, table.exit_index.expand_as(values), values)
    return sums.cumsum_(-1)


def _view_unweighted_counts(table: LifeTable, stage: int) -> Tensor:
    """Returns the field of `AtRiskCounts` with index `stage`, in one tensor operation.

    The fields are `counts[0, :R]`, `counts[1, :R]` and `counts[0, 1 : R + 1]`.
    """
    counts = table.unweighted_counts
    assert counts is not None
    offset = counts.storage_offset() + (0, counts.shape[1], 1)[stage]
    return counts.as_strided(table.first_row.shape, (1,), offset)


def count_at_risk(table: LifeTable, weight: Tensor | None = None) -> AtRiskCounts:
    """Row i counts `weight[i]` times, or once if `weight` is None."""
    if weight is None and table.unweighted_counts is not None:
        return AtRiskCounts(*[_view_unweighted_counts(table, stage) for stage in range(3)])
    is_weighted = weight is not None
    weight = (torch.ones_like(table.rank) if weight is None else weight).double()
    if table.entry_rank is not None:  # A censored row with `start == time` is never at risk.
        weight = weight * (table.entry_rank <= table.rank)
    exit_counts = weight.new_zeros(len(table.first_row) + 1, 2)
    exit_counts.view(-1).scatter_add_(0, table.exit_index, weight)
    event_count, censored_count = exit_counts.unbind(1)
    net_exit_count = censored_count + event_count
    if table.entry_rank is not None:
        net_exit_count.scatter_add_(0, table.entry_rank, -weight)
    after_censorings = _compute_suffix_sums(net_exit_count[1:]).clamp_min_(0)
    if is_weighted and table.entry_rank is not None:
        # Entries cancel exits only up to rounding, so row counts decide which risk sets are empty.
        is_unmasked = (weight != 0).long()
        net_entry_count = is_unmasked.new_zeros(len(table.first_row) + 1)
        net_entry_count.scatter_add_(0, table.entry_rank, is_unmasked)
        net_entry_count = net_entry_count[:-1] - sum_by_rank(table, is_unmasked)
        after_censorings.masked_fill_(net_entry_count.cumsum_(0) <= 0, 0)
    after_events = after_censorings + censored_count[:-1]
    return AtRiskCounts(after_events + event_count[:-1], after_events, after_censorings)


def compute_kaplan_meier(
    table: LifeTable, weight: Tensor | None, censoring_dist: bool, out: Tensor | None = None
) -> Tensor:
    """Returns (R,): the estimate for the events or, if `censoring_dist`, for the censorings."""
    stage = 1 if censoring_dist else 0  # The index in `AtRiskCounts` of the count before the exits.
    if weight is None and table.unweighted_counts is not None:
        before, after = (_view_unweighted_counts(table, index) for index in (stage, stage + 1))
    else:
        before, after = count_at_risk(table, weight)[stage : stage + 2]
    factors = torch.div(after, before, out=out)
    # An empty risk set, 0 / 0, has the factor 1.
    return multiply_cumulatively_(factors.nan_to_num_(nan=1))


def compute_survival_curve(
    table: LifeTable, weight: Tensor | None = None, censoring_dist: bool = False
) -> Tensor:
    """Returns `compute_kaplan_meier` as a curve, which begins with 1."""
    curve = table.first_row.new_ones(table.first_row.shape[0] + 1, dtype=torch.float64)
    compute_kaplan_meier(table, weight, censoring_dist, out=curve[1:])
    return curve


def compute_ipcw_curve(table: LifeTable, weight: Tensor | None = None) -> Tensor:
    """Returns the curve 1 / G, where G is that of the censorings. It is 0 where G is 0."""
    curve = compute_survival_curve(table, weight, censoring_dist=True)
    return curve.reciprocal_().nan_to_num_(posinf=0)


def get_left_limits(table: LifeTable, curve: Tensor) -> Tensor:
    """Returns (n,): the value of `curve` just before each row's time."""
    return curve.index_select(0, table.rank)


def compute_row_ipcw(outcomes: Outcomes) -> Tensor:
    """Returns (n,): 1 / G(time-), with G estimated in each stratum under `outcomes.weight`.

    `outcomes.start` must be None, and `outcomes.weight` float64 or None.
    """
    if outcomes.strata is None:
        table = build_life_table(outcomes)
        return get_left_limits(table, compute_ipcw_curve(table, outcomes.weight))
    # Ranks are numbered across the strata, and a row enters at the first rank of its stratum.
    event, time = outcomes.event, outcomes.time
    ranks = compute_time_ranks(event, time, outcomes.strata, check=True, include_rank=True)
    rank, first_row = ranks.rank, ranks.first_row
    strata = outcomes.strata.long().contiguous()
    entry_rank = torch.searchsorted(strata[first_row], strata)
    table = LifeTable(event.bool(), time, rank, first_row, entry_rank, None)
    counts = count_at_risk(table, outcomes.weight)
    # A factor of 0 ends its stratum's follow-up, so no row of non-zero weight depends on it.
    log_factors = (counts.after_events / counts.after_censorings).log_().nan_to_num_(posinf=0)
    log_curve = pad(log_factors.cumsum_(0), (1, 0))
    return (log_curve[rank] - log_curve[entry_rank]).exp_()


def evaluate_curve(
    curve: Tensor,
    distinct_time: Tensor,
    new_time: Any,
    left_limit: bool = False,
    raise_on_invalid: bool = True,
) -> Tensor:
    """Returns `curve` at `new_time` of any shape or, if `left_limit`, just before it.

    A NaN in `new_time` raises InvalidValueError if `raise_on_invalid`, and otherwise gives NaN.
    If `raise_on_invalid`, `curve` may be (R + 1, C), and the result then ends with C.
    """
    new_time = to_tensor("new_time", new_time).detach()
    flat_time = convert_column("new_time", new_time.flatten(), distinct_time.device)
    values = curve.index_select(0, searchsorted_times(flat_time, distinct_time, not left_limit))
    violation = find_nan("new_time", flat_time)
    if raise_on_invalid:
        raise_if_invalid([violation])
    else:
        values.masked_fill_(violation.invalid, torch.nan)
    return values.view(new_time.shape + curve.shape[1:])


class IpcwDerivatives(NamedTuple):
    """The derivatives of one time's term of -log G in a row's weight. Each field is (R,).

    With c rows censored at the time and m rows left afterwards, the term is log(1 + c / m). Its
    derivative is 1 / m - (1 / m) c / (m + c) for one of the c rows, and -(1 / m) c / (m + c) for
    one of the m rows.
    """

    inverse_remaining_count: Tensor  # 1 / m, or 0 if m is 0.
    censoring_hazard: Tensor  # c / (m + c)


def compute_ipcw_derivatives(table: LifeTable) -> IpcwDerivatives:
    counts = count_at_risk(table)
    censored_count = counts.after_events - counts.after_censorings
    return IpcwDerivatives(
        inverse_remaining_count=counts.after_censorings.reciprocal().nan_to_num_(posinf=0),
        censoring_hazard=(censored_count / counts.after_events).nan_to_num_(),
    )


def compute_ipcw_influence(
    table: LifeTable, derivatives: IpcwDerivatives, weighted_sums: Tensor
) -> Tensor:
    """Returns (k, n): the derivative of k sums in each row's weight, through G alone.

    `weighted_sums` is (k, R). Column r holds the terms of each sum that are proportional to 1 / G
    just before the time of rank r, and so depend on the censorings at the ranks below r.
    """
    dependent_sums = pad(_compute_suffix_sums(weighted_sums[:, 1:]), (0, 1))
    censored_term = dependent_sums.mul_(derivatives.inverse_remaining_count)
    at_risk_term = pad((censored_term * derivatives.censoring_hazard).cumsum_(-1), (1, 0))
    per_exit = torch.stack([-at_risk_term[:, :-1], censored_term - at_risk_term[:, 1:]], -1)
    return per_exit.flatten(1).gather(1, table.exit_index.expand(len(weighted_sums), -1))
