"""Sums of matrix rows over risk sets, and their transpose, for `fit_cox`.

They are eager and have no derivatives. Matrices are contiguous and float64.
"""

import torch
from torch import Tensor

from survext._backend.launch import get_backend
from survext._backend.workspace import allocate_output
from survext._common.outcomes import Outcomes
from survext.ops.risk_sets import build_risk_sets


class RiskSetProducts:
    """The risk sets of at least one row. It raises InvalidValueError for an invalid label.

    Attributes:
        risk_sets: The opaque tensor that the Cox loss takes.
        event_row, event_group: (events,), int32, in order of stratum, time and row.
        group_size: (groups,): the number of events of each stratum and event time.
        is_at_risk: (n,): whether a row is in any risk set.
    """

    def __init__(self, outcomes: Outcomes) -> None:
        time, row_count = outcomes.time, len(outcomes.time)
        self.risk_sets, self._has_start = build_risk_sets(outcomes), outcomes.start is not None
        event_count = time.new_empty(1, dtype=torch.int64)
        event_row, event_group = time.new_empty((2, row_count), dtype=torch.int32)
        is_at_risk = time.new_empty(row_count, dtype=torch.uint8)
        get_backend(time).list_events(
            self.risk_sets,
            self._has_start,
            row_count,
            event_count=event_count,
            event_row=event_row,
            event_group=event_group,
            is_at_risk=is_at_risk,
        )
        events = slice(int(event_count))
        self.event_row, self.event_group = event_row[events], event_group[events]
        self.group_size: Tensor = self.event_group.unique_consecutive(return_counts=True)[1]
        self.is_at_risk = is_at_risk.view(torch.bool)

    def _sum(self, row_values: Tensor, row_weight: Tensor, groups: Tensor | None) -> Tensor:
        shape = len(self.group_size if groups is None else groups), row_values.shape[1]
        sums = allocate_output(row_values, shape, torch.float64)
        if len(sums):
            get_backend(sums).sum_risk_sets(
                self.risk_sets,
                self._has_start,
                row_weight=row_weight,
                row_values=row_values,
                group_values=sums,
                groups=groups,
            )
        return sums

    def sum_risk_sets(self, row_values: Tensor, row_weight: Tensor) -> Tensor:
        """Returns (groups, columns): the weighted sum of the rows in each group's risk set."""
        return self._sum(row_values, row_weight, None)

    def sum_events(self, row_values: Tensor, row_weight: Tensor, groups: Tensor) -> Tensor:
        """Returns (len(groups), columns): the weighted sum of the events of each of `groups`."""
        return self._sum(row_values, row_weight, groups)

    def add_span_sums_(self, row_values: Tensor, row_weight: Tensor, group_values: Tensor) -> None:
        """Adds to each row its weight times the sum of the groups at which it is at risk."""
        get_backend(row_values).add_span_sums(
            self.risk_sets,
            self._has_start,
            row_weight=row_weight,
            row_values=row_values,
            group_values=group_values,
        )
