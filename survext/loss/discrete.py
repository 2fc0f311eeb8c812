"""The discrete-time model with a logistic hazard: a probability of the event in each interval."""

from torch import Tensor

from survext._common.conversion import ArrayLike
from survext._common.loss_inputs import make_likelihood_inputs
from survext.curves.discrete import survival_function
from survext.ops import likelihood

__all__ = ["neg_log_likelihood", "survival_function"]


def neg_log_likelihood(
    logits: Tensor,
    event: ArrayLike,
    interval: ArrayLike,
    reduction: str = "mean",
    checks: bool | None = None,
    first_interval: ArrayLike | None = None,
    weight: ArrayLike | None = None,
) -> Tensor:
    """The negative log likelihood of a logistic hazard on K intervals.

    A row has one binary cross-entropy term for each interval up to and including `interval`. The
    target is `event` in that interval, and 0 before it. `survext.data.discretize_time` makes both
    labels from times. Arguments with one value per row are (n,) or (n, 1). For T outcomes `event`
    is (n, T), and each other one is (n, T), or (n,) if shared.

    Args:
        logits: (n, K), or (n, K, T) for T outcomes: the logit of the probability of an event in
            each interval, given survival to its start. Those of the intervals in which a row has no
            term are ignored, and may be NaN.
        event: 1 or True where the event is in `interval`, 0 or False where the row survives it.
        interval: The index of the row's last interval, from 0 to K - 1. A censored row may have -1,
            and then has no term.
        reduction: "mean" divides each outcome's sum by its total weight, and averages the outcomes.
            Also "sum", and "none" for the terms: (n,) or (n, T).
        checks: For an invalid value, True raises ValueError, and False gives a NaN loss and
            gradient. None is True on the CPU. On CUDA and under `torch.compile`, None gives NaN
            without synchronizing, and a later call warns once if a label was the cause.
        first_interval: The index of the row's first interval, from 0 to K; 0 by default. It may
            exceed `interval` only in a censored row, which then has no term.
        weight: Case weights. A row of weight 0 is ignored, and its other values may be NaN.

    Returns:
        The loss: float64 if `logits` is, and otherwise float32.

    Example:
        >>> import torch
        >>> neg_log_likelihood(torch.zeros(1, 3), torch.tensor([1]), torch.tensor([1]))  # 2 log 2
        tensor(1.3863)
    """
    inputs = make_likelihood_inputs(
        "discrete", logits, event, interval, reduction, start=first_interval, weight=weight
    )
    return likelihood.compute_loss(inputs, checks)
