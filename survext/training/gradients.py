"""The gradient of any loss of a batch whose activations do not fit in memory."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from survext.training._chunked_model import ChunkedModel, check_passes_match, validate_output_type
from survext.training._row_buffer import RowBuffer


def accumulate_gradients(
    model: nn.Module, chunks: Iterable[Any], loss: Callable[[Tensor], Tensor]
) -> Tensor:
    """Adds to `.grad` the gradient of `loss(torch.cat([model(chunk) for chunk in chunks]))`.

    A Cox loss is not a sum over chunks, so a backward pass per chunk would use the wrong risk sets.
    The first pass runs the model on all chunks, and differentiates the loss with respect to their
    outputs. The second pass runs each chunk again, forward and backward. Only one chunk's
    activations are in memory at a time.

    Both passes draw the same random numbers from torch, and buffers such as batch-norm statistics
    are updated once. Under DistributedDataParallel, buffers are broadcast and gradients averaged as
    in an ordinary step, and ranks may have different numbers of chunks. FSDP, tensor parallelism
    and SyncBatchNorm communicate in every forward pass, so there unequal numbers of chunks raise
    ValueError on every rank. If the two passes give different outputs, it raises RuntimeError.

    Args:
        model: Returns a tensor with one row for each row of a chunk.
        chunks: At least one. Each is the model's only argument: a tensor, or a tuple or dict of
            tensors. The iterable is read once, into a list.
        loss: Maps the concatenated outputs to a scalar. With a GradScaler, it returns the scaled
            loss.

    Returns:
        The value of `loss`, detached.

    Example:
        >>> from survext import neg_partial_log_likelihood
        >>> model, covariates = nn.Linear(3, 1), torch.randn(100, 3)
        >>> event, time = torch.rand(100) < 0.6, torch.rand(100)
        >>> def compute_loss(log_hz):
        ...     return neg_partial_log_likelihood(log_hz, event, time)
        >>> loss = accumulate_gradients(model, covariates.split(25), compute_loss)
        >>> model.weight.grad.shape
        torch.Size([1, 3])
    """
    chunked_model = ChunkedModel(model, chunks)
    first_outputs, second_outputs = RowBuffer(), RowBuffer()
    row_ranges: list[slice] = []
    requires_grad: list[bool] = []

    def store_output(index: int, output: Any) -> None:
        row_ranges.append(first_outputs.append(validate_output_type(output).detach()))
        requires_grad.append(output.requires_grad)

    with torch.enable_grad():
        chunked_model.run_first_pass(store_output)
        leaf = first_outputs.get_rows().detach().requires_grad_(any(requires_grad))
        value = loss(leaf.clone())  # `loss` may write to its argument.
        with torch.autocast(value.device.type, enabled=False):
            value.backward()
        gradient = leaf.grad

        def get_grad_output(index: int, output: Tensor) -> Tensor | None:
            second_outputs.append(output)
            if gradient is None or not requires_grad[index]:
                return None
            return gradient[row_ranges[index]].to(output.dtype)

        has_gradient = [each and gradient is not None for each in requires_grad]
        chunked_model.run_second_pass(has_gradient, get_grad_output)
    check_passes_match(first_outputs.get_rows(), second_outputs.get_rows())
    return value.detach()
