"""Runs test functions on every rank of a real process group."""

import contextlib
import datetime
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import torch
import torch.distributed as dist

from tests.support.backends import move_to_device
from tests.support.input_factories import select_rows

_rank_device = torch.device("cpu")


def get_rank_device():
    """Returns the device on which the calling rank keeps its tensors."""
    return _rank_device


def get_local_rows(row_counts):
    """Returns the calling rank's row indices, where rank r holds `row_counts[r]` rows."""
    return torch.arange(sum(row_counts)).split(row_counts)[dist.get_rank()]


def select_local_inputs(inputs, row_counts=None):
    """Returns the calling rank's shard of `inputs`, on its device. Shards are equal by default."""
    world_size = dist.get_world_size()
    row_counts = row_counts or [len(inputs["event"]) // world_size] * world_size
    return move_to_device(select_rows(inputs, get_local_rows(row_counts)), _rank_device)


def _initialize_rank(backend, store_path, rank, world_size, device):
    global _rank_device
    _rank_device = torch.device(device)  # Deliberately not made the current CUDA device.
    torch.set_num_threads(1)
    dist.init_process_group(
        backend,
        f"file://{store_path}",
        timeout=datetime.timedelta(seconds=120),
        world_size=world_size,
        rank=rank,
    )


@contextlib.contextmanager
def start_process_group(backend, devices, directory):
    """Starts one rank per device. Yields `run(function, *args)`, which returns the ranks' results.

    The ranks meet through a file in `directory`, so concurrent groups share no port.
    """
    spawn_context = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        executors = []
        for rank, device in enumerate(devices):
            arguments = backend, directory / "store", rank, len(devices), device
            executor = ProcessPoolExecutor(1, spawn_context, _initialize_rank, arguments)
            executors.append(stack.enter_context(executor))

        def run(function, *args):
            futures = [executor.submit(function, *args) for executor in executors]
            return [future.result(timeout=300) for future in futures]

        yield run
        run(dist.destroy_process_group)
