"""Dates and durations in `survext.data`."""

from datetime import date, datetime, timedelta, timezone

import numpy as np
import pandas as pd
import pytest
import torch

from survext import neg_partial_log_likelihood
from survext.data import compute_elapsed_time, intervals_to_grid, rows_at, visits_to_intervals

ID = ["b", "a", "b", "a", "c"]
ENTRY = pd.Series(pd.to_datetime(["2019-03-01", "1950-12-31"] * 2 + ["2021-10-30"]))
VISIT_DAY, END_DAY, EVENT = [40, 0, 0, 7, 0], [90, 30, 90, 30, 5], [1, 0, 1, 0, 1]


def convert_to_arrow(dates):
    pytest.importorskip("pyarrow")
    return dates.convert_dtypes(dtype_backend="pyarrow")


def convert_to_time_zone(dates):
    return dates.dt.tz_localize("UTC").dt.tz_convert("Europe/Berlin")


DATE_CONTAINERS = {
    "series": lambda dates: dates.set_axis(dates.index[::-1]),
    "index": pd.DatetimeIndex,
    "seconds": lambda dates: dates.astype("datetime64[s]"),
    "numpy days": lambda dates: dates.to_numpy().astype("datetime64[D]"),
    "numpy reversed": lambda dates: dates.to_numpy()[::-1].copy()[::-1],
    "numpy big-endian": lambda dates: dates.to_numpy().astype(">M8[ns]"),
    "timestamps": list,
    "python dates": lambda dates: dates.dt.date,
    "categorical": lambda dates: dates.astype("category"),
    "time zone": convert_to_time_zone,
    "time zone timestamps": lambda dates: list(convert_to_time_zone(dates)),
    "arrow": convert_to_arrow,
    "arrow dates": lambda dates: convert_to_arrow(dates).astype("date32[pyarrow]"),
    "arrow time zone": lambda dates: convert_to_time_zone(convert_to_arrow(dates)),
}
for_each_container = pytest.mark.parametrize(
    "convert", DATE_CONTAINERS.values(), ids=DATE_CONTAINERS
)


def add_days(days):
    return ENTRY + pd.to_timedelta(days, unit="D")


def assert_same_values(actual, expected):
    assert [each.tolist() for each in actual] == [each.tolist() for each in expected]


@for_each_container
def test_dates_count_from_each_subjects_first_visit(convert):
    visit, end = convert(add_days(VISIT_DAY)), convert(add_days(END_DAY))
    actual = visits_to_intervals(ID, visit, end, EVENT, time_unit="days")
    assert_same_values(actual, visits_to_intervals(ID, VISIT_DAY, END_DAY, EVENT))


@for_each_container
def test_nat_becomes_nan_or_is_reported_by_row(convert):
    end = convert(add_days(END_DAY).where(np.arange(5) != 3))
    elapsed = compute_elapsed_time(end, "days", origin=convert(ENTRY))
    assert elapsed.nan_to_num(-1).tolist() == [90, 30, 90, -1, 5]
    with pytest.raises(ValueError, match=r"time is missing \(NaT\) in row 3"):
        visits_to_intervals(ID, convert(add_days(VISIT_DAY)), end, EVENT, time_unit="days")


def test_origin_of_each_subject_gives_delayed_entry():
    birth = add_days([-70, -14, -70, -14, -7])
    rows = visits_to_intervals(
        ID, add_days(VISIT_DAY), add_days(END_DAY), EVENT, time_unit="weeks", origin=birth
    )
    assert rows.start.tolist() == [2, 3, 10, 110 / 7, 1]
    assert rows.stop.tolist() == [3, 44 / 7, 110 / 7, 160 / 7, 12 / 7]


@pytest.mark.parametrize("end", [END_DAY, pd.to_timedelta(END_DAY, unit="D")])
def test_numbers_and_durations_count_from_the_origin(end):
    actual = visits_to_intervals(ID, add_days(VISIT_DAY), end, EVENT, time_unit="days")
    assert_same_values(actual, visits_to_intervals(ID, VISIT_DAY, END_DAY, EVENT))


def test_grid_functions_take_dates():
    stop_day, event = [90, 7, 40, 30, 5], [1, 0, 0, 0, 1]
    start, stop, grid = add_days(VISIT_DAY), add_days(stop_day), [timedelta(1), timedelta(50)]
    actual = intervals_to_grid(ID, start, stop, event, grid, time_unit="days")
    expected = intervals_to_grid(ID, np.float64(VISIT_DAY), stop_day, event, [1, 50])
    assert_same_values(actual, expected)
    assert torch.equal(rows_at(ID, start, grid, time_unit="days"), rows_at(ID, VISIT_DAY, [1, 50]))
    calendar = rows_at(ID, start, [date(2019, 3, 2)], time_unit="days", origin=date(2000, 1, 1))
    assert calendar.tolist() == [[3], [2], [4]]
    with pytest.raises(ValueError, match="each subject has its own origin"):
        rows_at(ID, start, [date(2019, 3, 2)], time_unit="days")


def test_equal_durations_stay_tied_in_years():
    entry = np.datetime64("1990-01-01T00:00:00", "ns") + np.arange(500) * np.timedelta64(
        999_983, "s"
    )
    elapsed = compute_elapsed_time(entry + np.timedelta64(1000, "D"), "years", origin=entry)
    assert elapsed.unique().tolist() == [1000 / 365.25]


def test_year_9999_does_not_overflow_against_a_nanosecond_origin():
    elapsed = compute_elapsed_time([date(9999, 12, 31)], "days", origin=ENTRY[:1])
    assert elapsed.item() == (date(9999, 12, 31) - date(2019, 3, 1)).days


def test_time_zones_are_compared_as_instants():
    midnight = pd.Series(pd.to_datetime(["2021-03-29"])).dt.tz_localize("Europe/Berlin")
    origin = datetime(2021, 3, 27, 23, tzinfo=timezone.utc)  # Midnight in Berlin.
    assert compute_elapsed_time(midnight, "hours", origin).tolist() == [23]


@pytest.mark.parametrize(
    ("time_unit", "expected"),
    [("D", 1461), ("hour", 35_064), ("months", 48), ("years", 4), (timedelta(3), 487)],
)
def test_time_units(time_unit, expected):
    assert compute_elapsed_time(timedelta(1461), time_unit).item() == expected


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"time_unit": None}, "visit_time holds dates .* pass a time_unit"),
        ({"time_unit": "m"}, "time_unit must be one of"),
        ({"time_unit": timedelta(0)}, "or a positive timedelta"),
        (
            {"time": convert_to_time_zone(add_days(END_DAY))},
            "both or neither must have a time zone",
        ),
        ({"time": [date(2020, 1, 1)] * 4 + [5]}, "time must hold only durations, only dates"),
        ({"time": add_days(END_DAY)[:4]}, "time must have 5 rows"),
        ({"visit_time": VISIT_DAY}, "origin, the date of time 0, is required"),
        ({"origin": "2020-01-01"}, "origin must hold dates .* pandas.to_datetime"),
        ({"origin": add_days(VISIT_DAY)}, "origin must be the same.* id 'b' .* row 0"),
        ({"origin": ENTRY.where(np.arange(5) != 4)}, r"origin is missing \(NaT\) in row 4"),
        ({"origin": ENTRY[:2]}, "origin must have 5 rows"),
    ],
)
def test_invalid_dates_are_rejected(overrides, message):
    table = {"visit_time": add_days(VISIT_DAY), "time": add_days(END_DAY), "time_unit": "days"}
    with pytest.raises((TypeError, ValueError), match=message):
        visits_to_intervals(ID, event=EVENT, **{**table, **overrides})


@pytest.mark.parametrize("time", [ENTRY, ENTRY - ENTRY, list(ENTRY), convert_to_time_zone(ENTRY)])
def test_loss_given_dates_names_the_conversion(time):
    with pytest.raises(TypeError, match=r"time must hold numbers.*compute_elapsed_time"):
        neg_partial_log_likelihood(torch.zeros(5), EVENT, time)
