"""A linear Cox model's derivatives and residuals, one event at a time, and simulated cohorts."""

from typing import NamedTuple

import torch


class CoxTerms(NamedTuple):
    score: torch.Tensor
    information: torch.Tensor
    score_residuals: torch.Tensor
    martingale_residuals: torch.Tensor


def compute_cox_terms(coef, x, event, time, start=None, strata=None, weight=None, offset=None):
    """Efron's method, from its definition. Each risk set has its own softmax and its own center."""
    x, row_count = x.double(), len(x)
    weight = torch.ones(row_count).double() if weight is None else weight.double()
    strata = torch.zeros(row_count) if strata is None else strata
    start = torch.full((row_count,), -1) if start is None else start
    log_hz = x @ coef + (0 if offset is None else offset)
    is_event = event.bool() & (weight > 0)
    information, residuals = torch.zeros(len(coef), len(coef)).double(), torch.zeros_like(x)
    martingale = torch.zeros_like(weight)
    for row in is_event.nonzero()[:, 0].tolist():
        at_risk = (strata == strata[row]) & (start < time[row]) & (time[row] <= time)
        is_tied = at_risk & is_event & (time == time[row])
        tie_count, mean_weight = is_tied.sum().double(), weight[is_tied].mean()
        multiplier = at_risk.double() - is_tied * is_tied[:row].sum() / tie_count
        probability = (log_hz + (multiplier * weight).log()).softmax(0)
        centered = x - probability @ x
        information += mean_weight * (centered.T * probability) @ centered
        increment = is_tied / tie_count - mean_weight * probability / weight.clamp_min(1e-30)
        residuals += centered * increment[:, None]
        martingale += increment
    return CoxTerms(weight @ residuals, information, residuals, martingale)


def simulate_cohort(row_count, coef=(0.5, -0.5, 0.25), options=(), resolution=None):
    """Returns arguments of `fit_cox`. `resolution` is the number of distinct times per unit."""
    coef = torch.tensor(coef).double()
    x = torch.randn(row_count, len(coef)).double()
    duration = torch.empty(row_count).double().exponential_() / (x @ coef).exp()
    censoring = 3 * torch.rand(row_count).double()
    inputs = {"x": x, "event": duration < censoring, "time": duration.minimum(censoring)}
    start = 2 * torch.rand(row_count).double()
    if resolution:
        inputs["time"], start = (inputs["time"] * resolution).ceil(), (start * resolution).floor()
    if "start" in options:
        inputs.update(start=start, time=inputs["time"] + start)
    if "strata" in options:
        inputs["strata"] = torch.randint(3, (row_count,))
    if "weight" in options:
        inputs["weight"] = torch.randint(5, (row_count,)) / 2
    return inputs
