"""The phases of the Cox loss's grid form, for a matrix that is never whole in one process.

The local loss runs the same phases in one native call. csrc/ops/cox/grid/api.h has their contract.
"""

from torch import Tensor

from survext._backend.launch import get_backend
from survext._backend.tensors import materialize_tensor
from survext._common.loss_inputs import CoxInputs
from survext._validation.deferred import handle_status


def _materialize_inputs(inputs: CoxInputs) -> CoxInputs:
    return CoxInputs._make(
        materialize_tensor(name, value) if isinstance(value, Tensor) else value
        for name, value in inputs._asdict().items()
    )


class GridPlan:
    """One evaluation of the loss: `accumulate` each chunk of rows, then `finalize`.

    Processes that share the rows each build a plan from the same labels, accumulate their own
    chunks, and sum `boundary_log_hz` and `interior_sums` in place before they finalize. Nothing
    here is recorded by autograd. The backward pass is `prepare_backward`, and then
    `compute_gradient` for each chunk. `compute_chunk_gradient` does both from `state` alone.

    Args:
        inputs: Validated arguments, with the labels of all n rows. `log_hz` is any chunk, even an
            empty one, and gives only the device, the dtype and the number of columns.

    Attributes:
        state: Opaque. After `finalize`, the argument of `compute_chunk_gradient`.
        boundary_log_hz: (n, 2), float64. Zero in the rows that have not been accumulated.
        interior_sums: (segments, 2), float64. Sums of hazards, as (mantissa, log scale).
    """

    def __init__(self, inputs: CoxInputs) -> None:
        inputs = _materialize_inputs(inputs)
        self._inputs = inputs._replace(log_hz=inputs.log_hz.new_empty(0, inputs.log_hz.shape[1]))
        self._backend = get_backend(inputs.log_hz)
        self.state, self._summary = self._backend.plan_cox_grid(self._inputs)
        pairs, row_count = self._summary.view(-1, 2), len(inputs.time)
        self.boundary_log_hz, self.interior_sums = pairs[:row_count], pairs[row_count:]

    def accumulate(self, chunk: Tensor, first_row: int) -> None:
        """Adds the log hazards of the rows from `first_row` on. Chunks must not overlap."""
        inputs = self._inputs._replace(log_hz=materialize_tensor("log_hz", chunk))
        self._backend.accumulate_cox_grid(inputs, self.state, self._summary, first_row)

    def finalize(self, checks: bool | None) -> tuple[Tensor, bool]:
        """Returns the loss, and whether the caller must find an invalid value and raise.

        `checks` has been resolved. Only True synchronizes, and only True can require an error.
        """
        loss, status = self._backend.finalize_cox_grid(
            self._inputs, self.state, self._summary, checks
        )
        return loss, handle_status(status, checks)

    def compute_log_jumps(self) -> Tensor:
        """After `finalize`, returns what `ops.cox.compute_log_jumps` gives for the whole matrix."""
        return self._backend.compute_cox_log_jumps(self._inputs, self.state)

    def prepare_backward(self, rows: slice, grad_output: Tensor) -> None:
        """After `finalize`, prepares `compute_gradient` for `rows`, which were all accumulated."""
        self._gradient_summary = self._backend.prepare_cox_grid_backward(
            self._inputs, self.state, self._summary, grad_output, rows.start, rows.stop - rows.start
        )

    def compute_gradient(self, chunk: Tensor, first_row: int) -> Tensor:
        """Returns the gradient of a chunk with the rows and the dtype of an accumulated one."""
        inputs = self._inputs._replace(log_hz=materialize_tensor("log_hz", chunk))
        return self._backend.compute_cox_grid_gradient(
            inputs, self.state, self._gradient_summary, first_row
        )


def compute_chunk_gradient(
    inputs: CoxInputs, first_row: int, state: Tensor, grad_output: Tensor
) -> Tensor:
    """Returns the gradient of `inputs.log_hz`, a chunk that was accumulated into `state`."""
    return get_backend(state).cox_backward(
        _materialize_inputs(inputs),
        materialize_tensor("grad_output", grad_output),
        materialize_tensor("state", state),
        first_row,
    )
