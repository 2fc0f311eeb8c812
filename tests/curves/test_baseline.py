"""The baseline hazard of a Cox model."""

import math

import pytest
import torch
from torch.testing import assert_close

from survext import baseline_survival_function, survival_function_cox
from tests.support import brute_force
from tests.support.input_factories import COX_FORMS, COX_OPTIONS, expand_over_time, make_cox_inputs
from tests.support.r_oracle import R_DATASETS, load_outcomes, to_float64

EVENT, TIME = torch.tensor([1, 1]), torch.tensor([1, 2])


@pytest.mark.parametrize("form", COX_FORMS)
@pytest.mark.parametrize("ties_method", ["efron", "breslow"])
@pytest.mark.parametrize("name", R_DATASETS)
def test_baseline_matches_r(native_backend, name, ties_method, form):
    fit, inputs = R_DATASETS[name]["fits"][ties_method], load_outcomes(R_DATASETS[name])
    eta = to_float64(R_DATASETS[name]["x"]) @ to_float64(fit["coef"])
    curves = native_backend.compute_baseline(
        **expand_over_time(form, eta, inputs["time"]), **inputs, ties_method=ties_method
    )
    assert list(curves) == [expected["stratum"] for expected in fit["baseline"]]
    for curve, expected in zip(curves.values(), fit["baseline"], strict=True):
        at_events = torch.isin(curve["time"], to_float64(expected["time"]))
        assert_close(
            curve["log_cumulative_hazard"][at_events].exp(),
            to_float64(expected["cumhaz"]),
            rtol=1e-11,
            atol=0,
        )


@pytest.mark.sanitize
@pytest.mark.parametrize("time_count", [None, 6])
@pytest.mark.parametrize("options", COX_OPTIONS, ids="+".join)
@pytest.mark.parametrize("form", COX_FORMS)
def test_value_and_gradient_match_the_definition(native_backend, form, options, time_count):
    inputs = {
        **make_cox_inputs(form, 45, options, time_count),
        "ties_method": "efron" if time_count else "breslow",
    }
    log_hz = inputs["log_hz"].requires_grad_()
    curves, jumps = (
        native_backend.compute_baseline(**inputs),
        brute_force.compute_baseline_jumps(**inputs),
    )
    is_unmasked = inputs.get("weight", torch.ones(45)) > 0
    actual, expected = [], []
    for stratum, curve in curves.items():
        in_stratum = is_unmasked & (inputs.get("strata", torch.zeros(45)) == stratum)
        assert torch.equal(curve["time"], inputs["time"][in_stratum].unique())
        actual.append(curve["baseline_survival"])
        for t in curve["time"].tolist():
            hazard = sum(
                (x for (s, u), x in jumps.items() if s == stratum and u <= t), to_float64(0)
            )
            expected.append((-hazard).exp())
    actual, expected = torch.cat(actual), torch.stack(expected)
    assert_close(actual, expected, rtol=1e-11, atol=0)
    grad_output = torch.randn_like(actual)
    gradients = [torch.autograd.grad(x, log_hz, grad_output) for x in (actual, expected)]
    assert_close(*gradients, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("time", ["float64", "int64", "tied"])
def test_large_cohort_lists_distinct_times_by_stratum(native_backend, time):
    row_count = 40_003
    times = {
        "float64": torch.rand(row_count)
        .double()
        .mul(30)
        .exp()[torch.randint(row_count, (row_count,))],
        "int64": 2**62 + torch.randint(row_count, (row_count,)),
        "tied": torch.randint(50, (row_count,)).float(),
    }[time]
    strata = torch.randint(3, (row_count,)) * 2**40
    curves = native_backend.compute_baseline(
        torch.zeros(row_count), event=torch.rand(row_count) < 0.5, time=times, strata=strata
    )
    assert len(curves) == 3
    for stratum, curve in curves.items():
        assert_close(curve["time"], times[strata == stratum].unique(), rtol=0, atol=0)


@pytest.mark.parametrize("shift", [20, -6, 50, -50, 1e4])
def test_curve_is_invariant_to_a_shift_of_log_hz(native_backend, shift):
    log_hz = torch.full((2,), float(shift))
    baseline = native_backend.compute_baseline(log_hz, event=EVENT, time=TIME)[0]
    curve = survival_function_cox(baseline, log_hz[:1], TIME)
    assert_close(curve, torch.tensor([[math.exp(-0.5), math.exp(-1.5)]]), rtol=1e-7, atol=0)


@pytest.mark.parametrize("row_count", [0, 3])
def test_without_events_survival_is_one(native_backend, row_count):
    baseline = native_backend.compute_baseline(
        torch.zeros(row_count), event=torch.zeros(row_count), time=torch.arange(row_count)
    )[0]
    assert baseline["baseline_survival"].tolist() == [1] * row_count
    assert survival_function_cox(baseline, torch.ones(1), TIME).tolist() == [[1, 1]]


@pytest.mark.parametrize("name", ["log_hz", "time"])
def test_invalid_values_raise_or_give_nan(native_backend, name):
    inputs = {"log_hz": torch.zeros(2), "event": EVENT, "time": TIME.float()}
    inputs[name][1] = torch.nan
    with pytest.raises(ValueError, match=f"(?i){name} is nan in row 1"):
        native_backend.compute_baseline(**inputs)
    baseline = native_backend.compute_baseline(**inputs, checks=False)[0]
    assert baseline["baseline_survival"].isnan().all()


def test_half_precision_gives_float32_survival():
    baseline = baseline_survival_function(torch.zeros(2, 1).half(), EVENT, TIME)
    assert {name: x.dtype for name, x in baseline.items()} == {
        "time": torch.int64,
        "baseline_survival": torch.float32,
        "log_cumulative_hazard": torch.float64,
    }


def test_baseline_round_trips_with_weights_only(tmp_path):
    inputs = make_cox_inputs("vector", 40, ["strata"])
    baseline = baseline_survival_function(**inputs)
    torch.save(baseline, tmp_path / "baseline.pt")
    assert_close(torch.load(tmp_path / "baseline.pt", weights_only=True), baseline, rtol=0, atol=0)


def test_baseline_without_log_cumulative_hazard_is_accepted():
    baseline = {"time": torch.tensor([1.0, 2, 3]), "baseline_survival": torch.tensor([1, 0.5, 0])}
    curve = survival_function_cox(baseline, torch.tensor([2.0]).log(), [0, 1, 2, 3])
    assert_close(curve, torch.tensor([[1, 1, 0.25, 0]]))


def test_default_ties_method_is_efron_as_in_the_loss():
    dataset = R_DATASETS["lung"]
    fit, outcomes = dataset["fits"]["efron"], load_outcomes(dataset)
    log_hz = to_float64(dataset["x"]) @ to_float64(fit["coef"])
    baseline, expected = baseline_survival_function(log_hz, **outcomes), fit["baseline"][0]
    curve = survival_function_cox(baseline, to_float64([0]), expected["time"])[0]
    assert_close(-curve.log(), to_float64(expected["cumhaz"]), rtol=1e-11, atol=0)


@pytest.mark.parametrize("form", COX_FORMS)
def test_torch_func_grad_through_baseline_and_curve_matches_autograd(form):
    inputs = make_cox_inputs(form, 30, COX_OPTIONS[-1], distinct_time_count=6)
    log_hz = inputs.pop("log_hz")

    def compute_objective(log_hz):
        baseline = baseline_survival_function(log_hz, **inputs)
        return survival_function_cox(baseline, log_hz.flatten()[:3], [2, 5], [-7, 0, 7]).sum()

    actual = torch.func.grad(compute_objective)(log_hz)
    (expected,) = torch.autograd.grad(compute_objective(log_hz.requires_grad_()), log_hz)
    assert expected.any()
    assert_close(actual, expected, rtol=1e-12, atol=1e-14)


@pytest.mark.parametrize("name", ["log_hz", "time", "start", "strata", "weight", "eval_time"])
def test_lazily_negated_argument_gives_the_same_baseline(name):
    inputs = make_cox_inputs("grid", 30, COX_OPTIONS[-1])
    values = inputs[name] = inputs[name].double()
    view = torch.complex(values, -values).conj().imag
    assert view.is_neg()
    actual = baseline_survival_function(**{**inputs, name: view})
    assert_close(actual, baseline_survival_function(**inputs), rtol=0, atol=0)
