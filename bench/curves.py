"""Survival curves at 50 times, their summaries, and the helpers for tables of visits."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import survext
from bench.peers import import_lazily
from bench.workload import Implementation, Inputs, Peer, Workload, make_cohort
from survext import data

_TIME_COUNT = 50
_VISITS_PER_SUBJECT = 5
_LANDMARK_TIMES, _HORIZON = [0, 1, 2, 3, 4], 3
_BASELINE_ROW_COUNT = 1000  # TorchSurv takes minutes to fit a baseline to many more.
# The functions that TorchSurv can run on a million rows, and those whose values it shares.
_FAST_IN_TORCHSURV = ("survival_function_weibull", "log_hazard")
_EQUAL_IN_TORCHSURV = ("baseline_survival_function", *_FAST_IN_TORCHSURV)


def _make_curve_implementations(package: str) -> dict[str, Implementation]:
    """Returns the curve workloads of `package`, "survext" or "torchsurv", by name."""
    get_function = partial(import_lazily, package)
    baselines_by_batch: dict[int, Any] = {}

    def fit_baseline(log_hz: Tensor, event: Tensor, time: Tensor, **_: Tensor) -> Any:
        return get_function("baseline_survival_function")(log_hz[:, 0], event, time)

    def predict_cox(
        column_count: int, log_hz: Tensor, event: Tensor, time: Tensor, eval_time: Tensor
    ) -> Any:
        if id(log_hz) not in baselines_by_batch:
            rows = slice(_BASELINE_ROW_COUNT)
            baselines_by_batch[id(log_hz)] = fit_baseline(log_hz[rows], event[rows], time[rows])
        baseline = baselines_by_batch[id(log_hz)]
        return get_function("survival_function_cox")(baseline, log_hz[:, :column_count], eval_time)

    def predict_flexible(log_hz: Tensor, eval_time: Tensor, **_: Tensor) -> Any:
        return get_function("survival_function")(log_hz, eval_time, eval_time)

    def predict_weibull(name: str, log_hz: Tensor, eval_time: Tensor, **_: Tensor) -> Any:
        return get_function(name)(log_hz[:, :2] / 4, eval_time + 0.1)

    return {
        "baseline_survival_function": lambda **inputs: fit_baseline(**inputs)["baseline_survival"],
        "survival_function_cox": partial(predict_cox, 1),
        "survival_function_cox, grid": partial(predict_cox, _TIME_COUNT),
        "survival_function": predict_flexible,
        "survival_function_weibull": partial(predict_weibull, "survival_function_weibull"),
        "log_hazard": partial(predict_weibull, "log_hazard"),
    }


def _make_visits(row_count: int, column_count: int | None = None) -> Inputs:
    """Returns unsorted (start, stop] rows. `time` and `event` are those of the row's subject."""
    subjects, order = make_cohort(row_count // _VISITS_PER_SUBJECT), torch.randperm(row_count)
    subject_id, visit_index = order // _VISITS_PER_SUBJECT, order % _VISITS_PER_SUBJECT
    time, event = subjects["time"][subject_id], subjects["event"][subject_id]
    return {
        "log_hz": torch.randn((row_count, column_count) if column_count else (row_count,)),
        "id": subject_id,
        "start": time * visit_index / _VISITS_PER_SUBJECT,
        "stop": time * (visit_index + 1) / _VISITS_PER_SUBJECT,
        "time": time,
        "event": event,
        "row_event": event & (visit_index == _VISITS_PER_SUBJECT - 1),
    }


def _build_intervals_with_pandas(
    id: Tensor, start: Tensor, time: Tensor, event: Tensor, **_: Tensor
) -> Any:
    columns = {"id": id, "start": start, "time": time, "event": event}
    arrays = {name: column.numpy(force=True) for name, column in columns.items()}
    table = import_lazily("pandas", "DataFrame")(arrays).sort_values(["id", "start"])
    stop = table.groupby("id")["start"].shift(-1)
    table = table.assign(stop=stop.fillna(table["time"]), event=table["event"] & stop.isna())
    return table["stop"].to_numpy()


def _build_landmarks_with_pandas(
    id: Tensor, start: Tensor, stop: Tensor, row_event: Tensor, **_: Tensor
) -> Any:
    """Assumes that the rows have no gaps, overlaps or recurrent events."""
    columns = {"id": id, "start": start, "stop": stop, "event": row_event}
    arrays = {name: column.numpy(force=True) for name, column in columns.items()}
    table = import_lazily("pandas", "DataFrame")(arrays)
    subjects = table.groupby("id")
    time, event = (subjects[name].transform("max") for name in ("stop", "event"))
    table = table.assign(time=time, event=event)
    parts = [
        table[(table["start"] <= landmark) & (landmark < table["stop"])].assign(landmark=landmark)
        for landmark in _LANDMARK_TIMES
    ]
    table = import_lazily("pandas", "concat")(parts).sort_values(["id", "landmark"])
    residual = table["time"] - table["landmark"]
    table = table.assign(event=table["event"] & (residual <= _HORIZON))
    return residual.clip(upper=_HORIZON).to_numpy()


def _list_forecast_workloads(
    row_count: int, size_label: str, device: torch.device
) -> Iterator[Workload]:
    """Curves from each subject's own time, and summaries of curves."""
    grid = torch.linspace(0, 10, _TIME_COUNT, device=device)
    event_time = torch.linspace(0, 20, _BASELINE_ROW_COUNT, device=device)
    baseline = survext.baseline_survival_function(0 * event_time, event_time >= 0, event_time)
    curves: dict[str, Callable[..., Tensor]] = {
        "survival_function_cox": lambda log_hz, **options: survext.survival_function_cox(
            baseline, log_hz[:, 0], grid, **options
        ),
        "survival_function": lambda log_hz, **options: survext.survival_function(
            log_hz, grid, 2 * grid, **options
        ),
        "survival_function_weibull": lambda log_hz, **options: survext.survival_function_weibull(
            log_hz[:, :2] / 4, grid, **options
        ),
    }

    def predict_relative(name: str, log_hz: Tensor, time: Tensor, **_: Tensor) -> Tensor:
        return curves[name](log_hz, given=time, relative_time=True)

    make_inputs = partial(make_cohort, row_count, _TIME_COUNT)
    for name in curves:
        implementation = partial(predict_relative, name)
        yield Workload(
            f"{name}, relative {size_label}", make_inputs, implementation, backward=False
        )

    def make_curves() -> Inputs:
        """The runner requires the matrix under the name `log_hz`."""
        return {"log_hz": (1 - torch.rand(row_count, _TIME_COUNT) / 20).cumprod(1)}

    summaries: dict[str, Implementation] = {
        "compute_survival_quantile": lambda log_hz: survext.compute_survival_quantile(log_hz, grid),
        "compute_restricted_mean": lambda log_hz: survext.compute_restricted_mean(log_hz, grid, 8),
    }
    for name, summarize in summaries.items():
        yield Workload(f"{name} {size_label}", make_curves, summarize, backward=False)


def _list_curve_workloads(row_count: int, size_label: str) -> Iterator[Workload]:
    peer_implementations = _make_curve_implementations("torchsurv")
    make_inputs = partial(make_cohort, row_count, _TIME_COUNT, ("eval_time",))
    for name, implementation in _make_curve_implementations("survext").items():
        peers = []
        if row_count <= _BASELINE_ROW_COUNT or name in _FAST_IN_TORCHSURV:
            expected = implementation if name in _EQUAL_IN_TORCHSURV else None
            peers.append(Peer("TorchSurv", peer_implementations[name], expected))
        yield Workload(f"{name} {size_label}", make_inputs, implementation, peers, backward=False)


def _list_visit_workloads(
    row_count: int, size_label: str, device: torch.device
) -> Iterator[Workload]:
    grid = torch.linspace(0, 10, _TIME_COUNT, device=device)
    baseline = survext.baseline_survival_function(0 * grid, grid >= 0, grid)
    implementations: dict[str, Implementation] = {
        "path_survival": lambda log_hz, id, start, stop, **_: survext.path_survival(
            baseline, log_hz, id, start, stop, grid
        ),
        "path_survival, flexible": lambda log_hz, id, start, stop, **_: (
            survext.loss.survival.path_survival(log_hz, id, start, stop, grid, grid)
        ),
        "visits_to_intervals": lambda id, start, time, event, **_: (
            data.visits_to_intervals(id, start, time, event).stop
        ),
        "intervals_to_grid": lambda id, start, stop, row_event, **_: data.intervals_to_grid(
            id, start, stop, row_event, grid
        ),
        "make_landmark_dataset": lambda id, start, stop, row_event, **_: (
            data.make_landmark_dataset(id, start, stop, row_event, _LANDMARK_TIMES, _HORIZON).time
        ),
        "make_landmark_dataset, each visit": lambda id, start, stop, row_event, **_: (
            data.make_landmark_dataset(id, start, stop, row_event, horizon=_HORIZON)
        ),
        "rows_at": lambda id, start, **_: data.rows_at(id, start, grid, side="left"),
        "merge_close_times": lambda start, stop, **_: data.merge_close_times(
            start.double(), stop.double()
        ),
        "SubjectBatchSampler, one epoch": lambda id, **_: sum(
            map(len, data.SubjectBatchSampler(id, 256))
        ),
    }
    for name, implementation in implementations.items():
        column_count = _TIME_COUNT if name == "path_survival, flexible" else None
        make_inputs = partial(_make_visits, row_count, column_count)
        peers = []
        if name == "visits_to_intervals":
            peers.append(Peer("pandas", _build_intervals_with_pandas, implementation))
        elif name == "make_landmark_dataset":
            peers.append(Peer("pandas", _build_landmarks_with_pandas, implementation))
        yield Workload(f"{name} {size_label}", make_inputs, implementation, peers, backward=False)


def list_workloads(device: torch.device) -> Iterator[Workload]:
    for row_count, size_label in ((1000, "1e3"), (10**6, "1e6")):
        yield from _list_curve_workloads(row_count, size_label)
        yield from _list_forecast_workloads(row_count, size_label, device)
        yield from _list_visit_workloads(row_count, size_label, device)
