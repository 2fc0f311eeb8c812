"""The survival curves of the full likelihoods at as many times as columns, against a copy."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from bench.losses import COPY
from bench.workload import Implementation, Workload, make_cohort
from survext.loss import discrete, piecewise, survival


def _predict_flexible(log_hz: Tensor, eval_time: Tensor, **_: Tensor) -> Tensor:
    return survival.survival_function(log_hz, eval_time * 0.99, eval_time)


def _predict_conditional(
    relative_time: bool, log_hz: Tensor, eval_time: Tensor, time: Tensor, **_: Tensor
) -> Tensor:
    return survival.survival_function(
        log_hz, eval_time * 0.99, eval_time, given=time / 2, relative_time=relative_time
    )


def _predict_piecewise(log_hz: Tensor, eval_time: Tensor, **_: Tensor) -> Tensor:
    return piecewise.survival_function(log_hz, eval_time * 0.99, eval_time[1:])


def list_workloads(device: torch.device) -> Iterator[Workload]:
    row_count = 10**6 if device.type == "cuda" else 300_000
    implementations: dict[str, Implementation] = {
        "flexible curves {}": _predict_flexible,
        "flexible curves {}, given": partial(_predict_conditional, False),
        "flexible curves {}, relative_time": partial(_predict_conditional, True),
        "piecewise curves {}": _predict_piecewise,
        "discrete curves {}": lambda log_hz, **_: discrete.survival_function(log_hz),
    }
    make_inputs = partial(make_cohort, row_count, 150, ("eval_time",))
    for name, implementation in implementations.items():
        size = f"{row_count} x 150"
        yield Workload(name.format(size), make_inputs, implementation, [COPY], backward=False)
