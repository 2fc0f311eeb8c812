"""With `checks=False`, an undefined value is NaN and the other values are unaffected."""

import pytest
import torch
from torch.testing import assert_close

from survext import Auc, BrierScore, ConcordanceIndex

EVENT, TIME = [1, 0, 1, 1, 0, 1, 0, 0], range(1, 9)


def compute_all_results(metric, *arguments, **options):
    """Returns the value, then each interval and test, stacked with times in the last dimension."""
    value = metric(*arguments, **options)
    torch.manual_seed(0)
    return torch.stack(
        [
            value,
            *metric.confidence_interval(),
            *metric.confidence_interval("bootstrap", n_bootstraps=9),
            metric.p_value(n_bootstraps=9),
            metric.p_value("bootstrap", n_bootstraps=9),
            metric.compare(metric),
            metric.compare(metric, "bootstrap", 9),
        ]
    )


@pytest.mark.parametrize(
    ("metric_class", "cause"),
    [
        (Auc, "before follow-up"),
        *(
            (metric_class, cause)
            for metric_class in (Auc, BrierScore)
            for cause in ("after follow-up", "zero weight", "NaN estimate")
        ),
    ],
)
def test_invalid_time_is_nan_alone(metric_class, cause):
    estimate, new_time = torch.rand(8, 3).double(), torch.tensor([2.0, 4, 6]).double()
    invalid_index = 0 if cause == "before follow-up" else 2
    is_valid, options, valid_options = torch.arange(3) != invalid_index, {}, {}
    if cause == "NaN estimate":
        estimate[7, invalid_index] = torch.nan
    elif cause == "zero weight":
        options = {"weight": torch.ones(8), "weight_new_time": is_valid}
        valid_options = {"weight": torch.ones(8), "weight_new_time": torch.ones(2)}
    else:
        new_time[invalid_index] = 0.5 if cause == "before follow-up" else 9
    metric = metric_class(checks=False)
    actual = compute_all_results(metric, estimate, EVENT, TIME, new_time=new_time, **options)
    expected = compute_all_results(
        metric_class(),
        estimate[:, is_valid],
        EVENT,
        TIME,
        new_time=new_time[is_valid],
        **valid_options,
    )
    assert actual[:, invalid_index].isnan().all() and metric.integral().isnan()
    assert not expected.isnan().any()
    assert_close(actual[:, is_valid], expected)
    with pytest.raises(ValueError):
        metric_class()(estimate, EVENT, TIME, new_time=new_time, **options)


@pytest.mark.parametrize("shape", [(3,), (3, 3)])
@pytest.mark.parametrize(
    "overrides", [{"event": [0, 0, 0]}, {"time": [1, 1, 1]}, {"tmax": 1, "id": [0, 0, 1]}]
)
def test_concordance_without_comparable_pairs_is_nan(shape, overrides):
    cindex, inputs = ConcordanceIndex(checks=False), {"event": [1, 1, 1], "time": [1, 2, 3]}
    assert compute_all_results(cindex, torch.rand(shape), **{**inputs, **overrides}).isnan().all()
    assert cindex.confidence_interval("conservative").isnan().all()


@pytest.mark.parametrize("metric_class", [ConcordanceIndex, Auc, BrierScore])
@pytest.mark.parametrize(
    ("estimate", "event", "time"),
    [
        (torch.full((3, 3), torch.nan), [1, 1, 1], [1, 2, 3]),
        (torch.ones(3, 3), [1, 2, 1], [1, 2, 3]),
        (torch.ones(0, 0), [], []),
    ],
)
def test_invalid_rows_give_nan(metric_class, estimate, event, time):
    value = metric_class(checks=False)(estimate, event, time)
    assert value.numel() > 0 and value.isnan().all()


def test_auc_without_events_is_nan():
    assert Auc(checks=False)([1, 2], [0, 0], [1, 2]).isnan().tolist() == [True]
