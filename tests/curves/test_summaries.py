"""Quantiles and restricted means of step curves."""

import math

import pytest
import torch
from torch.testing import assert_close

import survext
from survext import compute_restricted_mean, compute_survival_quantile


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_values_match_r(device, dtype):
    # survfit(Surv(c(1, 2, 3, 5, 9), c(1, 1, 0, 1, 1)) ~ 1, weights = c(1, 2, 1, 1, 1)), printed
    # with rmean = 12, has a median of 3.5 and a restricted mean of 4.33.
    time = [1, 2, 3, 5, 9]
    factors = torch.tensor([5 / 6, 3 / 5, 1, 1 / 2, 0], dtype=dtype, device=device)
    survival = factors.cumprod(0)
    assert compute_survival_quantile(survival, time) == 3.5
    assert compute_survival_quantile(survival, time, 1) == 9
    assert compute_restricted_mean(survival, time, 12).item() == pytest.approx(13 / 3)
    # survfit(Surv(c(1, 2, 5, 9), c(1, 1, 0, 0)) ~ 1) ends at the level, and prints a median of 2.
    assert compute_survival_quantile(survival.new_tensor([0.75, 0.5, 0.5, 0.5]), [1, 2, 5, 9]) == 2


@pytest.mark.parametrize("checks", [True, False])
def test_weibull_summaries_match_closed_form_in_any_column_order(device, checks):
    scale = torch.linspace(0.5, 4, 300, dtype=torch.float64, device=device)
    time = (torch.randperm(1000, device=device) + 1).double() / 200
    survival = survext.survival_function_weibull(scale.log(), time)
    quantile, expected = compute_survival_quantile(survival, time, 0.8, checks), scale * math.log(5)
    assert_close(quantile, expected.where(expected <= 5, torch.inf), rtol=0, atol=0.005)
    excess = compute_restricted_mean(survival, time, 3.0025, checks)
    excess = excess + scale * (-3.0025 / scale).expm1()
    assert (excess > 0).all() and (excess < 0.005).all()


def test_restricted_mean_before_first_and_after_last_time():
    survival = torch.tensor([[0.5, 0.25]], requires_grad=True)
    means = [compute_restricted_mean(survival, [2, 4], tau) for tau in (0, 1, 3, 8)]
    assert torch.cat(means).tolist() == [0, 1, 2.5, 4]
    assert torch.autograd.grad(means[3], survival)[0].tolist() == [[2, 4]]
    with torch.autocast("cpu"):
        assert compute_restricted_mean(survival, [2, 4], 4004.5).item() == 1003.125


@pytest.mark.parametrize("summarize", [compute_survival_quantile, compute_restricted_mean])
def test_invalid_and_empty_inputs(summarize):
    survival = torch.tensor([[0.9, 0.1], [0.9, torch.nan], [1.5, 0.1]])
    assert summarize(survival, [1, 2], 1, checks=False).isnan().tolist() == [False, True, True]
    assert summarize(survival[:1], [-1, 2], 1, checks=False).isnan().all()
    assert summarize(survival[:0], [1, 2], 1).shape == (0,)
    for arguments, message in [
        ((survival, [1, 2], 1), "survival is nan in row 1, column 1"),
        ((survival[2:], [1, 2], 1), "survival is 1.5"),
        ((survival[:1], [1, math.nan], 1), "time is nan"),
        ((survival, [1, 2, 3], 1), r"got \(3, 2\) and \(3,\)"),
        ((survival, [1, 2], -1), "got -1"),
        ((survival, [1, 2], [0.5, 0.6]), "must be one number"),
    ]:
        with pytest.raises(ValueError, match=message):
            summarize(*arguments)


@pytest.mark.parametrize("summarize", [compute_survival_quantile, compute_restricted_mean])
def test_compiles_without_graph_break(summarize):
    arguments = torch.rand(5, 8).cumprod(1), torch.arange(8) / 8, 0.7
    compiled = torch.compile(summarize, fullgraph=True, backend="aot_eager")
    assert_close(compiled(*arguments), summarize(*arguments))
