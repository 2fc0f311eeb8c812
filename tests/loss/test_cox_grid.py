"""Behavior specific to the grid form of the Cox loss. The other Cox tests cover it too."""

from functools import partial

import pytest
import torch
from torch import tensor
from torch.testing import assert_close

import survext
from bench.measure import measure_peak_bytes
from survext.reference import neg_partial_log_likelihood as reference_loss
from tests.support import brute_force
from tests.support.backends import assert_matches_reference, compute_value_and_gradient
from tests.support.input_factories import COX_OPTIONS, make_cox_inputs


def find_active_column(any_backend, time, eval_time):
    log_hz = torch.zeros(2, len(eval_time))
    inputs = {"event": tensor([1, 0]), "time": time.expand(2), "eval_time": eval_time}
    return (
        compute_value_and_gradient(any_backend.compute_cox_loss, log_hz, **inputs)[1][0]
        .nonzero()
        .item()
    )


@pytest.mark.parametrize(("time", "column"), [(0, 0), (1, 0), (1.9, 0), (2, 1), (4, 2), (99, 2)])
def test_active_column_is_last_grid_point_not_after_time(any_backend, time, column):
    assert find_active_column(any_backend, tensor(time), tensor([1, 2, 4])) == column


@pytest.mark.parametrize("narrow_dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("grid_time", [0.1, 0.7])  # One rounds up and the other down.
def test_times_are_compared_in_the_narrower_dtype(any_backend, narrow_dtype, grid_time):
    time, grid = (
        tensor(grid_time, dtype=torch.float64),
        tensor([0, grid_time, 2], dtype=torch.float64),
    )
    assert find_active_column(any_backend, time.to(narrow_dtype), grid) == 1
    assert find_active_column(any_backend, time, grid.to(narrow_dtype)) == 1
    assert find_active_column(any_backend, time - 1e-12, grid) == 0


def test_negative_grid_and_start_match_brute_force(any_backend):
    inputs = make_cox_inputs("grid", 60, COX_OPTIONS[-1], distinct_time_count=8)
    inputs["time"] -= 1
    inputs["start"] -= torch.randint(1, 4, (60,))
    inputs["eval_time"] = torch.arange(19) - 9
    assert_matches_reference(
        any_backend.compute_cox_loss, brute_force.compute_cox_loss, **inputs, reduction="none"
    )


def test_grid_form_matches_square_form_of_active_columns(any_backend):
    inputs = make_cox_inputs("grid", 80, COX_OPTIONS[-1], distinct_time_count=25)
    grid_terms = any_backend.compute_cox_loss(**inputs, reduction="none")
    column = (
        torch.searchsorted(inputs.pop("eval_time"), inputs["time"], right=True) - 1
    ).clamp_min(0)
    inputs["log_hz"] = inputs["log_hz"][:, column]
    assert_close(any_backend.compute_cox_loss(**inputs, reduction="none"), grid_terms)


@pytest.mark.sanitize
@pytest.mark.parametrize("options", [(), ("start", "weight")], ids="-".join)
@pytest.mark.parametrize("stratum_count", [1, 2, 40, 1500])
@pytest.mark.parametrize("column_count", [1, 3, 32, 150])
def test_strata_of_any_size_match_reference(native_backend, options, stratum_count, column_count):
    inputs = make_cox_inputs("grid", 2500, options, dtype=torch.float32, column_count=column_count)
    inputs["strata"] = torch.randint(stratum_count, (2500,))
    assert_matches_reference(native_backend.compute_cox_loss, reference_loss, **inputs)


def test_more_columns_than_rows_match_reference(native_backend):
    assert_matches_reference(
        native_backend.compute_cox_loss,
        reference_loss,
        **make_cox_inputs("grid", 9, ("start",), column_count=5003),
    )


def test_memory_does_not_grow_with_strata_or_events():
    inputs = make_cox_inputs("grid", 20_000, ("start",), dtype=torch.float32, column_count=400)
    inputs["strata"] = torch.arange(20_000) // 2
    run_step = partial(compute_value_and_gradient, survext.neg_partial_log_likelihood, **inputs)
    assert measure_peak_bytes(run_step, torch.device("cpu")) < 1.15 * inputs["log_hz"].nbytes
