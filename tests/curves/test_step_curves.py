"""Survival and incidence curves of the piecewise-exponential and discrete-time models."""

import pytest
import torch
from torch import inf, nan, tensor
from torch.testing import assert_close

from survext.loss import competing_risks, discrete, piecewise
from tests.support.step_hazards import compute_piecewise_loss

CUTS = tensor([0.5, 1, 2.5], dtype=torch.float64)
TIMES = tensor([3, 0, 0.25, 1, 1.75], dtype=torch.float64)
parametrize_given = pytest.mark.parametrize(
    "given", [None, 0.75, [0, 0.5, 0.75, 2, 4, -1]], ids=["none", "shared", "per_row"]
)


def compute_expected_survival(log_hz, given):
    start = tensor(given or 0, dtype=torch.float64).expand(len(log_hz))
    no_event = torch.zeros(len(log_hz))
    terms = [
        compute_piecewise_loss(log_hz, no_event, time.expand(len(log_hz)), CUTS, "none", start)
        for time in TIMES
    ]
    return (-torch.stack(terms, 1)).exp()


@parametrize_given
def test_piecewise_survival_matches_brute_force(device, given):
    log_hz = torch.randn(6, 4, 2, dtype=torch.float64)
    expected = torch.stack([compute_expected_survival(x, given) for x in log_hz.unbind(2)], 2)
    for values, curves in [(log_hz, expected), (log_hz[:, :, 0], expected[:, :, 0])]:
        actual = piecewise.survival_function(values.to(device), TIMES, CUTS, given=given)
        assert_close(actual.cpu(), curves)


@parametrize_given
def test_incidence_integrates_hazard_times_survival(device, given):
    log_hz = torch.randn(6, 4, 3, dtype=torch.float64) - 1
    midpoints = (torch.arange(3000).double() + 0.5) / 1000
    survival = piecewise.survival_function(log_hz.logsumexp(2), midpoints, CUTS, given=given)
    is_after_entry = midpoints > tensor(given or 0).reshape(-1, 1)
    density = (
        log_hz[:, torch.searchsorted(CUTS, midpoints)].exp()
        * (survival * is_after_entry)[..., None]
    )
    expected = torch.einsum("tm,nmc->ntc", (midpoints < TIMES[:, None]).double(), density) / 1000
    actual = competing_risks.piecewise_incidence_function(
        log_hz.to(device), TIMES, CUTS, given=given
    )
    assert_close(actual.cpu(), expected, rtol=0, atol=2e-6)
    total = actual.cpu().sum(2) + compute_expected_survival(log_hz.logsumexp(2), given)
    assert_close(total, torch.ones_like(total), rtol=0, atol=1e-14)


@pytest.mark.parametrize("has_given", [False, True])
@pytest.mark.parametrize(
    "compute_curves", [piecewise.survival_function, competing_risks.piecewise_incidence_function]
)
def test_blocks_of_rows_match_one_block(device, compute_curves, has_given):
    log_hz = torch.randn(9000, 4, 2, device=device)
    given = torch.rand(9000) if has_given else None
    expected = compute_curves(log_hz.double().requires_grad_(), TIMES, CUTS, given=given)
    assert_close(compute_curves(log_hz, TIMES, CUTS, given=given), expected.float())


@pytest.mark.parametrize("checks", [True, False])
def test_zero_infinite_and_unused_hazards(device, checks):
    log_hz = tensor([[[-inf, -inf], [1000, 0], [0, 0], [nan, nan]]], device=device)
    incidence = competing_risks.piecewise_incidence_function(log_hz, [0.5, 2], CUTS, checks)
    assert incidence.tolist() == [[[0, 0], [1, 0]]]
    assert piecewise.survival_function(log_hz[:, :, 0], [0.5, 2], CUTS, checks).tolist() == [[1, 0]]


@pytest.mark.parametrize(
    "compute_curves", [piecewise.survival_function, competing_risks.piecewise_incidence_function]
)
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("cuts", tensor([1.0, 1, 2])),
        ("new_time", [-1.0]),
        ("given", nan),
        ("new_log_hz", torch.full((1, 4, 2), nan)),
    ],
)
def test_invalid_value_raises_or_gives_nan(compute_curves, name, value):
    inputs = {"new_log_hz": torch.zeros(1, 4, 2), "new_time": [2], "cuts": CUTS, name: value}
    with pytest.raises(ValueError, match=f"^{name} is "):
        compute_curves(**inputs)
    assert compute_curves(**inputs, checks=False).isnan().all()


def test_curves_are_differentiable():
    log_hz = torch.randn(2, 4, 2, dtype=torch.float64, requires_grad=True)
    for compute_curves in piecewise.survival_function, competing_risks.piecewise_incidence_function:
        assert torch.autograd.gradcheck(compute_curves, (log_hz, TIMES, CUTS), fast_mode=True)
    assert torch.autograd.gradcheck(discrete.survival_function, log_hz, fast_mode=True)


@pytest.mark.parametrize("shape", [(5, 4), (5, 4, 3), (0, 4), (40_000, 4)], ids=str)
def test_discrete_survival_is_product_of_complements(device, shape):
    logits = torch.randn(shape, device=device) * 3
    expected = (1 - logits.double().sigmoid()).cumprod(1)
    assert_close(discrete.survival_function(logits), expected.float())


def test_discrete_survival_at_extreme_logits():
    logits = tensor([[-1000, -inf, 1000, inf]], dtype=torch.bfloat16)
    assert_close(discrete.survival_function(logits), tensor([[1.0, 1, 0, 0]]))


@pytest.mark.parametrize(
    "curve", [piecewise.survival_function, competing_risks.piecewise_incidence_function]
)
def test_python_times_compile_without_a_graph_break(curve):
    def predict(log_hz):
        return curve(log_hz, [0.7, 2], torch.tensor([1]), given=0.1)

    log_hz = torch.randn(3, 2, 2, dtype=torch.float64)
    compiled = torch.compile(predict, backend="aot_eager", fullgraph=True)
    assert_close(compiled(log_hz), predict(log_hz), rtol=1e-14, atol=0)
