"""The derivatives of a linear Cox model's partial likelihood. docs/inference.md has the formulas.

The loss kernel gives the likelihood, and its gradient in each row's log hazard. The information
matrix and the residuals also need the mean of x over each risk set, from `RiskSetProducts`.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from survext._backend.launch import get_backend
from survext._common.blocks import get_rows_per_block
from survext._common.loss_inputs import CoxInputs
from survext._common.outcomes import Outcomes
from survext.ops import cox
from survext.ops.risk_set_products import RiskSetProducts

# A risk set's sum is accurate if its log is within this distance of the scale of its band.
_BAND_WIDTH = 500.0
_MAX_BAND_COUNT = 16


class HazardRangeError(ArithmeticError):
    """The risk sets' log hazards are spread over more than `_MAX_BAND_COUNT` bands."""


class Evaluation(NamedTuple):
    """The result of the loss kernel at one coefficient vector."""

    log_hz: Tensor  # (n,), of the centered covariates.
    log_likelihood: float
    state: Tensor


class Band(NamedTuple):
    """Risk sets whose hazards float64 can hold at one scale. Most data have a single band."""

    hazard: Tensor  # (n,): weight * exp(log_hz - scale), or 0 for a row above the scale.
    is_member: Tensor  # (groups,)


class GroupMoments(NamedTuple):
    """Event k of the d in a group has the Efron fraction f = k / d, or 0 under Breslow.

    With S the risk set's hazard and E that of the group's events, its denominator is S - f E, and
    its mean of x is `mean - (q - mean(q)) * tie_direction`, where q = f / (1 - f E / S).
    """

    bands: list[Band]
    hazard_sum: Tensor  # (groups,): S, at the scale of the group's band.
    design_mean: Tensor  # (groups, 1 + p), contiguous: a column of ones, and then `mean`.
    # These have one row for each of `CoxLikelihood.tied_groups`.
    event_share: Tensor  # E / S
    tie_direction: Tensor  # (tied groups, p)
    q_mean: Tensor
    q_variance: Tensor

    @property
    def mean(self) -> Tensor:
        """(groups, p): the average of the d means."""
        return self.design_mean[:, 1:]


def compute_weighted_gram(matrix: Tensor, weight: Tensor) -> Tensor:
    """Returns matrix' diag(weight) matrix, without a temporary of the size of `matrix`."""
    column_count = matrix.shape[1]
    gram = matrix.new_zeros(column_count, column_count)
    block_size = max(1024, get_rows_per_block(matrix, column_count))
    for block, block_weight in zip(matrix.split(block_size), weight.split(block_size), strict=True):
        weighted = block * block_weight[:, None]
        # Threads divide one long, narrow product poorly, so each takes a part of the rows.
        part_count = torch.get_num_threads() if matrix.is_cpu and len(block) > 2048 else 1
        end = len(block) - len(block) % part_count
        shape = (part_count, end // part_count, column_count)
        gram += torch.bmm(block[:end].view(shape).mT, weighted[:end].view(shape)).sum(0)
        gram.addmm_(block[end:].T, weighted[end:])
    return gram


def _sum_segments(values: Tensor, lengths: Tensor) -> Tensor:
    """Sums consecutive rows of `values`. Unlike `index_add`, it repeats bit for bit on CUDA."""
    if not len(lengths):
        return values
    return torch.segment_reduce(values, "sum", lengths=lengths, unsafe=True)


class CoxLikelihood:
    """The risk sets of `outcomes`, which must have an event, and the functions of `coef` on them.

    `design` is (n, 1 + p) in float64: a column of ones, which makes the sum of the hazards one more
    column of each product, and then the covariates. It is not read by the constructor.
    """

    def __init__(
        self, design: Tensor, offset: Tensor | None, outcomes: Outcomes, efron: bool
    ) -> None:
        self.design, self.x, self.offset = design, design[:, 1:], offset
        self.outcomes, self.efron = outcomes, efron
        self._products = products = RiskSetProducts(outcomes)
        self.event_row, self.event_group = products.event_row, products.event_group
        self.group_size, self.is_at_risk = products.group_size, products.is_at_risk

        weight = outcomes.weight
        self.weight = design.new_ones(len(design)) if weight is None else weight.double()
        self.event_weight = self.weight.index_select(0, self.event_row)
        self.group_weight = _sum_segments(self.event_weight, self.group_size)

        # Efron's correction applies only to the groups of several events.
        is_tied = (self.group_size > 1) & efron
        self.tied_groups = is_tied.nonzero()[:, 0]
        self._tie_size = self.group_size[self.tied_groups]
        self._tied_row = self.event_row[is_tied.index_select(0, self.event_group)]
        tied_event = torch.arange(len(self._tied_row), device=design.device)
        self._tie_index = torch.repeat_interleave(self._tie_size, output_size=len(tied_event))
        index_in_group = tied_event - (self._tie_size.cumsum(0) - self._tie_size)[self._tie_index]
        self._efron_fraction = index_in_group.double() / self._tie_size[self._tie_index]

    def _pack_inputs(self, log_hz: Tensor) -> CoxInputs:
        risk_sets = self._products.risk_sets
        return cox.pack_inputs(log_hz, None, self.outcomes, self.efron, "none", risk_sets)

    def evaluate(self, coef: Tensor) -> Evaluation:
        log_hz = self.x @ coef if self.offset is None else self.offset.addmv(self.x, coef)
        terms, state = cox.native_loss.run_forward(
            get_backend(log_hz), self._pack_inputs(log_hz), False
        )
        return Evaluation(log_hz, -terms.sum().item(), state)

    def compute_row_score(self, evaluation: Evaluation, factor: Tensor | None = None) -> Tensor:
        """Returns (n,): the derivative of the log likelihood in each row's log hazard.

        That is the weight times the martingale residual. `factor`, (groups,), scales each group's
        terms.
        """
        log_hz = evaluation.log_hz
        grad_output = torch.full_like(log_hz, -1)
        if factor is not None:
            grad_output[self.event_row] = -factor[self.event_group]
        backend = get_backend(log_hz)
        return backend.cox_backward(self._pack_inputs(log_hz), grad_output, evaluation.state)

    def _sum_risk_sets(self, log_hz: Tensor) -> tuple[list[Band], Tensor, Tensor]:
        """Returns the bands, and the sums of hazard * design over risk sets and tied events."""
        log_hazard = log_hz.masked_fill(~self.is_at_risk, -torch.inf)
        if self.outcomes.weight is not None:
            log_hazard += self.weight.log()
        bands: list[Band] = []
        is_pending = torch.ones_like(self.group_size, dtype=torch.bool)
        for _ in range(_MAX_BAND_COUNT):
            log_hazard -= log_hazard.max()
            hazard = log_hazard.exp()
            band_sums = self._products.sum_risk_sets(self.design, hazard)
            band_tie_sums = self._products.sum_events(self.design, hazard, self.tied_groups)
            if not bands:
                sums, tie_sums = band_sums, band_tie_sums
            else:
                sums[is_pending] = band_sums[is_pending]
                is_tie_pending = is_pending[self.tied_groups]
                tie_sums[is_tie_pending] = band_tie_sums[is_tie_pending]
            is_accurate = band_sums[:, 0] > math.exp(-_BAND_WIDTH)
            bands.append(Band(hazard, is_pending & is_accurate))
            is_pending = is_pending & ~is_accurate
            if not is_pending.any():
                return bands, sums, tie_sums
            # A row with a hazard in this band is in none of the pending risk sets.
            log_hazard.masked_fill_(log_hazard > 1 - _BAND_WIDTH, -torch.inf)
        raise HazardRangeError

    def compute_moments(self, evaluation: Evaluation) -> GroupMoments:
        bands, sums, tie_sums = self._sum_risk_sets(evaluation.log_hz)
        hazard_sum = sums[:, 0].clone()
        mean = sums.div_(hazard_sum[:, None])[:, 1:]
        tied_mean = mean.index_select(0, self.tied_groups)
        tie_sums /= hazard_sum[self.tied_groups, None]
        event_share = tie_sums[:, 0]
        tie_direction = tie_sums[:, 1:].addcmul_(event_share[:, None], tied_mean, value=-1)
        fraction = self._efron_fraction
        q = fraction / (1 - fraction * event_share.index_select(0, self._tie_index))
        q_sums = _sum_segments(torch.stack([q, q * q], 1), self._tie_size)
        q_mean, q_square_mean = (q_sums / self._tie_size[:, None]).unbind(1)
        tied_mean.addcmul_(q_mean[:, None], tie_direction, value=-1)
        mean.index_copy_(0, self.tied_groups, tied_mean)
        q_variance = q_square_mean - q_mean * q_mean
        return GroupMoments(bands, hazard_sum, sums, event_share, tie_direction, q_mean, q_variance)

    def compute_information(
        self, row_score: Tensor, moments: GroupMoments, factor: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Returns the information matrix, and the diagonal of its first term.

        It is the sum of the risk sets' second moments of x, minus that of their squared means, so
        its rounding error is proportional to the second result. `factor` is that of `row_score`.
        """
        event_weight, group_weight = self.event_weight, self.group_weight
        if factor is not None:
            event_weight = event_weight * factor[self.event_group]
            group_weight = group_weight * factor
        expected_count = (-row_score).index_add_(0, self.event_row, event_weight)
        second_moment = compute_weighted_gram(self.x, expected_count)
        tie_weight = group_weight[self.tied_groups] * moments.q_variance
        information = second_moment - compute_weighted_gram(moments.mean, group_weight)
        information -= compute_weighted_gram(moments.tie_direction, tie_weight)
        return (information + information.T) / 2, second_moment.diagonal()

    def compute_weighted_score_residuals(self, evaluation: Evaluation) -> Tensor:
        """Returns a strided (n, p) view: each row's weight times its score residual."""
        moments = self.compute_moments(evaluation)
        # The column of ones is kept, so that the means can be scaled in place and stay contiguous.
        tied, direction = self.tied_groups, pad(moments.tie_direction, (1, 0))
        # Each row needs the sum of hazard * (mean of x) / denominator over the events in its range.
        # Per unit of hazard * group_weight / S, a group adds `at_risk_term`, and then gives
        # `tied_term` back to its own events. These use 1 / (1 - f E / S) = 1 + q E / S.
        tied_term = moments.q_mean[:, None] * moments.design_mean[tied]
        tied_term.addcmul_(moments.q_variance[:, None], direction, value=-1)
        residuals = self.design * self.compute_row_score(evaluation)[:, None]
        _subtract_group_values(
            residuals, self.event_row, self.weight, moments.design_mean, self.event_group
        )
        jump = (self.group_weight / moments.hazard_sum)[:, None]
        at_risk_term, tied_term = moments.design_mean.mul_(jump), tied_term.mul_(jump[tied])
        at_risk_term[tied] += moments.event_share[:, None] * tied_term
        for hazard, is_member in moments.bands:
            band_term, band_tied_term = at_risk_term, tied_term
            if len(moments.bands) > 1:
                band_term = at_risk_term.where(is_member[:, None], 0)
                band_tied_term = tied_term.where(is_member[tied, None], 0)
            self._products.add_span_sums_(residuals, hazard, band_term)
            _subtract_group_values(
                residuals, self._tied_row, hazard, band_tied_term, self._tie_index
            )
        return residuals[:, 1:]

    def compute_schoenfeld_residuals(self, moments: GroupMoments) -> Tensor:
        """Returns (events, p), in the order of `event_row`."""
        residuals = self.x.index_select(0, self.event_row)
        return residuals.sub_(moments.mean.index_select(0, self.event_group))


def _subtract_group_values(
    output: Tensor, row: Tensor, row_weight: Tensor, values: Tensor, group: Tensor
) -> None:
    """`output[row] -= row_weight[row, None] * values[group]`, for distinct rows, in blocks."""
    block_size = get_rows_per_block(output, output.shape[1])
    for rows, groups in zip(row.split(block_size), group.split(block_size), strict=True):
        block = values.index_select(0, groups).mul_(row_weight.index_select(0, rows)[:, None])
        block = output.index_select(0, rows).sub_(block)
        output.index_copy_(0, rows.long(), block)
