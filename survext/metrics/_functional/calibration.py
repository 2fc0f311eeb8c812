"""Predicted against observed risk in quantile bins, and the integrated calibration index.

Each bin is divided into cells, which are narrower quantile ranges. A row's pseudo-observation is
the observed risk of its bin plus its influence on that risk. Their mean in a cell estimates the
cell's risk, even if censoring differs between the bins. The calibration curve is the least-squares
natural cubic spline through these means, as a function of the predicted risk.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from survext._common.time_dtypes import round_to_common_dtype, searchsorted_times
from survext._validation.violations import Violation, raise_if_invalid
from survext.metrics._functional.calibration_inputs import CalibrationInputs
from survext.metrics._functional.distributions import compute_normal_critical_value
from survext.ops.time_ranks import compute_time_ranks
from survext.stats._group_risks import compute_group_risks
from survext.stats._life_table import LifeTable, build_life_table
from survext.stats._probability_intervals import compute_probability_interval

_MIN_CELL_COUNT = 512
_KNOT_QUANTILES = (0.05, 0.35, 0.65, 0.95)


class CalibrationResult(NamedTuple):
    """The shapes are for K times, B bins and M cells. An empty bin or cell has NaN risks."""

    ici: Tensor  # (K,)
    predicted_risk: Tensor  # (K, B)
    observed_risk: Tensor  # (K, B)
    standard_error: Tensor  # (K, B)
    row_count: Tensor  # (K, B), int64
    event_count: Tensor  # (K, B), int64: the events of the cause up to each time.
    at_risk_count: Tensor  # (K, B), int64
    cell_risk: Tensor  # (K, M): the mean predicted risk.
    smoothed_risk: Tensor  # (K, M): the calibration curve at `cell_risk`.


def _sum_by_index(index: Tensor, values: Tensor, size: int) -> Tensor:
    return values.new_zeros(size).scatter_add_(0, index, values)


def _assign_cells(inputs: CalibrationInputs, column: Tensor, cell_count: int) -> Tensor:
    """Returns (n,), int64. Equal predictions share the cell of the midpoint of their quantiles."""
    weight = inputs.outcomes.weight
    # The sort for times serves any finite, non-negative values.
    no_events = torch.zeros_like(column, dtype=torch.bool)
    ranks = compute_time_ranks(no_events, column, None, check=False, include_rank=True)
    rank, rank_count = ranks.rank.long(), len(ranks.first_row)
    if inputs.predictions.name == "survival":
        rank = rank.neg_().add_(rank_count - 1)
    row_weight = torch.ones_like(column, dtype=torch.float64) if weight is None else weight
    rank_weight = _sum_by_index(rank, row_weight, rank_count)
    cumulative = rank_weight.cumsum(0)
    cell = cumulative.sub(rank_weight, alpha=0.5).mul_(cell_count).div_(cumulative[-1])
    return cell.long().clamp_max_(cell_count - 1).index_select(0, rank)


def _fit_spline(x: Tensor, y: Tensor, weight: Tensor) -> Tensor:
    """Returns the fitted values of `y`. All are (M,), and `x` ascends where `weight` is not 0."""
    cumulative = weight.cumsum(0)
    knot_cells = torch.searchsorted(cumulative, cumulative[-1] * x.new_tensor(_KNOT_QUANTILES))
    knots = x[knot_cells]
    cubes = (x[:, None] - knots).clamp_min_(0).pow_(3)
    slopes = ((cubes[:, :-1] - cubes[:, -1:]) / (knots[-1] - knots[:-1])).nan_to_num_(0, 0, 0)
    basis = torch.column_stack([torch.ones_like(x), x - knots[1], slopes[:, :-1] - slopes[:, -1:]])
    root_weight = weight.sqrt()
    basis = basis / (basis * root_weight[:, None]).norm(dim=0)
    basis.nan_to_num_(0, 0, 0)
    # Tied predictions make the columns dependent, which the pseudoinverse allows.
    inverse = torch.linalg.pinv(basis * root_weight[:, None], rtol=1e-9)
    fitted: Tensor = basis @ (inverse @ (y * root_weight))
    return fitted


def _calibrate_at_time(
    inputs: CalibrationInputs, table: LifeTable, time_index: int, ranks: list[int], bin_count: int
) -> CalibrationResult:
    """Returns the fields without their first dimension.

    `ranks` has the numbers of distinct times that are < and <= the evaluation time.
    """
    first_rank, end_rank = ranks
    start, weight = inputs.outcomes.start, inputs.outcomes.weight
    cells_per_bin = -(-_MIN_CELL_COUNT // bin_count)
    cell_count = cells_per_bin * bin_count
    column = inputs.predictions.values[:, time_index].clamp(0, 1)
    cell = _assign_cells(inputs, column, cell_count)
    bin_index = torch.arange(cell_count, device=cell.device).div_(
        cells_per_bin, rounding_mode="floor"
    )[cell]
    group_risks = compute_group_risks(table, end_rank, bin_index, bin_count, inputs.is_case, weight)

    def sum_by_cell(values: Tensor) -> Tensor:
        return _sum_by_index(cell, values, cell_count).view(bin_count, -1)

    def apply_weight(values: Tensor) -> Tensor:
        return values if weight is None else values * weight

    cell_rows = torch.bincount(cell, minlength=cell_count).view(bin_count, -1)
    cell_weight = cell_rows.double() if weight is None else sum_by_cell(weight)
    bin_weight = cell_weight.sum(1)
    risk_sums = sum_by_cell(apply_weight(inputs.predictions.to_risk(column)))
    influence = apply_weight(group_risks.derivative)
    is_case = table.event if inputs.is_case is None else inputs.is_case
    is_at_risk = table.rank >= first_rank
    has_follow_up = bin_weight > 0
    if start is not None:
        has_entered = torch.lt(
            *round_to_common_dtype(start, inputs.predictions.new_time[time_index])
        )
        is_at_risk &= has_entered
        has_follow_up = sum_by_cell(has_entered.long()).sum(1) > 0
    observed_risk = group_risks.risk.where(has_follow_up, torch.nan)

    cell_risk = risk_sums / cell_weight
    mean_influence = sum_by_cell(influence) * bin_weight[:, None] / cell_weight
    residual = (observed_risk[:, None] + mean_influence - cell_risk).flatten()
    cell_risk = cell_risk.flatten()
    fit_weight = (cell_weight * has_follow_up[:, None]).flatten()
    fitted = _fit_spline(cell_risk.nan_to_num(), residual.nan_to_num_(), fit_weight)
    smoothed_risk = (cell_risk + fitted).clamp_(0, 1).where(fit_weight > 0, torch.nan)
    variance = sum_by_cell(influence.square_()).sum(1)
    return CalibrationResult(
        ici=((smoothed_risk - cell_risk).abs_() * fit_weight).nansum() / fit_weight.sum(),
        predicted_risk=risk_sums.sum(1) / bin_weight,
        observed_risk=observed_risk,
        standard_error=variance.sqrt_().where(has_follow_up, torch.nan),
        row_count=cell_rows.sum(1),
        event_count=sum_by_cell((is_case & (table.rank < end_rank)).long()).sum(1),
        at_risk_count=sum_by_cell(is_at_risk.long()).sum(1),
        cell_risk=cell_risk,
        smoothed_risk=smoothed_risk,
    )


def compute_calibration(
    inputs: CalibrationInputs, bin_count: int, raise_on_invalid: bool
) -> CalibrationResult:
    """A time outside follow-up raises InvalidValueError if `raise_on_invalid`, or gives NaN."""
    new_time = inputs.predictions.new_time
    table = build_life_table(inputs.outcomes)
    distinct_time = table.distinct_time
    ranks = torch.stack([searchsorted_times(new_time, distinct_time, r) for r in (False, True)], 1)
    is_outside = ranks[:, 0] == len(distinct_time)
    rule = f"within follow-up, which ends at time.max() = {distinct_time[-1].item()}"
    if inputs.outcomes.start is not None:
        first_entry, points = round_to_common_dtype(inputs.outcomes.start.min(), new_time)
        is_outside |= points <= first_entry
        rule += f" and begins after start.min() = {first_entry.item()}"
    if raise_on_invalid:
        raise_if_invalid([Violation(is_outside, "new_time", new_time, rule)])
    results = [
        _calibrate_at_time(inputs, table, time_index, time_ranks, bin_count)
        for time_index, time_ranks in enumerate(ranks.tolist())
    ]
    result = CalibrationResult._make(torch.stack(field) for field in zip(*results, strict=True))
    result.ici.masked_fill_(is_outside, torch.nan)
    for field in (result.observed_risk, result.standard_error, result.smoothed_risk):
        field.masked_fill_(is_outside[:, None], torch.nan)
    return result


def compute_observed_interval(result: CalibrationResult, alpha: float) -> Tensor:
    """Returns (2, K, B): the log-log interval of 1 - risk, converted to risks.

    That interval is a point at a risk of 0 or 1. There, Wilson's limit for a proportion replaces
    it: that of 0 events in the rows still at risk, or of the observed events in all rows.
    """
    risk = result.observed_risk
    upper, lower = 1 - compute_probability_interval(
        1 - risk, result.standard_error, alpha, "log-log"
    )
    z = compute_normal_critical_value(alpha / 2)
    events, rows = result.event_count.to(risk.dtype), result.row_count
    margin = z * (events * (rows - events) / rows + z**2 / 4).sqrt()
    lower = torch.where(risk == 1, (events + z**2 / 2 - margin) / (rows + z**2), lower)
    upper = torch.where(risk == 0, z**2 / (result.at_risk_count.to(risk.dtype) + z**2), upper)
    return torch.stack([lower, upper])
