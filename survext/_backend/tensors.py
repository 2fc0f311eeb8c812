"""Converts tensors that the native module would reject into tensors that it can read."""

import torch
from torch import Tensor

from survext._common.torch_internals import is_zero_tensor

PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def materialize_tensor(name: str, tensor: Tensor) -> Tensor:
    """Returns a plain tensor that has the values of `tensor` in its own storage.

    It copies only if it must, and keeps the autograd graph. Operators need it only for subclasses,
    because the dispatcher resolves lazy negations, ZeroTensors and wrappers before it calls them.

    Raises:
        TypeError: `tensor` is a wrapper subclass whose operations return wrappers, as DTensor is.
    """
    if type(tensor) not in PLAIN_TYPES:
        if _is_wrapper(tensor):  # The clone of an AsyncCollectiveTensor is a plain tensor.
            tensor = tensor.clone()
        if _is_wrapper(tensor):
            raise TypeError(f"{name} must be a plain torch.Tensor; got {type(tensor).__name__}")
        tensor = tensor.as_subclass(Tensor)
    return tensor.clone() if is_zero_tensor(tensor) else tensor.resolve_neg()


def _is_wrapper(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
