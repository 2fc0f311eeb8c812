"""The steps from log hazards to a (rows, times) matrix of survival probabilities.

A per-row tensor here has n rows, or a single row that all n share.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from survext._common.blocks import get_rows_per_block
from survext._common.dtypes import get_result_dtype

# A hazard this large gives a survival of 0. Unlike inf, its product with a weight of 0 is not NaN.
_MAX_LOG_HAZARD = {torch.float64: 700.0, torch.float32: 88.0}

# For each row, a matrix product costs M * T operations, and a cumulative sum about M + T slower
# ones. The product is used while the ratio of the two counts is at most this.
_MAX_PRODUCT_RATIO_CPU = 30
_MAX_PRODUCT_RATIO_GPU = 100
_MAX_PRODUCT_COLUMNS = 1024  # Building the weights takes memory for M * M numbers.


def compute_hazard(log_hazard: Tensor, inplace: bool = False) -> Tensor:
    """Returns the exponential of a float32 or float64 tensor, clamped to stay finite."""
    limit = _MAX_LOG_HAZARD[log_hazard.dtype]
    return (log_hazard.clamp_max_(limit) if inplace else log_hazard.clamp_max(limit)).exp_()


def select_rows(per_row: Tensor, rows: slice) -> Tensor:
    return per_row if per_row.shape[0] == 1 else per_row[rows]


def gather_columns(values: Tensor, column: Tensor) -> Tensor:
    """`values.gather(1, column)` for two per-row tensors."""
    row_count = values.shape[0] if column.shape[0] == 1 else column.shape[0]
    return values.expand(row_count, -1).gather(1, column.expand(row_count, -1))


def convert_to_matrix_product(
    integrate: Callable[[Tensor], Tensor], log_hz: Tensor, time_count: int
) -> Callable[[Tensor], Tensor]:
    """Returns `integrate` as one matrix product where that is faster, and otherwise unchanged.

    `integrate` maps float64 hazards, (rows, M), to cumulative hazards, (rows, time_count). It must
    be linear, and the same for every row, so that its value at the identity is its matrix.
    """
    row_count, column_count = log_hz.shape
    max_ratio = _MAX_PRODUCT_RATIO_CPU if log_hz.is_cpu else _MAX_PRODUCT_RATIO_GPU
    if (
        torch.compiler.is_compiling()
        # BLAS may round equal columns differently, so a float64 curve could increase by 1 ulp.
        or log_hz.dtype == torch.float64
        or column_count > min(row_count // 4, _MAX_PRODUCT_COLUMNS)
        or column_count * time_count > max_ratio * (column_count + time_count)
    ):
        return integrate
    weights = integrate(torch.eye(column_count, dtype=torch.float64, device=log_hz.device))
    return lambda hazard: hazard @ weights


def convert_to_survival(cumulative_hazard: Tensor, model_output: Tensor) -> Tensor:
    """Returns exp(-cumulative_hazard) in the result dtype of `model_output`."""
    return cumulative_hazard.to(get_result_dtype(model_output), copy=True).neg_().exp_()


def compute_survival(
    compute_cumulative_hazard: Callable[[slice], Tensor],
    shape: tuple[int, int],
    workspace_width: int,
    model_output: Tensor,
    *other_inputs: Tensor,
) -> Tensor:
    """Returns exp(-cumulative hazard), with the device and result dtype of `model_output`.

    `compute_cumulative_hazard(rows)` returns float64 values for a slice of the result's rows, using
    temporaries of about `workspace_width` elements per row. It is called for one cache-sized block
    at a time, unless an input requires a gradient and autograd would retain every block anyway.
    """
    row_count, dtype = shape[0], get_result_dtype(model_output)
    inputs = (model_output, *other_inputs)
    requires_grad = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
    block_size = get_rows_per_block(model_output, workspace_width)
    if requires_grad or torch.compiler.is_compiling() or 0 < row_count <= block_size:
        return convert_to_survival(compute_cumulative_hazard(slice(0, row_count)), model_output)
    survival = model_output.new_empty(shape, dtype=dtype)
    for first_row in range(0, row_count, block_size):
        rows = slice(first_row, min(first_row + block_size, row_count))
        survival[rows].copy_(compute_cumulative_hazard(rows)).neg_().exp_()
    return survival
