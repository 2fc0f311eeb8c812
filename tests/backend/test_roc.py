"""The ROC kernel on each backend, against the sums over all pairs and against the CPU kernel."""

import pytest
import torch
from torch.testing import assert_close

from survext import Auc, _core
from survext._backend import launch
from survext.ops.roc import compute_roc_sums
from tests.support import delayed_entry
from tests.support.backends import move_to_device


def make_inputs(row_count, curve_count, is_matrix, dtype=torch.float32, has_options=True):
    """`has_options` adds competing events, entries, survivor scales and a tolerance."""
    score = torch.randn(row_count, curve_count if is_matrix else 1).double() * 30
    score[::3] = score[::3].round()
    exit_weight = torch.rand(row_count).double() * torch.randint(-has_options, 2, (row_count,))
    rows = [torch.randint(20, (row_count,)), exit_weight, torch.rand(row_count)]
    rows += [torch.randint(-3, 4, (row_count,))] * has_options
    first_survivor = torch.randint(3, 18, (curve_count,))
    index = torch.arange(curve_count)
    curves = [index.flip(0) * is_matrix, (first_survivor - 2) * (index % 2), first_survivor, index]
    return {
        "score": score.to(dtype),
        "row_table": torch.stack([row.double() for row in rows]),
        "curves": torch.stack(curves, 1),
        "survivor_scale": torch.rand(curve_count).double() + 1 if has_options else None,
        "tolerance": 0.01 * has_options,
    }


def compute_pairwise_sums(score, row_table, curves, survivor_scale, tolerance):
    """Returns the sums, the placement values, and the mask of the cases and the controls."""
    rank, exit_weight, survivor_weight, *entry = row_table
    results = []
    for index, (column, first_case, first_survivor, last_entry) in enumerate(curves.tolist()):
        scale = 1 if survivor_scale is None else survivor_scale[index]
        has_entered = entry[0] <= last_entry if entry else True
        is_survivor = rank >= first_survivor
        case = exit_weight.clamp_min(0) * (~is_survivor & (rank >= first_case) & has_entered)
        control = (scale * survivor_weight).where(is_survivor, -exit_weight.clamp_max(0))
        control = control * has_entered
        values, order = score[:, column].double().sort()
        group = torch.zeros_like(values)
        group[order[1:]] = (values.diff() > tolerance).double().cumsum(0)
        is_higher = ((group[:, None] - group).sign() + 1) / 2
        sums = torch.stack([case @ is_higher @ control, case.sum(), control.sum()])
        placements = (is_higher @ case).where(control > 0, is_higher @ control)
        results.append((sums, placements, case + control > 0))
    return [torch.stack(field) for field in zip(*results, strict=True)]


def run_kernel(backend, inputs, include_placements=True):
    arguments = move_to_device(inputs, backend.device)
    outputs = compute_roc_sums(**arguments, include_placements=include_placements)
    return [output.cpu() for output in outputs]


def assert_matches_pairwise_sums(backend, inputs):
    expected_sums, expected_placements, is_used = compute_pairwise_sums(**inputs)
    sums, placements = run_kernel(backend, inputs)
    assert_close(sums, expected_sums, rtol=1e-12, atol=1e-12)
    assert_close(placements[is_used], expected_placements[is_used], rtol=1e-12, atol=1e-12)
    assert placements.isfinite().all()
    assert torch.equal(run_kernel(backend, inputs, include_placements=False)[0], sums)


# On CUDA these run in warps, in a block for each partition of the curves, and on all blocks.
@pytest.mark.sanitize
@pytest.mark.parametrize("is_matrix", [False, True])
@pytest.mark.parametrize(("row_count", "curve_count"), [(37, 70), (301, 7), (2101, 1)])
def test_matches_pairwise_sums(native_backend, row_count, curve_count, is_matrix):
    inputs = make_inputs(row_count, curve_count, is_matrix, has_options=is_matrix)
    assert_matches_pairwise_sums(native_backend, inputs)


@pytest.mark.parametrize("row_count", [1, 2, 300])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.int64, torch.bool])
def test_accepts_any_dtype_and_stride(native_backend, row_count, dtype):
    inputs = make_inputs(row_count, 2, True, dtype)
    inputs["score"] = inputs["score"].T.contiguous().T
    assert_matches_pairwise_sums(native_backend, inputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_orders_extreme_scores(native_backend, dtype):
    inputs = make_inputs(100, 2, False, has_options=False)
    values = [-torch.inf, -1e-40, -0.0, 0.0, 1, 1 + 1e-12, 1e300, torch.inf]
    inputs["score"] = torch.tensor(values, dtype=torch.float64).to(dtype)[
        torch.randint(8, (100, 1))
    ]
    assert_matches_pairwise_sums(native_backend, inputs)


def test_nan_score_gives_nan_only_where_it_is_used(native_backend):
    inputs = make_inputs(100, 3, True, has_options=False)
    expected, _, is_used = compute_pairwise_sums(**inputs)
    score = inputs["score"]
    score[~is_used[1], 1], score[is_used[0].nonzero()[0], 2] = torch.nan, torch.nan
    sums, placements = run_kernel(native_backend, inputs)
    assert sums[0, 0].isnan() and placements.isfinite().all()
    assert_close(sums[1:], expected[1:])

    inputs["curves"][:, 0] = 0
    for shared_score in (score[:, 1:2], score[:, :1] * torch.nan):
        assert run_kernel(native_backend, {**inputs, "score": shared_score})[0][:, 0].isnan().all()


@pytest.mark.parametrize("is_matrix", [False, True])
def test_large_input_matches_the_cpu_kernel_and_repeats(native_backend, is_matrix, monkeypatch):
    inputs = make_inputs(1_200_007 if native_backend.device == "cuda" else 7001, 3, is_matrix)
    inputs["tolerance"] = 1e-6
    actual = run_kernel(native_backend, inputs)
    assert_close(run_kernel(native_backend, inputs), actual, rtol=0, atol=0)
    monkeypatch.setattr(
        launch, "cpu_backend", _core.Backend(_core.get_cpu_targets()[0], launch.CPU)
    )
    expected = compute_roc_sums(**inputs, include_placements=True)
    assert_close(actual, list(expected), rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("time_count", [3, 70])  # The pairs of a vector are counted above 64.
@pytest.mark.parametrize("auc_type", ["cumulative", "incident"])
def test_auc_matches_definition(native_backend, auc_type, time_count):
    labels, event_times = delayed_entry.make_entry_inputs(300, False, True, "fractional", True)
    risk, new_time = torch.randn(300).round(decimals=1), event_times[:time_count]
    arguments = move_to_device({"estimate": risk, **labels}, native_backend.device)
    actual = Auc()(**arguments, auc_type=auc_type, new_time=new_time, cause=1)
    expected = delayed_entry.compute_auc(risk, labels, new_time, labels["case_weight"], auc_type)
    assert_close(actual.cpu(), expected, rtol=1e-10, atol=1e-12)
