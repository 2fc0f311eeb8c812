"""The labels of a batch: each row's event indicator, time interval, stratum and weight."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from survext._common.time_dtypes import promote_time_dtypes


class Outcomes(NamedTuple):
    """Validated labels, each of shape (n,). Read the fields by name: more may be added.

    Where a function accepts T outcomes, a field is (n, T), or (n,) if they share it.
    """

    event: Tensor
    time: Tensor
    start: Tensor | None = None
    strata: Tensor | None = None
    weight: Tensor | None = None

    def map(self, function: Callable[[Tensor], Tensor]) -> "Outcomes":
        """Applies `function` to each field that is not None."""
        return Outcomes(*[None if field is None else function(field) for field in self])  # type: ignore[arg-type]

    def get_outcome_count(self) -> int:
        return self.event.shape[1] if self.event.ndim == 2 else 1

    def select_column(self, column: int) -> "Outcomes":
        return self.map(lambda field: field[:, column] if field.ndim == 2 else field)

    def broadcast_columns(self) -> "Outcomes":
        """Returns views of one shape: (n, T) if any field has columns, and otherwise (n,)."""
        shapes = [field.shape for field in self if field is not None and field.ndim == 2]
        if not shapes:
            return self
        return self.map(
            lambda field: field if field.ndim == 2 else field[:, None].expand(shapes[0])
        )

    def is_on(self, device: torch.device) -> bool:
        for field in self:  # noqa: SIM110  A generator would take twice as long.
            if field is not None and field.device != device:
                return False
        return True

    def to(self, device: torch.device) -> "Outcomes":
        return self if self.is_on(device) else self.map(lambda field: field.to(device))


def get_outcomes(inputs: Any) -> Outcomes:
    """Returns the fields of the same names in a loss's inputs, with (n, 1) flattened to (n,)."""
    return Outcomes._make(getattr(inputs, name) for name in Outcomes._fields).map(Tensor.flatten)


def get_unmasked_rows(outcomes: Outcomes) -> Tensor:
    """Returns an (n,) mask of the rows of non-zero weight. Other rows are ignored."""
    if outcomes.weight is None:
        return torch.ones_like(outcomes.event, dtype=torch.bool)
    return outcomes.weight != 0


def get_start_or_zeros(outcomes: Outcomes) -> Tensor:
    return torch.zeros_like(outcomes.time) if outcomes.start is None else outcomes.start


def get_active_rows(outcomes: Outcomes) -> Tensor:
    """Returns an (n, 1) mask of the rows that add a term to a full likelihood.

    These are the unmasked rows, except censored rows with `start == time`.
    """
    start, time = promote_time_dtypes(get_start_or_zeros(outcomes), outcomes.time)
    return (get_unmasked_rows(outcomes) & ((outcomes.event == 1) | (start < time)))[:, None]


def select_cause_rows(event: Tensor, cause: int) -> Tensor:
    """Returns `event == cause`, without rounding or wrapping `cause` to a narrow dtype."""
    return (event.float() if event.dtype.itemsize < 4 else event) == cause
