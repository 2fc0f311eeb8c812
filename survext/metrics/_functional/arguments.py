"""Conversion and validation of the arguments that the metrics share."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from survext._backend.workspace import clone_into_cached_block
from survext._common.conversion import to_squeezed_tensor, to_tensor
from survext._common.dtypes import NUMERIC_OR_BOOL_DTYPES
from survext._validation.arguments import (
    validate_no_grad_tensor,
    validate_row_count,
    validate_row_vector,
)
from survext._validation.violations import (
    InvalidValueError,
    find_negative_or_non_finite,
    raise_if_invalid,
)


class Estimate(NamedTuple):
    """A model's predictions, detached from autograd."""

    values: Tensor  # (n, column_count), or (n, 1) if the columns are broadcast from one.
    column_count: int


def convert_estimate(estimate: Any, row_count: int) -> Estimate:
    """Accepts shape (n,) or (n, column_count). A tensor is not copied."""
    values = to_tensor("estimate", estimate).detach()
    values = validate_no_grad_tensor("estimate", values, NUMERIC_OR_BOOL_DTYPES)
    if not 1 <= values.ndim <= 2:
        raise ValueError(f"estimate must have 1 or 2 dimensions; got shape {tuple(values.shape)}")
    validate_row_count("estimate", values, row_count)
    if row_count == 0:
        raise InvalidValueError("estimate, event and time must have at least 1 row; got 0")
    if values.ndim == 1:
        return Estimate(values.unsqueeze(1), 1)
    return Estimate(values[:, :1] if values.stride(1) == 0 else values, values.shape[1])


def convert_weights(name: str, values: Any, size: int, device: torch.device) -> Tensor:
    """Returns a float64 copy of shape (size,) on `device`."""
    weights = to_squeezed_tensor(name, values)
    weights = validate_row_vector(name, weights, NUMERIC_OR_BOOL_DTYPES, None)
    if len(weights) != size:
        raise ValueError(f"{name} must have {size} values; got {len(weights)}")
    weights = weights.to(device, torch.float64, copy=True)
    raise_if_invalid([find_negative_or_non_finite(name, weights)])
    return weights


def validate_tied_tol(tied_tol: float) -> float:
    if not tied_tol >= 0:
        raise ValueError(f"tied_tol must be at least 0; got {tied_tol}")
    return float(tied_tol)


def drop_broadcast_dimensions(values: Tensor) -> Tensor:
    """Returns a view of `values` with size 1 in each dimension of stride 0."""
    strides = values.stride()
    if 0 not in strides:
        return values
    return values[tuple(slice(1 if stride == 0 else None) for stride in strides)]


def clone_keeping_broadcast(values: Tensor) -> Tensor:
    """Unlike `Tensor.clone`, does not materialize dimensions of stride 0."""
    distinct_values = drop_broadcast_dimensions(values)
    copy = clone_into_cached_block(distinct_values)
    return copy if distinct_values is values else copy.expand_as(values)
