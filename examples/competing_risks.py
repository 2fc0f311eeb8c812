"""Death against liver transplant in the Mayo Clinic's PBC study, as competing risks.

The data are `pbc` from R's `survival` package: 418 patients, with their covariates at entry.
"""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import survext
from survext.loss import competing_risks

DATASET_PATH = Path(__file__).parents[1] / "tests/oracle/competing_risks/pbc.json"
CAUSES = ["Death", "Transplant"]  # The codes 1 and 2.
HORIZON = 8.0  # Years.


class Cohort(NamedTuple):
    x: Tensor
    event: Tensor
    time: Tensor  # Years.


def load_cohorts(device: torch.device) -> tuple[Cohort, Cohort]:
    """Returns two thirds of the patients for training, and the others."""
    dataset = json.loads(DATASET_PATH.read_text())
    x, event, days = (torch.tensor(dataset[key], device=device) for key in ("x", "event", "stop"))
    is_held_out = torch.arange(len(x), device=device) % 3 == 0
    training, held_out = (
        Cohort(x[mask], event[mask], days[mask] / 365.25) for mask in (~is_held_out, is_held_out)
    )
    return training, held_out


def train_network(loss: Callable[..., Tensor], output_count: int, cohort: Cohort) -> nn.Module:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(cohort.x.shape[1], 16), nn.Tanh(), nn.Linear(16, output_count))
    model.to(cohort.x.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.5)
    for _ in range(100):
        optimizer.zero_grad()
        loss(model(cohort.x), cohort.event, cohort.time).backward()
        optimizer.step()
    return model.requires_grad_(False)


def train_cause_specific(training: Cohort) -> Callable[[Tensor, Tensor], Tensor]:
    """Returns a map from covariates and times to (patients, times, causes) incidences."""
    model = train_network(competing_risks.neg_partial_log_likelihood, len(CAUSES), training)
    baseline = competing_risks.baseline_cumulative_incidence_function(
        model(training.x), training.event, training.time
    )
    return lambda x, times: competing_risks.cumulative_incidence_function(baseline, model(x), times)


def train_fine_gray(training: Cohort) -> Callable[[Tensor, Tensor], Tensor]:
    """Returns a map from covariates and times to the (patients, times) incidence of death."""
    model = train_network(competing_risks.neg_fine_gray_log_likelihood, 1, training)
    baseline = competing_risks.baseline_fine_gray_function(
        model(training.x), training.event, training.time
    )
    return lambda x, times: competing_risks.fine_gray_incidence_function(baseline, model(x), times)


def print_scores(name: str, risk: Tensor, cause: int, cohort: Cohort) -> None:
    """`risk`, (patients, 1), is the predicted incidence of `cause` at HORIZON."""
    outcome = cohort.event, cohort.time
    cindex, auc, brier = survext.ConcordanceIndex(), survext.Auc(), survext.BrierScore()
    values = (
        cindex(risk[:, 0], *outcome, tmax=HORIZON, cause=cause),
        auc(risk, *outcome, new_time=HORIZON, cause=cause),
        brier(risk, *outcome, new_time=HORIZON, cause=cause),
    )
    limits = (metric.confidence_interval().flatten() for metric in (cindex, auc, brier))
    cells = (
        f"{value.item():.3f} ({lower:.3f}, {upper:.3f})"
        for value, (lower, upper) in zip(values, limits, strict=True)
    )
    print(f"  {name:<28}{risk.mean():>10.3f}" + "".join(f"{cell:>22}" for cell in cells))


def plot_incidences(
    observed: survext.AalenJohansenEstimator, times: Tensor, incidence: Tensor, path: Path
) -> None:
    """Stacks the observed incidences, the mean prediction, and those of two patients."""
    panels = {
        "Predicted, mean": incidence.mean(0),
        "Median risk of death": incidence[incidence[:, -1, 0].median(0).indices],
        "Highest risk of transplant": incidence[incidence[:, -1, 1].argmax()],
    }
    figure = Figure((13, 3.6), layout="constrained")
    first_axes, *other_axes = figure.subplots(1, 4, sharex=True, sharey=True)
    observed.plot_incidence(first_axes, CAUSES, stacked=True)
    first_axes.set(title="Observed (Aalen-Johansen)", xlabel="Years")
    first_axes.set(xlim=(0, float(times[-1])), ylim=(0, 1))
    for axes, (title, curves) in zip(other_axes, panels.items(), strict=True):
        axes.stackplot(times.cpu(), curves.T.cpu(), step="post")
        axes.set(title=title, xlabel="Years")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
    print(f"\nThe stacked incidences of the held-out patients are in {path}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, default="build/pbc_incidence.png", help="output file")
    parser.add_argument("--device", type=torch.device, default="cpu", help="such as cpu or cuda")
    args = parser.parse_args()
    training, held_out = load_cohorts(args.device)
    predict_causes, predict_death = train_cause_specific(training), train_fine_gray(training)

    horizon = torch.tensor([HORIZON], device=args.device)
    observed = survext.AalenJohansenEstimator()
    observed(held_out.event, held_out.time)
    print(f"Observed by year {HORIZON:g} in {len(held_out.x)} held-out patients")
    estimates = observed.predict(HORIZON), *observed.confidence_interval(HORIZON)
    for name, value, lower, upper in zip(CAUSES, *estimates, strict=True):
        print(f"  {name:<28}{value:>10.3f} ({lower:.3f}, {upper:.3f})")

    print(
        f"\n{'Predicted':<30}{'Mean risk':>10}{'C-index (95%)':>22}{'AUC':>22}{'Brier score':>22}"
    )
    incidence = predict_causes(held_out.x, horizon)
    for index, name in enumerate(CAUSES):
        print_scores(f"{name}, cause-specific", incidence[..., index], index + 1, held_out)
    print_scores("Death, Fine-Gray", predict_death(held_out.x, horizon), 1, held_out)

    times = torch.linspace(0, 11, 221, device=args.device)
    plot_incidences(observed, times, predict_causes(held_out.x, times), args.plot)


if __name__ == "__main__":
    main()
