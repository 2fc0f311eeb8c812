"""Nonparametric estimators, under TorchSurv's module and function names."""

from survext.stats.aalen_johansen import AalenJohansenEstimator
from survext.stats.cox import CoxFit, fit_cox
from survext.stats.cox_tables import CoxSummary, GlobalTest, ProportionalHazardsTest
from survext.stats.ipcw import get_ipcw
from survext.stats.kaplan_meier import KaplanMeierEstimator
from survext.stats.log_rank import LogRankTest, compute_log_rank_test

__all__ = [
    "AalenJohansenEstimator",
    "CoxFit",
    "CoxSummary",
    "GlobalTest",
    "KaplanMeierEstimator",
    "LogRankTest",
    "ProportionalHazardsTest",
    "compute_log_rank_test",
    "fit_cox",
    "get_ipcw",
]
