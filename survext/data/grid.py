"""Finds the (start, stop] row that applies to each subject at each time of a grid."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from survext._common.conversion import get_device
from survext._common.subjects import (
    Subjects,
    find_active_rows,
    index_subjects,
    mark_first_rows,
    mark_last_rows,
    searchsorted_by_row,
)
from survext._common.time_dtypes import promote_time_dtypes
from survext._validation.arguments import validate_choice, validate_same_float_dtype
from survext._validation.columns import convert_column
from survext._validation.intervals import SortedIntervals, describe_boundary, sort_intervals
from survext._validation.outcomes import check_outcome_values, validate_outcomes
from survext._validation.row_order import validate_row_order
from survext._validation.violations import (
    Violation,
    find_grid_violations,
    find_nan,
    find_negative_or_non_finite,
    raise_if_invalid,
)
from survext.data._events import convert_event
from survext.data.dates import TimeAxis

_VECTOR_FORM = (
    "Use the vector form on the rows instead: "
    "neg_partial_log_likelihood(log_hz, event, stop, start=start)"
)


class GridRows(NamedTuple):
    """The result of `intervals_to_grid`. Subjects are in ascending order of id.

    Attributes:
        row: (subjects, K): the index of the row that applies to each subject in each column.
        eval_time: (K,): the time from which each column applies, strictly increasing.
        event: (subjects,): whether the subject's follow-up ends in an event. With `cause_count`,
            its cause or 0.
        time: (subjects,): when it ends.
        start: (subjects,): when it begins.
    """

    row: Tensor
    eval_time: Tensor
    event: Tensor
    time: Tensor
    start: Tensor


def _drop_empty_rows(rows: SortedIntervals, subject_count: int) -> SortedIntervals:
    """Drops the rows with `start == stop`, except one for a subject that has no other."""
    is_nonempty = rows.start < rows.stop
    if is_nonempty.all():
        return rows
    has_no_other = rows.subject_index[is_nonempty].bincount(minlength=subject_count) == 0
    is_retained = is_nonempty | (rows.is_last & has_no_other[rows.subject_index])
    rows = SortedIntervals._make(column[is_retained] for column in rows)
    return rows._replace(is_last=mark_last_rows(rows.subject_index))


def _check_single_episode(subjects: Subjects, rows: SortedIntervals, event: Tensor) -> None:
    """The grid form has one (start, time] and one event per subject. `event` is sorted."""
    is_recurrent = event & ~rows.is_last
    if is_recurrent.any():
        row = rows.row[is_recurrent][0]
        raise ValueError(
            f"{subjects.format_id(row)} has an event in row {row} and later rows, but the grid "
            f"form cannot represent recurrent events. {_VECTOR_FORM}"
        )
    precedes_gap = (rows.stop < rows.start.roll(-1)) & ~rows.is_last
    if precedes_gap.any():
        raise ValueError(
            f"{describe_boundary(subjects, rows, precedes_gap, 'leave a gap')}. The grid form "
            f"cannot represent gaps. {_VECTOR_FORM}"
        )


def _cast_grid(grid: Tensor, rows: SortedIntervals) -> Tensor:
    """Casts an ascending grid to the dtype of the rows' times, keeping equal times equal."""
    dtype = rows.stop.dtype
    if not grid.is_floating_point():
        return grid.to(dtype)
    if not dtype.is_floating_point:  # The first integer after the point is its floor plus 1.
        return grid.double().floor().clamp(-(2.0**62), 2.0**62).to(dtype)
    if grid.dtype.itemsize >= dtype.itemsize or not len(rows.stop):
        return grid.to(dtype)
    # float32's 0.7 is below float64's, and would miss a visit at 0.7 by a whole cell. So a point
    # that is not among the rows' times becomes the largest of them that rounds to it, if any does.
    times = torch.cat([rows.start, rows.stop])
    times = times[torch.isin(times.to(grid.dtype), grid)].unique()
    first, end = (torch.searchsorted(times.to(grid.dtype), grid, right=x) for x in (False, True))
    grid = grid.to(dtype)
    return torch.where((first < end) & ~torch.isin(grid, times), pad(times, (1, 0))[end], grid)


def _add_successors(grid: Tensor) -> Tensor:
    """Returns the points and the next representable time after each, ascending and distinct."""
    if grid.is_floating_point():
        successor = grid.nextafter(torch.full_like(grid, torch.inf))
    else:
        successor = grid + 1
    points: Tensor = torch.cat([grid, successor]).unique()
    return points


def _check_first_column(
    subjects: Subjects, rows: SortedIntervals, event_time: Tensor, grid: Tensor
) -> None:
    """Column 0 also applies before `grid[0]`, where it must not hold a later visit's values."""
    if not len(event_time):
        return
    is_future = (event_time.min() <= rows.start) & (rows.start < grid[0])
    is_future &= ~mark_first_rows(rows.subject_index)
    if is_future.any():
        raise ValueError(
            f"eval_time[0] = {grid[0].item()} is after the event at {event_time.min().item()}, "
            f"which would be explained by the row of {subjects.format_id(rows.row[is_future][0])} "
            f"that starts at {rows.start[is_future][0].item()}. Begin eval_time no later than the "
            "first event"
        )


def intervals_to_grid(
    id: Any,
    start: Any,
    stop: Any,
    event: Any,
    eval_time: Any = None,
    cause_count: int | None = None,
    time_unit: Any = None,
    origin: Any = None,
) -> GridRows:
    """Converts (start, stop] rows to the arguments of the Cox loss's grid form.

    The column at time t takes the subject's last row with `start < t`, or else its first row. With
    the default grid, or one that contains every visit time or every event time, the loss equals
    that of the vector form on the rows. With any other grid, a visit takes effect at the next grid
    point, so an event is never explained by a later visit.

    Args:
        id: The subject of each row. Rows come in any order.
        start: When each row begins, exclusive.
        stop: When it ends, inclusive. A subject's rows must neither overlap nor leave a gap.
        event: Whether it ends in an event. Only a subject's last row may.
        eval_time: Strictly increasing times. By default, the distinct event times. Each point of an
            explicit grid is followed by the next representable time (`nextafter`, or + 1 for
            integers), so that one column serves events at the point and the next serves those
            after it. The number of columns then does not depend on the rows.
        cause_count: C, for competing risks. `event` is then 0 for a censoring and otherwise the
            cause, from 1 to C, and the result has those codes as int64 instead of bool.
        time_unit: The unit of the result's times, as in `compute_elapsed_time`. It is required if a
            column holds dates or durations. Numbers are taken to be in this unit already.
        origin: The date of time 0: one for all subjects, or each subject's, repeated for each of
            its rows. By default, the subject's first `start`.

    Returns:
        The named tuple `(row, eval_time, event, time, start)`, on the device of `stop`, with the
        subjects in ascending order of `id`. `x[row]` is (subjects, K, features). Pass the other
        four to `neg_partial_log_likelihood` and `baseline_survival_function`. For the curves
        along the rows, pass `eval_time` and `given=start` to `survival_function_cox`.

    Example:
        >>> grid = intervals_to_grid(["a", "b", "b"], [0, 0, 3], [3, 3, 8], event=[1, 0, 1])
        >>> grid.eval_time
        tensor([3, 8])
        >>> grid.row
        tensor([[0, 0],
                [1, 2]])
    """
    validate_row_order(id=id, start=start, stop=stop, event=event, origin=origin)
    device = get_device(stop)
    subjects = index_subjects(id, device)
    row_count, subject_count = len(subjects.subject_index), len(subjects.ids)
    axis = TimeAxis(subjects, time_unit, origin)
    start, stop = axis.convert_first_column("start", start), axis.convert_column("stop", stop)
    event = convert_event(event, cause_count, device, row_count)
    validate_same_float_dtype("start", start, "stop", stop)
    start, stop = (
        x if x.is_floating_point() else x.long() for x in promote_time_dtypes(start, stop)
    )
    raise_if_invalid([find_negative_or_non_finite("stop", stop)])
    check_outcome_values(validate_outcomes(event.bool(), stop, start, None, None))

    rows = _drop_empty_rows(sort_intervals(subjects, start, stop), subject_count)
    event = event[rows.row]
    _check_single_episode(subjects, rows, event.bool())
    event_time = rows.stop[event.bool()]
    if eval_time is None:
        # The loss needs at least one column, also for a batch without events.
        grid = event_time.unique() if len(event_time) else stop.new_zeros(1)
    else:
        grid = convert_column(
            "eval_time", axis.convert_grid("eval_time", eval_time), device
        ).contiguous()
        if not len(grid):
            raise ValueError("eval_time must have at least one point; got none")
        raise_if_invalid(find_grid_violations(grid))
        grid = _add_successors(_cast_grid(grid, rows))
        raise_if_invalid(
            [Violation(~grid.isfinite(), "eval_time", grid, f"finite in {grid.dtype}")]
        )
        _check_first_column(subjects, rows, event_time, grid)

    first_column = torch.searchsorted(grid, rows.start, right=True)
    active_row = find_active_rows(rows.subject_index, first_column, subject_count, len(grid))
    return GridRows(
        row=rows.row[active_row],
        eval_time=grid,
        event=event[rows.is_last],
        time=rows.stop[rows.is_last],
        start=rows.start[mark_first_rows(rows.subject_index)],
    )


def _round_if_lossless(
    times: Tensor, dtype: torch.dtype, is_same_sequence: Tensor | bool
) -> Tensor:
    """Rounds sorted times to the precision of `dtype`, unless that would merge adjacent ones.

    Whole numbers have no decimal representation error, so they stay exact, as integers do.
    """
    rounded = times.to(dtype).to(times.dtype)
    is_merged = (rounded[..., 1:] == rounded[..., :-1]) & (times[..., 1:] != times[..., :-1])
    if (is_merged & is_same_sequence).any():
        return times
    return torch.where(times == times.round(), times, rounded)


def _match_dtypes(start: Tensor, is_last: Tensor, grid: Tensor) -> list[Tensor]:
    """Casts sorted starts and grids to one dtype, in which float32's 0.7 equals float64's."""
    if start.is_floating_point() and grid.is_floating_point():
        if start.dtype.itemsize > grid.dtype.itemsize:
            start = _round_if_lossless(start, grid.dtype, is_same_sequence=~is_last[:-1])
        elif start.dtype.itemsize < grid.dtype.itemsize:
            grid = _round_if_lossless(grid, start.dtype, is_same_sequence=True)
    return promote_time_dtypes(start, grid)


def rows_at(
    id: Any,
    start: Any,
    eval_time: Any,
    side: str | None = None,
    time_unit: Any = None,
    origin: Any = None,
) -> Tensor:
    """Finds the row that applies to each subject at each time: the last that has begun by then.

    Before a subject's first row begins, that is its first row.

    Args:
        id: The subject of each row. Rows come in any order.
        start: When each row begins. Of a subject's rows that begin together, the last counts.
        eval_time: (M,) or (M, 1) times in any order, or (subjects, M) for a grid per subject.
        side: As in `torch.searchsorted`. "left" takes `start < t`: the row that explains an event
            at t, for the Cox loss's square form. "right" takes `start <= t`: the latest visit
            known at t, for a forecast made at t. With None, a time at which the two differ raises
            ValueError.
        time_unit, origin: For dates and durations, as in `intervals_to_grid`.

    Returns:
        (subjects, M) row indices on the device of `start`, with the subjects in ascending order of
        `id`.

    Example:
        >>> rows_at(["a", "b", "b"], start=[0, 0, 3], eval_time=[0, 3, 4], side="left")
        tensor([[0, 0, 0],
                [1, 1, 2]])
    """
    if side is not None:
        side = validate_choice("side", side, ("left", "right"))
    validate_row_order(id=id, start=start, origin=origin)
    subjects = index_subjects(id, get_device(start))
    subject_count, axis = len(subjects.ids), TimeAxis(subjects, time_unit, origin)
    start, grid = (
        axis.convert_first_column("start", start),
        axis.convert_grid("eval_time", eval_time),
    )
    if grid.ndim != 2 or grid.shape[1] == 1:
        grid = convert_column("eval_time", grid, start.device)
    elif len(grid) != subject_count:
        raise ValueError(
            f"eval_time must have shape (M,) or ({subject_count}, M); got {tuple(grid.shape)}"
        )
    raise_if_invalid([find_nan("start", start), find_nan("eval_time", grid)])

    row = subjects.argsort_rows(start)
    subject_index, column_count = subjects.subject_index[row], grid.shape[-1]
    sorted_grid, column = grid.sort(stable=True)
    is_sorted = torch.equal(sorted_grid, grid)
    start, sorted_grid = _match_dtypes(start[row], mark_last_rows(subject_index), sorted_grid)

    def count_times_before_start(inclusive: bool) -> Tensor:
        if sorted_grid.ndim == 1:
            return torch.searchsorted(sorted_grid, start, right=inclusive)
        return searchsorted_by_row(sorted_grid, subject_index, start, inclusive)

    first_column = count_times_before_start(inclusive=side == "left")
    if side is None:
        is_ambiguous = first_column != count_times_before_start(inclusive=True)
        is_ambiguous &= ~mark_first_rows(subject_index)
        if is_ambiguous.any():
            index = int(is_ambiguous.byte().argmax())
            raise ValueError(
                f"eval_time contains {start[index].item()}, the start of row {row[index]} of "
                f'{subjects.format_id(row[index])}. Pass side="left" for the row with start < t, '
                'which explains an event at t, or side="right" for the row with start <= t, the '
                "latest visit known at t. For the Cox loss's grid form, use intervals_to_grid"
            )
    active_row = row[find_active_rows(subject_index, first_column, subject_count, column_count)]
    if is_sorted:
        return active_row
    return torch.empty_like(active_row).scatter_(1, column.expand_as(active_row), active_row)
