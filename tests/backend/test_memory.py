"""Large CPU blocks are reused, but never while a tensor still views them."""

import signal
import sys

import pytest
import torch
from torch.testing import assert_close

from survext import RiskSets, _core
from survext._backend import launch
from tests.support.backends import compute_value_and_gradient
from tests.support.input_factories import make_public_loss_inputs


@pytest.fixture(autouse=True)
def _release_cached_blocks():
    _core.release_cached_blocks()


def allocate_block(byte_count=_core.MIN_CACHED_BLOCK_BYTES):
    return launch.cpu_backend.allocate(byte_count, torch.uint8)


def test_block_is_reused_only_after_its_last_view_is_destroyed():
    view = allocate_block()[:1].detach()
    address, other = view.data_ptr(), allocate_block()
    assert other.data_ptr() != address
    del view
    assert allocate_block().data_ptr() == address


def test_cache_size_is_bounded():
    blocks = [allocate_block(_core.MAX_CACHED_BYTES // 4) for _ in range(9)]
    blocks.clear()
    assert _core.MAX_CACHED_BYTES / 2 < _core.get_cached_bytes() <= _core.MAX_CACHED_BYTES


def test_larger_block_replaces_slightly_smaller_ones():
    allocate_block()
    allocate_block(2 * _core.MIN_CACHED_BLOCK_BYTES)
    assert 2 <= _core.get_cached_bytes() / _core.MIN_CACHED_BLOCK_BYTES < 3


def test_releasing_a_block_runs_no_python_code():
    """Python discards an exception that is raised in a finalizer, a KeyboardInterrupt included."""
    block, python_calls = allocate_block(), []
    sys.setprofile(lambda frame, event, _: event == "call" and python_calls.append(frame.f_code))
    try:
        del block
    finally:
        sys.setprofile(None)
    assert _core.get_cached_bytes() > 0
    assert python_calls == []


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a POSIX timer")
def test_keyboard_interrupt_always_stops_a_training_loop():
    loss, inputs = make_public_loss_inputs("vector", 200_000)
    previous_handler = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        for attempt in range(8):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_VIRTUAL, 0.004 * (attempt + 1))
                for _ in range(100):
                    compute_value_and_gradient(loss, **inputs)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous_handler)


@pytest.mark.parametrize("loss_name", ["vector", "grid", "flexible"])
def test_saved_state_is_not_reused_before_backward(loss_name):
    loss, inputs = make_public_loss_inputs(loss_name, 200_000)
    first = inputs.pop("log_hz").requires_grad_()
    batches = [first, first.detach().neg().requires_grad_()]
    expected = [compute_value_and_gradient(loss, log_hz, **inputs)[1] for log_hz in batches]
    actual = torch.autograd.grad(sum(loss(log_hz, **inputs) for log_hz in batches) / 4, batches)
    assert_close(actual, expected, rtol=0, atol=0)
    assert _core.get_cached_bytes() > 0


def test_large_gradient_is_cached_only_after_it_is_freed():
    loss, inputs = make_public_loss_inputs("grid", 20_000)
    inputs["eval_time"] = torch.linspace(0, 10, 500)
    inputs["log_hz"] = torch.randn(20_000, 500)
    expected = compute_value_and_gradient(loss, **inputs)[1]
    assert _core.get_cached_bytes() < expected.nbytes
    actual = compute_value_and_gradient(torch.compile(loss, fullgraph=True), **inputs)[1]
    assert actual.data_ptr() != expected.data_ptr() and torch.equal(actual, expected)
    del actual
    assert _core.get_cached_bytes() >= expected.nbytes


def test_cached_blocks_work_under_transforms_and_compile():
    loss, inputs = make_public_loss_inputs("vector", 200_000)
    log_hz = inputs.pop("log_hz")
    expected = compute_value_and_gradient(loss, log_hz, **inputs)[1] * 4
    assert_close(
        torch.vmap(torch.func.grad(lambda x: loss(x, **inputs)))(log_hz[None])[0], expected
    )
    assert_close(torch.func.grad(lambda x: RiskSets(**inputs).loss(x))(log_hz), expected)
    assert_close(
        compute_value_and_gradient(torch.compile(loss, fullgraph=True), log_hz, **inputs)[1] * 4,
        expected,
    )
