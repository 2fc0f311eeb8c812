"""Quantiles and areas of survival step curves, without validation.

`survival` is (n, T) and `time` is (T,), ascending. A curve is 1 before `time[0]`, and
`survival[:, k]` from `time[k]` until the next time, or indefinitely after the last.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from survext._common.blocks import get_rows_per_block
from survext._common.dtypes import get_result_dtype
from survext._common.torch_internals import is_eager

# A step this close to the level is at the level. R's value, or float32's machine epsilon.
_LEVEL_TOLERANCE = {torch.float64: 2.0**-26, torch.float32: 2.0**-23}


def _find_first_column(mask: Tensor) -> Tensor:
    """Returns (n,): the first True column of each row, or T if there is none."""
    countdown = torch.arange(mask.shape[1], 0, -1, dtype=torch.int32, device=mask.device)
    return mask.shape[1] - (mask * countdown).amax(1).long()


def find_step_quantile(survival: Tensor, time: Tensor, probability: float) -> Tensor:
    """Returns (n,) in float64: the first time with `survival <= 1 - probability`, or +inf.

    If a curve stays at exactly that level and then falls below it, the result is the midpoint of
    the step, as for the median of R's `survfit`. NaN has not reached the level.
    """
    dtype, level = get_result_dtype(survival), 1 - probability
    tolerance, times = _LEVEL_TOLERANCE[dtype], pad(time.double(), (0, 1), value=torch.inf)
    if not survival.shape[1]:
        return times.repeat(survival.shape[0])

    def find_block_quantile(block: Tensor) -> Tensor:
        block = block.to(dtype)
        reached = times[_find_first_column(block <= level + tolerance)]
        passed = times[_find_first_column(block < level - tolerance)]
        return torch.where(passed.isinf(), reached, (reached + passed) / 2)

    if not is_eager():
        return find_block_quantile(survival.detach())
    blocks = survival.detach().split(get_rows_per_block(survival, survival.shape[1]))
    return torch.cat([find_block_quantile(block) for block in blocks])


def integrate_step_curves(survival: Tensor, time: Tensor, tau: float) -> Tensor:
    """Returns (n,): the area under each curve over [0, tau]. It is differentiable."""
    dtype = get_result_dtype(survival)
    edges = pad(time.double().clamp(0, tau), (0, 1), value=tau)
    with torch.autocast(survival.device.type, enabled=False):
        return survival.to(dtype).mv(edges.diff().to(dtype)) + edges[0].to(dtype)
