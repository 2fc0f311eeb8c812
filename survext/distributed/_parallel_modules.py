"""Controls the collectives that a model's parallel wrappers run in each forward pass."""

import contextlib
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from survext.distributed._collectives import all_gather_objects, is_distributed


class ParallelModules:
    """The parallel wrappers in a model, at any depth: `torch.compile` may wrap one in turn."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._ddp_modules = [
            module for module in model.modules() if isinstance(module, DistributedDataParallel)
        ]
        if any(module.static_graph for module in self._ddp_modules):
            raise ValueError(
                "DistributedDataParallel cannot accumulate gradients with static_graph=True"
            )

    @contextlib.contextmanager
    def disable_gradient_sync(self) -> Iterator[None]:
        """Enters each wrapper's `no_sync`. A FullyShardedDataParallel has one only at its root."""
        with contextlib.ExitStack() as stack:
            wrappers: list[nn.Module] = [*self._ddp_modules] or [self._model]
            for module in wrappers:
                stack.enter_context(getattr(module, "no_sync", contextlib.nullcontext)())
            yield

    @contextlib.contextmanager
    def preserve_buffer_broadcast(self) -> Iterator[None]:
        """Restores, on exit, whether the next forward pass broadcasts rank 0's buffers.

        DistributedDataParallel broadcasts in the first forward pass of a step, and any forward pass
        under `no_sync` clears that flag. A pass that is to be repeated must not consume it.
        """
        flags = [module.require_forward_param_sync for module in self._ddp_modules]
        try:
            yield
        finally:
            for module, flag in zip(self._ddp_modules, flags, strict=True):
                module.require_forward_param_sync = flag

    @contextlib.contextmanager
    def disable_buffer_broadcast(self) -> Iterator[None]:
        with self.preserve_buffer_broadcast():
            for module in self._ddp_modules:
                module.require_forward_param_sync = False
            yield

    def check_chunk_counts_match(self, chunk_count: int) -> None:
        """Raises on every rank if ranks that communicate in each forward pass disagree."""
        if not is_distributed():
            return
        chunk_counts = {dist.get_rank(): chunk_count}
        groups = _find_forward_groups(self._model)
        # Each all-gather includes the counts from the earlier groups, so a rank gets the counts of
        # a whole device mesh from one group for each of its dimensions.
        for group, device in groups.items():
            for other_counts in all_gather_objects(dict(chunk_counts), group, device):
                chunk_counts |= other_counts
        if len(set(chunk_counts.values())) > 1:
            raise ValueError(
                "all ranks must pass the same number of chunks, because model communicates in "
                "every forward pass (FSDP, tensor parallelism or SyncBatchNorm); got "
                f"{dict(sorted(chunk_counts.items()))} by rank. Split each rank's rows with "
                "tensor_split(chunk_count)"
            )


def _find_forward_groups(model: nn.Module) -> "dict[dist.ProcessGroup | None, torch.device]":
    """Returns the process groups of the model's per-forward collectives, each with its device."""
    # These modules are slow to import, and missing from builds without torch.distributed.
    from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
    from torch.distributed.tensor import DTensor

    groups: dict[dist.ProcessGroup | None, torch.device] = {}
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()  # Its parameters are DTensors only while they are sharded.
        elif isinstance(module, FullyShardedDataParallel):
            groups[module.process_group] = module.compute_device or torch.device("cpu")
        elif isinstance(module, nn.SyncBatchNorm) and module.training:
            tensor = next(iter([*module.parameters(), *module.buffers(), *model.parameters()]))
            groups[module.process_group] = tensor.device
    meshes = (each.device_mesh for each in model.parameters() if isinstance(each, DTensor))
    for mesh in dict.fromkeys(meshes):
        # A device without an index is the current one, which creating the mesh has set.
        groups |= dict.fromkeys(mesh.get_all_groups(), torch.device(mesh.device_type))
    return groups
