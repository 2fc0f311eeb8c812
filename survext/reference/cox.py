"""The Cox partial likelihood in plain PyTorch. docs/mathematics.md has the formulas."""

from typing import NamedTuple

import torch
from torch import Tensor

from survext._common.conversion import ArrayLike
from survext._common.dtypes import get_working_dtype
from survext._common.event_groups import (
    EventGroups,
    build_event_groups,
    find_group_columns,
    is_square_form,
    split_by_column,
)
from survext._common.outcomes import Outcomes
from survext._common.retention import Retention
from survext._validation.cox import (
    check_cox_columns,
    check_cox_labels,
    check_cox_log_hz,
    validate_cox_log_hz,
    validate_cox_options,
)
from survext._validation.outcomes import validate_outcome_columns
from survext._validation.policy import should_raise_on_invalid
from survext.reference._reduction import compute_reduced_loss, get_log_zero


def _scatter_logsumexp(index: Tensor, values: Tensor, size: int) -> Tensor:
    """Returns (size,): at each position, the log-sum-exp of the values with that `index`."""
    max_value = values.new_full((size,), get_log_zero(values.dtype))
    max_value = max_value.scatter_reduce(0, index, values.detach(), "amax")
    total = torch.zeros_like(max_value).index_add(0, index, (values - max_value[index]).exp())
    return max_value + torch.where(total == 0, 1, total).log()


def _compute_interval_logsumexp(first: Tensor, end: Tensor, values: Tensor, size: int) -> Tensor:
    """Returns (size,): at each position, the log-sum-exp of the values whose range contains it.

    Each range [first, end) is split into the nodes of a segment tree, so nothing is subtracted.
    """
    position = torch.arange(size, device=values.device)
    level_sums = []
    for level in range(size.bit_length() + 1):
        left, right = (first < end) & (first % 2 == 1), (first < end) & (end % 2 == 1)
        nodes = torch.cat([first[left], end[right] - 1])
        node_values = torch.cat([values[left], values[right]])
        node_sums = _scatter_logsumexp(nodes, node_values, (size >> level) + 1)
        level_sums.append(node_sums[position >> level])
        first, end = (first + 1) // 2, end // 2
    return torch.stack(level_sums).logsumexp(0)


def _add_log_weight(log_hz: Tensor, weight: Tensor, used_mask: Tensor | bool) -> Tensor:
    """Returns log(weight * exp(log_hz)), with `get_log_zero` for an unused or zero hazard."""
    contributes = (log_hz != -torch.inf) & used_mask
    return torch.where(contributes, log_hz + weight.log(), get_log_zero(log_hz.dtype))


def _compute_grid_log_denominators(
    log_hz: Tensor,
    weight: Tensor,
    groups: EventGroups,
    group_column: Tensor,
    efron_coefficient: Tensor,
) -> Tensor:
    """Each element of the (n, K) `log_hz` is at risk over a range of groups. A vector has K = 1."""
    row, group, group_count = groups.event_row, groups.event_group, len(groups.group_size)
    # An event's range stops before its own group, where Efron's coefficient scales its hazard.
    non_event_end = groups.end_group.index_add(0, row, -torch.ones_like(row))
    first, end = split_by_column(groups.first_group, non_event_end, group_column, log_hz.shape[1])
    used = first < end
    weighted = _add_log_weight(log_hz, weight[:, None], used)
    column_major = _compute_interval_logsumexp(first[used], end[used], weighted[used], group_count)
    non_event_sum = column_major[group_column.argsort(stable=True).argsort()]
    event_log_hz = _add_log_weight(log_hz[row, group_column[group]], weight[row], True)
    event_sum = _scatter_logsumexp(group, event_log_hz, group_count)
    summands = [non_event_sum[group], event_sum[group] + efron_coefficient.log()]
    return torch.stack(summands).logsumexp(0)


def _compute_square_log_denominators(
    log_hz: Tensor, weight: Tensor, groups: EventGroups, efron_coefficient: Tensor
) -> Tensor:
    row, group = groups.event_row, groups.event_group
    row_group = torch.full_like(groups.end_group, -1).index_put((row,), group)
    pair_weight = weight[:, None] * torch.where(row_group[:, None] == group, efron_coefficient, 1)
    return _add_log_weight(log_hz[:, row], pair_weight, groups.get_at_risk_mask()).logsumexp(0)


def _compute_retained_log_sums(log_hz: Tensor, retention: Retention) -> Tensor:
    """Returns (groups,): the log of the weighted hazards that the Fine-Gray model retains."""
    first, end, group_log_weight = (
        retention.first_group,
        retention.end_group,
        retention.group_log_weight,
    )
    values = _add_log_weight(log_hz - retention.row_log_weight, log_hz.new_ones(()), first < end)
    return _compute_interval_logsumexp(first, end, values, len(group_log_weight)) + group_log_weight


class _Events(NamedTuple):
    """Values for each event, in the order of `groups.event_row`."""

    groups: EventGroups
    weight: Tensor
    log_hz: Tensor
    log_denominator: Tensor
    shift: Tensor  # A scalar that was subtracted from `log_hz` and from `log_denominator`.


def _evaluate_events(
    log_hz: Tensor,
    eval_time: Tensor | None,
    outcomes: Outcomes,
    efron: bool,
    retention: Retention | None,
) -> _Events:
    dtype = get_working_dtype(log_hz)
    log_hz = log_hz.to(dtype)
    weight = log_hz.new_ones(len(log_hz)) if outcomes.weight is None else outcomes.weight.to(dtype)
    groups = build_event_groups(outcomes)
    row, group, group_size = groups.event_row, groups.event_group, groups.group_size
    group_offset = group_size.cumsum(0) - group_size
    index_in_group = torch.arange(len(row), device=row.device) - group_offset[group]
    efron_coefficient = 1 - efron * index_in_group.to(dtype) / group_size[group]

    is_square = is_square_form(log_hz, eval_time)
    log_hz = log_hz[:, None] if log_hz.ndim == 1 else log_hz
    group_column = find_group_columns(groups, outcomes.time, eval_time)
    event_index = row, row if is_square else group_column[group]
    # Subtracting the first event's log hazard keeps a large common offset from costing precision.
    shift = log_hz[event_index][:1].detach().nan_to_num(0, 0, 0).sum()
    log_hz = log_hz - shift
    if is_square:
        log_denominator = _compute_square_log_denominators(
            log_hz, weight, groups, efron_coefficient
        )
    else:
        log_denominator = _compute_grid_log_denominators(
            log_hz, weight, groups, group_column, efron_coefficient
        )
    if retention is not None:
        retained = _compute_retained_log_sums(log_hz[:, 0], retention)
        log_denominator = torch.stack([log_denominator, retained[group]]).logsumexp(0)
    is_defined = (get_log_zero(dtype) / 2 < log_denominator) & (log_denominator < torch.inf)
    event_log_hz = log_hz[event_index]
    return _Events(
        groups=groups,
        weight=weight[row],
        # torch.where stops the gradient of a zero hazard.
        log_hz=torch.where(event_log_hz == -torch.inf, -torch.inf, event_log_hz),
        log_denominator=torch.where(is_defined, log_denominator, torch.nan),
        shift=shift,
    )


def _compute_group_means(values: Tensor, groups: EventGroups) -> Tensor:
    sums = values.new_zeros(len(groups.group_size)).index_add(0, groups.event_group, values)
    return sums / groups.group_size


def compute_log_jumps(
    log_hz: Tensor,
    eval_time: Tensor | None,
    outcomes: Outcomes,
    efron: bool,
    retention: Retention | None = None,
) -> Tensor:
    """Returns (n,): the log of the baseline hazard's jump at each row's event, or -inf."""
    events = _evaluate_events(log_hz, eval_time, outcomes, efron, retention)
    groups = events.groups
    log_inverse_sum = _scatter_logsumexp(
        groups.event_group, -events.log_denominator, len(groups.group_size)
    )
    group_jump = _compute_group_means(events.weight, groups).log() + log_inverse_sum - events.shift
    log_jump = group_jump.new_full((len(log_hz),), -torch.inf)
    return log_jump.index_copy(0, groups.event_row, group_jump[groups.event_group])


class Terms(NamedTuple):
    terms: Tensor  # (n,)
    group_count: Tensor
    event_weight: Tensor  # The sum over the events.


def compute_terms(
    log_hz: Tensor,
    eval_time: Tensor | None,
    outcomes: Outcomes,
    efron: bool,
    retention: Retention | None = None,
) -> Terms:
    """The labels must be valid. `retention` adds the Fine-Gray model's rows to the risk sets."""
    events = _evaluate_events(log_hz, eval_time, outcomes, efron, retention)
    groups = events.groups
    log_denominator = _compute_group_means(events.log_denominator, groups)[groups.event_group]
    event_terms = events.weight * (log_denominator - events.log_hz)
    terms = event_terms.new_zeros(len(log_hz)).index_add(0, groups.event_row, event_terms)
    return Terms(terms, terms.new_tensor(len(groups.group_size)), events.weight.sum())


def compute_loss(
    log_hz: Tensor,
    eval_time: Tensor | None,
    outcomes: Outcomes,
    efron: bool,
    reduction: str,
    check: bool,
) -> Tensor:
    """Returns the loss of validated arguments that are on one device."""
    if outcomes.event.ndim == 2:
        if check:
            check_cox_columns(log_hz, outcomes)
        losses = compute_column_losses(log_hz, outcomes, efron, reduction)
        return combine_column_losses(losses, reduction)

    def compute_terms_and_divisor() -> tuple[Tensor, Tensor]:
        check_cox_labels(outcomes, eval_time)
        if check:
            check_cox_log_hz(log_hz, eval_time, outcomes)
        result = compute_terms(log_hz, eval_time, outcomes, efron)
        return result.terms, result.group_count if reduction == "mean" else result.event_weight

    return compute_reduced_loss(log_hz, compute_terms_and_divisor, reduction, check)


def compute_column_losses(
    log_hz: Tensor, outcomes: Outcomes, efron: bool, reduction: str
) -> Tensor:
    """Returns (T,), or (n, T) for the reduction "none". A column with an invalid value is NaN."""
    losses = [
        compute_loss(column, None, outcomes.select_column(index), efron, reduction, check=False)
        for index, column in enumerate(log_hz.unbind(1))
    ]
    return torch.stack(losses, -1)


def combine_column_losses(losses: Tensor, reduction: str) -> Tensor:
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else losses.mean()


def neg_partial_log_likelihood(
    log_hz: Tensor,
    event: ArrayLike,
    time: ArrayLike,
    ties_method: str = "efron",
    reduction: str = "mean",
    strata: ArrayLike | None = None,
    checks: bool | None = None,
    start: ArrayLike | None = None,
    weight: ArrayLike | None = None,
    eval_time: ArrayLike | None = None,
) -> Tensor:
    """`survext.loss.cox.neg_partial_log_likelihood`, without a kernel.

    Args:
        log_hz, event, time, ties_method, reduction: As in that function.
        strata, checks, start, weight, eval_time: As in that function.

    Returns:
        The same loss, up to rounding.

    Example:
        >>> log_hz = torch.tensor([0.1, 0.2, 0.3])
        >>> neg_partial_log_likelihood(log_hz, torch.tensor([1, 0, 1]), torch.tensor([1, 2, 3]))
        tensor(0.6010)
    """
    outcomes = validate_outcome_columns(event, time, start, strata, weight)
    log_hz, eval_time = validate_cox_log_hz(
        log_hz, eval_time, len(outcomes.event), outcomes.get_outcome_count()
    )
    efron, reduction = validate_cox_options(ties_method, reduction)
    return compute_loss(
        log_hz,
        None if eval_time is None else eval_time.to(log_hz.device),
        outcomes.to(log_hz.device),
        efron,
        reduction,
        should_raise_on_invalid(checks, log_hz.is_cpu),
    )
