"""The torchmetrics classes. Each passes its accumulated rows to the metric of the same name."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from survext._common.extras import import_optional
from survext._common.torch_internals import eager_only
from survext._validation.arguments import validate_choice
from survext._validation.columns import convert_column, convert_outcomes
from survext._validation.policy import should_raise_on_invalid
from survext._validation.violations import (
    InvalidValueError,
    Violation,
    find_grid_violations,
    find_nan,
    raise_if_invalid,
)
from survext.metrics import auc, brier_score, cindex
from survext.metrics._functional.arguments import convert_weights, validate_tied_tol
from survext.metrics._metric import Metric
from survext.metrics.torchmetrics._accumulator import RowAccumulator
from survext.stats._life_table import compute_row_ipcw

_COMMON_COLUMNS = (
    "estimate",
    "event",
    "time",
    "survival",
    "start",
    "weight",
    "case_weight",
    "row_id",
)


class _UndefinedAsNan(Metric[Any]):
    """Gives NaN where valid rows do not define the value, and still raises for an invalid label."""

    def _evaluate(self, compute: Callable[..., Any], *args: Any, **kwargs: Any) -> Tensor:
        def compute_or_nan(*args: Any, raise_on_invalid: bool, **kwargs: Any) -> Any:
            return compute(*args, raise_on_invalid=False, **kwargs)

        return super()._evaluate(compute_or_nan, *args, **kwargs)


class _ConcordanceEvaluator(_UndefinedAsNan, cindex.ConcordanceIndex):
    pass


class _AucEvaluator(_UndefinedAsNan, auc.Auc):
    pass


class _BrierEvaluator(_UndefinedAsNan, brier_score.BrierScore):
    pass


def _convert_grid(name: str, values: Any) -> Tensor:
    """Returns a copy on the CPU. It is no buffer, so casting the model does not round it."""
    grid = convert_column(name, values, torch.device("cpu")).clone()
    raise_if_invalid(find_grid_violations(grid, name=name))
    return grid


class _SurvivalMetric(RowAccumulator):
    plot_lower_bound = 0.0
    plot_upper_bound = 1.0

    def __init__(
        self, column_names: tuple[str, ...], cause: int | None, checks: bool | None, **kwargs: Any
    ) -> None:
        super().__init__(column_names, **kwargs)
        should_raise_on_invalid(checks, on_cpu=True)  # Validates the type of `checks`.
        self.cause, self.checks = cause, checks

    def _score_rows(self, estimate: Tensor, columns: dict[str, Tensor]) -> Tensor:
        """`columns` has the other arguments of the metric's call, by name."""
        raise NotImplementedError

    def _get_value_shape(self) -> tuple[int, ...]:
        return ()

    def _select_estimate(self, estimate: Tensor | None, survival: Tensor | None) -> Tensor:
        """Returns risks. Unlike 1 - survival, the negation rounds no two values to one."""
        if estimate is not None:
            return estimate
        assert survival is not None
        return -survival

    def _find_invalid_estimate(self, estimate: Tensor) -> Violation:
        return find_nan("estimate", estimate)

    def _make_nan_value(self) -> Tensor:
        return torch.full(self._get_value_shape(), torch.nan, device=self.device)

    @eager_only
    def compute(self) -> Tensor:
        """Scores the rows of all ranks since the last `reset`.

        Returns:
            The value, or NaN where the rows do not define it: without rows or comparable pairs, at
            a time outside follow-up, and for the AUC at a time without cases.
        """
        columns = self._concatenate_rows()
        if not columns:
            return self._make_nan_value()
        if self.cause is not None and "estimate" not in columns:
            raise ValueError(
                f"with cause={self.cause}, update requires estimate, the risk of that cause; "
                "got only survival"
            )
        estimate = self._select_estimate(
            columns.pop("estimate", None), columns.pop("survival", None)
        )
        try:
            value = self._score_rows(estimate, columns)
            if self.checks is not False and value.isnan().any():
                raise_if_invalid([self._find_invalid_estimate(estimate.flatten(1))])
        except InvalidValueError:
            if self.checks is not False:
                raise
            return self._make_nan_value()
        return value

    def plot(self, val: Any = None, ax: Any = None) -> Any:
        """Plots values with torchmetrics.

        Args:
            val: A result of `compute`, or a list of them. Defaults to `compute()`.
            ax: The matplotlib axes. Defaults to those of a new figure.

        Returns:
            The figure and the axes.
        """
        import_optional("matplotlib")  # The error of torchmetrics would not name the extra.
        return self._plot(val, ax)


class ConcordanceIndex(_SurvivalMetric):
    """`survext.ConcordanceIndex` of the rows of many batches and ranks.

    Args:
        tmax: Only events with `time < tmax` count.
        eval_time: (K,) times of the columns of an (n, K) `estimate` or `survival`.
        cause: For competing risks, the cause to score.
        ipcw: Whether to compute Uno's C, with censoring weights estimated from all rows, in each
            stratum. It cannot be combined with `weight`, `start` or several outcomes.
        tied_tol: Risks that differ by at most this are tied.
        checks: If False, an invalid value gives NaN. Otherwise `compute` raises ValueError.
        kwargs: Options of `torchmetrics.Metric`.

    Example:
        >>> metric = ConcordanceIndex()
        >>> metric.update([3.0, 1.0], event=[1, 1], time=[0, 1])
        >>> metric.update([2.0, 0.0], event=[1, 0], time=[2, 3])
        >>> metric.compute()
        tensor(0.8333)
    """

    higher_is_better = True

    def __init__(
        self,
        tmax: Any = None,
        eval_time: Any = None,
        cause: int | None = None,
        ipcw: bool = False,
        tied_tol: float = 0.0,
        checks: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__((*_COMMON_COLUMNS, "strata"), cause, checks, **kwargs)
        self.eval_time = None if eval_time is None else _convert_grid("eval_time", eval_time)
        self.tmax, self.ipcw, self.tied_tol = tmax, ipcw, validate_tied_tol(tied_tol)

    @eager_only
    def update(
        self,
        estimate: Any = None,
        event: Any = None,
        time: Any = None,
        *,
        survival: Any = None,
        start: Any = None,
        strata: Any = None,
        weight: Any = None,
        case_weight: Any = None,
        row_id: Any = None,
    ) -> None:
        """Stores a copy of a batch.

        Args:
            estimate: Risks; higher means an earlier event. (n,) or (n, 1); (n, K) at `eval_time`;
                or (n, T) for an `event` of T outcomes.
            event: (n,). 1 or True for an event, or with `cause` the cause, and 0 if censored.
            time: (n,). The time of the event or censoring.
            survival: Survival probabilities, which are scored if `estimate` is None.
            start: (n,). The row is at risk in (start, time].
            strata: (n,) numbers or strings. Only rows of the same stratum are compared.
            weight: (n,). Censoring weights from other data.
            case_weight: (n,). Case weights.
            row_id: (n,) numbers or strings that identify the rows in the data set. A repeated row,
                with which `DistributedSampler` pads the ranks to one length, then counts once.
        """
        self._append_rows(
            estimate=estimate,
            event=event,
            time=time,
            survival=survival,
            start=start,
            strata=strata,
            weight=weight,
            case_weight=case_weight,
            row_id=row_id,
        )

    def _estimate_censoring_weights(self, columns: dict[str, Tensor]) -> Tensor:
        event, time, case_weight = columns["event"], columns["time"], columns.get("case_weight")
        if event.ndim > 1 or "weight" in columns or "start" in columns:
            raise ValueError("ipcw=True cannot be combined with weight, start or a 2-D event")
        if case_weight is not None:
            case_weight = convert_weights("case_weight", case_weight, len(time), time.device)
        outcomes = convert_outcomes(event > 0, time, strata=columns.get("strata"))
        return compute_row_ipcw(outcomes._replace(weight=case_weight))

    def _score_rows(self, estimate: Tensor, columns: dict[str, Tensor]) -> Tensor:
        if self.eval_time is None and columns["event"].ndim == 1 and estimate.shape[1] > 1:
            raise ValueError(
                f"estimate or survival has {estimate.shape[1]} columns, so ConcordanceIndex "
                "requires their times as eval_time"
            )
        if self.ipcw:
            columns["weight"] = self._estimate_censoring_weights(columns)
        metric = _ConcordanceEvaluator(self.tied_tol, self.checks)
        arguments: dict[str, Any] = {**columns, "tmax": self.tmax, "cause": self.cause}
        if self.eval_time is not None:
            arguments["eval_time"] = self.eval_time
        return metric(estimate, **arguments, instate=False)


class _TimeDependentMetric(_SurvivalMetric):
    def __init__(
        self,
        new_time: Any,
        cause: int | None,
        integrate: bool,
        weight_new_time: Any,
        checks: bool | None,
        **kwargs: Any,
    ) -> None:
        super().__init__(_COMMON_COLUMNS, cause, checks, **kwargs)
        if new_time is None:
            raise TypeError(f"{type(self).__name__} requires new_time; got None")
        self.new_time = _convert_grid("new_time", new_time)
        self.integrate, self.weight_new_time = integrate, weight_new_time

    @eager_only
    def update(
        self,
        estimate: Any = None,
        event: Any = None,
        time: Any = None,
        *,
        survival: Any = None,
        start: Any = None,
        weight: Any = None,
        case_weight: Any = None,
        row_id: Any = None,
    ) -> None:
        """Stores a copy of a batch.

        Args:
            estimate: For `Auc`, risks: (n,), (n, 1), or (n, K) at `new_time`. For `BrierScore`,
                (n, K) survival probabilities. With `cause`, for both, the risks of that cause or
                the (n, K, C) cumulative incidences.
            event: (n,). 1 or True for an event, or with `cause` the cause, and 0 if censored.
            time: (n,). The time of the event or censoring.
            survival: (n, K) survival probabilities at `new_time`. `Auc` scores them if `estimate`
                is None, and `BrierScore` unless it has a `cause`.
            start: (n,). The row is at risk in (start, time].
            weight: (n,). Censoring weights from other data, to go with `weight_new_time`. By
                default they are estimated from all rows.
            case_weight: (n,). Case weights.
            row_id: (n,) numbers or strings that identify the rows in the data set. A repeated row,
                with which `DistributedSampler` pads the ranks to one length, then counts once.
        """
        self._append_rows(
            estimate=estimate,
            event=event,
            time=time,
            survival=survival,
            start=start,
            weight=weight,
            case_weight=case_weight,
            row_id=row_id,
        )

    def _get_value_shape(self) -> tuple[int, ...]:
        return () if self.integrate else self.new_time.shape

    def _call_metric(self, metric: Any, estimate: Tensor, **arguments: Any) -> Tensor:
        values: Tensor = metric(
            estimate,
            new_time=self.new_time,
            weight_new_time=self.weight_new_time,
            cause=self.cause,
            instate=self.integrate,
            **arguments,
        )
        if not self.integrate:
            return values
        return values[0] if values.isnan().all() else metric.integral()


class Auc(_TimeDependentMetric):
    """`survext.Auc` of the rows of many batches and ranks.

    Args:
        new_time: (K,) strictly increasing times, or one time.
        auc_type: "cumulative" or "incident".
        cause: For competing risks, the cause to score.
        integrate: Whether `compute` returns the scalar of `Auc.integral`. Otherwise it returns
            (K,), or a scalar for one time.
        weight_new_time: (K,). The censoring weights at `new_time`, if `update` gets `weight`.
        tied_tol: Sorted risks are tied when each adjacent difference is at most this.
        checks: If False, an invalid value gives NaN. Otherwise `compute` raises ValueError.
        kwargs: Options of `torchmetrics.Metric`.

    Example:
        >>> metric = Auc(new_time=[1, 2])
        >>> metric.update([3.0, 1.0], event=[1, 1], time=[0, 1])
        >>> metric.update([2.0, 0.0], event=[1, 0], time=[2, 3])
        >>> metric.compute()
        tensor([0.7500, 1.0000])
    """

    higher_is_better = True

    def __init__(
        self,
        new_time: Any,
        auc_type: str = "cumulative",
        cause: int | None = None,
        integrate: bool = False,
        weight_new_time: Any = None,
        tied_tol: float = 0.0,
        checks: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(new_time, cause, integrate, weight_new_time, checks, **kwargs)
        self.auc_type = validate_choice("auc_type", auc_type, ("cumulative", "incident"))
        self.tied_tol = validate_tied_tol(tied_tol)

    def _score_rows(self, estimate: Tensor, columns: dict[str, Tensor]) -> Tensor:
        metric = _AucEvaluator(self.tied_tol)
        return self._call_metric(metric, estimate, auc_type=self.auc_type, **columns)


class BrierScore(_TimeDependentMetric):
    """`survext.BrierScore` of the rows of many batches and ranks.

    Args:
        new_time: (K,) strictly increasing times, or one time.
        cause: For competing risks, the cause to score.
        integrate: Whether `compute` returns the scalar of `BrierScore.integral`. Otherwise it
            returns (K,), or a scalar for one time.
        weight_new_time: (K,). The censoring weights at `new_time`, if `update` gets `weight`.
        checks: If False, an invalid value gives NaN. Otherwise `compute` raises ValueError.
        kwargs: Options of `torchmetrics.Metric`.

    Example:
        >>> metric = BrierScore(new_time=3)
        >>> metric.update(torch.tensor([0.5, 0.5]), event=[0, 0], time=[1, 1])
        >>> metric.update(torch.tensor([0.5, 0.5]), event=[1, 0], time=[2, 4])
        >>> metric.compute()
        tensor(0.2500)
    """

    higher_is_better = False

    def __init__(
        self,
        new_time: Any,
        cause: int | None = None,
        integrate: bool = False,
        weight_new_time: Any = None,
        checks: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(new_time, cause, integrate, weight_new_time, checks, **kwargs)

    def _select_estimate(self, estimate: Tensor | None, survival: Tensor | None) -> Tensor:
        selected = estimate if survival is None or self.cause is not None else survival
        assert selected is not None
        return selected

    def _find_invalid_estimate(self, estimate: Tensor) -> Violation:
        is_valid = (estimate >= 0) & (estimate <= 1)
        return Violation(~is_valid, "estimate", estimate, "a probability, in [0, 1]")

    def _score_rows(self, estimate: Tensor, columns: dict[str, Tensor]) -> Tensor:
        metric = _BrierEvaluator()
        return self._call_metric(metric, estimate, **columns)
