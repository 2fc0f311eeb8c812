"""Survival curves from a hazard on a grid."""

import pytest
import torch
from torch.testing import assert_close

from survext import neg_log_likelihood, survival_function
from survext.loss.survival import path_survival
from tests.support.input_factories import make_flexible_inputs
from tests.support.r_oracle import to_float64

GRID = torch.tensor([0.0, 1, 2, 3])


def make_curve_inputs(row_count, point_count, per_row_grid, given):
    inputs = make_flexible_inputs(row_count, point_count, ["start"], per_row_grid)
    grid = inputs["eval_time"]
    times = torch.cat([to_float64([3, 0, 9, 3, 0.01]), grid.flatten()[:point_count]])
    conditioning_time = {"none": None, "one": to_float64(2.5), "each": inputs["start"]}[given]
    return {
        "new_log_hz": inputs["log_hz"],
        "new_time": times,
        "eval_time": grid,
        "given": conditioning_time,
    }


@pytest.mark.parametrize("given", ["none", "one", "each"])
@pytest.mark.parametrize("per_row_grid", [False, True])
@pytest.mark.parametrize(
    ("row_count", "point_count"), [(9, 1), (9, 2), (1, 7), (0, 3), (12_001, 12)]
)
def test_curve_equals_the_likelihood_of_censoring(
    device, row_count, point_count, per_row_grid, given
):
    log_hz, times, grid, conditioning_time = make_curve_inputs(
        row_count, point_count, per_row_grid, given
    ).values()
    curves = survival_function(log_hz.to(device), times, grid, given=conditioning_time).cpu()
    assert curves.shape == (row_count, len(times))
    for t, curve in zip(times, curves.T, strict=True):
        start = (0 * t if conditioning_time is None else conditioning_time.minimum(t)).expand(
            row_count
        )
        loss = neg_log_likelihood(
            log_hz, torch.zeros(row_count), t.expand(row_count), grid, "none", start=start
        )
        assert_close(curve, (-loss).exp(), rtol=1e-12, atol=0)


@pytest.mark.parametrize("given", ["none", "each"])
@pytest.mark.parametrize("per_row_grid", [False, True])
def test_gradients_match_finite_differences(per_row_grid, given):
    inputs = make_curve_inputs(4, 5, per_row_grid, given)
    log_hz = inputs.pop("new_log_hz").requires_grad_()
    assert torch.autograd.gradcheck(lambda x: survival_function(x, **inputs), log_hz)


@pytest.mark.parametrize("checks", [True, False])
def test_unused_and_infinite_columns_give_finite_gradients(checks):
    nan, inf = torch.nan, torch.inf
    log_hz = torch.tensor(
        [[nan, 0, 0, nan], [nan, -inf, 0, inf], [0, 900, 0, 0]], requires_grad=True
    )
    curves = survival_function(log_hz, [0.5, 1, 2], GRID, checks, given=1)
    assert_close(curves, torch.tensor([[0, 0, -1], [0, 0, -0.5], [0, 0, -inf]]).exp())
    (gradient,) = torch.autograd.grad(curves.sum(), log_hz)
    assert gradient.isfinite().all() and not gradient[:, [0, 3]].any()


def test_integer_nanoseconds_are_exact():
    origin = 1_700_000_000 * 10**9
    curve = survival_function(
        torch.zeros(1, 4).half(),
        origin + torch.tensor([2, 5]),
        origin + GRID.long(),
        given=origin + 1,
    )
    assert_close(curve, torch.tensor([[-1.0, -4]]).exp())


@pytest.mark.parametrize(
    ("first", "last", "point_count"), [(18, 90, 73), (40, 90, 11), (70, 71, 2)]
)
def test_age_grid_requires_given(first, last, point_count):
    log_hz, grid = torch.full((1, point_count), -4.0), torch.linspace(first, last, point_count)
    with pytest.raises(ValueError, match=f"eval_time is {first}.* entry time as given"):
        survival_function(log_hz, [71], grid)
    assert survival_function(log_hz, [71], grid, checks=False).isnan().all()
    for given in (0, 70):
        expected = (-(71 - given) * log_hz[:, :1].exp()).exp()
        assert_close(survival_function(log_hz, [71], grid, given=given), expected)


@pytest.mark.parametrize("grid", [[1, 2, 3], [5, 6, 9], [70]])
def test_grid_near_zero_or_uneven_needs_no_given(grid):
    curve = survival_function(torch.zeros(1, len(grid)), [2], torch.tensor(grid))
    assert_close(curve, torch.tensor([[-2.0]]).exp())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"new_time": [1, -1]}, "new_time is -1 in point 1"),
        ({"eval_time": GRID.flip(0)}, "strictly increasing"),
        ({"given": torch.nan}, "given is nan"),
        (
            {"new_log_hz": torch.tensor([[0, torch.nan, 0, 0]])},
            "new_log_hz is NaN in row 0, column 1",
        ),
    ],
)
def test_invalid_values_raise_or_give_nan(overrides, message):
    inputs = {"new_log_hz": torch.zeros(1, 4), "new_time": [1, 2], "eval_time": GRID, **overrides}
    with pytest.raises(ValueError, match=message):
        survival_function(**inputs)
    assert survival_function(**inputs, checks=False).isnan().all()


def test_compiled_curve_matches_eager():
    inputs = make_curve_inputs(9, 6, per_row_grid=True, given="each")
    compiled = torch.compile(survival_function, fullgraph=True, backend="aot_eager")
    assert_close(compiled(**inputs), survival_function(**inputs))
    assert compiled(torch.zeros(1, 4), torch.tensor([61]), GRID + 60).isnan().all()


@pytest.mark.parametrize("on_grid", [False, True])
@pytest.mark.parametrize("given", [None, 2.5])
@pytest.mark.parametrize("point_count", [12, 150])  # A matrix product, and a cumulative sum.
def test_float32_matches_float64_and_never_increases(device, point_count, given, on_grid):
    grid = torch.linspace(0, 10, point_count)
    times = grid if on_grid else torch.rand(point_count).sort().values * 11
    log_hz = torch.randn(1000, point_count) - 2
    log_hz = log_hz.masked_fill(torch.rand_like(log_hz) < 0.5, -torch.inf).to(device)
    curves = survival_function(log_hz, times, grid, given=given)
    expected = survival_function(log_hz.double(), times, grid, given=given)
    assert_close(curves.double(), expected, rtol=0, atol=2e-7)
    assert (curves.diff() <= 0).all()


def make_path_inputs(subject_count, point_count, per_row_grid):
    """Shuffled rows with late entry, gaps and empty rows. Also returns which rows are last."""
    row_count = 3 * subject_count
    inputs = make_flexible_inputs(row_count, point_count, per_row_grid=per_row_grid)
    boundaries = (torch.randint(19, (subject_count, 6)).sort().values / 2).double()
    boundaries[:, 4:] += 0.5  # The last row is unambiguous.
    boundaries[::2, 2] = boundaries[::2, 1]
    order = torch.randperm(row_count)
    return {
        "log_hz": inputs["log_hz"] - 1,
        "id": order // 3,
        "start": boundaries[:, ::2].flatten()[order],
        "stop": boundaries[:, 1::2].flatten()[order],
        "new_time": to_float64([3, 0, 12, 3, 0.01, 7.5, 5.2]),
        "eval_time": inputs["eval_time"],
    }, order % 3 == 2


@pytest.mark.parametrize("per_row_grid", [False, True])
@pytest.mark.parametrize(("subject_count", "point_count"), [(9, 1), (1, 7), (0, 3), (4001, 12)])
def test_path_equals_the_likelihood_of_its_censored_rows(
    device, subject_count, point_count, per_row_grid
):
    inputs, is_last = make_path_inputs(subject_count, point_count, per_row_grid)
    log_hz, id, start, stop, new_time, grid = inputs.values()
    curves = path_survival(log_hz.to(device), id, start, stop, new_time, grid).cpu()
    assert curves.shape == (subject_count, len(new_time))
    for t, curve in zip(new_time, curves.T, strict=True):
        end = torch.where(is_last, t, stop.minimum(t)).maximum(start)
        by_row = neg_log_likelihood(log_hz, 0 * end, end, grid, "none", start=start)
        expected = (-by_row.new_zeros(subject_count).index_add(0, id, by_row)).exp()
        assert_close(curve, expected, rtol=1e-12, atol=0)


@pytest.mark.parametrize("per_row_grid", [False, True])
def test_path_gradients_match_finite_differences(per_row_grid):
    inputs = make_path_inputs(3, 4, per_row_grid)[0]
    log_hz = inputs.pop("log_hz").requires_grad_()
    assert torch.autograd.gradcheck(lambda x: path_survival(x, **inputs), log_hz)


@pytest.mark.parametrize(("stop", "start"), [(0.9, 0.9), (0.1 + 0.8 + 1e-16, 0.9)])
def test_path_does_not_depend_on_later_visits(stop, start):
    log_hz = torch.tensor([[0.0, 0], [2, 2]])
    curve = path_survival(log_hz, ["a", "a"], [0, start], [stop, 1], [0.5, 1], GRID[:2])
    assert_close(curve, torch.tensor([[0.606531, 0.194194]]))


def test_path_ignores_nan_only_in_unused_columns():
    nan = torch.nan
    log_hz = torch.tensor([[nan, 0, 0, nan], [0, 0, nan, nan]], requires_grad=True)
    rows = {"id": [1, 1], "start": [1, 0], "stop": [2, 1], "eval_time": GRID}
    curve = path_survival(log_hz, new_time=[0.5, 2], **rows)
    assert_close(curve, torch.tensor([[-0.5, -2]]).exp())
    assert torch.autograd.grad(curve.sum(), log_hz)[0].isfinite().all()
    with pytest.raises(ValueError, match="log_hz is NaN in row 0, column 3"):
        path_survival(log_hz, new_time=[2.5], **rows)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"start": [0, 1]}, "rows 0 and 1 of id 'a' overlap"),
        ({"start": [-torch.inf, 2]}, "start is -inf in row 0"),
        ({"new_time": [1, -1]}, "new_time is -1 in point 1"),
        ({"eval_time": GRID.flip(0)}, "strictly increasing"),
        ({"log_hz": torch.zeros(1, 4)}, "log_hz must have 2 rows"),
    ],
)
def test_invalid_paths_are_rejected(overrides, message):
    inputs = {"log_hz": torch.zeros(2, 4), "id": ["a", "a"], "start": [0, 2], "stop": [2, 3]}
    with pytest.raises(ValueError, match=message):
        path_survival(**{**inputs, "new_time": [1], "eval_time": GRID, **overrides})
