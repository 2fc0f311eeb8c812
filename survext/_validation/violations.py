"""Rules for tensor values, and the two responses to a violation: an error, or a NaN result."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

_GRID_ARGUMENTS = ("eval_time", "new_time", "cuts", "edges")

FINITE = "finite"
FINITE_AND_NON_NEGATIVE = "finite and not negative"
STRICTLY_INCREASING = "greater than the previous point (strictly increasing)"


class InvalidValueError(ValueError):
    """A value for which `checks=False` gives a NaN result instead of an error."""


class Violation(NamedTuple):
    """The elements of one argument that break one rule. The mask may be all False."""

    invalid: Tensor  # A mask with the shape of `values`.
    name: str
    values: Tensor
    rule: str  # Completes the sentence "`name` must be ...".


def _find_first_index(mask: Tensor) -> tuple[int, ...]:
    flat_index = mask.flatten().byte().argmax()
    return tuple(int(index) for index in torch.unravel_index(flat_index, mask.shape))


def raise_if_invalid(violations: Iterable[Violation]) -> None:
    """Raises InvalidValueError for the first invalid element. Synchronizes with the device."""
    for violation in violations:
        if violation.invalid.any():
            index = _find_first_index(violation.invalid)
            if violation.name in _GRID_ARGUMENTS:
                labels = ["point"] if len(index) == 1 else ["row", "point"]
            else:
                labels = ["row", "column"]
            location = ", ".join(f"{label} {i}" for label, i in zip(labels, index, strict=False))
            raise InvalidValueError(
                f"{violation.name} is {violation.values[index].item()} in {location}, "
                f"but must be {violation.rule}"
            )


def fill_nan(values: Tensor, mask: Tensor) -> Tensor:
    """Returns `values` with NaN where `mask` is true. The two broadcast."""
    if torch.compiler.is_exporting():  # torch 2.8 cannot save a program with a NaN literal.
        return torch.where(mask, values.new_full((), -1).sqrt(), values)
    return torch.where(mask, torch.nan, values)


def compute_nan_factor(violations: Iterable[Violation], result: Tensor) -> Tensor:
    """Returns a scalar on `result`'s device: NaN if any element is invalid, and otherwise 1.

    It does not synchronize with the device.
    """
    factor = result.new_ones((), dtype=torch.float32)
    for violation in violations:
        factor = fill_nan(factor, violation.invalid.any())
    return factor


def _restrict_to_active(invalid: Tensor, active_mask: Tensor | bool) -> Tensor:
    """`invalid & active_mask`, without a tensor operation for True."""
    return invalid if active_mask is True else invalid & active_mask


def find_negative_or_non_finite(
    name: str, values: Tensor, active_mask: Tensor | bool = True
) -> Violation:
    invalid = _restrict_to_active(~((values >= 0) & (values < torch.inf)), active_mask)
    return Violation(invalid, name, values, FINITE_AND_NON_NEGATIVE)


def find_nan(name: str, values: Tensor, active_mask: Tensor | bool = True) -> Violation:
    return Violation(_restrict_to_active(values.isnan(), active_mask), name, values, "a number")


def find_grid_violations(
    grid: Tensor, active_mask: Tensor | bool = True, name: str = "eval_time"
) -> Iterator[Violation]:
    """A grid is finite and strictly increasing. `active_mask` is (n, 1), for one grid per row."""
    yield Violation(_restrict_to_active(~grid.isfinite(), active_mask), name, grid, FINITE)
    not_increasing = pad(grid[..., 1:] <= grid[..., :-1], (1, 0))
    yield Violation(
        _restrict_to_active(not_increasing, active_mask), name, grid, STRICTLY_INCREASING
    )


def raise_if_nan_is_used(
    log_hz: Tensor, get_used_mask: Callable[[slice], Tensor | bool], name: str = "log_hz"
) -> None:
    """Raises InvalidValueError for the first NaN that the result depends on.

    `get_used_mask(row_slice)` returns the mask of the used elements of `log_hz[row_slice]`. It is
    called for one block of rows at a time, which keeps the masks of a large matrix small.
    """
    block_size = max(1, 2**20 // max(1, log_hz[:1].numel()))
    for first_row in range(0, len(log_hz), block_size):
        row_slice = slice(first_row, first_row + block_size)
        is_nan = log_hz[row_slice].isnan()
        if is_nan.any() and (invalid := is_nan & get_used_mask(row_slice)).any():
            row, *column = _find_first_index(invalid)
            location = f"row {first_row + row}" + (f", column {column[0]}" if column else "")
            raise InvalidValueError(f"{name} is NaN in {location}, which the result depends on")
