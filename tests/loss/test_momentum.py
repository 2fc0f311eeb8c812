"""The queue of a moving-average network's outputs."""

import copy
import io
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from survext import (
    Momentum,
    neg_log_likelihood,
    neg_log_likelihood_weibull,
    neg_partial_log_likelihood,
)
from tests.support.backends import move_to_device
from tests.support.input_factories import make_outcome_columns, make_outcomes

GRID = torch.tensor([0.0, 3, 6, 9])


def make_batch(row_count, options=(), seed=0):
    return {**make_outcomes(row_count, options, seed=seed), "inputs": torch.randn(row_count, 3)}


def copy_state(model):
    """Returns the parameters, buffers and both queues, as a nested dict of tensors."""
    queues = {"memory_k": model.memory_k.columns, "memory_q": model.memory_q.columns}
    return copy.deepcopy({**model.state_dict(), **queues})


@pytest.mark.parametrize(
    ("loss", "output_count", "options", "grid_type"),
    [
        (neg_partial_log_likelihood, 1, (), None),
        (neg_partial_log_likelihood, 4, ("strata", "start", "weight"), "shared"),
        (neg_log_likelihood, 4, ("start",), "per_row"),
        (neg_log_likelihood_weibull, 2, (), None),
    ],
)
def test_training_steps_match_explicit_implementation(
    device, loss, output_count, options, grid_type
):
    backbone = nn.Linear(3, output_count).to(device)
    initial, expected_target = (
        copy.deepcopy(backbone),
        copy.deepcopy(backbone).requires_grad_(False),
    )
    model = Momentum(backbone, loss, batchsize=4, steps=3, rate=0.8)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    shared_grid, past_batches = {"eval_time": GRID} if grid_type == "shared" else {}, []
    for seed, row_count in enumerate([1, 8, 8, 5, 64, 1, 4]):
        labels = make_batch(row_count, options, seed)
        if grid_type == "per_row":
            labels["eval_time"] = GRID * (1 + torch.rand(row_count, 1))
        labels = move_to_device(labels, device)
        inputs = labels.pop("inputs")
        current_batch = {**labels, "estimate": model.online(inputs)}
        loss_arguments = {
            name: torch.cat(
                [*(past_batch[name] for past_batch in past_batches), current_batch[name]]
            )[min(row_count, 4) - 12 - row_count :]
            for name in current_batch
        }
        expected = loss(loss_arguments.pop("estimate"), **loss_arguments, **shared_grid)

        actual = model(inputs, **labels, **shared_grid)
        optimizer.zero_grad()
        actual.backward()
        assert_close(actual, expected)
        assert_close(
            model.online.weight.grad, torch.autograd.grad(expected, model.online.weight)[0]
        )
        for target_parameter, online_parameter in zip(
            expected_target.parameters(), model.online.parameters(), strict=True
        ):
            target_parameter.copy_(0.8 * target_parameter + 0.2 * online_parameter.detach())
        past_batches.append({**labels, "estimate": expected_target(inputs)})
        optimizer.step()
    assert_close(backbone.state_dict(), initial.state_dict())
    assert (len(model.memory_k), len(model.memory_q)) == (12, 4)
    assert model.memory_k[-1].estimate.device.type == device
    assert [row.time for row in model.memory_q] == list(labels["time"])


def test_state_dict_round_trips_the_queue():
    model, loaded_model = (
        nn.ModuleList([Momentum(nn.Linear(3, 1), neg_partial_log_likelihood)]) for _ in range(2)
    )
    empty = copy.deepcopy(model.state_dict())
    model[0](**make_batch(9, ["start"]))
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    stored = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    loaded_model.load_state_dict(stored)
    assert list(loaded_model[0].memory_k.columns) == ["estimate", "event", "time", "start"]
    assert list(stored) == ["0._extra_state"] + [
        f"0.{network}.{name}" for network in ("online", "target") for name in ("weight", "bias")
    ]
    assert_close(
        loaded_model[0](**make_batch(5, ["start"], 1)), model[0](**make_batch(5, ["start"], 1))
    )
    loaded_model.load_state_dict(empty)
    assert len(loaded_model[0].memory_k) == 0


def test_step_copies_training_flags_to_target():
    model = Momentum(
        nn.Sequential(nn.Linear(3, 1), nn.Dropout(), nn.BatchNorm1d(1)), neg_partial_log_likelihood
    )
    model.online[2].eval()
    assert not model.infer(torch.randn(2, 3)).requires_grad
    assert not model.target[1].training
    model(**make_batch(4))
    assert [layer.training for layer in model.target] == [True, True, False]


def test_training_works_after_inference_mode():
    model = Momentum(nn.Linear(3, 1), neg_partial_log_likelihood)
    with torch.inference_mode():
        model(**make_batch(4))
    model(**make_batch(4, seed=1)).backward()
    assert model.online.weight.grad.any()


def test_batch_with_nan_loss_is_not_queued():
    model = Momentum(nn.Linear(3, 1), partial(neg_log_likelihood, checks=False))
    labels = {**make_batch(4), "eval_time": torch.ones(1)}
    assert model(**{**labels, "inputs": torch.full((4, 3), torch.nan)}).isnan()
    assert model(**labels).isfinite() and len(model.memory_k) == 4


def test_bfloat16_target_accumulates_small_updates():
    model = Momentum(nn.Linear(3, 1, bias=False).bfloat16(), neg_partial_log_likelihood)
    nn.init.constant_(model.online.weight, 1.25), nn.init.ones_(model.target.weight)
    for _ in range(200):
        model(**{**make_batch(4), "inputs": torch.ones(4, 3).bfloat16()})
    assert_close(model.target.weight, torch.full((1, 3), 1.25 - 0.25 * 0.999**200).bfloat16())


def test_rejected_batch_leaves_state_unchanged():
    model = Momentum(nn.Linear(3, 1), neg_partial_log_likelihood)
    model(**make_batch(4))
    before = copy_state(model)
    with pytest.raises(ValueError, match="time is -1"):
        model(**{**make_batch(4), "time": -torch.ones(4)})
    with pytest.raises(ValueError, match="same arguments at each step"):
        model(**make_batch(4, ["start"]))
    assert_close(copy_state(model), before, rtol=0, atol=0)


@pytest.mark.parametrize("settings", [{"batchsize": 0}, {"steps": -1}, {"steps": 1.5}, {"rate": 2}])
def test_invalid_settings_are_rejected(settings):
    with pytest.raises((TypeError, ValueError), match=next(iter(settings))):
        Momentum(nn.Linear(3, 1), neg_partial_log_likelihood, **settings)


def test_eval_mode_leaves_state_unchanged():
    model = Momentum(
        nn.Sequential(nn.Linear(3, 1), nn.BatchNorm1d(1)), neg_partial_log_likelihood, rate=0.5
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    model(**make_batch(8)).backward()
    optimizer.step()  # `online` now differs from `target`, so that an update would show.
    before, validation_batch = copy_state(model.eval()), make_batch(8, seed=1)
    losses = [model(**validation_batch) for _ in range(3)]
    assert losses[0] == losses[1] == losses[2]
    assert_close(copy_state(model), before, rtol=0, atol=0)
    model.train()(**validation_batch)
    assert len(model.memory_k) == 16


@pytest.mark.parametrize("loss", [neg_partial_log_likelihood, neg_log_likelihood])
def test_changing_a_shared_grid_is_rejected(loss):
    model, loaded_model = (Momentum(nn.Linear(3, 4), loss) for _ in range(2))
    grid = GRID.clone()
    model(**make_batch(4), eval_time=grid)
    loaded_model.load_state_dict(model.state_dict())
    grid *= 2
    for each in (model, loaded_model):
        with pytest.raises(ValueError, match="same eval_time at each step"):
            each(**make_batch(4), eval_time=grid)
        each.memory_k.clear()
        assert each(**make_batch(4), eval_time=grid).isfinite()


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("saved_row_count", [0, 9])
@pytest.mark.parametrize("loading_row_count", [0, 5])
def test_distributed_checkpoint_round_trips_the_queue(tmp_path, saved_row_count, loading_row_count):
    import torch.distributed.checkpoint as dcp  # Slow to import.
    from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

    model, loaded_model = (Momentum(nn.Linear(3, 4), neg_partial_log_likelihood) for _ in range(2))
    for each, row_count in [(model, saved_row_count), (loaded_model, loading_row_count)]:
        if row_count:
            each(**make_batch(row_count, ["start"]), eval_time=GRID)
    dcp.save(get_model_state_dict(model), checkpoint_id=tmp_path)
    state_dict = get_model_state_dict(loaded_model)
    dcp.load(state_dict, checkpoint_id=tmp_path)
    set_model_state_dict(loaded_model, state_dict)
    assert len(loaded_model.memory_k) == saved_row_count
    next_batch = {**make_batch(6, ["start"], seed=1), "eval_time": GRID}
    assert loaded_model(**next_batch) == model(**next_batch)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_distributed_checkpoint_of_a_wide_queue_loads_after_one_batch(tmp_path):
    import torch.distributed.checkpoint as dcp

    grid = torch.arange(2000.0)  # 160 such rows exceed the reserved size.
    model, loaded_model = (
        Momentum(nn.Linear(3, len(grid)), neg_partial_log_likelihood) for _ in range(2)
    )
    model(**make_batch(170), eval_time=grid)
    dcp.save(model.state_dict(), checkpoint_id=tmp_path)
    with pytest.raises(dcp.CheckpointException, match="Size mismatch"):
        dcp.load(loaded_model.state_dict(), checkpoint_id=tmp_path)
    loaded_model(**make_batch(4), eval_time=grid)
    state_dict = loaded_model.state_dict()
    dcp.load(state_dict, checkpoint_id=tmp_path)
    loaded_model.load_state_dict(state_dict)
    assert_close(loaded_model.memory_k.columns, model.memory_k.columns, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_state_dict_holds_only_tensors(dtype):
    model, loaded_model = (Momentum(nn.Linear(3, 1), neg_partial_log_likelihood) for _ in range(2))
    model(torch.randn(3, 3), torch.ones(3), 2**60 + torch.arange(3))
    state_dict = {key: value.cpu().to(dtype=dtype) for key, value in model.state_dict().items()}
    loaded_model.load_state_dict(state_dict)
    assert_close(loaded_model.memory_k.columns, model.memory_k.columns, rtol=0, atol=0)


@pytest.mark.parametrize("has_queue", [False, True])
def test_state_dict_without_extra_state_loads(has_queue):
    """TorchSurv saves no queue. The first release of survext saved one key for each column."""
    model, loaded_model = (Momentum(nn.Linear(3, 1), neg_partial_log_likelihood) for _ in range(2))
    model(**make_batch(9))
    state_dict = model.state_dict()
    del state_dict["_extra_state"]
    columns = model.memory_k.columns
    if has_queue:
        state_dict |= {f"memory_k.{name}": column for name, column in columns.items()}
    loaded_model.load_state_dict(state_dict)
    assert_close(loaded_model.memory_k.columns, columns if has_queue else {})
    assert_close(list(loaded_model.parameters()), list(model.parameters()))


@pytest.mark.parametrize("shares_time", [False, True])
def test_queues_many_outcomes(shares_time):
    labels = make_outcome_columns(12, 4, ("strata", "weight"), 5, shares_time)
    del labels["log_hz"]
    inputs, backbone = torch.randn(12, 3), nn.Linear(3, 4)
    model = Momentum(backbone, neg_partial_log_likelihood, batchsize=6, steps=2)
    for rows in torch.arange(12).split(6):
        loss = model(inputs[rows], **{name: label[rows] for name, label in labels.items()})
    assert_close(loss, neg_partial_log_likelihood(backbone(inputs), **labels))
