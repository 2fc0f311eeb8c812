"""The concordance index of (n, T) outcomes, against T calls with one outcome each."""

import pytest
import torch
from torch.testing import assert_close

from survext import ConcordanceIndex
from tests.support.backends import move_to_device
from tests.support.input_factories import COX_OPTIONS, make_outcome_columns, select_column


def make_metric_inputs(row_count, outcome_count, options=(), shares_time=False):
    inputs = make_outcome_columns(row_count, outcome_count, options, 8, shares_time)
    inputs["estimate"] = inputs.pop("log_hz").round(decimals=1)
    if "weight" in inputs:
        inputs["case_weight"] = inputs.pop("weight")
    return inputs


@pytest.mark.sanitize
@pytest.mark.parametrize("shares_time", [False, True])
@pytest.mark.parametrize(
    ("row_count", "outcome_count", "options", "tmax"),
    [
        (30, 4, (), None),
        (30, 30, ("strata",), 6),
        (150, 17, COX_OPTIONS[-1], 7),
        (300, 4, COX_OPTIONS[-1], 7),
    ],
)
def test_matches_single_outcomes(
    native_backend, row_count, outcome_count, options, tmax, shares_time
):
    inputs = make_metric_inputs(row_count, outcome_count, options, shares_time)
    inputs["event"][:, 2] = False
    if tmax is not None:
        inputs |= {"tmax": tmax, "weight": torch.rand(inputs["time"].shape) + 0.5}
    without_checks = ConcordanceIndex(0.15, checks=False)
    expected = [without_checks(**select_column(inputs, j)) for j in range(outcome_count)]
    actual = ConcordanceIndex(0.15)(**move_to_device(inputs, native_backend.device)).cpu()
    assert actual.isnan().nonzero().tolist() == [[2]]
    assert_close(actual, torch.stack(expected), equal_nan=True)


@pytest.mark.parametrize("shares_time", [False, True])
@pytest.mark.parametrize("options", [("weight",), COX_OPTIONS[-1]], ids="-".join)
def test_rows_of_case_weight_zero_may_be_invalid(options, shares_time):
    inputs = make_metric_inputs(60, 4, options, shares_time)
    inputs["case_weight"][:5] = 0
    expected = torch.stack([ConcordanceIndex()(**select_column(inputs, j)) for j in range(4)])
    inputs["time"][:3], inputs["time"][3:5] = -1, torch.nan
    inputs["estimate"][inputs["case_weight"] == 0] = torch.nan
    assert_close(ConcordanceIndex()(**inputs), expected)


def test_accepts_arrays():
    inputs = make_metric_inputs(20, 3)
    arrays = {name: tensor.numpy() for name, tensor in inputs.items()}
    assert_close(ConcordanceIndex()(**arrays), ConcordanceIndex()(**inputs))


def test_invalid_value_raises_or_gives_nan():
    inputs = make_metric_inputs(20, 3)
    inputs["event"][4], inputs["estimate"][4, 1] = True, torch.nan
    with pytest.raises(ValueError, match="column 1 of estimate is NaN in row 4"):
        ConcordanceIndex()(**inputs)
    assert ConcordanceIndex(checks=False)(**inputs).isnan().tolist() == [False, True, False]
    inputs["time"][3, 2] = -1
    with pytest.raises(ValueError, match=r"time is -1\.0 in row 3, column 2"):
        ConcordanceIndex()(**inputs)
    assert ConcordanceIndex(checks=False)(**inputs).isnan().tolist() == [True] * 3


def test_wrong_estimate_shape_is_rejected():
    inputs = make_metric_inputs(20, 3)
    with pytest.raises(ValueError, match=r"estimate must have the shape of event, \(n, T\)"):
        ConcordanceIndex()(**inputs | {"estimate": torch.zeros(20)})


def test_interval_of_an_earlier_call_is_not_returned():
    inputs, cindex = make_metric_inputs(20, 3), ConcordanceIndex()
    cindex(**select_column(inputs, 0))
    cindex(**inputs)
    with pytest.raises(AssertionError, match="inputs of one outcome"):
        cindex.confidence_interval()
