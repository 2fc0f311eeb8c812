"""The concordance index: the weighted fraction of concordant pairs, with ties counting half."""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from survext._backend.launch import get_kernel_device
from survext._common.conversion import to_tensor
from survext._common.dtypes import get_result_dtype
from survext._common.outcomes import Outcomes
from survext._common.subjects import index_subjects
from survext._validation.arguments import validate_row_count
from survext._validation.cox import check_cox_log_hz
from survext._validation.violations import InvalidValueError
from survext.metrics._functional.arguments import (
    convert_estimate,
    convert_weights,
    validate_tied_tol,
)
from survext.metrics._functional.causes import format_cause, select_cause
from survext.metrics._functional.cindex_arguments import (
    convert_eval_time,
    convert_tmax,
    find_column_start_times,
    is_before_tmax,
    validate_estimate_form,
)
from survext.metrics._functional.cindex_causes import (
    CompetingPairs,
    build_competing_pairs,
    validate_cause_arguments,
)
from survext.metrics._functional.distributions import compute_normal_critical_value
from survext.metrics._functional.grid_pairs import (
    GridPairs,
    build_grid_pairs,
    compute_grid_pair_sums,
    compute_grid_pair_totals,
)
from survext.metrics._functional.pairs import (
    ComparablePairs,
    build_comparable_pairs,
    compute_concordance_score,
    compute_pair_sums,
    swap_pair_roles,
)
from survext.metrics._functional.result import MetricResult
from survext.stats._life_table import compute_row_ipcw


class PairTotals(NamedTuple):
    """Python floats, because operations on one-element tensors would dominate a small call."""

    concordant: float
    tied: float
    comparable: float


def _compute_value(totals: PairTotals, device: torch.device) -> Tensor:
    """Returns the index with shape (1,): NaN without a comparable pair."""
    value = math.nan
    if totals.comparable > 0:
        score = compute_concordance_score(totals.concordant, totals.tied)
        value = min(max(score / totals.comparable, 0), 1)
    return torch.full((1,), value, dtype=torch.float64, device=device)


def get_event_weight(weight: Tensor | None, case_weight: Tensor | None) -> Tensor | None:
    """Returns weight^2 * case_weight: a row's weight as the event of a pair. None is 1."""
    if weight is None:
        return case_weight
    return weight.square() * (1 if case_weight is None else case_weight)


class _WeightedPairs(NamedTuple):
    """Pairs whose weight is the product of the event's and the partner's. A weight of None is 1."""

    pairs: ComparablePairs | GridPairs
    event_weight: Tensor | None
    partner_weight: Tensor | None
    is_swapped: bool = False  # Whether the event is the row that exits later.

    def compute_sums(
        self, estimate: Tensor, include_partner_sums: bool, permutation: Tensor | None = None
    ) -> Tensor:
        """`compute_pair_sums`, multiplied by each row's own weight."""
        pairs, weights = self.pairs, (self.event_weight, self.partner_weight)
        if isinstance(pairs, GridPairs):
            sums = compute_grid_pair_sums(pairs, estimate, *weights)
        elif self.is_swapped:
            sums = compute_pair_sums(pairs, estimate, weights[1], weights[0], True, permutation)
            sums = swap_pair_roles(sums)
        else:
            sums = compute_pair_sums(pairs, estimate, *weights, include_partner_sums, permutation)
        for role in range(1 + include_partner_sums):
            if (weight := weights[role]) is not None:
                sums[role].mul_(weight[:, None])
        return sums if len(sums) == 1 + include_partner_sums else sums[:1]

    def compute_totals(self, estimate: Tensor, permutation: Tensor | None) -> Tensor:
        """Returns (3,)."""
        if isinstance(self.pairs, GridPairs):
            return compute_grid_pair_totals(
                self.pairs, estimate, self.event_weight, self.partner_weight, permutation
            )
        return self.compute_sums(estimate, False, permutation)[0].sum(0)


def _list_weighted_pairs(
    pairs: ComparablePairs | GridPairs,
    competing: CompetingPairs | None,
    weight: Tensor | None,
    case_weight: Tensor | None,
) -> list[_WeightedPairs]:
    parts = [_WeightedPairs(pairs, get_event_weight(weight, case_weight), case_weight)]
    if competing is not None:
        weights = [competing.counted_weight, competing.competing_weight]
        event_weight, partner_weight = (
            x if case_weight is None else x * case_weight for x in weights
        )
        is_swapped = isinstance(competing.pairs, ComparablePairs)
        parts.append(_WeightedPairs(competing.pairs, event_weight, partner_weight, is_swapped))
    return parts


def _compute_totals(
    parts: list[_WeightedPairs], estimate: Tensor, permutation: Tensor | None = None
) -> PairTotals:
    totals = [part.compute_totals(estimate, permutation) for part in parts]
    return PairTotals(*functools.reduce(torch.add, totals).tolist())


def fill_missing_weight(weight: Tensor | None, time: Tensor) -> Tensor:
    return time.new_ones(len(time), dtype=torch.float64) if weight is None else weight


@dataclass(frozen=True, eq=False)
class ConcordanceResult(MetricResult):
    """Every tensor except `estimate` is on the device of `value`. A weight of None is 1."""

    pairs: ComparablePairs  # With a cause, its events are the cases.
    competing: CompetingPairs | None  # None without a cause.
    weight: Tensor | None  # (n,)
    truncated_weight: Tensor | None  # (n,): `weight`, but 0 for the rows with time >= tmax.
    case_weight: Tensor | None  # (n,)
    tmax: Tensor | None  # (1,)
    subject_index: Tensor | None  # (n,). None if each row is a subject.
    totals: PairTotals
    eval_time: Tensor | None = None  # (K,)
    grid: GridPairs | None = None  # `pairs` on `eval_time`. None if `estimate` has one column.

    def _list_parts(self, case_weight: Tensor | None) -> list[_WeightedPairs]:
        pairs = self.pairs if self.grid is None else self.grid
        return _list_weighted_pairs(pairs, self.competing, self.truncated_weight, case_weight)

    def _compute_pair_sums(self, include_partner_sums: bool) -> Tensor:
        parts = self._list_parts(self.case_weight)
        sums = [part.compute_sums(self.estimate, include_partner_sums) for part in parts]
        return functools.reduce(Tensor.add_, sums)

    @functools.cached_property
    def event_sums(self) -> Tensor:
        """(n, 3): the weights of each event's concordant, tied and comparable pairs."""
        return self._compute_pair_sums(include_partner_sums=False)[0]

    def get_event(self) -> Tensor:
        return self.pairs.outcomes.event.bool() if self.labels is None else self.labels.code

    def get_pairing_arguments(self) -> dict[str, Tensor | str | None]:
        outcomes = self.pairs.outcomes
        return {
            **super().get_pairing_arguments(),
            "time": outcomes.time,
            "start": outcomes.start,
            "strata": outcomes.strata,
            "tmax": self.tmax,
            "id": self.subject_index,
        }

    def _compute_centered_influence(self, center: Tensor | float) -> Tensor:
        """Returns (subjects,): score - center * pairs, over the pairs that contain the subject.

        It is divided by the total of the comparable pairs, as in R's `survival::concordance`.
        """
        sums = self._compute_pair_sums(include_partner_sums=True)
        concordant, tied, comparable = sums.sum(0).unbind(1)
        score = compute_concordance_score(concordant, tied)
        per_row = (score - center * comparable) / self.totals.comparable
        if self.subject_index is None:
            return per_row
        # Unlike index_add_, this adds in a fixed order on CUDA.
        per_subject = per_row.new_zeros(self.subject_count)
        return per_subject.index_put_((self.subject_index,), per_row, accumulate=True)

    @functools.cached_property
    def _influence(self) -> Tensor:
        return self._compute_centered_influence(self.value)

    @functools.cached_property
    def _null_influence(self) -> Tensor:
        return self._compute_centered_influence(0.5)

    def compute_influence(self, time_slice: slice) -> Tensor:
        return self._influence[None]

    def _recompute_value(self, case_weight: Tensor | None, permutation: Tensor | None) -> Tensor:
        totals = _compute_totals(self._list_parts(case_weight), self.estimate, permutation)
        return _compute_value(totals, self.value.device)

    def compute_resampled(self, counts: Tensor) -> Tensor:
        counts = counts if self.subject_index is None else counts[self.subject_index]
        case_weight = counts if self.case_weight is None else counts * self.case_weight
        return self._recompute_value(case_weight, permutation=None)

    def compute_permuted(self, permutation: Tensor) -> Tensor:
        return self._recompute_value(self.case_weight, permutation.to(self.value.device))

    def sample_null_distribution(self) -> Tensor:
        """Permutes the estimates within strata or, with `id`, flips the signs of the influences.

        The rows of one subject are dependent, so permuting rows would understate the variance. The
        CPU draws, so a seed applies to any device.
        """
        device = self.value.device
        if self.subject_index is not None:
            signs = torch.randint(2, (self.subject_count,), device="cpu").to(device) * 2 - 1
            return 0.5 + (signs * self._null_influence).sum(0, keepdim=True)
        permutation = torch.randperm(self.subject_count, device="cpu").to(device)
        if (strata := self.pairs.outcomes.strata) is not None:
            shuffled_within_strata = permutation[strata[permutation].argsort(stable=True)]
            permutation[strata.argsort(stable=True)] = shuffled_within_strata
        return self.compute_permuted(permutation)


def _raise_for_nan_estimate(
    estimate: Tensor, outcomes: Outcomes, eval_time: Tensor | None, parts: list[_WeightedPairs]
) -> NoReturn:
    estimate = estimate.to(outcomes.time.device)
    if eval_time is None:
        check_cox_log_hz(estimate, None, outcomes, name="estimate")
    for part in parts:
        if isinstance(part.pairs, GridPairs):
            check_cox_log_hz(estimate, eval_time, part.pairs.outcomes, name="estimate")
    raise InvalidValueError(
        "the weight of the comparable pairs is NaN: estimate is NaN in a pair, or the products of "
        "the weights overflow"
    )


def compute_concordance(
    estimate: Any,
    outcomes: Outcomes,
    *,
    weight: Any,
    tmax: Any,
    id: Any,
    cause: int | None,
    tied_tol: float,
    raise_on_invalid: bool,
    eval_time: Any = None,
) -> ConcordanceResult:
    """See `ConcordanceIndex.__call__`. `outcomes.weight` is its `case_weight`.

    Unless `raise_on_invalid`, a NaN estimate or the absence of comparable pairs gives a NaN value.
    Any other invalid value raises InvalidValueError.
    """
    tied_tol, row_count = validate_tied_tol(tied_tol), len(outcomes.time)
    estimate = to_tensor("estimate", estimate)
    device = get_kernel_device(estimate)
    estimate, outcomes, labels = select_cause(estimate, outcomes.to(device), cause, device)
    converted = convert_estimate(estimate, row_count)
    estimate = converted.values
    if labels is not None:
        column_count = converted.column_count if eval_time is None else 1
        validate_cause_arguments(outcomes, column_count, labels.cause)
    if eval_time is None:
        validate_estimate_form(converted, outcomes.time)
    else:
        eval_time = convert_eval_time(eval_time, converted, device)
    grid_time = eval_time if estimate.shape[1] > 1 else None
    case_weight = outcomes.weight
    if case_weight is not None:
        case_weight = convert_weights("case_weight", case_weight, row_count, device)
        outcomes = outcomes._replace(weight=None)
    outcomes = outcomes.map(Tensor.clone)
    case_outcomes = outcomes if labels is None else outcomes._replace(event=labels.is_case)
    pairs = build_comparable_pairs(case_outcomes, tied_tol, transitive_ties=False)
    grid = column_start_time = None
    if grid_time is not None:
        column_start_time = find_column_start_times(estimate, grid_time, case_weight)
        grid = build_grid_pairs(pairs, column_start_time, outcomes.time)

    if weight is not None:
        weight = convert_weights("weight", weight, row_count, device)
    elif labels is not None:
        weight = compute_row_ipcw(outcomes._replace(weight=case_weight))
    truncated_weight = weight
    if tmax is not None:
        tmax = convert_tmax(tmax, device)
        is_counted = is_before_tmax(outcomes.time, tmax)
        truncated_weight = fill_missing_weight(weight, outcomes.time) * is_counted
    subject_index, subject_count = None, row_count
    if id is not None:
        subjects = index_subjects(id, device)
        subject_index, subject_count = subjects.subject_index, len(subjects.ids)
        validate_row_count("id", subject_index, row_count)

    competing = None
    if labels is not None:
        competing = build_competing_pairs(
            outcomes, labels, weight, truncated_weight, tied_tol, column_start_time
        )

    parts = _list_weighted_pairs(
        pairs if grid is None else grid, competing, truncated_weight, case_weight
    )
    totals = _compute_totals(parts, estimate)
    if raise_on_invalid and not totals.comparable > 0:
        if math.isnan(totals.comparable):
            _raise_for_nan_estimate(estimate, outcomes, grid_time, parts)
        raise InvalidValueError(
            f"there are no comparable pairs: no event{format_cause(labels)} with non-zero weight "
            "and time < tmax has a row at risk that outlives it"
        )
    return ConcordanceResult(
        value=_compute_value(totals, device),
        estimate=estimate,
        output_dtype=get_result_dtype(outcomes.time),
        subject_count=subject_count,
        labels=labels,
        pairs=pairs,
        competing=competing,
        weight=weight,
        truncated_weight=truncated_weight,
        case_weight=case_weight,
        tmax=tmax,
        subject_index=subject_index,
        totals=totals,
        eval_time=eval_time,
        grid=grid,
    )


def compute_event_pair_counts(result: ConcordanceResult) -> Tensor:
    """Returns (3, events): the concordant, tied and discordant weights, sorted by time.

    As in TorchSurv, an event that is the only row at the last time is omitted. It has no pairs,
    unless there are competing events.
    """
    event, time = result.pairs.outcomes.event, result.pairs.outcomes.time
    order = time.argsort(stable=True)
    if result.competing is None and len(order) > 1 and time[order[-2]] < time[order[-1]]:
        order = order[:-1]
    concordant, tied, comparable = result.event_sums[order[event[order] == 1]].unbind(1)
    return torch.stack([concordant, tied, comparable - concordant - tied])


def compute_conservative_limits(result: ConcordanceResult, tail_probability: float) -> Tensor:
    """Returns (2, 1): the roots c of (C - c)^2 = z^2 V(c), where V bounds the variance.

    V(c) = 2 c (1 - c) (n - 1) / p, for n rows and p untied pairs, both weighted. n includes the
    rows from `tmax` on, which are partners. The limits are NaN if V is not positive.
    """
    weight, value = fill_missing_weight(result.weight, result.pairs.outcomes.time), result.value
    total_weight = weight.sum() if result.case_weight is None else weight @ result.case_weight
    untied = result.totals.comparable - result.totals.tied
    scale = 2 * compute_normal_critical_value(tail_probability) ** 2 * (total_weight - 1) / untied
    margin = (scale**2 + 4 * scale * value * (1 - value)).sqrt()
    limits = (scale + 2 * value + torch.stack([-margin, margin])) / (2 * (1 + scale))
    return torch.where(scale > 0, limits, torch.nan)
