"""Survival-analysis losses for PyTorch, fused in C++ and CUDA."""

from survext._installed_package import redirect_if_unbuilt as _redirect_if_unbuilt

if not _redirect_if_unbuilt(__path__):
    from survext import data, distributed, loss, metrics, nn, reference, stats, training
    from survext._build_info import __version__, build_info
    from survext.curves.summaries import compute_restricted_mean, compute_survival_quantile
    from survext.loss import (
        Momentum,
        baseline_survival_function,
        log_hazard,
        neg_log_likelihood,
        neg_log_likelihood_weibull,
        neg_partial_log_likelihood,
        path_survival,
        survival_function,
        survival_function_cox,
        survival_function_weibull,
    )
    from survext.metrics import Auc, BrierScore, Calibration, ConcordanceIndex
    from survext.risk_sets import RiskSets
    from survext.stats import AalenJohansenEstimator, KaplanMeierEstimator, fit_cox, get_ipcw

__all__ = [
    "AalenJohansenEstimator",
    "Auc",
    "BrierScore",
    "Calibration",
    "ConcordanceIndex",
    "KaplanMeierEstimator",
    "Momentum",
    "RiskSets",
    "__version__",
    "baseline_survival_function",
    "build_info",
    "compute_restricted_mean",
    "compute_survival_quantile",
    "data",
    "distributed",
    "fit_cox",
    "get_ipcw",
    "log_hazard",
    "loss",
    "metrics",
    "neg_log_likelihood",
    "neg_log_likelihood_weibull",
    "neg_partial_log_likelihood",
    "nn",
    "path_survival",
    "reference",
    "stats",
    "survival_function",
    "survival_function_cox",
    "survival_function_weibull",
    "training",
]
