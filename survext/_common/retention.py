"""The rows that the Fine-Gray model retains after a competing event, in plain PyTorch.

The reference loss and the error messages use this. csrc/ops/cox/fine_gray/common.h defines W, the
periods, and the counts c, e and m.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from survext._common.dtypes import get_working_dtype
from survext._common.event_groups import compute_endpoint_ranks, get_stratum_stride
from survext._common.outcomes import Outcomes, select_cause_rows


class Retention(NamedTuple):
    """Row i is retained at the event groups in [first_group[i], end_group[i])."""

    first_group: Tensor  # (n,)
    end_group: Tensor  # (n,)
    row_log_weight: Tensor  # (n,): log W at the row's time.
    group_log_weight: Tensor  # (groups,): log W at the group's time.
    is_truncated: Tensor  # (n,): a competing event whose stratum has a group in a later period.


def compute_retention(outcomes: Outcomes, cause: int) -> Retention:
    """`outcomes` holds valid cause codes, and no weights."""
    entry_rank, exit_rank = compute_endpoint_ranks(outcomes)
    has_duration, is_cause = entry_rank < exit_rank, select_cause_rows(outcomes.event, cause)
    points, (entry_point, exit_point) = torch.stack([entry_rank, exit_rank]).unique(
        return_inverse=True
    )

    def count_rows(point: Tensor, mask: Tensor) -> Tensor:
        return point[mask].bincount(minlength=len(points))

    def sum_earlier_points(values: Tensor) -> Tensor:
        return pad(values.cumsum(0), (1, 0))

    entries = count_rows(entry_point, has_duration)
    censored = count_rows(exit_point, has_duration & (outcomes.event == 0))
    exits = count_rows(exit_point, has_duration)
    remaining = (entries - exits).cumsum(0) - entries
    numerator = (remaining + entries).clamp_min(1).to(get_working_dtype(points))
    log_weight = sum_earlier_points((numerator / (remaining + censored).clamp_min(1)).log())
    period = sum_earlier_points((remaining + censored == 0) & (exits > 0))

    stride = get_stratum_stride(outcomes)
    first_rank = exit_rank - exit_rank % stride - 1  # That of an entry without `start`.
    stratum_end_point = torch.searchsorted(points, first_rank + stride)

    group_point = exit_point[is_cause].unique()
    first_group = torch.searchsorted(group_point, exit_point, right=True)
    stratum_end_group = torch.searchsorted(group_point, stratum_end_point)
    period_end_group = torch.searchsorted(period[group_point], period[exit_point], right=True)
    is_competing = (outcomes.event != 0) & ~is_cause
    return Retention(
        first_group=first_group,
        end_group=period_end_group.minimum(stratum_end_group).where(is_competing, first_group),
        row_log_weight=log_weight[exit_point],
        group_log_weight=log_weight[group_point],
        is_truncated=is_competing & (period_end_group < stratum_end_group),
    )
