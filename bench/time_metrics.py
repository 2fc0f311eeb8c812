"""The AUC, the Brier score and the censoring weights of 1e6 rows. On CUDA the peer is the CPU."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import survext
from bench.cpu_peer import make_cpu_peer
from bench.workload import Inputs, Workload, make_cohort

_ROW_COUNT = 10**6


def _make_inputs(time_count: int, is_matrix: bool = False, **options: Any) -> Inputs:
    inputs = make_cohort(_ROW_COUNT, time_count if is_matrix else None, **options)
    inputs["log_hz"] = inputs["log_hz"].sigmoid()
    if "start" in inputs:
        inputs["start"][::2] = 0  # Keeps the early risk sets large.
    if "weight" in inputs:
        inputs["case_weight"] = inputs.pop("weight")
    if time_count > 0:
        inputs["new_time"] = torch.linspace(0.05, 0.95, time_count) * inputs["time"].max()
    return inputs


def _compute_auc(log_hz: Tensor, **labels: Any) -> Tensor:
    return survext.Auc()(log_hz, **labels)


def _compute_auc_interval(log_hz: Tensor, **labels: Any) -> Tensor:
    auc = survext.Auc()
    auc(log_hz, **labels)
    return auc.confidence_interval()


def _compute_brier_score(log_hz: Tensor, **labels: Any) -> Tensor:
    return survext.BrierScore()(log_hz, **labels)


def _compute_ipcw(log_hz: Tensor, **labels: Any) -> Tensor:
    return survext.get_ipcw(**labels)


def list_workloads(device: torch.device) -> Iterator[Workload]:
    late: dict[str, Any] = {"options": ("start", "weight")}
    for name, implementation, make_inputs in (
        ("AUC 1e6 x 10", _compute_auc, partial(_make_inputs, 10)),
        ("AUC 1e6 x 10, days", _compute_auc, partial(_make_inputs, 10, days=3650)),
        ("AUC 1e6 x 10, with interval", _compute_auc_interval, partial(_make_inputs, 10)),
        ("AUC 1e6 x 10, start and weights", _compute_auc, partial(_make_inputs, 10, **late)),
        ("AUC 1e6, every event time", _compute_auc, partial(_make_inputs, 0)),
        ("AUC of changing risks 1e6 x 10", _compute_auc, partial(_make_inputs, 10, True)),
        ("Brier 1e6 x 10", _compute_brier_score, partial(_make_inputs, 10, True)),
        (
            "Brier 1e6 x 10, start and weights",
            _compute_brier_score,
            partial(_make_inputs, 10, True, **late),
        ),
        ("IPCW 1e6, start and weights", _compute_ipcw, partial(_make_inputs, 0, **late)),
    ):
        peers = [make_cpu_peer(implementation)] if device.type == "cuda" else []
        yield Workload(name, make_inputs, implementation, peers, backward=False)
