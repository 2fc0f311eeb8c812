"""Weighted counts of concordant, tied and comparable pairs. csrc/ops/concordance defines them."""

import torch
from torch import Tensor

from survext._backend.launch import get_backend
from survext._backend.workspace import allocate_output
from survext.ops._library import add_direct_path, define_operator


def _run_kernel(
    score: Tensor,
    include_partner_sums: bool,
    risk_sets: Tensor,
    has_start: bool,
    has_strata: bool,
    tolerance: float,
    transitive_ties: bool,
    event_weight: Tensor | None,
    partner_weight: Tensor | None,
) -> Tensor:
    sums = allocate_output(score, (1 + include_partner_sums, len(score), 3), torch.float64)
    get_backend(score).compute_pair_sums(
        risk_sets=risk_sets,
        has_start=has_start,
        has_strata=has_strata,
        score=score,
        tolerance=tolerance,
        transitive_ties=transitive_ties,
        event_weight=event_weight,
        partner_weight=partner_weight,
        event_sums=sums[0],
        partner_sums=sums[1] if include_partner_sums else None,
    )
    return sums


def _allocate_output(score: Tensor, include_partner_sums: bool, *other_args: object) -> Tensor:
    return score.new_empty((1 + include_partner_sums, score.shape[0], 3), dtype=torch.float64)


pair_sums_operator = define_operator(
    "pair_sums(Tensor score, bool include_partner_sums, Tensor risk_sets, bool has_start, "
    "bool has_strata, float tolerance, bool transitive_ties, Tensor? event_weight, "
    "Tensor? partner_weight) -> Tensor",
    _run_kernel,
    _allocate_output,
)
_call_pair_sums = add_direct_path(pair_sums_operator, _run_kernel)


def compute_pair_sums(
    score: Tensor,
    *,
    risk_sets: Tensor,
    has_start: bool,
    has_strata: bool,
    tolerance: float,
    transitive_ties: bool,
    event_weight: Tensor | None,
    partner_weight: Tensor | None,
    include_partner_sums: bool,
) -> Tensor:
    """Sums the weights of each row's concordant, tied and comparable pairs.

    Args:
        score: (n,). A NaN in a risk set makes every sum NaN.
        risk_sets: The result of `build_risk_sets`.
        has_start: Whether the outcomes of `risk_sets` have a `start`.
        has_strata: Whether they have `strata`.
        tolerance: Scores that differ by at most this are tied.
        transitive_ties: Whether sorted scores are tied when each adjacent difference is so small.
        event_weight: (n,): a row's weight as the event of a pair. None is 1.
        partner_weight: (n,): a row's weight as the partner. None is 1.
        include_partner_sums: Whether to compute the second slice of the result.

    Returns:
        (1 or 2, n, 3), float64. Slice 0 sums `partner_weight` over the pairs in which the row is
        the event, and slice 1 sums `event_weight` over those in which it is the partner.
    """
    sums: Tensor = _call_pair_sums(
        score,
        include_partner_sums,
        risk_sets,
        has_start,
        has_strata,
        tolerance,
        transitive_ties,
        event_weight,
        partner_weight,
    )
    return sums


def _allocate_totals(score: Tensor, *other_args: object) -> Tensor:
    return score.new_empty((score.shape[1], 3), dtype=torch.float64)


def _run_totals_kernel(
    score: Tensor,
    risk_sets: Tensor,
    has_start: bool,
    has_strata: bool,
    tolerance: float,
    event_weight: Tensor | None,
    partner_weight: Tensor | None,
) -> Tensor:
    totals = _allocate_totals(score)
    get_backend(score).compute_pair_totals(
        risk_sets=risk_sets,
        has_start=has_start,
        has_strata=has_strata,
        score=score,
        tolerance=tolerance,
        event_weight=event_weight,
        partner_weight=partner_weight,
        totals=totals,
    )
    return totals


pair_totals_operator = define_operator(
    "pair_totals(Tensor score, Tensor risk_sets, bool has_start, bool has_strata, "
    "float tolerance, Tensor? event_weight, Tensor? partner_weight) -> Tensor",
    _run_totals_kernel,
    _allocate_totals,
)
_call_pair_totals = add_direct_path(pair_totals_operator, _run_totals_kernel)


def compute_pair_totals(
    score: Tensor,
    *,
    risk_sets: Tensor,
    has_start: bool,
    has_strata: bool,
    tolerance: float,
    event_weight: Tensor | None,
    partner_weight: Tensor | None,
) -> Tensor:
    """Returns (T, 3): the total weights of each outcome's concordant, tied and comparable pairs.

    The arguments are those of `compute_pair_sums`, with shape (n, T) instead of (n,).
    """
    totals: Tensor = _call_pair_totals(
        score, risk_sets, has_start, has_strata, tolerance, event_weight, partner_weight
    )
    return totals
