"""The distributed Cox loss in real processes, against one process with the global batch."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor, all_gather_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from survext import neg_partial_log_likelihood as cox_loss
from survext.distributed import neg_partial_log_likelihood as distributed_cox_loss
from survext.distributed._collectives import all_gather_objects
from tests.support.backends import compute_value_and_gradient, move_to_device
from tests.support.input_factories import COX_OPTIONS, make_cox_inputs, make_outcome_columns
from tests.support.process_groups import get_local_rows, get_rank_device, select_local_inputs

parametrize_form = pytest.mark.parametrize("form", ["vector", "grid"])
SETTINGS = [{}, {"reduction": "none"}, {"reduction": "event_mean", "ties_method": "breslow"}]


def check_gradients(form, row_counts, options, settings):
    """Rank 1 never has an event. Entries of `row_counts` beyond the world size are ignored."""
    row_counts, device = row_counts[: dist.get_world_size()], get_rank_device()
    row_count, local_rows = sum(row_counts), get_local_rows(row_counts)
    inputs = make_cox_inputs(form, row_count, options, distinct_time_count=12)
    inputs["event"][row_counts[0] : sum(row_counts[:2])] = False
    covariates = torch.randn(*inputs["log_hz"].shape, 3).double()
    grad_output = torch.rand(row_count).double()
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)).double()
    ddp_model = DistributedDataParallel(copy.deepcopy(model).to(device))

    expected = cox_loss(**inputs | {"log_hz": model(covariates)[..., 0]}, **settings)
    local_inputs = select_local_inputs(inputs, row_counts)
    local_inputs["log_hz"] = ddp_model(covariates[local_rows].to(device))[..., 0]
    actual = distributed_cox_loss(**local_inputs, **settings)
    assert actual.device == device
    actual = actual.cpu()
    if expected.ndim:
        assert_close(actual, expected[local_rows])
        actual, expected = actual @ grad_output[local_rows], expected @ grad_output
    else:
        assert_close(actual, expected)
    (3 * actual).backward()
    (3 * expected).backward()
    assert_close(
        [parameter.grad.cpu() for parameter in ddp_model.parameters()],
        [parameter.grad for parameter in model.parameters()],
        rtol=1e-10,
        atol=1e-12,
    )


@parametrize_form
@pytest.mark.parametrize(
    "row_counts", [(20, 20, 20), (61, 3, 30), (0, 9, 40), (25, 0, 0), (0, 0, 0)], ids=str
)
@pytest.mark.parametrize("options", [(), ("start",), COX_OPTIONS[-1]], ids="-".join)
def test_gradients_match_single_process(run_on_ranks, form, row_counts, options):
    for settings in SETTINGS:
        run_on_ranks(check_gradients, form, row_counts, options, settings)


def check_many_outcomes(row_counts, shares_time, settings):
    inputs = make_outcome_columns(sum(row_counts), 4, COX_OPTIONS[-1], 6, shares_time)
    local_inputs, rows = select_local_inputs(inputs, row_counts), get_local_rows(row_counts)
    log_hz, local_log_hz = (each["log_hz"].requires_grad_() for each in (inputs, local_inputs))
    expected, actual = (
        cox_loss(**inputs, **settings),
        distributed_cox_loss(**local_inputs, **settings),
    )
    assert_close(actual, expected[rows] if expected.ndim else expected)
    expected.square().sum().backward()
    actual.square().sum().backward()
    assert_close(local_log_hz.grad / dist.get_world_size(), log_hz.grad[rows])


@pytest.mark.parametrize("shares_time", [False, True])
def test_many_outcomes_match_single_process(run_on_ranks, shares_time):
    for settings in SETTINGS:
        run_on_ranks(check_many_outcomes, (4, 0, 21), shares_time, settings)


def check_unequal_outcome_counts():
    with pytest.raises(ValueError, match=r"event.shape\[1:\] must be the same on all ranks"):
        distributed_cox_loss(**make_outcome_columns(5, 2 + dist.get_rank()))


def test_unequal_outcome_counts_raise_on_all_ranks(run_on_ranks):
    run_on_ranks(check_unequal_outcome_counts)


def compute_subgroup_gradient():
    group = dist.new_group([0, 2])
    if dist.get_rank() == 1:
        return None
    group_rank = dist.get_rank(group)
    coefficient = torch.zeros((), requires_grad=True)
    log_hz, time = coefficient * (1 - group_rank) * torch.ones(2), torch.tensor([1, 2])
    distributed_cox_loss(log_hz, torch.ones(2), time + 2 * group_rank, group=group).backward()
    return coefficient.grad.item()


def test_subgroup_gradient_matches_closed_form(run_on_ranks):
    first, _, last = run_on_ranks(compute_subgroup_gradient)
    assert (first + last) / 2 == pytest.approx(-0.291667, abs=1e-6)


def check_extreme_log_hazards(form, dtype):
    inputs = make_cox_inputs(form, 60, ("start",), distinct_time_count=12, dtype=dtype)
    inputs["log_hz"][:20] += 1000
    inputs["log_hz"][40:] -= 1000
    local_inputs = select_local_inputs(inputs)
    assert_close(distributed_cox_loss(**local_inputs).cpu(), cox_loss(**inputs))


@parametrize_form
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_ranks_with_very_different_hazards_match_single_process(run_on_ranks, form, dtype):
    run_on_ranks(check_extreme_log_hazards, form, dtype)


def check_empty_shard_with_default_dtype():
    inputs = make_cox_inputs("vector", 10, ("strata",))
    empty_inputs = dict.fromkeys(["log_hz", "event", "time"], torch.tensor([]))
    global_inputs = {name: tensor.repeat(2) for name, tensor in inputs.items()}
    actual = distributed_cox_loss(**(inputs if dist.get_rank() else empty_inputs))
    assert_close(actual, cox_loss(**global_inputs))


def test_empty_shard_takes_the_dtypes_of_other_ranks(run_on_ranks):
    run_on_ranks(check_empty_shard_with_default_dtype)


def count_bytes_sent(column_count):
    inputs = make_cox_inputs("grid", 90, COX_OPTIONS[-1], column_count=column_count)
    inputs = select_local_inputs(inputs)
    inputs["log_hz"].requires_grad_()
    with (
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce,
        mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as all_gather,
    ):
        distributed_cox_loss(**inputs).backward()
    reduced_bytes = sum(call.args[0].nbytes for call in all_reduce.mock_calls)
    return reduced_bytes + sum(call.args[1].nbytes for call in all_gather.mock_calls)


def test_grid_form_does_not_send_its_matrix(run_on_ranks):
    narrow_bytes, wide_bytes = (run_on_ranks(count_bytes_sent, count)[0] for count in (5, 500))
    assert 0 < narrow_bytes == wide_bytes < 90 * 64


def get_error_message(form, overrides):
    """Passes `overrides` on rank 1, or on rank 0 if it is the only one."""
    world_size = dist.get_world_size()
    inputs = select_local_inputs(make_cox_inputs(form, 10 * world_size, distinct_time_count=5))
    inputs["event"][:] = True
    if dist.get_rank() == min(1, world_size - 1):
        inputs |= move_to_device(overrides, get_rank_device())
    try:
        distributed_cox_loss(**inputs, checks=True)
    except (TypeError, ValueError) as error:
        return str(error)


NAN_MATRIX = torch.full((10, 19), torch.nan).double()


@pytest.mark.parametrize(
    ("form", "overrides", "expected"),
    [
        ("vector", {"time": ["a"] * 10}, "on rank 1: time must hold numbers"),
        ("vector", {"log_hz": [0.0] * 10}, "on rank 1: log_hz must be a torch.Tensor"),
        ("vector", {"time": torch.ones(9)}, "on rank 1: time must have 10 rows"),
        ("vector", {"log_hz": torch.ones(10, 10)}, "on rank 1: log_hz cannot be square"),
        ("vector", {"reduction": "sum"}, "reduction must be the same on all ranks"),
        ("vector", {"weight": torch.ones(10)}, "the dtype of weight must be the same"),
        ("vector", {"time": -torch.ones(10)}, "(10, 10, 10) rows: time is -1.0 in row 10"),
        ("grid", {"time": -torch.ones(10)}, "(10, 10, 10) rows: time is -1.0 in row 10"),
        ("grid", {"eval_time": torch.arange(19.0)}, "eval_time must be the same on all ranks"),
        ("grid", {"log_hz": NAN_MATRIX}, "on rank 1: log_hz is NaN in row 0"),
    ],
)
def test_invalid_input_on_one_rank_raises_on_all(run_on_ranks, form, overrides, expected):
    for message in run_on_ranks(get_error_message, form, overrides):
        assert expected in message


def check_unchecked_nan(form):
    inputs = select_local_inputs(make_cox_inputs(form, 30, distinct_time_count=5))
    has_nan = dist.get_rank() == min(1, dist.get_world_size() - 1)
    log_hz = inputs["log_hz"].mul_(torch.nan if has_nan else 1).requires_grad_()
    loss = distributed_cox_loss(**inputs, checks=False)
    with pytest.raises(RuntimeError, match="no second derivatives"):
        torch.autograd.grad(loss, log_hz, create_graph=True)
    assert loss.isnan()
    assert torch.autograd.grad(loss, log_hz)[0].isnan().all()


@parametrize_form
def test_unchecked_nan_reaches_all_ranks(run_on_ranks, form):
    run_on_ranks(check_unchecked_nan, form)


def wrap_tensor(wrapper_name, tensor):
    """Returns the same values in a tensor whose storage does not plainly hold them."""
    if wrapper_name == "negated_view":
        return torch.complex(tensor, -tensor).conj().imag
    gathered = all_gather_tensor(tensor, 0, dist.group.WORLD)
    assert isinstance(gathered, AsyncCollectiveTensor)
    return gathered.chunk(dist.get_world_size())[dist.get_rank()]


def check_wrapped_inputs(form, wrapper_name):
    inputs = select_local_inputs(make_cox_inputs(form, 30, COX_OPTIONS[-1], distinct_time_count=5))
    inputs = {name: tensor.double() for name, tensor in inputs.items()}
    wrapped = {name: wrap_tensor(wrapper_name, tensor) for name, tensor in inputs.items()}
    actual = compute_value_and_gradient(distributed_cox_loss, **wrapped)
    assert_close(actual, compute_value_and_gradient(distributed_cox_loss, **inputs), rtol=0, atol=0)


@parametrize_form
@pytest.mark.parametrize("wrapper_name", ["negated_view", "functional_collective"])
def test_lazy_tensors_give_the_result_of_plain_ones(run_on_ranks, form, wrapper_name):
    run_on_ranks(check_wrapped_inputs, form, wrapper_name)


def check_zero_tensor_gradient(form, reduction):
    inputs = select_local_inputs(make_cox_inputs(form, 30, distinct_time_count=5))
    log_hz = inputs["log_hz"].requires_grad_()
    loss = distributed_cox_loss(**inputs, reduction=reduction)
    # The gradient of sgn is a ZeroTensor, which has no storage.
    (gradient,) = torch.autograd.grad(loss.sgn().sum(), log_hz)
    assert_close(gradient, torch.zeros_like(log_hz))


@parametrize_form
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_zero_tensor_grad_output_gives_zero_gradient(run_on_ranks, form, reduction):
    run_on_ranks(check_zero_tensor_gradient, form, reduction)


class OpaqueTensor(torch.Tensor):
    """A wrapper subclass without storage, whose operations return wrappers again."""

    @staticmethod
    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, operator, types, args, kwargs=None):
        return cls(operator(args[0].inner, *args[1:], **(kwargs or {})))


def check_wrapper_on_one_rank_raises(form, argument_name):
    from torch.distributed.tensor import DTensor, init_device_mesh  # Slow to import.

    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    inputs = select_local_inputs(make_cox_inputs(form, 30))
    tensor = inputs[argument_name]
    for wrapper in (DTensor.from_local(tensor, mesh), OpaqueTensor(tensor)):
        overrides = {argument_name: wrapper} if dist.get_rank() == 1 else {}
        with pytest.raises(TypeError, match=f"rank 1: {argument_name} .*{type(wrapper).__name__}"):
            distributed_cox_loss(**inputs | overrides)


@parametrize_form
@pytest.mark.parametrize("argument_name", ["log_hz", "time"])
def test_wrapper_subclass_on_one_rank_raises_on_all(run_on_ranks, form, argument_name):
    run_on_ranks(check_wrapper_on_one_rank_raises, form, argument_name)


def check_compiled_caller(form):
    inputs = make_cox_inputs(form, 30)
    compiled = torch.compile(
        lambda **arguments: 2 * distributed_cox_loss(**arguments), backend="aot_eager"
    )
    assert_close(compiled(**select_local_inputs(inputs)), 2 * cox_loss(**inputs))


@parametrize_form
def test_loss_runs_eagerly_inside_a_compiled_function(run_on_ranks, form):
    run_on_ranks(check_compiled_caller, form)


def test_without_a_process_group_it_is_the_ordinary_loss():
    inputs = make_cox_inputs("grid", 20)
    assert distributed_cox_loss(**inputs) == cox_loss(**inputs)


def test_objects_are_gathered_with_the_tensors_device_current():
    """NCCL reads the current device. The mocks record the call order, so no GPU is needed."""
    recorder, device = mock.MagicMock(), torch.device("cuda", 3)
    with (
        mock.patch.object(torch.cuda, "device", recorder.device),
        mock.patch.object(dist, "all_gather_object", recorder.all_gather_object),
        mock.patch.object(dist, "get_world_size", return_value=1),
    ):
        all_gather_objects("value", None, device)
    recorder.device.assert_called_once_with(device)
    call_names = [name for name, *_ in recorder.mock_calls]
    assert call_names == ["device", "device().__enter__", "all_gather_object", "device().__exit__"]


@parametrize_form
def test_cuda_ranks_match_single_process(gpu, run_on_gpu_ranks, form):
    """With two GPUs, rank 1 keeps its tensors on a device that is not the current one."""
    for row_counts in [(61, 30), (0, 9), (3000, 2500)]:
        for options in [(), COX_OPTIONS[-1]]:
            for settings in SETTINGS:
                run_on_gpu_ranks(check_gradients, form, row_counts, options, settings)
    run_on_gpu_ranks(check_extreme_log_hazards, form, torch.bfloat16)


@parametrize_form
def test_invalid_input_on_one_cuda_rank_reaches_all(gpu, run_on_gpu_ranks, form):
    run_on_gpu_ranks(check_unchecked_nan, form)
    log_hz = NAN_MATRIX if form == "grid" else NAN_MATRIX[:, 0].clone()
    for message in run_on_gpu_ranks(get_error_message, form, {"log_hz": log_hz}):
        assert "log_hz is NaN" in message
