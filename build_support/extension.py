"""The setuptools command that builds the native module. CMakeLists.txt owns sources and flags."""

import contextlib
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension
from setuptools.command.build_ext import build_ext

from build_support.cuda import CudaPlan, get_cuda_mode, plan_cuda_build

FORWARDED_VARIABLES = ("SURVEXT_CUDA_TUNING", "SURVEXT_CPU_TARGETS", "SURVEXT_STRICT")
# CMake reads these only when it creates its cache.
TOOLCHAIN_VARIABLES = ("CXX", "CXXFLAGS", "LDFLAGS", "CUDACXX", "CUDAFLAGS", "CUDAHOSTCXX")


def report_cuda_problem(problem: str) -> None:
    """Fails the build under SURVEXT_CUDA=ON, and otherwise warns."""
    if get_cuda_mode() == "ON":
        raise SystemExit(f"SURVEXT_CUDA=ON, but the CUDA kernels cannot be built.\n{problem}.")
    message = f"\nWARNING: survext is being built without its CUDA kernels.\n{problem}.\n"
    print(message, file=sys.stderr, flush=True)
    if not sys.stderr.isatty():  # pip and uv discard the output of a build that succeeds.
        with contextlib.suppress(OSError), open("/dev/tty", "w") as terminal:
            print(message, file=terminal)


def make_cmake_environment(plan: CudaPlan) -> dict[str, str]:
    environment = dict(os.environ)
    if plan.compiler is not None:
        flags = [environment.get("CUDAFLAGS", ""), shlex.join(plan.compiler.flags)]
        environment |= {"CUDACXX": str(plan.compiler.path), "CUDAFLAGS": " ".join(flags).strip()}
    return environment


def prepare_build_directory(directory: Path, environment: dict[str, str]) -> None:
    """Creates `directory`, and empties it if it was configured with another toolchain."""
    toolchain = "".join(f"{name}={environment.get(name, '')}\n" for name in TOOLCHAIN_VARIABLES)
    record = directory / "toolchain.txt"
    if record.exists() and record.read_text() == toolchain:
        return
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    record.write_text(toolchain)


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        plan = plan_cuda_build()
        if plan.problem is not None:
            report_cuda_problem(plan.problem)
        environment = make_cmake_environment(plan)
        directory = Path(self.build_temp, "cmake")
        prepare_build_directory(directory, environment)
        options = {
            # An isolated build's tools move on every run, so the cached paths cannot be trusted.
            "CMAKE_MAKE_PROGRAM": shutil.which("ninja"),
            "pybind11_DIR": pybind11.get_cmake_dir(),
            "Python_EXECUTABLE": sys.executable,
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": Path(self.get_ext_fullpath(ext.name))
            .resolve()
            .parent,
            "SURVEXT_CUDA": "OFF" if plan.compiler is None else "ON",
            "SURVEXT_CUDA_ARCHITECTURES": ";".join(plan.architectures),
            **{name: os.environ.get(name, "") for name in FORWARDED_VARIABLES},
        }
        defines = [f"-D{name}={value}" for name, value in options.items()]
        for arguments in (
            ["-S", ".", "-B", str(directory), "-G", "Ninja", *defines],
            ["--build", str(directory)],
        ):
            if subprocess.run(["cmake", *arguments], env=environment).returncode != 0:
                raise SystemExit(f"`cmake {shlex.join(arguments)}` failed; see its output above")
