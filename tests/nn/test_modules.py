"""In eager mode, the modules equal the curve functions, and survive casts and checkpoints."""

import copy

import pytest
import torch

import survext
from survext.curves._evaluation import compute_hazard
from survext.nn import CoxSurvival, FlexibleSurvival, PiecewiseSurvival, WeibullSurvival
from tests.support.curve_modules import (
    CASE_NAMES,
    NEW_TIME,
    fit_baseline,
    insert_extreme_rows,
    make_module_case,
)


@pytest.mark.parametrize("name", CASE_NAMES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("checks", [None, False])
def test_values_and_gradients_equal_the_function(device, name, dtype, checks):
    case = make_module_case(name)
    case.module.checks = checks
    output, arguments = case.make_inputs(60, dtype)
    module = case.module.to(device)
    extreme = insert_extreme_rows(output)
    actual = module(extreme.to(device), **arguments)
    assert actual.device.type == device
    torch.testing.assert_close(actual.cpu(), case.compute_expected(extreme, **arguments))

    output.requires_grad_()
    curves = module(output.to(device), **arguments), case.compute_expected(output, **arguments)
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), output) for x in curves))


@pytest.mark.parametrize("name", CASE_NAMES)
def test_empty_batch(name):
    case = make_module_case(name)
    output, arguments = case.make_inputs(0)
    assert case.module(output, **arguments).shape[:2] == (0, 4 if "discrete" in name else 5)


@pytest.mark.parametrize("name", ["cox-strata-grid-relative", "flexible-given", "piecewise"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_cast_and_autocast_leave_the_curves_exact(device, name, dtype):
    case = make_module_case(name)
    output, arguments = case.make_inputs(60)
    stored = copy.deepcopy(case.module.state_dict())
    model = torch.nn.ModuleList([case.module]).to(device, dtype).half()
    torch.testing.assert_close(model[0].state_dict(), stored, rtol=0, atol=0, check_device=False)
    with torch.autocast(device, torch.bfloat16):
        actual = model[0](output.to(device, dtype), **arguments)
    torch.testing.assert_close(actual.cpu(), case.compute_expected(output.to(dtype), **arguments))


@pytest.mark.parametrize("name", [name for name in CASE_NAMES if "discrete" not in name])
def test_safetensors_round_trip_into_a_fresh_module(name, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    case = make_module_case(name)
    fresh = {
        "cox": CoxSurvival(),
        "flexible": FlexibleSurvival([1], [0, 1]),
        "piecewise": PiecewiseSurvival([1], []),
        "weibull": WeibullSurvival([1]),
    }[name.partition("-")[0]]
    path = tmp_path / "model.safetensors"
    safetensors.save_model(torch.nn.Sequential(case.module), path)
    safetensors.load_model(torch.nn.Sequential(fresh), path)
    output, arguments = case.make_inputs(20)
    assert torch.equal(fresh(output, **arguments), case.module(output, **arguments))


def test_cast_state_dict_is_rejected():
    state = make_module_case("cox").module.state_dict()
    state = {name: x.float() if x.is_floating_point() else x for name, x in state.items()}
    with pytest.raises(ValueError, match=r"log_scale was cast to torch\.float32"):
        CoxSurvival().load_state_dict(state)


def test_string_strata_by_name_and_by_index(device):
    safetensors = pytest.importorskip("safetensors.torch")
    baseline, log_hz = fit_baseline(["time", "Zürich", "Bern"]), torch.randn(3, device=device)
    names = ["Zürich", "time", "Bern"]
    module = CoxSurvival(checks=True).to(device)
    stored = safetensors.save(CoxSurvival(baseline, NEW_TIME).state_dict())
    module.load_state_dict(safetensors.load(stored))
    assert module.strata == sorted(names)
    expected = survext.survival_function_cox(baseline, log_hz, NEW_TIME, names)
    torch.testing.assert_close(module(log_hz, names), expected)
    torch.testing.assert_close(module(log_hz, torch.tensor([1, 2, 0])), expected)
    with pytest.raises(ValueError, match=r"without a baseline in row 1.*'Bern'"):
        module(log_hz, ["Bern", "Basel", "Bern"])


@pytest.mark.parametrize("strata", [[5], [5, 9]])
@pytest.mark.parametrize("unknown", [0, 6, 10, 5.5, torch.nan])
def test_unknown_stratum_raises_or_is_nan(strata, unknown):
    baseline, inputs = fit_baseline(strata), (torch.zeros(2), torch.tensor([5, unknown]))
    with pytest.raises(ValueError, match="without a baseline in row 1"):
        CoxSurvival(baseline, NEW_TIME)(*inputs)
    survival = CoxSurvival(baseline, NEW_TIME, checks=False)(*inputs)
    assert survival[0].isfinite().all() and survival[1].isnan().all()


@pytest.mark.parametrize("model", ["cox", "flexible", "piecewise", "weibull"])
def test_invalid_given_affects_only_its_row(model):
    case = make_module_case(f"{model}-relative")
    output, arguments = case.make_inputs(4)
    expected = case.module(output, **arguments)
    arguments["given"][2], expected[2] = torch.inf, torch.nan
    with pytest.raises(ValueError, match="given is inf in row 2"):
        case.module(output, **arguments)
    case.module.checks = False
    torch.testing.assert_close(case.module(output, **arguments), expected, equal_nan=True)
    with pytest.raises(ValueError, match="given is None"):
        case.module(output)


@pytest.mark.parametrize("shift", [-600, 600])
def test_shift_of_the_log_hazards_cancels(shift):
    log_hz, modules = torch.randn(9, dtype=torch.float64), []
    for value in (0, shift):
        torch.manual_seed(1)
        modules.append(CoxSurvival(fit_baseline(shift=value), NEW_TIME))
    torch.testing.assert_close(modules[1](log_hz + shift), modules[0](log_hz))


def test_baseline_that_is_set_in_inference_mode_is_an_ordinary_copy():
    module, log_hz = CoxSurvival(new_time=NEW_TIME), torch.randn(4, requires_grad=True)
    with torch.inference_mode():
        baseline = fit_baseline()
        module.set_baseline(baseline)
        expected = survext.survival_function_cox(baseline, log_hz, NEW_TIME, given=1)
        baseline["time"].zero_()
    assert not any(buffer.is_inference() for buffer in module.buffers())
    torch.testing.assert_close(module(log_hz, given=1), expected)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_invalid_calls_name_the_cause():
    log_hz = torch.zeros(2)
    with pytest.raises(RuntimeError, match="has no baseline"):
        CoxSurvival()(log_hz)
    with pytest.raises(ValueError, match="at least 1 value in new_time"):
        CoxSurvival(fit_baseline())
    with pytest.raises(TypeError, match="must be a result of baseline_survival_function"):
        CoxSurvival(log_hz, NEW_TIME)
    with pytest.raises(ValueError, match="2 strata, so strata is required"):
        CoxSurvival(fit_baseline([0, 1]), NEW_TIME)(log_hz)
    with pytest.raises(ValueError, match="fitted without strata"):
        CoxSurvival(fit_baseline(), NEW_TIME)(log_hz, [0, 1])
    with pytest.raises(ValueError, match=r"must have shape \(n, 1\)"):
        CoxSurvival(fit_baseline(), NEW_TIME)(torch.zeros(2, 5))
    with pytest.raises(ValueError, match="log_hz is NaN in row 0"):
        CoxSurvival(fit_baseline(), NEW_TIME)(log_hz * torch.nan)
    with pytest.raises(ValueError, match="cuts is 1 in point 1"):
        PiecewiseSurvival(NEW_TIME, [2, 1])
    with pytest.raises(ValueError, match="eval_time is 1 in point 1"):
        FlexibleSurvival(NEW_TIME, [2, 1])
    with pytest.raises(ValueError, match="new_time is -1"):
        WeibullSurvival([-1])
    with pytest.raises(RuntimeError, match="pass dynamo=True"):
        torch.jit.trace(WeibullSurvival([1]), log_hz)


@pytest.mark.parametrize("name", [name for name in CASE_NAMES if "cox" in name])
@pytest.mark.parametrize("checks", [None, False])
def test_cox_module_evaluates_blocks_of_rows(monkeypatch, device, name, checks):
    case = make_module_case(name)
    case.module.checks = checks
    output, arguments = case.make_inputs(60)
    expected = case.compute_expected(output, **arguments)
    block_sizes = []

    def record_block(log_hazard, inplace):
        block_sizes.append(len(log_hazard))
        return compute_hazard(log_hazard, inplace)

    monkeypatch.setattr("survext.curves._evaluation.get_rows_per_block", lambda *_: 25)
    monkeypatch.setattr("survext.nn._cox.compute_hazard", record_block)
    actual = case.module.to(device)(output.to(device), **arguments)
    torch.testing.assert_close(actual.cpu(), expected)
    assert block_sizes == [25, 25, 10]
