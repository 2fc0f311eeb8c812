"""Groups rows by subject: maps ids to indices, and finds each subject's active row at a time."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from survext._common.categories import encode_categories


def _convert_to_integer_key(values: Tensor) -> Tensor:
    """Returns integers in the order of `values`. Only those get the CPU's radix sort."""
    if not values.is_floating_point():
        return values
    dtype = {2: torch.int16, 4: torch.int32, 8: torch.int64}[values.dtype.itemsize]
    bits = (values + 0.0).view(dtype)  # The addition turns -0.0 into 0.0.
    # The bits of negative numbers are in descending order, so their magnitudes are inverted.
    return bits ^ ((bits >> (8 * dtype.itemsize - 1)) & torch.iinfo(dtype).max)


class Subjects(NamedTuple):
    """The subjects of n rows, numbered from 0 in ascending order of id."""

    subject_index: Tensor  # (n,): the subject of each row.
    ids: Any  # (subjects,): the distinct ids, as a tensor or a NumPy array.

    def format_id(self, row: Tensor | int) -> str:
        """Returns the id of the row's subject for an error message, such as "id 'b'"."""
        index = int(self.subject_index[row])
        return f"id {self.ids[index : index + 1].tolist()[0]!r}"

    def argsort_rows(self, *keys: Tensor) -> Tensor:
        """Returns the stable order of the rows by subject, and then by each key in turn."""
        keys = (self.subject_index, *keys)
        is_descent = torch.zeros_like(self.subject_index[1:], dtype=torch.bool)
        for key in reversed(keys):
            is_descent = (key[1:] < key[:-1]) | ((key[1:] == key[:-1]) & is_descent)
        order = torch.arange(len(self.subject_index), device=self.subject_index.device)
        if is_descent.any():  # Most tables are already sorted.
            for key in reversed(keys):
                sort_key = _convert_to_integer_key(key).index_select(0, order)
                order = order.index_select(0, sort_key.argsort(stable=True))
        return order


def index_subjects(id: Any, device: torch.device | None = None) -> Subjects:
    """Validates an (n,) or (n, 1) column of strings or numbers, and numbers its distinct values."""
    return Subjects(*encode_categories("id", id, device))


def mark_last_rows(subject_index: Tensor) -> Tensor:
    """For rows sorted by subject, returns a mask of each subject's last row."""
    is_last = torch.ones_like(subject_index, dtype=torch.bool)
    is_last[:-1] = subject_index[1:] != subject_index[:-1]
    return is_last


def mark_first_rows(subject_index: Tensor) -> Tensor:
    """For rows sorted by subject, returns a mask of each subject's first row."""
    return mark_last_rows(subject_index).roll(1)


def find_active_rows(
    subject_index: Tensor, first_column: Tensor, subject_count: int, column_count: int
) -> Tensor:
    """Returns (subject_count, column_count): each subject's last row that has begun by each column.

    Row i begins at column `first_column[i]`, from 0 to `column_count`. Rows are sorted by subject
    and then by `first_column`. A subject's first row also covers the columns before it begins.
    """
    # Count the rows that begin in each cell. The running total, minus 1, is then a row index.
    counts = subject_index.new_zeros(subject_count, column_count + 1)
    first_column = first_column.masked_fill(mark_first_rows(subject_index), 0)
    cell = subject_index * (column_count + 1) + first_column
    counts.view(-1).index_add_(0, cell, torch.ones_like(subject_index))
    counts[:1, 0] -= 1
    return counts.view(-1).cumsum_(0).view_as(counts)[:, :column_count]


def searchsorted_by_row(
    grids: Tensor, grid_index: Tensor, times: Tensor, right: bool = False
) -> Tensor:
    """`torch.searchsorted` of each of `times` in its own sorted row, `grids[grid_index]`.

    `times` broadcasts to the shape of `grid_index`. The selected rows are never materialized.
    """
    point_count = grids.shape[1]
    count = torch.zeros_like(grid_index)
    for bit in reversed(range(point_count.bit_length())):
        candidate = (count + 2**bit).clamp_max(point_count)
        point = grids[grid_index, candidate - 1]
        count = torch.where(point <= times if right else point < times, candidate, count)
    return count
