"""`SubjectBatchSampler`."""

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from survext.data import SubjectBatchSampler


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("batch_size", [1, 4, 5, 11])
def test_batches_contain_whole_subjects(batch_size, drop_last):
    ids = torch.randperm(57) % 10
    sampler = SubjectBatchSampler(ids, batch_size, drop_last=drop_last)
    loader = DataLoader(TensorDataset(torch.arange(57)), batch_sampler=sampler)
    batches = [rows for (rows,) in loader]
    expected_sizes = [batch_size] * (10 // batch_size)
    if 10 % batch_size and not drop_last:
        expected_sizes.append(10 % batch_size)
    assert [len(ids[rows].unique()) for rows in batches] == expected_sizes
    assert len(loader) == len(expected_sizes)
    for rows in batches:
        assert sorted(rows.tolist()) == torch.isin(ids, ids[rows]).nonzero()[:, 0].tolist()
    assert len({int(i) for rows in batches for i in ids[rows]}) == sum(expected_sizes)


def test_order_changes_each_epoch_and_is_reproducible():
    first, second = (
        SubjectBatchSampler(range(30), 4, generator=torch.Generator().manual_seed(1))
        for _ in range(2)
    )
    epoch = list(first)
    assert epoch == list(second) and epoch != list(first)


def test_empty_dataset_gives_no_batches():
    assert list(SubjectBatchSampler([], 2)) == []
