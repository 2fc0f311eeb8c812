"""The AUC, the Brier score and the censoring weights keep their rows on the estimate's device."""

import pytest
import torch
from torch.testing import assert_close

from survext import Auc, BrierScore, get_ipcw
from survext._common.cumulative_product import multiply_in_blocks
from tests.support.backends import move_to_device
from tests.support.delayed_entry import make_entry_inputs
from tests.support.simulated_device import DEVICE, SimulatedDevice

CASES = pytest.mark.parametrize(
    ("has_start", "weight_kind", "cause"),
    [(False, None, None), (True, "integer", None), (True, "fractional", 1)],
)


def make_inputs(row_count, has_start, weight_kind, cause):
    labels, _ = make_entry_inputs(row_count, False, has_start, weight_kind, bool(cause))
    if weight_kind is not None:
        labels["case_weight"][7::7] = 0
    return {**labels, "risk": torch.rand(row_count, 4).double()}


def compute_results(cause, risk, **labels):
    new_time = torch.linspace(2, 18, 100, dtype=torch.float64, device=risk.device)
    any_event = {**labels, "event": labels["event"] > 0}
    results = [get_ipcw(**any_event), get_ipcw(**any_event, new_time=new_time)]
    for metric, estimate, times in (
        (Auc(), risk[:, 0], new_time[::25]),
        (Auc(), risk[:, 0], new_time),
        (Auc(), risk, new_time[::25]),
        (BrierScore(), risk, new_time[::25]),
    ):
        results.append(metric(estimate, **labels, new_time=times, cause=cause))
        results += [metric.integral(), metric.confidence_interval(), metric.compare(metric)]
        torch.manual_seed(0)
        results.append(metric.p_value("bootstrap", n_bootstraps=2))
        assert metric.confidence_interval("bootstrap", n_bootstraps=2).device == risk.device
        results += [metric.estimate, metric.weight, metric.order_time]
    auc = Auc()
    results.append(auc(risk[:, 0], **labels, auc_type="incident", cause=cause))
    return [*results, auc.integral(tmax=10), auc.is_control[:10]]


@CASES
def test_gpu_matches_the_cpu(gpu, has_start, weight_kind, cause):
    inputs = make_inputs(30_001, has_start, weight_kind, cause)
    actual = compute_results(cause, **move_to_device(inputs, gpu))
    assert all(result.is_cuda for result in actual)
    assert_close(actual, compute_results(cause, **inputs), check_device=False)


@CASES
def test_copies_only_scalars_to_the_host(has_start, weight_kind, cause):
    inputs = make_inputs(200, has_start, weight_kind, cause)
    with SimulatedDevice() as simulator:
        actual = compute_results(cause, **move_to_device(inputs, DEVICE))
        assert simulator.max_host_copy_size <= 2
        assert all(result.device == DEVICE for result in actual)
        actual = [result.cpu() for result in actual]
    assert_close(actual, compute_results(cause, **inputs), equal_nan=True)


@pytest.mark.parametrize("metric_class", [Auc, BrierScore])
def test_host_labels_and_weights_move_to_the_estimate(metric_class):
    labels = make_inputs(200, True, "fractional", None)
    risk, new_time = labels.pop("risk"), [3, 7, 11, 15]
    weights = {
        "weight": get_ipcw(**labels),
        "weight_new_time": get_ipcw(**labels, new_time=new_time),
    }
    with SimulatedDevice() as simulator:
        actual = metric_class()(
            risk.to(DEVICE), **labels, **weights, new_time=torch.tensor(new_time)
        )
        assert actual.device == DEVICE and simulator.max_host_copy_size <= 2
        actual = actual.cpu()
    assert_close(actual, metric_class()(risk, **labels, new_time=torch.tensor(new_time)))


@CASES
def test_default_device_is_not_used(has_start, weight_kind, cause):
    inputs = make_inputs(200, has_start, weight_kind, cause)
    expected = compute_results(cause, **inputs)
    with torch.device("meta"):
        actual = compute_results(cause, **inputs)
    assert_close(actual, expected, equal_nan=True)


@pytest.mark.parametrize("metric_class", [Auc, BrierScore])
def test_unweighted_values_repeat_bit_for_bit(gpu, metric_class):
    torch.use_deterministic_algorithms(False)
    labels = move_to_device(make_inputs(1_000_003, False, None, None), gpu)
    risk, new_time = labels.pop("risk"), [3.0, 7, 11, 15]
    first, *others = (metric_class()(risk, **labels, new_time=new_time) for _ in range(5))
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("count", [0, 1, 1024, 1025, 5000, 1024**2 + 1025])
def test_blocked_product_matches_cumprod(device, count):
    factors = 1 - torch.rand(count, dtype=torch.float64, device=device) / (count + 1)
    assert_close(multiply_in_blocks(factors), factors.cumprod(0), rtol=1e-11, atol=0)
