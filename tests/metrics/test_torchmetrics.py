"""The torchmetrics classes in one process: batches give the value of one call on all rows."""

import pickle
import subprocess
import sys

import pytest
import torch
from torchmetrics import MetricCollection

import survext
from survext.metrics.torchmetrics import Auc, BrierScore, ConcordanceIndex
from tests.support.accumulated_metrics import (
    NEW_TIME,
    compute_expected_values,
    make_collection,
    make_rows,
    select_rows,
)

BATCH_SIZES = [1, 0, 37, 2, 60]


def accumulate(metric, **columns):
    for rows in torch.arange(sum(BATCH_SIZES)).split(BATCH_SIZES):
        metric.update(**select_rows(columns, rows))
    return metric.compute()


@pytest.fixture
def rows():
    return make_rows(sum(BATCH_SIZES))


@pytest.mark.parametrize("compute_groups", [True, False])
@pytest.mark.parametrize("method", ["update", "forward"])
def test_collection_equals_one_call_in_each_epoch(device, compute_groups, method):
    collection = make_collection(compute_groups=compute_groups).to(device)
    for seed in range(2):
        rows = {name: x.to(device) for name, x in make_rows(100, seed).items()}
        collection.update(**select_rows(rows, torch.arange(3)))
        for batch in torch.arange(3, 100).split([1, 0, 36, 60]):
            getattr(collection, method)(**select_rows(rows, batch))
        torch.testing.assert_close(collection.compute(), compute_expected_values(rows))
        collection.reset()
    assert any(len(group) > 1 for group in collection.compute_groups.values()) == compute_groups


def test_forward_returns_the_value_of_the_batch(rows):
    collection = make_collection()
    collection(**make_rows(50, seed=1))
    torch.testing.assert_close(collection(**rows), compute_expected_values(rows))


def test_survival_alone_serves_all_three_metrics(rows):
    survival, event, time = rows["survival"], rows["event"], rows["time"]
    collection = MetricCollection(
        ConcordanceIndex(eval_time=NEW_TIME), Auc(NEW_TIME), BrierScore(NEW_TIME)
    )
    expected = {
        "ConcordanceIndex": survext.ConcordanceIndex()(-survival, event, time, eval_time=NEW_TIME),
        "Auc": survext.Auc()(-survival, event, time, new_time=NEW_TIME),
        "BrierScore": survext.BrierScore()(survival, event, time, NEW_TIME),
    }
    actual = accumulate(collection, survival=survival, event=event, time=time)
    torch.testing.assert_close(actual, expected)
    assert actual["ConcordanceIndex"] > 0.6


@pytest.mark.parametrize("column_name", ["start", "case_weight", "weight"])
def test_optional_columns_reach_the_metric(rows, column_name):
    value = rows["time"] * torch.rand(100) / 2 if column_name == "start" else torch.rand(100) + 0.5
    labels = {"event": rows["event"], "time": rows["time"], column_name: value}
    options = {"new_time": NEW_TIME}
    if column_name == "weight":
        options["weight_new_time"] = [1.0, 1.5]
    for metric, reference, estimate, arguments in [
        (ConcordanceIndex, survext.ConcordanceIndex, rows["estimate"], {}),
        (Auc, survext.Auc, rows["estimate"], options),
        (BrierScore, survext.BrierScore, rows["survival"], options),
    ]:
        actual = accumulate(metric(**arguments), estimate=estimate, **labels)
        torch.testing.assert_close(actual, reference()(estimate, **labels, **arguments))


def test_options_reach_the_metric(rows):
    estimate, event, time = rows["estimate"], rows["event"], rows["time"]
    weight = survext.get_ipcw(event, time)
    torch.testing.assert_close(
        ConcordanceIndex(tmax=4, ipcw=True, tied_tol=0.3)(estimate, event, time),
        survext.ConcordanceIndex(0.3)(estimate, event, time, weight, tmax=4),
    )
    torch.testing.assert_close(
        Auc(NEW_TIME, "incident", tied_tol=0.05)(estimate, event, time),
        survext.Auc(0.05)(estimate, event, time, "incident", new_time=NEW_TIME),
    )


def test_causes(rows):
    event, time = rows["event"] * torch.randint(1, 3, (100,)), rows["time"]
    incidence = (1 - rows["survival"])[:, :, None] * torch.rand(100, 1, 2).softmax(2)
    for metric, reference, estimate, options in [
        (ConcordanceIndex, survext.ConcordanceIndex, incidence[:, :1], {}),
        (Auc, survext.Auc, incidence, {"new_time": NEW_TIME}),
        (BrierScore, survext.BrierScore, incidence, {"new_time": NEW_TIME}),
    ]:
        actual = accumulate(metric(**options, cause=2), estimate=estimate, event=event, time=time)
        torch.testing.assert_close(actual, reference()(estimate, event, time, **options, cause=2))
    with pytest.raises(ValueError, match="cause=2, update requires estimate"):
        Auc(NEW_TIME, cause=2)(survival=rows["survival"], event=event, time=time)


def test_many_outcomes_with_a_batch_of_one_row(rows):
    estimate, event, time = torch.randn(100, 3), torch.rand(100, 3) < 0.5, rows["time"]
    actual = accumulate(ConcordanceIndex(), estimate=estimate, event=event, time=time)
    torch.testing.assert_close(actual, survext.ConcordanceIndex()(estimate, event, time))


def test_string_strata_and_ids_agree_across_batches(rows):
    strata, metric = torch.arange(100) // 30, ConcordanceIndex()
    for batch in [*torch.arange(100).split(20), torch.arange(5)]:
        columns = [rows[name][batch].numpy() for name in ("estimate", "event", "time")]
        sites, ids = [f"site {int(x)}" for x in strata[batch]], [f"row {int(x)}" for x in batch]
        metric.update(*columns, strata=sites, row_id=ids)
    expected = survext.ConcordanceIndex()(
        rows["estimate"], rows["event"], rows["time"], strata=strata
    )
    torch.testing.assert_close(metric.compute(), expected)


def test_state_is_a_detached_copy_and_survives_pickling(rows):
    expected, collection = compute_expected_values(rows), make_collection()
    collection.update(**{**rows, "estimate": rows["estimate"].requires_grad_()})
    for column in rows.values():
        column.detach().zero_()
    assert not collection["cindex"].estimate[0].requires_grad
    torch.testing.assert_close(pickle.loads(pickle.dumps(collection)).compute(), expected)


def test_casting_the_model_does_not_round_new_time():
    model = torch.nn.ModuleList([BrierScore([2049.0])]).to(torch.float16)
    assert model[0]([0.0, 0.0], [1, 0], [2049, 3000]) == 0.5


@pytest.mark.filterwarnings("ignore:The ``compute`` method")
def test_undefined_values_are_nan(rows):
    assert all(value.isnan().all() for value in make_collection().compute().values())
    values = make_collection()(**{**rows, "event": torch.zeros(100)})
    assert all(values[name].isnan().all() for name in ("cindex", "auc", "auc_integral"))
    assert values["brier"].isfinite()
    for metric in Auc([2, 1000]), BrierScore([2, 1000]):
        assert metric(**rows).isnan().tolist() == [False, True]


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("time", -1, "time is -1"), ("event", 2, "event is 2"), ("survival", torch.nan, "is nan")],
)
def test_invalid_values_raise_unless_checks_is_false(rows, name, value, message):
    rows = {"event": rows["event"].long(), "time": rows["time"], "survival": rows["survival"][:, 0]}
    rows[name][:] = value
    for metric, arguments in [(ConcordanceIndex, ()), (Auc, (2,)), (BrierScore, (2,))]:
        with pytest.raises(ValueError, match=message):
            metric(*arguments)(**rows)
        assert metric(*arguments, checks=False)(**rows).isnan()


def test_invalid_calls_name_the_cause(rows):
    estimate, event, time = rows["estimate"], rows["event"], rows["time"]
    with pytest.raises(ValueError, match="must be a probability"):
        BrierScore(2)(estimate, event, time)
    with pytest.raises(ValueError, match="requires their times as eval_time"):
        ConcordanceIndex()(torch.rand(100, 100), event, time)
    with pytest.raises(ValueError, match="row_id must identify a row"):
        ConcordanceIndex()(estimate, event, time, row_id=torch.arange(100) // 2)
    with pytest.raises(ValueError, match="ipcw=True cannot be combined"):
        ConcordanceIndex(ipcw=True)(estimate, event, time, start=time / 2)
    with pytest.raises(ValueError, match="strictly increasing"):
        Auc([2, 1])
    with pytest.raises(TypeError, match="requires estimate or survival"):
        Auc(2).update(event=event, time=time)

    metric = ConcordanceIndex()
    metric.update(estimate, event, time)
    with pytest.raises(ValueError, match="time must have 100 rows"):
        metric.update(estimate, event, time[:5])
    with pytest.raises(ValueError, match="estimate must have the same columns in every batch"):
        metric.update(rows["survival"], event, time)
    assert metric.compute() == survext.ConcordanceIndex()(estimate, event, time)
    metric.update(estimate, event, time, start=time / 2)
    with pytest.raises(ValueError, match="start was passed for 100 of 200 rows"):
        metric.compute()


def test_torchmetrics_is_imported_on_demand_and_its_absence_names_the_extra():
    program = (
        "import sys, survext; assert 'torchmetrics' not in sys.modules; "
        "sys.modules['torchmetrics'] = None; survext.metrics.torchmetrics"
    )
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "survext[torchmetrics]" in process.stderr.splitlines()[-1]


def test_plot_without_matplotlib_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ModuleNotFoundError, match=r"survext\[plot\]"):
        ConcordanceIndex().plot(torch.tensor(0.5))
