"""The Fine-Gray loss, and the jumps of its baseline subdistribution hazard."""

import functools

from torch import Tensor

from survext._backend import launch
from survext._backend.workspace import LinearSize
from survext._common.dtypes import get_result_dtype
from survext._common.loss_inputs import FineGrayInputs
from survext._common.outcomes import Outcomes, get_outcomes
from survext._validation.competing_risks import check_fine_gray_values, move_cause_labels
from survext.ops._log_jumps import define_log_jumps
from survext.ops._native_loss import NativeLoss
from survext.reference import competing_risks as reference

# By `has_start`.
_STATE_SIZES = {
    has_start: LinearSize(
        functools.partial(launch.cpu_backend.get_fine_gray_state_bytes, has_start=has_start)
    )
    for has_start in (False, True)
}


def _get_state_size(inputs: FineGrayInputs) -> int:
    return _STATE_SIZES[inputs.start is not None].get_int64_count(inputs.time.shape[0])


def _unpack_inputs(inputs: FineGrayInputs) -> tuple[Tensor, Outcomes, int, bool]:
    return inputs.log_hz, get_outcomes(inputs), inputs.cause, inputs.ties_method == "efron"


def _pack_inputs(
    log_hz: Tensor, outcomes: Outcomes, cause: int, efron: bool, reduction: str
) -> FineGrayInputs:
    return FineGrayInputs(
        # The kernels add the gradient in two parts, which a 16-bit dtype would round twice.
        log_hz=log_hz.to(get_result_dtype(log_hz)),
        event=outcomes.event,
        time=outcomes.time,
        start=outcomes.start,
        strata=outcomes.strata,
        weight=None,
        cause=cause,
        ties_method="efron" if efron else "breslow",
        reduction=reduction,
    )


native_loss = NativeLoss(
    "fine_gray",
    FineGrayInputs,
    get_state_size=_get_state_size,
    layout=_STATE_SIZES,
    check_values=lambda inputs: check_fine_gray_values(
        inputs.log_hz, get_outcomes(inputs), inputs.cause
    ),
    compute_reference=lambda inputs: reference.compute_fine_gray_loss(
        *_unpack_inputs(inputs), inputs.reduction, check=False
    ),
)
log_jumps_operator, _call_log_jumps = define_log_jumps(
    "fine_gray",
    FineGrayInputs,
    native_loss,
    lambda inputs: reference.compute_fine_gray_log_jumps(*_unpack_inputs(inputs)),
)


def compute_loss(
    log_hz: Tensor, outcomes: Outcomes, cause: int, efron: bool, reduction: str, checks: bool | None
) -> Tensor:
    """Returns the loss of validated arguments."""
    _, outcomes, checks = move_cause_labels(log_hz.device, None, outcomes, checks, None)
    if not launch.has_kernel(log_hz):
        return reference.compute_fine_gray_loss(
            log_hz, outcomes, cause, efron, reduction, bool(checks)
        )
    return native_loss.compute(_pack_inputs(log_hz, outcomes, cause, efron, reduction), checks)


def compute_log_jumps(
    log_hz: Tensor, outcomes: Outcomes, cause: int, efron: bool, check: bool
) -> Tensor:
    """Returns (n,): the log of the jump at each row's event of `cause`, or -inf."""
    device = launch.get_kernel_device(log_hz)
    inputs = _pack_inputs(log_hz.to(device), outcomes.to(device), cause, efron, "sum")
    log_jumps: Tensor = _call_log_jumps(check, *inputs)
    return log_jumps.to(log_hz.device)
