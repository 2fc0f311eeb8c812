"""Measures the wall time, the device time and the peak memory of a call."""

import re
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch

from survext import _core

Call = Callable[[], object]

_ROUND_COUNT = 5
_PROFILED_CALL_COUNT = 3


def _measure_seconds(call: Call, device: torch.device) -> float:
    begin = time.perf_counter()
    call()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter() - begin


def measure_median_seconds(
    calls: Sequence[Call], device: torch.device, budget: float
) -> list[float]:
    """Times each call for about `budget` seconds, and returns its median wall time.

    The calls are interleaved in short rounds, so that other load on the machine slows them equally.
    """
    round_budget = budget / _ROUND_COUNT
    samples_per_call: list[list[float]] = [[] for _ in calls]
    for _ in range(_ROUND_COUNT):
        for call, samples in zip(calls, samples_per_call, strict=True):
            if len(samples) >= 2 and min(samples) > 2 * budget:
                continue
            needs_warm_up = not samples or samples[-1] < round_budget
            estimate = _measure_seconds(call, device) if needs_warm_up else budget
            repeat_count = max(1, min(1000, int(round_budget / estimate)))
            samples += [_measure_seconds(call, device) for _ in range(repeat_count)]
    return [statistics.median(samples) for samples in samples_per_call]


def measure_graph_seconds(call: Call, device: torch.device, budget: float) -> float:
    """Returns the median time of a replay of `call` as a CUDA graph, which runs no Python."""
    stream, graph = torch.cuda.Stream(device), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        call()
    with torch.cuda.graph(graph, stream=stream):
        call()
    return measure_median_seconds([graph.replay], device, budget)[0]


def _shorten_kernel_name(name: str) -> str:
    """Returns the functor that a survext kernel runs, or another kernel's unqualified name."""
    match = re.search(r"survext::\w+::\w+<(?:\w+::)*(\w+)", name) or re.search(r"(\w+)[<(]", name)
    return match[1] if match else name


def measure_kernel_seconds(call: Call, device: torch.device) -> dict[str, float]:
    """Returns the mean device time that one `call` spends in each CUDA kernel."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(_PROFILED_CALL_COUNT):
            call()
        torch.cuda.synchronize(device)
    seconds: dict[str, float] = defaultdict(float)
    for event in profile.events() or ():
        if event.device_type == torch.autograd.DeviceType.CUDA:
            seconds[_shorten_kernel_name(event.name)] += event.device_time / 1e6
    return {name: total / _PROFILED_CALL_COUNT for name, total in seconds.items()}


def measure_peak_bytes(call: Call, device: torch.device) -> int:
    """Returns the peak of the memory allocated during `call`, beyond that allocated before it."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        initial_bytes = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - initial_bytes
    _core.release_cached_blocks()  # Blocks reused from survext's cache would not be counted.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    assert profile.kineto_results is not None
    changes = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    allocated_bytes = peak_bytes = 0
    for change in sorted(changes, key=lambda event: event.start_ns()):
        allocated_bytes += change.nbytes()
        peak_bytes = max(peak_bytes, allocated_bytes)
    return peak_bytes
