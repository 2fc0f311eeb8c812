"""What the AUC and the Brier score share: K evaluation times, and censoring weights.

At a time t, the cases are the events up to and including t, each weighted by 1 / G(time-). The
survivors are the rows that end after t or are censored at t, weighted by 1 / G(t-). This is the
convention of R's `survival::rttright`. stats/_life_table.py defines ranks and exit indices.

With competing risks, the life table and G are those of the events of all causes. Only the events
of the scored cause are cases. A competing event up to and including t is a control, and is weighted
as a case is.

With delayed entry, the W of stats/_delayed_entry.py replaces 1 / G, and a row is a survivor only at
the times after its `start`. A row's case weight multiplies its censoring weight.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from survext._common.time_dtypes import searchsorted_times
from survext._validation.columns import convert_column
from survext._validation.violations import Violation, find_grid_violations, raise_if_invalid
from survext.metrics._functional.arguments import Estimate, convert_weights
from survext.metrics._functional.cohort import Cohort
from survext.metrics._functional.result import MetricResult
from survext.stats._delayed_entry import (
    EntryWeights,
    compute_entry_index,
    compute_rank_influence,
    count_thresholds,
    estimate_entry_weights,
)
from survext.stats._life_table import (
    IpcwDerivatives,
    LifeTable,
    compute_ipcw_curve,
    compute_ipcw_derivatives,
    compute_ipcw_influence,
    get_left_limits,
    sum_by_rank,
)


class EvaluationTimes(NamedTuple):
    """Each tensor has shape (K,), except `entry_index`."""

    new_time: Tensor
    left_rank: Tensor  # int32: the number of distinct times < new_time.
    right_rank: Tensor  # int32: the number of distinct times <= new_time.
    first_survivor_exit: Tensor  # int32: the survivors are the rows from this exit index on.
    source_row: Tensor | None  # For default times, the input row that each is taken from.
    entry_index: Tensor | None = None  # (n,), with `start`: the first time after each row's entry.


class CensoringWeights(NamedTuple):
    per_row: Tensor  # (n,), float64. Only the events' weights are used.
    per_time: Tensor  # (K,), float64: the weight of the survivors.


def get_times_of_rows(cohort: Cohort, rows: Tensor) -> EvaluationTimes:
    """The times of `rows` must be strictly increasing."""
    table, rank, entry_index = cohort.table, cohort.table.rank[rows], None
    source_row = rows if cohort.input_row is None else cohort.input_row[rows].int()
    if table.entry_rank is not None:
        entry_index = count_thresholds(rank + 1, table.entry_rank, len(table.first_row))
    return EvaluationTimes(table.time[rows], rank, rank + 1, 2 * rank + 1, source_row, entry_index)


def convert_new_time(cohort: Cohort, new_time: Any) -> EvaluationTimes:
    table = cohort.table
    new_time = convert_column("new_time", new_time, table.time.device).clone()
    if len(new_time) == 0:
        raise ValueError("new_time must have at least 1 value; got 0")
    raise_if_invalid(find_grid_violations(new_time, name="new_time"))
    left_rank = searchsorted_times(new_time, table.distinct_time, right=False).int()
    right_rank = searchsorted_times(new_time, table.distinct_time).int()
    # The sum is 2 r + 1 (the censorings) at the time of rank r, and 2 r just before that time.
    first_survivor_exit, entry_index = left_rank + right_rank, None
    if cohort.start is not None:
        entry_index = compute_entry_index(table, cohort.start, new_time, first_survivor_exit)
    return EvaluationTimes(new_time, left_rank, right_rank, first_survivor_exit, None, entry_index)


def get_entered_mask(times: EvaluationTimes, time_slice: slice, rows: slice | Tensor) -> Tensor:
    """Returns (times, rows): whether each row has entered by each time. Requires `start`."""
    assert times.entry_index is not None
    time_index = torch.arange(len(times.new_time), device=times.entry_index.device)
    return times.entry_index[rows] <= time_index[time_slice, None]


def validate_column_count(estimate: Estimate, times: EvaluationTimes) -> None:
    if times.source_row is None:
        expected, meaning = len(times.new_time), "each value of new_time"
    else:
        expected, meaning = len(estimate.values), "each row, because new_time is None"
    if estimate.column_count != expected:
        raise ValueError(
            f"estimate must have {expected} columns, one for {meaning}; got {estimate.column_count}"
        )


def get_estimate_columns(estimate: Tensor, times: EvaluationTimes) -> Tensor:
    """Returns (K,): the column of `estimate` for each time."""
    if estimate.shape[1] == 1:
        return torch.zeros_like(times.left_rank)
    if times.source_row is not None:
        return times.source_row
    return torch.arange(len(times.new_time), dtype=torch.int32, device=times.new_time.device)


def estimate_censoring_weights(
    table: LifeTable, times: EvaluationTimes, counts: Tensor | None = None
) -> CensoringWeights:
    """Returns `get_ipcw` of the table's rows, with row i repeated `counts[i]` times."""
    if times.entry_index is not None:
        weights = estimate_entry_weights(table, times.entry_index, times.left_rank, counts)
        return CensoringWeights(get_left_limits(table, weights.per_rank), weights.per_time)
    curve = compute_ipcw_curve(table, counts)
    return CensoringWeights(get_left_limits(table, curve), curve[times.left_rank])


def resolve_censoring_weights(
    cohort: Cohort, times: EvaluationTimes, weight: Any, weight_new_time: Any
) -> CensoringWeights:
    """Converts the caller's weights, or estimates them if `weight` is None."""
    device = cohort.table.time.device
    if weight is None:
        per_row, per_time = estimate_censoring_weights(cohort.table, times, cohort.case_weight)
        if weight_new_time is None:
            return CensoringWeights(per_row, per_time)
    else:
        input_weight = convert_weights("weight", weight, cohort.input_row_count, device)
        per_row = cohort.select_rows(input_weight)
        if times.source_row is not None:
            return CensoringWeights(per_row, input_weight[times.source_row])
        if weight_new_time is None:
            raise ValueError("weight_new_time is required when weight and new_time are given")
    per_time = convert_weights("weight_new_time", weight_new_time, len(times.new_time), device)
    return CensoringWeights(per_row, per_time)


def find_zero_weights(times: EvaluationTimes, weights: CensoringWeights) -> Violation:
    rule = (
        "a time whose censoring weight (weight_new_time) is not 0. A weight of 0 means that "
        "follow-up ended before that time"
    )
    if times.entry_index is not None:
        rule += (
            ", that no row is at risk then (start < new_time <= time), or that an earlier risk set "
            "had only events, which takes the Kaplan-Meier estimate to 0. To skip small early risk "
            "sets, keep the rows with time > t0 and pass start.clamp(min=t0)"
        )
    return Violation(weights.per_time == 0, "new_time", times.new_time, rule)


def mark_invalid_times(violations: Sequence[Violation], raise_on_invalid: bool) -> Tensor:
    """Returns (K,): the union of the masks. If `raise_on_invalid`, raises unless it is empty."""
    if raise_on_invalid:
        raise_if_invalid(violations)
    return functools.reduce(torch.logical_or, (violation.invalid for violation in violations))


@dataclass(frozen=True, eq=False)
class TimeDependentResult(MetricResult):
    """Each row is one subject. See `Cohort` for the fields."""

    table: LifeTable
    times: EvaluationTimes
    weights: CensoringWeights
    # The defaults also apply to a pickle that predates these fields.
    start: Tensor | None = field(default=None, kw_only=True)
    case_weight: Tensor | None = field(default=None, kw_only=True)
    input_row: Tensor | None = field(default=None, kw_only=True)

    def get_event(self) -> Tensor:
        return self.table.event if self.labels is None else self.labels.code

    def get_pairing_arguments(self) -> dict[str, Tensor | str | None]:
        times = {"time": self.table.time, "new_time": self.times.new_time}
        rows = {"case_weight": self.case_weight, "start": self.start}
        return {**rows, **super().get_pairing_arguments(), **times}

    @functools.cached_property
    def total_weight(self) -> float:
        return self.subject_count if self.case_weight is None else float(self.case_weight.sum())

    def get_counts(self) -> Tensor:
        """Returns (n,): the case weights, which are 1 by default."""
        if self.case_weight is None:
            return torch.ones_like(self.weights.per_row)
        return self.case_weight

    def draw_bootstrap_counts(self) -> Tensor:
        """Returns (n,): the case weights of a resample."""
        counts = super().draw_bootstrap_counts()
        return counts if self.case_weight is None else counts.mul_(self.case_weight)

    @functools.cached_property
    def time_order(self) -> Tensor:
        """(n,): the rows, stably sorted by time."""
        return self.table.rank.argsort(stable=True)

    def get_input_order(self) -> Tensor:
        """Returns `time_order` as indices into the arguments."""
        return self.time_order if self.input_row is None else self.input_row[self.time_order]

    @functools.cached_property
    def has_estimated_weights(self) -> bool:
        """Whether the weights are `get_ipcw` of these rows, to float32 accuracy.

        If so, inference accounts for their estimation. Other weights are treated as fixed.
        """
        estimated = estimate_censoring_weights(self.table, self.times, self.case_weight)
        event = self.table.event
        is_close = functools.partial(torch.allclose, rtol=1e-5, atol=0)
        return is_close(self.weights.per_row[event], estimated.per_row[event]) and is_close(
            self.weights.per_time, estimated.per_time
        )

    @functools.cached_property
    def _ipcw_derivatives(self) -> IpcwDerivatives:
        return compute_ipcw_derivatives(self.table)

    @functools.cached_property
    def _entry_weights(self) -> EntryWeights:
        times = self.times
        return estimate_entry_weights(
            self.table, times.entry_index, times.left_rank, self.case_weight
        )

    def compute_weight_influence(
        self, event_terms: Tensor, survivor_terms: Tensor, time_slice: slice
    ) -> Tensor:
        """Returns (times, n): the influence through G alone, if `has_estimated_weights`.

        The arguments, each (times, n), are the derivatives of each value in the log of each row's
        censoring weight as an event and as a survivor, divided by the row's case weight.
        """
        if self.case_weight is not None:
            event_terms = event_terms * self.case_weight
            survivor_terms = survivor_terms * self.case_weight
        weighted_sums = sum_by_rank(self.table, event_terms)
        survivor_total = survivor_terms.sum(1, keepdim=True)
        if self.start is not None or self.case_weight is not None:
            return self._compute_entry_influence(weighted_sums, survivor_total, time_slice)
        # A time after the last rank has no survivors, so its total of 0 may go in any column.
        rank = self.times.left_rank[time_slice, None].clamp_max(weighted_sums.shape[1] - 1)
        weighted_sums.scatter_add_(1, rank.long(), survivor_total)
        return compute_ipcw_influence(self.table, self._ipcw_derivatives, weighted_sums)

    def _compute_entry_influence(
        self, rank_sums: Tensor, survivor_total: Tensor, time_slice: slice
    ) -> Tensor:
        """The influence through each factor of N S(t-) / Y(t)."""
        weights, left_rank = self._entry_weights, self.times.left_rank[time_slice, None]
        influence = compute_rank_influence(
            self.table, weights, rank_sums, survivor_total, left_rank
        )
        is_at_risk = self.table.rank >= left_rank
        if self.start is not None:
            is_at_risk &= get_entered_mask(self.times, time_slice, slice(None))
        survivor_mean = (survivor_total / weights.at_risk_total[time_slice, None]).nan_to_num_()
        influence -= survivor_mean * is_at_risk
        return influence.add_((rank_sums.sum(1, keepdim=True) + survivor_total) / self.total_weight)

    def compute_resample_weights(self, counts: Tensor) -> CensoringWeights:
        if self.has_estimated_weights:
            return estimate_censoring_weights(self.table, self.times, counts)
        return self.weights

    def scale_influence(self, influence: Tensor) -> Tensor:
        """Scales the derivatives in the case weights, in place, so that their squares add up to the
        variance. That includes the factor n / (n - 1).
        """
        if self.case_weight is not None:
            influence.mul_(self.case_weight)
        count = self.subject_count
        return influence.mul_((count / (count - 1)) ** 0.5 if count > 1 else torch.nan)

    def gather_sorted_estimate(self) -> Tensor:
        """Returns (n, K): the estimate at each time, with its rows in `time_order`."""
        device = self.estimate.device
        values = self.estimate[self.time_order.to(device)]
        if values.shape[1] == 1:
            return values.expand(-1, len(self.value))
        return values[:, get_estimate_columns(values, self.times).to(device)]
