"""Decides whether to build the CUDA kernels, with which nvcc, and for which architectures.

The backend calls `plan_cuda_build` to learn whether to download nvcc. The build calls it again, and
then finds the downloaded nvcc like any other. An architecture is a compute capability times 10.

`python -m build_support.cuda` prints the missing requirements, for a build without isolation.
"""

import importlib.metadata
import os
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

# Importing the module would import the package, which needs torch and the native module.
cuda_support = SimpleNamespace(
    **runpy.run_path(str(Path(__file__).parents[1] / "survext/_common/cuda_support.py"))
)

# PyPI has no nvcc for CUDA 12. With 13.0, the PTX also loads on the oldest CUDA 13 driver.
NVCC_REQUIREMENT = "cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]==13.0.*"
NVCC_REQUIREMENT_MAJOR = 13
DEFAULT_TOOLKIT_DIRECTORY = Path("/usr/local/cuda")


class UnusableCompilerError(Exception):
    """An nvcc cannot build kernels for this machine. The message continues "<path> ..."."""


@dataclass(frozen=True)
class Compiler:
    path: Path
    flags: tuple[str, ...] = ()


@dataclass(frozen=True)
class CudaPlan:
    compiler: Compiler | None = None  # None builds for the CPU only.
    architectures: tuple[str, ...] = ()  # Entries of CMake's CUDA_ARCHITECTURES.
    requirements: tuple[str, ...] = ()  # Packages that would provide the missing compiler.
    problem: str | None = None  # Why there is no compiler although one is needed, and the remedy.


def get_cuda_mode() -> str:
    """Returns SURVEXT_CUDA as "AUTO", "ON" or "OFF"."""
    value = os.environ.get("SURVEXT_CUDA") or "AUTO"
    if value.upper() not in ("AUTO", "ON", "OFF"):
        raise SystemExit(f"SURVEXT_CUDA must be AUTO, ON or OFF; got {value!r}")
    return value.upper()


def parse_architectures(value: str) -> list[str]:
    """Converts a list such as "8.0 8.6+PTX" or "80-real;90" to CMake's entries."""
    entries = re.findall(r"[^;,\s]+", value)
    entries = [re.sub(r"^sm_|\.|\+ptx$", "", entry.lower()) for entry in entries]
    if not all(re.fullmatch(r"\d{2,3}[af]?(-real|-virtual)?", entry) for entry in entries):
        raise SystemExit(
            "SURVEXT_CUDA_ARCHITECTURES must be native, all, or compute capabilities such as "
            f"'80;90'; got {value!r}"
        )
    return entries


def get_architecture_number(entry: str) -> int:
    return int(re.sub(r"\D", "", entry))


def run_command(*command: str | Path) -> subprocess.CompletedProcess[str]:
    """Runs a command, with stderr merged into stdout. One that cannot start or end has failed."""
    try:
        return subprocess.run(
            command,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            timeout=120,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(command, 1, str(error))


def query_gpus(field: str) -> list[tuple[int, int]]:
    """Returns a version field of nvidia-smi as (major, minor), for each GPU that reports it."""
    result = run_command("nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader")
    output = result.stdout if result.returncode == 0 else ""
    return [(int(major), int(minor)) for major, minor in re.findall(r"(?m)^(\d+)\.(\d+)", output)]


def detect_gpu_architectures() -> list[int]:
    return sorted({10 * major + minor for major, minor in query_gpus("compute_cap")})


def detect_driver_cuda_major() -> int | None:
    """Returns the newest CUDA major version that the driver supports, or None without a driver."""
    if version := cuda_support.get_driver_cuda_version():
        return int(version[0])
    # Some systems keep the driver's library outside the loader's search path.
    for release, _ in query_gpus("driver_version"):
        minimums: dict[int, int] = cuda_support.MIN_DRIVER_RELEASE
        return max((major for major in minimums if release >= minimums[major]), default=11)
    return None


def find_toolkit_compilers() -> list[Compiler]:
    """Returns the nvcc of each installed toolkit, in order of preference."""
    roots = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")]
    directories = [Path(root, "bin") for root in roots if root]
    directories += map(Path, os.get_exec_path())
    default = DEFAULT_TOOLKIT_DIRECTORY
    directories += [default / "bin", *sorted(default.parent.glob("cuda-*/bin"), reverse=True)]
    paths: dict[Path, Path] = {}  # By real path.
    for directory in directories:
        if path := shutil.which("nvcc", path=directory):
            paths.setdefault(Path(path).resolve(), Path(path).absolute())
    return [Compiler(path) for path in paths.values()]


def find_packaged_compilers() -> list[Compiler]:
    """Returns the nvcc of NVCC_REQUIREMENT, if that is installed."""
    try:
        files = importlib.metadata.files("nvidia-cuda-nvcc") or []
    except importlib.metadata.PackageNotFoundError:
        return []
    paths = [Path(file.locate()) for file in files if file.match("bin/nvcc")]
    # nvcc looks for the runtime in lib64, and the package has it in lib.
    return [Compiler(path, (f"-L{path.parents[1] / 'lib'}",)) for path in paths]


def select_architectures(supported: Sequence[int], gpus: Sequence[int]) -> list[str]:
    """Returns the entries for `gpus`, or for all GPUs in common use if there are none.

    Machine code runs on later GPUs of the same major version. An entry without "-real" also embeds
    PTX, which the driver compiles for any later GPU.
    """
    if gpus:
        nearest = {max((a for a in supported if a <= gpu), default=None) for gpu in gpus}
        return [str(architecture) for architecture in sorted(filter(None, nearest))]
    common = [a for a in (min(supported), 80, 90, 100, 120) if a in supported]
    return [str(a) if a == 90 else f"{a}-real" for a in dict.fromkeys(common)]


def check_compiler(
    compiler: Compiler, driver_cuda_major: int | None, gpus: Sequence[int], requested: Sequence[str]
) -> list[str]:
    """Returns the architectures to build with `compiler`, or raises UnusableCompilerError."""
    release = re.search(r"release (\d+)\.\d+", run_command(compiler.path, "--version").stdout)
    if release is None:
        raise UnusableCompilerError("does not run, or is not nvcc")
    if int(release[1]) < 12:
        raise UnusableCompilerError(f"is CUDA {release[0]}, and the kernels need 12.0 or later")
    if driver_cuda_major is not None and int(release[1]) > driver_cuda_major:
        raise UnusableCompilerError(f"is CUDA {release[0]}, which is too new for the driver")

    listed = re.findall(r"sm_(\d+)", run_command(compiler.path, "--list-gpu-code").stdout)
    supported = [a for a in map(int, listed) if a >= cuda_support.MIN_ARCHITECTURE[12]]
    architectures = list(requested) or select_architectures(supported, gpus)
    unsupported = [entry for entry in requested if get_architecture_number(entry) not in supported]
    if unsupported or not architectures:
        names = ", ".join(map(str, unsupported or gpus))
        raise UnusableCompilerError(f"cannot build the kernels for architecture {names}")

    # Each nvcc accepts only some versions of the host compiler and of the C library.
    host_flags = ["-ccbin", host] if (host := os.environ.get("CUDAHOSTCXX")) else []
    with tempfile.TemporaryDirectory() as directory:
        source = Path(directory, "probe.cu")
        source.write_text("int main() {}\n")
        flags = [*compiler.flags, *host_flags, "-std=c++17"]
        result = run_command(compiler.path, *flags, source, "-o", source.with_suffix(""))
    if result.returncode != 0:
        lines = result.stdout.strip().splitlines() or ["no output"]
        error = next((line for line in lines if "error" in line), lines[-1])
        raise UnusableCompilerError(
            f"cannot compile an empty program ({error.strip()}). If it does not support the host "
            "compiler, set CUDAHOSTCXX to one that it does, such as g++-12"
        )
    return architectures


def plan_cuda_build() -> CudaPlan:
    """Returns the plan for this machine and the environment variables of docs/installation.md."""
    mode = get_cuda_mode()
    if mode == "OFF":
        return CudaPlan()
    if sys.platform != "linux":
        return CudaPlan(problem="The kernels are built only on Linux" if mode == "ON" else None)

    selection = os.environ.get("SURVEXT_CUDA_ARCHITECTURES", "").strip() or "native"
    is_keyword = selection in ("native", "all", "all-major")
    requested = [] if is_keyword else parse_architectures(selection)
    gpus = detect_gpu_architectures() if selection == "native" else []

    if path := os.environ.get("CUDACXX"):
        # The user chose this compiler, possibly for another machine, so the driver is ignored.
        compiler = Compiler(Path(shutil.which(path) or path).absolute())
        try:
            return CudaPlan(compiler, tuple(check_compiler(compiler, None, gpus, requested)))
        except UnusableCompilerError as error:
            raise SystemExit(f"CUDACXX={path} {error}") from None

    driver_cuda_major = detect_driver_cuda_major()
    packaged_compilers = find_packaged_compilers()
    causes = []
    for compiler in [*find_toolkit_compilers(), *packaged_compilers]:
        try:
            architectures = check_compiler(compiler, driver_cuda_major, gpus, requested)
            return CudaPlan(compiler, tuple(architectures))
        except UnusableCompilerError as error:
            causes.append(f"{compiler.path} {error}")
    if mode == "AUTO" and driver_cuda_major is None:
        return CudaPlan()

    # Every requested architecture must be built, but one of several GPUs is enough.
    architecture = min(map(get_architecture_number, requested), default=max(gpus, default=None))
    causes = causes or ["No nvcc was found"]
    if not cuda_support.supports_cuda(NVCC_REQUIREMENT_MAJOR, driver_cuda_major, architecture):
        if cuda_support.supports_cuda(NVCC_REQUIREMENT_MAJOR, driver_cuda_major, None):
            limit = f"does not support architecture {architecture}"
        else:
            limit = f"is too new for this CUDA {driver_cuda_major} driver"
        causes.append(f"pip can download only nvcc {NVCC_REQUIREMENT_MAJOR}, which {limit}")
        remedy = cuda_support.format_remedy(driver_cuda_major, architecture)
        return CudaPlan(problem=".\n".join([*causes, remedy]))
    if packaged_compilers:
        return CudaPlan(problem=".\n".join(causes))
    remedy = f"For a build without isolation, first run `pip install '{NVCC_REQUIREMENT}'`"
    return CudaPlan(requirements=(NVCC_REQUIREMENT,), problem=".\n".join([*causes, remedy]))


if __name__ == "__main__":
    print(*plan_cuda_build().requirements, sep="\n")
