"""Kaplan-Meier intervals, the log-rank test and calibration."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

import survext
from bench.peers import import_lazily
from bench.workload import Inputs, Peer, Workload, make_cohort

_BIN_COUNT = 10
_make_workload = partial(Workload, backward=False)


def _make_labels(row_count: int, **options: Any) -> Inputs:
    inputs = make_cohort(row_count, **options)
    inputs["time"] = inputs["time"].double()
    inputs["group"] = torch.randint(3, (row_count,))
    return inputs


def _make_curves(row_count: int, time_count: int) -> Inputs:
    """`log_hz` holds the survival probabilities."""
    inputs = make_cohort(row_count)
    inputs["new_time"] = torch.linspace(0, 9, time_count + 1)[1:]
    inputs["log_hz"] = torch.exp(-0.1 * inputs["log_hz"].exp()[:, None] * inputs["new_time"])
    return inputs


def _to_numpy(*tensors: Tensor) -> list[Any]:
    return [tensor.numpy(force=True) for tensor in tensors]


def _compute_band(event: Tensor, time: Tensor, weight: Tensor | None = None, **_: Tensor) -> Any:
    km = survext.KaplanMeierEstimator()
    km(event, time, weight=weight)
    return km.confidence_interval(km.time, method="log-log")[:, :-1]


def _compute_sksurv_band(event: Tensor, time: Tensor, **_: Tensor) -> Any:
    estimate = import_lazily("sksurv.nonparametric", "kaplan_meier_estimator")
    return estimate(*_to_numpy(event, time), conf_type="log-log")[2][:, :-1]


def _compute_lifelines_band(event: Tensor, time: Tensor, **_: Tensor) -> Any:
    fitter = import_lazily("lifelines", "KaplanMeierFitter")().fit(*_to_numpy(time, event))
    return fitter.confidence_interval_.to_numpy().T[:, 1:-1].copy()


def _test_log_rank(
    event: Tensor, time: Tensor, group: Tensor, strata: Tensor | None = None, **_: Tensor
) -> Any:
    return survext.stats.compute_log_rank_test(event, time, group, strata).statistic


def _test_sksurv_log_rank(event: Tensor, time: Tensor, group: Tensor, **_: Tensor) -> Any:
    outcomes = import_lazily("sksurv.util", "Surv.from_arrays")(*_to_numpy(event, time))
    return import_lazily("sksurv.compare", "compare_survival")(outcomes, *_to_numpy(group))[0]


def _test_lifelines_log_rank(event: Tensor, time: Tensor, group: Tensor, **_: Tensor) -> Any:
    test = import_lazily("lifelines.statistics", "multivariate_logrank_test")
    return test(*_to_numpy(time, group, event)).test_statistic


def _calibrate(log_hz: Tensor, **labels: Any) -> Any:
    calibration = survext.Calibration()
    calibration(survival=log_hz, **labels, bin_count=_BIN_COUNT)
    return calibration.observed_risk


def _calibrate_with_sksurv(log_hz: Tensor, event: Tensor, time: Tensor, new_time: Tensor) -> Any:
    """One Kaplan-Meier estimate with its interval for each bin and time, and no smooth curve."""
    estimate = import_lazily("sksurv.nonparametric", "kaplan_meier_estimator")
    survival, events, times, horizons = _to_numpy(log_hz, event, time, new_time)
    observed_risk = np.empty((len(horizons), _BIN_COUNT))
    for index, horizon in enumerate(horizons):
        bins = np.array_split(np.argsort(-survival[:, index]), _BIN_COUNT)
        for bin_index, rows in enumerate(bins):
            points, curve, _ = estimate(events[rows], times[rows], conf_type="log-log")
            value = np.append(1, curve)[np.searchsorted(points, horizon, side="right")]
            observed_risk[index, bin_index] = 1 - value
    return observed_risk


def _test_d_calibration(log_hz: Tensor, **labels: Any) -> Any:
    return survext.Calibration().test_d_calibration(survival=log_hz, **labels).statistic


def list_workloads(device: torch.device) -> Iterator[Workload]:
    band_peers = [
        Peer("scikit-survival", _compute_sksurv_band, _compute_band),
        Peer("lifelines", _compute_lifelines_band, _compute_band),
    ]
    log_rank_peers = [
        Peer("lifelines", _test_lifelines_log_rank, _test_log_rank),
        Peer("scikit-survival", _test_sksurv_log_rank, _test_log_rank),
    ]
    calibration_peers = [Peer("scikit-survival", _calibrate_with_sksurv, _calibrate)]
    for size, row_count in (("1e3", 10**3), ("1e6", 10**6)):
        make_labels = partial(_make_labels, row_count)
        yield _make_workload(f"Kaplan-Meier band {size}", make_labels, _compute_band, band_peers)
        # scikit-survival's test loops over the rows in Python.
        peers = log_rank_peers if row_count == 10**3 else log_rank_peers[:1]
        yield _make_workload(f"Log-rank {size}", make_labels, _test_log_rank, peers)
        make_curves = partial(_make_curves, row_count, 3)
        yield _make_workload(f"Calibration {size} x 3", make_curves, _calibrate, calibration_peers)
    make_weighted = partial(_make_labels, 10**6, options=("weight",))
    yield _make_workload("Kaplan-Meier band 1e6, robust", make_weighted, _compute_band)
    make_stratified = partial(_make_labels, 10**6, strata=100)
    yield _make_workload("Log-rank 1e6, 100 strata", make_stratified, _test_log_rank)
    make_curves = partial(_make_curves, 10**6, 50)
    yield _make_workload("D-calibration 1e6 x 50", make_curves, _test_d_calibration)
