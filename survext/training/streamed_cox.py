"""The exact extended Cox loss and its baseline, without the (n, K) matrix of log hazards."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.amp import GradScaler

from survext._common.conversion import ArrayLike
from survext._common.dtypes import get_result_dtype
from survext._common.torch_internals import eager_only
from survext.curves.baseline import Baseline, build_baseline
from survext.risk_sets import RiskSets
from survext.training._streamed_grid import StreamedGrid


@eager_only
def accumulate_cox_gradients(
    model: nn.Module,
    chunks: Iterable[Any],
    risk_sets: RiskSets,
    eval_time: ArrayLike,
    ties_method: str = "efron",
    reduction: str = "mean",
    grad_scaler: GradScaler | None = None,
    group: "dist.ProcessGroup | None" = None,
    checks: bool | None = None,
) -> Tensor:
    """Adds to `.grad` the gradient of the Cox loss in grid form, one chunk of rows at a time.

    The loss is `risk_sets.loss(log_hz, eval_time=eval_time)`, where `log_hz` is the concatenation
    of the model's outputs. That matrix is never stored: memory is O(n + K), plus one chunk's
    output, gradient and activations. With the distinct event times as `eval_time`, this is the
    exact extended Cox loss.

    The model runs forward twice and backward once on each chunk. Random numbers, buffers, autocast
    and parallel models are handled as in `accumulate_gradients`. The two passes are compared at a
    sample of each chunk's elements, and a difference raises RuntimeError.

    Under a process group, every rank calls it with the `risk_sets` and `chunks` of its own rows.
    Shards may be unequal or empty. Risk sets span the ranks, and once DistributedDataParallel has
    averaged the gradients, they equal those of one process that holds all the rows. An invalid
    argument or output on one rank raises on all.

    Args:
        model: Maps a chunk to the (rows, K) log relative hazards of the next rows of `risk_sets`.
        chunks: At least one, in the order of the rows. Each is the model's only argument: a tensor,
            or a tuple or dict of tensors. The iterable is read once, into a list.
        risk_sets: The labels of the n rows, with any strata, start times and weights.
        eval_time: (K,) strictly increasing times, one for each column. Equal on all ranks.
        ties_method: "efron" or "breslow".
        reduction: "mean", "event_mean" or "sum".
        grad_scaler: If given, the gradients are those of `grad_scaler.scale(loss)`.
        group: The process group. By default all ranks, if torch.distributed is initialized.
        checks: For a NaN in a risk set or an invalid `eval_time`, False gives a loss and gradients
            of NaN. None and True raise ValueError on every device, before any `.grad` changes,
            because this function synchronizes with the device in any case.

    Returns:
        The loss of all the ranks' rows, detached and not scaled.

    Example:
        >>> from survext import RiskSets
        >>> event, time = torch.rand(100) < 0.6, torch.randint(1, 30, (100,))
        >>> risk_sets, eval_time = RiskSets(event, time), time[event].unique()
        >>> model, chunks = nn.Linear(3, len(eval_time)), torch.randn(100, 3).split(25)
        >>> loss = accumulate_cox_gradients(model, chunks, risk_sets, eval_time)
        >>> model.weight.grad.shape == model.weight.shape
        True
    """
    if grad_scaler is not None and not isinstance(grad_scaler, GradScaler):
        raise TypeError(
            f"grad_scaler must be a torch.amp.GradScaler or None; got {type(grad_scaler).__name__}"
        )
    grid = StreamedGrid(model, chunks, risk_sets, eval_time, ties_method, reduction, checks, group)
    with torch.enable_grad():
        loss = grid.run_forward()
        grad_output = torch.ones_like(loss)
        grid.run_backward(grad_output if grad_scaler is None else grad_scaler.scale(grad_output))
    return loss


@eager_only
def compute_streamed_baseline(
    model: nn.Module,
    chunks: Iterable[Any],
    risk_sets: RiskSets,
    eval_time: ArrayLike,
    ties_method: str = "efron",
    group: "dist.ProcessGroup | None" = None,
    checks: bool | None = None,
) -> Baseline:
    """`baseline_survival_function` of the model's (n, K) log hazards, one chunk of rows at a time.

    The model runs once on each chunk, without gradients, and its buffers are not changed. It stays
    in its current mode, so call `model.eval()` first. Under a process group, every rank calls it
    with its own rows, and gets the baseline of all the ranks' rows.

    Args:
        model, chunks, risk_sets, eval_time, ties_method, group: As in `accumulate_cox_gradients`.
        checks: For a NaN in a risk set or an invalid `eval_time`, False gives a baseline of NaN.
            None and True raise ValueError.

    Returns:
        The dict of `baseline_survival_function`, which `survival_function_cox` takes.

    Example:
        >>> from survext import RiskSets
        >>> risk_sets = RiskSets(torch.tensor([1, 1]), torch.tensor([1, 2]))
        >>> chunks, eval_time = torch.zeros(2, 2).split(1), torch.tensor([1, 2])
        >>> baseline = compute_streamed_baseline(nn.Identity(), chunks, risk_sets, eval_time)
        >>> baseline["baseline_survival"]
        tensor([0.6065, 0.2231])
    """
    grid = StreamedGrid(model, chunks, risk_sets, eval_time, ties_method, "sum", checks, group)
    with torch.no_grad():
        grid.run_forward()
    log_jumps, dtype = grid.compute_log_jumps(), get_result_dtype(grid.template)
    return build_baseline(log_jumps, grid.outcomes, dtype, grid.gather_stratum_names())
