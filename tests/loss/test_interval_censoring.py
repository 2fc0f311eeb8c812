"""`time_upper` in the flexible, piecewise-exponential and Weibull losses."""

import math

import pytest
import torch
from torch import inf, nan, tensor
from torch.testing import assert_close

import survext
from tests.support import brute_force
from tests.support.backends import (
    DTYPES,
    assert_matches_reference,
    compute_value_and_gradient,
    move_to_device,
)
from tests.support.input_factories import make_flexible_inputs, make_outcomes
from tests.support.r_oracle import R_LIKELIHOODS, to_float64
from tests.support.step_hazards import (
    compute_piecewise_loss,
    fit_by_newton,
    get_loss,
    make_step_inputs,
)

BRUTE_FORCE_LOSSES = {
    "flexible": brute_force.compute_flexible_loss,
    "piecewise": compute_piecewise_loss,
    "weibull": brute_force.compute_weibull_loss,
}
parametrize_model = pytest.mark.parametrize("name", list(BRUTE_FORCE_LOSSES))


def get_interval_loss(backend, name):
    def compute_weibull_loss(log_hz, **inputs):
        inputs = move_to_device(inputs, backend.device)
        return survext.neg_log_likelihood_weibull(log_hz.to(backend.device), **inputs).cpu()

    if name == "piecewise":
        return get_loss(backend, name)
    return backend.compute_flexible_loss if name == "flexible" else compute_weibull_loss


def make_interval_inputs(name, row_count, options, dtype=torch.float64, per_row_grid=False):
    """The events are exact, or left-, interval- or right-censored. Censored rows have NaN."""
    if name == "flexible":
        inputs = make_flexible_inputs(row_count, 9, options, per_row_grid, dtype=dtype)
    elif name == "piecewise":
        inputs = make_step_inputs(name, row_count, 9, options, dtype=dtype)
    else:
        inputs = make_outcomes(row_count, options) | {
            "log_hz": torch.randn(row_count, 2).to(dtype) / 4
        }
    censoring_type, time = torch.arange(row_count) % 4, inputs["time"]
    upper = time + torch.where(censoring_type == 0, 0, torch.rand(row_count) * 4 + 0.01)
    lower = inputs.get("start", torch.zeros_like(time))
    inputs["time"] = torch.where(inputs["event"] & (censoring_type == 1), lower, time)
    upper[censoring_type == 3] = inf
    return inputs | {"time_upper": upper.where(inputs["event"], nan)}


def make_constant_hazard(name, log_hazard, row_count, dtype=torch.float32):
    if name == "weibull":
        return {"log_hz": tensor([[-log_hazard, 0.0]] * row_count, dtype=dtype)}
    grid = {"eval_time": tensor([0, 1, 2])} if name == "flexible" else {"cuts": tensor([1, 2])}
    return {"log_hz": torch.full((row_count, 3), log_hazard, dtype=dtype), **grid}


@parametrize_model
@pytest.mark.parametrize("options", [(), ("start", "weight")], ids="-".join)
def test_terms_are_differences_of_survival_probabilities(any_backend, name, options):
    def compute_expected(log_hz, event, time, time_upper, reduction, weight=None, **inputs):
        def compute_terms(event, time):
            return BRUTE_FORCE_LOSSES[name](log_hz, event, time, **inputs, reduction="none")

        is_interval, no_event = event & (time_upper > time), torch.zeros_like(event)
        has_upper = is_interval & time_upper.isfinite()
        lower_terms = compute_terms(event & ~is_interval, time)
        upper_terms = compute_terms(no_event, time_upper.where(has_upper, time + 1))
        difference = torch.where(has_upper, (-lower_terms).exp() - (-upper_terms).exp(), 1)
        terms = torch.where(has_upper, -difference.log(), lower_terms)
        return terms if weight is None else terms * weight

    inputs = make_interval_inputs(name, 40, options) | {"reduction": "none"}
    actual = compute_value_and_gradient(get_interval_loss(any_backend, name), **inputs)
    assert_close(
        actual, compute_value_and_gradient(compute_expected, **inputs), rtol=1e-9, atol=1e-9
    )


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_each_dtype_matches_reference(native_backend, dtype):
    for per_row_grid in (False, True):
        inputs = make_interval_inputs("flexible", 300, ("start", "weight"), dtype, per_row_grid)
        loss = native_backend.compute_flexible_loss
        assert_matches_reference(loss, survext.reference.neg_log_likelihood, **inputs)
    inputs = make_step_inputs("piecewise", 50, 7, ("start", "weight"), 5, dtype=dtype)
    inputs["time_upper"] = inputs["time"] + torch.randint(3, (50, 5))
    for reduction in ("mean", "none"):
        loss, reference_loss = get_loss(native_backend, "piecewise"), get_loss(None, "piecewise")
        assert_matches_reference(loss, reference_loss, **inputs, reduction=reduction)


@pytest.mark.parametrize("dataset_name", ["lung", "veteran", "cracks"])
def test_weibull_fit_matches_survreg(dataset_name):
    dataset = R_LIKELIHOODS[dataset_name]
    fit = dataset["interval_weibull"]
    x = torch.nn.functional.pad(to_float64(dataset["x"]), (1, 0), value=1)
    lower = to_float64([value or 0 for value in fit["left"]])
    upper = to_float64([value or inf for value in fit["right"]])
    expected = to_float64([*fit["coef"], -math.log(fit["scale"])])

    def compute_loss(parameters):
        log_params = torch.stack([x @ parameters[:-1], parameters[-1].expand(len(x))], 1)
        return survext.neg_log_likelihood_weibull(
            log_params, torch.ones(len(x)), lower, "sum", time_upper=upper
        )

    assert compute_loss(expected).item() == pytest.approx(-fit["loglik"], rel=1e-12)
    assert_close(fit_by_newton(compute_loss, expected.round(decimals=1)), expected)


@parametrize_model
@pytest.mark.parametrize("log_hazard", [-1000.0, -30.0, 0.0, 3.0])
def test_narrow_intervals_and_small_hazards_stay_accurate(any_backend, name, log_hazard):
    time = to_float64([0, 1, 1.5, 0.999999])
    width = to_float64([2**-40, 2**-40, 2**-20, 2**-10])
    inputs = make_constant_hazard(name, log_hazard, 4)
    log_hz = inputs.pop("log_hz").requires_grad_()
    terms = get_interval_loss(any_backend, name)(
        log_hz, **inputs, event=torch.ones(4), time=time, time_upper=time + width, reduction="none"
    )
    terms.sum().backward()
    integral = (width * math.exp(log_hazard)).clamp_min(1e-300)
    lower_integral = time * math.exp(log_hazard)
    expected = lower_integral - log_hazard - width.log() - (-(-integral).expm1() / integral).log()
    assert_close(terms.double(), expected, rtol=2e-6, atol=0)
    derivative = -log_hz.grad[:, 0] if name == "weibull" else log_hz.grad.sum(1)
    assert_close(
        derivative.double(), lower_integral - integral / integral.expm1(), rtol=1e-5, atol=1e-5
    )


@parametrize_model
def test_certain_event_has_zero_loss_and_gradient(any_backend, name):
    inputs = make_constant_hazard(name, 200.0, 1)
    labels = {"event": tensor([1]), "time": tensor([0.0]), "time_upper": tensor([1.5])}
    loss, gradient = compute_value_and_gradient(
        get_interval_loss(any_backend, name), **inputs, **labels
    )
    assert loss == 0
    assert not gradient.any()


@parametrize_model
def test_first_and_second_derivatives_match_finite_differences(any_backend, name):
    inputs = make_interval_inputs(name, 8, ("start",))
    log_hz = inputs.pop("log_hz").requires_grad_()

    def compute_loss(log_hz):
        return get_interval_loss(any_backend, name)(log_hz, **inputs)

    assert torch.autograd.gradcheck(compute_loss, log_hz, fast_mode=True)
    assert torch.autograd.gradgradcheck(compute_loss, log_hz, fast_mode=True)


@parametrize_model
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"time_upper": [2, 1.25]}, r"time_upper is 1\.25 in row 1, but must be no earlier"),
        ({"time_upper": [2, nan]}, "time_upper is nan in row 1"),
        ({"time_upper": [2, 1.5], "start": [1.5, 1.5]}, r"start is 1\.5 in row 1"),
    ],
)
def test_invalid_value_raises_or_gives_nan(any_backend, name, changes, message):
    inputs = make_constant_hazard(name, 0.0, 2) | {
        "event": tensor([1, 1]),
        "time": tensor([1.5, 1.5]),
    }
    inputs |= {key: tensor(values) for key, values in changes.items()}
    loss = get_interval_loss(any_backend, name)
    with pytest.raises(ValueError, match=message):
        loss(**inputs, checks=True)
    results = compute_value_and_gradient(loss, **inputs, checks=False)
    assert all(result.isnan().all() for result in results)


@pytest.mark.parametrize("name", ["flexible", "piecewise"])
def test_nan_is_invalid_only_in_the_columns_of_the_interval(any_backend, name):
    inputs = make_constant_hazard(name, 0.0, 1) | {"event": tensor([1]), "time": tensor([0.5])}
    inputs["log_hz"][0, 2] = nan
    loss = get_interval_loss(any_backend, name)
    assert loss(**inputs, time_upper=tensor([1.0]), checks=True).isfinite()
    with pytest.raises(ValueError, match="log_hz is NaN in row 0, column 2"):
        loss(**inputs, time_upper=tensor([2.5]), checks=True)


@parametrize_model
def test_time_upper_of_another_float_dtype_raises(any_backend, name):
    inputs = make_constant_hazard(name, 0.0, 1) | {"event": tensor([1]), "time": tensor([0.7])}
    with pytest.raises(TypeError, match="time_upper and time must have the same floating-point"):
        get_interval_loss(any_backend, name)(**inputs, time_upper=to_float64([0.7]))
