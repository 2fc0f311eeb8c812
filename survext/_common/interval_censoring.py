"""The likelihood of an event that is known only to lie in (time, time_upper].

Its term, -log((S(time) - S(time_upper)) / S(start)), is that of a row censored at `time`, plus
-log(1 - exp(-H)), where H is the integral of the hazard over (time, time_upper]. No two survival
probabilities are subtracted, so a narrow interval loses no accuracy.
"""

import torch
from torch import Tensor

from survext._common.outcomes import Outcomes, get_unmasked_rows
from survext._common.time_dtypes import promote_time_dtypes

_NEGLIGIBLE_LOG = -40.0  # Below it, 1 - exp(-H) rounds to H.


def _find_inexact_events(outcomes: Outcomes, time_upper: Tensor) -> Tensor:
    return (outcomes.event == 1) & torch.lt(*promote_time_dtypes(outcomes.time, time_upper))


def censor_inexact_events(outcomes: Outcomes, time_upper: Tensor | None) -> Outcomes:
    """Returns `outcomes` with each event that has time < time_upper censored at `time`."""
    if time_upper is None:
        return outcomes
    is_inexact = _find_inexact_events(outcomes, time_upper)
    return outcomes._replace(event=outcomes.event.masked_fill(is_inexact, 0))


def split_censoring_intervals(outcomes: Outcomes, time_upper: Tensor) -> tuple[Outcomes, Outcomes]:
    """Returns `censor_inexact_events`, and each finite (time, time_upper] as a censored row.

    The rows of the second result that have no such interval have a duration of 0.
    """
    has_interval = _find_inexact_events(outcomes, time_upper) & get_unmasked_rows(outcomes)
    has_interval = has_interval & time_upper.isfinite()
    lower, upper = (
        torch.where(has_interval, bound, 0)
        for bound in promote_time_dtypes(outcomes.time, time_upper)
    )
    intervals = Outcomes(event=torch.zeros_like(has_interval), time=upper, start=lower)
    return censor_inexact_events(outcomes, time_upper), intervals


def compute_interval_term(log_integral: Tensor) -> Tensor:
    """Returns -log(1 - exp(-H)) from log H, with finite derivatives for any finite value."""
    # Each branch gets an argument in its own range, so that the other's derivative is not NaN.
    is_small = log_integral < 0
    small = torch.where(is_small, log_integral, 0).clamp_min(_NEGLIGIBLE_LOG).exp()
    large = torch.where(is_small, 0, log_integral).clamp_max(-_NEGLIGIBLE_LOG).exp()
    term = torch.where(is_small, -(-(-small).expm1()).log(), -(-(-large).exp()).log1p())
    return torch.where(log_integral < _NEGLIGIBLE_LOG, -log_integral, term)
