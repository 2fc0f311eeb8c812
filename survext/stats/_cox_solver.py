"""Newton's method for a linear Cox model, and the diagnosis of columns that it cannot estimate."""

from typing import NamedTuple

import torch
from torch import Tensor

from survext.stats._cox_likelihood import CoxLikelihood, Evaluation, HazardRangeError

_MAX_ITERATION_COUNT = 100
_MAX_HALVING_COUNT = 60
# A column is redundant if the information that it adds is below this fraction of its second moment.
_RANK_TOLERANCE = 1e-11
# Below this fraction the information is rounding error, as it becomes for a diverging coefficient.
_NOISE_TOLERANCE = 1e-13
# One step changes a column's log hazard ratio between its extremes by at most this, or doubles it.
# An unbounded step can overshoot to where the likelihood has no curvature left.
_MAX_LOG_HAZARD_STEP = 10.0


class Derivatives(NamedTuple):
    """Those of the log likelihood without the penalty."""

    log_likelihood: float
    score: Tensor
    information: Tensor
    second_moment: Tensor  # (p,): the scale of the rounding error of `information`.


class Solution(NamedTuple):
    coef: Tensor
    variance: Tensor
    log_likelihood: float
    at_null: Derivatives
    iteration_count: int
    diverging_columns: list[str]


def _differentiate(likelihood: CoxLikelihood, evaluation: Evaluation) -> Derivatives:
    row_score = likelihood.compute_row_score(evaluation)
    information = likelihood.compute_information(row_score, likelihood.compute_moments(evaluation))
    return Derivatives(evaluation.log_likelihood, row_score @ likelihood.x, *information)


def _add_to_diagonal(matrix: Tensor, values: Tensor | float) -> Tensor:
    matrix = matrix.clone()
    matrix.diagonal().add_(values)
    return matrix


def _factorize(matrix: Tensor, min_pivot: Tensor) -> tuple[Tensor, int | None]:
    """Returns the Cholesky factor, and the first column whose pivot is at most `min_pivot`."""
    factor, failed_order = torch.linalg.cholesky_ex(matrix)
    is_small = ~(factor.diagonal().square() > min_pivot)
    if failed_order:
        is_small[int(failed_order) - 1] = True
    return factor, int(is_small.byte().argmax()) if is_small.any() else None


def factorize_information(information: Tensor, second_moment: Tensor, penalty: float) -> Tensor:
    """Returns the Cholesky factor of the penalized information, damped if that is singular."""
    noise = _NOISE_TOLERANCE * second_moment.abs() + torch.finfo(torch.float64).tiny
    for damping in (0, *(10.0**exponent for exponent in range(1, 14))):
        matrix = _add_to_diagonal(information, penalty + damping * noise)
        factor, singular_column = _factorize(matrix, noise)
        if singular_column is None:
            return factor
    raise HazardRangeError


def format_columns(names: list[str]) -> str:
    remainder = f" and {len(names) - 10} more" if len(names) > 10 else ""
    return f"column{'s' * (len(names) > 1)} {', '.join(map(repr, names[:10]))}{remainder}"


def _select_names(names: list[str], mask: Tensor) -> list[str]:
    return [names[column] for column in mask.nonzero()[:, 0].tolist()]


def _check_rank(at_null: Derivatives, column_range: Tensor, names: list[str]) -> None:
    """Raises ValueError for a column on which the likelihood does not depend."""
    information, min_pivot = at_null.information, _RANK_TOLERANCE * at_null.second_moment
    is_constant = (information.diagonal() <= min_pivot) | (column_range == 0)
    if constant_columns := _select_names(names, is_constant):
        raise ValueError(
            f"x is constant within every risk set in {format_columns(constant_columns)}, "
            "as an intercept or a function of only the stratum and the time is. The baseline "
            "hazard absorbs such a column: remove it, or pass penalty > 0"
        )
    _, column = _factorize(information, min_pivot)
    if column is not None:
        # The regression of the column on the earlier ones, in units of their standard deviations.
        scale = information.diagonal().sqrt()
        correlation = information / scale / scale[:, None]
        slope = torch.linalg.solve(correlation[:column, :column], correlation[:column, column])
        sources = _select_names(names, slope.abs() > 1e-4 * slope.abs().max())
        raise ValueError(
            f"x has collinear columns: within the risk sets, column {names[column]!r} is "
            f"a linear function of {format_columns(sources)}. Remove one of them (for "
            "indicators, a reference level), or pass penalty > 0"
        )


def _search_line(
    likelihood: CoxLikelihood, coef: Tensor, step: Tensor, penalty: float, min_objective: float
) -> tuple[Tensor, Evaluation] | None:
    """Halves `step` until the penalized log likelihood is at least `min_objective`."""
    for _ in range(_MAX_HALVING_COUNT):
        candidate = coef + step
        evaluation = likelihood.evaluate(candidate)
        if evaluation.log_likelihood - _compute_penalty(candidate, penalty) >= min_objective:
            return candidate, evaluation
        step = step / 2
    return None


def _compute_penalty(coef: Tensor, penalty: float) -> float:
    return penalty / 2 * (coef @ coef).item() if penalty else 0.0


def maximize_likelihood(likelihood: CoxLikelihood, penalty: float, names: list[str]) -> Solution:
    """Iterates from 0. Without a penalty, it raises ValueError for a redundant column.

    Progress is measured by the Newton decrement, score' information^-1 score, which does not depend
    on the units of x. Near a finite maximum it falls quadratically. If it is tiny and falls only
    linearly while the steps stay large, the supremum is at infinity.
    """
    total_weight = likelihood.group_weight.sum().item()
    mean_weight = total_weight / len(likelihood.event_row)
    negligible_gain = max(1e-9 * mean_weight, 1e-12 * total_weight)
    column_range = likelihood.x.amax(0) - likelihood.x.amin(0)
    coef = torch.zeros_like(column_range)
    try:
        at_null = derivatives = _differentiate(likelihood, likelihood.evaluate(coef))
    except HazardRangeError:
        raise ValueError(
            "offset spans thousands of units, but must be a log hazard ratio. Pass its logarithm"
        ) from None
    if not penalty:
        _check_rank(at_null, column_range, names)
    factor = factorize_information(at_null.information, at_null.second_moment, penalty)

    previous_decrement, iteration_count = torch.inf, 0
    while True:
        score = derivatives.score - penalty * coef
        step = torch.cholesky_solve(score[:, None], factor)[:, 0]
        decrement, log_hazard_step = (score @ step).item(), step.abs() * column_range
        if decrement <= 1e-18 * total_weight:
            coef, is_diverging = coef + step, log_hazard_step > 0.01
            break
        if previous_decrement < negligible_gain and decrement > previous_decrement / 20:
            is_diverging = log_hazard_step > 0.01
            break
        previous_decrement = decrement

        max_step = (coef.abs() * column_range).clamp_min(_MAX_LOG_HAZARD_STEP)
        step /= (log_hazard_step / max_step).max().clamp_min(1)
        objective = derivatives.log_likelihood - _compute_penalty(coef, penalty)
        min_objective = objective - 1e-11 * (abs(objective) + total_weight)  # Rounding error.
        is_diverging = log_hazard_step > 0.01 * log_hazard_step.max()  # If this step fails.
        accepted = _search_line(likelihood, coef, step, penalty, min_objective)
        if accepted is None or iteration_count == _MAX_ITERATION_COUNT:
            break
        try:
            candidate = _differentiate(likelihood, accepted[1])
            factor = factorize_information(candidate.information, candidate.second_moment, penalty)
        except HazardRangeError:
            break
        coef, derivatives = accepted[0], candidate
        iteration_count += 1

    diverging_columns = _select_names(names, is_diverging)
    variance = torch.cholesky_inverse(factor)
    return Solution(
        coef, variance, derivatives.log_likelihood, at_null, iteration_count, diverging_columns
    )
