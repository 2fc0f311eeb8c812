"""The packages and the plain-PyTorch formulas that survext is timed against."""

import functools
import importlib
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor


@functools.cache
def import_lazily(module: str, name: str) -> Callable[..., Any]:
    """A package's function, imported when it is called, so that a skipped peer may be missing."""
    function = functools.cache(lambda: attrgetter(name)(importlib.import_module(module)))
    return lambda *args, **kwargs: function()(*args, **kwargs)


def compute_pycox_loss(log_hz: Tensor, event: Tensor, time: Tensor) -> Tensor:
    """The formula that pycox uses. It ignores ties, so it does less than Efron's."""
    order = time.argsort(descending=True)
    eta, is_event = log_hz[order], event[order].to(log_hz.dtype)
    max_eta = eta.max()
    log_risk = (eta - max_eta).exp().cumsum(0).add(1e-7).log() + max_eta
    return ((log_risk - eta) * is_event).sum() / is_event.sum()


def compute_batched_loss(log_hz: Tensor, event: Tensor, time: Tensor) -> Tensor:
    """The mean of pycox's loss over (n, T) outcomes, with one sort. A `time` of (n,) is shared."""
    order = time.argsort(0, descending=True).view(len(time), -1).expand_as(log_hz)
    eta, is_event = log_hz.gather(0, order), event.gather(0, order).to(log_hz.dtype)
    sums = ((eta.logcumsumexp(0) - eta) * is_event).sum(0)
    return (sums / is_event.sum(0).clamp_min(1)).mean()


def compute_square_loss(log_hz: Tensor, event: Tensor, time: Tensor) -> Tensor:
    """The square form under Breslow, as a mean over the events."""
    log_risk = log_hz.masked_fill(time[:, None] < time, -torch.inf).logsumexp(0)
    return ((log_risk - log_hz.diagonal()) * event).sum() / event.sum()


def compute_flexible_loss(log_hz: Tensor, event: Tensor, time: Tensor, eval_time: Tensor) -> Tensor:
    """The flexible likelihood, for times within a grid that starts at 0."""
    hazard, widths = log_hz.exp(), eval_time.diff()
    cell = (torch.searchsorted(eval_time, time) - 1).clamp(0, len(widths) - 1)[:, None]
    is_interior = torch.arange(len(widths), device=time.device) < cell
    integral = ((hazard[:, 1:] + hazard[:, :-1]) * widths * is_interior).sum(1, keepdim=True) / 2
    left, right = hazard.gather(1, cell), hazard.gather(1, cell + 1)
    offset_in_cell = time[:, None] - eval_time[cell]
    at_time = torch.lerp(left, right, offset_in_cell / widths[cell])
    return (
        integral + offset_in_cell * (left + at_time) / 2 - event[:, None] * at_time.log()
    ).mean()


def compute_weibull_loss(log_params: Tensor, event: Tensor, time: Tensor) -> Tensor:
    """Without checks, and for positive times."""
    (log_scale, log_shape), log_time = log_params.unbind(1), time.log()
    log_cumulative = log_shape.exp() * (log_time - log_scale)
    return (log_cumulative.exp() - event * (log_shape + log_cumulative - log_time)).mean()
