"""The piecewise-exponential and discrete-time losses, for one or many outcomes and for causes."""

import math
import warnings

import pytest
import torch
from torch import inf, nan, tensor
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.testing import assert_close

from survext._validation import deferred
from tests.support.backends import DTYPES, assert_matches_reference, compute_value_and_gradient
from tests.support.input_factories import FLEXIBLE_OPTIONS, LAYOUTS, make_strided
from tests.support.r_oracle import R_LIKELIHOODS, to_float64
from tests.support.step_hazards import (
    BRUTE_FORCE_LOSSES,
    fit_by_newton,
    get_loss,
    make_step_inputs,
)

ALL_OPTIONS = FLEXIBLE_OPTIONS[-1]
parametrize_model = pytest.mark.parametrize("name", ["piecewise", "discrete"])
parametrize_loss = pytest.mark.parametrize("name", ["piecewise", "discrete", "causes"])
parametrize_dataset = pytest.mark.parametrize(
    "dataset_name", ["lung", "veteran", "flchain_delayed"]
)


def assert_native_matches_reference(backend, name, inputs, reduction="mean"):
    loss, reference_loss = get_loss(backend, name), get_loss(None, name)
    assert_matches_reference(loss, reference_loss, **inputs, reduction=reduction)


@parametrize_dataset
@parametrize_model
def test_fit_matches_r(any_backend, name, dataset_name):
    dataset = R_LIKELIHOODS[dataset_name]
    x, labels = to_float64(dataset["x"]), {"event": tensor(dataset["event"])}
    if name == "piecewise":
        fit = dataset["piecewise_exponential"]
        expected = to_float64(fit["coef"] + fit["log_hazard"])
        labels |= {"time": to_float64(dataset["stop"]), "cuts": to_float64(dataset["cuts"])}
        labels |= {"start": to_float64(dataset["start"])} if dataset["start"] else {}
    else:
        fit = dataset["discrete_time"]
        expected = to_float64(fit["coef"] + fit["intercept"])
        labels["interval"] = tensor(fit["last_interval"])
        labels["first_interval"] = tensor(fit["first_interval"])

    def compute_loss(parameters):
        log_hz = (x @ parameters[: x.shape[1]])[:, None] + parameters[x.shape[1] :]
        return get_loss(any_backend, name)(log_hz, **labels, reduction="sum")

    assert compute_loss(expected).item() == pytest.approx(-fit["loglik"], rel=1e-12)
    assert_close(fit_by_newton(compute_loss, expected.round(decimals=1)), expected)


@parametrize_model
@pytest.mark.parametrize("options", FLEXIBLE_OPTIONS, ids="-".join)
@pytest.mark.parametrize("column_count", [1, 2, 5, 41])
def test_loss_and_gradient_match_brute_force(any_backend, name, options, column_count):
    for seed, (row_count, reduction) in enumerate([(35, "none"), (19, "mean"), (1, "sum")]):
        inputs = make_step_inputs(name, row_count, column_count, options, seed=seed)
        assert_matches_reference(
            get_loss(any_backend, name), BRUTE_FORCE_LOSSES[name], **inputs, reduction=reduction
        )


def test_discrete_loss_equals_formula_of_pycox(any_backend):
    inputs = make_step_inputs("discrete", 200, 9)
    logits, index = inputs["log_hz"], inputs["interval"].clamp_min_(0)[:, None]
    target = torch.zeros_like(logits).scatter(1, index, inputs["event"][:, None].double())
    terms = binary_cross_entropy_with_logits(logits, target, reduction="none")
    expected = terms.cumsum(1).gather(1, index).mean()
    assert_close(get_loss(any_backend, "discrete")(**inputs), expected, rtol=1e-14, atol=0)


@parametrize_loss
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "shape", [(531, 4, None), (277, 7, None), (150, 100, None), (45, 37, 9), (3, 5, 301)], ids=str
)
def test_each_dtype_and_shape_matches_reference(native_backend, name, dtype, shape):
    for seed, options in enumerate([(), ALL_OPTIONS]):
        inputs = make_step_inputs(name, *shape[:2], options, shape[2], seed, dtype)
        assert_native_matches_reference(native_backend, name, inputs)


@pytest.mark.sanitize
@parametrize_model
@pytest.mark.parametrize("outcome_count", [None, 2])
def test_very_wide_rows_keep_their_accuracy(native_backend, name, outcome_count):
    inputs = make_step_inputs(name, 3, 11_000, (), outcome_count, dtype=torch.float32)
    inputs["log_hz"].fill_(-1.1)
    assert_native_matches_reference(native_backend, name, inputs)


@parametrize_loss
def test_several_threads_match_reference(native_backend, name):
    inputs = make_step_inputs(name, 2501, 3, ALL_OPTIONS, 11, dtype=torch.float32)
    thread_count = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        assert_native_matches_reference(native_backend, name, inputs)
    finally:
        torch.set_num_threads(thread_count)


@parametrize_model
@pytest.mark.parametrize("is_shared", [False, True])
def test_many_outcomes_equal_separate_calls(any_backend, name, is_shared):
    inputs = make_step_inputs(name, 70, 5, ALL_OPTIONS, outcome_count=4)
    inputs["weight"][:, 2] = 0  # This outcome has no rows, and counts as 0 in the mean.
    if is_shared:
        inputs["event"] &= inputs["event"][:, :1]
        for key in inputs.keys() - {"log_hz", "event", "cuts"}:
            inputs[key] = inputs[key][:, 0]
    loss = get_loss(any_backend, name)

    def compute_separately(log_hz, reduction, **labels):
        columns = [
            {key: value[:, t] if value.ndim == 2 else value for key, value in labels.items()}
            for t in range(4)
        ]
        losses = [loss(log_hz[:, :, t], **columns[t], reduction=reduction) for t in range(4)]
        stacked = torch.stack(losses, -1)
        return {"none": stacked, "sum": stacked.sum(), "mean": stacked.mean()}[reduction]

    for reduction in ("none", "sum", "mean"):
        assert_matches_reference(loss, compute_separately, **inputs, reduction=reduction)


def test_competing_risks_add_the_losses_of_the_causes(any_backend):
    def compute_separately(log_hz, event, reduction, **labels):
        loss = BRUTE_FORCE_LOSSES["piecewise"]
        losses = [
            loss(log_hz[:, :, c], event == c + 1, **labels, reduction=reduction) for c in range(3)
        ]
        return torch.stack(losses, -1) if reduction == "none" else sum(losses)

    inputs = make_step_inputs("causes", 30, 4, ALL_OPTIONS)
    for reduction in ("none", "sum", "mean"):
        assert_matches_reference(
            get_loss(any_backend, "causes"), compute_separately, **inputs, reduction=reduction
        )


@pytest.mark.sanitize
@parametrize_model
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("column_count", [6, 40])
def test_each_layout_matches_reference(native_backend, name, dtype, column_count):
    inputs = make_step_inputs(name, 141, column_count, ALL_OPTIONS, dtype=dtype)
    for make_layout in LAYOUTS:
        views = {key: make_layout(value) for key, value in inputs.items()}
        assert_native_matches_reference(native_backend, name, views, "none")
    inputs = make_step_inputs(name, 13, column_count, ALL_OPTIONS, 11, dtype=dtype)
    log_hz = inputs.pop("log_hz")
    for order in [(0, 2, 1), (2, 1, 0), (1, 0, 2)]:
        views = {key: value.t().contiguous().t() for key, value in inputs.items()}
        views["log_hz"] = log_hz.permute(order).contiguous().permute(order)
        assert_native_matches_reference(native_backend, name, views, "none")
    assert_native_matches_reference(native_backend, name, inputs | {"log_hz": make_strided(log_hz)})


@pytest.mark.parametrize(
    "dtype",
    [torch.int64, torch.int32, torch.int16, torch.uint8, torch.float16, torch.float32],
    ids=str,
)
def test_each_label_dtype_gives_the_same_loss(any_backend, dtype):
    log_hz, event = torch.randn(40, 4), torch.rand(40) < 0.6
    time, cuts = torch.randint(1, 9, (40,)), tensor([2, 3, 6])
    for name, labels in {
        "piecewise": {"event": event, "time": time, "start": time // 2, "cuts": cuts},
        "discrete": {"event": event, "interval": time % 4, "first_interval": time % 4 // 2},
    }.items():
        expected = BRUTE_FORCE_LOSSES[name](log_hz.double(), **labels).float()
        cast = {key: value.to(dtype)[:, None] for key, value in labels.items()}
        assert_close(get_loss(any_backend, name)(log_hz, **cast), expected)


@pytest.mark.parametrize("origin", [2**24, 2**40, 1_700_000_000 * 10**9])
def test_large_integer_times_stay_distinct(any_backend, origin):
    start = origin + torch.randint(-3, 20, (30,))
    assert_matches_reference(
        get_loss(any_backend, "piecewise"),
        BRUTE_FORCE_LOSSES["piecewise"],
        torch.randn(30, 5),
        event=torch.rand(30) < 0.6,
        time=start + torch.randint(1, 15, (30,)),
        start=start,
        cuts=origin + tensor([1, 3, 8, 21]),
        reduction="none",
    )


def test_no_hazard_accrues_before_time_zero(any_backend):
    labels = {"event": tensor([0, 1]), "time": tensor([1.5, 0]), "start": tensor([-2.0, -1])}
    log_hz, cuts = tensor([[0.0, 1], [3, nan]]), tensor([1.0])
    terms = get_loss(any_backend, "piecewise")(log_hz, **labels, cuts=cuts, reduction="none")
    assert_close(terms, tensor([1 + math.e / 2, -3]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("logit", [-1000, -30, -1e-3, 0.7, 30, 1000])
def test_discrete_terms_have_relative_accuracy_at_any_logit(any_backend, logit, dtype):
    def softplus(x):
        return max(x, 0) + math.log1p(math.exp(-abs(x)))

    logits = torch.full((2, 2), logit, dtype=dtype, requires_grad=True)
    labels = {"event": tensor([1, 0]), "interval": tensor([0, 1])}
    terms = get_loss(any_backend, "discrete")(logits, **labels, reduction="none")
    terms.sum().backward()
    tolerance = {"rtol": 1e-6 if dtype == torch.float32 else 1e-14, "atol": 0}
    assert_close(terms, tensor([softplus(-logit), 2 * softplus(logit)], dtype=dtype), **tolerance)
    hazard, survival = math.exp(-softplus(-logit)), math.exp(-softplus(logit))
    assert_close(logits.grad, tensor([[-survival, 0], [hazard, hazard]], dtype=dtype), **tolerance)


def test_negative_infinity_is_zero_hazard(any_backend):
    labels = {"event": tensor([1, 1]), "time": tensor([1.5, 0.5]), "cuts": tensor([1.0])}
    terms, gradient = compute_value_and_gradient(
        get_loss(any_backend, "piecewise"),
        tensor([[-inf, 0], [-inf, 0]]),
        **labels,
        reduction="none",
    )
    assert terms.tolist() == [0.5, inf]
    assert gradient.tolist() == [[0, -0.125], [0, 0]]


@parametrize_loss
@pytest.mark.parametrize("column_count", [6, 40])
@pytest.mark.parametrize("invalid_value", [nan, inf])
def test_unused_elements_and_masked_rows_are_ignored(
    any_backend, name, column_count, invalid_value
):
    inputs = make_step_inputs(name, 60, column_count, ALL_OPTIONS)
    loss = get_loss(any_backend, name)
    expected = compute_value_and_gradient(loss, **inputs)
    is_unused, is_masked = expected[1] == 0, inputs["weight"] == 0
    assert 0.2 < is_unused.double().mean() < 0.95
    assert is_masked.any()
    inputs["log_hz"][is_unused] = invalid_value
    for key in inputs.keys() - {"log_hz", "cuts", "weight"}:
        inputs[key] = inputs[key].double().masked_fill(is_masked, invalid_value)
    assert_close(compute_value_and_gradient(loss, **inputs, checks=True), expected, rtol=0, atol=0)


@parametrize_loss
@pytest.mark.parametrize("outcome_count", [None, 2])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_empty_batch_has_zero_loss(any_backend, name, outcome_count, reduction):
    inputs = make_step_inputs(name, 0, 3, ALL_OPTIONS, outcome_count)
    loss, gradient = compute_value_and_gradient(
        get_loss(any_backend, name), **inputs, reduction=reduction
    )
    assert loss.tolist() == ([] if reduction == "none" else 0)
    assert gradient.shape == inputs["log_hz"].shape


@parametrize_loss
def test_first_and_second_derivatives_match_finite_differences(any_backend, name):
    inputs = make_step_inputs(name, 4, 3, ALL_OPTIONS, outcome_count=2)
    log_hz = inputs.pop("log_hz").requires_grad_()

    def compute_loss(log_hz):
        return get_loss(any_backend, name)(log_hz, **inputs)

    assert torch.autograd.gradcheck(compute_loss, log_hz)
    assert torch.autograd.gradgradcheck(compute_loss, log_hz, fast_mode=True)


INVALID_LABELS = [
    ("piecewise", "cuts", 1.0),
    ("piecewise", "cuts", inf),
    ("piecewise", "cuts", nan),
    ("piecewise", "event", 2),
    ("piecewise", "time", -1),
    ("piecewise", "start", 1.5),
    ("piecewise", "weight", -1),
    ("discrete", "interval", 3),
    ("discrete", "interval", -1),
    ("discrete", "interval", 1.5),
    ("discrete", "interval", nan),
    ("discrete", "first_interval", 2),
    ("discrete", "first_interval", -1),
    ("discrete", "event", 2),
    ("causes", "event", 3),
    ("causes", "event", 0.5),
    ("causes", "start", 1.5),
]


def make_invalid_inputs(name, argument, value):
    """Element 1 of `argument` is `value`, and every other is valid."""
    ones = torch.ones(20)
    inputs = {
        "log_hz": torch.zeros(20, 3, *[2] * (name == "causes")),
        "event": ones,
        "weight": ones,
    }
    if name == "discrete":
        inputs |= {"interval": ones, "first_interval": 0 * ones}
    else:
        inputs |= {"time": 1.5 * ones, "start": -2 * ones, "cuts": tensor([1.0, 2])}
    return inputs | {argument: inputs[argument].index_fill(0, tensor(1), value)}


@pytest.mark.parametrize(
    ("name", "argument", "value"),
    [*INVALID_LABELS, ("piecewise", "log_hz", nan), ("causes", "log_hz", nan)],
)
def test_invalid_value_raises_or_gives_nan(any_backend, name, argument, value):
    loss, inputs = get_loss(any_backend, name), make_invalid_inputs(name, argument, value)
    with pytest.raises(ValueError, match=rf"^{argument} is \S+ in (row|point) 1\b"):
        loss(**inputs, checks=True)
    for reduction in ("mean", "none"):
        results = compute_value_and_gradient(loss, **inputs, checks=False, reduction=reduction)
        assert all(result.isnan().all() for result in results)


@pytest.mark.parametrize(("name", "argument", "value"), INVALID_LABELS)
def test_invalid_label_warns_where_it_cannot_raise(
    native_backend, monkeypatch, name, argument, value
):
    monkeypatch.setattr(deferred, "_reported", set())
    inputs = make_invalid_inputs(name, argument, value)
    if native_backend.device == "cpu":
        monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    loss = get_loss(native_backend, name)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert loss(**inputs).isnan()
        assert loss(**make_invalid_inputs(name, "weight", 1)).isfinite()
    (warning,) = caught
    assert f" {argument} must be" in str(warning.message)


def test_first_cut_must_be_positive(any_backend):
    inputs = make_invalid_inputs("piecewise", "weight", 1) | {"cuts": tensor([0.0, 1])}
    with pytest.raises(ValueError, match=r"cuts is 0\.0 in point 0, but must be finite, above 0"):
        get_loss(any_backend, "piecewise")(**inputs, checks=True)


@pytest.mark.parametrize(
    ("name", "changes", "error", "message"),
    [
        ("piecewise", {"cuts": tensor([1.0, 2, 3])}, ValueError, r"cuts must have shape \(2,\)"),
        ("piecewise", {"cuts": to_float64([1, 2])}, TypeError, "cuts and time must have the same"),
        ("piecewise", {"log_hz": torch.zeros(20)}, ValueError, r"log_hz must have shape \(n, K\)"),
        ("piecewise", {"log_hz": torch.zeros(20, 3, 2)}, ValueError, "For competing risks, use"),
        ("piecewise", {"event": torch.ones(20, 3)}, ValueError, r"\(n, K, T\) for one of shape"),
        ("piecewise", {"reduction": "event_mean"}, ValueError, "reduction must be one of"),
        ("discrete", {"interval": torch.ones(19)}, ValueError, "interval must have 20 rows"),
        ("discrete", {"log_hz": torch.zeros(20, 0)}, ValueError, "logits must have shape"),
        ("causes", {"log_hz": torch.zeros(20, 3)}, ValueError, r"shape \(n, K, C\)"),
        ("causes", {"time": torch.ones(20, 2)}, ValueError, r"time must have shape \(n,\)"),
    ],
)
def test_invalid_argument_raises(any_backend, name, changes, error, message):
    with pytest.raises(error, match=message):
        get_loss(any_backend, name)(**make_invalid_inputs(name, "weight", 1) | changes)
