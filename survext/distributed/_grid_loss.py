"""The grid form of the Cox loss on a matrix whose rows are sharded over ranks."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from survext._common.outcomes import Outcomes
from survext._validation.cox import check_cox_labels, check_cox_log_hz
from survext.distributed._collectives import Sharding, run_on_all_ranks
from survext.ops import cox
from survext.ops.cox_grid import GridPlan, compute_chunk_gradient


def all_reduce_summary(plan: GridPlan, sharding: Sharding, device: torch.device) -> None:
    """Sums the ranks' summaries in place. The collectives run on `device`."""
    for summary, all_reduce in (
        (plan.boundary_log_hz, sharding.all_reduce_sum),
        (plan.interior_sums, sharding.all_reduce_log_scaled_sum),
    ):
        message = summary.to(device)  # A copy only if `device` has no kernels.
        all_reduce(message)
        summary.copy_(message)


class ShardedGridLoss(Function):
    """Each rank reads its own rows of `log_hz`, and only O(n + K) sums are all-reduced.

    `outcomes` holds the labels of the global batch, and the result is its loss.
    """

    @staticmethod
    def forward(
        ctx: Any,
        log_hz: Tensor,
        eval_time: Tensor,
        outcomes: Outcomes,
        efron: bool,
        reduction: str,
        checks: bool | None,
        sharding: Sharding,
    ) -> Tensor:
        first_row = sharding.local_slice.start
        inputs = cox.pack_inputs(log_hz, eval_time, outcomes, efron, reduction)
        plan = GridPlan(inputs)
        plan.accumulate(log_hz, first_row)
        all_reduce_summary(plan, sharding, log_hz.device)
        loss, should_raise = plan.finalize(checks)
        if should_raise:
            check_cox_labels(outcomes, eval_time)
            run_on_all_ranks(
                lambda: check_cox_log_hz(log_hz, eval_time, outcomes, first_row),
                sharding.group,
                log_hz.device,
            )
        cox.native_loss.save_inputs(ctx, plan.state, inputs)
        ctx.first_row = first_row
        return loss

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        state, inputs = cox.native_loss.load_inputs(ctx)
        return compute_chunk_gradient(inputs, ctx.first_row, state, grad_output), *[None] * 6
