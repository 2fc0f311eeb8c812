"""Attaches a gradient formula to an operator, for autograd, tracing and torch.func alike."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import Function

from survext._common.torch_internals import eager_only, needs_autograd_function
from survext.ops._library import Operator, register_autograd


def make_differentiable(
    operator: Operator, setup_context: Callable[..., None], backward: Callable[..., Any]
) -> Operator:
    """Returns a function that calls `operator`, and is differentiable in reverse mode.

    The formula is registered on the operator itself, so a graph from torch.export or torch.compile
    keeps it. torch.func does not support a registered formula, and forward mode would silently drop
    the tangent, so both get the same formula in a Function, which raises for forward mode.
    """
    register_autograd(operator, setup_context, backward)
    methods = {
        "forward": staticmethod(lambda *args: operator(*args)),
        "setup_context": staticmethod(setup_context),
        "backward": staticmethod(backward),
    }
    function: Any = type("SurvextOperator", (Function,), {**methods, "generate_vmap_rule": True})
    apply_function = eager_only(function.apply)  # Dynamo cannot trace a Function in a transform.

    def call(*args: Any) -> Any:
        return apply_function(*args) if needs_autograd_function() else operator(*args)

    return call


def compute_vjp(function: Callable[..., Any], grad_output: Any, *primals: torch.Tensor) -> Any:
    """Returns the gradient of a plain-PyTorch `function` in each of `primals`."""
    return torch.func.vjp(function, *primals)[1](grad_output)
