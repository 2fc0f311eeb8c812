"""Comparisons between tensors of times that have different dtypes."""

import torch
from torch import Tensor

from survext._common.search import searchsorted


def promote_time_dtypes(*times: Tensor) -> list[Tensor]:
    """Casts `times` to one signed dtype that is at least as wide as each of theirs."""
    dtypes = {time.dtype for time in times}
    if len(dtypes) == 1 and times[0].dtype != torch.uint8:
        return list(times)
    has_float = any(dtype.is_floating_point for dtype in dtypes)
    return [time.to(torch.float64 if has_float else torch.int64) for time in times]


def promote_to_64_bits(*times: Tensor) -> list[Tensor]:
    """Casts `times` to int64 if all are integers, and otherwise to float64."""
    return [x.double() if x.is_floating_point() else x.long() for x in promote_time_dtypes(*times)]


def round_to_common_dtype(first: Tensor, second: Tensor) -> list[Tensor]:
    """Casts two tensors of times to one dtype, for a lookup of one in the other.

    Two floating-point dtypes are rounded to the narrower, so that 0.7 in float32 equals 0.7 in
    float64.
    """
    if first.is_floating_point() and second.is_floating_point():
        if first.dtype.itemsize > second.dtype.itemsize:
            first = first.to(second.dtype)
        elif first.dtype.itemsize < second.dtype.itemsize:
            second = second.to(first.dtype)
        else:  # Neither of float16 and bfloat16 contains the other, so each is rounded to both.
            first, second = first.to(second.dtype), second.to(first.dtype)
    return promote_time_dtypes(first, second)


def searchsorted_times(time: Tensor, points: Tensor, right: bool = True) -> Tensor:
    """Counts the sorted `points` that are <= each `time`, or < it if `right` is False.

    Both are rounded to a common dtype, unless that would make two `points` equal, as float32 does
    to Unix seconds. They are then promoted instead.
    """
    points, time = points.contiguous(), time.contiguous()
    cast_points, cast_time = round_to_common_dtype(points, time)
    if cast_points.dtype != points.dtype:
        has_merged_points = (cast_points[1:] == cast_points[:-1]).any()
        if torch.compiler.is_exporting():  # An exported program cannot branch on a value.
            exact_points, exact_time = promote_time_dtypes(points, time)
            cast_points = exact_points.where(has_merged_points, cast_points.to(exact_points.dtype))
            cast_time = exact_time
        elif has_merged_points:
            cast_points, cast_time = promote_time_dtypes(points, time)
    return searchsorted(cast_points, cast_time, right=right)
