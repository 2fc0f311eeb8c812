"""The fused kernel of the flexible, piecewise and discrete curves, against their plain formulas."""

import pytest
import torch
from torch import inf, nan, tensor
from torch.autograd import forward_ad
from torch.testing import assert_close

from survext import _core
from survext.curves import discrete, flexible, piecewise

FUNCTIONS = {"flexible": flexible.survival_function, "piecewise": piecewise.survival_function}
parametrize_model = pytest.mark.parametrize("model", list(FUNCTIONS))


@pytest.fixture
def run_kernel(native_backend, monkeypatch):
    """Returns a function that calls a curve function on the backend, without its plain formula."""

    def run(function, log_hz, *args, **options):
        with monkeypatch.context() as patch:
            for module in (discrete, flexible, piecewise):
                patch.setattr(module, "compute_survival", None)
            return function(log_hz.to(native_backend.device), *args, **options).cpu()

    return run


def assert_matches_formula(run_kernel, function, log_hz, *args, **options):
    actual = run_kernel(function, log_hz, *args, **options)
    expected = function(log_hz.double().clone().requires_grad_(), *args, **options).detach()
    is_double = log_hz.dtype == torch.float64
    assert actual.dtype == (torch.float64 if is_double else torch.float32)
    assert actual.is_contiguous()
    tolerances = {"rtol": 1e-12, "atol": 0} if is_double else {"rtol": 0, "atol": 2e-7}
    assert_close(actual.double(), expected, equal_nan=True, **tolerances)
    return actual


def make_grid(model, column_count, *row_count):
    """Even integers from 2 on, so that odd times lie inside the cells."""
    return 2 * torch.randint(1, 3, (*row_count, column_count - (model == "piecewise"))).cumsum(-1)


def make_log_hz(shape, dtype=torch.float32):
    return (torch.randn(shape, dtype=torch.float64) - tensor(3.0 * shape[1]).log()).to(dtype)


@pytest.mark.sanitize
@pytest.mark.parametrize("model", ["flexible", "piecewise", "per_row_grids"])
@pytest.mark.parametrize("is_relative", [False, True], ids=["absolute", "relative"])
@pytest.mark.parametrize("given_count", ["one", "each"])
@pytest.mark.parametrize(
    ("row_count", "column_count", "time_count", "dtype", "time_dtype"),
    [
        (1, 1, 1, torch.float64, torch.float64),
        (33, 2, 3, torch.float32, torch.int64),
        (290, 3, 2, torch.float16, torch.float32),
        (41, 7, 35, torch.float64, torch.int64),
        (70, 37, 9, torch.bfloat16, torch.float64),
        (19, 150, 150, torch.float32, torch.float32),
    ],
)
def test_curves_match_the_formula(
    run_kernel,
    model,
    is_relative,
    given_count,
    row_count,
    column_count,
    time_count,
    dtype,
    time_dtype,
):
    grid = make_grid(model, column_count, *[row_count] * (model == "per_row_grids"))
    times = torch.randint(3 * column_count + 6, (time_count,))
    times[: time_count // 2] = times[: time_count // 2].sort().values
    given = torch.randint(-2, 3 * column_count + 4, (row_count,))
    given = given if given_count == "each" else tensor(column_count)
    grid, times, given = (x.to(time_dtype) for x in (grid, times, given))
    function = FUNCTIONS.get(model, flexible.survival_function)
    log_hz = make_log_hz((row_count, column_count), dtype)
    options = {"given": given, "relative_time": is_relative}
    assert_matches_formula(run_kernel, function, log_hz, times, grid, **options)


@pytest.mark.parametrize("outcome_count", [1, 3, 40])
@pytest.mark.parametrize("is_reversed", [False, True], ids=["row_major", "column_major"])
def test_many_outcomes_and_strides_match_the_formula(run_kernel, outcome_count, is_reversed):
    log_hz = make_log_hz((21, 10, outcome_count))
    if is_reversed:
        log_hz = log_hz.permute(2, 1, 0).contiguous().permute(2, 1, 0)
    arguments = torch.arange(40)[::3], make_grid("piecewise", 20)[:18:2]
    for values in (log_hz, log_hz[:, :, 0]):
        given = torch.arange(42)[::2]
        assert_matches_formula(run_kernel, FUNCTIONS["piecewise"], values, *arguments, given=given)
        assert_matches_formula(run_kernel, discrete.survival_function, values)


@pytest.mark.sanitize
@pytest.mark.parametrize("column_count", [3070, 3071, 5000])
def test_rows_near_the_shared_memory_limit_match_the_formula(run_kernel, column_count):
    log_hz, grid = make_log_hz((15, column_count), torch.float64), torch.arange(column_count)
    assert_matches_formula(run_kernel, FUNCTIONS["flexible"], log_hz, grid[::200] + 0.5, grid)


@parametrize_model
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_curves_never_increase(run_kernel, model, dtype):
    log_hz = torch.randn(60, 150, dtype=dtype) * 3 - 8
    log_hz[torch.rand(60, 150) < 0.5] = -inf
    grid = make_grid(model, 150) / 7
    times = torch.cat([grid, grid + 0.1]).sort().values
    assert (run_kernel(FUNCTIONS[model], log_hz, times, grid).diff() <= 0).all()


@parametrize_model
@pytest.mark.parametrize("is_relative", [False, True], ids=["absolute", "relative"])
def test_nan_matters_only_in_used_columns(run_kernel, native_backend, model, is_relative):
    log_hz = tensor([[nan, 0, 0, 0, nan], [nan, nan, -inf, inf, nan], [nan, 0, 0, 0, nan]])
    grid = tensor([0, 1, 2, 3, 4] if model == "flexible" else [1, 2, 3, 4])
    arguments = [0, 1] if is_relative else [3, 0, 2], grid
    options = {"given": [1, 2, 1], "relative_time": is_relative}
    function = FUNCTIONS[model]
    curves = assert_matches_formula(run_kernel, function, log_hz, *arguments, True, **options)
    assert curves.isfinite().all()
    log_hz[2, 1] = nan
    is_nan = run_kernel(function, log_hz, *arguments, False, **options).isnan()
    assert is_nan.any(1).tolist() == [False, False, True]
    with pytest.raises(ValueError, match="new_log_hz is NaN in row 2, column 1"):
        function(log_hz.to(native_backend.device), *arguments, True, **options)


def test_discrete_curve_is_nan_from_a_nan_logit_on(run_kernel):
    logits = tensor([[-inf, 0, nan, 0], [-1000, 1000, inf, 0]])
    expected = tensor([[1, 0.5, nan, nan], [1, 0, 0, 0]])
    assert_close(run_kernel(discrete.survival_function, logits), expected, equal_nan=True)


@parametrize_model
@pytest.mark.parametrize("values", [[nan, inf, -1, 2], [2**63 - 1, 3, -(2**63), 0]], ids=str)
@pytest.mark.parametrize("is_relative", [False, True], ids=["absolute", "relative"])
def test_unchecked_invalid_times_give_nan(run_kernel, model, values, is_relative):
    times, log_hz = tensor(values), torch.zeros(4, 4 + (model == "piecewise"))
    curves = run_kernel(FUNCTIONS[model], log_hz, times, times, False, times, is_relative)
    assert curves.isnan().all()


@pytest.mark.parametrize(("row_count", "time_count"), [(0, 3), (3, 0)])
def test_empty_result_has_its_shape(run_kernel, row_count, time_count):
    arguments = torch.zeros(row_count, 2), torch.ones(time_count), tensor([0, 1])
    assert run_kernel(FUNCTIONS["flexible"], *arguments).shape == (row_count, time_count)


def test_inputs_that_the_kernel_cannot_take_use_the_formula():
    def predict(log_hz):
        return flexible.survival_function(log_hz, [2], torch.arange(log_hz.shape[1]))

    log_hz, expected = torch.zeros(1, 3), tensor([[-2.0]]).exp()
    assert_close(predict(torch.zeros(9, _core.MAX_CURVE_COLUMNS + 1)), expected.expand(9, 1))
    assert_close(predict(torch.complex(log_hz, log_hz).conj().imag), expected)
    with forward_ad.dual_level():
        curve = predict(forward_ad.make_dual(log_hz, torch.ones(1, 3)))
        assert_close(forward_ad.unpack_dual(curve).tangent, -2 * expected)
