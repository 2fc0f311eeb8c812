"""One number from each survival curve: a quantile of the event time, or its restricted mean."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from survext._common.conversion import to_tensor
from survext._common.step_curves import find_step_quantile, integrate_step_curves
from survext._validation.arguments import validate_model_output
from survext._validation.columns import convert_column
from survext._validation.policy import should_raise_on_invalid
from survext._validation.summaries import validate_probability, validate_tau
from survext._validation.violations import (
    Violation,
    compute_nan_factor,
    find_negative_or_non_finite,
    raise_if_invalid,
)


def _summarize_curves(
    summarize: Callable[[Tensor, Tensor], Tensor], survival: Any, time: Any, checks: bool | None
) -> Tensor:
    """Validates the arguments, and calls `summarize` on (n, T) curves with ascending times."""
    survival = validate_model_output("survival", to_tensor("survival", survival))
    time = convert_column("time", time, survival.device)
    if survival.ndim > 2 or not 1 <= survival.shape[-1] == time.shape[0]:
        raise ValueError(
            "survival must have shape (n, T) or (T,), and time (T,), with T >= 1; "
            f"got {tuple(survival.shape)} and {tuple(time.shape)}"
        )
    curves = torch.atleast_2d(survival)
    values, invalid_time = curves.detach(), find_negative_or_non_finite("time", time)
    check = should_raise_on_invalid(checks, curves.is_cpu)
    if check:
        raise_if_invalid([invalid_time])
        if values.numel() and not all(0 <= bound <= 1 for bound in values.aminmax()):
            is_invalid = ~((values >= 0) & (values <= 1))
            raise_if_invalid([Violation(is_invalid, "survival", values, "between 0 and 1")])
    if not check or (time[1:] < time[:-1]).any():
        time, order = time.sort(stable=True)
        curves = curves.index_select(1, order)
    result = summarize(curves, time)
    if not check:
        is_valid = (values.amin(1) >= 0) & (values.amax(1) <= 1)
        result = result.where(is_valid, torch.nan) * compute_nan_factor([invalid_time], result)
    return result if survival.ndim == 2 else result[0]


def compute_survival_quantile(
    survival: Tensor, time: Any, probability: float = 0.5, checks: bool | None = None
) -> Tensor:
    """The time by which each subject has had the event with the given probability.

    That is the first of `time` with `survival <= 1 - probability`. If a curve stays at exactly that
    level and then falls below it, it is the midpoint of the step, as for the median in R's
    `survfit`. The curves are step functions, so the result is only as fine as `time`.

    Args:
        survival: (n, T) survival probabilities, or (T,) for one curve.
        time: (T,): the time of each column, in any order.
        probability: Above 0 and at most 1. The default gives the median.
        checks: On an invalid value, True raises ValueError, and False gives NaN. None is True on
            the CPU, and False on CUDA and under `torch.compile`.

    Returns:
        (n,) in float64, or a scalar for one curve. It is +inf where the level is never reached.

    Example:
        >>> compute_survival_quantile(torch.tensor([[0.8, 0.4], [0.9, 0.7]]), [1, 2])
        tensor([2., inf], dtype=torch.float64)
    """
    probability = validate_probability(probability)
    return _summarize_curves(
        lambda curves, times: find_step_quantile(curves, times, probability), survival, time, checks
    )


def compute_restricted_mean(
    survival: Tensor, time: Any, tau: float, checks: bool | None = None
) -> Tensor:
    """Each subject's expected event-free time up to `tau`: the area under its curve over [0, tau].

    The curves are step functions, as in R's `survfit`: 1 before the first time, and constant from
    each time until the next and after the last. That is exact for a Cox curve at the baseline's
    times. A continuous curve is overestimated by less than the largest gap in `time` up to `tau`.

    Args:
        survival: (n, T) survival probabilities, or (T,) for one curve.
        time: (T,): the time of each column, in any order.
        tau: The upper limit of the integral: finite and not negative.
        checks: On an invalid value, True raises ValueError, and False gives NaN. None is True on
            the CPU, and False on CUDA and under `torch.compile`.

    Returns:
        (n,), or a scalar for one curve: float64 if `survival` is, and otherwise float32. It is
        differentiable.

    Example:
        >>> compute_restricted_mean(torch.tensor([[0.8, 0.4], [0.9, 0.7]]), [1, 2], tau=3)
        tensor([2.2000, 2.6000])
    """
    tau = validate_tau(tau)
    return _summarize_curves(
        lambda curves, times: integrate_step_curves(curves, times, tau), survival, time, checks
    )
