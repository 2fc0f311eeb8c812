"""From the jumps of C cause-specific hazards to cumulative incidences.

With dH_c the jump of cause c at an event time and dH their sum, survival is multiplied by
exp(-dH), and cause c gets the fraction dH_c / dH of the decrease. So the C incidences and the
survival add up to 1 for jumps of any size.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from survext._common.blocks import get_rows_per_block
from survext._common.dtypes import get_result_dtype
from survext.curves._evaluation import compute_hazard

# Survival is 0 after such a jump. It is below the limit of `compute_hazard`.
_MAX_LOG_JUMP = 100


def integrate_incidence(log_jump: Tensor) -> Tensor:
    """Maps float64 (C, rows, E) to (C, rows, E + 1): the incidences after 0 to E event times."""
    jump = compute_hazard(log_jump)
    total = jump.sum(0)
    if total.numel() and total.max() > math.exp(_MAX_LOG_JUMP):
        # Clamping each cause separately would change the fractions dH_c / dH.
        log_jump = log_jump.clamp_max(torch.finfo(torch.float64).max)
        largest = log_jump.detach().amax(0)
        jump = log_jump.where(largest <= _MAX_LOG_JUMP, log_jump - largest + _MAX_LOG_JUMP).exp()
        total = jump.sum(0)
    survival_before = pad(total[:, :-1], (1, 0)).cumsum_(1).neg_().exp_()
    negative_total = total.clamp_min(1e-150).neg_()  # The ratio below tends to 1 at 0.
    decrease_per_hazard = survival_before * (negative_total.expm1() / negative_total)
    return pad(jump * decrease_per_hazard, (1, 0)).cumsum_(2).clamp_max_(1)


def compute_in_blocks(
    compute_rows: Callable[[slice], Tensor], row_count: int, workspace_width: int, log_hz: Tensor
) -> Tensor:
    """Concatenates `compute_rows` over cache-sized slices, in the result dtype of `log_hz`.

    `compute_rows` uses temporaries of about `workspace_width` elements for each row.
    """
    block_size, dtype = get_rows_per_block(log_hz, workspace_width), get_result_dtype(log_hz)
    first_rows = range(0, max(row_count, 1), block_size)
    blocks = [slice(first, min(first + block_size, row_count)) for first in first_rows]
    return torch.cat([compute_rows(rows).to(dtype) for rows in blocks])
