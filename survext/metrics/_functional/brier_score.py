"""The Brier score, computed on the device of the estimate.

With S the predicted survival, a case has the squared error S^2 and a survivor (1 - S)^2. The score
is their sum under the weights of time_dependent.py, divided by the total case weight.

With a cause, the estimate is its predicted cumulative incidence F. A case has the squared error
(1 - F)^2, and a survivor or a competing event has F^2.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import mse_loss

from survext._common.blocks import get_rows_per_block
from survext._common.conversion import to_tensor
from survext._common.dtypes import get_result_dtype
from survext._common.outcomes import Outcomes
from survext._common.time_dtypes import promote_time_dtypes
from survext._validation.violations import InvalidValueError, Violation, raise_if_invalid
from survext.metrics._functional.arguments import convert_estimate, drop_broadcast_dimensions
from survext.metrics._functional.causes import CauseLabels
from survext.metrics._functional.cohort import Cohort, build_cohort
from survext.metrics._functional.time_dependent import (
    CensoringWeights,
    EvaluationTimes,
    TimeDependentResult,
    convert_new_time,
    find_zero_weights,
    get_entered_mask,
    get_estimate_columns,
    get_times_of_rows,
    mark_invalid_times,
    resolve_censoring_weights,
    validate_column_count,
)
from survext.stats._life_table import LifeTable


def _compute_squared_errors(
    estimate: Tensor, exit_index: Tensor, first_survivor_exit: Tensor, is_case: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Returns the squared errors, and a tensor of their dtype that is 1 for a survivor, else 0.

    The arguments broadcast. `estimate` is a survival probability or, if `is_case` is given, the
    risk of the cause whose events it marks.
    """
    # Arithmetic is faster than a comparison and a cast from bool.
    is_survivor = (exit_index - (first_survivor_exit - 1)).clamp_(0, 1).to(estimate.dtype)
    observed = is_survivor if is_case is None else (1 - is_survivor).mul_(is_case)
    return mse_loss(estimate.expand_as(observed), observed, reduction="none"), is_survivor


def _compute_values(
    estimate: Tensor,
    table: LifeTable,
    times: EvaluationTimes,
    weights: CensoringWeights,
    labels: CauseLabels | None,
    counts: Tensor | None = None,
    permutation: Tensor | None = None,
) -> Tensor:
    """Returns (K,), with row i repeated `counts[i]` times. Differentiable in `estimate`."""
    dtype, time_count = get_result_dtype(estimate), len(times.new_time)
    # float32 holds the exit indices of up to 2**23 rows exactly, which saves a cast in each block.
    index_dtype = dtype if max(len(estimate), time_count) <= 2**23 else torch.int32
    row_data = {
        "exit_index": table.exit_index.to(index_dtype),
        "event_weight": (weights.per_row * table.event).to(dtype),
    }
    if counts is not None:
        row_data["count"] = (counts / counts.mean()).to(dtype)  # Any scale then fits `dtype`.
    if times.entry_index is not None:
        row_data["entry_index"] = times.entry_index.to(index_dtype)
        next_time_index = torch.arange(1, time_count + 1, device=estimate.device).to(index_dtype)
    if labels is not None:
        row_data["is_case"] = labels.is_case.to(dtype)
    if permutation is not None:  # The inverse permutation of the outcomes avoids a matrix copy.
        permutation = permutation.to(estimate.device)
        for name, data in row_data.items():
            row_data[name] = torch.empty_like(data).index_copy_(0, permutation, data)
    first_survivor_exit = times.first_survivor_exit.to(index_dtype)
    survivor_weight = weights.per_time.to(dtype)
    block_size = get_rows_per_block(estimate, time_count)
    total = weights.per_time.new_zeros(time_count)
    for index, block in enumerate(estimate.split(block_size)):
        row_slice = slice(index * block_size, (index + 1) * block_size)
        rows = {name: data[row_slice, None] for name, data in row_data.items()}
        if times.source_row is not None and block.shape[1] > 1:
            block = block.index_select(1, times.source_row)
        errors, is_survivor = _compute_squared_errors(
            block.to(dtype), rows["exit_index"], first_survivor_exit, rows.get("is_case")
        )
        weight = torch.lerp(rows["event_weight"], survivor_weight, is_survivor)  # Exact at 0 and 1.
        if counts is not None:
            weight *= rows["count"]
        if times.entry_index is not None:
            weight *= (next_time_index - rows["entry_index"]).clamp_(0, 1)
        total = total + errors.mul_(weight).sum(0)
    return total / len(estimate)


@dataclass(frozen=True, eq=False)
class BrierResult(TimeDependentResult):
    def compute_residuals(self, time_slice: slice) -> tuple[Tensor, Tensor]:
        """Returns the weighted squared errors of the events and of the survivors: (times, n)."""
        columns = get_estimate_columns(self.estimate, self.times)[time_slice]
        errors, is_survivor = _compute_squared_errors(
            self.estimate.T.index_select(0, columns).double(),
            self.table.exit_index.double(),
            self.times.first_survivor_exit[time_slice, None].double(),
            None if self.labels is None else self.labels.is_case,
        )
        survivor_errors = is_survivor.mul_(errors)
        event_errors = errors.sub_(survivor_errors)
        if self.start is not None:
            survivor_errors *= get_entered_mask(self.times, time_slice, slice(None))
        return (
            event_errors.mul_(self.weights.per_row * self.table.event),
            survivor_errors.mul_(self.weights.per_time[time_slice, None]),
        )

    def compute_influence(self, time_slice: slice) -> Tensor:
        event_residuals, survivor_residuals = self.compute_residuals(time_slice)
        influence = event_residuals + survivor_residuals - self.value[time_slice, None]
        if self.has_estimated_weights:
            influence += self.compute_weight_influence(
                event_residuals, survivor_residuals, time_slice
            )
        return self.scale_influence(influence.div_(self.total_weight))

    def compute_resampled(self, counts: Tensor) -> Tensor:
        weights = self.compute_resample_weights(counts)
        values = _compute_values(
            self.estimate, self.table, self.times, weights, self.labels, counts
        )
        return values.masked_fill_(weights.per_time == 0, torch.nan)

    def compute_permuted(self, permutation: Tensor) -> Tensor:
        return _compute_values(
            self.estimate,
            self.table,
            self.times,
            self.weights,
            self.labels,
            self.case_weight,
            permutation,
        )


def _get_default_times(cohort: Cohort) -> EvaluationTimes:
    """Returns all distinct times, each taken from its first row."""
    table = cohort.table
    rows = torch.arange(len(table.rank), dtype=table.rank.dtype, device=table.rank.device)
    first_rows = table.first_row.scatter_reduce(0, table.rank.long(), rows, "amin")
    return get_times_of_rows(cohort, first_rows)


def _mark_invalid_probabilities(
    estimate: Tensor, cohort: Cohort, times: EvaluationTimes, raise_on_invalid: bool
) -> Tensor | bool:
    """Returns (K,): whether each time's column has a value outside [0, 1]. False if none has."""
    min_value, max_value = drop_broadcast_dimensions(estimate).aminmax()
    if 0 <= min_value <= max_value <= 1:
        return False
    estimate = cohort.restore_rows(estimate)
    is_invalid = ~((estimate >= 0) & (estimate <= 1))
    if raise_on_invalid:
        raise_if_invalid([Violation(is_invalid, "estimate", estimate, "a probability, in [0, 1]")])
    return is_invalid.any(0)[get_estimate_columns(estimate, times)]


def _raise_if_estimate_is_survival(estimate: Tensor, times: EvaluationTimes, cause: int) -> None:
    """Rejects curves that decrease with time and nowhere increase, which no incidence does."""
    columns = get_estimate_columns(estimate, times)
    end_columns = torch.stack([columns[0], columns[-1]])
    first, last = estimate.index_select(1, end_columns).double().unbind(1)
    if not ((last <= first).all() and (last < first).any()):
        return
    blocks = estimate.split(get_rows_per_block(estimate, len(columns)))
    if all((block.index_select(1, columns).double().diff() <= 0).all() for block in blocks):
        raise InvalidValueError(
            f"estimate decreases with time, as a survival probability does. With cause={cause}, it "
            "must be the risk of that cause: its cumulative incidence at each time"
        )


def compute_brier_score(
    estimate: Any,
    outcomes: Outcomes,
    *,
    new_time: Any,
    weight: Any,
    weight_new_time: Any,
    cause: int | None,
    raise_on_invalid: bool,
) -> BrierResult:
    """See `BrierScore.__call__`. The result's `value` is differentiable in `estimate`.

    Unless `raise_on_invalid`, a time of weight 0 or with an estimate outside [0, 1] has a NaN
    value. Any other invalid value raises InvalidValueError.
    """
    estimate = to_tensor("estimate", estimate)
    estimate, cohort = build_cohort(estimate, outcomes, cause, estimate.device)
    table, labels = cohort.table, cohort.labels
    if estimate.ndim != 2:
        shapes = "(n, K) or (n, n)" if labels is None else "(n, K, C), (n, K) or (n, n)"
        raise ValueError(f"estimate must have shape {shapes}; got {tuple(estimate.shape)}")
    converted = convert_estimate(estimate, len(outcomes.time))
    times = _get_default_times(cohort) if new_time is None else convert_new_time(cohort, new_time)
    validate_column_count(converted, times)
    weights = resolve_censoring_weights(cohort, times, weight, weight_new_time)
    estimate, detached = cohort.select_rows(estimate), cohort.select_rows(converted.values)
    is_invalid = mark_invalid_times([find_zero_weights(times, weights)], raise_on_invalid)
    is_invalid |= _mark_invalid_probabilities(detached, cohort, times, raise_on_invalid)
    if labels is not None:
        _raise_if_estimate_is_survival(detached, times, labels.cause)
    value = _compute_values(estimate, table, times, weights, labels, cohort.case_weight)
    return BrierResult(
        value=value.masked_fill(is_invalid, torch.nan),
        estimate=detached,
        output_dtype=get_result_dtype(estimate),
        subject_count=len(estimate),
        labels=labels,
        table=table,
        times=times,
        weights=weights,
        start=cohort.start,
        case_weight=cohort.case_weight,
        input_row=cohort.input_row,
    )


def compute_brier_integral(result: BrierResult) -> Tensor:
    """See `BrierScore.integral`. Returns a float64 scalar."""
    if len(result.value) == 1:
        return result.value[0]
    (new_time,) = promote_time_dtypes(result.times.new_time)
    if new_time.is_floating_point():
        new_time = new_time.double()
    elapsed = (new_time - new_time[0]).double()  # Integer times are subtracted exactly.
    return torch.trapezoid(result.value, elapsed) / elapsed[-1]
