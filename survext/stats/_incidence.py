"""The Aalen-Johansen estimate and its infinitesimal jackknife variance, in O(n) for each cause.

At each distinct time u, Y is the weight at risk, d_c that of the events of cause c, and d their sum
over the causes. Then S(t) = prod (1 - d / Y) and F_c(t) = sum S(u-) d_c / Y, over u <= t.

The derivative of F_c(t) in the weight of row i is A_i(t) - F_c(t) B_i(t), and that of S(t) is
-S(t) B_i(t). With dM_ic = (1 if row i has an event of cause c at u) - (d_c / Y if it is at risk),
and dM_i its sum over the causes,

    B_i(t) = sum dM_i / (Y - d),    A_i(t) = sum (S(u-) dM_ic / Y + F_c(u) dM_i / (Y - d)).

The variance is the sum over the rows of (weight * derivative)^2.
"""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from survext.stats._life_table import LifeTable, compute_survival_curve, count_at_risk, sum_by_rank


class StateProbabilities(NamedTuple):
    """Each field is (R, 1 + C), float64. Column 0 is event-free survival, and column c cause c."""

    estimate: Tensor
    variance: Tensor


class _RowProcess(NamedTuple):
    """A_i or B_i: 0 before entry, `offset - shared[r]` while at risk, and `final` from exit on."""

    shared: Tensor  # (R,)
    offset: Tensor  # (n,)
    final: Tensor  # (n,)


def _build_row_process(table: LifeTable, compensator: Tensor, jump: Tensor) -> _RowProcess:
    """Each row subtracts the (R,) `compensator` while at risk, and adds its `jump` at its exit."""
    cumulative = pad(compensator.cumsum(0), (1, 0))
    offset = torch.zeros_like(jump) if table.entry_rank is None else cumulative[table.entry_rank]
    return _RowProcess(cumulative[1:], offset, offset - cumulative[1:][table.rank] + jump)


def _compute_variance(
    table: LifeTable, squared_weight: Tensor, terms: list[tuple[Tensor | float, _RowProcess]]
) -> Tensor:
    """Returns (R,): the sum over the rows of weight^2 * (sum of coefficient * process)^2.

    The square is expanded, so that each product of two per-row values needs one cumulative sum.
    """
    rank_count = len(table.first_row)

    def sum_entered_rows(values: Tensor) -> Tensor:
        if table.entry_rank is None:
            return values.sum()
        sums = values.new_zeros(rank_count + 1).index_add_(0, table.entry_rank, values)
        return sums[:-1].cumsum(0)

    def sum_exited_rows(values: Tensor) -> Tensor:
        return sum_by_rank(table, values).cumsum_(0)

    def sum_remaining_rows(values: Tensor) -> Tensor:
        return sum_entered_rows(values) - sum_exited_rows(values)

    shared = torch.stack([factor * process.shared for factor, process in terms]).sum(0)
    variance = shared.square() * sum_remaining_rows(squared_weight)
    has_offsets = table.entry_rank is not None
    for factor, process in terms if has_offsets else []:
        variance -= 2 * factor * shared * sum_remaining_rows(squared_weight * process.offset)
    for (first_factor, first), (second_factor, second) in itertools.product(terms, repeat=2):
        products = sum_exited_rows(squared_weight * first.final * second.final)
        if has_offsets:
            products += sum_remaining_rows(squared_weight * first.offset * second.offset)
        variance += first_factor * second_factor * products
    return variance.clamp_min_(0)


def compute_state_probabilities(
    table: LifeTable, cause: Tensor, cause_count: int, weight: Tensor | None
) -> StateProbabilities:
    """`table` has the events of every cause, `cause` each row's code, and `weight` no zeros."""
    row_weight = (torch.ones_like(table.rank) if weight is None else weight).double()
    squared_weight, rank = row_weight.square(), table.rank
    counts = count_at_risk(table, weight)
    # Whether a risk set is empty is decided on row counts, which have no rounding error.
    row_counts = counts if weight is None else count_at_risk(table)
    inverse_at_risk = counts.before_events.reciprocal().where(row_counts.before_events > 0, 0)
    inverse_remaining = counts.after_events.reciprocal().where(row_counts.after_events > 0, 0)
    curve = compute_survival_curve(table, weight)
    survival, incidence_per_event = curve[1:], curve[:-1] * inverse_at_risk

    b_compensator = (
        sum_by_rank(table, row_weight * table.event) * inverse_at_risk * inverse_remaining
    )
    b_jump = inverse_remaining[rank] * table.event
    b_process = _build_row_process(table, b_compensator, b_jump)
    estimates = [survival]
    variances = [_compute_variance(table, squared_weight, [(survival, b_process)])]
    for code in range(1, cause_count + 1):
        is_cause = cause == code
        increment = sum_by_rank(table, row_weight * is_cause) * incidence_per_event
        incidence = increment.cumsum(0).clamp_max_(1)
        a_process = _build_row_process(
            table,
            compensator=increment * inverse_at_risk + incidence * b_compensator,
            jump=incidence_per_event[rank] * is_cause + incidence[rank] * b_jump,
        )
        estimates.append(incidence)
        variances.append(
            _compute_variance(table, squared_weight, [(1.0, a_process), (-incidence, b_process)])
        )
    return StateProbabilities(torch.stack(estimates, 1), torch.stack(variances, 1))
