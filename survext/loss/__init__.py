"""The losses and their survival curves, under TorchSurv's module and function names."""

from survext.loss import competing_risks, discrete, piecewise
from survext.loss.cox import (
    baseline_survival_function,
    neg_partial_log_likelihood,
    path_survival,
    survival_function_cox,
)
from survext.loss.momentum import Momentum
from survext.loss.survival import neg_log_likelihood, survival_function
from survext.loss.weibull import log_hazard, neg_log_likelihood_weibull, survival_function_weibull

__all__ = [
    "Momentum",
    "baseline_survival_function",
    "competing_risks",
    "discrete",
    "log_hazard",
    "neg_log_likelihood",
    "neg_log_likelihood_weibull",
    "neg_partial_log_likelihood",
    "path_survival",
    "piecewise",
    "survival_function",
    "survival_function_cox",
    "survival_function_weibull",
]
