"""Merges times that differ only by rounding error."""

import math
from numbers import Real
from typing import Any, overload

import torch
from torch import Tensor
from torch.nn.functional import pad

from survext._common.conversion import to_tensor
from survext._common.dtypes import NUMERIC_DTYPES
from survext._common.time_dtypes import promote_time_dtypes
from survext._validation.arguments import validate_no_grad_tensor, validate_same_float_dtype

_DEFAULT_TOLERANCE = 2.0**-26  # R's: the square root of float64's machine epsilon.
_DEFAULT_FLOAT32_TOLERANCE = 2.0**-21  # Four times float32's machine epsilon.

# Merging is transitive, so densely spaced times could all collapse into one. A cluster wider than
# this many times the threshold is such a chain, and not rounding error.
_MAX_CLUSTER_WIDTH = 100


def _merge_sorted_times(distinct: Tensor, tolerance: float) -> Tensor:
    """Replaces each of the ascending, finite, distinct times by the smallest in its cluster."""
    threshold = tolerance * max(1.0, float(distinct.abs().mean(dtype=torch.float64)))
    is_cluster_head = pad(distinct.double().diff() > threshold, (1, 0), value=True)
    merged = distinct[is_cluster_head][is_cluster_head.cumsum(0) - 1]
    width, index = (distinct.double() - merged).max(0)
    if width > _MAX_CLUSTER_WIDTH * threshold:
        raise ValueError(
            f"tolerance = {tolerance:g} would merge every time from {merged[index].item()} to "
            f"{distinct[index].item()}, because each is within {threshold:g} of the next. Pass a "
            "smaller tolerance, or subtract an origin from the times"
        )
    return merged


@overload
def merge_close_times(time: Any, /, *, tolerance: float | None = None) -> Tensor: ...


@overload
def merge_close_times(
    time: Any, other: Any, /, *times: Any, tolerance: float | None = None
) -> tuple[Tensor, ...]: ...


def merge_close_times(*times: Any, tolerance: float | None = None) -> Tensor | tuple[Tensor, ...]:
    """Makes times that differ only by rounding error equal, as R's `survival::aeqSurv` does.

    The losses compare times exactly, so 0.1 + 0.2 is later than 0.3. R merges such times before
    every fit. Call this once on computed times to get the same ties and risk sets.

    Args:
        times: One or more arrays of any shape, such as `start, stop`. They are merged jointly.
            Floating-point arrays must have one dtype.
        tolerance: Adjacent distinct times are merged if they differ by at most
            `tolerance * max(1, mean of their absolute values)`, with the mean over all distinct
            times. The default is R's 1.5e-8, or 4.8e-7 for float32. ValueError is raised if a
            chain of merges spans more than 100 times that difference.

    Returns:
        A tensor for each argument: one tensor, or a tuple of several. Each time is replaced by the
        smallest of those merged with it. NaN and infinities are unchanged, and so are arguments
        that are all integers. Integers mixed with floats give float64.

    Example:
        >>> start, stop = merge_close_times([0, 0.3], [0.1 + 0.2, 1])
        >>> bool(stop[0] == start[1])
        True
    """
    if not times:
        raise TypeError("merge_close_times requires at least one array of times")
    if tolerance is not None and not (isinstance(tolerance, Real) and 0 <= tolerance < math.inf):
        raise ValueError(f"tolerance must be a finite number, 0 or more; got {tolerance!r}")
    tensors: list[Tensor] = []
    for index, values in enumerate(times):
        name = f"times[{index}]"
        tensor = validate_no_grad_tensor(name, to_tensor(name, values), NUMERIC_DTYPES)
        for other_index, other in enumerate(tensors):
            validate_same_float_dtype(f"times[{other_index}]", other, name, tensor)
        tensors.append(tensor)

    if any(x.is_floating_point() for x in tensors):
        flat = torch.cat([x.flatten().to(tensors[0].device) for x in promote_time_dtypes(*tensors)])
        if tolerance is None:
            is_float32 = any(x.dtype == torch.float32 for x in tensors)
            tolerance = _DEFAULT_FLOAT32_TOLERANCE if is_float32 else _DEFAULT_TOLERANCE
        is_finite = flat.isfinite()
        distinct, inverse_index = flat[is_finite].unique(return_inverse=True)
        if len(distinct):
            flat[is_finite] = _merge_sorted_times(distinct, tolerance)[inverse_index]
        merged = flat.split([x.numel() for x in tensors])
        tensors = [y.view(x.shape).to(x.device) for x, y in zip(tensors, merged, strict=True)]
    return tensors[0] if len(tensors) == 1 else tuple(tensors)
