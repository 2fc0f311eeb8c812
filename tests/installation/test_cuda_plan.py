"""The selection of nvcc and of the architectures, on machines with mock nvidia-smi and nvcc."""

import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest

from build_support import cuda
from build_support.cuda import NVCC_REQUIREMENT, CudaPlan, plan_cuda_build

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="CUDA is built only on Linux")

REPOSITORY_ROOT = Path(__file__).parents[2]
ARCHITECTURES_BY_RELEASE = {
    "11.5": [50, 60, 70, 75, 80, 86],
    "12.4": [50, 60, 70, 75, 80, 86, 89, 90],
    "12.9": [50, 60, 70, 75, 80, 86, 89, 90, 100, 120],
    "13.0": [75, 80, 86, 89, 90, 100, 110, 120],
}


def write_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


class MockMachine:
    def __init__(self, root):
        self.root = root

    def add_driver(self, version, *capabilities):
        write_script(
            self.root / "bin/nvidia-smi",
            f"case $1 in *driver_version) echo {version};;\n"
            f"*compute_cap) printf '%s\\n' {' '.join(capabilities)};; esac",
        )

    def add_nvcc(self, release, directory=".", compile_command="true"):
        codes = " ".join(f"sm_{number}" for number in ARCHITECTURES_BY_RELEASE[release])
        return write_script(
            self.root / directory / "bin/nvcc",
            f"case $1 in --version) echo 'Cuda compilation tools, release {release}, V0';;\n"
            f"--list-gpu-code) echo {codes};; *) {compile_command};; esac",
        )

    def add_nvcc_package(self, **options):
        metadata = self.root / "site-packages/nvidia_cuda_nvcc-13.0.88.dist-info"
        metadata.mkdir(parents=True)
        (metadata / "METADATA").write_text("Name: nvidia-cuda-nvcc\nVersion: 13.0.88\n")
        (metadata / "RECORD").write_text("nvidia/cu13/bin/nvcc,,\n")
        return self.add_nvcc("13.0", "site-packages/nvidia/cu13", **options)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A machine without a driver or a toolkit, whatever the real one has."""
    for name in list(os.environ):
        if name.startswith(("CUDA", "SURVEXT_CUDA")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(cuda, "DEFAULT_TOOLKIT_DIRECTORY", tmp_path / "local/cuda")
    monkeypatch.setattr(cuda.cuda_support, "get_driver_cuda_version", lambda: None)
    distribution = cuda.importlib.metadata.Distribution

    def find_mock_files(name):
        for found in distribution.discover(name=name, path=[str(tmp_path / "site-packages")]):
            return found.files
        raise cuda.importlib.metadata.PackageNotFoundError(name)

    monkeypatch.setattr(cuda.importlib.metadata, "files", find_mock_files)
    return MockMachine(tmp_path)


def test_machine_without_driver_or_toolkit_downloads_nothing_and_does_not_warn(machine):
    assert plan_cuda_build() == CudaPlan()
    write_script(machine.root / "bin/nvidia-smi", "echo '1.2 NVIDIA-SMI has failed'; exit 9")
    assert plan_cuda_build() == CudaPlan()


def test_off_ignores_driver_and_toolkit(machine, monkeypatch):
    machine.add_driver("580.65.06", "9.0")
    machine.add_nvcc("13.0")
    monkeypatch.setenv("SURVEXT_CUDA", "off")
    assert plan_cuda_build() == CudaPlan()


def test_driver_580_downloads_nvcc_and_builds_for_its_gpus(machine):
    machine.add_driver("580.65.06", "9.0", "8.6", "9.0")
    plan = plan_cuda_build()
    assert plan.requirements == (NVCC_REQUIREMENT,)
    assert f"pip install '{NVCC_REQUIREMENT}'" in plan.problem  # For --no-build-isolation.
    nvcc = machine.add_nvcc_package()
    compiler = cuda.Compiler(nvcc, (f"-L{nvcc.parents[1]}/lib",))
    assert plan_cuda_build() == CudaPlan(compiler, ("86", "90"))


def test_on_without_a_gpu_downloads_nvcc_and_builds_common_architectures(machine, monkeypatch):
    monkeypatch.setenv("SURVEXT_CUDA", "ON")
    assert plan_cuda_build().requirements == (NVCC_REQUIREMENT,)
    machine.add_nvcc_package()
    assert plan_cuda_build().architectures == ("75-real", "80-real", "90", "100-real", "120-real")


def test_forward_compatibility_library_overrides_the_driver_release(machine, monkeypatch):
    machine.add_driver("535.104.05", "8.0")
    monkeypatch.setattr(cuda.cuda_support, "get_driver_cuda_version", lambda: (13, 0))
    assert plan_cuda_build().requirements == (NVCC_REQUIREMENT,)


@pytest.mark.parametrize(
    ("release", "capabilities", "selection", "expected"),
    [
        ("12.4", ["8.9"], "", ["89"]),
        ("12.4", ["12.0"], "native", ["90"]),  # The GPU is newer than nvcc, and loads PTX.
        ("12.9", ["6.1", "7.0"], "", ["70"]),
        ("13.0", ["7.0", "8.0"], "", ["80"]),
        ("13.0", ["[N/A]"], "", ["75-real", "80-real", "90", "100-real", "120-real"]),
        ("12.4", [], "", ["70-real", "80-real", "90"]),
        ("12.9", ["8.6"], "all", ["70-real", "80-real", "90", "100-real", "120-real"]),
        ("13.0", ["8.6"], "80-real;90a", ["80-real", "90a"]),
        ("13.0", [], "8.0 8.6+PTX, sm_120", ["80", "86", "120"]),
    ],
)
def test_plan_selects_expected_architectures(
    machine, monkeypatch, release, capabilities, selection, expected
):
    machine.add_driver("580.65.06", *capabilities)
    nvcc = machine.add_nvcc(release)
    monkeypatch.setenv("SURVEXT_CUDA_ARCHITECTURES", selection)
    assert plan_cuda_build() == CudaPlan(cuda.Compiler(nvcc), tuple(expected))


@pytest.mark.parametrize(
    ("release", "compile_command"),
    [("11.5", "true"), ("12.4", "echo '#error unsupported GNU version'; exit 1")],
)
def test_unusable_toolkit_is_replaced_by_the_download(machine, release, compile_command):
    machine.add_driver("590.44.01", "8.6")
    machine.add_nvcc(release, compile_command=compile_command)
    assert plan_cuda_build().requirements == (NVCC_REQUIREMENT,)
    nvcc = machine.add_nvcc_package()
    assert plan_cuda_build().compiler.path == nvcc


def test_toolkit_that_is_too_new_for_the_driver_is_skipped(machine):
    machine.add_driver("550.54.15", "8.0")
    nvcc = machine.add_nvcc("13.0")
    assert f"{nvcc} is CUDA release 13.0, which is too new" in plan_cuda_build().problem
    older_nvcc = machine.add_nvcc("12.4", "local/cuda-12.4")
    assert plan_cuda_build().compiler.path == older_nvcc


def test_environment_variables_select_the_toolkit(machine, monkeypatch):
    machine.add_driver("550.54.15", "8.0")
    machine.add_nvcc("12.4")
    home_nvcc = machine.add_nvcc("12.9", "home")
    monkeypatch.setenv("CUDA_HOME", str(machine.root / "home"))
    assert plan_cuda_build().compiler.path == home_nvcc
    explicit_nvcc = machine.add_nvcc("13.0", "explicit")
    monkeypatch.setenv("CUDACXX", str(explicit_nvcc))
    assert plan_cuda_build().compiler.path == explicit_nvcc


@pytest.mark.parametrize(
    ("driver", "capability", "remedy"),
    [
        ("575.57.08", "8.0", "machine, update the NVIDIA driver to 580 or later, or install nvcc"),
        ("580.65.06", "7.0", "machine, install nvcc 12 (`conda install"),
        ("470.82.01", "7.0", "cuda-nvcc=12.9`) and a driver of 525 or later"),
        ("580.65.06", "6.1", "compute capability 7.0 or later"),
    ],
)
def test_machine_without_cuda_13_gets_a_remedy_and_no_download(machine, driver, capability, remedy):
    machine.add_driver(driver, capability)
    plan = plan_cuda_build()
    assert (plan.compiler, plan.requirements) == (None, ())
    assert remedy in plan.problem


def test_unsupported_host_compiler_is_named_with_the_remedy(machine, monkeypatch):
    machine.add_driver("580.65.06", "9.0")
    machine.add_nvcc_package(
        compile_command='case "$*" in *g++-12*) ;; *) echo "#error GNU version"; exit 1;; esac'
    )
    plan = plan_cuda_build()
    assert plan.requirements == ()
    assert "#error GNU version" in plan.problem and "CUDAHOSTCXX" in plan.problem
    monkeypatch.setenv("CUDAHOSTCXX", "g++-12")
    assert plan_cuda_build().architectures == ("90",)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("SURVEXT_CUDA", "maybe", "must be AUTO, ON or OFF; got 'maybe'"),
        ("SURVEXT_CUDA_ARCHITECTURES", "Hopper", "such as '80;90'; got 'Hopper'"),
        ("CUDACXX", "/missing/nvcc", "CUDACXX=/missing/nvcc does not run"),
    ],
)
def test_invalid_variable_fails_the_build(machine, monkeypatch, name, value, message):
    monkeypatch.setenv(name, value)
    with pytest.raises(SystemExit, match=message):
        plan_cuda_build()


def test_backend_requests_nvcc_for_wheels_but_not_for_the_sdist(machine, monkeypatch):
    backend = pytest.importorskip("build_support.backend")
    monkeypatch.setattr(backend.build_meta, "get_requires_for_build_wheel", lambda _: ["other"])
    assert backend.get_requires_for_build_wheel() == ["other"]
    machine.add_driver("580.65.06", "9.0")
    assert backend.get_requires_for_build_wheel() == ["other", NVCC_REQUIREMENT]
    assert backend.get_requires_for_build_editable() == ["other", NVCC_REQUIREMENT]
    assert backend.get_requires_for_build_sdist == backend.build_meta.get_requires_for_build_sdist


def test_problem_fails_the_build_under_on(monkeypatch):
    extension = pytest.importorskip("build_support.extension")
    monkeypatch.setenv("SURVEXT_CUDA", "ON")
    with pytest.raises(SystemExit, match=r"cannot be built\.\nThe remedy"):
        extension.report_cuda_problem("The remedy")


def test_warning_reaches_the_terminal_when_the_installer_captures_output():
    pytest.importorskip("build_support.extension")
    controller, terminal = pty.openpty()
    program = (
        f"open({os.ttyname(terminal)!r}, 'rb+', buffering=0)\n"  # Now the controlling terminal.
        "from build_support.extension import report_cuda_problem\n"
        "report_cuda_problem('The remedy')"
    )
    result = subprocess.run(
        [sys.executable, "-c", program],
        cwd=REPOSITORY_ROOT,
        env=os.environ | {"SURVEXT_CUDA": "AUTO"},
        start_new_session=True,
        capture_output=True,
        check=True,
    )
    assert b"The remedy" in result.stderr
    os.set_blocking(controller, False)
    assert b"The remedy" in os.read(controller, 4096)
    os.close(controller)
    os.close(terminal)


def test_build_directory_is_emptied_only_when_the_toolchain_changes(tmp_path):
    extension = pytest.importorskip("build_support.extension")
    extension.prepare_build_directory(tmp_path, {"CXX": "g++"})
    (tmp_path / "CMakeCache.txt").touch()
    extension.prepare_build_directory(tmp_path, {"CXX": "g++", "SURVEXT_STRICT": "ON"})
    assert (tmp_path / "CMakeCache.txt").exists()
    extension.prepare_build_directory(tmp_path, {"CXX": "clang++"})
    assert not (tmp_path / "CMakeCache.txt").exists()
