"""Validation of (start, stop] rows that describe each subject's follow-up in sequence."""

from typing import NamedTuple

import torch
from torch import Tensor

from survext._common.subjects import Subjects, mark_last_rows
from survext._common.time_dtypes import promote_time_dtypes
from survext._validation.arguments import validate_same_float_dtype
from survext._validation.violations import Violation, raise_if_invalid

# The relative difference up to which a row's stop and the next row's start are one boundary.
_BOUNDARY_TOLERANCE = {torch.float64: 1e-12, torch.float32: 5e-7}


class SortedIntervals(NamedTuple):
    """Rows sorted by subject and then by time. Each tensor is (n,), in that order."""

    row: Tensor  # The index of the row in the caller's arguments.
    subject_index: Tensor
    start: Tensor  # `start` and `stop` have one dtype.
    stop: Tensor
    is_last: Tensor  # Whether the row is its subject's last.

    def restore_order(self, values: Tensor) -> Tensor:
        """Permutes one value per sorted row back to the order of the caller's rows."""
        return torch.empty_like(values).index_copy_(0, self.row, values)


def _join_rounded_boundaries(rows: SortedIntervals) -> SortedIntervals:
    """Where a stop and the next start differ by rounding error alone, sets both to the larger.

    An event recorded at either value then belongs to the earlier row.
    """
    tolerance = _BOUNDARY_TOLERANCE.get(rows.start.dtype)
    if tolerance is None:
        return rows
    next_start = rows.start.roll(-1)
    boundary = rows.stop.maximum(next_start)
    is_close = torch.isclose(rows.stop, next_start, rtol=tolerance, atol=0)
    is_joined = is_close & ~rows.is_last & (boundary <= rows.stop.roll(-1))
    return rows._replace(
        start=torch.where(is_joined, boundary, next_start).roll(1),
        stop=torch.where(is_joined, boundary, rows.stop),
    )


def describe_boundary(subjects: Subjects, rows: SortedIntervals, mask: Tensor, defect: str) -> str:
    """Returns an error message about the first sorted row in `mask` and the row after it."""
    index = int(mask.byte().argmax())
    row, next_row = rows.row[index : index + 2].tolist()
    return (
        f"rows {row} and {next_row} of {subjects.format_id(row)} {defect}: stop is "
        f"{rows.stop[index].item()} in the first, and start is {rows.start[index + 1].item()} in "
        "the second"
    )


def sort_intervals(subjects: Subjects, start: Tensor, stop: Tensor) -> SortedIntervals:
    """Sorts the rows. Raises ValueError if `start > stop`, or if a subject's rows overlap."""
    validate_same_float_dtype("start", start, "stop", stop)
    start, stop = promote_time_dtypes(start, stop)
    raise_if_invalid([Violation(start > stop, "start", start, "no later than the row's stop")])
    row = subjects.argsort_rows(start, stop)
    subject_index = subjects.subject_index[row]
    rows = _join_rounded_boundaries(
        SortedIntervals(row, subject_index, start[row], stop[row], mark_last_rows(subject_index))
    )
    overlaps_next = (rows.start.roll(-1) < rows.stop) & ~rows.is_last
    if overlaps_next.any():
        raise ValueError(
            f"{describe_boundary(subjects, rows, overlaps_next, 'overlap')}. If the two differ by "
            "rounding error, pass start and stop through survext.data.merge_close_times"
        )
    return rows
