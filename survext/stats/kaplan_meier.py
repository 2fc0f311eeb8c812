"""The Kaplan-Meier estimate of survival, or of the censoring distribution."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from survext._common.conversion import to_numpy
from survext._common.cumulative_product import multiply_cumulatively_
from survext._common.dtypes import get_result_dtype
from survext._common.extras import import_optional
from survext._common.outcomes import Outcomes, get_unmasked_rows
from survext._common.step_curves import find_step_quantile, integrate_step_curves
from survext._common.torch_internals import eager_only
from survext._validation.columns import convert_outcomes
from survext._validation.outcomes import check_outcome_values
from survext._validation.policy import should_raise_on_invalid
from survext._validation.summaries import validate_probability, validate_tau
from survext._validation.violations import InvalidValueError
from survext.ops.time_ranks import compute_time_ranks
from survext.stats._kaplan_meier_counts import (
    Uncertainty,
    compute_row_uncertainty,
    compute_uncertainty,
    count_rows_at_risk,
)
from survext.stats._life_table import build_life_table, compute_kaplan_meier, evaluate_curve
from survext.stats._probability_intervals import (
    compute_normal_margins,
    compute_probability_interval,
)


def _estimate_from_counts(outcomes: Outcomes) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the distinct times, the estimate at each, and the counts that the sort provides.

    It ignores `start` and `weight`. On a thousand rows, its time is that of its tensor calls.
    """
    time = outcomes.time
    _, first_row, counts = compute_time_ranks(outcomes.event, time, None, True, include_counts=True)
    rank_count, capacity = first_row.shape[0], counts.shape[1]
    offset = counts.storage_offset()
    before = counts.as_strided((rank_count,), (1,), offset)
    after = counts.as_strided((rank_count,), (1,), offset + capacity)
    if capacity > max(2 * rank_count, 2**16):  # Releases the unused capacity.
        counts = counts[:, :rank_count].clone()
    return time.index_select(0, first_row), multiply_cumulatively_(torch.div(after, before)), counts


def _copy_unmasked_rows(outcomes: Outcomes) -> Outcomes:
    if outcomes.weight is not None:
        check_outcome_values(outcomes)
        unmasked_rows = get_unmasked_rows(outcomes)
        if not unmasked_rows.all():
            return outcomes.map(lambda column: column[unmasked_rows])
    return outcomes.map(Tensor.clone)


class KaplanMeierEstimator:
    """The product-limit estimator, as in R's `survival::survfit`.

    Unless a method says otherwise, its results are float64 if `time` is, and otherwise float32.

    Args:
        device: The device that computes and stores the estimate. Defaults to that of `time`.

    Attributes:
        time: The distinct times, in ascending order.
        km_est: The estimate at each of them.
        event: The `event` argument of the last call.

    Example:
        >>> km = KaplanMeierEstimator()
        >>> km(torch.tensor([1, 0, 1]), torch.tensor([1, 2, 3]))
        >>> km.km_est
        tensor([0.6667, 0.6667, 0.0000])
    """

    # With `device`, these attributes are the pickle format.
    time: Tensor
    km_est: Tensor
    event: Tensor
    # A call stores one of the next two, from which the standard errors are computed on first use.
    # Pickles from before version 0.3.0 have neither.
    _counts: Tensor | None = (
        None  # (2, >= R): the rows at risk before and after each time's events.
    )
    _rows: tuple[Tensor | None, ...] | None = None  # A copy of the fields of `Outcomes`.
    _censoring_dist: bool = False
    _robust: bool | None = None
    _uncertainty: Uncertainty | None = None  # A cache, which is not pickled.

    def __init__(self, device: torch.device | str | None = None) -> None:
        self.device = device

    def __getstate__(self) -> dict[str, Any]:
        state = {**vars(self), "_uncertainty": None}
        if self._counts is not None:  # Its other columns are uninitialized memory.
            state["_counts"] = self._counts[:, : len(self.time)].clone()
        return state

    @eager_only
    def __call__(
        self,
        event: Any,
        time: Any,
        censoring_dist: bool = False,
        checks: bool | None = None,
        start: Any = None,
        weight: Any = None,
        robust: bool | None = None,
    ) -> None:
        """Computes the estimate and stores it in the attributes.

        Args:
            event: (n,). 1 or True where the row ends in an event, 0 or False where it is censored.
            time: (n,). The time of the event or censoring.
            censoring_dist: If True, estimates G(t), the probability of not being censored up to and
                including t. Events precede censorings at the same time.
            checks: If False, an invalid value gives a NaN estimate. Otherwise it raises ValueError.
            start: (n,). The row is at risk in (start, time].
            weight: (n,). Case weights. A row of weight 0 is ignored.
            robust: Selects the standard errors. False gives Greenwood's, for weights that count
                repeated rows. True gives the infinitesimal jackknife's, for sampling weights. As
                in R, the default is True if a weight is not a whole number.

        Example:
            >>> km = KaplanMeierEstimator()
            >>> km([1, 0, 1], [1, 2, 3], weight=[1, 1, 2])
            >>> km.km_est
            tensor([0.7500, 0.7500, 0.0000])
        """
        raise_on_invalid = should_raise_on_invalid(checks, on_cpu=True)
        outcomes = convert_outcomes(event, time, start=start, weight=weight)
        outcomes = outcomes.to(torch.device(self.device) if self.device else outcomes.time.device)
        counts, rows = None, None
        try:
            if start is None and weight is None and not (censoring_dist or robust):
                distinct_time, estimate, counts = _estimate_from_counts(outcomes)
            else:
                rows = _copy_unmasked_rows(outcomes)
                table = build_life_table(rows, per_row=weight is not None)
                distinct_time = table.distinct_time
                estimate = compute_kaplan_meier(table, rows.weight, censoring_dist)
        except InvalidValueError:
            if raise_on_invalid:
                raise
            distinct_time = outcomes.time.new_zeros(1)
            estimate = torch.full_like(distinct_time, torch.nan, dtype=torch.float32)
            counts, rows = estimate.double().expand(2, 1), None
        self.event, self.time = outcomes.event, distinct_time
        self.km_est = estimate.to(get_result_dtype(distinct_time))
        self._counts, self._rows = counts, None if rows is None else tuple(rows)
        self._censoring_dist, self._robust, self._uncertainty = censoring_dist, robust, None

    def predict(self, new_time: Any) -> Tensor:
        """Evaluates the estimate, a right-continuous step function.

        Args:
            new_time: Times, of any shape.

        Returns:
            The estimate, with the shape of `new_time`. It is 1 before the first time and constant
            after the last.

        Example:
            >>> km = KaplanMeierEstimator()
            >>> km([1, 0, 1], [1, 2, 3])
            >>> km.predict([0.5, 2.5])
            tensor([1.0000, 0.6667])
        """
        return evaluate_curve(self._get_curve(), self.time, new_time)

    def standard_error(self, new_time: Any) -> Tensor:
        """The standard errors of `predict`: Greenwood's, or the robust ones.

        Args:
            new_time: Times, of any shape.

        Returns:
            The shape of `new_time`. As in R, Greenwood's is NaN where the estimate is 0.

        Example:
            >>> km = KaplanMeierEstimator()
            >>> km([1, 0, 1, 0], [1, 2, 3, 4])
            >>> km.standard_error([0, 1, 3])
            tensor([0.0000, 0.2165, 0.2864])
        """
        curve = pad(self._get_uncertainty().standard_error, (1, 0))
        return evaluate_curve(curve, self.time, new_time).to(self.km_est.dtype)

    def confidence_interval(
        self, new_time: Any, alpha: float = 0.05, method: str = "log"
    ) -> Tensor:
        """Pointwise confidence intervals for `predict`.

        Args:
            new_time: Times, of any shape.
            alpha: The level is 1 - alpha.
            method: The scale on which the interval is normal, as in R's `conf.type`: "log",
                "log-log", "plain", "logit" or "arcsin".

        Returns:
            (2, *new_time.shape): the lower and the upper limits. They are NaN where the standard
            error is.

        Example:
            >>> km = KaplanMeierEstimator()
            >>> km([1, 0, 1, 0], [1, 2, 3, 4])
            >>> km.confidence_interval(1)
            tensor([0.4259, 1.0000])
        """
        survival, standard_error, _ = self._get_uncertainty()
        curves = torch.stack([pad(survival, (1, 0), value=1), pad(standard_error, (1, 0))], 1)
        estimate, errors = evaluate_curve(curves, self.time, new_time).unbind(-1)
        return compute_probability_interval(estimate, errors, alpha, method).to(self.km_est.dtype)

    def count_at_risk(self, new_time: Any) -> Tensor:
        """The number of rows, or their total weight, with `start < new_time <= time`.

        Args:
            new_time: Times, of any shape. At time 0, a row with a `start` of 0 is at risk.

        Returns:
            The shape of `new_time`, in float64.

        Example:
            >>> km = KaplanMeierEstimator()
            >>> km([1, 0, 1, 0], [1, 2, 3, 4])
            >>> km.count_at_risk([0, 2, 2.5, 5]).tolist()
            [4.0, 3.0, 2.0, 0.0]
        """
        if (rows := self._get_rows()) is not None:
            return count_rows_at_risk(rows, new_time)
        curve = pad(self._get_counts()[0], (0, 1))
        return evaluate_curve(curve, self.time, new_time, left_limit=True)

    def compute_quantile(self, probability: float = 0.5) -> Tensor:
        """The first time at which the estimate is at most `1 - probability`.

        If the estimate stays at exactly that level and then falls, it is the midpoint of that step.

        Args:
            probability: The probability of an event, in (0, 1]. The default gives the median.

        Returns:
            A float64 scalar, which is +inf if the estimate stays above that level.

        Example:
            >>> km = KaplanMeierEstimator()
            >>> km([1, 1, 1, 0], [1, 2, 4, 5])
            >>> km.compute_quantile().item(), km.compute_quantile(0.9).item()
            (3.0, inf)
        """
        return self._find_quantiles(self._get_precise_estimate()[None], probability)[0]

    def compute_quantile_interval(
        self, probability: float = 0.5, alpha: float = 0.05, method: str = "log"
    ) -> Tensor:
        """The confidence interval of `compute_quantile`: the quantiles of the pointwise limits.

        Args:
            probability: The probability of an event, in (0, 1]. The default gives the median.
            alpha: The level is 1 - alpha.
            method: As for `confidence_interval`.

        Returns:
            (2,), float64: the lower and the upper limit. A limit that is never reached is +inf.

        Example:
            >>> km = KaplanMeierEstimator()
            >>> km(torch.ones(50), torch.arange(1, 51))
            >>> km.compute_quantile_interval().tolist()
            [19.0, 34.0]
        """
        survival, standard_error, _ = self._get_uncertainty()
        limits = compute_probability_interval(survival, standard_error, alpha, method)
        return self._find_quantiles(limits, probability)

    def compute_restricted_mean(self, tau: float) -> Tensor:
        """The mean time without an event up to `tau`: the area under the estimate over [0, tau].

        Args:
            tau: The horizon. After the last time, the estimate is taken to be constant.

        Returns:
            A scalar.

        Example:
            >>> km = KaplanMeierEstimator()
            >>> km([1, 0, 1, 0], [1, 2, 3, 4])
            >>> km.compute_restricted_mean(4)
            tensor(2.8750)
        """
        curves = self._get_precise_estimate()[None]
        return integrate_step_curves(curves, self.time, validate_tau(tau))[0].to(self.km_est.dtype)

    def compute_restricted_mean_standard_error(self, tau: float) -> Tensor:
        """The standard error of `compute_restricted_mean`.

        As in R, it uses Greenwood's terms whatever `robust` is, so weights count as repeated rows.

        Args:
            tau: The horizon.

        Returns:
            A scalar.

        Example:
            >>> km = KaplanMeierEstimator()
            >>> km([1, 0, 1, 0], [1, 2, 3, 4])
            >>> km.compute_restricted_mean_standard_error(4)
            tensor(0.6027)
        """
        survival, _, terms = self._get_uncertainty()
        tau = validate_tau(tau)
        widths = pad(self.time.double().clamp_max(tau), (0, 1), value=tau).diff()
        remaining_area = (survival * widths).flip(0).cumsum_(0).flip(0)
        variance = remaining_area.square_().dot(terms.masked_fill(terms.isinf(), 0))
        return variance.sqrt().to(self.km_est.dtype)

    def compute_restricted_mean_interval(self, tau: float, alpha: float = 0.05) -> Tensor:
        """The normal confidence interval of `compute_restricted_mean`.

        Args:
            tau: The horizon.
            alpha: The level is 1 - alpha.

        Returns:
            (2,): the lower and the upper limit, within [0, tau].

        Example:
            >>> km = KaplanMeierEstimator()
            >>> km([1, 0, 1, 0], [1, 2, 3, 4])
            >>> km.compute_restricted_mean_interval(4)
            tensor([1.6937, 4.0000])
        """
        margins = compute_normal_margins(self.compute_restricted_mean_standard_error(tau), alpha)
        return (self.compute_restricted_mean(tau) + margins).clamp(0, validate_tau(tau))

    def get_survival_table(self) -> Any:
        """Prints the estimate as a table. Requires pandas.

        Returns:
            The table: a DataFrame with the columns Time and Survival.

        Example:
            >>> km = KaplanMeierEstimator()
            >>> km([1, 0], [1, 2])
            >>> table = km.get_survival_table()
               Time  Survival
            0     1       0.5
            1     2       0.5
        """
        survival = self._get_curve()[1:]
        columns = {"Time": to_numpy(self.time), "Survival": to_numpy(survival)}
        table = import_optional("pandas").DataFrame(columns)
        print(table)
        return table

    def plot_km(
        self,
        ax: Any = None,
        *,
        band: bool | None = None,
        confidence_level: float = 0.95,
        method: str = "log",
        **kwargs: Any,
    ) -> None:
        """Plots the estimate as a step function, with a confidence band. Requires matplotlib.

        Args:
            ax: The axes to draw on. Defaults to matplotlib's current axes.
            band: Whether to draw the band. The default omits it only for an estimator that was
                pickled before version 0.3.0, which has no standard errors.
            confidence_level: The pointwise level of the band.
            method: As for `confidence_interval`.
            **kwargs: Passed to `ax.step`.

        Example:
            >>> from matplotlib.figure import Figure
            >>> km = KaplanMeierEstimator()
            >>> km([1, 0], [1, 2])
            >>> km.plot_km(Figure().subplots(), label="all subjects")
        """
        curve = self._get_curve()
        if band is None:
            band = self._counts is not None or self._rows is not None
        if not 0 < confidence_level < 1:
            raise ValueError(f"confidence_level must be between 0 and 1; got {confidence_level}")
        limits = self.confidence_interval(self.time, 1 - confidence_level, method) if band else None
        if ax is None:
            ax = import_optional("matplotlib.pyplot").gca()
        time = to_numpy(pad(self.time, (1, 0)))
        (line,) = ax.step(time, to_numpy(curve), **{"where": "post", **kwargs})
        if limits is not None:
            # A NaN would also remove the step before it, so the band closes at the estimate, 0.
            lower, upper = to_numpy(pad(limits.nan_to_num(), (1, 0), value=1))
            style = {"color": line.get_color(), "alpha": 0.2, "linewidth": 0}
            ax.fill_between(time, lower, upper, step="post", **style)
        ax.set(xlabel="Time", ylabel="Survival probability")

    def _get_curve(self) -> Tensor:
        """Returns `km_est` after a leading 1, the value before the first time."""
        if not hasattr(self, "km_est"):
            raise ValueError("there is no estimate yet. Call the estimator with event and time")
        return pad(self.km_est, (1, 0), value=1)

    def _get_rows(self) -> Outcomes | None:
        return None if self._rows is None else Outcomes._make(self._rows)

    def _get_counts(self) -> Tensor:
        """Returns (2, R), for an estimator that stores no rows."""
        if self._counts is None:
            self._get_curve()  # Raises if there is no estimate at all.
            raise ValueError(
                "this estimator was pickled before version 0.3.0, without the numbers at risk that "
                "standard errors and intervals need. Call it again with event and time"
            )
        return self._counts[:, : len(self.time)]

    def _get_uncertainty(self) -> Uncertainty:
        if self._uncertainty is None:
            if (rows := self._get_rows()) is None:
                self._uncertainty = compute_uncertainty(*self._get_counts())
            else:
                self._uncertainty = compute_row_uncertainty(
                    rows, self._censoring_dist, self._robust
                )
        return self._uncertainty

    def _get_precise_estimate(self) -> Tensor:
        """Returns `km_est`, in float64 unless an earlier version stored only float32."""
        if self._counts is None and self._rows is None:
            return self._get_curve()[1:]
        return self._get_uncertainty().survival

    def _find_quantiles(self, curves: Tensor, probability: float) -> Tensor:
        quantiles = find_step_quantile(curves, self.time, validate_probability(probability))
        return quantiles.masked_fill_(self.km_est.isnan().any(), torch.nan)
