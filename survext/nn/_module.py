"""What the curve modules share: buffers that keep their dtypes, and the rule for invalid rows."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from survext._common.torch_internals import is_eager
from survext._validation.columns import convert_column
from survext._validation.flexible import cast_to_grid_dtype
from survext._validation.policy import should_raise_on_invalid
from survext._validation.violations import fill_nan

_HALF_DTYPES = (torch.float16, torch.bfloat16)


def convert_buffer_times(name: str, values: Any) -> Tensor:
    """Returns a copy on the CPU, of shape (T,), in float32, float64 or int64."""
    return cast_to_grid_dtype(convert_column(name, values, torch.device("cpu"))).clone()


def mask_invalid_rows(survival: Tensor, invalid_masks: Iterable[Tensor]) -> Tensor:
    """Makes NaN the curves of the invalid rows only. Each mask has shape (n,) or (1,).

    It overwrites `survival` in an eager call without a gradient.
    """
    is_inplace = is_eager() and not survival.requires_grad
    for mask in invalid_masks:
        invalid = mask[(slice(None), *[None] * (survival.ndim - 1))]
        if is_inplace:
            survival.masked_fill_(invalid, torch.nan)
        else:
            survival = fill_nan(survival, invalid)
    return survival


class CurveModule(nn.Module):
    """A module whose `state_dict` determines its curves, and whose buffers are never cast.

    `relative_time` selects operators, so `forward` reads an attribute. A buffer stores it.
    """

    is_relative: Tensor

    def __init__(self, relative_time: bool, checks: bool | None) -> None:
        super().__init__()
        should_raise_on_invalid(checks, on_cpu=True)  # Validates the type of `checks`.
        self.checks = checks
        self.register_buffer("is_relative", torch.tensor(bool(relative_time)))
        self._relative_time = bool(relative_time)

    def _read_buffers(self) -> None:
        """Updates the attributes that are copies of buffers."""
        self._relative_time = bool(self.is_relative)

    def _should_raise(self, model_output: Tensor) -> bool:
        """An exported program has no way to raise, whatever `checks` is."""
        if torch.jit.is_tracing():
            raise RuntimeError(
                f"{type(self).__name__} does not support torch.jit.trace. Use torch.export, or "
                "pass dynamo=True to torch.onnx.export"
            )
        if torch.compiler.is_exporting():
            return False
        return should_raise_on_invalid(self.checks, model_output.is_cpu)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Moves the buffers without casting them: in float16, day 2049 would become day 2048."""

        def apply_without_cast(buffer: Tensor) -> Tensor:
            converted = fn(buffer)
            return converted if converted.dtype == buffer.dtype else buffer.to(converted.device)

        return super()._apply(apply_without_cast, recurse)

    def _get_float64_buffer_names(self) -> tuple[str, ...]:
        return ()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """Gives the buffers the stored shapes and dtypes, which depend on the training data."""
        stored = {
            name: state_dict[prefix + name] for name in self._buffers if prefix + name in state_dict
        }
        for name, value in stored.items():
            needs_float64 = name in self._get_float64_buffer_names()
            if value.dtype in _HALF_DTYPES or (needs_float64 and value.dtype != torch.float64):
                raise ValueError(
                    f"{prefix}{name} was cast to {value.dtype}, which changes the curves. Cast the "
                    "model before calling state_dict, instead of the tensors of the state_dict"
                )
        for name, value in stored.items():
            setattr(self, name, torch.empty_like(value, device=getattr(self, name).device))
        super()._load_from_state_dict(state_dict, prefix, *args)
        self._read_buffers()
