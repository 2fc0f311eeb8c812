"""Inverse probability of censoring weights."""

import pytest
import torch
from torch.testing import assert_close

from survext import get_ipcw
from tests.support.input_factories import make_outcomes, make_sksurv_outcomes
from tests.support.metric_inputs import R_INFERENCE_DATASETS
from tests.support.r_oracle import to_float64


@pytest.mark.parametrize("name", R_INFERENCE_DATASETS)
def test_matches_r_rttright(native_backend, name):
    dataset, device = R_INFERENCE_DATASETS[name], native_backend.device
    event, time = torch.tensor(dataset["event"]).to(device), to_float64(dataset["stop"]).to(device)
    new_time = to_float64(dataset["score"]["times"]).to(device)
    event_weight = (event * get_ipcw(event, time))[:, None]
    actual = torch.where(time[:, None] >= new_time, get_ipcw(event, time, new_time), event_weight)
    assert_close(actual.cpu(), to_float64(dataset["ipcw"]["rttright"]), rtol=1e-11, atol=0)


@pytest.mark.parametrize("distinct_time_count", [None, 15])
def test_is_left_limit_of_scikit_survival_weights(native_backend, distinct_time_count):
    censoring = pytest.importorskip("sksurv.nonparametric").CensoringDistributionEstimator()
    event, time = make_outcomes(300, distinct_time_count=distinct_time_count).values()
    event[0], time[0] = True, 20
    censoring.fit(make_sksurv_outcomes(event, time))
    outcomes = event.to(native_backend.device), time.to(native_backend.device).double()
    new_time = torch.rand(4, 5) * 20
    for actual, at in ((get_ipcw(*outcomes), time), (get_ipcw(*outcomes, new_time), new_time)):
        assert (actual.shape, actual.device.type) == (at.shape, native_backend.device)
        # scikit-survival rounds a query up to a time within about 1e-7 of it.
        expected = censoring.predict_proba((at.double().flatten() - 1e-6).numpy())
        assert_close(1 / actual.flatten().cpu(), to_float64(expected))


def test_weight_is_zero_only_after_last_censoring():
    assert get_ipcw([1, 1, 0], [1, 2, 2]).tolist() == [1, 1, 1]
    assert get_ipcw([1, 1, 0], [1, 2, 2], [2, 2.5]).tolist() == [1, 0]


def test_invalid_event_raises_or_gives_nan():
    with pytest.raises(ValueError, match="event is 2 in row 0"):
        get_ipcw([2, 1, 0], [1, 2, 3])
    assert get_ipcw([2, 1, 0], [1, 2, 3], checks=False).isnan().tolist() == [True] * 3


def test_nan_in_new_time_raises_or_gives_nan_at_that_time():
    with pytest.raises(ValueError, match="new_time is nan"):
        get_ipcw([0, 1], [1, 2], [2, torch.nan])
    actual = get_ipcw([0, 1], [1, 2], [2, torch.nan], checks=False)
    assert_close(actual, torch.tensor([2, torch.nan]), equal_nan=True)
