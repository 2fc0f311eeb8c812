"""Evaluation metrics, under TorchSurv's module and class names."""

import importlib
from types import ModuleType

from survext.metrics._first_release import register_pickled_classes
from survext.metrics.auc import Auc
from survext.metrics.brier_score import BrierScore
from survext.metrics.calibration import Calibration
from survext.metrics.cindex import ConcordanceIndex

__all__ = ["Auc", "BrierScore", "Calibration", "ConcordanceIndex"]

register_pickled_classes()


def __getattr__(name: str) -> ModuleType:
    """Imports the subpackage `torchmetrics`, whose dependency is optional, at its first use."""
    if name != "torchmetrics":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
