"""`fit_cox` beside lifelines and scikit-survival, and its robust variance and tests."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bench.losses import DAYS
from bench.peers import import_lazily
from bench.workload import Implementation, Inputs, Peer, Workload
from survext.stats import CoxFit, fit_cox


def make_regression_cohort(
    n: int, column_count: int, days: int = 0, has_start: bool = False
) -> Inputs:
    """Simulates a Cox model with about 60% events. The runner needs x to be named `log_hz`."""
    x = torch.randn(n, column_count)
    hazard = (x @ torch.randn(column_count) / column_count**0.5).exp()
    event_time, censoring_time = torch.empty(2, n, dtype=torch.float64).exponential_()
    event_time, censoring_time = event_time / hazard, 1.7 * censoring_time
    duration, start = event_time.minimum(censoring_time), torch.rand_like(event_time) * has_start
    if days:
        duration, start = (duration * days / 5).ceil(), (start * days / 5).floor()
    inputs = {"log_hz": x, "event": event_time < censoring_time, "time": start + duration}
    return {**inputs, "start": start} if has_start else inputs


def _fit_survext(log_hz: Tensor, **labels: Any) -> Tensor:
    return fit_cox(log_hz, **labels).coef


def _fit_lifelines(log_hz: Tensor, **labels: Tensor) -> Any:
    table = import_lazily("pandas", "DataFrame")(log_hz.double().numpy(force=True)).add_prefix("x")
    table = table.assign(**{name: values.numpy(force=True) for name, values in labels.items()})
    entry_column = "start" if "start" in labels else None
    fitter = import_lazily("lifelines", "CoxPHFitter")()
    return fitter.fit(table, "time", "event", entry_col=entry_column).params_.tolist()


def _fit_sksurv(log_hz: Tensor, event: Tensor, time: Tensor) -> Any:
    x, *labels = (values.numpy(force=True) for values in (log_hz.double(), event, time))
    model = import_lazily("sksurv.linear_model", "CoxPHSurvivalAnalysis")(ties="efron")
    return model.fit(x, import_lazily("sksurv.util", "Surv.from_arrays")(*labels)).coef_


def _make_report(report: Callable[[CoxFit], Any]) -> Implementation:
    return lambda log_hz, **labels: report(fit_cox(log_hz, **labels))


def list_workloads(device: torch.device) -> Iterator[Workload]:
    make_workload = partial(Workload, backward=False)
    lifelines = Peer("lifelines", _fit_lifelines, _fit_survext)
    sksurv = Peer("scikit-survival", _fit_sksurv, _fit_survext)
    make_large = partial(make_regression_cohort, 10**5, 20)
    for name, make_inputs, peers in [
        ("200 x 5", partial(make_regression_cohort, 200, 5), [lifelines, sksurv]),
        ("5000 x 200", partial(make_regression_cohort, 5000, 200), [lifelines, sksurv]),
        ("1e5 x 20", make_large, [lifelines, sksurv]),
        ("1e5 x 20, days", partial(make_large, DAYS), [lifelines, sksurv]),
        # scikit-survival takes no entry times.
        (
            "1e4 x 20, days, start",
            partial(make_regression_cohort, 10**4, 20, DAYS, True),
            [lifelines],
        ),
        ("5e6 x 20, days, start", partial(make_regression_cohort, 5 * 10**6, 20, DAYS, True), []),
    ]:
        yield make_workload(f"fit_cox {name}", make_inputs, _fit_survext, peers)
    robust_summary = _make_report(partial(CoxFit.summary, robust=True))
    yield make_workload("fit_cox 1e5 x 20, robust summary", make_large, robust_summary)
    hazards_test = _make_report(CoxFit.test_proportional_hazards)
    yield make_workload("fit_cox 1e5 x 20, proportional hazards test", make_large, hazards_test)
