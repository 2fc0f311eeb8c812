"""Base classes of the public metrics, which store the result of their last call."""

import dataclasses
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from survext._common.conversion import to_tensor
from survext._validation.policy import should_raise_on_invalid
from survext._validation.violations import InvalidValueError
from survext.metrics._functional.arguments import clone_keeping_broadcast
from survext.metrics._functional.inference import Resampling, compute_comparison_p_value
from survext.metrics._functional.result import Result
from survext.metrics._functional.time_dependent import TimeDependentResult

TimeResult = TypeVar("TimeResult", bound=TimeDependentResult)


def result_property(get_value: Callable[[Any], Any], cast: bool = False) -> Any:
    """Returns a read-only property: `get_value(result)`, or None if there is no stored result.

    A tensor is copied to the device of the estimate and, if `cast`, to the output dtype.
    """

    def get_attribute(metric: "Metric[Any]") -> Any:
        result = metric._result
        value = None if result is None else get_value(result)
        if result is None or not isinstance(value, Tensor):
            return value
        if cast:
            return result.to_output_tensor(value)
        return clone_keeping_broadcast(value).to(result.estimate.device)

    return property(get_attribute)


class Metric(Generic[Result]):
    _result: Result | None = None
    cause = result_property(lambda result: None if result.labels is None else result.labels.cause)

    def __init__(self, checks: bool | None) -> None:
        should_raise_on_invalid(checks, on_cpu=True)  # Validates the type of `checks`.
        self.checks = checks

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Also opens a pickle of version 0.1.0, which has `_last`. See _first_release.py."""
        vars(self).update(state)
        if (pickled_call := vars(self).pop("_last", None)) is not None:
            self._result = pickled_call.compute_result()

    def _evaluate(
        self,
        compute: Callable[..., Result],
        instate: bool,
        estimate: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        """Returns the (K,) values of `compute(estimate, ...)`. Stores its result if `instate`.

        With `checks=False`, an InvalidValueError gives NaN values and clears the stored result.
        """
        raise_on_invalid = self.checks is not False
        try:
            result = compute(estimate, *args, **kwargs, raise_on_invalid=raise_on_invalid)
        except InvalidValueError:
            if raise_on_invalid:
                raise
            if instate:
                self._result = None
            new_time, device = kwargs.get("new_time"), to_tensor("estimate", estimate).device
            time_count = 1 if new_time is None else to_tensor("new_time", new_time).numel()
            return torch.full((time_count,), torch.nan, dtype=torch.float32, device=device)
        if instate:
            # `estimate` is the only field that shares memory with an argument. Writes to it cannot
            # be detected (NumPy and inference tensors have no version counter), so it is copied.
            self._result = dataclasses.replace(
                result,
                value=result.value.detach(),
                estimate=clone_keeping_broadcast(result.estimate),
            )
        return result.to_output_tensor(result.value)

    def _get_result(self) -> Result:
        if self._result is None:
            raise AssertionError(  # TorchSurv raises this type.
                f"this {type(self).__name__} has no result. Call it with valid inputs of one "
                "outcome and instate=True first"
            )
        return self._result

    def _compare(self, other: Any, higher_is_better: bool, resampling: Resampling | None) -> Tensor:
        if not isinstance(other, type(self)):
            raise TypeError(f"other must be a {type(self).__name__}; got {type(other).__name__}")
        first, second = self._get_result(), other._get_result()
        return compute_comparison_p_value(first, second, higher_is_better, resampling)


class TimeDependentMetric(Metric[TimeResult]):
    new_time = result_property(lambda result: result.times.new_time)
    weight_new_time = result_property(lambda result: result.weights.per_time, cast=True)
    order_time = result_property(lambda result: result.get_input_order())
    time = result_property(lambda result: result.table.time[result.time_order])
    event = result_property(lambda result: result.get_event()[result.time_order])
    weight = result_property(lambda result: result.weights.per_row[result.time_order], cast=True)
    estimate = result_property(lambda result: result.gather_sorted_estimate())
