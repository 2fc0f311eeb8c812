"""An `Auc` or a `BrierScore` that version 0.2.0 pickled gives the results recorded with it."""

from pathlib import Path

import torch
from torch.testing import assert_close

PATH = Path(__file__).parents[1] / "stored" / "format_2_time_metrics" / "metrics.pt"


def test_pickled_metrics_give_recorded_results():
    records = torch.load(PATH, weights_only=False)
    assert len(records) == 7
    for name, expected in records.items():
        metric = expected.pop("metric")
        actual = {"integral": metric.integral(), "interval": metric.confidence_interval()}
        torch.manual_seed(0)
        actual["bootstrap"] = metric.confidence_interval("bootstrap", n_bootstraps=5)
        actual["p_value"] = metric.p_value("bootstrap", n_bootstraps=5)
        assert_close({name: actual}, {name: expected}, equal_nan=True)
        assert len(metric.order_time) == len(metric.estimate) == 120
