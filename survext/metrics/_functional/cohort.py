"""The rows that the AUC and the Brier score are computed on, and their case weights.

Case weights are sampling weights, as in the concordance index: each row is one subject, and their
scale has no effect.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from survext._common.outcomes import Outcomes
from survext._validation.case_weights import find_weighted_rows
from survext.metrics._functional.causes import CauseLabels, select_cause
from survext.stats._delayed_entry import build_entry_table
from survext.stats._life_table import LifeTable


class Cohort(NamedTuple):
    """The n rows of non-zero case weight. No tensor shares memory with an argument."""

    table: LifeTable
    labels: CauseLabels | None
    start: Tensor | None  # (n,)
    case_weight: Tensor | None  # (n,), float64, positive.
    input_row: Tensor | None  # (n,): each row's index in the arguments. None if no row is omitted.
    input_row_count: int

    def select_rows(self, values: Tensor) -> Tensor:
        """Reduces an argument's first dimension to the rows of the cohort."""
        return values if self.input_row is None else values[self.input_row.to(values.device)]

    def restore_rows(self, values: Tensor) -> Tensor:
        """The inverse of `select_rows`, with 0 in the omitted rows."""
        if self.input_row is None:
            return values
        restored = values.new_zeros(self.input_row_count, *values.shape[1:])
        return restored.index_copy_(0, self.input_row.to(values.device), values)


def _select_label_rows(labels: CauseLabels | None, rows: Tensor) -> CauseLabels | None:
    if labels is None:
        return None
    return CauseLabels(
        labels.cause, labels.code[rows], labels.is_case[rows], labels.is_competing[rows]
    )


def build_cohort(
    estimate: Any, outcomes: Outcomes, cause: int | None, device: torch.device
) -> tuple[Tensor, Cohort]:
    """Returns the estimate of `cause` for all the input rows, and the cohort on `device`."""
    row_count, input_row = len(outcomes.time), None
    outcomes = outcomes.map(lambda column: column.to(device, copy=True))
    if outcomes.weight is not None:
        outcomes.event.masked_fill_(outcomes.weight == 0, 0)
    estimate, outcomes, labels = select_cause(estimate, outcomes, cause, device)
    if outcomes.weight is not None:
        rows = find_weighted_rows(outcomes)
        if len(rows) < row_count:
            outcomes, input_row = outcomes.map(lambda column: column[rows]), rows
            labels = _select_label_rows(labels, rows)
    case_weight = None if outcomes.weight is None else outcomes.weight.double()
    table = build_entry_table(outcomes._replace(weight=None))
    return estimate, Cohort(table, labels, outcomes.start, case_weight, input_row, row_count)
