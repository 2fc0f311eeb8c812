"""Concurrent calls, which run in parallel on a free-threaded Python."""

import subprocess
import sys
import sysconfig
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from survext import _core
from survext._backend import launch
from tests.support.backends import compute_value_and_gradient
from tests.support.input_factories import LOSS_NAMES, make_public_loss_inputs

THREAD_COUNT = 4


def run_in_threads(function):
    """Calls `function(thread_index)` on THREAD_COUNT threads that start together."""
    barrier = threading.Barrier(THREAD_COUNT)
    with ThreadPoolExecutor(THREAD_COUNT, initializer=barrier.wait) as executor:
        list(executor.map(function, range(THREAD_COUNT)))


@pytest.mark.skipif(
    not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="needs a free-threaded Python"
)
def test_import_leaves_the_gil_disabled():
    program = "import sys, survext; print(sys._is_gil_enabled())"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


def test_block_cache_never_gives_one_block_to_two_threads():
    def allocate_repeatedly(thread_index):
        for iteration in range(3000):
            size = _core.MIN_CACHED_BLOCK_BYTES // 8 * (1 + iteration % 7)
            block = launch.cpu_backend.allocate(size, torch.int64)
            block[0] = thread_index
            if iteration % 100 == 0:
                _core.release_cached_blocks()
            assert block[0] == thread_index

    run_in_threads(allocate_repeatedly)


@pytest.mark.parametrize("loss_name", LOSS_NAMES)
def test_concurrent_losses_match_a_serial_call(loss_name):
    loss, inputs = make_public_loss_inputs(loss_name)
    expected = compute_value_and_gradient(loss, **inputs)

    def compute_repeatedly(_):
        for _ in range(50):
            actual = compute_value_and_gradient(loss, **inputs)
            assert all(map(torch.equal, actual, expected))

    run_in_threads(compute_repeatedly)
