"""The cause-specific Cox loss and the Fine-Gray loss."""

import math
from functools import partial

import pytest
import torch
from torch.testing import assert_close

import survext
from survext import reference
from survext._backend import launch
from survext._core import FastPath
from survext._validation import deferred
from survext.loss import competing_risks
from tests.support.backends import (
    DTYPES,
    assert_matches_reference,
    compute_value_and_gradient,
    move_to_device,
    requires_torchscript,
)
from tests.support.competing_risks import (
    OPTION_SETS,
    append_isolated_rows,
    bind_loss,
    compute_fine_gray_terms,
    make_cause_labels,
    simulate_delayed_entry,
)
from tests.support.r_oracle import R_COMPETING_RISKS, load_outcomes, to_float64

CAUSE_SPECIFIC, FINE_GRAY = "neg_partial_log_likelihood", "neg_fine_gray_log_likelihood"
FORMS = ["vector", "grid", "fine_gray"]


def make_inputs(form, row_count=40, options=(), time_count=9, dtype=torch.float64):
    """Returns the name of the loss, `log_hz`, and the other arguments."""
    labels = make_cause_labels(row_count, options, time_count)
    if form == "grid":
        labels["eval_time"] = torch.linspace(1, time_count or row_count + 1, 4).double()
    shape = {"vector": (3,), "grid": (4, 3), "fine_gray": ()}[form]
    log_hz = torch.randn(row_count, *shape).to(dtype)
    return FINE_GRAY if form == "fine_gray" else CAUSE_SPECIFIC, log_hz, labels


def assert_matches_reference_loss(backend, name, log_hz, **inputs):
    expected = getattr(reference.competing_risks, name)
    assert_matches_reference(bind_loss(backend, name), expected, log_hz, **inputs)


@pytest.mark.parametrize("ties_method", ["efron", "breslow"])
@pytest.mark.parametrize("name", R_COMPETING_RISKS)
def test_log_likelihoods_match_r_and_r_coefficients_are_stationary(any_backend, name, ties_method):
    dataset = R_COMPETING_RISKS[name]
    x, inputs = to_float64(dataset["x"]), load_outcomes(dataset)
    inputs.update(ties_method=ties_method, reduction="sum")

    def assert_matches_fits(loss, fits):
        for prefix in ("probe_", ""):
            coef = to_float64([fit[ties_method][f"{prefix}coef"] for fit in fits])
            value, gradient = compute_value_and_gradient(loss, x @ coef.T, **inputs)
            expected = sum(fit[ties_method][f"{prefix}loglik"] for fit in fits)
            assert -value.item() == pytest.approx(expected, rel=1e-11)
        assert (x.T @ gradient).abs().max() < 1e-6

    assert_matches_fits(bind_loss(any_backend, CAUSE_SPECIFIC), dataset["cause_specific"])
    for index, fit in enumerate(dataset["fine_gray"]):
        assert_matches_fits(partial(bind_loss(any_backend, FINE_GRAY), cause=index + 1), [fit])


@pytest.mark.parametrize("name", ["mgus2_years", "pbc", "transplant"])
def test_newton_step_from_cmprsk_coefficients_reaches_those_of_survival(name):
    """`cmprsk::crr` keeps tied events at risk of censoring, so its optimum differs slightly."""
    dataset = R_COMPETING_RISKS[name]
    x, inputs = to_float64(dataset["x"]), load_outcomes(dataset)
    inputs.update(ties_method="breslow", reduction="sum")
    for index, fit in enumerate(dataset["fine_gray"]):

        def compute_loss(coef, cause=index + 1):
            return competing_risks.neg_fine_gray_log_likelihood(x @ coef, cause=cause, **inputs)

        coef = to_float64(fit["crr_coef"])
        hessian = torch.autograd.functional.hessian(compute_loss, coef)
        newton_step = torch.linalg.solve(hessian, torch.func.grad(compute_loss)(coef))
        assert newton_step.abs().max() < (6e-3 if name == "mgus2_years" else 1e-4)
        assert_close(coef - newton_step, to_float64(fit["breslow"]["coef"]), rtol=0, atol=2e-5)


@pytest.mark.sanitize
@pytest.mark.parametrize("time_count", [None, 6])
@pytest.mark.parametrize("options", OPTION_SETS, ids=str)
def test_fine_gray_matches_the_definition(any_backend, options, time_count):
    """The small batches have empty risk sets with `start`, and so zeros in G and H."""
    for row_count in (2, 4, 5, 7, 8, 11, 30):
        _, log_hz, inputs = make_inputs("fine_gray", row_count, options, time_count)
        inputs.update(cause=1 + row_count % 3, ties_method=("efron", "breslow")[row_count == 11])
        loss = partial(bind_loss(any_backend, FINE_GRAY), reduction="none")
        assert_close(
            compute_value_and_gradient(loss, log_hz, **inputs),
            compute_value_and_gradient(compute_fine_gray_terms, log_hz, **inputs),
            rtol=1e-11,
            atol=1e-12,
        )


@pytest.mark.parametrize(
    ("event", "start", "time", "risk_set_size"),
    [
        ([2, 0, 1, 0], [0, 0, 0, 0], [1, 2, 3, 4], 2 + 2 / 3),  # G falls by 1/3.
        ([2, 1, 0], [0, 0, 2], [1, 3, 4], 2 + 2),  # H doubles.
        ([2, 1, 0], [0, 2, 2], [1, 3, 4], 2),  # The competing event empties the risk set.
        ([2, 1, 0], [0, 1, 1], [1, 3, 4], 2),  # The same, with entries at its time.
        ([0, 2, 1], [0, 2, 2], [1, 3, 4], 1 + 1),  # G has a zero before the competing event.
        ([2, 1, 0, 0], [0, 0, 0, 5], [1, 2, 3, 6], 2 + 1),  # H has a zero after the event.
        ([2, 0, 0, 1], [0, 0, 0, 3], [1, 2, 2, 4], 1 + 1 / 2),  # Zeros of G and H between them.
        ([2, 0, 1, 0], [0, 0, 2, 2], [1, 2, 3, 4], 2 + 2),  # Both zeros at one time.
        ([2, 0, 1], [-1, -2, -1], [0, 0, 1], 1 + 1 / 2),
        ([2, 0, 1], [0, 2, 0], [1, 2, 3], 2),  # A row without duration is not a censoring.
    ],
)
def test_fine_gray_weights_in_closed_form(any_backend, event, start, time, risk_set_size):
    inputs = {
        "event": torch.tensor(event),
        "start": torch.tensor(start),
        "time": torch.tensor(time),
    }
    loss = bind_loss(any_backend, FINE_GRAY)(torch.zeros(len(event)), **inputs)
    assert loss.item() == pytest.approx(math.log(risk_set_size), abs=1e-6)


@pytest.mark.parametrize("stratum_count", [1, 3])
@pytest.mark.parametrize("row_count", [8, 16, 32, 3000])
def test_fine_gray_ignores_isolated_censored_rows(any_backend, row_count, stratum_count):
    labels = simulate_delayed_entry(row_count)
    if stratum_count > 1:
        labels["strata"] = torch.randint(stratum_count, labels["event"].shape)
    extended = append_isolated_rows(labels)
    log_hz = torch.randn(len(extended["event"]), dtype=torch.float64)
    loss = bind_loss(any_backend, FINE_GRAY)
    assert_close(
        compute_value_and_gradient(loss, log_hz, **extended),
        compute_value_and_gradient(
            lambda values: loss(values[: len(labels["time"])], **labels), log_hz
        ),
    )


@pytest.mark.sanitize
@pytest.mark.parametrize("options", [("start",), ("start", "strata")], ids=str)
@pytest.mark.parametrize("time_count", [None, 40])
def test_fine_gray_with_many_empty_risk_sets(any_backend, options, time_count):
    labels = make_cause_labels(120, options, time_count)
    labels["start"] = labels["time"] - torch.randint(1, 4, (120,))
    log_hz = torch.randn(120, dtype=torch.float64)
    inputs = {**labels, "cause": 1, "ties_method": "efron"}
    loss = partial(bind_loss(any_backend, FINE_GRAY), reduction="none")
    assert_close(
        compute_value_and_gradient(loss, log_hz, **inputs),
        compute_value_and_gradient(compute_fine_gray_terms, log_hz, **inputs),
        rtol=1e-11,
        atol=1e-12,
    )


@pytest.mark.sanitize
@pytest.mark.parametrize("time_count", [None, 7])
@pytest.mark.parametrize("options", [*OPTION_SETS, ("start", "strata", "weight")], ids=str)
@pytest.mark.parametrize("form", ["vector", "grid"])
def test_cause_specific_loss_is_the_sum_of_cox_losses(any_backend, form, options, time_count):
    _, log_hz, labels = make_inputs(form, 70, options, time_count)
    event_weight = ((labels["event"] > 0) * labels.get("weight", 1)).double().sum()

    def sum_cox_losses(log_hz, event, reduction, **inputs):
        terms = sum(
            reference.neg_partial_log_likelihood(
                values, event == index + 1, reduction="none", **inputs
            )
            for index, values in enumerate(log_hz.unbind(-1))
        )
        return {"none": terms, "sum": terms.sum(), "mean": terms.sum() / event_weight}[reduction]

    for reduction, ties_method in [("none", "efron"), ("mean", "efron"), ("sum", "breslow")]:
        loss = bind_loss(any_backend, CAUSE_SPECIFIC)
        assert_matches_reference(
            loss, sum_cox_losses, log_hz, **labels, reduction=reduction, ties_method=ties_method
        )


@pytest.mark.parametrize("time_count", [None, 20, 5000])
@pytest.mark.parametrize("options", [(), ("start", "strata")], ids=str)
@pytest.mark.parametrize("form", ["vector", "fine_gray"])
def test_batch_for_several_threads_matches_reference(native_backend, form, options, time_count):
    row_count = 2500 if native_backend.name == "cuda_emulator" else 17_001
    name, log_hz, labels = make_inputs(form, row_count, options, time_count, torch.float32)
    if "start" in labels:  # Without empty risk sets, the competing rows are retained.
        labels["start"][:300] = -1
    assert_matches_reference_loss(native_backend, name, log_hz, **labels)


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize("options", [(), ("strata", "weight")], ids=str)
@pytest.mark.parametrize(("row_count", "cause_count"), [(4001, 1), (4001, 3), (20_001, 7)])
def test_table_of_few_times_matches_reference(
    instruction_set, row_count, cause_count, options, dtype
):
    labels = make_cause_labels(row_count, options, 12, cause_count)
    log_hz = (3 * torch.randn(row_count, cause_count)).to(dtype)
    labels["event"][(labels["time"] == 5) & (labels["event"] == 1)] = 0
    labels["event"][:3], labels["time"][:3], log_hz[:3] = 0, 0, math.nan  # In no risk set.
    if options:
        labels.update(ties_method="breslow", reduction="sum")
        log_hz = log_hz.T.contiguous().T
    expected = reference.competing_risks.neg_partial_log_likelihood
    assert_matches_reference(competing_risks.neg_partial_log_likelihood, expected, log_hz, **labels)


def test_table_of_few_times_is_selected_only_for_moderate_valid_values(
    instruction_set, monkeypatch
):
    """The table takes exponentials in float32, so its gradient differs in the last bits."""
    _, log_hz, labels = make_inputs("vector", 3000, dtype=torch.float32)
    extreme = log_hz.clone()
    extreme[-1, 1] = 200
    compute = partial(compute_value_and_gradient, competing_risks.neg_partial_log_likelihood)
    with_table = [compute(values, **labels) for values in (log_hz, extreme)]
    monkeypatch.setattr(launch.cpu_backend, "disabled_fast_paths", FastPath.group_table.value)
    assert_close(with_table, [compute(values, **labels) for values in (log_hz, extreme)])
    assert not with_table[0][1].equal(compute(log_hz, **labels)[1])
    monkeypatch.setattr(launch.cpu_backend, "disabled_fast_paths", 0)
    labels["event"][9] = 4
    assert compute(log_hz, **labels, checks=False)[1].isnan().all()


def test_tall_matrix_gives_the_loss_of_its_column_major_copy(instruction_set):
    _, log_hz, labels = make_inputs("vector", 2**17, time_count=None, dtype=torch.float32)
    loss = competing_risks.neg_partial_log_likelihood
    assert loss(log_hz, **labels) == loss(log_hz.T.contiguous().T, **labels)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_dtypes_and_strides(native_backend, form, dtype):
    name, log_hz, labels = make_inputs(form, 60, ("start",), dtype=dtype)
    code_dtype = [torch.uint8, torch.int16, torch.float32, torch.float16][DTYPES.index(dtype)]
    labels["event"] = labels["event"].to(code_dtype).repeat_interleave(2)[::2, None]
    labels["time"], labels["start"] = labels["time"].int(), labels["start"].long()
    strided = torch.stack([log_hz, log_hz], -1)[..., 0]
    assert_matches_reference_loss(native_backend, name, strided, **labels)


@pytest.mark.parametrize("form", FORMS)
def test_extreme_log_hazards(native_backend, form):
    name, log_hz, labels = make_inputs(form, 80, ("strata",))
    for extreme in (log_hz * 300, log_hz + 1e4, log_hz - 1e4):
        assert_matches_reference_loss(native_backend, name, extreme, **labels)
    log_hz[labels["event"] == (2 if form == "fine_gray" else 0)] = -math.inf
    assert_matches_reference_loss(native_backend, name, log_hz, **labels)


def test_huge_hazard_that_is_only_retained(native_backend):
    """The row is in no ordinary risk set, and the others would allow sums without a log scale."""
    labels = make_cause_labels(2000, time_count=3)
    log_hz = torch.randn(2000, dtype=torch.float64)
    labels["event"][0], labels["time"][0], log_hz[0] = 2, 0.5, 900
    assert_matches_reference_loss(native_backend, FINE_GRAY, log_hz, **labels)


def test_fine_gray_without_competing_events_is_the_cox_loss(native_backend):
    labels = make_cause_labels(50, ("start", "strata"), 8, cause_count=1)
    cox_loss = partial(reference.neg_partial_log_likelihood, reduction="event_mean")
    log_hz = torch.randn(50, dtype=torch.float64)
    assert_matches_reference(bind_loss(native_backend, FINE_GRAY), cox_loss, log_hz, **labels)


@pytest.mark.parametrize("row_count", [0, 1, 9])
@pytest.mark.parametrize("form", FORMS)
def test_cause_without_events_has_zero_gradient(any_backend, form, row_count):
    name, log_hz, labels = make_inputs(form, row_count)
    loss = bind_loss(any_backend, name)
    labels["event"] = torch.arange(row_count) % 2 * 2
    value, gradient = compute_value_and_gradient(loss, log_hz, **labels)
    assert value.isfinite() and not (gradient if form == "fine_gray" else gradient[..., ::2]).any()
    labels["event"] *= 0
    value, gradient = compute_value_and_gradient(loss, log_hz, **labels)
    assert value == 0 and not gradient.any()


@pytest.mark.parametrize("form", ["vector", "grid"])
def test_masked_rows_may_hold_invalid_values(any_backend, form):
    name, log_hz, labels = make_inputs(form, 40, ("weight",))
    labels["weight"][:3] = 0
    loss = bind_loss(any_backend, name)
    expected = compute_value_and_gradient(loss, log_hz, **labels)
    labels["event"] = labels["event"].double()
    labels["event"][:3], labels["time"][:3] = to_float64([9, -1, math.nan]), math.nan
    log_hz[:3] = math.nan
    assert_close(compute_value_and_gradient(loss, log_hz, **labels), expected)


@pytest.mark.parametrize("code", [4, -1, 1.5, math.nan, math.inf])
@pytest.mark.parametrize("form", FORMS)
def test_invalid_code_raises_or_gives_nan(any_backend, form, code):
    name, log_hz, labels = make_inputs(form)
    code = -2 if form == "fine_gray" and code == 4 else code  # Fine-Gray has no largest code.
    labels["event"] = labels["event"].to(torch.tensor(code).dtype)
    labels["event"][5] = code
    loss = bind_loss(any_backend, name)
    with pytest.raises(ValueError, match=r"event is .* in row 5, but must be 0 .* or a cause"):
        loss(log_hz, **labels, checks=True)
    value, gradient = compute_value_and_gradient(loss, log_hz, **labels, checks=False)
    assert value.isnan() and gradient.isnan().all()


@pytest.mark.parametrize("form", FORMS)
def test_competing_event_at_its_start_is_invalid(any_backend, form):
    name, log_hz, labels = make_inputs(form, options=("start",))
    labels["event"][7], labels["start"][7] = 2, labels["time"][7]
    with pytest.raises(ValueError, match=r"start is .* in row 7, but must be before"):
        bind_loss(any_backend, name)(log_hz, **labels, checks=True)


def test_nan_is_invalid_only_in_a_risk_set(any_backend):
    labels = {"event": torch.tensor([2, 1, 0, 2]), "time": torch.tensor([1, 2, 3, 1])}
    labels.update(strata=torch.tensor([1, 1, 1, 0]), checks=True)
    loss, log_hz = bind_loss(any_backend, FINE_GRAY), torch.tensor([0, 0, 0, math.nan])
    value, gradient = compute_value_and_gradient(loss, log_hz, **labels)
    assert value.item() == pytest.approx(math.log(3)) and gradient[3] == 0
    with pytest.raises(ValueError, match="log_hz is NaN in row 0"):
        loss(log_hz.flip(0), **labels)
    loss, log_hz = bind_loss(any_backend, CAUSE_SPECIFIC), torch.zeros(4, 2)
    log_hz[0, 0] = math.nan
    assert loss(log_hz, **labels).item() == pytest.approx(math.log(6) / 3)
    with pytest.raises(ValueError, match="log_hz of cause 2 is NaN in row 0"):
        loss(log_hz.flip(1), **labels)


def test_invalid_shapes_and_options_are_named():
    event, time = torch.tensor([1, 2, 0]), torch.arange(3)
    with pytest.raises(ValueError, match=r"shape \(n, C\)"):
        competing_risks.neg_partial_log_likelihood(torch.zeros(3), event, time)
    with pytest.raises(ValueError, match=r"shape \(n, K, C\)"):
        competing_risks.neg_partial_log_likelihood(torch.zeros(3, 3), event, time, eval_time=time)
    with pytest.raises(ValueError, match="describes one cause"):
        competing_risks.neg_fine_gray_log_likelihood(torch.zeros(3, 2), event, time)
    with pytest.raises(ValueError, match="cause must be at least 1"):
        competing_risks.neg_fine_gray_log_likelihood(torch.zeros(3), event, time, cause=0)
    for function in (survext.neg_partial_log_likelihood, survext.baseline_survival_function):
        with pytest.raises(ValueError, match=r"event is 2 .*survext\.loss\.competing_risks"):
            function(torch.zeros(3), event, time)


@pytest.mark.parametrize("form", FORMS)
def test_second_derivatives(device, form):
    name, log_hz, labels = make_inputs(form, 9, ("start",), time_count=4)
    log_hz, labels = log_hz.to(device).requires_grad_(), move_to_device(labels, device)
    for reduction in ("mean", "none"):
        loss = partial(getattr(competing_risks, name), **labels, reduction=reduction)
        assert torch.autograd.gradgradcheck(loss, log_hz, fast_mode=True, nondet_tol=1e-12)


@pytest.mark.parametrize("form", FORMS)
def test_compile_export_vmap_and_autocast_match_eager(device, form, monkeypatch):
    name = make_inputs(form)[0]
    loss = getattr(competing_risks, name)
    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend="aot_eager")
    for row_count in (30, 41):
        _, log_hz, labels = make_inputs(form, row_count, ("start", "strata"), dtype=torch.float32)
        log_hz, labels = log_hz.to(device), move_to_device(labels, device)
        expected = compute_value_and_gradient(loss, log_hz, **labels)
        assert_close(compute_value_and_gradient(compiled, log_hz, **labels), expected)

    class Loss(torch.nn.Module):
        def forward(self, log_hz, labels):
            return loss(log_hz, **labels)

    exported = torch.export.export(Loss(), (log_hz, labels)).module()
    assert_close(exported(log_hz, labels), expected[0])
    mapped = torch.vmap(lambda values: loss(values, **labels))(torch.stack([log_hz, 2 * log_hz]))
    assert_close(mapped, torch.stack([expected[0], loss(2 * log_hz, **labels)]))
    with torch.autocast(device, torch.bfloat16):
        assert loss(log_hz, **labels) == expected[0]

    monkeypatch.setattr(deferred, "_reported", set())
    labels["event"][0] = -1
    with pytest.warns(UserWarning, match="event must be 0 .* or a cause"):
        assert compiled(log_hz.requires_grad_(), **labels).isnan()
        compiled(log_hz, **{**labels, "event": labels["event"].abs()})


@pytest.mark.parametrize("form", FORMS)
def test_cuda_graph_replays_with_new_labels(gpu, form):
    name, log_hz, labels = make_inputs(form, 500, ("start",))
    log_hz, labels = log_hz.to(gpu), move_to_device(labels, gpu)
    loss, graph = getattr(competing_risks, name), torch.cuda.CUDAGraph()
    loss(log_hz, **labels)
    with torch.cuda.graph(graph):
        value = loss(log_hz, **labels)
    labels["event"].copy_(labels["event"].flip(0))
    graph.replay()
    assert value == loss(log_hz, **labels)


@requires_torchscript
@pytest.mark.parametrize("form", FORMS)
def test_torchscript_matches_eager(form):
    name, log_hz, labels = make_inputs(form)
    loss = getattr(competing_risks, name)
    assert torch.jit.script(loss)(log_hz, **labels) == loss(log_hz, **labels)


@pytest.mark.parametrize(
    "function",
    [
        competing_risks.neg_fine_gray_log_likelihood,
        competing_risks.baseline_fine_gray_function,
        reference.competing_risks.neg_fine_gray_log_likelihood,
    ],
)
def test_boolean_event_cannot_hold_a_second_cause(function):
    with pytest.raises(TypeError, match="cause=2 requires the cause codes"):
        function(torch.zeros(2), torch.tensor([True, False]), torch.tensor([1, 2]), cause=2)
