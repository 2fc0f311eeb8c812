"""The Cox partial likelihood of a batch whose rows are sharded over ranks."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from survext._backend.launch import has_kernel
from survext._backend.tensors import materialize_tensor
from survext._common.conversion import ArrayLike
from survext._common.event_groups import is_square_form
from survext._common.outcomes import Outcomes
from survext._common.torch_internals import are_functorch_transforms_active, eager_only
from survext._validation.cox import move_cox_labels, validate_cox_log_hz, validate_cox_options
from survext._validation.outcomes import validate_outcome_columns
from survext._validation.violations import InvalidValueError
from survext.distributed._collectives import (
    AllGatherRows,
    LocalLoss,
    Sharding,
    is_distributed,
    run_on_all_ranks,
    validate_group,
)
from survext.distributed._grid_loss import ShardedGridLoss
from survext.loss.cox import neg_partial_log_likelihood as compute_single_process_loss
from survext.ops import cox


class _ShardMetadata(NamedTuple):
    """What each rank sends to the others before any tensor is exchanged."""

    row_count: int
    settings: dict[str, Any]  # Must be equal on all ranks.
    dtypes: dict[str, torch.dtype | None]  # By argument name. Must be equal on ranks with rows.


class _Shard:
    """One rank's validated arguments, on the device of `log_hz`."""

    def __init__(
        self,
        log_hz: Tensor,
        eval_time: Tensor | None,
        labels: dict[str, Any],
        ties_method: str,
        reduction: str,
        checks: bool | None,
    ) -> None:
        outcomes = validate_outcome_columns(**labels)
        log_hz, eval_time = validate_cox_log_hz(
            log_hz, eval_time, len(outcomes.time), outcomes.get_outcome_count()
        )
        # Collectives read storage too. Converting here lets a TypeError reach all the ranks.
        self.log_hz = materialize_tensor("log_hz", log_hz)
        eval_time = None if eval_time is None else materialize_tensor("eval_time", eval_time)
        outcomes = Outcomes(
            **{
                name: materialize_tensor(name, column)
                for name, column in outcomes._asdict().items()
                if column is not None
            }
        )
        if outcomes.event.ndim == 1 and is_square_form(self.log_hz, eval_time):
            raise ValueError(
                f"log_hz cannot be square across ranks; got shape {tuple(log_hz.shape)}. "
                "Pass shape (n, K) with eval_time, or (n, T) with an event of shape (n, T)"
            )
        self.efron, self.reduction = validate_cox_options(ties_method, reduction)
        self.eval_time, self.outcomes, self.checks = move_cox_labels(
            log_hz.device, eval_time, outcomes, checks
        )

    def get_metadata(self, group: "dist.ProcessGroup | None") -> _ShardMetadata:
        log_hz, eval_time = self.log_hz, self.eval_time
        needs_gradient = log_hz.requires_grad and torch.is_grad_enabled()
        settings = {
            # Only gloo can pair a CPU tensor on one rank with a CUDA tensor on another.
            "log_hz.device.type": None if dist.get_backend(group) == "gloo" else log_hz.device.type,
            "ties_method": "efron" if self.efron else "breslow",
            "reduction": self.reduction,
            "checks": self.checks,
            "eval_time": None if eval_time is None else (eval_time.dtype, eval_time.tolist()),
            # Under reduction="none" the backward pass is a collective too.
            "log_hz.requires_grad": self.reduction == "none" and needs_gradient,
        }
        for name, label in self.outcomes._asdict().items():
            settings[f"{name}.shape[1:]"] = () if label is None else tuple(label.shape[1:])
        tensors = {"log_hz": log_hz, **self.outcomes._asdict()}
        dtypes = {name: None if each is None else each.dtype for name, each in tensors.items()}
        return _ShardMetadata(len(log_hz), settings, dtypes)


def _check_ranks_match(values_by_rank: dict[int, dict[str, Any]], prefix: str = "") -> None:
    (first_rank, expected), *other_ranks = values_by_rank.items()
    for rank, actual in other_ranks:
        for name, value in expected.items():
            if repr(actual[name]) != repr(value):  # With ==, a NaN would differ from itself.
                raise ValueError(
                    f"{prefix}{name} must be the same on all ranks; got {value} on rank "
                    f"{first_rank} and {actual[name]} on rank {rank}"
                )


def _get_common_dtypes(metadata: Sequence[_ShardMetadata]) -> dict[str, torch.dtype]:
    """Returns the dtype of each tensor that is passed.

    Ranks without rows are ignored: `torch.tensor([])` is float32 whatever it stands for.
    """
    dtypes_by_rank = {rank: each.dtypes for rank, each in enumerate(metadata) if each.row_count}
    dtypes_by_rank = dtypes_by_rank or {0: metadata[0].dtypes}
    _check_ranks_match(dtypes_by_rank, prefix="the dtype of ")
    dtypes = next(iter(dtypes_by_rank.values()))
    return {name: dtype for name, dtype in dtypes.items() if dtype is not None}


def _all_gather_outcomes(
    outcomes: Outcomes, dtypes: dict[str, torch.dtype], sharding: Sharding
) -> Outcomes:
    empty_column = outcomes.time.new_empty(0)
    columns = {
        name: (empty_column if column is None else column).to(dtypes[name])
        for name, column in outcomes._asdict().items()
        if name in dtypes
    }
    return Outcomes(**dict(zip(columns, sharding.all_gather(*columns.values()), strict=True)))


class GlobalBatch(NamedTuple):
    shard: _Shard  # This rank's validated arguments.
    log_hz_dtype: torch.dtype  # That of the ranks that have rows.
    outcomes: Outcomes  # The labels of all the ranks' rows.
    sharding: Sharding


def exchange_labels(
    log_hz: Tensor,
    eval_time: Tensor | None,
    labels: dict[str, Any],
    ties_method: str,
    reduction: str,
    checks: bool | None,
    group: "dist.ProcessGroup | None",
) -> GlobalBatch:
    """Validates every rank's arguments, and raises on all ranks if any is invalid.

    It then all-gathers the labels. The values of `log_hz` are not read.
    """
    validate_group(group)
    if are_functorch_transforms_active():
        raise RuntimeError("the distributed loss does not support torch.func transforms")
    shard: _Shard

    def validate_shard() -> _ShardMetadata:
        nonlocal shard
        shard = _Shard(log_hz, eval_time, labels, ties_method, reduction, checks)
        return shard.get_metadata(group)

    device = log_hz.device if isinstance(log_hz, Tensor) else torch.device("cpu")
    metadata = run_on_all_ranks(validate_shard, group, device)
    _check_ranks_match({rank: each.settings for rank, each in enumerate(metadata)})
    dtypes = _get_common_dtypes(metadata)
    sharding = Sharding([each.row_count for each in metadata], group)
    outcomes = _all_gather_outcomes(shard.outcomes, dtypes, sharding)
    return GlobalBatch(shard, dtypes["log_hz"], outcomes, sharding)


@eager_only
def _compute_distributed_loss(
    log_hz: Tensor,
    eval_time: Tensor | None,
    labels: dict[str, Any],
    ties_method: str,
    reduction: str,
    checks: bool | None,
    group: "dist.ProcessGroup | None",
) -> Tensor:
    batch = exchange_labels(log_hz, eval_time, labels, ties_method, reduction, checks, group)
    shard, outcomes, sharding = batch.shard, batch.outcomes, batch.sharding
    local_log_hz, grid = shard.log_hz.to(batch.log_hz_dtype), shard.eval_time
    options = shard.efron, shard.reduction, shard.checks

    try:
        if grid is not None and has_kernel(local_log_hz):
            global_loss = ShardedGridLoss.apply(local_log_hz, grid, outcomes, *options, sharding)
        else:
            if grid is None and outcomes.event.ndim == 1:
                local_log_hz = local_log_hz.flatten()
            global_log_hz = AllGatherRows.apply(local_log_hz, sharding)
            global_loss = cox.compute_loss(global_log_hz, grid, outcomes, *options)
    except InvalidValueError as error:
        if str(error).startswith("on rank"):  # Its row index is local already.
            raise
        raise InvalidValueError(
            f"in the global batch, whose ranks have {tuple(sharding.row_counts)} rows: {error}"
        ) from None
    local_loss: Tensor = LocalLoss.apply(global_loss, sharding)
    return local_loss


def neg_partial_log_likelihood(
    log_hz: Tensor,
    event: ArrayLike,
    time: ArrayLike,
    ties_method: str = "efron",
    reduction: str = "mean",
    strata: ArrayLike | None = None,
    checks: bool | None = None,
    start: ArrayLike | None = None,
    weight: ArrayLike | None = None,
    eval_time: ArrayLike | None = None,
    group: "dist.ProcessGroup | None" = None,
) -> Tensor:
    """`survext.loss.cox.neg_partial_log_likelihood` of the global batch: all the ranks' rows.

    Every rank of `group` calls it with its own n rows. Shards may be unequal or empty. Once
    DistributedDataParallel has averaged the gradients, they equal those of one process that holds
    the global batch. Without a process group, this is the ordinary loss.

    Input that raises on one rank raises on all. The call synchronizes with the device, and raises
    RuntimeError for second derivatives and under `torch.func`.

    Args:
        log_hz: Log relative hazards: (n,) or (n, 1), (n, K) with `eval_time`, or (n, T).
        event: (n,). 1 for an event and 0 for censoring. (n, T) means T outcomes, and `time`,
            `start` and `weight` may then be (n, T) too.
        time: (n,). The time of the event or of censoring.
        ties_method: "efron" or "breslow".
        reduction: "mean", "event_mean", "sum" or "none", as in the ordinary loss.
        strata: (n,). Stratum labels, which have the same meaning on all ranks.
        checks: As in the ordinary loss. An invalid value on one rank raises ValueError, or gives
            NaN, on all ranks.
        start: (n,). A row is at risk in `(start, time]`.
        weight: (n,). Case weights.
        eval_time: (K,). The times of the columns of `log_hz`, equal on all ranks.
        group: The process group. By default, all ranks.

    Returns:
        The scalar loss of the global batch, on every rank. Under `reduction="none"`, the terms
        of this rank's rows. Every rank must then call backward, and the averaged gradient is that
        of the sum of the ranks' objectives.

    Example:
        >>> log_hz, event, time = torch.zeros(2), torch.ones(2), torch.tensor([1.0, 2.0])
        >>> neg_partial_log_likelihood(log_hz, event, time, reduction="sum")  # Without a group.
        tensor(0.6931)
    """
    if not is_distributed():
        return compute_single_process_loss(
            log_hz, event, time, ties_method, reduction, strata, checks, start, weight, eval_time
        )
    labels = {"event": event, "time": time, "start": start, "strata": strata, "weight": weight}
    return _compute_distributed_loss(
        log_hz, eval_time, labels, ties_method, reduction, checks, group
    )
