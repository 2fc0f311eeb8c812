"""Opens the metrics that version 0.1.0 pickled together with their last call.

Such a pickle names that version's private classes. Each resolves to a class here, which only holds
the pickled attributes. `Metric.__setstate__` then repeats the call from those attributes.
"""

import dataclasses
import importlib
import sys
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from survext._common.outcomes import Outcomes
from survext.metrics._functional.auc import compute_auc
from survext.metrics._functional.brier_score import compute_brier_score
from survext.metrics._functional.cindex import compute_concordance
from survext.metrics._functional.cindex_arguments import is_before_tmax
from survext.metrics._functional.result import MetricResult
from survext.stats._life_table import build_life_table, compute_ipcw_curve


class _UnusedTuple:
    """A named tuple of derived values, which are computed again."""

    def __new__(cls, *fields: Any) -> "_UnusedTuple":
        return super().__new__(cls)


class _PickledCall(SimpleNamespace):
    def get_estimate(self) -> Tensor:
        values: Tensor = self.estimate._values.expand(-1, self.estimate.columns)
        return values

    def get_outcomes(self) -> Outcomes:
        return Outcomes(event=self.cohort["event"], time=self.cohort["time"])


class _PickledTimeDependentCall(_PickledCall):
    def has_estimated_weights(self) -> bool:
        """Returns whether the weights are 1 / G(t) of the scored rows, as 0.1.0 estimated them."""
        table = build_life_table(self.get_outcomes())
        curve = compute_ipcw_curve(table)
        stored = torch.cat([self.weight[table.event], self.weight_new_time])
        estimated = curve[torch.cat([table.rank[table.event] + 1, self.past])]
        return torch.allclose(stored, estimated, rtol=1e-5, atol=0)

    def get_arguments(self) -> dict[str, Any]:
        """Estimated weights are estimated again, as 1 / G(t-). Any others are retained."""
        is_estimated = self.has_estimated_weights()
        return {
            "estimate": self.get_estimate(),
            "outcomes": self.get_outcomes(),
            "new_time": self.new_time if self._default_rows is None else None,
            "weight": None if is_estimated else self.weight,
            "weight_new_time": None if is_estimated else self.weight_new_time,
            "cause": None,
            "raise_on_invalid": False,
        }


class _PickledAuc(_PickledTimeDependentCall):
    def compute_result(self) -> MetricResult:
        arguments = self.get_arguments()
        result = compute_auc(**arguments, auc_type=self.auc_type, tied_tol=self._tied_tol)
        return dataclasses.replace(result, output_dtype=self.dtype)


class _PickledBrierScore(_PickledTimeDependentCall):
    def compute_result(self) -> MetricResult:
        return compute_brier_score(**self.get_arguments())


class _PickledConcordance(_PickledCall):
    def compute_result(self) -> MetricResult:
        weight = self._weight
        if self.tmax is not None:  # 0.1.0 overwrote the weights from tmax on with 0.
            weight = weight.where(is_before_tmax(self.time, self.tmax), 1)
        outcomes = self.get_outcomes()._replace(
            start=self.cohort["start"], strata=self.cohort["strata"], weight=self.case_weight
        )
        return compute_concordance(
            self.get_estimate(),
            outcomes,
            weight=weight,
            tmax=self.tmax,
            id=self._subject,
            cause=None,
            tied_tol=self._pairs._ties[0],
            raise_on_invalid=False,
        )


_CLASSES_BY_PICKLED_NAME = {
    "survext._arguments.Outcomes": _UnusedTuple,
    "survext.metrics._pairs.Pairs": SimpleNamespace,
    "survext.metrics._score.Estimate": SimpleNamespace,
    "survext.metrics.auc._Auc": _PickledAuc,
    "survext.metrics.brier_score._Brier": _PickledBrierScore,
    "survext.metrics.cindex._Concordance": _PickledConcordance,
    "survext.metrics.cindex._Totals": _UnusedTuple,
    "survext.reference.cox.Spans": _UnusedTuple,
}


def register_pickled_classes() -> None:
    """Lets pickle find the classes. A module that no longer exists is created empty."""
    for full_name, pickled_class in _CLASSES_BY_PICKLED_NAME.items():
        module_name, _, class_name = full_name.rpartition(".")
        try:
            module = importlib.import_module(module_name)
        except ModuleNotFoundError:
            module = sys.modules[module_name] = ModuleType(module_name)
            module.__file__ = __file__
        setattr(module, class_name, pickled_class)
