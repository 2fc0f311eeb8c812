"""Each hazard model of docs/prediction.md, from a visit table to a fit, a curve and a score.

The simulated hazard is HAZARD_PER_YEAR * exp(x @ TRUE_COEF), where x is measured again at each
visit. x[0] has no effect but increases from visit to visit, so a route that lets a later visit
explain an event finds an effect. Follow-up ends by dropout, or administratively at STUDY_YEARS.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch

import survext
from survext.data import intervals_to_grid, rows_at, visits_to_intervals
from survext.loss import cox, survival
from tests.support.metric_inputs import get_standard_error

HAZARD_PER_YEAR, TRUE_COEF = 0.15, torch.tensor([0, 0.7], dtype=torch.float64)
STUDY_YEARS, LANDMARK_YEARS, MAX_VISITS = 5, 1, 12
UNITS_PER_YEAR = {"continuous": 1, "daily": 365, "yearly": 1}
MAX_ERROR = 4  # In standard errors.


class Cohort(NamedTuple):
    """The (start, stop] rows. Times are in the unit of `resolution`."""

    resolution: str
    id: torch.Tensor
    x: torch.Tensor
    start: torch.Tensor
    stop: torch.Tensor
    event: torch.Tensor
    uncensored_time: torch.Tensor  # By subject. It is exact, whatever the resolution.

    @property
    def units_per_year(self):
        return UNITS_PER_YEAR[self.resolution]


class Fit(NamedTuple):
    coef: torch.Tensor
    predict_paths: Callable  # (times) -> survival along the cohort's own rows.
    forecast: Callable  # (x, times, given) -> survival if x stays constant.


@functools.cache
def simulate_cohort(resolution, subject_count, seed=0):
    """With a daily or yearly resolution, times are rounded up to integers."""
    torch.manual_seed(seed)
    year, shape = UNITS_PER_YEAR[resolution], (subject_count, MAX_VISITS)

    def draw_exponential(*size):
        return torch.empty(size, dtype=torch.float64).exponential_()

    def record(time):
        return time if resolution == "continuous" else time.ceil().long()

    gaps = draw_exponential(*shape)
    visit_time = record(year * (gaps.cumsum(1) - gaps[:, :1]))
    trend = visit_time / year + torch.randn(shape)
    marker = 0.8 * torch.randn(subject_count, 1) + 0.6 * torch.randn(shape)
    x = torch.stack([trend, marker], -1).double()

    # The hazard is constant between visits, so each interval has its own exponential event time.
    next_visit = torch.cat([visit_time[:, 1:], torch.full((subject_count, 1), math.inf)], 1)
    hazard = HAZARD_PER_YEAR / year * (x @ TRUE_COEF).exp()
    candidate = visit_time + draw_exponential(*shape) / hazard
    uncensored_time = candidate.masked_fill(candidate >= next_visit, math.inf).amin(1)
    censoring_time = record(year * (draw_exponential(subject_count) / 0.15).clamp_max(STUDY_YEARS))
    event = record(uncensored_time) <= censoring_time
    time = record(uncensored_time).minimum(censoring_time)

    is_observed = (visit_time < next_visit) & (visit_time <= time[:, None])
    id = is_observed.nonzero()[:, 0]
    rows = visits_to_intervals(id, visit_time[is_observed], time[id], event[id])
    x = x[is_observed][rows.row]
    return Cohort(resolution, id[rows.row], x, rows.start, rows.stop, rows.event, uncensored_time)


def minimize_loss(compute_loss, parameter_count):
    parameters = torch.zeros(parameter_count, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [parameters], max_iter=100, tolerance_grad=1e-5, line_search_fn="strong_wolfe"
    )

    def compute_gradient():
        optimizer.zero_grad()
        loss = compute_loss(parameters)
        loss.backward()
        return loss

    optimizer.step(compute_gradient)
    return parameters.detach()


def fit_cox(x, **outcomes):
    """Returns the coefficients, the baseline and the forecast function."""
    coef = minimize_loss(
        lambda coef: cox.neg_partial_log_likelihood(x @ coef, **outcomes, reduction="event_mean"), 2
    )
    baseline = cox.baseline_survival_function(x @ coef, **outcomes)

    def forecast(x, times, given):
        return cox.survival_function_cox(baseline, x @ coef, times, given=given)

    return coef, baseline, forecast


def fit_cox_with_row_paths(cohort, x, **outcomes):
    coef, baseline, forecast = fit_cox(x, **outcomes)
    rows = cohort.x @ coef, cohort.id, cohort.start, cohort.stop
    return Fit(coef, functools.partial(cox.path_survival, baseline, *rows), forecast)


def fit_cox_vector(cohort):
    outcomes = {"event": cohort.event, "time": cohort.stop, "start": cohort.start}
    return fit_cox_with_row_paths(cohort, cohort.x, **outcomes)


def fit_cox_square(cohort, side="left"):
    grid = intervals_to_grid(cohort.id, cohort.start, cohort.stop, cohort.event)
    x = cohort.x[rows_at(cohort.id, cohort.start, grid.time, side)]
    return fit_cox_with_row_paths(cohort, x, event=grid.event, time=grid.time, start=grid.start)


def fit_cox_grid(cohort, eval_time=None):
    grid = intervals_to_grid(cohort.id, cohort.start, cohort.stop, cohort.event, eval_time)
    outcomes = grid._asdict()
    x = cohort.x[outcomes.pop("row")]
    coef, baseline, forecast = fit_cox(x, **outcomes)
    predict_paths = functools.partial(
        cox.survival_function_cox, baseline, x @ coef, eval_time=grid.eval_time
    )
    return Fit(coef, predict_paths, forecast)


def fit_cox_monthly_grid(cohort):
    return fit_cox_grid(cohort, torch.arange(12 * STUDY_YEARS) * cohort.units_per_year / 12)


def compute_exact_time_loss(log_hz, cohort, eval_time):
    return survival.neg_log_likelihood(
        log_hz, cohort.event, cohort.stop, eval_time, start=cohort.start
    )


def compute_rounded_time_loss(log_hz, cohort, eval_time):
    """An event recorded at `stop` occurred in (stop - 1, stop]."""
    survived_until = cohort.stop - cohort.event.long()
    return survival.neg_log_likelihood(
        log_hz, cohort.event, survived_until, eval_time, start=cohort.start, time_upper=cohort.stop
    )


def fit_flexible(cohort, compute_loss=None, x=None):
    """The model has an intercept for each grid point. `x` is (rows, 1 or grid points, 2)."""
    if compute_loss is None:
        is_coarse = cohort.resolution == "yearly"
        compute_loss = compute_rounded_time_loss if is_coarse else compute_exact_time_loss
    eval_time = torch.arange(STUDY_YEARS + 1) * cohort.units_per_year
    x = cohort.x[:, None] if x is None else x

    def compute_log_hz(x, parameters):
        return x @ parameters[:2] + parameters[2:] + math.log(0.1 / cohort.units_per_year)

    fitted = minimize_loss(
        lambda parameters: compute_loss(compute_log_hz(x, parameters), cohort, eval_time),
        2 + len(eval_time),
    )

    def predict_paths(times):
        rows = cohort.id, cohort.start, cohort.stop
        return survival.path_survival(compute_log_hz(x, fitted), *rows, times, eval_time)

    def forecast(x, times, given):
        log_hz = compute_log_hz(x[:, None], fitted)
        return survival.survival_function(log_hz, times, eval_time, given=given)

    return Fit(fitted[:2], predict_paths, forecast)


# The square form and the default grid take memory for subjects x events, so they get fewer.
ROUTES = {
    "cox vector": (fit_cox_vector, 20_000),
    "cox square": (fit_cox_square, 1500),
    "cox default grid": (fit_cox_grid, 1500),
    "cox monthly grid": (fit_cox_monthly_grid, 10_000),
    "flexible": (fit_flexible, 20_000),
}


def get_coef_errors(cohort, coef):
    """In standard errors. Within a risk set each covariate has a variance of about 1."""
    return (coef - TRUE_COEF).abs() * cohort.event.sum().sqrt()


def get_path_error(cohort, fit):
    """The largest error of the mean predicted survival over the years, in standard errors."""
    times = torch.arange(1, STUDY_YEARS + 1) * cohort.units_per_year
    is_last = cohort.id != cohort.id.roll(-1)
    end = torch.where(is_last[:, None], times, cohort.stop[:, None].minimum(times))
    hazard = HAZARD_PER_YEAR / cohort.units_per_year * (cohort.x @ TRUE_COEF).exp()
    by_row = hazard[:, None] * (end - cohort.start[:, None]).clamp_min(0)
    expected = (
        -by_row.new_zeros(int(is_last.sum()), len(times)).index_add(0, cohort.id, by_row)
    ).exp()
    actual = fit.predict_paths(times)
    standard_error = (expected.mean(0) * (1 - expected.mean(0)) / len(expected)).sqrt()
    return ((actual - expected).abs().mean(0) / standard_error).max()


def get_score_errors(cohort, fit):
    """The errors of the Brier score and the AUC of a landmark forecast, in standard errors.

    The truth is the score of the true model, by its definition, on the uncensored times. The
    horizon is the time of administrative censoring.
    """
    landmark, horizon = LANDMARK_YEARS * cohort.units_per_year, STUDY_YEARS * cohort.units_per_year
    is_last = cohort.id != cohort.id.roll(-1)
    at_risk = cohort.stop[is_last] > landmark
    x = cohort.x[rows_at(cohort.id, cohort.start, [landmark], side="right")[at_risk, 0]]
    outcome = cohort.event[is_last][at_risk], cohort.stop[is_last][at_risk]
    forecast = fit.forecast(x, [horizon], landmark)
    brier, auc = survext.BrierScore(), survext.Auc()
    actual = brier(forecast, *outcome, new_time=horizon), auc(-forecast, *outcome, new_time=horizon)

    risk = x @ TRUE_COEF
    true_forecast = (-HAZARD_PER_YEAR * (STUDY_YEARS - LANDMARK_YEARS) * risk.exp()).exp()
    survives = cohort.uncensored_time[at_risk] > horizon
    lower_risk_survivors = torch.searchsorted(risk[survives].sort().values, risk[~survives])
    expected = (
        (true_forecast - survives.double()).square().mean(),
        lower_risk_survivors.double().mean() / survives.sum(),
    )
    standard_errors = [get_standard_error(metric) for metric in (brier, auc)]
    return torch.cat(
        [(a - e).abs() / s for a, e, s in zip(actual, expected, standard_errors, strict=True)]
    )


@pytest.mark.parametrize("resolution", UNITS_PER_YEAR)
@pytest.mark.parametrize("route", ROUTES)
def test_route_recovers_the_coefficients_curves_and_scores(route, resolution):
    fit_model, subject_count = ROUTES[route]
    cohort = simulate_cohort(resolution, subject_count)
    fit = fit_model(cohort)
    assert get_coef_errors(cohort, fit.coef).max() < MAX_ERROR
    assert get_path_error(cohort, fit) < MAX_ERROR
    assert get_score_errors(cohort, fit).max() < MAX_ERROR


# The remaining tests show that the simulation detects the biases which the routes avoid.


def test_visit_at_the_event_time_biases_the_cox_model():
    cohort = simulate_cohort("yearly", 1500)
    assert get_coef_errors(cohort, fit_cox_square(cohort, side="right").coef)[0] > MAX_ERROR


@pytest.mark.parametrize("resolution", UNITS_PER_YEAR)
def test_interpolating_between_visits_biases_the_flexible_model(resolution):
    rows = simulate_cohort(resolution, 20_000)
    grid = intervals_to_grid(rows.id, rows.start, rows.stop, rows.event, [0])
    subjects = rows._replace(event=grid.event, start=grid.start, stop=grid.time)
    x = rows.x[
        rows_at(rows.id, rows.start, torch.arange(STUDY_YEARS + 1) * rows.units_per_year, "right")
    ]
    fit = fit_flexible(subjects, compute_exact_time_loss, x)
    assert get_coef_errors(subjects, fit.coef)[0] > MAX_ERROR


def test_treating_whole_years_as_exact_biases_the_flexible_model():
    cohort = simulate_cohort("yearly", 20_000)
    assert get_path_error(cohort, fit_flexible(cohort, compute_exact_time_loss)) > MAX_ERROR
