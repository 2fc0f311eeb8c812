"""Seeded random inputs, as dictionaries of the losses' keyword arguments."""

import itertools

import pytest
import torch

import survext
from tests.support.backends import Backend

COX_FORMS = ["vector", "square", "grid"]
LOSS_NAMES = [*COX_FORMS, "flexible"]
COX_OPTIONS = [
    options
    for option_count in range(4)
    for options in itertools.combinations(["strata", "start", "weight"], option_count)
]
FLEXIBLE_OPTIONS = [options for options in COX_OPTIONS if "strata" not in options]


def make_outcomes(row_count, options=(), distinct_time_count=None, seed=0):
    """Times are the integers 1 to `distinct_time_count`, or continuous if that is None."""
    torch.manual_seed(seed)
    if distinct_time_count is None:
        time = torch.rand(row_count).double() * 10
    else:
        time = torch.randint(1, distinct_time_count + 1, (row_count,)) * 1.0
    inputs = {"event": torch.rand(row_count) < 0.6, "time": time}
    if "strata" in options:
        inputs["strata"] = torch.randint(-1, 2, (row_count,)) * 7
    if "start" in options:
        start = time * torch.rand(row_count) * (torch.rand(row_count) < 0.8)
        inputs["start"] = start if distinct_time_count is None else start.floor()
        is_empty_interval = ~inputs["event"] & (torch.rand(row_count) < 0.1)
        inputs["start"][is_empty_interval] = time[is_empty_interval]
    if "weight" in options:
        inputs["weight"] = (torch.rand(row_count) + 0.25) * (torch.rand(row_count) < 0.9)
    return inputs


def make_sksurv_outcomes(event, time):
    """Skips the test without scikit-survival, so that `make gpu` runs on an offline machine."""
    return pytest.importorskip("sksurv.util").Surv.from_arrays(event, time)


def make_cox_inputs(
    form,
    row_count,
    options=(),
    distinct_time_count=None,
    seed=0,
    dtype=torch.float64,
    column_count=None,
):
    inputs = make_outcomes(row_count, options, distinct_time_count, seed)
    if form == "grid":  # Some integer times are grid points, and some cells contain no time.
        column_count = column_count or [19, 4, 40, 2, 8, 1][seed % 6]
        max_time = distinct_time_count or 10
        spacing = max(round(4 * max_time / (column_count + 1)) / 4, 2 / column_count)
        inputs["eval_time"] = (torch.arange(column_count) + 1) * spacing
    trailing_shape = {"vector": (), "square": (row_count,), "grid": (column_count,)}[form]
    return {"log_hz": torch.randn((row_count, *trailing_shape)).to(dtype), **inputs}


def make_outcome_columns(
    row_count, outcome_count, options=(), distinct_time_count=None, shares_time=False, seed=0
):
    """Returns (n, T) inputs of the Cox loss. With `shares_time`, `time` and `start` are (n,)."""
    columns = [
        make_cox_inputs("vector", row_count, options, distinct_time_count, seed + 100 * column)
        for column in range(outcome_count)
    ]
    shared_names = ("strata", "time", "start") if shares_time else ("strata",)
    inputs = {
        name: first if name in shared_names else torch.stack([each[name] for each in columns], 1)
        for name, first in columns[0].items()
    }
    if shares_time and "start" in inputs:
        inputs["event"] &= (inputs["start"] < inputs["time"])[:, None]
    return inputs


def select_column(inputs, column):
    """Returns the inputs of one of many outcomes."""
    return {
        name: value[:, column] if getattr(value, "ndim", 0) == 2 else value
        for name, value in inputs.items()
    }


def expand_over_time(form, log_hz, time):
    """Returns the arguments that express a time-constant `log_hz` vector in the given Cox form."""
    if form != "grid":
        return {"log_hz": log_hz if form == "vector" else log_hz[:, None].expand(-1, len(log_hz))}
    eval_time = time.unique()[::2] if len(time) else torch.zeros(1)
    return {"log_hz": log_hz[:, None].expand(-1, len(eval_time)), "eval_time": eval_time}


def make_flexible_inputs(
    row_count, point_count, options=(), per_row_grid=False, seed=0, dtype=torch.float64
):
    """Times fall before, between, on and after the grid points."""
    inputs = make_outcomes(row_count, options, None, seed)
    shape = (row_count, point_count)
    spacing = torch.rand(shape if per_row_grid else (point_count,)).double() + 0.2
    grid = spacing.cumsum(-1) / spacing.sum(-1, keepdim=True) * 8
    if point_count > 1:
        grid = grid - grid[..., :1] * (1 if seed % 2 else 0.9)
    endpoints = grid.expand(shape).gather(1, torch.randint(point_count, (row_count, 2))).sort()[0]
    is_on_grid = (torch.rand(row_count) < 0.3) & (endpoints[:, 0] < endpoints[:, 1])
    inputs["time"][is_on_grid] = endpoints[is_on_grid, 1]
    if "start" in options:
        inputs["start"][is_on_grid] = endpoints[is_on_grid, 0]
    return {"log_hz": torch.randn(shape).to(dtype), "eval_time": grid, **inputs}


def select_rows(inputs, index):
    """Returns the inputs of the rows in `index`, in that order."""
    row_count = len(inputs["event"])
    selected = {
        name: value if name == "eval_time" and value.ndim == 1 else value[index]
        for name, value in inputs.items()
    }
    if "eval_time" not in inputs and inputs["log_hz"].shape == (row_count, row_count):
        selected["log_hz"] = selected["log_hz"][:, index]
    return selected


def make_transposed(tensor):
    return tensor.t().contiguous().t()


def make_strided(tensor):
    return tensor.repeat_interleave(2, -1)[..., ::2]


def make_unaligned(tensor):
    """Returns a view at offset 1 into a padded array. The padding is not a valid event code."""
    padded = tensor.new_full((*tensor.shape[:-1], tensor.shape[-1] + 3), 77)
    padded[..., 1:-2] = tensor
    return padded[..., 1:-2]


def make_transposed_unaligned(tensor):
    return make_unaligned(tensor.t()).t()


LAYOUTS = [torch.clone, make_transposed, make_strided, make_unaligned, make_transposed_unaligned]


def make_loss_inputs(backend, loss_name, row_count, dtype=torch.float32):
    """Returns the loss of `backend` named in LOSS_NAMES, and inputs that use all its options."""
    if loss_name == "flexible":
        inputs = make_flexible_inputs(row_count, 11, FLEXIBLE_OPTIONS[-1], dtype=dtype)
        return backend.compute_flexible_loss, inputs
    inputs = make_cox_inputs(loss_name, row_count, COX_OPTIONS[-1], row_count // 3 + 1, dtype=dtype)
    return backend.compute_cox_loss, inputs


def make_public_loss_inputs(loss_name, row_count=30, dtype=torch.float32):
    """Like `make_loss_inputs`, but returns the public function, with no device transfers."""
    _, inputs = make_loss_inputs(Backend("default", survext, "cpu"), loss_name, row_count, dtype)
    if loss_name == "flexible":
        return survext.neg_log_likelihood, inputs
    return survext.neg_partial_log_likelihood, inputs
