"""The Weibull and exponential models."""

import math

import pytest
import torch
from torch.testing import assert_close

from survext import log_hazard, reference, survival_function_weibull
from survext import neg_log_likelihood_weibull as weibull_loss
from tests.support import brute_force
from tests.support.backends import (
    DTYPES,
    assert_matches_reference,
    compute_value_and_gradient,
    move_to_device,
    requires_torchscript,
)
from tests.support.input_factories import FLEXIBLE_OPTIONS, make_outcomes
from tests.support.r_oracle import R_DATASETS, find_datasets_with, load_outcomes, to_float64


def make_weibull_inputs(row_count=40, column_count=2, options=FLEXIBLE_OPTIONS[-1]):
    inputs = make_outcomes(row_count, options)
    return torch.randn(row_count, column_count).double() / 2 + to_float64(
        [1.5, 0][:column_count]
    ), inputs


@pytest.mark.parametrize("distribution", ["weibull", "exponential"])
@pytest.mark.parametrize("name", find_datasets_with("weibull"))
def test_loss_and_optimum_match_survreg(name, distribution):
    fit, covariates = R_DATASETS[name]["weibull"][distribution], to_float64(R_DATASETS[name]["x"])

    def compute_loss(theta):
        log_scale = theta[0] + covariates @ theta[1:-1]
        scale_and_shape = torch.stack([log_scale, theta[-1].expand(len(covariates))], 1)
        log_params = scale_and_shape if distribution == "weibull" else log_scale
        return weibull_loss(log_params, **load_outcomes(R_DATASETS[name]), reduction="sum")

    theta = to_float64([*fit["coef"], -math.log(fit["scale"])])
    assert compute_loss(theta).item() == pytest.approx(-fit["loglik"], rel=1e-12)
    assert torch.func.grad(compute_loss)(theta).abs().max() < 1e-6


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("options", FLEXIBLE_OPTIONS, ids="+".join)
@pytest.mark.parametrize("column_count", [1, 2])
def test_loss_matches_brute_force(native_backend, column_count, options, reduction, dtype):
    log_params, inputs = make_weibull_inputs(40, column_count, options)
    device = native_backend.device

    def compute_loss(log_params, **inputs):
        return weibull_loss(log_params.to(device), **move_to_device(inputs, device)).cpu()

    assert_matches_reference(
        compute_loss,
        brute_force.compute_weibull_loss,
        log_params.to(dtype),
        **inputs,
        reduction=reduction,
    )


def test_reference_has_the_forward_mode_derivative_of_the_kernel():
    log_params, inputs = make_weibull_inputs()
    assert_close(
        torch.func.jacfwd(lambda x: reference.neg_log_likelihood_weibull(x, **inputs))(log_params),
        torch.func.grad(weibull_loss)(log_params, **inputs),
    )


def test_second_derivatives_match_finite_differences():
    log_params, inputs = make_weibull_inputs(12)
    assert torch.autograd.gradgradcheck(
        lambda x: weibull_loss(x, **inputs), log_params.requires_grad_()
    )


def test_row_censored_at_zero_has_zero_term():
    inputs = {"event": torch.tensor([1, 0]), "time": torch.tensor([1, 0])}
    assert weibull_loss(torch.zeros(2, 2), **inputs) == 0.5
    value, gradient = compute_value_and_gradient(
        weibull_loss, torch.zeros(2, 2), **inputs, reduction="sum"
    )
    assert value == 1 and gradient[1].tolist() == [0, 0]


def test_event_at_zero_is_valid_only_for_exponential_model():
    inputs = {"event": torch.ones(1), "time": torch.zeros(1)}
    assert weibull_loss(torch.tensor([0.5]), **inputs) == 0.5
    with pytest.raises(ValueError, match="above 0 for an event"):
        weibull_loss(torch.tensor([[0, -0.5]]), **inputs)


@pytest.mark.parametrize(("log_shape", "dtype"), [(1.5, torch.float32), (3, torch.float64)])
def test_large_values_are_not_clamped(log_shape, dtype):
    log_params = torch.tensor([[0, log_shape], [0, 0]], dtype=dtype)
    inputs = {"event": torch.ones(2), "time": torch.tensor([365, 1])}
    actual = compute_value_and_gradient(weibull_loss, log_params, **inputs)
    expected = compute_value_and_gradient(
        brute_force.compute_weibull_loss, log_params.double(), **inputs
    )
    assert_close(actual, expected, rtol=1e-5, atol=0, check_dtype=False)


@pytest.mark.parametrize(("start", "time"), [(1_700_000_000, 1_700_000_010), (1, 10**12), (-5, 3)])
def test_delayed_entry_loses_no_precision(start, time):
    inputs = {"event": torch.zeros(1), "time": torch.tensor([time]), "start": torch.tensor([start])}
    log_params = torch.tensor([[2.0, -2.0]])
    expected = brute_force.compute_weibull_loss(log_params.double(), **inputs)
    assert weibull_loss(log_params, **inputs).item() == pytest.approx(expected.item(), rel=1e-6)


def test_empty_squeezed_and_column_inputs_are_accepted():
    assert weibull_loss(torch.zeros(0, 2), torch.zeros(0), torch.zeros(0)) == 0
    assert weibull_loss(torch.zeros(2), torch.tensor(1), torch.tensor(2.0)) == 2
    assert weibull_loss(torch.zeros(2, 2), torch.zeros(2, 1), torch.tensor([[1], [2]])) == 1.5


def test_zero_weight_rows_are_masked():
    log_params, inputs = make_weibull_inputs()
    expected = compute_value_and_gradient(weibull_loss, log_params, **inputs)
    is_masked = inputs["weight"] == 0
    log_params[is_masked] = inputs["time"][is_masked] = inputs["start"][is_masked] = torch.nan
    assert is_masked.any()
    assert_close(
        compute_value_and_gradient(weibull_loss, log_params, **inputs), expected, rtol=0, atol=0
    )


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("log_params", torch.nan),
        ("event", 2),
        ("time", -1),
        ("time", torch.inf),
        ("start", 9),
        ("start", -torch.inf),
        ("weight", -1),
    ],
)
def test_invalid_values_raise_or_give_nan(name, value):
    inputs = {"log_params": torch.zeros(3, 2), "event": torch.ones(3), "time": torch.ones(3)}
    inputs.update(start=torch.zeros(3), weight=torch.ones(3))
    inputs[name][1] = value
    with pytest.raises(ValueError, match=f"{name} is .* in row 1"):
        weibull_loss(**inputs)
    results = compute_value_and_gradient(
        weibull_loss, inputs.pop("log_params"), **inputs, reduction="none", checks=False
    )
    assert all(x.isnan().all() for x in results)


@pytest.mark.parametrize("shape", [(3, 3), (2, 2), (3, 2, 1)])
def test_invalid_shapes_are_rejected(shape):
    with pytest.raises(ValueError, match="log_params must have"):
        weibull_loss(torch.zeros(shape), torch.ones(3), torch.ones(3))


@requires_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("options", [(), FLEXIBLE_OPTIONS[-1]], ids="+".join)
def test_torchscript_matches_eager_mode(options):
    log_params, inputs = make_weibull_inputs(options=options)
    assert_close(
        compute_value_and_gradient(torch.jit.script(weibull_loss), log_params, **inputs),
        compute_value_and_gradient(weibull_loss, log_params, **inputs),
    )


@pytest.mark.parametrize("options", [(), FLEXIBLE_OPTIONS[-1]], ids="+".join)
def test_compile_and_vmap_match_eager_mode(options):
    log_params, inputs = make_weibull_inputs(options=options)
    expected = compute_value_and_gradient(weibull_loss, log_params, **inputs)
    compiled = torch.compile(weibull_loss, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_close(compute_value_and_gradient(compiled, log_params, **inputs), expected)
    ensemble = torch.vmap(lambda x: weibull_loss(x, **inputs))(log_params.expand(3, -1, -1))
    assert_close(ensemble, expected[0].expand(3))


@pytest.mark.parametrize("column_count", [1, 2])
def test_predictions_agree_with_the_loss(device, column_count):
    log_params, inputs = make_weibull_inputs(7, column_count, ())
    log_params, time = log_params.to(device), inputs["time"]
    censored_terms, event_terms = (
        weibull_loss(log_params, torch.full((7,), event_code), time, "none")
        for event_code in (0, 1)
    )
    assert_close(survival_function_weibull(log_params, time).diagonal(), (-censored_terms).exp())
    assert_close(log_hazard(log_params, time).diagonal(), censored_terms - event_terms)
    assert_close(log_hazard(log_params, time, respective_times=True), censored_terms - event_terms)
    for function in (log_hazard, survival_function_weibull):
        assert_close(function(log_params, time[2]), function(log_params, time)[:, 2])
        assert torch.autograd.gradcheck(
            function, (log_params.requires_grad_(), time.clone().requires_grad_())
        )


def test_small_survival_keeps_its_precision():
    curve = survival_function_weibull(torch.zeros(1, 2), torch.tensor([17, 20]))
    assert_close(curve, torch.tensor([[-17.0, -20]]).exp(), rtol=1e-6, atol=0)


def test_predictions_at_time_zero_have_finite_gradients():
    log_params = torch.tensor([[1.0, 0], [1, 1], [1, -1]], requires_grad=True)
    hazard, curve = (
        function(log_params, torch.tensor(0))
        for function in (log_hazard, survival_function_weibull)
    )
    assert hazard.tolist() == [-1, -1e10, 1e10] and curve.tolist() == [1, 1, 1]
    assert torch.autograd.grad((hazard + curve).sum(), log_params)[0].isfinite().all()


def test_invalid_new_time_is_rejected():
    with pytest.raises(ValueError, match="new_time must have 3 rows"):
        log_hazard(torch.zeros(3, 2), torch.ones(2), respective_times=True)
    with pytest.raises(ValueError, match="new_time is -1"):
        survival_function_weibull(torch.zeros(3, 2), torch.tensor([1, -1]))
