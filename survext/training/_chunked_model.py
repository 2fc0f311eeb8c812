"""Runs a model on a list of chunks twice, with the side effects of running it once."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import get_device_states, set_device_states

from survext.distributed._parallel_modules import ParallelModules
from survext.training._row_buffer import RowBuffer

# Nondeterministic kernels make the two passes differ by less than this relative L2 norm.
_OUTPUT_TOLERANCE = 0.01


class _RandomStates:
    """Snapshots of the generators of the CPU and of the other devices that hold `tensors`."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._tensors = list({each.device: each for each in tensors if not each.is_cpu}.values())
        self._devices = get_device_states(*self._tensors)[0] if self._tensors else []
        self._buffers = [RowBuffer() for _ in range(1 + len(self._devices))]

    def save(self) -> int:
        """Returns the index of the new snapshot."""
        device_states = get_device_states(*self._tensors)[1] if self._devices else []
        for buffer, state in zip(
            self._buffers, [torch.get_rng_state(), *device_states], strict=True
        ):
            buffer.append(state[None])
        return self._buffers[0].row_count - 1

    def restore(self, index: int) -> None:
        # A generator may ignore the storage offset of its state, hence the copies.
        cpu_state, *device_states = (each.get_rows()[index].clone() for each in self._buffers)
        torch.set_rng_state(cpu_state)
        if self._devices:
            set_device_states(
                self._devices, device_states, device_type=self._tensors[0].device.type
            )


@contextlib.contextmanager
def _use_buffer_copies(model: nn.Module) -> Iterator[None]:
    """Replaces the buffers with copies, and restores the originals on exit.

    A buffer that the model replaced with one of another shape is a cache that has grown. It is not
    restored, because the model may have recorded the new size in a plain attribute.
    """
    originals = [
        (module, name, buffer)
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
    ]
    copies = {buffer: buffer.clone() for buffer in model.buffers()}
    for module, name, buffer in originals:
        setattr(module, name, copies[buffer])
    try:
        yield
    finally:
        for module, name, buffer in originals:
            current = getattr(module, name)
            if current is None or current is copies[buffer] or current.shape == buffer.shape:
                setattr(module, name, buffer)


def _validate_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module; got {type(model).__name__}")
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise ValueError("model has uninitialized lazy layers. Call it once first")


def _run_backward(pairs: Iterable[tuple[Tensor, Tensor | None]]) -> None:
    """Backpropagates each (output, grad_output) pair, skipping those without a gradient."""
    if pairs := [pair for pair in pairs if pair[1] is not None]:
        outputs, grad_outputs = zip(*pairs, strict=True)
        with torch.autocast(outputs[0].device.type, enabled=False):
            torch.autograd.backward(outputs, grad_outputs)


def _map_tensors(function: Callable[[Tensor], Tensor], chunk: Any) -> Any:
    if isinstance(chunk, Tensor):  # The general case takes tens of microseconds.
        return function(chunk)
    return chunk if isinstance(chunk, int | str) else tree_map_only(Tensor, function, chunk)


class ChunkedModel:
    """A model and its inputs. Only one chunk's output and activations are in memory at a time.

    The constructor is a collective if the model communicates in every forward pass.
    """

    def __init__(self, model: nn.Module, chunks: Iterable[Any]) -> None:
        _validate_model(model)
        self._model, self._chunks = model, list(chunks)
        self._parallel_modules = ParallelModules(model)
        self._parallel_modules.check_chunk_counts_match(len(self._chunks))
        if not self._chunks:
            raise ValueError(
                "chunks is empty. For a batch without rows, pass one chunk without rows"
            )
        # Snapshot i is taken before the first forward pass of chunk i.
        self._random_states = _RandomStates((*model.parameters(), *model.buffers()))
        self._has_first_pass_run = False

    def run_first_pass(self, consume_output: Callable[[int, Any], None]) -> None:
        """Calls `consume_output(chunk index, output)` for each chunk. Changes no buffer.

        A repeated call draws the same random numbers. If a second pass follows, the caller must
        enable grad mode for this one too: some layers select another implementation without it.
        """
        if self._has_first_pass_run:
            self._random_states.restore(0)
        self._has_first_pass_run = True
        with (
            self._parallel_modules.disable_gradient_sync(),
            self._parallel_modules.preserve_buffer_broadcast(),
            _use_buffer_copies(self._model),
        ):
            for index, chunk in enumerate(self._chunks):
                self._random_states.save()
                # The model may write to its input.
                consume_output(index, self._model(_map_tensors(Tensor.clone, chunk)))

    def run_second_pass(
        self,
        has_gradient: Sequence[bool],
        get_grad_output: Callable[[int, Tensor], Tensor | None],
    ) -> None:
        """Runs each chunk forward and backward, and leaves the generators' states unchanged.

        `get_grad_output(chunk index, detached output)` is called for every chunk, in order. It
        returns the gradient of that output, or None where `has_gradient[chunk index]` is False.
        """
        final_snapshot_index = self._random_states.save()
        parallel_modules = self._parallel_modules
        detached_inputs: list[tuple[Tensor, Tensor]] = []

        def detach_leaf(tensor: Tensor) -> Tensor:
            """Chunks may share an upstream graph, which can be backpropagated only once."""
            if not tensor.requires_grad:
                return tensor
            leaf = tensor.detach().requires_grad_()
            detached_inputs.append((tensor, leaf))
            return leaf.clone()

        def run_forward(index: int) -> tuple[Tensor, Tensor | None]:
            self._random_states.restore(index)
            output: Tensor = self._model(_map_tensors(detach_leaf, self._chunks[index]))
            return output, get_grad_output(index, output.detach())

        # The last chunk that has a gradient triggers the one gradient all-reduce.
        indices = range(len(self._chunks))
        sync_index = max((index for index in indices if has_gradient[index]), default=indices[-1])
        with parallel_modules.disable_gradient_sync():
            for index in indices[:sync_index]:
                _run_backward([run_forward(index)])
        sync_pair = run_forward(sync_index)
        # Later chunks only update buffers. They run before the all-reduce, because
        # DistributedDataParallel takes a forward pass after it for the start of the next step.
        with parallel_modules.disable_gradient_sync(), parallel_modules.disable_buffer_broadcast():
            for index in indices[sync_index + 1 :]:
                run_forward(index)
        _run_backward([sync_pair])
        _run_backward((tensor, leaf.grad) for tensor, leaf in detached_inputs)
        self._random_states.restore(final_snapshot_index)


def validate_output_type(output: object) -> Tensor:
    if not isinstance(output, Tensor):
        raise TypeError(f"model must return a tensor; got {type(output).__name__}")
    return output


def check_passes_match(first_output: Tensor, second_output: Tensor) -> None:
    """Raises RuntimeError if the outputs of the two passes, or equal samples of them, differ."""
    is_finite = first_output.isfinite()  # A log hazard of -inf is valid, and has no difference.
    difference = (second_output - first_output).where(is_finite, 0).float().norm()
    magnitude = first_output.where(is_finite, 0).float().norm()
    tolerance = max(_OUTPUT_TOLERANCE, torch.finfo(first_output.dtype).eps ** 0.5)
    if difference > tolerance * magnitude:
        raise RuntimeError(
            f"the outputs of model differ between the two passes, by {difference / magnitude:.3g} "
            "in relative L2 norm, so the accumulated gradients are wrong. model may draw random "
            "numbers outside torch, or keep state outside its buffers"
        )
