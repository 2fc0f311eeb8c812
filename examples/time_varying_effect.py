"""The time-varying model of million_patients.py: the exact extended Cox loss on every event day.

A treatment is harmful at first, then protects, and slowly loses its effect over ten years. The
model gives each patient a log hazard for each event day. One chunk of that matrix is in memory.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from time import monotonic

import torch
import torch.distributed as dist
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from survext import RiskSets, survival_function_cox
from survext.training import accumulate_cox_gradients, compute_streamed_baseline

DAY_COUNT, DAYS_PER_YEAR, DAILY_BASELINE_HAZARD = 3650, 365, 2.5e-4
BASIS_SIZE, STEP_COUNT, CHUNK_SIZE = 6, 4, 1000

COVARIATE_NAMES = ("treatment", "marker")


def compute_true_effects(day: Tensor) -> Tensor:
    """Returns (2, days): the log hazard ratio of the treatment, and of one unit of the marker."""
    year = day / DAYS_PER_YEAR
    treatment_effect = 1.6 * (-year / 1.2).exp() - (-year / 8).exp()
    return torch.stack([treatment_effect, torch.full_like(year, 0.4)])


def simulate_cohort(patient_count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the (patients, 2) covariates, the event indicators, and the times in days."""
    treated, marker = torch.randint(2, (patient_count,)), torch.randn(patient_count)
    treatment_effect, marker_effect = compute_true_effects(torch.arange(1, DAY_COUNT + 1))
    # An event occurs on the first day on which the cumulative hazard passes an exponential variate.
    threshold = torch.empty(patient_count).exponential_() / (marker_effect[0] * marker).exp()
    untreated_day, treated_day = (
        1
        + torch.searchsorted(
            (DAILY_BASELINE_HAZARD * (arm * treatment_effect).exp()).cumsum(0), threshold
        )
        for arm in (0, 1)
    )
    event_day = torch.where(treated == 1, treated_day, untreated_day)
    last_day = torch.randint(1, 3 * DAY_COUNT, (patient_count,)).clamp_max(DAY_COUNT)
    return torch.stack([treated, marker], 1), event_day <= last_day, event_day.minimum(last_day)


class TimeVaryingModel(nn.Module):
    """Maps (rows, 2) covariates to (rows, K) log hazards. Effects are polynomials in log(1 + year).

    The covariates are standardized, and the polynomials are orthonormal over the events. The
    Hessian of the mean loss per event is then close to the identity, so that a gradient step of
    size 1 is nearly a Newton step, and a few passes over the cohort suffice.
    """

    basis: Tensor
    mean: Tensor
    std: Tensor

    def __init__(self, covariates: Tensor, event_days: Tensor, event_counts: Tensor) -> None:
        super().__init__()
        # The logarithm gives the polynomials more detail in the first years.
        powers = torch.vander((event_days.double() / DAYS_PER_YEAR).log1p(), BASIS_SIZE)
        root_weight = (event_counts / event_counts.sum()).sqrt()[:, None]
        basis = torch.linalg.qr(root_weight * powers).Q / root_weight
        self.register_buffer("basis", basis.T.float().contiguous())
        self.register_buffer("mean", covariates.mean(0))
        self.register_buffer("std", covariates.std(0))
        self.coefficients = nn.Parameter(torch.zeros(covariates.shape[1], len(self.basis)))

    def compute_effects(self) -> Tensor:
        """Returns (2, K): the log hazard ratio of one unit of each covariate."""
        return self.coefficients @ self.basis / self.std[:, None]

    def forward(self, covariates: Tensor) -> Tensor:
        return (covariates - self.mean) @ self.compute_effects()


class ProgressBar:
    """Draws on standard error, at most once for each percent."""

    WIDTH = 40

    def __init__(self, total_count: int) -> None:
        self._total_count, self._count, self._percent = total_count, 0, -1
        self._start_time = monotonic()

    def advance(self) -> None:
        self._count += 1
        percent = 100 * self._count // self._total_count
        if percent != self._percent:
            self._percent = percent
            bar = ("#" * (self.WIDTH * percent // 100)).ljust(self.WIDTH, ".")
            line = f"\r[{bar}] {percent:3}% {monotonic() - self._start_time:4.0f} s"
            print(line, end="\n" if percent == 100 else "", file=sys.stderr, flush=True)


def plot_effects(days: Tensor, fitted: Tensor, true: Tensor, title: str, path: Path) -> None:
    figure = Figure((8, 4.5), layout="constrained")
    axes = figure.subplots()
    years = days / DAYS_PER_YEAR
    for name, fitted_effect, true_effect in zip(COVARIATE_NAMES, fitted, true, strict=True):
        (line,) = axes.plot(years, true_effect, linewidth=6, alpha=0.3, label=f"{name}, true")
        axes.plot(years, fitted_effect, color=line.get_color(), label=f"{name}, fitted")
    axes.axhline(0, color="gray", linewidth=0.5)
    axes.set(title=title, xlabel="Years", ylabel="Log hazard ratio")
    figure.legend(loc="outside lower center", ncols=4)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def train_time_varying_model(
    patient_count: int, device: torch.device, plot_path: Path, log: Callable[[str], None]
) -> None:
    rank, world_size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    covariates, event, time = simulate_cohort(patient_count)
    event_days, event_counts = time[event].unique(return_counts=True)
    network = TimeVaryingModel(covariates, event_days, event_counts).to(device)
    model = DistributedDataParallel(network) if dist.is_initialized() else network
    title = f"{patient_count:,} patients, {len(event_days):,} event days"
    log(f"{title}, {world_size} rank(s), {device}")
    log(f"the whole matrix would take {patient_count * len(event_days) * 4 / 1e9:.2f} GB")

    covariates, event, time = (
        each[rank::world_size].to(device) for each in (covariates, event, time)
    )
    chunks, risk_sets = covariates.split(CHUNK_SIZE), RiskSets(event, time)
    eval_time = event_days.to(device)
    # A step runs the model twice on each chunk, and the baseline once.
    progress_bar = ProgressBar((2 * STEP_COUNT + 1) * len(chunks))
    hook = network.register_forward_hook(lambda *_: progress_bar.advance() if rank == 0 else None)
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=1), []
    for _ in range(STEP_COUNT):
        optimizer.zero_grad()
        losses.append(
            accumulate_cox_gradients(model, chunks, risk_sets, eval_time, reduction="event_mean")
        )
        optimizer.step()
    baseline = compute_streamed_baseline(model.eval(), chunks, risk_sets, eval_time)
    hook.remove()
    log("loss before each step: " + " ".join(f"{loss:.5f}" for loss in losses))

    fitted, true = network.compute_effects().detach().cpu(), compute_true_effects(event_days)
    log_hz = network(torch.tensor([[0.0, 0.0], [1.0, 0.0]], device=device)).detach()
    survival = survival_function_cox(baseline, log_hz, [DAY_COUNT], eval_time=eval_time)[:, 0]
    daily_effect = compute_true_effects(torch.arange(1, DAY_COUNT + 1))[0]
    log(f"\n{'10-year survival':<20}{'fitted':>8}{'true':>8}")
    for arm, name in enumerate(("untreated", "treated")):
        true_survival = (-DAILY_BASELINE_HAZARD * (arm * daily_effect).exp().sum()).exp()
        log(f"{name:<20}{survival[arm]:8.3f}{true_survival:8.3f}")
    log(f"\n{'error of the curve':<20}{'RMS':>8}{'max':>8}")
    for name, error in zip(COVARIATE_NAMES, fitted - true, strict=True):
        log(f"{name:<20}{error.square().mean().sqrt():8.3f}{error.abs().max():8.3f}")
    if rank == 0:
        plot_effects(event_days, fitted, true, title, plot_path)
    log(f"\nThe fitted and true curves are in {plot_path}")
