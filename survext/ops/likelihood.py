"""The full likelihoods that share one kernel: flexible, piecewise exponential and discrete time."""

import functools
import itertools

from torch import Tensor

from survext._backend import launch
from survext._backend.workspace import LinearSize
from survext._common.dtypes import FLOAT_DTYPES
from survext._common.loss_inputs import LikelihoodInputs
from survext._validation.likelihood import (
    check_likelihood_labels,
    check_likelihood_log_hz,
    move_likelihood_labels,
    validate_likelihood_inputs,
)
from survext.ops._native_loss import NativeLoss
from survext.reference import likelihood as reference

# By the model, the dtype of log_hz and the presence of `start`; in the item and outcome counts.
_STATE_SIZES = {
    (model, dtype, has_start): LinearSize(
        functools.partial(
            launch.cpu_backend.get_likelihood_state_bytes,
            model=model,
            log_hz_dtype=dtype,
            has_start=has_start,
        ),
        variable_count=2,
    )
    for model, dtype, has_start in itertools.product(
        ("flexible", "piecewise", "discrete"), FLOAT_DTYPES, (False, True)
    )
}


def _get_state_size(inputs: LikelihoodInputs) -> int:
    log_hz = inputs.log_hz
    outcome_count = log_hz.shape[2] if log_hz.ndim == 3 else 1
    size = _STATE_SIZES[inputs.model, log_hz.dtype, inputs.start is not None]
    return size.get_int64_count(log_hz.shape[0] * outcome_count, outcome_count)


# These two validate, because the direct path also takes labels of shape (n, 1).
def _check_values(inputs: LikelihoodInputs) -> None:
    inputs = validate_likelihood_inputs(inputs)
    check_likelihood_labels(inputs)
    check_likelihood_log_hz(inputs)


def _compute_reference(inputs: LikelihoodInputs) -> Tensor:
    return reference.compute_loss(validate_likelihood_inputs(inputs), check=False)


native_loss = NativeLoss(
    "likelihood",
    LikelihoodInputs,
    get_state_size=_get_state_size,
    layout=_STATE_SIZES,
    check_values=_check_values,
    compute_reference=_compute_reference,
    get_loss_shape=reference.get_loss_shape,
)


def compute_loss(inputs: LikelihoodInputs, checks: bool | None) -> Tensor:
    """Returns the loss of a public function's arguments, which may hold values of any type."""
    loss = native_loss.try_direct_path(inputs, checks)
    if loss is not None:
        return loss
    inputs, checks = move_likelihood_labels(validate_likelihood_inputs(inputs), checks)
    if not launch.has_kernel(inputs.log_hz):
        return reference.compute_loss(inputs, bool(checks))
    return native_loss.compute(inputs, checks)
