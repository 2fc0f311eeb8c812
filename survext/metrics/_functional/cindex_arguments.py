"""Checks of the concordance index's `estimate`, `eval_time` and `tmax`."""

from typing import Any

import torch
from torch import Tensor

from survext._common.blocks import get_rows_per_block
from survext._common.time_dtypes import promote_time_dtypes, round_to_common_dtype
from survext._validation.columns import convert_column
from survext._validation.violations import find_grid_violations, find_nan, raise_if_invalid
from survext.metrics._functional.arguments import Estimate

# In a smaller (n, n) estimate, every row may increase by chance.
_MIN_CURVE_COUNT = 8
_SAMPLED_CURVE_COUNT = 64


def convert_tmax(tmax: Any, device: torch.device) -> Tensor:
    """Returns a copy of shape (1,)."""
    converted = convert_column("tmax", tmax, device, 1).clone()
    raise_if_invalid([find_nan("tmax", converted)])
    return converted


def is_before_tmax(time: Tensor, tmax: Tensor) -> Tensor:
    """A time that rounds to `tmax` equals it, unless distinct times do, as Unix seconds can."""
    cast_time, cast_tmax = round_to_common_dtype(time, tmax)
    if cast_time.dtype != time.dtype and len(time[cast_time == cast_tmax].unique()) > 1:
        cast_time, cast_tmax = promote_time_dtypes(time, tmax)
    return cast_time < cast_tmax


def _holds_curves_on_a_grid(estimate: Tensor, time: Tensor) -> bool:
    """Returns whether the sampled rows of an (n, n) estimate increase, even where `time` decreases.

    Column i of that form belongs to `time[i]`, so such columns are at other, sorted times.
    """
    if len(estimate) < _MIN_CURVE_COUNT:
        return False
    rows = estimate[:: max(1, len(estimate) // _SAMPLED_CURVE_COUNT)]
    if not (rows[:, 1:] >= rows[:, :-1]).all():
        return False
    return bool(((rows[:, 1:] > rows[:, :-1]) & (time[1:] < time[:-1]).to(rows.device)).any())


def validate_estimate_form(estimate: Estimate, time: Tensor) -> None:
    """Checks an estimate that has no `eval_time`."""
    row_count = len(time)
    if estimate.column_count not in (1, row_count):
        raise ValueError(
            f"estimate must have shape (n,), (n, 1) or (n, n), with n = {row_count}; "
            f"got {estimate.column_count} columns. For (n, K) risks, pass the K times of the "
            "columns as eval_time. For T outcomes, pass an event of shape (n, T)"
        )
    if estimate.values.shape[1] > 1 and _holds_curves_on_a_grid(estimate.values, time):
        raise ValueError(
            f"estimate has shape (n, n) = {(row_count, row_count)}, so column i must hold the "
            "risks at time[i], but its rows increase like curves at sorted times and time is not "
            "sorted. Pass the times of the columns as eval_time"
        )


def convert_eval_time(eval_time: Any, estimate: Estimate, device: torch.device) -> Tensor:
    """Returns a copy of shape (K,)."""
    converted = convert_column("eval_time", eval_time, device).clone()
    if len(converted) != estimate.column_count or len(converted) == 0:
        raise ValueError(
            "estimate must have shape (n, K) and eval_time (K,), with K >= 1; got "
            f"{estimate.column_count} columns and {len(converted)} times"
        )
    raise_if_invalid(find_grid_violations(converted))
    return converted


def _count_leading_constant_columns(estimate: Tensor, rows: Tensor) -> int:
    """Counts the first columns in each of which all of `rows` have the same value."""
    first_row = estimate.index_select(0, rows[:1])
    column_count = estimate.shape[1]
    for block in rows.split(get_rows_per_block(estimate, column_count)):
        values = estimate[:, :column_count].index_select(0, block)
        is_constant = (values == first_row[:, :column_count]).all(0)
        column_count = int(is_constant.cumprod(0).sum())
        if column_count == 0:
            break
    return column_count


def find_column_start_times(
    estimate: Tensor, eval_time: Tensor, case_weight: Tensor | None
) -> Tensor:
    """Returns (K,): the time from which events read each column of `estimate`.

    Curves all have the same risk at their origin and, in a Cox model, until the first training
    event. Such columns would tie every pair, so the next column starts at time 0 instead.

    Log hazards can be constant too, as before a treatment, and their next column would use later
    covariates. Unlike them, curves then increase in most rows and decrease in none.
    """
    if case_weight is None:
        rows = torch.arange(len(estimate), device=estimate.device)
    else:
        rows = case_weight.nonzero()[:, 0].to(estimate.device)
    column = _count_leading_constant_columns(estimate, rows)
    if column in (0, len(eval_time)):
        return eval_time
    before, after = estimate[:, column - 1 : column + 1].index_select(0, rows).unbind(1)
    if not (after >= before).all() or 2 * (after > before).count_nonzero() <= len(rows):
        return eval_time
    return torch.cat([eval_time[:1].clamp_max(0).expand(column + 1), eval_time[column + 1 :]])
