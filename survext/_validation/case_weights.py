"""Checks of the `case_weight` argument of the AUC, the Brier score and the censoring weights."""

from typing import Any

from torch import Tensor

from survext._common.conversion import to_squeezed_tensor
from survext._common.dtypes import NUMERIC_OR_BOOL_DTYPES
from survext._common.outcomes import Outcomes
from survext._validation.arguments import validate_row_vector
from survext._validation.columns import convert_outcomes
from survext._validation.outcomes import check_outcome_values
from survext._validation.row_order import validate_row_order
from survext._validation.violations import (
    InvalidValueError,
    find_negative_or_non_finite,
    raise_if_invalid,
)


def convert_weighted_outcomes(event: Any, time: Any, start: Any, case_weight: Any) -> Outcomes:
    """`convert_outcomes`, with `case_weight` as the weight and under that name in errors."""
    validate_row_order(time=time, case_weight=case_weight)
    outcomes = convert_outcomes(event, time, start)
    if case_weight is None:
        return outcomes
    weight, row_count = to_squeezed_tensor("case_weight", case_weight), len(outcomes.time)
    weight = validate_row_vector("case_weight", weight, NUMERIC_OR_BOOL_DTYPES, row_count)
    return outcomes._replace(weight=weight)


def find_weighted_rows(outcomes: Outcomes) -> Tensor:
    """Returns the indices of the rows of non-zero weight. Raises InvalidValueError if invalid."""
    assert outcomes.weight is not None
    raise_if_invalid([find_negative_or_non_finite("case_weight", outcomes.weight)])
    check_outcome_values(outcomes)
    rows = outcomes.weight.nonzero()[:, 0]
    if len(rows) == 0:
        raise InvalidValueError("case_weight must have at least 1 positive value; got none")
    return rows
