"""Survival and cumulative incidence under hazards that are constant between cuts."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from survext._common.blocks import get_rows_per_block
from survext._common.column_weights import (
    compute_exposures,
    expand_to_items,
    flatten_outcomes,
    unflatten_outcomes,
)
from survext._common.dtypes import get_result_dtype
from survext._common.search import searchsorted
from survext._common.time_dtypes import promote_to_64_bits
from survext._common.trapezoid import compute_duration
from survext._validation.columns import convert_column
from survext._validation.curves import convert_given, replace_unused_nan, validate_relative_time
from survext._validation.policy import should_raise_on_invalid
from survext._validation.step_hazards import (
    find_invalid_cuts,
    validate_cuts,
    validate_has_causes,
    validate_interval_matrix,
)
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
    select_rows,
)
from survext.ops.curves import try_compute_survival


class _CurveArguments:
    """The validated arguments of a curve, and the time at risk that they give each interval.

    An `entry` is a vector of conditioning times: one for each row, or one that all rows share.
    """

    def __init__(
        self,
        new_log_hz: Tensor,
        new_time: Any,
        cuts: Tensor,
        checks: bool | None,
        given: Any,
        relative_time: bool,
    ) -> None:
        validate_relative_time(relative_time, given)
        log_hz = validate_interval_matrix("new_log_hz", new_log_hz)
        device = log_hz.device
        cuts = validate_cuts(cuts, "new_log_hz", log_hz).to(device)
        times = convert_column("new_time", new_time, device)
        entry = (
            times.new_zeros(1) if given is None else convert_given(given, log_hz.shape[0], device)
        )
        self._violations = [
            find_invalid_cuts(cuts),
            find_negative_or_non_finite("new_time", times),
            Violation(~entry.isfinite(), "given", entry, FINITE),
        ]
        self._check = should_raise_on_invalid(checks, log_hz.is_cpu)
        if self._check:
            raise_if_invalid(self._violations)
        self._cuts, self.times, self.entry = promote_to_64_bits(cuts, times, entry)
        self._last_time, self._is_relative = pad(self.times, (1, 0)).max(), bool(relative_time)
        self._log_hz = log_hz

    def try_survival_kernel(self) -> Tensor | None:
        times = self._cuts[None], self.entry, self.times
        options = self._is_relative, self._check, self._violations
        return try_compute_survival("piecewise", self._log_hz, *times, *options)

    def mask_unused_columns(self) -> Tensor:
        """Returns `new_log_hz` with no NaN in the intervals that the curves do not need."""
        log_hz = self._log_hz

        def get_used_mask(rows: slice) -> Tensor:
            is_used = self.compute_whole_exposures(select_rows(self.entry, rows)) > 0
            return is_used if log_hz.ndim == 2 else is_used[:, :, None]

        if self._check:
            return replace_unused_nan("new_log_hz", log_hz, get_used_mask)
        return log_hz.where(get_used_mask(slice(None)), -torch.inf)

    def compute_whole_exposures(self, entry: Tensor) -> Tensor:
        """Returns (rows, K): the time in each interval between `entry` and the last time."""
        end = entry + self._last_time if self._is_relative else self._last_time.expand_as(entry)
        return compute_exposures(self._cuts, entry, end, torch.float64)

    def compute_final_exposures(self, entry: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each time's interval, and the time after `entry` in that interval, up to it.

        The first is (times,), or (rows, times) for relative times. The second is (rows, times).
        """
        times = entry[:, None] + self.times if self._is_relative else self.times
        column = searchsorted(self._cuts, times)
        begin = entry[:, None].maximum(pad(self._cuts, (1, 0))[column])
        return column, compute_duration(begin, times, torch.float64).clamp_min(0)

    def propagate_violations(self, result: Tensor) -> Tensor:
        """Makes `result` NaN if a value is invalid and was not checked."""
        return result if self._check else result * compute_nan_factor(self._violations, result)


def _sum_earlier_intervals(values: Tensor) -> Tensor:
    """The exclusive cumulative sum along dimension 1."""
    return torch.cat([torch.zeros_like(values[:, :1]), values[:, :-1].cumsum(1)], 1)


def _select_intervals(values: Tensor, column: Tensor) -> Tensor:
    """Indexes dimension 1 of (rows, K) or (rows, K, C) by (times,), (1, times) or (rows, times)."""
    if column.ndim == 1:
        return values[:, column]
    index = column if values.ndim == 2 else column[:, :, None]
    return values.gather(1, index.expand(values.shape[0], -1, *values.shape[2:]))


def survival_function(
    new_log_hz: Tensor,
    new_time: Any,
    cuts: Tensor,
    checks: bool | None = None,
    given: Any = None,
    relative_time: bool = False,
) -> Tensor:
    """Each subject's probability of surviving past each time, under `neg_log_likelihood`'s hazard.

    Args:
        new_log_hz: (n, K) log hazards, or (n, K, T) for T outcomes. Those of the intervals that the
            curves do not need may be NaN.
        new_time: A vector of times, in any order.
        cuts: (K - 1,) times between the intervals, as in `neg_log_likelihood`.
        checks: On an invalid value, True raises ValueError, and False gives NaN. None is True on
            the CPU, and False on CUDA and under `torch.compile`.
        given: A time that the subjects are known to have survived: a number, or one for each.
            The result is then S(t) / S(given), and 1 up to that time.
        relative_time: Whether `new_time` counts from each subject's `given`, which is then
            required. The result is S(given + t) / S(given).

    Returns:
        (n, times), or (n, times, T): float64 if `new_log_hz` is, and otherwise float32. It is
        differentiable.

    Example:
        >>> survival_function(torch.tensor([[1.0, 2.0]]).log(), [0.5, 1.5], torch.tensor([1.0]))
        tensor([[0.6065, 0.1353]])
    """
    curve = _CurveArguments(new_log_hz, new_time, cuts, checks, given, relative_time)
    survival = curve.try_survival_kernel()
    if survival is not None:
        return survival
    masked_log_hz = curve.mask_unused_columns()
    log_hz, entry, time_count = flatten_outcomes(masked_log_hz), curve.entry, len(curve.times)

    def make_integrator(entry: Tensor) -> Callable[[Tensor], Tensor]:
        whole = curve.compute_whole_exposures(entry)
        column, final = curve.compute_final_exposures(entry)

        def integrate(hazard: Tensor) -> Tensor:
            earlier = _select_intervals(_sum_earlier_intervals(hazard * whole), column)
            final_hazard = _select_intervals(hazard, column)
            if torch.compiler.is_exporting():  # As in the kernel, NaN for a duration of 0 is 0.
                final_hazard = final_hazard.masked_fill(final == 0, 0)
            return torch.addcmul(earlier, final_hazard, final)

        return integrate

    integrate_shared = None
    if entry.shape[0] == 1:
        integrate_shared = convert_to_matrix_product(make_integrator(entry), log_hz, time_count)
    else:
        entry = expand_to_items(entry, masked_log_hz)

    def compute_cumulative_hazard(rows: slice) -> Tensor:
        integrate = make_integrator(entry[rows]) if integrate_shared is None else integrate_shared
        return integrate(compute_hazard(log_hz[rows].to(get_result_dtype(log_hz))).double())

    shape, width = (log_hz.shape[0], time_count), log_hz.shape[1] + time_count
    survival = compute_survival(compute_cumulative_hazard, shape, width, log_hz)
    return curve.propagate_violations(unflatten_outcomes(survival, masked_log_hz).contiguous())


def piecewise_incidence_function(
    new_log_hz: Tensor,
    new_time: Any,
    cuts: Tensor,
    checks: bool | None = None,
    given: Any = None,
    relative_time: bool = False,
) -> Tensor:
    """Each subject's probability of each cause by each time, under piecewise-constant hazards.

    The incidences and the event-free survival add up to 1. That survival is
    `piecewise.survival_function(new_log_hz.logsumexp(2), new_time, cuts)`.

    Args:
        new_log_hz: (n, K, C) log hazards, as in `neg_piecewise_log_likelihood`. Those of the
            intervals that the curves do not need may be NaN.
        new_time: A vector of times, in any order.
        cuts: (K - 1,) times between the intervals.
        checks: On an invalid value, True raises ValueError, and False gives NaN. None is True on
            the CPU, and False on CUDA and under `torch.compile`.
        given: A time at which the subjects are known to be event-free: a number, or one for each.
            The result is conditional on that, and 0 up to that time.
        relative_time: Whether `new_time` counts from each subject's `given`, which is then
            required.

    Returns:
        (n, times, C): float64 if `new_log_hz` is, and otherwise float32. It is differentiable.

    Example:
        >>> log_hz = torch.tensor([[[1.0, 3.0], [1.0, 3.0]]]).log()
        >>> piecewise_incidence_function(log_hz, [100], torch.tensor([1.0]))
        tensor([[[0.2500, 0.7500]]])
    """
    curve = _CurveArguments(new_log_hz, new_time, cuts, checks, given, relative_time)
    masked_log_hz = curve.mask_unused_columns()
    validate_has_causes("new_log_hz", masked_log_hz)
    time_count, dtype = len(curve.times), get_result_dtype(masked_log_hz)

    def compute_incidence(rows: slice) -> Tensor:
        # The clamp keeps the causes' fractions defined where hazards are 0 or infinite.
        log_hz, entry = (
            masked_log_hz[rows].double().clamp(-1e30, 1e30),
            select_rows(curve.entry, rows),
        )
        fraction, total_hazard = log_hz.softmax(2), compute_hazard(log_hz.logsumexp(2))
        whole = total_hazard * curve.compute_whole_exposures(entry)
        column, final_exposure = curve.compute_final_exposures(entry)
        final = _select_intervals(total_hazard, column) * final_exposure
        # The incidence that each interval would add if it had no end.
        limit = _sum_earlier_intervals(whole).neg().exp()[:, :, None] * fraction
        earlier = _sum_earlier_intervals(limit * -whole.neg().expm1()[:, :, None])
        partial = _select_intervals(limit, column) * final.neg().expm1()[:, :, None]
        return (_select_intervals(earlier, column) - partial).to(dtype)

    row_count, column_count, cause_count = masked_log_hz.shape
    block_size = get_rows_per_block(masked_log_hz, (column_count + time_count) * cause_count)
    if masked_log_hz.requires_grad or torch.compiler.is_compiling() or row_count <= block_size:
        return curve.propagate_violations(compute_incidence(slice(None)))
    incidence = masked_log_hz.new_empty((row_count, time_count, cause_count), dtype=dtype)
    for first_row in range(0, row_count, block_size):
        rows = slice(first_row, first_row + block_size)
        incidence[rows] = compute_incidence(rows)
    return curve.propagate_violations(incidence)
