"""The C-index. `log_hz` holds its estimate. On CUDA, the peer of a large input is the CPU."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bench.cpu_peer import make_cpu_peer
from bench.peers import import_lazily
from bench.workload import Implementation, Inputs, Peer, Workload, make_cohort

_make_workload = partial(Workload, backward=False)


def _make_inputs(row_count: int, column_count: int | None = None, **options: Any) -> Inputs:
    inputs = make_cohort(row_count, column_count, **options)
    inputs["log_hz"] = inputs["log_hz"].sigmoid()
    if "weight" in inputs:
        inputs["case_weight"] = inputs.pop("weight")
    return inputs


def _make_outcome_columns(row_count: int, outcome_count: int) -> Inputs:
    inputs = _make_inputs(row_count, outcome_count)
    return inputs | {"event": torch.rand(row_count, outcome_count) < 0.6}


def _make_cindex(package: str, with_interval: bool = False) -> Implementation:
    def compute_cindex(log_hz: Tensor, **labels: Tensor) -> Any:
        metric = import_lazily(package, "ConcordanceIndex")()
        value = metric(log_hz, **labels)
        return metric.confidence_interval() if with_interval else value

    return compute_cindex


def _make_numpy_cindex(module: str, function_name: str) -> Implementation:
    def compute_cindex(log_hz: Tensor, event: Tensor, time: Tensor) -> Any:
        arrays = (tensor.numpy(force=True) for tensor in (time, -log_hz, event))
        return import_lazily(module, function_name)(*arrays)

    return compute_cindex


def _compare_all_pairs(log_hz: Tensor, event: Tensor, time: Tensor, eval_time: Tensor) -> Tensor:
    """Antolini's C in plain PyTorch, for distinct times."""
    event_row = event.nonzero()[:, 0]
    column = torch.searchsorted(eval_time, time[event_row], right=True) - 1
    partner_risk, event_risk = log_hz.T.contiguous()[column], log_hz[event_row, column, None]
    is_comparable = time[event_row, None] < time
    higher_count = (is_comparable & (event_risk > partner_risk)).count_nonzero()
    lower_count = (is_comparable & (event_risk < partner_risk)).count_nonzero()
    return 0.5 + (higher_count - lower_count) / (2 * is_comparable.count_nonzero())


def list_workloads(device: torch.device) -> Iterator[Workload]:
    cindex, interval = _make_cindex("survext"), _make_cindex("survext", with_interval=True)
    fast_cindex = Peer("fast-cindex", _make_numpy_cindex("fast_cindex", "cindex"), cindex)
    lifelines = Peer(
        "lifelines", _make_numpy_cindex("lifelines.utils", "concordance_index"), cindex
    )
    torchsurv = Peer("TorchSurv", _make_cindex("torchsurv"), cindex)
    all_pairs = Peer("all pairs", _compare_all_pairs, cindex)
    vector, curves = partial(_make_inputs, 10**6), partial(_make_inputs, options=("eval_time",))
    for name, make_inputs, peers in (
        ("1e3", partial(_make_inputs, 10**3), [fast_cindex, lifelines, torchsurv]),
        ("1e5", partial(_make_inputs, 10**5), [fast_cindex, lifelines]),
        ("4001 x 4001", partial(make_cohort, 4001, 4001), [torchsurv]),
        ("of curves 1001 x 21", partial(curves, 1001, 21), [all_pairs]),
        ("of curves 10001 x 101", partial(curves, 10001, 101), [all_pairs]),
    ):
        yield _make_workload(f"C-index {name}", make_inputs, cindex, peers)
    for name, make_inputs, implementation, peers in (
        ("1e6", vector, cindex, [fast_cindex]),
        ("1e6, days", partial(vector, days=3650), cindex, []),
        ("1e6, with interval", vector, interval, []),
        (
            "1e6, start, strata and weights",
            partial(vector, options=("start", "weight"), strata=10),
            cindex,
            [],
        ),
        ("of outcomes 4000 x 250", partial(_make_outcome_columns, 4000, 250), cindex, []),
        ("of curves 1e5 x 100", partial(curves, 10**5, 100), cindex, []),
        ("of curves 1e5 x 100, with interval", partial(curves, 10**5, 100), interval, []),
    ):
        if device.type == "cuda":
            peers = [make_cpu_peer(implementation)]
        yield _make_workload(f"C-index {name}", make_inputs, implementation, peers)
