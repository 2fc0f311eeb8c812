"""pandas columns whose indexes differ, and float64 columns with float32 cuts."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch.testing import assert_close

import survext
from survext import data
from survext.loss import piecewise
from survext.metrics.torchmetrics import ConcordanceIndex

TABLE = pd.DataFrame(
    {
        "id": ["a", "b", "c", "d"],
        "x": [0.5, 2.0, 1.0, 0.0],
        "start": [0.0, 1.0, 0.0, 1.0],
        "time": [4.0, 2.0, 3.0, 5.0],
        "upper": [5.0, 6.0, 7.0, 8.0],
        "event": [1, 1, 0, 1],
        "weight": [1, 2, 1, 2],
        "date": pd.date_range("2020-01-01", periods=4),
    }
)
VECTOR, MATRIX = torch.zeros(4), torch.zeros(4, 2)
OUTCOME = {"event": TABLE.event, "time": TABLE.time}
VISITS = {"id": TABLE.id, "visit_time": TABLE.start}
INTERVALS = {"id": TABLE.id, "start": TABLE.start, "stop": TABLE.time, "event": TABLE.event}


@pytest.mark.parametrize(
    ("function", "arguments", "name", "column"),
    [
        (survext.neg_partial_log_likelihood, {"log_hz": VECTOR, **OUTCOME}, "strata", "id"),
        (survext.baseline_survival_function, {"log_hz": VECTOR, **OUTCOME}, "start", "start"),
        (survext.RiskSets, {"event": TABLE[["event", "event"]]}, "time", "time"),
        (
            piecewise.neg_log_likelihood,
            {"log_hz": MATRIX, "cuts": [1], **OUTCOME},
            "time_upper",
            "upper",
        ),
        (
            survext.neg_log_likelihood_weibull,
            {"log_params": MATRIX, **OUTCOME},
            "time_upper",
            "upper",
        ),
        (survext.ConcordanceIndex(), {"estimate": VECTOR, **OUTCOME}, "start", "start"),
        (ConcordanceIndex().update, {"estimate": VECTOR, **OUTCOME}, "start", "start"),
        (survext.get_ipcw, OUTCOME, "case_weight", "weight"),
        (survext.fit_cox, {**OUTCOME, "penalty": 1.0}, "x", ["x"]),
        (survext.stats.compute_log_rank_test, OUTCOME, "group", "weight"),
        (data.carry_forward, VISITS, "x", ["x"]),
        (data.VisitDataset, {**VISITS, **OUTCOME}, "x", ["x"]),
        (data.visits_to_intervals, {**VISITS, "time": TABLE.time}, "event", "event"),
        (data.make_landmark_dataset, INTERVALS, "stop", "time"),
        (data.intervals_to_grid, INTERVALS, "stop", "time"),
        (data.rows_at, {"id": TABLE.id, "eval_time": [1]}, "start", "start"),
        (data.compute_elapsed_time, {"values": TABLE.date, "time_unit": "days"}, "origin", "date"),
    ],
)
def test_reordered_column_is_rejected(function, arguments, name, column):
    reordered = TABLE.sort_values("x")[column]
    function(**{**arguments, name: reordered.reindex(TABLE.index)})
    with pytest.raises(ValueError, match=f"indexes of .*{name} .*different orders"):
        function(**{**arguments, name: reordered})


@pytest.mark.parametrize(
    "index", [[3, 2, 1, 7], list("wxyz"), [0, 0, 1, 1], pd.MultiIndex.from_product([[0, 1]] * 2)]
)
def test_unrelated_index_is_ignored(index):
    assert_close(
        survext.neg_partial_log_likelihood(VECTOR, TABLE.event, TABLE.time.set_axis(index)),
        survext.neg_partial_log_likelihood(VECTOR, **OUTCOME),
    )


@pytest.mark.parametrize("convert", [pd.Series, np.array, list])
def test_float32_cuts_keep_ties_with_float64_times(device, convert):
    # In float32, 0.1 rounds up and 0.7 rounds down. The last row is too short for float32.
    labels = {
        "time": [0.7, 0.5, 0.05, 0.9, 2 + 1e-9],
        "start": [0, 0.1, 0, 0.7, 2],
        "time_upper": [0.7, 0.7, 0.1, 0.9, 2 + 1e-9],
    }
    unused = torch.tensor([[0, 0, 1], [1, 0, 1], [0, 1, 1], [1, 1, 0], [1, 1, 0]]).bool()
    log_hz = torch.arange(15.0).view(5, 3).div(10).masked_fill(unused, torch.nan).to(device)

    def compute_terms(cuts):
        columns = {name: convert(values) for name, values in labels.items()}
        return piecewise.neg_log_likelihood(log_hz, [1] * 5, cuts=cuts, reduction="none", **columns)

    assert_close(compute_terms(torch.tensor([0.1, 0.7], device=device)), compute_terms([0.1, 0.7]))
