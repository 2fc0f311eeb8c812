"""Trains a model on a simulated cohort, and recovers the effects that generated it.

    python -m examples.million_patients
    python -m examples.million_patients --model time-varying --patients 1000000
    torchrun --standalone --nproc-per-node 2 -m examples.million_patients

In the default model, "visits", a patient has five (start, stop] rows. Each ends at a hospital
admission (the event, which can recur) or at the next routine visit, and the covariates are then
measured again. In "time-varying", a treatment's effect changes over ten years: see
time_varying_effect.py. Under torchrun the ranks share the same batches, so the results differ only
by rounding. Add `--device cuda` to run on GPUs.
"""

import argparse
import os
import resource
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from examples.time_varying_effect import train_time_varying_model
from survext.distributed import neg_partial_log_likelihood
from survext.training import accumulate_gradients

ROWS_PER_PATIENT, BATCH_COUNT, EPOCH_COUNT = 5, 100, 8
DEFAULT_PATIENT_COUNTS = {"visits": 1_000_000, "time-varying": 100_000}

# Each effect is the log hazard at these covariates minus that at 0.
EFFECTS = {
    "treated": (1, 0, 0),
    "marker +1": (0, 1, 0),
    "marker +1, treated": (1, 1, 0),
    "pressure +1.5": (0, 0, 1.5),
    "pressure -1.5": (0, 0, -1.5),
}


def compute_true_log_hz(x: Tensor) -> Tensor:
    treated, marker, pressure = x.unbind(-1)
    return -0.5 * treated + 0.7 * marker - 0.4 * treated * marker + 0.2 * pressure**2


def simulate_cohort(patient_count: int) -> dict[str, Tensor]:
    """Each tensor is (patients, rows, ...). Times are in days."""
    shape = (patient_count, ROWS_PER_PATIENT)
    labs = 0.8 * torch.randn(patient_count, 1, 2) + 0.6 * torch.randn(*shape, 2)
    x = torch.cat([(torch.rand(*shape, 1) < 0.5).float(), labs], -1)
    days_to_event = (
        1 + (1000 * torch.empty(shape).exponential_() / compute_true_log_hz(x).exp()).long()
    )
    days_to_visit = torch.randint(90, 365, shape)
    length = days_to_event.minimum(days_to_visit)
    stop = length.cumsum(1)
    return {
        "x": x,
        "event": days_to_event <= days_to_visit,
        "start": (stop - length).int(),
        "time": stop.int(),
    }


def compute_loss(log_hz: Tensor, rows: dict[str, Tensor]) -> Tensor:
    return neg_partial_log_likelihood(
        log_hz, rows["event"], rows["time"], start=rows["start"], reduction="event_mean"
    )


def train_visits_model(
    patient_count: int, device: torch.device, log: Callable[[str], None]
) -> None:
    rank, world_size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    batches = [
        {
            k: v[rank::world_size].flatten(0, 1).to(device)
            for k, v in simulate_cohort(patient_count // BATCH_COUNT).items()
        }
        for _ in range(BATCH_COUNT)
    ]
    network = nn.Sequential(nn.Linear(3, 32), nn.GELU(), nn.Linear(32, 1)).to(device)
    model = DistributedDataParallel(network) if dist.is_initialized() else network
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03, betas=(0.9, 0.99))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCH_COUNT * BATCH_COUNT)

    log(f"{patient_count:,} patients of {ROWS_PER_PATIENT} rows, {world_size} rank(s), {device}")
    for epoch in range(EPOCH_COUNT):
        for batch in batches:
            optimizer.zero_grad()
            loss = compute_loss(model(batch["x"]), batch)
            loss.backward()
            optimizer.step()
            schedule.step()
        log(f"epoch {epoch}: loss {loss:.5f} on the last batch")

    # The exact gradient with every row in the risk sets, from one batch's activations at a time.
    cohort = {k: torch.cat([batch[k] for batch in batches]) for k in ("event", "start", "time")}
    chunks = [batch["x"] for batch in batches]
    full_batch_optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for step in range(3):
        full_batch_optimizer.zero_grad()
        loss = accumulate_gradients(model, chunks, partial(compute_loss, rows=cohort))
        full_batch_optimizer.step()
        log(f"step {step} on the whole cohort: loss {loss:.5f}")
    true_loss = compute_loss(compute_true_log_hz(torch.cat(chunks)), cohort)
    log(f"the true log hazards have loss {true_loss:.5f}")

    points = torch.tensor([(0, 0, 0), *EFFECTS.values()], device=device)
    fitted = network(points).detach()[:, 0]
    log(f"\n{'log hazard ratio':<20}{'fitted':>8}{'true':>8}")
    for k, name in enumerate(EFFECTS, 1):
        log(f"{name:<20}{fitted[k] - fitted[0]:8.3f}{compute_true_log_hz(points[k]):8.3f}")


def main(model_name: str, patient_count: int, device: torch.device, plot_path: Path) -> None:
    def log(message: str) -> None:
        if not dist.is_initialized() or dist.get_rank() == 0:
            print(message, flush=True)

    torch.manual_seed(0)
    if model_name == "visits":
        train_visits_model(patient_count, device, log)
    else:
        train_time_varying_model(patient_count, device, plot_path, log)
    kilobytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    log(f"\npeak host memory of rank 0: {kilobytes / 1e6:.2f} GB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=DEFAULT_PATIENT_COUNTS, default="visits")
    parser.add_argument("--patients", type=int, help=f"by default, {DEFAULT_PATIENT_COUNTS}")
    parser.add_argument(
        "--plot", type=Path, default="build/time_varying_effect.png", help="output file"
    )
    parser.add_argument("--device", type=torch.device, default="cpu", help="such as cpu or cuda")
    args = parser.parse_args()
    patient_count = DEFAULT_PATIENT_COUNTS[args.model] if args.patients is None else args.patients
    if patient_count < BATCH_COUNT:
        parser.error(f"--patients must be at least {BATCH_COUNT}")
    is_cuda = args.device.type == "cuda"
    if is_cuda:  # Without an index, each rank takes its own GPU.
        local_rank = int(os.environ.get("LOCAL_RANK", 0))
        torch.cuda.set_device(local_rank if args.device.index is None else args.device.index)
    if dist.is_torchelastic_launched():
        dist.init_process_group("nccl" if is_cuda else "gloo")
    main(args.model, patient_count, args.device, args.plot)
    if dist.is_initialized():
        dist.destroy_process_group()
