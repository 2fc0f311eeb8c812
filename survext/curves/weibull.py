"""Hazards and survival curves of the Weibull model. survext/loss/weibull.py has its parameters."""

from typing import Any

import torch
from torch import Tensor

from survext._common.conversion import to_tensor
from survext._common.dtypes import get_result_dtype
from survext._common.torch_internals import is_eager
from survext._validation.arguments import validate_row_count
from survext._validation.columns import convert_column
from survext._validation.curves import convert_given, validate_relative_time
from survext._validation.policy import should_raise_on_invalid
from survext._validation.violations import (
    Violation,
    fill_nan,
    find_negative_or_non_finite,
    raise_if_invalid,
)
from survext._validation.weibull import validate_weibull_params
from survext.curves._evaluation import compute_hazard, compute_survival, select_rows
from survext.ops._library import define_for_torchscript


def compute_log_time(time: Tensor, dtype: torch.dtype) -> Tensor:
    """Takes the logarithm before casting to `dtype`, which might not hold the time itself."""
    return time.to(torch.promote_types(time.dtype, dtype)).log().to(dtype)


def _convert_new_time(new_time: Tensor, log_params: Tensor) -> Tensor:
    """Returns shape () or (T,). A negative time raises on the CPU, and otherwise gives NaN."""
    times = to_tensor("new_time", new_time)
    flat = convert_column("new_time", times.detach(), times.device)
    if should_raise_on_invalid(None, times.is_cpu):
        raise_if_invalid([Violation(~(flat >= 0), "new_time", flat, "0 or more")])
    return (times.flatten() if times.ndim else times).to(log_params.device)


def log_hazard(
    new_log_params: Tensor,
    new_time: Tensor,
    respective_times: bool = False,
    clamp_value: float = 1e10,
) -> Tensor:
    """The log hazard of each subject at each time.

    Args:
        new_log_params: (n, 2) log scales and log shapes, or (n,) or (n, 1) log scales of the
            exponential model, as in `neg_log_likelihood_weibull`.
        new_time: (T,) times, or a single one.
        respective_times: Whether `new_time` has one time for each subject.
        clamp_value: The result is clamped to [-clamp_value, clamp_value]. Without that, it could be
            infinite at time 0.

    Returns:
        (n, T), or (n,) for a single time or `respective_times`.

    Example:
        >>> log_hazard(torch.tensor([[1.0, 0.0]]), torch.tensor([0, 5]))
        tensor([[-1., -1.]])
    """
    if torch.jit.is_scripting():
        return torch.ops.survext.log_hazard(  # type: ignore[no-any-return]
            new_log_params, new_time, respective_times, clamp_value
        )
    else:
        log_params = validate_weibull_params("new_log_params", new_log_params)
        times, dtype = _convert_new_time(new_time, log_params), get_result_dtype(log_params)
        if respective_times and times.ndim:
            validate_row_count("new_time", times, log_params.shape[0])
        elif times.ndim:
            log_params = log_params[:, :, None]
        log_params = log_params.to(dtype)
        log_scale = log_params[:, 0]
        log_shape = log_params[:, 1] if log_params.shape[1] == 2 else torch.zeros_like(log_scale)
        # log h(t) = log_shape - log_scale + (shape - 1) * (log t - log_scale)
        at_zero, slope = times == 0, log_shape.expm1()
        result = (log_shape - log_scale - slope * log_scale).addcmul(
            slope, compute_log_time(torch.where(at_zero, 1, times), dtype)
        )
        if not (times.is_cpu and is_eager()) or at_zero.any():
            limit = torch.where(log_shape == 0, -log_scale, -log_shape.detach().sign() * torch.inf)
            result = torch.where(at_zero, limit, result)
        return result.clamp_(-clamp_value, clamp_value)


def _compute_finite_log(time: Tensor) -> Tensor:
    """A finite number replaces log(0) = -inf, whose product with a gradient of 0 would be NaN."""
    log_zero = time.new_full((), -1e30).pow(7)  # The ONNX exporter rounds a literal to float32.
    return torch.where(time == 0, log_zero, torch.where(time == 0, 1, time).log())


def _convert_entry(given: Any, log_params: Tensor) -> Tensor:
    """Returns (n, 1) or (1, 1). An invalid time raises on the CPU, and otherwise becomes NaN."""
    entry = convert_given(given, log_params.shape[0], log_params.device)
    violation = find_negative_or_non_finite("given", entry)
    if should_raise_on_invalid(None, entry.is_cpu):
        raise_if_invalid([violation])
    return fill_nan(entry.double(), violation.invalid)[:, None]


def survival_function_weibull(
    new_log_params: Tensor, new_time: Tensor, given: Any = None, relative_time: bool = False
) -> Tensor:
    """Each subject's probability of surviving past each time.

    Args:
        new_log_params: (n, 2) log scales and log shapes, or (n,) or (n, 1) log scales of the
            exponential model, as in `neg_log_likelihood_weibull`.
        new_time: (T,) times, or a single one.
        given: A time that the subjects are known to have survived: a number, or one for each.
            The result is then S(t) / S(given), and 1 up to that time.
        relative_time: Whether `new_time` counts from each subject's `given`, which is then
            required. The result is S(given + t) / S(given).

    Returns:
        (n, T), or (n,) for a single time. It is differentiable.

    Example:
        >>> survival_function_weibull(torch.zeros(1, 2), torch.tensor([0, 1]))
        tensor([[1.0000, 0.3679]])
    """
    log_params = validate_weibull_params("new_log_params", new_log_params)
    times = _convert_new_time(new_time, log_params)
    flat = times.flatten().double()
    validate_relative_time(relative_time, given)
    entry = None if given is None else _convert_entry(given, log_params)
    shared_log_time = _compute_finite_log(flat)

    def compute_cumulative_hazard(rows: slice) -> Tensor:
        block, log_time = log_params[rows].double(), shared_log_time

        def multiply_by_shape(values: Tensor) -> Tensor:
            return values if block.shape[1] == 1 else values * compute_hazard(block[:, 1:])

        if entry is not None and relative_time:
            duration = fill_nan(flat, flat < 0)
            log_time = _compute_finite_log(select_rows(entry, rows) + duration)
        hazard = compute_hazard(multiply_by_shape(log_time - block[:, :1]), inplace=True)
        if entry is None:
            return hazard
        # H(t) - H(given) = H(t) * (1 - (given / t) ** shape), which cannot be inf - inf.
        log_ratio = (_compute_finite_log(select_rows(entry, rows)) - log_time).clamp_max(0)
        return hazard * -multiply_by_shape(log_ratio).expm1()

    shape = (log_params.shape[0], len(flat))
    survival = compute_survival(compute_cumulative_hazard, shape, len(flat), log_params, flat)
    return survival if times.ndim else survival[:, 0]


define_for_torchscript("log_hazard", log_hazard)
