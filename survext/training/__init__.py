"""Training on a batch whose activations, or whose log hazards, do not fit in memory."""

from survext.training.gradients import accumulate_gradients
from survext.training.streamed_cox import accumulate_cox_gradients, compute_streamed_baseline

__all__ = ["accumulate_cox_gradients", "accumulate_gradients", "compute_streamed_baseline"]
