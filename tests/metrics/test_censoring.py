"""Censoring weights in all three metrics: 1 / G(t-), and a row censored at t has survived t."""

import pytest
import torch
from torch.testing import assert_close

from survext import Auc, BrierScore, ConcordanceIndex, KaplanMeierEstimator, get_ipcw
from tests.support.metric_inputs import (
    R_INFERENCE_DATASETS,
    compute_true_survival,
    get_standard_error,
    simulate_cohort,
)
from tests.support.r_oracle import to_float64

HORIZONS = to_float64([1, 3, 5])


def load_event_and_time(name):
    dataset = R_INFERENCE_DATASETS[name]
    return torch.tensor(dataset["event"]).bool(), to_float64(dataset["stop"])


@pytest.mark.parametrize("name", R_INFERENCE_DATASETS)
def test_auc_and_brier_score_match_r_just_after_each_time(name):
    """riskRegression drops a row censored at t. Its standard errors are approximate with ties."""
    (event, time), expected = load_event_and_time(name), R_INFERENCE_DATASETS[name]["score"]
    risk, new_time = to_float64(expected["risk"]), to_float64(expected["times"]) + 1e-6
    for key, metric, estimate in (("auc", Auc(), risk), ("brier", BrierScore(), 1 - risk)):
        actual = metric(estimate, event, time, new_time=new_time)
        assert_close(actual, to_float64(expected[key]), rtol=1e-11, atol=0)
        expected_error = to_float64(expected[f"{key}_se"])
        assert_close(get_standard_error(metric), expected_error, rtol=0.05, atol=0)


@pytest.mark.parametrize("name", R_INFERENCE_DATASETS)
def test_auc_and_brier_score_use_rttright_weights(name):
    (event, time), dataset = load_event_and_time(name), R_INFERENCE_DATASETS[name]
    risk, new_time = to_float64(dataset["score"]["risk"]), to_float64(dataset["score"]["times"])
    weight = to_float64(dataset["ipcw"]["rttright"])
    is_case = event[:, None] & (time[:, None] <= new_time)
    expected_brier = (weight * (is_case.double() - risk).square()).mean(0)
    assert_close(BrierScore()(1 - risk, event, time, new_time), expected_brier, rtol=1e-11, atol=0)
    pair_weight = (weight * is_case)[:, None] * (weight * ~is_case)
    concordance_score = ((risk[:, None] - risk).sign() + 1) / 2
    expected_auc = (pair_weight * concordance_score).sum((0, 1)) / pair_weight.sum((0, 1))
    assert_close(Auc()(risk, event, time, new_time=new_time), expected_auc, rtol=1e-11, atol=0)


@pytest.mark.parametrize(
    ("name", "key"),
    [*((name, "ipcw") for name in R_INFERENCE_DATASETS), ("lung_weighted_strata", "weighted_ipcw")],
)
def test_uno_concordance_matches_r(name, key):
    (event, time), expected = load_event_and_time(name), R_INFERENCE_DATASETS[name][key]
    weight, case_weight = get_ipcw(event, time), None
    if key == "weighted_ipcw":
        case_weight, censoring = R_INFERENCE_DATASETS[name]["weights"], KaplanMeierEstimator()
        censoring(event, time, censoring_dist=True, weight=case_weight)
        weight = 1 / censoring.predict(time - 0.5)
    # R's ymax is inclusive, and tmax is exclusive.
    for variant, tmax in (("uno", None), ("uno_truncated", expected["ymax"] + 0.5)):
        cindex = ConcordanceIndex()
        actual = cindex(expected["eta"], event, time, weight, tmax, case_weight=case_weight)
        assert actual == pytest.approx(expected[variant]["c"], rel=1e-11)
        variance = get_standard_error(cindex) ** 2
        assert variance == pytest.approx(expected[variant]["variance"], rel=1e-9)


def test_row_censored_at_new_time_has_survived():
    event, time = [1, 0, 0, 0], [2, 5, 5, 5]
    assert BrierScore()(torch.full((4, 1), 0.5), event, time, 5) == 0.25
    assert BrierScore()(torch.zeros(4, 1), event, time, 5) == 0.75
    assert Auc()([2.5, 1, 2, 3], event, time, new_time=5) == pytest.approx(2 / 3)


def test_event_is_not_weighted_for_censoring_at_its_own_time():
    actual = BrierScore()(torch.full((4, 1), 0.5), [1, 0, 1, 0], [1, 1, 2, 3], 1.5)
    assert actual == pytest.approx(0.25)
    event, time = [1, 1, 0, 0], [2, 5, 5, 5]
    actual = ConcordanceIndex()([4, 1, 2, 3], event, time, get_ipcw(event, time))
    assert actual == pytest.approx(0.6)


def test_brier_score_rejects_time_after_last_censoring():
    estimate, time = torch.full((4, 1), 0.5), [1, 2, 3, 4]
    with pytest.raises(ValueError, match=r"new_time is 5 .*weight_new_time"):
        BrierScore()(estimate, [1, 0, 1, 0], time, 5)
    assert BrierScore()(estimate, [1, 0, 1, 1], time, 5) == pytest.approx(0.25)


@pytest.mark.parametrize("metric_class", [Auc, BrierScore])
@pytest.mark.parametrize("new_time", [None, [1, 2, 3, 4]])
def test_rejects_time_after_follow_up_of_training_set(metric_class, new_time):
    event, time, training_outcomes = [1, 1, 1, 0], [1, 2, 3, 4], ([1, 0], [1, 2])
    weights = {
        "weight": get_ipcw(*training_outcomes, time),
        "weight_new_time": get_ipcw(*training_outcomes, time),
    }
    with pytest.raises(ValueError, match=r"new_time is 3 .*weight_new_time"):
        metric_class()(torch.rand(4, 4), event, time, new_time=new_time, **weights)


def test_bootstrap_omits_resamples_whose_follow_up_ends_early():
    """A constant prediction of 0.5 scores 0.25 in every resample in which the score is defined."""
    brier = BrierScore()
    brier(torch.full((6, 1), 0.5), [1, 0, 1, 0, 0, 0], [1, 2, 3, 4, 5, 6], 6)
    limits = brier.confidence_interval("bootstrap", n_bootstraps=99)
    assert_close(limits, torch.full((2, 1), 0.25))


@pytest.mark.parametrize("whole_years", [False, True])
@pytest.mark.parametrize("censoring_rate", [0.3, 0.5])
def test_censored_cohort_scores_as_uncensored_cohort(censoring_rate, whole_years):
    """Follow-up ends at the last horizon. Tolerances are about three standard errors."""
    risk, event, time, uncensored_time = simulate_cohort(200_000, censoring_rate, whole_years, 5)
    survival, scores = compute_true_survival(risk, HORIZONS), []
    for outcomes in ((event, time), (torch.ones_like(event), uncensored_time)):
        auc, brier = Auc(), BrierScore()
        scores.append(
            {
                "auc": auc(risk, *outcomes, new_time=HORIZONS),
                "auc integral": auc.integral(),
                "brier": brier(survival, *outcomes, HORIZONS),
                "brier integral": brier.integral(),
                "uno": ConcordanceIndex()(risk, *outcomes, get_ipcw(*outcomes), 5.5),
            }
        )
        if whole_years:
            scores[-1]["incident"] = auc(risk, *outcomes, "incident", new_time=HORIZONS[:2])
    assert_close(*scores, rtol=0, atol=0.006)


def test_true_model_has_lowest_brier_score_on_whole_years():
    risk, event, time, _ = simulate_cohort(100_000, 0.3, whole_years=True)
    low, true, high = (
        BrierScore()(compute_true_survival(risk + shift, HORIZONS), event, time, HORIZONS)
        for shift in (-0.2, 0, 0.2)
    )
    assert (true < low).all() and (true < high).all()
    assert true[1] == pytest.approx(0.179, abs=0.003)
