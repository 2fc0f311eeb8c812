"""Shapes at which the matrix kernels change their tiling."""

import pytest
import torch

import survext
from survext import reference
from tests.support.backends import assert_matches_reference, move_to_device
from tests.support.input_factories import make_cox_inputs, make_flexible_inputs

# Odd, even, and a multiple of four; shorter than a warp, and longer than a block.
INNER_SIZES = [2, 6, 7, 150, 513, 1030, 2052]
parametrize_memory_order = pytest.mark.parametrize(
    "is_column_major", [False, True], ids=["row_major", "column_major"]
)


def assert_shape_matches_reference(
    native_backend, loss_name, outer_size, inner_size, is_column_major, options, dtype=torch.float32
):
    """`inner_size` is the size of the dimension that is contiguous in memory."""
    row_count, column_count = (
        (inner_size, outer_size) if is_column_major else (outer_size, inner_size)
    )
    if loss_name == "flexible":
        inputs = make_flexible_inputs(row_count, column_count, options, dtype=dtype)
        loss, reference_loss = native_backend.compute_flexible_loss, reference.neg_log_likelihood
    else:
        inputs = make_cox_inputs(
            loss_name, row_count, options, dtype=dtype, column_count=column_count
        )
        loss, reference_loss = native_backend.compute_cox_loss, reference.neg_partial_log_likelihood
    inputs = move_to_device(inputs, native_backend.device)
    if is_column_major:
        inputs["log_hz"] = inputs["log_hz"].T.contiguous().T
    assert_matches_reference(loss, reference_loss, **inputs)


@pytest.mark.sanitize
@parametrize_memory_order
@pytest.mark.parametrize("inner_size", INNER_SIZES)
@pytest.mark.parametrize(
    ("loss_name", "options"),
    [("grid", ()), ("grid", ("start", "strata")), ("flexible", ("start",))],
)
def test_each_inner_size_matches_reference(
    native_backend, loss_name, options, inner_size, is_column_major
):
    assert_shape_matches_reference(
        native_backend, loss_name, 40_000 // inner_size + 20, inner_size, is_column_major, options
    )


@parametrize_memory_order
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("inner_size", [149, 150, 152])
@pytest.mark.parametrize("loss_name", ["grid", "flexible"])
def test_each_element_size_matches_reference(
    native_backend, loss_name, inner_size, dtype, is_column_major
):
    assert_shape_matches_reference(
        native_backend, loss_name, 131, inner_size, is_column_major, ("weight",), dtype
    )


@parametrize_memory_order
@pytest.mark.parametrize("row_count", [513, 1602])
def test_square_matrix_wider_than_a_block_matches_reference(
    native_backend, row_count, is_column_major
):
    assert_shape_matches_reference(
        native_backend, "square", row_count, row_count, is_column_major, ("start", "weight")
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("column_count", [2, 3, 4, 5, 9])
def test_narrow_rows_match_reference_at_each_tile_remainder(native_backend, column_count, dtype):
    for row_count in (8, 9, 17, 128, 129, 128 + 9, 128 + 23):
        assert_shape_matches_reference(
            native_backend, "flexible", row_count, column_count, False, ("start",), dtype
        )


@pytest.mark.parametrize("grid_dtype", [torch.float32, torch.float64, torch.int64], ids=str)
@pytest.mark.parametrize("column_count", [1, 2, 7, 24, 25, 33])
def test_narrow_per_row_grids_match_reference(native_backend, column_count, grid_dtype):
    grid = torch.randint(1, 9, (149, column_count)).cumsum(1).to(grid_dtype) - 1
    time = torch.randint(1, 5 * column_count + 5, (149,)).float()
    inputs = {
        "log_hz": torch.randn(149, column_count) - 3,
        "event": torch.rand(149) < 0.6,
        "time": time,
        "start": (time * torch.rand(149)).floor(),
        "eval_time": grid,
    }
    inputs = move_to_device(inputs, native_backend.device)
    loss = native_backend.compute_flexible_loss
    assert_matches_reference(loss, reference.neg_log_likelihood, **inputs)
    inputs["eval_time"][140, -1] = -1
    with pytest.raises(ValueError, match=r"eval_time is -1.* in row 140"):
        loss(**inputs, checks=True)


@pytest.mark.parametrize("column_count", [10_240, 10_241])
def test_grid_at_shared_memory_limit_matches_reference(native_backend, column_count):
    assert_shape_matches_reference(native_backend, "flexible", 9, column_count, False, ("start",))


@parametrize_memory_order
@pytest.mark.parametrize(
    ("loss_name", "row_count", "column_count", "options"),
    [
        ("grid", 700_001, 22, ()),
        ("grid", 700_001, 22, ("start", "strata", "weight")),
        ("flexible", 1_000_003, 22, ("start",)),
    ],
)
def test_sizes_that_fill_a_gpu_match_the_cpu(
    gpu, loss_name, row_count, column_count, options, is_column_major
):
    """On a large GPU, only these sizes give the grid-stride loops more than one iteration."""
    if loss_name == "flexible":
        loss, inputs = (
            survext.neg_log_likelihood,
            make_flexible_inputs(row_count, column_count, options),
        )
    else:
        loss, inputs = (
            survext.neg_partial_log_likelihood,
            make_cox_inputs(loss_name, row_count, options, column_count=column_count),
        )
    inputs["log_hz"] = inputs["log_hz"].float()
    if is_column_major:
        inputs["log_hz"] = inputs["log_hz"].T.contiguous().T
    assert_matches_reference(loss, loss, **move_to_device(inputs, gpu))
