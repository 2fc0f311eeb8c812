"""Checks of the arguments of the flexible likelihood and of its survival curves."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from survext._common.dtypes import NUMERIC_DTYPES, get_working_dtype
from survext._common.outcomes import Outcomes, get_active_rows
from survext._core import MAX_LIKELIHOOD_COLUMNS
from survext._validation.arguments import (
    has_vector_shape,
    validate_model_output,
    validate_no_grad_tensor,
)
from survext._validation.violations import (
    Violation,
    find_grid_violations,
)

NON_NEGATIVE = "0 or more"


def cast_to_grid_dtype(grid: Tensor) -> Tensor:
    """Casts without rounding to a dtype that the kernels read: float32, float64 or int64."""
    if grid.dtype in (torch.float32, torch.float64):
        return grid
    return grid.float() if grid.is_floating_point() else grid.long()


def validate_flexible_log_hz(
    log_hz: Tensor, eval_time: Tensor, row_count: int, name: str = "log_hz"
) -> tuple[Tensor, Tensor]:
    """Returns `log_hz`, and `eval_time` with shape (M,) or (n, M) in float32, float64 or int64."""
    log_hz = validate_model_output(name, log_hz, row_count)
    if log_hz.ndim != 2 or not 1 <= log_hz.shape[1] <= MAX_LIKELIHOOD_COLUMNS:
        raise ValueError(
            f"{name} must have shape (n, M), with 1 <= M <= {MAX_LIKELIHOOD_COLUMNS}; "
            f"got {tuple(log_hz.shape)}"
        )
    column_count = log_hz.shape[1]
    eval_time = validate_no_grad_tensor("eval_time", eval_time, NUMERIC_DTYPES)
    shape = eval_time.shape
    if has_vector_shape(eval_time, column_count):
        eval_time = eval_time if eval_time.ndim == 1 else eval_time[:, 0]
    elif len(shape) != 2 or shape[0] != row_count or shape[1] != column_count:
        raise ValueError(
            f"eval_time must have a point for each column of {name}: shape ({column_count},), "
            f"({column_count}, 1) or ({row_count}, {column_count}); got {tuple(shape)}"
        )
    return log_hz, cast_to_grid_dtype(eval_time)


def find_flexible_grid_violations(
    eval_time: Tensor, active_mask: Tensor | bool = True
) -> Iterator[Violation]:
    yield Violation((eval_time < 0) & active_mask, "eval_time", eval_time, NON_NEGATIVE)
    yield from find_grid_violations(eval_time, active_mask)


def format_late_grid_rule(entry_argument: str) -> str:
    return (
        f"near 0 when {entry_argument} is None, because the hazard is then integrated from time 0. "
        f"If times are ages or dates, pass each row's entry time as {entry_argument}. "
        f"If the origin is 0, pass zeros as {entry_argument}"
    )


def find_late_grid(eval_time: Tensor, outcomes: Outcomes | None = None) -> Violation:
    """Finds a grid that begins far from 0, in a call that gives no entry times.

    Such a grid holds ages or dates, and the integral from 0 would include time before the subjects
    were observed. A grid is late if its first point exceeds both twice its mean spacing and a tenth
    of its span, and one more condition holds:

    - For a loss, which passes `outcomes`: the first point is before the `time` of every active row.
      A grid made from the batch's own times is therefore valid.
    - For a survival curve, which has no `time` and passes None: the grid is evenly spaced.

    With one grid per row, the call is invalid if the grid of every active row is late.
    """
    grid = eval_time.to(get_working_dtype(eval_time))
    point_count = grid.shape[-1]
    first, span = grid[..., :1], grid[..., -1:] - grid[..., :1]
    mean_spacing = span / max(point_count - 1, 1)
    is_late = (first > 2 * mean_spacing) & (first > span / 10) & (point_count > 1)
    if outcomes is None:
        # The tolerance allows for grids that were rounded to float32, or to a few decimals.
        tolerance = 0.01 * mean_spacing + torch.finfo(torch.float32).eps * grid[..., -1:]
        is_even = ((grid.diff() - mean_spacing).abs() <= tolerance).all(-1, keepdim=True)
        invalid = is_late & (is_late & is_even).all()
    else:
        # Compared in float32, so that casting the batch's times does not make their grid late.
        is_late = is_late & (first.float() < outcomes.time.float()[:, None])
        active_mask = get_active_rows(outcomes)
        invalid = active_mask & (is_late | ~active_mask).all()
        invalid = invalid.any(0) if eval_time.ndim == 1 else invalid
    rule = format_late_grid_rule("given" if outcomes is None else "start")
    return Violation(pad(invalid, (0, point_count - 1)), "eval_time", eval_time, rule)
