"""The losses in plain PyTorch: twice differentiable, on any device, and slow.

They serve gradcheck, second derivatives and devices without a kernel. They compute in float64, may
synchronize with the device, and are not meant for torch.compile.
"""

from survext.reference import competing_risks
from survext.reference.cox import neg_partial_log_likelihood
from survext.reference.likelihood import (
    neg_competing_piecewise_log_likelihood,
    neg_discrete_log_likelihood,
    neg_log_likelihood,
    neg_piecewise_log_likelihood,
)
from survext.reference.weibull import neg_log_likelihood_weibull

__all__ = [
    "competing_risks",
    "neg_competing_piecewise_log_likelihood",
    "neg_discrete_log_likelihood",
    "neg_log_likelihood",
    "neg_log_likelihood_weibull",
    "neg_partial_log_likelihood",
    "neg_piecewise_log_likelihood",
]
