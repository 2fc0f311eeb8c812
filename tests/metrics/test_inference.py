"""The confidence intervals and hypothesis tests that the three metrics share."""

import copy
from functools import partial

import pytest
import torch
from torch.testing import assert_close

from survext import Auc, BrierScore, ConcordanceIndex, get_ipcw
from survext.metrics._functional.distributions import compute_student_tail
from tests.support.metric_inputs import compute_true_survival, simulate_cohort
from tests.support.r_oracle import to_float64

stats = pytest.importorskip("scipy.stats")
HORIZON = to_float64([5])
ANALYTIC_METHODS = {"harrell": "noether", "uno": "noether", "auc": "blanche", "brier": "parametric"}


def simulate_columns(row_count, **options):
    """Returns risk, event and time. About 40% of the rows are censored."""
    return simulate_cohort(row_count, 0.1, **options)[:3]


def evaluate_metric(metric_name, risk, event, time):
    """Returns the metric object and its value. The AUC and Brier score use default weights."""
    if metric_name == "brier":
        metric = BrierScore()
        return metric, metric(compute_true_survival(risk, HORIZON), event, time, HORIZON)
    if metric_name == "auc":
        metric = Auc()
        return metric, metric(risk, event, time, new_time=HORIZON)
    metric = ConcordanceIndex()
    if metric_name == "uno":
        return metric, metric(risk, event, time, get_ipcw(event, time), HORIZON + 0.5)
    return metric, metric(risk, event, time)


def evaluate_two_noisy_models(metric_name, row_count):
    risk, event, time = simulate_columns(row_count)
    return [
        evaluate_metric(metric_name, risk + torch.randn(row_count) / 3, event, time)[0]
        for _ in range(2)
    ]


@pytest.mark.parametrize(
    ("metric_name", "method", "whole_years"),
    [
        *((name, method, False) for name, method in ANALYTIC_METHODS.items()),
        ("harrell", "conservative", False),
        *((name, "bootstrap", False) for name in ("uno", "auc", "brier")),
        *((name, ANALYTIC_METHODS[name], True) for name in ("uno", "auc", "brier")),
        *((name, "bootstrap", True) for name in ("auc", "brier")),
    ],
)
def test_intervals_have_nominal_coverage(metric_name, method, whole_years):
    """Allows three standard errors of the simulation. 49 resamples need a low confidence level."""
    run_count, level = (100, 0.7) if method == "bootstrap" else (600, 0.95)
    options = {"whole_years": True, "follow_up": HORIZON.item()} if whole_years else {}
    risk, event, time, uncensored_time = simulate_cohort(300_000, 0.1, **options)
    if metric_name != "harrell":  # Harrell's C depends on the censoring distribution.
        event, time = torch.ones_like(event), uncensored_time
    true_value, coverage = evaluate_metric(metric_name, risk, event, time)[1], 0
    for _ in range(run_count):
        metric = evaluate_metric(metric_name, *simulate_columns(250, **options))[0]
        lower, upper = metric.confidence_interval(method, 1 - level, n_bootstraps=49)
        coverage += bool(lower <= true_value <= upper) / run_count
    margin = 3 * (level * (1 - level) / run_count) ** 0.5
    assert level - margin <= coverage
    assert method == "conservative" or coverage <= level + margin


@pytest.mark.parametrize("metric_name", ANALYTIC_METHODS)
def test_comparing_equivalent_models_gives_uniform_p_values(metric_name):
    pairs = (evaluate_two_noisy_models(metric_name, 200) for _ in range(300))
    p_values = [first.compare(second).item() for first, second in pairs]
    assert stats.kstest(p_values, "uniform").pvalue > 0.01


@pytest.mark.parametrize("metric_name", ANALYTIC_METHODS)
def test_resampling_matches_analytic_tests(metric_name):
    first, second = evaluate_two_noisy_models(metric_name, 300)
    assert_close(first.compare(second, "bootstrap", 499), first.compare(second), rtol=0, atol=0.07)
    if metric_name != "brier":
        noise = evaluate_metric(metric_name, torch.randn(300), *simulate_columns(300)[1:])[0]
        methods = "bootstrap", ANALYTIC_METHODS[metric_name]
        assert_close(*(noise.p_value(method, "less", 499) for method in methods), rtol=0, atol=0.07)


@pytest.mark.parametrize("metric_name", ANALYTIC_METHODS)
def test_true_model_is_significant(metric_name):
    risk, event, time = simulate_columns(300)
    metric, value = evaluate_metric(metric_name, risk, event, time)
    negated = evaluate_metric(metric_name, -risk, event, time)[0]
    better, worse = ("less", "greater") if metric_name == "brier" else ("greater", "less")
    p_values = [
        metric.p_value("bootstrap", alternative, 99).item()
        for alternative in (better, "two_sided", worse)
    ]
    assert p_values == pytest.approx([0.01, 0.02, 1])
    assert metric.compare(negated) < 1e-9 and negated.compare(metric) > 0.999
    for method in (ANALYTIC_METHODS[metric_name], "bootstrap"):
        assert metric.compare(copy.deepcopy(metric), method, 9) == 1
    lower, upper = metric.confidence_interval(alpha=0.1).flatten().tolist()
    assert lower < value < upper
    assert metric.confidence_interval(alternative="less").flatten().tolist() == [0, upper]
    assert metric.confidence_interval(alternative="greater").flatten().tolist() == [lower, 1]


@pytest.mark.parametrize("case_count", [1, 2, 3, 10])
def test_auc_false_positive_rate_with_few_cases(case_count):
    time = torch.arange(400 * case_count + 50).clamp_max(400 * case_count) // case_count
    auc, other = Auc(), Auc()
    for metric in (auc, other):
        metric(torch.randn(len(time)), torch.ones(len(time)), time, "incident")
    lower, upper = auc.confidence_interval("bootstrap", n_bootstraps=99)
    rejections = auc.p_value() < 0.05, auc.compare(other) < 0.05, (lower > 0.5) | (upper < 0.5)
    for is_rejected in rejections:
        assert is_rejected.float().mean() < 0.1


def test_two_sided_p_value_matches_interval():
    brier, value = evaluate_metric("brier", *simulate_columns(100))
    for null_value in brier.confidence_interval(alpha=0.01).flatten().tolist():
        assert brier.p_value("parametric", null_value=null_value) == pytest.approx(0.01)
    assert brier.p_value("parametric", null_value=value.item()) == 1


@pytest.mark.parametrize("degrees_of_freedom", [1, 2, 5, 30, 999, 10**7])
def test_student_tail_matches_scipy(degrees_of_freedom):
    statistic = to_float64([-torch.inf, -3, 0, 0.1, 1, 2.5, 8, 30]).repeat(200)
    expected = to_float64(stats.t.sf(statistic, degrees_of_freedom))
    assert_close(compute_student_tail(statistic, degrees_of_freedom), expected, rtol=1e-8, atol=0)


def count_peak_allocations(function):
    """Returns the largest number of torch allocations that are live at once in `function()`."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        function()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    byte_changes = torch.tensor([event.nbytes() for event in events if event.name() == "[memory]"])
    return byte_changes.sign().cumsum(0).max().item()


@pytest.mark.parametrize("method", ["blanche", "bootstrap"])
def test_live_allocations_do_not_grow_with_times_or_resamples(method):
    """Small results kept between large temporaries fragment the heap: gigabytes at 30,000 rows."""
    peaks = []
    for row_count, resample_count in ((1500, 3), (3000, 20)):
        auc, options = Auc(), {"method": method, "n_bootstraps": resample_count}
        auc(torch.randn(row_count), torch.ones(row_count), torch.rand(row_count))
        functions = auc.confidence_interval, auc.p_value, partial(auc.compare, auc)
        peaks.append([count_peak_allocations(partial(x, **options)) for x in functions])
    assert (torch.tensor(peaks).diff(dim=0) <= 2).all()


def test_progress_is_written_to_stderr(capsys):
    auc = evaluate_metric("auc", *simulate_columns(50))[0]
    auc.confidence_interval("bootstrap", n_bootstraps=5, progress=True)
    assert capsys.readouterr().err.endswith("5/5\n")


@pytest.mark.parametrize("metric_name", ["harrell", "auc", "brier"])
def test_rejects_invalid_options(metric_name):
    metric, other = (evaluate_metric(metric_name, *simulate_columns(50))[0] for _ in range(2))
    for options in (
        {"method": "exact"},
        {"alternative": "both"},
        {"alpha": 95},
        {"method": "bootstrap", "n_bootstraps": 0},
    ):
        with pytest.raises(ValueError, match=list(options)[-1]):
            metric.confidence_interval(**options)
    with pytest.raises(ValueError, match="with the same event"):
        metric.compare(other)
    with pytest.raises(TypeError, match="other must be"):
        metric.compare(0.7)
