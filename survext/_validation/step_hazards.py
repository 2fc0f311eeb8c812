"""Checks that only the piecewise-exponential and discrete-time models need."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from survext._common.dtypes import NUMERIC_DTYPES, get_working_dtype
from survext._common.outcomes import Outcomes, get_unmasked_rows
from survext._core import MAX_LIKELIHOOD_COLUMNS
from survext._validation.arguments import (
    has_vector_shape,
    validate_model_output,
    validate_no_grad_tensor,
)
from survext._validation.causes import find_invalid_cause_codes
from survext._validation.flexible import cast_to_grid_dtype
from survext._validation.outcomes import find_invalid_event_codes, find_outcome_violations
from survext._validation.violations import Violation, find_negative_or_non_finite

CUT_RULE = "finite, above 0, and greater than the previous point (strictly increasing)"
INTERVAL_RULE = "a column index of logits, or -1 in a censored row"
FIRST_INTERVAL_RULE = (
    "an integer from 0 to the column count of logits, and at most the row's interval if the row "
    "is an event"
)


def validate_interval_matrix(name: str, value: Tensor, row_count: int | None = None) -> Tensor:
    """Checks a model's output for K intervals: (n, K), or (n, K, T) for T outcomes or causes."""
    value = validate_model_output(name, value, row_count)
    has_valid_shape = value.ndim == 2 or (value.ndim == 3 and value.shape[2] > 0)
    if not has_valid_shape or not 1 <= value.shape[1] <= MAX_LIKELIHOOD_COLUMNS:
        raise ValueError(
            f"{name} must have shape (n, K) or (n, K, T), with 1 <= K <= {MAX_LIKELIHOOD_COLUMNS} "
            f"intervals and T >= 1; got {tuple(value.shape)}"
        )
    return value


def validate_has_causes(name: str, log_hz: Tensor) -> None:
    if log_hz.ndim != 3:
        raise ValueError(
            f"{name} must have shape (n, K, C), for K intervals and C causes; "
            f"got {tuple(log_hz.shape)}"
        )


def validate_cuts(cuts: Tensor, name: str, log_hz: Tensor) -> Tensor:
    """Returns shape (K - 1,), in float32, float64 or int64. `name` is that of `log_hz`."""
    cuts = validate_no_grad_tensor("cuts", cuts, NUMERIC_DTYPES)
    column_count = log_hz.shape[1]
    if not has_vector_shape(cuts, column_count - 1):
        raise ValueError(
            f"cuts must have shape ({column_count - 1},), for the {column_count} intervals of "
            f"{name}; got {tuple(cuts.shape)}. It holds only the times between intervals, "
            "without 0 and without the last edge"
        )
    return cast_to_grid_dtype(cuts.flatten())


def round_times_at_cuts(
    outcomes: Outcomes, time_upper: Tensor | None, cuts: Tensor
) -> tuple[Outcomes, Tensor | None]:
    """Sets each float64 time that rounds to one of the float32 `cuts` to the value of that cut.

    0.7 is greater in float64 than in float32, so an event at that cut would otherwise fall in the
    next interval. The other times keep their precision.
    """

    def round_column(time: Tensor) -> Tensor:
        if time.dtype != torch.float64:
            return time
        rounded = time.float()
        return torch.where(torch.isin(rounded, cuts.to(time.device)), rounded, time)

    start = None if outcomes.start is None else round_column(outcomes.start)
    time_upper = None if time_upper is None else round_column(time_upper)
    time = round_column(outcomes.time)  # torch 2.8 cannot trace `_replace`.
    return Outcomes(outcomes.event, time, start, outcomes.strata, outcomes.weight), time_upper


def find_invalid_cuts(cuts: Tensor, name: str = "cuts") -> Violation:
    is_valid = cuts.isfinite() & (cuts > pad(cuts, (1, 0))[:-1])
    return Violation(~is_valid, name, cuts, CUT_RULE)


def _is_integer_between(values: Tensor, min_value: Tensor | int, max_value: Tensor | int) -> Tensor:
    values = values.to(get_working_dtype(values))
    return (values >= min_value) & (values <= max_value) & (values == values.round())


def _find_weight_violations(outcomes: Outcomes) -> Iterator[Violation]:
    if outcomes.weight is not None:
        yield find_negative_or_non_finite("weight", outcomes.weight)


def find_discrete_violations(outcomes: Outcomes, column_count: int) -> Iterator[Violation]:
    """`outcomes.time` is `interval`, and `outcomes.start` is `first_interval`."""
    outcomes = outcomes.broadcast_columns()
    unmasked, is_event, interval = get_unmasked_rows(outcomes), outcomes.event == 1, outcomes.time
    yield from _find_weight_violations(outcomes)
    yield find_invalid_event_codes(outcomes.event, unmasked)
    is_valid = _is_integer_between(interval, is_event.long() - 1, column_count - 1)
    yield Violation(unmasked & ~is_valid, "interval", interval, INTERVAL_RULE)
    if (first := outcomes.start) is not None:
        is_valid = _is_integer_between(first, 0, interval.long().where(is_event, column_count))
        yield Violation(unmasked & ~is_valid, "first_interval", first, FIRST_INTERVAL_RULE)


def find_cause_violations(outcomes: Outcomes, cause_count: int) -> Iterator[Violation]:
    yield from _find_weight_violations(outcomes)
    yield find_invalid_cause_codes(outcomes.event, cause_count, get_unmasked_rows(outcomes))
    yield from find_outcome_violations(outcomes._replace(event=outcomes.event != 0))
