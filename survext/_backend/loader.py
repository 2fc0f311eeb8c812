"""Selects the CPU instruction set."""

import os

from survext import _core


def select_cpu_target() -> _core.Target:
    """Returns the instruction set named by SURVEXT_CPU, or else the fastest one available."""
    targets = {target.name: target for target in _core.get_cpu_targets()}
    name = os.environ.get("SURVEXT_CPU") or list(targets)[-1]
    if name not in targets:
        raise ValueError(f"SURVEXT_CPU must be one of {list(targets)} here; got {name!r}")
    return targets[name]
