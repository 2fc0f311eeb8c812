"""Selects workloads, and times each beside its peers."""

import itertools
import multiprocessing
import os
import re
import warnings
from collections.abc import Collection, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

from bench import (
    competing_risks,
    concordance,
    curves,
    deployment,
    estimators,
    hazard_curves,
    inference,
    losses,
    measure,
    metrics,
    outcomes,
    step_hazards,
    streamed,
    tables,
    time_metrics,
    training,
)
from bench.measure import Call
from bench.results import Result
from bench.workload import Implementation, Inputs, Peer, Workload

# Each module has a function `list_workloads(device)`.
_MODULES = [
    losses,
    step_hazards,
    outcomes,
    competing_risks,
    training,
    streamed,
    curves,
    hazard_curves,
    concordance,
    metrics,
    estimators,
    tables,
    time_metrics,
    inference,
    deployment,
]


def suppress_warnings() -> None:
    warnings.simplefilter("ignore")  # The peers emit many.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler would log each start and stop.


def make_batches(workload: Workload, device: torch.device) -> list[Inputs]:
    """Returns up to 16 batches of a small input, as a branch predictor would learn a single one."""
    with device:
        batches = [workload.make_inputs()]
        extra_count = min(15, 2**21 // batches[0]["log_hz"].numel())
        batches += [workload.make_inputs() for _ in range(extra_count)]
    for batch in batches:
        batch["log_hz"].requires_grad_(workload.backward)
    return batches


def make_call(implementation: Implementation, batches: list[Inputs]) -> Call:
    """Returns a call on the next batch, with the backward pass if the result has one."""
    batch_iterator = itertools.cycle(batches)

    def call() -> None:
        batch = next(batch_iterator)
        result = implementation(**batch)
        if getattr(result, "requires_grad", False):
            result.backward()
            batch["log_hz"].grad = None

    return call


def _check_peer_value(peer: Peer, inputs: Inputs) -> None:
    def compute_value(implementation: Implementation) -> Any:
        return torch.as_tensor(implementation(**inputs), device="cpu").detach().double()

    if peer.expected is not None:
        torch.testing.assert_close(
            compute_value(peer.implementation),
            compute_value(peer.expected),
            rtol=1e-4,
            atol=1e-5,
            msg=lambda details: f"{peer.name} disagrees with survext: {details}",
        )


def _list_workloads(device: torch.device) -> Iterator[Workload]:
    for module in _MODULES:
        yield from module.list_workloads(device)


def _run_workload(
    name: str, device: torch.device, budget: float, skipped_peers: Collection[str] | None
) -> Result:
    suppress_warnings()
    workload = next(workload for workload in _list_workloads(device) if workload.name == name)
    peers = [] if skipped_peers is None else workload.peers
    peers = [peer for peer in peers if peer.name not in (skipped_peers or ())]
    torch.manual_seed(0)
    batches = make_batches(workload, device)
    for peer in peers:
        _check_peer_value(peer, batches[0])
    call = make_call(workload.implementation, batches)
    peer_calls = [make_call(peer.implementation, batches) for peer in peers]
    seconds, *peer_seconds = measure.measure_median_seconds([call, *peer_calls], device, budget)
    ratios = {peer.name: time / seconds for peer, time in zip(peers, peer_seconds, strict=True)}
    result = Result(name, seconds, measure.measure_peak_bytes(call, device), ratios)
    if device.type == "cuda" and workload.is_capturable:
        first_batch_call = make_call(workload.implementation, batches[:1])
        result.kernel_seconds = measure.measure_kernel_seconds(first_batch_call, device)
        result.graph_seconds = measure.measure_graph_seconds(first_batch_call, device, budget)
    return result


def run_workloads(
    pattern: str, device: torch.device, budget: float, skipped_peers: Collection[str] | None
) -> Iterator[Result]:
    """Times the workloads whose names match `pattern`. `skipped_peers=None` skips every peer."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "torch._dynamo"])
    for workload in _list_workloads(device):
        if not re.search(pattern, workload.name):
            continue
        arguments = workload.name, device, budget, skipped_peers
        if device.type == "cuda" and workload.is_capturable:
            yield _run_workload(*arguments)
            torch.compiler.reset()
            torch.cuda.empty_cache()
        else:
            # A new process, because the memory that malloc retains changes the next one's time.
            with ProcessPoolExecutor(1, context) as process:
                yield process.submit(_run_workload, *arguments).result()
