"""Checks of competing-risks labels, whose `event` is 0 for censoring and otherwise the cause."""

from torch import Tensor

from survext._common.outcomes import Outcomes, get_unmasked_rows
from survext._validation.outcomes import check_outcome_values
from survext._validation.violations import Violation, raise_if_invalid


def format_cause_rule(cause_count: int | str | None) -> str:
    limit = "1 up" if cause_count is None else f"1 to {cause_count}, the number of causes"
    return f"0 (censored) or a cause: a whole number from {limit}"


def find_invalid_cause_codes(
    event: Tensor, cause_count: int | None, active_mask: Tensor | bool = True
) -> Violation:
    """A `cause_count` of None accepts any positive whole number."""
    code = event if event.is_floating_point() else event.long()
    is_valid = (code >= 0) & (code % 1 == 0)
    if cause_count is not None:
        is_valid &= code <= cause_count
    return Violation(~is_valid & active_mask, "event", event, format_cause_rule(cause_count))


def check_cause_outcomes(outcomes: Outcomes, cause_count: int | None) -> Outcomes:
    """Raises InvalidValueError, or returns the outcomes with an event of any cause as True."""
    unmasked = get_unmasked_rows(outcomes)
    raise_if_invalid([find_invalid_cause_codes(outcomes.event, cause_count, unmasked)])
    all_causes = outcomes._replace(event=outcomes.event != 0)
    check_outcome_values(all_causes)
    return all_causes
