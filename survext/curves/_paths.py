"""Survival along each subject's (start, stop] rows, for any model of the hazard within a row."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from survext._common.subjects import Subjects, find_active_rows, searchsorted_by_row
from survext._common.time_dtypes import promote_time_dtypes
from survext._common.time_offsets import add_times
from survext._validation.curves import convert_conditioning_time, convert_times
from survext._validation.intervals import sort_intervals
from survext.curves._evaluation import compute_survival, select_rows

# Called with a slice of the sorted rows, which holds whole subjects, with (subjects, T) indices
# into that slice: the row that is active at each time, and with those times: (T,), or (subjects, T)
# if they are relative. Returns two float64 cumulative hazards, which omit the time up to `given`:
# - (rows,): over the whole of each row. It is ignored for a subject's last row.
# - (subjects, T): from the start of the active row to each time, or 0 if the time is earlier. It is
#   ignored for times after the row's stop, unless the row is its subject's last.
RowIntegrator = Callable[[slice, Tensor, Tensor], tuple[Tensor, Tensor]]


class SubjectPaths:
    """Validated rows, and the times at which survival is requested.

    Attributes:
        rows: The rows, sorted by subject and then by time.
        times: (T,): the distinct times of `new_time`, ascending.
        row_given: (n,): the conditioning time of each sorted row's subject, or None.
    """

    def __init__(
        self,
        subjects: Subjects,
        start: Any,
        stop: Any,
        new_time: Any,
        given: Any,
        relative_time: bool,
    ) -> None:
        device, row_count = subjects.subject_index.device, len(subjects.subject_index)
        self.rows = sort_intervals(
            subjects,
            convert_times("start", start, device, row_count),
            convert_times("stop", stop, device, row_count),
        )
        new_time = convert_times("new_time", new_time, device)
        self.times, self._inverse_index = new_time.unique(return_inverse=True)
        given = convert_conditioning_time(given, relative_time, len(subjects.ids), device)
        self._origin = given if relative_time else None
        self.row_given: Tensor | None = None
        if given is not None:
            self.row_given = given.expand(len(subjects.ids))[self.rows.subject_index]
        self._row_offsets = pad(self.rows.is_last.nonzero()[:, 0] + 1, (1, 0)).cpu()

    def _find_columns(self, rows: slice, subject: Tensor, times: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the column of `times` from which each row is active, and from which complete."""
        # Compared exactly: rounding to float32 would move a row's boundary past other events.
        *bounds, times = promote_time_dtypes(self.rows.start[rows], self.rows.stop[rows], times)
        first_column, end_column = (
            torch.searchsorted(times, bound, right=True)
            if times.ndim == 1
            else searchsorted_by_row(times, subject, bound, right=True)
            for bound in bounds
        )
        return first_column, end_column.masked_fill_(self.rows.is_last[rows], times.shape[-1])

    def compute_survival(
        self, integrate_rows: RowIntegrator, has_steps: bool, log_hz: Tensor, *other_inputs: Tensor
    ) -> Tensor:
        """Returns (subjects, len(new_time)). `integrate_rows` reads `log_hz` and `other_inputs`.

        `has_steps` states that the cumulative hazard is a step function, and not continuous.
        """
        time_count = len(self.times)
        columns = torch.arange(time_count, device=log_hz.device)

        def compute_cumulative_hazard(block: slice) -> Tensor:
            rows = slice(int(self._row_offsets[block.start]), int(self._row_offsets[block.stop]))
            block_size, subject = block.stop - block.start, self.rows.subject_index[rows]
            subject, times = subject - block.start, self.times
            if self._origin is not None:
                times = add_times(select_rows(self._origin, block), times, int(has_steps))
                times = times.expand(block_size, -1)
            first_column, end_column = self._find_columns(rows, subject, times)
            active_row = find_active_rows(subject, first_column, block_size, time_count)
            row_hazard, partial_hazard = integrate_rows(rows, active_row, times)
            completed = row_hazard.new_zeros(block_size, time_count + 1)
            completed = completed.index_put((subject, end_column), row_hazard, accumulate=True)
            partial_hazard = partial_hazard.where(columns < end_column.take(active_row), 0)
            return (completed[:, :-1].cumsum(1) + partial_hazard)[:, self._inverse_index]

        subject_count, result_width = len(self._row_offsets) - 1, len(self._inverse_index)
        workspace_width = result_width + log_hz.numel() // max(1, subject_count)
        shape = (subject_count, result_width)
        return compute_survival(
            compute_cumulative_hazard, shape, workspace_width, log_hz, *other_inputs
        )
