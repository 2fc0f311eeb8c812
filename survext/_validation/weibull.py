"""Checks of the Weibull loss's arguments."""

from collections.abc import Iterator

from torch import Tensor

from survext._common.interval_censoring import censor_inexact_events
from survext._common.loss_inputs import WeibullInputs
from survext._common.outcomes import Outcomes, get_active_rows, get_outcomes
from survext._validation.arguments import (
    REDUCTIONS,
    validate_choice,
    validate_model_output,
    validate_row_count,
)
from survext._validation.interval_censoring import (
    find_interval_outcome_violations,
    move_interval_outcomes,
    validate_time_upper,
)
from survext._validation.outcomes import validate_outcomes
from survext._validation.policy import resolve_check_policy
from survext._validation.row_order import validate_row_order
from survext._validation.violations import Violation, find_nan, raise_if_invalid

POSITIVE_EVENT_TIME = "above 0 for an event, as a Weibull density at 0 is 0 or infinite"


def validate_weibull_params(name: str, log_params: Tensor, row_count: int | None = None) -> Tensor:
    """Returns `log_params` with shape (n, 1) or (n, 2)."""
    log_params = validate_model_output(name, log_params)
    if log_params.ndim == 1:  # squeeze() turns the (1, 2) parameters of one row into (2,).
        log_params = log_params[None] if row_count == 1 else log_params[:, None]
    if log_params.ndim != 2 or not 1 <= log_params.shape[1] <= 2:
        raise ValueError(
            f"{name} must have shape (n, 2), or (n,) or (n, 1) for the exponential model; "
            f"got {tuple(log_params.shape)}"
        )
    validate_row_count(name, log_params, row_count)
    return log_params


def _find_violations(
    log_params: Tensor, outcomes: Outcomes, time_upper: Tensor | None
) -> Iterator[Violation]:
    yield from find_interval_outcome_violations(outcomes, time_upper)
    active_mask = get_active_rows(outcomes)
    if log_params.shape[1] == 2:
        is_exact_event = censor_inexact_events(outcomes, time_upper).event == 1
        is_event_at_zero = active_mask[:, 0] & is_exact_event & (outcomes.time == 0)
        yield Violation(is_event_at_zero, "time", outcomes.time, POSITIVE_EVENT_TIME)
    yield find_nan("log_params", log_params, active_mask)


def validate_weibull_inputs(inputs: WeibullInputs) -> WeibullInputs:
    """Checks types, dtypes and shapes, and returns the arguments as the kernels read them."""
    validate_row_order(time=inputs.time, time_upper=inputs.time_upper)
    outcomes = validate_outcomes(inputs.event, inputs.time, inputs.start, None, inputs.weight)
    return WeibullInputs(
        validate_weibull_params("log_params", inputs.log_hz, outcomes.event.shape[0]),
        *outcomes,  # torch 2.8 cannot trace `_asdict`.
        validate_time_upper(inputs.time_upper, outcomes),
        validate_choice("reduction", inputs.reduction, REDUCTIONS),
    )


def move_weibull_labels(
    inputs: WeibullInputs, checks: bool | None
) -> tuple[WeibullInputs, bool | None]:
    """Returns `inputs` on the device of the parameters, and `checks` resolved for that device."""
    device = inputs.log_hz.device
    policy = resolve_check_policy(checks, device)
    # torch 2.8 cannot trace `get_outcomes`.
    outcomes = Outcomes(inputs.event, inputs.time, inputs.start, None, inputs.weight)
    outcomes, time_upper = move_interval_outcomes(
        outcomes, inputs.time_upper, device, policy.before_transfer
    )
    return WeibullInputs(inputs.log_hz, *outcomes, time_upper, inputs.reduction), policy.on_device


def check_weibull_values(inputs: WeibullInputs) -> None:
    raise_if_invalid(_find_violations(inputs.log_hz, get_outcomes(inputs), inputs.time_upper))
