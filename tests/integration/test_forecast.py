"""The forecasting recipe of docs/prediction.md is calibrated, on pbcseq and against a known truth.

The tests call the page's own `build_features` and `train_forecast`.
"""

import functools
import re
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import one_hot

import survext
from survext.data import make_landmark_dataset, visits_to_intervals
from survext.loss import competing_risks, cox, piecewise
from tests.integration.test_docs import PYTHON_BLOCK, REPOSITORY_ROOT
from tests.support.r_oracle import R_DATASETS, to_float64

PAGE_TEXT = (REPOSITORY_ROOT / "docs/prediction.md").read_text()


@pytest.fixture(scope="module")
def page():
    namespace = {}
    exec("".join(PYTHON_BLOCK.findall(PAGE_TEXT)), namespace)
    return SimpleNamespace(**namespace)


def forecast_with_held_covariates(x, rows, new_x, landmark_time, horizon):
    """The survival from a model of the (start, stop] rows, if `new_x` never changed."""
    fit = survext.fit_cox(x, rows["event"], rows["stop"], start=rows["start"])
    baseline, log_hz = fit.compute_baseline(), fit.predict_log_hazard(new_x)
    return cox.survival_function_cox(
        baseline, log_hz, [horizon], given=landmark_time, relative_time=True
    )


@pytest.mark.parametrize(
    ("landmark_time", "horizon"), [(None, 2), (None, 5), (list(range(9)), 3)], ids=str
)
def test_recipe_is_calibrated_on_pbcseq(page, landmark_time, horizon):
    dataset = R_DATASETS["pbcseq"]
    x, id, event = (to_float64(dataset[key]) for key in ("x", "id", "event"))
    start, stop = (to_float64(dataset[key]) / 365.25 for key in ("start", "stop"))
    rows = {"id": id, "start": start, "stop": stop, "event": event}
    entries = make_landmark_dataset(**rows, landmark_time=landmark_time, horizon=horizon)
    features = page.build_features(x, entries, horizon)
    recipe, held = torch.empty(2, len(features), 1, dtype=torch.float64)
    for fold in range(5):
        is_training_row = id % 5 != fold
        is_training = is_training_row[entries.row]
        outcome = entries.event[is_training], entries.time[is_training]
        forecast = page.train_forecast(features[is_training], *outcome, horizon)
        recipe[~is_training] = forecast(features[~is_training], [horizon]).double()
        held[~is_training] = forecast_with_held_covariates(
            x[is_training_row],
            {name: column[is_training_row] for name, column in rows.items()},
            x[entries.row[~is_training]],
            entries.landmark_time[~is_training],
            horizon,
        )

    observed = survext.KaplanMeierEstimator()
    observed(entries.event, entries.time)
    risks = [1 - curve.mean().item() for curve in (observed.predict([horizon]), recipe, held)]
    assert risks[1] == pytest.approx(risks[0], abs=0.015)
    documented = re.findall(r"([\d.]+)%", re.search(rf"for {horizon} years \|.*", PAGE_TEXT)[0])
    assert [float(percent) / 100 for percent in documented] == pytest.approx(risks, abs=0.002)
    outcome = {"event": entries.event, "time": entries.time, "new_time": horizon}
    recipe_index, held_index = (
        survext.Calibration()(survival=curve, **outcome) for curve in (recipe, held)
    )
    assert recipe_index < 0.05 and recipe_index < held_index / 2


def test_recipe_does_not_depend_on_units_of_features(page):
    dataset = R_DATASETS["pbcseq"]
    x, *rows = (to_float64(dataset[key]) for key in ("x", "id", "start", "stop", "event"))
    entries = make_landmark_dataset(*rows, landmark_time=365, horizon=1826)  # A constant feature.
    raw_x = (x + 3) * torch.tensor([1, 0.01, 10, 100, 2000])
    forecasts = []
    for values in (x, raw_x):
        torch.manual_seed(0)
        features = page.build_features(values, entries, 1826)
        forecast = page.train_forecast(features, entries.event, entries.time, 1826)
        forecasts.append(forecast(features, [1826]))
    torch.testing.assert_close(*forecasts, rtol=0, atol=1e-3)


# A disease moves from each of three stages to the next at random, and a visit records the stage.
# The process is Markov, so the true survival from a visit is a matrix exponential.
PROGRESSION_RATE, HORIZON, STUDY_YEARS = 0.3, 3, 8
STAGE_HAZARD = torch.tensor([0.02, 0.1, 0.35], dtype=torch.float64)
UNITS_PER_YEAR = {"continuous": None, "monthly": 12, "yearly": 1}


def compute_true_survival(years):
    """Returns (stages,)."""
    transitions = torch.diag(torch.full((2,), PROGRESSION_RATE, dtype=torch.float64), 1)
    generator = transitions - torch.diag(transitions.sum(1) + STAGE_HAZARD)
    return torch.linalg.matrix_exp(generator * years).sum(1)


@functools.cache
def simulate_visits(resolution, subject_count=15_000):
    """Returns each row's stage, and the rows in float32 years. Coarse times are rounded up."""
    torch.manual_seed(0)
    unit_count = UNITS_PER_YEAR[resolution]

    def draw_exponential(column_count):
        return torch.empty(subject_count, column_count, dtype=torch.float64).exponential_()

    def record(time):
        return (time if unit_count is None else (time * unit_count).ceil() / unit_count).float()

    stage_end = (draw_exponential(3) / PROGRESSION_RATE).cumsum(1)
    stage_start = torch.nn.functional.pad(stage_end[:, :2], (1, 0))
    stage_end[:, 2] = torch.inf
    candidate = stage_start + draw_exponential(3) / STAGE_HAZARD
    event_time = record(candidate.masked_fill(candidate > stage_end, torch.inf).amin(1))
    censoring_time = record((draw_exponential(1)[:, 0] / 0.1).clamp_max(STUDY_YEARS))
    gaps = 0.25 + torch.rand(subject_count, 10, dtype=torch.float64)
    visit_time = record(gaps.cumsum(1) - gaps[:, :1])
    stage = (visit_time[:, :, None] >= stage_end[:, None, :]).sum(2)
    is_distinct = visit_time != visit_time.roll(1, 1)
    is_distinct[:, 0] = True
    id = is_distinct.nonzero()[:, 0]
    time, event = event_time.minimum(censoring_time), event_time <= censoring_time
    rows = visits_to_intervals(id, visit_time[is_distinct], time[id], event[id])
    columns = {"id": id[rows.row], "start": rows.start, "stop": rows.stop, "event": rows.event}
    return stage[is_distinct][rows.row], columns


@pytest.mark.parametrize("resolution", UNITS_PER_YEAR)
def test_recipe_recovers_true_risk_of_each_stage(page, resolution):
    stage, rows = simulate_visits(resolution)
    x, new_x = one_hot(stage)[:, 1:].double(), torch.eye(3, dtype=torch.float64)[:, 1:]
    entries = make_landmark_dataset(**rows, horizon=HORIZON)
    features = page.build_features(x, entries, HORIZON)
    forecast = page.train_forecast(features, entries.event, entries.time, HORIZON)
    new_entries = SimpleNamespace(row=torch.arange(3), landmark_time=torch.full((3,), 2.0))
    survival = forecast(page.build_features(new_x, new_entries, HORIZON), [1, 2, 3]).double()
    expected = torch.stack([compute_true_survival(years) for years in (1, 2, 3)], 1)
    torch.testing.assert_close(survival, expected, rtol=0, atol=0.02)
    # The simulation detects the bias that the recipe avoids.
    held = forecast_with_held_covariates(x, rows, new_x, 2, HORIZON)[:, 0]
    assert held[0] - expected[0, -1] > 0.05


@pytest.mark.parametrize("resolution", UNITS_PER_YEAR)
def test_piecewise_model_recovers_true_curves(resolution):
    stage, rows = simulate_visits(resolution)
    entries, cuts = make_landmark_dataset(**rows, horizon=HORIZON), torch.tensor([1.0, 2.0])
    time, time_upper = entries.time, None
    if resolution != "continuous":
        time, time_upper = (time - entries.event / UNITS_PER_YEAR[resolution]).clamp_min(0), time
    log_hz = torch.full((3, HORIZON), -2.0, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.LBFGS([log_hz], max_iter=30, line_search_fn="strong_wolfe")

    def compute_gradient():
        optimizer.zero_grad()
        loss = piecewise.neg_log_likelihood(
            log_hz[stage[entries.row]], entries.event, time, cuts, time_upper=time_upper
        )
        loss.backward()
        return loss

    optimizer.step(compute_gradient)
    expected = torch.stack([compute_true_survival(years) for years in (1, 2, 3)], 1)
    survival = piecewise.survival_function(log_hz, [1, 2, 3], cuts)
    torch.testing.assert_close(survival, expected, rtol=0, atol=0.015)


def test_competing_risks_recover_true_incidences():
    """Each death gets one of two causes at random, so each has its fraction of the risk."""
    stage, rows = simulate_visits("monthly")
    torch.manual_seed(0)  # The simulation is cached, so it may not have seeded this test.
    cause = rows["event"] * (1 + (torch.rand(len(stage)) < 0.25))
    entries = make_landmark_dataset(**{**rows, "event": cause}, horizon=HORIZON, cause_count=2)
    entry_stage = stage[entries.row]
    baseline = competing_risks.baseline_cumulative_incidence_function(
        torch.zeros(len(entry_stage), 2), entries.event, entries.time, strata=entry_stage
    )
    incidence = competing_risks.cumulative_incidence_function(
        baseline, torch.zeros(3, 2), [HORIZON], torch.arange(3)
    )
    expected = (1 - compute_true_survival(HORIZON)).float()[:, None] * torch.tensor([0.75, 0.25])
    torch.testing.assert_close(incidence[:, 0], expected, rtol=0, atol=0.015)


def test_censoring_at_horizon_does_not_change_scores_at_horizon():
    stage, rows = simulate_visits("monthly")
    scores = []
    for horizon in (HORIZON, None):
        entries = make_landmark_dataset(**rows, landmark_time=[1, 13 / 12], horizon=horizon)
        survival = compute_true_survival(HORIZON)[stage[entries.row], None]
        outcome = {"event": entries.event, "time": entries.time, "new_time": HORIZON}
        auc, brier = survext.Auc()(-survival, **outcome), survext.BrierScore()(survival, **outcome)
        scores.append((auc, brier, survext.Calibration()(survival=survival, **outcome)))
    torch.testing.assert_close(*scores)
