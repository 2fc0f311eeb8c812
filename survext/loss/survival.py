"""A hazard given on a grid of times: its full likelihood, and its survival curves."""

import torch
from torch import Tensor

from survext._common.conversion import ArrayLike
from survext._common.loss_inputs import make_likelihood_inputs
from survext.curves.flexible import path_survival, survival_function
from survext.ops import likelihood
from survext.ops._library import define_for_torchscript

__all__ = ["neg_log_likelihood", "path_survival", "survival_function"]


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
    """The negative log likelihood of a hazard that is linear between grid points.

    A row's term is `weight * (integral of the hazard from start to time - event * log hazard at
    time)`. The hazard is constant before the first grid point and after the last. Arguments with
    one value per row are (n,) or (n, 1).

    Args:
        log_hz: (n, M) log hazards at the grid points. Columns that a row's term does not read are
            ignored, and may be NaN.
        event: 1 or True where the row ends in an event, 0 or False where it is censored.
        time: When the row ends. Floats or integers.
        eval_time: The grid: (M,) or (M, 1), or (n, M) for one per row. Not negative, and strictly
            increasing.
        reduction: "mean" divides the sum by the total weight. Also "sum", and "none" for the terms.
        checks: For an invalid value, True raises ValueError, and False gives a NaN loss and
            gradient. None is True on the CPU. On CUDA and under `torch.compile`, None gives NaN
            without synchronizing, and a later call warns once if a label was the cause.
        start: When the row begins; 0 by default. It is required if `eval_time` begins far from 0,
            as a grid of ages or dates does. Pass zeros if the origin is 0 even so.
        weight: Case weights. A row of weight 0 is ignored, and its other values may be NaN.
        time_upper: For interval censoring. Where it exceeds `time` in a row with an event, the
            event lies in (time, time_upper]. `time = 0` is then left censoring, and +inf is right
            censoring. Where it equals `time`, the event time is exact. Censored rows ignore it.

    Returns:
        The loss: float64 if `log_hz` is, and otherwise float32.

    Example:
        >>> event, time = torch.tensor([1, 1]), torch.tensor([0.9, 1.9])
        >>> neg_log_likelihood(torch.zeros(2, 3), event, time, torch.tensor([0, 1, 2]))
        tensor(1.4000)
    """
    if torch.jit.is_scripting():
        return torch.ops.survext.neg_log_likelihood(  # type: ignore[no-any-return]
            log_hz, event, time, eval_time, reduction, checks, start, weight, time_upper
        )
    else:  # TorchScript skips this branch.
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
        return likelihood.compute_loss(inputs, checks)


define_for_torchscript("neg_log_likelihood", neg_log_likelihood)
