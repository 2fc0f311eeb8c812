"""The weight that a full likelihood gives each element of `log_hz`, in plain PyTorch.

An item is one outcome of one row. Weights have the size of `log_hz`, so only the reference and the
search for an invalid value compute them.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from survext._common import trapezoid
from survext._common.interval_censoring import split_censoring_intervals
from survext._common.loss_inputs import LikelihoodInputs
from survext._common.outcomes import (
    Outcomes,
    get_active_rows,
    get_start_or_zeros,
    get_unmasked_rows,
)
from survext._common.time_dtypes import promote_time_dtypes


class ColumnWeights(NamedTuple):
    """Each has the shape of `flatten_outcomes(log_hz)`, and is 0 for an inactive item."""

    integral: Tensor  # In the integral of the hazard. In the discrete model, 1 while at risk.
    event: Tensor  # In the hazard at an exact event.
    censoring_interval: Tensor | None = None  # In the integral over (time, time_upper].


def flatten_outcomes(values: Tensor) -> Tensor:
    """Returns (n, K, T) as (n * T, K), with one row for each item, and (n, K) unchanged."""
    return values if values.ndim == 2 else values.transpose(1, 2).flatten(0, 1)


def unflatten_outcomes(values: Tensor, log_hz: Tensor) -> Tensor:
    """The inverse of `flatten_outcomes(log_hz)`, for any number of columns."""
    if log_hz.ndim == 2:
        return values
    return torch.unflatten(values, 0, (log_hz.shape[0], log_hz.shape[2])).transpose(1, 2)


def expand_to_items(label: Tensor, log_hz: Tensor) -> Tensor:
    """Returns an (n,) or (n, T) `label` with one element for each item of `log_hz`."""
    if label.ndim == 1 and log_hz.ndim == 3:
        label = label[:, None].expand(-1, log_hz.shape[2])
    return label.flatten()


def compute_exposures(cuts: Tensor, start: Tensor, time: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns (n, K): the length of each (start, time] within each interval, from time 0 on."""
    times = promote_time_dtypes(cuts, start[:, None], time[:, None])
    cuts, start, time = (x.to(dtype) if x.is_floating_point() else x for x in times)
    begin = start.maximum(pad(cuts, (1, 0)))
    end = torch.cat([time.minimum(cuts), time], 1)
    return trapezoid.compute_duration(begin, end, dtype).clamp_min(0)


def _compute_piecewise_weights(
    cuts: Tensor, items: Outcomes, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    active_mask = get_active_rows(items)
    exposure = compute_exposures(cuts, get_start_or_zeros(items), items.time, dtype)
    last = torch.lt(*promote_time_dtypes(cuts, items.time[:, None])).sum(1, keepdim=True)
    is_last = torch.arange(len(cuts) + 1, device=cuts.device) == last
    is_event = active_mask & is_last & (items.event == 1)[:, None]
    return torch.where(active_mask, exposure, 0), is_event.to(dtype)


def _compute_discrete_weights(
    column_count: int, items: Outcomes, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    column = torch.arange(column_count, device=items.time.device)
    first, last = get_start_or_zeros(items)[:, None].long(), items.time[:, None].long()
    is_at_risk = get_unmasked_rows(items)[:, None] & (column >= first) & (column <= last)
    is_event = is_at_risk & (column == last) & (items.event == 1)[:, None]
    return is_at_risk.to(dtype), is_event.to(dtype)


def compute_column_weights(inputs: LikelihoodInputs, dtype: torch.dtype) -> ColumnWeights:
    """`inputs` are validated, and their labels have valid values."""
    log_hz, grid = inputs.log_hz, inputs.grid
    outcomes = inputs.get_outcomes()
    if inputs.has_cause_codes:
        codes = torch.arange(1, log_hz.shape[2] + 1, device=log_hz.device)
        outcomes = outcomes._replace(event=outcomes.event[:, None] == codes)
    items = outcomes.map(lambda label: expand_to_items(label, log_hz))
    if grid is None:
        return ColumnWeights(*_compute_discrete_weights(log_hz.shape[1], items, dtype))
    is_flexible = inputs.model == "flexible"
    compute = trapezoid.compute_grid_weights if is_flexible else _compute_piecewise_weights
    if inputs.time_upper is None:
        return ColumnWeights(*compute(grid, items, dtype))
    exact, intervals = split_censoring_intervals(items, expand_to_items(inputs.time_upper, log_hz))
    return ColumnWeights(*compute(grid, exact, dtype), compute(grid, intervals, dtype)[0])
