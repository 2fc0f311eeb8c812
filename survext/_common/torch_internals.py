"""Wrappers of PyTorch's private API. Every use of `torch._C` is in this module."""

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch.autograd import forward_ad

P = ParamSpec("P")
T = TypeVar("T")

are_functorch_transforms_active = torch._C._are_functorch_transforms_active


def is_eager() -> bool:
    """Returns whether no compiler, transform, mode or tracer is observing tensor operations."""
    return not (
        torch.compiler.is_dynamo_compiling()  # The other compilers run under a dispatch mode.
        or are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._is_tracing()
    )


def needs_autograd_function() -> bool:
    """Returns whether torch.func or forward-mode differentiation is active."""
    return are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_zero_tensor(tensor: torch.Tensor) -> bool:
    """Returns whether `tensor` is autograd's representation of zeros, which has no storage."""
    return tensor._is_zerotensor()


def make_direct_apply(function: Any) -> Callable[..., Any]:
    """Returns the `apply` of an autograd Function, with no Python wrapper around either pass.

    The wrappers serve torch.func and the alias `vjp`, and their time matters for a small batch.
    """
    function._backward_cls.apply = function.backward
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply
    return apply


class CudaRuntime(NamedTuple):
    """What the native module calls to select a stream and a device, each with a device index.

    `torch.cuda.Stream` and `torch.cuda.device` wrap these, and take as long as a kernel launch.
    """

    get_current_stream: Callable[[int], int]  # Returns the cudaStream_t.
    exchange_device: Callable[[int], int]  # Makes it current, and returns the previous index.
    restore_device: Callable[[int], int]  # The same, without creating a context on the device.


def get_cuda_runtime() -> CudaRuntime:
    return CudaRuntime(
        get_current_stream=torch._C._cuda_getCurrentRawStream,
        exchange_device=torch.cuda._exchange_device,
        restore_device=torch.cuda._maybe_exchange_device,
    )


def mark_result_constant(function: Callable[P, T]) -> Callable[P, T]:
    """`torch.compiler.assume_constant_result`, without importing the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def eager_only(function: Callable[P, T]) -> Callable[P, T]:
    """`torch.compiler.disable`, applied lazily because importing the compiler takes seconds."""
    get_disabled = functools.cache(lambda: torch.compiler.disable(function))

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if torch.compiler.is_compiling():
            target = torch.compiler.disable(function)
        else:  # Dynamo may have skipped this frame and still intercept the next one.
            target = get_disabled() if "torch._dynamo" in sys.modules else function
        result: T = target(*args, **kwargs)
        return result

    return call
