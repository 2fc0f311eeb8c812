"""The native module: its stub, the checks of its arguments, and the direct path to it."""

import pytest
import torch
from torch.testing import assert_close

import survext
from survext._backend import launch
from survext._common.loss_inputs import CoxInputs
from survext._common.outcomes import Outcomes
from survext.ops import cox, likelihood
from survext.ops.cox_grid import GridPlan, compute_chunk_gradient
from survext.ops.roc import compute_roc_sums
from tests.support.backends import compute_value_and_gradient, move_to_device
from tests.support.generate_stub import STUB_PATH, generate_stub, normalize_source
from tests.support.input_factories import (
    COX_OPTIONS,
    LOSS_NAMES,
    make_cox_inputs,
    make_public_loss_inputs,
)


def test_stub_is_current():
    expected = normalize_source(generate_stub())
    assert normalize_source(STUB_PATH.read_text()) == expected, "run tests.support.generate_stub"


def make_vector_inputs():
    ones = torch.ones(5)
    return cox.pack_inputs(ones, None, Outcomes(event=ones, time=ones), True, "sum")


def make_tensor_without_storage():
    tensor = torch.ones(5)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("name", "make_value", "error", "message"),
    [
        ("time", lambda: torch.ones(4), ValueError, r"time must have shape \(5,\); got \(4,\)"),
        ("log_hz", lambda: torch.ones(5, 3), ValueError, r"log_hz must have shape \(5, 5\)"),
        ("log_hz", lambda: torch.ones(5).long(), TypeError, "log_hz has the unsupported dtype"),
        ("time", lambda: torch.ones(5, device="meta"), ValueError, "time must be on cpu; got meta"),
        ("time", lambda: None, TypeError, "time must be a plain torch.Tensor; got NoneType"),
        ("time", lambda: torch.ones(5).to_sparse(), TypeError, "time must be a dense"),
        ("time", lambda: torch._efficientzerotensor(6)[1:], TypeError, "its own storage"),
        ("time", lambda: torch.ones(5).cfloat().conj().imag, TypeError, "its own storage"),
        ("time", make_tensor_without_storage, TypeError, "its own storage"),
        ("risk_sets", lambda: torch.zeros(3).long(), ValueError, "risk_sets must be a contiguous"),
        ("reduction", lambda: "max", ValueError, "reduction has the unsupported value 'max'"),
    ],
)
def test_binding_rejects_what_a_kernel_cannot_read(name, make_value, error, message):
    inputs = make_vector_inputs()._replace(**{name: make_value()})
    with pytest.raises(error, match=message):
        launch.cpu_backend.cox_forward(inputs, False)


def test_backward_rejects_the_state_of_another_call():
    with pytest.raises(ValueError, match=r"state must be a contiguous int64 tensor of \d+ elem"):
        launch.cpu_backend.cox_backward(make_vector_inputs(), torch.ones(()), torch.ones(9).long())


def test_roc_rejects_a_column_outside_the_scores():
    with pytest.raises(ValueError, match="reads column 2, but score has 2 columns"):
        compute_roc_sums(
            torch.ones(4, 2),
            torch.ones(3, 4),
            curves=torch.tensor([[2, 0, 1, 0]]),
            survivor_scale=None,
            tolerance=0,
            include_placements=False,
        )


@pytest.mark.parametrize("loss_name", LOSS_NAMES)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_direct_path_equals_the_operators_bitwise(loss_name, device, reduction, monkeypatch):
    loss, inputs = make_public_loss_inputs(loss_name)
    inputs = move_to_device(inputs, device) | {"reduction": reduction}
    native_loss = (likelihood if loss_name == "flexible" else cox).native_loss
    with monkeypatch.context() as patch:
        patch.delattr(native_loss, "_apply_direct")
        with torch.device("cpu"):  # Any torch function mode selects the operators.
            expected = compute_value_and_gradient(loss, **inputs)
    for name in ("compute", "_call_backward"):
        monkeypatch.delattr(native_loss if name in vars(native_loss) else type(native_loss), name)
    assert_close(compute_value_and_gradient(loss, **inputs), expected, rtol=0, atol=0)


def make_grid_inputs(device, options):
    inputs = move_to_device(make_cox_inputs("grid", 70, options, distinct_time_count=20), device)
    fields = {name: inputs.get(name) for name in CoxInputs._fields}
    return inputs, CoxInputs(**fields | {"ties_method": "efron", "reduction": "mean"})


@pytest.mark.sanitize
@pytest.mark.parametrize("options", [(), COX_OPTIONS[-1]], ids="-".join)
def test_grid_phases_on_chunks_match_the_whole_matrix(native_backend, options):
    inputs, packed = make_grid_inputs(native_backend.device, options)
    log_hz = inputs.pop("log_hz").requires_grad_()
    expected = survext.neg_partial_log_likelihood(log_hz, **inputs)
    chunks = dict(zip((0, 1, 38, 70), log_hz.detach().split([1, 37, 32, 0]), strict=True))

    plan = GridPlan(packed)
    for first_row in reversed(chunks):
        plan.accumulate(chunks[first_row], first_row)
    loss, should_raise = plan.finalize(checks=True)
    gradients = [
        compute_chunk_gradient(
            packed._replace(log_hz=chunk), row, plan.state, torch.ones_like(loss)
        )
        for row, chunk in chunks.items()
    ]
    assert not should_raise
    assert_close((loss, torch.cat(gradients)), (expected, *torch.autograd.grad(expected, log_hz)))


@pytest.mark.parametrize("first_row", [-1, 61])
def test_grid_chunk_outside_the_rows_raises(first_row):
    _, packed = make_grid_inputs("cpu", ())
    with pytest.raises(ValueError, match=f"first_row = {first_row} is outside the 70 rows"):
        GridPlan(packed).accumulate(packed.log_hz[:10], first_row)
