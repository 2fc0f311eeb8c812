"""The `event` column of a table: an indicator, or the codes of competing causes."""

from typing import Any

import torch
from torch import Tensor

from survext._common.conversion import to_tensor
from survext._common.dtypes import NUMERIC_OR_BOOL_DTYPES
from survext._validation.arguments import validate_positive_int, validate_row_vector
from survext._validation.causes import find_invalid_cause_codes
from survext._validation.outcomes import find_invalid_event_codes
from survext._validation.violations import Violation, raise_if_invalid

_SINGLE_CAUSE_RULE = (
    "0 (censored) or 1 (event) when cause_count is None. For competing risks "
    "(survext.loss.competing_risks) pass cause_count, and for R's 1/2 coding pass event == 2"
)


def convert_event(
    event: Any, cause_count: int | None, device: torch.device, row_count: int
) -> Tensor:
    """Returns (row_count,) valid values: bool if `cause_count` is None, and otherwise int64."""
    column = to_tensor("event", event)
    column = validate_row_vector("event", column, NUMERIC_OR_BOOL_DTYPES, row_count).to(device)
    if cause_count is None:
        is_invalid = find_invalid_event_codes(column).invalid
        raise_if_invalid([Violation(is_invalid, "event", column, _SINGLE_CAUSE_RULE)])
        return column == 1
    cause_count = validate_positive_int("cause_count", cause_count)
    raise_if_invalid([find_invalid_cause_codes(column, cause_count)])
    return column.long()
