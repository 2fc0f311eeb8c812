"""The full likelihoods in plain PyTorch. docs/mathematics.md has the formulas."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from survext._common.column_weights import (
    ColumnWeights,
    compute_column_weights,
    expand_to_items,
    flatten_outcomes,
)
from survext._common.conversion import ArrayLike
from survext._common.dtypes import get_working_dtype
from survext._common.interval_censoring import compute_interval_term
from survext._common.loss_inputs import LikelihoodInputs, make_likelihood_inputs
from survext._validation.likelihood import (
    check_likelihood_labels,
    check_likelihood_log_hz,
    move_likelihood_labels,
    validate_likelihood_inputs,
)
from survext._validation.policy import should_raise_on_invalid
from survext.reference._reduction import compute_reduced_loss, get_log_zero


def _compute_log_weighted_sum(log_hz: Tensor, weights: Tensor) -> Tensor:
    """Returns log(sum of weights * exp(log_hz)) for each row. A weight of 0 discards NaN."""
    log_zero = get_log_zero(log_hz.dtype)
    is_used = (log_hz != -torch.inf) & (weights > 0)
    log_sum = torch.where(is_used, log_hz + weights.log(), log_zero).logsumexp(1)
    return torch.where(log_sum < log_zero / 2, -torch.inf, log_sum)


def _compute_continuous_terms(log_hz: Tensor, weights: ColumnWeights) -> Tensor:
    is_used = (log_hz != -torch.inf) & (weights.integral > 0)
    hazard = torch.where(is_used, log_hz, get_log_zero(log_hz.dtype)).exp()
    event_log_hz = _compute_log_weighted_sum(log_hz, weights.event)
    terms = (weights.integral * hazard).sum(1) - torch.where(weights.event.any(1), event_log_hz, 0)
    if weights.censoring_interval is None:
        return terms
    log_integral = _compute_log_weighted_sum(log_hz, weights.censoring_interval)
    has_interval = weights.censoring_interval.any(1)
    return terms + torch.where(has_interval, compute_interval_term(log_integral), 0)


def _compute_discrete_terms(logits: Tensor, weights: ColumnWeights) -> Tensor:
    signed_logits = torch.where(weights.event > 0, logits, -logits)
    return -logsigmoid(torch.where(weights.integral > 0, signed_logits, torch.inf)).sum(1)


def _compute_terms_and_divisor(inputs: LikelihoodInputs) -> tuple[Tensor, Tensor]:
    """Returns one term for each item, and what "mean" divides their sum by."""
    dtype = get_working_dtype(inputs.log_hz)
    log_hz = flatten_outcomes(inputs.log_hz).to(dtype)
    is_discrete = inputs.model == "discrete"
    compute_terms = _compute_discrete_terms if is_discrete else _compute_continuous_terms
    terms = compute_terms(log_hz, compute_column_weights(inputs, dtype))
    weight = (
        log_hz.new_ones(len(inputs.log_hz)) if inputs.weight is None else inputs.weight.to(dtype)
    )
    if weight.ndim == 2 and inputs.reduction == "mean":  # Each outcome has its own divisor.
        total_weight = weight.sum(0)
        weight = weight / torch.where(total_weight > 0, total_weight, 1)
        return weight.flatten() * terms, log_hz.new_full((), weight.shape[1])
    item_weight = expand_to_items(weight, inputs.log_hz)
    return item_weight * terms, (weight if inputs.has_cause_codes else item_weight).sum()


def get_loss_shape(inputs: LikelihoodInputs) -> tuple[int, ...]:
    shape = inputs.log_hz.shape
    return (shape[0], *shape[2:]) if inputs.reduction == "none" else ()


def compute_loss(inputs: LikelihoodInputs, check: bool) -> Tensor:
    """Returns the loss of validated `inputs` that are on one device."""

    def compute_terms_and_divisor() -> tuple[Tensor, Tensor]:
        check_likelihood_labels(inputs)
        if check:
            check_likelihood_log_hz(inputs)
        return _compute_terms_and_divisor(inputs)

    log_hz = flatten_outcomes(inputs.log_hz)
    loss = compute_reduced_loss(log_hz, compute_terms_and_divisor, inputs.reduction, check)
    return loss if inputs.log_hz.ndim == 2 else loss.reshape(get_loss_shape(inputs))


def _validate_and_compute(inputs: LikelihoodInputs, checks: bool | None) -> Tensor:
    inputs, _ = move_likelihood_labels(validate_likelihood_inputs(inputs), checks=False)
    return compute_loss(inputs, should_raise_on_invalid(checks, inputs.log_hz.is_cpu))


def neg_log_likelihood(
    log_hz: Tensor,
    event: ArrayLike,
    time: ArrayLike,
    eval_time: ArrayLike,
    reduction: str = "mean",
    checks: bool | None = None,
    start: ArrayLike | None = None,
    weight: ArrayLike | None = None,
    time_upper: ArrayLike | None = None,
) -> Tensor:
    """`survext.loss.survival.neg_log_likelihood`, without a kernel.

    Args:
        log_hz, event, time, eval_time: The data, as in that function.
        reduction, checks, start, weight, time_upper: Its options.

    Returns:
        The loss: float64 if `log_hz` is, and otherwise float32.

    Example:
        >>> event, time, eval_time = torch.tensor([1]), torch.tensor([1.5]), torch.tensor([0, 2])
        >>> neg_log_likelihood(torch.zeros(1, 2), event, time, eval_time)
        tensor(1.5000)
    """
    inputs = make_likelihood_inputs(
        "flexible",
        log_hz,
        event,
        time,
        reduction,
        grid=eval_time,
        start=start,
        weight=weight,
        time_upper=time_upper,
    )
    return _validate_and_compute(inputs, checks)


def neg_piecewise_log_likelihood(
    log_hz: Tensor,
    event: ArrayLike,
    time: ArrayLike,
    cuts: ArrayLike,
    reduction: str = "mean",
    checks: bool | None = None,
    start: ArrayLike | None = None,
    weight: ArrayLike | None = None,
    time_upper: ArrayLike | None = None,
) -> Tensor:
    """`survext.loss.piecewise.neg_log_likelihood`, without a kernel.

    Args:
        log_hz, event, time, cuts: The data, as in that function.
        reduction, checks, start, weight, time_upper: Its options.

    Returns:
        The loss: float64 if `log_hz` is, and otherwise float32.

    Example:
        >>> event, time, cuts = torch.tensor([1]), torch.tensor([1.5]), torch.tensor([1])
        >>> neg_piecewise_log_likelihood(torch.zeros(1, 2), event, time, cuts)
        tensor(1.5000)
    """
    inputs = make_likelihood_inputs(
        "piecewise",
        log_hz,
        event,
        time,
        reduction,
        grid=cuts,
        start=start,
        weight=weight,
        time_upper=time_upper,
    )
    return _validate_and_compute(inputs, checks)


def neg_competing_piecewise_log_likelihood(
    log_hz: Tensor,
    event: ArrayLike,
    time: ArrayLike,
    cuts: ArrayLike,
    reduction: str = "mean",
    checks: bool | None = None,
    start: ArrayLike | None = None,
    weight: ArrayLike | None = None,
) -> Tensor:
    """`survext.loss.competing_risks.neg_piecewise_log_likelihood`, without a kernel.

    Args:
        log_hz, event, time, cuts: The data, as in that function.
        reduction, checks, start, weight: Its options.

    Returns:
        The loss: float64 if `log_hz` is, and otherwise float32.

    Example:
        >>> event, time, cuts = torch.tensor([2]), torch.tensor([1.5]), torch.tensor([1])
        >>> neg_competing_piecewise_log_likelihood(torch.zeros(1, 2, 2), event, time, cuts)
        tensor(3.)
    """
    inputs = make_likelihood_inputs(
        "piecewise",
        log_hz,
        event,
        time,
        reduction,
        grid=cuts,
        start=start,
        weight=weight,
        has_cause_codes=True,
    )
    return _validate_and_compute(inputs, checks)


def neg_discrete_log_likelihood(
    logits: Tensor,
    event: ArrayLike,
    interval: ArrayLike,
    reduction: str = "mean",
    checks: bool | None = None,
    first_interval: ArrayLike | None = None,
    weight: ArrayLike | None = None,
) -> Tensor:
    """`survext.loss.discrete.neg_log_likelihood`, without a kernel.

    Args:
        logits, event, interval: The data, as in that function.
        reduction, checks, first_interval, weight: Its options.

    Returns:
        The loss: float64 if `logits` is, and otherwise float32.

    Example:
        >>> event, interval = torch.tensor([1]), torch.tensor([1])
        >>> neg_discrete_log_likelihood(torch.zeros(1, 3), event, interval)
        tensor(1.3863)
    """
    inputs = make_likelihood_inputs(
        "discrete", logits, event, interval, reduction, start=first_interval, weight=weight
    )
    return _validate_and_compute(inputs, checks)
