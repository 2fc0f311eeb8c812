"""The Cox loss in its three forms, and the jumps of its baseline hazard."""

import functools
import itertools

from torch import Tensor

from survext._backend import launch
from survext._backend.workspace import LinearSize
from survext._common.event_groups import is_square_form
from survext._common.loss_inputs import CoxInputs
from survext._common.outcomes import Outcomes, get_outcomes
from survext._core import CoxForm
from survext._validation.cox import check_cox_labels, check_cox_log_hz, move_cox_labels
from survext.ops import cox_columns
from survext.ops._log_jumps import define_log_jumps
from survext.ops._native_loss import NativeLoss
from survext.reference import cox as reference

# By (form, has_start, includes_risk_sets), in the row count and the grid's segment capacity.
_STATE_SIZES = {
    (form, has_start, includes_risk_sets): LinearSize(
        functools.partial(
            launch.cpu_backend.get_cox_state_bytes,
            form,
            has_start=has_start,
            includes_risk_sets=includes_risk_sets,
        ),
        variable_count=2,
    )
    for form, has_start, includes_risk_sets in itertools.product(
        (CoxForm.vector, CoxForm.square, CoxForm.grid), (False, True), (False, True)
    )
}


def _get_state_size(inputs: CoxInputs) -> int:
    row_count = inputs.time.shape[0]
    if inputs.eval_time is None:
        form = CoxForm.square if is_square_form(inputs.log_hz, None) else CoxForm.vector
        segment_capacity = 0
    else:
        form = CoxForm.grid
        segment_capacity = inputs.eval_time.shape[0] if inputs.strata is None else row_count
    size = _STATE_SIZES[form, inputs.start is not None, inputs.risk_sets is None]
    return size.get_int64_count(row_count, segment_capacity)


def _unpack_labels(inputs: CoxInputs) -> tuple[Tensor | None, Outcomes]:
    """Returns `eval_time` and the outcomes as vectors: the direct path also takes (n, 1)."""
    return None if inputs.eval_time is None else inputs.eval_time.flatten(), get_outcomes(inputs)


def _check_values(inputs: CoxInputs) -> None:
    eval_time, outcomes = _unpack_labels(inputs)
    check_cox_labels(outcomes, eval_time)
    check_cox_log_hz(inputs.log_hz, eval_time, outcomes)


def _compute_reference(inputs: CoxInputs) -> Tensor:
    eval_time, outcomes = _unpack_labels(inputs)
    efron = inputs.ties_method == "efron"
    return reference.compute_loss(
        inputs.log_hz, eval_time, outcomes, efron, inputs.reduction, check=False
    )


native_loss = NativeLoss(
    "cox",
    CoxInputs,
    get_state_size=_get_state_size,
    layout=_STATE_SIZES,
    check_values=_check_values,
    compute_reference=_compute_reference,
    map_forward=cox_columns.map_forward,
    map_backward=cox_columns.map_backward,
)


def pack_inputs(
    log_hz: Tensor,
    eval_time: Tensor | None,
    outcomes: Outcomes,
    efron: bool,
    reduction: str,
    risk_sets: Tensor | None = None,
) -> CoxInputs:
    return CoxInputs(
        log_hz=log_hz,
        eval_time=eval_time,
        risk_sets=risk_sets,
        event=outcomes.event,
        time=outcomes.time,
        start=outcomes.start,
        strata=outcomes.strata,
        weight=outcomes.weight,
        ties_method="efron" if efron else "breslow",
        reduction=reduction,
    )


def compute_loss(
    log_hz: Tensor,
    eval_time: Tensor | None,
    outcomes: Outcomes,
    efron: bool,
    reduction: str,
    checks: bool | None,
    risk_sets: Tensor | None = None,
) -> Tensor:
    """Returns the loss of validated arguments. `risk_sets` are those of `outcomes`, if built."""
    eval_time, outcomes, checks = move_cox_labels(log_hz.device, eval_time, outcomes, checks)
    if not launch.has_kernel(log_hz):
        return reference.compute_loss(log_hz, eval_time, outcomes, efron, reduction, bool(checks))
    inputs = pack_inputs(log_hz, eval_time, outcomes, efron, reduction, risk_sets)
    if outcomes.event.ndim == 2:
        column_inputs = cox_columns.make_column_inputs(inputs, "outcomes")
        return cox_columns.native_loss.compute(column_inputs, checks)
    return native_loss.compute(inputs, checks)


def _compute_reference_log_jumps(inputs: CoxInputs) -> Tensor:
    eval_time, outcomes = _unpack_labels(inputs)
    efron = inputs.ties_method == "efron"
    return reference.compute_log_jumps(inputs.log_hz, eval_time, outcomes, efron)


log_jumps_operator, _call_log_jumps = define_log_jumps(
    "cox", CoxInputs, native_loss, _compute_reference_log_jumps
)


def compute_log_jumps(
    log_hz: Tensor, eval_time: Tensor | None, outcomes: Outcomes, efron: bool, check: bool
) -> Tensor:
    """Returns (n,): the log of the baseline hazard's jump at each row's event, or -inf."""
    device = launch.get_kernel_device(log_hz)
    eval_time = None if eval_time is None else eval_time.to(device)
    inputs = pack_inputs(log_hz.to(device), eval_time, outcomes.to(device), efron, "sum")
    log_jumps: Tensor = _call_log_jumps(check, *inputs)
    return log_jumps.to(log_hz.device)
