"""Calls the losses on one implementation, with CPU tensors in and out, and compares results."""

from dataclasses import dataclass
from types import ModuleType

import pytest
import torch

import survext

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]

HAS_TORCHSCRIPT = hasattr(torch.jit, "script")
requires_torchscript = pytest.mark.skipif(
    not HAS_TORCHSCRIPT, reason="torch 2.16 removed torch.jit.script and trace"
)


def import_torchsurv():
    """Returns the torchsurv package, or skips the calling module if it cannot be imported."""
    if not HAS_TORCHSCRIPT:
        pytest.skip("TorchSurv calls torch.jit.script on import", allow_module_level=True)
    return pytest.importorskip("torchsurv")


def move_to_device(inputs, device):
    return {
        name: value.to(device) if isinstance(value, torch.Tensor) else value
        for name, value in inputs.items()
    }


@dataclass
class Backend:
    """An implementation under test. `module` is `survext` or `survext.reference`."""

    name: str
    module: ModuleType
    device: str

    def compute_cox_loss(self, log_hz, **inputs):
        loss = self.module.neg_partial_log_likelihood
        return loss(log_hz.to(self.device), **move_to_device(inputs, self.device)).cpu()

    def compute_baseline(self, log_hz, **inputs):
        """Returns {stratum: baseline}, also when there is only one stratum."""
        result = survext.baseline_survival_function(
            log_hz.to(self.device), **move_to_device(inputs, self.device)
        )
        if "time" in result:
            result = {int(inputs["strata"][0]) if "strata" in inputs else 0: result}
        return {stratum: move_to_device(curve, "cpu") for stratum, curve in result.items()}

    def compute_flexible_loss(self, log_hz, **inputs):
        loss = self.module.neg_log_likelihood
        return loss(log_hz.to(self.device), **move_to_device(inputs, self.device)).cpu()


def compute_value_and_gradient(loss, log_hz, **inputs):
    """Backpropagates a `grad_output` that is never 1, and that differs between the terms."""
    log_hz = log_hz.detach().requires_grad_()
    value = loss(log_hz, **inputs)
    grad_output = 0.5 + torch.arange(value.numel()).reshape(value.shape) % 4
    (gradient,) = torch.autograd.grad(value, log_hz, grad_output.to(value) / 2)
    return value.detach(), gradient.cpu()


def assert_matches_reference(loss, reference_loss, log_hz, **inputs):
    """Asserts that `loss` is within its documented accuracy of `reference_loss` in float64."""
    value, gradient = compute_value_and_gradient(loss, log_hz, **inputs)
    value = value.cpu()
    float64_log_hz = log_hz.cpu().double()
    inputs = move_to_device(inputs, "cpu")
    expected, expected_gradient = compute_value_and_gradient(
        reference_loss, float64_log_hz, **inputs
    )
    terms = reference_loss(float64_log_hz, **{**inputs, "reduction": "none"})
    total = terms.sum()
    is_reduced = expected.ndim == 0 and total != 0
    scale = max(1, float(terms.abs().sum() * (expected / total if is_reduced else 1)))

    is_float64 = log_hz.dtype == torch.float64
    assert value.dtype == (torch.float64 if is_float64 else torch.float32)
    assert (value.shape, gradient.dtype) == (expected.shape, log_hz.dtype)
    assert (value - expected).abs().sum() <= (1e-12 if is_float64 else 2e-6) * scale

    error = (gradient - expected_gradient).abs()
    if log_hz.dtype.itemsize == 2:  # Exclude the final rounding to the 16-bit gradient dtype.
        dtype_info = torch.finfo(log_hz.dtype)
        rounding_error = dtype_info.eps / 2 * (expected_gradient.abs() + dtype_info.tiny)
        error = (error - rounding_error).clamp_min(0)
    # The absolute term covers the float64 rounding error of a gradient that is exactly 0.
    assert error.norm() <= (1e-10 if is_float64 else 1e-5) * expected_gradient.norm() + 1e-14
