"""The Brier score."""

import pytest
import torch
from torch.testing import assert_close

from survext import BrierScore
from tests.support import brute_force
from tests.support.backends import move_to_device
from tests.support.metric_inputs import (
    assert_matches_definition,
    compute_resample_weights,
    make_time_dependent_inputs,
    make_untied_sksurv_outcomes,
)
from tests.support.r_oracle import to_float64


@pytest.mark.parametrize("weights", ["estimated", "fixed"])
@pytest.mark.parametrize("distinct_time_count", [None, 30])
def test_matches_definition(device, distinct_time_count, weights):
    inputs = make_time_dependent_inputs(70, distinct_time_count, 5, weights)
    brier, estimate = BrierScore(), torch.rand(70, 5).double()
    actual = brier(estimate.to(device), **move_to_device(inputs, device))
    assert actual.device.type == device

    def compute_expected(counts):
        return brute_force.compute_brier_score(
            estimate,
            inputs["event"],
            inputs["time"],
            inputs["new_time"],
            *compute_resample_weights(counts, inputs, weights),
            counts,
        )

    assert_matches_definition(brier, actual, compute_expected, 70)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("distinct_time_count", [None, 50])
def test_matches_scikit_survival(distinct_time_count, dtype):
    sksurv = pytest.importorskip("sksurv.metrics")
    inputs = make_time_dependent_inputs(9001, distinct_time_count, 25)
    table = make_untied_sksurv_outcomes(inputs["event"], inputs["time"])
    estimate, brier = torch.rand(9001, 25).to(dtype), BrierScore()
    actual = brier(estimate, inputs["event"], inputs["time"], inputs["new_time"])
    arguments = table, table, estimate, inputs["new_time"].numpy()
    assert_close(actual, to_float64(sksurv.brier_score(*arguments)[1]).to(dtype))
    assert brier.integral() == pytest.approx(sksurv.integrated_brier_score(*arguments), rel=1e-6)


def test_square_estimate_uses_column_of_first_row_at_each_time():
    event, time, estimate = torch.tensor([0, 1, 1, 1]), torch.tensor([2, 1, 2, 3]), torch.rand(4, 4)
    expected = BrierScore()(estimate[:, [1, 0, 3]], event, time, [1, 2, 3])
    assert_close(BrierScore()(estimate, event, time), expected)


def test_is_differentiable():
    inputs, estimate = make_time_dependent_inputs(9, 5, 2), torch.rand(9, 2).double()
    assert torch.autograd.gradcheck(lambda x: BrierScore()(x, **inputs), estimate.requires_grad_())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"estimate": torch.rand(3, 4)}, "must have 2 columns"),
        ({"estimate": torch.rand(3)}, "must have shape"),
        ({"estimate": torch.full((3, 2), torch.nan)}, "a probability"),
        ({"estimate": torch.full((3, 2), 1.5)}, "1.5 in row 0, column 0"),
        ({"new_time": None}, "must have 3 columns"),
        ({"new_time": [2, 1]}, "strictly increasing"),
        ({"weight": [1, 1, 1]}, "weight_new_time is"),
        ({"time": [1, -2, 3]}, "time is -2 in row 1"),
    ],
)
def test_rejects_invalid_input(overrides, message):
    inputs = {
        "estimate": torch.rand(3, 2),
        "event": [1, 1, 1],
        "time": [1, 2, 3],
        "new_time": [1, 2],
    }
    with pytest.raises(ValueError, match=message):
        BrierScore()(**{**inputs, **overrides})
