"""The numbers at risk and the variance of a Kaplan-Meier estimate."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from survext._common.cumulative_product import multiply_cumulatively_
from survext._common.outcomes import Outcomes
from survext.stats._incidence import compute_state_probabilities
from survext.stats._life_table import LifeTable, build_life_table, count_at_risk, evaluate_curve


class Uncertainty(NamedTuple):
    """Each field is (R,), float64."""

    survival: Tensor
    standard_error: Tensor
    greenwood_terms: Tensor  # d / (Y (Y - d)), which is +inf where all Y rows at risk exit.


def _compute_robust_variance(
    table: LifeTable, weight: Tensor | None, censoring_dist: bool
) -> Tensor:
    """Returns (R,): the infinitesimal jackknife variance, with each row as one observation."""
    if not censoring_dist:
        return compute_state_probabilities(table, table.event, 0, weight).variance[:, 0]
    # With exit indices as times, censorings follow the events of the same time.
    start = None if table.entry_rank is None else 2 * table.entry_rank - 1
    is_censored = ~table.event if start is None else ~table.event & (start < table.exit_index)
    exit_table = build_life_table(Outcomes(is_censored, table.exit_index, start))
    variance = _compute_robust_variance(exit_table, weight, censoring_dist=False)
    last_exits = 2 * torch.arange(len(table.first_row), device=variance.device) + 1
    return variance[torch.searchsorted(exit_table.distinct_time, last_exits, right=True) - 1]


def compute_uncertainty(before: Tensor, after: Tensor) -> Uncertainty:
    """Greenwood's formula, from the weight at risk `before` and `after` the exits at each time.

    The standard error is NaN once the estimate is 0.
    """
    survival = multiply_cumulatively_((after / before).masked_fill_(before == 0, 1))
    terms = ((before - after) / (before * after)).masked_fill_(before == 0, 0)
    return Uncertainty(survival, terms.cumsum(0).sqrt_().mul_(survival), terms)


def compute_row_uncertainty(
    outcomes: Outcomes, censoring_dist: bool, robust: bool | None
) -> Uncertainty:
    """`outcomes` is valid, and has no weight of 0. `robust=None` is True for fractional weights."""
    table, weight, stage = build_life_table(outcomes), outcomes.weight, int(censoring_dist)
    uncertainty = compute_uncertainty(*count_at_risk(table, weight)[stage : stage + 2])
    if robust is None:
        robust = weight is not None and bool(weight.double().frac().any())
    if not robust:
        return uncertainty
    variance = _compute_robust_variance(table, weight, censoring_dist)
    return uncertainty._replace(standard_error=variance.sqrt())


def count_rows_at_risk(outcomes: Outcomes, new_time: Any) -> Tensor:
    """Returns the weight of the rows with `start < new_time <= time`, in float64.

    A `start` of 0 is at risk at time 0, as a row without `start` is.
    """

    def sum_rows_from(time: Tensor, weight: Tensor | None) -> Tensor:
        table = build_life_table(Outcomes(outcomes.event, time))
        curve = pad(count_at_risk(table, weight).before_events, (0, 1))
        return evaluate_curve(curve, table.distinct_time, new_time, left_limit=True)

    start, weight = outcomes.start, outcomes.weight
    if start is None:
        return sum_rows_from(outcomes.time, weight)
    late_weight = (start > 0) if weight is None else weight * (start > 0)
    late_count = sum_rows_from(start.clamp_min(0), late_weight)
    return sum_rows_from(outcomes.time, weight).sub_(late_count).clamp_min_(0)
