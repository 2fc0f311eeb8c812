"""The meaning of the `checks` argument: when an invalid value raises, and when it gives NaN."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from survext._common.outcomes import Outcomes


class CheckPolicy(NamedTuple):
    on_device: bool | None  # What `resolve_checks` gives for the loss's device.
    before_transfer: bool  # Whether arguments on the CPU are checked before they move there.


def resolve_checks(checks: bool | None, on_cpu: bool) -> bool | None:
    """Returns True to raise for an invalid value, False to give NaN, or None for NaN and a warning.

    `checks=None` raises only where that needs no synchronization: in eager mode on the CPU.
    """
    if checks is None:
        return True if on_cpu and not torch.compiler.is_compiling() else None
    if not isinstance(checks, bool):
        raise TypeError(f"checks must be True, False or None; got {checks!r}")
    return checks


def should_raise_on_invalid(checks: bool | None, on_cpu: bool) -> bool:
    return resolve_checks(checks, on_cpu) is True


def resolve_check_policy(checks: bool | None, device: torch.device) -> CheckPolicy:
    on_device = resolve_checks(checks, on_cpu=device.type == "cpu")
    return CheckPolicy(
        on_device=on_device,
        before_transfer=on_device is None and should_raise_on_invalid(checks, on_cpu=True),
    )


def move_outcomes(
    outcomes: Outcomes, device: torch.device, check_values: Callable[[Outcomes], None] | None
) -> Outcomes:
    """Moves `outcomes` to `device`, after calling `check_values` on the fields on the CPU."""
    if outcomes.is_on(device):
        return outcomes
    event, time, weight = outcomes.event, outcomes.time, outcomes.weight
    start, strata = outcomes.start, outcomes.strata
    # Which rows are masked is unknown on the CPU if `weight` is already on the device.
    if check_values is not None and (weight is None or weight.is_cpu):
        check_values(
            Outcomes(
                event=event if event.is_cpu else torch.zeros_like(event, device="cpu"),
                time=time if time.is_cpu else torch.zeros_like(time, device="cpu"),
                start=start if start is not None and start.is_cpu and time.is_cpu else None,
                strata=strata if strata is not None and strata.is_cpu else None,
                weight=weight,
            )
        )
    return outcomes.to(device)
