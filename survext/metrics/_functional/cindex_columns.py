"""The concordance index of each of many outcomes."""

from typing import Any

import torch
from torch import Tensor

from survext._backend.launch import get_kernel_device
from survext._common.conversion import to_squeezed_tensor, to_tensor
from survext._common.dtypes import NUMERIC_OR_BOOL_DTYPES, get_result_dtype
from survext._common.outcomes import Outcomes
from survext._validation.arguments import validate_no_grad_tensor, validate_row_columns
from survext._validation.cox import check_cox_columns
from survext._validation.violations import (
    InvalidValueError,
    find_negative_or_non_finite,
    raise_if_invalid,
)
from survext.metrics._functional.arguments import validate_tied_tol
from survext.metrics._functional.cindex import get_event_weight
from survext.metrics._functional.cindex_arguments import convert_tmax, is_before_tmax
from survext.metrics._functional.pairs import compute_concordance_score
from survext.ops.concordance import compute_pair_totals
from survext.ops.risk_sets import build_risk_sets


def _to_columns(values: Tensor) -> Tensor:
    return values[:, None] if values.ndim == 1 else values


def _convert_weights(name: str, values: Any, event: Tensor) -> Tensor | None:
    """Returns (n, T) or (n, 1), in float64 on the device of `event`."""
    if values is None:
        return None
    weights = to_squeezed_tensor(name, values)
    weights = validate_row_columns(name, weights, NUMERIC_OR_BOOL_DTYPES, event)
    weights = weights.to(event.device, torch.float64)
    raise_if_invalid([find_negative_or_non_finite(name, weights)])
    return _to_columns(weights)


def _binarize_weight(outcomes: Outcomes) -> Outcomes:
    """Masks the rows of case weight 0, without the Cox loss's limits on the other weights."""
    return outcomes if outcomes.weight is None else outcomes._replace(weight=outcomes.weight != 0)


def _compute_totals(
    estimate: Tensor, outcomes: Outcomes, weight: Any, tmax: Any, tied_tol: float
) -> Tensor:
    """Returns (T, 3): the weights of the concordant, tied and comparable pairs."""
    weight = _convert_weights("weight", weight, outcomes.event)
    case_weight = _convert_weights("case_weight", outcomes.weight, outcomes.event)
    if tmax is not None:
        tmax = convert_tmax(tmax, estimate.device)
        is_counted = _to_columns(is_before_tmax(outcomes.time, tmax)).double()
        weight = is_counted if weight is None else weight * is_counted
    event_weight = get_event_weight(weight, case_weight)
    return compute_pair_totals(
        estimate,
        risk_sets=build_risk_sets(_binarize_weight(outcomes)),
        has_start=outcomes.start is not None,
        has_strata=outcomes.strata is not None,
        tolerance=tied_tol,
        event_weight=None if event_weight is None else event_weight.expand_as(estimate),
        partner_weight=None if case_weight is None else case_weight.expand_as(estimate),
    )


def compute_column_concordance(
    estimate: Any,
    outcomes: Outcomes,
    *,
    weight: Any,
    tmax: Any,
    tied_tol: float,
    raise_on_invalid: bool,
) -> Tensor:
    """Returns (T,), with NaN for an outcome without comparable pairs. See `compute_concordance`.

    Unless `raise_on_invalid`, a NaN estimate makes its outcome NaN, and an invalid label all.
    """
    tied_tol, shape = validate_tied_tol(tied_tol), tuple(outcomes.event.shape)
    estimate = to_tensor("estimate", estimate).detach()
    estimate = validate_no_grad_tensor("estimate", estimate, NUMERIC_OR_BOOL_DTYPES)
    if estimate.shape != shape:
        raise ValueError(
            f"estimate must have the shape of event, (n, T) = {shape}: one column for each "
            f"outcome; got {tuple(estimate.shape)}"
        )
    device = get_kernel_device(estimate)
    outcomes, dtype = outcomes.to(device), get_result_dtype(outcomes.time)
    try:
        totals = _compute_totals(estimate.to(device), outcomes, weight, tmax, tied_tol)
    except InvalidValueError:
        if raise_on_invalid:
            raise
        return torch.full(shape[1:], torch.nan, dtype=dtype, device=estimate.device)
    concordant, tied, comparable = totals.unbind(1)
    if raise_on_invalid and comparable.isnan().any():
        check_cox_columns(estimate.to(device), _binarize_weight(outcomes), name="estimate")
    value: Tensor = (compute_concordance_score(concordant, tied) / comparable).clamp(0, 1)
    return value.where(comparable > 0, torch.nan).to(dtype).to(estimate.device)
