"""Conversion and validation of the arguments of `Calibration`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from survext._backend.launch import get_kernel_device
from survext._common.conversion import to_tensor
from survext._common.dtypes import FLOAT_DTYPES, get_result_dtype
from survext._common.outcomes import Outcomes, get_unmasked_rows
from survext._validation.arguments import validate_row_count
from survext._validation.columns import convert_column
from survext._validation.outcomes import check_outcome_values
from survext._validation.violations import (
    InvalidValueError,
    Violation,
    find_grid_violations,
    find_negative_or_non_finite,
    raise_if_invalid,
)
from survext.metrics._functional.arguments import convert_weights
from survext.metrics._functional.causes import select_cause


class Predictions(NamedTuple):
    name: str  # The argument that held `values`: "survival" or "risk".
    values: Tensor  # (n, K), or (n, K, C) before a cause is selected. Detached, and not copied.
    new_time: Tensor  # (K,)

    def to_risk(self, values: Tensor) -> Tensor:
        """Converts elements of `values` to float64 risks."""
        return 1 - values.double() if self.name == "survival" else values.double()

    def to_output_tensor(self, result: Tensor) -> Tensor:
        dtype = get_result_dtype(self.values) if result.is_floating_point() else result.dtype
        return result.to(dtype).to(self.values.device)


class CalibrationInputs(NamedTuple):
    """The rows of non-zero weight, on a device that has kernels."""

    predictions: Predictions
    outcomes: Outcomes  # `event` is True for any cause, and `weight` is float64 or None.
    is_case: Tensor | None  # (n,): an event of `cause`. None without `cause`.


def convert_predictions(survival: Any, risk: Any, new_time: Any, cause: int | None) -> Predictions:
    """Checks everything but the values."""
    if (survival is None) == (risk is None):
        raise TypeError(
            "pass exactly one of survival (the probability of no event by new_time) and risk "
            "(the probability of an event by new_time)"
        )
    if cause is not None and risk is None:
        raise ValueError(
            f"cause={cause} requires risk, the cumulative incidence; got survival. Under competing "
            "risks, 1 - survival is not the risk of one cause"
        )
    name = "survival" if risk is None else "risk"
    values = to_tensor(name, survival if risk is None else risk).detach()
    if values.dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} must hold floating-point probabilities; got {values.dtype}")
    new_time = convert_column("new_time", to_tensor("new_time", new_time).detach(), values.device)
    time_count = len(new_time)
    if time_count == 0:
        raise ValueError("new_time must have at least 1 time; got 0")
    shape = tuple(values.shape)
    if values.ndim == 1:
        values = values.unsqueeze(1)
    if values.ndim not in ((2,) if cause is None else (2, 3)) or values.shape[1] != time_count:
        raise ValueError(
            f"{name} must have shape (n, K) with K = {time_count}, a column for each new_time, or "
            f"(n, K, C) if it is risk and cause is given; got {shape}"
        )
    return Predictions(name, values, new_time)


def _check_probabilities(name: str, values: Tensor, unmasked: Tensor) -> None:
    """Allows the rounding error of a sum of probabilities."""
    tolerance = 4 * torch.finfo(values.dtype).eps
    smallest, largest = values.aminmax()
    if not (smallest >= -tolerance) & (largest <= 1 + tolerance):
        invalid = ~((values >= -tolerance) & (values <= 1 + tolerance)) & unmasked[:, None]
        raise_if_invalid([Violation(invalid, name, values, "a probability, from 0 to 1")])


def _check_direction(predictions: Predictions) -> None:
    """Raises ValueError if the curves are those of the other argument."""
    name, values, _ = predictions
    change = predictions.to_risk(values[:, -1]) - predictions.to_risk(values[:, 0])
    smallest, largest = change.aminmax()
    if (smallest < 0) & (largest <= 0):
        direction, other = ("decreases", "survival") if name == "risk" else ("increases", "risk")
        raise ValueError(
            f"{name} {direction} from the first to the last new_time, as {other} does. "
            f"Pass these curves as {other}"
        )


def validate_calibration_inputs(
    predictions: Predictions,
    outcomes: Outcomes,
    cause: int | None,
    case_weight: Any,
    event_rule: str | None = None,
) -> CalibrationInputs:
    """Raises InvalidValueError for an invalid value. A row of weight 0 may hold any value.

    `event_rule` replaces the message for an `event` above 1, which otherwise suggests `cause`.
    """
    name, values, new_time = predictions
    row_count, device = len(outcomes.time), get_kernel_device(values)
    validate_row_count(name, values, row_count)
    values, new_time, outcomes = values.to(device), new_time.to(device), outcomes.to(device)
    if case_weight is not None:
        weight = convert_weights("case_weight", case_weight, row_count, device)
        event = outcomes.event.masked_fill(weight == 0, 0)
        outcomes = outcomes._replace(event=event, weight=weight)
    unmasked = get_unmasked_rows(outcomes)
    unmasked_count = int(unmasked.count_nonzero())
    if unmasked_count == 0:
        raise InvalidValueError(f"{name}, event and time must have a row of non-zero weight; got 0")
    if event_rule is not None:
        raise_if_invalid([Violation(outcomes.event > 1, "event", outcomes.event, event_rule)])
    values, outcomes, labels = select_cause(values, outcomes, cause, device)
    is_case = None if labels is None else labels.is_case
    raise_if_invalid([find_negative_or_non_finite("new_time", new_time)])
    raise_if_invalid(find_grid_violations(new_time, name="new_time"))
    _check_probabilities(name, values, unmasked)
    if unmasked_count < row_count:
        check_outcome_values(outcomes)  # Before the rows are renumbered.
        values, outcomes = values[unmasked], outcomes.map(lambda column: column[unmasked])
        is_case = None if is_case is None else is_case[unmasked]
    predictions = Predictions(name, values, new_time)
    _check_direction(predictions)
    return CalibrationInputs(predictions, outcomes, is_case)
