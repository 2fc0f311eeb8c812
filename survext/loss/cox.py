"""The Cox model: its partial likelihood, and its survival curves."""

import torch
from torch import Tensor

from survext._common.conversion import ArrayLike
from survext._common.loss_inputs import CoxInputs
from survext._validation.cox import validate_cox_log_hz, validate_cox_options
from survext._validation.outcomes import has_many_outcomes, validate_outcome_columns
from survext.curves.baseline import baseline_survival_function
from survext.curves.cox import path_survival, survival_function_cox
from survext.ops import cox
from survext.ops._library import define_for_torchscript

__all__ = [
    "baseline_survival_function",
    "neg_partial_log_likelihood",
    "path_survival",
    "survival_function_cox",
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
    """The negative log of Cox's partial likelihood, as R's `survival::coxph` defines it.

    Rows come in any order. Arguments with one value per row are (n,) or (n, 1).

    An `event` of shape (n, T) means T separate outcomes. `log_hz` is then (n, T), and `time`,
    `start` and `weight` are (n, T), or (n,) if the outcomes share them. "sum" adds the T losses,
    "mean" and "event_mean" average them, and "none" returns (n, T).

    Args:
        log_hz: Log relative hazards. (n,) or (n, 1): one per row. (n, n): `log_hz[j, i]` is that of
            row j at the time of row i. (n, K): one per row and point of `eval_time`. (n, T):
            one per row and outcome. Elements outside every risk set are ignored, and may be NaN.
        event: 1 or True where the row ends in an event, 0 or False where it is censored.
        time: When the row ends. Floats or integers, compared exactly.
        ties_method: "efron" or "breslow".
        reduction: "mean" divides the sum by the number of distinct (stratum, event time) pairs,
            and "event_mean" by the events' total weight. Also "sum", and "none" for the n terms.
        strata: Integers, strings or categories. Risk sets are formed within each stratum.
        checks: For an invalid value, True raises ValueError, and False gives a NaN loss and
            gradient. None is True on the CPU. On CUDA and under `torch.compile`, None gives NaN
            without synchronizing, and a later call warns once if a label was the cause.
        start: The row is at risk in (start, time]. For late entry, and covariates that change.
        weight: Case weights. A row of weight 0 is ignored, and its other values may be NaN.
        eval_time: (K,) strictly increasing times. Column k of `log_hz` holds from `eval_time[k]`
            until the next point, and column 0 also before the first.

    Returns:
        The loss: float64 if `log_hz` is, and otherwise float32. 0 if there are no events.

    Example:
        >>> log_hz = torch.tensor([0.1, 0.2, 0.3])
        >>> neg_partial_log_likelihood(log_hz, torch.tensor([1, 0, 1]), torch.tensor([1, 2, 3]))
        tensor(0.6010)
    """
    if torch.jit.is_scripting():
        return torch.ops.survext.neg_partial_log_likelihood(  # type: ignore[no-any-return]
            log_hz, event, time, ties_method, reduction, strata, checks, start, weight, eval_time
        )
    else:  # TorchScript skips this branch.
        if not has_many_outcomes(event):
            inputs = CoxInputs(
                log_hz, eval_time, None, event, time, start, strata, weight, ties_method, reduction
            )
            loss = cox.native_loss.try_direct_path(inputs, checks)
            if loss is not None:
                return loss
        outcomes = validate_outcome_columns(event, time, start, strata, weight, is_local=True)
        log_hz, eval_time = validate_cox_log_hz(
            log_hz, eval_time, outcomes.event.shape[0], outcomes.get_outcome_count()
        )
        efron, reduction = validate_cox_options(ties_method, reduction)
        return cox.compute_loss(log_hz, eval_time, outcomes, efron, reduction, checks)


define_for_torchscript("neg_partial_log_likelihood", neg_partial_log_likelihood)
