"""Inverse probability of censoring weights."""

from typing import Any

import torch
from torch import Tensor

from survext._common.conversion import to_tensor
from survext._common.dtypes import get_result_dtype
from survext._common.time_dtypes import searchsorted_times
from survext._common.torch_internals import eager_only
from survext._validation.case_weights import convert_weighted_outcomes, find_weighted_rows
from survext._validation.columns import convert_column
from survext._validation.policy import should_raise_on_invalid
from survext._validation.violations import (
    InvalidValueError,
    find_nan,
    raise_if_invalid,
)
from survext.stats._delayed_entry import (
    build_entry_table,
    compute_entry_index,
    estimate_entry_weights,
)
from survext.stats._life_table import (
    LifeTable,
    build_life_table,
    compute_ipcw_curve,
    evaluate_curve,
    get_left_limits,
)


def _evaluate_entry_weights(
    table: LifeTable, start: Tensor, weight: Tensor | None, new_time: Any, raise_on_invalid: bool
) -> Tensor:
    """Returns the weights with delayed entry at `new_time`, which has any shape and order."""
    new_time = to_tensor("new_time", new_time).detach()
    flat_time = convert_column("new_time", new_time.flatten(), start.device)
    violation = find_nan("new_time", flat_time)
    if raise_on_invalid:
        raise_if_invalid([violation])
    times, time_index = flat_time.masked_fill(violation.invalid, 0).unique(return_inverse=True)
    left_rank = searchsorted_times(times, table.distinct_time, right=False)
    right_rank = searchsorted_times(times, table.distinct_time)
    entry_index = compute_entry_index(table, start, times, left_rank + right_rank)
    values = estimate_entry_weights(table, entry_index, left_rank, weight).per_time[time_index]
    return values.masked_fill_(violation.invalid, torch.nan).view(new_time.shape)


@eager_only
def get_ipcw(
    event: Any,
    time: Any,
    new_time: Any = None,
    checks: bool | None = None,
    start: Any = None,
    case_weight: Any = None,
) -> Tensor:
    """The inverse probability of censoring weights 1 / G(t-), as in R's `survival::rttright`.

    G(t-) is the Kaplan-Meier estimate of the probability of not being censored before t.

    With `start`, the weight is n S(t-) / Y(t), where Y(t) counts the rows with
    `start < t <= time` and S is the Kaplan-Meier estimate on those risk sets. It corrects for both
    delayed entry and censoring, and equals 1 / G(t-) if every `start` is 0.

    Args:
        event: (n,). 1 or True where the row ends in an event, 0 or False where it is censored.
        time: (n,). The time of the event or censoring.
        new_time: The times t, of any shape. Defaults to `time`.
        checks: If False, an invalid value gives NaN. Otherwise it raises ValueError.
        start: (n,). The time of delayed entry, which must be independent of the event time.
        case_weight: (n,). How many times each row counts in the estimate. The result is not
            multiplied by it. A row of weight 0 is ignored, and without `new_time` its result is 0.

    Returns:
        The weights, with the shape of `new_time` and on the device of `event`: float64 if `time`
        is, and otherwise float32. The weight is 0 where G(t-) is 0, after follow-up has ended.
        With `start`, it is also 0 where no row is at risk, and after a risk set of only events.

    Example:
        >>> get_ipcw(torch.tensor([1, 0, 1]), torch.tensor([1, 2, 3]))
        tensor([1., 1., 2.])
        >>> get_ipcw([1, 1, 0], [2, 4, 5], start=[0, 0, 3])
        tensor([1.5000, 0.7500, 0.7500])
    """
    raise_on_invalid = should_raise_on_invalid(checks, on_cpu=True)
    outcomes = convert_weighted_outcomes(event, time, start, case_weight)
    device, dtype = outcomes.event.device, get_result_dtype(outcomes.time)
    outcomes, row_count, rows = outcomes.to(device), len(outcomes.time), None
    try:
        if outcomes.weight is not None:
            rows = find_weighted_rows(outcomes)
            outcomes = outcomes.map(lambda column: column[rows])
        if outcomes.start is None or row_count == 0:
            outcomes = outcomes._replace(start=None)
            table = build_life_table(outcomes, per_row=new_time is None or rows is not None)
        else:
            table = build_entry_table(outcomes)
    except InvalidValueError:
        if raise_on_invalid:
            raise
        shape = (row_count,) if new_time is None else to_tensor("new_time", new_time).shape
        return torch.full(shape, torch.nan, dtype=dtype, device=device)

    weight = None if outcomes.weight is None else outcomes.weight.double()
    if outcomes.start is None:
        curve = compute_ipcw_curve(table, weight).to(dtype)
    elif new_time is None:
        curve = estimate_entry_weights(table, None, table.rank[:0], weight).per_rank.to(dtype)
    else:
        values = _evaluate_entry_weights(table, outcomes.start, weight, new_time, raise_on_invalid)
        return values.to(dtype)
    if new_time is not None:
        return evaluate_curve(
            curve, table.distinct_time, new_time, left_limit=True, raise_on_invalid=raise_on_invalid
        )
    values = get_left_limits(table, curve)
    return values if rows is None else values.new_zeros(row_count).index_copy_(0, rows, values)
