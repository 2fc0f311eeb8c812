"""Tensors whose values are not plainly in their storage give the right result, or TypeError."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import AsyncCollectiveTensor, all_reduce
from torch.distributed.tensor import Replicate, distribute_tensor, init_device_mesh
from torch.testing import assert_close

import survext
from tests.support.input_factories import LOSS_NAMES, make_public_loss_inputs

HORIZON = torch.tensor([3.0, 6.0])

# Every public route to a kernel, as a function of (score, event, time).
FUNCTIONS = {
    "cox": survext.neg_partial_log_likelihood,
    "risk_sets": lambda score, *labels: survext.RiskSets(*labels).loss(score),
    "flexible": lambda score, *labels: survext.neg_log_likelihood(
        score[:, None], *labels, torch.zeros(1)
    ),
    "weibull": survext.neg_log_likelihood_weibull,
    "distributed_vector": survext.distributed.neg_partial_log_likelihood,
    "distributed_grid": lambda score, *labels: survext.distributed.neg_partial_log_likelihood(
        score[:, None], *labels, eval_time=torch.zeros(1)
    ),
    "baseline": lambda *args: survext.baseline_survival_function(*args)["baseline_survival"],
    "ipcw": lambda score, *labels: survext.get_ipcw(*labels),
    "cindex": lambda *args: survext.ConcordanceIndex()(*args),
    "auc": lambda *args: survext.Auc()(*args, new_time=HORIZON),
    "auc_default_times": lambda *args: survext.Auc()(*args),
}
for_each_function = pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
for_each_argument = pytest.mark.parametrize("index", range(3), ids=["score", "event", "time"])


class TaggedTensor(torch.Tensor):
    """A subclass with ordinary storage, as imaging libraries return."""


def make_negated_view(tensor):
    view = torch.complex(tensor, -tensor).conj().imag
    assert view.is_neg()
    return view


def reduce_asynchronously(tensor):
    reduced = all_reduce(tensor, "sum", dist.group.WORLD)
    assert isinstance(reduced, AsyncCollectiveTensor)
    return reduced


@pytest.fixture(scope="module", autouse=True)
def _start_single_rank_group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def make_arguments():
    return [torch.randn(60), (torch.rand(60) < 0.6).float(), 10 * torch.rand(60)]


@for_each_function
@for_each_argument
@pytest.mark.parametrize(
    "wrap",
    [make_negated_view, reduce_asynchronously, lambda tensor: tensor.as_subclass(TaggedTensor)],
    ids=["negated_view", "async_collective", "subclass"],
)
def test_wrapped_argument_gives_the_result_of_a_plain_one(function, index, wrap):
    arguments = make_arguments()
    expected = function(*arguments)
    arguments[index] = wrap(arguments[index])
    assert function(*arguments).tolist() == expected.tolist()
    arguments[index].sum()  # Waits for the collective, if `function` ignores this argument.


@for_each_function
def test_zero_tensor_score_gives_the_result_of_zeros(function):
    _, *labels = make_arguments()
    assert_close(
        function(torch._efficientzerotensor(60), *labels), function(torch.zeros(60), *labels)
    )


@for_each_function
def test_dtensor_raises_type_error(function):
    mesh = init_device_mesh("cpu", (1,))
    arguments = [distribute_tensor(each, mesh, [Replicate()]) for each in make_arguments()]
    with pytest.raises(TypeError, match="got a DTensor"):
        function(*arguments)


@pytest.mark.parametrize("name", ["cox", "flexible", "baseline", "distributed_grid"])
@pytest.mark.parametrize(
    "wrap",
    [make_negated_view, lambda tensor: torch._efficientzerotensor(tensor.shape)],
    ids=["negated_view", "zero_tensor"],
)
def test_lazy_grad_output_gives_the_gradient_of_a_plain_one(name, wrap):
    score, *labels = make_arguments()
    value = FUNCTIONS[name](score.requires_grad_(), *labels)
    grad_output = wrap(torch.full_like(value, 0.5))
    (actual,) = torch.autograd.grad(value, score, grad_output, retain_graph=True)
    assert_close(actual.clone(), *torch.autograd.grad(value, score, grad_output.clone()))


@pytest.mark.parametrize("name", ["baseline", "ipcw"])
def test_functions_work_inside_torch_func_grad(name):
    score, *labels = make_arguments()

    def compute_objective(score):
        return FUNCTIONS[name](score, *labels).sum() * score.sum()

    (expected,) = torch.autograd.grad(compute_objective(score.requires_grad_()), score)
    assert_close(torch.func.grad(compute_objective)(score.detach()), expected)


@pytest.mark.parametrize("loss_name", LOSS_NAMES)
def test_tensor_that_outlived_a_transform_is_accepted(loss_name):
    loss, inputs = make_public_loss_inputs(loss_name)
    log_hz, escaped = inputs.pop("log_hz"), []
    torch.func.grad(lambda wrapper: escaped.append(wrapper) or wrapper.sum())(log_hz)
    assert loss(escaped[0], **inputs) == loss(log_hz, **inputs)
