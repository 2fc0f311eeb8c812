"""The torchmetrics classes on two CPU ranks give the values of one process."""

import os
import warnings

import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader, StackDataset

from survext.metrics.torchmetrics import Auc, ConcordanceIndex
from tests.support.accumulated_metrics import (
    compute_expected_values,
    make_collection,
    make_rows,
    select_rows,
)
from tests.support.process_groups import get_local_rows, start_process_group

ROW_COUNT = 101  # Odd, so that DistributedSampler repeats a row.


@pytest.fixture(scope="module")
def run_on_ranks(tmp_path_factory):
    with start_process_group("gloo", ["cpu", "cpu"], tmp_path_factory.mktemp("ranks")) as run:
        yield run


class ExistingProcesses(LightningEnvironment):
    """Makes Lightning use the ranks and the process group of `start_process_group`."""

    creates_processes_externally = True

    def global_rank(self):
        return dist.get_rank()

    def local_rank(self):
        return dist.get_rank()

    def teardown(self):
        pass


class Model(lightning.LightningModule):
    """Logs as docs/deployment.md does. Its output is a column of the batch, in autocast's dtype."""

    def __init__(self, use_row_id, skipped_rank):
        super().__init__()
        self.use_row_id, self.skipped_rank = use_row_id, skipped_rank
        self.linear = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.ones_(self.linear.weight)
        self.metrics = make_collection()
        self.history = []

    def training_step(self, batch):
        return self.linear(batch["estimate"][:, None]).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)

    def validation_step(self, batch):
        if self.global_rank == self.skipped_rank:
            return
        estimate = self.linear(batch["estimate"][:, None])
        row_id = batch["row_id"] if self.use_row_id else None
        self.metrics.update(**{**batch, "estimate": estimate, "row_id": row_id})
        if self.skipped_rank is None:
            self.log_dict(self.metrics)

    def on_validation_epoch_end(self):
        if self.skipped_rank is not None:
            self.log_dict(self.metrics.compute())
            self.metrics.reset()


class RecordMetrics(lightning.Callback):
    def on_validation_end(self, trainer, model):
        model.history.append({name: x.clone() for name, x in trainer.callback_metrics.items()})


def make_validation_rows():
    """The first 32 rows, which a sanity check reads, have no event."""
    rows = make_rows(ROW_COUNT)
    rows["event"][:32] = False
    return {**rows, "row_id": torch.arange(ROW_COUNT)}


def fit_model(precision="32-true", use_row_id=True, skipped_rank=None):
    """Returns the logged values of the sanity check and of two epochs."""
    strategy, device_count = "auto", 1
    if dist.is_initialized():
        os.environ["LOCAL_RANK"] = str(dist.get_rank())
        strategy, device_count = DDPStrategy(cluster_environment=ExistingProcesses()), 2
    model = Model(use_row_id, skipped_rank)
    loader = DataLoader(StackDataset(**make_validation_rows()), batch_size=8)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        lightning.Trainer(
            accelerator="cpu",
            strategy=strategy,
            devices=device_count,
            precision=precision,
            max_epochs=2,
            limit_train_batches=1,
            callbacks=[RecordMetrics()],
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(model, loader, loader)
    return model.history


@pytest.mark.parametrize(
    ("precision", "dtype"), [("32-true", torch.float32), ("bf16-mixed", torch.bfloat16)]
)
def test_two_ranks_log_the_values_of_one_process(run_on_ranks, precision, dtype):
    rows = make_validation_rows()
    expected = compute_expected_values({**rows, "estimate": rows["estimate"].to(dtype)})
    for sanity_check, *epochs in [fit_model(precision), *run_on_ranks(fit_model, precision)]:
        assert sanity_check["cindex"].isnan() and sanity_check["auc"].isnan()
        torch.testing.assert_close(epochs, [expected, expected], rtol=1e-6, atol=0)


def test_padding_row_counts_twice_without_row_id(run_on_ranks):
    rows = make_validation_rows()
    padded = compute_expected_values(select_rows(rows, [*range(ROW_COUNT), 0]))
    assert abs(padded["brier"] - compute_expected_values(rows)["brier"]) > 1e-5
    for history in run_on_ranks(fit_model, "32-true", False):
        torch.testing.assert_close(history[-1], padded, rtol=1e-6, atol=0)


def test_rank_that_never_updates_logs_the_other_ranks_value(run_on_ranks):
    expected = compute_expected_values(select_rows(make_validation_rows(), slice(0, None, 2)))
    for history in run_on_ranks(fit_model, "32-true", True, 1):
        torch.testing.assert_close(history[-1], expected, rtol=1e-6, atol=0)


def compute_sharded_values(row_counts):
    """Rank 1 has other dtypes than rank 0."""
    rows, collection = make_rows(sum(row_counts)), make_collection()
    if dist.get_rank() == 1:
        rows = {**rows, "event": rows["event"].int(), "time": rows["time"].float()}
    for batch in get_local_rows(row_counts).split(7):
        collection.update(**select_rows(rows, batch))
    return collection.compute()


@pytest.mark.parametrize("row_counts", [[80, 21], [0, 101], [101, 0], [100, 1]])
def test_uneven_shards(run_on_ranks, row_counts):
    expected = compute_expected_values(make_rows(sum(row_counts)))
    torch.testing.assert_close(run_on_ranks(compute_sharded_values, row_counts), [expected] * 2)


def test_no_rank_has_rows(run_on_ranks):
    for values in run_on_ranks(compute_sharded_values, [0, 0]):
        assert all(value.isnan() for value in values.values())


def get_mismatch_messages():
    rows, rank, messages = make_rows(20), dist.get_rank(), []
    for metric, arguments in [
        (Auc([2, 4]), {"estimate": rows["survival"][:, rank:]}),
        (ConcordanceIndex(), {"case_weight": torch.ones(20) if rank else None}),
    ]:
        metric.update(**{**rows, **arguments})
        with pytest.raises(ValueError) as error:
            metric.compute()
        messages.append(str(error.value))
    return messages


def test_mismatched_ranks_raise_on_every_rank(run_on_ranks):
    for shape_message, column_message in run_on_ranks(get_mismatch_messages):
        assert "same shape on every rank" in shape_message
        assert "case_weight was passed for 20 of 40 rows" in column_message
