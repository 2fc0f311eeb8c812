"""The sizes of the kernels' opaque state, for tracing, and the allocation of their outputs."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from survext._backend.launch import get_backend
from survext._common.torch_internals import is_eager

_MIN_CACHED_ELEMENTS = 2**20


class LinearSize:
    """A size in bytes that is linear in `variable_count` counts, such as the row count.

    Its coefficients are read from `get_bytes` once. Unlike that native function, it can then be
    evaluated for the symbolic counts of a fake tensor.
    """

    def __init__(self, get_bytes: Callable[..., int], variable_count: int = 1) -> None:
        indices = range(variable_count)
        self._constant = get_bytes(*[0] * variable_count)
        self._slopes = [
            get_bytes(*[int(i == j) for j in indices]) - self._constant for i in indices
        ]

    def get_int64_count(self, *counts: int) -> int:
        terms = (slope * count for slope, count in zip(self._slopes, counts, strict=True))
        return (self._constant + sum(terms) + 7) // 8

    def __repr__(self) -> str:
        return f"LinearSize({self._constant}, {self._slopes})"


def allocate_output(template: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """`template.new_empty`, except that a large CPU tensor reuses a block of the native cache."""
    output = get_backend(template).allocate(math.prod(shape), dtype)
    return output if len(shape) == 1 else output.view(*shape)


def clone_into_cached_block(values: Tensor) -> Tensor:
    """`values.clone()`. In a large copy, the page faults of new memory take most of the time."""
    is_large = values.is_cpu and values.numel() >= _MIN_CACHED_ELEMENTS
    if not (is_large and type(values) is Tensor and values.is_contiguous() and is_eager()):
        return values.clone()
    return allocate_output(values, tuple(values.shape), values.dtype).copy_(values)


def allocate_fake_output(template: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """The counterpart of `allocate_output` in a fake kernel."""
    return template.new_empty(shape, dtype=dtype)
