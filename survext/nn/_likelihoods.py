"""The curve modules of the full likelihoods. Each calls its model's curve function."""

from typing import Any

import torch
from torch import Tensor, nn

from survext._validation.arguments import validate_model_output
from survext._validation.curves import convert_given
from survext._validation.violations import find_negative_or_non_finite, raise_if_invalid
from survext.curves import discrete, flexible, piecewise, weibull
from survext.nn._module import CurveModule, convert_buffer_times, mask_invalid_rows


class _LikelihoodSurvival(CurveModule):
    new_time: Tensor

    def __init__(self, new_time: Any, relative_time: bool, checks: bool | None) -> None:
        super().__init__(relative_time, checks)
        self.register_buffer("new_time", convert_buffer_times("new_time", new_time))
        raise_if_invalid([find_negative_or_non_finite("new_time", self.new_time)])

    def _compute_survival(self, output: Tensor, given: Tensor | None, checks: bool) -> Tensor:
        raise NotImplementedError

    def _find_invalid_given(self, given: Tensor) -> Tensor:
        return ~given.isfinite()

    def _validate_buffers(self, column_count: int) -> None:
        """Raises now for an invalid grid, for which an exported program could only give NaN."""
        self._compute_survival(torch.zeros(1, column_count), torch.zeros(1), checks=True)

    def forward(self, output: Tensor, given: Any = None) -> Tensor:
        """Computes the curves.

        Args:
            output: The network's output for n subjects, as the model's loss takes it.
            given: A time that the subjects are known to have survived: a number, or one for each.
                The result is then S(t) / S(given). Required with `relative_time`.

        Returns:
            (n, times): float64 if `output` is, and otherwise float32. It is differentiable.
        """
        output = validate_model_output("output", output)
        checks = self._should_raise(output)
        if given is None or checks:
            return self._compute_survival(output, given, checks)
        # Without checks, a curve function makes the whole batch NaN for one invalid value.
        given = convert_given(given, output.shape[0], output.device)
        is_invalid = self._find_invalid_given(given)
        survival = self._compute_survival(output, given.masked_fill(is_invalid, 0), checks)
        return mask_invalid_rows(survival, [is_invalid])


class FlexibleSurvival(_LikelihoodSurvival):
    """`survext.survival_function` as a module, from (n, M) log hazards at the grid points.

    Args:
        new_time: (T,) times, in any order.
        eval_time: (M,) grid points, as in the loss.
        relative_time: Whether `new_time` counts from each subject's `given`.
        checks: On an invalid input, True raises ValueError, and False gives that subject NaN. None
            is True in eager mode on the CPU. An exported program always gives NaN.

    Example:
        >>> FlexibleSurvival(new_time=[0.5, 3], eval_time=[0, 1, 2])(torch.zeros(1, 3))
        tensor([[0.6065, 0.0498]])
    """

    eval_time: Tensor

    def __init__(
        self, new_time: Any, eval_time: Any, relative_time: bool = False, checks: bool | None = None
    ) -> None:
        super().__init__(new_time, relative_time, checks)
        self.register_buffer("eval_time", convert_buffer_times("eval_time", eval_time))
        self._validate_buffers(len(self.eval_time))

    def _compute_survival(self, output: Tensor, given: Tensor | None, checks: bool) -> Tensor:
        return flexible.survival_function(
            output, self.new_time, self.eval_time, checks, given, self._relative_time
        )


class PiecewiseSurvival(_LikelihoodSurvival):
    """`survext.loss.piecewise.survival_function` as a module, from (n, K) log hazards.

    (n, K, outcomes) log hazards give (n, times, outcomes).

    Args:
        new_time: (T,) times, in any order.
        cuts: (K - 1,) times between the intervals, as in the loss.
        relative_time: Whether `new_time` counts from each subject's `given`.
        checks: On an invalid input, True raises ValueError, and False gives that subject NaN. None
            is True in eager mode on the CPU. An exported program always gives NaN.

    Example:
        >>> curves = PiecewiseSurvival(new_time=[1], cuts=[1], relative_time=True)
        >>> curves(torch.tensor([[1.0, 2.0], [1.0, 2.0]]).log(), given=torch.tensor([0, 1]))
        tensor([[0.3679],
                [0.1353]])
    """

    cuts: Tensor

    def __init__(
        self, new_time: Any, cuts: Any, relative_time: bool = False, checks: bool | None = None
    ) -> None:
        super().__init__(new_time, relative_time, checks)
        self.register_buffer("cuts", convert_buffer_times("cuts", cuts))
        self._validate_buffers(len(self.cuts) + 1)

    def _compute_survival(self, output: Tensor, given: Tensor | None, checks: bool) -> Tensor:
        return piecewise.survival_function(
            output, self.new_time, self.cuts, checks, given, self._relative_time
        )


class WeibullSurvival(_LikelihoodSurvival):
    """`survext.survival_function_weibull` as a module, from (n, 2) log scales and log shapes.

    (n,) or (n, 1) log scales are the exponential model.

    Args:
        new_time: (T,) times, in any order.
        relative_time: Whether `new_time` counts from each subject's `given`.
        checks: On an invalid `given`, True raises ValueError, and False gives that subject NaN.
            None is True in eager mode on the CPU. An exported program always gives NaN.

    Example:
        >>> WeibullSurvival(new_time=[0, 1])(torch.zeros(1, 2))
        tensor([[1.0000, 0.3679]])
    """

    def __init__(
        self, new_time: Any, relative_time: bool = False, checks: bool | None = None
    ) -> None:
        super().__init__(new_time, relative_time, checks)

    def _compute_survival(self, output: Tensor, given: Tensor | None, checks: bool) -> Tensor:
        return weibull.survival_function_weibull(output, self.new_time, given, self._relative_time)

    def _find_invalid_given(self, given: Tensor) -> Tensor:
        return find_negative_or_non_finite("given", given).invalid


class DiscreteSurvival(nn.Module):
    """`survext.loss.discrete.survival_function` as a module. It has no buffers.

    Example:
        >>> DiscreteSurvival()(torch.zeros(1, 3))
        tensor([[0.5000, 0.2500, 0.1250]])
    """

    def __init__(self) -> None:
        super().__init__()

    def forward(self, logits: Tensor) -> Tensor:
        """Computes the curves.

        Args:
            logits: (n, K), or (n, K, T) for T outcomes.

        Returns:
            The survival at the end of each interval, with the shape of `logits`.
        """
        return discrete.survival_function(logits)
