"""The metrics match TorchSurv's when no censoring time equals an event or evaluation time."""

import pytest
import torch
from torch.testing import assert_close

import survext
from tests.support.backends import import_torchsurv
from tests.support.input_factories import make_outcomes

torchsurv = import_torchsurv()
pytestmark = pytest.mark.filterwarnings("ignore")


def compute_results(package, distinct_time_count):
    event, time = make_outcomes(80, distinct_time_count=distinct_time_count).values()
    event[0], time[0] = True, 20  # The last row is an event, so no weight is 0.
    time, new_time = time.float() + 0.25 * ~event, torch.tensor([2.0, 3.5, 6])
    risk, survival, results = torch.randn(80), torch.rand(80, 3), {}

    km = package.KaplanMeierEstimator()
    km(event, time)
    results["km"] = km.time, km.km_est, km.predict(new_time)
    weight, weight_new_time = (package.get_ipcw(event, time, at) for at in (None, new_time))
    results["ipcw"] = weight[event], weight_new_time

    cindex, auc, brier = package.ConcordanceIndex(), package.Auc(), package.BrierScore()
    for name, estimate in {"vector": risk, "square": torch.randn(80, 80)}.items():
        results[name] = cindex(estimate, event, time, weight, new_time[-1]), cindex.concordant.sum()
    cindex(risk, event, time, torch.rand(80) + 1)
    results["conservative"] = cindex.confidence_interval("conservative")
    options = {"new_time": new_time, "weight": weight, "weight_new_time": weight_new_time}
    results["auc"] = auc(risk, event, time, **options), auc.integral()
    results["incident"] = auc(risk, event, time, "incident")
    results["brier"] = brier(survival, event, time, **options), brier.integral()
    brier(survival, event, time, new_time, torch.ones(80), torch.ones(3))
    results["brier interval"] = brier.confidence_interval()
    return results


@pytest.mark.parametrize("distinct_time_count", [None, 9])
def test_matches_torchsurv(distinct_time_count):
    actual, expected = (compute_results(x, distinct_time_count) for x in (survext, torchsurv))
    assert_close(actual, expected, rtol=2e-5, atol=1e-6)
