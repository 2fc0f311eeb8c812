"""Where `checks=None` cannot raise, an invalid label gives NaN and one warning at a later call."""

import subprocess
import sys
import warnings

import pytest
import torch
from torch import inf, nan

import survext
from survext import _core
from survext._backend import launch
from survext._validation import deferred
from tests.support.input_factories import COX_FORMS

LOSS_NAMES = [*COX_FORMS, "flexible", "weibull"]
WARNING = "survext returned a NaN loss in this or an earlier call: "


@pytest.fixture(autouse=True)
def _clear_reported_violations(monkeypatch):
    for backend in launch._cuda_backends.values():
        torch.cuda.synchronize()
        backend.take_violations()
    monkeypatch.setattr(deferred, "_reported", set())


@pytest.fixture
def device_without_sync(native_backend, monkeypatch):
    """Returns the backend's device, on which `checks=None` does not raise.

    That always holds on CUDA. On CPU memory, the emulator's included, it holds while compiling.
    """
    if native_backend.device == "cpu":
        monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    return native_backend.device


def make_call(loss_name, device, row_count=40):
    """Returns a loss and valid inputs for it. The first input is the model's output."""
    column_counts = {"vector": 1, "square": row_count, "grid": 4, "flexible": 4, "weibull": 2}
    inputs = {
        "output": torch.zeros(row_count, column_counts[loss_name]),
        "event": torch.ones(row_count),
        "time": torch.arange(row_count) / row_count + 1,
        "start": torch.zeros(row_count),
        "weight": torch.ones(row_count),
    }
    if loss_name in COX_FORMS:
        inputs["strata"] = torch.zeros(row_count)
    if loss_name in ("grid", "flexible"):
        inputs["eval_time"] = torch.arange(4.0)
    function = {
        "flexible": survext.neg_log_likelihood,
        "weibull": survext.neg_log_likelihood_weibull,
    }.get(loss_name, survext.neg_partial_log_likelihood)
    inputs = {name: value.to(device) for name, value in inputs.items()}
    return lambda output, **labels: function(output, **labels), inputs


def collect_warnings(loss, inputs, **options):
    """Returns whether the loss is NaN, and the warnings of this call and of two more."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [bool(loss(**inputs, **options).isnan()) for _ in range(3)]
    return all(results), [str(each.message) for each in caught if WARNING in str(each.message)]


def assert_warns_once(loss, inputs, expected):
    is_nan, messages = collect_warnings(loss, inputs)
    assert is_nan
    assert len(messages) == 1
    assert messages[0].startswith(WARNING + expected)


@pytest.mark.parametrize(
    ("loss_name", "name", "value", "expected"),
    [
        (loss_name, name, value, expected)
        for loss_names, name, value, expected in [
            (LOSS_NAMES, "event", 2, "event must be 0 (censored) or 1"),
            (LOSS_NAMES, "time", inf, "time must be finite and not negative"),
            (LOSS_NAMES, "weight", -1, "weight must be finite and not negative"),
            (LOSS_NAMES, "start", -inf, "start must be finite"),
            (LOSS_NAMES, "start", 9, "start must be no later than the row's time"),
            (LOSS_NAMES, "start", 1, "start must be before the row's time"),
            (COX_FORMS, "strata", 0.5, "strata must be a whole number"),
            (COX_FORMS, "weight", 1e11, "weight must be 0, or from 1e-20 to 1e10"),
            (["grid", "flexible"], "eval_time", 1, "each point of eval_time must be greater"),
            (["grid"], "eval_time", -inf, "eval_time must be finite"),
            (["flexible"], "eval_time", -1, "eval_time must be 0 or more"),
        ]
        for loss_name in loss_names
    ],
)
def test_invalid_label_warns_once(device_without_sync, loss_name, name, value, expected):
    loss, inputs = make_call(loss_name, device_without_sync)
    inputs[name][0] = value
    assert_warns_once(loss, inputs, expected)


def test_late_grid_warns_once(device_without_sync):
    loss, inputs = make_call("flexible", device_without_sync)
    inputs.update(eval_time=inputs["eval_time"] + 70, time=inputs["time"] + 70, start=None)
    assert_warns_once(loss, inputs, "eval_time[0] must be near 0 when start is None")


def test_inexact_integer_time_warns_once(device_without_sync):
    loss, inputs = make_call("vector", device_without_sync)
    inputs["time"] = inputs["time"].long() + 2**53
    assert_warns_once(loss, inputs, "an integer start or time must be under 2**53")


def test_weibull_event_at_zero_warns_once(device_without_sync):
    loss, inputs = make_call("weibull", device_without_sync)
    inputs["time"][0], inputs["start"] = 0, None
    assert_warns_once(loss, inputs, "time must be above 0 for an event")


@pytest.mark.parametrize("loss_name", LOSS_NAMES)
def test_nan_in_the_model_output_is_silent(device_without_sync, loss_name):
    loss, inputs = make_call(loss_name, device_without_sync)
    inputs["output"].fill_(nan)
    assert collect_warnings(loss, inputs) == (True, [])


@pytest.mark.parametrize("loss_name", LOSS_NAMES)
def test_checks_false_and_true_leave_no_warning_for_later(device_without_sync, loss_name):
    loss, inputs = make_call(loss_name, device_without_sync)
    invalid_inputs = inputs | {"event": 2 * inputs["event"]}
    assert collect_warnings(loss, invalid_inputs, checks=False) == (True, [])
    with pytest.raises(ValueError, match="event is 2"):
        loss(**invalid_inputs, checks=True)
    assert collect_warnings(loss, inputs) == (False, [])


def test_every_label_rule_has_a_message():
    silent_bits = {_core.Status.invalid, _core.Status.nan_term}
    values = sorted(bit.value for bit in {*deferred._RULES, *silent_bits})
    assert values == [1 << index for index in range(_core.STATUS_BIT_COUNT)]


@pytest.mark.parametrize("loss_name", ["vector", "flexible", "weibull"])
def test_compiled_loss_warns_once(device, loss_name):
    loss, inputs = make_call(loss_name, device)
    inputs["event"][0] = 2
    torch.compiler.reset()
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    assert_warns_once(compiled, inputs, "event must be 0")


@pytest.mark.parametrize("loss_name", LOSS_NAMES)
@pytest.mark.parametrize("row_count", [40, 5000])
def test_valid_later_call_warns_without_synchronizing(gpu, loss_name, row_count):
    loss, inputs = make_call(loss_name, gpu, row_count)
    invalid_inputs = inputs | {"event": 2 * inputs["event"]}
    loss(**inputs)
    torch.cuda.synchronize()
    torch.cuda._sleep(10**9)  # The invalid call returns long before its kernels run.
    with warnings.catch_warnings():
        warnings.filterwarnings("error", WARNING)
        loss(**invalid_inputs)
    assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()
    with pytest.warns(UserWarning, match="event must be 0"):
        assert loss(**inputs).isfinite()


@pytest.mark.parametrize("loss_name", LOSS_NAMES)
def test_violation_in_a_graph_replay_warns_at_the_next_call(gpu, loss_name):
    loss, inputs = make_call(loss_name, gpu)
    loss(**inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = loss(**inputs)
    inputs["event"][0] = 2
    graph.replay()
    assert captured.isnan()
    inputs["event"][0] = 1
    with pytest.warns(UserWarning, match="event must be 0"):
        assert loss(**inputs).isfinite()


def test_first_call_on_a_device_can_be_captured(gpu, monkeypatch):
    loss, inputs = make_call("vector", gpu)
    expected = loss(**inputs)
    monkeypatch.setattr(launch, "_cuda_backends", {})
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = loss(**inputs)
    graph.replay()
    assert captured == expected


def test_violation_in_the_last_call_warns_at_exit(gpu):
    program = (
        "import torch, survext; ones = torch.ones(3, device='cuda'); torch.cuda._sleep(10**9); "
        "print(survext.neg_partial_log_likelihood(ones, 2 * ones, ones).item())"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.returncode, result.stdout.strip()) == (0, "nan")
    assert result.stderr.count(WARNING + "event must be 0") == 1
