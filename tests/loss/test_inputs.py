"""Any accepted dtype, shape or memory layout gives the result of contiguous float64 vectors."""

import pytest
import torch
from torch.testing import assert_close

from tests.support.backends import DTYPES, compute_value_and_gradient, move_to_device
from tests.support.input_factories import (
    LAYOUTS,
    LOSS_NAMES,
    make_flexible_inputs,
    make_loss_inputs,
    make_public_loss_inputs,
)

for_each_loss = pytest.mark.parametrize("loss_name", LOSS_NAMES)
LABEL_NAMES = ("event", "time", "start", "strata", "weight")


@pytest.mark.sanitize
@for_each_loss
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_strided_inputs_match_contiguous(native_backend, loss_name, dtype, layout):
    for row_count in (77, 96):
        loss, inputs = make_loss_inputs(native_backend, loss_name, row_count, dtype)
        strided = {
            name: layout(tensor)
            for name, tensor in move_to_device(inputs, native_backend.device).items()
        }
        assert_close(
            compute_value_and_gradient(loss, **strided), compute_value_and_gradient(loss, **inputs)
        )


@pytest.mark.sanitize
@pytest.mark.parametrize("layout", LAYOUTS[1:4])
def test_strided_per_row_grids_match_contiguous(native_backend, layout):
    inputs = move_to_device(
        make_flexible_inputs(70, 40, ("start",), per_row_grid=True), native_backend.device
    )
    strided = compute_value_and_gradient(
        native_backend.compute_flexible_loss, **{**inputs, "eval_time": layout(inputs["eval_time"])}
    )
    assert_close(
        strided, compute_value_and_gradient(native_backend.compute_flexible_loss, **inputs)
    )


@for_each_loss
@pytest.mark.parametrize("dim", [0, -1])
def test_expanded_inputs_match_contiguous(native_backend, loss_name, dim):
    loss, inputs = make_loss_inputs(native_backend, loss_name, 41)
    log_hz = inputs.pop("log_hz").to(native_backend.device)
    log_hz = log_hz.narrow(dim, 0, 1).expand_as(log_hz)
    inputs["weight"] = torch.tensor(2.0, device=native_backend.device).expand(41)
    actual = compute_value_and_gradient(loss, log_hz, **inputs)
    assert_close(actual, compute_value_and_gradient(loss, log_hz.contiguous(), **inputs))


@for_each_loss
def test_expanded_grad_output_matches_sum_reduction(native_backend, loss_name):
    loss, inputs = make_loss_inputs(native_backend, loss_name, 41)
    log_hz = inputs["log_hz"].requires_grad_()
    (gradient,) = torch.autograd.grad(loss(**inputs, reduction="none").sum(), log_hz)
    assert_close(gradient, *torch.autograd.grad(loss(**inputs, reduction="sum"), log_hz))


@for_each_loss
def test_column_vectors_match_vectors(any_backend, loss_name):
    loss, inputs = make_loss_inputs(any_backend, loss_name, 20)
    columns = {
        name: tensor[:, None] if tensor.ndim == 1 else tensor for name, tensor in inputs.items()
    }
    value, gradient = compute_value_and_gradient(loss, **columns, reduction="none")
    assert gradient.shape == columns["log_hz"].shape
    assert_close(
        (value, gradient.squeeze(1)), compute_value_and_gradient(loss, **inputs, reduction="none")
    )


def test_scalar_inputs_are_a_batch_of_one_row(any_backend):
    one = torch.tensor(1)
    value, gradient = compute_value_and_gradient(
        any_backend.compute_cox_loss, torch.tensor(0.3), event=one, time=one
    )
    assert_close((value, gradient), (torch.tensor(0.0), torch.tensor(0.0)))


@for_each_loss
@pytest.mark.parametrize(
    "dtype",
    [*DTYPES, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.uint32],
    ids=str,
)
def test_label_dtype_does_not_change_the_loss(any_backend, loss_name, dtype):
    loss, inputs = make_loss_inputs(any_backend, loss_name, 30)
    inputs["time"], inputs["start"] = inputs["time"].ceil() + 1, inputs["start"].floor()
    inputs["weight"] = (inputs["weight"] * 3).ceil()
    if "strata" in inputs:
        inputs["strata"] = inputs["strata"] + 7
    names = [name for name in LABEL_NAMES if name in inputs]
    expected = loss(**inputs | {name: inputs[name].double() for name in names})
    assert loss(**inputs | {name: inputs[name].to(dtype) for name in names}) == expected
    assert (
        loss(**inputs | {"time": inputs["time"].to(dtype), "start": inputs["start"].long()})
        == expected
    )


@for_each_loss
def test_inputs_are_not_modified(native_backend, loss_name):
    loss, inputs = make_loss_inputs(native_backend, loss_name, 50)
    on_device = {
        name: tensor.to(native_backend.device, copy=True) for name, tensor in inputs.items()
    }
    compute_value_and_gradient(loss, **on_device)
    assert_close(move_to_device(on_device, "cpu"), inputs, rtol=0, atol=0)


@for_each_loss
def test_second_derivatives_accept_column_vectors(loss_name):
    loss, inputs = make_public_loss_inputs(loss_name, 9, torch.float64)
    log_hz = inputs.pop("log_hz")
    columns = {name: each[:, None] if each.ndim == 1 else each for name, each in inputs.items()}
    actual = torch.autograd.functional.hessian(lambda value: loss(value, **columns), log_hz)
    assert actual.any()
    assert_close(
        actual, torch.autograd.functional.hessian(lambda value: loss(value, **inputs), log_hz)
    )
