"""accumulate_cox_gradients and compute_streamed_baseline against the grid form's whole matrix."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.data import DataLoader

import survext
from bench.measure import measure_peak_bytes
from survext import RiskSets, baseline_survival_function
from survext.training import (
    _streamed_grid,
    accumulate_cox_gradients,
    accumulate_gradients,
    compute_streamed_baseline,
)
from tests.support.backends import move_to_device
from tests.support.input_factories import COX_OPTIONS, make_cox_inputs, make_transposed
from tests.support.process_groups import get_local_rows, get_rank_device, select_local_inputs

CHUNK_SIZES = [0, 37, 1, 0, 70, 12, 0]
ROW_COUNT, COLUMN_COUNT = sum(CHUNK_SIZES), 19
STREAMED_FUNCTIONS = [accumulate_cox_gradients, compute_streamed_baseline]


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, chunk):
        return self.function(chunk)


def make_inputs(options=COX_OPTIONS[-1], row_count=ROW_COUNT, distinct_time_count=30, **kwargs):
    return make_cox_inputs(
        "grid", row_count, options, distinct_time_count, column_count=COLUMN_COUNT, **kwargs
    )


def split_inputs(log_hz, eval_time, **labels):
    return log_hz, RiskSets(**labels), eval_time


def compute_streamed_loss(log_hz, chunk_sizes, eval_time, options=None, **labels):
    """Returns the loss and the gradient of `log_hz`, whose chunks are the model's outputs."""
    leaf = log_hz.clone().requires_grad_()
    loss = accumulate_cox_gradients(
        nn.Identity(), leaf.split(chunk_sizes), RiskSets(**labels), eval_time, **(options or {})
    )
    return loss, leaf.grad


def compute_whole_matrix_loss(log_hz, module=survext, **inputs):
    leaf = log_hz.detach().requires_grad_()
    loss = module.neg_partial_log_likelihood(leaf, **inputs)
    return loss.detach(), *torch.autograd.grad(loss, leaf)


def get_gradients(model):
    return [parameter.grad for parameter in model.parameters()]


@pytest.mark.parametrize("distinct_time_count", [None, 30])
@pytest.mark.parametrize("label_names", COX_OPTIONS, ids="+".join)
def test_loss_and_gradient_match_reference(native_backend, label_names, distinct_time_count):
    inputs = make_inputs(label_names, distinct_time_count=distinct_time_count)
    for ties_method, reduction in ("efron", "mean"), ("breslow", "sum"), ("efron", "event_mean"):
        options = {"ties_method": ties_method, "reduction": reduction}
        expected = compute_whole_matrix_loss(module=survext.reference, **inputs, **options)
        actual = compute_streamed_loss(
            chunk_sizes=CHUNK_SIZES,
            options=options,
            **move_to_device(inputs, native_backend.device),
        )
        assert_close(actual, expected, rtol=1e-10, atol=1e-12, check_device=False)


@pytest.mark.sanitize
@pytest.mark.parametrize("stratum_count", [2, 700])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_large_transposed_chunks_match_whole_matrix(native_backend, dtype, stratum_count):
    inputs = make_inputs(row_count=5000, dtype=dtype)
    inputs |= {"strata": torch.randint(stratum_count, (5000,))}
    inputs["log_hz"] = make_transposed(inputs["log_hz"] + 60 * torch.randn(COLUMN_COUNT).to(dtype))
    inputs = move_to_device(inputs, native_backend.device)
    expected = compute_whole_matrix_loss(**inputs)
    assert_close(compute_streamed_loss(chunk_sizes=[3100, 3, 1897], **inputs), expected)


@pytest.mark.parametrize("ties_method", ["efron", "breslow"])
@pytest.mark.parametrize("label_names", [(), COX_OPTIONS[-1]], ids="+".join)
def test_baseline_matches_whole_matrix(native_backend, label_names, ties_method):
    inputs = move_to_device(make_inputs(label_names), native_backend.device)
    log_hz, *arguments = split_inputs(**inputs)
    assert_close(
        compute_streamed_baseline(
            nn.Identity(), log_hz.split(CHUNK_SIZES), *arguments, ties_method
        ),
        baseline_survival_function(**inputs, ties_method=ties_method),
    )


def test_event_times_as_grid_give_the_square_form():
    inputs = make_inputs()
    event, time = inputs["event"], inputs["time"]
    eval_time, _ = time[event].unique(), inputs.pop("eval_time")
    log_hz = inputs["log_hz"] = torch.randn(ROW_COUNT, len(eval_time)).double()
    loss, _ = compute_streamed_loss(chunk_sizes=CHUNK_SIZES, eval_time=eval_time, **inputs)
    inputs["log_hz"] = log_hz[:, torch.searchsorted(eval_time, time).clamp_max(len(eval_time) - 1)]
    assert_close(loss, survext.neg_partial_log_likelihood(**inputs))


@pytest.mark.parametrize("row_count", [0, 5])
def test_batch_without_events_has_zero_loss_and_gradient(row_count):
    inputs = make_inputs(row_count=row_count) | {"event": torch.zeros(row_count)}
    loss, gradient = compute_streamed_loss(chunk_sizes=[row_count], **inputs)
    assert loss == 0
    assert_close(gradient, torch.zeros_like(inputs["log_hz"]))


def make_stochastic_model():
    first_layer = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 8))  # Reads its own buffers.
    return nn.Sequential(first_layer, nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, COLUMN_COUNT))


@pytest.mark.parametrize("autocast", [False, True])
def test_gradients_buffers_and_rng_state_match_single_pass(device, autocast):
    _, risk_sets, eval_time = split_inputs(**make_inputs())  # The labels stay on the CPU.
    model = make_stochastic_model().to(device)
    chunks = torch.randn(ROW_COUNT, 4, device=device).split(50)

    def run_step(is_streamed):
        model_copy, scaler = copy.deepcopy(model), torch.amp.GradScaler(device, init_scale=8)
        for parameter in model_copy.parameters():
            parameter.grad = torch.ones_like(parameter)
        torch.manual_seed(1)
        # Without the cast cache, a single pass too adds the chunks' gradients in float32.
        with torch.autocast(device, torch.bfloat16, autocast, cache_enabled=is_streamed):
            if is_streamed:
                loss = accumulate_cox_gradients(
                    model_copy, iter(chunks), risk_sets, eval_time, grad_scaler=scaler
                )
            else:
                log_hz = torch.cat([model_copy(chunk) for chunk in chunks])
                loss = risk_sets.loss(log_hz, eval_time=eval_time)
        assert loss.requires_grad != is_streamed
        if not is_streamed:
            scaler.scale(loss).backward()
        random_numbers = torch.rand(3, device=device)
        return loss, get_gradients(model_copy), model_copy.state_dict(), random_numbers

    assert_close(run_step(is_streamed=True), run_step(is_streamed=False))


def test_baseline_changes_no_buffer_and_records_no_graph():
    _, *arguments = split_inputs(**make_inputs())
    model = make_stochastic_model()
    expected = copy.deepcopy(model.state_dict())
    baseline = compute_streamed_baseline(model, torch.randn(ROW_COUNT, 4).split(50), *arguments)
    assert_close(model.state_dict(), expected)
    assert not baseline[0]["baseline_survival"].requires_grad


def test_constant_last_chunk_joins_the_risk_sets():
    inputs = make_inputs()
    log_hz, *arguments = split_inputs(**inputs)
    chunks = log_hz[:100].clone().requires_grad_(), log_hz[100:]
    loss = accumulate_cox_gradients(nn.Identity(), chunks, *arguments)
    expected, gradient = compute_whole_matrix_loss(**inputs)
    assert_close((loss, chunks[0].grad), (expected, gradient[:100]))


def test_device_without_kernels_uses_those_of_the_cpu(gpu, monkeypatch):
    monkeypatch.setattr(_streamed_grid, "get_kernel_device", lambda _: torch.device("cpu"))
    inputs = move_to_device(make_inputs(), gpu)
    assert_close(
        compute_streamed_loss(chunk_sizes=CHUNK_SIZES, **inputs),
        compute_whole_matrix_loss(**inputs),
    )


@pytest.mark.parametrize("function", STREAMED_FUNCTIONS)
@pytest.mark.parametrize("label_names", [(), COX_OPTIONS[-1]], ids="+".join)
def test_peak_memory_is_linear_in_rows_columns_and_one_chunk(function, label_names):
    row_count, column_count, chunk_size = 4000, 2000, 100
    _, risk_sets, _ = split_inputs(**make_inputs(label_names, row_count, distinct_time_count=None))
    model, chunks = nn.Linear(1, column_count), torch.randn(row_count, 1).split(chunk_size)
    call = partial(function, model, chunks, risk_sets, torch.linspace(0, 10, column_count))
    chunk_bytes = chunk_size * column_count * 4
    peak_bytes = measure_peak_bytes(call, torch.device("cpu"))
    assert peak_bytes < 2 * chunk_bytes + 400 * (row_count + column_count)


@pytest.mark.parametrize("function", STREAMED_FUNCTIONS)
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"chunks": []}, ValueError, "chunks is empty"),
        ({"chunks": DataLoader(torch.ones(4, 2), 2, shuffle=True)}, ValueError, "shuffle=True"),
        ({"chunks": [torch.ones(3, 2)]}, ValueError, "must have 4 rows in all.*got 3 rows"),
        ({"chunks": [torch.ones(3, 2)] * 3}, ValueError, "4 rows in all.*6 rows up to chunk 1"),
        ({"chunks": [torch.ones(4)]}, ValueError, r"\(rows, K\).*K = 2.*got \(4,\) for chunk 0"),
        ({"chunks": [torch.ones(2, 2), torch.ones(2, 3)]}, ValueError, r"\(2, 3\) for chunk 1"),
        ({"chunks": [torch.ones(2, 2), torch.ones(2, 2).half()]}, ValueError, "one dtype"),
        ({"chunks": [torch.ones(4, 2).long()]}, TypeError, "output of chunk 0 must be float32"),
        ({"chunks": [(torch.ones(4, 2),)]}, TypeError, "must return a tensor; got tuple"),
        ({"model": torch.exp}, TypeError, r"model must be a torch\.nn\.Module"),
        ({"risk_sets": torch.ones(4)}, TypeError, r"risk_sets must be a survext\.RiskSets"),
        ({"risk_sets": RiskSets(torch.ones(4, 2), torch.ones(4))}, ValueError, "one outcome"),
        ({"eval_time": None}, TypeError, "eval_time must hold numbers; got None"),
        ({"eval_time": torch.ones(4, 2)}, ValueError, r"eval_time must have shape \(K,\)"),
        ({"eval_time": torch.ones(0)}, ValueError, "with K >= 1"),
        ({"eval_time": torch.tensor([2, 1])}, ValueError, "eval_time is 1 in point 1"),
        ({"ties_method": "exact"}, ValueError, "ties_method must be one of"),
        ({"checks": "yes"}, TypeError, "checks must be"),
    ],
)
def test_invalid_arguments_are_rejected(function, changes, error, message):
    with pytest.raises(error, match=message):
        function(**make_valid_arguments() | changes)


def make_valid_arguments():
    return {
        "model": nn.Identity(),
        "chunks": [torch.ones(4, 2, requires_grad=True)],
        "risk_sets": RiskSets(torch.ones(4), torch.arange(1, 5)),
        "eval_time": torch.tensor([1, 3]),
    }


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"reduction": "none"}, ValueError, "reduction must be one of"),
        ({"grad_scaler": 1024.0}, TypeError, r"grad_scaler must be a torch\.amp\.GradScaler"),
        ({"chunks": [torch.ones(4, 2)]}, ValueError, "no output of model requires a gradient"),
    ],
)
def test_invalid_gradient_arguments_are_rejected(changes, error, message):
    with pytest.raises(error, match=message):
        accumulate_cox_gradients(**make_valid_arguments() | changes)


def test_only_a_nan_in_a_risk_set_is_invalid(native_backend):
    log_hz = torch.zeros(4, 2, device=native_backend.device)
    log_hz[:2, 1] = torch.nan  # These rows end before the second column begins.
    arguments = make_valid_arguments() | {"chunks": log_hz.requires_grad_().split(2)}
    assert accumulate_cox_gradients(**arguments).isfinite()
    assert log_hz.grad.isfinite().all()

    log_hz = log_hz.detach()
    log_hz[3, 0] = torch.nan
    arguments["chunks"] = log_hz.requires_grad_().split(2)
    for function in STREAMED_FUNCTIONS:
        with pytest.raises(ValueError, match="the output of chunk 1 is NaN in row 1, column 0"):
            function(**arguments)
    assert log_hz.grad is None
    assert accumulate_cox_gradients(**arguments, checks=False).isnan()
    assert log_hz.grad.isnan().all()
    assert compute_streamed_baseline(**arguments, checks=False)["baseline_survival"].isnan().all()


def test_outputs_that_differ_between_the_passes_are_rejected():
    log_hz, *arguments = split_inputs(**make_inputs())
    chunks, generator = [log_hz.requires_grad_()], torch.Generator()

    def perturb_last_column(chunk):
        return chunk + nn.functional.pad(
            torch.randn(len(chunk), 1, generator=generator), (COLUMN_COUNT - 1, 0)
        )

    with pytest.raises(RuntimeError, match="differ between the two passes"):
        accumulate_cox_gradients(Apply(perturb_last_column), chunks, *arguments)
    row_counts = iter([ROW_COUNT, 5])
    with pytest.raises(RuntimeError, match=r"it was \(120, 19\).*and then \(5, 19\)"):
        accumulate_cox_gradients(Apply(lambda chunk: chunk[: next(row_counts)]), chunks, *arguments)


def check_ddp_matches_single_process(row_counts, label_names):
    row_counts = row_counts[: dist.get_world_size()]
    inputs = make_inputs(label_names, sum(row_counts))
    _, *local_arguments = split_inputs(**select_local_inputs(inputs, row_counts))
    covariates = torch.randn(sum(row_counts), 3).double()
    chunks = covariates[get_local_rows(row_counts)].to(get_rank_device()).split(8)
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, COLUMN_COUNT)).double()
    ddp_model = DistributedDataParallel(copy.deepcopy(model).to(get_rank_device()))
    for reduction in "mean", "event_mean", "sum":
        inputs["log_hz"] = model(covariates)
        expected = survext.neg_partial_log_likelihood(**inputs, reduction=reduction)
        expected.backward()
        loss = accumulate_cox_gradients(ddp_model, chunks, *local_arguments, reduction=reduction)
        baseline = compute_streamed_baseline(ddp_model, chunks, *local_arguments)
        assert_close(
            (loss, get_gradients(ddp_model), baseline),
            (expected, get_gradients(model), baseline_survival_function(**inputs)),
            check_device=False,
        )


@pytest.mark.parametrize("row_counts", [[29, 3, 16], [20, 0, 9]], ids=str)
@pytest.mark.parametrize("label_names", [(), COX_OPTIONS[-1]], ids="+".join)
def test_ddp_with_unequal_shards_matches_single_process(run_on_ranks, row_counts, label_names):
    run_on_ranks(check_ddp_matches_single_process, row_counts, label_names)


def test_cuda_ddp_matches_single_process(gpu, run_on_gpu_ranks):
    run_on_gpu_ranks(check_ddp_matches_single_process, [29, 11], COX_OPTIONS[-1])


def check_ddp_buffers_match_accumulate_gradients():
    inputs = select_local_inputs(make_inputs(row_count=48), [24, 8, 16])
    log_hz, *arguments = split_inputs(**inputs)
    del inputs["log_hz"]
    model, chunks = make_stochastic_model().double(), log_hz[:, :4].split(8)
    expected, actual = (DistributedDataParallel(copy.deepcopy(model)) for _ in range(2))
    for step in range(3):
        torch.manual_seed(step)
        loss = partial(survext.distributed.neg_partial_log_likelihood, **inputs)
        accumulate_gradients(expected, chunks, loss)
        torch.manual_seed(step)
        accumulate_cox_gradients(actual, chunks, *arguments)
        compute_streamed_baseline(actual, chunks, *arguments)
        assert_close(get_gradients(actual), get_gradients(expected))
        assert_close(actual.state_dict(), expected.state_dict())


def test_ddp_buffers_match_accumulate_gradients(run_on_ranks):
    run_on_ranks(check_ddp_buffers_match_accumulate_gradients)


def check_subgroup_excludes_other_ranks():
    group, inputs = dist.new_group([1, 2]), make_inputs(row_count=20)
    log_hz, *arguments = split_inputs(**select_local_inputs(inputs, [0, 13, 7]))
    call = partial(accumulate_cox_gradients, nn.Identity(), [log_hz.requires_grad_()], *arguments)
    if dist.get_rank() == 0:
        with pytest.raises(ValueError, match="rank 0 is not a member of group"):
            call(group=group)
        return
    loss, gradient = compute_whole_matrix_loss(**inputs)
    assert_close(call(group=group), loss)
    assert_close(log_hz.grad, 2 * gradient[get_local_rows([0, 13, 7])])


def test_subgroup_excludes_other_ranks(run_on_ranks):
    run_on_ranks(check_subgroup_excludes_other_ranks)


def check_all_ranks_raise(changes, message):
    """Only rank 1 gets `changes`."""
    arguments = make_valid_arguments() | (changes if dist.get_rank() == 1 else {})
    arguments["chunks"] = [chunk.requires_grad_() for chunk in arguments["chunks"]]
    for function in STREAMED_FUNCTIONS:
        with pytest.raises((TypeError, ValueError), match=message):
            function(**arguments)
    assert accumulate_cox_gradients(**make_valid_arguments()).isfinite()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"chunks": []}, "on rank 1: chunks is empty"),
        ({"risk_sets": None}, "on rank 1: risk_sets must be"),
        ({"chunks": [torch.ones(4, 3)]}, r"on rank 1: model must return shape \(rows, K\)"),
        ({"chunks": [torch.ones(2, 2), torch.ones(2, 3)]}, r"on rank 1: .*\(2, 3\) for chunk 1"),
        ({"chunks": [torch.ones(3, 2)]}, "on rank 1: .*got 3 rows"),
        ({"chunks": [torch.ones(5, 2), torch.ones(1, 2)]}, "on rank 1: .*5 rows up to chunk 0"),
        ({"chunks": [torch.full((4, 2), torch.nan)]}, "on rank 1: .*chunk 0 is NaN in row 0"),
        ({"eval_time": torch.tensor([1, 2])}, "eval_time must be the same on all ranks"),
        ({"ties_method": "breslow"}, "ties_method must be the same on all ranks"),
    ],
)
def test_invalid_input_on_one_rank_raises_on_all(run_on_ranks, changes, message):
    run_on_ranks(check_all_ranks_raise, changes, message)
