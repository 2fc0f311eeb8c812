"""Without `start`, a flexible grid that begins far from 0 is an invalid value."""

import pytest
import torch
from torch.testing import assert_close

import survext
from tests.support.backends import compute_value_and_gradient

AGE_GRIDS = {
    "18_to_90": torch.arange(18, 91),
    "40_to_90": torch.linspace(40, 90, 11),
    "70_to_71": torch.linspace(70, 71, 5).double(),
}
MESSAGE = r"eval_time is .* point 0, but must be near 0 when start is None.* as start"


def make_inputs(eval_time, per_row_grid=False, row_count=50):
    """Every time is after the first grid point."""
    first, last = float(eval_time[0]), float(eval_time[-1])
    return {
        "log_hz": torch.randn(row_count, len(eval_time)) - 3,
        "event": torch.rand(row_count) < 0.6,
        "time": first + (last - first + 0.1) * (0.05 + 0.95 * torch.rand(row_count)),
        "eval_time": eval_time.repeat(row_count, 1) if per_row_grid else eval_time,
    }


def assert_equals_explicit_zero_start(loss, inputs):
    assert_close(
        loss(**inputs, checks=True), loss(**inputs, start=torch.zeros_like(inputs["time"]))
    )


@pytest.mark.parametrize("per_row_grid", [False, True])
@pytest.mark.parametrize("eval_time", AGE_GRIDS.values(), ids=AGE_GRIDS)
def test_age_grid_without_start_is_invalid(any_backend, eval_time, per_row_grid):
    loss, inputs = any_backend.compute_flexible_loss, make_inputs(eval_time, per_row_grid)
    with pytest.raises(ValueError, match=MESSAGE):
        loss(**inputs, checks=True)
    value, gradient = compute_value_and_gradient(loss, **inputs, checks=False)
    assert value.isnan()
    assert gradient.isnan().all()
    assert loss(**inputs, start=torch.zeros(50), checks=True).isfinite()


@pytest.mark.parametrize(
    "points",
    [[1, 2, 3], [2, 3, 4], [30], [*range(5, 56)]],
    ids=["one_spacing", "two_spacings", "one_point", "a_tenth_of_the_span"],
)
def test_grid_that_begins_near_zero_is_valid(any_backend, points):
    inputs = make_inputs(torch.tensor(points))
    assert_equals_explicit_zero_start(any_backend.compute_flexible_loss, inputs)


@pytest.mark.parametrize("points", [[2.01, 3.01, 4.01], [*range(6, 57)]], ids=["spacing", "span"])
def test_grid_just_past_both_thresholds_is_invalid(any_backend, points):
    with pytest.raises(ValueError, match=MESSAGE):
        any_backend.compute_flexible_loss(**make_inputs(torch.tensor(points)), checks=True)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
def test_grid_of_the_batch_times_is_valid(any_backend, dtype):
    time = torch.tensor([70.1, 70.2, 70.7], dtype=torch.float64)  # float32 rounds 70.1 down.
    inputs = {"log_hz": torch.zeros(3, 3), "event": torch.ones(3), "time": time}
    inputs["eval_time"] = time.to(dtype)
    assert_equals_explicit_zero_start(any_backend.compute_flexible_loss, inputs)


def test_one_row_that_ends_before_the_grid_makes_it_valid(any_backend):
    inputs = make_inputs(AGE_GRIDS["40_to_90"])
    inputs["time"][17] = 12
    assert_equals_explicit_zero_start(any_backend.compute_flexible_loss, inputs)


def test_one_per_row_grid_near_zero_makes_the_call_valid(any_backend):
    inputs = make_inputs(AGE_GRIDS["40_to_90"], per_row_grid=True)
    inputs["eval_time"][17] -= 40
    assert_equals_explicit_zero_start(any_backend.compute_flexible_loss, inputs)


@pytest.mark.parametrize("per_row_grid", [False, True])
def test_padding_does_not_hide_a_late_grid(any_backend, per_row_grid):
    inputs = make_inputs(AGE_GRIDS["40_to_90"], per_row_grid) | {"weight": torch.ones(50)}
    inputs["time"][:2], inputs["event"][:2], inputs["weight"][0] = 0, False, 0
    with pytest.raises(ValueError, match=MESSAGE):
        any_backend.compute_flexible_loss(**inputs, checks=True)


@pytest.mark.parametrize("row_count", [0, 4])
def test_batch_without_active_rows_is_valid(any_backend, row_count):
    inputs = make_inputs(AGE_GRIDS["40_to_90"], row_count=row_count)
    loss = any_backend.compute_flexible_loss(**inputs, weight=torch.zeros(row_count), checks=True)
    assert loss == 0


def test_late_grid_is_invalid_when_compiled():
    inputs = make_inputs(AGE_GRIDS["18_to_90"])
    compiled = torch.compile(survext.neg_log_likelihood, backend="aot_eager", fullgraph=True)
    torch.compiler.reset()
    assert compiled(**inputs, checks=False).isnan()
    with pytest.raises(ValueError, match=MESSAGE):
        compiled(**inputs, checks=True)
