"""The pairs that the concordance index of one cause (Wolbers et al., 2014) adds to Uno's C.

A case i is an event of the cause. As in Uno's C, it pairs with each row that is at risk at its time
and is not a case then, with the weight w_i^2. It also pairs with each earlier competing event j,
which can never become a case, with the weight w_i w_j. By default w is 1 / G(time-), where G treats
the events of all causes as events. Each pair's weight is then the inverse of the probability that
censoring leaves its order observable.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from survext._common.outcomes import Outcomes
from survext._common.time_dtypes import promote_to_64_bits
from survext.metrics._functional.causes import CauseLabels
from survext.metrics._functional.grid_pairs import GridPairs, build_grid_pairs
from survext.metrics._functional.pairs import ComparablePairs, build_comparable_pairs


class CompetingPairs(NamedTuple):
    """The pairs of a case and a strictly earlier competing event."""

    # For a vector, those of the events of all causes, so that two at one time form no pair.
    pairs: ComparablePairs | GridPairs
    competing_weight: Tensor  # (n,): w for a competing event, and otherwise 0.
    counted_weight: Tensor  # (n,): w for a case before `tmax`, and otherwise 0.


def validate_cause_arguments(outcomes: Outcomes, column_count: int, cause: int) -> None:
    """`column_count` is that of the estimate, after the selection of the cause; 1 on a grid."""
    if outcomes.start is not None:
        raise ValueError(
            f"start must be None with cause={cause}: the concordance index of a cause takes one "
            "row for each subject, observed from time 0"
        )
    if column_count != 1:
        raise ValueError(
            f"with cause={cause}, estimate must hold one risk for each row; got {column_count}. "
            f"Pass the incidence at one time, such as incidence[:, -1, {cause - 1}], or the times "
            "of the columns as eval_time"
        )


def _build_competing_grid_pairs(
    outcomes: Outcomes, labels: CauseLabels, eval_time: Tensor, tolerance: float
) -> GridPairs:
    """A pair reads its case's column, so a competing row enters at its event and never exits."""
    (time,), is_competing = promote_to_64_bits(outcomes.time), labels.is_competing
    extended = Outcomes(
        event=labels.is_case,
        time=torch.where(is_competing, time.max(), time),
        start=time.where(is_competing, -1),
        strata=outcomes.strata,
        weight=labels.is_case | is_competing,
    )
    pairs = build_comparable_pairs(extended, tolerance, transitive_ties=False)
    return build_grid_pairs(pairs, eval_time, outcomes.time)


def build_competing_pairs(
    outcomes: Outcomes,
    labels: CauseLabels,
    weight: Tensor,
    truncated_weight: Tensor,
    tolerance: float,
    eval_time: Tensor | None,
) -> CompetingPairs:
    """`outcomes.event` marks the events of all causes."""
    return CompetingPairs(
        pairs=(
            build_comparable_pairs(outcomes, tolerance, transitive_ties=False)
            if eval_time is None
            else _build_competing_grid_pairs(outcomes, labels, eval_time, tolerance)
        ),
        competing_weight=weight * labels.is_competing,
        counted_weight=truncated_weight * labels.is_case,
    )
