"""Warnings for invalid labels that a kernel found in a call that could not raise.

Under `checks=None`, a call on CUDA or under torch.compile gives a NaN loss for an invalid label,
because raising would synchronize. The kernel also sets one flag in host memory for each violated
rule. The next call reads the flags, which needs no synchronization, and warns.
"""

import warnings

from survext._core import Status
from survext._validation import (
    causes,
    cox,
    flexible,
    interval_censoring,
    outcomes,
    step_hazards,
    violations,
    weibull,
)

# By status bit: the argument, and the rule that it violates.
_RULES = {
    Status.invalid_weight: ("weight", violations.FINITE_AND_NON_NEGATIVE),
    Status.invalid_event: ("event", outcomes.EVENT_CODE),
    Status.invalid_time: ("time", violations.FINITE_AND_NON_NEGATIVE),
    Status.non_finite_start: ("start", violations.FINITE),
    Status.start_after_time: ("start", outcomes.NOT_AFTER_TIME),
    Status.event_at_start: ("start", outcomes.BEFORE_EVENT_TIME),
    Status.invalid_strata: ("strata", outcomes.INTEGER_VALUED),
    Status.weight_out_of_range: ("weight", cox.WEIGHT_RANGE),
    Status.inexact_time: ("an integer start or time", cox.EXACT_IN_FLOAT64),
    Status.non_finite_grid: ("eval_time", violations.FINITE),
    Status.unsorted_grid: ("each point of eval_time", violations.STRICTLY_INCREASING),
    Status.negative_grid: ("eval_time", flexible.NON_NEGATIVE),
    Status.event_at_zero: ("time", weibull.POSITIVE_EVENT_TIME),
    Status.late_grid: ("eval_time[0]", flexible.format_late_grid_rule("start")),
    Status.invalid_time_upper: ("time_upper", interval_censoring.NOT_BEFORE_TIME),
    Status.invalid_cuts: ("each point of cuts", step_hazards.CUT_RULE),
    Status.invalid_interval: ("interval", step_hazards.INTERVAL_RULE),
    Status.invalid_first_interval: ("first_interval", step_hazards.FIRST_INTERVAL_RULE),
    Status.invalid_cause: ("event", causes.format_cause_rule("C")),
}

_reported: set[Status] = set()


def warn_of_violations(status: int) -> None:
    """Warns of each rule in the `status` bits, once for each rule in a process."""
    for bit, (name, rule) in _RULES.items():
        if status & bit.value and bit not in _reported:
            _reported.add(bit)
            warnings.warn(
                f"survext returned a NaN loss in this or an earlier call: {name} must be {rule}. "
                "Pass checks=True to get the row in a ValueError, or checks=False for no warning",
                stacklevel=2,
            )


def handle_status(status: int, checks: bool | None) -> bool:
    """Acts on the status that a forward pass returned for the resolved `checks`.

    Warns if `checks` is None. Returns whether the caller must find the invalid value and raise.
    """
    if checks is None and status:
        warn_of_violations(status)
    return checks is True and status != 0
