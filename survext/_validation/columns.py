"""Validation of per-row arguments that may be tensors, NumPy arrays, pandas columns or lists."""

from typing import Any

import torch
from torch import Tensor

from survext._common.categories import requires_encoding
from survext._common.conversion import to_squeezed_tensor, to_tensor, to_time_tensor
from survext._common.dtypes import NUMERIC_DTYPES
from survext._common.outcomes import Outcomes
from survext._validation.arguments import validate_row_vector
from survext._validation.outcomes import validate_outcome_columns, validate_outcomes
from survext._validation.row_order import validate_row_order


def convert_column(
    name: str, values: Any, device: torch.device, row_count: int | None = None
) -> Tensor:
    """Returns a numeric (n,) tensor on `device`, from a scalar or from shape (n,) or (n, 1)."""
    tensor = to_tensor(name, values)
    return validate_row_vector(name, tensor, NUMERIC_DTYPES, row_count).to(device)


def convert_outcomes(
    event: Any,
    time: Any,
    start: Any = None,
    strata: Any = None,
    weight: Any = None,
    allow_many: bool = False,
    is_local: bool = False,
) -> Outcomes:
    """Converts the columns to tensors, and validates their shapes and dtypes as the losses do.

    With `allow_many`, `event` may be (n, T). `is_local` is as in `convert_strata`.
    """

    def convert_optional(name: str, values: Any) -> Tensor | None:
        return None if values is None else to_squeezed_tensor(name, values)

    validate_row_order(event=event, time=time, start=start, strata=strata, weight=weight)
    time = to_squeezed_tensor("time", time)
    if start is not None:
        start = to_time_tensor("start", start, time)
    validate = validate_outcome_columns if allow_many else validate_outcomes
    return validate(
        event=to_squeezed_tensor("event", event),
        time=time,
        start=convert_optional("start", start),
        strata=strata if requires_encoding(strata) else convert_optional("strata", strata),
        weight=convert_optional("weight", weight),
        is_local=is_local,
    )
