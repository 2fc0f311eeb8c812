"""Checks of the Cox loss's arguments."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from survext._common.dtypes import NUMERIC_DTYPES
from survext._common.event_groups import (
    EventGroups,
    build_event_groups,
    find_group_columns,
    is_square_form,
    split_by_column,
)
from survext._common.outcomes import Outcomes, get_unmasked_rows
from survext._core import MAX_COX_COLUMNS
from survext._validation.arguments import (
    REDUCTIONS,
    has_vector_shape,
    validate_choice,
    validate_model_output,
    validate_no_grad_tensor,
)
from survext._validation.outcomes import check_outcome_values
from survext._validation.policy import move_outcomes, resolve_check_policy
from survext._validation.violations import (
    Violation,
    find_grid_violations,
    raise_if_invalid,
    raise_if_nan_is_used,
)

_TIES_METHODS = ("efron", "breslow")
_REDUCTIONS = (*REDUCTIONS, "event_mean")

WEIGHT_RANGE = "0, or from 1e-20 to 1e10. Rescale the weights, or round them"
EXACT_IN_FLOAT64 = "under 2**53 to be compared with a float. Give start and time the same dtype"


def validate_cox_log_hz(
    log_hz: Tensor, eval_time: Tensor | None, row_count: int, outcome_count: int = 1
) -> tuple[Tensor, Tensor | None]:
    """Returns `log_hz`, and `eval_time` with shape (K,)."""
    log_hz = validate_model_output("log_hz", log_hz, row_count)
    shape = tuple(log_hz.shape)
    if outcome_count > 1:
        if eval_time is not None:
            raise ValueError(
                f"eval_time must be None if event has shape (n, T) = {(row_count, outcome_count)}: "
                "the columns of log_hz are then outcomes. For (n, K) log hazards at the times "
                "eval_time, pass an event of shape (n,)"
            )
        if len(shape) != 2 or shape[1] != outcome_count:
            raise ValueError(
                f"log_hz must have the shape of event, (n, T) = {(row_count, outcome_count)}: one "
                f"column for each outcome; got {shape}. For one outcome, with log_hz (n,), (n, n), "
                "or (n, K) with eval_time, pass an event of shape (n,)"
            )
        return log_hz, None
    if eval_time is not None:
        eval_time = validate_no_grad_tensor("eval_time", eval_time, NUMERIC_DTYPES)
        if len(shape) != 2 or shape[1] == 0 or not has_vector_shape(eval_time, shape[1]):
            raise ValueError(
                f"log_hz must have shape (n, K) and eval_time (K,), with K >= 1; "
                f"got {shape} and {tuple(eval_time.shape)}"
            )
        if eval_time.ndim == 2:
            eval_time = eval_time[:, 0]
    elif len(shape) > 2 or (is_square_form(log_hz, None) and shape[1] != row_count):
        raise ValueError(
            f"log_hz must have shape (n,), (n, 1) or (n, n), with n = {row_count}; got {shape}. "
            "For (n, K), pass the K times of its columns as eval_time. For T outcomes, pass an "
            "event of shape (n, T)"
        )
    if len(shape) == 2 and shape[1] > MAX_COX_COLUMNS:
        raise ValueError(f"log_hz has {shape[1]} columns; the limit is {MAX_COX_COLUMNS}")
    return log_hz, eval_time


def validate_cox_options(ties_method: str, reduction: str) -> tuple[bool, str]:
    """Returns whether `ties_method` is Efron's, and `reduction` in lower case."""
    efron = validate_choice("ties_method", ties_method, _TIES_METHODS) == "efron"
    return efron, validate_choice("reduction", reduction, _REDUCTIONS)


def _find_range_violations(outcomes: Outcomes) -> Iterator[Violation]:
    time, start, weight = outcomes.time, outcomes.start, outcomes.weight
    if weight is not None:
        out_of_range = (weight != 0) & ((weight.double() < 1e-20) | (weight.double() > 1e10))
        yield Violation(out_of_range, "weight", weight, WEIGHT_RANGE)
    if start is not None and start.is_floating_point() != time.is_floating_point():
        name, integers = ("time", time) if start.is_floating_point() else ("start", start)
        too_large = get_unmasked_rows(outcomes) & (integers.double().abs() >= 2.0**53)
        yield Violation(too_large, name, integers, EXACT_IN_FLOAT64)


def check_cox_labels(outcomes: Outcomes, eval_time: Tensor | None = None) -> None:
    """Raises InvalidValueError for an invalid value in any argument other than `log_hz`."""
    outcomes = outcomes.broadcast_columns()
    check_outcome_values(outcomes)
    raise_if_invalid(_find_range_violations(outcomes))
    if eval_time is not None:
        raise_if_invalid(find_grid_violations(eval_time))


def check_cox_log_hz(
    log_hz: Tensor,
    eval_time: Tensor | None,
    outcomes: Outcomes,
    first_row: int = 0,
    name: str = "log_hz",
    groups: EventGroups | None = None,
) -> None:
    """Raises InvalidValueError for a NaN in a risk set. The labels must be valid.

    `log_hz` may be a chunk: the rows of `outcomes` from `first_row` on. `groups` are the event
    groups of `outcomes`, if the caller has built them.
    """
    if groups is None:
        groups = build_event_groups(outcomes)
    chunk_rows = slice(first_row, first_row + len(log_hz))
    first_group, end_group = groups.first_group[chunk_rows], groups.end_group[chunk_rows]
    group_column = find_group_columns(groups, outcomes.time, eval_time)
    is_square = is_square_form(log_hz, eval_time)

    def get_used_mask(row_slice: slice) -> Tensor:
        if is_square:
            at_risk = groups.get_at_risk_mask(row_slice)
            used = at_risk.new_zeros(len(at_risk), len(log_hz))
            return used.index_copy(1, groups.event_row, at_risk)
        first, end = first_group[row_slice], end_group[row_slice]
        if eval_time is not None:
            first, end = split_by_column(first, end, group_column, len(eval_time))
        return first < end

    is_vector = eval_time is None and not is_square
    raise_if_nan_is_used(log_hz.flatten() if is_vector else log_hz, get_used_mask, name)


def check_cox_columns(log_hz: Tensor, outcomes: Outcomes, name: str = "log_hz") -> None:
    """Raises InvalidValueError for an invalid label, or a used NaN in an (n, T) `log_hz`."""
    check_cox_labels(outcomes)
    for column in map(int, log_hz.isnan().any(0).nonzero()):
        column_name = f"column {column} of {name}"
        check_cox_log_hz(log_hz[:, column], None, outcomes.select_column(column), name=column_name)


def move_cox_labels(
    device: torch.device,
    eval_time: Tensor | None,
    outcomes: Outcomes,
    checks: bool | None,
    check_labels: Callable[[Outcomes], None] = check_cox_labels,
) -> tuple[Tensor | None, Outcomes, bool | None]:
    """Returns `eval_time` and `outcomes` on `device`, and `checks` as resolved for it."""
    policy = resolve_check_policy(checks, device)
    if eval_time is not None and eval_time.device != device:
        if policy.before_transfer and eval_time.is_cpu:
            raise_if_invalid(find_grid_violations(eval_time))
        eval_time = eval_time.to(device)
    outcomes = move_outcomes(outcomes, device, check_labels if policy.before_transfer else None)
    return eval_time, outcomes, policy.on_device
