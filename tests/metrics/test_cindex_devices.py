"""The concordance index computes on the estimate's device, and copies only scalars to the host."""

import pytest
import torch
from torch.testing import assert_close

from survext import ConcordanceIndex
from tests.support.backends import move_to_device
from tests.support.input_factories import make_outcomes
from tests.support.simulated_device import DEVICE, SimulatedDevice

VARIANTS = pytest.mark.parametrize(
    "variant",
    [
        "vector",
        "vector start strata case_weight weight tmax id",
        "vector cause",
        "vector cause strata case_weight tmax",
        "grid",
        "grid start strata case_weight weight tmax id",
        "grid cause strata",
        "square strata case_weight",
        "columns",
        "columns start strata case_weight weight tmax",
    ],
)


def make_inputs(row_count, variant):
    form, *options = variant.split()
    inputs = make_outcomes(row_count, options, row_count // 4)
    inputs |= {name: inputs[name].double() for name in ("time", "start") if name in inputs}
    column_count = {"vector": 1, "grid": 7, "square": row_count, "columns": 3}[form]
    inputs["estimate"] = torch.randn(row_count, column_count)
    if form == "grid":
        inputs["eval_time"] = torch.linspace(0, row_count / 5, column_count)
    if form == "columns":
        inputs["event"] = inputs["event"][:, None] & (torch.rand(row_count, column_count) < 0.5)
    if "cause" in options:
        inputs["event"] = inputs["event"] * torch.randint(1, 3, (row_count,))
    available = {
        "case_weight": torch.rand(row_count),
        "weight": torch.rand(row_count),
        "tmax": row_count / 6,
        "id": torch.arange(row_count) // 3,
        "cause": 2,
    }
    return inputs | {name: available[name] for name in options if name in available}


def compute_results(inputs):
    cindex, other = ConcordanceIndex(), ConcordanceIndex()
    results = [cindex(**inputs)]
    if inputs["event"].ndim == 2:
        return results
    other(**inputs | {"estimate": inputs["estimate"].round()})
    torch.manual_seed(1)
    results += [cindex.concordant, cindex.weight, cindex.confidence_interval("conservative")]
    for method in ("noether", "bootstrap"):
        results.append(cindex.confidence_interval(method, n_bootstraps=2))
        results.append(cindex.p_value(method, n_bootstraps=2))
        results.append(cindex.compare(other, method, n_bootstraps=2))
    return results


@VARIANTS
@pytest.mark.parametrize("are_labels_on_device", [True, False])
def test_copies_only_scalars_to_the_host(variant, are_labels_on_device):
    inputs = make_inputs(100, variant)
    expected = compute_results(inputs)
    with SimulatedDevice() as simulation:
        moved = inputs if are_labels_on_device else {"estimate": inputs["estimate"]}
        actual = compute_results(inputs | move_to_device(moved, DEVICE))
        assert simulation.max_host_copy_size <= 3
        assert all(result.device == DEVICE for result in actual)
        actual = [result.cpu() for result in actual]
    assert simulation.max_host_copy_size == max(result.numel() for result in actual)
    assert_close(actual, expected)


@VARIANTS
def test_gpu_matches_cpu(gpu, variant):
    inputs = make_inputs(1001 if "square" in variant else 50_003, variant)
    actual = compute_results(move_to_device(inputs, gpu))
    assert all(result.is_cuda for result in actual)
    assert_close(actual, compute_results(inputs), check_device=False, rtol=1e-7, atol=1e-9)
