"""The Aalen-Johansen estimate at one time in each of several groups of rows, with its derivatives.

The notation is that of _incidence.py. With one cause, F is 1 minus the Kaplan-Meier estimate. The
derivative of F_c(t) in the weight of row i is a sum over the times u <= t of its group:

    sum (S(u-) dM_ic / Y - (F_c(t) - F_c(u)) dM_i / (Y - d)).
"""

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from survext.stats._life_table import LifeTable, count_at_risk, stratify_life_table, sum_by_rank

_LOG_ZERO = -800.0  # Its exponential is 0 in float64. Unlike -inf, it can be subtracted again.


class GroupRisks(NamedTuple):
    risk: Tensor  # (groups,), float64. It is 0 for a group without rows.
    derivative: Tensor  # (n,), float64: that of the risk of each row's group in the row's weight.


def _censor_at_rank(table: LifeTable, end_rank: int) -> LifeTable:
    """Censors the rows of rank `end_rank` and above at that rank, which shortens later passes."""
    entry_rank = None if table.entry_rank is None else table.entry_rank.clamp_max(end_rank)
    event, rank = table.event & (table.rank < end_rank), table.rank.clamp_max(end_rank)
    return dataclasses.replace(table, event=event, rank=rank, entry_rank=entry_rank)


def compute_group_risks(
    table: LifeTable,
    end_rank: int,
    group: Tensor,
    group_count: int,
    is_case: Tensor | None,
    weight: Tensor | None,
) -> GroupRisks:
    """Returns each group's probability of an event of the cause at a rank below `end_rank`.

    `table` has the events of every cause. `is_case` marks those of the cause, and is None if there
    is no other. `group` is int64, and `weight` is float64 without zeros.
    """
    table = stratify_life_table(_censor_at_rank(table, end_rank), group)
    rank, event, entry_rank = table.rank, table.event, table.entry_rank
    assert entry_rank is not None
    rank_group = group.index_select(0, table.first_row)
    bounds = torch.searchsorted(rank_group, torch.arange(group_count + 1, device=group.device))

    def accumulate(values: Tensor) -> Tensor:
        return pad(values, (1, 0)).cumsum_(0)

    def spread(per_group: Tensor) -> Tensor:
        return per_group.index_select(0, rank_group)

    at_risk, remaining, _ = count_at_risk(table, weight)
    inverse_at_risk = at_risk.reciprocal().nan_to_num_(posinf=0)
    inverse_remaining = remaining.reciprocal().nan_to_num_(posinf=0)
    hazard = (at_risk - remaining).mul_(inverse_at_risk)
    log_factors = (remaining / at_risk).log_().nan_to_num_(nan=0, neginf=_LOG_ZERO)
    log_survival = accumulate(log_factors)
    if is_case is None:
        log_group_survival = log_survival[bounds].diff()
        risk = log_group_survival.expm1().abs_()
        event_jump = spread(log_group_survival.exp()).mul_(inverse_remaining)
        compensator = event_jump * hazard
        jump = event_jump.index_select(0, rank).mul_(event)
    else:
        is_case = is_case & event
        left_survival = (log_survival[:-1] - spread(log_survival[bounds[:-1]])).exp_()
        case_jump = left_survival.mul_(inverse_at_risk)
        increment = sum_by_rank(table, is_case.double() if weight is None else weight * is_case)
        incidence = accumulate(increment.mul_(case_jump))
        risk = incidence[bounds].diff().clamp_max_(1)
        event_jump = (incidence[1:] - spread(incidence[bounds[1:]])).mul_(inverse_remaining)
        compensator = (event_jump * hazard).addcmul_(increment, inverse_at_risk)
        jump = event_jump.index_select(0, rank).mul_(event)
        jump.addcmul_(case_jump.index_select(0, rank), is_case)
    cumulative = accumulate(compensator)
    jump.sub_(cumulative[1:].index_select(0, rank)).add_(cumulative.index_select(0, entry_rank))
    return GroupRisks(risk, jump)
