"""Many rows with few distinct times, for which the CPU uses a counting sort."""

import math

import pytest
import torch
from torch.testing import assert_close

import survext
from survext.reference import neg_partial_log_likelihood as reference_loss
from tests.support.backends import DTYPES, assert_matches_reference, compute_value_and_gradient
from tests.support.input_factories import COX_FORMS, COX_OPTIONS, make_cox_inputs

parametrize_options = pytest.mark.parametrize("options", COX_OPTIONS, ids="-".join)


def widen_sort_keys(inputs):
    """Maps the times to float64 values in the same order, which use all the mantissa bits."""
    time_names = {"time", "start", "eval_time"} & set(inputs)
    return {**inputs, **{name: inputs[name].double() * math.pi for name in time_names}}


@parametrize_options
@pytest.mark.parametrize("form", COX_FORMS)
def test_counting_sort_matches_radix_sort_bitwise(native_backend, form, options, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    inputs = make_cox_inputs(
        form, 400 if form == "square" else 30_011, options, distinct_time_count=5, column_count=3
    )
    inputs["time"] = inputs["time"].long() - 1
    if "start" in inputs:  # Covers start < 0 with an event at 0, and empty intervals.
        inputs["start"] = inputs["start"].long() - 1
    if "strata" in inputs:  # The middle stratum has no events.
        inputs["strata"] //= 7
        inputs["event"] &= inputs["strata"] != 0
    counting_result, radix_result = (
        compute_value_and_gradient(native_backend.compute_cox_loss, **variant, reduction="none")
        for variant in (inputs, widen_sort_keys(inputs))
    )
    assert_close(counting_result, radix_result, rtol=0, atol=0)


@pytest.mark.parametrize("distinct_time_count", [3, 8000, 9000])
def test_thousands_of_distinct_times_match_reference(
    instruction_set, distinct_time_count, monkeypatch
):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    inputs = make_cox_inputs("vector", 270_000, dtype=torch.float32)
    inputs["time"] = torch.randint(distinct_time_count, (270_000,))
    assert_matches_reference(survext.neg_partial_log_likelihood, reference_loss, **inputs)


@pytest.mark.parametrize("distinct_time_count", [3, 8000, 9000])
def test_radix_sort_at_single_pass_threshold(instruction_set, distinct_time_count, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    inputs = {
        "event": torch.rand(270_000) < 0.6,
        "time": torch.randint(distinct_time_count, (270_000,)),
    }
    narrow_key_weights, wide_key_weights = (
        survext.stats.ipcw.get_ipcw(**variant) for variant in (inputs, widen_sort_keys(inputs))
    )
    assert_close(narrow_key_weights, wide_key_weights.to(narrow_key_weights))


@parametrize_options
@pytest.mark.parametrize("ties_method", ["efron", "breslow"])
def test_event_groups_of_many_sizes_match_reference(native_backend, options, ties_method):
    inputs = make_cox_inputs("vector", 9001, options, distinct_time_count=20)
    inputs["event"] &= torch.rand(9001) < (inputs["time"] / 20) ** 3
    assert_matches_reference(
        native_backend.compute_cox_loss,
        reference_loss,
        **inputs,
        ties_method=ties_method,
        reduction="none",
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_rare_events_match_reference(native_backend, dtype):
    inputs = make_cox_inputs("vector", 9001, dtype=dtype)
    inputs["event"] &= torch.rand(9001) < 0.02
    assert_matches_reference(native_backend.compute_cox_loss, reference_loss, **inputs)


@pytest.mark.parametrize("options", [(), ("start",)], ids="-".join)
def test_rows_outside_risk_sets_are_ignored(native_backend, options):
    inputs = make_cox_inputs("vector", 2000, ("strata", "weight", *options), distinct_time_count=6)
    inputs["event"] &= inputs["time"] % 3 != 1
    is_unused = (inputs["time"] == 1) | (inputs["weight"] == 0)
    if "start" in inputs:
        is_unused |= (inputs["start"] == inputs["time"]) | (inputs["start"] == 3) & (
            inputs["time"] == 4
        )
    expected = compute_value_and_gradient(native_backend.compute_cox_loss, **inputs)
    inputs["log_hz"][is_unused] = torch.nan
    assert_close(
        compute_value_and_gradient(native_backend.compute_cox_loss, **inputs),
        expected,
        rtol=0,
        atol=0,
    )


def test_large_hazard_outside_risk_set_causes_no_cancellation(native_backend):
    inputs = make_cox_inputs("vector", 2000, ("start",), distinct_time_count=9)
    inputs["log_hz"][inputs["time"] == 3] += 55
    assert_matches_reference(
        native_backend.compute_cox_loss, reference_loss, **inputs, reduction="none"
    )


@pytest.mark.parametrize("event_group_count", [1, 60, 250, 4000, 16_000])
@pytest.mark.parametrize("has_start", [False, True])
def test_small_hazards_are_not_absorbed_by_a_large_one(
    instruction_set, event_group_count, has_start
):
    """Each small hazard is below half an ulp of 1. The other strata only add event groups."""
    row_count = 390_000
    row, time = torch.arange(row_count), torch.ones(row_count)
    loss = survext.neg_partial_log_likelihood(
        (row > event_group_count).double() * -36.8,
        row < event_group_count,
        time,
        reduction="sum",
        strata=row * (row < event_group_count),
        start=time - 1 if has_start else None,
    )
    assert loss == pytest.approx(
        math.log(2 + (row_count - event_group_count - 1) * math.exp(-36.8)), abs=1e-12
    )


def test_single_event_group_gives_log_factorial(instruction_set):
    row_count = 10**6
    ones = torch.ones(row_count, dtype=torch.float64)
    loss = survext.neg_partial_log_likelihood(ones / 10, ones, ones)
    assert loss == pytest.approx(math.lgamma(row_count + 1), rel=1e-12)
