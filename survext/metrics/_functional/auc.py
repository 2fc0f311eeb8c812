"""The time-dependent AUC, computed on the device of the estimate if it has kernels.

At each time, the cases and the controls are two ranges of exit indices. The controls are the
survivors of time_dependent.py; their common weight cancels. The area is the total weight of the
(case, control) pairs in which the case has the higher estimate, with ties counting one half, and
the AUC is the area divided by the total weight of all such pairs.

With a cause, the competing events up to and including the time are controls too, each with its own
weight. The survivors' weight then no longer cancels.

With `start`, a row is a survivor only from its entry index on.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from survext._backend.launch import get_kernel_device
from survext._common.conversion import to_tensor
from survext._common.dtypes import get_result_dtype
from survext._common.outcomes import Outcomes
from survext._common.time_dtypes import searchsorted_times
from survext._validation.arguments import validate_choice
from survext._validation.columns import convert_column
from survext._validation.violations import InvalidValueError, Violation, raise_if_nan_is_used
from survext.metrics._functional.arguments import convert_estimate, validate_tied_tol
from survext.metrics._functional.causes import CauseLabels, format_cause
from survext.metrics._functional.cohort import Cohort, build_cohort
from survext.metrics._functional.pairs import (
    ComparablePairs,
    build_comparable_pairs,
    compute_concordance_score,
    compute_pair_sums,
    swap_pair_roles,
)
from survext.metrics._functional.time_dependent import (
    CensoringWeights,
    EvaluationTimes,
    TimeDependentResult,
    convert_new_time,
    estimate_censoring_weights,
    find_zero_weights,
    get_estimate_columns,
    get_times_of_rows,
    mark_invalid_times,
    resolve_censoring_weights,
    validate_column_count,
)
from survext.ops.roc import compute_roc_sums
from survext.stats._delayed_entry import (
    accumulate_by_entry,
    count_survived_times,
    sum_remaining_rows,
)
from survext.stats._life_table import (
    LifeTable,
    accumulate_by_exit,
    compute_survival_curve,
    sum_by_rank,
)

_ALL = slice(None)
# Up to this many times, one scan of the rows for each time is faster than counting pairs once.
_MAX_SCANNED_TIME_COUNT = 64


class RocPlan(NamedTuple):
    """The parts of the computation that are the same for any weights and any permutation."""

    table: LifeTable
    is_case_event: Tensor  # (n,): an event of the scored cause, or any event without a cause.
    is_competing: Tensor | None  # (n,): an event of another cause. None without a cause.
    auc_type: str
    tied_tol: float
    column: Tensor  # (K,), int32: the column of the estimate for each time.
    first_case_exit: Tensor  # (K,), int32: the cases are the events from this exit index...
    first_control_exit: Tensor  # (K,), int32: ...until this one, where the controls begin.
    pairs: ComparablePairs | None  # For a vector estimate at many times: all pairs, by exit index.
    entry_index: Tensor | None = None  # `EvaluationTimes.entry_index`


def _build_pairs(
    table: LifeTable, labels: CauseLabels | None, times: EvaluationTimes, tied_tol: float
) -> ComparablePairs:
    """Orders the rows' exits and, with `start`, their entries as n more rows."""
    if times.entry_index is None:
        order = table.exit_index
    else:
        order = torch.cat(
            [count_survived_times(table, times.first_survivor_exit), times.entry_index]
        )
    if labels is not None:  # A competing event exits before the cases at its time, to form pairs.
        order = 2 * order + pad(labels.is_case, (0, len(order) - len(labels.is_case)))
    exits = Outcomes(event=torch.ones_like(order, dtype=torch.bool), time=order.int())
    return build_comparable_pairs(exits, tied_tol, transitive_ties=True)


def _build_plan(
    table: LifeTable,
    labels: CauseLabels | None,
    times: EvaluationTimes,
    estimate: Tensor,
    auc_type: str,
    tied_tol: float,
) -> RocPlan:
    has_pairs = estimate.shape[1] == 1 and len(times.new_time) > _MAX_SCANNED_TIME_COUNT
    return RocPlan(
        table=table,
        is_case_event=table.event if labels is None else labels.is_case,
        is_competing=None if labels is None else labels.is_competing,
        auc_type=auc_type,
        tied_tol=tied_tol,
        column=get_estimate_columns(estimate, times),
        first_case_exit=times.left_rank * (2 if auc_type == "incident" else 0),
        first_control_exit=times.first_survivor_exit,
        pairs=_build_pairs(table, labels, times, tied_tol) if has_pairs else None,
        entry_index=times.entry_index,
    )


def get_group_masks(
    plan: RocPlan, rows: slice | Tensor, time_slice: slice = _ALL
) -> tuple[Tensor, Tensor]:
    """Returns the masks of the cases and of the controls, each (rows, times)."""
    exit_index, event = plan.table.exit_index[rows, None], plan.is_case_event[rows, None]
    is_control = exit_index >= plan.first_control_exit[time_slice]
    is_case = event & (exit_index >= plan.first_case_exit[time_slice]) & ~is_control
    if plan.is_competing is not None:
        is_control |= plan.is_competing[rows, None]
    if plan.entry_index is not None:
        is_control &= plan.entry_index[rows, None] <= _get_time_indices(plan)[time_slice]
    return is_case, is_control


def _get_time_indices(plan: RocPlan) -> Tensor:
    return torch.arange(len(plan.column), dtype=torch.int32, device=plan.column.device)


def _sum_over_cases(plan: RocPlan, values: Tensor) -> Tensor:
    """Reduces (..., n) to (..., K), over the exit indices of the cases, censored rows included."""
    if plan.auc_type == "cumulative":
        return accumulate_by_exit(plan.table, values)[..., plan.first_control_exit]
    rank_sums = pad(sum_by_rank(plan.table, values * plan.table.event), (0, 1))
    has_rank = plan.first_control_exit > plan.first_case_exit
    return rank_sums[..., plan.first_case_exit // 2] * has_rank


def _sum_over_controls(
    plan: RocPlan, weights: CensoringWeights, counts: Tensor | None, exponent: int = 1
) -> Tensor:
    """Returns (K,): the sum of `counts` * weight^`exponent`. Without a cause, each weight is 1."""
    survivor_count = sum_remaining_rows(
        plan.table, plan.entry_index, plan.first_control_exit, counts
    )
    if plan.is_competing is None:
        return survivor_count
    competing_terms = weights.per_row**exponent * plan.is_competing
    if counts is not None:
        competing_terms *= counts
    competing_sum = accumulate_by_exit(plan.table, competing_terms)[plan.first_control_exit]
    return survivor_count * weights.per_time**exponent + competing_sum


def _get_survivor_mask(plan: RocPlan, time_slice: slice) -> Tensor:
    """Returns (times, n)."""
    return plan.table.exit_index >= plan.first_control_exit[time_slice, None]


def _get_control_weights(plan: RocPlan, weights: CensoringWeights, time_slice: slice) -> Tensor:
    """Returns (times, n): the weight that each row has if it is a control, with a cause."""
    is_survivor = _get_survivor_mask(plan, time_slice)
    return torch.where(is_survivor, weights.per_time[time_slice, None], weights.per_row)


def _scan_roc_curves(
    plan: RocPlan,
    estimate: Tensor,
    weights: CensoringWeights,
    counts: Tensor,
    time_slice: slice = _ALL,
    permutation: Tensor | None = None,
    include_placements: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns (times, 3) sums and (times, n) placements, with one sort at most for each time.

    The sums are the area and the total weights of the cases and of the controls. A row's placement
    is the weight of the other group's rows with a lower estimate, with ties counting one half.
    """
    sign = plan.is_case_event
    if plan.is_competing is not None:
        sign = sign.char() - plan.is_competing.char()
    row_data = [plan.table.exit_index.double(), weights.per_row * sign * counts, counts]
    if plan.entry_index is not None:
        row_data.append(plan.entry_index.double())
    row_table = torch.stack(row_data)
    if permutation is not None:  # The inverse permutation of the outcomes avoids a matrix copy.
        permutation = permutation.to(row_table.device)
        row_table = torch.empty_like(row_table).index_copy_(1, permutation, row_table)
    fields = plan.column, plan.first_case_exit, plan.first_control_exit, _get_time_indices(plan)
    return compute_roc_sums(
        estimate.to(counts.device),
        row_table,
        curves=torch.stack([field[time_slice] for field in fields], 1),
        survivor_scale=None if plan.is_competing is None else weights.per_time[time_slice],
        tolerance=plan.tied_tol,
        include_placements=include_placements,
    )


def _accumulate_areas(
    plan: RocPlan,
    pairs: ComparablePairs,
    estimate: Tensor,
    weights: CensoringWeights,
    counts: Tensor,
    permutation: Tensor | None,
) -> Tensor:
    """Returns the (K,) areas of a vector estimate, in O(n log n) for any K.

    When a row exits, its pairs as a case with all later rows are added to the survivors' area. For
    the cumulative AUC, its pairs as a control with all earlier rows are also removed. A pair of a
    case and a competing event is added to a second area when the later of the two exits.

    With `start`, each row has a copy with the opposite weight as a control, which exits at the
    row's entry. The two cancel until then.
    """
    is_cumulative, row_count = plan.auc_type == "cumulative", len(counts)
    case_weight = weights.per_row * plan.is_case_event * counts
    estimate = estimate.to(counts.device)
    if permutation is not None:
        estimate = estimate[permutation.to(counts.device)]
    if plan.entry_index is not None:
        estimate = estimate.repeat(2, 1)

    def pad_entries(weight: Tensor) -> Tensor:
        return weight if plan.entry_index is None else pad(weight, (0, row_count))

    control_weight = counts if plan.entry_index is None else torch.cat([counts, -counts])
    sums = compute_pair_sums(
        pairs, estimate, pad_entries(case_weight), control_weight, is_cumulative
    )
    score = compute_concordance_score(sums[..., 0], sums[..., 1])
    area_change = case_weight * score[0, :row_count]
    if is_cumulative:
        area_change -= counts * score[1, :row_count]
    survivor_area = _sum_over_cases(plan, area_change)
    if is_cumulative and plan.entry_index is not None:
        entry_change = counts * score[1, row_count:]
        survivor_area += accumulate_by_entry(plan.entry_index, entry_change, len(plan.column))[:-1]
    if plan.is_competing is None:
        return survivor_area

    competing_weight = weights.per_row * plan.is_competing * counts
    sums = compute_pair_sums(pairs, estimate, pad_entries(competing_weight), None, True)
    concordant, tied, _ = swap_pair_roles(sums)[0, :row_count].unbind(1)
    area_change = case_weight * compute_concordance_score(concordant, tied)
    if is_cumulative:
        area_change += competing_weight * score[1, :row_count]
    return survivor_area * weights.per_time + _sum_over_cases(plan, area_change)


def _compute_values(
    plan: RocPlan,
    estimate: Tensor,
    weights: CensoringWeights,
    counts: Tensor | None = None,
    permutation: Tensor | None = None,
) -> Tensor:
    """Returns (K,), with row i repeated `counts[i]` times. NaN without cases or controls."""
    row_counts = torch.ones_like(weights.per_row) if counts is None else counts
    if plan.pairs is None:
        sums = _scan_roc_curves(plan, estimate, weights, row_counts, permutation=permutation)[0]
        area, case_total, control_total = sums.unbind(1)
    else:
        area = _accumulate_areas(plan, plan.pairs, estimate, weights, row_counts, permutation)
        case_total = _sum_over_cases(plan, weights.per_row * plan.is_case_event * row_counts)
        control_total = _sum_over_controls(plan, weights, counts)
    pair_total = case_total * control_total
    return torch.where(pair_total > 0, area / pair_total, torch.nan).clamp(0, 1)


@dataclass(frozen=True, eq=False)
class AucResult(TimeDependentResult):
    plan: RocPlan
    is_invalid: Tensor  # (K,): NaN because of an invalid argument, not for lack of cases.

    def get_pairing_arguments(self) -> dict[str, Tensor | str | None]:
        return {**super().get_pairing_arguments(), "auc_type": self.plan.auc_type}

    def compute_influence(self, time_slice: slice) -> Tensor:
        """A row's influence is its normalized weight times (its placement value - the AUC)."""
        plan, weight, auc = self.plan, self.weights.per_row, self.value[time_slice, None]
        counts = self.get_counts()
        sums, placement = _scan_roc_curves(
            plan, self.estimate, self.weights, counts, time_slice, include_placements=True
        )
        _, case_total, control_total = sums[:, :, None].unbind(1)
        is_case, is_control = get_group_masks(plan, _ALL, time_slice)
        event_terms = (placement / control_total - auc).mul_(weight / case_total).mul_(is_case.T)
        survivor_terms = placement.div_(-case_total).add_(1 - auc).div_(control_total)
        survivor_terms.mul_(is_control.T)
        if plan.is_competing is not None:
            control_terms = survivor_terms.mul_(
                _get_control_weights(plan, self.weights, time_slice)
            )
            survivor_terms = control_terms * _get_survivor_mask(plan, time_slice)
            event_terms += control_terms.sub_(survivor_terms)
        influence = event_terms
        if self.has_estimated_weights:
            influence += self.compute_weight_influence(event_terms, survivor_terms, time_slice)
        influence += survivor_terms
        return self.scale_influence(influence)

    def compute_variance_correction(self) -> Tensor:
        """Returns 1 / (6 m^2) for the cases plus the same for the controls.

        m is the effective size of the group. The influences of a group are centered on their own
        mean, so their variance is too small by one member's term, and is 0 when m = 1. That term is
        1 / (12 m^2) for a uniform placement value, which is exact under the null hypothesis. It is
        doubled to approximate the heavier tails of Student's t distribution.
        """
        plan, counts = self.plan, self.get_counts()
        weight = self.weights.per_row * plan.is_case_event
        case_terms = torch.stack([weight * counts, (weight * counts) ** 2])
        case_total, case_squares = _sum_over_cases(plan, case_terms)
        control_total = _sum_over_controls(plan, self.weights, counts)
        control_squares = _sum_over_controls(plan, self.weights, counts**2, exponent=2)
        inverse_sizes = case_squares / case_total**2, control_squares / control_total**2
        return torch.stack(inverse_sizes).square().sum(0) / 6

    def compute_resampled(self, counts: Tensor) -> Tensor:
        weights = self.compute_resample_weights(counts)
        values = _compute_values(self.plan, self.estimate, weights, counts)
        return values.masked_fill_(weights.per_time == 0, torch.nan)

    def compute_permuted(self, permutation: Tensor) -> Tensor:
        return _compute_values(
            self.plan, self.estimate, self.weights, self.case_weight, permutation
        )


def _get_last_control_exit(table: LifeTable, labels: CauseLabels | None) -> int:
    """Returns the largest `first_survivor_exit` of a time that has a control."""
    if labels is not None and labels.is_competing.any():  # Such a row is a control at every time.
        return 2 * len(table.first_row)
    return int(table.exit_index.max())


def _has_control(cohort: Cohort, times: EvaluationTimes) -> Tensor:
    """Returns (K,): whether each time has a survivor that has entered, or a competing event."""
    table, first_exit = cohort.table, times.first_survivor_exit
    control_count = sum_remaining_rows(table, times.entry_index, first_exit, None)
    if cohort.labels is not None:
        control_count += accumulate_by_exit(table, cohort.labels.is_competing.long())[first_exit]
    return control_count > 0


def _get_default_times(cohort: Cohort, last_exit: int) -> EvaluationTimes:
    """Returns the times of the cases that have a control."""
    table, labels = cohort.table, cohort.labels
    rows = table.first_row[: (last_exit + 1) // 2]
    if labels is None:
        rows = rows[table.event[rows]]
    else:
        rows = rows[sum_by_rank(table, labels.is_case.long())[: len(rows)] > 0]
    if cohort.start is not None and len(rows) > 0:
        rows = rows[_has_control(cohort, get_times_of_rows(cohort, rows))]
    if len(rows) == 0:
        raise InvalidValueError(
            f"new_time=None requires an event{format_cause(labels)} with a control (a row that "
            "ends later, or is censored at the same time); got none"
        )
    return get_times_of_rows(cohort, rows)


def _find_times_outside_follow_up(
    table: LifeTable, times: EvaluationTimes, last_exit: int
) -> Violation:
    first_time, last_time = table.distinct_time[0].item(), table.distinct_time[-1].item()
    if last_exit == 2 * len(table.first_row):
        last_time = torch.inf
    interval = f"[{first_time}, {last_time}{']' if last_exit % 2 else ')'}"
    rule = f"in {interval}, the part of follow-up that has a control"
    is_outside = (times.right_rank == 0) | (times.first_survivor_exit > last_exit)
    return Violation(is_outside, "new_time", times.new_time, rule)


def _raise_if_estimate_is_nan(plan: RocPlan, cohort: Cohort, estimate: Tensor) -> None:
    """Ignores the NaNs of a matrix that belong to neither a case nor a control."""
    rows = cohort.restore_rows(torch.arange(len(estimate), device=plan.column.device))

    def get_used_mask(row_slice: slice) -> Tensor | bool:
        if estimate.shape[1] == 1:
            return True
        is_case, is_control = get_group_masks(plan, rows[row_slice])
        is_used = is_case.new_zeros(len(is_case), estimate.shape[1])
        return is_used.index_copy_(1, plan.column.long(), is_case | is_control).to(estimate.device)

    raise_if_nan_is_used(cohort.restore_rows(estimate).squeeze(1), get_used_mask, "estimate")


def compute_auc(
    estimate: Any,
    outcomes: Outcomes,
    *,
    auc_type: str,
    new_time: Any,
    weight: Any,
    weight_new_time: Any,
    cause: int | None,
    tied_tol: float,
    raise_on_invalid: bool,
) -> AucResult:
    """See `Auc.__call__`.

    Unless `raise_on_invalid`, a time outside follow-up, of weight 0 or with a NaN estimate has a
    NaN value. Any other invalid value raises InvalidValueError.
    """
    auc_type = validate_choice("auc_type", auc_type, ("cumulative", "incident"))
    tied_tol, row_count = validate_tied_tol(tied_tol), len(outcomes.time)
    estimate = to_tensor("estimate", estimate)
    estimate, cohort = build_cohort(estimate, outcomes, cause, get_kernel_device(estimate))
    converted, table, labels = convert_estimate(estimate, row_count), cohort.table, cohort.labels
    estimate = cohort.select_rows(converted.values)
    last_exit = _get_last_control_exit(table, labels)
    if new_time is None:
        times = _get_default_times(cohort, last_exit)
    else:
        times = convert_new_time(cohort, new_time)
    if converted.column_count != 1:
        validate_column_count(converted, times)
    weights = resolve_censoring_weights(cohort, times, weight, weight_new_time)
    violations = [
        _find_times_outside_follow_up(table, times, last_exit),
        find_zero_weights(times, weights),
    ]
    if cohort.start is not None and new_time is not None:
        rule = "a time with a control: a row with start < new_time that survives it"
        violations.append(Violation(~_has_control(cohort, times), "new_time", times.new_time, rule))
    is_invalid = mark_invalid_times(violations, raise_on_invalid)

    plan = _build_plan(table, labels, times, estimate, auc_type, tied_tol)
    value = _compute_values(plan, estimate, weights, cohort.case_weight)
    if value.masked_fill_(is_invalid, torch.nan).isnan().any():
        if raise_on_invalid:
            _raise_if_estimate_is_nan(plan, cohort, estimate)
        has_case = _sum_over_cases(plan, weights.per_row * plan.is_case_event) > 0
        is_invalid |= value.isnan() & has_case
    return AucResult(
        value=value,
        estimate=estimate,
        output_dtype=get_result_dtype(new_time if isinstance(new_time, Tensor) else table.time),
        subject_count=len(estimate),
        labels=labels,
        table=table,
        times=times,
        weights=weights,
        start=cohort.start,
        case_weight=cohort.case_weight,
        input_row=cohort.input_row,
        plan=plan,
        is_invalid=is_invalid,
    )


def _compute_case_free_curve(result: AucResult) -> Tensor:
    """Returns the curve of the probability of not having become a case."""
    table = result.table
    if result.labels is None:
        return compute_survival_curve(table, result.case_weight)
    # The Aalen-Johansen estimate increases by 1 / (n G(t-)) for each case at t.
    weight = estimate_censoring_weights(table, result.times, result.case_weight).per_row
    case_weight = weight * result.labels.is_case * result.get_counts()
    incidence = sum_by_rank(table, case_weight).cumsum_(0) / result.total_weight
    return pad(1 - incidence, (1, 0), value=1)


def compute_auc_integral(result: AucResult, tmax: Any) -> Tensor:
    """See `Auc.integral`. Returns a float64 scalar."""
    time_count, new_time = len(result.value), result.times.new_time
    if time_count == 1:
        return result.value[0]
    survival = _compute_case_free_curve(result)[result.times.right_rank]
    weight = pad(survival[:-1], (1, 0), value=1) - survival
    if result.plan.auc_type == "incident":
        weight, time_count = weight * survival, time_count - 1
    if tmax is not None:
        limit = convert_column("tmax", tmax, new_time.device, 1)
        time_count = int(searchsorted_times(limit, new_time))
        if time_count == 0:
            raise ValueError(
                f"tmax must be at least new_time[0] = {new_time[0].item()}; got {tmax}"
            )
    auc, weight = result.value[:time_count], weight[:time_count]
    mean = (auc * weight).nansum() / weight[~auc.isnan()].sum()
    return mean.masked_fill(result.is_invalid[:time_count].any(), torch.nan)
