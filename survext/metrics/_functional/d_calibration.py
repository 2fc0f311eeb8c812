"""D-calibration (Haider et al., 2020), for curves that are known only at a grid of K times.

If a row's curve is right, its risk at its own event time, U = F(T), is uniform on (0, 1). The grid
reveals only the interval of U: (F[j - 1], F[j]] for an event in grid interval j, where F[-1] = 0,
and F[K] = 1 for an event after the last time. Each row spreads its weight over B equal bins of U:

- An event is uniform on its interval.
- A row censored at c in interval j is uniform on that interval with the probability
  1 - S[j] / S(c), and otherwise uniform on (F[j], 1].
- A row is expected to be uniform on (F[j], 1], where j is the first grid time at or after its
  delayed entry. Its follow-up before that time is not used.

S(c) is not on the grid, and both a step and a straight line would bias the histogram for some
data. Instead S(c) = S[j - 1] exp(-f(c) H), where H is the row's hazard over the interval, and the
fraction f(c) is Breslow's estimate with the offset log H. It is 0 if events occur only at the grid
times, and is consistent if hazards are proportional within each interval.

Spreading reduces the variance, so Pearson's statistic would almost never reject. The statistic is
r' V^-1 r, where r sums the rows' observed minus expected histograms. V is the sum E of their outer
products, plus the covariance of a few uncensored rows, which bounds the effect of a bin with few
events. The degrees of freedom are its mean, trace(V^-1 E), so bins that no curve reaches add none.
"""

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from survext._common.blocks import get_rows_per_block
from survext._common.time_dtypes import searchsorted_times
from survext._validation.outcomes import check_outcome_values
from survext._validation.violations import InvalidValueError, Violation, raise_if_invalid
from survext.metrics._functional.calibration_inputs import CalibrationInputs, Predictions
from survext.stats._chi_squared import ChiSquaredTest, compute_chi_squared_tail
from survext.stats._life_table import LifeTable, build_life_table, count_at_risk, sum_by_rank

_MAX_INTERVAL_HAZARD = 20.0  # Replaces the infinite hazard of an interval in which S reaches 0.
_MIN_WIDTH = 1e-300  # Replaces a width of 0, which makes a uniform distribution a point mass.
_PRIOR_ROWS_PER_BIN = 4


class _Rows(NamedTuple):
    """Each field is (n,). The last two are None without delayed entry."""

    weight: Tensor  # float64; 0 for a row that exits before its first whole interval.
    interval: Tensor  # j, from 0 to K: the grid interval of the row's exit.
    first_survival: Tensor  # S[j - 1]
    last_survival: Tensor  # S[j]
    entry_interval: Tensor | None  # The row's first whole interval.
    entry_survival: Tensor | None  # S at the beginning of that interval.


def _check_monotonic(predictions: Predictions) -> None:
    name, values, _ = predictions
    sign, rule = (1, "at most") if name == "survival" else (-1, "at least")
    tolerance = max(4 * torch.finfo(values.dtype).eps, 1e-6)
    if values.shape[1] == 1:
        return
    blocks = values.split(get_rows_per_block(values, values.shape[1]))
    if torch.stack([block.diff().mul_(sign).max() for block in blocks]).max() > tolerance:
        invalid = pad(sign * values.diff() > tolerance, (1, 0))
        raise_if_invalid([Violation(invalid, name, values, f"{rule} the previous column's value")])


def _to_survival(predictions: Predictions, values: Tensor) -> Tensor:
    return (values.double() if predictions.name == "survival" else 1 - values.double()).clamp(0, 1)


def _gather_survival(predictions: Predictions, column: Tensor) -> Tensor:
    """Returns (n,): S[column], which is 1 for column -1 and 0 for column K."""
    time_count = len(predictions.new_time)
    values = predictions.values.gather(1, column.clamp(0, time_count - 1)[:, None])[:, 0]
    survival = _to_survival(predictions, values)
    return survival.masked_fill_(column < 0, 1).masked_fill_(column == time_count, 0)


def _locate_rows(inputs: CalibrationInputs, interval: Tensor) -> _Rows:
    predictions, outcomes, _ = inputs
    start, weight, new_time = outcomes.start, outcomes.weight, predictions.new_time
    if weight is None:
        weight = torch.ones_like(interval, dtype=torch.float64)
    first_survival = _gather_survival(predictions, interval - 1)
    last_survival = _gather_survival(predictions, interval).minimum(first_survival)
    entry_interval, entry_survival = None, None
    if start is not None:
        is_at_origin = (start < 0) | ((start == 0) & (new_time[0] > 0))
        entry_interval = searchsorted_times(start, new_time, right=False).add_(1)
        entry_interval.masked_fill_(is_at_origin, 0)
        weight = weight * ((entry_interval <= interval) & (entry_interval < len(new_time)))
        if not weight.any():
            raise InvalidValueError(
                "no row is at risk at the beginning of an interval of new_time. Pass the curves "
                "on a finer grid, which covers the times from start to time"
            )
        entry_survival = _gather_survival(predictions, entry_interval - 1)
    return _Rows(weight, interval, first_survival, last_survival, entry_interval, entry_survival)


def _compute_interval_hazard(first_survival: Tensor, last_survival: Tensor) -> Tensor:
    hazard = (first_survival / last_survival).log_()
    return hazard.nan_to_num_(nan=0).clamp_(0, _MAX_INTERVAL_HAZARD)


def _sum_survivor_hazards(predictions: Predictions, rows: _Rows) -> Tensor:
    """Returns (K + 1,): the sum of weight * H over the rows that outlive each interval."""
    values = predictions.values
    columns = torch.arange(values.shape[1], device=values.device)
    sums = rows.weight.new_zeros(len(columns))
    block_size = get_rows_per_block(values, len(columns))
    for first_row in range(0, len(values), block_size):
        block = slice(first_row, first_row + block_size)
        survival = pad(_to_survival(predictions, values[block]), (1, 0), value=1)
        hazard = _compute_interval_hazard(survival[:, :-1], survival[:, 1:])
        is_survivor = columns < rows.interval[block, None]
        if rows.entry_interval is not None:
            is_survivor &= columns >= rows.entry_interval[block, None]
        sums += hazard.mul_(is_survivor).T @ rows.weight[block]
    return pad(sums, (0, 1))


def _compute_event_probability(
    predictions: Predictions, table: LifeTable, rank_interval: Tensor, rows: _Rows
) -> Tensor:
    """Returns (n,): the probability that each row's event is in the interval of its exit."""
    new_time = predictions.new_time
    intervals = torch.arange(len(new_time) + 2, device=new_time.device)
    first_rank = torch.searchsorted(rank_interval, intervals)
    if rows.entry_interval is not None:
        entry_rank = first_rank[rows.entry_interval]
        table = dataclasses.replace(table, entry_rank=entry_rank, unweighted_counts=None)
    hazard = _compute_interval_hazard(rows.first_survival, rows.last_survival)
    # A risk set has the interval's survivors, and the rows that exit in the rest of the interval.
    exit_sums = pad(sum_by_rank(table, hazard * rows.weight), (1, 0)).cumsum_(0)
    interval_sums = _sum_survivor_hazards(predictions, rows) + exit_sums[first_rank[1:]]
    hazard_sums = interval_sums[rank_interval].sub_(exit_sums[:-1]).clamp_min_(0)
    # -log(1 - d / Y) in place of d / Y allows for tied times.
    at_risk, remaining, _ = count_at_risk(table, rows.weight)
    increments = (at_risk / remaining).log_().mul_(at_risk).div_(hazard_sums)
    cumulative = pad(increments.nan_to_num_(nan=0).clamp_max_(1), (1, 0)).cumsum_(0)
    fraction = cumulative[1:] - cumulative[first_rank][rank_interval]
    is_on_grid = searchsorted_times(table.distinct_time, new_time) > rank_interval
    fraction.clamp_max_(1).masked_fill_(is_on_grid, 1)
    probability = hazard.mul_(fraction.sub_(1).index_select(0, table.rank)).expm1_().neg_()
    return probability.masked_fill_(table.event | (rows.last_survival == 0), 1)


def _compute_fraction_above(edges: Tensor, high: Tensor, width: Tensor) -> Tensor:
    """Returns (edges, rows): the part above each edge of the survival range that ends at `high`."""
    return (high - edges[:, None]).div_(width.clamp_min(_MIN_WIDTH)).clamp_(0, 1)


def _test_histogram(rows: _Rows, event_probability: Tensor, bin_count: int) -> ChiSquaredTest:
    """Works on cumulative histograms, without their last element, which is the total weight."""
    edges = torch.arange(1, bin_count, dtype=torch.float64, device=rows.weight.device) / bin_count
    survival_edges = 1 - edges
    observed, residual = edges.new_zeros(2, len(edges))
    covariance = edges.new_zeros(len(edges), len(edges))
    block_size = get_rows_per_block(edges, 2 * bin_count)
    for first_row in range(0, len(rows.weight), block_size):
        block = slice(first_row, first_row + block_size)
        first, last = rows.first_survival[block], rows.last_survival[block]
        histograms = _compute_fraction_above(survival_edges, last, last).lerp_(
            _compute_fraction_above(survival_edges, first, first - last), event_probability[block]
        )
        observed += histograms @ rows.weight[block]
        if rows.entry_survival is None:
            histograms -= edges[:, None]
        else:
            entry = rows.entry_survival[block]
            histograms -= _compute_fraction_above(survival_edges, entry, entry)
        residual += histograms.mul_(rows.weight[block]).sum(1)
        covariance.addmm_(histograms, histograms.T)
    uncensored_covariance = torch.minimum(edges[:, None], edges) - edges[:, None] * edges
    mean_squared_weight = rows.weight.square().sum() / rows.weight.count_nonzero()
    prior = _PRIOR_ROWS_PER_BIN * bin_count * mean_squared_weight * uncensored_covariance
    inverse = torch.linalg.inv(covariance + prior)
    statistic = residual.dot(inverse @ residual)
    degrees_of_freedom = (inverse * covariance).sum().clamp_min(1)
    cumulative = pad(torch.stack([observed, observed - residual]), (1, 0))
    observed, expected = cumulative.diff(append=rows.weight.sum().expand(2, 1))
    p_value = compute_chi_squared_tail(statistic, degrees_of_freedom)
    return ChiSquaredTest(statistic, p_value, observed, expected, degrees_of_freedom)


def compute_d_calibration(inputs: CalibrationInputs, bin_count: int) -> ChiSquaredTest:
    """Returns float64 tensors. The histograms are (B,), in ascending order of risk."""
    predictions, outcomes, _ = inputs
    _check_monotonic(predictions)
    if outcomes.start is not None:
        check_outcome_values(outcomes)
    table = build_life_table(outcomes._replace(start=None))
    rank_interval = searchsorted_times(table.distinct_time, predictions.new_time, right=False)
    rows = _locate_rows(inputs, rank_interval.index_select(0, table.rank))
    event_probability = _compute_event_probability(predictions, table, rank_interval, rows)
    return _test_histogram(rows, event_probability, bin_count)
