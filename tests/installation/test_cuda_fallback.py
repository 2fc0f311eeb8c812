"""A build whose kernels cannot run on a GPU warns once, and uses the reference."""

from types import SimpleNamespace

import pytest
import torch

import survext
from survext import _core
from survext._backend import cuda_compatibility, launch
from survext._common import cuda_support

WHEEL_ARCHITECTURES = "70-real 80-real 90 100-real 120-real"


@pytest.fixture
def simulate(monkeypatch):
    """Returns a function that mocks the build, the driver, and a GPU for each capability."""

    def apply_mocks(cuda_version, architectures, driver_version, *capabilities):
        monkeypatch.setattr(_core, "CUDA_VERSION", cuda_version)
        monkeypatch.setattr(_core, "CUDA_ARCHITECTURES", architectures)
        monkeypatch.setattr(cuda_support, "get_driver_cuda_version", lambda: driver_version)
        mock_torch.cuda.get_device_capability = capabilities.__getitem__
        return mock_torch

    mock_torch = SimpleNamespace(
        version=SimpleNamespace(hip=None), cuda=SimpleNamespace(is_available=lambda: True)
    )
    monkeypatch.setattr(cuda_compatibility, "torch", mock_torch)
    monkeypatch.setattr(cuda_compatibility, "_reported_problems", set())
    monkeypatch.setattr(launch, "_cuda_backends", {})
    cuda_compatibility._check_device.cache_clear()
    yield apply_mocks
    cuda_compatibility._check_device.cache_clear()


def make_cuda_tensor_mock(index):
    device = torch.device("cuda", index)
    return SimpleNamespace(is_cpu=False, is_cuda=True, device=device, get_device=lambda: index)


@pytest.mark.parametrize(
    ("cuda_version", "architectures", "driver_version", "capability"),
    [
        ("12.9.86", WHEEL_ARCHITECTURES, (12, 0), (7, 0)),
        ("12.9.86", WHEEL_ARCHITECTURES, (12, 0), (7, 5)),
        ("12.9.86", WHEEL_ARCHITECTURES, (12, 2), (8, 9)),
        ("12.9.86", WHEEL_ARCHITECTURES, (13, 0), (11, 0)),
        ("13.0.88", "80", (13, 0), (12, 0)),
        ("13.0.88", "80-virtual", (13, 1), (8, 0)),
        ("13.0.88", "90a", (13, 0), (9, 0)),
        ("13.0.88", "100f", (13, 0), (10, 3)),
        ("13.0.88", "90", None, (9, 0)),
    ],
)
def test_compatible_build_uses_the_kernels(
    simulate, cuda_version, architectures, driver_version, capability
):
    simulate(cuda_version, architectures, driver_version, capability)
    assert launch.has_kernel(make_cuda_tensor_mock(0))


@pytest.mark.parametrize(
    ("cuda_version", "architectures", "driver_version", "capability", "message"),
    [
        ("", "", (13, 0), (9, 0), "built without CUDA.*no CUDA toolkit is needed.*SURVEXT_CUDA=ON"),
        ("", "", (12, 4), (9, 0), "built without CUDA.*driver to 580 or later, or install nvcc 12"),
        ("13.0.88", "90", (12, 8), (9, 0), "CUDA 13.0, and the driver supports CUDA 12.8.*580"),
        ("13.0.88", "86", (13, 0), (8, 0), "architecture 80, and the build has 86.*pip install"),
        ("13.0.88", "80-real", (13, 0), (9, 0), "architecture 90, and the build has 80-real"),
        ("13.0.88", "100a", (13, 0), (10, 3), "architecture 103, and the build has 100a"),
        ("13.0.88", "75", (13, 0), (7, 0), "architecture 70.*machine, install nvcc 12"),
        ("12.9.86", "80", (12, 4), (9, 0), "PTX cannot be loaded.*supports CUDA 12.4"),
        ("12.9.86", WHEEL_ARCHITECTURES, (12, 4), (6, 1), "compute capability 7.0 or later"),
    ],
)
def test_incompatible_build_warns_once_with_cause_and_remedy(
    simulate, cuda_version, architectures, driver_version, capability, message
):
    simulate(cuda_version, architectures, driver_version, capability, capability)
    with pytest.warns(UserWarning, match=message) as caught:
        for index in (0, 0, 1):
            assert not launch.has_kernel(make_cuda_tensor_mock(index))
            assert launch.find_backend(make_cuda_tensor_mock(index)) is None
    assert len(caught) == 1


def test_rocm_warns(simulate):
    simulate("12.9.86", WHEEL_ARCHITECTURES, None, (9, 0)).version.hip = "6.4"
    with pytest.warns(UserWarning, match=r"ROCm.*log_hz\.cpu\(\)"):
        assert not launch.has_kernel(make_cuda_tensor_mock(0))


def test_each_gpu_is_checked_separately(simulate):
    simulate("13.0.88", "90", (13, 0), (9, 0), (8, 6))
    with pytest.warns(UserWarning, match="on cuda:1"):
        assert [launch.has_kernel(make_cuda_tensor_mock(i)) for i in (0, 1)] == [True, False]


def test_warning_does_not_break_a_compiled_graph(simulate):
    def select_branch(x):
        return x + 1 if cuda_compatibility.has_cuda_kernels(0) else x - 1

    simulate("13.0.88", "90", (12, 4), (9, 0))
    with pytest.warns(UserWarning, match="driver supports CUDA 12.4"):
        result = torch.compile(select_branch, backend="eager", fullgraph=True)(torch.zeros(()))
    assert result == -1


def test_loss_on_an_incompatible_gpu_calls_the_reference(gpu, simulate):
    log_hz, event, time = torch.randn(50), torch.rand(50) < 0.5, torch.rand(50)
    expected = survext.neg_partial_log_likelihood(log_hz, event, time)
    simulate("13.0.88", "90", (12, 4), (9, 0))
    with pytest.warns(UserWarning, match="PyTorch reference on cuda:0"):
        actual = survext.neg_partial_log_likelihood(log_hz.to(gpu), event.to(gpu), time.to(gpu))
    torch.testing.assert_close(actual.cpu(), expected)
    assert not launch._cuda_backends
