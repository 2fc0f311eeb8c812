"""Padded sequences of visits: the data set, its collate function, and `unpad_visits`."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Subset

from survext import neg_partial_log_likelihood
from survext.data import VisitDataset, collate_visits, unpad_visits, visits_to_intervals
from survext.loss import piecewise

COLUMNS = ["age", "marker"]


def make_table(subject_count=20):
    """Shuffled visits on whole days, some before time 0 and some after the outcome."""
    rng, rows = np.random.default_rng(0), []
    for subject in range(subject_count):
        days = rng.choice(np.arange(-3, 12), rng.integers(1, 7), replace=False)
        outcome = max(days.min(), 0) + rng.integers(1, 8), rng.integers(2)
        rows += [(f"p{subject}", day, *outcome, *rng.normal(size=2)) for day in days]
    table = pd.DataFrame(rows, columns=["id", "day", "time", "event", *COLUMNS])
    return table.sample(frac=1, random_state=0)


def make_dataset(table, x=None, **options):
    x = table[COLUMNS] if x is None else x
    return VisitDataset(x, table.id, table.day, table.time, table.event, **options)


def assert_batches_equal(actual, expected):
    torch.testing.assert_close(actual._asdict(), expected._asdict(), rtol=0, atol=0)


def test_sequences_hold_each_subjects_visits_before_its_outcome(device):
    table = make_table()
    dataset = make_dataset(table, torch.tensor(table[COLUMNS].to_numpy(), device=device))
    batch = dataset[:]
    assert {each.device.type for each in batch} == {torch.device(device).type}
    groups = table[table.day < table.time].sort_values("day").groupby("id")
    assert dataset.ids.tolist() == list(groups.groups)
    for x, day, length, (_, visits) in zip(*batch[:3], groups, strict=True):
        np.testing.assert_array_equal(x[:length].cpu(), visits[COLUMNS].astype("float32"))
        assert day[:length].tolist() == visits.day.tolist() and not x[length:].any()


def test_labels_are_those_of_visits_to_intervals():
    table = make_table()
    dataset = make_dataset(table)
    batch, rows = dataset[:], visits_to_intervals(table.id, table.day, table.time, table.event)
    assert len(batch.row) < batch.length.sum() < len(table)
    for name, expected in rows._asdict().items():
        assert torch.equal(getattr(batch, name), expected)
    visits = table.iloc[rows.row]
    np.testing.assert_array_equal(batch.unpad(batch.x), visits[COLUMNS].astype("float32"))
    assert dataset.ids[batch.id].tolist() == visits.id.tolist()
    assert batch.residual_time.tolist() == (visits.time - visits.day.clip(0)).tolist()
    assert batch.final_event.tolist() == (visits.event == 1).tolist()


def test_padded_gru_has_the_gradient_of_separate_sequences():
    table, cuts = make_table(), [2, 5]
    torch.manual_seed(0)
    gru = nn.GRU(2, 3, batch_first=True).double()
    dataset = make_dataset(table, dtype=torch.float64)
    actual = sum(
        piecewise.neg_log_likelihood(
            batch.unpad(gru(batch.x)[0]), batch.final_event, batch.residual_time, cuts, "sum"
        )
        for batch in DataLoader(dataset, batch_size=8, shuffle=True, collate_fn=collate_visits)
    )
    expected = 0
    for _, visits in table[table.day < table.time].sort_values("day").groupby("id"):
        first = max((visits.day <= 0).sum() - 1, 0)
        log_hz, visits = gru(torch.tensor(visits[COLUMNS].to_numpy()))[0][first:], visits[first:]
        residual_time = visits.time - visits.day.clip(0)
        expected += piecewise.neg_log_likelihood(log_hz, visits.event, residual_time, cuts, "sum")
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, list(gru.parameters())) for loss in (actual, expected))
    )


@pytest.mark.parametrize(
    "wrap", [lambda dataset: dataset, lambda dataset: ConcatDataset([dataset])]
)
def test_loader_gives_the_batch_of_the_same_indices(wrap):
    dataset, indices = make_dataset(make_table()), [7, 0, 19, 3]
    loader = DataLoader(Subset(wrap(dataset), indices), batch_size=4, collate_fn=collate_visits)
    assert_batches_equal(next(iter(loader)), dataset[indices])


def test_indexing():
    dataset = make_dataset(make_table())
    assert len(list(dataset)) == len(dataset) == 20
    assert_batches_equal(dataset[-1], dataset[19:])
    assert_batches_equal(dataset[np.arange(20) < 2], dataset[[0, 1]])
    assert_batches_equal(collate_visits([dataset[:3], dataset[[]], dataset[3:]]), dataset[:])


def test_subject_without_time_at_risk_is_dropped_and_causes_are_kept():
    with pytest.warns(UserWarning, match="1 of 3 subjects get no rows") as caught:
        dataset = VisitDataset(
            [1, 2, 3, 4], [5, 6, 7, 7], [0, 4, 0, 1], [3, 4, 2, 2], [1, 0, 2, 2], 2
        )
    assert caught[0].filename == __file__
    batch = dataset[:]
    assert dataset.ids.tolist() == [5, 7] and batch.id.tolist() == [0, 1, 1]
    assert batch.event.tolist() == [1, 0, 2] and batch.final_event.tolist() == [1, 2, 2]


def test_missing_covariate_is_reported_by_row_and_column():
    x = pd.DataFrame({"age": [1, 2, None], "marker": [1, None, None]})
    labels = [1] * 3, [1, 0, 9], [5] * 3, [1] * 3
    with pytest.raises(ValueError, match="x is missing in row 1, column 'marker'"):
        VisitDataset(x, *labels)
    assert VisitDataset(x, *labels, allow_missing=True)[0].x.isnan().sum() == 1
    assert len(VisitDataset(x.fillna({"marker": 0}), *labels)) == 1  # Row 2 is after the outcome.


def test_misuse_of_a_batch_is_rejected():
    dataset = make_dataset(make_table())
    batch = dataset[:]
    with pytest.raises(ValueError, match="batch_first=True"):
        batch.unpad(batch.x.transpose(0, 1))
    batch = next(iter(DataLoader(dataset, batch_size=4)))
    with pytest.raises(ValueError, match=r"pass collate_fn=survext\.data\.collate_visits"):
        batch.unpad(batch.x)


def test_unpad_compiles_without_a_graph_break():
    def compute_loss(batch):
        log_hz = batch.unpad(batch.x.sum(2))
        return neg_partial_log_likelihood(log_hz, batch.event, batch.stop, start=batch.start)

    batch = make_dataset(make_table())[:]
    compiled = torch.compile(compute_loss, fullgraph=True, backend="eager")
    assert compiled(batch) == compute_loss(batch)


@pytest.mark.parametrize(
    "length", [[2, 0, 1], [[1, 1], [0, 0], [1, 0]], torch.tensor([[1, 1], [0, 0], [1, 0]]).bool()]
)
def test_unpad_visits_takes_lengths_or_a_mask(device, length):
    output = torch.arange(12.0, device=device).view(3, 2, 2).requires_grad_()
    time = np.array([[4, 3], [np.nan, np.nan], [9, np.nan]])
    rows, time, stratum = unpad_visits(length, output, time, [7, 8, 9])
    assert rows.tolist() == [[0, 1], [2, 3], [8, 9]]
    assert time.tolist() == [4, 3, 9] and stratum.tolist() == [7, 7, 9]
    rows.sum().backward()
    assert output.grad[..., 0].tolist() == [[1, 1], [0, 0], [1, 0]]


@pytest.mark.parametrize(
    ("length", "message"),
    [
        ([1, 3], "length is 3 in row 1"),
        ([1.5, 1], "length is 1.5 in row 0"),
        ([[1, 2], [1, 0]], "0 or 1 if it is a mask"),
        ([1, 1, 1], r"\(batch, visits\) = \(3, 2\); got \(2, 2\)"),
        ([True, False], "length must be"),
    ],
)
def test_unpad_visits_rejects_invalid_lengths(length, message):
    with pytest.raises(ValueError, match=message):
        unpad_visits(length, torch.zeros(2, 2))


def test_residual_times_in_years_keep_their_ties():
    first_month = torch.arange(40).double()
    dataset = VisitDataset(
        torch.zeros(40), torch.arange(40), first_month / 12, (first_month + 7) / 12, torch.ones(40)
    )
    assert dataset[list(range(40))].residual_time.unique().tolist() == [7 / 12]
