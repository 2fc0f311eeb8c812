"""The flexible likelihood, against known values, the brute-force definition and the reference."""

import math

import pytest
import torch
from torch import inf, nan, tensor
from torch.testing import assert_close

from survext.reference import neg_log_likelihood as reference_loss
from tests.support import brute_force
from tests.support.backends import DTYPES, assert_matches_reference, compute_value_and_gradient
from tests.support.input_factories import FLEXIBLE_OPTIONS, make_flexible_inputs, select_rows

parametrize_grid = pytest.mark.parametrize("per_row_grid", [False, True], ids=["shared", "per_row"])
ALL_OPTIONS = FLEXIBLE_OPTIONS[-1]


def run_small_case(any_backend, log_hz, eval_time, event, time, reduction="sum", **arguments):
    log_hz = log_hz.clone().requires_grad_()
    arguments = dict(arguments, eval_time=eval_time, event=event, time=time)
    loss = any_backend.compute_flexible_loss(
        log_hz, reduction=reduction, **{name: tensor(values) for name, values in arguments.items()}
    )
    loss.backward()
    return loss.item(), log_hz.grad


@pytest.mark.parametrize(
    ("log_hz", "eval_time", "event", "time", "expected"),
    [
        (0, [0, 1, 2], [0, 0], [1, 2], 3),
        (0, [0, 1, 2], [1, 1], [0.9, 1.9], 2.8),
        (0, [1, 2, 3], [1, 1], [2, 3], 5),
        (25, [0, 1], [1, 1], [1, 1], 2 * math.exp(25) - 50),
        (-200, [0, 1], [1, 1], [0.5, 1], 400),
        (2, [0, 1], [1, 0], [0, 0], -2),
        (0, [5], [1, 0], [2, 7], 9),
    ],
)
def test_loss_matches_closed_form(any_backend, log_hz, eval_time, event, time, expected):
    log_hz_matrix = torch.full((2, len(eval_time)), float(log_hz))
    loss, gradient = run_small_case(any_backend, log_hz_matrix, eval_time, event, time)
    assert loss == pytest.approx(expected, rel=1e-6)
    exposure = math.exp(log_hz) * sum(time)
    assert gradient.sum().item() == pytest.approx(exposure - sum(event), rel=1e-6, abs=1e-6)


@parametrize_grid
@pytest.mark.parametrize("options", FLEXIBLE_OPTIONS, ids="-".join)
@pytest.mark.parametrize("point_count", [1, 2, 3, 5, 18, 67])
def test_loss_and_gradient_match_brute_force(any_backend, per_row_grid, options, point_count):
    for seed, (row_count, reduction) in enumerate([(35, "none"), (33, "mean"), (1, "sum")]):
        inputs = make_flexible_inputs(row_count, point_count, options, per_row_grid, seed)
        assert_matches_reference(
            any_backend.compute_flexible_loss,
            brute_force.compute_flexible_loss,
            **inputs,
            reduction=reduction,
        )


@parametrize_grid
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("row_count", "point_count"), [(2051, 7), (515, 128), (301, 149), (5, 5000)]
)
def test_each_dtype_and_shape_matches_reference(
    native_backend, per_row_grid, dtype, row_count, point_count
):
    for seed, options in enumerate([(), ALL_OPTIONS]):
        inputs = make_flexible_inputs(row_count, point_count, options, per_row_grid, seed, dtype)
        assert_matches_reference(native_backend.compute_flexible_loss, reference_loss, **inputs)


@parametrize_grid
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int32, torch.int64], ids=str)
def test_each_grid_dtype_matches_brute_force(any_backend, per_row_grid, dtype):
    inputs = make_flexible_inputs(40, 6, ALL_OPTIONS, dtype=torch.float32)
    grid = tensor([0, 1, 2, 4, 7, 8]) + torch.randint(2, (40, 1) if per_row_grid else (1,))
    assert_matches_reference(
        any_backend.compute_flexible_loss,
        brute_force.compute_flexible_loss,
        **{**inputs, "eval_time": grid.to(dtype)},
    )


@parametrize_grid
def test_constant_hazard_gives_exponential_likelihood(any_backend, per_row_grid):
    inputs = make_flexible_inputs(50, 9, ("start",), per_row_grid)
    rate = torch.rand(50).double() + 0.1
    inputs["log_hz"] = rate.log()[:, None].expand(-1, 9)
    expected = rate * (inputs["time"] - inputs["start"]) - inputs["event"] * rate.log()
    assert_close(
        any_backend.compute_flexible_loss(**inputs, reduction="none"),
        expected,
        rtol=1e-13,
        atol=1e-13,
    )


def test_grid_scaled_to_each_follow_up_matches_brute_force(any_backend):
    inputs = make_flexible_inputs(40, 12, dtype=torch.float32)
    inputs["time"] = inputs["time"].float()
    inputs["time"][0], inputs["event"][0] = 0, False  # This row's constant grid is ignored.
    inputs["eval_time"] = inputs["time"][:, None] * torch.linspace(0, 1, 12)
    assert_matches_reference(
        any_backend.compute_flexible_loss, brute_force.compute_flexible_loss, **inputs
    )


def test_nanosecond_times_stay_distinct(any_backend):
    origin = 1_700_000_000 * 10**9
    inputs = make_flexible_inputs(30, 5)
    inputs["start"] = origin + torch.randint(-3, 20, (30,))
    inputs["time"] = inputs["start"] + torch.randint(1, 15, (30,))
    inputs["eval_time"] = origin + tensor([0, 3, 7, 8, 21])
    assert_matches_reference(
        any_backend.compute_flexible_loss,
        brute_force.compute_flexible_loss,
        **inputs,
        reduction="none",
    )


def test_nanosecond_times_after_floating_point_grid_stay_exact(any_backend):
    origin = 1_700_000_000 * 10**9
    assert (
        run_small_case(
            any_backend, torch.zeros(1, 2), [0.0, 1], [0], [origin + 100], start=[origin + 1]
        )[0]
        == 99
    )


def test_negative_infinity_is_zero_hazard(any_backend):
    log_hz = tensor([[-inf, 0.0, 0.0]])
    loss, gradient = run_small_case(any_backend, log_hz, [0, 1, 2], [1], [0.5])
    assert loss == pytest.approx(0.125 + math.log(2))
    assert_close(gradient, tensor([[0, 0.125 - 1, 0]]))
    assert run_small_case(any_backend, log_hz, [0, 1, 2], [1], [2])[0] == pytest.approx(1.5)
    assert run_small_case(any_backend, log_hz, [0, 1, 2], [1], [0])[0] == inf


@pytest.mark.parametrize("column", range(4))
@pytest.mark.parametrize("event", [0, 1])
def test_infinite_hazard_gives_non_finite_loss(any_backend, column, event):
    log_hz = torch.zeros(1, 4).index_fill(1, tensor(column), inf)
    assert not math.isfinite(run_small_case(any_backend, log_hz, [0, 1, 2, 3], [event], [2.5])[0])


@parametrize_grid
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("invalid_value", [nan, inf])
def test_unused_columns_are_ignored(any_backend, per_row_grid, dtype, invalid_value):
    inputs = make_flexible_inputs(40, 21, ALL_OPTIONS, per_row_grid, dtype=dtype)
    expected = compute_value_and_gradient(any_backend.compute_flexible_loss, **inputs)
    float64_inputs = {**inputs, "log_hz": inputs["log_hz"].double()}
    is_unused = (
        compute_value_and_gradient(brute_force.compute_flexible_loss, **float64_inputs)[1] == 0
    )
    assert 0.2 < is_unused.float().mean() < 0.9
    inputs["log_hz"][is_unused] = invalid_value
    actual = compute_value_and_gradient(any_backend.compute_flexible_loss, **inputs, checks=True)
    assert_close(actual, expected, rtol=0, atol=0)
    assert not actual[1][is_unused].any()


def test_zero_weight_rows_are_masked(any_backend):
    inputs = make_flexible_inputs(60, 6, ALL_OPTIONS, per_row_grid=True)
    is_masked = inputs["weight"] == 0
    expected = compute_value_and_gradient(
        any_backend.compute_flexible_loss, **select_rows(inputs, ~is_masked)
    )
    for name in ("log_hz", "event", "time", "start", "eval_time"):
        inputs[name] = inputs[name].double()
        inputs[name][is_masked] = nan
    loss, gradient = compute_value_and_gradient(
        any_backend.compute_flexible_loss, **inputs, checks=True
    )
    assert is_masked.any()
    assert_close((loss, gradient[~is_masked]), expected)
    assert not gradient[is_masked].any()


@parametrize_grid
@pytest.mark.parametrize("reduction", ["sum", "mean", "none"])
def test_empty_batch_has_zero_loss(any_backend, per_row_grid, reduction):
    inputs = make_flexible_inputs(0, 3, (), per_row_grid)
    loss, gradient = compute_value_and_gradient(
        any_backend.compute_flexible_loss, **inputs, reduction=reduction
    )
    assert loss.tolist() == ([] if reduction == "none" else 0)
    assert gradient.shape == (0, 3)


@pytest.mark.sanitize
def test_results_are_bitwise_deterministic(native_backend):
    inputs = make_flexible_inputs(3000, 30, ALL_OPTIONS, dtype=torch.float32)
    first, second = (
        compute_value_and_gradient(native_backend.compute_flexible_loss, **inputs) for _ in range(2)
    )
    assert_close(first, second, rtol=0, atol=0)


@parametrize_grid
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_first_and_second_derivatives_match_finite_differences(
    any_backend, per_row_grid, reduction
):
    inputs = make_flexible_inputs(5, 6, ALL_OPTIONS, per_row_grid)
    log_hz = inputs.pop("log_hz").requires_grad_()

    def compute_loss(log_hz):
        return any_backend.compute_flexible_loss(log_hz, **inputs, reduction=reduction)

    assert torch.autograd.gradcheck(compute_loss, log_hz)
    assert torch.autograd.gradgradcheck(compute_loss, log_hz, fast_mode=True)
