"""Which CUDA toolkit suits a driver and a GPU, and what to tell a user who lacks it.

The build runs this file by its path, without torch, so it may import only the standard library.
An architecture is a compute capability times 10, such as 86.
"""

import ctypes

# By CUDA major version: the oldest driver release, and the oldest architecture, that it supports.
# CUDA 12 supports older GPUs too, but the kernels use `__grid_constant__`, which needs 7.0.
MIN_DRIVER_RELEASE = {12: 525, 13: 580}
MIN_ARCHITECTURE = {12: 70, 13: 75}

REINSTALL_COMMAND = "SURVEXT_CUDA=ON pip install --force-reinstall --no-deps --no-cache-dir ."


def get_driver_cuda_version() -> tuple[int, int] | None:
    """Returns the newest CUDA version that the driver supports, or None without a driver.

    This does not initialize CUDA, and it accounts for a forward-compatibility package.
    """
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    if library.cuDriverGetVersion(ctypes.byref(version)) != 0:
        return None
    return version.value // 1000, version.value % 1000 // 10


def supports_cuda(major: int, driver_cuda_major: int | None, architecture: int | None) -> bool:
    """Returns whether CUDA `major` runs on a driver and a GPU. None means unknown, and passes."""
    return (driver_cuda_major is None or driver_cuda_major >= major) and (
        architecture is None or architecture >= MIN_ARCHITECTURE[major]
    )


def format_remedy(driver_cuda_major: int | None, architecture: int | None) -> str:
    """Returns the steps that give a working CUDA build for a driver and a GPU."""
    reinstall = f"in survext's source directory, run `{REINSTALL_COMMAND}`"
    if supports_cuda(13, driver_cuda_major, architecture):
        return f"To build the kernels for this machine (no CUDA toolkit is needed), {reinstall}"
    if not supports_cuda(12, None, architecture):
        return "The kernels need a GPU of compute capability 7.0 or later"
    steps = "install nvcc 12 (`conda install -c conda-forge cuda-nvcc=12.9`)"
    if not supports_cuda(12, driver_cuda_major, None):
        steps += f" and a driver of {MIN_DRIVER_RELEASE[12]} or later"
    if supports_cuda(13, None, architecture):
        steps = f"update the NVIDIA driver to {MIN_DRIVER_RELEASE[13]} or later, or {steps}"
    return f"To build the kernels for this machine, {steps}. Then, {reinstall}"
