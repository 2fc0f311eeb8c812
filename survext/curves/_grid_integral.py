"""Integrals of a hazard that is linear between the M points of a grid and constant outside it.

Cell k lies between points k - 1 and k. Cell 0 is before the grid, and cell M after it. A hazard is
integrated from an entry time. `grid` is (rows, M) and `entry` is (rows, 1), where either may have a
single row that all share. All times have one dtype, float64 or int64.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from survext._common.search import searchsorted
from survext._common.trapezoid import compute_duration, compute_trapezoid_weights
from survext.curves._evaluation import gather_columns

# Returns the entries of a per-row matrix (its first argument) at the given column indices.
Gather = Callable[[Tensor, Tensor], Tensor]


class Segments(NamedTuple):
    """Time intervals that each lie within one cell, as weights of the cell's two columns."""

    cell: Tensor
    left_column: Tensor
    right_column: Tensor
    left_weight: Tensor
    right_weight: Tensor


def make_segments(
    grid: Tensor, cell: Tensor, entry: Tensor, end: Tensor, gather: Gather = gather_columns
) -> Segments:
    """Returns the intervals from the start of `cell`, or from `entry` if later, to `end`."""
    left_column, right_column = (cell - 1).clamp_min(0), cell.clamp_max(grid.shape[1] - 1)
    left_time, right_time = gather(grid, left_column), gather(grid, right_column)
    begin = torch.where(cell == 0, entry, entry.maximum(left_time)).minimum(end)
    weights = compute_trapezoid_weights(begin, end, left_time, right_time, torch.float64)
    # Outside the grid both columns are the same one, and each takes half of the duration.
    is_outside = left_column == right_column
    half_duration = compute_duration(begin, end, torch.float64) / 2
    left_weight, right_weight = (torch.where(is_outside, half_duration, x) for x in weights)
    return Segments(cell, left_column, right_column, left_weight, right_weight)


def make_cell_segments(grid: Tensor, entry: Tensor) -> Segments:
    """Returns the part of each of the cells 0 to M - 1 that is after `entry`."""
    return make_segments(grid, torch.arange(grid.shape[1], device=grid.device)[None], entry, grid)


def make_final_segments(grid: Tensor, entry: Tensor, end: Tensor, right: bool = True) -> Segments:
    """Returns the intervals from the last grid point up to each `end`, which is (rows, T).

    An `end` at a grid point is in the cell after it if `right` is True, and otherwise before it.
    """
    if len(grid) == 1:
        cell = searchsorted(grid[0], end, right)
    else:
        cell = searchsorted(grid, end.expand(len(grid), -1), right)
    return make_segments(grid, cell, entry, end)


def accumulate_cells(hazard: Tensor, cells: Segments) -> Tensor:
    """Returns (rows, M + 1): the integral up to the start of each cell, from float64 hazards."""
    integrals = pad(hazard * cells.right_weight, (1, 0))
    integrals[:, 1].addcmul_(hazard[:, 0], cells.left_weight[:, 0])
    integrals[:, 2:].addcmul_(hazard[:, :-1], cells.left_weight[:, 1:])
    return integrals.cumsum_(1)


def integrate_segments(
    hazard: Tensor, cell_integrals: Tensor, segments: Segments, gather: Gather = gather_columns
) -> Tensor:
    """Returns the integral up to the end of each segment, given that of `accumulate_cells`."""
    integrals = gather(cell_integrals, segments.cell)
    integrals.addcmul_(gather(hazard, segments.left_column), segments.left_weight)
    return integrals.addcmul_(gather(hazard, segments.right_column), segments.right_weight)


def find_used_columns(grid: Tensor, entry: Tensor, end: Tensor) -> Tensor:
    """Returns (rows, M): whether a column has weight in the integral from `entry` to `end`."""
    is_before_entry = pad(grid[:, 1:] <= entry, (0, 1))
    is_after_end = pad(grid[:, :-1] >= end, (1, 0))
    return ~(is_before_entry | is_after_end | (entry >= end))
