"""The three metrics for one cause of competing risks: against R, definitions and simulations."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from survext import Auc, BrierScore, ConcordanceIndex, get_ipcw
from survext.stats import AalenJohansenEstimator
from tests.support import brute_force
from tests.support.metric_inputs import (
    assert_matches_definition,
    compute_resample_weights,
    get_standard_error,
)
from tests.support.r_oracle import R_COMPETING_RISKS, to_float64

R_NAMES = [name for name, dataset in R_COMPETING_RISKS.items() if dataset["score"]]
METRIC_CLASSES = [Auc, BrierScore, ConcordanceIndex]
HORIZONS = to_float64([1, 3, 5])


def load_r_inputs(name):
    dataset = R_COMPETING_RISKS[name]
    columns = dataset["score"]["risk"], dataset["stop"], dataset["score"]["times"]
    return torch.tensor(dataset["event"]), *map(to_float64, columns)


def make_cohort(row_count=60, distinct_time_count=14):
    """Returns the codes of three causes, and tied times of which the last is censored."""
    event = torch.randint(4, (row_count,))
    time = torch.randint(1, distinct_time_count + 1, (row_count,)).double()
    event[:2], time[:2] = to_float64([0, 2]), to_float64([distinct_time_count + 1, 1])
    return event, time


def make_incidence(row_count, time_count, cause_count=3):
    """Returns (n, K, C) values that increase with time, with ties between rows."""
    increments = torch.randint(4, (row_count, time_count, cause_count)).double()
    return increments.cumsum(1) / (4 * time_count * cause_count)


def compute_pair_scores(risk):
    """Element [i, j] is 1, 1/2 or 0 if risk i is above, equal to or below risk j."""
    return ((risk[:, None] - risk).sign() + 1) / 2


def compute_wolbers_index(risk, event, time, cause, weight, is_counted, later_weight=None):
    """Returns the index as a function of the case weights. `is_counted` is (n, n) or (n, 1)."""
    is_case, is_competing = event == cause, (event != cause) & (event > 0)
    is_later = (time > time[:, None]) | ((time == time[:, None]) & (event == 0))
    is_earlier = (time <= time[:, None]) & is_competing
    later_weight = weight if later_weight is None else later_weight
    partner_weight = is_later * later_weight[:, None] + is_earlier * weight
    pair_weight = (weight * is_case)[:, None] * is_counted * partner_weight
    score = compute_pair_scores(risk)
    return lambda counts: counts @ (pair_weight * score) @ counts / (counts @ pair_weight @ counts)


def compute_row_weights(counts, inputs, weights):
    """Returns (n, K): each row's count times its censoring weight at each time."""
    is_event, time, new_time = inputs["event"] > 0, inputs["time"][:, None], inputs["new_time"]
    per_row, per_time = compute_resample_weights(counts, {**inputs, "event": is_event}, weights)
    is_survivor = (time > new_time) | ((time == new_time) & ~is_event[:, None])
    return counts[:, None] * torch.where(is_survivor, per_time, (per_row * is_event)[:, None])


def make_inputs(new_time, weights):
    event, time = make_cohort()
    inputs = {"event": event, "time": time, "new_time": new_time}
    if weights == "fixed":
        inputs["weight"] = torch.rand(len(time)).double() + 1
        inputs["weight_new_time"] = torch.rand(len(new_time)).double() + 1
    return inputs


def evaluate_metric(metric_class, incidence, event, time, cause=2, checks=None, **options):
    """Returns the metric object and its value at HORIZONS, or for the C-index up to the last."""
    metric = metric_class(checks=checks)
    if metric_class is ConcordanceIndex:
        options = {"tmax": 5.5, **options}
        return metric, metric(incidence[:, -1:], event, time, cause=cause, **options)
    return metric, metric(incidence, event, time, new_time=HORIZONS, cause=cause, **options)


def simulate_causes(row_count, whole_years, censoring_rate=0.15):
    """Returns the true incidences at HORIZONS, the censored outcomes and the uncensored ones.

    The three causes have constant hazards that share a covariate. Follow-up ends at 5.
    """
    coefficients = to_float64([[0.8, 0.8, -0.5], [0.5, -0.6, 0]])
    hazard = (
        (torch.randn(row_count, 2).double() @ coefficients).exp() * to_float64([12, 8, 3]) / 100
    )
    failure, code = (torch.empty_like(hazard).exponential_() / hazard).min(1)
    censoring = torch.empty_like(failure).exponential_() / censoring_rate
    if whole_years:
        failure, censoring = failure.ceil(), censoring.ceil()
    censoring, total = censoring.clamp_max(5), hazard.sum(1)[:, None, None]
    incidence = hazard[:, None] / total * -(-total * HORIZONS[:, None]).expm1()
    censored = (code + 1) * (failure <= censoring), failure.minimum(censoring)
    return incidence, censored, (code + 1, failure)


@pytest.mark.parametrize("name", R_NAMES)
@pytest.mark.parametrize(("key", "metric_class"), [("auc", Auc), ("brier", BrierScore)])
def test_auc_and_brier_score_match_r_just_after_each_time(name, key, metric_class):
    """riskRegression drops a row censored at t, and its full standard error is inexact at ties."""
    event, risk, time, new_time = load_r_inputs(name)
    expected, metric = R_COMPETING_RISKS[name]["score"], metric_class()
    new_time = new_time + 1e-6

    def get_uncorrected_error():
        correction = metric._get_result().compute_variance_correction()
        return (get_standard_error(metric) ** 2 - correction).sqrt()

    actual = metric(risk, event, time, new_time=new_time, cause=1)
    assert_close(actual, to_float64(expected[key]), rtol=1e-11, atol=0)
    tolerance = 1e-2 if name == "mgus2_years" else 1e-4  # The other two have times in days.
    assert_close(get_uncorrected_error(), to_float64(expected[f"{key}_se"]), rtol=tolerance, atol=0)

    # Doubled weights are treated as fixed, as in R's conservative standard error.
    weights = {
        "weight": get_ipcw(event > 0, time) * 2,
        "weight_new_time": get_ipcw(event > 0, time, new_time) * 2,
    }
    metric(risk, event, time, new_time=new_time, cause=1, **weights)
    expected_error = to_float64(expected[f"{key}_se_conservative"]) * (2 if key == "brier" else 1)
    assert_close(get_uncorrected_error(), expected_error, rtol=1e-9, atol=0)


def compute_r_standard_error(compute_value, event, time, horizon):
    """riskRegression's formula, in which the events at a time stay at risk of its censorings.

    `compute_value` takes the rows' censoring weights at `horizon`, and `event` is boolean.
    """
    has_exited, row_count = time <= horizon, len(time)
    weight = torch.where(has_exited, get_ipcw(event, time) * event, get_ipcw(event, time, horizon))
    terms = row_count * weight * torch.autograd.functional.jacobian(compute_value, weight)
    grid = time.unique()
    is_at_risk, is_censored = time[:, None] >= grid, (time[:, None] == grid) & ~event[:, None]
    at_risk_count = is_at_risk.double().sum(0)
    martingale = is_censored.double() - is_at_risk * is_censored.sum(0) / at_risk_count
    dependent_terms = terms @ (grid < time.minimum(horizon)[:, None]).double()
    return (terms + martingale @ (dependent_terms / at_risk_count)).std() / row_count**0.5


@pytest.mark.parametrize("name", R_NAMES)
def test_risk_set_at_ties_explains_r_standard_errors(name):
    event, risk, time, new_time = load_r_inputs(name)
    expected, risk, horizon = R_COMPETING_RISKS[name]["score"], risk[:, -1], new_time[-1] + 1e-6
    is_case = (event == 1) & (time <= horizon)

    def compute_auc(weight):
        area = weight[is_case] @ compute_pair_scores(risk)[is_case][:, ~is_case] @ weight[~is_case]
        return area / (weight[is_case].sum() * weight[~is_case].sum())

    def compute_brier(weight):
        return (weight * (risk - is_case.double()).square()).mean()

    for key, compute_value in (("auc_se", compute_auc), ("brier_se", compute_brier)):
        actual = compute_r_standard_error(compute_value, event > 0, time, horizon)
        assert actual == pytest.approx(expected[key][-1], rel=1e-8)


@pytest.mark.parametrize("name", R_NAMES)
def test_concordance_differs_from_pec_only_in_weight_of_later_row(name):
    """pec weights such a pair by 1 / (G(T-) G(T)), and includes the events at `tmax`."""
    event, risk, time, new_time = load_r_inputs(name)
    weight, ones = get_ipcw(event > 0, time), torch.ones_like(time)
    expected_values = R_COMPETING_RISKS[name]["wolbers_concordance"]
    for column, horizon, expected in zip(risk.T, new_time, expected_values, strict=True):
        define = partial(compute_wolbers_index, column, event, time, 1, weight)
        is_counted = time[:, None] <= horizon
        pec_index = define(is_counted, later_weight=get_ipcw(event > 0, time, time + 1e-6))(ones)
        assert pec_index == pytest.approx(expected, rel=1e-11)
        actual = ConcordanceIndex()(column, event, time, tmax=horizon + 1e-6, cause=1)
        assert actual == pytest.approx(define(is_counted)(ones).item(), rel=1e-12)
        assert actual == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("weights", ["estimated", "fixed"])
@pytest.mark.parametrize("auc_type", ["cumulative", "incident"])
@pytest.mark.parametrize(("shape", "time_count"), [("vector", 3), ("vector", 12), ("causes", 3)])
def test_auc_matches_definition(shape, time_count, auc_type, weights):
    """A vector at many times takes the algorithm that counts all pairs once."""
    inputs = make_inputs(torch.arange(1.0, 13)[:: 12 // time_count].double(), weights)
    event, time, new_time = inputs["event"], inputs["time"], inputs["new_time"]
    event[2 : 2 + time_count], time[2 : 2 + time_count] = 2, new_time
    estimate = make_incidence(60, time_count) if shape == "causes" else torch.randint(9, (60,))
    risk = estimate[:, :, 1] if shape == "causes" else estimate[:, None].expand(60, time_count)
    has_occurred = (event == 2)[:, None] & (time[:, None] <= new_time)
    is_case = has_occurred & ((time[:, None] == new_time) | (auc_type == "cumulative"))

    def get_group_weights(counts):
        row_weight = compute_row_weights(counts, inputs, weights)
        return row_weight * is_case, row_weight * ~has_occurred

    def compute_expected(counts, risk=risk):
        case_weight, control_weight = get_group_weights(counts)
        pair_weight = case_weight[:, None] * control_weight
        return (pair_weight * compute_pair_scores(risk)).sum((0, 1)) / pair_weight.sum((0, 1))

    ones = torch.ones_like(time)
    correction = sum((x.square().sum(0) / x.sum(0) ** 2) ** 2 / 6 for x in get_group_weights(ones))
    auc = Auc()
    actual = auc(estimate, **inputs, auc_type=auc_type, cause=2)
    assert_matches_definition(auc, actual, compute_expected, 60, correction)
    permutation = torch.randperm(60)
    permuted = auc._get_result().compute_permuted(permutation)
    assert_close(permuted, compute_expected(ones, risk[permutation]))
    assert auc.cause == 2 and torch.equal(auc.event, event[auc.order_time])
    assert torch.equal(auc.is_case, is_case[auc.order_time])
    assert torch.equal(auc.is_control, get_group_weights(ones)[1][auc.order_time] > 0)


@pytest.mark.parametrize("weights", ["estimated", "fixed"])
def test_brier_score_matches_definition(weights):
    inputs = make_inputs(to_float64([0.5, 3, 7.5, 11]), weights)
    incidence, ones = make_incidence(60, 4).requires_grad_(), torch.ones(60).double()
    is_case = (inputs["event"] == 2)[:, None] & (inputs["time"][:, None] <= inputs["new_time"])

    def compute_expected(counts, incidence=incidence.detach()):  # noqa: B008
        row_weight = compute_row_weights(counts, inputs, weights)
        errors = (incidence[:, :, 1] - is_case.double()).square()
        return (row_weight * errors).sum(0) / counts.sum()

    brier = BrierScore()
    actual = brier(incidence, **inputs, cause=2)
    assert_matches_definition(brier, actual.detach(), compute_expected, 60)
    assert_close(brier.residuals.mean(0), actual)
    assert_close(brier.integral(), torch.trapezoid(actual, inputs["new_time"]) / 10.5)
    values = actual, compute_expected(ones, incidence)
    assert_close(*(torch.autograd.grad(value.sum(), incidence) for value in values))
    permutation = torch.randperm(60)
    permuted = brier._get_result().compute_permuted(permutation)
    assert_close(permuted, compute_expected(ones, incidence[permutation]))


@pytest.mark.parametrize(
    "options",
    ["", "tmax", "weight", "case_weight", "strata", "id", "tmax case_weight strata id"],
)
def test_concordance_matches_definition(options):
    (event, time), risk, ones = make_cohort(), torch.randint(9, (60,)), torch.ones(60).double()
    available = {
        "tmax": 9,
        "weight": torch.rand(16).double()[time.long()] + 1,
        "case_weight": torch.randint(4, (60,)).double() * 0.3,
        "strata": torch.randint(3, (60,)) * 7 - 9,
        "id": torch.arange(60) // 2,
    }
    arguments = {name: available[name] for name in options.split()}
    case_weight, strata = arguments.get("case_weight", ones), arguments.get("strata", ones)
    weight = torch.empty_like(ones)
    for rows in strata == strata.unique()[:, None]:
        weight[rows] = brute_force.compute_censoring_weights(
            event[rows] > 0, time[rows], time[rows], case_weight[rows]
        )
    weight = arguments.get("weight", weight.where(case_weight > 0, 0))
    is_counted = (time[:, None] < arguments.get("tmax", torch.inf)) & (strata[:, None] == strata)
    define = partial(compute_wolbers_index, event=event, time=time, cause=2, weight=weight)
    compute_index = define(risk, is_counted=is_counted)
    subject = arguments.get("id", torch.arange(60))

    def compute_expected(counts):
        return compute_index(counts[subject] * case_weight)

    cindex, subject_ones = ConcordanceIndex(), ones[: subject.max() + 1]
    assert_close(cindex(risk, event, time, cause=2, **arguments), compute_expected(subject_ones))
    influence = torch.autograd.functional.jacobian(compute_expected, subject_ones)
    assert_close(get_standard_error(cindex), influence.norm())
    counts, permutation = torch.randint_like(subject_ones, 3), torch.randperm(60)
    result = cindex._get_result()
    assert_close(result.compute_resampled(counts)[0], compute_expected(counts))
    expected = define(risk[permutation], is_counted=is_counted)(case_weight)
    assert_close(result.compute_permuted(permutation)[0], expected)
    score = cindex.concordant + cindex.tied_risk / 2
    total = cindex.concordant + cindex.tied_risk + cindex.discordant
    assert_close(score.sum() / total.sum(), cindex.cindex)
    assert cindex.cause == 2 and torch.equal(cindex.event, event)


@pytest.mark.parametrize("metric_class", METRIC_CLASSES)
def test_only_cause_matches_metric_without_cause(metric_class):
    (event, time), risk = make_cohort(), make_incidence(60, 3)[:, :, 0]
    event = event > 0
    metric, value = evaluate_metric(metric_class, risk, event, time, cause=1)
    options = {"weight": get_ipcw(event, time)} if metric_class is ConcordanceIndex else {}
    estimate = 1 - risk if metric_class is BrierScore else risk
    single, expected = evaluate_metric(metric_class, estimate, event, time, None, **options)
    assert_close(value, expected)
    assert_close(metric.confidence_interval(), single.confidence_interval())
    assert single.cause is None


@pytest.mark.parametrize("auc_type", ["cumulative", "incident"])
def test_auc_default_times_and_integral(auc_type):
    (event, time), risk, auc = make_cohort(200), torch.randn(200), Auc()
    event[0], event[time == 4] = 2, 1  # At the last time, the controls are the competing events.
    values = auc(risk, event, time, auc_type, cause=2)
    new_time = time[event == 2].unique()
    assert torch.equal(auc.new_time, new_time) and not values.isnan().any()
    square = risk[:, None].repeat(1, 200)
    assert_close(Auc()(square, event, time, auc_type, cause=2), values)
    assert_close(Auc()(risk, event, time, auc_type, get_ipcw(event > 0, time), cause=2), values)
    estimator = AalenJohansenEstimator()
    estimator(event, time)
    incidence = estimator.predict(new_time)[:, 1]
    weight = incidence.diff(prepend=to_float64([0]))
    weight = weight * (1 - incidence) if auc_type == "incident" else weight
    assert_close(auc.integral(tmax=15), values @ weight / weight.sum())


def test_brier_score_takes_square_risks_at_default_times():
    event, time = make_cohort()
    rate = torch.rand(60, 1).double() / 10
    square, matrix = (-(-rate * columns).expm1() for columns in (time, time.unique()))
    expected = BrierScore()(matrix, event, time, time.unique(), cause=3)
    assert_close(BrierScore()(square, event, time, cause=3), expected)
    with pytest.raises(ValueError, match="decreases with time"):
        BrierScore()(1 - square, event, time, cause=3)


@pytest.mark.parametrize("whole_years", [False, True])
@pytest.mark.parametrize("cause", [1, 2])
def test_censored_cohort_scores_as_uncensored_cohort(whole_years, cause):
    """Follow-up ends at the last horizon. The tolerance is about three standard errors."""
    incidence, *cohorts = simulate_causes(100_000, whole_years, censoring_rate=0.3)
    scores = []
    for outcomes in cohorts:
        (auc, auc_values), (brier, brier_values), (_, cindex) = (
            evaluate_metric(metric_class, incidence, *outcomes, cause)
            for metric_class in METRIC_CLASSES
        )
        scores.append([auc_values, auc.integral(), brier_values, brier.integral(), cindex])
    assert_close(*scores, rtol=0, atol=0.006)


@pytest.mark.parametrize("whole_years", [False, True])
@pytest.mark.parametrize("metric_class", METRIC_CLASSES)
def test_intervals_have_nominal_coverage(metric_class, whole_years):
    """Allows three standard errors of the simulation. The last horizon ends follow-up."""
    incidence, _, uncensored = simulate_causes(100_000, whole_years)
    true_value = evaluate_metric(metric_class, incidence, *uncensored)[1]
    run_count, coverage = 400, 0
    for _ in range(run_count):
        incidence, outcomes, _ = simulate_causes(400, whole_years)
        lower, upper = evaluate_metric(metric_class, incidence, *outcomes)[0].confidence_interval()
        coverage += ((lower <= true_value) & (true_value <= upper)) / run_count
    assert ((coverage - 0.95).abs() <= 3 * (0.95 * 0.05 / run_count) ** 0.5).all()


@pytest.mark.parametrize("metric_class", METRIC_CLASSES)
def test_p_values_and_comparisons(metric_class):
    incidence, outcomes, _ = simulate_causes(400, whole_years=True)
    true, swapped, first, second = (
        evaluate_metric(metric_class, estimate, *outcomes)[0]
        for estimate in (
            incidence,
            incidence.roll(1, 2),
            *(incidence * (1 - torch.rand(400, 1, 1) / 2) for _ in range(2)),
        )
    )
    better = "less" if metric_class is BrierScore else "greater"
    assert (true.p_value("bootstrap", better, 49) == 1 / 50).all()
    assert (true.compare(swapped) < 0.05).all() and (swapped.compare(true) > 0.95).all()
    assert_close(first.compare(second, "bootstrap", 299), first.compare(second), rtol=0, atol=0.09)

    event, time = outcomes
    with pytest.raises(ValueError, match="with the same cause"):
        true.compare(evaluate_metric(metric_class, incidence, event, time, cause=1)[0])
    with pytest.raises(ValueError, match="with the same event"):
        true.compare(evaluate_metric(metric_class, incidence, event.clamp_max(2), time)[0])


@pytest.mark.parametrize("metric_class", METRIC_CLASSES)
def test_input_types_give_same_result(metric_class):
    (event, time), incidence = make_cohort(), make_incidence(60, 3)
    metric, expected = evaluate_metric(metric_class, incidence, event, time)
    for estimate, codes, cause in (
        (incidence[:, :, 1], event.to(torch.uint8), 2),
        (incidence.numpy(), event.tolist(), np.int64(2)),
        (incidence.permute(2, 1, 0).contiguous().permute(2, 1, 0), event.half()[:, None], 2),
        (incidence[:, :, 1], event * 100, 200),
    ):
        assert_close(evaluate_metric(metric_class, estimate, codes, time, cause)[1], expected)
    limits = metric.confidence_interval()
    metric = evaluate_metric(metric_class, incidence, event, time)[0]
    event.zero_(), incidence.zero_()
    assert_close(metric.confidence_interval(), limits)


def test_cause_without_events():
    (event, time), incidence = make_cohort(), make_incidence(60, 3, cause_count=4)
    auc, values = evaluate_metric(Auc, incidence, event, time, cause=4)
    assert values.isnan().all() and auc.confidence_interval().isnan().all()
    inputs = {"event": event, "time": time, "new_time": HORIZONS}
    row_weight = compute_row_weights(torch.ones_like(time), inputs, "estimated")
    expected = (row_weight * incidence[:, :, 3].square()).mean(0)
    assert_close(evaluate_metric(BrierScore, incidence, event, time, cause=4)[1], expected)
    for metric_class in (Auc, ConcordanceIndex):
        with pytest.raises(ValueError, match="event of cause 4"):
            metric_class()(incidence[:, 0, 3], event, time, cause=4)
        assert metric_class(checks=False)(incidence[:, 0, 3], event, time, cause=4).isnan().all()


@pytest.mark.parametrize("metric_class", METRIC_CLASSES)
@pytest.mark.parametrize("code", [4, -1, 1.5, torch.nan, torch.inf])
def test_rejects_invalid_code(metric_class, code):
    (event, time), incidence = make_cohort(), make_incidence(60, 3)
    event = event.double().index_fill(0, torch.tensor(5), code)
    with pytest.raises(ValueError, match=rf"event is {code}.* in row 5.* from 1 to 3"):
        evaluate_metric(metric_class, incidence, event, time)
    assert evaluate_metric(metric_class, incidence, event, time, checks=False)[1].isnan().all()


@pytest.mark.parametrize("metric_class", METRIC_CLASSES)
def test_rejects_inconsistent_arguments(metric_class):
    (event, time), incidence = make_cohort(), make_incidence(60, 3)
    for estimate, codes, cause, message in (
        (incidence, event, 4, "cause must be from 1 to C = 3"),
        (incidence, event, 0, "cause must be at least 1"),
        (incidence, event, None, "pass cause"),
        (incidence[:, :, 0], event, None, r"event is [23] in row.*cause="),
        (incidence, event == 1, 1, "event is boolean"),
        (incidence[:, :, 1], event == 2, 2, "event is boolean"),
    ):
        with pytest.raises(ValueError, match=message):
            evaluate_metric(metric_class, estimate, codes, time, cause)
    with pytest.raises(TypeError, match="cause must be an integer"):
        evaluate_metric(metric_class, incidence, event, time, 1.5)
    incidence[(event == 1).nonzero()[0], -1, 1] = torch.nan  # A competing event is always used.
    with pytest.raises(ValueError, match=r"estimate is (NaN|nan)"):
        evaluate_metric(metric_class, incidence, event, time)


def test_concordance_rejects_start_and_extra_columns():
    (event, time), incidence = make_cohort(), make_incidence(60, 3)
    with pytest.raises(ValueError, match="start must be None with cause=1"):
        ConcordanceIndex()(incidence[:, 0, 0], event, time, start=time - 1, cause=1)
    with pytest.raises(ValueError, match=r"with cause=1, event must have shape \(n,\)"):
        ConcordanceIndex()(incidence[:, 0], event[:, None] == torch.arange(1, 4), time, cause=1)
    for estimate in (incidence, incidence[:, 0]):
        with pytest.raises(ValueError, match="one risk for each row; got 3"):
            ConcordanceIndex()(estimate, event, time, cause=1)


def test_brier_score_rejects_survival_probabilities():
    (event, time), risk = make_cohort(), make_incidence(60, 3)[:, :, 1]
    with pytest.raises(ValueError, match=r"decreases with time.*cause=2"):
        evaluate_metric(BrierScore, 1 - risk, event, time)
    for estimate in (torch.rand(60, 3), torch.full((60, 3), 0.2)):
        assert evaluate_metric(BrierScore, estimate, event, time)[1].isfinite().all()


def test_auc_after_last_time_needs_complete_follow_up():
    risk, time = [1, 3, 2, 4], [1, 2, 3, 4]
    assert Auc()(risk, [2, 1, 1, 2], time, new_time=9, cause=1) == 0.5
    with pytest.raises(ValueError, match=r"new_time is 9 .*follow-up ended"):
        Auc()(risk, [2, 1, 1, 0], time, new_time=9, cause=1)
