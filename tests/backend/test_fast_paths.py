"""Each CPU fast path is selected where expected, and agrees with the general algorithm."""

import functools
import itertools

import pytest
import torch
from torch.testing import assert_close

import survext
from survext._backend import launch
from survext._common.outcomes import Outcomes
from survext._core import FastPath
from survext.ops import cox
from tests.support.backends import DTYPES, compute_value_and_gradient
from tests.support.input_factories import COX_FORMS, COX_OPTIONS, make_cox_inputs

VECTOR_PATHS = [
    FastPath.plain_values,
    FastPath.static_dtypes,
    FastPath.group_table,
    FastPath.untied_events,
]
BUILDER_PATHS = [FastPath.counting_sort, FastPath.static_outcome_dtypes]
ROW_COUNT = 3001

parametrize_options = pytest.mark.parametrize("options", COX_OPTIONS, ids="-".join)


@pytest.fixture
def disable_paths(instruction_set):
    """Returns a function that sets the disabled fast paths of the backend under test."""
    backend = launch.cpu_backend

    def disable(paths):
        backend.disabled_fast_paths = to_mask(paths)

    yield disable
    disable([])


def to_mask(paths):
    return sum(map(int, paths))


def list_subsets(paths):
    sizes = range(len(paths) + 1)
    return [subset for size in sizes for subset in itertools.combinations(paths, size)]


def make_inputs(cohort, options=(), form="vector", dtype=torch.float64):
    """`cohort` is "continuous", "days" (few tied times) or "rare_events" (few untied events)."""
    row_count = 201 if form == "square" else ROW_COUNT
    inputs = make_cox_inputs(form, row_count, options, 6 if cohort == "days" else None, dtype=dtype)
    if cohort == "days":
        inputs.update({name: inputs[name].long() for name in ("time", "start") if name in inputs})
    if cohort == "rare_events":
        inputs["event"] &= torch.rand(row_count) < 0.01
    return inputs


def get_selected_paths(log_hz, eval_time=None, **labels):
    """Returns LossHeader::fast_paths, the third int64 of a forward pass's state."""
    inputs = cox.pack_inputs(log_hz, eval_time, Outcomes(**labels), efron=True, reduction="sum")
    _, state = cox.native_loss.run_forward(launch.cpu_backend, inputs, checks=True)
    return int(state[2])


def compute_results(inputs, **options):
    loss = functools.partial(survext.neg_partial_log_likelihood, **options)
    return compute_value_and_gradient(loss, **inputs)


@pytest.mark.parametrize(
    ("cohort", "options", "expected"),
    [
        ("continuous", (), ["plain_values", "static_dtypes", "untied_events"]),
        ("continuous", ("weight",), ["plain_values", "untied_events"]),
        ("days", (), ["plain_values", "static_dtypes", "group_table"]),
        ("days", ("start", "weight"), ["plain_values", "group_table"]),
        ("rare_events", (), ["plain_values", "static_dtypes", "group_table", "untied_events"]),
    ],
)
def test_expected_paths_are_selected_unless_disabled(disable_paths, cohort, options, expected):
    inputs = make_inputs(cohort, options)
    expected_mask = to_mask(getattr(FastPath, name) for name in expected)
    assert get_selected_paths(**inputs) == expected_mask
    for path in VECTOR_PATHS[1:]:
        disable_paths([path])
        assert get_selected_paths(**inputs) == expected_mask & ~int(path)
    disable_paths([FastPath.plain_values, FastPath.untied_events])
    assert get_selected_paths(**inputs) == 0


def test_large_log_hazard_selects_the_general_algorithm(instruction_set):
    inputs = make_inputs("days")
    inputs["log_hz"][inputs["time"].argmax()] = 65
    assert get_selected_paths(**inputs) == 0


@parametrize_options
@pytest.mark.parametrize("cohort", ["continuous", "days", "rare_events"])
def test_every_vector_algorithm_matches_the_general_one(disable_paths, cohort, options):
    inputs = make_inputs(cohort, options)
    for ties_method, reduction in [("efron", "none"), ("breslow", "mean")]:
        disable_paths(VECTOR_PATHS)
        expected = compute_results(inputs, ties_method=ties_method, reduction=reduction)
        for paths in list_subsets(VECTOR_PATHS):
            disable_paths(paths)
            actual = compute_results(inputs, ties_method=ties_method, reduction=reduction)
            assert_close(actual, expected, rtol=1e-11, atol=1e-13)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("cohort", ["continuous", "days"])
def test_static_dtypes_match_the_dynamic_loop(disable_paths, cohort, dtype):
    inputs = make_inputs(cohort, dtype=dtype)
    actual = compute_results(inputs, reduction="none")
    disable_paths([FastPath.static_dtypes])
    assert_close(actual, compute_results(inputs, reduction="none"))


@parametrize_options
@pytest.mark.parametrize("form", COX_FORMS[1:])
def test_untied_path_of_the_matrix_forms_matches_the_general_one(disable_paths, form, options):
    inputs = make_inputs("continuous", options, form)
    assert get_selected_paths(**inputs) == int(FastPath.untied_events)
    actual = compute_results(inputs)
    disable_paths([FastPath.untied_events])
    assert get_selected_paths(**inputs) == 0
    assert_close(actual, compute_results(inputs), rtol=1e-11, atol=1e-13)


@parametrize_options
@pytest.mark.parametrize("time_dtype", [torch.float32, torch.float64, torch.int64], ids=str)
def test_every_risk_set_builder_gives_the_same_bits(disable_paths, time_dtype, options):
    inputs = make_inputs("days", options)
    inputs.update(
        {name: inputs[name].to(time_dtype) for name in ("time", "start") if name in inputs}
    )
    disable_paths([*BUILDER_PATHS, FastPath.group_table])  # The table ignores the sorted order.
    expected = compute_results(inputs, reduction="none")
    for paths in list_subsets(BUILDER_PATHS):
        disable_paths([*paths, FastPath.group_table])
        assert_close(compute_results(inputs, reduction="none"), expected, rtol=0, atol=0)


def make_short_columns(row_count, column_count, options, dtype=torch.float32):
    shape = (row_count, column_count)
    time_shape = shape[:1] if "shared_time" in options else shape
    inputs = {
        "log_hz": (3 * torch.randn(shape)).to(dtype),
        "event": torch.rand(shape) < torch.rand(column_count) * 1.2 - 0.1,
        "time": torch.randint(7, time_shape) if "ties" in options else torch.rand(time_shape),
    }
    if "weight" in options:
        inputs["weight"] = torch.rand(shape) * (torch.rand(shape) < 0.8)
        inputs["log_hz"][inputs["weight"] == 0] = torch.nan
    return inputs


@pytest.mark.parametrize("options", list_subsets(["ties", "weight", "shared_time"]), ids="-".join)
@pytest.mark.parametrize("shape", [(1, 8), (3, 9), (50, 37), (127, 200), (160, 17)], ids=str)
def test_short_columns_match_the_general_algorithm(disable_paths, shape, options):
    for dtype, ties_method, reduction in [
        (torch.float32, "efron", "mean"),
        (torch.float32, "breslow", "event_mean"),
        (torch.bfloat16, "efron", "sum"),
    ]:
        inputs = make_short_columns(*shape, options, dtype)
        disable_paths([FastPath.short_columns])
        expected = compute_results(inputs, ties_method=ties_method, reduction=reduction)
        disable_paths([])
        actual = compute_results(inputs, ties_method=ties_method, reduction=reduction)
        assert_close(actual, expected)
        if shape == (50, 37) and dtype == torch.float32:  # The rounding shows which path ran.
            assert not torch.equal(actual[1], expected[1])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("log_hz", value) for value in (torch.nan, -torch.inf, 100)],
        *[("time", value) for value in (-1, torch.inf, torch.nan, 1 + 1e-12)],
        *[("weight", value) for value in (-1, 1e-15, torch.nan)],
        ("event", 2),
    ],
)
def test_short_columns_leave_unusual_values_to_the_general_algorithm(disable_paths, name, value):
    inputs = make_short_columns(20, 19, ("ties",)) | {"weight": torch.ones(20, 19)}
    inputs.update(event=inputs["event"].long(), time=inputs["time"].double())
    inputs[name][7, 11] = value
    actual = compute_results(inputs, checks=False)
    disable_paths([FastPath.short_columns])
    assert_close(actual, compute_results(inputs, checks=False), rtol=0, atol=0, equal_nan=True)
