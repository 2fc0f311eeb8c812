"""The calibration of predicted probabilities."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from survext._common.conversion import to_numpy
from survext._common.extras import import_optional
from survext._common.torch_internals import eager_only
from survext._validation.arguments import validate_positive_int
from survext._validation.columns import convert_outcomes
from survext._validation.policy import should_raise_on_invalid
from survext._validation.violations import InvalidValueError
from survext.metrics._functional.calibration import (
    CalibrationResult,
    compute_calibration,
    compute_observed_interval,
)
from survext.metrics._functional.calibration_inputs import (
    convert_predictions,
    validate_calibration_inputs,
)
from survext.metrics._functional.d_calibration import compute_d_calibration
from survext.stats._chi_squared import ChiSquaredTest

_D_CALIBRATION_EVENT_RULE = (
    "0 (censored) or 1 (event). D-calibration is not defined for one of several causes: pass "
    "event > 0 and the event-free survival"
)


def _result_property(get_value: Callable[[CalibrationResult], Tensor]) -> Any:
    return property(lambda metric: get_value(metric._get_result()))


class Calibration:
    """At each of K times, predicted against observed risk in B quantile bins of the prediction.

    A risk is the probability of an event by a time. Every result is a risk, whether the predictions
    were passed as `survival` or as `risk`. A bin's observed risk is 1 minus its Kaplan-Meier
    estimate or, for a cause, its Aalen-Johansen estimate. Equal predictions share a bin, so a bin
    may be empty, and its risks are then NaN.

    Args:
        checks: If False, an invalid value gives NaN, at only that time if it is a time outside
            follow-up. Otherwise it raises ValueError.

    Attributes:
        new_time, ici: (K,). The times of the last call, and the integrated calibration index.
        predicted_risk: (K, B). The mean prediction in each bin, in ascending order.
        observed_risk, standard_error: (K, B). The estimate in each bin, and its infinitesimal
            jackknife standard error.
        row_count, event_count, at_risk_count: (K, B), unweighted. Each bin's rows, its events up to
            the time, and its rows at risk then. Where none is at risk, `observed_risk` is the last
            value of the bin's estimate.

    Example:
        >>> calibration = Calibration()
        >>> event, time = [0, 0, 1, 0, 1, 1, 1, 0], [9, 8, 4, 7, 1, 2, 3, 6]
        >>> survival = torch.tensor([0.8] * 4 + [0.3] * 4)
        >>> calibration(event=event, time=time, new_time=5, survival=survival, bin_count=2)
        tensor([0.0500])
        >>> calibration.predicted_risk, calibration.observed_risk
        (tensor([[0.2000, 0.7000]]), tensor([[0.2500, 0.7500]]))
    """

    new_time: Tensor
    ici = _result_property(lambda result: result.ici)
    predicted_risk = _result_property(lambda result: result.predicted_risk)
    observed_risk = _result_property(lambda result: result.observed_risk)
    standard_error = _result_property(lambda result: result.standard_error)
    row_count = _result_property(lambda result: result.row_count)
    event_count = _result_property(lambda result: result.event_count)
    at_risk_count = _result_property(lambda result: result.at_risk_count)

    def __init__(self, checks: bool | None = None) -> None:
        should_raise_on_invalid(checks, on_cpu=True)  # Validates the type of `checks`.
        self.checks = checks
        self._result: CalibrationResult | None = None

    @eager_only
    def __call__(
        self,
        *,
        event: Any,
        time: Any,
        new_time: Any,
        survival: Any = None,
        risk: Any = None,
        bin_count: int = 10,
        cause: int | None = None,
        start: Any = None,
        case_weight: Any = None,
    ) -> Tensor:
        """Compares the predictions with the outcomes, and stores the result in the attributes.

        Pass exactly one of `survival` and `risk`. With several landmarks of a subject, the risks
        and the index are valid, but the standard errors and intervals are too small.

        Args:
            event: (n,). 1 or True where the row ends in an event, 0 or False where it is censored.
                With `cause`, 0 where it is censored, and otherwise the cause of its event, 1 to C.
            time: (n,). The time of the event or censoring.
            new_time: (K,). Strictly increasing times within follow-up.
            survival: (n, K), or (n,) for one time. The probability of no event by `new_time`.
            risk: (n, K), or (n,) for one time. The probability of an event by `new_time`. With
                `cause`, that cause's cumulative incidence, or the (n, K, C) incidences of all.
            bin_count: B.
            cause: For competing risks, the cause to assess.
            start: (n,). Delayed entry: the row is at risk in (start, time]. The predictions must
                count from the same time for all rows, and not from each row's `start`.
            case_weight: (n,). Sampling weights. A row of weight 0 is ignored.

        Returns:
            (K,): the integrated calibration index, the mean absolute difference between the
            predicted risks and a smooth curve of the observed risk. It is on the device of the
            predictions: float64 if they are, and otherwise float32.
        """
        bin_count = validate_positive_int("bin_count", bin_count)
        predictions = convert_predictions(survival, risk, new_time, cause)
        outcomes = convert_outcomes(event, time, start=start)
        raise_on_invalid = self.checks is not False
        try:
            inputs = validate_calibration_inputs(predictions, outcomes, cause, case_weight)
            result = compute_calibration(inputs, bin_count, raise_on_invalid)
        except InvalidValueError:
            if raise_on_invalid:
                raise
            self._result = None
            return predictions.to_output_tensor(torch.full(predictions.new_time.shape, torch.nan))
        self.new_time = predictions.new_time.clone()
        self._result = CalibrationResult._make(map(predictions.to_output_tensor, result))
        return self._result.ici.clone()

    def confidence_interval(self, alpha: float = 0.05) -> Tensor:
        """Computes a pointwise confidence interval for each `observed_risk`.

        It is normal on the scale log(-log(1 - risk)). At a risk of 0 or 1 it is Wilson's interval.

        Args:
            alpha: The confidence level is 1 - `alpha`.

        Returns:
            (2, K, B): the lower and the upper limits.
        """
        return compute_observed_interval(self._get_result(), alpha)

    def plot_calibration(
        self,
        ax: Any = None,
        time_index: int | None = None,
        alpha: float | None = 0.05,
        **kwargs: Any,
    ) -> None:
        """Plots each bin's observed against its predicted risk. Requires matplotlib.

        A line shows the smooth curve of the integrated calibration index, and a dashed diagonal
        shows perfect calibration.

        Args:
            ax: The axes to draw on. Defaults to matplotlib's current axes.
            time_index: The index in `new_time` of the time to plot. Defaults to all of them.
            alpha: The error bars have the level 1 - `alpha`. None omits them.
            **kwargs: Passed to `ax.errorbar`.

        Example:
            >>> from matplotlib.figure import Figure
            >>> calibration = Calibration()
            >>> risk, time = torch.linspace(0.9, 0.1, 100), torch.arange(100)
            >>> ici = calibration(event=time % 3 > 0, time=time, new_time=50, risk=risk)
            >>> calibration.plot_calibration(Figure().subplots())
        """
        result = self._get_result()
        indices = list(range(len(result.ici)))
        if time_index is not None:
            if not -len(indices) <= time_index < len(indices):
                raise IndexError(
                    f"time_index must be an index into the {len(indices)} values of new_time; "
                    f"got {time_index}"
                )
            indices = [indices[time_index]]
        errors = None
        if alpha is not None:
            errors = (self.confidence_interval(alpha) - result.observed_risk).abs()
        if ax is None:
            ax = import_optional("matplotlib.pyplot").gca()
        for index in indices:
            label = f"t = {self.new_time[index].item():g}, ICI = {result.ici[index].item():.3g}"
            bins, cells = ~result.observed_risk[index].isnan(), ~result.smoothed_risk[index].isnan()
            markers, *_ = ax.errorbar(
                to_numpy(result.predicted_risk[index, bins]),
                to_numpy(result.observed_risk[index, bins]),
                None if errors is None else to_numpy(errors[:, index, bins]),
                **{"fmt": "o", "label": label, **kwargs},
            )
            curve = to_numpy(torch.stack([result.cell_risk, result.smoothed_risk])[:, index, cells])
            ax.plot(*curve, color=markers.get_color(), linewidth=1)
        ax.axline((0, 0), slope=1, color="gray", linestyle="--", linewidth=1)
        limits = (0, min(1, max(ax.get_xlim()[1], ax.get_ylim()[1])))
        ax.set(xlabel="Predicted risk", ylabel="Observed risk", xlim=limits, ylim=limits)
        ax.legend(loc="upper left")

    @eager_only
    def test_d_calibration(
        self,
        *,
        event: Any,
        time: Any,
        new_time: Any,
        survival: Any = None,
        risk: Any = None,
        bin_count: int = 10,
        start: Any = None,
        case_weight: Any = None,
    ) -> ChiSquaredTest:
        """Tests whether each row's predicted risk at its own event time is uniform on (0, 1).

        The test assesses whole curves, so it takes its own, and neither reads nor changes the
        attributes. It is valid on any grid of times, and a finer grid gives it more power. Pass
        one row for each subject: with several landmarks of a subject, the p-value is too small.

        Args:
            event: (n,). 1 or True where the row ends in an event, 0 or False where it is censored.
                For competing risks, pass `event > 0` and the event-free survival.
            time: (n,). The time of the event or censoring.
            new_time: (K,). Strictly increasing times. Later events count as survivors of the last.
            survival: (n, K). The probability of no event by `new_time`.
            risk: (n, K). The probability of an event by `new_time`, in place of `survival`.
            bin_count: B, the number of equal bins of (0, 1).
            start: (n,). Delayed entry: the row is at risk in (start, time].
            case_weight: (n,). Sampling weights. A row of weight 0 is ignored.

        Returns:
            A named tuple of the `statistic`, its `p_value` and effective `degrees_of_freedom`, and
            the (B,) `observed` and `expected` histograms, in ascending order of risk. An excess in
            the first bins means that events occur earlier than predicted.

        Example:
            >>> time = torch.arange(1, 101)
            >>> test = Calibration().test_d_calibration(
            ...     event=time > 0, time=time, new_time=time, risk=time.expand(100, -1) / 200
            ... )
            >>> test.observed.round()
            tensor([20., 20., 20., 20., 20.,  0.,  0.,  0.,  0.,  0.])
            >>> test.p_value < 0.05
            tensor(True)
        """
        if validate_positive_int("bin_count", bin_count) < 2:
            raise ValueError(f"bin_count must be at least 2; got {bin_count}")
        predictions = convert_predictions(survival, risk, new_time, cause=None)
        outcomes = convert_outcomes(event, time, start=start)
        try:
            inputs = validate_calibration_inputs(
                predictions, outcomes, None, case_weight, _D_CALIBRATION_EVENT_RULE
            )
            test = compute_d_calibration(inputs, bin_count)
        except InvalidValueError:
            if self.checks is not False:
                raise
            nan, histogram = torch.tensor(torch.nan), torch.full((bin_count,), torch.nan)
            test = ChiSquaredTest(nan, nan, histogram, histogram, nan)
        return ChiSquaredTest._make(map(predictions.to_output_tensor, test))

    def _get_result(self) -> CalibrationResult:
        if self._result is None:
            raise ValueError("this Calibration has no result. Call it with valid inputs first")
        return self._result
