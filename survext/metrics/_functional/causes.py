"""The `cause` argument of the metrics: which events are cases, and which are competing events."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from survext._common.conversion import to_tensor
from survext._common.outcomes import Outcomes
from survext._validation.arguments import validate_positive_int
from survext._validation.causes import find_invalid_cause_codes
from survext._validation.violations import Violation, raise_if_invalid

_SINGLE_CAUSE_RULE = (
    "0 (censored) or 1 (event) when cause is None. To score cause k of competing risks "
    "(survext.loss.competing_risks) pass cause=k, and for R's 1/2 coding pass event == 2"
)


class CauseLabels(NamedTuple):
    """Each tensor has shape (n,), and shares no memory with an argument."""

    cause: int
    code: Tensor  # int64: 0 for a censoring, and otherwise the cause of the event.
    is_case: Tensor  # An event of `cause`.
    is_competing: Tensor  # An event of any other cause.


def select_cause(
    estimate: Any, outcomes: Outcomes, cause: int | None, device: torch.device
) -> tuple[Tensor, Outcomes, CauseLabels | None]:
    """Returns the estimate of `cause`, the outcomes of all causes, and the labels on `device`.

    An (n, K, C) estimate becomes a differentiable (n, K) view, and `event` becomes True for an
    event of any cause. If `cause` is None, both are unchanged and there are no labels.
    """
    estimate, event = to_tensor("estimate", estimate), outcomes.event
    if cause is None:
        if estimate.ndim == 3:
            raise ValueError(
                f"estimate has shape {tuple(estimate.shape)}, but must have 1 or 2 dimensions. "
                "To score the (n, K, C) incidences of competing risks, pass cause"
            )
        if event.dtype != torch.bool:
            raise_if_invalid([Violation(event > 1, "event", event, _SINGLE_CAUSE_RULE)])
        return estimate, outcomes, None
    cause, cause_count = validate_positive_int("cause", cause), None
    if estimate.ndim == 3:
        cause_count = estimate.shape[2]
        if cause > cause_count:
            raise ValueError(
                f"cause must be from 1 to C = {cause_count}, for an estimate of shape (n, K, C) = "
                f"{tuple(estimate.shape)}; got {cause}"
            )
        estimate = estimate.select(2, cause - 1)
    if event.dtype == torch.bool and (cause_count or cause) > 1:
        raise ValueError(
            f"event is boolean, so it cannot hold the codes of {cause_count or cause} causes. "
            f"With cause={cause}, pass 0 for a censoring and otherwise the cause of the event"
        )
    raise_if_invalid([find_invalid_cause_codes(event, cause_count)])
    code = event.to(device, torch.int64, copy=True)
    is_event, is_case = code != 0, code == cause
    labels = CauseLabels(cause, code, is_case, is_competing=is_event & ~is_case)
    return estimate, outcomes._replace(event=is_event.to(event.device)), labels


def format_cause(labels: CauseLabels | None) -> str:
    """Returns " of cause k" for an error message, or "" without `cause`."""
    return "" if labels is None else f" of cause {labels.cause}"
