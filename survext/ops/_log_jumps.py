"""Defines the operator that gives the jumps of a baseline hazard, from a loss's forward pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from survext._backend import launch
from survext.ops._autograd import compute_vjp, make_differentiable
from survext.ops._library import Operator, define_operator, format_schema_arguments
from survext.ops._native_loss import Inputs, NativeLoss


def define_log_jumps(
    name: str,
    inputs_type: type[Inputs],
    native_loss: NativeLoss[Inputs],
    compute_reference: Callable[[Inputs], Tensor],
) -> tuple[Operator, Operator]:
    """Returns the operator `<name>_log_jumps(check, *inputs)`, and its differentiable call.

    The kernel is `Backend.compute_<name>_log_jumps`. Few programs differentiate a baseline, so the
    gradient comes from `compute_reference`.
    """

    def run_kernel(check: bool, *fields: Any) -> Any:
        inputs, backend = inputs_type._make(fields), launch.get_backend(fields[0])
        _, state = native_loss.run_forward(backend, inputs, check)
        return getattr(backend, f"compute_{name}_log_jumps")(inputs, state)

    def allocate_output(check: bool, log_hz: Tensor, *other_fields: Any) -> Tensor:
        return log_hz.new_empty(log_hz.shape[0], dtype=torch.float64)

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        native_loss.save_inputs(ctx, None, inputs[1:])

    def differentiate(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        _, inputs = native_loss.load_inputs(ctx)
        (grad,) = compute_vjp(
            lambda log_hz: compute_reference(inputs._replace(log_hz=log_hz)),
            grad_output,
            inputs.log_hz,
        )
        return None, grad, *[None] * (len(inputs) - 1)

    schema = f"{name}_log_jumps(bool check, {format_schema_arguments(inputs_type)}) -> Tensor"
    operator = define_operator(schema, run_kernel, allocate_output, synchronizes=True)
    return operator, make_differentiable(operator, setup_context, differentiate)
