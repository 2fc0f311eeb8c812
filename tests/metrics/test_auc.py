"""The time-dependent AUC."""

import pytest
import torch
from torch.testing import assert_close

from survext import Auc
from tests.support import brute_force
from tests.support.backends import move_to_device
from tests.support.metric_inputs import (
    assert_matches_definition,
    compute_resample_weights,
    make_time_dependent_inputs,
    make_untied_sksurv_outcomes,
)
from tests.support.r_oracle import to_float64

RISK, ALL_EVENTS = torch.tensor([5.0, 1, 4, 2, 3]), torch.ones(5, dtype=torch.int64)


@pytest.mark.parametrize("weights", ["estimated", "fixed"])
@pytest.mark.parametrize("auc_type", ["cumulative", "incident"])
@pytest.mark.parametrize("distinct_time_count", [None, 30])
@pytest.mark.parametrize(("time_count", "is_matrix"), [(4, False), (20, False), (4, True)])
def test_matches_definition(
    device,
    instruction_set,
    time_count,
    is_matrix,
    distinct_time_count,
    auc_type,
    weights,
    monkeypatch,
):
    monkeypatch.setattr("survext.metrics._functional.auc._MAX_SCANNED_TIME_COUNT", 10)
    inputs, auc = make_time_dependent_inputs(70, distinct_time_count, time_count, weights), Auc()
    estimate = torch.randn((70, time_count) if is_matrix else 70).round(decimals=1)
    actual = auc(estimate.to(device), **move_to_device(inputs, device), auc_type=auc_type)
    assert actual.device.type == device

    def compute_expected(counts):
        weight = compute_resample_weights(counts, inputs, weights)[0]
        return brute_force.compute_auc(
            estimate, inputs["event"], inputs["time"], inputs["new_time"], auc_type, weight, counts
        )

    case_weight = (auc.is_case * auc.weight[:, None]).cpu()
    case_count = case_weight.sum(0) ** 2 / case_weight.square().sum(0)
    control_count = auc.is_control.sum(0).cpu().double()
    variance_correction = (case_count**-2 + control_count**-2) / 6
    assert_matches_definition(auc, actual, compute_expected, 70, variance_correction)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("distinct_time_count", [None, 50])
def test_matches_scikit_survival(distinct_time_count, dtype):
    sksurv = pytest.importorskip("sksurv.metrics")
    inputs = make_time_dependent_inputs(9001, distinct_time_count, 25)
    table = make_untied_sksurv_outcomes(inputs["event"], inputs["time"])
    matrix, auc = torch.rand(9001, 25).to(dtype), Auc(tied_tol=1e-4)
    for estimate in (matrix, matrix[:, 0]):  # At this tolerance, ties are transitive.
        expected, expected_integral = sksurv.cumulative_dynamic_auc(
            table, table, estimate.numpy(), inputs["new_time"].numpy(), 1e-4
        )
        assert_close(auc(estimate, **inputs), to_float64(expected))
        assert auc.integral() == pytest.approx(expected_integral)


def test_square_estimate_uses_column_of_each_event():
    risk = torch.tensor([0.0, 3, 2, 1])
    estimate = torch.stack([-risk, risk, risk, risk], 1)
    assert Auc()(estimate, [0, 1, 1, 0], [1, 2, 3, 4]).tolist() == [1, 1]
    assert Auc()([[0, 0, 0], [1, 1, 0], [2, 0, 0]], [0, 1, 0], [1, 2, 3]).tolist() == [1]


@pytest.mark.parametrize(
    "time", [torch.arange(1, 6), torch.arange(1, 6) / 10, torch.arange(1, 6).double() / 10]
)
def test_result_is_independent_of_time_unit_and_dtype(time):
    auc = Auc()
    assert auc(RISK, ALL_EVENTS, time).tolist() == pytest.approx([1, 0.5, 2 / 3, 0.5])
    assert auc(RISK, ALL_EVENTS, time, new_time=float(time[1]) * 1.25) == 0.5
    assert auc.integral() == 0.5 and auc.confidence_interval().shape == (2,)
    assert auc(RISK, ALL_EVENTS, time, "incident").tolist() == [1, 0, 1, 0]
    assert auc.integral() == pytest.approx(2 / 3)
    assert auc.integral(tmax=time[3]) == pytest.approx(0.6)


@pytest.mark.parametrize(("auc_type", "expected"), [("cumulative", 0.5), ("incident", 0)])
def test_default_times_are_event_times_with_a_control(auc_type, expected):
    auc = Auc()
    assert auc([4, 1, 2, 3], [1, 1, 0, 0], [2, 5, 5, 5], auc_type).tolist() == [1, expected]
    assert auc.new_time.tolist() == [2, 5]
    auc([4, 1, 2, 3], [1, 0, 1, 1], [2, 3, 5, 5], auc_type)
    assert auc.new_time.tolist() == [2]


@pytest.mark.parametrize("new_time", [None, [0.5]])
def test_small_probabilities_are_not_tied_by_default(new_time):
    time = torch.rand(1000)
    estimate = 1e-4 - 1e-6 * time.double()  # Adjacent values differ by about 1e-9.
    assert Auc()(estimate, torch.ones(1000), time, new_time=new_time).eq(1).all()


def test_time_without_cases_gives_nan():
    auc = Auc()
    assert auc(RISK, [0, 1, 1, 1, 1], range(5), new_time=[0, 1]).isnan().tolist() == [True, False]
    assert auc.confidence_interval().isnan().tolist() == [[True, False]] * 2
    assert auc.integral() == 0


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"estimate": [1, torch.nan, 0]}, "estimate is NaN in row 1"),
        ({"estimate": [[1, 1], [0, 0], [1, torch.nan]]}, "row 2, column 1"),
        ({"new_time": [1, 3]}, r"new_time is 3 .*\[1, 3\)"),
        ({"new_time": [1, 4], "event": [1, 1, 0]}, r"new_time is 4 .*\[1, 3\]"),
        ({"new_time": [0, 1]}, "new_time is 0 "),
        ({"new_time": None, "estimate": [1, 2, 3], "event": [0, 0, 1]}, "an event with a control"),
        ({"auc_type": "dynamic"}, "auc_type must be"),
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
        Auc()(**{**inputs, **overrides})
