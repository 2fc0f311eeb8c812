"""The cause-specific Cox loss and the Fine-Gray loss in plain PyTorch."""

import torch
from torch import Tensor

from survext._common.conversion import ArrayLike
from survext._common.outcomes import Outcomes
from survext._common.retention import compute_retention
from survext._validation.competing_risks import (
    check_cause_labels,
    check_cause_values,
    check_fine_gray_values,
    select_cause,
    validate_cause,
    validate_cause_log_hz,
    validate_competing_options,
    validate_fine_gray_log_hz,
)
from survext._validation.outcomes import validate_outcomes
from survext._validation.policy import should_raise_on_invalid
from survext.reference import cox
from survext.reference._reduction import compute_reduced_loss

__all__ = ["neg_fine_gray_log_likelihood", "neg_partial_log_likelihood"]


def compute_cause_specific_loss(
    log_hz: Tensor,
    eval_time: Tensor | None,
    outcomes: Outcomes,
    efron: bool,
    reduction: str,
    check: bool,
) -> Tensor:
    """Returns the loss of validated arguments that are on one device."""

    def compute_terms_and_divisor() -> tuple[Tensor, Tensor]:
        if check:
            check_cause_values(log_hz, eval_time, outcomes)
        else:
            check_cause_labels(outcomes, log_hz.shape[-1], eval_time)
        by_cause = [
            cox.compute_terms(values, eval_time, select_cause(outcomes, index + 1, None), efron)
            for index, values in enumerate(log_hz.unbind(-1))
        ]
        terms = torch.stack([each.terms for each in by_cause]).sum(0)
        return terms, torch.stack([each.event_weight for each in by_cause]).sum()

    return compute_reduced_loss(log_hz, compute_terms_and_divisor, reduction, check)


def compute_fine_gray_loss(
    log_hz: Tensor, outcomes: Outcomes, cause: int, efron: bool, reduction: str, check: bool
) -> Tensor:
    """Returns the loss of validated arguments that are on one device."""

    def compute_terms_and_divisor() -> tuple[Tensor, Tensor]:
        if check:
            check_fine_gray_values(log_hz, outcomes, cause)
        else:
            check_cause_labels(outcomes, None)
        retention = compute_retention(outcomes, cause)
        result = cox.compute_terms(
            log_hz, None, select_cause(outcomes, cause, None), efron, retention
        )
        return result.terms, result.event_weight

    return compute_reduced_loss(log_hz, compute_terms_and_divisor, reduction, check)


def compute_fine_gray_log_jumps(
    log_hz: Tensor, outcomes: Outcomes, cause: int, efron: bool
) -> Tensor:
    """Returns (n,): the log of the subdistribution hazard's jump at each row's event, or -inf."""
    cause_outcomes = select_cause(outcomes, cause, None)
    retention = compute_retention(outcomes, cause)
    return cox.compute_log_jumps(log_hz, None, cause_outcomes, efron, retention)


def neg_partial_log_likelihood(
    log_hz: Tensor,
    event: ArrayLike,
    time: ArrayLike,
    ties_method: str = "efron",
    reduction: str = "mean",
    strata: ArrayLike | None = None,
    checks: bool | None = None,
    start: ArrayLike | None = None,
    weight: ArrayLike | None = None,
    eval_time: ArrayLike | None = None,
) -> Tensor:
    """`survext.loss.competing_risks.neg_partial_log_likelihood`, without a kernel.

    Args:
        log_hz, event, time, ties_method, reduction: As in that function.
        strata, checks, start, weight, eval_time: As in that function.

    Returns:
        The same loss, up to rounding.

    Example:
        >>> event, time = torch.tensor([1, 2, 0]), torch.tensor([1, 2, 3])
        >>> neg_partial_log_likelihood(torch.zeros(3, 2), event, time)
        tensor(0.8959)
    """
    outcomes = validate_outcomes(event, time, start, strata, weight).to(log_hz.device)
    log_hz, eval_time = validate_cause_log_hz("log_hz", log_hz, eval_time, len(outcomes.event))
    efron, reduction = validate_competing_options(ties_method, reduction)
    eval_time = None if eval_time is None else eval_time.to(log_hz.device)
    check = should_raise_on_invalid(checks, log_hz.is_cpu)
    return compute_cause_specific_loss(log_hz, eval_time, outcomes, efron, reduction, check)


def neg_fine_gray_log_likelihood(
    log_hz: Tensor,
    event: ArrayLike,
    time: ArrayLike,
    cause: int = 1,
    ties_method: str = "efron",
    reduction: str = "mean",
    strata: ArrayLike | None = None,
    checks: bool | None = None,
    start: ArrayLike | None = None,
) -> Tensor:
    """`survext.loss.competing_risks.neg_fine_gray_log_likelihood`, without a kernel.

    Args:
        log_hz, event, time, cause, ties_method, reduction: As in that function.
        strata, checks, start: As in that function.

    Returns:
        The same loss, up to rounding.

    Example:
        >>> event, time = torch.tensor([2, 1, 0]), torch.tensor([1, 2, 3])
        >>> neg_fine_gray_log_likelihood(torch.zeros(3), event, time)
        tensor(1.0986)
    """
    outcomes = validate_outcomes(event, time, start, strata).to(log_hz.device)
    log_hz = validate_fine_gray_log_hz("log_hz", log_hz, len(outcomes.event))
    efron, reduction = validate_competing_options(ties_method, reduction)
    check = should_raise_on_invalid(checks, log_hz.is_cpu)
    return compute_fine_gray_loss(
        log_hz, outcomes, validate_cause(cause, outcomes.event), efron, reduction, check
    )
