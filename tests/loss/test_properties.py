"""Seeded property tests: brute-force values, invariances, and handling of invalid values."""

import random

import pytest
import torch
from torch.testing import assert_close

import survext
from tests.support import brute_force
from tests.support.backends import DTYPES, assert_matches_reference, compute_value_and_gradient
from tests.support.input_factories import (
    COX_FORMS,
    COX_OPTIONS,
    FLEXIBLE_OPTIONS,
    LAYOUTS,
    LOSS_NAMES,
    expand_over_time,
    make_cox_inputs,
    make_flexible_inputs,
    make_outcomes,
    select_rows,
)

parametrize_seed = pytest.mark.parametrize("seed", range(8))
SPECIAL_VALUES = [torch.nan, torch.inf, -torch.inf, -1, 0, 0.5, 2, 1e300, -1e300, 1e-320, 2.0**63]


def draw_inputs(any_backend, loss_name, seed, dtype=torch.float64):
    """Returns the loss, its brute-force version, its inputs, and the random generator."""
    generator = random.Random(f"{loss_name} {seed}")
    row_count, column_count = (
        generator.choice([2, 3, 7, 16, 17, 33, 50]),
        generator.choice([1, 2, 5, 16, 17, 35]),
    )
    if loss_name == "flexible":
        inputs = make_flexible_inputs(
            row_count,
            column_count,
            generator.choice(FLEXIBLE_OPTIONS),
            generator.random() < 0.5,
            seed,
            dtype,
        )
        return (
            any_backend.compute_flexible_loss,
            brute_force.compute_flexible_loss,
            inputs,
            generator,
        )
    inputs = make_cox_inputs(
        loss_name,
        row_count,
        generator.choice(COX_OPTIONS),
        generator.choice([None, 1, 3, 12]),
        seed,
        dtype,
        column_count,
    )
    return any_backend.compute_cox_loss, brute_force.compute_cox_loss, inputs, generator


@parametrize_seed
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("loss_name", LOSS_NAMES)
def test_random_inputs_match_brute_force(any_backend, loss_name, dtype, seed):
    loss, brute_force_loss, inputs, generator = draw_inputs(
        any_backend, loss_name, seed + 8 * DTYPES.index(dtype), dtype
    )
    options = {"reduction": generator.choice(["mean", "sum", "none"])}
    if loss_name != "flexible":
        options["ties_method"] = generator.choice(["efron", "breslow"])
    _, gradient = compute_value_and_gradient(
        brute_force_loss,
        inputs["log_hz"].double(),
        **{name: tensor for name, tensor in inputs.items() if name != "log_hz"},
        **options,
    )
    # Unused entries of censored rows get a non-finite value, which the loss must ignore.
    is_unused = (gradient == 0) & (inputs["event"] == 0).view(-1, *[1] * (gradient.ndim - 1))
    invalid_value = generator.choice(SPECIAL_VALUES[:3])
    strided = {
        name: generator.choice(LAYOUTS)(tensor)
        for name, tensor in inputs.items()
        if name != "log_hz"
    }
    layout = generator.choice(LAYOUTS)

    def compute_strided_loss(log_hz, **_):
        return loss(
            layout(log_hz + torch.where(is_unused, invalid_value, 0).to(dtype)),
            **strided,
            **options,
        )

    assert_matches_reference(compute_strided_loss, brute_force_loss, **inputs, **options)


@parametrize_seed
@pytest.mark.parametrize("loss_name", LOSS_NAMES)
def test_terms_are_invariant_to_row_order(any_backend, loss_name, seed):
    loss, _, inputs, _ = draw_inputs(any_backend, loss_name, seed)
    if loss_name == "square":  # Tied columns must be equal.
        inputs["log_hz"] = inputs["log_hz"][
            :, (inputs["time"][:, None] == inputs["time"]).byte().argmax(0)
        ]
    order = torch.randperm(len(inputs["event"]))
    assert_close(
        loss(**select_rows(inputs, order), reduction="none"),
        loss(**inputs, reduction="none")[order],
    )


@parametrize_seed
@pytest.mark.parametrize("form", COX_FORMS)
def test_cox_loss_is_invariant_to_log_hz_shift(any_backend, form, seed):
    loss, _, inputs, generator = draw_inputs(any_backend, form, seed)
    shifted = {**inputs, "log_hz": inputs["log_hz"] + generator.uniform(-3000, 3000)}
    assert_close(
        compute_value_and_gradient(loss, **shifted),
        compute_value_and_gradient(loss, **inputs),
        rtol=0,
        atol=1e-10,
    )


@parametrize_seed
@pytest.mark.parametrize("loss_name", ["vector", "grid", "flexible"])
def test_loss_is_invariant_to_splitting_intervals(any_backend, loss_name, seed):
    loss, _, inputs, _ = draw_inputs(any_backend, loss_name, seed)
    row_count, time = len(inputs["event"]), inputs["time"]
    start = inputs.setdefault("start", 0 * time)
    split_time = torch.lerp(start, time, 0.75)
    split_inputs = select_rows(inputs, torch.arange(row_count).repeat(2))
    split_inputs["event"][:row_count] = False
    split_inputs.update(start=torch.cat([start, split_time]), time=torch.cat([split_time, time]))
    assert_close(loss(**split_inputs, reduction="sum"), loss(**inputs, reduction="sum"))


@parametrize_seed
@pytest.mark.parametrize("loss_name", LOSS_NAMES)
def test_integer_weights_equal_repeated_rows(any_backend, loss_name, seed):
    loss, _, inputs, _ = draw_inputs(any_backend, loss_name, seed)
    inputs.pop("weight", None)
    weight = torch.randint(4, inputs["event"].shape).index_fill_(0, torch.tensor(0), 2)
    options = {"reduction": "sum"} | ({} if loss_name == "flexible" else {"ties_method": "breslow"})
    if loss_name == "square":
        inputs.update(expand_over_time(loss_name, inputs["log_hz"][:, 0], inputs["time"]))
    repeated = select_rows(inputs, torch.repeat_interleave(weight))
    assert_close(loss(**repeated, **options), loss(**inputs, weight=weight, **options))


@pytest.mark.sanitize
@pytest.mark.parametrize("seed", range(25))
@pytest.mark.parametrize("loss_name", LOSS_NAMES)
def test_invalid_values_raise_or_give_nan(native_backend, loss_name, seed):
    loss, _, inputs, generator = draw_inputs(native_backend, loss_name, seed)
    inputs = {name: tensor.double() for name, tensor in inputs.items()}
    for name in generator.sample(sorted(inputs), generator.choice([1, 2, len(inputs)])):
        for _ in range(generator.choice([1, 5])):
            inputs[name].view(-1)[generator.randrange(inputs[name].numel())] = generator.choice(
                SPECIAL_VALUES
            )
    if generator.random() < 0.3:
        for name in {"time", "start", "eval_time"} & set(inputs):
            inputs[name] = inputs[name].nan_to_num().clamp(-(2.0**63), 2.0**63 - 1024).long()
    unchecked = compute_value_and_gradient(loss, **inputs, checks=False)
    try:
        checked = compute_value_and_gradient(loss, **inputs, checks=True)
    except ValueError:
        assert all(tensor.isnan().all() for tensor in unchecked)
    else:
        assert_close(unchecked, checked, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("distribution", ["even", "skewed", "one outlier"])
def test_uneven_radix_buckets_match_reference(instruction_set, distribution):
    inputs = make_outcomes(150_000)
    inputs["time"] = {
        "even": inputs["time"],
        "skewed": (5 * torch.randn(150_000)).exp(),
        "one outlier": (1e9 + inputs["time"]).index_fill(0, torch.tensor(0), 1e-9),
    }[distribution]
    assert_matches_reference(
        survext.neg_partial_log_likelihood,
        survext.reference.neg_partial_log_likelihood,
        torch.randn(150_000).double(),
        **inputs,
    )
