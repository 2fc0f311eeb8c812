"""A `torchmetrics.Metric` whose state is the rows that it has been given."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from survext._common.categories import convert_strata
from survext._common.conversion import to_tensor
from survext._common.dtypes import NUMERIC_OR_BOOL_DTYPES
from survext._common.extras import import_optional
from survext._validation.arguments import validate_no_grad_tensor, validate_row_count
from survext._validation.row_order import validate_row_order

import_optional("torchmetrics")  # Raises the error that names the extra.

from torchmetrics import Metric  # noqa: E402
from torchmetrics.utilities.data import dim_zero_cat  # noqa: E402
from torchmetrics.utilities.distributed import gather_all_tensors  # noqa: E402

PREDICTION_NAMES = ("estimate", "survival")
_CATEGORY_NAMES = ("strata", "row_id")
_OUTCOME_NAMES = ("event", "time", "start")
_MAX_DIMENSIONS = 3

Gather = Callable[..., list[Tensor]]


def _convert_column(name: str, values: Any) -> Tensor:
    """Returns a prediction as (n, K) or (n, K, C), and any other column as (n,) or (n, T)."""
    convert = convert_strata if name in _CATEGORY_NAMES else to_tensor
    column: Tensor = convert(name, values).detach()
    column = torch.atleast_1d(validate_no_grad_tensor(name, column, NUMERIC_OR_BOOL_DTYPES))
    max_dimensions = _MAX_DIMENSIONS if name in PREDICTION_NAMES else 1 if name == "row_id" else 2
    if name not in PREDICTION_NAMES and column.ndim == 2:
        column = column.squeeze(1)
    if column.ndim > max_dimensions:
        raise ValueError(
            f"{name} must have at most {max_dimensions} dimensions; got shape {tuple(column.shape)}"
        )
    return column[:, None] if name in PREDICTION_NAMES and column.ndim == 1 else column


def _gather_rows(gather: Gather, rows: Tensor, group: Any = None) -> list[Tensor]:
    """Calls `gather` after the ranks have agreed on a dtype and on the shape of one row.

    A collective needs both to be equal, and torchmetrics represents the state of a rank without
    data by a 1-D floating-point tensor.
    """
    layout = [NUMERIC_OR_BOOL_DTYPES.index(rows.dtype), *rows.shape[1:]] if len(rows) else []
    padded_layout = layout + [-1] * (_MAX_DIMENSIONS - len(layout))
    gathered = gather(torch.tensor(padded_layout, device=rows.device), group=group)
    layouts = [x for x in torch.stack(gathered).tolist() if x[0] >= 0]
    if not layouts:
        return [rows]
    row_shapes = sorted({tuple(size for size in x[1:] if size >= 0) for x in layouts})
    if len(row_shapes) > 1:
        raise ValueError(f"a row must have the same shape on every rank; got {row_shapes}")
    dtype = functools.reduce(torch.promote_types, (NUMERIC_OR_BOOL_DTYPES[x[0]] for x in layouts))
    return gather(rows.to(dtype).reshape(len(rows), *row_shapes[0]), group=group)


def _drop_repeated_rows(columns: dict[str, Tensor], row_id: Tensor) -> dict[str, Tensor]:
    """Keeps the first row of each `row_id`, in ascending order of `row_id`."""
    sorted_id, order = row_id.sort(stable=True)
    is_repeat = sorted_id[1:] == sorted_id[:-1]
    repeat, previous = order[1:][is_repeat], order[:-1][is_repeat]
    for name in (name for name in _OUTCOME_NAMES if name in columns):
        first, second = columns[name][previous], columns[name][repeat]
        is_different = (first != second) & ~(first.isnan() & second.isnan())
        if is_different.any():
            raise ValueError(
                f"two rows with the same row_id have {name} {first[is_different][0].item()} and "
                f"{second[is_different][0].item()}. row_id must identify a row of the data set, "
                "not a subject with several rows or a position in a batch"
            )
    distinct = torch.cat([order[:1], order[1:][~is_repeat]])
    return {name: column[distinct] for name, column in columns.items()}


class RowAccumulator(Metric):
    """Has one list state for each argument of `update`, with one tensor for each batch.

    The states hold the arguments unchanged, whatever the metric's options. `MetricCollection` lets
    metrics share their states if those are equal after the first batch, and this keeps them equal.
    """

    is_differentiable = False
    full_state_update = False

    def __init__(self, column_names: Sequence[str], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        for name in column_names:
            self.add_state(name, default=[], dist_reduce_fx="cat")

    def sync(self, dist_sync_fn: Gather | None = None, *args: Any, **kwargs: Any) -> None:
        gather = functools.partial(_gather_rows, dist_sync_fn or gather_all_tensors)
        super().sync(gather, *args, **kwargs)

    def _append_rows(self, **arguments: Any) -> None:
        """Copies the arguments that are not None. An invalid batch leaves the state unchanged."""
        for name in ("event", "time"):
            if arguments[name] is None:
                raise TypeError(f"{type(self).__name__}.update requires {name}")
        validate_row_order(**arguments)
        columns = {name: _convert_column(name, x) for name, x in arguments.items() if x is not None}
        predictions = [columns[name] for name in PREDICTION_NAMES if name in columns]
        if not predictions:
            raise TypeError(f"{type(self).__name__}.update requires estimate or survival")
        row_count = len(columns["event"])
        for name, column in columns.items():
            validate_row_count(name, column, row_count)
            batches = getattr(self, name)
            if row_count and batches and batches[-1].shape[1:] != column.shape[1:]:
                raise ValueError(
                    f"{name} must have the same columns in every batch; got shape "
                    f"{tuple(column.shape)} after {tuple(batches[-1].shape)}"
                )
        if row_count:
            for name, column in columns.items():
                getattr(self, name).append(column.to(predictions[0].device, copy=True))

    def _concatenate_rows(self) -> dict[str, Tensor]:
        """Returns the columns that have rows, without `row_id` and without repeated rows."""
        columns = {name: dim_zero_cat(x) for name, x in self.metric_state.items() if len(x)}
        for name, column in columns.items():
            if len(column) != len(columns["event"]):
                raise ValueError(
                    f"{name} was passed for {len(column)} of {len(columns['event'])} rows. Pass it "
                    "to every call of update, or to none"
                )
        row_id = columns.pop("row_id", None)
        return columns if row_id is None else _drop_repeated_rows(columns, row_id)
