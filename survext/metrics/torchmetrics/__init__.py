"""The metrics as `torchmetrics.Metric` subclasses, which accumulate batches and gather ranks."""

from survext.metrics.torchmetrics._metrics import Auc, BrierScore, ConcordanceIndex

__all__ = ["Auc", "BrierScore", "ConcordanceIndex"]
