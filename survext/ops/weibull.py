"""The Weibull loss."""

import functools

from torch import Tensor

from survext._backend import launch
from survext._backend.workspace import LinearSize
from survext._common.dtypes import FLOAT_DTYPES
from survext._common.loss_inputs import WeibullInputs
from survext._validation.weibull import (
    check_weibull_values,
    move_weibull_labels,
    validate_weibull_inputs,
)
from survext.ops._native_loss import NativeLoss
from survext.reference import weibull as reference

_STATE_SIZES = {
    dtype: LinearSize(
        functools.partial(launch.cpu_backend.get_weibull_state_bytes, log_params_dtype=dtype)
    )
    for dtype in FLOAT_DTYPES
}


def _get_state_size(inputs: WeibullInputs) -> int:
    return _STATE_SIZES[inputs.log_hz.dtype].get_int64_count(inputs.log_hz.shape[0])


# The two callbacks validate, because the direct path also takes labels of shape (n, 1).
native_loss = NativeLoss(
    "weibull",
    WeibullInputs,
    get_state_size=_get_state_size,
    layout=_STATE_SIZES,
    check_values=lambda inputs: check_weibull_values(validate_weibull_inputs(inputs)),
    compute_reference=lambda inputs: reference.compute_loss(validate_weibull_inputs(inputs), False),
)


def compute_loss(inputs: WeibullInputs, checks: bool | None) -> Tensor:
    """Returns the loss of the public function's arguments, which may hold values of any type."""
    loss = native_loss.try_direct_path(inputs, checks)
    if loss is not None:
        return loss
    inputs, checks = move_weibull_labels(validate_weibull_inputs(inputs), checks)
    if not launch.has_kernel(inputs.log_hz):
        return reference.compute_loss(inputs, bool(checks))
    return native_loss.compute(inputs, checks)
