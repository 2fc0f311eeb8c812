"""Estimates the baseline hazard of a Cox model."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from survext._common.categories import find_stratum_names
from survext._common.conversion import ArrayLike, to_list
from survext._common.dtypes import get_result_dtype
from survext._common.outcomes import Outcomes
from survext._common.torch_internals import eager_only
from survext._validation.cox import move_cox_labels, validate_cox_log_hz, validate_cox_options
from survext._validation.outcomes import validate_outcomes
from survext._validation.policy import should_raise_on_invalid
from survext.ops import cox
from survext.ops.time_ranks import compute_time_ranks

# One stratum's dict of tensors, or a dict of those by stratum: an integer or a string.
Baseline = dict[Any, Any]


def has_many_strata(baseline: Any) -> bool:
    """Returns whether `baseline` is a dict by stratum. A stratum may itself be named "time"."""
    if not isinstance(baseline, Mapping) or not baseline:
        return False
    return "time" not in baseline or isinstance(baseline["time"], Mapping)


def find_representative_rows(outcomes: Outcomes) -> Tensor:
    """Returns a row for each distinct (stratum, time), ascending: an event, where there is one."""
    if outcomes.weight is not None:
        unmasked = outcomes.weight.nonzero()[:, 0]
        subset = outcomes._replace(start=None, weight=None).map(lambda field: field[unmasked])
        return unmasked[find_representative_rows(subset)]
    return compute_time_ranks(outcomes.event, outcomes.time, outcomes.strata, check=False).first_row


def accumulate_log_jumps(log_jump: Tensor) -> Tensor:
    """Returns the log cumulative hazard, from the log of its jumps along dimension 0."""
    # A parallel scan rounds each prefix differently. Carrying the value of the last jump forward
    # keeps the result exactly constant between jumps.
    log_hazard = log_jump.logcumsumexp(0).masked_fill(log_jump == -torch.inf, -torch.inf)
    return log_hazard.cummax(0).values


def _accumulate_survival(time: Tensor, log_jump: Tensor, dtype: torch.dtype) -> dict[str, Tensor]:
    log_hazard = accumulate_log_jumps(log_jump)
    survival = log_hazard.exp().neg().exp_().to(dtype)
    return {"time": time, "baseline_survival": survival, "log_cumulative_hazard": log_hazard}


def build_strata(
    log_jump: Tensor,
    row: Tensor,
    outcomes: Outcomes,
    accumulate: Callable[[Tensor, Tensor], dict[str, Tensor]],
    stratum_names: dict[int, str],
) -> Baseline:
    """Calls `accumulate(time, log_jump)` for each stratum. `row` has the representative rows.

    `stratum_names`, from `find_stratum_names`, replaces the codes of strings in the result.
    """
    distinct_time = outcomes.time.index_select(0, row)
    if outcomes.strata is None or not len(row):
        return accumulate(distinct_time, log_jump)

    labels, counts = outcomes.strata[row].long().unique_consecutive(return_counts=True)
    keys = [stratum_names.get(code, code) for code in to_list(labels)]
    if len(keys) == 1:
        stratum = keys[0] if isinstance(keys[0], str) else labels[0]
        return {**accumulate(distinct_time, log_jump), "stratum": stratum}
    sizes = to_list(counts)
    by_stratum = zip(keys, distinct_time.split(sizes), log_jump.split(sizes), strict=True)
    return {
        key: accumulate(stratum_time.clone(), stratum_jump)
        for key, stratum_time, stratum_jump in sorted(by_stratum, key=lambda each: each[0])
    }


def build_baseline(
    log_jumps: Tensor, outcomes: Outcomes, dtype: torch.dtype, stratum_names: dict[int, str]
) -> Baseline:
    """Returns the baseline from `log_jumps`, (n,): the log of the jump at each row's event."""
    row = find_representative_rows(outcomes)
    accumulate = functools.partial(_accumulate_survival, dtype=dtype)
    return build_strata(log_jumps.index_select(0, row), row, outcomes, accumulate, stratum_names)


@eager_only
def baseline_survival_function(
    log_hz: Tensor,
    event: ArrayLike,
    time: ArrayLike,
    strata: ArrayLike | None = None,
    checks: bool | None = None,
    start: ArrayLike | None = None,
    weight: ArrayLike | None = None,
    eval_time: ArrayLike | None = None,
    ties_method: str = "efron",
) -> Baseline:
    """The survival of a subject whose log relative hazard is 0, as R's `survfit` estimates it.

    Pass the training data, with the arguments that `neg_partial_log_likelihood` had.

    Args:
        log_hz: The trained model's log relative hazards: (n,), (n, 1), (n, n) or (n, K).
        event: 1 or True where the row ends in an event, 0 or False where it is censored.
        time: When the row ends.
        strata: Integers, strings or categories. Each stratum gets its own baseline.
        checks: On an invalid value, False gives a baseline of NaN. None and True raise ValueError
            on every device, because this function synchronizes with the device in any case.
        start: The row is at risk in (start, time].
        weight: Case weights. A row of weight 0 is ignored.
        eval_time: (K,) times of the columns of an (n, K) `log_hz`.
        ties_method: "efron" or "breslow".

    Returns:
        A dict of tensors: "time" (the distinct times, ascending), "baseline_survival" and, in
        float64, "log_cumulative_hazard". If `strata` has a single value, "stratum" holds it. If
        `strata` has several, the result is a dict from each stratum to a dict of the first three,
        in ascending order. Strings are stored as `str`.

    Example:
        >>> event, time = torch.tensor([1, 1]), torch.tensor([1, 2])
        >>> baseline_survival_function(torch.zeros(2), event, time)["baseline_survival"]
        tensor([0.6065, 0.2231])
    """
    outcomes = validate_outcomes(event, time, start, strata, weight, is_local=True)
    log_hz, eval_time = validate_cox_log_hz(log_hz, eval_time, len(outcomes.event))
    efron, _ = validate_cox_options(ties_method, "sum")
    check = should_raise_on_invalid(checks, on_cpu=True)
    eval_time, outcomes, _ = move_cox_labels(log_hz.device, eval_time, outcomes, check)

    log_jumps = cox.compute_log_jumps(log_hz, eval_time, outcomes, efron, check)
    return build_baseline(log_jumps, outcomes, get_result_dtype(log_hz), find_stratum_names(strata))
