"""Conversions of pandas columns, and the helpers for tables of visits, against pandas."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from bench.workload import Peer, Workload
from survext import data, neg_partial_log_likelihood
from survext._common.extras import import_optional

_COLUMNS = [f"x{index}" for index in range(8)]
_VISIT_COUNT = 8
_BATCH_SIZE = 256


def _make_inputs(row_count: int, is_shuffled: bool = False) -> dict[str, Any]:
    """Returns a table in which each subject has 8 visits, and 30% of the values are missing."""
    pandas = import_optional("pandas")
    row = torch.randperm(row_count) if is_shuffled else torch.arange(row_count)
    subject, day = (row // _VISIT_COUNT).numpy(), (row % _VISIT_COUNT * 30).numpy()
    x = torch.randn(row_count, len(_COLUMNS), dtype=torch.float64)
    table = pandas.DataFrame(x.masked_fill(x.abs() < 0.385, torch.nan).numpy(), columns=_COLUMNS)
    entry = pandas.Timestamp("2010-01-01") + pandas.to_timedelta(subject % 3000, unit="D")
    table = table.assign(
        id=subject,
        day=day,
        time=subject * 7919 % 400 + 1,
        event=subject % 3 > 0,
        entry=entry,
        date=entry + pandas.to_timedelta(day, unit="D"),
        site=[f"site {index % 20}" for index in subject],
    )
    return {"log_hz": torch.randn(row_count), "table": table}


def _compute_loss(log_hz: Tensor, table: Any) -> Tensor:
    return neg_partial_log_likelihood(log_hz, table.event, table.time, strata=table.site)


def _compute_loss_with_pandas(log_hz: Tensor, table: Any) -> Tensor:
    event, time = torch.tensor(table.event.to_numpy()), torch.tensor(table.time.to_numpy())
    strata = torch.from_numpy(table.site.factorize()[0])
    return neg_partial_log_likelihood(log_hz, event, time, strata=strata)


def _compute_days(log_hz: Tensor, table: Any) -> Tensor:
    return data.compute_elapsed_time(table.date, "days", table.entry)


def _compute_days_with_pandas(log_hz: Tensor, table: Any) -> Any:
    return ((table.date - table.entry) / import_optional("pandas").Timedelta(days=1)).to_numpy()


def _fill(log_hz: Tensor, table: Any) -> Tensor:
    return data.carry_forward(table[_COLUMNS], table.id, table.day, fill_value=0)


def _fill_with_pandas(log_hz: Tensor, table: Any) -> Any:
    by_day = table[[*_COLUMNS, "id", "day"]].sort_values("day", kind="stable")
    return by_day.groupby("id")[_COLUMNS].ffill().sort_index().fillna(0).to_numpy()


def _count_padded_visits(log_hz: Tensor, table: Any) -> int:
    labels = table.id, table.day, table.time, table.event
    dataset = data.VisitDataset(table[_COLUMNS], *labels, allow_missing=True)
    loader = DataLoader(dataset, _BATCH_SIZE, collate_fn=data.collate_visits)
    return sum(batch.visit_time.numel() for batch in loader)


def _count_padded_visits_with_pandas(log_hz: Tensor, table: Any) -> int:
    """Splits one tensor by subject, which is far faster than iterating over a `groupby`."""
    table = table.loc[table.day < table.time].sort_values(["id", "day"])
    values = torch.from_numpy(table[[*_COLUMNS, "day", "time", "event"]].to_numpy("float32"))
    sequences: Any = values.contiguous().split(table.groupby("id").size().tolist())
    loader = DataLoader(sequences, _BATCH_SIZE, collate_fn=partial(pad_sequence, batch_first=True))
    return sum(batch[..., 0].numel() for batch in loader)


def list_workloads(device: torch.device) -> Iterator[Workload]:
    if device.type != "cpu":
        return
    cases: list[tuple[str, bool, Callable[..., Any], Callable[..., Any]]] = [
        ("cox loss, string strata", False, _compute_loss, _compute_loss_with_pandas),
        ("elapsed time", False, _compute_days, _compute_days_with_pandas),
        ("carry forward", False, _fill, _fill_with_pandas),
        ("carry forward, shuffled", True, _fill, _fill_with_pandas),
        ("padded epoch", False, _count_padded_visits, _count_padded_visits_with_pandas),
    ]
    for row_count in (2000, 2_000_000):
        for name, is_shuffled, implementation, peer in cases:
            yield Workload(
                f"table {row_count}, {name}",
                partial(_make_inputs, row_count, is_shuffled),
                implementation,
                [Peer("pandas", peer, implementation)],
                backward=False,
            )
