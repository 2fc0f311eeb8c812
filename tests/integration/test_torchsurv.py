"""survext has TorchSurv's interface, and its losses and curves agree with it on ordinary data."""

import importlib
import inspect
import re

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import survext
from tests.support.backends import import_torchsurv
from tests.support.input_factories import make_outcomes

torchsurv = import_torchsurv()
pytestmark = pytest.mark.filterwarnings("ignore")
CHANGED_DEFAULTS = {"tied_tol": 0}


def get_defaults(function):
    """Lists **kwargs first, since Python requires added parameters to precede it."""
    parameters = inspect.signature(function).parameters.values()
    parameters = sorted(parameters, key=lambda parameter: parameter.kind != parameter.VAR_KEYWORD)
    return [(parameter.name, parameter.default) for parameter in parameters]


@pytest.mark.parametrize("name", sorted(set(torchsurv.__all__) - {"__version__"}))
def test_import_paths_arguments_and_defaults_match(name):
    torchsurv_object, survext_object = getattr(torchsurv, name), getattr(survext, name)
    module_name = torchsurv_object.__module__.replace("torchsurv", "survext")
    for path in (module_name, module_name.rpartition(".")[0]):
        assert getattr(importlib.import_module(path), name) is survext_object
    pairs = [(torchsurv_object, survext_object)]
    if inspect.isclass(torchsurv_object):
        pairs = [
            (getattr(torchsurv_object, attribute), getattr(survext_object, attribute))
            for attribute in vars(torchsurv_object)
            if not re.match("_[^_]", attribute)
        ]
    for torchsurv_function, survext_function in pairs:
        if inspect.isfunction(torchsurv_function):
            expected = [
                (argument, CHANGED_DEFAULTS.get(argument, default))
                for argument, default in get_defaults(torchsurv_function)
            ]
            assert get_defaults(survext_function)[: len(expected)] == expected


def compute_momentum_losses(package, event, time):
    model = package.Momentum(nn.Linear(3, 1), package.neg_partial_log_likelihood, 20, 2, 0.5)
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), []
    for batch in zip(torch.randn(4, 20, 3), event.split(20), time.split(20), strict=True):
        losses.append(model(*batch))
        losses[-1].backward()
        optimizer.step()
    return losses


def compute_results(package, distinct_time_count):
    event, time, strata = make_outcomes(80, ["strata"], distinct_time_count).values()
    time, strata = time.float(), strata.abs()
    log_hz, log_params = torch.randn(80), torch.randn(80, 2) / 3
    new_time, results = torch.tensor([2.0, 3.5, 6]), {}
    for ties_method in ("efron", "breslow"):
        results[ties_method] = package.neg_partial_log_likelihood(
            log_hz, event, time, ties_method, strata=strata
        )

    # TorchSurv's baseline is always Breslow's, which differs from Efron's only at tied times.
    has_ties = distinct_time_count is not None
    options = {"ties_method": "breslow"} if package is survext and has_ties else {}
    baseline = package.baseline_survival_function(log_hz, event, time, strata, **options)
    results["baseline"] = {
        stratum: (curve["time"], curve["baseline_survival"]) for stratum, curve in baseline.items()
    }
    results["cox curves"] = package.survival_function_cox(baseline, log_hz, new_time, strata)

    eval_time = torch.cat([time, new_time, torch.zeros(1)]).unique()
    grid_log_hz = torch.randn(80, len(eval_time))
    results["flexible"] = package.neg_log_likelihood(grid_log_hz, event, time, eval_time)
    results["flexible curves"] = package.survival_function(grid_log_hz, new_time, eval_time)
    results["weibull"] = package.neg_log_likelihood_weibull(log_params, event, time)
    results["exponential"] = package.neg_log_likelihood_weibull(log_params[:, 0], event, time)
    results["weibull hazard"] = package.log_hazard(log_params, new_time)
    results["weibull curves"] = package.survival_function_weibull(log_params, new_time)
    if not has_ties:
        results["momentum"] = compute_momentum_losses(package, event, time)
    return results


@pytest.mark.parametrize("distinct_time_count", [None, 9])
def test_losses_and_curves_match_on_ordinary_data(distinct_time_count):
    actual = compute_results(survext, distinct_time_count)
    assert_close(actual, compute_results(torchsurv, distinct_time_count), rtol=2e-5, atol=1e-6)
