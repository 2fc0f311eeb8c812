"""Checks of the arguments that the survival curves share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from survext._validation.columns import convert_column
from survext._validation.violations import (
    FINITE,
    Violation,
    find_nan,
    raise_if_invalid,
    raise_if_nan_is_used,
)


def convert_times(
    name: str, values: Any, device: torch.device, row_count: int | None = None
) -> Tensor:
    """`convert_column`, raising InvalidValueError for NaN. Synchronizes with the device."""
    times = convert_column(name, values, device, row_count)
    raise_if_invalid([find_nan(name, times)])
    return times


def convert_given(given: Any, row_count: int, device: torch.device) -> Tensor:
    """Returns the conditioning times: (1,) if all rows share one, or (row_count,)."""
    times = convert_column("given", given, device)
    if times.shape[0] != 1 and times.shape[0] != row_count:
        raise ValueError(
            f"given must be a number, or one for each of {row_count} rows; got {len(times)}"
        )
    return times


def validate_relative_time(relative_time: bool, given: Any) -> None:
    if relative_time and given is None:
        raise ValueError(
            "relative_time=True counts new_time from given, but given is None. Pass the time that "
            "each subject is known to have survived as given. The curves of a model that was "
            "trained on make_landmark_dataset already count from the landmark, and need neither"
        )


def convert_conditioning_time(
    given: Any, relative_time: bool, row_count: int, device: torch.device
) -> Tensor | None:
    """`convert_given` of an optional argument, with its values checked. Synchronizes."""
    validate_relative_time(relative_time, given)
    if given is None:
        return None
    times = convert_given(given, row_count, device)
    is_infinite = [Violation(times.isinf(), "given", times, FINITE)] if relative_time else []
    raise_if_invalid([find_nan("given", times), *is_infinite])
    return times


def replace_unused_nan(
    name: str, log_hz: Tensor, get_used_mask: Callable[[slice], Tensor]
) -> Tensor:
    """Returns `log_hz` with -inf, a hazard of 0, for each NaN. Synchronizes with the device.

    Raises InvalidValueError for a NaN where `get_used_mask(row_slice)` is true.
    """
    if not log_hz.sum().isnan():
        return log_hz
    raise_if_nan_is_used(log_hz, get_used_mask, name)
    return log_hz.masked_fill(log_hz.isnan(), -torch.inf)
