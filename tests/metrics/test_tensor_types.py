"""A stored result is complete for inputs whose values are not plainly in their storage.

tests/backend/test_tensor_subclasses.py checks the returned values.
"""

import pytest
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from survext import Auc, BrierScore, ConcordanceIndex


def make_negated_view(tensor):
    return torch.complex(tensor, -tensor).conj().imag


@pytest.mark.parametrize("instate", [False, True])
@pytest.mark.parametrize("wrap", [make_negated_view, AsyncCollectiveTensor])
@pytest.mark.parametrize(
    ("metric_class", "shape"),
    [
        *((metric_class, (30, 30)) for metric_class in (ConcordanceIndex, Auc, BrierScore)),
        *((metric_class, (30,)) for metric_class in (ConcordanceIndex, Auc)),
    ],
)
def test_wrapped_inputs_match_plain_inputs(metric_class, shape, wrap, instate):
    plain_inputs = {
        "estimate": torch.rand(shape),
        "event": (torch.rand(30) < 0.6).float(),
        "time": torch.rand(30),
        "weight": torch.rand(30) + 1,
    }
    results = []
    for inputs in ({name: wrap(tensor) for name, tensor in plain_inputs.items()}, plain_inputs):
        torch.manual_seed(0)
        metric = metric_class()
        outputs = [metric(**inputs, instate=instate)]
        if instate:
            outputs.append(metric.confidence_interval())
            outputs.append(metric.confidence_interval("bootstrap", n_bootstraps=3))
            outputs.append(metric.p_value("bootstrap", n_bootstraps=3))
        results.append([output.tolist() for output in outputs])
    assert results[0] == results[1]
