"""Modules from a network's output to survival curves, for `torch.export`, ONNX and checkpoints."""

from survext.nn._cox import CoxSurvival
from survext.nn._likelihoods import (
    DiscreteSurvival,
    FlexibleSurvival,
    PiecewiseSurvival,
    WeibullSurvival,
)

__all__ = [
    "CoxSurvival",
    "DiscreteSurvival",
    "FlexibleSurvival",
    "PiecewiseSurvival",
    "WeibullSurvival",
]
