"""Builds a twice differentiable loss from a native forward pass, backward pass and reference.

A call takes one of two paths to the same kernels:

- The direct path, for plain tensors in eager mode: one autograd Function that calls the binding.
  Small batches are bound by host time, so it skips the dispatcher and the Python validation. The
  binding accepts only arguments that validation would pass unchanged.
- The operators, for everything else: tracing, transforms, dispatch modes and tensor subclasses.
"""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar, get_type_hints

import torch
from torch import Tensor
from torch.autograd import Function

from survext._backend.launch import find_backend, get_backend
from survext._backend.tensors import PLAIN_TYPES
from survext._common.dtypes import get_result_dtype
from survext._common.torch_internals import is_eager, make_direct_apply
from survext._core import Backend
from survext._validation.deferred import handle_status
from survext._validation.policy import resolve_checks
from survext._validation.violations import InvalidValueError
from survext.ops._autograd import compute_vjp, make_differentiable
from survext.ops._library import MapAtOnce, Operator, define_operator, format_schema_arguments

Inputs = TypeVar("Inputs", bound=NamedTuple)


def _get_row_loss_shape(inputs: Any) -> tuple[int, ...]:
    return (inputs.time.shape[0],) if inputs.reduction == "none" else ()


class NativeLoss(Generic[Inputs]):
    """Defines the operators `<name>_forward`, `<name>_forward_checked` and `<name>_backward`.

    Args:
        name: The prefix of the operators' names, and of two methods of the native `Backend`:
            `<name>_forward(inputs, checks)` and `<name>_backward(inputs, grad_output, state)`.
        inputs_type: The loss's NamedTuple in `_common/loss_inputs.py`.
        get_state_size: The number of int64 elements of the state, for possibly symbolic inputs.
        layout: The coefficients of that size; see `define_operator`.
        check_values: Raises InvalidValueError for the invalid value that a kernel has detected.
        compute_reference: The loss in plain PyTorch, which gives the second derivatives.
        get_loss_shape: The shape of the loss. By default (n,) for "none", and otherwise ().
        kernel_name: The prefix of the two methods, if it is not `name`.
        map_forward, map_backward: The operators' `map_at_once`; see `define_operator`.
    """

    def __init__(
        self,
        name: str,
        inputs_type: type[Inputs],
        get_state_size: Callable[[Inputs], int],
        layout: object,
        check_values: Callable[[Inputs], None],
        compute_reference: Callable[[Inputs], Tensor],
        get_loss_shape: Callable[[Inputs], tuple[int, ...]] = _get_row_loss_shape,
        kernel_name: str | None = None,
        map_forward: MapAtOnce | None = None,
        map_backward: MapAtOnce | None = None,
    ) -> None:
        self._make_inputs: Callable[[Any], Any] = inputs_type._make
        self._forward_name = f"{kernel_name or name}_forward"
        self._backward_name = f"{kernel_name or name}_backward"
        self._get_state_size, self._get_loss_shape = get_state_size, get_loss_shape
        self._map_forward = map_forward
        self._check_values, self._compute_reference = check_values, compute_reference
        annotations = get_type_hints(inputs_type).values()
        self._tensor_count = sum(each in (Tensor, Tensor | None) for each in annotations)

        arguments = format_schema_arguments(inputs_type)
        self.forward_operator = self._define_forward(f"{name}_forward", arguments, layout, False)
        self.checked_forward_operator = self._define_forward(
            f"{name}_forward_checked", arguments, layout, True
        )
        self.backward_operator = define_operator(
            f"{name}_backward(Tensor grad_output, Tensor state, {arguments}) -> Tensor",
            self._run_backward_kernel,
            lambda grad_output, state, log_hz, *rest: torch.empty_like(log_hz),
            layout,
            map_at_once=map_backward,
        )
        # Without a formula of its own, autograd would take the backward pass's derivative to be 0.
        self._call_backward = make_differentiable(
            self.backward_operator, self._setup_backward_context, self._compute_second_derivatives
        )
        self._call_forward, self._call_checked_forward = (
            make_differentiable(operator, self._setup_forward_context, self._differentiate_forward)
            for operator in (self.forward_operator, self.checked_forward_operator)
        )
        self._apply_direct = make_direct_apply(self._define_direct_function(name))

    def try_direct_path(self, inputs: Inputs, checks: bool | None) -> Tensor | None:
        """Returns the loss, or None if `inputs` need validation, conversion or the dispatcher.

        `inputs` and `checks` are the caller's arguments, and may hold values of any type.
        """
        if not is_eager():
            return None
        log_hz = inputs[0]
        if type(log_hz) not in PLAIN_TYPES or (backend := find_backend(log_hz)) is None:
            return None
        try:
            call = backend, inputs, resolve_checks(checks, log_hz.is_cpu)
            loss: Tensor = self._apply_direct(log_hz, call)
        except InvalidValueError:
            raise
        except (TypeError, ValueError):  # The binding rejected an argument.
            return None
        return loss

    def compute(self, inputs: Inputs, checks: bool | None) -> Tensor:
        """Returns the loss of validated `inputs` on one device. `checks` has been resolved."""
        loss = self.try_direct_path(inputs, checks)
        if loss is not None:
            return loss
        call = self._call_checked_forward if checks else self._call_forward
        outputs: tuple[Tensor, Tensor] = call(*inputs, checks)
        return outputs[0]

    def run_forward(
        self, backend: Backend, inputs: Inputs, checks: bool | None
    ) -> tuple[Tensor, Tensor]:
        """Returns the loss and the state, without autograd. `checks` has been resolved."""
        loss, state, status = getattr(backend, self._forward_name)(inputs, checks)
        if status and handle_status(status, checks):
            self._check_values(inputs)
        return loss, state

    def _define_forward(self, name: str, arguments: str, layout: object, checked: bool) -> Operator:
        def run_kernel(*args: Any) -> tuple[Tensor, Tensor]:
            inputs, checks = self._make_inputs(args[:-1]), args[-1]
            return self.run_forward(get_backend(inputs.log_hz), inputs, checks)

        def allocate_outputs(*args: Any) -> tuple[Tensor, Tensor]:
            inputs = self._make_inputs(args[:-1])
            shape = self._get_loss_shape(inputs)
            return (
                inputs.log_hz.new_empty(shape, dtype=get_result_dtype(inputs.log_hz)),
                inputs.log_hz.new_empty(self._get_state_size(inputs), dtype=torch.int64),
            )

        schema = f"{name}({arguments}, bool? checks) -> (Tensor, Tensor)"
        return define_operator(
            schema,
            run_kernel,
            allocate_outputs,
            layout,
            synchronizes=checked,
            map_at_once=self._map_forward,
        )

    def _run_backward_kernel(self, grad_output: Tensor, state: Tensor, *args: Any) -> Tensor:
        run_backward = getattr(get_backend(state), self._backward_name)
        grad: Tensor = run_backward(self._make_inputs(args), grad_output, state)
        return grad

    def save_inputs(self, ctx: Any, extra_tensor: Tensor | None, inputs: tuple[Any, ...]) -> None:
        """`ctx` holds tensors only through save_for_backward, so that hooks see all of them."""
        ctx.save_for_backward(extra_tensor, *inputs[: self._tensor_count])
        ctx.options = inputs[self._tensor_count :]

    def load_inputs(self, ctx: Any) -> tuple[Tensor, Any]:
        saved = ctx.saved_tensors
        return saved[0], self._make_inputs(saved[1:] + ctx.options)

    def _define_direct_function(self, name: str) -> type[Function]:
        def forward(ctx: Any, log_hz: Tensor, call: tuple[Backend, Any, bool | None]) -> Tensor:
            ctx.backend, inputs, checks = call
            loss, state = self.run_forward(ctx.backend, inputs, checks)
            self.save_inputs(ctx, state, inputs)
            return loss

        def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
            state, inputs = self.load_inputs(ctx)
            if is_eager() and not torch.is_grad_enabled():
                try:
                    run_backward = getattr(ctx.backend, self._backward_name)
                    return run_backward(inputs, grad_output, state), None
                except TypeError:  # A tensor is not plain, and the dispatcher will resolve it.
                    pass
            return self._call_backward(grad_output, state, *inputs), None

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        return type(f"{name.capitalize()}Loss", (Function,), methods)

    def _setup_forward_context(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.set_materialize_grads(False)  # Or autograd would allocate zeros for the state.
        self.save_inputs(ctx, output[1], inputs[:-1])

    def _differentiate_forward(
        self, ctx: Any, grad_output: Tensor | None, _: None
    ) -> tuple[Tensor | None, ...]:
        state, inputs = self.load_inputs(ctx)
        grad = None if grad_output is None else self._call_backward(grad_output, state, *inputs)
        return grad, *[None] * len(inputs)  # For the other inputs, and for `checks`.

    def _setup_backward_context(self, ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        self.save_inputs(ctx, inputs[0], inputs[2:])

    def _compute_second_derivatives(self, ctx: Any, direction: Tensor) -> tuple[Tensor | None, ...]:
        grad_output, inputs = self.load_inputs(ctx)

        def compute_loss(log_hz: Tensor) -> Tensor:
            return self._compute_reference(inputs._replace(log_hz=log_hz))

        def compute_gradient(grad_output: Tensor, log_hz: Tensor) -> Any:
            return compute_vjp(compute_loss, grad_output, log_hz)[0]

        grads = compute_vjp(compute_gradient, direction, grad_output, inputs.log_hz)
        return grads[0], None, grads[1], *[None] * (len(inputs) - 1)
