"""Behavior on a real GPU: no synchronization, streams, graph capture and a second device."""

import pytest
import torch
from torch._dynamo.utils import counters
from torch.testing import assert_close

from tests.support.backends import compute_value_and_gradient, move_to_device
from tests.support.input_factories import LOSS_NAMES, make_public_loss_inputs

# A stage on few rows runs as one block, and on many as a cooperative launch.
pytestmark = [
    pytest.mark.parametrize("loss_name", LOSS_NAMES),
    pytest.mark.parametrize("row_count", [200, 3000]),
]


def make_training_step(loss_name, row_count, device):
    loss, inputs = make_public_loss_inputs(loss_name, row_count)
    inputs = move_to_device(inputs, device)
    log_hz = inputs["log_hz"].requires_grad_()

    def run_step():
        value = loss(**inputs)
        return value.detach(), *torch.autograd.grad(value, log_hz)

    return run_step, log_hz.detach()


def test_forward_and_backward_do_not_synchronize(gpu, loss_name, row_count):
    run_step, _ = make_training_step(loss_name, row_count, gpu)
    expected = run_step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = run_step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(actual, expected, rtol=0, atol=0)


def test_kernels_run_on_the_current_stream(gpu, loss_name, row_count):
    run_step, log_hz = make_training_step(loss_name, row_count, gpu)
    expected, values = run_step(), log_hz.clone()
    log_hz.fill_(torch.nan)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # A kernel on another stream would now read the NaN.
        log_hz.copy_(values)
        actual = run_step()
    torch.cuda.synchronize()
    assert_close(actual, expected, rtol=0, atol=0)


def test_graph_replay_matches_eager(gpu, loss_name, row_count):
    run_step, log_hz = make_training_step(loss_name, row_count, gpu)
    side_stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side_stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side_stream):
        run_step()
    with torch.cuda.graph(graph, stream=side_stream):
        captured = run_step()
    for _ in range(2):
        log_hz.normal_()
        graph.replay()
        assert_close(captured, run_step(), rtol=0, atol=0)


def test_kernels_run_on_the_device_of_the_inputs(gpu, loss_name, row_count):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    first, second = (
        make_training_step(loss_name, row_count, f"cuda:{index}")[0]() for index in range(2)
    )
    assert_close(first, second, check_device=False)
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("checks", [None, False, True])
def test_reduce_overhead_mode_matches_eager(gpu, loss_name, row_count, checks):
    """The third call is the first replay. `checks=True` synchronizes, so must not be captured."""
    loss, inputs = make_public_loss_inputs(loss_name, row_count)
    inputs = move_to_device(inputs, gpu)
    shape = inputs.pop("log_hz").shape

    def compute_loss(log_hz):
        return loss(2 * log_hz, **inputs, checks=checks)

    torch.compiler.reset()
    counters.clear()
    compiled = torch.compile(compute_loss, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        log_hz = torch.randn(shape, device=gpu)
        torch.compiler.cudagraph_mark_step_begin()
        actual = [result.clone() for result in compute_value_and_gradient(compiled, log_hz)]
        assert_close(actual, list(compute_value_and_gradient(compute_loss, log_hz)))
    if checks:
        with pytest.raises(ValueError, match="log_hz is NaN"):
            compiled((log_hz * torch.nan).requires_grad_())
    else:
        assert counters["inductor"]["cudagraph_skips"] == 0
