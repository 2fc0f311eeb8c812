"""Decides whether this build's CUDA kernels run on a device, and warns if they do not."""

import functools
import re
import warnings
from collections.abc import Sequence

import torch

from survext import _core
from survext._common import cuda_support
from survext._common.torch_internals import mark_result_constant

_reported_problems: set[str] = set()


def _has_machine_code(entries: Sequence[str], architecture: int) -> bool:
    """Machine code runs on later GPUs of its major version, unless its suffix is "a"."""
    for entry in entries:
        if match := re.fullmatch(r"(\d+)([af]?)(-real)?", entry):
            compiled = int(match[1])
            last = compiled if match[2] == "a" else compiled // 10 * 10 + 9
            if compiled <= architecture <= last:
                return True
    return False


def _has_ptx(entries: Sequence[str], architecture: int) -> bool:
    """PTX without a suffix can be compiled for any later GPU."""
    matches = (re.fullmatch(r"(\d+)(-virtual)?", entry) for entry in entries)
    return any(match and int(match[1]) <= architecture for match in matches)


def _find_cause(driver_version: tuple[int, int] | None, architecture: int | None) -> str | None:
    """Returns why an NVIDIA GPU cannot run this build, or None if no reason is known."""
    if not _core.CUDA_VERSION:
        return "it was built without CUDA"
    major, minor = map(int, _core.CUDA_VERSION.split(".")[:2])
    driver_version = driver_version or (major, minor)
    old_driver = "it was built with CUDA {}.{}, and the driver supports CUDA {}.{}".format(
        major, minor, *driver_version
    )
    if driver_version[0] < major:
        return old_driver
    entries = _core.CUDA_ARCHITECTURES.split()
    if architecture is None or _has_machine_code(entries, architecture):
        return None
    missing = f"the GPU has architecture {architecture}, and the build has {', '.join(entries)}"
    if not _has_ptx(entries, architecture):
        return missing
    # Machine code runs on any driver of the same major version, but PTX needs the minor one too.
    if driver_version < (major, minor):
        return f"{missing}, whose PTX cannot be loaded: {old_driver}"
    return None


def find_cuda_problem(device_index: int) -> str | None:
    """Returns why the kernels cannot run on a device, and the remedy, or None if they can."""
    if torch.version.hip:
        return (
            "torch is a ROCm build, and the kernels are for NVIDIA GPUs. The CPU kernels may be "
            "faster: to use them, pass log_hz.cpu()"
        )
    architecture = None
    if torch.cuda.is_available():  # Fake tensors can be on a device that does not exist.
        major, minor = torch.cuda.get_device_capability(device_index)
        architecture = 10 * major + minor
    driver_version = cuda_support.get_driver_cuda_version()
    if (cause := _find_cause(driver_version, architecture)) is None:
        return None
    driver_major = None if driver_version is None else driver_version[0]
    return f"{cause}. {cuda_support.format_remedy(driver_major, architecture)}"


@functools.cache
def _check_device(device_index: int) -> bool:
    problem = find_cuda_problem(device_index)
    if problem is not None and problem not in _reported_problems:
        _reported_problems.add(problem)
        warnings.warn(
            f"survext uses its slower PyTorch reference on cuda:{device_index}, because {problem}",
            stacklevel=2,
        )
    return problem is None


@mark_result_constant
def has_cuda_kernels(device_index: int) -> bool:
    """Returns whether the kernels run on a device. If not, it warns once for each cause."""
    return _check_device(device_index)
