"""The curve modules against the curve functions, and the torchmetrics classes against the metrics.

A module is built once for each input, outside the timed calls.
"""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

import survext
from bench.workload import Implementation, Peer, Workload, make_cohort
from survext.loss import piecewise

_TIME_COUNT, _STRATUM_COUNT, _BATCH_SIZE = 100, 8, 4096
_HORIZONS = [1.0, 2.0, 3.0, 4.0, 5.0]


@cache
def _make_grid(device: torch.device) -> Tensor:
    return torch.linspace(0, 10, _TIME_COUNT, device=device)


@cache
def _fit_baseline(device: torch.device, stratum_count: int) -> Any:
    with device:
        cohort: dict[str, Any] = make_cohort(10_000, strata=stratum_count)
    return survext.baseline_survival_function(**cohort)


@cache
def _make_cox_module(device: torch.device, stratum_count: int, has_grid: bool) -> torch.nn.Module:
    baseline, grid = _fit_baseline(device, stratum_count), _make_grid(device)
    return survext.nn.CoxSurvival(baseline, grid, grid if has_grid else None).to(device)


def _call_cox_module(
    log_hz: Tensor, strata: Tensor | None = None, start: Tensor | None = None, **_: Tensor
) -> Any:
    stratum_count = 0 if strata is None else _STRATUM_COUNT
    return _make_cox_module(log_hz.device, stratum_count, log_hz.ndim == 2)(log_hz, strata, start)


def _call_cox_function(
    log_hz: Tensor, strata: Tensor | None = None, start: Tensor | None = None, **_: Tensor
) -> Tensor:
    baseline = _fit_baseline(log_hz.device, 0 if strata is None else _STRATUM_COUNT)
    grid = _make_grid(log_hz.device)
    eval_time = grid if log_hz.ndim == 2 else None
    return survext.survival_function_cox(baseline, log_hz, grid, strata, start, eval_time)


@cache
def _make_piecewise_module(device: torch.device) -> torch.nn.Module:
    grid = _make_grid(device)
    return survext.nn.PiecewiseSurvival(grid, grid[1:]).to(device)


def _call_piecewise_module(log_hz: Tensor, start: Tensor | None = None, **_: Tensor) -> Any:
    return _make_piecewise_module(log_hz.device)(log_hz, start)


def _call_piecewise_function(log_hz: Tensor, start: Tensor | None = None, **_: Tensor) -> Tensor:
    grid = _make_grid(log_hz.device)
    return piecewise.survival_function(log_hz, grid, grid[1:], given=start)


def _list_module_workloads() -> Iterator[Workload]:
    cox: tuple[Implementation, Implementation] = _call_cox_module, _call_cox_function
    step: tuple[Implementation, Implementation] = _call_piecewise_module, _call_piecewise_function
    for row_count in 256, 100_000:
        make_inputs = partial(make_cohort, row_count)
        for name, (module, function), arguments in (
            ("CoxSurvival {}", cox, make_inputs),
            (
                "CoxSurvival {}, strata and given",
                cox,
                partial(make_inputs, options=("start",), strata=_STRATUM_COUNT),
            ),
            ("CoxSurvival {}, eval_time", cox, partial(make_inputs, _TIME_COUNT)),
            ("PiecewiseSurvival {}, given", step, partial(make_inputs, _TIME_COUNT, ("start",))),
        ):
            peers = [Peer("curve function", function, expected=module)]
            size = f"{row_count} x {_TIME_COUNT}"
            yield Workload(name.format(size), arguments, module, peers, backward=False)


def _make_metric_inputs(column_count: int | None) -> dict[str, Tensor]:
    inputs = make_cohort(10**6, column_count)
    return {**inputs, "log_hz": inputs["log_hz"].sigmoid(), "row_id": torch.arange(10**6)}


def _accumulate_metric(name: str, options: dict[str, Any], **inputs: Tensor) -> Any:
    from survext.metrics import torchmetrics  # An optional dependency.

    metric = getattr(torchmetrics, name)(**options).to(inputs["log_hz"].device)
    batches = (inputs[key].split(_BATCH_SIZE) for key in ("log_hz", "event", "time", "row_id"))
    for estimate, event, time, row_id in zip(*batches, strict=True):
        metric.update(estimate, event, time, row_id=row_id)
    return metric.compute()


def _compute_metric(name: str, options: dict[str, Any], **inputs: Tensor) -> Any:
    metric: Callable[..., Tensor] = getattr(survext, name)()
    return metric(inputs["log_hz"], inputs["event"], inputs["time"], **options, instate=False)


def list_workloads(device: torch.device) -> Iterator[Workload]:
    yield from _list_module_workloads()
    for name, options, column_count in (
        ("ConcordanceIndex", {}, None),
        ("Auc", {"new_time": _HORIZONS}, None),
        ("BrierScore", {"new_time": _HORIZONS}, len(_HORIZONS)),
    ):
        accumulate = partial(_accumulate_metric, name, options)
        peer = Peer("plain metric", partial(_compute_metric, name, options), expected=accumulate)
        yield Workload(
            f"torchmetrics {name} 1e6, batches of {_BATCH_SIZE}",
            partial(_make_metric_inputs, column_count),
            accumulate,
            [peer],
            backward=False,
        )
