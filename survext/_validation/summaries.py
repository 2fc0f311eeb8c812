"""Checks of the scalar arguments of quantiles and restricted means."""

import math
from typing import Any

from survext._common.conversion import to_tensor


def _convert_number(name: str, value: Any) -> float:
    if isinstance(value, (int, float)):  # torch 2.8 cannot trace a union.
        return float(value)
    tensor = to_tensor(name, value)
    if tensor.numel() != 1:
        raise ValueError(f"{name} must be one number; got shape {tuple(tensor.shape)}")
    return float(tensor)


def validate_probability(probability: Any) -> float:
    value = _convert_number("probability", probability)
    if not 0 < value <= 1:
        raise ValueError(f"probability must be above 0 and at most 1; got {value}")
    return value


def validate_tau(tau: Any) -> float:
    value = _convert_number("tau", tau)
    if not 0 <= value < math.inf:
        raise ValueError(f"tau must be finite and not negative; got {value}")
    return value
