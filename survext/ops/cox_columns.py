"""The vector form of the Cox loss for each column of `log_hz`: for many outcomes, and for vmap."""

import functools
import itertools
from typing import Any

from torch import Tensor

from survext._backend import launch
from survext._backend.workspace import LinearSize
from survext._common.dtypes import get_result_dtype
from survext._common.loss_inputs import CoxColumnsInputs, CoxInputs
from survext._common.outcomes import Outcomes
from survext._core import CoxForm, Target
from survext._validation.cox import check_cox_columns
from survext.ops._native_loss import NativeLoss
from survext.reference import cox as reference

# The state of one column, by (has_start, includes_risk_sets).
STATE_SIZES = {
    (has_start, includes_risk_sets): LinearSize(
        functools.partial(
            launch.cpu_backend.get_cox_state_bytes,
            CoxForm.vector,
            segment_capacity=0,
            has_start=has_start,
            includes_risk_sets=includes_risk_sets,
        )
    )
    for has_start, includes_risk_sets in itertools.product((False, True), repeat=2)
}


def _saves_only_gradient(inputs: CoxColumnsInputs) -> bool:
    """The condition of `is_fused` in csrc/ops/cox/vector/bindings.cpp."""
    uses_cpu_kernels = inputs.log_hz.is_cpu and launch.cpu_backend.target != Target.cuda
    return uses_cpu_kernels and inputs.combination == "outcomes" and inputs.reduction != "none"


def get_state_size(inputs: CoxColumnsInputs) -> int:
    row_count, column_count = inputs.log_hz.shape
    if _saves_only_gradient(inputs):
        return (row_count * column_count * get_result_dtype(inputs.log_hz).itemsize + 7) // 8
    size = STATE_SIZES[inputs.start is not None, inputs.risk_sets is None]
    return column_count * size.get_int64_count(row_count)


def get_loss_shape(inputs: CoxColumnsInputs) -> tuple[int, ...]:
    if inputs.reduction == "none":
        return tuple(inputs.log_hz.shape)
    return (inputs.log_hz.shape[1],) if inputs.combination == "separate" else ()


def _get_outcomes(inputs: CoxColumnsInputs) -> Outcomes:
    return Outcomes._make(getattr(inputs, name) for name in Outcomes._fields)


def _compute_reference(inputs: CoxColumnsInputs) -> Tensor:
    efron, reduction = inputs.ties_method == "efron", inputs.reduction
    losses = reference.compute_column_losses(inputs.log_hz, _get_outcomes(inputs), efron, reduction)
    if inputs.combination == "separate":
        return losses
    return reference.combine_column_losses(losses, reduction)


native_loss = NativeLoss(
    "cox_columns",
    CoxColumnsInputs,
    get_state_size=get_state_size,
    layout=STATE_SIZES,
    check_values=lambda inputs: check_cox_columns(inputs.log_hz, _get_outcomes(inputs)),
    compute_reference=_compute_reference,
    get_loss_shape=get_loss_shape,
)


def make_column_inputs(inputs: CoxInputs, combination: str) -> CoxColumnsInputs:
    fields = {name: getattr(inputs, name) for name in CoxInputs._fields if name != "eval_time"}
    return CoxColumnsInputs(**fields, combination=combination)


def _map_to_columns(inputs: CoxInputs, in_dims: CoxInputs) -> CoxColumnsInputs | None:
    """Moves vmap's dimension to the columns, or returns None if the kernel cannot take it there.

    Each field of `in_dims` is the mapped dimension of that field of `inputs`, or None.
    """
    dims: dict[str, Any] = {name: dim for name, dim in in_dims._asdict().items() if dim is not None}
    mappable = {"log_hz", "event", "time", "start", "weight"}
    if inputs.risk_sets is not None:
        mappable = {"log_hz"}
    if "log_hz" not in dims or not mappable.issuperset(dims) or inputs.eval_time is not None:
        return None
    columns = {name: getattr(inputs, name).movedim(dim, -1) for name, dim in dims.items()}
    if any(tensor.ndim == 3 and tensor.shape[1] != 1 for tensor in columns.values()):
        return None  # The square form.
    columns = {name: tensor.flatten(0, -2) for name, tensor in columns.items()}
    return make_column_inputs(inputs._replace(**columns), "separate")


def map_forward(in_dims: tuple[int | None, ...], *args: Any) -> tuple[Any, Any] | None:
    """The vmap rule of `cox_forward`. Each row of the state is that of an unmapped call."""
    *fields, checks = args
    inputs = _map_to_columns(CoxInputs._make(fields), CoxInputs._make(in_dims[:-1]))
    if inputs is None:
        return None
    operator = native_loss.checked_forward_operator if checks else native_loss.forward_operator
    loss, state = operator(*inputs, checks)
    return (loss, state.view(inputs.log_hz.shape[1], -1)), (loss.ndim - 1, 0)


def map_backward(
    in_dims: tuple[int | None, ...], grad_output: Tensor, state: Tensor, *fields: Any
) -> tuple[Tensor, int] | None:
    """The vmap rule of `cox_backward`."""
    grad_output_dim, state_dim, log_hz_dim = in_dims[:3]
    inputs = _map_to_columns(CoxInputs._make(fields), CoxInputs._make(in_dims[2:]))
    if inputs is None or state_dim is None:
        return None
    if grad_output_dim is None:
        grad_output = grad_output[..., None].expand(get_loss_shape(inputs))
    else:
        grad_output = grad_output.movedim(grad_output_dim, -1)
    state = state.movedim(state_dim, 0).flatten()
    grad = native_loss.backward_operator(grad_output, state, *inputs)
    mapped_shape = fields[0].movedim(log_hz_dim, -1).shape
    return grad.reshape(mapped_shape), len(mapped_shape) - 1
