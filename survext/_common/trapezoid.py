"""Integration weights for a hazard that is linear between grid points and constant outside them."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from survext._common.outcomes import Outcomes, get_active_rows, get_start_or_zeros
from survext._common.time_dtypes import promote_time_dtypes


def compute_duration(begin: Tensor, end: Tensor, dtype: torch.dtype) -> Tensor:
    """Subtracts before it casts, so that large integer times are not rounded first."""
    return (end - begin).to(dtype)


def compute_trapezoid_weights(
    begin: Tensor, end: Tensor, left: Tensor, right: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Returns the weights of h(left) and h(right) in the integral of h over [begin, end].

    Requires left <= begin <= end <= right.
    """
    scale = compute_duration(begin, end, dtype) / (2 * compute_duration(left, right, dtype))
    return (
        scale * (compute_duration(begin, right, dtype) + compute_duration(end, right, dtype)),
        scale * (compute_duration(left, begin, dtype) + compute_duration(left, end, dtype)),
    )


def compute_grid_weights(
    eval_time: Tensor, outcomes: Outcomes, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Returns each column's weight in a row's integral, and in the hazard at the row's event.

    Both have shape (n, M), and are 0 in the rows that are not active.
    """
    row_start = get_start_or_zeros(outcomes)
    times = promote_time_dtypes(row_start[:, None], outcomes.time[:, None], eval_time)
    start, time, grid = (x.to(dtype) if x.is_floating_point() else x for x in times)
    left, right, first, last = grid[..., :-1], grid[..., 1:], grid[..., :1], grid[..., -1:]
    begin, end = start.clamp(left, right), time.clamp(left, right)
    left_weight, right_weight = compute_trapezoid_weights(begin, end, left, right, dtype)
    before_grid = compute_duration(start.minimum(first), time.minimum(first), dtype)
    after_grid = compute_duration(start.maximum(last), time.maximum(last), dtype)
    # Promotion to a floating-point grid's dtype rounds large integer times, so a row that lies
    # entirely after the grid takes its duration from the original times.
    exact_start, exact_time = promote_time_dtypes(row_start, outcomes.time)
    row_duration = compute_duration(exact_start, exact_time, dtype)
    after_grid = torch.where(start >= last, row_duration[:, None], after_grid)
    integral_weight = torch.cat([before_grid, right_weight], 1)
    integral_weight = integral_weight + torch.cat([left_weight, after_grid], 1)

    cell_width = compute_duration(left, right, dtype)
    from_left = pad(compute_duration(left, end, dtype) / cell_width, (1, 0), value=1)
    from_right = pad(compute_duration(end, right, dtype) / cell_width, (0, 1), value=1)
    active_mask = get_active_rows(outcomes)
    event_mask = active_mask & (outcomes.event == 1)[:, None]
    return (
        torch.where(active_mask, integral_weight, 0),
        torch.where(event_mask, from_left * from_right, 0),
    )
