"""The pair counts of pairs.py for (n, K) estimates at the times `eval_time`.

An event and its partners are compared in the column of the last `eval_time` that is not after the
event, or else in column 0. A cell is the events of one stratum that read one column. A row is a
partner of all the events in its interior cells, whose pairs the grid operator counts. It is a
partner of only some events in its boundary cells: those of its exit and of its entry. Each
boundary has one estimate, so the boundaries are counted as the rows of a vector estimate.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from survext._common.outcomes import Outcomes
from survext._common.time_dtypes import searchsorted_times
from survext.metrics._functional.pairs import (
    ComparablePairs,
    build_comparable_pairs,
    compute_pair_sums,
)
from survext.ops.concordance_grid import InteriorCells, compute_interior_pair_sums, copy_risk_spans


class GridPairs(NamedTuple):
    outcomes: Outcomes
    event_row: Tensor  # (events,)
    cells: InteriorCells
    # n boundaries for the exits and, with `start`, n more for the entries. Their times are slots.
    boundaries: ComparablePairs
    boundary_column: Tensor  # (1 or 2, n)


def build_grid_pairs(pairs: ComparablePairs, eval_time: Tensor, time: Tensor) -> GridPairs:
    """`time` holds the times of the events in the caller's dtype, which decides the rounding."""
    outcomes = pairs.outcomes
    has_start = outcomes.start is not None
    entry_slot, exit_slot = copy_risk_spans(pairs.risk_sets, has_start, len(outcomes.time))
    is_event, exit_group = (exit_slot & 1).bool(), exit_slot >> 1
    event_row = is_event.nonzero()[:, 0]
    event_group = exit_group.index_select(0, event_row)
    group_count = int((exit_slot.max() + 1) >> 1)
    # Any event of a group has the group's time and stratum.
    group_row = event_row.new_empty(group_count).scatter_(0, event_group, event_row)
    group_time = time.index_select(0, group_row)
    group_column = searchsorted_times(group_time, eval_time).sub_(1).clamp_min_(0)

    # The groups end with a sentinel, which begins a cell of its own.
    is_first_group = is_event.new_ones(group_count + 1)
    is_first_group[1:-1] = group_column[1:] != group_column[:-1]
    if outcomes.strata is not None:
        group_stratum = outcomes.strata.index_select(0, group_row)
        is_first_group[1:-1] |= group_stratum[1:] != group_stratum[:-1]
    group_cell, first_group = is_first_group.cumsum(0).sub_(1), is_first_group.nonzero()[:, 0]
    cell_column, first_slot = pad(group_column, (0, 1))[first_group], 2 * first_group

    entry_cell = group_cell.index_select(0, entry_slot >> 1)
    exit_cell = group_cell.index_select(0, exit_group)
    if has_start:
        first_cell = (entry_cell + (first_slot[entry_cell] < entry_slot)).minimum(exit_cell)
        boundary_cell = torch.stack([exit_cell, entry_cell])
        boundaries = Outcomes(
            event=pad(is_event, (0, len(is_event))),
            time=torch.cat([exit_slot, first_slot[first_cell].maximum(entry_slot)]),
            start=torch.cat([first_slot[exit_cell].maximum(entry_slot), entry_slot]),
        )
    else:  # A row enters at the first cell of its stratum.
        first_cell, boundary_cell = entry_cell, exit_cell[None]
        boundaries = Outcomes(is_event, exit_slot - first_slot[exit_cell], strata=exit_cell)
    return GridPairs(
        outcomes=outcomes,
        event_row=event_row,
        cells=InteriorCells(first_cell, exit_cell, cell_column[:-1], exit_cell[event_row]),
        boundaries=build_comparable_pairs(boundaries, pairs.tolerance, transitive_ties=False),
        boundary_column=cell_column[boundary_cell],
    )


def _count_pairs(
    grid: GridPairs,
    estimate: Tensor,
    event_weight: Tensor | None,
    partner_weight: Tensor | None,
    permutation: Tensor | None,
    per_row: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the sums of `compute_pair_sums` for the boundaries, and those for the interior.

    Unless `per_row`, only the boundaries' event sums and the interior's partner sums are computed.
    """
    column, event_row = grid.boundary_column, grid.event_row
    estimate = estimate.to(column.device)
    if permutation is None:
        boundary_score = estimate.T.gather(0, column)
    else:
        boundary_score = estimate[permutation, column]
    boundary_sums = compute_pair_sums(
        grid.boundaries,
        boundary_score.reshape(-1, 1),
        None if event_weight is None else event_weight.expand_as(column).flatten(),
        None if partner_weight is None else partner_weight.expand_as(column).flatten(),
        include_partner_sums=per_row,
    ).unflatten(1, column.shape)
    if len(event_row) == 0:
        return boundary_sums, boundary_sums.new_zeros(0, 3), boundary_sums[0, 0].clone()
    return boundary_sums, *compute_interior_pair_sums(
        estimate,
        grid.cells,
        score_row=permutation,
        event_score=boundary_score[0].index_select(0, event_row),
        tolerance=grid.boundaries.tolerance,
        event_weight=None if event_weight is None else event_weight.index_select(0, event_row),
        partner_weight=partner_weight,
        include_event_sums=per_row,
    )


def compute_grid_pair_totals(
    grid: GridPairs,
    estimate: Tensor,
    event_weight: Tensor | None,
    partner_weight: Tensor | None,
    permutation: Tensor | None,
) -> Tensor:
    """Returns (3,): the weights of the concordant, tied and comparable pairs, or NaN.

    A pair's weight is the product of its two weights. The arguments are those of
    `compute_pair_sums`.
    """
    boundary_sums, _, partner_sums = _count_pairs(
        grid, estimate, event_weight, partner_weight, permutation, per_row=False
    )

    def sum_rows(sums: Tensor, weight: Tensor | None) -> Tensor:
        return (sums if weight is None else sums.mul_(weight[:, None])).sum(0)

    return sum_rows(boundary_sums[0, 0], event_weight) + sum_rows(partner_sums, partner_weight)


def compute_grid_pair_sums(
    grid: GridPairs, estimate: Tensor, event_weight: Tensor | None, partner_weight: Tensor | None
) -> Tensor:
    """Returns (2, n, 3), as `compute_pair_sums` does with `include_partner_sums`."""
    boundary_sums, event_sums, partner_sums = _count_pairs(
        grid, estimate, event_weight, partner_weight, permutation=None, per_row=True
    )
    sums = boundary_sums.sum(1)
    sums[0].index_add_(0, grid.event_row, event_sums)
    sums[1] += partner_sums
    return sums
