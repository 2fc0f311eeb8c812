"""`visits_to_intervals`, and the conversion of columns and ids that every data helper shares."""

import numpy as np
import pytest
import torch

from survext.data import rows_at, visits_to_intervals
from tests.support.r_oracle import R_DATASETS

pd = pytest.importorskip("pandas")
CONTAINERS = {
    "list": list,
    "array": np.array,
    "object array": lambda x: np.array(x, dtype=object),
    "masked array": np.ma.array,
    "reversed view": lambda x: np.array(x[::-1])[::-1],
    "series": lambda x: pd.Series(x, index=range(len(x), 0, -1)),
    "nullable": lambda x: pd.Series(x).convert_dtypes(),
    "categorical": lambda x: pd.Series(x, dtype="category"),
    "frame": pd.DataFrame,
    "tensor": lambda x: x if isinstance(x[0], str) else torch.tensor(x),
}


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("format_id", [int, "patient {:03}".format])
def test_shuffled_visits_give_the_rows_of_pbcseq(container, format_id):
    dataset = R_DATASETS["pbcseq"]
    table = pd.DataFrame({key: dataset[key] for key in ("id", "start", "stop", "event")})
    outcome = table.groupby("id")[["stop", "event"]].transform("last")
    order = torch.randperm(len(table)).numpy()
    columns = (table["id"].map(format_id), table["start"], outcome["stop"], outcome["event"])
    rows = visits_to_intervals(*(CONTAINERS[container](x[order].tolist()) for x in columns))
    assert order[rows.row].tolist() == list(range(len(table)))
    for name in ("start", "stop", "event"):
        assert getattr(rows, name).tolist() == table[name].tolist()


def test_visits_outside_follow_up_are_dropped(device):
    visits = [(1, -9), (1, -2), (1, 3), (1, 5), (1, 6), (2, 4), (3, -1), (3, 0)]
    time = torch.full((8,), 5, device=device)
    rows = visits_to_intervals(*zip(*visits, strict=True), time=time, event=[1] * 8)
    assert [x.tolist() for x in rows] == [[1, 2, 5, 7], [0, 3, 4, 0], [3, 5, 5, 5], [0, 1, 1, 1]]
    assert {x.device.type for x in rows} == {device}


def test_censored_subject_without_follow_up_is_named_in_a_warning():
    with pytest.warns(UserWarning, match="1 of 2 subjects get no rows.* id 'b'") as records:
        assert visits_to_intervals(["a", "b"], [0, 4], [3, 4], [1, 0]).row.tolist() == [0]
    assert records[0].filename == __file__


@pytest.mark.parametrize(("first_visit", "time"), [(4, 4), (0, 0), (-1, 0), (5, 4)])
def test_event_without_follow_up_is_rejected(first_visit, time):
    with pytest.raises(
        ValueError, match=rf"id 'b' has an event at time = {time},.* add a fraction"
    ):
        visits_to_intervals(["a", "b"], [0, first_visit], [3, time], [1, 1])


def test_event_half_a_day_after_the_first_visit_is_retained():
    rows = visits_to_intervals(["a", "b"], [0, 4], [3, 4.5], [1, 1])
    assert rows.stop.tolist() == [3, 4.5] and rows.event.all()


@pytest.mark.parametrize("container", ["list", "object array"])
def test_nanosecond_times_stay_distinct(container):
    origin, convert = 1_700_000_000 * 10**9, CONTAINERS[container]
    rows = visits_to_intervals([1, 1], convert([origin + 1, origin]), [origin + 2] * 2, [0, 0])
    assert (rows.stop - origin).tolist() == [1, 2]


@pytest.mark.parametrize("container", [list, tuple, CONTAINERS["object array"]])
@pytest.mark.parametrize(
    "ids",
    [
        [2**63 + 1, 2**63 + 2, 5],
        [2**70 + 1, 2**70 + 2, -5],
        [2**53, 2**53 + 1, 0.5],
        [np.uint64(2**63 + 1), np.uint64(2**63 + 2), np.int64(5)],
        ["a", "a\0", ""],
    ],
)
def test_ids_that_numpy_would_merge_stay_distinct(container, ids):
    assert visits_to_intervals(container(ids), [0] * 3, [1] * 3, [1] * 3).row.tolist() == [2, 0, 1]


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (["a", None, "b"], "id is missing in row 1"),
        (["a", np.nan, np.nan], "id is missing in row 1"),
        ([1, "1", 2], "only strings or only numbers"),
        ([[1], ["1"], [2]], "only strings or only numbers"),
        ([b"a", "a", "b"], "only strings or only numbers"),
        (pd.Series(["a", np.nan, "b"]), "id is missing in row 1"),
        (pd.Series(["a", None, "b"], dtype="string"), "id is missing in row 1"),
        ([1, np.nan, 2], "id is missing in row 1"),
        (torch.tensor([1, np.nan, 2]), "id is missing in row 1"),
        (np.ma.array([1, 2, 3], mask=[0, 1, 0]), "id is masked in row 1"),
    ],
)
def test_missing_or_mixed_ids_are_rejected(ids, message):
    with pytest.raises(ValueError, match=message):
        rows_at(ids, [0, 0, 0], [1])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"visit_time": [0, 1, 1]}, "must differ.* id 'b' has 1 in row 1 and 1 in row 2"),
        ({"time": [5, 5, 6]}, "time must be the same.* id 'b'"),
        ({"event": [1, 0, 1]}, "event must be the same"),
        ({"event": [1, 2, 2]}, "event == 2"),
        ({"visit_time": [0, None, 1]}, "visit_time is nan in row 1"),
        ({"visit_time": np.ma.masked_equal([0, 0, 1], 1)}, "visit_time is masked in row 2"),
        ({"time": [5, 5]}, "time must have 3 rows"),
        ({"time": np.zeros(3, "datetime64[D]")}, "time_unit"),
        ({"time": ["5", "5", "5"]}, "time must hold numbers"),
    ],
)
def test_invalid_table_is_rejected(overrides, message):
    table = {"id": ["a", "b", "b"], "visit_time": [0, 0, 1], "time": [5] * 3, "event": [1] * 3}
    with pytest.raises((TypeError, ValueError), match=message):
        visits_to_intervals(**{**table, **overrides})


def test_empty_table_gives_no_rows():
    assert [len(x) for x in visits_to_intervals([], [], [], [])] == [0] * 4
