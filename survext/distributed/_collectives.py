"""Collectives between ranks that each hold a shard of a batch's rows."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import Function

T = TypeVar("T")


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def validate_group(group: "dist.ProcessGroup | None") -> None:
    if dist.get_rank(group) < 0:
        raise ValueError(f"rank {dist.get_rank()} is not a member of group")


def all_gather_objects(
    value: T, group: "dist.ProcessGroup | None", device: torch.device
) -> list[T]:
    """Returns every rank's `value`, in rank order. `device` holds the rank's tensors.

    NCCL sends objects from the current CUDA device. That is device 0 on every rank unless the
    program has set it, so `device` is made current for the call.
    """
    values: list[Any] = [None] * dist.get_world_size(group)
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        dist.all_gather_object(values, value, group)
    return values


def run_on_all_ranks(
    function: Callable[[], T], group: "dist.ProcessGroup | None", device: torch.device
) -> list[T]:
    """Returns every rank's result of `function()`.

    If it raises TypeError or ValueError on any rank, all ranks raise that error, so that none
    blocks in a later collective.
    """
    local_result, local_error = None, None
    try:
        local_result = function()
    except (TypeError, ValueError) as error:
        local_error = error
    results: list[Any] = all_gather_objects((local_result, local_error), group, device)
    for rank, (_, rank_error) in enumerate(results):
        if rank_error is not None:
            raise type(rank_error)(f"on rank {rank}: {rank_error}") from local_error
    return [result for result, _ in results]


@dataclass
class Sharding:
    """The global batch is the ranks' rows in rank order. Rank r holds `row_counts[r]` of them."""

    row_counts: list[int]
    group: "dist.ProcessGroup | None"

    @property
    def local_slice(self) -> slice:
        """This rank's rows of the global batch."""
        rank = dist.get_rank(self.group)
        return slice(sum(self.row_counts[:rank]), sum(self.row_counts[: rank + 1]))

    def all_gather(self, *tensors: Tensor) -> list[Tensor]:
        """Returns the global rows of each local tensor. One collective sends them all, as bytes."""
        # A multiple of 8 rows keeps each tensor's offset in the message aligned for every dtype.
        capacity = max(self.row_counts) // 8 * 8 + 8
        padded_tensors = [
            torch.cat([tensor, tensor.new_zeros(capacity - len(tensor), *tensor.shape[1:])])
            for tensor in tensors
        ]
        message = torch.cat([padded.flatten().view(torch.uint8) for padded in padded_tensors])
        messages = [torch.empty_like(message) for _ in self.row_counts]
        dist.all_gather(messages, message, self.group)

        global_tensors, offset = [], 0
        for padded in padded_tensors:
            byte_slice = slice(offset, offset + padded.nbytes)
            shards = [
                received[byte_slice].view(padded.dtype).view(padded.shape)[:row_count]
                for received, row_count in zip(messages, self.row_counts, strict=True)
            ]
            global_tensors.append(torch.cat(shards))
            offset = byte_slice.stop
        return global_tensors

    def all_reduce_sum(self, values: Tensor) -> None:
        dist.all_reduce(values, group=self.group)

    def all_reduce_log_scaled_sum(self, values: Tensor) -> None:
        """Sums in place a (count, 2) tensor whose row (m, s) stands for m * exp(s)."""
        log_scale = values[:, 1].masked_fill(values[:, 0] == 0, -torch.inf)
        max_log_scale = log_scale.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(max_log_scale, dist.ReduceOp.MAX, self.group)
        max_log_scale.nan_to_num_(neginf=0)
        mantissa = values[:, 0] * (log_scale - max_log_scale).exp()
        self.all_reduce_sum(mantissa)
        values[:, 0], values[:, 1] = mantissa, max_log_scale


class AllGatherRows(Function):
    """Gathers the global rows, for a computation that every rank then repeats.

    Every rank therefore computes the whole gradient, and the backward pass only slices it.
    """

    @staticmethod
    def forward(ctx: Any, local_rows: Tensor, sharding: Sharding) -> Tensor:
        ctx.local_slice = sharding.local_slice
        return sharding.all_gather(local_rows)[0]

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        return grad_output[ctx.local_slice], None


class LocalLoss(Function):
    """Maps the global loss to a rank's result: the scalar itself, or the terms of the local rows.

    The gradient is multiplied by the world size, because DistributedDataParallel divides by it.
    """

    @staticmethod
    def forward(ctx: Any, global_loss: Tensor, sharding: Sharding) -> Tensor:
        ctx.sharding = sharding
        return (global_loss[sharding.local_slice] if global_loss.ndim else global_loss).clone()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        if torch.is_grad_enabled():
            raise RuntimeError("the distributed loss has no second derivatives (create_graph=True)")
        if grad_output.ndim:
            grad_output = ctx.sharding.all_gather(grad_output)[0]
        return grad_output * len(ctx.sharding.row_counts), None
