"""The Weibull and exponential models.

Column 0 of the parameters is a, the log scale, and column 1 is b, the log shape. Without it b = 0,
which is the exponential model. The cumulative hazard is H(t) = exp(e^b (log t - a)).
"""

import torch
from torch import Tensor

from survext._common.loss_inputs import WeibullInputs
from survext.curves.weibull import log_hazard, survival_function_weibull
from survext.ops._library import define_for_torchscript
from survext.ops.weibull import compute_loss

__all__ = ["log_hazard", "neg_log_likelihood_weibull", "survival_function_weibull"]


def neg_log_likelihood_weibull(
    log_params: Tensor,
    event: Tensor,
    time: Tensor,
    reduction: str = "mean",
    checks: bool | None = None,
    start: Tensor | None = None,
    weight: Tensor | None = None,
    time_upper: Tensor | None = None,
) -> Tensor:
    """The negative log likelihood of a Weibull model, as R's `survival::survreg` defines it.

    Args:
        log_params: (n, 2): log scale and log shape. (n,) or (n, 1): the exponential model.
        event: 1 or True where the row ends in an event, 0 or False where it is censored.
        time: When the row ends. An exact event at 0 is invalid, except in the exponential model.
        reduction: "mean" divides the sum by the total weight. Also "sum", and "none" for the terms.
        checks: For an invalid value, True raises ValueError, and False gives a NaN loss and
            gradient. None is True on the CPU. On CUDA and under `torch.compile`, None gives NaN
            without synchronizing, and a later call warns once if a label was the cause.
        start: When the row begins; 0 by default. No hazard accrues before 0.
        weight: Case weights. A row of weight 0 is ignored, and its other values may be NaN.
        time_upper: For interval censoring. Where it exceeds `time` in a row with an event, the
            event lies in (time, time_upper]. `time = 0` is then left censoring, and +inf is right
            censoring. Where it equals `time`, the event time is exact. Censored rows ignore it.

    Returns:
        The loss: float64 if `log_params` is, and otherwise float32.

    Example:
        >>> event, time = torch.tensor([1, 0]), torch.tensor([1, 0])
        >>> neg_log_likelihood_weibull(torch.zeros(2, 2), event, time)
        tensor(0.5000)
    """
    if torch.jit.is_scripting():
        return torch.ops.survext.neg_log_likelihood_weibull(  # type: ignore[no-any-return]
            log_params, event, time, reduction, checks, start, weight, time_upper
        )
    else:  # TorchScript skips this branch.
        inputs = WeibullInputs(
            log_hz=log_params,
            event=event,
            time=time,
            start=start,
            strata=None,
            weight=weight,
            time_upper=time_upper,
            reduction=reduction,
        )
        return compute_loss(inputs, checks)


define_for_torchscript("neg_log_likelihood_weibull", neg_log_likelihood_weibull)
