"""The Cox loss of (n, T) outcomes, against T calls with one outcome each."""

import ctypes
import importlib
import pickle
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import survext
from bench.measure import measure_peak_bytes
from survext._backend import launch
from survext._common.loss_inputs import CoxColumnsInputs
from survext.ops import cox_columns
from tests.support import brute_force
from tests.support.backends import (
    DTYPES,
    assert_matches_reference,
    compute_value_and_gradient,
    move_to_device,
)
from tests.support.input_factories import (
    COX_OPTIONS,
    LAYOUTS,
    make_cox_inputs,
    make_outcome_columns,
    select_column,
)

cox_loss = survext.neg_partial_log_likelihood
ALL_OPTIONS = COX_OPTIONS[-1]
REDUCTIONS = ["mean", "event_mean", "sum", "none"]
parametrize_sharing = pytest.mark.parametrize("shares_time", [False, True], ids=["own", "shared"])


def apply_by_column(loss):
    """Returns the definition of the loss of many outcomes, from a `loss` of one."""

    def compute_by_column(log_hz, reduction="mean", **inputs):
        losses = [
            loss(column, reduction=reduction, **select_column(inputs, index))
            for index, column in enumerate(log_hz.unbind(1))
        ]
        losses = torch.stack(losses, -1)
        return {"none": losses, "sum": losses.sum()}.get(reduction, losses.mean())

    return compute_by_column


def assert_matches_columns(backend, **inputs):
    reference_loss = apply_by_column(survext.reference.neg_partial_log_likelihood)
    assert_matches_reference(backend.compute_cox_loss, reference_loss, **inputs)


@parametrize_sharing
@pytest.mark.parametrize("options", COX_OPTIONS, ids="-".join)
def test_matches_brute_force(any_backend, options, shares_time):
    for seed, reduction in enumerate(REDUCTIONS):
        time_count = [4, None, 1, 7][seed]
        inputs = make_outcome_columns(13, 3, options, time_count, shares_time, seed)
        inputs["event"][:, 1] &= seed != 1  # An outcome without events counts as 0.
        inputs |= {"reduction": reduction, "ties_method": "breslow" if seed == 3 else "efron"}
        expected_loss = apply_by_column(brute_force.compute_cox_loss)
        assert_matches_reference(any_backend.compute_cox_loss, expected_loss, **inputs)


@pytest.mark.sanitize
@parametrize_sharing
@pytest.mark.parametrize(
    ("row_count", "outcome_count", "options", "time_count"),
    [
        (1, 2, (), None),
        (63, 53, ALL_OPTIONS, 9),  # On CUDA: a warp for each outcome.
        (64, 5, (), None),
        (64, 5, ALL_OPTIONS, None),
        (301, 17, ("weight",), None),  # A block for each. The CPU transposes the matrices.
        (1000, 2, ALL_OPTIONS, 5),
        (4200, 2, ("strata",), 300),  # All the blocks for each.
    ],
)
def test_each_schedule(native_backend, row_count, outcome_count, options, time_count, shares_time):
    inputs = make_outcome_columns(row_count, outcome_count, options, time_count, shares_time)
    assert_matches_columns(native_backend, **inputs, reduction="none" if shares_time else "mean")
    if native_backend.name != "cuda_emulator":  # The CPU has a second schedule for a scalar loss.
        assert_matches_columns(native_backend, **inputs, reduction="sum" if shares_time else "none")


@parametrize_sharing
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize(("row_count", "outcome_count"), [(200, 101), (20_000, 3)])
def test_result_is_independent_of_thread_count(
    instruction_set, row_count, outcome_count, reduction, shares_time
):
    inputs = make_outcome_columns(row_count, outcome_count, ALL_OPTIONS, 500, shares_time)
    original_count, results = torch.get_num_threads(), []
    try:
        for thread_count in (1, 3):
            torch.set_num_threads(thread_count)
            results.append(compute_value_and_gradient(cox_loss, **inputs, reduction=reduction))
    finally:
        torch.set_num_threads(original_count)
    assert_close(*results, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize(
    ("dtype", "layout"), list(zip([*DTYPES, torch.float32], LAYOUTS, strict=True))
)
@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_dtypes_and_layouts(native_backend, dtype, layout, reduction):
    inputs = make_outcome_columns(130, 33, ("weight",), 40)
    inputs["log_hz"], inputs["event"] = inputs["log_hz"].to(dtype), inputs["event"].int()
    inputs["time"] = inputs["time"].long()
    inputs = {name: layout(tensor) for name, tensor in inputs.items()}
    assert_matches_columns(native_backend, **inputs, reduction=reduction)


@pytest.mark.parametrize("scale", [2.0**16, torch.inf])
def test_gradient_is_scaled_before_it_is_rounded(native_backend, scale):
    inputs = move_to_device(make_outcome_columns(30, 3, ("weight",)), native_backend.device)
    log_hz = (4 * inputs.pop("log_hz")).half()
    inputs["weight"][0] = 0

    def compute_scaled_loss(values):
        return scale * cox_loss(values, **inputs)

    _, gradient = compute_value_and_gradient(compute_scaled_loss, log_hz)
    _, expected = compute_value_and_gradient(compute_scaled_loss, log_hz.float())
    assert gradient[0].tolist() == [0, 0, 0]
    assert_close(gradient, expected.half(), rtol=1e-3, atol=0, equal_nan=True)


@pytest.mark.parametrize(("reduction", "max_bytes"), [("mean", 32), ("none", 128)])
def test_peak_memory_per_element(reduction, max_bytes):
    inputs = make_outcome_columns(200, 400)
    inputs["log_hz"], inputs["time"] = inputs["log_hz"].float(), inputs["time"].float()
    inputs["log_hz"].requires_grad_()
    thread_bytes = 200 * 200 * torch.get_num_threads()
    peak_bytes = measure_peak_bytes(
        lambda: cox_loss(**inputs, reduction=reduction).sum().backward(), torch.device("cpu")
    )
    assert peak_bytes < max_bytes * inputs["log_hz"].numel() + thread_bytes


@parametrize_sharing
def test_extreme_columns_and_masked_nan(native_backend, shares_time):
    inputs = make_outcome_columns(40, 4, ALL_OPTIONS, 6, shares_time)
    inputs["log_hz"] *= torch.tensor([1, 300, 1, 1])
    inputs["log_hz"] += torch.tensor([0, 0, -5000, 5000])
    inputs["weight"][:3] = 0
    inputs["start"] -= 2  # Some rows enter before time 0, and some events are at time 0.
    inputs["time"] -= 1
    expected = compute_value_and_gradient(
        apply_by_column(native_backend.compute_cox_loss), **inputs
    )
    inputs["time"][:3] = inputs["log_hz"][inputs["weight"] == 0] = torch.nan
    assert_close(compute_value_and_gradient(native_backend.compute_cox_loss, **inputs), expected)


def test_no_rows(any_backend):
    inputs = make_outcome_columns(0, 3)
    for time in (inputs["time"], torch.zeros(0)):
        loss, gradient = compute_value_and_gradient(
            any_backend.compute_cox_loss, **inputs | {"time": time}
        )
        assert (loss, gradient.shape) == (0, (0, 3))


@parametrize_sharing
@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("event", 2, "event is 2 in row 5, column 1"),
        ("weight", -1, "weight is -1.0 in row 5, column 1"),
        ("log_hz", torch.nan, "column 1 of log_hz is NaN in row 5"),
    ],
)
def test_invalid_value_affects_its_column(any_backend, name, value, message, shares_time):
    inputs = make_outcome_columns(9, 3, ("weight",), 3, shares_time)
    inputs["event"] = inputs["event"].long()
    inputs["weight"][5], inputs["event"][5] = 1, 1
    loss = any_backend.compute_cox_loss
    _, expected = compute_value_and_gradient(loss, **inputs)
    inputs[name][5, 1], expected[:, 1] = value, torch.nan
    with pytest.raises(ValueError, match=message):
        loss(**inputs, checks=True)
    result, gradient = compute_value_and_gradient(loss, **inputs, checks=False)
    assert result.isnan()
    assert_close(gradient, expected, equal_nan=True)


def test_shared_invalid_time_is_reported_where_it_is_used(any_backend):
    inputs = make_outcome_columns(9, 3, ("weight",), 3, shares_time=True)
    inputs["time"][4], inputs["weight"][4] = -1, torch.tensor([0, 0, 1])
    with pytest.raises(ValueError, match=r"time is -1\.0 in row 4, column 2"):
        any_backend.compute_cox_loss(**inputs, checks=True)
    terms = any_backend.compute_cox_loss(**inputs, checks=False, reduction="none")
    assert terms.isnan().tolist() == [[False, False, True]] * 9


@pytest.mark.parametrize("loss", [cox_loss, survext.reference.neg_partial_log_likelihood])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"log_hz": torch.zeros(6)}, r"log_hz must have the shape of event, \(n, T\) = \(6, 3\)"),
        ({"log_hz": torch.zeros(6, 6)}, r"got \(6, 6\)\. For one outcome.*\(n, n\)"),
        ({"eval_time": torch.arange(3)}, r"eval_time must be None if event has shape \(n, T\)"),
        ({"time": torch.ones(6, 2)}, r"time must have shape \(n, T\) or \(n,\)"),
        ({"weight": torch.ones(3)}, r"weight must have shape \(n, T\) or \(n,\)"),
        ({"event": torch.ones(1, 6, 3)}, r"event must have shape .* or \(n, T\) for T outcomes"),
        ({"strata": torch.ones(6, 3)}, r"strata must have shape \(n,\)"),
        (
            {"event": torch.ones(6), "time": torch.ones(6)},
            r"\(n, n\).*For \(n, K\).*eval_time.*event of shape \(n, T\)",
        ),
    ],
)
def test_wrong_shape_names_the_expected_meaning(loss, changes, message):
    with pytest.raises(ValueError, match=message):
        loss(**make_outcome_columns(6, 3) | changes)


def test_square_event_means_outcomes(any_backend):
    assert_matches_columns(any_backend, **make_outcome_columns(4, 4))


@parametrize_sharing
def test_risk_sets_equal_the_function(native_backend, shares_time):
    inputs = make_outcome_columns(70, 5, ALL_OPTIONS, 9, shares_time)
    labels = move_to_device(inputs, native_backend.device)
    log_hz = labels.pop("log_hz")
    risk_sets = survext.RiskSets(**labels)
    expected = compute_value_and_gradient(cox_loss, log_hz, **labels)
    for each in (risk_sets, pickle.loads(pickle.dumps(risk_sets))):
        assert_close(compute_value_and_gradient(each.loss, log_hz), expected, rtol=0, atol=0)
    with pytest.raises(ValueError, match="log_hz must have the shape of event"):
        risk_sets.loss(log_hz[:, 0])
    labels["weight"][7, 4] = -1
    with pytest.raises(ValueError, match=r"weight is -1\.0 in row 7, column 4"):
        survext.RiskSets(**labels)


@pytest.mark.parametrize("reduction", ["event_mean", "sum"])
def test_cause_codes_pool_the_divisors(native_backend, reduction):
    inputs = move_to_device(make_cox_inputs("vector", 50, ALL_OPTIONS, 8), native_backend.device)
    codes = inputs["event"] * torch.randint(1, 3, (50,), device=native_backend.device)
    indicators = codes[:, None] == torch.arange(1, 4).to(codes)  # Cause 3 has no events.
    inputs["log_hz"] = torch.randn(50, 3).to(inputs["log_hz"])

    def compute_cause_loss(log_hz, checks=True, **labels):
        options = {"ties_method": "efron", "reduction": reduction, "combination": "causes"}
        packed = CoxColumnsInputs(log_hz=log_hz, risk_sets=None, **labels, **options)
        return cox_columns.native_loss.compute(packed, checks)

    divisor = 1 if reduction == "sum" else inputs["weight"].double()[codes > 0].sum().item()
    value, gradient = compute_value_and_gradient(
        cox_loss, **inputs | {"event": indicators}, reduction="sum"
    )
    actual = compute_value_and_gradient(compute_cause_loss, **inputs | {"event": codes})
    assert_close(actual, (value / divisor, gradient / divisor))
    assert compute_cause_loss(**inputs | {"event": 2 * codes}, checks=False).isnan()


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("mode", ["labels", "risk_sets", "mapped_labels"])
def test_vmap_is_one_call(native_backend, reduction, mode):
    inputs = move_to_device(make_outcome_columns(30, 4, ALL_OPTIONS, 6), native_backend.device)
    log_hz = inputs.pop("log_hz")
    mapped = {
        name: label for name, label in inputs.items() if label.ndim == 2 and mode == "mapped_labels"
    }
    shared = {name: label for name, label in select_column(inputs, 0).items() if name not in mapped}
    risk_sets = survext.RiskSets(**shared) if mode == "risk_sets" else None

    def compute_objective(column, labels):
        if risk_sets is not None:
            return risk_sets.loss(column[:, None], reduction=reduction).square().sum()
        return cox_loss(column, **shared, **labels, reduction=reduction).square().sum()

    compute_both = torch.func.grad_and_value(compute_objective)
    expected = [compute_both(log_hz[:, j], select_column(mapped, j)) for j in range(4)]
    spy = mock.Mock(wraps=launch.get_backend(log_hz))
    with mock.patch("survext.ops._native_loss.get_backend", return_value=spy):
        actual = torch.vmap(compute_both, in_dims=1)(log_hz, mapped)
    assert [name for name, _, _ in spy.method_calls] == [
        "cox_columns_forward",
        "cox_columns_backward",
    ]
    assert_close(actual, tuple(torch.stack(each) for each in zip(*expected, strict=True)))


def test_nested_vmap_and_outer_backward():
    inputs = make_cox_inputs("vector", 12, ALL_OPTIONS, 4)
    del inputs["log_hz"]
    log_hz = torch.randn(2, 3, 12).double()

    def compute_in_loop(values):
        return torch.stack([cox_loss(row, **inputs) for row in values.flatten(0, 1)]).view(2, 3)

    mapped_loss = torch.vmap(torch.vmap(lambda row: cox_loss(row, **inputs)))
    expected = compute_value_and_gradient(compute_in_loop, log_hz)
    assert_close(compute_value_and_gradient(mapped_loss, log_hz), expected)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_second_derivatives(reduction):
    inputs = make_outcome_columns(6, 2, ALL_OPTIONS, 3)
    log_hz = inputs.pop("log_hz").requires_grad_()
    assert torch.autograd.gradgradcheck(
        lambda values: cox_loss(values, **inputs, reduction=reduction), log_hz, fast_mode=True
    )


def test_compiles_with_dynamic_shapes():
    compiled = torch.compile(cox_loss, backend="aot_eager", fullgraph=True, dynamic=True)
    for row_count, outcome_count in ((11, 3), (20, 7)):
        inputs = make_outcome_columns(row_count, outcome_count, ALL_OPTIONS, 4)
        expected = compute_value_and_gradient(cox_loss, **inputs)
        assert_close(compute_value_and_gradient(compiled, **inputs), expected)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_fake_kernel_has_the_real_shapes(reduction):
    inputs = make_outcome_columns(11, 3, ALL_OPTIONS, 4)
    for combination in ("outcomes", "separate"):
        options = {"ties_method": "efron", "reduction": reduction, "combination": combination}
        packed = CoxColumnsInputs(risk_sets=None, **inputs, **options)
        operator = cox_columns.native_loss.forward_operator
        torch.library.opcheck(operator, (*packed, False), test_utils="test_faketensor")


@parametrize_sharing
def test_cuda_launch_count_is_constant(native_backend, shares_time):
    if native_backend.name != "cuda_emulator":
        pytest.skip("only the emulator counts launches")
    emulator = importlib.import_module("tests.cuda_emulator._cuda_emulator")
    get_launch_count = ctypes.CDLL(emulator.__file__).survext_get_launch_count
    for row_count, outcome_count in ((20, 2), (20, 70), (300, 2), (300, 7), (4200, 2)):
        inputs = make_outcome_columns(row_count, outcome_count, (), 50, shares_time)
        initial_count = get_launch_count()
        compute_value_and_gradient(cox_loss, **inputs)
        # The shared sort, the risk sets, the forward pass, the combination and the backward pass.
        assert get_launch_count() - initial_count == 4 + shares_time
