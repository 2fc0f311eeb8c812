"""Builds the data set that a forecast is trained and scored on."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from survext._common.conversion import get_device
from survext._common.subjects import index_subjects, mark_first_rows
from survext._common.time_dtypes import promote_to_64_bits, searchsorted_times
from survext._common.time_offsets import subtract_times
from survext._validation.columns import convert_column
from survext._validation.intervals import SortedIntervals, sort_intervals
from survext._validation.row_order import validate_row_order
from survext._validation.violations import FINITE, Violation, raise_if_invalid
from survext.data._events import convert_event
from survext.data.dates import TimeAxis, read_microseconds


class LandmarkRows(NamedTuple):
    """The result of `make_landmark_dataset`: one entry per subject and landmark at risk.

    Entries are sorted by id and then by landmark time.

    Attributes:
        row: The index of the (start, stop] row whose covariates are known at the landmark.
        event: Whether `time` ends in an event. With `cause_count`, its cause or 0.
        time: The residual time: from the landmark to the next event, censoring or the horizon.
        landmark_time: The time of the landmark.
        landmark_index: Its index in the argument `landmark_time`. If that is None, its index among
            the subject's landmarks.
        subject_index: The subject, numbered from 0 in ascending order of id.
    """

    row: Tensor
    event: Tensor
    time: Tensor
    landmark_time: Tensor
    landmark_index: Tensor
    subject_index: Tensor


def _convert_horizon(axis: TimeAxis, horizon: Any) -> Tensor | None:
    """Returns a positive, finite scalar, or None for no limit."""
    if horizon is None:
        return None
    dates = read_microseconds("horizon", horizon)
    if dates is not None and dates.kind != "durations":
        raise TypeError(f"horizon must be a duration from each landmark; got {dates.kind}")
    values = axis.convert_grid("horizon", horizon)
    values = convert_column("horizon", values, values.device)
    if len(values) != 1 or not values > 0:
        raise ValueError(f"horizon must be one positive duration, or None; got {horizon!r}")
    return None if values.isinf() else values[0]


def _select_visits(rows: SortedIntervals) -> tuple[Tensor, Tensor]:
    """Returns each nonempty sorted row, and its index among those of its subject."""
    position = (rows.start < rows.stop).nonzero()[:, 0]
    is_first = mark_first_rows(rows.subject_index[position])
    first_entry = is_first.nonzero()[:, 0][is_first.cumsum(0) - 1]
    return position, torch.arange(len(position), device=position.device) - first_entry


def _select_landmarks(rows: SortedIntervals, landmark_time: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each pair of a sorted row and a landmark's index with `start <= landmark < stop`."""
    ascending, order = landmark_time.sort(stable=True)
    is_repeated = torch.zeros_like(order, dtype=torch.bool)
    is_repeated[order[1:]] = ascending[1:] == ascending[:-1]
    raise_if_invalid(
        [
            Violation(~landmark_time.isfinite(), "landmark_time", landmark_time, FINITE),
            Violation(is_repeated, "landmark_time", landmark_time, "distinct from the others"),
        ]
    )
    first, end = (searchsorted_times(x, ascending, right=False) for x in (rows.start, rows.stop))
    entry_count = end - first
    position = torch.repeat_interleave(entry_count)
    offset = end - entry_count.cumsum(0)
    return position, order[offset[position] + torch.arange(len(position), device=order.device)]


def _find_outcome_rows(rows: SortedIntervals, event: Tensor) -> Tensor:
    """Returns, for each sorted row, the first from it on that ends in an event, a gap or exit."""
    is_outcome = event.bool() | rows.is_last | (rows.stop < rows.start.roll(-1))
    return is_outcome.nonzero()[:, 0][is_outcome.cumsum(0) - is_outcome.long()]


def make_landmark_dataset(
    id: Any,
    start: Any,
    stop: Any,
    event: Any,
    landmark_time: Any = None,
    horizon: Any = None,
    cause_count: int | None = None,
    time_unit: Any = None,
    origin: Any = None,
) -> LandmarkRows:
    """For each landmark: the subjects at risk, the row known then, and the residual outcome.

    A subject is at risk if one of its rows has `start <= landmark < stop`. So a visit at the
    landmark is known, and an event at the landmark is past. The outcome is the subject's next
    event. It is censored where follow-up ends or has a gap, and at the horizon. An event at the
    horizon counts.

    A model that is trained on `x[row]`, `event` and `time` forecasts from what is known at a
    landmark. Its curves count from the landmark, and need no `given`.

    Args:
        id: The subject of each row. Rows come in any order.
        start: When each row begins, exclusive. Its covariates must be known at that time.
        stop: When it ends, inclusive. A subject's rows must not overlap.
        event: Whether it ends in an event. A subject may have several.
        landmark_time: One time, or distinct times in any order. None puts a landmark at the
            `start` of each row, that is, at each visit.
        horizon: The duration after each landmark at which outcomes are censored. None is no limit.
        cause_count: C, for competing risks. `event` is then 0 for a censoring and otherwise the
            cause, from 1 to C, and the result has those codes as int64 instead of bool.
        time_unit: The unit of the result's times, as in `compute_elapsed_time`. It is required if
            an argument holds dates or durations. Numbers are taken to be in this unit already.
        origin: The date of time 0: one for all subjects, or each subject's, repeated for each of
            its rows. By default, the subject's first `start`.

    Returns:
        The named tuple `(row, event, time, landmark_time, landmark_index, subject_index)`, on the
        device of `stop`, sorted by id and then by landmark time. `time` counts from the landmark.
        Times are int64 if all arguments are integers, float32 if `stop` is float32 or narrower,
        and otherwise float64. A subject's entries are not independent: keep them in one fold, and
        pass `subject_index` wherever a function takes `id`. For the intervals and tests of any
        other function, select one value of `landmark_index`.

    Example:
        >>> rows = dict(id=["a", "b", "b"], start=[0, 0, 3], stop=[2, 3, 8], event=[1, 0, 1])
        >>> landmarks = make_landmark_dataset(**rows, landmark_time=[0, 4], horizon=5)
        >>> landmarks.row, landmarks.event, landmarks.time
        (tensor([0, 1, 2]), tensor([ True, False,  True]), tensor([2, 5, 4]))
    """
    validate_row_order(id=id, start=start, stop=stop, event=event, origin=origin)
    device = get_device(stop)
    subjects = index_subjects(id, device)
    axis = TimeAxis(subjects, time_unit, origin)
    start, stop = axis.convert_first_column("start", start), axis.convert_column("stop", stop)
    event = convert_event(event, cause_count, device, len(stop))
    limit = _convert_horizon(axis, horizon)
    raise_if_invalid(
        Violation(~values.isfinite(), name, values, FINITE)
        for name, values in (("start", start), ("stop", stop))
    )
    rows = sort_intervals(subjects, start, stop)
    is_lost = event.bool() & rows.restore_order(rows.start == rows.stop)
    raise_if_invalid([Violation(is_lost, "start", start, "before stop in a row with an event")])

    if landmark_time is None:
        position, landmark_index = _select_visits(rows)
        entry_time = rows.start[position]
    else:
        landmark_time = axis.convert_grid("landmark_time", landmark_time)
        landmark_time = convert_column("landmark_time", landmark_time, device)
        position, landmark_index = _select_landmarks(rows, landmark_time)
        entry_time = landmark_time[landmark_index]

    event = event[rows.row]
    outcome_position = _find_outcome_rows(rows, event)[position]
    event, exit_time = event[outcome_position], rows.stop[outcome_position]
    is_narrow = stop.is_floating_point() and stop.dtype != torch.float64
    if is_narrow:  # Mixed with integers, the sorted times were promoted, which hides their error.
        exit_time = exit_time.to(stop.dtype)
    time = subtract_times(exit_time, entry_time, limit)
    if limit is not None:
        time, limit = promote_to_64_bits(time, limit)
        event, time = event * (time <= limit), time.minimum(limit)
    dtype = torch.float32 if is_narrow else time.dtype
    return LandmarkRows(
        row=rows.row[position],
        event=event,
        time=time.to(dtype),
        landmark_time=entry_time.to(dtype),
        landmark_index=landmark_index,
        subject_index=rows.subject_index[position],
    )
