"""RiskSets.loss equals the Cox loss, and sorts only in the constructor."""

import pickle

import pytest
import torch
from torch.testing import assert_close

from survext import RiskSets
from survext import neg_partial_log_likelihood as cox_loss
from tests.support.backends import compute_value_and_gradient, move_to_device
from tests.support.input_factories import COX_FORMS, COX_OPTIONS, make_cox_inputs


def split_inputs(inputs):
    """Returns the arguments of the constructor, and those of `loss`."""
    per_call = {name: inputs[name] for name in ("log_hz", "eval_time") if name in inputs}
    return {name: value for name, value in inputs.items() if name not in per_call}, per_call


@pytest.mark.parametrize("form", COX_FORMS)
@pytest.mark.parametrize("options", [(), COX_OPTIONS[-1]], ids="-".join)
def test_loss_equals_the_function_bitwise(native_backend, form, options):
    inputs = move_to_device(
        make_cox_inputs(form, 70, options, distinct_time_count=20), native_backend.device
    )
    settings = [{}, {"ties_method": "breslow", "reduction": "none"}]
    expected = [compute_value_and_gradient(cox_loss, **inputs, **each) for each in settings]
    labels, per_call = split_inputs(inputs)
    risk_sets = RiskSets(**labels)
    actual = [compute_value_and_gradient(risk_sets.loss, **per_call, **each) for each in settings]
    assert_close(actual, expected, rtol=0, atol=0)


def test_loss_does_not_sort_again():
    """Only the sort reads `time`, so a second sort would see these overwritten values."""
    labels, per_call = split_inputs(make_cox_inputs("vector", 40))
    risk_sets = RiskSets(**labels)
    expected = risk_sets.loss(**per_call)
    risk_sets._outcomes.time.fill_(torch.nan)
    assert risk_sets.loss(**per_call) == expected


def test_later_writes_to_the_labels_do_not_change_the_loss():
    labels, per_call = split_inputs(make_cox_inputs("grid", 40, COX_OPTIONS[-1]))
    with torch.inference_mode():
        risk_sets = RiskSets(**labels)
    expected = compute_value_and_gradient(risk_sets.loss, **per_call)
    for tensor in labels.values():
        tensor.zero_()
    assert_close(compute_value_and_gradient(risk_sets.loss, **per_call), expected)


def test_moved_and_pickled_copies_give_the_same_loss(device):
    labels, per_call = split_inputs(make_cox_inputs("vector", 40, COX_OPTIONS[-1]))
    risk_sets, on_device = RiskSets(**labels), move_to_device(per_call, device)
    moved = risk_sets.to(device)
    assert (len(moved), moved.device.type, risk_sets.to("meta").device.type) == (40, device, "meta")
    for each in (risk_sets, moved, pickle.loads(pickle.dumps(moved))):
        assert_close(each.loss(**on_device).cpu(), cox_loss(**labels, **per_call))


def test_invalid_inputs_raise(device):
    event, time = torch.ones(3, device=device), torch.arange(3, device=device)
    with pytest.raises(ValueError, match="time is -1 in row 0"):
        RiskSets(event, time - 1)
    risk_sets = RiskSets(event, time)
    with pytest.raises(ValueError, match="log_hz must have 3 rows"):
        risk_sets.loss(event[:2])
    with pytest.raises(ValueError, match="log_hz is NaN in row 0"):
        risk_sets.loss(event * torch.nan, checks=True)


@pytest.mark.parametrize("form", COX_FORMS)
def test_compiled_loss_matches_eager(device, form):
    labels, per_call = split_inputs(
        move_to_device(make_cox_inputs(form, 30, COX_OPTIONS[-1]), device)
    )
    risk_sets = RiskSets(**labels)
    compiled = torch.compile(risk_sets.loss, backend="aot_eager", fullgraph=True)
    assert_close(
        compute_value_and_gradient(compiled, **per_call),
        compute_value_and_gradient(risk_sets.loss, **per_call),
    )
