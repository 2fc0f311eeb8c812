"""The log-rank test.

At each event time of each stratum, d of the Y rows at risk have an event, and p holds each group's
fraction of those Y. The expected counts are the sum of d p, and the covariance of the observed
counts is the sum of d (Y - d) / (Y - 1) (diag p - p p').
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from survext._backend.launch import get_kernel_device
from survext._common.categories import encode_categories
from survext._common.torch_internals import eager_only
from survext._validation.arguments import validate_row_count
from survext._validation.columns import convert_outcomes
from survext._validation.row_order import validate_row_order
from survext.stats._chi_squared import compute_chi_squared_tail
from survext.stats._life_table import LifeTable, build_life_table, stratify_life_table, sum_by_rank
from survext.stats._rounded_ties import restore_rounded_ties

_MAX_GROUP_COUNT = 1000


class LogRankTest(NamedTuple):
    """The result of `compute_log_rank_test` for G groups. The tensors are float64.

    Attributes:
        statistic, p_value: Scalars. The chi-squared statistic, and its upper tail probability.
        observed, expected: (G,). Each group's events, and their expectation under equal hazards.
        variance: (G, G). The covariance of `observed - expected`.
        degrees_of_freedom: The rank of `variance`: G - 1, unless some groups share no risk set.
        groups: The G distinct values of `group`, in ascending order.
    """

    statistic: Tensor
    p_value: Tensor
    observed: Tensor
    expected: Tensor
    variance: Tensor
    degrees_of_freedom: int
    groups: list[Any]


def _compute_moments(table: LifeTable, group: Tensor, group_count: int) -> tuple[Tensor, Tensor]:
    """Returns the expected counts, (G,), and the covariance, (G, G), in O(n + G^2) memory."""
    rank_events = sum_by_rank(table, table.event.double())
    has_event = rank_events > 0
    event_counts = rank_events[has_event]
    # A row is at risk at the event times with an index in [first, end).
    event_index = pad(has_event.cumsum(0), (1, 0))
    end = event_index[1:].index_select(0, table.rank)
    first = None if table.entry_rank is None else event_index.index_select(0, table.entry_rank)
    ones = torch.ones_like(end, dtype=torch.float64)
    expected, products = ones.new_zeros(group_count), ones.new_zeros(group_count, group_count)
    block_size = max(2**20, 4 * len(end)) // group_count
    for block_index, events in enumerate(event_counts.split(block_size)):
        width = len(events) + 1
        changes = ones.new_zeros(group_count, width)
        offsets = group * width
        for index, sign in ((end, -1), (first, 1)):
            if index is None:
                changes[:, 0] += torch.bincount(group, minlength=group_count)
            else:
                column = index.sub(block_index * block_size).clamp_(0, width - 1)
                changes.view(-1).scatter_add_(0, column.add_(offsets), ones * sign)
        at_risk = changes.cumsum_(1)[:, :-1]
        total = at_risk.sum(0)
        hazard = events / total
        expected += at_risk @ hazard
        factor = (total - events).mul_(hazard).div_(total).div_((total - 1).clamp_min_(1))
        products.addmm_(at_risk * factor, at_risk.T)
    # Each row sums to 0. Taking the diagonal from that fact avoids the cancellation in p - p^2.
    products.fill_diagonal_(0)
    return expected, torch.diag(products.sum(1)) - products


def _compute_quadratic_form(difference: Tensor, variance: Tensor) -> tuple[Tensor, int]:
    """Returns the form in the generalized inverse of `variance`, and the rank of `variance`."""
    scale = variance.diagonal().rsqrt().nan_to_num_(posinf=0)
    eigenvalues, eigenvectors = torch.linalg.eigh(variance * scale * scale[:, None])
    is_positive = eigenvalues > 1e-11  # The largest is at most 2.
    terms = (eigenvectors.T @ (difference * scale)).square() / eigenvalues
    return terms.where(is_positive, 0).sum(), int(is_positive.sum())


@eager_only
def compute_log_rank_test(
    event: Any, time: Any, group: Any, strata: Any = None, start: Any = None
) -> LogRankTest:
    """Tests whether groups have the same hazard, as R's `survival::survdiff` does.

    With `start`, which `survdiff` does not take, it equals the score test of R's
    `coxph(ties = "exact")`. Float64 times that differ only by rounding error are tied.

    Args:
        event: (n,). 1 or True where the row ends in an event, 0 or False where it is censored.
        time: (n,). The time of the event or censoring.
        group: (n,). Numbers, strings or categories, with 2 to 1000 distinct values.
        strata: (n,). Numbers, strings or categories. Groups are compared within each stratum.
        start: (n,). The row is at risk in (start, time].

    Returns:
        The statistic, its p-value and the counts of events, on the device of `time`.

    Example:
        >>> event, time = [1, 1, 1, 1, 0, 1], [1, 2, 3, 4, 5, 6]
        >>> test = compute_log_rank_test(event, time, ["a", "a", "a", "b", "b", "b"])
        >>> test.groups, test.observed.tolist(), round(test.p_value.item(), 4)
        (['a', 'b'], [3.0, 2.0], 0.0246)
    """
    validate_row_order(time=time, group=group)
    outcomes = convert_outcomes(event, time, start=start, strata=strata, is_local=True)
    device = get_kernel_device(outcomes.time)
    outcomes = restore_rounded_ties(outcomes.to(device))
    group_index, groups = encode_categories("group", group, device)
    validate_row_count("group", group_index, len(outcomes.time))
    group_count = len(groups)
    if not 2 <= group_count <= _MAX_GROUP_COUNT:
        raise ValueError(
            f"group must have from 2 to {_MAX_GROUP_COUNT} distinct values; got {group_count}"
        )
    table = build_life_table(outcomes)
    if not table.event.any():
        raise ValueError("event must have at least 1 event to compare the groups; got 0")
    if outcomes.strata is not None:
        table = stratify_life_table(table, encode_categories("strata", outcomes.strata)[0])
    expected, variance = _compute_moments(table, group_index, group_count)
    observed = torch.zeros_like(expected).scatter_add_(0, group_index, table.event.double())
    statistic, degrees_of_freedom = _compute_quadratic_form(observed - expected, variance)
    return LogRankTest(
        statistic=statistic,
        p_value=compute_chi_squared_tail(statistic, degrees_of_freedom),
        observed=observed,
        expected=expected,
        variance=variance,
        degrees_of_freedom=degrees_of_freedom,
        groups=groups.tolist(),
    )
