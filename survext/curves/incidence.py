"""Cumulative incidence and event-free survival under competing risks."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from survext._common.subjects import find_active_rows, index_subjects
from survext._common.time_dtypes import round_to_common_dtype, searchsorted_times
from survext._common.time_offsets import add_times, round_up_origin
from survext._common.torch_internals import eager_only
from survext._validation.competing_risks import validate_cause_log_hz, validate_fine_gray_log_hz
from survext._validation.curves import convert_conditioning_time, convert_times, replace_unused_nan
from survext._validation.intervals import sort_intervals
from survext._validation.violations import (
    InvalidValueError,
    find_grid_violations,
    raise_if_invalid,
)
from survext.curves._baseline_lookup import BaselineLookup, index_strata
from survext.curves._incidence import compute_in_blocks, integrate_incidence
from survext.curves.baseline import Baseline, has_many_strata
from survext.curves.cox import survival_function_cox


def _validate_stratum(stored: Any, cause_count: int | None) -> Mapping[str, Tensor]:
    """Checks one stratum of a baseline. A `cause_count` of None stands for Fine-Gray."""
    is_fine_gray = cause_count is None
    keys = {"time", "baseline_cif", "log_cumulative_hazard"}
    is_valid = isinstance(stored, Mapping) and keys <= stored.keys()
    if not is_valid or is_fine_gray == ("log_hazard" in stored):
        source = "fine_gray" if is_fine_gray else "cumulative_incidence"
        found = f"the keys {list(stored)}" if isinstance(stored, Mapping) else type(stored).__name__
        raise TypeError(f"baseline must be a result of baseline_{source}_function; got {found}")
    if not is_fine_gray and stored["log_hazard"].shape[1] != cause_count:
        raise ValueError(
            f"the baseline has {stored['log_hazard'].shape[1]} causes, but the log hazards have "
            f"{cause_count} in their last dimension"
        )
    return stored  # type: ignore[no-any-return]


def _convert_to_cox_baseline(
    baseline: Any, cause_count: int | None, select_cause: Callable[[Tensor], Tensor]
) -> Any:
    """Returns the baseline of one hazard, in the format of `baseline_survival_function`."""

    def convert_stratum(stored: Any) -> dict[str, Any]:
        log_hazard = select_cause(_validate_stratum(stored, cause_count)["log_cumulative_hazard"])
        labels = {key: stored[key] for key in ("time", "stratum") if key in stored}
        # The survival is read only if the cumulative hazard is missing.
        return {**labels, "baseline_survival": None, "log_cumulative_hazard": log_hazard}

    if isinstance(baseline, Mapping) and baseline and has_many_strata(baseline):
        return {label: convert_stratum(stored) for label, stored in baseline.items()}
    return convert_stratum(baseline)


class _Jumps(NamedTuple):
    """The E times of one stratum at which any cause has an event, up to the last requested time."""

    time: Tensor  # (E,)
    log_jump: Tensor  # (C, E), float64
    all_times: Tensor  # (R,): the baseline's times.
    earlier_count: Tensor  # (R + 1,): the number of event times before each of those.

    def count_until(self, times: Tensor) -> Tensor:
        """Returns the number of event times up to and including each of `times`."""
        return self.earlier_count[searchsorted_times(times, self.all_times)]


def _load_jumps(stored: Any, cause_count: int, times: Tensor) -> _Jumps:
    stored = _validate_stratum(stored, cause_count)
    all_times = stored["time"].to(times.device)
    log_jump = stored["log_hazard"].to(times.device, torch.float64)
    has_event = (log_jump != -torch.inf).any(1)
    has_event[int(pad(searchsorted_times(times, all_times), (1, 0)).max()) :] = False
    earlier_count = pad(has_event.cumsum(0), (1, 0))
    return _Jumps(
        all_times[has_event], log_jump[has_event].T.contiguous(), all_times, earlier_count
    )


class _RequestedTimes:
    """`new_time` and `given` of n subjects, on the baseline's clock.

    Attributes:
        latest: A vector whose maximum is the last time at which any subject is evaluated.
        given: (n,) or (1,): the conditioning times, or None.
    """

    def __init__(
        self, new_time: Any, given: Any, relative_time: bool, row_count: int, device: torch.device
    ) -> None:
        self._times = self.latest = convert_times("new_time", new_time, device)
        self.given = convert_conditioning_time(given, relative_time, row_count, device)
        self._origin = self.given if relative_time else None
        if self._origin is not None:
            self.given = round_up_origin(self._origin)
            if len(self._origin):
                self.latest = add_times(self._origin.amax(0, keepdim=True), self._times)[0]

    def select_rows(self, rows: slice | Tensor) -> Tensor:
        """Returns (T,) times that the subjects share, or (rows, T)."""
        if self._origin is None or len(self._origin) == 1:
            return self.latest
        return add_times(self._origin[rows], self._times)


class _LogHazards:
    """The (n, C) or (n, K, C) log relative hazards, as n * K vectors."""

    def __init__(self, name: str, log_hz: Tensor) -> None:
        self._name, self._point_count = name, log_hz.shape[1] if log_hz.ndim == 3 else 1
        self._values = log_hz.flatten(0, -2).T
        self._is_finite = bool(log_hz.sum().isfinite())

    def integrate(self, vector_index: Tensor, log_jump: Tensor, column: Tensor) -> Tensor:
        """Returns (rows, T, C): the incidences after `column`, (T,) or (rows, T), event times.

        `vector_index`, (rows, E) or (rows, 1), selects the log hazards at each event time.
        `log_jump` is (C, rows, E) or (C, 1, E), and -inf where no hazard accrues.
        """
        log_hz = self._values[:, vector_index].double()
        if not self._is_finite:
            is_used = log_jump != -torch.inf
            self._raise_if_any(log_hz.isnan() & is_used, vector_index)
            log_hz = log_hz.where(is_used, 0)
        incidence = integrate_incidence(log_hz + log_jump)
        if column.ndim == 1:
            return incidence.index_select(2, column).permute(1, 2, 0)
        return incidence.gather(2, column.expand(len(incidence), -1, -1)).permute(1, 2, 0)

    def _raise_if_any(self, is_invalid: Tensor, vector_index: Tensor) -> None:
        if is_invalid.any():
            cause_index, row, column = is_invalid.nonzero()[0].tolist()
            index = int(vector_index.expand(is_invalid.shape[1:])[row, column])
            raise InvalidValueError(
                f"{self._name} of cause {cause_index + 1} is NaN in row "
                f"{index // self._point_count}, which the result depends on"
            )


def _validate_new_log_hz(new_log_hz: Tensor, eval_time: Any) -> tuple[Tensor, Tensor | None]:
    grid = None
    if eval_time is not None:
        grid = convert_times("eval_time", eval_time, torch.as_tensor(new_log_hz).device)
        raise_if_invalid(find_grid_violations(grid))
    return validate_cause_log_hz("new_log_hz", new_log_hz, grid, None)


@eager_only
def cumulative_incidence_function(
    baseline: Baseline,
    new_log_hz: Tensor,
    new_time: Any,
    new_strata: Any = None,
    given: Any = None,
    eval_time: Any = None,
    relative_time: bool = False,
) -> Tensor:
    """Each subject's probability of an event of each cause by each time, under cause-specific Cox.

    The incidences and `survival_function` add up to 1. The work is proportional to n * C times the
    number of the baseline's event times, because a cause's incidence depends on every cause.

    Args:
        baseline: The result of `baseline_cumulative_incidence_function`.
        new_log_hz: Log relative hazards: (n, C), or (n, K, C) with `eval_time`. Entries that apply
            to no event up to the last time may be NaN.
        new_time: (T,) times, in any order.
        new_strata: Each subject's stratum. Required if the baseline has several.
        given: A time up to which the subjects are known to be event-free: a number, or one for
            each. The result is conditional on that, and 0 up to that time.
        eval_time: (K,) strictly increasing times, as in the loss.
        relative_time: Whether `new_time` counts from each subject's `given`, which is then
            required. `eval_time` stays on the baseline's clock.

    Returns:
        (n, T, C): float64 if `new_log_hz` is, and otherwise float32. It is differentiable.

    Example:
        >>> from survext.loss.competing_risks import baseline_cumulative_incidence_function
        >>> event, time = torch.tensor([1, 2]), torch.tensor([1, 2])
        >>> baseline = baseline_cumulative_incidence_function(torch.zeros(2, 2), event, time)
        >>> cumulative_incidence_function(baseline, torch.tensor([[-1.0, 0.0]]), [2])
        tensor([[[0.1680, 0.5259]]])
    """
    log_hz, grid = _validate_new_log_hz(new_log_hz, eval_time)
    row_count, cause_count, device = len(log_hz), log_hz.shape[-1], log_hz.device
    times = _RequestedTimes(new_time, given, relative_time, row_count, device)
    hazards = _LogHazards("new_log_hz", log_hz)
    stratum_index, strata = index_strata(baseline, "new_strata", new_strata, row_count, device)

    def predict_stratum(stored: Any, row: Tensor) -> Tensor:
        jumps = _load_jumps(stored, cause_count, times.latest)
        first_vector, point = row[:, None], row.new_zeros(1)
        if grid is not None:
            points, event_time = round_to_common_dtype(grid[1:].contiguous(), jumps.time)
            first_vector = first_vector * len(grid)
            point = torch.searchsorted(points, event_time, right=True)
        first_column = None
        if times.given is not None:
            first_column = jumps.count_until(times.given.expand(row_count)[row])[:, None]
        columns = torch.arange(len(jumps.time), device=device)

        def compute_rows(rows: slice) -> Tensor:
            log_jump = jumps.log_jump[:, None]
            if first_column is not None:
                log_jump = log_jump.where(columns >= first_column[rows], -torch.inf)
            column = jumps.count_until(times.select_rows(row[rows]))
            return hazards.integrate(first_vector[rows] + point, log_jump, column)

        width = cause_count * max(len(columns), len(times.latest))
        return compute_in_blocks(compute_rows, len(row), width, log_hz)

    if stratum_index is None:
        return predict_stratum(strata[0], torch.arange(row_count, device=device))
    order = stratum_index.argsort()
    by_stratum = zip(strata, order.split(stratum_index.bincount().tolist()), strict=True)
    return torch.cat([predict_stratum(stored, row) for stored, row in by_stratum])[order.argsort()]


@eager_only
def survival_function(
    baseline: Baseline,
    new_log_hz: Tensor,
    new_time: Any,
    new_strata: Any = None,
    given: Any = None,
    eval_time: Any = None,
    relative_time: bool = False,
) -> Tensor:
    """Each subject's probability of no event of any cause by each time, under cause-specific Cox.

    Args:
        baseline: The result of `baseline_cumulative_incidence_function`.
        new_log_hz: Log relative hazards: (n, C), or (n, K, C) with `eval_time`.
        new_time: (T,) times, in any order.
        new_strata: Each subject's stratum. Required if the baseline has several.
        given: A time up to which the subjects are known to be event-free: a number, or one for
            each. The result is then S(t) / S(given), and 1 up to that time.
        eval_time: (K,) strictly increasing times, as in the loss.
        relative_time: Whether `new_time` counts from each subject's `given`, which is then
            required. `eval_time` stays on the baseline's clock.

    Returns:
        (n, T): float64 if `new_log_hz` is, and otherwise float32. It is differentiable.

    Example:
        >>> from survext.loss.competing_risks import baseline_cumulative_incidence_function
        >>> event, time = torch.tensor([1, 2]), torch.tensor([1, 2])
        >>> baseline = baseline_cumulative_incidence_function(torch.zeros(2, 2), event, time)
        >>> survival_function(baseline, torch.tensor([[-1.0, 0.0]]), [2])
        tensor([[0.3061]])
    """
    log_hz, grid = _validate_new_log_hz(new_log_hz, eval_time)

    def compute_factor(index: int) -> Tensor:
        cox_baseline = _convert_to_cox_baseline(baseline, log_hz.shape[-1], lambda x: x[:, index])
        return survival_function_cox(
            cox_baseline, log_hz[..., index], new_time, new_strata, given, grid, relative_time
        )

    survival = compute_factor(0)
    for index in range(1, log_hz.shape[-1]):
        survival = survival * compute_factor(index)
    return survival


def _merge_strata(strata: list[_Jumps]) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """Returns the E event times of all strata, and a map from (rows, E) strata to their jumps."""
    event_time, column = torch.cat([jumps.time for jumps in strata]).unique(return_inverse=True)
    sizes = column.new_tensor([len(jumps.time) for jumps in strata])
    # A table of all strata and times would be mostly empty, so its entries are found by search.
    keys = pad(torch.repeat_interleave(sizes) * len(event_time) + column, (0, 1), value=2**62)
    log_jump = pad(torch.cat([jumps.log_jump for jumps in strata], 1), (0, 1))
    columns = torch.arange(len(event_time), device=column.device)

    def get_log_jumps(stratum_index: Tensor) -> Tensor:
        key = stratum_index * len(event_time) + columns
        position = torch.searchsorted(keys, key)
        return log_jump[:, position].where(keys[position] == key, -torch.inf)

    return event_time, get_log_jumps


@eager_only
def path_cumulative_incidence(
    baseline: Baseline,
    log_hz: Tensor,
    id: Any,
    start: Any,
    stop: Any,
    new_time: Any,
    strata: Any = None,
    given: Any = None,
    relative_time: bool = False,
) -> Tensor:
    """Each subject's cumulative incidences along its own (start, stop] rows.

    The rows are read as by `path_survival`: no hazard accrues before a subject's first row or in a
    gap, and the last row also applies after its stop. One minus the sum over the causes is the
    event-free survival along the path.

    Args:
        baseline: The result of `baseline_cumulative_incidence_function`.
        log_hz: (n, C): each row's log relative hazards.
        id: Each row's subject: numbers or strings.
        start: When each row begins.
        stop: When it ends.
        new_time: (T,) times, in any order.
        strata: Each row's stratum. Required if the baseline has several.
        given: A time up to which the subjects are known to be event-free: a number, or one for
            each subject in ascending order of `id`. No hazard accrues up to that time.
        relative_time: Whether `new_time` counts from each subject's `given`, which is then
            required.

    Returns:
        (subjects, T, C), with the subjects in ascending order of `id`: float64 if `log_hz` is, and
        otherwise float32. It is differentiable.

    Example:
        >>> from survext.loss.competing_risks import baseline_cumulative_incidence_function
        >>> event, time = torch.tensor([1, 2]), torch.tensor([1, 2])
        >>> baseline = baseline_cumulative_incidence_function(torch.zeros(2, 2), event, time)
        >>> log_hz = torch.tensor([[0.0, 0.0], [0.0, -2.0]])
        >>> path_cumulative_incidence(baseline, log_hz, ["a", "a"], [0, 1], [1, 2], [2])
        tensor([[[0.3935, 0.0768]]])
    """
    log_hz, _ = validate_cause_log_hz("log_hz", log_hz, None, None)
    (row_count, cause_count), device = log_hz.shape, log_hz.device
    subjects = index_subjects(id, device)
    if len(subjects.subject_index) != row_count:
        raise ValueError(f"id has {len(subjects.subject_index)} rows, but log_hz has {row_count}")
    rows = sort_intervals(
        subjects,
        convert_times("start", start, device, row_count),
        convert_times("stop", stop, device, row_count),
    )
    times = _RequestedTimes(new_time, given, relative_time, len(subjects.ids), device)
    hazards = _LogHazards("log_hz", log_hz)
    stratum_index, stored = index_strata(baseline, "strata", strata, row_count, device)
    by_stratum = [_load_jumps(each, cause_count, times.latest) for each in stored]
    event_time, get_log_jumps = _merge_strata(by_stratum)

    # A row applies to the event times from `first_column` until `end_column`.
    event_count, first_column = len(event_time), searchsorted_times(rows.start, event_time)
    if times.given is not None:
        past_count = searchsorted_times(times.given, event_time).expand(len(subjects.ids))
        first_column = first_column.maximum(past_count[rows.subject_index])
    end_column = searchsorted_times(rows.stop, event_time).masked_fill_(rows.is_last, event_count)
    row_offsets = pad(rows.is_last.nonzero()[:, 0] + 1, (1, 0)).tolist()
    columns = torch.arange(event_count, device=device)

    def compute_subjects(block: slice) -> Tensor:
        block_rows = slice(row_offsets[block.start], row_offsets[block.stop])
        active_row = block_rows.start + find_active_rows(
            rows.subject_index[block_rows] - block.start,
            first_column[block_rows],
            block.stop - block.start,
            event_count,
        )
        row = rows.row[active_row]
        if stratum_index is None:
            log_jump = by_stratum[0].log_jump[:, None]
        else:
            log_jump = get_log_jumps(stratum_index[row])
        applies = (first_column[active_row] <= columns) & (columns < end_column[active_row])
        column = searchsorted_times(times.select_rows(block), event_time)
        return hazards.integrate(row, log_jump.where(applies, -torch.inf), column)

    width = cause_count * max(event_count, len(times.latest))
    return compute_in_blocks(compute_subjects, len(row_offsets) - 1, width, log_hz)


@eager_only
def fine_gray_incidence_function(
    baseline: Baseline, new_log_hz: Tensor, new_time: Any, new_strata: Any = None
) -> Tensor:
    """Each subject's probability of an event of the model's cause by each time, under Fine-Gray.

    Args:
        baseline: The result of `baseline_fine_gray_function`.
        new_log_hz: (n,) or (n, 1). Log relative subdistribution hazards.
        new_time: (T,) times, in any order.
        new_strata: Each subject's stratum. Required if the baseline has several.

    Returns:
        (n, T): float64 if `new_log_hz` is, and otherwise float32. It is differentiable.

    Example:
        >>> from survext.loss.competing_risks import baseline_fine_gray_function
        >>> event, time = torch.tensor([2, 1]), torch.tensor([1, 2])
        >>> baseline = baseline_fine_gray_function(torch.zeros(2), event, time)
        >>> fine_gray_incidence_function(baseline, torch.tensor([-1.0]), [1, 2])
        tensor([[0.0000, 0.1680]])
    """
    log_hz = validate_fine_gray_log_hz("new_log_hz", new_log_hz, None)[:, None]
    row_count, device = len(log_hz), log_hz.device
    times = convert_times("new_time", new_time, device)
    cox_baseline = _convert_to_cox_baseline(baseline, None, lambda log_hazard: log_hazard)
    lookup = BaselineLookup(cox_baseline, "new_strata", new_strata, row_count, device)
    at_time = lookup.tabulate(times)
    has_hazard = (at_time != 0).any(1, keepdim=True)
    log_hz = replace_unused_nan(
        "new_log_hz", log_hz, lambda rows: lookup.select_rows(has_hazard, rows)
    )

    def compute_rows(rows: slice) -> Tensor:
        relative_hazard = lookup.compute_relative_hazard(log_hz[rows], rows)
        return (-relative_hazard * lookup.select_rows(at_time, rows)).expm1().neg()

    return compute_in_blocks(compute_rows, row_count, len(times), log_hz)
