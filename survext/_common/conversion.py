"""Converts NumPy arrays, pandas columns, lists and numbers to tensors."""

from datetime import date, timedelta
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from survext._common.torch_internals import are_functorch_transforms_active, eager_only

# A tensor, NumPy array, pandas column or list. TorchScript reads annotations, and needs `Tensor`.
if TYPE_CHECKING:
    ArrayLike = Any
else:
    ArrayLike = Tensor

_DATE_HINT = ". Pass dates and durations through survext.data.compute_elapsed_time"


def is_missing(value: Any) -> bool:
    """Returns whether a scalar is None, NaN, NaT or pandas.NA."""
    try:
        return value is None or bool(value != value)
    except TypeError:  # pandas.NA has no truth value.
        return True


def reject_masked_entries(name: str, values: Any) -> None:
    """Raises ValueError for a NumPy masked array with a masked entry, which `np.array` unmasks."""
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        row = np.argwhere(np.atleast_1d(np.ma.getmaskarray(values)))[0, 0]
        raise ValueError(f"{name} is masked in row {row}. Remove or fill the masked entries")


def _convert_objects(name: str, objects: Any) -> Any:
    """Converts an object array to integers if it holds only those, and otherwise to float64."""
    values = objects.tolist()
    try:
        inferred = np.array(values)  # Integers stay exact above 2**53.
        if inferred.dtype.kind in "iufmM":
            return inferred
        values = [np.nan if is_missing(value) else value for value in objects.flat]
        return np.array(values, dtype=np.float64).reshape(objects.shape)
    except (TypeError, ValueError) as error:
        has_dates = any(isinstance(value, date | timedelta) for value in objects.flat)
        raise TypeError(f"{name} must hold numbers: {error}{_DATE_HINT * has_dates}") from None


def _copy_to_array(name: str, values: Any) -> Any:
    """Returns a new array, of a dtype that torch has. A missing value becomes NaN."""
    if values is None:
        raise TypeError(f"{name} must hold numbers; got None")
    reject_masked_entries(name, values)
    is_data_frame = hasattr(values, "columns") and hasattr(values, "items")
    if is_data_frame:
        dtypes = set(values.dtypes)
        if len(dtypes) > 1 or not all(isinstance(each, np.dtype) for each in dtypes):
            # Converted as a whole, it would pass through an array of Python objects.
            columns = [_copy_to_array(f"column {key!r} of {name}", x) for key, x in values.items()]
            return np.stack(columns).T
    try:
        array = np.array(values, order="K" if is_data_frame else "C")  # pandas stores by column.
    except ValueError as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None
    if array.dtype == object:
        array = _convert_objects(name, array)
    kind = array.dtype.kind
    if kind not in "biuf":
        raise TypeError(f"{name} must hold numbers; got {array.dtype}{_DATE_HINT * (kind in 'mM')}")
    # torch has neither long doubles nor a foreign byte order, which SAS and HDF5 files can have.
    return array.astype(f"{kind}{min(array.dtype.itemsize, 8)}", copy=False)


@eager_only
def _copy_to_tensor(name: str, values: Any) -> Tensor:
    return torch.from_numpy(_copy_to_array(name, values))


def to_tensor(name: str, values: Any) -> Tensor:
    """Returns a tensor unchanged, and copies anything else. Python floats become float64."""
    if isinstance(values, Tensor):
        return values
    if torch.compiler.is_compiling():  # `_copy_to_tensor` would cause a graph break.
        if isinstance(values, np.ndarray):
            return torch.as_tensor(values)
        if isinstance(values, (int, float, list, tuple)):  # torch 2.8 cannot trace a union.
            tensor = torch.tensor(values)
            is_float = tensor.is_floating_point()
            return torch.tensor(values, dtype=torch.float64) if is_float else tensor
    return _copy_to_tensor(name, values)


def to_time_tensor(name: str, values: Any, time: Tensor) -> Tensor:
    """`to_tensor` for times that are compared with `time`.

    Lists and most arrays hold float64 without the caller's choosing it. If `time` is float32 they
    are rounded as it was, so that equal times stay equal.
    """
    if isinstance(values, Tensor):
        return values
    tensor = to_tensor(name, values)
    is_wider = tensor.dtype == torch.float64 and time.dtype == torch.float32
    return tensor.float() if is_wider else tensor


def get_device(values: Any) -> torch.device:
    """Returns the device of `to_tensor(name, values)`."""
    return values.device if isinstance(values, Tensor) else torch.device("cpu")


def to_squeezed_tensor(name: str, values: Any) -> Tensor:
    """`to_tensor`, detached from autograd and without dimensions of size 1."""
    tensor = to_tensor(name, values)
    return tensor if tensor.ndim == 1 and not tensor.requires_grad else tensor.detach().squeeze()


def to_list(vector: Tensor) -> list[Any]:
    """`vector.tolist()`, which in torch 2.8 fails for a tensor made inside `torch.func.grad`."""
    if are_functorch_transforms_active():
        return [element.item() for element in vector.cpu().unbind()]
    return vector.tolist()


def to_numpy(values: Tensor) -> Any:
    """Returns a NumPy array on the CPU. bfloat16, which NumPy lacks, becomes float32."""
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
