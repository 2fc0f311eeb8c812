"""Estimates the baselines of the cause-specific Cox model and of the Fine-Gray model."""

import functools
import warnings

import torch
from torch import Tensor

from survext._common.categories import find_stratum_names
from survext._common.conversion import ArrayLike
from survext._common.dtypes import get_result_dtype
from survext._common.outcomes import Outcomes
from survext._common.retention import compute_retention
from survext._common.torch_internals import eager_only
from survext._validation.competing_risks import (
    check_cause_values,
    move_cause_labels,
    select_cause,
    validate_cause,
    validate_cause_log_hz,
    validate_fine_gray_log_hz,
)
from survext._validation.cox import validate_cox_options
from survext._validation.outcomes import validate_outcomes
from survext._validation.policy import should_raise_on_invalid
from survext.curves._incidence import integrate_incidence
from survext.curves.baseline import (
    Baseline,
    accumulate_log_jumps,
    build_strata,
    find_representative_rows,
)
from survext.ops import cox, fine_gray


def _accumulate_causes(time: Tensor, log_jump: Tensor, dtype: torch.dtype) -> dict[str, Tensor]:
    """Returns one stratum's baseline, from the (times, C) logarithms of the hazards' jumps."""
    log_hazard = accumulate_log_jumps(log_jump)
    incidence = integrate_incidence(log_jump.T[:, None])[:, 0, 1:].T
    return {
        "time": time,
        "baseline_hazard": log_jump.exp().to(dtype),
        "baseline_cumulative_hazard": log_hazard.exp().to(dtype),
        "baseline_survival": log_hazard.exp().sum(1).neg().exp().to(dtype),
        "baseline_cif": incidence.contiguous().to(dtype),
        "log_hazard": log_jump.clone(),
        "log_cumulative_hazard": log_hazard,
    }


@eager_only
def baseline_cumulative_incidence_function(
    log_hz: Tensor,
    event: ArrayLike,
    time: ArrayLike,
    strata: ArrayLike | None = None,
    checks: bool | None = None,
    start: ArrayLike | None = None,
    weight: ArrayLike | None = None,
    ties_method: str = "efron",
    eval_time: ArrayLike | None = None,
) -> Baseline:
    """The hazards and incidences of a subject whose log relative hazards are all 0.

    Pass the training data, with the arguments that the cause-specific loss had.

    Args:
        log_hz: The trained model's log relative hazards: (n, C), or (n, K, C) with `eval_time`.
        event: 0 where the row is censored, and otherwise its cause, from 1 to C.
        time: When the row ends.
        strata: Integers, strings or categories. Each stratum gets its own baseline.
        checks: On an invalid value, False gives a baseline of NaN. None and True raise ValueError.
        start: The row is at risk in (start, time].
        weight: Case weights. A row of weight 0 is ignored.
        ties_method: "efron" or "breslow".
        eval_time: (K,) times of an (n, K, C) `log_hz`.

    Returns:
        A dict of tensors. "time" has the R distinct times, ascending, and "baseline_survival" the
        event-free survival at each. "baseline_hazard" (the jumps), "baseline_cumulative_hazard"
        and "baseline_cif" are (R, C). Predictions read "log_hazard" and "log_cumulative_hazard",
        their float64 logarithms, which a constant in `log_hz` cannot overflow. Strata are stored
        as by `baseline_survival_function`.

    Example:
        >>> event, time = torch.tensor([1, 2]), torch.tensor([1, 2])
        >>> baseline_cumulative_incidence_function(torch.zeros(2, 2), event, time)["baseline_cif"]
        tensor([[0.3935, 0.0000],
                [0.3935, 0.3834]])
    """
    outcomes = validate_outcomes(event, time, start, strata, weight, is_local=True)
    log_hz, eval_time = validate_cause_log_hz("log_hz", log_hz, eval_time, len(outcomes.event))
    efron, _ = validate_cox_options(ties_method, "sum")
    check, cause_count = should_raise_on_invalid(checks, on_cpu=True), log_hz.shape[-1]
    eval_time, outcomes, _ = move_cause_labels(
        log_hz.device, eval_time, outcomes, check, cause_count
    )

    columns = []
    for index, cause_log_hz in enumerate(log_hz.unbind(-1)):
        cause_outcomes = select_cause(outcomes, index + 1, cause_count)
        row = find_representative_rows(cause_outcomes)
        log_jumps = cox.compute_log_jumps(cause_log_hz, eval_time, cause_outcomes, efron, False)
        if check and log_jumps.isnan().any():
            check_cause_values(log_hz, eval_time, outcomes)
        columns.append(log_jumps.index_select(0, row))
    accumulate = functools.partial(_accumulate_causes, dtype=get_result_dtype(log_hz))
    return build_strata(
        torch.stack(columns, 1), row, outcomes, accumulate, find_stratum_names(strata)
    )


def _accumulate_subdistribution(
    time: Tensor, log_jump: Tensor, dtype: torch.dtype
) -> dict[str, Tensor]:
    log_hazard = accumulate_log_jumps(log_jump)
    incidence = log_hazard.exp().neg().expm1().neg().to(dtype)
    return {"time": time, "baseline_cif": incidence, "log_cumulative_hazard": log_hazard}


def _warn_of_truncated_retention(outcomes: Outcomes, cause: int) -> None:
    is_truncated = compute_retention(outcomes, cause).is_truncated
    if is_truncated.any():
        warnings.warn(
            f"events empty a risk set before a later start, so {int(is_truncated.sum())} rows with "
            f"a competing event, from row {int(is_truncated.byte().argmax())}, have no Fine-Gray "
            f"weight at the later events of cause {cause}. The data do not determine the incidence "
            "after that time. Restrict start and time to a period without an empty risk set",
            stacklevel=2,
        )


@eager_only
def baseline_fine_gray_function(
    log_hz: Tensor,
    event: ArrayLike,
    time: ArrayLike,
    cause: int = 1,
    ties_method: str = "efron",
    strata: ArrayLike | None = None,
    checks: bool | None = None,
    start: ArrayLike | None = None,
) -> Baseline:
    """The cumulative incidence of `cause` for a subject whose Fine-Gray `log_hz` is 0.

    Pass the training data, with the arguments that `neg_fine_gray_log_likelihood` had. It warns if
    events empty a risk set after a competing event, and a later entry has an event of `cause`: the
    data do not determine the incidence from then on.

    Args:
        log_hz: (n,) or (n, 1). The trained model's log relative subdistribution hazards.
        event: 0 where the subject is censored, and otherwise its cause, from 1 up.
        time: When follow-up ends.
        cause: The cause that the model describes.
        ties_method: "efron" or "breslow".
        strata: Integers, strings or categories. Each stratum gets its own baseline.
        checks: On an invalid value, False gives a baseline of NaN. None and True raise ValueError.
        start: When the subject enters the study.

    Returns:
        A dict of tensors: "time" (the distinct times, ascending), "baseline_cif" and, in float64,
        "log_cumulative_hazard". Strata are stored as by `baseline_survival_function`.

    Example:
        >>> event, time = torch.tensor([2, 1]), torch.tensor([1, 2])
        >>> baseline_fine_gray_function(torch.zeros(2), event, time)["baseline_cif"]
        tensor([0.0000, 0.3935])
    """
    outcomes = validate_outcomes(event, time, start, strata, is_local=True)
    log_hz = validate_fine_gray_log_hz("log_hz", log_hz, len(outcomes.event))
    cause = validate_cause(cause, outcomes.event)
    efron, _ = validate_cox_options(ties_method, "sum")
    check = should_raise_on_invalid(checks, on_cpu=True)
    outcomes = outcomes.to(log_hz.device)

    log_jumps = fine_gray.compute_log_jumps(log_hz, outcomes, cause, efron, check)
    if start is not None and not log_jumps.isnan().any():
        _warn_of_truncated_retention(outcomes, cause)
    row = find_representative_rows(select_cause(outcomes, cause, None))
    accumulate = functools.partial(_accumulate_subdistribution, dtype=get_result_dtype(log_hz))
    return build_strata(
        log_jumps.index_select(0, row), row, outcomes, accumulate, find_stratum_names(strata)
    )
