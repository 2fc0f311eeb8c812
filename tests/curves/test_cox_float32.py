"""Grid Cox curves of float32 log hazards equal those of float64, at any scale."""

import pytest
import torch

import survext


@pytest.mark.parametrize("shift", [0, 30, -30, 100, -100])
@pytest.mark.parametrize("spread", [1, 50])
@pytest.mark.parametrize("given", [None, 700])
def test_curves_match_float64_and_never_increase(device, shift, spread, given):
    time = torch.arange(1, 2001, device=device)
    training_log_hz = torch.randn(2000, device=device) + shift
    baseline = survext.baseline_survival_function(training_log_hz, time % 3 > 0, time)
    log_hz = torch.randn(20, 2000, device=device) * spread + shift
    survival, expected = (
        survext.survival_function_cox(baseline, values, time, given=given)
        for values in (log_hz, log_hz.double())
    )
    assert survival.dtype == torch.float32 and (survival.diff() <= 0).all()
    torch.testing.assert_close(survival.double(), expected, rtol=0, atol=2e-7)
