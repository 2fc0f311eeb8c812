"""Keeps a small result of each chunk without making an allocation for each."""

import torch
from torch import Tensor


class RowBuffer:
    """The concatenation of the appended tensors, in storage that doubles when it is full.

    A list of small tensors would fragment the heap. Under glibc, each small allocation that
    outlives a chunk prevents the reuse of the large blocks that were freed next to it, so the
    process would grow by a chunk's activations for every chunk.
    """

    def __init__(self) -> None:
        self._storage = torch.empty(0)
        self.row_count = 0

    def append(self, rows: Tensor) -> slice:
        """Copies `rows`, which must be detached, and returns their range in `get_rows()`."""
        row_range, storage = slice(self.row_count, self.row_count + len(rows)), self._storage
        if row_range.stop <= len(storage) and _get_row_format(rows) == _get_row_format(storage):
            storage[row_range] = rows
        else:  # torch.cat promotes dtypes, and rejects rows of another shape or device.
            used = torch.cat([self.get_rows(), rows]) if self.row_count else rows
            # A subclass, such as a sharded DTensor, may not support assignment to a slice.
            free_rows = [torch.empty_like(used)] if type(used) is Tensor else []
            self._storage = torch.cat([used, *free_rows])
        self.row_count = row_range.stop
        return row_range

    def get_rows(self) -> Tensor:
        return self._storage[: self.row_count]


def _get_row_format(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape[1:], tensor.dtype, tensor.device
