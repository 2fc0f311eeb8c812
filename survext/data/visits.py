"""Converts a table of visits to (start, stop] rows."""

import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor

from survext._common.conversion import get_device
from survext._common.subjects import Subjects, index_subjects, mark_first_rows, mark_last_rows
from survext._common.time_dtypes import promote_time_dtypes
from survext._validation.arguments import validate_same_float_dtype
from survext._validation.row_order import validate_row_order
from survext._validation.violations import Violation, find_negative_or_non_finite, raise_if_invalid
from survext.data._events import convert_event
from survext.data.dates import TimeAxis


class Intervals(NamedTuple):
    """The result of `visits_to_intervals`: one entry per row, sorted by id and then by time.

    Attributes:
        row: The index, in the table, of the visit whose covariates apply to the row.
        start: When the row begins, exclusive.
        stop: When the row ends, inclusive.
        event: Whether the row ends in the subject's event. With `cause_count`, its cause or 0.
    """

    row: Tensor
    start: Tensor
    stop: Tensor
    event: Tensor


class SortedVisits(NamedTuple):
    """A table sorted by id and then by time. A visit with `start >= stop` has no time at risk."""

    subjects: Subjects  # In the order of the table.
    row: Tensor
    visit_time: Tensor
    start: Tensor
    stop: Tensor
    time: Tensor  # With `event`, the subject's outcome.
    event: Tensor

    def get_event_at_stop(self) -> Tensor:
        return self.event * (self.stop == self.time)


def _check_consecutive_visits(
    subjects: Subjects, row: Tensor, is_last: Tensor, name: str, values: Tensor, must_differ: bool
) -> None:
    """Compares each visit with the subject's next one. `values` is in the sorted order `row`."""
    is_invalid = ~is_last[:-1] & ((values[1:] == values[:-1]) == must_differ)
    if is_invalid.any():
        index = int(is_invalid.byte().argmax())
        rule = "differ between" if must_differ else "be the same in all of"
        raise ValueError(
            f"{name} must {rule} a subject's visits, but {subjects.format_id(row[index])} has "
            f"{values[index].item()} in row {row[index]} and {values[index + 1].item()} in row "
            f"{row[index + 1]}"
        )


def _check_follow_up(subjects: Subjects, follow_up: Intervals) -> None:
    """Reports subjects without time at risk. `follow_up` has one row for each subject."""
    is_empty = follow_up.start >= follow_up.stop
    loses_event = is_empty & follow_up.event.bool()
    if loses_event.any():
        index = int(loses_event.byte().argmax())
        raise ValueError(
            f"{subjects.format_id(follow_up.row[index])} has an event at time = "
            f"{follow_up.stop[index].item()}, but its follow-up begins at "
            f"{follow_up.start[index].item()}, so no (start, stop] row can hold the event "
            f"({int(loses_event.sum())} of {len(is_empty)} subjects are affected). If the event "
            "followed the first visit within one time unit, add a fraction of the unit to its "
            "time, such as 0.5 days. Otherwise remove the subject"
        )
    if is_empty.any():
        warnings.warn(
            f"{int(is_empty.sum())} of {len(is_empty)} subjects get no rows, because they are "
            "censored no later than their first visit. The first is "
            f"{subjects.format_id(follow_up.row[is_empty][0])}",
            stacklevel=4,
        )


def sort_visits(
    id: Any,
    visit_time: Any,
    time: Any,
    event: Any,
    cause_count: int | None,
    time_unit: Any,
    origin: Any,
) -> SortedVisits:
    """Validates and sorts the arguments of `visits_to_intervals`. No visit is dropped."""
    validate_row_order(id=id, visit_time=visit_time, time=time, event=event, origin=origin)
    device = get_device(time)
    subjects = index_subjects(id, device)
    axis = TimeAxis(subjects, time_unit, origin)
    visit_time = axis.convert_first_column("visit_time", visit_time)
    time = axis.convert_column("time", time)
    event = convert_event(event, cause_count, device, len(time))
    validate_same_float_dtype("visit_time", visit_time, "time", time)
    raise_if_invalid(
        [
            Violation(~visit_time.isfinite(), "visit_time", visit_time, "finite"),
            find_negative_or_non_finite("time", time),
        ]
    )

    row = subjects.argsort_rows(visit_time)
    visit_time, time = promote_time_dtypes(visit_time[row], time[row])
    event, subject_index = event[row], subjects.subject_index[row]
    is_last = mark_last_rows(subject_index)
    _check_consecutive_visits(subjects, row, is_last, "visit_time", visit_time, must_differ=True)
    _check_consecutive_visits(subjects, row, is_last, "time", time, must_differ=False)
    _check_consecutive_visits(subjects, row, is_last, "event", event, must_differ=False)

    start = visit_time.clamp_min(0)
    first = mark_first_rows(subject_index).nonzero()[:, 0]
    _check_follow_up(subjects, Intervals(row[first], start[first], time[first], event[first]))
    stop = torch.where(is_last, time, start.roll(-1).minimum(time))
    return SortedVisits(subjects, row, visit_time, start, stop, time, event)


def visits_to_intervals(
    id: Any,
    visit_time: Any,
    time: Any,
    event: Any,
    cause_count: int | None = None,
    time_unit: Any = None,
    origin: Any = None,
) -> Intervals:
    """Splits each subject's follow-up at its visits, as R's `tmerge` does.

    A visit's covariates apply until the next visit or the outcome. Visits at or after the outcome
    are dropped. Follow-up begins at the first visit or, if that is before 0, at 0 with the last
    visit up to then. A subject whose outcome is no later than that has no time at risk: it gets no
    rows and a warning if it is censored, and raises ValueError if it has an event.

    Args:
        id: The subject of each visit. Visits come in any order.
        visit_time: The time of each visit. It must differ between the visits of a subject.
        time: When the subject's follow-up ended, repeated for each of its visits.
        event: Whether it ended in an event, repeated for each of its visits.
        cause_count: C, for competing risks. `event` is then 0 for a censoring and otherwise the
            cause, from 1 to C, and the result has those codes as int64 instead of bool.
        time_unit: The unit of the result's times, as in `compute_elapsed_time`. It is required if a
            column holds dates or durations. Numbers are taken to be in this unit already.
        origin: The date of time 0: one for all subjects, or each subject's, repeated for each of
            its rows. By default, the subject's first `visit_time`.

    Returns:
        The named tuple `(row, start, stop, event)`, on the device of `time`. `x[row]` selects the
        covariates of the (start, stop] rows from those of the visits.

    Example:
        >>> visits_to_intervals(["b", "a", "b"], [0, 0, 3], time=[8, 5, 8], event=[1, 0, 1])
        Intervals(row=tensor([1, 0, 2]), start=tensor([0, 0, 3]), stop=tensor([5, 3, 8]), \
event=tensor([False, False,  True]))
    """
    visits = sort_visits(id, visit_time, time, event, cause_count, time_unit, origin)
    nonempty = (visits.start < visits.stop).nonzero()[:, 0]
    columns = visits.row, visits.start, visits.stop, visits.get_event_at_stop()
    return Intervals._make(column.index_select(0, nonempty) for column in columns)
