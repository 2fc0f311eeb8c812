"""Survival curves from a hazard on a grid: the flexible likelihood's integral, at many times."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from survext._common.dtypes import get_result_dtype
from survext._common.subjects import index_subjects, searchsorted_by_row
from survext._common.time_dtypes import promote_to_64_bits
from survext._common.torch_internals import eager_only, is_eager
from survext._validation.arguments import validate_model_output
from survext._validation.columns import convert_column
from survext._validation.curves import convert_given, replace_unused_nan, validate_relative_time
from survext._validation.flexible import (
    find_flexible_grid_violations,
    find_late_grid,
    validate_flexible_log_hz,
)
from survext._validation.policy import should_raise_on_invalid
from survext._validation.violations import (
    FINITE,
    Violation,
    compute_nan_factor,
    find_negative_or_non_finite,
    raise_if_invalid,
)
from survext.curves._evaluation import (
    compute_hazard,
    compute_survival,
    convert_to_matrix_product,
    gather_columns,
    select_rows,
)
from survext.curves._grid_integral import (
    accumulate_cells,
    find_used_columns,
    integrate_segments,
    make_cell_segments,
    make_final_segments,
    make_segments,
)
from survext.curves._paths import SubjectPaths
from survext.ops.curves import try_compute_survival


def _find_non_finite(name: str, values: Tensor) -> Violation:
    return Violation(~values.isfinite(), name, values, FINITE)


def _compute_float64_hazard(log_hz: Tensor) -> Tensor:
    """Exponentiates in the result's dtype, which is faster, and casts for the accumulation."""
    return compute_hazard(log_hz.to(get_result_dtype(log_hz))).double()


def _make_integrator(grid: Tensor, entry: Tensor, times: Tensor) -> Callable[[Tensor], Tensor]:
    """Returns the function from (rows, M) hazards to their integrals up to (rows, T) `times`."""
    cells = make_cell_segments(grid, entry)
    if torch.compiler.is_exporting():
        # As in the kernel, a NaN hazard must not reach a time that gives it a weight of 0.
        final = make_final_segments(grid, entry, times, right=False)
        return lambda hazard: integrate_segments(
            hazard, accumulate_cells(hazard, cells), final
        ).masked_fill(times <= entry, 0)
    final = make_final_segments(grid, entry, times)
    if grid.is_cpu and is_eager() and not (final.left_weight.any() or final.right_weight.any()):
        # Every time is a grid point, so no cell is integrated in part.
        return lambda hazard: gather_columns(accumulate_cells(hazard, cells), final.cell)
    return lambda hazard: integrate_segments(hazard, accumulate_cells(hazard, cells), final)


def survival_function(
    new_log_hz: Tensor,
    new_time: Any,
    eval_time: Tensor,
    checks: bool | None = None,
    given: Any = None,
    relative_time: bool = False,
) -> Tensor:
    """Each subject's probability of surviving past each time, under `neg_log_likelihood`'s hazard.

    A subject's covariates are fixed. For covariates that change at visits, use `path_survival`, or
    forecast with a model that was trained on `survext.data.make_landmark_dataset`.

    Args:
        new_log_hz: (n, M) log hazards at the grid points. Columns that the integrals do not need
            may be NaN.
        new_time: (T,) times, in any order.
        eval_time: The grid: (M,) or (M, 1), or (n, M) for one per subject.
        checks: On an invalid value, True raises ValueError, and False gives NaN. None is True on
            the CPU, and False on CUDA and under `torch.compile`.
        given: A time that the subjects are known to have survived: a number, or one for each.
            The result is then S(t) / S(given), and 1 up to that time. Without it the hazard is
            integrated from 0, so an evenly spaced grid that begins far from 0, as ages and dates
            do, is an invalid value. `given=0` states that the origin is 0.
        relative_time: Whether `new_time` counts from each subject's `given`, which is then
            required. The result is S(given + t) / S(given).

    Returns:
        (n, T): float64 if `new_log_hz` is, and otherwise float32. It is differentiable.

    Example:
        >>> survival_function(torch.zeros(1, 3), torch.tensor([0.5, 3]), torch.tensor([0, 1, 2]))
        tensor([[0.6065, 0.0498]])
    """
    validate_relative_time(relative_time, given)
    log_hz = validate_model_output("new_log_hz", new_log_hz)
    row_count, device = log_hz.shape[0], log_hz.device
    log_hz, eval_time = validate_flexible_log_hz(log_hz, eval_time, row_count, "new_log_hz")
    eval_time, new_time = eval_time.to(device), convert_column("new_time", new_time, device)
    entry = new_time.new_zeros(1) if given is None else convert_given(given, row_count, device)
    check = should_raise_on_invalid(checks, log_hz.is_cpu)
    violations = [
        *find_flexible_grid_violations(eval_time),
        find_negative_or_non_finite("new_time", new_time),
        find_late_grid(eval_time) if given is None else _find_non_finite("given", entry),
    ]
    if check:
        raise_if_invalid(violations)

    grid, entry, times = promote_to_64_bits(torch.atleast_2d(eval_time), entry[:, None], new_time)
    survival = try_compute_survival(
        "flexible", log_hz, grid, entry[:, 0], times, bool(relative_time), check, violations
    )
    if survival is not None:
        return survival
    last_time = pad(times, (1, 0)).max()

    def get_used_mask(rows: slice) -> Tensor:
        row_entry = select_rows(entry, rows)
        end = row_entry + last_time if relative_time else last_time
        return find_used_columns(select_rows(grid, rows), row_entry, end)

    def make_integrator(rows: slice) -> Callable[[Tensor], Tensor]:
        row_entry = select_rows(entry, rows)
        end = row_entry + times if relative_time else times[None]
        return _make_integrator(select_rows(grid, rows), row_entry, end)

    if check:
        log_hz = replace_unused_nan("new_log_hz", log_hz, get_used_mask)
    integrate_shared = None
    if grid.shape[0] == 1 and entry.shape[0] == 1:
        integrate = make_integrator(slice(None))
        integrate_shared = convert_to_matrix_product(integrate, log_hz, len(times))

    def compute_cumulative_hazard(rows: slice) -> Tensor:
        block = log_hz[rows] if check else log_hz[rows].where(get_used_mask(rows), -torch.inf)
        integrate = integrate_shared
        if integrate is None:  # torch 2.8 cannot compile a function's truth value.
            integrate = make_integrator(rows)
        return integrate(_compute_float64_hazard(block))

    shape, width = (row_count, len(times)), log_hz.shape[1] + len(times)
    survival = compute_survival(compute_cumulative_hazard, shape, width, log_hz)
    if check:
        return survival
    nan_factor = compute_nan_factor(violations, survival)
    return survival * nan_factor if survival.requires_grad else survival.mul_(nan_factor)


@eager_only
def path_survival(
    log_hz: Tensor,
    id: Any,
    start: Any,
    stop: Any,
    new_time: Any,
    eval_time: Tensor,
    given: Any = None,
    relative_time: bool = False,
) -> Tensor:
    """Each subject's survival along its own (start, stop] rows, under a flexible hazard.

    Within a row, the hazard is that of `neg_log_likelihood` for the row's `log_hz`. No hazard
    accrues before a subject's first row or in a gap. The last row also applies after its stop. Rows
    come in any order, and those of one subject must not overlap by more than rounding error. An
    invalid value raises ValueError on every device.

    Args:
        log_hz: (n, M): each row's log hazards at the grid points, from the row's own covariates.
            Columns that the integrals do not need may be NaN.
        id: Each row's subject: numbers or strings.
        start: When each row begins.
        stop: When it ends.
        new_time: (T,) times, in any order.
        eval_time: The grid: (M,) or (M, 1), or (n, M) for one per row.
        given: A time that the subjects are known to have survived: a number, or one for each
            subject in ascending order of `id`. No hazard accrues up to that time.
        relative_time: Whether `new_time` counts from each subject's `given`, which is then
            required.

    Returns:
        (subjects, T), with the subjects in ascending order of `id`: float64 if `log_hz` is, and
        otherwise float32. It is differentiable.

    Example:
        >>> log_hz = torch.tensor([[0.0, 0.0], [2.0, 2.0]])  # A visit at 0.9 raises the hazard.
        >>> path_survival(log_hz, ["a", "a"], [0, 0.9], [0.9, 1], [0.5, 1], torch.tensor([0, 1]))
        tensor([[0.6065, 0.1942]])
    """
    log_hz = validate_model_output("log_hz", log_hz)
    subjects = index_subjects(id, log_hz.device)
    log_hz, eval_time = validate_flexible_log_hz(log_hz, eval_time, len(subjects.subject_index))
    eval_time = eval_time.to(log_hz.device)
    new_time = convert_column("new_time", new_time, log_hz.device)
    paths = SubjectPaths(subjects, start, stop, new_time, given, relative_time)
    row, is_last = paths.rows.row, paths.rows.is_last
    raise_if_invalid(
        [
            *find_flexible_grid_violations(eval_time),
            find_negative_or_non_finite("new_time", new_time),
            _find_non_finite("start", paths.rows.restore_order(paths.rows.start)),
        ]
    )
    row_given = paths.rows.start if paths.row_given is None else paths.row_given
    grid, entry, stop, row_given, times = promote_to_64_bits(
        torch.atleast_2d(eval_time),
        paths.rows.start[:, None],
        paths.rows.stop[:, None],
        row_given[:, None],
        paths.times,
    )
    last_time = pad(times, (1, 0)).max()
    last_time = row_given + last_time if relative_time else last_time
    entry = entry.maximum(row_given.minimum(last_time))
    end = torch.where(is_last[:, None], last_time, stop.minimum(last_time))
    unsorted_entry, unsorted_end = (paths.rows.restore_order(x) for x in (entry, end))
    log_hz = replace_unused_nan(
        "log_hz",
        log_hz,
        lambda rows: find_used_columns(
            select_rows(grid, rows), unsorted_entry[rows], unsorted_end[rows]
        ),
    )

    def integrate_rows(rows: slice, active_row: Tensor, times: Tensor) -> tuple[Tensor, Tensor]:
        times = times.to(grid.dtype).contiguous()
        row_grid = grid if len(grid) == 1 else grid[row[rows]]
        hazard = _compute_float64_hazard(log_hz[row[rows]])
        cell_integrals = accumulate_cells(hazard, make_cell_segments(row_grid, entry[rows]))
        final = make_final_segments(row_grid, entry[rows], end[rows])
        row_hazard = integrate_segments(hazard, cell_integrals, final)[:, 0]

        def gather_from_active_rows(values: Tensor, column: Tensor) -> Tensor:
            return values.take(active_row * values.shape[1] + column)

        gather_grid = gather_columns if len(grid) == 1 else gather_from_active_rows
        if len(grid) == 1:
            cell = torch.atleast_2d(torch.searchsorted(grid[0].contiguous(), times, right=True))
        else:
            cell = searchsorted_by_row(row_grid, active_row, times, right=True)
        active_entry = entry[rows].take(active_row)
        partial = make_segments(row_grid, cell, active_entry, times, gather_grid)
        return row_hazard, integrate_segments(
            hazard, cell_integrals, partial, gather_from_active_rows
        )

    return paths.compute_survival(integrate_rows, False, log_hz)
