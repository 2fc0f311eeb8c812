"""Files saved by earlier releases load, and give the results that were recorded with them."""

import pickle
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import survext

DIRECTORY = Path(__file__).parents[1] / "stored" / "format_1"
INPUTS = torch.load(DIRECTORY / "expected.pt", weights_only=True)


def predict_from_baseline(path, new_strata=None):
    baseline = torch.load(path, weights_only=True)
    return survext.survival_function_cox(baseline, INPUTS["log_hz"], INPUTS["new_time"], new_strata)


def predict_from_stratified_baseline(path):
    return predict_from_baseline(path, INPUTS["strata"])


def predict_from_kaplan_meier(path):
    estimator = torch.load(path, weights_only=False)
    assert torch.equal(estimator.event, INPUTS["event"])
    assert torch.equal(estimator.time, INPUTS["time"].unique())
    assert torch.equal(estimator.km_est, estimator.predict(estimator.time))
    return estimator.predict(INPUTS["new_time"])


def compute_risk_sets_loss(path):
    return torch.load(path, weights_only=False).loss(INPUTS["log_hz"])


def compute_next_momentum_loss(path):
    model = survext.Momentum(torch.nn.Linear(1, 1), survext.neg_partial_log_likelihood, 10, 3)
    model.load_state_dict(torch.load(path, weights_only=True))
    assert len(model.memory_k) == 30
    return model(INPUTS["log_hz"][:10, None], INPUTS["event"][:10], INPUTS["time"][:10])


READERS = {
    "baseline": predict_from_baseline,
    "stratified_baseline": predict_from_stratified_baseline,
    "kaplan_meier": predict_from_kaplan_meier,
    "risk_sets": compute_risk_sets_loss,
    "momentum_state_dict": compute_next_momentum_loss,
}


@pytest.mark.parametrize(
    "name", sorted(path.stem for path in DIRECTORY.glob("*.pt") if path.stem != "expected")
)
def test_stored_file_gives_recorded_result(name):
    actual = READERS[name](DIRECTORY / f"{name}.pt")
    assert_close(actual, INPUTS["expected"][name], rtol=1e-5, atol=0)


@pytest.fixture(scope="module")
def stored_metrics():
    return torch.load(DIRECTORY.with_name("format_1_metrics") / "metrics.pt", weights_only=False)


def test_pickled_metrics_give_recorded_values_and_intervals(stored_metrics):
    records = {name: record for name, record in stored_metrics.items() if "interval" in record}
    assert len(records) == 10
    attributes = {"Auc": "auc", "BrierScore": "brier_score", "ConcordanceIndex": "cindex"}
    for name, record in records.items():
        metric = pickle.loads(pickle.dumps(record["metric"]))  # It can be stored again.
        actual = getattr(metric, attributes[type(metric).__name__]), metric.confidence_interval()
        assert_close({name: actual}, {name: (record["value"], record["interval"])}, equal_nan=True)


def test_pickled_metric_without_a_call_can_be_called(stored_metrics):
    auc = stored_metrics["uncalled"]["metric"]
    assert auc.auc is None
    assert auc([2, 1], [1, 0], [1, 2]) == 1


def test_pickled_brier_score_on_tied_times_gets_left_limit_weights(stored_metrics):
    record = stored_metrics["brier_tied"]  # Every prediction is 0.5.
    assert record["value"] == 0.28125
    assert_close(record["metric"].brier_score, torch.tensor([0.25]))
