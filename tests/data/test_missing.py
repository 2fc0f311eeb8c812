"""`carry_forward`, against pandas."""

import numpy as np
import pandas as pd
import pytest
import torch

from survext.data import carry_forward

COLUMNS = ["albumin", "bilirubin", "platelets"]


def make_table(row_count, missing_rate):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(row_count, 3)), columns=COLUMNS)
    table = table.mask(rng.random(table.shape) < missing_rate)
    return table.assign(
        id=rng.choice(list("abcdefghij"), row_count), day=rng.integers(30, size=row_count)
    )


def fill_with_pandas(table):
    return table.sort_values("day", kind="stable").groupby("id")[COLUMNS].ffill().sort_index()


@pytest.mark.parametrize("row_count", [0, 1, 300])
@pytest.mark.parametrize("missing_rate", [0, 0.3, 0.9, 1])
def test_unsorted_table_matches_pandas(device, row_count, missing_rate):
    table = make_table(row_count, missing_rate)
    x = torch.tensor(table[COLUMNS].to_numpy(), device=device)
    original = x.clone()
    actual = carry_forward(x, table.id, table.day)
    assert actual.device == x.device
    np.testing.assert_array_equal(actual.cpu(), fill_with_pandas(table))
    np.testing.assert_array_equal(x.cpu(), original.cpu())


def test_nullable_columns_dates_and_medians_by_name():
    table = make_table(100, 0.6)
    table["platelets"] = table.platelets.round().astype("Int64")
    dates = pd.Timestamp("2020-01-01") + pd.to_timedelta(table.day, unit="D")
    medians = table[COLUMNS[::-1]].astype(float).median()
    expected = fill_with_pandas(table).astype(float)
    assert expected.isna().any().all()
    actual = carry_forward(table[COLUMNS], table.id, dates, fill_value=medians)
    np.testing.assert_array_equal(actual, expected.fillna(medians))


def test_leading_gap_takes_nothing_from_the_future_or_another_subject():
    x, id, day = [5, None, 7, None], [1, 2, 2, 2], [0, 0, 1, 2]
    assert carry_forward(x, id, day).isnan().tolist() == [False, True, False, False]
    assert carry_forward(x, id, day, fill_value=0).tolist() == [5, 0, 7, 7]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"visit_time": [0, None]}, "visit_time is nan in row 1"),
        ({"visit_time": pd.to_datetime([None, "2020"])}, r"visit_time is missing \(NaT\) in row 0"),
        ({"x": [1.0]}, "x must have 2 rows"),
        ({"x": pd.DataFrame({"age": [1, 2], "sex": ["f", "m"]})}, "column 'sex' of x must hold"),
        ({"fill_value": [1, 2]}, "fill_value must be a number, or have the shape of a row"),
        ({"fill_value": {"sex": 0}}, r"no entry for the columns \['age'\]"),
    ],
)
def test_invalid_table_is_rejected(overrides, message):
    table = {"x": pd.DataFrame({"age": [1.0, None]}), "id": [1, 1], "visit_time": [0, 1]}
    with pytest.raises((TypeError, ValueError), match=message):
        carry_forward(**{**table, **overrides})
