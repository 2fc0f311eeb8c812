"""The selection of a backend, and arguments that are not on the device of `log_hz`."""

import os
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

import survext
from survext import _core
from survext._backend import launch
from survext._common.outcomes import Outcomes
from survext._common.torch_internals import CudaRuntime
from tests.support.backends import compute_value_and_gradient
from tests.support.input_factories import LOSS_NAMES, make_public_loss_inputs

SLOWEST_TARGET = _core.get_cpu_targets()[0].name

for_each_loss = pytest.mark.parametrize("loss_name", LOSS_NAMES)


def test_build_info_describes_the_build():
    info = survext.build_info()
    assert list(info) == ["version", "cpu", "cuda", "cuda_architectures"]
    assert info["cpu"] == (os.environ.get("SURVEXT_CPU") or _core.get_cpu_targets()[-1].name)
    assert bool(info["cuda"]) == bool(info["cuda_architectures"])


@pytest.mark.parametrize(
    ("name", "output"), [(SLOWEST_TARGET, SLOWEST_TARGET), ("z80", "must be one of")]
)
def test_environment_variable_selects_the_instruction_set(name, output):
    command = [sys.executable, "-c", "import survext; print(survext.build_info()['cpu'])"]
    result = subprocess.run(command, env=os.environ | {"SURVEXT_CPU": name}, capture_output=True)
    assert output in (result.stdout + result.stderr).decode()
    assert (result.returncode == 0) == (name == SLOWEST_TARGET)


@for_each_loss
@pytest.mark.parametrize("thread_count", [1, 3, 7])
def test_results_agree_across_thread_counts(loss_name, thread_count):
    loss, inputs = make_public_loss_inputs(loss_name, 700 if loss_name == "square" else 70_000)
    expected, original_count = compute_value_and_gradient(loss, **inputs), torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        assert_close(compute_value_and_gradient(loss, **inputs), expected)
    finally:
        torch.set_num_threads(original_count)


@for_each_loss
def test_arguments_on_the_cpu_are_checked_before_they_move(loss_name):
    loss, inputs = make_public_loss_inputs(loss_name)
    inputs["log_hz"] = inputs["log_hz"].to("meta")
    assert loss(**inputs).is_meta
    inputs["time"][3], inputs["weight"][3] = -1, 1
    assert loss(**inputs, checks=False).is_meta
    with pytest.raises(ValueError, match=r"time is -1\.0 in row 3"):
        loss(**inputs)


@for_each_loss
def test_device_without_kernels_uses_the_reference(loss_name, monkeypatch):
    loss, inputs = make_public_loss_inputs(loss_name)
    expected = compute_value_and_gradient(loss, **inputs)
    monkeypatch.setattr(launch, "has_kernel", lambda _: False)
    monkeypatch.setattr(launch, "cpu_backend", None)
    assert_close(compute_value_and_gradient(loss, **inputs), expected)


@for_each_loss
def test_cpu_labels_move_to_the_gpu(gpu, loss_name):
    loss, inputs = make_public_loss_inputs(loss_name)
    expected = loss(**inputs)
    assert_close(loss(**inputs | {"log_hz": inputs["log_hz"].to(gpu)}), expected.to(gpu))


@pytest.mark.parametrize(("current_device", "expected"), [(0, []), (3, [("restore", 3)])])
def test_launch_restores_the_device_only_if_it_changed(current_device, expected):
    """A backend on CPU memory calls the CUDA runtime for device 0, which a mock can record."""
    calls = []
    runtime = CudaRuntime(
        get_current_stream=lambda index: calls.append(("stream", index)) or 0,
        exchange_device=lambda index: calls.append(("exchange", index)) or current_device,
        restore_device=lambda index: calls.append(("restore", index)),
    )
    backend = _core.Backend(launch.cpu_backend.target, launch.CPU, runtime)
    backend.build_risk_sets(Outcomes(event=torch.ones(3), time=torch.ones(3)))
    assert calls == [("stream", 0), ("exchange", 0), *expected]


def test_cuda_kernels_cannot_be_selected_for_cpu_memory():
    with pytest.raises(ValueError, match="not available on cpu"):
        _core.Backend(_core.Target.cuda, launch.CPU)
