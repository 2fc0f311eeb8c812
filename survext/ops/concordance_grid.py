"""The pair counts of (n, K) scores. csrc/ops/concordance/grid/api.h defines the terms."""

from typing import NamedTuple

import torch
from torch import Tensor

from survext._backend.launch import get_backend
from survext.ops._library import add_direct_path, define_operator, format_schema_arguments


def _allocate_slots(risk_sets: Tensor, has_start: bool, row_count: int) -> Tensor:
    return risk_sets.new_empty((2, row_count))


def _run_spans_kernel(risk_sets: Tensor, has_start: bool, row_count: int) -> Tensor:
    slots = _allocate_slots(risk_sets, has_start, row_count)
    get_backend(risk_sets).copy_risk_spans(
        risk_sets=risk_sets, has_start=has_start, row_count=row_count, slots=slots
    )
    return slots


risk_spans_operator = define_operator(
    "risk_spans(Tensor risk_sets, bool has_start, SymInt row_count) -> Tensor",
    _run_spans_kernel,
    _allocate_slots,
)
_call_risk_spans = add_direct_path(risk_spans_operator, _run_spans_kernel)


def copy_risk_spans(risk_sets: Tensor, has_start: bool, row_count: int) -> Tensor:
    """Returns (2, n), int64: each row's entry slot and exit slot. Event group g has slot 2g + 1."""
    slots: Tensor = _call_risk_spans(risk_sets, has_start, row_count)
    return slots


class InteriorCells(NamedTuple):
    """Each field is int64 and contiguous."""

    first_cell: Tensor  # (n,): row i is a partner of every event in [first_cell[i], end_cell[i]).
    end_cell: Tensor  # (n,)
    cell_column: Tensor  # (cells,)
    event_cell: Tensor  # (events,)


def _allocate_sums(
    score: Tensor, event_score: Tensor, include_event_sums: bool, *other_args: object
) -> tuple[Tensor, Tensor]:
    event_count = event_score.shape[0] if include_event_sums else 0
    return (
        score.new_empty((event_count, 3), dtype=torch.float64),
        score.new_empty((score.shape[0], 3), dtype=torch.float64),
    )


def _run_interior_kernel(
    score: Tensor,
    event_score: Tensor,
    include_event_sums: bool,
    score_row: Tensor | None,
    tolerance: float,
    event_weight: Tensor | None,
    partner_weight: Tensor | None,
    *cells: Tensor,
) -> tuple[Tensor, Tensor]:
    event_sums, partner_sums = _allocate_sums(score, event_score, include_event_sums)
    get_backend(score).compute_interior_pair_sums(
        score=score,
        score_row=score_row,
        tolerance=tolerance,
        partner_weight=partner_weight,
        event_score=event_score,
        event_weight=event_weight,
        partner_sums=partner_sums,
        event_sums=event_sums if include_event_sums else None,
        **InteriorCells(*cells)._asdict(),
    )
    return event_sums, partner_sums


interior_pair_sums_operator = define_operator(
    "interior_pair_sums(Tensor score, Tensor event_score, bool include_event_sums, "
    "Tensor? score_row, float tolerance, Tensor? event_weight, Tensor? partner_weight, "
    f"{format_schema_arguments(InteriorCells)}) -> (Tensor, Tensor)",
    _run_interior_kernel,
    _allocate_sums,
)
_call_interior_pair_sums = add_direct_path(interior_pair_sums_operator, _run_interior_kernel)


def compute_interior_pair_sums(
    score: Tensor,
    cells: InteriorCells,
    *,
    score_row: Tensor | None,
    event_score: Tensor,
    tolerance: float,
    event_weight: Tensor | None,
    partner_weight: Tensor | None,
    include_event_sums: bool,
) -> tuple[Tensor, Tensor]:
    """Sums the weights of the concordant, tied and comparable pairs in the interior cells.

    Args:
        score: (n, K).
        cells: At least one cell. Each has an event.
        score_row: (n,), int64: the row of `score` that each row reads. None is the row itself.
        event_score: (events,).
        tolerance: Scores that differ by at most this are tied.
        event_weight: (events,). None is 1.
        partner_weight: (n,), finite and not negative. None is 1.
        include_event_sums: If False, the first result is empty.

    Returns:
        The (events, 3) sums of `partner_weight` and the (n, 3) sums of `event_weight`, in float64.
    """
    sums: tuple[Tensor, Tensor] = _call_interior_pair_sums(
        score,
        event_score,
        include_event_sums,
        score_row,
        tolerance,
        event_weight,
        partner_weight,
        *cells,
    )
    return sums
