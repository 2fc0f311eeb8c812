"""Fixtures that run a test on each implementation.

`native_backend` covers each CPU instruction set, and the GPU if there is one. `any_backend` adds
the PyTorch reference. `instruction_set` covers the CPU only. `device` is "cpu" and "cuda", with the
default kernels. `gpu` skips the test where there is no GPU.
"""

import importlib
import os

import pytest
import torch

import survext
from survext import _core
from survext._backend import launch
from survext._backend.cuda_compatibility import find_cuda_problem
from tests.support.backends import Backend

CPU_TARGETS = {target.name: target for target in _core.get_cpu_targets()}
HAS_GPU = torch.cuda.is_available() and find_cuda_problem(0) is None
GPU_NAMES = ["cuda"] if HAS_GPU else []


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        choices=[*CPU_TARGETS, "cuda", "cuda_emulator", "sanitized"],
        help="run only the kernel tests, on this backend. cuda_emulator is the CUDA code compiled "
        "for the host, and sanitized is the CPU code; both need the build in tests/cuda_emulator",
    )


def pytest_configure(config):
    """Divides the cores among pytest-xdist workers, keeping 2 threads for the parallel paths."""
    if worker_count := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
        torch.set_num_threads(max(2, torch.get_num_threads() // int(worker_count)))


def pytest_generate_tests(metafunc):
    selected = metafunc.config.getoption("backend")
    native_names = [selected] if selected else [*CPU_TARGETS, *GPU_NAMES]
    backend_names = {
        "native_backend": native_names,
        "instruction_set": [selected] if selected else list(CPU_TARGETS),
        "any_backend": native_names if selected else [*native_names, "reference"],
    }
    for fixture_name, names in backend_names.items():
        if fixture_name in metafunc.fixturenames:
            metafunc.parametrize(fixture_name, names, indirect=True)
    if "device" in metafunc.fixturenames:
        metafunc.parametrize("device", ["cuda"] if selected == "cuda" else ["cpu", *GPU_NAMES])


def pytest_collection_modifyitems(config, items):
    """With `--backend`, keeps only the tests that have a fixture which runs on that backend."""
    if selected := config.getoption("backend"):
        extra_fixtures = {"cuda": ["gpu", "device"], "cuda_emulator": []}
        fixture_names = {"native_backend", "any_backend"}
        fixture_names.update(extra_fixtures.get(selected, ["instruction_set"]))
        items[:] = [
            item for item in items if fixture_names & set(getattr(item, "fixturenames", ()))
        ]


def _select_backend(name, monkeypatch):
    if name == "reference":
        return Backend(name, survext.reference, "cpu")
    if name in ("cuda_emulator", "sanitized"):
        emulator = importlib.import_module("tests.cuda_emulator._cuda_emulator")
        target = emulator.Target.cuda if name == "cuda_emulator" else emulator.Target.baseline
        kernels = emulator.Backend(target, launch.CPU)
        monkeypatch.setattr(launch, "cpu_backend", launch.attach_violation_flags(kernels))
    elif name != "cuda":
        kernels = _core.Backend(CPU_TARGETS[name], launch.CPU)
        monkeypatch.setattr(launch, "cpu_backend", launch.attach_violation_flags(kernels))
    return Backend(name, survext, "cuda" if name == "cuda" else "cpu")


@pytest.fixture
def any_backend(request, monkeypatch):
    return _select_backend(request.param, monkeypatch)


@pytest.fixture
def native_backend(request, monkeypatch):
    return _select_backend(request.param, monkeypatch)


@pytest.fixture
def instruction_set(request, monkeypatch):
    """Selects a CPU instruction set, for the kernels that have no CUDA implementation."""
    if request.param != "cuda":
        _select_backend(request.param, monkeypatch)


@pytest.fixture
def gpu():
    if not HAS_GPU:
        pytest.skip("needs a GPU and a CUDA build")
    return torch.device("cuda")


@pytest.fixture(autouse=True)
def _enable_determinism():
    """Deterministic mode fills `torch.empty` with NaN, which exposes uninitialized reads."""
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True, warn_only=True)
