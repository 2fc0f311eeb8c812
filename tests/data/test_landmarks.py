"""`make_landmark_dataset`, against a loop over subjects and landmarks."""

import random
from datetime import date, timedelta

import pytest
import torch

from survext.data import make_landmark_dataset


def make_rows(seed):
    """Returns shuffled (id, start, stop, cause), with late entry, gaps, empty rows, recurrence."""
    generator, rows = random.Random(seed), []
    for subject in range(30):
        stop = generator.choice([0, 0, 3, 7])
        for _ in range(generator.randint(1, 6)):
            start = stop + generator.choice([0, 0, 0, 2])
            stop = start + generator.randint(0, 5)
            cause = generator.choice([0, 0, 0, 1, 2]) * (start < stop)
            rows.append((f"s{subject:02}", start, stop, cause))
    generator.shuffle(rows)
    return rows


def list_expected_entries(rows, landmark_times, horizon):
    nonempty = {(id, start): (stop, cause) for id, start, stop, cause in rows if start < stop}
    ids, entries = sorted({row[0] for row in rows}), []
    for row, (id, start, stop, cause) in sorted(enumerate(rows), key=lambda item: item[1]):
        end = stop
        while not cause and (id, end) in nonempty:
            end, cause = nonempty[id, end]
        visits = sorted(time for subject, time in nonempty if subject == id)
        candidates = visits if landmark_times is None else landmark_times
        for landmark in sorted(time for time in candidates if start <= time < stop):
            time, index = min(end - landmark, horizon), candidates.index(landmark)
            event = cause * (end - landmark <= horizon)
            entries.append((row, event, time, landmark, index, ids.index(id)))
    return entries


@pytest.mark.parametrize("landmark_times", [None, [7, 0, 3, 12, 100], [2.5], []])
@pytest.mark.parametrize("horizon", [4, 2.5, float("inf")])
def test_entries_match_loop(device, landmark_times, horizon):
    for seed in range(3):
        rows = make_rows(seed)
        id, *columns = zip(*rows, strict=True)
        columns = [torch.tensor(column, device=device) for column in columns]
        result = make_landmark_dataset(list(id), *columns, landmark_times, horizon, cause_count=2)
        assert all(column.device.type == device for column in result)
        entries = list(zip(*(column.tolist() for column in result), strict=True))
        assert entries == list_expected_entries(rows, landmark_times, horizon)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("landmark_times", [None, [1, 3, 7, 11]])
@pytest.mark.parametrize("divisor", [10, 1000, 7, 12, 24, 30, 30.4375, 52, 365, 365.25])
def test_fractional_times_keep_ties_and_events_at_horizon(dtype, landmark_times, divisor):
    id, start, stop, cause = zip(*make_rows(0), strict=True)
    start, stop, event = torch.tensor(start), torch.tensor(stop), torch.tensor(cause) > 0
    expected = make_landmark_dataset(id, start, stop, event, landmark_times, 7)
    start, stop = ((column.double() / divisor).to(dtype) for column in (start, stop))
    scaled_times = landmark_times and [time / divisor for time in landmark_times]
    result = make_landmark_dataset(id, start, stop, event, scaled_times, 7 / divisor)
    assert expected.time.dtype == torch.int64
    assert torch.equal(result.row, expected.row) and torch.equal(result.event, expected.event)
    assert torch.equal(result.time, (expected.time.double() / divisor).to(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_event_at_non_decimal_horizon_counts(dtype):
    month = torch.arange(200, dtype=torch.float64)
    start, stop = (month / 12).to(dtype), ((month + 7) / 12).to(dtype)
    result = make_landmark_dataset(month, start, stop, month >= 0, horizon=7 / 12)
    assert result.event.all() and (result.time == torch.tensor(7 / 12, dtype=dtype)).all()


def test_landmark_at_zero_returns_times_unchanged():
    stop = torch.rand(1000) * 100 + 0.01
    result = make_landmark_dataset(torch.arange(1000), stop * 0, stop, stop > 50, 0)
    assert torch.equal(result.time, stop)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_rows_are_ordered_across_negative_times(dtype):
    start = torch.tensor([0.0, -0.5, -0.0, 2, -3], dtype=dtype)
    stop = torch.tensor([0.0, 0, 2, 5, -0.5], dtype=dtype)
    result = make_landmark_dataset([7] * 5, start, stop, [0, 0, 0, 1, 0])
    assert result.row.tolist() == [4, 1, 2, 3] and result.time.tolist() == [8, 5.5, 5, 3]


def test_large_integer_times_are_exact():
    origin = 2**60
    result = make_landmark_dataset([0], [origin], [origin + 3], [1], origin + 1, 2)
    assert result.time.tolist() == [2] and result.event.tolist() == [True]


def test_dates_and_durations():
    days = [date(2020, 1, 1) + timedelta(count) for count in (0, 10, 25)]
    rows = ["a", "a"], days[:2], days[1:], [0, 1]
    result = make_landmark_dataset(*rows, [timedelta(0), timedelta(12)], 14, time_unit="days")
    assert result.time.tolist() == [14, 13] and result.event.tolist() == [False, True]
    with pytest.raises(TypeError, match="horizon must be a duration"):
        make_landmark_dataset(*rows, 0, days[2], time_unit="days", origin=days[0])


def test_no_array_of_rows_by_landmarks():
    time = torch.arange(200_000)  # One byte for each pair would be 40 GB.
    result = make_landmark_dataset(time, time, time + 1, time >= 0, time)
    assert torch.equal(result.row, time)


@pytest.mark.parametrize("landmark_time", [None, 1])
def test_empty_table(landmark_time):
    result = make_landmark_dataset([], [], [], [], landmark_time, 1)
    assert all(column.shape == (0,) for column in result)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ({"horizon": 0}, "horizon must be one positive duration"),
        ({"horizon": float("nan")}, "horizon must be one positive duration"),
        ({"horizon": [1, 2]}, "horizon must be one positive duration"),
        ({"landmark_time": [1, 2, 1]}, "landmark_time is 1 in row 2, but must be distinct"),
        ({"landmark_time": float("nan")}, "landmark_time is nan"),
        ({"start": [0, 1]}, "overlap"),
        ({"start": [0, 5]}, "before stop in a row with an event"),
        ({"stop": [2, float("nan")]}, "stop is nan in row 1"),
        ({"event": [0, 2]}, "cause_count"),
    ],
)
def test_invalid_argument_raises(override, message):
    arguments = {"id": ["a", "a"], "start": [0, 2], "stop": [2, 5], "event": [0, 1]}
    with pytest.raises(ValueError, match=message):
        make_landmark_dataset(**{**arguments, **override})
