"""Forecasts in the Mayo Clinic's PBC follow-up study, whose laboratory values change at each visit.

The data are `pbcseq` from R's `survival` package: 312 patients, as one (start, stop] row per visit.
log_albumin, log_protime and age are standardized, so their coefficients are per standard deviation.
"""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import survext
from survext.data import intervals_to_grid, make_landmark_dataset, rows_at
from survext.loss import cox, piecewise, survival

DATASET = json.loads((Path(__file__).parents[1] / "tests/oracle/pbcseq.json").read_text())
TRAINING_LANDMARKS = [0, 1, 2, 3, 4]  # Years since entry.
LANDMARK, HORIZON = 2, 5  # The scored forecast is made in year 2, for the next 5 years.
FOLD_COUNT = 5


class Visits(NamedTuple):
    """(start, stop] rows, with times in years."""

    x: Tensor
    id: Tensor
    start: Tensor
    stop: Tensor
    event: Tensor


class Landmarks(NamedTuple):
    """One entry per patient and landmark at risk. `time` counts from the landmark."""

    x: Tensor  # The covariates of the latest visit, and then the landmark time in decades.
    id: Tensor
    event: Tensor
    time: Tensor


Forecast = Callable[[Tensor], Tensor]  # From `Landmarks.x` to the (n, 1) survival at HORIZON.


def load_visits(device: torch.device) -> Visits:
    x, id, start, stop, event = (
        torch.tensor(DATASET[key], dtype=torch.float64, device=device) for key in Visits._fields
    )
    return Visits(x, id.long(), start / 365.25, stop / 365.25, event.bool())


def make_landmarks(visits: Visits, landmark_time: Any) -> Landmarks:
    entries = make_landmark_dataset(
        visits.id, visits.start, visits.stop, visits.event, landmark_time, HORIZON
    )
    x = torch.cat([visits.x[entries.row], entries.landmark_time[:, None] / 10], 1)
    return Landmarks(x, visits.id[entries.row], entries.event, entries.time)


def compare_with_r(visits: Visits) -> None:
    """Fits a linear Cox model to the rows. Each form of the loss gives R's likelihood there."""
    fit = survext.stats.fit_cox(visits.x, visits.event, visits.stop, start=visits.start)
    r_fit = DATASET["fits"]["efron"]
    estimates = [
        (fit.coef, fit.variance.diagonal().sqrt()),
        (fit.coef.new_tensor(r_fit["coef"]), fit.coef.new_tensor(r_fit["var"]).diagonal().sqrt()),
    ]
    torch.testing.assert_close(*estimates, rtol=0, atol=1e-6)
    print(f"\n{'Cox coefficient (standard error)':<32}{'survext':>18}{'R':>18}")
    for k, covariate in enumerate(DATASET["covariates"]):
        cells = (f"{coef[k]:.4f} ({error[k]:.4f})" for coef, error in estimates)
        print(f"  {covariate:<30}" + "".join(f"{cell:>18}" for cell in cells))

    log_hz = fit.predict_log_hazard(visits.x)
    grid = intervals_to_grid(visits.id, visits.start, visits.stop, visits.event)
    per_patient = {"event": grid.event, "time": grid.time, "start": grid.start}
    forms: dict[str, tuple[Tensor, dict[str, Any]]] = {
        "vector": (log_hz, {"event": visits.event, "time": visits.stop, "start": visits.start}),
        "square": (log_hz[rows_at(visits.id, visits.start, grid.time, side="left")], per_patient),
        "grid": (log_hz[grid.row], {**per_patient, "eval_time": grid.eval_time}),
    }
    for name, (values, outcomes) in forms.items():
        loss = cox.neg_partial_log_likelihood(values, **outcomes, reduction="sum")
        print(f"  {f'log likelihood, {name} form':<30}{-loss:>18.4f}{r_fit['loglik']:>18.4f}")


class HazardNetwork(nn.Module):
    """The log hazard as a function of `Landmarks.x` and of each of `years` since the landmark."""

    def __init__(self, input_count: int, years: Tensor) -> None:
        super().__init__()
        self.years = years
        self.layers = nn.Sequential(nn.Linear(input_count + 1, 16), nn.Tanh(), nn.Linear(16, 1))

    def forward(self, x: Tensor) -> Tensor:
        """Returns (n, len(years))."""
        time = (self.years / HORIZON).expand(len(x), -1)[..., None]
        inputs = torch.cat([x[:, None].expand(-1, len(self.years), -1), time], -1)
        log_hz: Tensor = self.layers(inputs.float())[..., 0]
        return log_hz - 3  # Training begins near the cohort's hazard, 0.05 a year.


def train_network(
    compute_loss: Callable[[Tensor], Tensor], training: Landmarks, years: Tensor
) -> nn.Module:
    torch.manual_seed(0)
    model = HazardNetwork(training.x.shape[1], years).to(training.x.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02, weight_decay=0.5)
    for _ in range(60):
        optimizer.zero_grad()
        compute_loss(model(training.x)).backward()
        optimizer.step()
    return model.requires_grad_(False)


def train_linear_cox(training: Landmarks) -> Forecast:
    fit = survext.stats.fit_cox(training.x, training.event, training.time)
    baseline = fit.compute_baseline()
    return lambda x: cox.survival_function_cox(baseline, fit.predict_log_hazard(x), [HORIZON])


def train_extended_cox(training: Landmarks) -> Forecast:
    """The grid form: a log relative hazard for each year since the landmark."""
    years = torch.arange(HORIZON, device=training.x.device)
    outcomes: dict[str, Any] = {"event": training.event, "time": training.time, "eval_time": years}
    model = train_network(
        lambda log_hz: cox.neg_partial_log_likelihood(log_hz, **outcomes), training, years
    )
    baseline = cox.baseline_survival_function(model(training.x), **outcomes)
    return lambda x: cox.survival_function_cox(baseline, model(x), [HORIZON], eval_time=years)


def train_flexible(training: Landmarks) -> Forecast:
    """The hazard itself, interpolated between whole years since the landmark."""
    years = torch.arange(HORIZON + 1, device=training.x.device)
    outcomes = training.event, training.time, years
    model = train_network(
        lambda log_hz: survival.neg_log_likelihood(log_hz, *outcomes), training, years
    )
    return lambda x: survival.survival_function(model(x), [HORIZON], years)


def train_piecewise(training: Landmarks) -> Forecast:
    """The hazard itself, constant within each year since the landmark."""
    years = torch.arange(HORIZON, device=training.x.device)
    outcomes = training.event, training.time, years[1:]
    model = train_network(
        lambda log_hz: piecewise.neg_log_likelihood(log_hz, *outcomes), training, years
    )
    return lambda x: piecewise.survival_function(model(x), [HORIZON], years[1:])


def cross_validate(
    train: Callable[[Landmarks], Forecast], training: Landmarks, scored: Landmarks
) -> Tensor:
    """Returns the survival of each of `scored`, from a model trained without that patient."""
    probability = scored.x.new_empty(len(scored.x), 1)
    for fold in range(FOLD_COUNT):
        is_training, is_held_out = training.id % FOLD_COUNT != fold, scored.id % FOLD_COUNT == fold
        forecast = train(Landmarks._make(column[is_training] for column in training))
        probability[is_held_out] = forecast(scored.x[is_held_out]).double()
    return probability


def print_scores(forecasts: dict[str, Tensor], scored: Landmarks) -> None:
    outcome = scored.event, scored.time
    observed = survext.KaplanMeierEstimator()
    observed(*outcome)
    print(
        f"\nDeath within {HORIZON} years, as forecast in year {LANDMARK} for {len(scored.x)} "
        f"patients; {FOLD_COUNT}-fold cross-validation by patient"
    )
    headers = "".join(f"{f'{name} (95% CI)':>22}" for name in ("C-index", "AUC", "Brier score"))
    print(f"  {'Mean risk':>30}{headers}")
    risk = 1 - observed.predict([HORIZON]).item()
    print(f"  {'Observed (Kaplan-Meier)':<24}{risk:>6.3f}")
    for name, probability in forecasts.items():
        cindex, auc, brier = survext.ConcordanceIndex(), survext.Auc(), survext.BrierScore()
        values = (
            cindex(-probability, *outcome),
            auc(-probability, *outcome, new_time=HORIZON),
            brier(probability, *outcome, new_time=HORIZON),
        )
        limits = (metric.confidence_interval().flatten() for metric in (cindex, auc, brier))
        cells = "".join(
            f"{f'{value.item():.3f} ({lower:.3f}, {upper:.3f})':>22}"
            for value, (lower, upper) in zip(values, limits, strict=True)
        )
        print(f"  {name:<24}{1 - probability.mean():>6.3f}{cells}")


def plot_calibration(forecasts: dict[str, Tensor], scored: Landmarks, path: Path) -> None:
    figure = Figure((14, 3.8), layout="constrained")
    panels, calibration = figure.subplots(1, len(forecasts)), survext.metrics.Calibration()
    for axes, (name, probability) in zip(panels, forecasts.items(), strict=True):
        calibration(
            event=scored.event,
            time=scored.time,
            new_time=HORIZON,
            survival=probability,
            bin_count=5,
        )
        calibration.plot_calibration(axes)
        axes.set(title=name)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
    print(f"\nThe calibration plots are in {path}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--plot", type=Path, default="build/pbc_calibration.png", help="output file"
    )
    parser.add_argument("--device", type=torch.device, default="cpu", help="such as cpu or cuda")
    args = parser.parse_args()
    visits = load_visits(args.device)
    print(
        f"{len(visits.id.unique())} patients, {len(visits.x)} visits, "
        f"{visits.event.sum()} deaths, on {visits.x.device}; {survext.build_info()}"
    )
    compare_with_r(visits)

    training, scored = make_landmarks(visits, TRAINING_LANDMARKS), make_landmarks(visits, LANDMARK)
    trainers = {
        "Linear Cox": train_linear_cox,
        "Neural extended Cox": train_extended_cox,
        "Neural flexible": train_flexible,
        "Neural piecewise": train_piecewise,
    }
    forecasts = {name: cross_validate(train, training, scored) for name, train in trainers.items()}
    print_scores(forecasts, scored)
    plot_calibration(forecasts, scored, args.plot)


if __name__ == "__main__":
    main()
