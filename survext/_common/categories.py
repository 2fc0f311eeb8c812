"""Encodes columns of strings, numbers or categories as integers: strata, ids and groups."""

import hashlib
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from survext._common.conversion import is_missing, reject_masked_entries, to_tensor
from survext._common.torch_internals import eager_only


class Categories(NamedTuple):
    """The distinct values of n rows, numbered from 0 in ascending order."""

    category_index: Tensor  # (n,) int64: the number of each row's value.
    values: Any  # (categories,): a tensor or a NumPy array. `tolist()` gives Python objects.


def _convert_distinct_objects(name: str, values: list[Any]) -> Any:
    """Returns a typed array, or an object array if a dtype would change (and merge) values."""
    types = set(map(type, values))
    if any(issubclass(each, np.generic | Tensor) for each in types):
        values = [x.item() if isinstance(x, np.generic | Tensor) else x for x in values]
        types = set(map(type, values))
    if not any(all(issubclass(each, base) for each in types) for base in (str, bytes, Real)):
        raise ValueError(
            f"{name} must hold only strings or only numbers; got the types "
            f"{sorted(each.__name__ for each in types)}"
        )
    typed = np.array(values)
    # Python compares an int with a float exactly, so this detects integers rounded to float64.
    return typed if typed.tolist() == values else np.array(values, dtype=object)


def _factorize_objects(name: str, objects: list[Any]) -> tuple[Any, list[Any]]:
    """Returns each object's index into the distinct objects, or -1 if it is missing, and those."""
    try:
        index_by_value: dict[Any, int] = dict.fromkeys(objects, -1)
    except TypeError as error:
        raise TypeError(f"{name} must hold one string or number per row: {error}") from None
    distinct = list(index_by_value)
    if set(map(type, distinct)) != {str}:
        distinct = [value for value in distinct if not is_missing(value)]
    index_by_value.update(zip(distinct, range(len(distinct)), strict=True))
    return np.fromiter(map(index_by_value.__getitem__, objects), np.int64, len(objects)), distinct


def _validate_column_shape(name: str, shape: Sequence[int]) -> None:
    if len(shape) > 1 and tuple(shape[1:]) != (1,):
        raise ValueError(f"{name} must have shape (n,) or (n, 1); got {tuple(shape)}")


def _factorize(name: str, values: Any) -> tuple[Any, Any]:
    """Returns each row's index into the distinct values, or -1 if it is missing, and those.

    The values are in any order, and may repeat if equal objects have different hashes.
    """
    reject_masked_entries(name, values)
    if hasattr(values, "factorize"):  # A pandas column.
        index, distinct = values.factorize()
        if distinct.dtype.kind in "biuf":
            return index, np.asarray(distinct, getattr(distinct.dtype, "numpy_dtype", None))
        objects = distinct.tolist()
        is_categorical = hasattr(values.dtype, "categories")
        if is_categorical and not all(isinstance(x, str | bytes | Real) for x in objects):
            objects = list(map(str, objects))  # Such as the intervals of `pandas.cut`.
        return index, _convert_distinct_objects(name, objects)

    if isinstance(values, list | tuple) and values and isinstance(values[0], str):
        index, distinct = _factorize_objects(name, list(values))
        return index, _convert_distinct_objects(name, distinct)
    array = np.asarray(values)
    if isinstance(values, Sequence) and array.dtype.kind in "fSU":
        # NumPy may have coerced mixed elements: nan to "nan", 1 to "1", or 2**63 + 1 to a float.
        array = np.array(values, dtype=object)
    _validate_column_shape(name, array.shape)
    array = array.reshape(array.size)
    if array.dtype.kind in "biuf":
        distinct, index = np.unique(array, return_inverse=True)
        is_present = distinct == distinct  # NaN is sorted last.
        return index if is_present.all() else np.where(array == array, index, -1), distinct[
            is_present
        ]
    if array.dtype.kind not in "OSUT":
        raise TypeError(f"{name} must hold strings or numbers; got {array.dtype}")
    index, distinct = _factorize_objects(name, array.tolist())
    return index, _convert_distinct_objects(name, distinct)


def _reject_missing_rows(name: str, is_missing_row: Any, weight: Tensor | None) -> None:
    """`is_missing_row` is an (n,) array or tensor. A row whose weights are all 0 is accepted."""
    if not is_missing_row.any():
        return
    is_invalid = torch.as_tensor(is_missing_row)
    if weight is not None and len(weight) == len(is_invalid):
        is_invalid = is_invalid.to(weight.device) & (weight != 0).reshape(len(weight), -1).any(1)
    if is_invalid.any():
        raise ValueError(f"{name} is missing in row {int(is_invalid.nonzero()[0])}")


def encode_categories(
    name: str, values: Any, device: torch.device | None = None, weight: Tensor | None = None
) -> Categories:
    """Validates an (n,) or (n, 1) column of strings or numbers, and numbers its distinct values.

    The numbers depend on which values occur, so they are meaningful only within this column. A
    missing value raises ValueError, unless its row has a `weight` of 0: its number is then
    arbitrary. `name` is the argument's public name.
    """
    if isinstance(values, Tensor):
        _validate_column_shape(name, values.shape)
        values = values.flatten()
        if values.is_floating_point():
            _reject_missing_rows(name, values.isnan(), weight)
            values = values if weight is None else values.nan_to_num(0, torch.inf, -torch.inf)
        distinct, index = values.unique(return_inverse=True)
        return Categories(index.to(device), distinct)
    index, distinct = _factorize(name, values)
    _reject_missing_rows(name, index < 0, weight)
    distinct, rank = np.unique(distinct, return_inverse=True)
    return Categories(torch.as_tensor(rank[index], device=device), distinct)


def holds_strings(values: Any) -> bool:
    """Returns whether a column needs encoding, from its dtype or its first value that is present.

    A column of objects in which none is present counts as strings, so that its codes are int64.
    """
    if values is None or isinstance(values, Tensor):
        return False
    if torch.compiler.is_compiling() and isinstance(values, np.ndarray):
        return False  # Only arrays of numbers are traced, and their dtype cannot be read.
    dtype: Any = getattr(values, "dtype", None)
    if hasattr(dtype, "categories"):
        return not all(isinstance(value, Real) for value in dtype.categories[:1].tolist())
    if dtype is not None and getattr(dtype, "kind", "O") not in "OSUT":
        return False
    is_sequence = isinstance(values, (list, tuple))  # torch 2.8 cannot trace a union.
    for value in values if is_sequence else np.asarray(values).flat:
        if isinstance(value, (list, tuple, np.ndarray)):
            return holds_strings(value)
        if not is_missing(value):
            return isinstance(value, (str, bytes))
    return True


def requires_encoding(strata: Any) -> bool:
    """Returns whether `to_tensor` would reject `strata`, or could merge two of them.

    It converts nullable integers with a missing value to float64, which rounds those above 2**53.
    """
    is_integer_column = hasattr(strata, "factorize") and strata.dtype.kind in "iu"
    if is_integer_column and getattr(strata, "hasnans", False):  # Last, as it reads every row.
        return True
    return holds_strings(strata)


def hash_strings(strings: Iterable[str | bytes]) -> list[int]:
    """Returns a 63-bit code for each string, which is the same in every process and version.

    Saved Momentum queues hold these codes, so the function must not change.
    """
    encoded = (x if isinstance(x, bytes) else x.encode(errors="surrogatepass") for x in strings)
    digests = b"".join([hashlib.blake2b(x, digest_size=8).digest() for x in encoded])
    codes: list[int] = (np.frombuffer(digests, "<u8") >> 1).tolist()
    return codes


@eager_only
def _encode_strata(name: str, values: Any, weight: Tensor | None, is_local: bool) -> Tensor:
    index, distinct = _factorize(name, values)
    _reject_missing_rows(name, index < 0, weight)
    if distinct.dtype.kind in "iu":
        codes = distinct
    elif is_local:
        codes = np.unique(distinct, return_inverse=True)[1]
    else:
        codes = hash_strings(distinct.tolist())
    return torch.from_numpy(np.append(np.asarray(codes, np.int64), 0)[index])  # -1 selects the 0.


def convert_strata(
    name: str, values: Any, weight: Tensor | None = None, is_local: bool = False
) -> Tensor:
    """Returns a tensor in which equal strata have equal values, across calls and processes.

    Numbers keep their values, and a string becomes its `hash_strings` code. A missing string raises
    ValueError, unless `weight`, (n,) or (n, T), masks its row.

    `is_local` states that the codes are not compared with those of another call. Strings are then
    numbered from 0 in ascending order, which the kernels sort several times faster than hashes.
    """
    if requires_encoding(values):
        return _encode_strata(name, values, weight, is_local)
    return to_tensor(name, values)


def decode_strings(strings: Iterable[str | bytes]) -> list[str]:
    """Returns the strings as `str`. Bytes, as HDF5 files hold them, are taken to be UTF-8."""
    return [x.decode(errors="backslashreplace") if isinstance(x, bytes) else x for x in strings]


def find_stratum_names(strata: Any) -> dict[int, str]:
    """Maps each local code of `convert_strata` to its string. It is empty for numbers."""
    if not holds_strings(strata):
        return {}
    return dict(enumerate(decode_strings(np.unique(_factorize("strata", strata)[1]).tolist())))


def hash_local_codes(codes: Tensor, stratum_names: dict[int, str]) -> Tensor:
    """Replaces local codes by the hashes of their `stratum_names`, on which all processes agree."""
    if not stratum_names:
        return codes
    return torch.tensor(hash_strings(stratum_names.values()), device=codes.device)[codes]
