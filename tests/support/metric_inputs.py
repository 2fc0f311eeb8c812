"""Seeded inputs, R's values and shared assertions for the tests of the metrics."""

import json
from pathlib import Path
from statistics import NormalDist
from typing import NamedTuple

import torch
from torch.testing import assert_close

from survext import get_ipcw
from tests.support import brute_force
from tests.support.input_factories import make_outcomes, make_sksurv_outcomes

R_INFERENCE_DATASETS = {
    path.stem: dataset
    for path in sorted((Path(__file__).parents[1] / "oracle/inference").glob("*.json"))
    if (dataset := json.loads(path.read_text()))["start"] is None  # The others have no scores.
}
BASELINE_HAZARD = 0.15


class Cohort(NamedTuple):
    risk: torch.Tensor
    event: torch.Tensor
    time: torch.Tensor
    uncensored_time: torch.Tensor


def simulate_cohort(row_count, censoring_rate, whole_years=False, follow_up=torch.inf):
    """The hazard is BASELINE_HAZARD * exp(risk). Censoring is exponential, up to `follow_up`."""
    risk = torch.randn(row_count).double()
    failure, censoring = torch.empty(2, row_count).double().exponential_()
    failure, censoring = failure / (BASELINE_HAZARD * risk.exp()), censoring / censoring_rate
    if whole_years:
        failure, censoring = failure.ceil(), censoring.ceil()
    censoring = censoring.clamp_max(follow_up)
    return Cohort(risk, failure <= censoring, failure.minimum(censoring), failure)


def compute_true_survival(risk, new_time):
    return (-BASELINE_HAZARD * risk.exp()[:, None] * new_time).exp()


def make_time_dependent_inputs(row_count, distinct_time_count, time_count, weights="estimated"):
    """Returns outcomes, `time_count` event times as `new_time`, and weights.

    `weights` is "estimated" (`get_ipcw` of these outcomes) or "fixed" (random).
    """
    event, time = make_outcomes(row_count, distinct_time_count=distinct_time_count).values()
    event[0], time[0] = True, 60
    time = time.double()
    event_times = time[event].unique()[:-1]
    new_time = event_times[torch.linspace(0, len(event_times) - 1, time_count).long()].unique()
    if weights == "estimated":
        weight, weight_new_time = get_ipcw(event, time), get_ipcw(event, time, new_time)
    else:
        weight, weight_new_time = (torch.rand(len(x)).double() + 1 for x in (time, new_time))
    return {
        "event": event,
        "time": time,
        "new_time": new_time,
        "weight": weight,
        "weight_new_time": weight_new_time,
    }


def compute_resample_weights(counts, inputs, weights):
    """Returns `weight` and `weight_new_time` when row i is repeated `counts[i]` times."""
    if weights == "fixed":
        return inputs["weight"], inputs["weight_new_time"]
    return [
        brute_force.compute_censoring_weights(inputs["event"], inputs["time"], inputs[name], counts)
        for name in ("time", "new_time")
    ]


def make_untied_sksurv_outcomes(event, time):
    """Delays each censoring slightly, which turns scikit-survival's G(t) into G(t-)."""
    return make_sksurv_outcomes(event, time.double() + 1e-9 * ~event)


def get_standard_error(metric):
    """Recovers it from a 10% interval, which is too narrow to be clamped to [0, 1]."""
    lower, upper = metric.confidence_interval(alpha=0.9)
    return (upper - lower) / (2 * NormalDist().inv_cdf(0.55))


def assert_matches_definition(metric, actual, compute_expected, row_count, variance_correction=0):
    """Checks the value, the standard error (by the infinitesimal jackknife) and one resample.

    `compute_expected(counts)` is the metric with row i repeated `counts[i]` times.
    """
    actual, ones = actual.cpu(), torch.ones(row_count).double()
    assert_close(actual, compute_expected(ones), rtol=1e-12, atol=1e-13)
    jacobian = torch.autograd.functional.jacobian(compute_expected, ones)
    variance = jacobian.square().sum(1) * row_count / (row_count - 1)
    quantile = NormalDist().inv_cdf(0.975)
    margin = (variance + variance_correction).sqrt() * quantile
    limits = torch.stack([actual - margin, actual + margin]).clamp(0, 1)
    assert_close(metric.confidence_interval().cpu(), limits, rtol=1e-9, atol=1e-12)

    torch.manual_seed(1)
    counts = torch.randint(row_count, (row_count,)).bincount(minlength=row_count).double()
    expected = compute_expected(counts)
    distance = (expected - actual).abs()
    expected = expected + distance - (distance**2 + quantile**2 * variance_correction).sqrt()
    torch.manual_seed(1)
    lower = metric.confidence_interval("bootstrap", n_bootstraps=1)[0]
    assert_close(lower.cpu(), expected.nan_to_num(0).clamp(0, 1), rtol=1e-10, atol=1e-12)
