"""What a metric object stores from its last call."""

import io
import pickle

import pytest
import torch
from torch.testing import assert_close

from bench.measure import measure_peak_bytes
from survext import Auc, BrierScore, ConcordanceIndex
from tests.support.metric_inputs import make_time_dependent_inputs

METRIC_CLASSES = [ConcordanceIndex, Auc, BrierScore]


def make_matrix_inputs(metric_class):
    inputs = make_time_dependent_inputs(30, 9, 4)
    if metric_class is not ConcordanceIndex:
        return {"estimate": torch.rand(30, 4), **inputs}
    del inputs["new_time"], inputs["weight_new_time"]
    return {"estimate": torch.rand(30, 30), "tmax": torch.tensor(7.0), **inputs}


def read_results(metric):
    """Returns every tensor attribute, and seeded intervals and p-values."""
    attributes = {name: getattr(metric, name) for name in dir(metric) if not name.startswith("_")}
    torch.manual_seed(0)
    return {
        **{name: value for name, value in attributes.items() if torch.is_tensor(value)},
        "interval": metric.confidence_interval(),
        "bootstrap interval": metric.confidence_interval("bootstrap", n_bootstraps=5),
        "p-value": metric.p_value("bootstrap", n_bootstraps=5),
    }


def test_attributes_are_sorted_by_time():
    inputs, estimate = make_time_dependent_inputs(30, 9, 4), torch.rand(30, 4).double()
    auc, brier = Auc(), BrierScore()
    assert auc.auc is None and brier.residuals is None
    for metric in (auc, brier):
        metric(estimate, **inputs)
        assert torch.equal(metric.time, inputs["time"].sort().values)
        assert torch.equal(metric.estimate, estimate[metric.order_time])
    event, time = auc.event[:, None], auc.time[:, None]
    assert torch.equal(auc.is_case, event & (time <= auc.new_time))
    assert torch.equal(auc.is_control, ~auc.is_case & (time >= auc.new_time))
    expected_residuals = brier.estimate**2 * brier.weight[:, None]
    assert_close(brier.residuals[auc.is_case], expected_residuals[auc.is_case])
    assert_close(brier.residuals.mean(0), brier.brier_score)


def test_instate_false_keeps_previous_result():
    cindex, estimate = ConcordanceIndex(), torch.rand(3, 3)
    with pytest.raises(AssertionError, match="Call it"):
        cindex.p_value()
    value = cindex(estimate, [1, 1, 1], [1, 2, 3])
    assert cindex(-estimate, [1, 1, 1], [1, 2, 3], instate=False) != value
    assert cindex.cindex == value


@pytest.mark.parametrize("metric_class", METRIC_CLASSES)
@pytest.mark.parametrize("inference_mode", [False, True])
def test_results_are_independent_of_later_writes(metric_class, inference_mode):
    untouched, metric = metric_class(), metric_class()
    untouched(**make_matrix_inputs(metric_class))
    with torch.inference_mode(inference_mode):
        inputs = make_matrix_inputs(metric_class)
        value = metric(**inputs)
        for tensor in (value, *inputs.values(), *read_results(metric).values()):
            tensor.numpy()[...] = 0  # NumPy writes bypass torch's version counter.
    assert_close(read_results(metric), read_results(untouched), rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(1, 3000), (3000, 1)])
def test_broadcast_estimate_is_stored_without_materializing_it(shape):
    estimate, time = torch.rand(shape).expand(3000, 3000), torch.rand(3000)
    peak = measure_peak_bytes(
        lambda: BrierScore()(estimate, torch.ones(3000), time), torch.device("cpu")
    )
    assert peak < estimate.numel()


@pytest.mark.parametrize("metric_class", METRIC_CLASSES)
def test_torch_save_round_trip(metric_class):
    metric, buffer = metric_class(), io.BytesIO()
    metric(**make_matrix_inputs(metric_class))
    expected = read_results(metric)
    torch.save(metric, buffer)
    loaded = torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)
    assert_close(read_results(loaded), expected, rtol=0, atol=0)


def test_large_estimates_do_not_share_a_cached_block():
    event, time = torch.ones(2**14), torch.arange(2**14)
    estimate, metrics = torch.empty(2**14, 64), []
    for probability in (0.25, 0.5, 0.75):
        metrics.append(BrierScore())
        metrics[-1](estimate.fill_(probability), event, time, torch.arange(64))
    metrics[0] = pickle.loads(pickle.dumps(metrics[0]))
    assert [metric.estimate.unique().item() for metric in metrics] == [0.25, 0.5, 0.75]
