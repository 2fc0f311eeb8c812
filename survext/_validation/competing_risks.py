"""Checks of the arguments of the cause-specific Cox loss and the Fine-Gray loss."""

import functools

import torch
from torch import Tensor

from survext._common.dtypes import NUMERIC_DTYPES
from survext._common.outcomes import Outcomes, select_cause_rows
from survext._common.retention import compute_retention
from survext._validation.arguments import (
    has_vector_shape,
    validate_model_output,
    validate_no_grad_tensor,
    validate_positive_int,
)
from survext._validation.causes import check_cause_outcomes, find_invalid_cause_codes
from survext._validation.cox import (
    check_cox_labels,
    check_cox_log_hz,
    move_cox_labels,
    validate_cox_log_hz,
    validate_cox_options,
)
from survext._validation.violations import raise_if_nan_is_used

_MAX_CAUSE = 2**24  # Codes are compared in float32.


def validate_cause_log_hz(
    name: str, log_hz: Tensor, eval_time: Tensor | None, row_count: int | None
) -> tuple[Tensor, Tensor | None]:
    """Returns `log_hz`, (n, C) or (n, K, C), and `eval_time` with shape (K,)."""
    log_hz = validate_model_output(name, log_hz, row_count)
    shape = tuple(log_hz.shape)
    if eval_time is None:
        if len(shape) != 2 or shape[1] == 0:
            raise ValueError(
                f"{name} must have shape (n, C), with a column for each of C >= 1 causes; got "
                f"{shape}. For (n, K, C), pass the K times as eval_time"
            )
        return log_hz, None
    eval_time = validate_no_grad_tensor("eval_time", eval_time, NUMERIC_DTYPES)
    if (
        len(shape) != 3
        or shape[1] == 0
        or shape[2] == 0
        or not has_vector_shape(eval_time, shape[1])
    ):
        raise ValueError(
            f"{name} must have shape (n, K, C) and eval_time (K,), with K, C >= 1; "
            f"got {shape} and {tuple(eval_time.shape)}"
        )
    return log_hz, validate_cox_log_hz(log_hz[..., 0], eval_time, shape[0])[1]


def validate_fine_gray_log_hz(name: str, log_hz: Tensor, row_count: int | None) -> Tensor:
    """Returns shape (n,)."""
    log_hz = validate_model_output(name, log_hz, row_count)
    if not has_vector_shape(log_hz, log_hz.shape[0]):
        raise ValueError(
            f"{name} must have shape (n,) or (n, 1), because a Fine-Gray model describes one "
            f"cause; got {tuple(log_hz.shape)}"
        )
    return log_hz.flatten()


def validate_cause(cause: int, event: Tensor) -> int:
    cause = validate_positive_int("cause", cause)
    if cause > _MAX_CAUSE:
        raise ValueError(f"cause must be at most {_MAX_CAUSE}; got {cause}")
    if cause > 1 and event.dtype == torch.bool:
        raise TypeError(f"cause={cause} requires the cause codes as event; got {event.dtype}")
    return cause


def validate_competing_options(ties_method: str, reduction: str) -> tuple[bool, str]:
    """As `validate_cox_options`, except that "mean" becomes "event_mean"."""
    efron, reduction = validate_cox_options(ties_method, reduction)
    return efron, "event_mean" if reduction == "mean" else reduction


def select_cause(outcomes: Outcomes, cause: int, cause_count: int | None) -> Outcomes:
    """Returns the outcomes with the other causes censored. An invalid code remains invalid."""
    is_invalid = find_invalid_cause_codes(outcomes.event, cause_count).invalid
    event = select_cause_rows(outcomes.event, cause).to(torch.uint8)
    return outcomes._replace(event=event.masked_fill(is_invalid, 2))


def check_cause_labels(
    outcomes: Outcomes, cause_count: int | None, eval_time: Tensor | None = None
) -> None:
    """Raises InvalidValueError for an invalid value in any argument other than `log_hz`."""
    check_cox_labels(check_cause_outcomes(outcomes, cause_count), eval_time)


def check_cause_values(log_hz: Tensor, eval_time: Tensor | None, outcomes: Outcomes) -> None:
    """Raises InvalidValueError for an invalid label, or for a NaN in a cause's risk set."""
    check_cause_labels(outcomes, log_hz.shape[-1], eval_time)
    for index, cause_log_hz in enumerate(log_hz.unbind(-1)):
        if cause_log_hz.isnan().any():
            cause_outcomes = select_cause(outcomes, index + 1, None)
            name = f"log_hz of cause {index + 1}"
            check_cox_log_hz(cause_log_hz, eval_time, cause_outcomes, name=name)


def check_fine_gray_values(log_hz: Tensor, outcomes: Outcomes, cause: int) -> None:
    """Raises InvalidValueError for an invalid label, or for a NaN in a risk set."""
    check_cause_labels(outcomes, None)
    check_cox_log_hz(log_hz, None, select_cause(outcomes, cause, None))
    retention = compute_retention(outcomes, cause)
    is_retained = retention.first_group < retention.end_group
    raise_if_nan_is_used(log_hz, lambda row_slice: is_retained[row_slice])


def move_cause_labels(
    device: torch.device,
    eval_time: Tensor | None,
    outcomes: Outcomes,
    checks: bool | None,
    cause_count: int | None,
) -> tuple[Tensor | None, Outcomes, bool | None]:
    """`move_cox_labels` for cause codes."""
    check_labels = functools.partial(check_cause_labels, cause_count=cause_count)
    return move_cox_labels(device, eval_time, outcomes, checks, check_labels)
