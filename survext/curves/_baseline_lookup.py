"""Reads a stored Cox baseline: the cumulative hazard of each row's stratum at any time."""

import functools
import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from survext._common.categories import decode_strings, encode_categories, holds_strings
from survext._common.conversion import to_list
from survext._common.dtypes import NUMERIC_OR_BOOL_DTYPES
from survext._common.search import searchsorted
from survext._common.time_dtypes import round_to_common_dtype, searchsorted_times
from survext._validation.arguments import validate_row_count, validate_row_vector
from survext._validation.columns import convert_column
from survext.curves._evaluation import compute_hazard
from survext.curves.baseline import Baseline, has_many_strata

_MAX_LOG_RANGE = 1200  # Centered on 0, this range of logarithms fits float64.


class _StepFunction(NamedTuple):
    """One stratum's cumulative hazard, which is `scaled_hazard * exp(log_scale)`."""

    time: Tensor
    scaled_hazard: Tensor  # (len(time) + 1,): 0, and then the value from each time on.
    log_scale: float

    def evaluate(self, time: Tensor) -> Tensor:
        return self.scaled_hazard[searchsorted_times(time, self.time)]

    def evaluate_before(self, grid: Tensor) -> Tensor:
        """The left limits, with events and grid points compared as the loss compares them."""
        time, grid = round_to_common_dtype(self.time.contiguous(), grid.contiguous())
        return self.scaled_hazard[torch.searchsorted(time, grid)]


class MergedSteps(NamedTuple):
    """The step functions of all strata, in a form that needs no loop over the strata."""

    time: Tensor  # The distinct times of all strata.
    # Ascending, one for each step: by stratum, and then by the number of times that have passed.
    key: Tensor
    value: Tensor  # The scaled cumulative hazard from each step on.

    def evaluate(self, times: Tensor, stratum_index: Tensor, right: bool = True) -> Tensor:
        """The arguments broadcast. If `right` is False, returns the left limits."""
        rank = searchsorted_times(times, self.time, right)
        if len(self.key) == len(self.time) + 1:  # There is one stratum, so a key is its index.
            return self.value[rank]
        key = stratum_index * (len(self.time) + 1) + rank
        return self.value[searchsorted(self.key, key, right=True) - 1]


def _load_step_function(stored: Any, device: torch.device) -> _StepFunction:
    if not isinstance(stored, Mapping) or not {"time", "baseline_survival"} <= stored.keys():
        raise TypeError(
            'baseline_survival must be a result of baseline_survival_function: a dict of "time" '
            f'and "baseline_survival", or a dict of those by stratum; got {type(stored).__name__}'
        )
    if "log_hazard" in stored:
        raise TypeError(
            "baseline_survival holds competing risks. Pass it to the functions of "
            "survext.loss.competing_risks"
        )
    time = convert_column("the baseline's time", stored["time"], device)
    if "log_cumulative_hazard" in stored:
        log_hazard = stored["log_cumulative_hazard"].to(device, torch.float64)
    else:
        log_hazard = stored["baseline_survival"].to(device, torch.float64).log().neg().log()
    if log_hazard.shape != time.shape:
        raise ValueError(f"the baseline has {len(time)} times, but {len(log_hazard)} values")

    finite_bounds = log_hazard.new_tensor([-1e300, 1e300])
    first, end = to_list(torch.searchsorted(log_hazard.detach().contiguous(), finite_bounds))
    min_value = max_value = 0.0
    if first < end:
        min_value, max_value = log_hazard[first].item(), log_hazard[end - 1].item()
    if max_value - min_value > _MAX_LOG_RANGE:
        raise ValueError(
            f"the baseline's cumulative hazard grows by e^{max_value - min_value:.0f}; "
            f"the limit is e^{_MAX_LOG_RANGE}"
        )
    log_scale = (min_value + max_value) / 2
    scaled_hazard = compute_hazard(log_hazard - log_scale, inplace=True)
    return _StepFunction(time, pad(scaled_hazard, (1, 0)), log_scale)


def list_strata(baseline: Any) -> list[Any]:
    """Returns the strata in ascending order, or none if the baseline was fitted without strata."""
    if not isinstance(baseline, Mapping):
        return []  # `_load_step_function` rejects it.
    if has_many_strata(baseline):
        return sorted(baseline)
    if "stratum" not in baseline:
        return []
    stratum = baseline["stratum"]
    return [stratum if isinstance(stratum, str) else int(stratum)]


def _select_strata(baseline: Any, name: str, labels: list[Any] | None) -> list[Any]:
    """Returns the stored baseline of each of the distinct `labels`, and always at least one."""
    if not isinstance(baseline, Mapping) or not baseline:
        return [baseline]  # `_load_step_function` rejects it.
    if has_many_strata(baseline):
        if labels is None:
            raise ValueError(f"the baseline has {len(baseline)} strata, so {name} is required")
        by_stratum = baseline
    elif labels and "stratum" in baseline:
        by_stratum = {list_strata(baseline)[0]: baseline}
    elif labels and len(labels) > 1:
        raise ValueError(
            f"{name} holds strata {labels[0]!r} and {labels[1]!r}, but the baseline has only one"
        )
    else:
        return [baseline]
    for label in labels:
        if label not in by_stratum:
            raise ValueError(
                f"{name} holds stratum {label!r}, which has no baseline. The baseline's strata are "
                f"{reprlib.repr(list(by_stratum))}"
            )
    return [by_stratum[label] for label in labels or list(by_stratum)[:1]]


def index_strata(
    baseline: Any, name: str, strata: Any, row_count: int, device: torch.device
) -> tuple[Tensor | None, list[Any]]:
    """Returns each row's index into the stored baselines that occur, and those baselines.

    The index is None if there is only one. `name` is the public name of the argument `strata`.
    """
    stratum_index, labels = None, None
    if holds_strings(strata):
        stratum_index, strings = encode_categories(name, strata, device)
        validate_row_count(name, stratum_index, row_count)
        labels = decode_strings(strings.tolist())
    elif strata is not None:
        strata = validate_row_vector(name, strata, NUMERIC_OR_BOOL_DTYPES, row_count)
        distinct, stratum_index = strata.to(device).unique(return_inverse=True)
        labels = to_list(distinct)
    stored = _select_strata(baseline, name, labels)
    return stratum_index if len(stored) > 1 else None, stored


class BaselineLookup:
    """The cumulative baseline hazard H0 of n rows, each in its stratum.

    Each stratum's H0 is divided by a constant so that it fits float64, and
    `compute_relative_hazard` is multiplied by that constant: only their products are meaningful.
    A "table" has one row for each stratum that occurs.
    """

    def __init__(
        self, baseline: Baseline, name: str, strata: Any, row_count: int, device: torch.device
    ) -> None:
        """`name` is the public name of the argument `strata`, for error messages."""
        self._stratum_index, stored = index_strata(baseline, name, strata, row_count, device)
        self._functions = [_load_step_function(each, device) for each in stored]
        log_scales = [[function.log_scale] for function in self._functions]
        self.log_scale = torch.tensor(log_scales, dtype=torch.float64, device=device)

    def compute_relative_hazard(self, log_hz: Tensor, rows: slice | Tensor) -> Tensor:
        """Returns exp(log_hz), scaled, in float64. `log_hz` is 2-D, and holds only `rows`."""
        scaled = log_hz.to(torch.float64, copy=True).add_(self.select_rows(self.log_scale, rows))
        return compute_hazard(scaled, inplace=True)

    def tabulate(self, times: Tensor) -> Tensor:
        """Returns the table of H0 at each of `times`."""
        return torch.stack([function.evaluate(times) for function in self._functions])

    def tabulate_before(self, grid: Tensor) -> Tensor:
        """Returns the table of H0 just before each grid point."""
        return torch.stack([function.evaluate_before(grid) for function in self._functions])

    def select_rows(self, table: Tensor, rows: slice | Tensor) -> Tensor:
        """Returns the table's row for each of `rows`, or its only row if there is one stratum."""
        return table if self._stratum_index is None else table[self._stratum_index[rows]]

    def select_entries(self, table: Tensor, rows: Tensor) -> Tensor:
        """As `select_rows`, for a 2-D `rows` that has a different row in each column."""
        return table if self._stratum_index is None else table.gather(0, self._stratum_index[rows])

    @functools.cached_property
    def merged_steps(self) -> MergedSteps:
        times = torch.cat([function.time for function in self._functions]).unique()
        keys = [
            pad(torch.searchsorted(times, function.time.contiguous(), right=True), (1, 0))
            + index * (len(times) + 1)
            for index, function in enumerate(self._functions)
        ]
        values = [function.scaled_hazard for function in self._functions]
        return MergedSteps(times, torch.cat(keys), torch.cat(values))

    def evaluate_matrix(self, times: Tensor, rows: slice | Tensor, right: bool = True) -> Tensor:
        """Returns H0 at 2-D `times`, or just before them if `right` is False.

        `rows` selects the row of each row of `times` or, as a 2-D tensor, of each of its entries.
        """
        if self._stratum_index is None:
            function = self._functions[0]
            return function.scaled_hazard.take(searchsorted_times(times, function.time, right))
        index = self._stratum_index[rows]
        return self.merged_steps.evaluate(
            times, index[:, None] if index.ndim == 1 else index, right
        )

    def evaluate_per_row(self, times: Tensor) -> Tensor:
        """Returns each row's H0 at its own time. `times` is (n,), or (1,) for a shared time."""
        if self._stratum_index is None:
            return self._functions[0].evaluate(times)
        order = self._stratum_index.argsort()
        by_stratum = times.expand_as(order)[order].split(to_list(self._stratum_index.bincount()))
        values = torch.cat(
            [function.evaluate(x) for function, x in zip(self._functions, by_stratum, strict=True)]
        )
        return torch.empty_like(values).index_copy(0, order, values)
