"""The handling of invalid values and the reduction, which the reference losses share."""

from collections.abc import Callable

import torch
from torch import Tensor

from survext._common.dtypes import get_result_dtype
from survext._validation.violations import InvalidValueError


def get_log_zero(dtype: torch.dtype) -> float:
    """Returns a finite substitute for -inf, which would put NaN in second derivatives."""
    return torch.finfo(dtype).min / 4


def compute_reduced_loss(
    log_hz: Tensor,
    compute_terms_and_divisor: Callable[[], tuple[Tensor, Tensor]],
    reduction: str,
    check: bool,
) -> Tensor:
    """Unless `check` raises, an invalid value or a NaN term makes the loss and gradient all NaN."""
    try:
        terms, divisor = compute_terms_and_divisor()
    except InvalidValueError:
        if check:
            raise
        terms = log_hz.new_full(log_hz.shape[:1], torch.nan)
        divisor = log_hz.new_ones(())
    invalid = terms.isnan().any()
    # `log_hz` is squared so that the second derivatives are NaN too.
    nan_or_zero = torch.where(invalid, torch.nan, 0)
    terms = terms + torch.where(invalid, log_hz, 0).square().sum() * nan_or_zero
    if reduction == "sum":
        terms = terms.sum()
    elif reduction != "none":
        terms = terms.sum() / torch.where(divisor > 0, divisor, 1)
    return terms.to(get_result_dtype(log_hz))
