"""Padded sequences of visits for a recurrent network or a transformer, and their labels."""

from collections.abc import Sequence
from typing import Any, NamedTuple, overload

import torch
from torch import Tensor
from torch.utils.data import Dataset

from survext._common.conversion import to_tensor
from survext._common.time_offsets import subtract_times
from survext._validation.arguments import validate_row_count
from survext._validation.row_order import validate_row_order
from survext._validation.violations import Violation, raise_if_invalid
from survext.data.visits import sort_visits


def _select_visits(name: str, padded: Tensor, shape: Sequence[int], index: Tensor) -> Tensor:
    """Returns the elements at `index` of the first two dimensions, which must be `shape`."""
    if padded.ndim < 2 or padded.shape[0] != shape[0] or padded.shape[1] != shape[1]:
        raise ValueError(
            f"{name} must have shape (batch, visits, ...), with (batch, visits) = {tuple(shape)}; "
            f"got {tuple(padded.shape)}. A recurrent layer needs batch_first=True"
        )
    return padded.flatten(0, 1).index_select(0, index.to(padded.device))


class VisitBatch(NamedTuple):
    """Subjects of a `VisitDataset`: padded inputs, and labels for their n visits at risk.

    Sequences are in order of time, and padded with zeros at the end. `unpad` selects the network's
    outputs that the labels describe. The labels, from `row` on, are (n,) and have no padding.

    Attributes:
        x: (batch, visits, ...): the covariates.
        visit_time: (batch, visits): the time of each visit.
        length: (batch,): the number of visits of each subject.
        padded_index: (n,): the index of each label in the flattened (batch, visits).
        row: The visit's index in the table.
        id: The subject's index in the data set.
        start: The visit's time, or 0 if that is negative.
        stop: The time of the next visit or of the outcome.
        event: Whether (start, stop] ends in the subject's event. With `cause_count`, its cause.
        residual_time: The time from `start` to the end of the subject's follow-up.
        final_event: Whether that follow-up ends in an event. With `cause_count`, its cause.
    """

    x: Tensor
    visit_time: Tensor
    length: Tensor
    padded_index: Tensor
    row: Tensor
    id: Tensor
    start: Tensor
    stop: Tensor
    event: Tensor
    residual_time: Tensor
    final_event: Tensor

    def unpad(self, output: Tensor) -> Tensor:
        """Selects the outputs that have labels, without synchronizing with the device.

        Args:
            output: (batch, visits, ...): the network's output at each visit.

        Returns:
            (n, ...), in the order of the labels. Padding gets a gradient of 0.
        """
        if self.length.ndim != 1:
            raise ValueError("pass collate_fn=survext.data.collate_visits to the DataLoader")
        return _select_visits("output", output, self.visit_time.shape, self.padded_index)


_LABEL_NAMES = VisitBatch._fields[VisitBatch._fields.index("row") :]


def _reject_missing_covariates(x: Tensor, columns: Any, row: Tensor) -> None:
    """`x` holds the rows `row` of the table, whose `columns` are names or None."""
    if not x.is_floating_point() or not x.sum().isnan():
        return
    is_missing = x.isnan().reshape(len(x), -1)
    if is_missing.any():
        index, column = divmod(int(is_missing.flatten().byte().argmax()), is_missing.shape[1])
        raise ValueError(
            f"x is missing in row {row[index]}, column "
            f"{column if columns is None else columns[column]!r}. Fill it with "
            "survext.data.carry_forward and a fill_value, or pass allow_missing=True"
        )


class VisitDataset(Dataset[VisitBatch]):
    """A table of visits as one sequence per subject, in ascending order of id.

    Pass `collate_fn=collate_visits` to the DataLoader. Indexing with an integer, a slice or a list
    gives a `VisitBatch` of those subjects, so `dataset[:]` is the whole cohort.

    Follow-up is split as by `visits_to_intervals`. Visits at or after the outcome are dropped, and
    so are subjects without time at risk. Visits before time 0 stay in the sequence as history, and
    only the last of them can have a label. The network must be causal: its output at a visit must
    not depend on later visits, or on the padding.

    Args:
        x: (n, ...) covariates of the n visits: a DataFrame, an array or a tensor, on whose device
            the batches are.
        id, visit_time, time, event, cause_count: As in `visits_to_intervals`.
        time_unit, origin: For dates and durations, as in `visits_to_intervals`.
        dtype: That of `batch.x`. By default, `torch.get_default_dtype()`.
        allow_missing: Whether NaN in `x` is passed to the network. Otherwise it raises ValueError.

    Attributes:
        ids: The subjects' ids, as a tensor or a NumPy array.

    Example:
        >>> dataset = VisitDataset([1, 2, 3], ["b", "a", "b"], [0, 0, 3], [8, 5, 8], [1, 0, 1])
        >>> batch = dataset[:]
        >>> batch.x[..., 0]
        tensor([[2., 0.],
                [1., 3.]])
        >>> batch.unpad(batch.x[..., 0]), batch.residual_time
        (tensor([2., 1., 3.]), tensor([5, 8, 5]))
    """

    def __init__(
        self,
        x: Any,
        id: Any,
        visit_time: Any,
        time: Any,
        event: Any,
        cause_count: int | None = None,
        time_unit: Any = None,
        origin: Any = None,
        dtype: torch.dtype | None = None,
        allow_missing: bool = False,
    ) -> None:
        validate_row_order(x=x, id=id, visit_time=visit_time, time=time, event=event)
        columns, x = getattr(x, "columns", None), to_tensor("x", x)
        visits = sort_visits(id, visit_time, time, event, cause_count, time_unit, origin)
        x = x[:, None] if x.ndim == 1 else torch.atleast_1d(x)
        validate_row_count("x", x, len(visits.row))

        is_retained = visits.start < visits.time
        retained = is_retained.nonzero()[:, 0]

        def select_retained(column: Tensor) -> Tensor:
            return (column if len(retained) == len(column) else column[retained]).to(x.device)

        row = select_retained(visits.row)
        subject_index = visits.subjects.subject_index.to(x.device).index_select(0, row)
        subjects, self._length = subject_index.unique_consecutive(return_counts=True)
        self.ids = visits.subjects.ids[subjects.numpy(force=True)]
        self._first_visit = self._length.cumsum(0) - self._length
        x = x.to(dtype or torch.get_default_dtype(), memory_format=torch.contiguous_format)
        self._x = x.index_select(0, row)
        if not allow_missing:
            _reject_missing_covariates(self._x, columns, row)
        self._visit_time = select_retained(visits.visit_time)
        self._is_at_risk = select_retained(visits.start < visits.stop)
        start, time = select_retained(visits.start), select_retained(visits.time)
        self._labels = {
            "row": row,
            "id": torch.repeat_interleave(self._length),
            "start": start,
            "stop": select_retained(visits.stop),
            "event": select_retained(visits.get_event_at_stop()),
            "residual_time": subtract_times(time, start).to(time.dtype),
            "final_event": select_retained(visits.event),
        }

    def __len__(self) -> int:
        return len(self._length)

    def __getitem__(self, index: Any) -> VisitBatch:
        if isinstance(index, (list, range)):
            index = torch.tensor(index, dtype=None if len(index) else torch.int64, device="cpu")
        length, first_visit = self._length[index].flatten(), self._first_visit[index].flatten()
        shape = len(length), int(length.max()) if len(length) else 0
        position = torch.arange(shape[1], device=length.device)
        padded_index = (position < length[:, None]).flatten().nonzero()[:, 0]
        visit = (first_visit[:, None] + position).flatten().index_select(0, padded_index)

        def pad_column(column: Tensor) -> Tensor:
            padded = column.new_zeros(shape[0] * shape[1], *column.shape[1:])
            padded.index_copy_(0, padded_index, column.index_select(0, visit))
            return padded.view(*shape, *column.shape[1:])

        is_at_risk = self._is_at_risk.index_select(0, visit)
        labeled = visit.masked_select(is_at_risk)
        return VisitBatch(
            x=pad_column(self._x),
            visit_time=pad_column(self._visit_time),
            length=length.clone(),
            padded_index=padded_index.masked_select(is_at_risk),
            **{name: column.index_select(0, labeled) for name, column in self._labels.items()},
        )

    def __getitems__(self, indices: list[int]) -> list[VisitBatch]:
        """The DataLoader's hook for a whole batch, which spares it a call for each subject."""
        return [self[list(indices)]]


def collate_visits(items: Sequence[VisitBatch]) -> VisitBatch:
    """The `collate_fn` of a DataLoader over a `VisitDataset`.

    Args:
        items: At least one item of the data set.

    Returns:
        Their subjects as one batch, padded to the longest sequence.

    Example:
        >>> from torch.utils.data import DataLoader
        >>> dataset = VisitDataset([1, 2, 3], ["b", "a", "b"], [0, 0, 3], [8, 5, 8], [1, 0, 1])
        >>> next(iter(DataLoader(dataset, batch_size=2, collate_fn=collate_visits))).x.shape
        torch.Size([2, 2, 1])
    """
    if not items or not all(isinstance(item, VisitBatch) for item in items):
        raise TypeError("items must be one or more items of a VisitDataset")
    if len(items) == 1:
        return items[0]
    length = torch.cat([item.length for item in items])
    shape = len(length), max(item.x.shape[1] for item in items)
    x = items[0].x.new_zeros(*shape, *items[0].x.shape[2:])
    visit_time, indices, first = items[0].visit_time.new_zeros(shape), [], 0
    for item in items:
        subject_count, visit_count = item.visit_time.shape
        block = slice(first, first + subject_count), slice(visit_count)
        x[block], visit_time[block] = item.x, item.visit_time
        subject, position = item.padded_index // visit_count, item.padded_index % visit_count
        indices.append((first + subject) * shape[1] + position)
        first += subject_count
    labels = {name: torch.cat([getattr(item, name) for item in items]) for name in _LABEL_NAMES}
    return VisitBatch(x, visit_time, length, torch.cat(indices), **labels)


def _convert_mask(length: Tensor, visit_count: int) -> Tensor:
    """Returns the (batch, visits) mask that `unpad_visits` takes as lengths or as a mask."""
    if length.ndim == 2:
        if length.dtype != torch.bool:
            is_invalid = (length != 0) & (length != 1)
            raise_if_invalid([Violation(is_invalid, "length", length, "0 or 1 if it is a mask")])
        return length.bool()
    if length.ndim != 1 or length.dtype == torch.bool:
        raise ValueError(
            "length must be (batch,) integers or a (batch, visits) mask; got shape "
            f"{tuple(length.shape)} and {length.dtype}"
        )
    count = length.long()
    is_invalid = (count != length) | (count < 0) | (count > visit_count)
    rule = f"an integer from 0 to the padded length, {visit_count}"
    raise_if_invalid([Violation(is_invalid, "length", length, rule)])
    return torch.arange(visit_count, device=length.device) < count[:, None]


@overload
def unpad_visits(length: Any, padded: Any, /) -> Tensor: ...


@overload
def unpad_visits(length: Any, padded: Any, other: Any, /, *more: Any) -> tuple[Tensor, ...]: ...


def unpad_visits(length: Any, *padded: Any) -> Tensor | tuple[Tensor, ...]:
    """Flattens padded outputs and labels to the rows that the losses and metrics take.

    This serves batches from your own collate function. It synchronizes with the device of `length`.

    Args:
        length: (batch,) numbers of visits, for padding at the end. Or a (batch, visits) mask that
            is True or 1 at the visits, and False or 0 at the padding.
        padded: Arrays of shape (batch, visits, ...). After the first, (batch,) is a value for each
            subject, such as a stratum, and is repeated for its visits. Padding may hold anything.

    Returns:
        (n, ...) for each array: one tensor, or a tuple of several. Rows are ordered by subject,
        and then by visit.

    Example:
        >>> output, time = torch.zeros(2, 2, 4), torch.tensor([[5, -1], [8, 5]])
        >>> log_hz, time, event = unpad_visits([1, 2], output, time, [0, 1])
        >>> log_hz.shape, time, event
        (torch.Size([3, 4]), tensor([5, 8, 5]), tensor([0, 1, 1]))
    """
    tensors = [to_tensor(f"padded[{index}]", values) for index, values in enumerate(padded)]
    if not tensors or tensors[0].ndim < 2:
        raise ValueError("unpad_visits requires a first array of shape (batch, visits, ...)")
    mask = _convert_mask(to_tensor("length", length), tensors[0].shape[1])
    visit = mask.flatten().nonzero()[:, 0]
    rows = [
        tensor[(visit // mask.shape[1]).to(tensor.device)]
        if tensor.shape == mask.shape[:1]
        else _select_visits(f"padded[{index}]", tensor, mask.shape, visit)
        for index, tensor in enumerate(tensors)
    ]
    return rows[0] if len(rows) == 1 else tuple(rows)
