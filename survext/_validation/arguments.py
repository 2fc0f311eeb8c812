"""Checks of types, dtypes, shapes and options that are not specific to one loss."""

from numbers import Integral

import torch
from torch import Tensor

from survext._common.conversion import to_tensor
from survext._common.dtypes import FLOAT_DTYPES

REDUCTIONS = ("mean", "sum", "none")

_DTYPES_CAST_TO_INT64 = (torch.int8, torch.int16, torch.uint16, torch.uint32, torch.uint64)


def validate_choice(name: str, value: str, choices: tuple[str, ...]) -> str:
    """Returns `value` in lower case."""
    if not isinstance(value, str):
        raise TypeError(f"{name} must be one of {choices}; got {value!r}")
    lower_case = value.lower()
    if lower_case not in choices:
        raise ValueError(f"{name} must be one of {choices}; got {value!r}")
    return lower_case


def validate_positive_int(name: str, value: int) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer; got {value!r}")
    if value < 1:
        raise ValueError(f"{name} must be at least 1; got {value}")
    return int(value)


def validate_alpha(alpha: float) -> None:
    """`alpha` is 1 minus the level of a confidence interval."""
    if not 0 < alpha < 1:
        raise ValueError(f"alpha must be between 0 and 1; got {alpha}")


def _validate_dense_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(
            f"{name} must be a torch.Tensor; got {type(value).__name__}. "
            "Convert it with torch.as_tensor"
        )
    if value.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor; got layout {value.layout}")
    if type(value) is not Tensor and hasattr(value, "device_mesh"):
        raise TypeError(
            f"{name} must be a local tensor; got a DTensor. Pass {name}.full_tensor(), or pass "
            f"{name}.to_local() to the loss in survext.distributed"
        )


def validate_no_grad_tensor(name: str, value: Tensor, dtypes: tuple[torch.dtype, ...]) -> Tensor:
    """Converts a label to a tensor, and checks it. Integers that no kernel reads become int64."""
    value = value if isinstance(value, Tensor) else to_tensor(name, value)
    _validate_dense_tensor(name, value)
    if value.requires_grad:
        raise ValueError(
            f"{name} has requires_grad=True, but no gradient would reach it. Pass {name}.detach()"
        )
    if value.dtype in dtypes:
        return value
    if value.dtype in _DTYPES_CAST_TO_INT64:
        return value.long()
    raise TypeError(f"{name} must hold integers or floats of 16 to 64 bits; got {value.dtype}")


def has_vector_shape(value: Tensor, size: int) -> bool:
    """Returns whether the shape is (size,) or (size, 1)."""
    # Sizes are compared one by one: torch.compile can misjudge tuples that hold symbolic sizes.
    return (value.ndim == 1 or (value.ndim == 2 and value.shape[1] == 1)) and value.shape[0] == size


def validate_row_count(name: str, value: Tensor, row_count: int | None) -> None:
    if row_count is not None and value.shape[0] != row_count:
        raise ValueError(
            f"{name} must have {row_count} rows, as the other arguments have; "
            f"got shape {tuple(value.shape)}"
        )


def validate_row_vector(
    name: str, value: Tensor, dtypes: tuple[torch.dtype, ...], row_count: int | None
) -> Tensor:
    """Returns shape (n,), from (n,), (n, 1) or a scalar. A `row_count` of None accepts any n."""
    value = validate_no_grad_tensor(name, value, dtypes)
    shape = value.shape
    if len(shape) != 1:
        if len(shape) > 0 and not has_vector_shape(value, shape[0]):
            raise ValueError(f"{name} must have shape (n,) or (n, 1); got {tuple(shape)}")
        value = value.reshape(value.numel())
    validate_row_count(name, value, row_count)
    return value


def validate_row_columns(
    name: str, value: Tensor, dtypes: tuple[torch.dtype, ...], event: Tensor
) -> Tensor:
    """Returns the shape (n, T) of `event`, or (n,) for a value that the T outcomes share."""
    value = validate_no_grad_tensor(name, value, dtypes)
    row_count, outcome_count = event.shape
    if value.ndim == 2 and value.shape[0] == row_count and value.shape[1] == outcome_count:
        return value
    if not has_vector_shape(value, row_count):
        raise ValueError(
            f"{name} must have shape (n, T) or (n,), because event has shape (n, T) = "
            f"{tuple(event.shape)}: one column for each outcome; got {tuple(value.shape)}"
        )
    return value.flatten()


def validate_same_float_dtype(
    name: str, time: Tensor, other_name: str, other: Tensor, hint: str = ""
) -> None:
    """Rejects two floating-point dtypes, in which equal times would round to different values."""
    if time.dtype != other.dtype and time.dtype in FLOAT_DTYPES and other.dtype in FLOAT_DTYPES:
        raise TypeError(
            f"{name} and {other_name} must have the same floating-point dtype; "
            f"got {time.dtype} and {other.dtype}{hint}"
        )


def validate_model_output(name: str, value: Tensor, row_count: int | None = None) -> Tensor:
    """Checks a floating-point tensor that may require a gradient. A scalar becomes shape (1,)."""
    _validate_dense_tensor(name, value)
    if value.dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} must be float32, float64, bfloat16 or float16; got {value.dtype}")
    if value.ndim == 0:  # squeeze() turns a batch of one row into a scalar.
        value = value.reshape(1)
    validate_row_count(name, value, row_count)
    return value
