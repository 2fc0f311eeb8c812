"""The cause-specific Cox loss: one Cox loss for each cause, on risk sets from one sort."""

import torch
from torch import Tensor

from survext._backend import launch
from survext._common.dtypes import get_result_dtype
from survext._common.loss_inputs import CoxColumnsInputs
from survext._common.outcomes import Outcomes, get_outcomes, select_cause_rows
from survext._validation.competing_risks import check_cause_values, move_cause_labels
from survext.ops import cox, cox_columns
from survext.ops._native_loss import NativeLoss
from survext.ops.risk_sets import build_cause_risk_sets
from survext.reference import competing_risks as reference


def _compute_reference(inputs: CoxColumnsInputs) -> Tensor:
    outcomes, efron = get_outcomes(inputs), inputs.ties_method == "efron"
    loss = reference.compute_cause_specific_loss(
        inputs.log_hz, None, outcomes, efron, inputs.reduction, check=False
    )
    if inputs.reduction != "none":
        return loss
    causes = range(1, inputs.log_hz.shape[1] + 1)
    is_cause = torch.stack([select_cause_rows(outcomes.event, cause) for cause in causes], 1)
    return loss[:, None].where(is_cause, 0)


# Under the reduction "none" its result is (n, C), with each row's term in the column of its cause.
native_loss = NativeLoss(
    "cox_causes",
    CoxColumnsInputs,
    get_state_size=cox_columns.get_state_size,
    layout=cox_columns.STATE_SIZES,
    check_values=lambda inputs: check_cause_values(inputs.log_hz, None, get_outcomes(inputs)),
    compute_reference=_compute_reference,
    get_loss_shape=cox_columns.get_loss_shape,
    kernel_name="cox_columns",
)


def _compute_grid_loss(
    log_hz: Tensor,
    eval_time: Tensor,
    outcomes: Outcomes,
    efron: bool,
    reduction: str,
    checks: bool | None,
) -> Tensor:
    cause_count = log_hz.shape[2]
    risk_sets = build_cause_risk_sets(outcomes, cause_count, check=bool(checks))
    # This copy takes less time than the matrix kernels would lose on interleaved causes.
    log_hz = log_hz.movedim(2, 0).contiguous().movedim(0, 2)
    losses = []
    for index, cause_log_hz in enumerate(log_hz.unbind(2)):
        inputs = cox.pack_inputs(
            cause_log_hz,
            eval_time,
            outcomes._replace(event=select_cause_rows(outcomes.event, index + 1)),
            efron,
            "none" if reduction == "none" else "sum",
            risk_sets[index],
        )
        losses.append(cox.native_loss.compute(inputs, checks))
    loss = torch.stack(losses).sum(0)
    if reduction != "event_mean":
        return loss
    is_event = outcomes.event != 0
    event_weight = is_event if outcomes.weight is None else outcomes.weight * is_event
    divisor = event_weight.sum(dtype=torch.float64)
    return (loss / divisor.where(divisor > 0, 1)).to(get_result_dtype(log_hz))


def compute_loss(
    log_hz: Tensor,
    eval_time: Tensor | None,
    outcomes: Outcomes,
    efron: bool,
    reduction: str,
    checks: bool | None,
) -> Tensor:
    """Returns the loss of validated arguments. `reduction` is "event_mean", "sum" or "none"."""
    eval_time, outcomes, checks = move_cause_labels(
        log_hz.device, eval_time, outcomes, checks, log_hz.shape[-1]
    )
    if not launch.has_kernel(log_hz):
        return reference.compute_cause_specific_loss(
            log_hz, eval_time, outcomes, efron, reduction, bool(checks)
        )
    if eval_time is not None:
        return _compute_grid_loss(log_hz, eval_time, outcomes, efron, reduction, checks)
    inputs = cox.pack_inputs(log_hz, None, outcomes, efron, reduction)
    loss = native_loss.compute(cox_columns.make_column_inputs(inputs, "causes"), checks)
    return loss.sum(1) if reduction == "none" else loss
