"""`accumulate_gradients` and `Momentum` under data parallelism, in real processes."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from survext import Momentum
from survext import neg_partial_log_likelihood as cox_loss
from survext.distributed import neg_partial_log_likelihood as distributed_cox_loss
from survext.training import accumulate_gradients
from tests.support.input_factories import make_cox_inputs
from tests.support.process_groups import get_local_rows, get_rank_device, select_local_inputs

CHUNK_SIZE = 8
UNEQUAL_ROW_COUNTS = [24, 8, 16]


def make_problem(row_counts):
    """Returns the global covariates and loss, and this rank's chunks and distributed loss."""
    row_counts = row_counts[: dist.get_world_size()]
    labels = make_cox_inputs("vector", sum(row_counts))
    local_labels = select_local_inputs(labels, row_counts)
    del labels["log_hz"], local_labels["log_hz"]
    covariates = torch.randn(sum(row_counts), 3).double()
    return (
        covariates,
        lambda log_hz: cox_loss(log_hz, **labels),
        covariates[get_local_rows(row_counts)].to(get_rank_device()).split(CHUNK_SIZE),
        lambda log_hz: distributed_cox_loss(log_hz, **local_labels),
    )


def get_gradients(model):
    return [parameter.grad for parameter in model.parameters()]


def check_ddp_matches_single_process():
    covariates, global_loss, chunks, local_loss = make_problem(UNEQUAL_ROW_COUNTS)
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)).double()
    ddp_model = DistributedDataParallel(copy.deepcopy(model).to(get_rank_device()))
    for _ in range(3):  # DistributedDataParallel rebuilds its buckets in the second step.
        global_loss(torch.cat([model(chunk) for chunk in covariates.split(CHUNK_SIZE)])).backward()
        accumulate_gradients(ddp_model, chunks, local_loss)
    assert_close(get_gradients(ddp_model), get_gradients(model), check_device=False)


def test_ddp_with_unequal_chunk_counts_matches_single_process(run_on_ranks):
    run_on_ranks(check_ddp_matches_single_process)


class RunningCenter(nn.Module):
    """Subtracts a running mean, so its output depends on a buffer that differs between ranks."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(3))

    def forward(self, covariates):
        self.mean.lerp_(covariates.mean(0), 0.3)
        return covariates - self.mean


class BufferReadingModel(nn.Sequential):
    """Gives a constant output, which has no gradient, for a chunk of one row."""

    def __init__(self):
        super().__init__(
            RunningCenter(), nn.Linear(3, 4), nn.Tanh(), nn.BatchNorm1d(4), nn.Linear(4, 1)
        )

    def forward(self, covariates):
        if len(covariates) == 1:
            return covariates.new_zeros(1, 1)
        return super().forward(covariates)


def run_plain_ddp_step(ddp_model, chunks, loss):
    """One backward pass over all the chunks. Only the last with a gradient is outside no_sync."""
    outputs = []
    differentiable_chunks = [chunk for chunk in chunks if len(chunk) > 1]
    for chunk in differentiable_chunks:
        is_last = chunk is differentiable_chunks[-1]
        with contextlib.nullcontext() if is_last else ddp_model.no_sync():
            outputs.append(ddp_model(chunk))
    outputs += [ddp_model.module(chunk) for chunk in chunks[len(outputs) :]]
    loss(torch.cat(outputs)).backward()


def check_buffers_match_plain_ddp(wrapper_name, row_counts):
    *_, chunks, local_loss = make_problem(row_counts)
    model = BufferReadingModel().double().to(get_rank_device())
    expected, actual = (DistributedDataParallel(copy.deepcopy(model)) for _ in range(2))
    wrap = {
        "none": lambda module: module,
        "container": nn.Sequential,
        "compile": lambda module: torch.compile(module, backend="eager"),
    }[wrapper_name]
    wrapped = wrap(actual)
    for _ in range(3):
        run_plain_ddp_step(expected, chunks, local_loss)
        accumulate_gradients(wrapped, chunks, local_loss)
        assert_close(get_gradients(actual), get_gradients(expected), rtol=1e-10, atol=1e-12)
        assert_close(actual.state_dict(), expected.state_dict(), rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("wrapper_name", ["none", "container", "compile"])
def test_ddp_buffers_and_gradients_match_plain_ddp(run_on_ranks, wrapper_name):
    run_on_ranks(check_buffers_match_plain_ddp, wrapper_name, UNEQUAL_ROW_COUNTS)


def test_ddp_with_a_constant_last_chunk_on_one_rank_matches_plain_ddp(run_on_ranks):
    run_on_ranks(check_buffers_match_plain_ddp, "none", [16, 9, 8])


def shard_model(model):
    # Imported here, so that only the ranks pay for it.
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(get_rank_device().type, (dist.get_world_size(),))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def check_fsdp_matches_single_process():
    covariates, global_loss, chunks, local_loss = make_problem([16, 11, 13])
    model = nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 1)).double()
    sharded_model = shard_model(copy.deepcopy(model).to(get_rank_device()))
    for _ in range(2):
        global_loss(model(covariates)).backward()
        accumulate_gradients(sharded_model, chunks, local_loss)
    actual = [gradient.full_tensor() for gradient in get_gradients(sharded_model)]
    assert_close(actual, get_gradients(model), check_device=False)


def test_fsdp_with_equal_chunk_counts_matches_single_process(run_on_ranks):
    run_on_ranks(check_fsdp_matches_single_process)


def check_unequal_chunk_counts_raise(model_name):
    *_, chunks, local_loss = make_problem(UNEQUAL_ROW_COUNTS)
    if model_name == "sync_batch_norm":
        model = nn.Sequential(nn.SyncBatchNorm(3), nn.Linear(3, 1)).double()
    elif model_name == "fsdp1":
        from torch.distributed.fsdp import FullyShardedDataParallel

        model = FullyShardedDataParallel(nn.Linear(3, 1).double(), device_id=get_rank_device())
    else:
        model = shard_model(nn.Sequential(nn.Identity(), nn.Linear(3, 1)).double())
    if model_name == "unsharded_fsdp":
        model.unshard()
    with pytest.raises(ValueError, match=r"same number of chunks.*\{0: 3, 1: 1, 2: 2\}"):
        accumulate_gradients(model, chunks, local_loss)


@pytest.mark.parametrize("model_name", ["fsdp", "unsharded_fsdp", "fsdp1", "sync_batch_norm"])
def test_unequal_chunk_counts_raise_on_all_ranks_if_forward_communicates(run_on_ranks, model_name):
    run_on_ranks(check_unequal_chunk_counts_raise, model_name)


def check_static_graph_raises():
    model = DistributedDataParallel(nn.Linear(1, 1), static_graph=True)
    with pytest.raises(ValueError, match="static_graph"):
        accumulate_gradients(model, [torch.ones(1, 1)], torch.sum)


def test_ddp_with_static_graph_is_rejected(run_on_ranks):
    run_on_ranks(check_static_graph_raises)


def check_momentum_checkpoint(directory):
    """Returns the columns of this rank's queue, before saving and after loading."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

    saved, loaded = (DistributedDataParallel(Momentum(nn.Linear(3, 1), cox_loss)) for _ in range(2))
    row_count = 4 + dist.get_rank()
    time = 100 * dist.get_rank() + torch.arange(row_count)
    saved(torch.randn(row_count, 3), torch.ones(row_count), time).backward()
    dcp.save(get_model_state_dict(saved), checkpoint_id=directory)
    state_dict = get_model_state_dict(loaded)
    dcp.load(state_dict, checkpoint_id=directory)
    set_model_state_dict(loaded, state_dict)
    assert_close(list(loaded.parameters()), list(saved.parameters()), rtol=0, atol=0)
    return [
        {name: column.tolist() for name, column in model.module.memory_k.columns.items()}
        for model in (saved, loaded)
    ]


def test_distributed_checkpoint_restores_one_whole_momentum_queue(run_on_ranks, tmp_path):
    results = run_on_ranks(check_momentum_checkpoint, tmp_path)
    saved_queues, loaded_queues = zip(*results, strict=True)
    assert all(queue in saved_queues for queue in loaded_queues)


def test_cuda_ddp_matches_single_process_and_plain_ddp(gpu, run_on_gpu_ranks):
    run_on_gpu_ranks(check_ddp_matches_single_process)
    run_on_gpu_ranks(check_buffers_match_plain_ddp, "none", UNEQUAL_ROW_COUNTS)


@pytest.mark.parametrize("run_on_gpu_ranks", ["nccl-1-rank"], indirect=True)
def test_cuda_fsdp_matches_single_process(gpu, run_on_gpu_ranks):
    run_on_gpu_ranks(check_fsdp_matches_single_process)
