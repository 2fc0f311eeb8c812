"""Risk sets in plain PyTorch, for the reference Cox loss and for error messages.

An event group is the events of one stratum at one time. Groups are numbered by stratum, then by
time, so the groups at which a row is at risk are one range of indices.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from survext._common.outcomes import Outcomes, get_unmasked_rows
from survext._common.time_dtypes import promote_time_dtypes, round_to_common_dtype


class EventGroups(NamedTuple):
    first_group: Tensor  # (n,): row i is at risk at the groups in [first_group[i], end_group[i]).
    end_group: Tensor  # (n,)
    event_row: Tensor  # (events,): the row of each event, sorted by group and then by row.
    event_group: Tensor  # (events,): the group of each event.
    group_size: Tensor  # (groups,): the number of events in each group.

    def get_at_risk_mask(self, row_slice: slice = slice(None)) -> Tensor:
        """Returns (rows, events): whether each row is in each event's risk set."""
        first, end = self.first_group[row_slice, None], self.end_group[row_slice, None]
        return (first <= self.event_group) & (self.event_group < end)


def _compute_dense_ranks(values: Tensor, unmasked: Tensor) -> Tensor:
    ranks: Tensor = torch.where(unmasked, values, 0).unique(return_inverse=True)[1]
    return ranks


def get_stratum_stride(outcomes: Outcomes) -> int:
    """Returns the difference between the ranks of one time in two consecutive strata."""
    return 2 * len(outcomes.time) + 1


def compute_endpoint_ranks(outcomes: Outcomes) -> tuple[Tensor, Tensor]:
    """Returns each row's entry and exit as integers, which are ordered by stratum and then time."""
    unmasked = get_unmasked_rows(outcomes)
    if outcomes.start is None:
        exit_rank = _compute_dense_ranks(outcomes.time, unmasked)
        entry_rank = torch.full_like(exit_rank, -1)
    else:
        endpoints = torch.stack(promote_time_dtypes(outcomes.start, outcomes.time))
        entry_rank, exit_rank = _compute_dense_ranks(endpoints, unmasked)
    if outcomes.strata is not None:
        offset = _compute_dense_ranks(outcomes.strata, unmasked) * get_stratum_stride(outcomes)
        entry_rank, exit_rank = entry_rank + offset, exit_rank + offset
    return entry_rank, exit_rank


def build_event_groups(outcomes: Outcomes) -> EventGroups:
    unmasked = get_unmasked_rows(outcomes)
    entry_rank, exit_rank = compute_endpoint_ranks(outcomes)
    event_row = (unmasked & (outcomes.event == 1)).nonzero()[:, 0]
    event_row = event_row[exit_rank[event_row].argsort(stable=True)]
    group_rank, event_group, group_size = exit_rank[event_row].unique(
        return_inverse=True, return_counts=True
    )
    return EventGroups(
        first_group=torch.searchsorted(group_rank, entry_rank, right=True) * unmasked,
        end_group=torch.searchsorted(group_rank, exit_rank, right=True) * unmasked,
        event_row=event_row,
        event_group=event_group,
        group_size=group_size,
    )


def is_square_form(log_hz: Tensor, eval_time: Tensor | None) -> bool:
    """Returns whether the columns of a Cox `log_hz` are indexed by row, not by `eval_time`."""
    return eval_time is None and log_hz.ndim == 2 and log_hz.shape[1] != 1


def find_group_columns(groups: EventGroups, time: Tensor, eval_time: Tensor | None) -> Tensor:
    """Returns (groups,): the column of `log_hz` that each group reads; 0 in the vector form."""
    if eval_time is None:
        return torch.zeros_like(groups.group_size)
    group_time = time[groups.event_row[groups.group_size.cumsum(0) - 1]]
    grid_time, group_time = round_to_common_dtype(eval_time.contiguous(), group_time)
    return (torch.searchsorted(grid_time, group_time, right=True) - 1).clamp_min(0)


def split_by_column(
    first_group: Tensor, end_group: Tensor, group_column: Tensor, column_count: int
) -> tuple[Tensor, Tensor]:
    """Splits each row's range of groups into one range for each column.

    Returns the ranges' bounds, each (n, column_count), as indices into the groups after a stable
    sort by `group_column`.
    """
    group_count, device = len(group_column), first_group.device
    keys = (group_column * group_count + torch.arange(group_count, device=device)).sort().values
    offsets = torch.arange(column_count, device=device) * group_count
    return (
        torch.searchsorted(keys, first_group[:, None] + offsets),
        torch.searchsorted(keys, end_group[:, None] + offsets),
    )
