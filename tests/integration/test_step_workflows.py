"""The step-hazard models from times to curves, on simulations, and under PyTorch's features."""

import pytest
import torch
from torch import tensor
from torch.testing import assert_close

from survext._common.loss_inputs import LikelihoodInputs
from survext.data import compute_quantile_edges, discretize_time
from survext.loss import competing_risks, discrete, piecewise
from survext.ops.likelihood import native_loss
from tests.support.backends import compute_value_and_gradient, move_to_device
from tests.support.step_hazards import LOSSES, make_step_inputs

ROW_COUNT, HAZARD = 50_000, 0.3
TOLERANCE = 0.012  # About four standard errors of an estimated survival probability.
parametrize_loss = pytest.mark.parametrize("name", list(LOSSES))


def simulate(censoring):
    """Returns `event` and `time` under a constant hazard."""
    event_time = torch.empty(ROW_COUNT, dtype=torch.float64).exponential_(HAZARD)
    censoring_time = {
        "spread": torch.rand(ROW_COUNT).double() * 8,
        "study_end": tensor(4.3).double(),
        "two_cohorts": torch.where(torch.rand(ROW_COUNT) < 0.5, 2.1, 6).double(),
        "months": torch.randint(36, 73, (ROW_COUNT,)).double() / 12,
        "years": torch.randint(1, 7, (ROW_COUNT,)).double(),
    }[censoring]
    return event_time <= censoring_time, event_time.minimum(censoring_time)


def fit_intercepts(loss, shape, *labels, **options):
    """Returns the (1, *shape) output that maximizes the likelihood of all the rows."""
    parameters = torch.full(shape, -1.0, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.LBFGS([parameters], max_iter=100, line_search_fn="strong_wolfe")

    def compute_loss():
        optimizer.zero_grad()
        value = loss(parameters.expand(ROW_COUNT, *shape), *labels, **options)
        value.backward()
        return value

    optimizer.step(compute_loss)
    return parameters.detach()[None]


def assert_is_true_survival(survival, times):
    assert_close(survival[0], (-HAZARD * times).exp(), rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize("censoring", ["spread", "study_end", "two_cohorts"])
def test_both_models_recover_survival_from_quantile_edges(censoring):
    event, time = simulate(censoring)
    edges = compute_quantile_edges(event, time, 8)
    log_hz = fit_intercepts(piecewise.neg_log_likelihood, (8,), event, time, edges[:-1])
    assert_is_true_survival(piecewise.survival_function(log_hz, edges, edges[:-1]), edges)
    logits = fit_intercepts(discrete.neg_log_likelihood, (8,), *discretize_time(event, time, edges))
    assert_is_true_survival(discrete.survival_function(logits), edges)


def test_study_end_inside_an_interval_raises_only_for_discrete_time():
    event, time = simulate("study_end")
    edges = tensor([2.0, 4, 6]).double()
    with pytest.raises(ValueError, match="inside interval 2"):
        discretize_time(event, time, edges)
    log_hz = fit_intercepts(piecewise.neg_log_likelihood, (3,), event, time, edges[:-1])
    assert_is_true_survival(piecewise.survival_function(log_hz, edges[:2], edges[:-1]), edges[:2])
    assert log_hz[0, 2].exp().item() == pytest.approx(HAZARD, rel=0.15)


def test_whole_years_recover_survival():
    event, time = simulate("years")
    year = time.ceil().long()
    edges = compute_quantile_edges(event, year, 6)
    assert edges.tolist() == [1, 2, 3, 4, 5, 6]
    logits = fit_intercepts(discrete.neg_log_likelihood, (6,), *discretize_time(event, year, edges))
    assert_is_true_survival(discrete.survival_function(logits), edges.double())
    with pytest.raises(ValueError, match=r"use survext\.loss\.piecewise"):
        discretize_time(event, year, compute_quantile_edges(event, year, 3))

    cuts, lower = compute_quantile_edges(event, year, 3)[:-1], year - event.long()
    log_hz = fit_intercepts(piecewise.neg_log_likelihood, (3,), event, lower, cuts, time_upper=year)
    assert_is_true_survival(piecewise.survival_function(log_hz, edges, cuts), edges.double())


@pytest.mark.parametrize("interval_count", [10, 24])
def test_monthly_censoring_recovers_survival(interval_count):
    """The last nine months are concentrated censoring times, and must not take all nine cuts."""
    event, time = simulate("months")
    edges = compute_quantile_edges(event, time, interval_count)
    labels = discretize_time(event, time, edges)
    logits = fit_intercepts(discrete.neg_log_likelihood, (interval_count,), *labels)
    assert_is_true_survival(discrete.survival_function(logits), edges)


def test_rounded_censoring_times_recover_survival():
    event, time = simulate("spread")
    year, cuts, times = time.ceil(), tensor([1, 2, 4]), torch.arange(1, 7).double()
    lower = torch.where(event, year - 1, year - 0.5)
    log_hz = fit_intercepts(piecewise.neg_log_likelihood, (4,), event, lower, cuts, time_upper=year)
    assert_is_true_survival(piecewise.survival_function(log_hz, times, cuts), times)


def test_discrete_time_with_delayed_entry_recovers_survival():
    event, time = simulate("study_end")
    start = (torch.rand(ROW_COUNT).double() * 4 - 2).clamp_min(0)
    edges = compute_quantile_edges(event, time, 4)
    mask = start < time
    is_event, interval = discretize_time(event & mask, time, edges, start.minimum(time))
    first_interval = torch.searchsorted(torch.nn.functional.pad(edges[:-1], (1, 0)), start)
    options = {"first_interval": first_interval, "weight": mask.double()}
    logits = fit_intercepts(discrete.neg_log_likelihood, (4,), is_event, interval, **options)
    assert_is_true_survival(discrete.survival_function(logits), edges)


def test_competing_risks_recover_incidence():
    event, time = simulate("spread")
    cause = event * torch.where(torch.rand(ROW_COUNT) < 0.25, 1, 2)
    cuts, times = compute_quantile_edges(event, time, 3)[:-1], tensor([0.5, 2, 5]).double()
    log_hz = fit_intercepts(competing_risks.neg_piecewise_log_likelihood, (3, 2), cause, time, cuts)
    expected = -(-HAZARD * times).expm1()[:, None] * tensor([0.25, 0.75])
    incidence = competing_risks.piecewise_incidence_function(log_hz, times, cuts)
    assert_close(incidence[0], expected, rtol=0, atol=TOLERANCE)


def make_call(name, device, row_count=30):
    """Returns the loss, an (n, K, T) `log_hz`, and labels that use every option."""
    inputs = make_step_inputs(name, row_count, 5, ("start", "weight"), 4, dtype=torch.float32)
    if name == "piecewise":
        inputs["time_upper"] = inputs["time"].ceil()
    inputs = move_to_device(inputs, device)
    return LOSSES[name][0], inputs.pop("log_hz"), inputs


@parametrize_loss
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_compile_with_dynamic_rows_matches_eager(name, device, reduction):
    torch.compiler.reset()
    compiled = torch.compile(LOSSES[name][0], backend="aot_eager", fullgraph=True, dynamic=True)
    for row_count, stance in [(30, "default"), (47, "fail_on_recompile")]:
        loss, log_hz, labels = make_call(name, device, row_count)
        with torch.compiler.set_stance(stance):
            actual = compute_value_and_gradient(compiled, log_hz, **labels, reduction=reduction)
        assert_close(
            actual, compute_value_and_gradient(loss, log_hz, **labels, reduction=reduction)
        )


@parametrize_loss
def test_export_vmap_and_autocast_match_eager(name, device):
    loss, log_hz, labels = make_call(name, device)

    class Loss(torch.nn.Module):
        def forward(self, log_hz, labels):
            return loss(log_hz, **labels)

    exported = torch.export.export(Loss(), (log_hz, labels)).module()
    assert_close(exported(2 * log_hz, labels), loss(2 * log_hz, **labels))
    ensemble = torch.stack([log_hz, -log_hz])
    compute_gradient = torch.func.grad(lambda member: loss(member, **labels))
    expected = torch.stack([compute_gradient(member) for member in ensemble])
    assert_close(torch.vmap(compute_gradient)(ensemble), expected)
    with torch.autocast(device, torch.bfloat16):
        actual = loss(log_hz.bfloat16(), **labels)
    assert_close(actual, loss(log_hz.bfloat16().float(), **labels))


def test_opcheck_with_many_outcomes(device):
    _, log_hz, labels = make_call("piecewise", device)
    options = {"strata": None, "model": "piecewise", "has_cause_codes": False, "reduction": "none"}
    inputs = LikelihoodInputs(log_hz, labels.pop("cuts"), **labels, **options)
    torch.library.opcheck(native_loss.forward_operator, (*inputs, False))
    loss, state = native_loss.forward_operator(*inputs, False)
    torch.library.opcheck(native_loss.backward_operator, (torch.ones_like(loss), state, *inputs))


@parametrize_loss
def test_cuda_graph_replays_new_values(name, gpu):
    loss, log_hz, labels = make_call(name, gpu)
    expected = compute_value_and_gradient(loss, -log_hz, **labels, reduction="sum")
    graph, static_log_hz = torch.cuda.CUDAGraph(), log_hz.clone().requires_grad_()
    with torch.cuda.graph(graph):
        value = loss(static_log_hz, **labels, reduction="sum")
        (gradient,) = torch.autograd.grad(value / 4, static_log_hz)
    static_log_hz.detach().neg_()
    graph.replay()
    assert_close((value.detach(), gradient.cpu()), expected)


@parametrize_loss
def test_saved_memory_does_not_grow_with_the_intervals(name, device):
    def count_saved_bytes(column_count):
        inputs = make_step_inputs(name, 100, column_count, ("start",), 10, dtype=torch.float32)
        inputs = move_to_device(inputs, device)
        loss = LOSSES[name][0](inputs.pop("log_hz").requires_grad_(), **inputs)
        return loss.grad_fn.saved_tensors[0].nbytes

    assert count_saved_bytes(2) == count_saved_bytes(200) < 24 * 100 * 10


def test_large_gradient_keeps_its_values_and_layout():
    """A contiguous gradient of this size is allocated from the block cache."""
    inputs = make_step_inputs("discrete", 3000, 40, outcome_count=10, dtype=torch.float32)
    logits = inputs.pop("log_hz").requires_grad_()
    permuted = logits.detach().mT.contiguous().mT
    discrete.neg_log_likelihood(logits, **inputs).backward()
    compute_gradient = torch.func.grad(lambda x: discrete.neg_log_likelihood(x, **inputs))
    compute_gradient(-logits.detach())  # This must not reuse the memory of logits.grad.
    assert_close(logits.grad, compute_gradient(permuted))
    assert logits.grad.is_contiguous()
    assert compute_gradient(permuted).stride() == permuted.stride()
    assert_close(compute_gradient(logits.detach()), logits.grad, rtol=0, atol=0)
