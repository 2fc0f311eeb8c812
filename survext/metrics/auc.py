"""The time-dependent area under the ROC curve."""

from typing import Any

from torch import Tensor

from survext._common.torch_internals import eager_only
from survext._validation.case_weights import convert_weighted_outcomes
from survext.metrics._functional import inference
from survext.metrics._functional.auc import (
    AucResult,
    compute_auc,
    compute_auc_integral,
    get_group_masks,
)
from survext.metrics._metric import TimeDependentMetric, result_property


class Auc(TimeDependentMetric[AucResult]):
    """At each of K times, the probability that a case has a higher risk than a control.

    Args:
        tied_tol: Sorted risks are tied when each adjacent difference is at most this. A tied pair
            counts one half.
        checks: If False, an invalid value gives NaN, at only the times that it affects if it is in
            `estimate` or is a time outside follow-up. Otherwise it raises ValueError.

    Attributes:
        auc, auc_type, cause: The values, the type and the cause of the last call.
        new_time, weight_new_time: Its K times, and their censoring weights.
        order_time: The indices of its rows of non-zero `case_weight`, sorted by time.
        time, event, weight: (n,), in that order.
        estimate, is_case, is_control: (n, K), in that order.

    Example:
        >>> import torch
        >>> Auc()(torch.tensor([3.0, 1, 2, 0]), torch.tensor([1, 1, 1, 0]), torch.arange(4))
        tensor([1.0000, 0.7500, 1.0000])
    """

    auc = result_property(lambda result: result.value, cast=True)
    auc_type = result_property(lambda result: result.plan.auc_type)
    is_case = result_property(lambda result: get_group_masks(result.plan, result.time_order)[0])
    is_control = result_property(lambda result: get_group_masks(result.plan, result.time_order)[1])

    def __init__(self, tied_tol: float = 0.0, checks: bool | None = None) -> None:
        super().__init__(checks)
        self.tied_tol = tied_tol

    @eager_only
    def __call__(
        self,
        estimate: Any,
        event: Any,
        time: Any,
        auc_type: str = "cumulative",
        weight: Any = None,
        new_time: Any = None,
        weight_new_time: Any = None,
        instate: bool = True,
        cause: int | None = None,
        start: Any = None,
        case_weight: Any = None,
    ) -> Tensor:
        """Computes the AUC. The controls at t are the rows that end after t or are censored at t.

        Args:
            estimate: Risks; higher means an earlier event. (n,) or (n, 1); (n, K) at `new_time`;
                or, without `new_time`, (n, n) with `estimate[j, i]` at the time of row i. With
                `cause`, it may also be the (n, K, C) cumulative incidences of all causes.
            event: (n,). 1 or True where the row ends in an event, 0 or False where it is censored.
                With `cause`, 0 where it is censored, and otherwise the cause of its event, 1 to C.
            time: (n,). The time of the event or censoring.
            auc_type: The cases at t are the events with `time <= t` ("cumulative") or `time == t`
                ("incident").
            weight: (n,). The censoring weight of each event. Defaults to
                `get_ipcw(event > 0, time)`.
            new_time: (K,). Strictly increasing times, from `time.min()` on, that each have a
                control. Defaults to the distinct times of the cases that have one.
            weight_new_time: (K,). The censoring weights at `new_time`, none of which may be 0.
                Required if both `weight` and `new_time` are given.
            instate: Whether to store this call, with a copy of `estimate`, for the attributes and
                the other methods.
            cause: For competing risks, the cause whose events are the cases. The events of other
                causes with `time <= t` are then controls too.
            start: (n,). The time of delayed entry: a row is at risk in (start, time], and is a
                control only after `start`. Entry must be independent of the event time and of
                `estimate`, or the score is biased. If age is the time scale it rarely is: omit
                `start`, and score predictions from entry against `time - start`. With `start`, the
                default weights are those of `get_ipcw` with `start`.
            case_weight: (n,). Sampling weights, whose scale has no effect. Intervals and tests
                treat each row as one subject. A row of weight 0 is ignored.

        Returns:
            (K,), NaN at a time without cases. It is float64 if `new_time` is a float64 tensor, or
            if it is not a tensor and `time` is float64. Otherwise it is float32.

        Example:
            >>> Auc()([4, 1, 2, 3], [1, 1, 0, 0], [2, 5, 5, 5], new_time=[2, 5])
            tensor([1.0000, 0.5000])
            >>> Auc()([3, 4, 2, 1], [1, 2, 0, 0], [2, 3, 5, 5], new_time=5, cause=1)
            tensor([0.6667])
        """
        return self._evaluate(
            compute_auc,
            instate,
            estimate,
            convert_weighted_outcomes(event, time, start, case_weight),
            auc_type=auc_type,
            new_time=new_time,
            weight=weight,
            weight_new_time=weight_new_time,
            cause=cause,
            tied_tol=self.tied_tol,
        )

    def integral(self, tmax: Any = None) -> Tensor:
        """Computes a weighted mean of the last call's values, omitting times without cases.

        With S the Kaplan-Meier estimate and f its decrease since the previous time, the weights are
        proportional to f for the cumulative AUC, and to f S for the incident AUC. With `cause`, S
        is 1 minus the Aalen-Johansen estimate of that cause's cumulative incidence.

        Args:
            tmax: Only times up to and including this count. By default all times count, except the
                last one of the incident AUC.

        Returns:
            A scalar.

        Example:
            >>> import torch
            >>> event, time = torch.arange(20) % 4 > 0, torch.arange(20)
            >>> risk, auc = torch.arange(20) % 3 * 6 - time, Auc()
            >>> values = auc(risk, event, time, new_time=[8, 12])
            >>> auc.integral()
            tensor(0.8738)
        """
        result = self._get_result()
        return result.to_output_tensor(compute_auc_integral(result, tmax))

    def confidence_interval(
        self,
        method: str = "blanche",
        alpha: float = 0.05,
        alternative: str = "two_sided",
        n_bootstraps: int = 999,
        progress: bool = False,
    ) -> Tensor:
        """Computes a pointwise confidence interval for each of the last call's values.

        Args:
            method: "blanche" (normal, from the influence function) or "bootstrap" (percentiles).
            alpha: The confidence level is 1 - `alpha`.
            alternative: "two_sided", "less" (lower limit 0) or "greater" (upper limit 1).
            n_bootstraps: The number of resamples for "bootstrap".
            progress: Whether "bootstrap" reports its progress on standard error.

        Returns:
            (2, K): the lower and the upper limits. (2,) if K is 1.

        Example:
            >>> import torch
            >>> event, time = torch.arange(20) % 4 > 0, torch.arange(20)
            >>> risk, auc = torch.arange(20) % 3 * 6 - time, Auc()
            >>> values = auc(risk, event, time, new_time=[8, 12])
            >>> auc.confidence_interval()
            tensor([[0.6319, 0.7044],
                    [1.0000, 1.0000]])
        """
        result = self._get_result()
        resampling = inference.resolve_resampling(method, ("blanche",), n_bootstraps, progress)
        compute_limits = inference.select_limits_function(resampling)
        limits = inference.compute_confidence_interval(result, compute_limits, alpha, alternative)
        return limits.squeeze(1)

    def p_value(
        self,
        method: str = "blanche",
        alternative: str = "two_sided",
        n_bootstraps: int = 999,
        progress: bool = False,
    ) -> Tensor:
        """Tests each of the last call's values against 0.5.

        Args:
            method: "blanche" (a normal test) or "bootstrap" (a permutation test).
            alternative: "two_sided", "less" or "greater".
            n_bootstraps: The number of resamples for "bootstrap".
            progress: Whether "bootstrap" reports its progress on standard error.

        Returns:
            (K,) p-values.

        Example:
            >>> import torch
            >>> event, time = torch.arange(20) % 4 > 0, torch.arange(20)
            >>> risk, auc = torch.arange(20) % 3 * 6 - time, Auc()
            >>> values = auc(risk, event, time, new_time=[8, 12])
            >>> auc.p_value() < 0.05
            tensor([True, True])
        """
        result = self._get_result()
        resampling = inference.resolve_resampling(method, ("blanche",), n_bootstraps, progress)
        if resampling is None:
            return inference.compute_normal_p_value(result, 0.5, alternative)
        return inference.compute_randomization_p_value(result, alternative, resampling)

    def compare(
        self,
        other: "Auc",
        method: str = "blanche",
        n_bootstraps: int = 999,
        progress: bool = False,
    ) -> Tensor:
        """Tests whether this AUC is higher than that of another model on the same rows.

        Args:
            other: The other model's metric, called with the same outcomes, times, `auc_type` and
                `cause`.
            method: "blanche" (a paired t test) or "bootstrap" (the same resamples for both).
            n_bootstraps: The number of resamples for "bootstrap".
            progress: Whether "bootstrap" reports its progress on standard error.

        Returns:
            (K,) one-sided p-values.

        Example:
            >>> import torch
            >>> event, time = torch.arange(20) % 4 > 0, torch.arange(20)
            >>> risk, auc = torch.arange(20) % 3 * 6 - time, Auc()
            >>> values = auc(risk, event, time, new_time=[8, 12])
            >>> other = Auc()
            >>> other_values = other(-risk, event, time, new_time=[8, 12])
            >>> auc.compare(other) < 0.05
            tensor([True, True])
        """
        resampling = inference.resolve_resampling(method, ("blanche",), n_bootstraps, progress)
        return self._compare(other, higher_is_better=True, resampling=resampling)
