"""Survival curves from a Cox model: S(t) = exp(-sum over u <= t of exp(log_hz(u)) dH0(u))."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from survext._common.dtypes import get_result_dtype
from survext._common.search import searchsorted
from survext._common.subjects import index_subjects
from survext._common.time_offsets import add_times, round_up_origin
from survext._common.torch_internals import eager_only
from survext._validation.arguments import validate_model_output
from survext._validation.curves import convert_conditioning_time, convert_times, replace_unused_nan
from survext._validation.violations import find_grid_violations, raise_if_invalid
from survext.curves._baseline_lookup import BaselineLookup
from survext.curves._evaluation import (
    compute_survival,
    convert_to_matrix_product,
    gather_columns,
    select_rows,
)
from survext.curves._paths import SubjectPaths
from survext.curves.baseline import Baseline


class ColumnWeights(NamedTuple):
    """How the baseline hazard H0 is divided among the K columns of `new_log_hz`.

    Each tensor has one row for each subject or stratum, or a single row that all share.
    """

    at_column: Tensor  # (rows, K): H0 where each column begins to apply.
    at_time: Tensor  # (rows, T): H0 at each requested time.
    # (rows, T): the column that applies to the last event up to each time. None if there is one
    # column, or if the times are the grid points themselves.
    column: Tensor | None

    def select_rows(self, lookup: BaselineLookup, rows: slice) -> "ColumnWeights":
        """From the weights of each stratum, returns those of the subjects in `rows`."""
        return ColumnWeights._make(x if x is None else lookup.select_rows(x, rows) for x in self)

    def condition_on(self, at_given: Tensor) -> "ColumnWeights":
        """Removes the hazard up to the conditioning time, at which H0 is `at_given`."""
        return ColumnWeights(  # torch 2.8 cannot trace `_replace`.
            at_column=(self.at_column - at_given).clamp_min_(0),
            at_time=(self.at_time - at_given).clamp_min_(0),
            column=self.column,
        )

    def integrate(self, relative_hazard: Tensor) -> Tensor:
        """Returns (rows, T) cumulative hazards from (rows, K) relative hazards.

        Those are float64 or, if the times are the K > 1 grid points, may be float32.
        """
        dtype = relative_hazard.dtype
        if relative_hazard.shape[1] == 1:
            return relative_hazard * self.at_time
        if self.column is None:
            # From one point to the next, column k - 1 applies until column k takes over.
            increments = relative_hazard * (self.at_time - self.at_column).to(dtype)
            between_points = (self.at_column[:, 1:] - self.at_time[:, :-1]).to(dtype)
            increments[:, 1:].addcmul_(relative_hazard[:, :-1], between_points)
            return increments.cumsum_(1)
        complete_columns = pad(relative_hazard[:, :-1] * self.at_column.diff(), (1, 0)).cumsum_(1)
        remainder = self.at_time - gather_columns(self.at_column, self.column)
        return gather_columns(complete_columns, self.column).addcmul_(
            gather_columns(relative_hazard, self.column), remainder
        )

    def compute_float32_survival(self, lookup: BaselineLookup, log_hz: Tensor) -> Tensor | None:
        """The CPU's faster path for one row of weights, and times that are the grid points.

        Exponentials and products are in float32. `cumsum` accumulates in float64, so the curves
        never increase. Returns None for float64, for NaN, and if float32 could overflow.
        """
        if not (log_hz.is_cpu and log_hz.numel()) or log_hz.dtype == torch.float64:
            return None
        scale = lookup.compute_relative_hazard(log_hz.new_zeros(1, 1), slice(None))
        weights = self._replace(at_column=self.at_column * scale, at_time=self.at_time * scale)
        # Two factors up to e^40 have a product that fits, and is negligible if one underflows.
        max_weight = max(weights.at_time.max().item(), scale.item())
        if not (log_hz.max().item() <= 40 and max_weight <= math.exp(40)):
            return None

        def compute_cumulative_hazard(rows: slice) -> Tensor:
            return weights.integrate(log_hz[rows].float().exp())

        shape = len(log_hz), log_hz.shape[1]
        return compute_survival(compute_cumulative_hazard, shape, shape[1], log_hz, self.at_time)

    def get_used_mask(self) -> Tensor:
        """Returns (rows, K): whether a column applies to an event up to the last time."""
        at_last_time = pad(self.at_time, (1, 0)).amax(1, keepdim=True)
        at_column_end = pad(self.at_column[:, 1:], (0, 1), value=torch.inf)
        return at_column_end.minimum(at_last_time) > self.at_column


def make_column_weights(
    at_time: Tensor, at_boundary: Tensor | None, is_on_grid: bool
) -> ColumnWeights:
    """`at_boundary` is H0 just before each grid point but the first, or None without a grid."""
    if at_boundary is None:
        return ColumnWeights(at_time.new_zeros(at_time.shape[0], 1), at_time, None)
    column = None
    if not is_on_grid:
        points = at_boundary[0] if at_boundary.shape[0] == 1 else at_boundary
        column = searchsorted(points.detach(), at_time.detach())
    return ColumnWeights(pad(at_boundary, (1, 0)), at_time, column)


def _tabulate_weights(lookup: BaselineLookup, grid: Tensor | None, times: Tensor) -> ColumnWeights:
    """Returns the weights of each stratum. Without a grid there is one column."""
    at_boundary = None if grid is None else lookup.tabulate_before(grid[1:])
    return make_column_weights(lookup.tabulate(times), at_boundary, grid is times)


def _resolve_grid(
    log_hz: Tensor, times: Tensor, eval_time: Any
) -> tuple[Tensor | None, Tensor | None]:
    """Validates the shape of `log_hz`, and returns the ascending times of its columns.

    Those are None for one column. The second result is the column of each time, or None if the
    columns are already in that order.
    """
    if eval_time is not None:
        grid = convert_times("eval_time", eval_time, log_hz.device)
        if log_hz.ndim != 2 or not 1 <= log_hz.shape[1] == len(grid):
            raise ValueError(
                "new_log_hz must have shape (n, K) and eval_time (K,), with K >= 1; "
                f"got {tuple(log_hz.shape)} and {tuple(grid.shape)}"
            )
        raise_if_invalid(find_grid_violations(grid))
        return grid, None
    if log_hz.ndim != 2 or log_hz.shape[1] not in (1, len(times)):
        raise ValueError(
            f"new_log_hz must have shape (n,), (n, 1) or (n, {len(times)}), with a column for each "
            f"of new_time; got {tuple(log_hz.shape)}. For (n, K), pass the K times of its columns "
            "as eval_time"
        )
    if log_hz.shape[1] <= 1:
        return None, None
    if (times[1:] > times[:-1]).all():
        return times, None
    sorted_times, order = times.sort(stable=True)
    is_first = pad(sorted_times[1:] != sorted_times[:-1], (1, 0), value=True)
    return sorted_times[is_first], order[is_first]


@eager_only
def survival_function_cox(
    baseline_survival: Baseline,
    new_log_hz: Tensor,
    new_time: Any,
    new_strata: Any = None,
    given: Any = None,
    eval_time: Any = None,
    relative_time: bool = False,
) -> Tensor:
    """Each subject's probability of surviving past each time, under a Cox model.

    The log hazards apply at all times. If covariates change at visits, a model that was trained on
    (start, stop] rows does not forecast from the latest visit: train it on
    `survext.data.make_landmark_dataset` instead.

    Args:
        baseline_survival: The result of `baseline_survival_function`.
        new_log_hz: Log relative hazards. (n,) or (n, 1): constant over time. (n, K): one for each
            point of `eval_time`. Entries that apply to no event up to the last time may be NaN.
        new_time: (T,) times, in any order.
        new_strata: Each subject's stratum. Required if the baseline has several.
        given: A time that the subjects are known to have survived: a number, or one for each.
            The result is then S(t) / S(given), and 1 up to that time.
        eval_time: (K,) strictly increasing times, as in the loss: column k of `new_log_hz` applies
            from `eval_time[k]` until the next point, and column 0 also before the first. Pass the
            grid that the model was trained on. None states that the grid is `new_time` itself; of
            equal times, the first column then counts.
        relative_time: Whether `new_time` counts from each subject's `given`, which is then
            required. The result is S(given + t) / S(given). `eval_time` stays on the baseline's
            clock.

    Returns:
        (n, T): float64 if `new_log_hz` is, and otherwise float32. It is differentiable.

    Example:
        >>> from survext import baseline_survival_function
        >>> event, time = torch.tensor([1, 1]), torch.tensor([1, 2])
        >>> baseline = baseline_survival_function(torch.zeros(2), event, time)
        >>> survival_function_cox(baseline, torch.zeros(1), [1, 2])
        tensor([[0.6065, 0.2231]])
        >>> survival_function_cox(baseline, torch.tensor([[0.0, -2.0]]), [2], eval_time=[1, 2])
        tensor([[0.5298]])
    """
    log_hz = validate_model_output("new_log_hz", new_log_hz)
    log_hz = log_hz[:, None] if log_hz.ndim == 1 else log_hz
    row_count, device = len(log_hz), log_hz.device
    times = convert_times("new_time", new_time, device)
    grid, source_column = _resolve_grid(log_hz, times, eval_time)
    lookup = BaselineLookup(baseline_survival, "new_strata", new_strata, row_count, device)
    by_stratum, at_given = _tabulate_weights(lookup, grid, times), None
    given = convert_conditioning_time(given, relative_time, row_count, device)
    if relative_time:
        at_given = lookup.evaluate_matrix(round_up_origin(given)[:, None], slice(None))
    elif given is not None:
        at_given = lookup.evaluate_per_row(given)[:, None]

    def compute_relative_weights(rows: slice) -> ColumnWeights:
        origin, at_boundary = select_rows(given, rows), None
        if eval_time is not None:
            at_boundary = lookup.select_rows(by_stratum.at_column, rows)[:, 1:].contiguous()
        elif grid is not None:  # The grid is `new_time`, so it counts from `given` too.
            at_boundary = lookup.evaluate_matrix(add_times(origin, grid[1:], -1), rows, right=False)
        at_time = lookup.evaluate_matrix(add_times(origin, times), rows)
        return make_column_weights(at_time, at_boundary, eval_time is None and grid is times)

    def get_weights(rows: slice) -> ColumnWeights:
        if relative_time:
            weights = compute_relative_weights(rows)
        else:
            weights = by_stratum.select_rows(lookup, rows)
        return weights if at_given is None else weights.condition_on(select_rows(at_given, rows))

    def get_used_mask(rows: slice) -> Tensor:
        used = get_weights(rows).get_used_mask()
        if source_column is None:
            return used
        return used.new_zeros(len(used), log_hz.shape[1]).index_copy_(1, source_column, used)

    if not len(times):
        return log_hz[:, :0].to(get_result_dtype(log_hz))
    is_shared = len(by_stratum.at_time) == 1 and (at_given is None or len(at_given) == 1)
    if is_shared and by_stratum.column is None and grid is not None:
        survival = get_weights(slice(None)).compute_float32_survival(lookup, log_hz)
        if survival is not None:
            return survival
    log_hz = replace_unused_nan("new_log_hz", log_hz, get_used_mask)
    if source_column is not None:
        log_hz = log_hz.index_select(1, source_column)
    integrate_shared = None
    if is_shared and by_stratum.column is not None:
        integrate = get_weights(slice(None)).integrate
        integrate_shared = convert_to_matrix_product(integrate, log_hz, len(times))

    def compute_cumulative_hazard(rows: slice) -> Tensor:
        integrate = integrate_shared or get_weights(rows).integrate
        return integrate(lookup.compute_relative_hazard(log_hz[rows], rows))

    shape, width = (row_count, len(times)), max(len(times), log_hz.shape[1])
    return compute_survival(compute_cumulative_hazard, shape, width, log_hz, by_stratum.at_time)


@eager_only
def path_survival(
    baseline_survival: Baseline,
    log_hz: Tensor,
    id: Any,
    start: Any,
    stop: Any,
    new_time: Any,
    strata: Any = None,
    given: Any = None,
    relative_time: bool = False,
) -> Tensor:
    """Each subject's survival along its own (start, stop] rows, under a Cox model.

    No hazard accrues before a subject's first row or in a gap. The last row also applies after its
    stop. Rows come in any order, and those of one subject must not overlap by more than rounding
    error.

    Args:
        baseline_survival: The result of `baseline_survival_function`.
        log_hz: (n,) or (n, 1): each row's log relative hazard.
        id: Each row's subject: numbers or strings.
        start: When each row begins.
        stop: When it ends.
        new_time: (T,) times, in any order.
        strata: Each row's stratum. Required if the baseline has several.
        given: A time that the subjects are known to have survived: a number, or one for each
            subject in ascending order of `id`. No hazard accrues up to that time.
        relative_time: Whether `new_time` counts from each subject's `given`, which is then
            required.

    Returns:
        (subjects, T), with the subjects in ascending order of `id`: float64 if `log_hz` is, and
        otherwise float32. It is differentiable.

    Example:
        >>> from survext import baseline_survival_function
        >>> event, time = torch.tensor([1, 1]), torch.tensor([1, 2])
        >>> baseline = baseline_survival_function(torch.zeros(2), event, time)
        >>> path_survival(baseline, torch.tensor([0.0, -2.0]), ["a", "a"], [0, 1], [1, 2], time)
        tensor([[0.6065, 0.5298]])
    """
    log_hz = validate_model_output("log_hz", log_hz)
    subjects = index_subjects(id, log_hz.device)
    row_count = len(subjects.subject_index)
    if log_hz.shape not in ((row_count,), (row_count, 1)):
        raise ValueError(
            f"log_hz must have shape ({row_count},) or ({row_count}, 1), as id has {row_count} "
            f"rows; got {tuple(log_hz.shape)}"
        )
    paths = SubjectPaths(subjects, start, stop, new_time, given, relative_time)
    row, is_last = paths.rows.row, paths.rows.is_last
    lookup = BaselineLookup(baseline_survival, "strata", strata, row_count, log_hz.device)

    at_time = lookup.tabulate(paths.times)
    at_start, at_stop = (
        lookup.evaluate_per_row(paths.rows.restore_order(times))[row]
        for times in (paths.rows.start, paths.rows.stop)
    )
    if paths.row_given is not None:
        origin = round_up_origin(paths.row_given) if relative_time else paths.row_given
        at_start = at_start.maximum(lookup.evaluate_matrix(origin[:, None], row)[:, 0])
    increment = (at_stop - at_start).clamp_min_(0).masked_fill_(is_last, 0)
    used = paths.rows.restore_order(is_last | (increment != 0))
    log_hz = replace_unused_nan("log_hz", log_hz.flatten(), lambda rows: used[rows])
    relative_hazard = lookup.compute_relative_hazard(log_hz[row, None], row)[:, 0]

    def integrate_rows(rows: slice, active_row: Tensor, times: Tensor) -> tuple[Tensor, Tensor]:
        if relative_time:
            at_active_time = lookup.evaluate_matrix(times, row[rows].take(active_row))
        else:
            at_active_time = lookup.select_entries(at_time, row[rows].take(active_row))
        partial_increment = (at_active_time - at_start[rows].take(active_row)).clamp_min_(0)
        hazard = relative_hazard[rows]
        return hazard * increment[rows], hazard.take(active_row) * partial_increment

    return paths.compute_survival(integrate_rows, True, log_hz, at_time)
