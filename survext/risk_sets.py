"""Risk sets that are sorted once and used many times."""

from typing import Any

import torch
from torch import Tensor

from survext._backend import launch
from survext._common.categories import find_stratum_names
from survext._common.conversion import ArrayLike
from survext._common.loss_inputs import CoxInputs
from survext._common.torch_internals import eager_only
from survext._validation.cox import check_cox_labels, validate_cox_log_hz, validate_cox_options
from survext._validation.outcomes import validate_outcome_columns
from survext.ops import cox
from survext.ops.risk_sets import build_risk_sets


class RiskSets:
    """The risk sets of a cohort, for training on all of its rows at every step.

    The labels are copied, checked and sorted here, on the device of `time`: the CPU, unless it is a
    tensor. An invalid value raises ValueError, so the constructor synchronizes with that device.

    Args:
        event: (n,). 1 or True for an event, 0 or False for censoring. (n, T) means T outcomes,
            and `time`, `start` and `weight` may then be (n, T) too.
        time: (n,). When the row ends.
        strata: (n,). Integers, strings or categories. Risk sets are formed within each stratum.
        start: (n,). The row is at risk in (start, time].
        weight: (n,). Case weights. A row of weight 0 is ignored.

    Example:
        >>> risk_sets = RiskSets(torch.tensor([1, 0, 1]), torch.tensor([1, 2, 3]))
        >>> risk_sets.loss(torch.tensor([0.1, 0.2, 0.3]), reduction="sum")
        tensor(1.2019)
    """

    @eager_only
    def __init__(
        self,
        event: ArrayLike,
        time: ArrayLike,
        strata: ArrayLike | None = None,
        start: ArrayLike | None = None,
        weight: ArrayLike | None = None,
    ) -> None:
        outcomes = validate_outcome_columns(event, time, start, strata, weight, is_local=True)
        self._stratum_names = find_stratum_names(strata)  # For `compute_streamed_baseline`.
        time = outcomes.time
        with torch.inference_mode(False):  # Autograd cannot save inference tensors.
            self._outcomes = outcomes.map(lambda field: field.to(time.device, copy=True))
            self._sorted = build_risk_sets(self._outcomes) if launch.has_kernel(time) else None
        if self._sorted is None:
            check_cox_labels(self._outcomes)

    def loss(
        self,
        log_hz: Tensor,
        ties_method: str = "efron",
        reduction: str = "mean",
        eval_time: ArrayLike | None = None,
        checks: bool | None = None,
    ) -> Tensor:
        """`neg_partial_log_likelihood` of these rows, in any of its forms, without the sort.

        Args:
            log_hz: Log relative hazards: (n,), (n, 1), (n, n), or (n, K) with `eval_time`. For T
                outcomes, (n, T).
            ties_method: "efron" or "breslow".
            reduction: "mean", "event_mean", "sum" or "none".
            eval_time: (K,) strictly increasing times, one for each column of `log_hz`.
            checks: Whether an invalid value raises ValueError or gives NaN, as in the function.

        Returns:
            The loss, which equals the function's bit for bit.
        """
        outcomes, outcome_count = self._outcomes, self._outcomes.get_outcome_count()
        if outcome_count == 1:
            inputs = CoxInputs(
                log_hz=log_hz,
                eval_time=eval_time,
                risk_sets=self._sorted,
                event=outcomes.event,
                time=outcomes.time,
                start=outcomes.start,
                strata=outcomes.strata,
                weight=outcomes.weight,
                ties_method=ties_method,
                reduction=reduction,
            )
            loss = cox.native_loss.try_direct_path(inputs, checks)
            if loss is not None:
                return loss
        log_hz, eval_time = validate_cox_log_hz(log_hz, eval_time, len(self), outcome_count)
        efron, reduction = validate_cox_options(ties_method, reduction)
        local = self if log_hz.device == self.device else self.to(log_hz.device)
        return cox.compute_loss(
            log_hz, eval_time, local._outcomes, efron, reduction, checks, local._sorted
        )

    @property
    def device(self) -> torch.device:
        return self._outcomes.time.device

    def to(self, device: torch.device | str | int) -> "RiskSets":
        """Copies the risk sets, which `loss` otherwise does on each call from another device.

        Args:
            device: The device of the copy.

        Returns:
            The risk sets of the same rows. They are not sorted again.
        """
        moved = object.__new__(RiskSets)
        moved._stratum_names = self._stratum_names
        moved._outcomes = self._outcomes.to(torch.device(device))
        moved._sorted = None if self._sorted is None else self._sorted.to(device)
        return moved

    def __len__(self) -> int:
        return len(self._outcomes.time)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds only the labels, because the sorted layout may change between versions."""
        labels = self._outcomes
        arguments = labels.event, labels.time, labels.strata, labels.start, labels.weight
        state = {"_stratum_names": self._stratum_names} if self._stratum_names else None
        return RiskSets, arguments, state
