"""The piecewise-exponential loss for competing risks, which `competing_risks` exports."""

from torch import Tensor

from survext._common.conversion import ArrayLike
from survext._common.loss_inputs import make_likelihood_inputs
from survext.ops import likelihood


def neg_piecewise_log_likelihood(
    log_hz: Tensor,
    event: ArrayLike,
    time: ArrayLike,
    cuts: ArrayLike,
    reduction: str = "mean",
    checks: bool | None = None,
    start: ArrayLike | None = None,
    weight: ArrayLike | None = None,
) -> Tensor:
    """The negative log likelihood of C cause-specific hazards that are constant on K intervals.

    It is the sum over the causes of `survext.loss.piecewise.neg_log_likelihood`, in which an event
    of another cause is censored. Arguments with one value per row are (n,) or (n, 1).

    Args:
        log_hz: (n, K, C) log hazards. Those of the intervals in which a row is not at risk are
            ignored, and may be NaN.
        event: 0 where the row is censored, and otherwise its cause, from 1 to C.
        time: When the row ends. Floats or integers.
        cuts: (K - 1,) times between the intervals, as in `piecewise.neg_log_likelihood`.
        reduction: "mean" divides the sum by the total weight of the rows. Also "sum", and "none"
            for the (n, C) terms.
        checks: For an invalid value, True raises ValueError, and False gives a NaN loss and
            gradient. None is True on the CPU. On CUDA and under `torch.compile`, None gives NaN
            without synchronizing, and a later call warns once if a label was the cause.
        start: When the row begins; 0 by default. No hazard accrues before 0.
        weight: Case weights. A row of weight 0 is ignored, and its other values may be NaN.

    Returns:
        The loss: float64 if `log_hz` is, and otherwise float32.

    Example:
        >>> import torch
        >>> event, time, cuts = torch.tensor([2]), torch.tensor([1.5]), torch.tensor([1.0])
        >>> neg_piecewise_log_likelihood(torch.zeros(1, 2, 2), event, time, cuts)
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
    return likelihood.compute_loss(inputs, checks)
