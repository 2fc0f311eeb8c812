"""The losses on a subset of a GPU's SMs, where a cooperative launch of one block per SM fails.

Each test runs in a subprocess with a timeout, because the failure may be a deadlocked kernel.
"""

import contextlib
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import survext
from tests.support.backends import assert_matches_reference, move_to_device
from tests.support.input_factories import LOSS_NAMES, make_outcomes, make_public_loss_inputs

SM_COUNT = 16
TIMEOUT_SECONDS = 240
UNSUPPORTED_EXIT_CODE = 77


def iterate_cases():
    """Yields (description, loss, inputs), with all options and with none."""
    for row_count in (3000, 300_000):
        for loss_name in LOSS_NAMES:
            # A square matrix of 300,000 rows would need 360 GB.
            size = min(row_count, 8000) if loss_name == "square" else row_count
            loss, inputs = make_public_loss_inputs(loss_name, size)
            yield f"{loss_name}, {size} rows, all options", loss, inputs
            required = {name: inputs[name] for name in ("log_hz", "eval_time") if name in inputs}
            yield f"{loss_name}, {size} rows", loss, required | make_outcomes(size)
        inputs = make_outcomes(row_count) | {"log_hz": torch.randn(row_count, 2) / 4}
        yield f"weibull, {row_count} rows", survext.neg_log_likelihood_weibull, inputs


@contextlib.contextmanager
def activate(green_context, method_name):
    if method_name == "Stream":
        with torch.cuda.stream(green_context.Stream()):
            yield
    else:
        green_context.set_context()
        try:
            yield
        finally:
            green_context.pop_context()


def check_losses(method_name):
    from torch.cuda.green_contexts import GreenContext

    torch.ones(1, device="cuda")  # Creates the primary context.
    try:
        green_context = GreenContext.create(num_sms=SM_COUNT, device_id=0)
    except RuntimeError as error:  # The driver or the build of torch lacks green contexts.
        print(error)
        sys.exit(UNSUPPORTED_EXIT_CODE)
    for description, loss, inputs in iterate_cases():
        # The whole GPU goes first, so that a cached SM count would be wrong for the subset.
        scopes = {"all": contextlib.nullcontext(), SM_COUNT: activate(green_context, method_name)}
        for sm_count, scope in scopes.items():
            print(f"{description}, on {sm_count} SMs", flush=True)
            with scope:
                assert_matches_reference(loss, loss, **move_to_device(inputs, "cuda"))
            torch.cuda.synchronize()


@pytest.mark.parametrize("method_name", ["Stream", "set_context"])
def test_losses_on_a_subset_of_sms_match_the_cpu(gpu, method_name):
    green_contexts = pytest.importorskip("torch.cuda.green_contexts")
    if not (green_contexts.SUPPORTED and hasattr(green_contexts.GreenContext, method_name)):
        pytest.skip(f"torch lacks GreenContext.{method_name}")
    process = subprocess.run(
        [sys.executable, "-m", __name__, method_name],
        cwd=Path(__file__).parents[2],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )
    if process.returncode == UNSUPPORTED_EXIT_CODE:
        pytest.skip(f"cannot create a green context: {process.stdout}")
    assert process.returncode == 0, process.stdout


if __name__ == "__main__":
    check_losses(sys.argv[1])
