"""The result of a chi-squared test, and its p-value."""

from typing import NamedTuple

import torch
from torch import Tensor


class ChiSquaredTest(NamedTuple):
    statistic: Tensor
    p_value: Tensor
    observed: Tensor
    expected: Tensor
    degrees_of_freedom: Tensor


def compute_chi_squared_tail(statistic: Tensor, degrees_of_freedom: Tensor | float) -> Tensor:
    """Returns P(X > `statistic`). It is 1 without degrees of freedom, where nothing is tested."""
    shape = (torch.zeros_like(statistic) + degrees_of_freedom) / 2
    tail: Tensor = torch.special.gammaincc(shape, statistic.clamp_min(0) / 2)
    return tail.masked_fill((shape == 0) & ~statistic.isnan(), 1)
