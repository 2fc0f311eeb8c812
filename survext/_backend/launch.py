"""The `Backend` of each device. Its methods check their tensors and launch the kernels."""

import atexit
import os

import torch
from torch import Tensor

from survext import _core
from survext._backend import loader
from survext._backend.cuda_compatibility import has_cuda_kernels
from survext._common.torch_internals import get_cuda_runtime
from survext._validation.deferred import warn_of_violations

CPU = torch.device("cpu")


def attach_violation_flags(backend: _core.Backend, pin_memory: bool = False) -> _core.Backend:
    """Gives `backend` the host memory in which its kernels report invalid labels."""
    size = _core.STATUS_BIT_COUNT
    backend.set_violation_flags(
        torch.zeros(size, dtype=torch.int32, device=CPU, pin_memory=pin_memory)
    )
    return backend


cpu_backend = attach_violation_flags(_core.Backend(loader.select_cpu_target(), CPU))
_cuda_backends: dict[int, _core.Backend] = {}  # By device index.


def _create_cuda_backend(device: torch.device) -> _core.Backend:
    backend = _core.Backend(_core.Target.cuda, device, get_cuda_runtime())
    # Allocating pinned memory would invalidate a graph capture, so a device's first call reports
    # no violations if it is being captured.
    if torch.cuda.is_current_stream_capturing():
        return backend
    # A captured graph holds the address of the flags, so a cached backend is never replaced.
    return _cuda_backends.setdefault(device.index, attach_violation_flags(backend, pin_memory=True))


def find_backend(tensor: Tensor) -> _core.Backend | None:
    """Returns the backend of `tensor`'s device, or None if it has none."""
    if tensor.is_cpu:
        return cpu_backend
    if not tensor.is_cuda:
        return None
    if (backend := _cuda_backends.get(device_index := tensor.get_device())) is not None:
        return backend
    return _create_cuda_backend(tensor.device) if has_cuda_kernels(device_index) else None


def get_backend(tensor: Tensor) -> _core.Backend:
    backend = find_backend(tensor)
    if backend is None:
        raise ValueError(f"survext has no kernels for {tensor.device} in this build")
    return backend


def has_kernel(tensor: Tensor) -> bool:
    """Returns whether the operators accept `tensor`'s device. Unlike `find_backend`, it traces."""
    if tensor.is_cuda:
        return has_cuda_kernels(tensor.device.index)
    return tensor.is_cpu or tensor.is_meta


def get_kernel_device(tensor: Tensor) -> torch.device:
    """Returns `tensor`'s device if it has kernels, and otherwise the CPU."""
    return tensor.device if has_kernel(tensor) else CPU


@atexit.register
def _warn_of_pending_violations(importing_process: int = os.getpid()) -> None:
    """Replaying a CUDA graph runs no Python, so there may have been no later call to warn."""
    if os.getpid() == importing_process:  # A forked child must not read pinned memory.
        for backend in _cuda_backends.values():
            warn_of_violations(backend.take_violations())
