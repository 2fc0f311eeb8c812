"""Checks of the labels that every loss takes: `event`, `time`, `start`, `strata` and `weight`."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from survext._common.categories import convert_strata
from survext._common.conversion import to_tensor, to_time_tensor
from survext._common.dtypes import NUMERIC_DTYPES, NUMERIC_OR_BOOL_DTYPES
from survext._common.outcomes import Outcomes, get_unmasked_rows
from survext._common.time_dtypes import promote_time_dtypes
from survext._core import MAX_ROWS
from survext._validation.arguments import (
    validate_no_grad_tensor,
    validate_row_columns,
    validate_row_vector,
    validate_same_float_dtype,
)
from survext._validation.row_order import validate_row_order
from survext._validation.violations import (
    FINITE,
    Violation,
    find_negative_or_non_finite,
    raise_if_invalid,
)

EVENT_CODE = (
    "0 (censored) or 1 (event). For R's 1/2 coding pass event == 2. For competing risks, use "
    "survext.loss.competing_risks or AalenJohansenEstimator, pass cause=k to a metric, and pass "
    "event > 0 to get_ipcw or compute_quantile_edges"
)
NOT_AFTER_TIME = "no later than the row's time"
BEFORE_EVENT_TIME = "before the row's time if the row is an event"
INTEGER_VALUED = "a whole number"


def _validate_strata(strata: Any, weight: Tensor | None, row_count: int, is_local: bool) -> Tensor:
    codes = convert_strata("strata", strata, weight, is_local)
    return validate_row_vector("strata", codes, NUMERIC_OR_BOOL_DTYPES, row_count)


def validate_outcomes(
    event: Tensor,
    time: Tensor,
    start: Tensor | None = None,
    strata: Tensor | None = None,
    weight: Tensor | None = None,
    is_local: bool = False,
) -> Outcomes:
    """Converts the labels to (n,) tensors. `is_local` is as in `convert_strata`."""
    validate_row_order(event=event, time=time, start=start, strata=strata, weight=weight)
    event = validate_row_vector("event", event, NUMERIC_OR_BOOL_DTYPES, None)
    row_count = event.shape[0]
    if row_count > MAX_ROWS:
        raise ValueError(f"event has {row_count} rows; the limit is {MAX_ROWS}")
    time = validate_row_vector("time", time, NUMERIC_DTYPES, row_count)
    if start is not None:
        start = to_time_tensor("start", start, time)
        start = validate_row_vector("start", start, NUMERIC_DTYPES, row_count)
        validate_same_float_dtype("start", start, "time", time)
    if weight is not None:
        weight = validate_row_vector("weight", weight, NUMERIC_OR_BOOL_DTYPES, row_count)
    if strata is not None:
        strata = _validate_strata(strata, weight, row_count, is_local)
    return Outcomes(event=event, time=time, start=start, strata=strata, weight=weight)


def has_many_outcomes(event: object) -> bool:
    """Returns whether `event` is a tensor of shape (n, T) with T > 1."""
    return isinstance(event, Tensor) and event.ndim == 2 and event.shape[1] > 1


def validate_outcome_columns(
    event: Tensor,
    time: Tensor,
    start: Tensor | None = None,
    strata: Tensor | None = None,
    weight: Tensor | None = None,
    is_local: bool = False,
) -> Outcomes:
    """`validate_outcomes`, for a function that also accepts an `event` of shape (n, T)."""
    validate_row_order(event=event, time=time, start=start, strata=strata, weight=weight)
    event = to_tensor("event", event)
    if event.ndim > 2:
        raise ValueError(
            "event must have shape (n,) or (n, 1), or (n, T) for T outcomes; "
            f"got {tuple(event.shape)}"
        )
    if not has_many_outcomes(event):
        return validate_outcomes(event, time, start, strata, weight, is_local)
    event = validate_no_grad_tensor("event", event, NUMERIC_OR_BOOL_DTYPES)
    time = validate_row_columns("time", time, NUMERIC_DTYPES, event)
    if start is not None:
        start = to_time_tensor("start", start, time)
        start = validate_row_columns("start", start, NUMERIC_DTYPES, event)
        validate_same_float_dtype("start", start, "time", time)
    if weight is not None:
        weight = validate_row_columns("weight", weight, NUMERIC_OR_BOOL_DTYPES, event)
    if strata is not None:
        strata = _validate_strata(strata, weight, event.shape[0], is_local)
    return Outcomes(event=event, time=time, start=start, strata=strata, weight=weight)


def find_invalid_event_codes(event: Tensor, active_mask: Tensor | bool = True) -> Violation:
    return Violation((event != 0) & (event != 1) & active_mask, "event", event, EVENT_CODE)


def find_outcome_violations(outcomes: Outcomes) -> Iterator[Violation]:
    unmasked, start, strata = get_unmasked_rows(outcomes), outcomes.start, outcomes.strata
    if outcomes.weight is not None:
        yield find_negative_or_non_finite("weight", outcomes.weight)
    yield find_invalid_event_codes(outcomes.event, unmasked)
    yield find_negative_or_non_finite("time", outcomes.time, unmasked)
    if start is not None:
        begin, end = promote_time_dtypes(start, outcomes.time)
        yield Violation(unmasked & ~start.isfinite(), "start", start, FINITE)
        yield Violation(unmasked & (begin > end), "start", start, NOT_AFTER_TIME)
        is_empty_event = (begin == end) & (outcomes.event == 1)
        yield Violation(unmasked & is_empty_event, "start", start, BEFORE_EVENT_TIME)
    if strata is not None and strata.is_floating_point():
        is_integer = (strata == strata.round()) & (strata.abs() < 2.0**63)
        yield Violation(unmasked & ~is_integer, "strata", strata, INTEGER_VALUED)


def check_outcome_values(outcomes: Outcomes) -> None:
    raise_if_invalid(find_outcome_violations(outcomes))
