"""The Cox loss on small known cases, extreme hazards, unused entries and extreme times."""

import itertools
import math

import pytest
import torch
from torch import inf, nan, tensor
from torch.nn.functional import one_hot
from torch.testing import assert_close

from survext.reference import neg_partial_log_likelihood as reference_loss
from tests.support import brute_force
from tests.support.backends import DTYPES, assert_matches_reference, compute_value_and_gradient
from tests.support.input_factories import (
    COX_FORMS,
    COX_OPTIONS,
    expand_over_time,
    make_cox_inputs,
    select_rows,
)

pytestmark = pytest.mark.parametrize("form", COX_FORMS)
UNIX_TIME = 1_700_000_000


def run_small_case(
    any_backend, form, log_hz, event, time, reduction="sum", ties_method="efron", **arguments
):
    log_hz = tensor(log_hz, dtype=torch.float32, requires_grad=True)
    arguments = {
        name: tensor(values) for name, values in dict(arguments, event=event, time=time).items()
    }
    loss = any_backend.compute_cox_loss(
        **expand_over_time(form, log_hz, arguments["time"]),
        reduction=reduction,
        ties_method=ties_method,
        **arguments,
    )
    loss.sum().backward()
    return loss.tolist(), log_hz.grad.tolist()


@pytest.mark.parametrize(
    ("log_hz", "event", "time", "arguments", "expected"),
    [
        ([0.1, 0.2, 0.3], [1, 0, 1], [1, 2, 3], {}, 1.201943),
        *[([constant] * 3, [1] * 3, [1, 1, 2], {}, 1.791759) for constant in (0, 100, -110)],
        *[
            ([constant] * 3, [1] * 3, [1, 1, 2], {"ties_method": "breslow"}, 2.197225)
            for constant in (0, 100, -110)
        ],
        ([100, 0, 0, 0], [1] * 4, [1, 1, 2, 3], {"reduction": "mean"}, 100 / 3),
        ([2, 1, 0, -1], [1] * 4, [UNIX_TIME + t for t in (0, 10, 20, 30)], {}, 1.161057),
        ([2, 1, 0, -1], [1] * 4, [UNIX_TIME * 10**9 + t for t in range(4)], {}, 1.161057),
        ([0, 0, 0], [1, 1, 0], [2, 4, 5], {"start": [0, 3, 0]}, 1.386294),
        ([0, 0], [1, 0], [1, 2], {"weight": [1, 3]}, 1.386294),
        ([0, 0], [1, 0], [0, 1], {}, math.log(2)),
        ([0, 0], [1, 0], [-0.0, 0.0], {}, math.log(2)),
        ([0, 0, 0], [1, 0, 0], [0, 1, 1], {"start": [-2, -1, 0]}, math.log(2)),
    ],
)
def test_loss_matches_closed_form(any_backend, form, log_hz, event, time, arguments, expected):
    loss, gradient = run_small_case(any_backend, form, log_hz, event, time, **arguments)
    assert loss == pytest.approx(expected, rel=1e-6)
    assert all(map(math.isfinite, gradient))


def test_row_censored_at_event_time_is_at_risk(any_backend, form):
    for rows in itertools.permutations([(0, 1), (1, 1), (1, 2)]):
        loss, _ = run_small_case(any_backend, form, [0, 0, 0], *zip(*rows, strict=True))
        assert loss == pytest.approx(1.098612, rel=1e-6)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("reduction", ["sum", "mean", "event_mean"])
def test_empty_censored_or_single_row_batch_has_zero_loss(any_backend, form, reduction):
    assert run_small_case(any_backend, form, [], [], [], reduction) == (0, [])
    assert run_small_case(any_backend, form, [], [], [], reduction, start=[], strata=[]) == (0, [])
    assert run_small_case(any_backend, form, [0, 0], [0, 0], [1, 2], reduction) == (0, [0, 0])
    assert run_small_case(any_backend, form, [0, 0], [1, 1], [1, 2], reduction, weight=[0, 0]) == (
        0,
        [0, 0],
    )
    loss, gradient = run_small_case(any_backend, form, [0.3], [1], [1], reduction)
    assert [loss, *gradient] == pytest.approx([0, 0], abs=1e-15)


def test_negative_infinity_is_zero_hazard(any_backend, form):
    _, gradient = run_small_case(any_backend, form, [0, 0, -inf], [1, 1, 0], [1, 2, 3])
    assert gradient == pytest.approx([-0.5, 0.5, 0])
    assert run_small_case(any_backend, form, [-inf, 0], [1, 0], [1, 2]) == (inf, [0, 1])


def test_negative_infinity_entries_have_zero_gradient(any_backend, form):
    inputs = make_cox_inputs(form, 30, ("start",), distinct_time_count=8)
    is_zero_hazard = (torch.rand(inputs["log_hz"].shape) < 0.3) & ~inputs["event"].view(
        -1, *[1] * (form != "vector")
    )
    inputs["log_hz"][is_zero_hazard] = -inf
    assert_matches_reference(any_backend.compute_cox_loss, brute_force.compute_cox_loss, **inputs)
    assert not compute_value_and_gradient(any_backend.compute_cox_loss, **inputs)[1][
        is_zero_hazard
    ].any()


@pytest.mark.parametrize("log_hz", [[0, inf], [inf, 0], [-inf, -inf]])
def test_undefined_loss_and_gradient_are_nan(any_backend, form, log_hz):
    loss, gradient = run_small_case(any_backend, form, log_hz, [1, 0], [1, 2])
    assert math.isnan(loss)
    assert all(map(math.isnan, gradient))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("shift", [1e4, -1e4, 64.0])
def test_loss_is_invariant_to_log_hz_shift(native_backend, form, dtype, shift):
    inputs = make_cox_inputs(form, 90, COX_OPTIONS[-1], distinct_time_count=20, dtype=dtype)
    log_hz = (inputs.pop("log_hz") * 256).round() / 256
    assert_matches_reference(
        lambda x, **arguments: native_backend.compute_cox_loss(x + shift, **arguments),
        reference_loss,
        log_hz,
        **inputs,
    )


@pytest.mark.parametrize("options", [(), ("start",), COX_OPTIONS[-1]], ids="-".join)
@pytest.mark.parametrize("direction", [1, -1])
def test_risk_set_sums_of_very_different_magnitude_match_brute_force(
    any_backend, form, options, direction
):
    inputs = make_cox_inputs(form, 150, options, distinct_time_count=40)
    log_hz_offset = direction * 1000 * (inputs["time"] // 8)
    inputs["log_hz"] += log_hz_offset.view(-1, *[1] * (form != "vector"))
    assert_matches_reference(
        any_backend.compute_cox_loss, brute_force.compute_cox_loss, **inputs, reduction="none"
    )


@pytest.mark.parametrize("large_log_hz", [50, 1000, 3e38])
def test_large_hazard_outside_risk_set_causes_no_cancellation(any_backend, form, large_log_hz):
    for rows in (
        {"event": [0, 1, 0, 1], "start": [0, 0, 0, 0], "time": [1, 3, 4, 0.5]},
        {"event": [0, 1, 0, 1], "start": [5, 0, 0, 5], "time": [9, 3, 4, 6]},
    ):
        rows["start"] = [float(t) for t in rows["start"]]
        terms, gradient = run_small_case(
            any_backend, form, [large_log_hz, 0, 0, 0], reduction="none", **rows
        )
        assert terms == pytest.approx([0, math.log(2), 0, large_log_hz], rel=1e-6)
        assert gradient == pytest.approx([1, -0.5, 0.5, -1], rel=1e-6)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("invalid_value", [nan, inf])
def test_entries_outside_risk_sets_are_ignored(any_backend, form, dtype, invalid_value):
    inputs = make_cox_inputs(form, 45, COX_OPTIONS[-1], distinct_time_count=12, dtype=dtype)
    expected = compute_value_and_gradient(any_backend.compute_cox_loss, **inputs)
    time, is_active = inputs["time"], inputs["weight"] > 0
    is_at_risk = (inputs["start"][:, None] < time) & (time <= time[:, None]) & is_active[:, None]
    is_used = (
        is_at_risk & (inputs["strata"][:, None] == inputs["strata"]) & inputs["event"] & is_active
    )
    if form == "grid":
        column = ((inputs["eval_time"] <= time[:, None]).sum(1) - 1).clamp_min(0)
        is_used = is_used.float() @ one_hot(column, len(inputs["eval_time"])).float() > 0
    is_unused = ~is_used.any(1) if form == "vector" else ~is_used
    assert is_unused.any()
    inputs["log_hz"][is_unused] = invalid_value
    actual = compute_value_and_gradient(any_backend.compute_cox_loss, **inputs, checks=True)
    assert_close(actual, expected, rtol=0, atol=0)
    assert not actual[1][is_unused].any()


def test_zero_weight_rows_are_masked(any_backend, form):
    inputs = make_cox_inputs(form, 60, COX_OPTIONS[-1], distinct_time_count=10)
    is_masked = inputs["weight"] == 0
    expected = any_backend.compute_cox_loss(**select_rows(inputs, ~is_masked))
    for name in ("log_hz", "event", "time", "start", "strata"):
        inputs[name] = inputs[name].double()
        inputs[name][is_masked] = nan
    assert is_masked.any()
    assert_close(any_backend.compute_cox_loss(**inputs, checks=True), expected)


@pytest.mark.parametrize(
    "times",
    [
        tensor([0, 5e-324, 1e-300, 1, 1 + 2**-52, 1e300], dtype=torch.float64),
        tensor([0, 1, 2**53, 2**53 + 1, 2**63 - 2, 2**63 - 1]),
    ],
    ids=["float64", "int64"],
)
def test_full_range_times_and_strata_match_brute_force(any_backend, form, times):
    inputs = make_cox_inputs(form, 80)
    index = torch.randint(1, len(times), (80,))
    inputs["time"], inputs["start"] = times[index], times[(index * torch.rand(80)).long()]
    if form == "grid":
        inputs.update(log_hz=inputs["log_hz"][:, :4], eval_time=times[[0, 2, 3, 5]])
    inputs["strata"] = tensor([-(2**63), 2**63 - 1, 2**63 - 2])[torch.randint(3, (80,))]
    assert_matches_reference(
        any_backend.compute_cox_loss, brute_force.compute_cox_loss, **inputs, reduction="none"
    )


@pytest.mark.parametrize("stratum_stride", [1, 2**20, 2**45])
def test_times_that_differ_only_in_low_bits_stay_distinct(native_backend, form, stratum_stride):
    """The sort key exceeds 64 bits, and `stratum_stride` varies how many the strata need."""
    inputs = make_cox_inputs(form, 120, ("strata",), distinct_time_count=30)
    inputs["time"] = 2**62 // inputs["time"].long() + torch.randint(3, (120,))
    if form == "grid":
        inputs["eval_time"] = 2**62 // torch.arange(19, 0, -1)
    inputs["strata"] *= stratum_stride
    assert_matches_reference(
        native_backend.compute_cox_loss, brute_force.compute_cox_loss, **inputs, reduction="none"
    )


def test_large_common_log_hazard_loses_no_precision(any_backend, form):
    loss, gradient = run_small_case(any_backend, form, [1e17] * 3, [1, 1, 0], [1, 2, 3])
    assert [loss, *gradient] == pytest.approx([math.log(6), -2 / 3, -1 / 6, 5 / 6], rel=1e-6)


@pytest.mark.parametrize("log_hz_offset", [0, 60, -60])
def test_weights_at_their_limits_match_reference(native_backend, form, log_hz_offset):
    inputs = make_cox_inputs(form, 40, distinct_time_count=10, dtype=torch.float32)
    inputs["log_hz"] += log_hz_offset
    for limits in ([1e-20], [1e10], [1e-20, 1e10]):
        inputs["weight"] = tensor(limits, dtype=torch.float64).repeat(40)[:40]
        assert_matches_reference(
            native_backend.compute_cox_loss, reference_loss, **inputs, reduction="event_mean"
        )
