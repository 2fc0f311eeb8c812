"""Checks of `time_upper`, and of the labels that accompany it."""

from collections.abc import Iterator

import torch
from torch import Tensor

from survext._common.conversion import to_time_tensor
from survext._common.dtypes import NUMERIC_DTYPES
from survext._common.interval_censoring import censor_inexact_events
from survext._common.outcomes import Outcomes, get_unmasked_rows
from survext._common.time_dtypes import promote_time_dtypes
from survext._validation.arguments import (
    validate_row_columns,
    validate_row_vector,
    validate_same_float_dtype,
)
from survext._validation.outcomes import find_outcome_violations
from survext._validation.policy import move_outcomes
from survext._validation.violations import Violation, raise_if_invalid

NOT_BEFORE_TIME = "no earlier than the row's time if the row is an event"


def validate_time_label(name: str, value: Tensor, event: Tensor) -> Tensor:
    """Returns shape (n,), or (n, T) if both `value` and the validated `event` have it."""
    if event.ndim == 2:
        return validate_row_columns(name, value, NUMERIC_DTYPES, event)
    return validate_row_vector(name, value, NUMERIC_DTYPES, event.shape[0])


def validate_time_upper(time_upper: Tensor | None, outcomes: Outcomes) -> Tensor | None:
    if time_upper is not None:
        time_upper = to_time_tensor("time_upper", time_upper, outcomes.time)
        time_upper = validate_time_label("time_upper", time_upper, outcomes.event)
        validate_same_float_dtype("time_upper", time_upper, "time", outcomes.time)
    return time_upper


def find_interval_outcome_violations(
    outcomes: Outcomes, time_upper: Tensor | None
) -> Iterator[Violation]:
    """`find_outcome_violations` for one or many outcomes that may have a `time_upper`."""
    outcomes = outcomes.broadcast_columns()
    if time_upper is not None and time_upper.ndim < outcomes.event.ndim:
        time_upper = time_upper[:, None].expand_as(outcomes.event)
    yield from find_outcome_violations(censor_inexact_events(outcomes, time_upper))
    if time_upper is not None:
        is_event = get_unmasked_rows(outcomes) & (outcomes.event == 1)
        is_ordered = torch.le(*promote_time_dtypes(outcomes.time, time_upper))
        yield Violation(is_event & ~is_ordered, "time_upper", time_upper, NOT_BEFORE_TIME)


def move_interval_outcomes(
    outcomes: Outcomes, time_upper: Tensor | None, device: torch.device, check_on_cpu: bool
) -> tuple[Outcomes, Tensor | None]:
    """Moves the labels to `device`. With `check_on_cpu`, first checks those that are on the CPU."""

    def check_values(cpu_outcomes: Outcomes) -> None:
        raise_if_invalid(find_interval_outcome_violations(cpu_outcomes, time_upper))

    can_check = time_upper is None or (time_upper.is_cpu and outcomes.time.is_cpu)
    moved = move_outcomes(outcomes, device, check_values if check_on_cpu and can_check else None)
    return moved, None if time_upper is None else time_upper.to(device)
