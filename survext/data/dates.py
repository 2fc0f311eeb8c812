"""Converts dates and durations to numbers."""

from datetime import date, datetime, timedelta, timezone
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from survext._common.conversion import is_missing, reject_masked_entries, to_tensor
from survext._common.subjects import Subjects
from survext._validation.arguments import validate_row_count
from survext._validation.columns import convert_column
from survext._validation.row_order import validate_row_order

_NAT = np.iinfo(np.int64).min
_SECONDS_BY_UNIT = {
    "second": 1,
    "minute": 60,
    "hour": 3600,
    "day": 86_400,
    "week": 7 * 86_400,
    "month": 2_629_800,  # A twelfth of a year.
    "year": 31_557_600,  # 365.25 days.
}
_UNIT_ALIASES = {"s": "second", "min": "minute", "h": "hour", "D": "day", "W": "week"}


class Microseconds(NamedTuple):
    """Dates since 1970, or durations. Unlike nanoseconds, these do not overflow in any year."""

    counts: Any  # An int64 array, with `_NAT` for a missing value.
    kind: str  # "durations", "dates without a time zone" or "dates with a time zone" (in UTC).


def _count_microseconds(array: Any, has_time_zone: bool) -> Microseconds:
    if np.datetime_data(array.dtype) == ("ns", 1) and array.dtype.isnative:
        nanoseconds = array.view(np.int64)  # Several times faster than `astype`.
        counts = np.asarray(nanoseconds // 1000)
        counts[nanoseconds == _NAT] = _NAT
    else:
        counts = array.astype(f"{array.dtype.kind}8[us]", copy=False).view(np.int64)
    if array.dtype.kind == "m":
        return Microseconds(counts, "durations")
    return Microseconds(counts, f"dates {'with' if has_time_zone else 'without'} a time zone")


def _read_objects(name: str, objects: Any) -> Microseconds | None:
    """Reads an array of Python or pandas scalars."""
    first = next((value for value in objects.flat if not is_missing(value)), None)
    if not isinstance(first, date | timedelta | np.datetime64 | np.timedelta64):
        return None
    if type(first) is date and set(map(type, objects.flat)) <= {date, type(None)}:
        # As a database returns them. NumPy's own conversion takes 20 times as long.
        ordinal = np.array([value.toordinal() if value else 0 for value in objects.flat])
        days = np.where(ordinal == 0, _NAT, ordinal - date(1970, 1, 1).toordinal())
        return _count_microseconds(days.view("M8[D]").reshape(objects.shape), has_time_zone=False)
    is_duration = isinstance(first, timedelta | np.timedelta64)
    types = (timedelta, np.timedelta64) if is_duration else (date, np.datetime64)
    has_time_zone = getattr(first, "tzinfo", None) is not None

    def normalize_value(value: Any) -> Any:
        if is_missing(value):
            return None
        if not isinstance(value, types) or has_time_zone != bool(getattr(value, "tzinfo", None)):
            raise TypeError(
                f"{name} must hold only durations, only dates with a time zone, or only dates "
                f"without one; got {first!r} and {value!r}"
            )
        if has_time_zone and isinstance(value, datetime):
            return value.astimezone(timezone.utc).replace(tzinfo=None)
        return value

    array = np.array(
        list(map(normalize_value, objects.flat)), "m8[us]" if is_duration else "M8[us]"
    )
    return _count_microseconds(array.reshape(objects.shape), has_time_zone)


def read_microseconds(name: str, values: Any) -> Microseconds | None:
    """Returns None unless `values` holds dates or durations."""
    if isinstance(values, Tensor):
        return None
    reject_masked_entries(name, values)
    dtype: Any = getattr(values, "dtype", None)
    kind = getattr(dtype, "kind", "O")
    if kind in "mM" and hasattr(dtype, "pyarrow_dtype"):
        array = np.asarray(getattr(values, "array", values).__arrow_array__())
        return _count_microseconds(array, getattr(dtype.pyarrow_dtype, "tz", None) is not None)
    if kind == "M" and hasattr(dtype, "tz"):  # A pandas column with a time zone.
        return _count_microseconds(values.to_numpy(f"M8[{dtype.unit}]"), has_time_zone=True)
    if kind not in "mMO":
        return None
    array = np.asarray(values)
    if array.dtype.kind in "mM":
        return _count_microseconds(array, has_time_zone=False)
    return _read_objects(name, array) if array.dtype == object else None


def _require_microseconds(name: str, values: Any) -> Microseconds:
    microseconds = read_microseconds(name, values)
    if microseconds is None:
        raise TypeError(
            f"{name} must hold dates or durations; got "
            f"{getattr(values, 'dtype', type(values).__name__)}. Parse strings with "
            "pandas.to_datetime"
        )
    return microseconds


def reject_missing_times(name: str, times: Microseconds) -> None:
    is_nat = np.atleast_1d(times.counts == _NAT)
    if is_nat.any():
        raise ValueError(f"{name} is missing (NaT) in row {np.argwhere(is_nat)[0, 0]}")


def _convert_time_unit(time_unit: Any) -> int:
    """Returns the unit's length in microseconds."""
    if isinstance(time_unit, str):
        unit = _UNIT_ALIASES.get(time_unit, time_unit.lower().removesuffix("s"))
        if unit in _SECONDS_BY_UNIT:
            return _SECONDS_BY_UNIT[unit] * 10**6
    elif isinstance(time_unit, timedelta | np.timedelta64):
        count = int(_require_microseconds("time_unit", time_unit).counts)
        if count > 0:
            return count
    raise ValueError(
        f"time_unit must be one of {tuple(f'{unit}s' for unit in _SECONDS_BY_UNIT)}, or a positive "
        f"timedelta; got {time_unit!r}"
    )


def _divide_elapsed(
    name: str, times: Microseconds, origin: Microseconds | None, unit: int
) -> Tensor:
    """Subtracts in int64 and then divides, so that equal durations give equal numbers."""
    counts, is_nat = times.counts, times.counts == _NAT
    if times.kind != "durations":
        if origin is None:
            raise ValueError(f"{name} holds dates, so origin, the date of time 0, is required")
        if origin.kind != times.kind:
            raise TypeError(
                f"{name} holds {times.kind}, but origin holds {origin.kind}. Both must be dates, "
                "and both or neither must have a time zone"
            )
        start = origin.counts
        if start.ndim and (start.size != len(np.atleast_1d(counts)) or start.size != len(start)):
            raise ValueError(
                f"origin must be one date, or one for each row of {name}; got shapes {start.shape} "
                f"and {counts.shape}"
            )
        start = start.reshape(-1, *[1] * (counts.ndim - 1)) if counts.ndim else start.reshape(())
        counts, is_nat = np.subtract(counts, start), is_nat | (start == _NAT)
    elapsed = np.asarray(counts / unit, order="C")
    elapsed[is_nat] = np.nan
    return torch.from_numpy(elapsed)


def compute_elapsed_time(values: Any, time_unit: Any, origin: Any = None) -> Tensor:
    """Converts dates or durations to the numbers that the losses and metrics take.

    Dates with a time zone are compared as instants, so the day on which clocks change is not 24
    hours long. Either both or neither of `values` and `origin` must have a time zone.

    Args:
        values: Dates or durations of any shape: a pandas column, a NumPy array, a list or a scalar.
            They are read to the microsecond.
        time_unit: "seconds", "minutes", "hours", "days", "weeks", "months" (a twelfth of a year) or
            "years" (365.25 days), or a timedelta.
        origin: The date of time 0: one, or one for each row. Required for dates, and ignored for
            durations.

    Returns:
        `(values - origin) / time_unit` in float64 on the CPU, with NaN where either is NaT.

    Example:
        >>> from datetime import date
        >>> compute_elapsed_time([date(2020, 1, 8), None], "weeks", origin=date(2020, 1, 1))
        tensor([1., nan], dtype=torch.float64)
    """
    validate_row_order(values=values, origin=origin)
    unit = _convert_time_unit(time_unit)
    start = None if origin is None else _require_microseconds("origin", origin)
    return _divide_elapsed("values", _require_microseconds("values", values), start, unit)


class TimeAxis:
    """Converts the time columns of one table, which may hold numbers, dates or durations.

    Results are on the device of `subjects`. NaT raises ValueError.
    """

    def __init__(self, subjects: Subjects, time_unit: Any, origin: Any) -> None:
        self._subjects, self._device = subjects, subjects.subject_index.device
        self._row_count = len(subjects.subject_index)
        self._unit = None if time_unit is None else _convert_time_unit(time_unit)
        self._origin = None if origin is None else _require_microseconds("origin", origin)
        if self._origin is not None:
            reject_missing_times("origin", self._origin)
            if self._origin.counts.ndim:
                self._origin = self._validate_subject_origins(self._origin)

    def convert_first_column(self, name: str, values: Any) -> Tensor:
        """`convert_column`. Without an origin, each subject's earliest date here becomes it."""
        times = self._read(name, values)
        has_dates = times is not None and times.kind != "durations"
        if self._origin is not None and times is None:
            raise TypeError(f"origin is a date, so {name} must hold dates or durations")
        if times is not None and has_dates and self._origin is None:
            self._origin = self._find_earliest(name, times)
        return self._convert_rows(name, values, times)

    def convert_column(self, name: str, values: Any) -> Tensor:
        """Returns (n,): one time for each row of the table."""
        return self._convert_rows(name, values, self._read(name, values))

    def convert_grid(self, name: str, values: Any) -> Tensor:
        """Returns times of any shape that do not belong to rows of the table."""
        times = self._read(name, values)
        has_subject_origins = self._origin is not None and self._origin.counts.ndim
        if times is not None and times.kind != "durations" and has_subject_origins:
            raise ValueError(
                f"{name} holds dates, but each subject has its own origin. Pass {name} as numbers "
                "or durations, or pass one date as origin"
            )
        return self._convert(name, values, times).to(self._device)

    def _read(self, name: str, values: Any) -> Microseconds | None:
        times = read_microseconds(name, values)
        if times is not None:
            if self._unit is None:
                raise TypeError(f'{name} holds {times.kind}, so pass a time_unit, such as "days"')
            reject_missing_times(name, times)
        return times

    def _convert(self, name: str, values: Any, times: Microseconds | None) -> Tensor:
        if times is None or self._unit is None:
            return to_tensor(name, values)
        return _divide_elapsed(name, times, self._origin, self._unit)

    def _convert_rows(self, name: str, values: Any, times: Microseconds | None) -> Tensor:
        if times is not None:
            counts: Any = np.atleast_1d(times.counts)
            validate_row_count(name, counts, self._row_count)  # Before an origin is subtracted.
        column = self._convert(name, values, times)
        return convert_column(name, column, self._device, self._row_count)

    def _find_earliest(self, name: str, times: Microseconds) -> Microseconds:
        """Returns (n,): for each row, the minimum over its subject's rows."""
        counts = convert_column(name, times.counts, self._device, self._row_count)
        index = self._subjects.subject_index
        earliest = counts.new_empty(len(self._subjects.ids))
        earliest.scatter_reduce_(0, index, counts, "amin", include_self=False)
        return times._replace(counts=earliest.index_select(0, index).numpy(force=True))

    def _validate_subject_origins(self, origin: Microseconds) -> Microseconds:
        earliest = self._find_earliest("origin", origin)
        differs = earliest.counts != origin.counts.ravel()
        if differs.any():
            row = int(differs.argmax())
            raise ValueError(
                "origin must be the same in all of a subject's rows, but "
                f"{self._subjects.format_id(row)} has a later one in row {row}"
            )
        return earliest
