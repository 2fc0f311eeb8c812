"""The definition of a workload, and the generator of its inputs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

Inputs = dict[str, Tensor]
Implementation = Callable[..., Any]  # Takes the inputs as keyword arguments.


@dataclass
class Peer:
    name: str
    implementation: Implementation
    expected: Implementation | None = None  # The survext call whose value it must match, if any.


@dataclass
class Workload:
    name: str
    make_inputs: Callable[[], Inputs]
    implementation: Implementation
    peers: list[Peer] = field(default_factory=list)
    backward: bool = True  # Whether `log_hz` requires a gradient.
    is_capturable: bool = False  # Whether a CUDA graph can capture it, as it never synchronizes.


def make_cohort(
    n: int,
    columns: int | None = None,
    options: tuple[str, ...] = (),
    days: int = 0,
    dtype: torch.dtype = torch.float32,
    events: float = 0.6,
    strata: int = 0,
    layout: str = "contiguous",
) -> Inputs:
    """Returns random keyword arguments of a loss, with `n` unsorted rows.

    `options` may hold "sorted", "start", "weight" and "eval_time". `days` is the number of distinct
    times, or 0 for all distinct. `events` is the fraction of rows that end in an event.
    """
    order = torch.arange(n) if "sorted" in options else torch.randperm(n)
    time = (order + 0.25 + torch.rand(n) / 2) * (10 / n)
    if columns is None or layout == "expanded":
        log_hz = torch.randn(n).to(dtype)
        log_hz = log_hz if columns is None else log_hz[:, None].expand(n, columns)
    elif layout == "transposed":
        log_hz = torch.randn(columns, n).to(dtype).T
    else:
        log_hz = torch.randn(n, columns).to(dtype)
    inputs = {"log_hz": log_hz, "event": torch.rand(n) < events}
    inputs["time"] = (time * days / 10).ceil() if days else time
    if "start" in options:
        start = inputs["time"] * torch.rand(n) * 0.99
        inputs["start"] = start.floor() if days else start
    if strata:
        inputs["strata"] = torch.randint(strata, (n,))
    if "weight" in options:
        inputs["weight"] = torch.rand(n) + 0.5
    if "eval_time" in options:
        inputs["eval_time"] = torch.linspace(0, days or 10, log_hz.shape[1])
    return inputs
