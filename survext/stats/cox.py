"""The linear Cox model: coefficients, variances, residuals and tests, as in R's `coxph`."""

import functools
import math
import warnings
from numbers import Real
from statistics import NormalDist
from typing import Any

import torch
from torch import Tensor

from survext._backend.launch import get_kernel_device
from survext._common.categories import encode_categories, find_stratum_names
from survext._common.conversion import ArrayLike
from survext._common.outcomes import Outcomes, get_unmasked_rows
from survext._common.torch_internals import eager_only
from survext._validation.arguments import validate_alpha, validate_choice, validate_row_count
from survext._validation.cox import validate_cox_options
from survext._validation.outcomes import validate_outcomes
from survext._validation.row_order import validate_row_order
from survext.curves.baseline import Baseline, build_baseline
from survext.ops.cox import compute_log_jumps
from survext.stats import _cox_design, _cox_tests
from survext.stats._cox_likelihood import CoxLikelihood
from survext.stats._cox_solver import format_columns, maximize_likelihood
from survext.stats._rounded_ties import restore_rounded_ties
from survext.stats.cox_tables import CoxSummary, ProportionalHazardsTest

_RESIDUAL_KINDS = ("martingale", "deviance", "score", "schoenfeld")


class CoxFit:
    """The result of `fit_cox`. Its tensors are float64, on the device of the fit.

    It holds a copy of the rows, from which it computes residuals and tests. So does its pickle.

    Attributes:
        names: The labels of a DataFrame's columns, and otherwise "x0", "x1" and so on.
        coef: (p,). The log hazard ratios.
        variance: (p, p). The inverse of the information matrix, with the penalty on its diagonal.
        robust_variance: (p, p). The sandwich estimate, clustered by `id` or else by row. It is
            computed on first use. As in R, a fit with `start` needs `id` for it, unless a weight is
            not an integer.
        log_likelihood, null_log_likelihood: Scalars: the log partial likelihood at `coef` and at 0,
            without the penalty.
        event_rows: The row of each Schoenfeld residual: the events by stratum, time and row.
        iteration_count: The number of Newton steps.
        diverging_columns: The names of the columns whose coefficients did not converge.

    Example:
        >>> x, event = torch.tensor([1, 1, 1, 0, 0, 0]), torch.tensor([1, 0, 1, 1, 0, 1])
        >>> fit = fit_cox(x, event, time=torch.tensor([1, 1, 6, 6, 8, 9]))
        >>> fit.compute_residuals("martingale").round(decimals=2).tolist()
        [0.72, -0.28, -0.44, 0.73, -0.37, -0.37]
    """

    names: list[str]
    coef: Tensor
    variance: Tensor
    log_likelihood: Tensor
    null_log_likelihood: Tensor
    iteration_count: int
    diverging_columns: list[str]

    # A pickle is these attributes and the public ones. It holds no private class of survext.
    _has_column_labels: bool
    _design: Tensor  # See `CoxLikelihood`.
    _offset: Tensor | None
    _log_hazard_shift: Tensor  # What the centering of `_design` subtracts from x @ coef.
    _labels: dict[str, Any]  # The fields of `Outcomes`.
    _stratum_names: dict[int, str]
    _cluster_index: Tensor | None
    _efron: bool
    _penalty: float
    _score_test: tuple[float, int]  # The statistic and its degrees of freedom.

    @functools.cached_property
    def _likelihood(self) -> CoxLikelihood:
        return CoxLikelihood(self._design, self._offset, Outcomes(**self._labels), self._efron)

    def __getstate__(self) -> dict[str, Any]:
        """The risk sets are built again, because their layout may change between versions."""
        return {name: value for name, value in vars(self).items() if name != "_likelihood"}

    def __repr__(self) -> str:
        pairs = zip(self.names, self.coef.tolist(), strict=True)
        return f"CoxFit({', '.join(f'{name}={value:.4g}' for name, value in pairs)})"

    @property
    def event_rows(self) -> Tensor:
        rows: Tensor = self._likelihood.event_row.long()
        return rows

    def _sum_cluster_scores(self, coef: Tensor) -> Tensor:
        """Returns (clusters, p): the weighted score residuals, summed within each cluster."""
        likelihood, cluster_index = self._likelihood, self._cluster_index
        scores = likelihood.compute_weighted_score_residuals(likelihood.evaluate(coef))
        if cluster_index is None:
            return scores
        return _cox_design.sum_rows_by_index(scores, cluster_index, int(cluster_index.max()) + 1)

    def _check_clusters(self) -> None:
        if self._cluster_index is not None:
            lowest, highest = self._cluster_index[self._likelihood.is_at_risk].aminmax()
            if lowest == highest:
                raise ValueError(
                    "the robust variance needs at least 2 distinct values of id among the rows at "
                    "risk; got 1, for which it is 0. Pass the subject or cluster of each row"
                )
        elif self._labels["start"] is not None and not self._needs_robust_variance():
            raise ValueError(
                "the robust variance of (start, time] rows needs id, because the rows of one "
                "subject are not independent. Pass id to fit_cox, or id=range(n) if each of the n "
                "rows is a different subject"
            )

    @functools.cached_property
    def robust_variance(self) -> Tensor:
        self._check_clusters()
        scores = self._sum_cluster_scores(self.coef)
        sandwich = self.variance @ (scores.T @ scores) @ self.variance
        return (sandwich + sandwich.T) / 2

    def _needs_robust_variance(self) -> bool:
        likelihood = self._likelihood
        if likelihood.weight.frac().any():
            return True
        if self._cluster_index is None:
            return False
        return bool(self._cluster_index[likelihood.event_row].bincount().max() > 1)

    def summary(self, alpha: float = 0.05, robust: bool | None = None) -> CoxSummary:
        """Hazard ratios with their intervals, and the tests that every coefficient is 0.

        Args:
            alpha: The intervals have the level 1 - `alpha`.
            robust: Whether to use `robust_variance`. By default it is used where R's `coxph` uses
                it: if a weight is not an integer, or if an `id` has several events. True is what
                `coxph` does with `cluster=id`.

        Returns:
            A `CoxSummary`, which prints as a table.
        """
        validate_alpha(alpha)
        is_robust = self._needs_robust_variance() if robust is None else bool(robust)
        coef, variance = self.coef, self.robust_variance if is_robust else self.variance
        standard_error = variance.diagonal().sqrt()
        margin, z = -NormalDist().inv_cdf(alpha / 2) * standard_error, coef / standard_error
        robust_score_test = None
        if is_robust:
            scores = self._sum_cluster_scores(torch.zeros_like(coef))
            robust_score = _cox_tests.compute_quadratic_form(scores.sum(0), scores.T @ scores)
            robust_score_test = _cox_tests.make_test(*robust_score)
        likelihood_ratio = 2 * (self.log_likelihood - self.null_log_likelihood).item()
        wald, wald_rank = _cox_tests.compute_quadratic_form(coef, variance)
        # The effective number of columns: the trace of information @ variance.
        column_count = len(coef) - self._penalty * self.variance.trace().item()
        return CoxSummary(
            names=self.names,
            coef=coef,
            hazard_ratio=coef.exp(),
            standard_error=standard_error,
            model_standard_error=self.variance.diagonal().sqrt(),
            z=z,
            p_value=(z.abs() / math.sqrt(2)).erfc(),
            lower=(coef - margin).exp(),
            upper=(coef + margin).exp(),
            alpha=alpha,
            is_robust=is_robust,
            likelihood_ratio_test=_cox_tests.make_test(likelihood_ratio, column_count),
            wald_test=_cox_tests.make_test(wald, min(column_count, wald_rank)),
            score_test=_cox_tests.make_test(*self._score_test),
            robust_score_test=robust_score_test,
            row_count=int(self._likelihood.weight.count_nonzero()),
            event_count=len(self._likelihood.event_row),
            log_likelihood=self.log_likelihood.item(),
            diverging_columns=self.diverging_columns,
        )

    def compute_residuals(self, kind: str = "martingale") -> Tensor:
        """The residuals of R's `residuals.coxph`: not weighted, and not summed by `id`.

        Args:
            kind: "martingale", "deviance", "score" or "schoenfeld".

        Returns:
            (n,) for the first two and (n, p) for "score", in the order of the rows, with 0 for a
            row of weight 0. For "schoenfeld", (events, p), in the order of `event_rows`.
        """
        kind = validate_choice("kind", kind, _RESIDUAL_KINDS)
        likelihood = self._likelihood
        evaluation = likelihood.evaluate(self.coef)
        if kind == "schoenfeld":
            return likelihood.compute_schoenfeld_residuals(likelihood.compute_moments(evaluation))
        weight = torch.where(likelihood.weight == 0, 1, likelihood.weight)
        if kind == "score":
            return likelihood.compute_weighted_score_residuals(evaluation) / weight[:, None]
        martingale = likelihood.compute_row_score(evaluation) / weight
        if kind == "martingale":
            return martingale
        half_deviance = -martingale
        half_deviance[likelihood.event_row] -= (-martingale[likelihood.event_row]).log1p()
        return martingale.sign() * (2 * half_deviance).clamp_min(0).sqrt()

    def test_proportional_hazards(
        self, transform: _cox_tests.Transform = "km"
    ) -> ProportionalHazardsTest:
        """Tests whether each coefficient changes linearly with a function of time: R's `cox.zph`.

        As in R, it uses the information matrix, so it takes no account of `id`.

        Args:
            transform: The function of time: "km" (1 minus the Kaplan-Meier estimate just before
                it), "rank", "identity", "log", or an elementwise function of a float64 tensor.

        Returns:
            A `ProportionalHazardsTest`, which prints as a table.
        """
        return _cox_tests.run_proportional_hazards_test(
            self._likelihood, self.coef, self._penalty, transform, self.names
        )

    def predict_log_hazard(self, new_x: ArrayLike, new_offset: ArrayLike | None = None) -> Tensor:
        """The log hazard relative to x = 0, for curves and metrics.

        Args:
            new_x: (n, p). If `x` was a DataFrame too, the columns are selected by name.
            new_offset: (n,). Required if the fit had an `offset`.

        Returns:
            (n,): `new_x @ coef + new_offset`. It is differentiable in `new_x`.
        """
        names = self.names if self._has_column_labels else None
        log_hz = _cox_design.compute_linear_predictor(new_x, self.coef, names)
        if new_offset is not None:
            return log_hz + _cox_design.convert_offset(
                "new_offset", new_offset, len(log_hz), log_hz.device
            )
        if self._offset is not None:
            raise ValueError("new_offset is required, because the model was fitted with an offset")
        return log_hz

    def compute_baseline(self) -> Baseline:
        """`baseline_survival_function` of the fitted rows, with their strata, weights and ties.

        Returns:
            The baseline at x = 0. Pass it to `survival_function_cox` or `path_survival`, with the
            result of `predict_log_hazard`.
        """
        log_hz = self._design[:, 1:] @ self.coef + self._log_hazard_shift
        if self._offset is not None:
            log_hz += self._offset
        outcomes = Outcomes(**self._labels)
        log_jumps = compute_log_jumps(log_hz, None, outcomes, self._efron, check=True)
        return build_baseline(log_jumps, outcomes, torch.float64, self._stratum_names)


def _validate_penalty(penalty: float) -> float:
    if not isinstance(penalty, Real) or isinstance(penalty, bool):
        raise TypeError(f"penalty must be a number; got {penalty!r}")
    if not 0 <= float(penalty) < math.inf:
        raise ValueError(f"penalty must be finite and not negative; got {penalty}")
    return float(penalty)


@eager_only
def _fit_model(
    x: ArrayLike,
    outcomes: Outcomes,
    stratum_names: dict[int, str],
    id: ArrayLike | None,
    offset: ArrayLike | None,
    efron: bool,
    penalty: float,
) -> CoxFit:
    device = get_kernel_device(x if isinstance(x, Tensor) else outcomes.time)
    outcomes = restore_rounded_ties(outcomes.map(lambda field: field.to(device, copy=True)))
    row_count, unmasked = len(outcomes.time), get_unmasked_rows(outcomes)
    design = _cox_design.build_design(x, row_count, device)
    if not ((outcomes.event != 0) & unmasked).any():
        raise ValueError(
            "event must contain at least one event in a row of non-zero weight; got no events in "
            f"{row_count} rows. Without one, the partial likelihood does not depend on coef"
        )
    _cox_design.check_covariates(design, unmasked)
    if offset is not None:
        offset = _cox_design.convert_offset("offset", offset, row_count, device)
        _cox_design.check_offset(offset, unmasked)
        offset.masked_fill_(~unmasked, 0)
    cluster_index = None
    if id is not None:
        cluster_index = encode_categories("id", id, device, unmasked).category_index
        validate_row_count("id", cluster_index, row_count)

    likelihood = CoxLikelihood(design.matrix, offset, outcomes, efron)
    centering = _cox_design.center_design_(
        design.matrix, outcomes.strata, likelihood.event_row, likelihood.is_at_risk
    )
    solution = maximize_likelihood(likelihood, penalty, design.names)

    fit, at_null = CoxFit(), solution.at_null
    fit.names, fit.coef, fit.variance = design.names, solution.coef, solution.variance
    fit.log_likelihood = solution.coef.new_tensor(solution.log_likelihood)
    fit.null_log_likelihood = solution.coef.new_tensor(at_null.log_likelihood)
    fit.iteration_count = solution.iteration_count
    fit.diverging_columns = solution.diverging_columns
    fit._has_column_labels, fit._design, fit._offset = design.has_labels, design.matrix, offset
    fit._log_hazard_shift = centering.compute_shift(solution.coef)
    fit._labels, fit._stratum_names = outcomes._asdict(), stratum_names
    fit._cluster_index, fit._efron, fit._likelihood = cluster_index, efron, likelihood
    fit._penalty = penalty
    fit._score_test = _cox_tests.compute_quadratic_form(
        at_null.score, at_null.information, at_null.second_moment
    )
    return fit


def fit_cox(
    x: ArrayLike,
    event: ArrayLike,
    time: ArrayLike,
    ties_method: str = "efron",
    strata: ArrayLike | None = None,
    start: ArrayLike | None = None,
    weight: ArrayLike | None = None,
    id: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    penalty: float = 0.0,
) -> CoxFit:
    """Fits a linear Cox model by Newton's method, in float64 and in O(n p**2) for each step.

    It runs on the device of `x` if that is a tensor, and otherwise on that of `time`. No gradient
    reaches the arguments. A coefficient that diverges gives a RuntimeWarning with its name.

    Args:
        x: (n, p) or (n,) covariates, without an intercept: a tensor, an array or a DataFrame.
        event: 1 or True where the row ends in an event, 0 or False where it is censored.
        time: When the row ends. Float64 times that differ only by rounding error are tied.
        ties_method: "efron" or "breslow".
        strata: Integers or strings. Each stratum has its own baseline hazard.
        start: The row is at risk in (start, time].
        weight: Case weights. A row of weight 0 is ignored, and may hold NaN.
        id: The subject or cluster of each row, for the robust variance: numbers or strings.
        offset: (n,). Added to the log hazard, with a fixed coefficient of 1.
        penalty: Adds `penalty / 2 * coef.square().sum()` to the summed negative log likelihood.

    Returns:
        A `CoxFit`.

    Raises:
        ValueError: There is no event, a value is missing, or without a penalty a column is constant
            or collinear with others. The message names the column.

    Example:
        >>> x, event = torch.tensor([1, 1, 1, 0, 0, 0]), torch.tensor([1, 0, 1, 1, 0, 1])
        >>> fit = fit_cox(x, event, time=torch.tensor([1, 1, 6, 6, 8, 9]))
        >>> fit.coef, fit.variance.sqrt()
        (tensor([1.6769], dtype=torch.float64), tensor([[1.2776]], dtype=torch.float64))
    """
    efron, _ = validate_cox_options(ties_method, "sum")
    penalty = _validate_penalty(penalty)
    validate_row_order(x=x, event=event, time=time, id=id, offset=offset)
    outcomes = validate_outcomes(event, time, start, strata, weight, is_local=True)
    fit = _fit_model(x, outcomes, find_stratum_names(strata), id, offset, efron, penalty)
    if fit.diverging_columns:
        warnings.warn(
            f"The coefficient of {format_columns(fit.diverging_columns)} of x diverges: the "
            "partial likelihood keeps increasing with its magnitude, as when a category has no "
            "events or a column orders the events perfectly. Its value and standard error are not "
            "valid. Remove or merge the column, or increase penalty",
            RuntimeWarning,
            stacklevel=2,
        )
    return fit
