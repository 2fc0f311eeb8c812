"""Confidence intervals and p-values of any MetricResult, from its influences or by resampling.

K can be as large as n, so loops over times and resamples write into preallocated outputs. Small
results kept in a list between large temporaries would fragment the heap, by gigabytes.
"""

import sys
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from survext._common.time_dtypes import round_to_common_dtype
from survext._validation.arguments import validate_alpha, validate_choice, validate_positive_int
from survext.metrics._functional.distributions import (
    compute_normal_critical_value,
    compute_normal_tail,
    compute_student_tail,
)
from survext.metrics._functional.result import MetricResult, Result

_MAX_CPU_CHUNK_ELEMENTS, _MAX_GPU_CHUNK_ELEMENTS = 2**19, 2**23
_PROGRESS_INTERVAL_SECONDS = 0.2


class Resampling(NamedTuple):
    resample_count: int
    show_progress: bool


def resolve_resampling(
    method: str, analytic_methods: tuple[str, ...], n_bootstraps: int, progress: bool
) -> Resampling | None:
    """Validates `method`, and returns None unless it is "bootstrap"."""
    if validate_choice("method", method, (*analytic_methods, "bootstrap")) != "bootstrap":
        return None
    return Resampling(validate_positive_int("n_bootstraps", n_bootstraps), progress)


def _validate_alternative(alternative: str) -> str:
    return validate_choice("alternative", alternative, ("two_sided", "less", "greater"))


def _iterate_time_slices(value: Tensor, elements_per_time: int) -> Iterator[slice]:
    max_elements = _MAX_CPU_CHUNK_ELEMENTS if value.is_cpu else _MAX_GPU_CHUNK_ELEMENTS
    time_count, chunk_size = len(value), max(1, max_elements // elements_per_time)
    return (slice(first, first + chunk_size) for first in range(0, time_count, chunk_size))


def _iterate_resamples(resampling: Resampling) -> Iterator[int]:
    """Yields the index of each resample, and reports progress on standard error if requested."""
    last_report_time = time.monotonic()
    for index in range(resampling.resample_count):
        yield index
        is_last = index + 1 == resampling.resample_count
        is_due = time.monotonic() > last_report_time + _PROGRESS_INTERVAL_SECONDS
        if resampling.show_progress and (is_last or is_due):
            last_report_time = time.monotonic()
            message = f"\rResampling: {index + 1}/{resampling.resample_count}"
            print(message, end="\n" if is_last else "", file=sys.stderr, flush=True)


def _compute_influence_variances(*results: MetricResult) -> Tensor:
    """Returns (1, K) for one result. For two, returns (3, K): each one's, then the difference's."""
    first = results[0]
    norms = first.value.new_empty(2 * len(results) - 1, len(first.value))
    for time_slice in _iterate_time_slices(first.value, first.subject_count):
        influences = [result.compute_influence(time_slice).to(norms) for result in results]
        influences += [influences[0] - other for other in influences[1:]]
        for norm, influence in zip(norms, influences, strict=True):
            norm[time_slice] = torch.linalg.vector_norm(influence, dim=1)
    return norms.square()


def _compute_standard_error(result: MetricResult) -> Tensor:
    return (_compute_influence_variances(result)[0] + result.compute_variance_correction()).sqrt()


def _is_at_least(replicate: Tensor, observed: Tensor) -> Tensor:
    """The tolerance covers equal values that were summed in a different order, in float32."""
    return replicate >= observed - (1e-12 + 2e-7 * observed.abs())


def _compute_monte_carlo_p_value(extreme_count: Tensor, defined_count: Tensor) -> Tensor:
    """Counts the observed value as one more replicate, so that the p-value is never 0."""
    return (1 + extreme_count).double() / (1 + defined_count)


def _to_output(result: MetricResult, values: Tensor) -> Tensor:
    return result.to_output_tensor(torch.where(result.value.isnan(), torch.nan, values))


def _compute_normal_limits(result: MetricResult, tail_probability: float) -> Tensor:
    margin = compute_normal_critical_value(tail_probability) * _compute_standard_error(result)
    return result.value + torch.stack([-margin, margin])


def _compute_percentile_limits(
    result: MetricResult, tail_probability: float, resampling: Resampling
) -> Tensor:
    """Adds z^2 * the variance correction to each limit's squared distance from the value."""
    value = result.value
    replicates = value.new_empty(resampling.resample_count, len(value))
    for index in _iterate_resamples(resampling):
        replicates[index] = result.compute_resampled(result.draw_bootstrap_counts())
    levels = value.new_tensor([tail_probability, 1 - tail_probability])
    limits = value.new_empty(2, len(value))
    for time_slice in _iterate_time_slices(value, resampling.resample_count):
        limits[:, time_slice] = replicates[:, time_slice].nanquantile(levels, 0)
    distance = (limits - value).abs()
    critical_value = compute_normal_critical_value(tail_probability)
    widened = (distance**2 + critical_value**2 * result.compute_variance_correction()).sqrt()
    return limits + (widened - distance) * value.new_tensor([[-1], [1]])


def select_limits_function(
    resampling: Resampling | None,
) -> Callable[[MetricResult, float], Tensor]:
    if resampling is None:
        return _compute_normal_limits
    return lambda result, tail: _compute_percentile_limits(result, tail, resampling)


def compute_confidence_interval(
    result: Result,
    compute_limits: Callable[[Result, float], Tensor],
    alpha: float,
    alternative: str,
) -> Tensor:
    """Returns (2, K) limits in [0, 1].

    `compute_limits(result, tail_probability)` returns the (2, K) limits that each exclude that
    probability. A NaN limit becomes 0 or 1, unless the value itself is NaN.
    """
    validate_alpha(alpha)
    alternative = _validate_alternative(alternative)
    tail_probability = alpha / 2 if alternative == "two_sided" else alpha
    lower, upper = compute_limits(result, tail_probability).clamp(0, 1)
    lower = torch.zeros_like(lower) if alternative == "less" else lower.nan_to_num(0)
    upper = torch.ones_like(upper) if alternative == "greater" else upper.nan_to_num(1)
    return _to_output(result, torch.stack([lower, upper]))


def _select_p_value(greater: Tensor, less: Tensor, alternative: str) -> Tensor:
    if alternative == "two_sided":
        return (2 * greater.minimum(less)).clamp_max(1)
    return greater if alternative == "greater" else less


def compute_normal_p_value(result: MetricResult, null_value: float, alternative: str) -> Tensor:
    """Returns (K,): a Wald test of the hypothesis that the metric equals `null_value`."""
    alternative = _validate_alternative(alternative)
    statistic = (result.value - null_value) / _compute_standard_error(result)
    greater, less = compute_normal_tail(torch.stack([statistic, -statistic])).nan_to_num(1)
    return _to_output(result, _select_p_value(greater, less, alternative))


def compute_randomization_p_value(
    result: MetricResult, alternative: str, resampling: Resampling
) -> Tensor:
    """Returns (K,): a test of the hypothesis that the estimate is independent of the outcomes."""
    alternative = _validate_alternative(alternative)
    signs = result.value.new_tensor([[1], [-1]])
    observed = signs * result.value
    extreme_count = torch.zeros_like(observed, dtype=torch.int64)
    defined_count = torch.zeros_like(result.value, dtype=torch.int64)
    for _ in _iterate_resamples(resampling):
        replicate = result.sample_null_distribution()
        extreme_count += _is_at_least(signs * replicate, observed)
        defined_count += ~replicate.isnan()
    greater, less = _compute_monte_carlo_p_value(extreme_count, defined_count)
    return _to_output(result, _select_p_value(greater, less, alternative))


def _check_pairing(first: MetricResult, second: MetricResult) -> None:
    second_arguments = second.get_pairing_arguments()
    for name, first_value in first.get_pairing_arguments().items():
        second_value = second_arguments[name]
        if isinstance(first_value, Tensor) and isinstance(second_value, Tensor):
            second_value = second_value.to(first_value.device)
            is_equal = torch.equal(*round_to_common_dtype(first_value, second_value))
        else:
            is_equal = type(first_value) is type(second_value) and bool(first_value == second_value)
        if not is_equal:
            raise ValueError(f"the two metrics must have been called with the same {name}")


def _resample_pair(
    first: MetricResult, second: MetricResult, resampling: Resampling
) -> tuple[Tensor, Tensor]:
    """Evaluates both results on the same resamples, omitting undefined values.

    Returns the (3, K) variances of `first`, `second` and `first - second`, and the (resamples, K)
    deviations of `first - second` from its observed value.
    """

    def stack_with_difference(first_value: Tensor, second_value: Tensor) -> Tensor:
        second_value = second_value.to(first_value)
        return torch.stack([first_value, second_value, first_value - second_value])

    observed = stack_with_difference(first.value, second.value)
    difference_deviations = observed.new_empty(resampling.resample_count, len(first.value))
    defined_count, total, squared_total = observed.new_zeros(3, *observed.shape)
    for index in _iterate_resamples(resampling):
        counts = first.draw_bootstrap_counts()
        replicates = (
            first.compute_resampled(counts),
            second.compute_resampled(counts.to(second.value)),
        )
        deviation = stack_with_difference(*replicates) - observed
        difference_deviations[index] = deviation[2]
        defined_count += ~deviation.isnan()
        total += deviation.nan_to_num_()
        squared_total += deviation.square()
    variances = squared_total / defined_count - (total / defined_count).square()
    return variances.clamp_min(0), difference_deviations


def compute_comparison_p_value(
    first: MetricResult, second: MetricResult, higher_is_better: bool, resampling: Resampling | None
) -> Tensor:
    """Returns (K,): a one-sided test, paired by subject, of `first` being better than `second`."""
    _check_pairing(first, second)
    sign = 1 if higher_is_better else -1
    difference = sign * (first.value - second.value.to(first.value))
    if resampling is None:
        variances, deviations = _compute_influence_variances(first, second), None
    else:
        variances, deviations = _resample_pair(first, second, resampling)
    first_variance, second_variance, paired_variance = variances
    # Pairing is assumed to cancel the same fraction of the correction as of the total variance.
    second_correction = second.compute_variance_correction().to(difference)
    correction = first.compute_variance_correction() + second_correction
    fraction = (paired_variance + correction) / (first_variance + second_variance + correction)
    standard_error = (paired_variance + correction * fraction.nan_to_num()).sqrt()
    if deviations is None:
        p_value = compute_student_tail(difference / standard_error, max(1, first.subject_count - 1))
    else:
        # Shrinking the observed difference is equivalent to correcting the replicates' variance.
        threshold = difference * (paired_variance.sqrt() / standard_error).nan_to_num(1)
        extreme_count = _is_at_least(deviations.mul_(sign), threshold).count_nonzero(0)
        p_value = _compute_monte_carlo_p_value(
            extreme_count, (~deviations.isnan()).count_nonzero(0)
        )
    is_identical = (difference == 0) & (paired_variance == 0)
    p_value = p_value.masked_fill(is_identical, 1).nan_to_num(1)
    return first.to_output_tensor(p_value.masked_fill(difference.isnan(), torch.nan))
