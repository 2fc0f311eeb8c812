"""The operator that sorts outcomes into risk sets, for the Cox loss and the concordance."""

import functools
from typing import Any

import torch
from torch import Tensor

from survext._backend import launch
from survext._backend.workspace import LinearSize
from survext._common.outcomes import Outcomes
from survext._validation.competing_risks import check_cause_labels
from survext._validation.cox import check_cox_labels
from survext.ops._library import Operator, add_direct_path, define_operator, format_schema_arguments

# By `has_start`. Sizes are the same on every backend.
_SIZES = {
    has_start: LinearSize(
        functools.partial(launch.cpu_backend.get_risk_sets_bytes, has_start=has_start)
    )
    for has_start in (False, True)
}


def _run_kernel(*fields: Any) -> Tensor:
    outcomes = Outcomes._make(fields)
    backend, outcome_count = launch.get_backend(outcomes.time), outcomes.get_outcome_count()
    if outcome_count > 1:
        risk_sets = backend.build_risk_set_columns(outcomes, outcome_count)
        # The first element of each outcome's risk sets holds its Status bits.
        status = int(risk_sets.view(outcome_count, -1)[:, 0].any())
    else:
        risk_sets, status = backend.build_risk_sets(outcomes)
    if status:
        check_cox_labels(outcomes)
    return risk_sets


def _allocate_output(*fields: Any) -> Tensor:
    outcomes = Outcomes._make(fields)
    size = _SIZES[outcomes.start is not None].get_int64_count(outcomes.time.shape[0])
    return outcomes.time.new_empty(outcomes.get_outcome_count() * size, dtype=torch.int64)


risk_sets_operator = define_operator(
    f"risk_sets({format_schema_arguments(Outcomes)}) -> Tensor",
    _run_kernel,
    _allocate_output,
    layout=_SIZES,
    synchronizes=True,
)
_call_risk_sets = add_direct_path(risk_sets_operator, _run_kernel)


def build_risk_sets(outcomes: Outcomes) -> Tensor:
    """Returns an opaque tensor, which for T outcomes is the T results for each, concatenated.

    It synchronizes, and raises InvalidValueError for an invalid label.
    """
    risk_sets: Tensor = _call_risk_sets(*outcomes)
    return risk_sets


def _define_cause_operator(name: str, check: bool) -> Operator:
    def run_kernel(cause_count: int, *fields: Any) -> Tensor:
        outcomes = Outcomes._make(fields)
        backend = launch.get_backend(outcomes.time)
        risk_sets = backend.build_risk_set_columns(outcomes, cause_count, has_cause_codes=True)
        if check and risk_sets[0]:  # Every cause has the same status.
            check_cause_labels(outcomes, cause_count)
        return risk_sets

    def allocate_output(cause_count: int, *fields: Any) -> Tensor:
        return _allocate_output(*fields).repeat(cause_count)

    schema = f"{name}(int cause_count, {format_schema_arguments(Outcomes)}) -> Tensor"
    return define_operator(schema, run_kernel, allocate_output, _SIZES, synchronizes=check)


cause_risk_sets_operator = _define_cause_operator("cause_risk_sets", check=False)
checked_cause_risk_sets_operator = _define_cause_operator("cause_risk_sets_checked", check=True)


def build_cause_risk_sets(outcomes: Outcomes, cause_count: int, check: bool) -> Tensor:
    """Returns the risk sets of each cause as the rows of a matrix. `event` holds cause codes.

    Only `check` synchronizes and raises. Otherwise the loss reports an invalid label.
    """
    operator = checked_cause_risk_sets_operator if check else cause_risk_sets_operator
    risk_sets: Tensor = operator(cause_count, *outcomes)
    return risk_sets.view(cause_count, -1)
