"""Whole training steps: a network, a loss and an optimizer. `log_hz` is the network's input."""

from collections.abc import Iterator
from functools import cache, partial

import torch
from torch import Tensor, nn

from bench import scale
from bench.peers import import_lazily
from bench.scale import FEATURE_COUNT
from bench.workload import Implementation, Peer, Workload, make_cohort

_GRID_POINT_COUNT = 50


def _make_training_step(package: str, loss_name: str, momentum_steps: int = 0) -> Implementation:
    """`loss_name` is "vector", "square" or "flexible". With `momentum_steps`, uses Momentum."""
    is_flexible = loss_name == "flexible"
    loss = import_lazily(
        package, "neg_log_likelihood" if is_flexible else "neg_partial_log_likelihood"
    )

    @cache
    def get_model_and_optimizer(
        row_count: int, device: torch.device
    ) -> tuple[nn.Module, torch.optim.Optimizer]:
        output_count = {"vector": 1, "square": row_count, "flexible": _GRID_POINT_COUNT}[loss_name]
        model: nn.Module = nn.Sequential(
            nn.Linear(FEATURE_COUNT, 64), nn.ReLU(), nn.Linear(64, output_count)
        )
        if momentum_steps:
            momentum_class = import_lazily(package, "Momentum")
            model = momentum_class(model, loss, batchsize=row_count, steps=momentum_steps)
        return model.to(device), torch.optim.Adam(model.parameters(), 1e-4)

    def run_step(log_hz: Tensor, event: Tensor, time: Tensor) -> None:
        model, optimizer = get_model_and_optimizer(len(time), time.device)
        if momentum_steps:
            value = model(log_hz, event, time)
        elif is_flexible:
            eval_time = torch.linspace(0, 10, _GRID_POINT_COUNT, device=time.device)
            value = loss(model(log_hz), event, time, eval_time)
        else:
            value = loss(model(log_hz), event, time)
        value.backward()
        optimizer.step()
        optimizer.zero_grad()

    return run_step


def _list_step_workloads() -> Iterator[Workload]:
    for name, loss_name, row_count, momentum_steps in (
        ("vector 128", "vector", 128, 0),
        ("vector 4096", "vector", 4096, 0),
        ("square 512", "square", 512, 0),
        ("flexible 512", "flexible", 512, 0),
        ("vector 100, Momentum of 1000", "vector", 100, 9),
        ("vector 1e5, Momentum of 1e6", "vector", 10**5, 9),
    ):
        peer = Peer("TorchSurv", _make_training_step("torchsurv", loss_name, momentum_steps))
        yield Workload(
            f"training step, {name}",
            partial(make_cohort, row_count, FEATURE_COUNT, days=3650),
            _make_training_step("survext", loss_name, momentum_steps),
            [peer] if row_count < 10**5 else [],
            backward=False,
        )


def list_workloads(device: torch.device) -> Iterator[Workload]:
    yield from _list_step_workloads()
    chunked_loss = scale.make_network_loss(chunk_count=50)
    yield Workload(
        "network on 2e5 rows, 50 chunks",
        partial(make_cohort, 200_000, FEATURE_COUNT),
        chunked_loss,
        [Peer("one pass", scale.make_network_loss(chunk_count=None), chunked_loss)],
    )
    for name, make_inputs in {
        "vector 2 x 2048": partial(make_cohort, 2048),
        "vector 2 x 5e5": partial(make_cohort, 500_000),
        "grid 2 x 150000 x 150": partial(make_cohort, 150_000, 150, ("eval_time",)),
    }.items():
        yield Workload(f"two ranks, {name}", make_inputs, scale.make_two_rank_loss(make_inputs))
