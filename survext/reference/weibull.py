"""The Weibull loss in plain PyTorch. survext/loss/weibull.py defines its parameters."""

import torch
from torch import Tensor

from survext._common.conversion import ArrayLike
from survext._common.dtypes import get_working_dtype
from survext._common.interval_censoring import compute_interval_term, split_censoring_intervals
from survext._common.loss_inputs import WeibullInputs
from survext._common.outcomes import Outcomes, get_active_rows, get_outcomes, get_start_or_zeros
from survext._common.time_dtypes import promote_time_dtypes
from survext._validation.weibull import (
    check_weibull_values,
    move_weibull_labels,
    validate_weibull_inputs,
)
from survext.reference._reduction import compute_reduced_loss


def _compute_log_entry_ratio(start: Tensor, time: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns log(start / time), accurate when they are close, and -1e18 in place of -inf."""
    start, time = promote_time_dtypes(start.clamp_min(0), time)
    duration, start, time = (each.to(dtype) for each in (time - start, start, time))
    log_ratio = torch.where(duration < start, (-duration / time).log1p(), (start / time).log())
    return log_ratio.clamp(-1e18, 0).nan_to_num()


def _compute_logs(log_params: Tensor, outcomes: Outcomes) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the mask of rows with exposure, log(H(time) - H(start)) in those, and log h(time).

    Both values and their derivatives are finite in every other row.
    """
    is_active, dtype = get_active_rows(outcomes), log_params.dtype
    has_exposure = is_active[:, 0] & (outcomes.time > 0)
    time = torch.where(has_exposure, outcomes.time, 1)
    start = torch.where(has_exposure, get_start_or_zeros(outcomes), 0)
    log_scale, *log_shapes = torch.where(is_active, log_params, 0).unbind(1)
    log_shape = log_shapes[0] if log_shapes else torch.zeros_like(log_scale)
    shape, log_time = log_shape.exp(), time.to(dtype).log()
    log_cumulative_hazard = shape * (log_time - log_scale)
    share = -(shape * _compute_log_entry_ratio(start, time, dtype)).expm1()
    log_hz = log_shape - log_time + log_cumulative_hazard
    return has_exposure, log_cumulative_hazard + share.log(), log_hz


def _compute_terms_and_divisor(inputs: WeibullInputs) -> tuple[Tensor, Tensor]:
    check_weibull_values(inputs)
    outcomes = get_outcomes(inputs)
    log_params = inputs.log_hz.to(get_working_dtype(inputs.log_hz))
    terms = log_params.new_zeros(len(log_params))
    if inputs.time_upper is not None:
        outcomes, intervals = split_censoring_intervals(outcomes, inputs.time_upper)
        has_interval, log_integral, _ = _compute_logs(log_params, intervals)
        terms = torch.where(has_interval, compute_interval_term(log_integral), 0)
    has_exposure, log_integral, log_hz = _compute_logs(log_params, outcomes)
    is_event = get_active_rows(outcomes)[:, 0] & (outcomes.event == 1)
    terms = terms + log_integral.where(has_exposure, -torch.inf).exp() - log_hz.where(is_event, 0)
    weight = torch.ones_like(terms) if outcomes.weight is None else outcomes.weight.to(terms.dtype)
    return terms * weight, weight.sum()


def compute_loss(inputs: WeibullInputs, check: bool) -> Tensor:
    """Returns the loss of validated `inputs` on one device."""
    return compute_reduced_loss(
        inputs.log_hz, lambda: _compute_terms_and_divisor(inputs), inputs.reduction, check
    )


def neg_log_likelihood_weibull(
    log_params: Tensor,
    event: ArrayLike,
    time: ArrayLike,
    reduction: str = "mean",
    checks: bool | None = None,
    start: ArrayLike | None = None,
    weight: ArrayLike | None = None,
    time_upper: ArrayLike | None = None,
) -> Tensor:
    """`survext.neg_log_likelihood_weibull`, without a kernel.

    Args:
        log_params, event, time: The data, as in that function.
        reduction, checks, start, weight, time_upper: Its options.

    Returns:
        The loss: float64 if `log_params` is, and otherwise float32.

    Example:
        >>> neg_log_likelihood_weibull(torch.zeros(1, 2), torch.tensor([0]), torch.tensor([1.5]))
        tensor(1.5000)
    """
    inputs = WeibullInputs(log_params, event, time, start, None, weight, time_upper, reduction)
    inputs, checks = move_weibull_labels(validate_weibull_inputs(inputs), checks)
    return compute_loss(inputs, bool(checks))
