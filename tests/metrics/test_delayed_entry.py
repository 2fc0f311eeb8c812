"""`start` and `case_weight` in the AUC, the Brier score and the censoring weights."""

import functools

import pytest
import torch
from torch.testing import assert_close

from survext import Auc, BrierScore, ConcordanceIndex, get_ipcw
from tests.support import delayed_entry
from tests.support.backends import move_to_device
from tests.support.delayed_entry import make_entry_inputs, simulate_population
from tests.support.metric_inputs import compute_true_survival

ROW_COUNT = 60
# "pairs" is a risk vector at enough times that its pairs are counted once for all of them.
VARIANTS = ["vector", "pairs", "matrix", "incident", "incident_pairs", "brier"]
HORIZONS = torch.tensor([2.0, 4.0, 5.0, 8.0]).double()


@pytest.fixture(autouse=True)
def _lower_pair_threshold(monkeypatch):
    monkeypatch.setattr("survext.metrics._functional.auc._MAX_SCANNED_TIME_COUNT", 5)


def make_case(variant, is_tied, has_start, weight_kind, cause=None):
    """Returns the metric class, its arguments, and its definition as a function of the counts."""
    labels, event_times = make_entry_inputs(ROW_COUNT, is_tied, has_start, weight_kind, bool(cause))
    new_time = event_times[1:9] if "pairs" in variant else event_times[1:9:2]
    auc_type = "incident" if "incident" in variant else "cumulative"
    if auc_type == "cumulative":
        new_time = new_time + torch.arange(len(new_time)) % 2 * 1e-4  # Between exits.
    shape = (ROW_COUNT, len(new_time)) if variant in ("matrix", "brier") else (ROW_COUNT,)
    risk = torch.rand(shape).double().round(decimals=1)
    arguments = {**labels, "estimate": risk, "new_time": new_time, "cause": cause}
    if variant == "brier":
        arguments["estimate"] = risk if cause else 1 - risk
        define = functools.partial(delayed_entry.compute_brier_score, risk, labels, new_time)
        return BrierScore, arguments, define
    define = functools.partial(delayed_entry.compute_auc, risk, labels, new_time, auc_type=auc_type)
    return Auc, {**arguments, "auc_type": auc_type}, define


def select_rows(arguments, rows):
    names = {"estimate", "event", "time", "start", "case_weight"}
    return {name: value[rows] if name in names else value for name, value in arguments.items()}


def summarize(metric_class, arguments):
    """Returns the results of each method, with a second model for `compare`."""
    metric, other = metric_class(), metric_class()
    other(**{**arguments, "estimate": (arguments["estimate"] - 0.4).abs()})
    torch.manual_seed(1)
    return {
        "value": metric(**arguments),
        "integral": metric.integral(),
        "interval": metric.confidence_interval(),
        "compare": metric.compare(other),
        "permutation": metric.p_value("bootstrap", n_bootstraps=9),
    }


@pytest.mark.parametrize("cause", [None, 1])
@pytest.mark.parametrize(
    ("is_tied", "has_start", "weight_kind"),
    [(True, True, "fractional"), (False, True, None), (True, False, "fractional")],
)
@pytest.mark.parametrize("variant", VARIANTS)
def test_matches_definition(device, variant, is_tied, has_start, weight_kind, cause):
    metric_class, arguments, define = make_case(variant, is_tied, has_start, weight_kind, cause)
    metric, weight = metric_class(), arguments.get("case_weight", torch.ones(ROW_COUNT).double())
    actual = metric(**move_to_device(arguments, device))
    assert actual.device.type == device
    assert_close(actual.cpu(), define(weight), rtol=1e-11, atol=1e-13)

    result = metric._result
    influence = torch.autograd.functional.jacobian(define, weight) * weight
    expected = influence * (ROW_COUNT / (ROW_COUNT - 1)) ** 0.5
    assert_close(result.compute_influence(slice(None)).cpu(), expected, rtol=1e-9, atol=1e-12)
    assert_close(result.compute_influence(slice(1, 3)).cpu(), expected[1:3], rtol=1e-9, atol=1e-12)

    counts = result.draw_bootstrap_counts()
    assert (counts.cpu() / weight).sum() == pytest.approx(ROW_COUNT)
    assert_close(result.compute_resampled(counts).cpu(), define(counts.cpu()), equal_nan=True)

    permutation = torch.randperm(ROW_COUNT)
    permuted = metric_class()(**{**arguments, "estimate": arguments["estimate"][permutation]})
    assert_close(result.compute_permuted(permutation).cpu(), permuted)


@pytest.mark.parametrize(("has_start", "cause"), [(True, 1), (True, None), (False, None)])
@pytest.mark.parametrize("variant", VARIANTS)
def test_integer_weights_give_the_values_of_repeated_rows(variant, has_start, cause):
    metric_class, arguments, _ = make_case(variant, True, has_start, "integer", cause)
    arguments["case_weight"][10::10] = 0
    repeated = select_rows(arguments, torch.repeat_interleave(arguments["case_weight"]))
    del repeated["case_weight"]
    for name in ("estimate", "time"):
        arguments[name][10::10] = torch.nan
    arguments["event"] = arguments["event"].long().masked_fill(arguments["case_weight"] == 0, -1)
    metric, expected = metric_class(), metric_class()
    assert_close(metric(**arguments), expected(**repeated), equal_nan=True)
    assert_close(metric.integral(), expected.integral())


@pytest.mark.parametrize("cause", [None, 1])
@pytest.mark.parametrize("variant", VARIANTS)
def test_zero_start_equals_no_start(variant, cause):
    metric_class, arguments, _ = make_case(variant, True, False, None, cause)
    actual = summarize(metric_class, {**arguments, "start": torch.zeros(ROW_COUNT).double()})
    assert_close(actual, summarize(metric_class, arguments))


@pytest.mark.parametrize("last_event", [0, 1])
def test_zero_start_equals_no_start_at_the_ends_of_follow_up(last_event):
    labels = {"event": [0, 1, 0, 1, last_event], "time": [0, 1, 2, 3, 4]}
    new_time, survival = [0, 0.5, 4, 9], torch.rand(5, 4)
    for times in (None, new_time):
        expected = get_ipcw(**labels, new_time=times)
        assert_close(get_ipcw(**labels, new_time=times, start=[0] * 5), expected)
    brier = BrierScore(checks=False)
    expected = brier(survival, **labels, new_time=new_time)
    actual = brier(survival, **labels, new_time=new_time, start=[0] * 5)
    assert_close(actual, expected, equal_nan=True)
    assert actual.isnan().tolist() == [False, False, False, not last_event]


@pytest.mark.parametrize("variant", ["vector", "pairs", "brier"])
def test_scale_of_case_weights_has_no_effect(variant):
    metric_class, arguments, _ = make_case(variant, True, True, "integer")
    scaled = {**arguments, "case_weight": arguments["case_weight"].double() * 1e-6}
    assert_close(summarize(metric_class, scaled), summarize(metric_class, arguments))


@pytest.mark.parametrize("metric_class", [Auc, BrierScore])
def test_default_times_use_the_columns_of_weighted_rows(metric_class):
    labels, _ = make_entry_inputs(ROW_COUNT, False, True, "integer")
    labels["case_weight"][5::4] = 0
    rows, estimate = labels["case_weight"].nonzero()[:, 0], torch.rand(ROW_COUNT, ROW_COUNT)
    metric = metric_class()
    expected = metric_class()(estimate[rows][:, rows], **select_rows(labels, rows))
    assert_close(metric(estimate, **labels), expected)
    assert torch.equal(labels["time"][metric.order_time], metric.time)
    weight = get_ipcw(**labels)
    assert_close(metric(estimate, **labels, weight=weight), expected)


def test_default_auc_times_skip_an_event_without_an_entered_control():
    auc = Auc()
    labels = {"event": [1, 0, 1, 0, 0], "time": [1, 2, 4, 5, 6], "start": [0, 0, 3, 3, 3]}
    assert auc([3, 1, 2, 1, 4], **labels).tolist() == [1, 0.5]
    assert auc.is_control.T.tolist() == [[0, 1, 0, 0, 0], [0, 0, 0, 1, 1]]
    labels = {"event": [1, 0, 1, 0], "time": [1, 2, 4, 6], "start": [0, 0, 3, 4]}
    assert auc([3, 1, 2, 1], **labels).tolist() == [1]
    with pytest.raises(ValueError, match=r"new_time is 4 .* a time with a control"):
        auc([3, 1, 2, 1], **labels, new_time=4)


@pytest.mark.parametrize("is_tied", [False, True])
def test_weights_match_definition(device, is_tied):
    labels, _ = make_entry_inputs(ROW_COUNT, is_tied, True, "fractional")
    event, time, start, weight = labels.values()
    new_time = torch.cat([time[:20], start[start > 0][:10], time[:10] - 0.25]).view(4, 10)
    for at in (None, new_time):
        times = time if at is None else at
        expected = delayed_entry.compute_entry_weights(event, time, start, times.flatten(), weight)
        actual = get_ipcw(**move_to_device(labels, device), new_time=at)
        assert_close(actual.cpu(), expected.view_as(times))


@pytest.mark.parametrize("has_start", [False, True])
def test_integer_weights_equal_repeated_rows_in_get_ipcw(has_start):
    labels, new_time = make_entry_inputs(ROW_COUNT, True, has_start, "integer")
    labels["case_weight"][5::5], labels["time"][5::5] = 0, torch.nan
    rows = torch.repeat_interleave(labels["case_weight"])
    repeated = {**select_rows(labels, rows), "case_weight": None}
    assert_close(get_ipcw(**labels)[rows], get_ipcw(**repeated))
    assert get_ipcw(**labels)[5::5].eq(0).all()
    assert_close(get_ipcw(**labels, new_time=new_time), get_ipcw(**repeated, new_time=new_time))


def test_brier_score_has_zero_gradient_in_rows_that_have_no_weight():
    survival = torch.full((4, 1), 0.5, requires_grad=True)
    labels = {"start": [0, 0, 3, 0], "case_weight": [1, 1, 1, 0]}
    BrierScore()(survival, [1, 0, 0, 0], [1, 5, 5, 5], new_time=2, **labels).backward()
    assert survival.grad.flatten().tolist() == [0.5, -0.5, 0, 0]


def test_intervals_cover_in_a_case_cohort_sample_with_integer_weights():
    def simulate_cohort(row_count):
        risk = torch.randn(row_count).double()
        failure = torch.empty_like(risk).exponential_() / (0.01 * risk.exp())
        censoring = 5 + 10 * torch.rand_like(risk)
        return risk, failure <= censoring, failure.minimum(censoring)

    def score(risk, event, time, case_weight=None):
        survival = (-0.08 * risk.exp()).exp()[:, None]
        values = [
            auc(risk, event, time, new_time=8, case_weight=case_weight),
            brier_score(survival, event, time, new_time=8, case_weight=case_weight),
            cindex(risk, event, time, case_weight=case_weight),
        ]
        return torch.hstack(values)

    auc, brier_score, cindex = metrics = Auc(), BrierScore(), ConcordanceIndex()
    expected, covered_count = score(*simulate_cohort(200_000)), torch.zeros(3)
    for _ in range(200):
        risk, event, time = simulate_cohort(2000)
        rows = event | (torch.rand(2000) < 0.1)
        score(risk[rows], event[rows], time[rows], torch.where(event[rows], 1, 10))
        lower, upper = torch.column_stack([metric.confidence_interval() for metric in metrics])
        covered_count += (lower <= expected) & (expected <= upper)
    assert_close(covered_count / 200, torch.full((3,), 0.95), rtol=0, atol=0.045)


def compute_scores(risk, labels, new_time=HORIZONS, cause=None):
    survival = compute_true_survival(risk, new_time)
    arguments = {**labels, "new_time": new_time, "cause": cause}
    brier_score = BrierScore()(1 - survival if cause else survival, **arguments)
    return torch.stack([Auc()(risk, **arguments), brier_score])


@pytest.mark.parametrize(("time_step", "cause"), [(None, None), (1, None), (2, None), (1, 1)])
def test_recovers_the_scores_of_the_untruncated_population(time_step, cause):
    population = simulate_population(100_000, time_step, competing_hazard=0.1 if cause else 0)
    risk, failure, failure_cause, is_observed, labels = population
    expected = compute_scores(risk, {"event": failure_cause, "time": failure}, cause=cause)
    actual = compute_scores(risk[is_observed], labels, cause=cause)
    assert_close(actual, expected, rtol=0, atol=0.005)
    without_start = compute_scores(risk[is_observed], {**labels, "start": None}, cause=cause)
    assert (without_start - expected).abs().max() > 0.02


@pytest.mark.parametrize("time_step", [None, 1])
def test_sampling_weights_recover_the_scores_of_the_population(time_step):
    risk, failure, failure_cause, is_observed, labels = simulate_population(100_000, time_step)
    expected = compute_scores(risk, {"event": failure_cause, "time": failure})
    risk = risk[is_observed]
    probability = torch.where((labels["event"] == 1) & (risk > 0), 0.9, 0.3)
    rows = torch.rand(len(risk)) < probability
    sample = select_rows({**labels, "case_weight": 1 / probability}, rows)
    assert_close(compute_scores(risk[rows], sample), expected, rtol=0, atol=0.008)
    unweighted = compute_scores(risk[rows], {**sample, "case_weight": None})
    assert (unweighted - expected).abs().max() > 0.02


def score_survival(survival, failure, censoring, new_time, start=None):
    """Returns the AUC and the Brier score of the (n,) `survival` at one time."""
    labels = {"event": failure <= censoring, "time": failure.minimum(censoring), "start": start}
    auc = Auc()(1 - survival, **labels, new_time=new_time)
    return torch.cat([auc, BrierScore()(survival[:, None], **labels, new_time=new_time)])


@pytest.mark.parametrize("correlation", [0, 0.5])
def test_age_scale_requires_independent_entry_and_time_since_entry_does_not(correlation):
    risk, start, failure, censoring = delayed_entry.simulate_age_cohort(300_000, correlation)
    no_censoring = torch.full_like(risk, torch.inf)
    survival = delayed_entry.compute_survival_between_ages(risk, 45, 70)
    columns = torch.stack([survival, failure, no_censoring, censoring, start.clamp_min(45)])
    expected = score_survival(*columns[:3, failure > 45], 70)
    survival, *exits, entry = columns[:, failure > columns[4]][[0, 1, 3, 4]]
    error = (score_survival(survival, *exits, 70, entry) - expected).abs()
    assert (error > 0.02).all() if correlation else (error < 0.01).all()

    at_risk = (start < 60) & (failure.minimum(censoring) >= 60)
    observed_correlation = torch.stack([risk, start])[:, at_risk].corrcoef()[0, 1]
    assert observed_correlation > 0.1 if correlation else observed_correlation.abs() < 0.015

    survival = delayed_entry.compute_survival_between_ages(risk, start, start + 8)
    columns = torch.stack([survival, failure - start, no_censoring, censoring - start])
    columns = columns[:, failure > start]
    expected = score_survival(*columns[:3], 8)
    assert_close(score_survival(*columns[[0, 1, 3]], 8), expected, rtol=0, atol=0.002)


@pytest.mark.parametrize("metric_class", [Auc, BrierScore])
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"case_weight": [1, -1, 1, 1]}, "case_weight is -1 in row 1"),
        ({"case_weight": [0, 0, 0, 0]}, "case_weight must have at least 1 positive"),
        ({"start": [0, 3, 0, 0]}, "start is 3 in row 1"),
        ({"start": [0, 0, 0, torch.nan], "case_weight": [0, 1, 1, 1]}, "start is nan in row 3"),
        ({"start": [0, 1, 1, 1]}, "takes the Kaplan-Meier estimate to 0"),
        ({"start": [0, 0, 3, 3], "event": [1, 0, 1, 0]}, "no row is at risk"),
        ({"estimate": [[0], [0], [torch.nan], [0]], "case_weight": [0, 1, 1, 1]}, "in row 2"),
    ],
)
def test_invalid_value_raises_or_gives_nan(metric_class, overrides, message):
    arguments = {"estimate": torch.rand(4, 1), "event": [1, 1, 1, 0], "time": [1, 2, 4, 5]}
    arguments |= {"new_time": 3, **overrides}
    with pytest.raises(ValueError, match=message):
        metric_class()(**arguments)
    assert metric_class(checks=False)(**arguments).isnan().all()


def test_fractional_weights_do_not_hide_a_risk_set_of_only_events():
    start, time = torch.rand(200).double() + 2, torch.rand(200).double() + 3
    start[:3], time[:3] = 0, 1
    weights = get_ipcw(torch.ones(200), time, start=start, case_weight=torch.rand(200).double())
    assert weights[:3].gt(0).all() and weights[3:].eq(0).all()


@pytest.mark.parametrize("name", ["start", "case_weight"])
def test_compare_requires_the_same_rows(name):
    _, arguments, _ = make_case("vector", True, True, "fractional")
    first, second = Auc(), Auc()
    first(**arguments)
    second(**{**arguments, name: None})
    with pytest.raises(ValueError, match=f"the same {name}"):
        first.compare(second)
