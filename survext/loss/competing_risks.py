"""Competing risks: the cause-specific Cox model, the Fine-Gray model, and their incidences.

`event` is 0 for a censored row, and otherwise its cause, from 1 to C.
"""

import torch
from torch import Tensor

from survext._common.conversion import ArrayLike
from survext._validation.competing_risks import (
    validate_cause,
    validate_cause_log_hz,
    validate_competing_options,
    validate_fine_gray_log_hz,
)
from survext._validation.outcomes import validate_outcomes
from survext.curves.incidence import (
    cumulative_incidence_function,
    fine_gray_incidence_function,
    path_cumulative_incidence,
    survival_function,
)
from survext.curves.incidence_baseline import (
    baseline_cumulative_incidence_function,
    baseline_fine_gray_function,
)
from survext.curves.piecewise import piecewise_incidence_function
from survext.loss._piecewise_causes import neg_piecewise_log_likelihood
from survext.ops import cox_causes, fine_gray
from survext.ops._library import define_for_torchscript

__all__ = [
    "baseline_cumulative_incidence_function",
    "baseline_fine_gray_function",
    "cumulative_incidence_function",
    "fine_gray_incidence_function",
    "neg_fine_gray_log_likelihood",
    "neg_partial_log_likelihood",
    "neg_piecewise_log_likelihood",
    "path_cumulative_incidence",
    "piecewise_incidence_function",
    "survival_function",
]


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
    """The cause-specific Cox loss: the sum of C Cox losses, each with the other causes censored.

    Rows come in any order, and are sorted once. A cause without events adds 0.

    Args:
        log_hz: Log relative hazards. (n, C): column c is that of cause c + 1. (n, K, C): one for
            each point of `eval_time`. Elements outside every risk set are ignored, and may be NaN.
        event: 0 where the row is censored, and otherwise its cause, from 1 to C.
        time: When the row ends. Floats or integers, compared exactly.
        ties_method: "efron" or "breslow". Only events of the same cause are tied.
        reduction: "mean", or its synonym "event_mean", divides the sum by the total weight of the
            events of all causes. Also "sum", and "none" for the n terms.
        strata: Integers, strings or categories. Risk sets are formed within each stratum.
        checks: Whether an invalid value raises ValueError or gives NaN, as in the Cox loss. A code
            above C, a negative code and a fractional code are invalid.
        start: The row is at risk in (start, time]. For late entry, and covariates that change.
        weight: Case weights. A row of weight 0 is ignored, and its other values may be NaN.
        eval_time: (K,) strictly increasing times. `log_hz[:, k]` holds from `eval_time[k]` until
            the next point, and `log_hz[:, 0]` also before the first.

    Returns:
        The loss: float64 if `log_hz` is, and otherwise float32. 0 if there are no events.

    Example:
        >>> event, time = torch.tensor([1, 2, 0]), torch.tensor([1, 2, 3])
        >>> neg_partial_log_likelihood(torch.zeros(3, 2), event, time)
        tensor(0.8959)
    """
    if torch.jit.is_scripting():
        return torch.ops.survext.neg_cause_specific_log_likelihood(  # type: ignore[no-any-return]
            log_hz, event, time, ties_method, reduction, strata, checks, start, weight, eval_time
        )
    else:  # TorchScript skips this branch.
        outcomes = validate_outcomes(event, time, start, strata, weight, is_local=True)
        row_count = outcomes.event.shape[0]
        log_hz, eval_time = validate_cause_log_hz("log_hz", log_hz, eval_time, row_count)
        efron, reduction = validate_competing_options(ties_method, reduction)
        return cox_causes.compute_loss(log_hz, eval_time, outcomes, efron, reduction, checks)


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
    """The Fine-Gray loss of one cause, as R's `survival::finegray` and `coxph` define it.

    It is the Cox loss in which a subject stays in the risk sets after a competing event, weighted
    by the probability of still being under observation. That probability is estimated from these
    rows, in each stratum. Each subject has exactly one row.

    Args:
        log_hz: (n,) or (n, 1). Log relative subdistribution hazards. A higher value means a higher
            cumulative incidence of `cause`.
        event: 0 where the subject is censored, and otherwise its cause, from 1 up.
        time: When follow-up ends. Floats or integers, compared exactly.
        cause: The cause that the model describes. Every other positive code competes with it.
        ties_method: "efron" or "breslow".
        reduction: "mean", or its synonym "event_mean", divides the sum by the number of events of
            `cause`. Also "sum", and "none" for the n terms.
        strata: Integers, strings or categories. Each has its own risk sets and weights.
        checks: Whether an invalid value raises ValueError or gives NaN, as in the Cox loss. A
            negative code and a fractional code are invalid.
        start: When the subject enters the study. If a risk set becomes empty before a later entry,
            the weights that this leaves undefined are 0.

    Returns:
        The loss: float64 if `log_hz` is, and otherwise float32. 0 if `cause` has no events.

    Example:
        >>> event, time = torch.tensor([2, 1, 0]), torch.tensor([1, 2, 3])
        >>> neg_fine_gray_log_likelihood(torch.zeros(3), event, time)
        tensor(1.0986)
    """
    if torch.jit.is_scripting():
        return torch.ops.survext.neg_fine_gray_log_likelihood(  # type: ignore[no-any-return]
            log_hz, event, time, cause, ties_method, reduction, strata, checks, start
        )
    else:  # TorchScript skips this branch.
        outcomes = validate_outcomes(event, time, start, strata, is_local=True)
        log_hz = validate_fine_gray_log_hz("log_hz", log_hz, outcomes.event.shape[0])
        efron, reduction = validate_competing_options(ties_method, reduction)
        cause = validate_cause(cause, outcomes.event)
        return fine_gray.compute_loss(log_hz, outcomes, cause, efron, reduction, checks)


define_for_torchscript("neg_cause_specific_log_likelihood", neg_partial_log_likelihood)
define_for_torchscript("neg_fine_gray_log_likelihood", neg_fine_gray_log_likelihood)
