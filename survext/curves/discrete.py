"""Survival curves of the discrete-time model."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from survext._common.column_weights import flatten_outcomes, unflatten_outcomes
from survext._common.dtypes import get_result_dtype, get_working_dtype
from survext._validation.step_hazards import validate_interval_matrix
from survext.curves._evaluation import compute_survival
from survext.ops.curves import can_use_kernel, try_compute_survival


def survival_function(logits: Tensor) -> Tensor:
    """Each subject's probability of surviving each interval, under `neg_log_likelihood`'s hazard.

    Args:
        logits: (n, K), or (n, K, T) for T outcomes. A NaN makes the curve NaN from its interval on.

    Returns:
        The survival at the end of each interval, with the shape of `logits`: float64 if that is,
        and otherwise float32. It is differentiable.

    Example:
        >>> survival_function(torch.zeros(1, 3))
        tensor([[0.5000, 0.2500, 0.1250]])
    """
    logits = validate_interval_matrix("logits", logits)
    if can_use_kernel(logits):
        edges = torch.arange(logits.shape[1] + 1, device=logits.device)
        survival = try_compute_survival("discrete", logits, edges[None, 1:-1], edges[:1], edges[1:])
        if survival is not None:
            return survival
    items = flatten_outcomes(logits)

    def compute_cumulative_hazard(rows: slice) -> Tensor:
        log_survival = logsigmoid(torch.neg(items[rows].to(get_result_dtype(logits))))
        return log_survival.cumsum(1, dtype=get_working_dtype(logits)).neg_()

    shape = items.shape[0], items.shape[1]
    survival = compute_survival(compute_cumulative_hazard, shape, shape[1], logits)
    return unflatten_outcomes(survival, logits).contiguous()
