"""survext's own CPU code as the peer of a CUDA workload."""

from typing import Any

import torch
from torch import Tensor

from bench.workload import Implementation, Peer

_THREAD_COUNT = 2


def make_cpu_peer(implementation: Implementation) -> Peer:
    """Each input is copied to the host only once, before the timed calls."""
    host_copies: dict[Tensor, Tensor] = {}

    def run_on_cpu(**inputs: Tensor) -> Any:
        for tensor in inputs.values():
            if tensor not in host_copies:
                host_copies[tensor] = tensor.cpu()
        thread_count = torch.get_num_threads()
        torch.set_num_threads(_THREAD_COUNT)
        try:
            return implementation(**{name: host_copies[tensor] for name, tensor in inputs.items()})
        finally:
            torch.set_num_threads(thread_count)

    return Peer(f"CPU, {_THREAD_COUNT} threads", run_on_cpu, implementation)
