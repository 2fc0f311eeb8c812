"""Fills missing measurements from a subject's earlier visits."""

from typing import Any

import torch
from torch import Tensor

from survext._common.conversion import to_tensor
from survext._common.subjects import index_subjects, mark_first_rows
from survext._validation.arguments import validate_row_count
from survext._validation.columns import convert_column
from survext._validation.row_order import validate_row_order
from survext._validation.violations import find_nan, raise_if_invalid
from survext.data.dates import read_microseconds, reject_missing_times


def _convert_sort_key(visit_time: Any, device: torch.device, row_count: int) -> Tensor:
    times = read_microseconds("visit_time", visit_time)
    if times is not None:
        reject_missing_times("visit_time", times)
    key = convert_column(
        "visit_time", visit_time if times is None else times.counts, device, row_count
    )
    raise_if_invalid([find_nan("visit_time", key)])
    return key


def _convert_fill_value(fill_value: Any, columns: Any, x: Tensor) -> Tensor:
    """`columns` are the names of the columns of `x`, if it was a DataFrame."""
    if columns is not None and hasattr(fill_value, "keys"):  # A dict, or a pandas.Series.
        absent = [column for column in columns if column not in fill_value]
        if absent:
            raise ValueError(f"fill_value has no entry for the columns {absent} of x")
        fill_value = [fill_value[column] for column in columns]
    fill = to_tensor("fill_value", fill_value).to(x)
    if fill.ndim and fill.shape != x.shape[1:]:
        raise ValueError(
            f"fill_value must be a number, or have the shape of a row of x, {tuple(x.shape[1:])}; "
            f"got {tuple(fill.shape)}"
        )
    return fill


def carry_forward(x: Any, id: Any, visit_time: Any, fill_value: Any = None) -> Tensor:
    """Replaces each missing measurement by the subject's latest earlier one.

    No value comes from another subject or from a later visit. Visits at the same time count in the
    order of their rows.

    Args:
        x: (n,) or (n, ...) measurements. NaN, None and `pandas.NA` are missing.
        id: The subject of each row. Rows come in any order.
        visit_time: The time of each row: numbers, dates or durations.
        fill_value: For a leading gap, which has no earlier measurement: a number, or one for each
            column, such as the training set's medians. A Series or dict is matched to the columns
            of a DataFrame by name. By default a leading gap stays NaN.

    Returns:
        A new tensor without a gradient, with the shape, dtype, device and row order of `x`.

    Example:
        >>> nan = float("nan")
        >>> carry_forward(torch.tensor([nan, 4, nan, 7]), ["a", "a", "b", "b"], [1, 0, 0, 1])
        tensor([4., 4., nan, 7.])
    """
    validate_row_order(x=x, id=id, visit_time=visit_time)
    is_tensor = isinstance(x, Tensor)
    columns, x = getattr(x, "columns", None), to_tensor("x", x)
    subjects = index_subjects(id, x.device)
    row_count = len(subjects.subject_index)
    x = torch.atleast_1d(x.detach())
    validate_row_count("x", x, row_count)
    row = subjects.argsort_rows(_convert_sort_key(visit_time, x.device, row_count))
    fill = None if fill_value is None else _convert_fill_value(fill_value, columns, x)
    has_previous = ~mark_first_rows(subjects.subject_index.index_select(0, row))
    is_sorted = bool((row[1:] > row[:-1]).all())

    by_column = x.reshape(row_count, x.shape[1:].numel()).T
    # `to_tensor` has already copied anything but a tensor.
    by_column = by_column.clone(memory_format=torch.contiguous_format) if is_tensor else by_column
    for values in by_column:
        is_missing = values.isnan() if is_sorted else values.isnan().index_select(0, row)
        # The sorted rows to fill form runs, and each run copies the row before it.
        target = (is_missing & has_previous).nonzero()[:, 0]
        previous = target - 1
        source = (previous * (previous != target.roll(1))).cummax(0).values
        if not is_sorted:
            target, source = row.index_select(0, target), row.index_select(0, source)
        values.index_copy_(0, target, values.index_select(0, source))
    filled = by_column.T.reshape(x.shape)
    return filled if fill is None else torch.where(filled.isnan(), fill, filled)
