"""The Cox loss against R's `survival` on real data."""

import pytest
import torch
from torch.testing import assert_close

from tests.support.input_factories import COX_FORMS, expand_over_time
from tests.support.r_oracle import R_DATASETS, load_outcomes, to_float64


def load_fit(name, ties_method):
    inputs = {**load_outcomes(R_DATASETS[name]), "ties_method": ties_method, "reduction": "sum"}
    return to_float64(R_DATASETS[name]["x"]), inputs, R_DATASETS[name]["fits"][ties_method]


def test_all_datasets_are_loaded():
    assert len(R_DATASETS) == 12


@pytest.mark.parametrize("form", COX_FORMS)
@pytest.mark.parametrize("ties_method", ["efron", "breslow"])
@pytest.mark.parametrize("name", R_DATASETS)
def test_value_and_gradient_match_coxph(any_backend, name, ties_method, form):
    covariates, inputs, fit = load_fit(name, ties_method)
    log_hz = (covariates @ to_float64(fit["probe_coef"])).requires_grad_()
    loss = any_backend.compute_cox_loss(**expand_over_time(form, log_hz, inputs["time"]), **inputs)
    loss.backward()
    assert loss.item() == pytest.approx(-fit["probe_loglik"], rel=1e-12)
    assert_close(log_hz.grad, -to_float64(fit["probe_grad"]), rtol=0, atol=1e-11)


@pytest.mark.parametrize("name", R_DATASETS)
def test_many_outcomes_match_coxph(native_backend, name):
    """The two outcomes share their times, and have R's probe and fitted coefficients."""
    covariates, inputs, fit = load_fit(name, "efron")
    log_hz = covariates @ to_float64([fit["probe_coef"], fit["coef"]]).T
    inputs |= {"event": inputs["event"][:, None].expand(-1, 2), "reduction": "none"}
    losses = native_backend.compute_cox_loss(log_hz.requires_grad_(), **inputs).sum(0)
    losses.sum().backward()
    assert_close(losses, -to_float64([fit["probe_loglik"], fit["loglik"]]), rtol=1e-12, atol=0)
    assert_close(log_hz.grad[:, 0], -to_float64(fit["probe_grad"]), rtol=0, atol=1e-11)


@pytest.mark.parametrize("ties_method", ["efron", "breslow"])
@pytest.mark.parametrize("name", R_DATASETS)
def test_log_likelihood_and_variance_match_coxph(any_backend, name, ties_method):
    covariates, inputs, fit = load_fit(name, ties_method)

    def compute_loss(coefficients):
        return any_backend.compute_cox_loss(covariates @ coefficients, **inputs)

    coefficients = to_float64(fit["coef"])
    assert compute_loss(coefficients).item() == pytest.approx(-fit["loglik"], rel=1e-12)
    assert compute_loss(0 * coefficients).item() == pytest.approx(-fit["loglik_null"], rel=1e-12)
    variance = torch.autograd.functional.hessian(compute_loss, coefficients).inverse()
    assert_close(variance, to_float64(fit["var"]), rtol=1e-8, atol=1e-12)
