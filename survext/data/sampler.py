"""Batches of whole subjects."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import Sampler

from survext._common.subjects import index_subjects
from survext._validation.arguments import validate_positive_int


class SubjectBatchSampler(Sampler[list[int]]):
    """A `batch_sampler` for a DataLoader over (start, stop] rows that keeps subjects whole.

    Args:
        id: The subject of each row of the data set.
        batch_size: The number of subjects in a batch.
        shuffle: Whether the subjects are in a new random order each epoch, or in ascending order.
        drop_last: Whether to leave out a last batch of fewer subjects.
        generator: The random number generator for `shuffle`. By default, PyTorch's global one.

    Yields:
        The row indices of each batch, as a list.

    Example:
        >>> list(SubjectBatchSampler(["b", "a", "c", "a"], batch_size=2, shuffle=False))
        [[1, 3, 0], [2]]
    """

    def __init__(
        self,
        id: Any,
        batch_size: int,
        shuffle: bool = True,
        drop_last: bool = False,
        generator: torch.Generator | None = None,
    ) -> None:
        self.batch_size = validate_positive_int("batch_size", batch_size)
        self.shuffle, self.drop_last, self.generator = shuffle, drop_last, generator
        subjects = index_subjects(id, torch.device("cpu"))
        self._rows = subjects.argsort_rows()
        self._sizes = subjects.subject_index.bincount()  # The row count of each subject.
        self._ends = self._sizes.cumsum(0)  # Where each subject ends in `_rows`.

    def __len__(self) -> int:
        full_batch_count, remainder = divmod(len(self._sizes), self.batch_size)
        return full_batch_count + (remainder > 0 and not self.drop_last)

    def __iter__(self) -> Iterator[list[int]]:
        subject_count = len(self._sizes)
        if self.shuffle:
            order = torch.randperm(subject_count, generator=self.generator, device="cpu")
        else:
            order = torch.arange(subject_count, device="cpu")
        sizes = self._sizes[order]
        ends = sizes.cumsum(0)
        # For each row of the epoch, the offset from its index there to its index in `_rows`.
        offsets = (self._ends[order] - ends).repeat_interleave(sizes)
        rows = self._rows[offsets + torch.arange(len(offsets), device="cpu")]
        batches = rows.tensor_split(ends[self.batch_size - 1 :: self.batch_size].tolist())
        return (batch.tolist() for batch in batches[: len(self)])
