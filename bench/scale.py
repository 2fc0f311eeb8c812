"""Losses that keep state between calls: presorted risk sets, a network, or a second rank."""

import multiprocessing
import tempfile
from collections.abc import Callable
from contextlib import suppress

import torch
import torch.distributed as dist
from torch import Tensor, nn

import survext
from bench.workload import Implementation, Inputs

FEATURE_COUNT = 16


class PresortedLoss:
    """The Cox loss through a RiskSets, which is built on the first call with each batch."""

    def __init__(self) -> None:
        self._risk_sets_by_batch: dict[int, survext.RiskSets] = {}

    def __call__(self, log_hz: Tensor, eval_time: Tensor | None = None, **labels: Tensor) -> Tensor:
        if id(log_hz) not in self._risk_sets_by_batch:
            self._risk_sets_by_batch[id(log_hz)] = survext.RiskSets(**labels)
        return self._risk_sets_by_batch[id(log_hz)].loss(log_hz, eval_time=eval_time)


def make_network_loss(chunk_count: int | None) -> Implementation:
    """Treats `log_hz` as a network's input. With `chunk_count`, uses `accumulate_gradients`."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(FEATURE_COUNT, 256), nn.ReLU(), nn.Linear(256, 1))

    def compute_network_loss(log_hz: Tensor, event: Tensor, time: Tensor) -> Tensor:
        def compute_cox_loss(output: Tensor) -> Tensor:
            return survext.neg_partial_log_likelihood(output, event, time)

        features = log_hz.detach()
        model.to(features.device)
        if chunk_count is None:
            return compute_cox_loss(model(features))
        chunks = features.chunk(chunk_count)
        loss = survext.training.accumulate_gradients(model, chunks, compute_cox_loss)
        return loss.requires_grad_()

    return compute_network_loss


def _initialize_rank(store_path: str, rank: int) -> None:
    torch.set_num_threads(max(1, torch.get_num_threads() // 2))
    dist.init_process_group("gloo", f"file://{store_path}", world_size=2, rank=rank)


def _run_second_rank(
    store_path: str, make_inputs: Callable[[], Inputs], device: torch.device
) -> None:
    _initialize_rank(store_path, 1)
    with device:
        batch = make_inputs()
    batch["log_hz"].requires_grad_()
    with suppress(RuntimeError):  # Rank 0 exits when it has its timings, which breaks the group.
        while True:
            survext.distributed.neg_partial_log_likelihood(**batch).backward()  # type: ignore[arg-type]
            batch["log_hz"].grad = None


def make_two_rank_loss(make_inputs: Callable[[], Inputs]) -> Implementation:
    """The first call starts a second rank with its own rows. Each rank gets half of the threads."""

    def compute_distributed_loss(**batch: Tensor) -> Tensor:
        if not dist.is_initialized():
            store_path = tempfile.mkdtemp() + "/store"
            arguments = store_path, make_inputs, batch["log_hz"].device
            context = multiprocessing.get_context("spawn")
            context.Process(target=_run_second_rank, args=arguments, daemon=True).start()
            _initialize_rank(store_path, 0)
        return survext.distributed.neg_partial_log_likelihood(**batch)  # type: ignore[arg-type]

    return compute_distributed_loss
