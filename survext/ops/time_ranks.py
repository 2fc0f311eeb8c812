"""Ranks a cohort's distinct times with the losses' sort, for curves and metrics."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from survext._backend.launch import get_backend, get_kernel_device
from survext._backend.workspace import allocate_fake_output, allocate_output
from survext._common.conversion import to_list
from survext._common.outcomes import Outcomes
from survext._validation.outcomes import check_outcome_values
from survext.ops._library import add_direct_path, define_operator


class TimeRanks(NamedTuple):
    """The R distinct (stratum, time) pairs are ranked in ascending order."""

    rank: Tensor  # (n,), int32, indexed by row. Empty without `include_rank`.
    first_row: Tensor  # (R,), int32: each rank's first event, or else its first row.
    # (2, n + 1), float64: the rows with a rank >= r, and that count without the events of rank r.
    # Only columns 0 to R are defined.
    at_risk_counts: Tensor  # Empty without `include_counts`.


def _allocate_outputs(
    allocate: Callable[..., Tensor], time: Tensor, include_rank: bool, include_counts: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """R is not known yet, so the outputs have the capacity for R = n."""
    row_count = time.shape[0]
    return (
        allocate(time, (2,), torch.int64),
        allocate(time, (row_count * include_rank,), torch.int32),
        allocate(time, (row_count,), torch.int32),
        allocate(time, (2 * include_counts, row_count + 1), torch.float64),
    )


def _run_kernel(
    event: Tensor, time: Tensor, strata: Tensor | None, include_rank: bool, include_counts: bool
) -> Any:
    outputs = _allocate_outputs(allocate_output, time, include_rank, include_counts)
    header, rank, first_row, at_risk_counts = outputs
    get_backend(time).compute_time_ranks(
        Outcomes(event=event, time=time, strata=strata),
        header=header,
        rank=rank if include_rank else None,
        first_row=first_row,
        at_risk_counts=at_risk_counts if include_counts else None,
    )
    return outputs


time_ranks_operator = define_operator(
    "time_ranks(Tensor event, Tensor time, Tensor? strata, bool include_rank, bool include_counts) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    _run_kernel,
    lambda event, time, strata, *options: _allocate_outputs(allocate_fake_output, time, *options),
)
_call_time_ranks = add_direct_path(time_ranks_operator, _run_kernel)


def compute_time_ranks(
    event: Tensor,
    time: Tensor,
    strata: Tensor | None,
    check: bool,
    include_rank: bool = False,
    include_counts: bool = False,
) -> TimeRanks:
    """Synchronizes with the device.

    An invalid row raises InvalidValueError if `check`, and is otherwise ranked at time 0.
    """
    device, kernel_device = time.device, get_kernel_device(time)
    outcomes = Outcomes(event=event, time=time, strata=strata).to(kernel_device)
    header, rank, first_row, at_risk_counts = _call_time_ranks(
        outcomes.event, outcomes.time, outcomes.strata, include_rank, include_counts
    )
    status, rank_count = to_list(header)
    if status and check:
        check_outcome_values(outcomes)
    ranks = TimeRanks(rank, first_row[:rank_count], at_risk_counts)
    return ranks if device == kernel_device else TimeRanks._make(x.to(device) for x in ranks)
