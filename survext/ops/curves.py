"""The survival curves of the full likelihoods in one kernel, for eager calls without a gradient.

It is not a torch operator. Autograd, compilers and exporters use the plain-PyTorch formulas of
`survext/curves/` instead, so their graphs hold only standard operators.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from survext._backend.launch import find_backend
from survext._backend.tensors import PLAIN_TYPES
from survext._common.dtypes import get_result_dtype
from survext._common.torch_internals import is_eager, needs_autograd_function
from survext._core import MAX_CURVE_COLUMNS
from survext._validation.violations import Violation, compute_nan_factor

# The CPU kernel has a SIMD lane for each of 32 items, so the formula is faster for a few long rows.
_MIN_ITEM_COUNT, _MAX_SHORT_ROW_COLUMNS = 8, 1000


def _has_few_long_rows(log_hz: Tensor) -> bool:
    column_count = log_hz.shape[1]
    return column_count > _MAX_SHORT_ROW_COLUMNS and log_hz.numel() < _MIN_ITEM_COUNT * column_count


def can_use_kernel(log_hz: Tensor) -> bool:
    return (
        is_eager()
        and type(log_hz) in PLAIN_TYPES
        and not (log_hz.requires_grad and torch.is_grad_enabled())
        and not needs_autograd_function()
        and log_hz.shape[1] <= MAX_CURVE_COLUMNS
        and not (log_hz.is_cpu and _has_few_long_rows(log_hz))
    )


def try_compute_survival(
    model: str,
    log_hz: Tensor,
    grid: Tensor,
    entry: Tensor,
    times: Tensor,
    is_relative: bool = False,
    check: bool = False,
    violations: Iterable[Violation] = (),
) -> Tensor | None:
    """Returns the curves, or None if the caller must evaluate its formula instead.

    Args:
        model: "flexible", "piecewise" or "discrete".
        log_hz: (n, K) or (n, K, T).
        grid: The grid or the cuts, with 1 or n rows.
        entry: The conditioning times: (1,) or (n,).
        times: A vector with the dtype of `grid` and `entry`, float64 or int64.
        is_relative: Whether `times` count from `entry`.
        check: Whether to return None if a curve depends on a NaN, so that the caller reports it.
            That synchronizes with the device.
        violations: Without `check`, any of these makes the whole result NaN.
    """
    if not can_use_kernel(log_hz) or (backend := find_backend(log_hz)) is None:
        return None
    shape = (len(log_hz), len(times), *log_hz.shape[2:])
    survival = log_hz.new_empty(shape, dtype=get_result_dtype(log_hz))
    factor = None if check else compute_nan_factor(violations, survival)
    try:
        backend.compute_survival_curves(
            model,
            log_hz,
            grid,
            entry,
            times,
            is_relative=is_relative,
            factor=factor,
            survival=survival,
        )
    except (TypeError, ValueError):  # A tensor without its own values, such as a lazy negation.
        return None
    # The latest time depends on every column that an earlier one does.
    if check and len(times) > 0 and survival[:, int(times.argmax())].sum().isnan():
        return None
    return survival
