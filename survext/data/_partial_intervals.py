"""Censoring within an interval, which a discrete-time label can count only in full or not at all.

`event`, `time` and the other labels are vectors with one element for each row of one outcome.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from survext._common.cumulative_product import multiply_cumulatively_

# The half rule is replaced where its bias exceeds this many standard errors. By the Cauchy-Schwarz
# inequality, that takes an interval with at least 10 events.
_MAX_BIAS_Z_SCORE = 3

# The last interval ends before the probability of remaining uncensored in it falls below this. No
# rule for partial intervals is unbiased at every level of risk if most rows are censored.
_MIN_UNCENSORED_PROBABILITY = 0.5

# The bias that remains is estimated for rows with this multiple or fraction of the cohort's hazard.
HAZARD_RATIO = 3

# That estimate is mostly sampling error unless an interval has at least this many events and this
# many censored rows, and the probability of remaining uncensored in it is under this.
_MIN_BIAS_ROW_COUNT = 10
_MAX_BIAS_UNCENSORED_PROBABILITY = 0.25


def _sort_exits(event: Tensor, time: Tensor) -> Tensor:
    """Returns the row indices in ascending order of time, with events before tied censorings."""
    order = torch.cat([event.nonzero(), (~event).nonzero()])[:, 0]
    return order[time[order].argsort(stable=True)]


def find_last_edge(event: Tensor, time: Tensor) -> Tensor:
    """Returns the latest time that at least half of the rows would reach uncensored."""
    order = _sort_exits(event, time)
    at_risk_count = torch.arange(len(order), 0, -1, device=time.device)
    uncensored_probability = multiply_cumulatively_(1 - (~event[order]).double() / at_risk_count)
    return time[order[(uncensored_probability[:-1] >= _MIN_UNCENSORED_PROBABILITY).sum()]]


class IntervalExits:
    """The exits of the rows that are at risk in their last interval, in ascending order of time.

    `interval` is `len(edges)` after the last edge, so each sum by interval has an extra element.
    """

    def __init__(
        self, edges: Tensor, event: Tensor, time: Tensor, interval: Tensor, first_interval: Tensor
    ) -> None:
        order = _sort_exits(event, time)
        order = order[(first_interval <= interval)[order]]
        self._edges, self._order = edges, order
        self._event, self._time, self._interval = event[order], time[order], interval[order]
        entry_count = first_interval[order].bincount(minlength=len(edges) + 1).cumsum(0)
        self._event_count = self._sum_by_interval(self._event)
        self._censored_count = self._sum_by_interval(~self._event)
        self._survivor_count = entry_count - (self._event_count + self._censored_count).cumsum(0)
        exit_index = torch.arange(len(order), device=time.device)
        self._at_risk_count = (entry_count[self._interval] - exit_index).double()
        # Each row's increment of the Nelson-Aalen estimate, which uses the exact times.
        self._increment = self._event / self._at_risk_count
        self._hazard_integral = self._sum_by_interval(self._increment)

    def _sum_by_interval(self, values: Tensor) -> Tensor:
        values = values if values.is_floating_point() else values.long()
        return values.new_zeros(len(self._edges) + 1).index_add_(0, self._interval, values)

    def correct_half_rule(self, is_counted: Tensor) -> Tensor:
        """Returns whether each row's last interval counts, given the half rule's `is_counted`.

        A fitted hazard is (events) / (rows that count). Where that differs significantly from the
        Nelson-Aalen estimate, the threshold moves from the interval's midpoint to the time at which
        the two agree.
        """
        event, interval, event_count = self._event, self._interval, self._event_count
        certain_count = self._survivor_count + event_count  # These count under any threshold.
        half_rule_count = certain_count + self._sum_by_interval(is_counted[self._order] & ~event)

        # Each event's increment of the cumulative hazard, less the one that the labels give.
        label_risk_set = (half_rule_count + event_count.cumsum(0) - event_count + 1)[interval]
        label_risk_set -= event.cumsum(0)
        difference = torch.where(event, self._increment - 1 / label_risk_set.double(), 0)
        variance = self._sum_by_interval(difference.square())
        is_biased = self._sum_by_interval(difference).square() > _MAX_BIAS_Z_SCORE**2 * variance
        is_biased[-1] = False
        target_count = event_count / -self._hazard_integral.neg().expm1() - certain_count

        # The latest `target_count` censored rows count. Tied rows share their mean rank.
        rows, time, interval = self._order[~event], self._time[~event], interval[~event]
        _, time_index, tie_count = time.unique_consecutive(return_inverse=True, return_counts=True)
        mean_rank = (tie_count.cumsum(0) - tie_count.double() / 2)[time_index]
        is_late = self._censored_count.cumsum(0)[interval] - mean_rank < target_count[interval]
        return is_counted.index_put(
            (rows,), torch.where(is_biased[interval], is_late, is_counted[rows])
        )

    def estimate_survival_bias(self, is_counted: Tensor) -> Tensor:
        """Returns (K,): the absolute bias in a risk group's survival that each interval adds.

        A group with r times the cohort's hazard has the cohort's rows, weighted by the likelihood
        ratio r^event exp((1 - r) H), where H is the hazard integral from the interval's start to
        the exit. The hazard of the weighted labels is compared with the group's true one. A bias
        under the binomial standard error counts as 0.
        """
        event, interval, integral = self._event, self._interval, self._hazard_integral
        earlier_integral = integral.cumsum(0) - integral
        exit_integral = self._increment.cumsum(0) - earlier_integral[interval]
        is_counted_censoring = is_counted[self._order] & ~event
        label_count = self._survivor_count + self._sum_by_interval(is_counted_censoring | event)

        def estimate_bias(ratio: float) -> Tensor:
            weight = ((1 - ratio) * exit_integral).exp()
            event_sum = ratio * self._sum_by_interval(weight * event)
            survivor_sum = self._survivor_count * ((1 - ratio) * integral).exp()
            survivor_sum += self._sum_by_interval(weight * is_counted_censoring)
            survival = (-ratio * integral).exp()
            bias = (survivor_sum / (survivor_sum + event_sum) - survival).abs()
            standard_error = (survival * (1 - survival) / label_count).sqrt()
            return (-ratio * earlier_integral).exp() * bias.where(bias > standard_error, 0)

        is_censored_inside = ~event & (self._time < pad(self._edges, (0, 1))[interval])
        censoring_integral = self._sum_by_interval(is_censored_inside / self._at_risk_count)
        is_estimable = censoring_integral.neg().exp() < _MAX_BIAS_UNCENSORED_PROBABILITY
        is_estimable &= self._event_count.minimum(self._censored_count) >= _MIN_BIAS_ROW_COUNT
        bias = estimate_bias(HAZARD_RATIO).maximum(estimate_bias(1 / HAZARD_RATIO))
        return bias.where(is_estimable, 0)[:-1]
