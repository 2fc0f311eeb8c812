"""Converts and checks the covariates and the offset of a linear Cox model."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from survext._common.blocks import get_rows_per_block
from survext._common.categories import holds_strings
from survext._common.conversion import to_tensor
from survext._common.dtypes import NUMERIC_OR_BOOL_DTYPES
from survext._validation.arguments import validate_row_count, validate_row_vector
from survext._validation.violations import FINITE, InvalidValueError, Violation, raise_if_invalid

# Sums of squares of larger values could overflow.
_MAX_MAGNITUDE = 1e100


class Design(NamedTuple):
    matrix: Tensor  # (n, 1 + p), float64: a column of ones, and then a copy of x.
    names: list[str]
    has_labels: bool  # Whether the names are the labels of a DataFrame's columns.


def _convert_frame_column(argument: str, label: Any, column: Any) -> Tensor:
    name, dtype = f"column {str(label)!r} of {argument}", column.dtype
    # Categories with numeric labels would convert, and so would strings of digits.
    is_categorical = hasattr(dtype, "categories")
    if is_categorical or holds_strings(column):
        raise TypeError(
            f"{name} must hold numbers; got dtype {dtype}. Encode it as indicators, with "
            "pandas.get_dummies(x, drop_first=True), or pass it as strata"
        )
    return to_tensor(name, column)


def _convert_matrix(argument: str, x: Any) -> Tensor:
    matrix = to_tensor(argument, x)
    if matrix.is_complex() or matrix.layout != torch.strided:
        raise TypeError(
            f"{argument} must be dense and real; got {matrix.dtype} and {matrix.layout}"
        )
    if matrix.ndim not in (1, 2):
        raise ValueError(f"{argument} must have shape (n, p) or (n,); got {tuple(matrix.shape)}")
    return matrix[:, None] if matrix.ndim == 1 else matrix


def _is_frame(x: Any) -> bool:
    return hasattr(x, "columns") and hasattr(x, "items")


def build_design(x: Any, row_count: int, device: torch.device) -> Design:
    if hasattr(x, "to_frame"):  # A Series. Without a name, it is checked and then used as an array.
        x = _convert_frame_column("x", "x0", x) if x.name is None else x.to_frame()
    if _is_frame(x):
        names = [str(label) for label in x.columns]
        if len(set(names)) < len(names):
            duplicate = next(name for name in names if names.count(name) > 1)
            raise ValueError(f"x has several columns named {duplicate!r}")
    else:
        x = _convert_matrix("x", x).detach()
        names = [f"x{column}" for column in range(x.shape[1])]
    validate_row_count("x", x, row_count)
    if not names:
        raise ValueError(f"x must have at least one column; got shape {tuple(x.shape)}")
    matrix = torch.empty(row_count, 1 + len(names), dtype=torch.float64, device=device)
    matrix[:, 0] = 1
    if _is_frame(x):
        for column, (label, values) in enumerate(x.items(), 1):
            matrix[:, column] = _convert_frame_column("x", label, values)
    else:
        matrix[:, 1:] = x
    return Design(matrix, names, _is_frame(x))


def check_covariates(design: Design, unmasked: Tensor) -> None:
    """Raises InvalidValueError for a missing, infinite or huge value in an unmasked row."""
    lowest, highest = design.matrix.aminmax()
    if (lowest > -_MAX_MAGNITUDE) & (highest < _MAX_MAGNITUDE):
        return
    for name, values in zip(design.names, design.matrix[:, 1:].unbind(1), strict=True):
        invalid_rows = (~(values.abs() < _MAX_MAGNITUDE) & unmasked).nonzero()[:, 0]
        if len(invalid_rows):
            row = int(invalid_rows[0])
            location = f"in row {row} of column {name!r}"
            if values[row].isnan():
                raise InvalidValueError(
                    f"x is missing (NaN) {location}, which has {len(invalid_rows)} invalid of "
                    f"{len(values)} values. Impute them, drop those rows, or give them weight 0"
                )
            raise InvalidValueError(
                f"x is {values[row].item()} {location}, but must be finite and below "
                f"{_MAX_MAGNITUDE} in magnitude"
            )


def convert_offset(name: str, offset: Any, row_count: int, device: torch.device) -> Tensor:
    """Returns a new (n,) float64 tensor. A network's output is detached."""
    values = to_tensor(name, offset).detach()
    values = validate_row_vector(name, values, NUMERIC_OR_BOOL_DTYPES, row_count)
    return values.to(device).to(torch.float64, copy=True)


def check_offset(offset: Tensor, unmasked: Tensor) -> None:
    raise_if_invalid([Violation(~offset.isfinite() & unmasked, "offset", offset, FINITE)])


class Centering(NamedTuple):
    """What was subtracted from x. The likelihood and the residuals do not depend on it."""

    center: Tensor  # (strata, p)
    stratum_index: Tensor | None  # (n,), or None for a single stratum.

    def compute_shift(self, coef: Tensor) -> Tensor:
        """Returns what the centering subtracted from each row's log hazard."""
        shift = self.center @ coef
        return shift if self.stratum_index is None else shift[self.stratum_index]


def sum_rows_by_index(matrix: Tensor, index: Tensor, index_count: int) -> Tensor:
    """Returns (index_count, columns). Unlike `index_add`, it repeats bit for bit on CUDA."""
    offsets = pad(index.bincount(minlength=index_count).cumsum(0)[:-1], (1, 0))
    return embedding_bag(index.argsort(stable=True), matrix, offsets, mode="sum")


def center_design_(
    matrix: Tensor, strata: Tensor | None, event_row: Tensor, is_at_risk: Tensor
) -> Centering:
    """Subtracts the mean of each stratum's events, which is near the means of its risk sets.

    That keeps a column such as a calendar year from cancelling in the information matrix. A row
    that is in no risk set becomes 0, because it may hold NaN.
    """
    unused_row = (~is_at_risk).nonzero()[:, 0]
    x = matrix.index_fill_(0, unused_row, 0)[:, 1:]
    if strata is None:
        is_event = x.new_zeros(len(x)).index_fill_(0, event_row.long(), 1)
        stratum_index, center = None, is_event[None] @ x / len(event_row)
        x -= center
    else:
        # Censored rows are added to an extra stratum, which is then dropped.
        labels, stratum_index = strata.masked_fill(~is_at_risk, 0).unique(return_inverse=True)
        target = torch.full_like(stratum_index, len(labels))
        target[event_row] = stratum_index[event_row]
        sums = sum_rows_by_index(matrix, target, len(labels) + 1)
        center = sums[:-1, 1:] / sums[:-1, :1].clamp_min(1)
        block_size = get_rows_per_block(x, x.shape[1])
        for block, index in zip(x.split(block_size), stratum_index.split(block_size), strict=True):
            block -= center.index_select(0, index)
    matrix.index_fill_(0, unused_row, 0)
    return Centering(center, stratum_index)


def compute_linear_predictor(x: Any, coef: Tensor, names: list[str] | None) -> Tensor:
    """Returns x @ coef. With `names`, a DataFrame's columns are selected by label."""
    if _is_frame(x):
        columns = {str(label): values for label, values in x.items()}
        if missing_names := [name for name in names or () if name not in columns]:
            raise ValueError(f"new_x lacks the fitted columns {missing_names}")
        selected = [(name, columns[name]) for name in names] if names else x.items()
        x = torch.stack([_convert_frame_column("new_x", *item).double() for item in selected], 1)
    matrix = _convert_matrix("new_x", x)
    if matrix.shape[1] != len(coef):
        raise ValueError(
            f"new_x must have shape (n, {len(coef)}), as x had; got {tuple(np.shape(x))}"
        )
    return matrix.to(coef.device).double() @ coef
