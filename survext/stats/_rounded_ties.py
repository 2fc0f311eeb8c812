"""Restores the ties that floating-point arithmetic broke, as R's `timefix` does."""

import numpy as np
import torch
from torch import Tensor

from survext._common.outcomes import Outcomes

# Times are tied within this fraction of their magnitude, or of the range of all times if that is
# smaller. It covers a day computed as a difference of calendar years, and separates Unix seconds.
# The tolerance of `merge_close_times`, which is R's, is too wide for a default: it merges distinct
# timestamps, and all times below 1e-8.
_RELATIVE_TOLERANCE = 2.0**-32


def _find_replacements(values: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the ascending values that are tied with a smaller one, and the smallest for each."""
    # NumPy sorts about ten times as fast as PyTorch does on the CPU.
    values = torch.from_numpy(np.sort(values.numpy())) if values.is_cpu else values.sort().values
    if not values[:1].isfinite().all() or not values[-1:].isfinite().all():
        values = values[values.isfinite()]
    if not len(values):
        return values, values
    gap = values.diff()
    threshold = values[1:].abs().clamp_max_(values[-1] - values[0]).mul_(_RELATIVE_TOLERANCE)
    index = ((gap > 0) & (gap <= threshold)).nonzero()[:, 0]
    smaller, larger = values[index], values[index + 1]
    is_cluster_head = torch.ones_like(index, dtype=torch.bool)
    is_cluster_head[1:] = smaller[1:] != larger[:-1]
    return larger, smaller[is_cluster_head][is_cluster_head.cumsum(0) - 1]


def restore_rounded_ties(outcomes: Outcomes) -> Outcomes:
    """Replaces float64 times that differ only by rounding error with the smallest of them.

    The values need not be valid. An event row with `start < time` stays at risk at its own time.
    """
    time, start = outcomes.time, outcomes.start
    columns = [time] if start is None else [time, start]
    if all(column.dtype != torch.float64 for column in columns):
        return outcomes
    old_values, new_values = _find_replacements(torch.cat(columns))
    if not len(old_values):
        return outcomes

    def replace_values(values: Tensor) -> Tensor:
        values = values.double().contiguous()
        index = torch.searchsorted(old_values, values).clamp_max_(len(old_values) - 1)
        return torch.where(old_values[index] == values, new_values[index], values)

    new_time = replace_values(time)
    if start is None:
        return outcomes._replace(time=new_time)
    new_start = replace_values(start)
    is_emptied_event = (new_start == new_time) & (start < time) & (outcomes.event == 1)
    just_before = new_time.nextafter(torch.zeros_like(new_time[0]))
    return outcomes._replace(time=new_time, start=just_before.where(is_emptied_event, new_start))
