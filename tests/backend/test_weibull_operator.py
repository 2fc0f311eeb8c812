"""The Weibull kernels agree with the plain-PyTorch reference, on extreme values too."""

import itertools

import pytest
import torch
from torch import inf, nan
from torch.testing import assert_close

import survext
from survext._common.loss_inputs import WeibullInputs
from survext.ops.weibull import native_loss
from survext.reference import weibull as reference
from tests.support.backends import (
    DTYPES,
    assert_matches_reference,
    compute_value_and_gradient,
    move_to_device,
)


def compute_reference_loss(log_params, reduction="mean", **labels):
    labels = dict.fromkeys(["start", "strata", "weight", "time_upper"]) | labels
    return reference.compute_loss(WeibullInputs(log_params, **labels, reduction=reduction), False)


def get_native_loss(backend):
    return lambda log_params, **inputs: survext.neg_log_likelihood_weibull(
        log_params.to(backend.device), **move_to_device(inputs, backend.device), checks=False
    ).cpu()


@pytest.mark.sanitize
@pytest.mark.parametrize("column_count", [1, 2])
def test_validity_matches_the_rules_in_python(native_backend, column_count):
    losses = []
    for parameter, event, time, start, weight in itertools.product(
        [0.5, nan], [0, 1, 2], [0, 1], [-1, 1], [0, 1]
    ):
        table = torch.tensor([[0.0, 0, 1, 3, 0, 1]]).repeat(300, 1)
        table[257, 1:] = torch.tensor([parameter, event, time, start, weight])
        labels = dict(zip(["event", "time", "start", "weight"], table.T[2:], strict=True))
        actual, expected = (
            compute_value_and_gradient(loss, table[:, 2 - column_count : 2], **labels)
            for loss in (get_native_loss(native_backend), compute_reference_loss)
        )
        assert_close(actual, expected, equal_nan=True)
        losses.append(actual[0])
    assert 0 < torch.stack(losses).isnan().sum() < len(losses)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("time_dtype", [torch.float32, torch.float64, torch.int64])
@pytest.mark.parametrize("names", [(), ("start",), ("weight",), ("start", "weight", "time_upper")])
def test_many_tiles_match_the_reference(native_backend, names, time_dtype, dtype):
    row_count = 20_011 if dtype == torch.float32 else 531
    start, duration, width = (10 ** (4 * torch.rand(3, row_count))).to(time_dtype)
    options = {"start": start - 2, "weight": torch.rand(row_count), "time_upper": start + duration}
    options["time_upper"] += width * torch.randint(2, (row_count,))
    assert_matches_reference(
        get_native_loss(native_backend),
        compute_reference_loss,
        (torch.randn(2, row_count).T / 3 + torch.tensor([8, 0])).to(dtype),
        event=torch.rand(row_count) < 0.6,
        time=start + duration,
        **{name: options[name] for name in names},
    )


@pytest.mark.parametrize("time", [1e-300, 1e-40, 1e40, 1e300])
def test_times_beyond_float32_are_not_rounded(native_backend, time):
    time = torch.tensor([time, time], dtype=torch.float64)
    assert_matches_reference(
        get_native_loss(native_backend),
        compute_reference_loss,
        torch.tensor([[0, -6.0], [1, -7]]),
        event=torch.ones(2),
        time=time,
        start=time / 4,
        time_upper=time * torch.tensor([1, 3]),
    )


@pytest.mark.parametrize("column_count", [1, 2])
def test_infinite_log_scale_is_a_hazard_of_zero(native_backend, column_count):
    log_params = torch.tensor([[inf, 0.5], [0, 0]])[:, :column_count]
    loss, time = get_native_loss(native_backend), torch.tensor([2, 3])
    value, gradient = compute_value_and_gradient(
        loss, log_params, event=torch.zeros(2), time=time, start=time - 1, reduction="sum"
    )
    assert value == pytest.approx(1) and not gradient[0].any() and gradient.isfinite().all()
    assert loss(log_params, event=torch.ones(2), time=time) == inf


def test_operators_pass_opcheck():
    time = torch.rand(9) + 1
    log_params = torch.randn(9, 2, requires_grad=True)
    inputs = WeibullInputs(log_params, time > 1.5, time, time / 2, None, None, time + 1, "mean")
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    torch.library.opcheck(native_loss.forward_operator, (*inputs, False), test_utils=checks)


@pytest.mark.parametrize("checks", [None, True])
def test_reduce_overhead_mode_matches_eager(gpu, checks):
    event, time = torch.rand(200, device=gpu) < 0.6, torch.rand(200, device=gpu) + 0.1

    def compute_loss(log_params):
        return survext.neg_log_likelihood_weibull(log_params, event, time, checks=checks)

    torch.compiler.reset()
    compiled = torch.compile(compute_loss, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        log_params = 0.1 * torch.randn(200, 2, device=gpu)
        torch.compiler.cudagraph_mark_step_begin()
        actual = [result.clone() for result in compute_value_and_gradient(compiled, log_params)]
        assert_close(actual, list(compute_value_and_gradient(compute_loss, log_params)))
