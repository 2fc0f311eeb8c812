"""`accumulate_cox_gradients` with a model that does no work, beside the grid form's one call."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function

import survext
from bench.scale import PresortedLoss
from bench.workload import Peer, Workload, make_cohort


class _AttachToGraph(Function):
    """Returns `chunk` as an output that requires a gradient, and discards that gradient."""

    @staticmethod
    def forward(ctx: Any, parameter: Tensor, chunk: Tensor) -> Tensor:
        return chunk.detach()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[None, None]:
        return None, None


class _StoredOutputs(nn.Module):
    """Maps a chunk index to those rows of a stored matrix, without a copy."""

    def __init__(self, log_hz: Tensor, chunk_size: int) -> None:
        super().__init__()
        self.parameter = nn.Parameter(log_hz.new_zeros(()))
        self.outputs = log_hz.detach().split(chunk_size)

    def forward(self, chunk_index: int) -> Tensor:
        output: Tensor = _AttachToGraph.apply(self.parameter, self.outputs[chunk_index])
        return output


class StreamedLoss:
    """The model and the RiskSets of each batch are built on the first call with it."""

    def __init__(self, chunk_size: int) -> None:
        self._chunk_size = chunk_size
        self._state_by_batch: dict[int, tuple[_StoredOutputs, survext.RiskSets]] = {}

    def __call__(self, log_hz: Tensor, eval_time: Tensor, **labels: Tensor) -> Tensor:
        if id(log_hz) not in self._state_by_batch:
            model = _StoredOutputs(log_hz, self._chunk_size)
            self._state_by_batch[id(log_hz)] = model, survext.RiskSets(**labels)
        model, risk_sets = self._state_by_batch[id(log_hz)]
        chunks = range(len(model.outputs))
        return survext.training.accumulate_cox_gradients(model, chunks, risk_sets, eval_time)


def list_workloads(device: torch.device) -> Iterator[Workload]:
    cases: list[tuple[int, int, int, str, dict[str, Any]]] = [
        (500, 100, 250, "", {}),
        (5000, 1000, 1000, "", {}),
        (300_000, 150, 10_000, "", {}),
        (300_000, 150, 10_000, ", start", {"options": ("eval_time", "start")}),
        (300_000, 150, 10_000, ", 20 strata", {"strata": 20}),
        (30_000, 3650, 1000, ", days", {"days": 3650}),
        (30_000, 3650, 1000, ", days, 20 strata", {"days": 3650, "strata": 20}),
    ]
    for row_count, column_count, chunk_size, suffix, options in cases:
        streamed_loss = StreamedLoss(chunk_size)
        yield Workload(
            f"streamed {row_count} x {column_count}, chunks of {chunk_size}{suffix}",
            partial(make_cohort, row_count, column_count, **{"options": ("eval_time",), **options}),
            streamed_loss,
            [Peer("grid form", PresortedLoss(), streamed_loss)],
        )
