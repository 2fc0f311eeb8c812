"""Pointwise confidence intervals for estimated probabilities, as in R's `survival::survfit`."""

import math
from statistics import NormalDist

import torch
from torch import Tensor

from survext._validation.arguments import validate_alpha, validate_choice

_METHODS = ("log", "log-log", "plain", "logit", "arcsin")


def compute_normal_margins(standard_error: Tensor, alpha: float) -> Tensor:
    """Returns (2, *standard_error.shape): the limits of a normal interval minus its center."""
    validate_alpha(alpha)
    return -NormalDist().inv_cdf(alpha / 2) * torch.stack([-standard_error, standard_error])


def compute_probability_interval(
    estimate: Tensor, standard_error: Tensor, alpha: float, method: str
) -> Tensor:
    """Returns (2, *estimate.shape): the lower and upper limits, within [0, 1].

    The interval is normal on the scale that `method` names. Both limits equal an estimate that is
    0 or 1, or that has a standard error of 0. Both are NaN where the standard error is.
    """
    method = validate_choice("method", method, _METHODS)
    margin = compute_normal_margins(standard_error, alpha)
    if method == "plain":
        limits = estimate + margin
    elif method == "log":
        limits = estimate * (margin / estimate).exp()
    elif method == "log-log":
        limits = (margin / (estimate * estimate.log())).exp_().mul_(estimate.log()).exp_()
    elif method == "logit":
        limits = (estimate.logit() + margin / (estimate * (1 - estimate))).sigmoid()
    else:
        angle = estimate.sqrt().asin() + margin / (2 * (estimate * (1 - estimate)).sqrt())
        limits = angle.clamp(0, math.pi / 2).sin().square()
    is_degenerate = (standard_error == 0) | (estimate <= 0) | (estimate >= 1)
    return torch.where(is_degenerate & ~standard_error.isnan(), estimate, limits).clamp(0, 1)
