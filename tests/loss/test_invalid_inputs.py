"""Invalid input raises an error that names its cause, or gives NaN under `checks=False`."""

import pytest
import torch
from torch import inf, nan, tensor

import survext
from tests.support.backends import Backend, compute_value_and_gradient
from tests.support.input_factories import (
    COX_FORMS,
    LOSS_NAMES,
    make_flexible_inputs,
    make_loss_inputs,
)

for_each_loss = pytest.mark.parametrize("loss_name", LOSS_NAMES)


def assert_rejected(loss, inputs, message):
    with pytest.raises(ValueError, match=message):
        loss(**inputs, checks=True)
    for reduction in ("mean", "none"):
        value, gradient = compute_value_and_gradient(
            loss, **inputs, checks=False, reduction=reduction
        )
        assert value.isnan().all()
        assert gradient.isnan().all()


def make_invalid_inputs(backend, loss_name, **values):
    """Returns a loss, and inputs whose rows 5 and 9 are valid events except for `values`."""
    loss, inputs = make_loss_inputs(backend, loss_name, 40)
    for name, value in {"event": 1, "start": 0, "time": 3, "weight": 1, **values}.items():
        inputs[name] = inputs[name] if name == "log_hz" else inputs[name].double()
        inputs[name][[5, 9]] = value
    return loss, inputs


@for_each_loss
@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"log_hz": nan}, "log_hz is NaN in row 5"),
        ({"event": 2}, r"event is 2.0 in row 5.*R's 1/2 coding.*loss.competing_risks"),
        *[({"event": value}, "event is .* in row 5") for value in (-1, 0.5, nan)],
        *[({"time": value}, "time is .* in row 5") for value in (-1, inf, nan)],
        *[({"weight": value}, "weight is .* in row 5") for value in (-1, inf, nan)],
        *[({"start": value}, "start is .* in row 5") for value in (3, 4, -inf, nan)],
        ({"start": 4, "event": 0}, "start is 4.0 in row 5"),
    ],
    ids=str,
)
def test_invalid_values_are_rejected(any_backend, loss_name, values, message):
    assert_rejected(*make_invalid_inputs(any_backend, loss_name, **values), message)


@pytest.mark.parametrize("form", COX_FORMS)
@pytest.mark.parametrize("stratum", [0.5, nan, inf])
def test_non_integer_strata_are_rejected(any_backend, form, stratum):
    assert_rejected(
        *make_invalid_inputs(any_backend, form, strata=stratum), "strata is .* in row 5"
    )


@pytest.mark.parametrize("form", COX_FORMS)
@pytest.mark.parametrize("weight", [1e-30, 1e11])
def test_cox_weights_outside_the_range_are_rejected(any_backend, form, weight):
    assert_rejected(
        *make_invalid_inputs(any_backend, form, weight=weight), "weight is .* in row 5.*Rescale"
    )


@pytest.mark.parametrize(("point", "value"), [(0, nan), (3, 0), (7, nan), (18, inf)])
def test_invalid_cox_grids_are_rejected(any_backend, point, value):
    loss, inputs = make_loss_inputs(any_backend, "grid", 40)
    inputs["eval_time"][point] = value
    assert_rejected(loss, inputs, f"eval_time is .* in point {point},")


@for_each_loss
def test_second_derivatives_are_nan_for_invalid_values(any_backend, loss_name):
    loss, inputs = make_invalid_inputs(any_backend, loss_name, event=2)
    log_hz = inputs["log_hz"].requires_grad_()
    (gradient,) = torch.autograd.grad(loss(**inputs, checks=False), log_hz, create_graph=True)
    assert torch.autograd.grad(gradient.sum(), log_hz)[0].isnan().all()


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8])
def test_invalid_integer_event_codes_are_rejected(any_backend, dtype):
    inputs = {"log_hz": torch.zeros(3), "event": tensor([1, 2, 0], dtype=dtype)}
    assert_rejected(
        any_backend.compute_cox_loss, inputs | {"time": tensor([1, 2, 3])}, "event is 2 in row 1"
    )


def test_integer_times_too_large_to_compare_with_floats_are_rejected(any_backend):
    inputs = {"log_hz": torch.zeros(2), "event": tensor([1, 1]), "start": torch.zeros(2).double()}
    assert_rejected(
        any_backend.compute_cox_loss,
        inputs | {"time": tensor([1, 2**53 + 1])},
        "time is .* same dtype",
    )


@pytest.mark.parametrize("per_row_grid", [False, True])
@pytest.mark.parametrize(("point", "value"), [(0, -1), (0, nan), (3, 0), (20, nan), (39, inf)])
def test_invalid_flexible_grids_are_rejected(any_backend, per_row_grid, point, value):
    inputs = make_flexible_inputs(50, 40, (), per_row_grid)
    inputs["eval_time"][(7, point) if per_row_grid else point] = value
    location = f"row 7, point {point}" if per_row_grid else f"point {point}"
    assert_rejected(any_backend.compute_flexible_loss, inputs, f"eval_time is .* in {location},")


def test_repeated_grid_point_is_rejected(any_backend):
    inputs = make_flexible_inputs(5, 3) | {"eval_time": tensor([0, 1, 1])}
    assert_rejected(any_backend.compute_flexible_loss, inputs, "strictly increasing")


@for_each_loss
def test_values_are_checked_by_default_on_the_cpu(loss_name):
    loss, inputs = make_invalid_inputs(Backend("default", survext, "cpu"), loss_name, time=-1)
    with pytest.raises(ValueError, match="time is -1"):
        loss(**inputs)


@for_each_loss
@pytest.mark.parametrize("module", [survext, survext.reference], ids=["kernel", "reference"])
@pytest.mark.parametrize(
    ("overrides", "error", "message"),
    [
        ({"event": ["yes"] * 8}, TypeError, "event must hold numbers"),
        ({"time": None}, TypeError, "time must hold numbers; got None"),
        ({"time": torch.ones(8).bool()}, TypeError, "time must hold .* got torch.bool"),
        ({"weight": torch.ones(8).cfloat()}, TypeError, "weight must hold .*complex64"),
        ({"weight": torch.ones(8).to_sparse()}, TypeError, "weight must be a dense"),
        ({"log_hz": torch.ones(8, 8).long()}, TypeError, "log_hz must be float32.*int64"),
        ({"time": torch.ones(8), "start": torch.zeros(8).double()}, TypeError, "same floating"),
        ({"time": torch.ones(7)}, ValueError, r"time must have 8 rows.*\(7,\)"),
        ({"weight": torch.ones(8, 2)}, ValueError, r"weight must have shape .*\(8, 2\)"),
        ({"log_hz": torch.ones(9, 9)}, ValueError, r"log_hz must have 8 rows.*\(9, 9\)"),
        ({"log_hz": torch.ones(8, 8, 1)}, ValueError, r"log_hz must have shape .*\(8, 8, 1\)"),
        ({"log_hz": torch.ones(8, 3)}, ValueError, "log_hz"),
        ({"weight": torch.ones(8, requires_grad=True)}, ValueError, "weight has requires_grad"),
        ({"reduction": "max"}, ValueError, "reduction must be one of .*'sum'.*'max'"),
        ({"reduction": None}, TypeError, "reduction must be one of"),
        ({"eval_time": torch.ones(1, requires_grad=True)}, ValueError, "eval_time has requires_gr"),
        ({"checks": "no"}, TypeError, "checks must be True, False or None"),
        ({"event": torch.ones(1).expand(10**9 + 1)}, ValueError, "the limit is"),
    ],
)
def test_invalid_types_shapes_and_options_always_raise(
    loss_name, module, overrides, error, message
):
    loss, inputs = make_loss_inputs(Backend("default", module, "cpu"), loss_name, 8)
    with pytest.raises(error, match=message):
        loss(**{"checks": False, **inputs, **overrides})


@pytest.mark.parametrize(
    ("loss", "row_count", "column_count"),
    [
        ("neg_partial_log_likelihood", 10**9 + 1, 1),
        ("neg_partial_log_likelihood", 1, 2**22 + 1),
        ("neg_log_likelihood", 1, 2**30 + 1),
    ],
)
def test_sizes_above_the_limits_raise(loss, row_count, column_count):
    one = torch.ones(1)
    with pytest.raises(ValueError, match=f"{max(row_count, column_count) - 1}"):
        getattr(survext, loss)(
            one.expand(row_count, column_count),
            one.expand(row_count),
            one.expand(row_count),
            eval_time=one.expand(column_count),
        )


def test_unknown_ties_method_raises_even_without_ties():
    with pytest.raises(ValueError, match=r"ties_method must be one of .*'exact'"):
        survext.neg_partial_log_likelihood(torch.zeros(2), tensor([1, 1]), tensor([1, 2]), "exact")


@for_each_loss
@pytest.mark.parametrize("values", [{"log_hz": nan}, {"start": 4}], ids=str)
def test_errors_name_the_row_for_column_vectors(loss_name, values):
    loss, inputs = make_invalid_inputs(Backend("default", survext, "cpu"), loss_name, **values)
    columns = {name: value[:, None] if value.ndim == 1 else value for name, value in inputs.items()}
    with pytest.raises(
        ValueError, match=rf"^{next(iter(values))} is \S+ in row 5, (but|which|col)"
    ):
        loss(**columns)


def test_event_mean_is_not_a_reduction_of_the_flexible_loss():
    with pytest.raises(ValueError, match=r"reduction must be one of .*got 'event_mean'"):
        survext.neg_log_likelihood(**make_flexible_inputs(5, 3), reduction="event_mean")
