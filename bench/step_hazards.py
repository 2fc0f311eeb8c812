"""The piecewise-exponential and discrete-time losses, forward and backward."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, pad

from bench.losses import COPY, make_compiled_peer, make_loss_workload, select_arguments
from bench.workload import Inputs, Workload, make_cohort
from survext.loss import discrete, piecewise


def compute_piecewise_loss(log_hz: Tensor, event: Tensor, time: Tensor, cuts: Tensor) -> Tensor:
    """For one or many outcomes. It compiles to one fused loop, with no search and no gather."""
    shape = (-1, *[1] * (log_hz.ndim - 2))
    left, right = pad(cuts, (1, 0)).view(shape), pad(cuts, (0, 1), value=torch.inf).view(shape)
    time = time[:, None]
    exposure = (time.minimum(right) - left).clamp_min(0)
    is_event = event[:, None] & (time > left) & (time <= right)
    return (exposure * log_hz.exp() - torch.where(is_event, log_hz, 0)).sum() / event.numel()


def compute_discrete_loss(logits: Tensor, event: Tensor, interval: Tensor) -> Tensor:
    """For one or many outcomes. A mask replaces the scatter, cumulative sum and gather of pycox."""
    column = torch.arange(logits.shape[1], device=logits.device).view(-1, *[1] * (logits.ndim - 2))
    target = (event[:, None] & (column == interval[:, None])).to(logits.dtype)
    terms = binary_cross_entropy_with_logits(logits, target, reduction="none")
    return torch.where(column <= interval[:, None], terms, 0).sum() / event.numel()


def _make_inputs(is_discrete: bool, row_count: int, column_count: int, *outcomes: int) -> Inputs:
    labels = make_cohort(row_count * (outcomes[0] if outcomes else 1))
    event, time = (labels[name].view(row_count, *outcomes) for name in ("event", "time"))
    cuts = torch.linspace(0, 10, column_count + 1)[1:-1]
    inputs = {"log_hz": torch.randn(row_count, column_count, *outcomes), "event": event}
    if is_discrete:
        return inputs | {"time": torch.searchsorted(cuts, time)}
    return inputs | {"time": time, "cuts": cuts}


def list_workloads(device: torch.device) -> Iterator[Workload]:
    row_count = 10**6 if device.type == "cuda" else 300_000
    piecewise_loss = select_arguments(piecewise.neg_log_likelihood, "cuts")
    discrete_loss = select_arguments(discrete.neg_log_likelihood)
    for shape in ((256, 20), (row_count, 4), (row_count, 100), (2000, 8, 1000)):
        size = " x ".join(map(str, shape))
        yield make_loss_workload(
            f"piecewise {size}",
            partial(_make_inputs, False, *shape),
            piecewise_loss,
            [make_compiled_peer(compute_piecewise_loss, piecewise_loss, "cuts"), COPY],
        )
        yield make_loss_workload(
            f"discrete {size}",
            partial(_make_inputs, True, *shape),
            discrete_loss,
            [make_compiled_peer(compute_discrete_loss, discrete_loss), COPY],
        )
