"""The competing-risks losses beside one Cox loss, and their baselines and curves."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import survext
from bench.losses import DAYS, make_loss_workload
from bench.workload import Inputs, Peer, Workload, make_cohort
from survext.loss import competing_risks

CAUSE_COUNT = 3


def make_cause_cohort(n: int, shape: tuple[int, ...] = (CAUSE_COUNT,), **options: Any) -> Inputs:
    """`log_hz` is (n, *shape). The peers read `any_event`, and `one_log_hz` for a single hazard."""
    inputs = make_cohort(n, **options)
    return {
        **inputs,
        "log_hz": torch.randn(n, *shape),
        "event": inputs["event"] * torch.randint(1, CAUSE_COUNT + 1, (n,)),
        "any_event": inputs["event"],
        "one_log_hz": inputs["log_hz"].requires_grad_(),
    }


def _pass_codes(function: Any) -> Any:
    return lambda any_event, one_log_hz, **inputs: function(**inputs)


def _pass_any_event(function: Any) -> Any:
    def call(any_event: Tensor, one_log_hz: Tensor, **inputs: Tensor) -> Any:
        one_log_hz.grad = None
        return function(**{**inputs, "log_hz": one_log_hz, "event": any_event})

    return call


def _list_loss_workloads() -> Iterator[Workload]:
    peers = [Peer("one Cox loss", _pass_any_event(survext.neg_partial_log_likelihood))]
    cause_specific = _pass_codes(competing_risks.neg_partial_log_likelihood)
    fine_gray = _pass_codes(competing_risks.neg_fine_gray_log_likelihood)
    cohorts = {
        "200": partial(make_cause_cohort, 200),
        "1e6": partial(make_cause_cohort, 10**6),
        "1e6, days": partial(make_cause_cohort, 10**6, days=DAYS),
        "1e6, start": partial(make_cause_cohort, 10**6, options=("start",)),
    }
    for name, make_inputs in cohorts.items():
        yield make_loss_workload(f"three causes {name}", make_inputs, cause_specific, peers)
        yield make_loss_workload(
            f"Fine-Gray {name}", partial(make_inputs, shape=()), fine_gray, peers
        )
    make_grid = partial(
        make_cause_cohort, 100_000, (50, CAUSE_COUNT), columns=50, options=("eval_time",)
    )
    yield make_loss_workload("three causes, grid 1e5 x 50", make_grid, cause_specific, peers)


class _Curves:
    """Calls `predict` on the first 2,000 rows at 50 times, with a baseline that it fits once."""

    def __init__(self, fit_baseline: Any, predict: Any) -> None:
        self._fit_baseline, self._predict, self._baseline = fit_baseline, predict, None

    def __call__(self, log_hz: Tensor, event: Tensor, time: Tensor, **_: Tensor) -> Any:
        if self._baseline is None:
            self._baseline = self._fit_baseline(log_hz, event, time)
        new_time = torch.linspace(0, DAYS, 50, device=time.device)
        return self._predict(self._baseline, log_hz[:2000], new_time)


def _predict_paths(baseline: Any, log_hz: Tensor, new_time: Tensor) -> Tensor:
    """Each subject has five visits."""
    row = torch.arange(len(log_hz), device=log_hz.device)
    start = row % 5 * (DAYS // 5)
    return competing_risks.path_cumulative_incidence(
        baseline, log_hz, row // 5, start, start + DAYS // 5, new_time
    )


def _list_curve_workloads() -> Iterator[Workload]:
    make_causes = partial(make_cause_cohort, 10**6, days=DAYS)
    make_one_cause = partial(make_causes, shape=())
    fit_causes = competing_risks.baseline_cumulative_incidence_function
    fit_fine_gray = competing_risks.baseline_fine_gray_function
    make_workload = partial(Workload, backward=False)
    yield make_workload("three causes, baseline 1e6", make_causes, _pass_codes(fit_causes))
    yield make_workload("Fine-Gray baseline 1e6", make_one_cause, _pass_codes(fit_fine_gray))
    for name, predict in {
        "incidence 2000 x 50": competing_risks.cumulative_incidence_function,
        "survival 2000 x 50": competing_risks.survival_function,
        "paths 400 x 50": _predict_paths,
    }.items():
        yield make_workload(f"three causes, {name}", make_causes, _Curves(fit_causes, predict))
    curves = _Curves(fit_fine_gray, competing_risks.fine_gray_incidence_function)
    yield make_workload("Fine-Gray incidence 2000 x 50", make_one_cause, curves)
    yield make_workload(
        "Aalen-Johansen 1e6",
        make_causes,
        lambda event, time, **_: survext.AalenJohansenEstimator()(event, time),
    )


def list_workloads(device: torch.device) -> Iterator[Workload]:
    yield from _list_loss_workloads()
    yield from _list_curve_workloads()
