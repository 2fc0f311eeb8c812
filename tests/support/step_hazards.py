"""Inputs and brute-force definitions for the piecewise-exponential and discrete-time losses."""

import itertools
import math

import torch

from survext import reference
from survext.loss import competing_risks, discrete, piecewise
from tests.support.backends import move_to_device
from tests.support.input_factories import make_outcomes

# By name: the native loss, and its reference.
LOSSES = {
    "piecewise": (piecewise.neg_log_likelihood, reference.neg_piecewise_log_likelihood),
    "discrete": (discrete.neg_log_likelihood, reference.neg_discrete_log_likelihood),
    "causes": (
        competing_risks.neg_piecewise_log_likelihood,
        reference.neg_competing_piecewise_log_likelihood,
    ),
}


def get_loss(backend, name):
    """Returns a loss with CPU tensors in and out. A `backend` of None is the reference."""
    loss = LOSSES[name][backend is None or backend.name == "reference"]
    device = "cpu" if backend is None else backend.device
    return lambda log_hz, **inputs: loss(log_hz.to(device), **move_to_device(inputs, device)).cpu()


def make_step_inputs(
    name, row_count, column_count, options=(), outcome_count=None, seed=0, dtype=torch.float64
):
    """Some times and starts are cuts. `outcome_count` is C for "causes", where it is 3 if None."""
    is_causes = name == "causes"
    outcome_shape = (outcome_count or 3,) if outcome_count or is_causes else ()
    label_shape = (row_count,) if is_causes else (row_count, *outcome_shape)
    inputs = make_outcomes(math.prod(label_shape), options, None, seed)
    time_dtype = torch.float64 if dtype == torch.float64 or seed % 2 else torch.float32
    cuts = ((torch.rand(column_count - 1).double() + 0.2).cumsum(0) * 12 / column_count).to(
        time_dtype
    )
    time, points = inputs["time"].to(time_dtype), torch.cat([cuts.new_zeros(1), cuts])
    start = inputs.get("start", torch.zeros_like(time)).to(time_dtype)
    next_cut = points[torch.searchsorted(points, time).clamp_max(column_count - 1)]
    inputs["time"] = time.where((torch.rand(len(time)) < 0.8) | (next_cut < time), next_cut)
    if "start" in options:
        previous_cut = points[torch.searchsorted(points, start, right=True) - 1]
        inputs["start"] = start.where(torch.rand(len(time)) < 0.8, previous_cut)
    inputs = {key: value.view(label_shape) for key, value in inputs.items()}
    inputs["log_hz"] = torch.randn(row_count, column_count, *outcome_shape).to(dtype)
    if is_causes:
        inputs["event"] = inputs["event"] * torch.randint(1, outcome_shape[0] + 1, label_shape)
    if name != "discrete":
        return inputs | {"cuts": cuts}
    interval = torch.searchsorted(cuts, inputs.pop("time"))
    inputs["interval"] = interval - (~inputs["event"] & (torch.rand(label_shape) < 0.3)).long()
    if "start" in options:
        inputs["first_interval"] = torch.searchsorted(cuts, inputs.pop("start"), right=True)
    return inputs


def _reduce_rows(log_hz, terms, weight, reduction):
    weight = torch.ones(len(terms)) if weight is None else weight
    terms = torch.stack([term + 0 * log_hz[0, 0] for term in terms]) * weight.double()
    if reduction == "none":
        return terms
    return terms.sum() / (weight.double().sum() if reduction == "mean" and weight.any() else 1)


def compute_piecewise_loss(log_hz, event, time, cuts, reduction="mean", start=None, weight=None):
    bounds, terms = [0, *cuts.tolist(), math.inf], []
    for row, end in enumerate(time.tolist()):
        begin = 0 if start is None else start[row].item()
        exposures = [
            max(0, min(end, right) - max(begin, left)) for left, right in itertools.pairwise(bounds)
        ]
        term = log_hz[row].exp() @ log_hz.new_tensor(exposures)
        last = sum(cut < end for cut in bounds[1:])
        terms.append(term - log_hz[row, last] if event[row] else term)
    return _reduce_rows(log_hz, terms, weight, reduction)


def compute_discrete_loss(
    logits, event, interval, reduction="mean", first_interval=None, weight=None
):
    terms = []
    for row, last in enumerate(interval.tolist()):
        first = 0 if first_interval is None else int(first_interval[row])
        hazard = logits[row, first : last + 1].sigmoid()
        probabilities = torch.cat([1 - hazard[:-1], hazard[-1:]]) if event[row] else 1 - hazard
        terms.append(-probabilities.log().sum())
    return _reduce_rows(logits, terms, weight, reduction)


BRUTE_FORCE_LOSSES = {"piecewise": compute_piecewise_loss, "discrete": compute_discrete_loss}


def fit_by_newton(compute_loss, parameters):
    """Minimizes a smooth loss from nearby `parameters`, with its first and second derivatives."""
    for _ in range(30):
        gradient = torch.autograd.functional.jacobian(compute_loss, parameters)
        step = torch.linalg.solve(
            torch.autograd.functional.hessian(compute_loss, parameters), gradient
        )
        parameters = parameters - step / step.abs().max().clamp_min(1)
        if step.abs().max() < 1e-7:
            return parameters
    raise AssertionError(f"Newton's method did not converge; the last step is {step}")
