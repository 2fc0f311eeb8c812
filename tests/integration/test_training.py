"""accumulate_gradients against one backward pass over all the chunks."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from bench.measure import measure_peak_bytes
from survext import neg_partial_log_likelihood as cox_loss
from survext.training import accumulate_gradients
from tests.support.backends import move_to_device
from tests.support.input_factories import make_outcomes


def test_risk_sets_span_chunks():
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    chunks = torch.tensor([[1.0], [1], [0], [0]]).split(2)
    accumulate_gradients(
        model, chunks, lambda log_hz: cox_loss(log_hz, torch.ones(4), torch.arange(1, 5))
    )
    assert model.weight.grad.item() == pytest.approx(-0.291667, abs=1e-6)


@pytest.mark.parametrize("autocast", [False, True])
def test_gradients_buffers_and_rng_state_match_single_pass(device, autocast):
    first_layer = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 8))  # Reads its own buffers.
    model = nn.Sequential(first_layer, nn.BatchNorm1d(8), nn.Dropout(0.4), nn.Linear(8, 1)).to(
        device
    )
    inputs, chunks = (
        move_to_device(make_outcomes(30), device),
        torch.randn(30, 4, device=device).split([9, 2, 19]),
    )

    def run_step(accumulate):
        model_copy = copy.deepcopy(model)
        for parameter in model_copy.parameters():
            parameter.grad = torch.ones_like(parameter)

        def compute_loss(output):
            return (
                cox_loss(nn.functional.dropout(output, 0.1), **inputs)
                + model_copy[3].weight.square().sum()
            )

        torch.manual_seed(1)
        if accumulate:
            with torch.autocast(device, torch.bfloat16, autocast):
                value = accumulate_gradients(model_copy, iter(chunks), compute_loss)
            assert not value.requires_grad
        else:
            # Without the cast cache, the chunks' gradients are added in float32, as above.
            with torch.autocast(device, torch.bfloat16, autocast, cache_enabled=False):
                value = compute_loss(torch.cat([model_copy(chunk) for chunk in chunks]))
            value.backward()
        return (
            value,
            [parameter.grad for parameter in model_copy.parameters()],
            model_copy.state_dict(),
            torch.rand(3, device=device),
        )

    assert_close(run_step(accumulate=True), run_step(accumulate=False))


def test_peak_memory_is_one_chunk_of_activations():
    model = nn.Sequential(nn.Linear(2, 2000), nn.Tanh(), nn.Linear(2000, 1))
    inputs, chunks = make_outcomes(2000), torch.randn(2000, 2).split(50)
    peak = measure_peak_bytes(
        lambda: accumulate_gradients(model, chunks, lambda log_hz: cox_loss(log_hz, **inputs)),
        torch.device("cpu"),
    )
    assert peak < 6 * (50 * 2000 * 4)


RESIDENT_MEMORY_PROGRAM = """
import torch
from torch import nn

from survext import RiskSets
from survext.training import accumulate_cox_gradients, accumulate_gradients


def print_peak_kilobytes():
    print(next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1])


chunks, time = torch.randn(50_000, 2).split(500), torch.randint(1, 2000, (50_000,))
risk_sets = RiskSets(torch.rand(50_000) < 0.5, time)
model = nn.Sequential(nn.Dropout(0.1), nn.Linear(2, 2000))
print_peak_kilobytes()
accumulate_cox_gradients(model, chunks, risk_sets, torch.arange(2000))
accumulate_gradients(nn.Sequential(model, nn.ReLU(), nn.Linear(2000, 1)), chunks, risk_sets.loss)
print_peak_kilobytes()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_resident_memory_does_not_grow_with_the_chunk_count():
    """100 chunks have 4 MB of activations each. The profiler cannot see heap fragmentation."""
    command = [sys.executable, "-c", RESIDENT_MEMORY_PROGRAM]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2])
    initial_kilobytes, final_kilobytes = map(int, output.split())
    assert final_kilobytes - initial_kilobytes < 200_000


def test_outputs_of_different_dtypes_are_promoted():
    chunks = [torch.randn(2).to(dtype).requires_grad_() for dtype in (torch.half, torch.double) * 2]
    value = accumulate_gradients(nn.Identity(), chunks, lambda output: output.mul_(3).sum())
    assert_close(value, 3 * torch.cat(chunks).sum())
    assert_close([chunk.grad for chunk in chunks], [torch.full_like(chunk, 3) for chunk in chunks])


def test_invalid_arguments_are_rejected():
    with pytest.raises(ValueError, match="chunks is empty"):
        accumulate_gradients(nn.Linear(1, 1), [], torch.sum)
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module"):
        accumulate_gradients(torch.exp, [torch.ones(1)], torch.sum)
    with pytest.raises(TypeError, match="model must return a tensor; got tuple"):
        accumulate_gradients(nn.GRU(1, 1), [torch.ones(1, 1)], torch.sum)


class PaddedEncoder(nn.Module):
    """In eval mode and without gradients, torch's encoder would zero the padding."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoder(
            nn.TransformerEncoderLayer(2, 2, 4, batch_first=True), 1
        ).eval()

    def forward(self, covariates):
        padding = torch.tensor([False, True]).expand(len(covariates), 2)
        return self.encoder(covariates.view(-1, 2, 2), src_key_padding_mask=padding).mean(1)[:, 0]


class UnusualLinear(nn.Linear):
    def __init__(self, behavior):
        super().__init__(4, 1)
        self.behavior, self.cache_size = behavior, 1
        self.register_buffer(
            "cache", torch.zeros(1).expand(4 if behavior == "expanded buffer" else 1)
        )

    def forward(self, covariates):
        if self.behavior == "growing cache" and self.cache_size < 4:
            self.cache, self.cache_size = torch.arange(4.0), 4
        if self.behavior == "constant chunk" and len(covariates) < 5:
            return torch.zeros(len(covariates), 1)
        if self.behavior == "outside state":
            self.cache_size += 1
            covariates = covariates * self.cache_size
        return super().forward(
            covariates.div_(3) if self.behavior == "in place" else covariates * self.cache.exp()
        )


@pytest.mark.parametrize(
    "behavior",
    ["padded", "in place", "growing cache", "expanded buffer", "constant chunk", "shared graph"],
)
def test_unusual_models_match_single_pass(behavior):
    model = nn.ModuleList(
        [PaddedEncoder() if behavior == "padded" else UnusualLinear(behavior), nn.Linear(4, 4)]
    )
    reference_model, covariates, time = copy.deepcopy(model), torch.randn(13, 4), torch.rand(13)

    def make_chunks(model):
        return (model[1](covariates) if behavior == "shared graph" else covariates.clone()).split(5)

    def compute_loss(log_hz):
        return cox_loss(log_hz, torch.ones(13), time)

    expected = compute_loss(
        torch.cat([reference_model[0](chunk.clone()) for chunk in make_chunks(reference_model)])
    )
    expected.backward()
    assert_close(accumulate_gradients(model[0], make_chunks(model), compute_loss), expected)
    assert_close(
        [parameter.grad for parameter in model.parameters()],
        [parameter.grad for parameter in reference_model.parameters()],
    )
    assert_close(model.state_dict(), reference_model.state_dict())


def test_models_whose_passes_differ_are_rejected():
    chunks = torch.randn(13, 4).split(5)
    with pytest.raises(RuntimeError, match="differ between the two passes"):
        accumulate_gradients(UnusualLinear("outside state"), chunks, torch.sum)
    with_zero_hazard = nn.Sequential(
        UnusualLinear("outside state"), nn.ConstantPad1d((0, 1), -torch.inf)
    )
    with pytest.raises(RuntimeError, match="differ between the two passes"):
        accumulate_gradients(with_zero_hazard, chunks, lambda log_hz: log_hz[:, 0].sum())
    with pytest.raises(ValueError, match="lazy layers"):
        accumulate_gradients(nn.LazyLinear(1), chunks, torch.sum)
