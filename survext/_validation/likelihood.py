"""Checks of the arguments of the flexible, piecewise-exponential and discrete-time losses."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from survext._common.column_weights import compute_column_weights, unflatten_outcomes
from survext._common.conversion import to_tensor, to_time_tensor
from survext._common.dtypes import NUMERIC_OR_BOOL_DTYPES, get_working_dtype
from survext._common.loss_inputs import LikelihoodInputs, make_likelihood_inputs
from survext._common.outcomes import Outcomes, get_active_rows
from survext._validation.arguments import (
    REDUCTIONS,
    validate_choice,
    validate_row_vector,
    validate_same_float_dtype,
)
from survext._validation.flexible import (
    find_flexible_grid_violations,
    find_late_grid,
    validate_flexible_log_hz,
)
from survext._validation.interval_censoring import (
    find_interval_outcome_violations,
    move_interval_outcomes,
    validate_time_label,
    validate_time_upper,
)
from survext._validation.outcomes import (
    has_many_outcomes,
    validate_outcome_columns,
    validate_outcomes,
)
from survext._validation.policy import move_outcomes, resolve_check_policy
from survext._validation.row_order import validate_row_order
from survext._validation.step_hazards import (
    find_cause_violations,
    find_discrete_violations,
    find_invalid_cuts,
    round_times_at_cuts,
    validate_cuts,
    validate_has_causes,
    validate_interval_matrix,
)
from survext._validation.violations import Violation, raise_if_invalid, raise_if_nan_is_used


def _replace_labels(
    inputs: LikelihoodInputs,
    log_hz: Tensor,
    grid: Tensor | None,
    outcomes: Outcomes,
    time_upper: Tensor | None,
    reduction: str | None = None,
) -> LikelihoodInputs:
    return make_likelihood_inputs(
        inputs.model,
        log_hz,
        outcomes.event,
        outcomes.time,
        reduction or inputs.reduction,
        grid=grid,
        start=outcomes.start,
        weight=outcomes.weight,
        time_upper=time_upper,
        has_cause_codes=inputs.has_cause_codes,
    )


def _get_output_name(inputs: LikelihoodInputs) -> str:
    return "logits" if inputs.model == "discrete" else "log_hz"


def _validate_labels(inputs: LikelihoodInputs) -> Outcomes:
    event, time, start = inputs.event, inputs.time, inputs.start
    validate_row_order(
        event=event, time=time, start=start, weight=inputs.weight, time_upper=inputs.time_upper
    )
    if inputs.model == "flexible" or inputs.has_cause_codes:
        return validate_outcomes(event, time, start, None, inputs.weight)
    if inputs.model == "discrete":  # Checked here so that the messages have the right names.
        event = to_tensor("event", event)
        if not has_many_outcomes(event):
            event = validate_row_vector("event", event, NUMERIC_OR_BOOL_DTYPES, None)
        time = validate_time_label("interval", time, event)
        if start is not None:
            start = validate_time_label("first_interval", start, event)
            validate_same_float_dtype("first_interval", start, "interval", time)
    return validate_outcome_columns(event, time, start, None, inputs.weight)


def _validate_step_output(inputs: LikelihoodInputs, outcomes: Outcomes) -> Tensor:
    name = _get_output_name(inputs)
    log_hz = validate_interval_matrix(name, inputs.log_hz, outcomes.event.shape[0])
    if inputs.has_cause_codes:
        validate_has_causes(name, log_hz)
    elif (log_hz.shape[2] if log_hz.ndim == 3 else 1) != outcomes.get_outcome_count():
        raise ValueError(
            f"{name} must have shape (n, K) for an event of shape (n,), and (n, K, T) for one of "
            f"shape (n, T); got {tuple(log_hz.shape)} and {tuple(outcomes.event.shape)}. For "
            "competing risks, use survext.loss.competing_risks"
        )
    return log_hz


def validate_likelihood_inputs(inputs: LikelihoodInputs) -> LikelihoodInputs:
    """Checks types, dtypes and shapes. Returns the arguments in the forms that the kernels take."""
    outcomes = _validate_labels(inputs)
    grid: Any = inputs.grid
    if inputs.model == "flexible":
        log_hz, grid = validate_flexible_log_hz(inputs.log_hz, grid, outcomes.event.shape[0])
    else:
        log_hz = _validate_step_output(inputs, outcomes)
    time_upper = validate_time_upper(inputs.time_upper, outcomes)
    if inputs.model == "piecewise":
        cuts = to_time_tensor("cuts", grid, outcomes.time)
        grid = validate_cuts(cuts, "log_hz", log_hz)
        is_narrower = cuts.dtype == torch.float32 and outcomes.time.dtype == torch.float64
        if is_narrower and not isinstance(inputs.time, Tensor):
            outcomes, time_upper = round_times_at_cuts(outcomes, time_upper, grid)
            grid = grid.double()
        elif outcomes.time.dtype.itemsize > 2:  # A time at a cut must not round to either side.
            hint = ". A list of cuts takes the dtype of time"
            validate_same_float_dtype("cuts", cuts, "time", outcomes.time, hint)
    reduction = validate_choice("reduction", inputs.reduction, REDUCTIONS)
    return _replace_labels(inputs, log_hz, grid, outcomes, time_upper, reduction)


def _find_outcome_violations(inputs: LikelihoodInputs, outcomes: Outcomes) -> Iterator[Violation]:
    if inputs.model == "discrete":
        return find_discrete_violations(outcomes, inputs.log_hz.shape[1])
    if inputs.has_cause_codes:
        return find_cause_violations(outcomes, inputs.log_hz.shape[2])
    return find_interval_outcome_violations(outcomes, inputs.time_upper)


def _find_shared_grid_violations(model: str, grid: Tensor) -> Iterator[Violation]:
    if model == "piecewise":
        yield find_invalid_cuts(grid)
    else:
        yield from find_flexible_grid_violations(grid)


def check_likelihood_labels(inputs: LikelihoodInputs) -> None:
    """Raises InvalidValueError for an invalid value in any validated argument but `log_hz`."""
    outcomes, grid = inputs.get_outcomes(), inputs.grid
    raise_if_invalid(_find_outcome_violations(inputs, outcomes))
    if grid is None:
        return
    if grid.ndim == 1:
        raise_if_invalid(_find_shared_grid_violations(inputs.model, grid))
    else:
        raise_if_invalid(find_flexible_grid_violations(grid, get_active_rows(outcomes)))
    if inputs.model == "flexible" and outcomes.start is None:
        raise_if_invalid([find_late_grid(grid, outcomes)])


def check_likelihood_log_hz(inputs: LikelihoodInputs) -> None:
    """Raises InvalidValueError for a NaN that a term reads. The labels must be valid."""

    def get_used_mask(rows: slice) -> Tensor:
        log_hz, grid, time_upper = inputs.log_hz[rows], inputs.grid, inputs.time_upper
        block = _replace_labels(
            inputs,
            log_hz,
            grid if grid is None or grid.ndim == 1 else grid[rows],
            inputs.get_outcomes().map(lambda label: label[rows]),
            None if time_upper is None else time_upper[rows],
        )
        weights = compute_column_weights(block, get_working_dtype(log_hz))
        is_used = torch.stack([weight > 0 for weight in weights if weight is not None]).any(0)
        return unflatten_outcomes(is_used, log_hz)

    raise_if_nan_is_used(inputs.log_hz, get_used_mask, _get_output_name(inputs))


def move_likelihood_labels(
    inputs: LikelihoodInputs, checks: bool | None
) -> tuple[LikelihoodInputs, bool | None]:
    """Returns the validated `inputs` on the device of `log_hz`, and `checks` as resolved for it."""
    device, outcomes, grid = inputs.log_hz.device, inputs.get_outcomes(), inputs.grid
    policy = resolve_check_policy(checks, device)
    check_on_cpu = policy.before_transfer
    if check_on_cpu and grid is not None and grid.is_cpu:
        if outcomes.is_on(grid.device) and (inputs.time_upper is None or inputs.time_upper.is_cpu):
            check_likelihood_labels(inputs)
            check_on_cpu = False
        elif grid.ndim == 1:  # Which per-row grids are active depends on the outcomes.
            raise_if_invalid(_find_shared_grid_violations(inputs.model, grid))

    def check_values(cpu_outcomes: Outcomes) -> None:
        raise_if_invalid(_find_outcome_violations(inputs, cpu_outcomes))

    time_upper = inputs.time_upper
    if time_upper is None:
        outcomes = move_outcomes(outcomes, device, check_values if check_on_cpu else None)
    else:
        outcomes, time_upper = move_interval_outcomes(outcomes, time_upper, device, check_on_cpu)
    grid = None if grid is None else grid.to(device)
    return _replace_labels(inputs, inputs.log_hz, grid, outcomes, time_upper), policy.on_device
