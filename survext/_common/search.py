"""A sorted search that ONNX, which has no such operator, can express."""

import torch
from torch import Tensor


def searchsorted(points: Tensor, values: Tensor, right: bool = False) -> Tensor:
    """`torch.searchsorted`. Under `torch.export` it is a binary search in elementwise operators.

    `points` is (P,), or (n, P) for `values` of shape (n, T). Both have one dtype, and P is static.
    The index of a NaN is unspecified, but in [0, P].
    """
    if not torch.compiler.is_exporting():
        return torch.searchsorted(points.contiguous(), values.contiguous(), right=right)
    point_count = int(points.shape[-1])
    count = torch.zeros_like(values, dtype=torch.int64)
    for bit in reversed(range(point_count.bit_length())):
        index = (count + (2**bit - 1)).clamp_max(point_count - 1)
        point = points[index] if points.ndim == 1 else points.gather(1, index)
        count = torch.where(point <= values if right else point < values, index + 1, count)
    return count
