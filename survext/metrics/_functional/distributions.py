"""Tail probabilities of the normal and Student's t distributions, without SciPy."""

from statistics import NormalDist

import torch
from torch import Tensor

from survext._common.blocks import get_rows_per_block


def compute_normal_critical_value(tail_probability: float) -> float:
    """Returns the z for which P(Z > z) = `tail_probability`."""
    return -NormalDist().inv_cdf(tail_probability)


def compute_normal_tail(statistic: Tensor) -> Tensor:
    """Returns P(Z > `statistic`)."""
    return (statistic / 2**0.5).erfc() / 2


def compute_student_tail(statistic: Tensor, degrees_of_freedom: int) -> Tensor:
    """Returns P(T > t) for each t of the 1-D `statistic`.

    It is the expectation of P(Z > t s), where `degrees_of_freedom` * s^2 is chi-squared. The
    trapezoid rule in log s converges exponentially. Its nodes are centered on the peak of the
    integrand, so that small tail probabilities keep their relative accuracy.
    """
    width = (2 * degrees_of_freedom) ** -0.5
    first_offset, last_offset = -9 * width - 30 / degrees_of_freedom, 9 * width
    offset = torch.linspace(
        first_offset, last_offset, 400, dtype=statistic.dtype, device=statistic.device
    )

    def compute_unnormalized_density(log_s: Tensor) -> Tensor:
        return (degrees_of_freedom * (log_s - (2 * log_s).expm1() / 2)).exp()

    tail, block_size = torch.empty_like(statistic), get_rows_per_block(statistic, len(offset))
    for block, output in zip(statistic.split(block_size), tail.split(block_size), strict=True):
        magnitude = block.abs().clamp_max(1e100)[:, None]
        log_s = offset - (magnitude**2 / degrees_of_freedom).log1p() / 2
        normal_tail = compute_normal_tail(magnitude * log_s.exp())
        output.copy_((compute_unnormalized_density(log_s) * normal_tail).sum(1))
    tail /= compute_unnormalized_density(offset).sum()
    return torch.where(statistic < 0, 1 - tail, tail)
