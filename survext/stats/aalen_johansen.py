"""The Aalen-Johansen estimate of each cause's cumulative incidence under competing risks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from survext._common.conversion import to_numpy
from survext._common.dtypes import get_result_dtype
from survext._common.extras import import_optional
from survext._common.outcomes import Outcomes, get_unmasked_rows
from survext._common.torch_internals import eager_only
from survext._validation.arguments import validate_positive_int
from survext._validation.causes import check_cause_outcomes, find_invalid_cause_codes
from survext._validation.columns import convert_outcomes
from survext._validation.policy import should_raise_on_invalid
from survext._validation.violations import InvalidValueError
from survext.stats._incidence import StateProbabilities, compute_state_probabilities
from survext.stats._life_table import build_life_table, evaluate_curve
from survext.stats._probability_intervals import compute_probability_interval


def _count_causes(outcomes: Outcomes) -> int:
    """Returns the largest valid code of an unmasked row, and at least 1."""
    is_valid = ~find_invalid_cause_codes(outcomes.event, None).invalid
    codes = outcomes.event[is_valid & get_unmasked_rows(outcomes)]
    return int(pad(codes.long(), (1, 0), value=1).max())


def _compute_aalen_johansen(
    outcomes: Outcomes, cause_count: int
) -> tuple[Tensor, StateProbabilities]:
    """Returns the distinct times of the rows of non-zero weight, and the estimates at each."""
    all_causes, cause = check_cause_outcomes(outcomes, cause_count), outcomes.event
    if outcomes.weight is not None:
        unmasked_rows = get_unmasked_rows(outcomes)
        all_causes = all_causes.map(lambda column: column[unmasked_rows])
        cause = cause[unmasked_rows]
    table = build_life_table(all_causes)
    states = compute_state_probabilities(table, cause, cause_count, all_causes.weight)
    return table.distinct_time, states


class AalenJohansenEstimator:
    """The probability of an event of each of C competing causes by each time, without covariates.

    It equals R's `survival::survfit` for a multi-state outcome. The C incidences and the event-free
    survival add up to 1. The tensors are float64 if `time` is, and otherwise float32.

    Args:
        device: The device that computes and stores the estimate. Defaults to that of `time`.

    Attributes:
        time: (R,). The distinct times, in ascending order.
        incidence: (R, C). Column c is the cumulative incidence of cause c + 1.
        survival: (R,). The probability of no event of any cause.
        incidence_se: (R, C). The standard errors of `incidence`.
        survival_se: (R,). The standard errors of `survival`.

    Example:
        >>> estimator = AalenJohansenEstimator()
        >>> estimator([1, 2, 0, 1], [1, 2, 3, 4])
        >>> estimator.predict([2, 4])
        tensor([[0.2500, 0.2500],
                [0.7500, 0.2500]])
    """

    time: Tensor
    incidence: Tensor
    survival: Tensor
    incidence_se: Tensor
    survival_se: Tensor

    def __init__(self, device: torch.device | str | None = None) -> None:
        self.device = device

    @eager_only
    def __call__(
        self,
        event: Any,
        time: Any,
        *,
        checks: bool | None = None,
        start: Any = None,
        weight: Any = None,
        cause_count: int | None = None,
    ) -> None:
        """Computes the estimate and stores it in the attributes.

        Args:
            event: (n,). 0 where the row is censored, and otherwise its cause, from 1 to C.
            time: (n,). The time of the event or censoring.
            checks: If False, an invalid value gives a NaN estimate. Otherwise it raises ValueError.
            start: (n,). The row is at risk in (start, time].
            weight: (n,). Case weights. A row of weight 0 is ignored.
            cause_count: C. Defaults to the largest code in `event`. Pass it for a subgroup, in
                which the last cause may not occur.
        """
        raise_on_invalid = should_raise_on_invalid(checks, on_cpu=True)
        outcomes = convert_outcomes(event, time, start=start, weight=weight)
        outcomes = outcomes.to(torch.device(self.device or outcomes.time.device))
        if cause_count is None:
            cause_count = _count_causes(outcomes)
        cause_count = validate_positive_int("cause_count", cause_count)
        try:
            self.time, states = _compute_aalen_johansen(outcomes, cause_count)
        except InvalidValueError:
            if raise_on_invalid:
                raise
            self.time = outcomes.time.new_zeros(1)
            all_nan = torch.full((1, 1 + cause_count), torch.nan, device=self.time.device)
            states = StateProbabilities(all_nan, all_nan)
        dtype = get_result_dtype(self.time)
        estimate, standard_error = states.estimate.to(dtype), states.variance.sqrt().to(dtype)
        self.survival, self.incidence = estimate[:, 0], estimate[:, 1:]
        self.survival_se, self.incidence_se = standard_error[:, 0], standard_error[:, 1:]

    def predict(self, new_time: Any) -> Tensor:
        """Evaluates the cumulative incidences, which are right-continuous step functions.

        Args:
            new_time: Times, of any shape.

        Returns:
            The shape of `new_time`, followed by C. It is 0 before the first time and constant
            after the last.
        """
        return evaluate_curve(self._get_curves("incidence"), self.time, new_time)

    def predict_survival(self, new_time: Any) -> Tensor:
        """Evaluates the probability of no event of any cause: the all-cause Kaplan-Meier estimate.

        Args:
            new_time: Times, of any shape.

        Returns:
            The probabilities, with the shape of `new_time`.
        """
        return evaluate_curve(self._get_curves("survival", initial_value=1), self.time, new_time)

    def standard_error(self, new_time: Any) -> Tensor:
        """The infinitesimal jackknife standard errors of `predict`, as in R.

        Each row counts as one independent observation, so `weight` acts as a sampling weight.

        Args:
            new_time: Times, of any shape.

        Returns:
            The shape of `new_time`, followed by C.
        """
        return evaluate_curve(self._get_curves("incidence_se"), self.time, new_time)

    def confidence_interval(
        self, new_time: Any, alpha: float = 0.05, method: str = "log"
    ) -> Tensor:
        """Pointwise confidence intervals for `predict`.

        Args:
            new_time: Times, of any shape.
            alpha: The level is 1 - alpha.
            method: The scale on which the interval is normal: "log", "log-log", "plain", "logit"
                or "arcsin".

        Returns:
            (2, *new_time.shape, C): the lower and the upper limits. Both are 0 until a cause's
            first event.
        """
        estimate, standard_error = self.predict(new_time), self.standard_error(new_time)
        return compute_probability_interval(estimate, standard_error, alpha, method)

    def plot_incidence(
        self,
        ax: Any = None,
        labels: Sequence[str] | None = None,
        stacked: bool = False,
        alpha: float | None = 0.05,
        **kwargs: Any,
    ) -> None:
        """Plots the cumulative incidences, with a legend. Requires matplotlib.

        Args:
            ax: The axes to draw on. Defaults to matplotlib's current axes.
            labels: The names of the C causes. Defaults to "Cause 1", "Cause 2" and so on.
            stacked: If True, draws stacked areas, whose top is the probability of any event.
            alpha: Unless `stacked`, each curve has a pointwise band of level 1 - alpha. None
                omits the bands.
            **kwargs: Passed to `ax.step`, or to `ax.stackplot` if `stacked`.

        Example:
            >>> from matplotlib.figure import Figure
            >>> estimator = AalenJohansenEstimator()
            >>> estimator([1, 2, 0, 1], [1, 2, 3, 4])
            >>> estimator.plot_incidence(Figure().subplots(), ["Death", "Transplant"])
        """
        incidence = self._get_curves("incidence").T
        if labels is None:
            labels = [f"Cause {index + 1}" for index in range(len(incidence))]
        if len(labels) != len(incidence):
            raise ValueError(f"labels must name {len(incidence)} causes; got {len(labels)}")
        if ax is None:
            ax = import_optional("matplotlib.pyplot").gca()
        time = to_numpy(pad(self.time, (1, 0)))
        if stacked:
            ax.stackplot(time, to_numpy(incidence), **{"labels": labels, "step": "post", **kwargs})
        else:
            errors = self._get_curves("incidence_se").T
            for curve, error, label in zip(incidence, errors, labels, strict=True):
                options = {"where": "post", "label": label, **kwargs}
                (line,) = ax.step(time, to_numpy(curve), **options)
                if alpha is not None:
                    limits = to_numpy(compute_probability_interval(curve, error, alpha, "log"))
                    color = line.get_color()
                    ax.fill_between(time, *limits, step="post", color=color, alpha=0.2, linewidth=0)
        ax.set(xlabel="Time", ylabel="Cumulative incidence")
        ax.legend(loc="upper left")

    def _get_curves(self, attribute: str, initial_value: float = 0) -> Tensor:
        """Returns the attribute after a leading row, the value before the first time."""
        if not hasattr(self, attribute):
            raise ValueError("there is no estimate yet. Call the estimator with event and time")
        values: Tensor = getattr(self, attribute)
        return torch.cat([values.new_full((1, *values.shape[1:]), initial_value), values])
