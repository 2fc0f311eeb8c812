"""The piecewise-exponential model: a hazard that is constant between given times."""

from torch import Tensor

from survext._common.conversion import ArrayLike
from survext._common.loss_inputs import make_likelihood_inputs
from survext.curves.piecewise import survival_function
from survext.ops import likelihood

__all__ = ["neg_log_likelihood", "survival_function"]


def neg_log_likelihood(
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
    """The negative log likelihood of a hazard that is constant on each of K intervals.

    A row's term is `weight * (sum of exposure * exp(log_hz) - event * log_hz at time)`, where an
    interval's exposure is the row's time at risk in it. Arguments with one value per row are (n,)
    or (n, 1). For T outcomes `event` is (n, T), and each other one is (n, T), or (n,) if shared.

    Args:
        log_hz: (n, K) log hazards, or (n, K, T) for T outcomes. Those of the intervals in which a
            row is not at risk are ignored, and may be NaN.
        event: 1 or True where the row ends in an event, 0 or False where it is censored.
        time: When the row ends. Floats or integers.
        cuts: (K - 1,) positive, strictly increasing times: integers, or floats in the dtype of a
            floating-point `time` if both are tensors. Interval k is (cuts[k - 1], cuts[k]]. The
            first begins at 0, and the last has no end.
        reduction: "mean" divides each outcome's sum by its total weight, and averages the outcomes.
            Also "sum", and "none" for the terms: (n,) or (n, T).
        checks: For an invalid value, True raises ValueError, and False gives a NaN loss and
            gradient. None is True on the CPU. On CUDA and under `torch.compile`, None gives NaN
            without synchronizing, and a later call warns once if a label was the cause.
        start: When the row begins; 0 by default. No hazard accrues before 0.
        weight: Case weights. A row of weight 0 is ignored, and its other values may be NaN.
        time_upper: For interval censoring. Where it exceeds `time` in a row with an event, the
            event lies in (time, time_upper]. `time = 0` is then left censoring, and +inf is right
            censoring. Where it equals `time`, the event time is exact. Censored rows ignore it.

    Returns:
        The loss: float64 if `log_hz` is, and otherwise float32.

    Example:
        >>> import torch
        >>> log_hz = torch.tensor([[1.0, 2.0]]).log()  # The hazard doubles at time 1.
        >>> neg_log_likelihood(log_hz, torch.tensor([0]), torch.tensor([1.5]), torch.tensor([1.0]))
        tensor(2.)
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
    return likelihood.compute_loss(inputs, checks)
