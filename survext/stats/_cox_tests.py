"""Chi-squared tests for a linear Cox model, among them the test of proportional hazards."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from survext._common.outcomes import Outcomes, get_unmasked_rows
from survext._common.time_dtypes import promote_to_64_bits
from survext._validation.arguments import validate_choice
from survext.stats._chi_squared import compute_chi_squared_tail
from survext.stats._cox_likelihood import CoxLikelihood
from survext.stats._cox_solver import factorize_information
from survext.stats.cox_tables import GlobalTest, ProportionalHazardsTest

Transform = str | Callable[[Tensor], Tensor]

_TRANSFORMS = ("km", "rank", "identity", "log")
# A variance below this fraction of the second moment that it was computed from is rounding error.
_RANK_TOLERANCE = 1e-12


def make_test(statistic: float, degrees_of_freedom: float) -> GlobalTest:
    statistic = max(statistic, 0.0)  # Rounding can make a likelihood ratio of 0 negative.
    value = torch.tensor(statistic, dtype=torch.float64, device="cpu")
    p_value = compute_chi_squared_tail(value, degrees_of_freedom).item()
    return GlobalTest(statistic, degrees_of_freedom, p_value)


def compute_quadratic_form(
    vector: Tensor, covariance: Tensor, second_moment: Tensor | None = None
) -> tuple[float, int]:
    """Returns vector' covariance^-1 vector, by a pseudoinverse, and the rank of `covariance`."""
    second_moment = covariance.diagonal() if second_moment is None else second_moment
    scale = torch.where(second_moment > 0, second_moment.rsqrt(), 0)
    eigenvalues, eigenvectors = torch.linalg.eigh(covariance * scale * scale[:, None])
    is_positive = eigenvalues > _RANK_TOLERANCE
    terms = ((vector * scale) @ eigenvectors).square() / eigenvalues
    return terms[is_positive].sum().item(), int(is_positive.sum())


def _transform_times(transform: Transform, outcomes: Outcomes, group_row: Tensor) -> Tensor:
    """Returns the transformed time of each of `group_row`. Strata and weights have no effect."""
    group_time = outcomes.time[group_row]
    if callable(transform):
        transformed = torch.as_tensor(transform(group_time.double())).to(group_time.device)
        if transformed.shape != group_time.shape:
            raise ValueError(
                f"transform must return the shape of its argument, {tuple(group_time.shape)}; "
                f"got {tuple(transformed.shape)}"
            )
        return transformed.detach().double()
    transform = validate_choice("transform", transform, _TRANSFORMS)
    if transform in ("identity", "log"):
        return group_time.double().log() if transform == "log" else group_time.double()

    unmasked = get_unmasked_rows(outcomes)
    start = outcomes.time[:0] if outcomes.start is None else outcomes.start[unmasked]
    start, time, group_time = promote_to_64_bits(start, outcomes.time[unmasked], group_time)
    distinct_time, time_index, exit_count = time.unique(return_inverse=True, return_counts=True)
    earlier_exit_count = exit_count.cumsum(0) - exit_count
    if transform == "rank":
        transformed = earlier_exit_count + (exit_count + 1).double() / 2
    else:
        entry_count: Tensor | int = len(time)
        if outcomes.start is not None:
            entry_count = torch.searchsorted(start.sort().values, distinct_time)
        event_count = time_index[outcomes.event[unmasked] == 1].bincount(minlength=len(exit_count))
        hazard = event_count.double() / (entry_count - earlier_exit_count).clamp_min(1)
        transformed = 1 - pad((1 - hazard).cumprod(0)[:-1], (1, 0), value=1)
    return transformed[torch.searchsorted(distinct_time, group_time)]


def run_proportional_hazards_test(
    likelihood: CoxLikelihood,
    coef: Tensor,
    penalty: float,
    transform: Transform,
    names: list[str],
) -> ProportionalHazardsTest:
    """The score test for the added columns x * g(t), where g is `transform`.

    With I_k the information matrix in which each event's term is scaled by g(t)**k, their score has
    the covariance I_2 - I_1 (I_0 + penalty)^-1 I_1.
    """
    group_row = likelihood.event_row[likelihood.group_size.cumsum(0) - 1]
    factor = _transform_times(transform, likelihood.outcomes, group_row)
    if not factor.isfinite().all():
        time = likelihood.outcomes.time[group_row][~factor.isfinite()][0].item()
        raise ValueError(f"transform={transform!r} is not finite at the event time {time}")
    if factor.min() == factor.max():
        raise ValueError(
            f"transform={transform!r} has one value, {factor[0].item()}, at every event time. The "
            "test needs at least two"
        )
    factor = factor - factor @ likelihood.group_weight / likelihood.group_weight.sum()

    evaluation = likelihood.evaluate(coef)
    moments = likelihood.compute_moments(evaluation)
    fitted_information = likelihood.compute_information(
        likelihood.compute_row_score(evaluation), moments
    )
    cholesky_factor = factorize_information(*fitted_information, penalty)
    row_score = likelihood.compute_row_score(evaluation, factor)
    score = row_score @ likelihood.x
    cross_information, _ = likelihood.compute_information(row_score, moments, factor)
    row_score = likelihood.compute_row_score(evaluation, factor.square())
    information, second_moment = likelihood.compute_information(row_score, moments, factor.square())
    projection = torch.linalg.solve_triangular(cholesky_factor, cross_information, upper=False)
    covariance = information - projection.T @ projection

    is_testable = covariance.diagonal() > _RANK_TOLERANCE * second_moment
    statistic = torch.where(is_testable, score.square() / covariance.diagonal(), torch.nan)
    quadratic_form, rank = compute_quadratic_form(score, covariance, second_moment)
    global_statistic = coef.new_tensor(quadratic_form if rank else torch.nan)
    return ProportionalHazardsTest(
        names=names,
        statistic=statistic,
        p_value=compute_chi_squared_tail(statistic, 1),
        global_statistic=global_statistic,
        global_p_value=compute_chi_squared_tail(global_statistic, rank),
        degrees_of_freedom=rank,
    )
