"""Threads, forked workers, and many steps."""

import gc
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader

import survext
from tests.support.backends import compute_value_and_gradient
from tests.support.input_factories import LOSS_NAMES, make_outcomes, make_public_loss_inputs

requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and /proc")


def make_large_cases():
    """Large enough for OpenMP, and for the CPU block cache."""
    return [
        make_public_loss_inputs(loss_name, 900 if loss_name == "square" else 90_000)
        for loss_name in LOSS_NAMES
    ]


def run_case(loss_and_inputs):
    loss, inputs = loss_and_inputs
    return compute_value_and_gradient(loss, **inputs)


def test_concurrent_python_threads_match_serial_calls():
    cases = make_large_cases()
    expected = [run_case(inputs) for inputs in cases]
    with ThreadPoolExecutor(
        4, initializer=torch.set_num_threads, initargs=[torch.get_num_threads()]
    ) as pool:
        assert_close(list(pool.map(run_case, cases * 5)), expected * 5, rtol=0, atol=0)


@requires_linux
@pytest.mark.filterwarnings("ignore:.*(fork|worker)")
def test_workers_forked_after_openmp_use_match_parent():
    def compute_loss_and_cindex(loss_and_inputs):
        loss, inputs = loss_and_inputs
        risk = torch.arange(90_000) % 977
        return loss(**inputs), survext.ConcordanceIndex()(risk, **make_outcomes(90_000))

    cases = make_large_cases()
    expected = [compute_loss_and_cindex(inputs) for inputs in cases]
    loader = DataLoader(
        cases,
        None,
        num_workers=2,
        collate_fn=compute_loss_and_cindex,
        timeout=60,
        multiprocessing_context="fork",
    )
    assert_close(list(loader), expected)


def measure_resident_page_growth(step_count):
    cases = [make_public_loss_inputs(loss_name, 8) for loss_name in LOSS_NAMES]
    for _, inputs in cases:
        inputs["log_hz"].requires_grad_()

    def run_and_count_resident_pages(step_count):
        for loss, inputs in cases * (step_count // len(cases)):
            loss(**inputs).backward()
        return int(Path("/proc/self/statm").read_text().split()[1])

    gc.disable()  # A reference cycle would count as growth too.
    initial_page_count = run_and_count_resident_pages(2000)
    return run_and_count_resident_pages(step_count) - initial_page_count


@requires_linux
def test_100_000_steps_leak_no_memory():
    """Runs in a new process, so that earlier tests can neither hide growth nor add to it."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        assert (
            process.submit(measure_resident_page_growth, 100_000).result() < 400
        )  # 16 bytes a step.
