"""The time-dependent Brier score."""

from typing import Any

from torch import Tensor

from survext._common.torch_internals import eager_only
from survext._validation.case_weights import convert_weighted_outcomes
from survext.metrics._functional import inference
from survext.metrics._functional.brier_score import (
    BrierResult,
    compute_brier_integral,
    compute_brier_score,
)
from survext.metrics._metric import TimeDependentMetric, result_property


def _compute_sorted_residuals(result: BrierResult) -> Tensor:
    event_residuals, survivor_residuals = result.compute_residuals(slice(None))
    return (event_residuals + survivor_residuals).T[result.time_order]


class BrierScore(TimeDependentMetric[BrierResult]):
    """At each of K times, the mean squared error of predicted probabilities, under censoring.

    Args:
        checks: If False, an invalid value gives NaN, at only the times that it affects if it is in
            `estimate` or is a time outside follow-up. Otherwise it raises ValueError.

    Attributes:
        brier_score, cause: The values and the cause of the last call.
        new_time, weight_new_time: Its K times, and their censoring weights.
        order_time: The indices of its rows of non-zero `case_weight`, sorted by time.
        time, event, weight: (n,), in that order.
        estimate, residuals: (n, K), in that order. The score is the mean of the residuals,
            weighted by `case_weight`.

    Example:
        >>> import torch
        >>> event, time = torch.tensor([0, 0, 1, 0]), torch.tensor([1, 1, 2, 4])
        >>> BrierScore()(torch.full((4, 1), 0.5), event, time, new_time=3)
        tensor([0.2500])
    """

    brier_score = result_property(lambda result: result.value, cast=True)
    residuals = result_property(_compute_sorted_residuals, cast=True)

    def __init__(self, checks: bool | None = None) -> None:
        super().__init__(checks)

    @eager_only
    def __call__(
        self,
        estimate: Any,
        event: Any,
        time: Any,
        new_time: Any = None,
        weight: Any = None,
        weight_new_time: Any = None,
        instate: bool = True,
        cause: int | None = None,
        start: Any = None,
        case_weight: Any = None,
    ) -> Tensor:
        """Computes the Brier score. A row that is censored at t has survived t.

        Args:
            estimate: Survival probabilities. (n, K) at `new_time` or, without `new_time`, (n, n)
                with `estimate[j, i]` at the time of row i. With `cause`, risks instead: that
                cause's cumulative incidence, or the (n, K, C) incidences of all causes.
            event: (n,). 1 or True where the row ends in an event, 0 or False where it is censored.
                With `cause`, 0 where it is censored, and otherwise the cause of its event, 1 to C.
            time: (n,). The time of the event or censoring.
            new_time: (K,). Strictly increasing times. Defaults to the distinct values of `time`.
            weight: (n,). The censoring weight of each event. Defaults to
                `get_ipcw(event > 0, time)`.
            weight_new_time: (K,). The censoring weights at `new_time`, none of which may be 0.
                Required if both `weight` and `new_time` are given.
            instate: Whether to store this call, with a copy of `estimate`, for the attributes and
                the other methods.
            cause: For competing risks, the cause to score. The observed outcome at t is then 1
                after an event of that cause, and 0 for a survivor or after any other event.
            start: (n,). The time of delayed entry: a row is at risk in (start, time], and is a
                control only after `start`. Entry must be independent of the event time and of
                `estimate`, or the score is biased. If age is the time scale it rarely is: omit
                `start`, and score predictions from entry against `time - start`. With `start`, the
                default weights are those of `get_ipcw` with `start`.
            case_weight: (n,). Sampling weights, whose scale has no effect. Intervals and tests
                treat each row as one subject. A row of weight 0 is ignored.

        Returns:
            (K,), differentiable in `estimate`: float64 if `estimate` is, and otherwise float32.

        Example:
            >>> import torch
            >>> BrierScore()(torch.zeros(4, 2), [1, 0, 0, 0], [2, 5, 5, 5], new_time=[1, 5])
            tensor([1.0000, 0.7500])
            >>> BrierScore()(torch.zeros(4, 2), [1, 2, 0, 0], [2, 3, 5, 5], [1, 5], cause=1)
            tensor([0.0000, 0.2500])
        """
        return self._evaluate(
            compute_brier_score,
            instate,
            estimate,
            convert_weighted_outcomes(event, time, start, case_weight),
            new_time=new_time,
            weight=weight,
            weight_new_time=weight_new_time,
            cause=cause,
        )

    def integral(self) -> Tensor:
        """Computes the integrated Brier score of the last call.

        Returns:
            A scalar: the mean from the first to the last of `new_time`, by the trapezoid rule.

        Example:
            >>> import torch
            >>> event, time = torch.arange(20) % 4 > 0, torch.arange(20)
            >>> survival = torch.sigmoid(time[:, None] - torch.tensor([7, 14]))
            >>> brier = BrierScore()
            >>> values = brier(survival, event, time, [8, 12])
            >>> brier.integral()
            tensor(0.0625)
        """
        result = self._get_result()
        return result.to_output_tensor(compute_brier_integral(result))

    def confidence_interval(
        self,
        method: str = "parametric",
        alpha: float = 0.05,
        alternative: str = "two_sided",
        n_bootstraps: int = 999,
        progress: bool = False,
    ) -> Tensor:
        """Computes a pointwise confidence interval for each of the last call's values.

        Args:
            method: "parametric" (normal, from the influence function) or "bootstrap" (percentiles).
            alpha: The confidence level is 1 - `alpha`.
            alternative: "two_sided", "less" (lower limit 0) or "greater" (upper limit 1).
            n_bootstraps: The number of resamples for "bootstrap".
            progress: Whether "bootstrap" reports its progress on standard error.

        Returns:
            (2, K): the lower and the upper limits.

        Example:
            >>> import torch
            >>> event, time = torch.arange(20) % 4 > 0, torch.arange(20)
            >>> survival = torch.sigmoid(time[:, None] - torch.tensor([7, 14]))
            >>> brier = BrierScore()
            >>> values = brier(survival, event, time, [8, 12])
            >>> brier.confidence_interval()
            tensor([[0.0000, 0.0000],
                    [0.0523, 0.2099]])
        """
        result = self._get_result()
        resampling = inference.resolve_resampling(method, ("parametric",), n_bootstraps, progress)
        compute_limits = inference.select_limits_function(resampling)
        return inference.compute_confidence_interval(result, compute_limits, alpha, alternative)

    def p_value(
        self,
        method: str = "bootstrap",
        alternative: str = "two_sided",
        n_bootstraps: int = 999,
        null_value: float | None = None,
        progress: bool = False,
    ) -> Tensor:
        """Tests each of the last call's values.

        Args:
            method: "bootstrap" (a permutation test of no association between the estimate and the
                outcomes) or "parametric" (a normal test against `null_value`).
            alternative: "two_sided", "less" or "greater".
            n_bootstraps: The number of resamples for "bootstrap".
            null_value: The score under the null hypothesis. Required for "parametric".
            progress: Whether "bootstrap" reports its progress on standard error.

        Returns:
            (K,) p-values.

        Example:
            >>> import torch
            >>> event, time = torch.arange(20) % 4 > 0, torch.arange(20)
            >>> survival = torch.sigmoid(time[:, None] - torch.tensor([7, 14]))
            >>> brier = BrierScore()
            >>> values = brier(survival, event, time, [8, 12])
            >>> brier.p_value("parametric", "less", null_value=0.25) < 0.05
            tensor([True, True])
        """
        result = self._get_result()
        resampling = inference.resolve_resampling(method, ("parametric",), n_bootstraps, progress)
        if resampling is not None:
            return inference.compute_randomization_p_value(result, alternative, resampling)
        if null_value is None:
            raise ValueError('method="parametric" requires null_value; got None')
        return inference.compute_normal_p_value(result, null_value, alternative)

    def compare(
        self,
        other: "BrierScore",
        method: str = "parametric",
        n_bootstraps: int = 999,
        progress: bool = False,
    ) -> Tensor:
        """Tests whether this score is lower than that of another model on the same rows.

        Args:
            other: The other model's metric, called with the same outcomes, times and `cause`.
            method: "parametric" (a paired t test) or "bootstrap" (the same resamples for both).
            n_bootstraps: The number of resamples for "bootstrap".
            progress: Whether "bootstrap" reports its progress on standard error.

        Returns:
            (K,) one-sided p-values.

        Example:
            >>> import torch
            >>> event, time = torch.arange(20) % 4 > 0, torch.arange(20)
            >>> survival = torch.sigmoid(time[:, None] - torch.tensor([7, 14]))
            >>> brier = BrierScore()
            >>> values = brier(survival, event, time, [8, 12])
            >>> other = BrierScore()
            >>> other_values = other(1 - survival, event, time, [8, 12])
            >>> brier.compare(other) < 0.05
            tensor([True, True])
        """
        resampling = inference.resolve_resampling(method, ("parametric",), n_bootstraps, progress)
        return self._compare(other, higher_is_better=False, resampling=resampling)
