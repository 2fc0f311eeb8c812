"""Sums and differences of times that keep ties: 0.1 + 0.7 reaches 0.8, and 0.8 - 0.1 is 0.7."""

import torch
from torch import Tensor

from survext._common.time_dtypes import promote_to_64_bits

# Days in a week, months in a year, hours in a day, weeks in a year, minutes in an hour, and days in
# a year. 1461 = 4 * 365.25 serves days in years of 365.25 days, and in months of a twelfth of that.
_CALENDAR_DENOMINATORS = (7, 12, 24, 52, 60, 365, 1461)
_SAMPLE_SIZE = 256


def compute_rounding_error(times: Tensor) -> Tensor:
    """Returns, in float64, a bound on how far each finite time is from the number it represents.

    Whole numbers are exact. The bound for float64 also covers one addition in float64.
    """
    if not times.is_floating_point():
        return torch.zeros_like(times, dtype=torch.float64)
    magnitude = times.abs()
    if times.dtype == torch.float64:
        error = magnitude * 2.0**-50
    else:  # Just under half the spacing, so that a time plus its error rounds to that time.
        # ONNX has no nextafter. The increment is 0.625 to 1.25 spacings, so it rounds to one.
        spacing = (magnitude + magnitude * (0.625 * torch.finfo(times.dtype).eps)) - magnitude
        error = spacing.double() * (0.5 - 2.0**-20)
    return error.masked_fill_(times == times.round(), 0)


def add_times(origin: Tensor, duration: Tensor, error_sign: int = 1) -> Tensor:
    """Returns (n, T) sums of (n,) and (T,) times: int64 for integers, and otherwise float64.

    The rounding errors of both terms are added with `error_sign`. With 1, a step function that is
    evaluated at the result includes a step at the exact sum. With -1, its left limit excludes that
    step. 0 suits a continuous function.
    """
    first, second = promote_to_64_bits(origin, duration)
    if error_sign and first.is_floating_point():
        first = first.add(compute_rounding_error(origin), alpha=error_sign)
        second = second.add(compute_rounding_error(duration), alpha=error_sign)
    return first[:, None] + second


def round_up_origin(origin: Tensor) -> Tensor:
    """`add_times` for a duration of 0, with the shape of `origin`."""
    return add_times(origin, origin.new_zeros(1))[:, 0]


def _round_to_multiples(values: Tensor, error: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the nearest multiples of 1 / `scale`, and whether each is within `error`."""
    rounded = (values * scale).round_().div_(scale)
    return rounded, ((rounded - values).abs_() <= error) & (rounded > 0)


def _find_calendar_denominator(values: Tensor, error: Tensor) -> Tensor | None:
    """Returns the denominator that fits the most of a sample of `values`, if it fits over half."""
    sample = slice(None, None, len(values) // _SAMPLE_SIZE + 1)
    values, error = values[sample, None], error[sample, None]
    denominators = values.new_tensor(_CALENDAR_DENOMINATORS)
    _, is_close = _round_to_multiples(values, error, denominators)
    match_count, index = (is_close & (8 * error * denominators <= 1)).sum(0).max(0)
    return denominators[index] if 2 * match_count > len(values) else None


def subtract_times(time: Tensor, origin: Tensor, limit: Tensor | None = None) -> Tensor:
    """Returns (n,): `time - origin`, which must be positive, in int64 or float64.

    A difference that is within its rounding error of one of these becomes that value, in order of
    precedence: the scalar `limit`; a fraction with the calendar denominator that most differences
    share, such as 7 / 12; a short decimal.
    """
    difference = torch.sub(*promote_to_64_bits(time, origin))
    if not difference.is_floating_point():
        return difference
    error = compute_rounding_error(time).add_(compute_rounding_error(origin))
    # Multiples of 1 / decimal_scale are at least 8 errors apart. Powers of 10 up to 1e22 are exact.
    decimal_scale = torch.pow(10.0, (8 * error).log10_().neg_().floor_().clamp_(0, 22))
    result, is_shifted = difference, origin != 0
    for scale in (decimal_scale, _find_calendar_denominator(difference, error)):
        if scale is not None:
            rounded, is_close = _round_to_multiples(difference, error, scale)
            result = rounded.where(is_close & is_shifted, result)
    if limit is None:
        return result
    is_at_limit = (difference - limit).abs_() <= error + compute_rounding_error(limit)
    return torch.where(is_at_limit, limit.double(), result)
