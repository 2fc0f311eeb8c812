"""The interface between a metric and the code that computes its intervals and p-values."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from survext.metrics._functional.causes import CauseLabels


@dataclass(frozen=True, eq=False)
class MetricResult(ABC):
    """A metric of one model on one cohort, at K times. K is 1 for the concordance index.

    Every `compute_*` method returns float64, on the device of `value`.
    """

    value: Tensor  # (K,), float64, on the device that computed it.
    estimate: Tensor  # `Estimate.values`, on the caller's device.
    output_dtype: torch.dtype
    subject_count: int  # The number of independent sampling units.
    labels: CauseLabels | None  # None without `cause`.

    @abstractmethod
    def get_event(self) -> Tensor:
        """Returns (n,): the cause codes or, without `cause`, the event indicators."""

    def get_pairing_arguments(self) -> dict[str, Tensor | str | None]:
        """Returns, by name, the arguments that two results must share for a paired comparison."""
        cause = None if self.labels is None else str(self.labels.cause)
        return {"cause": cause, "event": self.get_event()}

    def draw_bootstrap_counts(self) -> Tensor:
        """Returns how often each subject is drawn. The CPU draws, so a seed suits any device."""
        subjects = torch.randint(self.subject_count, (self.subject_count,), device="cpu")
        return subjects.bincount(minlength=self.subject_count).to(self.value)

    @abstractmethod
    def compute_influence(self, time_slice: slice) -> Tensor:
        """Returns (times, subjects), scaled so that a value's variance is its sum of squares."""

    @abstractmethod
    def compute_resampled(self, counts: Tensor) -> Tensor:
        """Returns (K,): the values with subject i repeated `counts[i]` times, NaN if undefined."""

    @abstractmethod
    def compute_permuted(self, permutation: Tensor) -> Tensor:
        """Returns (K,): the values when row i has the estimate of row `permutation[i]`."""

    def sample_null_distribution(self) -> Tensor:
        """Returns (K,): random values under independence of the estimate and the outcomes."""
        return self.compute_permuted(torch.randperm(len(self.estimate), device="cpu"))

    def compute_variance_correction(self) -> Tensor:
        """Returns (K,): a small-sample term to add to the influence or bootstrap variance."""
        return torch.zeros_like(self.value)

    def to_output_tensor(self, values: Tensor) -> Tensor:
        """Returns a copy of `values` with the dtype and device that the caller expects."""
        return values.to(self.output_dtype).to(self.estimate.device, copy=True)


Result = TypeVar("Result", bound=MetricResult)
