"""The concordance index."""

from typing import Any

from torch import Tensor

from survext._common.torch_internals import eager_only
from survext._validation.columns import convert_outcomes
from survext.metrics._functional import inference
from survext.metrics._functional.cindex import (
    ConcordanceResult,
    compute_concordance,
    compute_conservative_limits,
    compute_event_pair_counts,
    fill_missing_weight,
)
from survext.metrics._functional.cindex_columns import compute_column_concordance
from survext.metrics._metric import Metric, result_property


def _get_weight(result: ConcordanceResult) -> Tensor:
    return fill_missing_weight(result.truncated_weight, result.pairs.outcomes.time)


def _get_estimate(result: ConcordanceResult) -> Tensor:
    column_count = len(result.estimate if result.eval_time is None else result.eval_time)
    return result.estimate.expand(-1, column_count)


class ConcordanceIndex(Metric[ConcordanceResult]):
    """The fraction of comparable pairs in which the row with the earlier event has the higher risk.

    Args:
        tied_tol: Risks that differ by at most this are tied. A tied pair counts one half.
        checks: If False, an invalid value or the absence of comparable pairs gives NaN. Otherwise
            it raises ValueError.

    Attributes:
        cindex: The value of the last call.
        event, time, tmax, cause, eval_time: Its arguments.
        estimate: Its risks, expanded to (n, n), or (n, K) with `eval_time`.
        weight, weight_squared: Its weights, which are 0 for rows with `time >= tmax`.
        concordant, discordant, tied_risk: The weight of each event's pairs, sorted by time.

    Example:
        >>> import torch
        >>> cindex = ConcordanceIndex()
        >>> cindex(torch.tensor([3.0, 1, 2, 0]), torch.tensor([1, 1, 1, 0]), torch.arange(4))
        tensor(0.8333)
    """

    cindex = result_property(lambda result: result.value[0], cast=True)
    event = result_property(lambda result: result.get_event())
    time = result_property(lambda result: result.pairs.outcomes.time)
    tmax = result_property(lambda result: None if result.tmax is None else result.tmax[0])
    estimate = result_property(_get_estimate)
    eval_time = result_property(lambda result: result.eval_time)
    weight = result_property(_get_weight, cast=True)
    weight_squared = result_property(lambda result: _get_weight(result).square(), cast=True)
    concordant = result_property(lambda result: compute_event_pair_counts(result)[0], cast=True)
    tied_risk = result_property(lambda result: compute_event_pair_counts(result)[1], cast=True)
    discordant = result_property(lambda result: compute_event_pair_counts(result)[2], cast=True)

    def __init__(self, tied_tol: float = 0.0, checks: bool | None = None) -> None:
        super().__init__(checks)
        self.tied_tol = tied_tol

    @eager_only
    def __call__(
        self,
        estimate: Any,
        event: Any,
        time: Any,
        weight: Any = None,
        tmax: Any = None,
        instate: bool = True,
        start: Any = None,
        strata: Any = None,
        id: Any = None,
        case_weight: Any = None,
        cause: int | None = None,
        eval_time: Any = None,
    ) -> Tensor:
        """Computes Harrell's C or, with `weight`, Uno's C, as in R's `survival::concordance`.

        An event is comparable with each row that is at risk at its time and has no event then.
        With `eval_time`, their risks are compared at that time, which is Antolini's C.

        An `event` of shape (n, T) means T separate outcomes. `estimate` is then (n, T), and `time`,
        `start`, `weight` and `case_weight` are (n, T) or (n,). Such a call stores no result, so for
        an interval or a test, pass one column.

        Args:
            estimate: Risks; higher means an earlier event. (n,) or (n, 1), or (n, n) with
                `estimate[j, i]` the risk of row j at the time of row i. With `eval_time`, (n, K),
                such as `1 - survival`. With `cause`, a risk vector, the (n, 1, C) cumulative
                incidences at one time or, with `eval_time`, (n, K) or (n, K, C).
            event: (n,). 1 or True where the row ends in an event, 0 or False where it is censored.
                With `cause`, 0 where it is censored, and otherwise the cause of its event, 1 to C.
            time: (n,). The time of the event or censoring.
            weight: (n,). A pair is weighted by the square of its event's weight. For Uno's C, pass
                `get_ipcw(event, time)`. With `cause`, it defaults to `get_ipcw(event > 0, time)`,
                estimated in each stratum and under `case_weight`.
            tmax: Only events with `time < tmax` count.
            instate: Whether to store this call, with a copy of `estimate`, for the attributes and
                the other methods.
            start: (n,). The row is at risk in (start, time].
            strata: (n,). Only rows of the same stratum are compared.
            id: (n,). The subject of each row. Intervals and tests then treat subjects, not rows, as
                independent. The value does not depend on it.
            case_weight: (n,). A pair is also weighted by the product of its rows' case weights.
                They are sampling weights: intervals and tests do not treat a row as repeated.
            cause: For competing risks, the cause to score, by the index of Wolbers et al. Only its
                events count. Each also pairs with every earlier event of another cause, weighted
                by the product of their two weights. It cannot be combined with `start`.
            eval_time: (K,), strictly increasing: the times of the columns of `estimate`. An event's
                pairs read the column of the last time that is not after the event, or else
                column 0. The first columns of curves are skipped if all their risks are equal, as
                at time 0. It cannot be combined with an `event` of shape (n, T).

        Returns:
            A scalar, or for T outcomes (T,), with NaN for an outcome without comparable pairs.
            It is float64 if `time` is, and otherwise float32.

        Example:
            >>> from survext import get_ipcw
            >>> event, time = [1, 1, 0, 0], [2, 5, 5, 5]
            >>> ConcordanceIndex()([4, 1, 2, 3], event, time, get_ipcw(event, time))
            tensor(0.6000)
            >>> ConcordanceIndex()([4, 3, 2, 1], [2, 1, 0, 0], [2, 3, 5, 5], cause=1)
            tensor(0.6667)
            >>> risk = [[0.5, 0.6], [0.2, 0.9], [0.3, 0.4]]  # The curves cross.
            >>> ConcordanceIndex()(risk, [1, 1, 0], [1, 2, 3], eval_time=[1, 2])
            tensor(1.)
        """
        outcomes = convert_outcomes(
            event, time, start, strata, case_weight, allow_many=True, is_local=True
        )
        if outcomes.event.ndim == 2:
            if cause is not None:
                raise ValueError(
                    f"with cause={cause}, event must have shape (n,) and hold the cause codes; "
                    f"got shape {tuple(outcomes.event.shape)}"
                )
            if eval_time is not None:
                raise ValueError(
                    "eval_time must be None if event has shape (n, T) = "
                    f"{tuple(outcomes.event.shape)}: the columns of estimate are then outcomes. "
                    "For (n, K) risks at the times eval_time, pass an event of shape (n,)"
                )
            values = compute_column_concordance(
                estimate,
                outcomes,
                weight=weight,
                tmax=tmax,
                tied_tol=self.tied_tol,
                raise_on_invalid=self.checks is not False,
            )
            if instate:
                self._result = None
            return values
        return self._evaluate(
            compute_concordance,
            instate,
            estimate,
            outcomes,
            weight=weight,
            tmax=tmax,
            id=id,
            cause=cause,
            eval_time=eval_time,
            tied_tol=self.tied_tol,
        )[0]

    def confidence_interval(
        self,
        method: str = "noether",
        alpha: float = 0.05,
        alternative: str = "two_sided",
        n_bootstraps: int = 999,
        progress: bool = False,
    ) -> Tensor:
        """Computes a confidence interval for the last call's value.

        Args:
            method: "noether" (normal, with R's standard error), "conservative" (from an upper bound
                on the variance) or "bootstrap" (percentiles).
            alpha: The confidence level is 1 - `alpha`.
            alternative: "two_sided", "less" (lower limit 0) or "greater" (upper limit 1).
            n_bootstraps: The number of resamples for "bootstrap".
            progress: Whether "bootstrap" reports its progress on standard error.

        Returns:
            (2,): the lower and the upper limit.

        Example:
            >>> import torch
            >>> event, time = torch.arange(20) % 4 > 0, torch.arange(20)
            >>> risk, cindex = torch.arange(20) % 3 * 6 - time, ConcordanceIndex()
            >>> value = cindex(risk, event, time)
            >>> cindex.confidence_interval()
            tensor([0.6842, 0.8862])
        """
        result, methods = self._get_result(), ("noether", "conservative")
        resampling = inference.resolve_resampling(method, methods, n_bootstraps, progress)
        compute_limits = (
            compute_conservative_limits
            if method.lower() == "conservative"
            else inference.select_limits_function(resampling)
        )
        limits = inference.compute_confidence_interval(result, compute_limits, alpha, alternative)
        return limits[:, 0]

    def p_value(
        self,
        method: str = "noether",
        alternative: str = "two_sided",
        n_bootstraps: int = 999,
        progress: bool = False,
    ) -> Tensor:
        """Tests the last call's value against 0.5.

        Args:
            method: "noether" (a normal test) or "bootstrap" (a randomization test). The latter
                permutes the estimates within strata or, with `id`, flips the signs of the subjects'
                influences.
            alternative: "two_sided", "less" or "greater".
            n_bootstraps: The number of resamples for "bootstrap".
            progress: Whether "bootstrap" reports its progress on standard error.

        Returns:
            The p-value, a scalar.

        Example:
            >>> import torch
            >>> event, time = torch.arange(20) % 4 > 0, torch.arange(20)
            >>> risk, cindex = torch.arange(20) % 3 * 6 - time, ConcordanceIndex()
            >>> value = cindex(risk, event, time)
            >>> cindex.p_value() < 0.05
            tensor(True)
        """
        result = self._get_result()
        resampling = inference.resolve_resampling(method, ("noether",), n_bootstraps, progress)
        if resampling is None:
            return inference.compute_normal_p_value(result, 0.5, alternative)[0]
        return inference.compute_randomization_p_value(result, alternative, resampling)[0]

    def compare(
        self,
        other: "ConcordanceIndex",
        method: str = "noether",
        n_bootstraps: int = 999,
        progress: bool = False,
    ) -> Tensor:
        """Tests whether this index is higher than that of another model on the same rows.

        Args:
            other: The other model's metric, called with the same outcomes, `tmax`, `id` and
                `cause`.
            method: "noether" (a paired t test) or "bootstrap" (the same resamples for both).
            n_bootstraps: The number of resamples for "bootstrap".
            progress: Whether "bootstrap" reports its progress on standard error.

        Returns:
            The one-sided p-value, a scalar.

        Example:
            >>> import torch
            >>> event, time = torch.arange(20) % 4 > 0, torch.arange(20)
            >>> risk, cindex = torch.arange(20) % 3 * 6 - time, ConcordanceIndex()
            >>> value = cindex(risk, event, time)
            >>> other = ConcordanceIndex()
            >>> other_value = other(-risk, event, time)
            >>> cindex.compare(other) < 0.05
            tensor(True)
        """
        resampling = inference.resolve_resampling(method, ("noether",), n_bootstraps, progress)
        return self._compare(other, higher_is_better=True, resampling=resampling)[0]
