"""The log-rank test."""

import pytest
import torch
from torch.testing import assert_close

from survext.stats import compute_log_rank_test
from tests.support.estimator_oracle import REAL_DATASETS, SMALL_CASES, assert_matches_r
from tests.support.input_factories import make_outcomes


@pytest.mark.parametrize("name", ["lung_weighted_strata", "pbc_years"])
def test_matches_r_on_real_data(native_backend, name):
    dataset = REAL_DATASETS[name]
    expected, time = dataset["log_rank"], torch.tensor(dataset["stop"]).to(native_backend.device)
    test = compute_log_rank_test(dataset["event"], time, expected["group"])
    assert test.statistic.device == time.device
    assert_matches_r(test.statistic, expected["chisq"])
    assert_matches_r(test.observed, expected["observed"])
    assert_matches_r(test.expected, expected["expected"])
    if dataset["strata"] is not None:
        test = compute_log_rank_test(dataset["event"], time, expected["group"], dataset["strata"])
        assert_matches_r(test.statistic, expected["stratified_chisq"])


def test_matches_r_on_small_cases(device):
    cases = [case for case in SMALL_CASES if "log_rank" in case]
    assert len(cases) > 30
    for case in cases:
        time = torch.tensor(case["time"], device=device)
        test = compute_log_rank_test(
            case["event"], time, case["group"], case.get("strata"), case.get("start")
        )
        assert test.groups == sorted(set(case["group"]))
        for key, expected in case["log_rank"].items():
            name = {"chisq": "statistic", "p": "p_value"}.get(key, key)
            assert_matches_r(getattr(test, name), expected)


@pytest.mark.parametrize("has_start", [False, True])
def test_many_groups_match_the_definition(has_start):
    """With 400 groups, the event times take two blocks."""
    event, time, group = torch.rand(3000) < 0.95, torch.randperm(3000) + 1, torch.arange(3000) % 400
    start = (time * torch.rand(3000) * has_start).long()
    test = compute_log_rank_test(event, time, group, start=start if has_start else None)
    is_at_risk = (start < time[event, None]) & (time[event, None] <= time)
    counts = torch.zeros(len(is_at_risk), 400).index_add_(1, group, is_at_risk.float()).double()
    fractions = counts / counts.sum(1, keepdim=True)
    assert_close(test.expected, fractions.sum(0))
    assert_close(test.variance, fractions.sum(0).diag() - fractions.T @ fractions)
    assert test.degrees_of_freedom == 399


def test_groups_in_separate_strata_give_the_sum_of_two_tests():
    outcomes = make_outcomes(200)
    group = torch.arange(200) % 4
    test = compute_log_rank_test(**outcomes, group=group, strata=group // 2)
    statistics = [
        compute_log_rank_test(outcomes["event"][rows], outcomes["time"][rows], group[rows])[0]
        for rows in (group < 2, group >= 2)
    ]
    assert test.degrees_of_freedom == 2
    assert_close(test.statistic, sum(statistics))


def test_pandas_columns_match_tensors():
    pandas = pytest.importorskip("pandas")
    outcomes, group = make_outcomes(90), torch.arange(90) % 3
    table = pandas.DataFrame({name: column.numpy() for name, column in outcomes.items()})
    arm = pandas.Series(pandas.Categorical.from_codes(group.numpy(), ["a", "b", "c", "unused"]))
    test = compute_log_rank_test(table["event"], table["time"], arm)
    assert test.groups == ["a", "b", "c"]
    assert_close(test[:6], compute_log_rank_test(**outcomes, group=group)[:6])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"group": ["a"] * 3}, "from 2 to 1000 distinct values; got 1"),
        ({"group": ["a", None, "b"]}, "group is missing in row 1"),
        ({"group": [0, 1]}, "group must have 3 rows"),
        ({"event": [0, 0, 0]}, "at least 1 event"),
        ({"event": [0, 2, 0]}, "event is 2 in row 1"),
        ({"start": [0, 5, 0]}, "start is 5 in row 1"),
        ({"event": [1] * 1001, "time": [1] * 1001, "group": range(1001)}, "got 1001"),
    ],
)
def test_invalid_argument_is_named(changes, message):
    valid = {"event": [1, 0, 1], "time": [1, 2, 3], "group": [0, 1, 1]}
    with pytest.raises(ValueError, match=message):
        compute_log_rank_test(**{**valid, **changes})
