"""The Cox loss on ordinary input, against the brute-force definition and the reference."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

import survext
from bench.measure import measure_peak_bytes
from survext.reference import neg_partial_log_likelihood as reference_loss
from tests.support import brute_force
from tests.support.backends import DTYPES, assert_matches_reference, compute_value_and_gradient
from tests.support.input_factories import COX_FORMS, COX_OPTIONS, make_cox_inputs, select_rows

parametrize_form = pytest.mark.parametrize("form", COX_FORMS)
parametrize_options = pytest.mark.parametrize("options", COX_OPTIONS, ids="-".join)
ALL_OPTIONS = COX_OPTIONS[-1]


@parametrize_form
@parametrize_options
@pytest.mark.parametrize("ties_method", ["efron", "breslow"])
def test_loss_and_gradient_match_brute_force(any_backend, form, options, ties_method):
    shapes = [(1, 1), (2, 1), (7, 3), (19, None), (37, 5), (70, 30)]
    for seed, (row_count, distinct_time_count) in enumerate(shapes):
        inputs = make_cox_inputs(form, row_count, options, distinct_time_count, seed)
        for reduction in ["none", ["sum", "mean", "event_mean"][seed % 3]]:
            assert_matches_reference(
                any_backend.compute_cox_loss,
                brute_force.compute_cox_loss,
                **inputs,
                ties_method=ties_method,
                reduction=reduction,
            )


@parametrize_form
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("options", [(), ALL_OPTIONS], ids="-".join)
def test_each_dtype_matches_reference(native_backend, form, dtype, options):
    for row_count, distinct_time_count in [(131, None), (264, 40)]:
        assert_matches_reference(
            native_backend.compute_cox_loss,
            reference_loss,
            **make_cox_inputs(form, row_count, options, distinct_time_count, row_count, dtype),
        )


@parametrize_form
@pytest.mark.parametrize("options", [(), ("strata",), ALL_OPTIONS], ids="-".join)
@pytest.mark.parametrize(
    ("distinct_time_count", "reduction"), [(None, "mean"), (1, "sum"), (300, "none")]
)
def test_multi_thread_and_multi_block_inputs_match_reference(
    native_backend, form, options, distinct_time_count, reduction
):
    row_count = {"vector": 40_003, "square": 701, "grid": 9001}[form]
    inputs = make_cox_inputs(form, row_count, options, distinct_time_count, dtype=torch.float32)
    assert_matches_reference(
        native_backend.compute_cox_loss, reference_loss, **inputs, reduction=reduction
    )


@pytest.mark.parametrize("options", [(), ALL_OPTIONS], ids="-".join)
def test_extreme_log_hazards_match_reference_across_threads_and_blocks(native_backend, options):
    inputs = make_cox_inputs("vector", 40_003, options, 300)
    inputs["log_hz"] += inputs["time"] - 150
    assert_matches_reference(native_backend.compute_cox_loss, reference_loss, **inputs)


@parametrize_form
def test_cuda_workspace_allocation_matches_reference(native_backend, form, monkeypatch):
    if native_backend.name == "cuda_emulator":  # A thread count of 0 selects the CUDA path.
        monkeypatch.setattr(torch, "get_num_threads", lambda: 0)
    inputs = make_cox_inputs(form, 300 if form == "square" else 2500, ALL_OPTIONS)
    assert_matches_reference(native_backend.compute_cox_loss, reference_loss, **inputs)


def test_more_blocks_than_warp_lanes_matches_reference(native_backend, monkeypatch):
    monkeypatch.setenv("SURVEXT_EMULATOR_SM_COUNT", "35")
    assert_matches_reference(
        native_backend.compute_cox_loss,
        reference_loss,
        **make_cox_inputs("vector", 20_000, ("strata",), distinct_time_count=500),
    )


@parametrize_form
@pytest.mark.parametrize("descending", [False, True])
def test_presorted_rows_match_reference(native_backend, form, descending):
    inputs = make_cox_inputs(form, 300, ("start",), dtype=torch.float32)
    assert_matches_reference(
        native_backend.compute_cox_loss,
        reference_loss,
        **select_rows(inputs, inputs["time"].argsort(descending=descending)),
    )


@parametrize_form
def test_terms_are_invariant_to_row_order(any_backend, form):
    inputs, order = make_cox_inputs(form, 50, ALL_OPTIONS), torch.randperm(50)
    terms = any_backend.compute_cox_loss(**inputs, reduction="none")
    assert_close(
        any_backend.compute_cox_loss(**select_rows(inputs, order), reduction="none"), terms[order]
    )


@pytest.mark.sanitize
@parametrize_form
def test_results_are_bitwise_deterministic(native_backend, form):
    inputs = make_cox_inputs(
        form, 500 if form == "square" else 20_000, ALL_OPTIONS, 100, dtype=torch.float32
    )
    first, second = (
        compute_value_and_gradient(native_backend.compute_cox_loss, **inputs) for _ in range(2)
    )
    assert_close(first, second, rtol=0, atol=0)


@parametrize_form
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_first_and_second_derivatives_match_finite_differences(any_backend, form, reduction):
    inputs = make_cox_inputs(form, 6, ALL_OPTIONS, distinct_time_count=3, seed=4)
    inputs["strata"][1:] = 0
    log_hz = inputs.pop("log_hz").requires_grad_()

    def compute_loss(log_hz):
        return any_backend.compute_cox_loss(log_hz, **inputs, reduction=reduction)

    assert compute_loss(log_hz).abs().sum() > 0
    assert torch.autograd.gradcheck(compute_loss, log_hz)
    assert torch.autograd.gradgradcheck(compute_loss, log_hz, fast_mode=True)


def test_options_are_case_insensitive(any_backend):
    inputs = make_cox_inputs("vector", 20, distinct_time_count=4)
    uppercase_loss = any_backend.compute_cox_loss(**inputs, ties_method="Breslow", reduction="SUM")
    assert uppercase_loss == any_backend.compute_cox_loss(
        **inputs, ties_method="breslow", reduction="sum"
    )


@pytest.mark.parametrize("options", [(), ("start",)], ids="-".join)
def test_large_event_group_needs_linear_memory(options):
    inputs = make_cox_inputs("vector", 20_000, options, distinct_time_count=5, dtype=torch.float32)
    run_step = partial(compute_value_and_gradient, survext.neg_partial_log_likelihood, **inputs)
    assert measure_peak_bytes(run_step, torch.device("cpu")) < 4e6
