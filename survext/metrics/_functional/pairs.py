"""Weighted counts of each row's concordant, tied and comparable pairs.

An event is comparable with each row of its risk set that is not an event at the same time: its
partners. A pair is concordant if the event's estimate is higher by more than the tolerance, and
tied if the two estimates differ by at most the tolerance.
"""

import functools
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from survext._common.blocks import get_rows_per_block
from survext._common.event_groups import EventGroups, build_event_groups
from survext._common.outcomes import Outcomes
from survext.ops import concordance
from survext.ops.risk_sets import build_risk_sets

Count = TypeVar("Count", float, Tensor)


@dataclass(frozen=True, eq=False)
class ComparablePairs:
    outcomes: Outcomes  # On a device that has kernels, where the pairs are counted.
    risk_sets: Tensor
    tolerance: float
    # If True, sorted estimates are tied when each adjacent difference is <= tolerance.
    transitive_ties: bool

    @functools.cached_property
    def event_groups(self) -> EventGroups:
        return build_event_groups(self.outcomes)


def build_comparable_pairs(
    outcomes: Outcomes, tolerance: float, transitive_ties: bool
) -> ComparablePairs:
    """Sorts `outcomes`. Raises InvalidValueError for an invalid value in them."""
    risk_sets = build_risk_sets(outcomes)
    return ComparablePairs(outcomes, risk_sets, tolerance, transitive_ties)


def compute_concordance_score(concordant: Count, tied: Count) -> Count:
    return concordant + 0.5 * tied


def swap_pair_roles(sums: Tensor) -> Tensor:
    """Converts the (2, n, 3) result of `compute_pair_sums` to treat each partner as the event.

    A pair is then concordant if the row that exits later has the higher estimate.
    """
    swapped = sums.flip(0)
    concordant, tied, comparable = swapped.unbind(2)
    concordant.neg_().add_(comparable).sub_(tied).clamp_min_(0)
    return swapped


def compute_pair_sums(
    pairs: ComparablePairs,
    estimate: Tensor,
    event_weight: Tensor | None,
    partner_weight: Tensor | None,
    include_partner_sums: bool,
    permutation: Tensor | None = None,
) -> Tensor:
    """Returns (1, n, 3), or (2, n, 3) if `include_partner_sums`, in float64.

    Element [0, i] sums `partner_weight` over the concordant, tied and comparable pairs whose event
    is row i. Element [1, i] sums `event_weight` over those whose partner is row i. A weight of None
    is 1. Every sum is NaN if a pair has a NaN estimate.

    `estimate` is (n, 1), or (n, n) with one column for each event. Row i has the estimate of row
    `permutation[i]`. The weights and the result are on the device of `pairs`.
    """
    device = pairs.risk_sets.device
    if estimate.shape[1] > 1:
        return _compute_square_pair_sums(
            pairs, estimate, event_weight, partner_weight, include_partner_sums, permutation
        ).to(device)
    score = estimate.select(1, 0).to(device)
    return concordance.compute_pair_sums(
        score if permutation is None else score[permutation.to(device)],
        risk_sets=pairs.risk_sets,
        has_start=pairs.outcomes.start is not None,
        has_strata=pairs.outcomes.strata is not None,
        tolerance=pairs.tolerance,
        transitive_ties=pairs.transitive_ties,
        event_weight=event_weight,
        partner_weight=partner_weight,
        include_partner_sums=include_partner_sums,
    )


def _compute_square_pair_sums(
    pairs: ComparablePairs,
    estimate: Tensor,
    event_weight: Tensor | None,
    partner_weight: Tensor | None,
    include_partner_sums: bool,
    permutation: Tensor | None,
) -> Tensor:
    """Compares blocks of partners with the events, on the device of `estimate`."""
    row_count, device = len(estimate), estimate.device
    groups = EventGroups(*(field.to(device) for field in pairs.event_groups))
    event_row, event_group, first_group = groups.event_row, groups.event_group, groups.first_group
    # An event is not a partner of the events in its own group.
    end_group = groups.end_group.index_add(0, event_row, torch.ones_like(event_row), alpha=-1)
    source_row = torch.arange(row_count, device=device) if permutation is None else permutation
    source_row = source_row.to(device)
    sums = torch.zeros(1 + include_partner_sums, row_count, 3, dtype=torch.float64, device=device)
    event_weight, partner_weight = (
        sums.new_ones(row_count) if weight is None else weight.to(device)
        for weight in (event_weight, partner_weight)
    )
    event_score = estimate[source_row[event_row], event_row].double()
    # Partners are sorted by exit, so that a block skips the events after its last partner's exit.
    for block in end_group.argsort().split(get_rows_per_block(estimate, len(event_row))):
        event_count = int(torch.searchsorted(event_group, end_group[block[-1]]))
        group, columns = event_group[:event_count], event_row[:event_count]
        partner_score = estimate.index_select(0, source_row[block]).index_select(1, columns)
        is_comparable = (first_group[block, None] <= group) & (group < end_group[block, None])
        if (partner_score.isnan() & is_comparable).any() or event_score.isnan().any():
            return sums * torch.nan
        difference = event_score[:event_count] - partner_score
        is_higher, is_lower = difference > pairs.tolerance, difference < -pairs.tolerance
        is_tied = ~(is_higher | is_lower)
        masks = torch.stack([is_comparable & is_higher, is_comparable & is_tied, is_comparable])
        indicators = masks.double()
        sums[0].index_add_(0, columns, (partner_weight[block] @ indicators).T)
        if include_partner_sums:
            sums[1, block] = (indicators @ event_weight[columns]).T
    return sums
