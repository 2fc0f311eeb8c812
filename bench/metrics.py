"""The metrics. `log_hz` holds their estimate, and the timings include the censoring weights."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bench.peers import import_lazily
from bench.workload import Implementation, Inputs, Peer, Workload, make_cohort

_SIZE_LABELS = {10**3: "1e3", 10**5: "1e5", 10**6: "1e6"}
_make_workload = partial(Workload, backward=False)


def _make_inputs(row_count: int, time_count: int | None = None, is_matrix: bool = False) -> Inputs:
    inputs = make_cohort(row_count, time_count if is_matrix else None)
    inputs["log_hz"] = inputs["log_hz"].sigmoid()
    inputs["event"][inputs["time"].argmax()] = True  # scikit-survival rejects a weight of 0.
    if time_count is not None:
        inputs["new_time"] = torch.linspace(0.5, 9.5, time_count)
    return inputs


def _to_numpy(*tensors: Tensor) -> list[Any]:
    return [tensor.numpy(force=True) for tensor in tensors]


def _make_metric(package: str, class_name: str, with_interval: bool = False) -> Implementation:
    def compute_metric(log_hz: Tensor, event: Tensor, time: Tensor, new_time: Tensor) -> Any:
        metric, get_ipcw = import_lazily(package, class_name)(), import_lazily(package, "get_ipcw")
        weight, weight_new_time = get_ipcw(event, time), get_ipcw(event, time, new_time)
        value = metric(
            log_hz, event, time, new_time=new_time, weight=weight, weight_new_time=weight_new_time
        )
        return metric.confidence_interval() if with_interval else value

    return compute_metric


def _make_sksurv_metric(function_name: str, result_index: int) -> Implementation:
    def compute_metric(log_hz: Tensor, event: Tensor, time: Tensor, new_time: Tensor) -> Any:
        table = import_lazily("sksurv.util", "Surv.from_arrays")(*_to_numpy(event, time))
        function = import_lazily("sksurv.metrics", function_name)
        return function(table, table, *_to_numpy(log_hz, new_time))[result_index]

    return compute_metric


def _make_kaplan_meier(package: str) -> Implementation:
    def fit_kaplan_meier(event: Tensor, time: Tensor, **_: Tensor) -> Any:
        km = import_lazily(package, "KaplanMeierEstimator")()
        km(event, time)
        return km.km_est

    return fit_kaplan_meier


def _compute_ipcw(event: Tensor, time: Tensor, **_: Tensor) -> Any:
    return import_lazily("survext", "get_ipcw")(event, time)


def _fit_rust_kaplan_meier(event: Tensor, time: Tensor, **_: Tensor) -> Any:
    fit = import_lazily("survival.surv_analysis", "survfitkm")
    return fit(*_to_numpy(time.double(), event.int()), se_fit=False, conf_type="none")


def _list_kaplan_meier_workloads() -> Iterator[Workload]:
    kaplan_meier = _make_kaplan_meier("survext")
    rust = Peer("Rust survival", _fit_rust_kaplan_meier)
    torchsurv = Peer("TorchSurv", _make_kaplan_meier("torchsurv"), kaplan_meier)
    for row_count, peers in ((10**3, [rust, torchsurv]), (10**6, [rust])):
        size, make_inputs = _SIZE_LABELS[row_count], partial(_make_inputs, row_count)
        yield _make_workload(f"Kaplan-Meier {size}", make_inputs, kaplan_meier, peers)
        yield _make_workload(f"IPCW {size}", make_inputs, _compute_ipcw, [rust])


def _list_time_dependent_workloads() -> Iterator[Workload]:
    sksurv_auc = _make_sksurv_metric("cumulative_dynamic_auc", 0)
    for name, class_name, is_matrix, sksurv_metric in (
        ("AUC", "Auc", False, sksurv_auc),
        ("AUC of changing risks", "Auc", True, sksurv_auc),
        ("Brier", "BrierScore", True, _make_sksurv_metric("brier_score", 1)),
    ):
        metric = _make_metric("survext", class_name)
        peers = [
            Peer("scikit-survival", sksurv_metric, metric),
            Peer("TorchSurv", _make_metric("torchsurv", class_name), metric),
        ]
        for row_count in (10**3, 10**5):
            make_inputs = partial(_make_inputs, row_count, 100, is_matrix)
            yield _make_workload(
                f"{name} {_SIZE_LABELS[row_count]} x 100", make_inputs, metric, peers
            )
        if is_matrix:
            yield _make_workload(
                f"{name} 1e5 x 100, with interval",
                partial(_make_inputs, 10**5, 100, is_matrix),
                _make_metric("survext", class_name, with_interval=True),
            )


def _make_cause_inputs(row_count: int, time_count: int | None, is_matrix: bool) -> Inputs:
    """Three causes. A matrix estimate is (n, K, 3), and increases with time."""
    inputs = _make_inputs(row_count, time_count)
    inputs["event"] = inputs["event"] * torch.randint(1, 4, (row_count,))
    if is_matrix:
        increments = torch.rand(row_count, len(inputs["new_time"]), 3)
        inputs["log_hz"] = increments.cumsum_(1) / (3 * increments.shape[1])
    return inputs


def _make_cause_metric(class_name: str, with_interval: bool) -> Implementation:
    def compute_metric(log_hz: Tensor, **labels: Tensor) -> Any:
        metric = import_lazily("survext", class_name)()
        value = metric(log_hz, **labels, cause=1)
        return metric.confidence_interval() if with_interval else value

    return compute_metric


def _list_cause_workloads() -> Iterator[Workload]:
    for name, class_name, shape in (
        ("C-index of a cause 1e6", "ConcordanceIndex", (10**6, None, False)),
        ("AUC of a cause 1e5 x 100", "Auc", (10**5, 100, False)),
        ("AUC of a cause's incidence 1e5 x 100", "Auc", (10**5, 100, True)),
        ("Brier of a cause 1e5 x 100", "BrierScore", (10**5, 100, True)),
    ):
        for suffix in ("", ", with interval"):
            metric = _make_cause_metric(class_name, with_interval=bool(suffix))
            yield _make_workload(name + suffix, partial(_make_cause_inputs, *shape), metric)


def list_workloads(device: torch.device) -> Iterator[Workload]:
    yield from _list_kaplan_meier_workloads()
    yield from _list_time_dependent_workloads()
    yield from _list_cause_workloads()
