"""Survival curves from a Cox model, for fixed covariates, on a grid and along rows."""

import bisect

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from survext import baseline_survival_function, path_survival, survival_function_cox
from survext.data import intervals_to_grid
from tests.support import brute_force
from tests.support.backends import move_to_device
from tests.support.input_factories import make_cox_inputs
from tests.support.r_oracle import R_DATASETS, find_datasets_with, load_outcomes, to_float64

NEW_TIME = [4, 0, 2.5, 4, 11, 1, 7, 6.5]
EVAL_TIME = [1.5, 2, 2.25, 2.5, 4, 5.5, 8, 20]


def fit_baseline(strata, device="cpu"):
    inputs = {
        **make_cox_inputs("vector", 60, ["strata"] * strata, distinct_time_count=8),
        "ties_method": "breslow",
    }
    baseline = baseline_survival_function(**move_to_device(inputs, device))
    return baseline, brute_force.compute_baseline_jumps(**inputs)


@pytest.fixture
def baseline():
    return baseline_survival_function(torch.zeros(2), torch.ones(2), torch.tensor([1, 2]))


@pytest.mark.parametrize(
    ("log_hz", "time", "given", "expected"),
    [
        ([[0, -2]], [1, 2], None, [[0.606531, 0.529758]]),
        ([0], [0, 0.5], None, [[1, 1]]),
        ([0], [2], 1, [[0.367879]]),
        ([0], 2, None, [[0.223130]]),
        ([-torch.inf, torch.inf], [0, 1], None, [[1, 1], [1, 0]]),
        ([[torch.nan, 0]], [0, 1], None, [[1, 0.606531]]),
        ([0], [], None, [[]]),
    ],
)
def test_curves_match_hand_computed_values(baseline, log_hz, time, given, expected):
    curve = survival_function_cox(baseline, to_float64(log_hz), time, given=given)
    assert_close(curve, to_float64(expected), rtol=0, atol=1e-6)


@pytest.mark.parametrize("given", [None, 2, [0, 1.5, 4, 20, 3]])
@pytest.mark.parametrize("strata", [False, True])
@pytest.mark.parametrize(
    ("column_count", "eval_time"), [(1, None), (8, None), (8, EVAL_TIME), (1, [3])]
)
def test_curves_match_the_definition(device, column_count, eval_time, strata, given):
    baseline, jumps = fit_baseline(strata, device)
    log_hz, new_strata = torch.randn(5, column_count).double(), [7 * strata, 0, -7 * strata, 0, 0]
    curves = survival_function_cox(
        baseline, log_hz.to(device), NEW_TIME, new_strata, given, eval_time
    )
    assert curves.device.type == device
    column_times = eval_time or NEW_TIME
    grid, conditioning_time = (
        sorted(set(column_times)),
        np.broadcast_to(-1 if given is None else given, 5),
    )
    for i, curve in enumerate(curves.tolist()):

        def get_log_hz(stratum, u, i=i):
            column = column_times.index(grid[max(bisect.bisect_right(grid, u) - 1, 0)])
            if stratum == new_strata[i] and u > conditioning_time[i]:
                return log_hz[i, column % column_count].item()

        assert curve == pytest.approx(
            brute_force.compute_cox_survival(jumps, get_log_hz, NEW_TIME), rel=1e-11
        )


@pytest.mark.parametrize("strata", [False, True])
def test_paths_match_the_definition(device, strata):
    baseline, jumps = fit_baseline(strata, device)
    rows = [  # Late entry, gaps, empty rows, and a overrides of stratum.
        ("b", 2, 4, 0),
        ("a", 5, 6, 7),
        ("c", 0, 0, -7),
        ("a", 0, 1, 0),
        ("b", 4.5, 5, 0),
        ("a", 1, 3.5, 7),
        ("b", 4, 4, 0),
        ("d", 7, 30, 0),
    ]
    ids, start, stop, labels = zip(*rows, strict=True)
    log_hz, labels = torch.randn(len(rows)).double(), [label * strata for label in labels]
    curves = path_survival(baseline, log_hz.to(device), ids, start, stop, NEW_TIME, labels)
    for subject, curve in zip("abcd", curves.tolist(), strict=True):
        subject_rows = sorted(
            (r for r in range(len(rows)) if ids[r] == subject), key=start.__getitem__
        )

        def get_log_hz(stratum, u, subject_rows=subject_rows):
            for r in subject_rows:
                if (
                    labels[r] == stratum
                    and start[r] < u
                    and (u <= stop[r] or r == subject_rows[-1])
                ):
                    return log_hz[r].item()

        assert curve == pytest.approx(
            brute_force.compute_cox_survival(jumps, get_log_hz, NEW_TIME), rel=1e-11
        )


@pytest.mark.parametrize("name", find_datasets_with("path_survival"))
def test_paths_match_r(name):
    dataset, inputs = R_DATASETS[name], load_outcomes(R_DATASETS[name])
    eta = to_float64(dataset["x"]) @ to_float64(dataset["fits"]["breslow"]["coef"])
    baseline = baseline_survival_function(eta, **inputs, ties_method="breslow")
    for expected in dataset["path_survival"]:
        curves = path_survival(
            baseline,
            eta,
            dataset["id"],
            inputs["start"],
            inputs["time"],
            expected["time"],
            inputs.get("strata"),
        )
        assert (curves.diff() <= 0).all()
        curve = curves[sorted(set(dataset["id"])).index(expected["id"])]
        assert_close(curve, to_float64(expected["surv"]), rtol=1e-10, atol=0)


def compute_all_curves(baseline, log_hz):
    """Returns the curves of every prediction function, from (n, 8) log hazards."""
    n = len(log_hz)
    strata, given, start = torch.arange(n) % 3 * 7 - 7, torch.arange(n) % 5, torch.arange(n) % 4 * 2
    return (
        survival_function_cox(baseline, log_hz[:, 0], NEW_TIME, strata, given),
        survival_function_cox(baseline, log_hz, NEW_TIME, strata, given),
        survival_function_cox(baseline, log_hz, NEW_TIME, strata, given, EVAL_TIME),
        path_survival(
            baseline, log_hz[:, 0], torch.arange(n) // 4, start, start + 2, NEW_TIME, strata
        ),
    )


def test_gradients_match_finite_differences():
    inputs = make_cox_inputs("vector", 30, ["strata"], distinct_time_count=8)
    train_log_hz, new_log_hz = (
        inputs.pop("log_hz").requires_grad_(),
        torch.randn(6, 8).double().requires_grad_(),
    )
    assert torch.autograd.gradcheck(
        lambda train_log_hz, new_log_hz: compute_all_curves(
            baseline_survival_function(train_log_hz, **inputs), new_log_hz
        ),
        (train_log_hz, new_log_hz),
        fast_mode=True,
    )


def test_blockwise_evaluation_matches_autograd_evaluation():
    baseline, log_hz = fit_baseline(strata=True)[0], torch.randn(70_001, 8)
    curves = compute_all_curves(baseline, log_hz)
    assert_close(
        curves, compute_all_curves(baseline, log_hz.requires_grad_()), rtol=1e-7, atol=1e-30
    )
    for curve in curves:
        assert (curve[:, torch.tensor(NEW_TIME).argsort()].diff() <= 0).all()


def test_empty_batch_gives_empty_curves():
    assert [
        x.shape for x in compute_all_curves(fit_baseline(strata=True)[0], torch.zeros(0, 8))
    ] == [(0, 8)] * 4


def test_overflowing_hazard_does_not_affect_other_subjects(baseline):
    log_hz = torch.tensor([900.0, 0, 0], requires_grad=True)
    curves = path_survival(baseline, log_hz, [1, 1, 2], [0, 1, 0], [1, 2, 2], [1, 2])
    assert_close(curves, torch.tensor([[0, 0], [0.606531, 0.223130]]))
    assert torch.autograd.grad(curves.sum(), log_hz)[0].isfinite().all()


def test_log_hazard_range_of_1000_is_exact():
    log_hz = torch.tensor([1000.0, 0])
    baseline = baseline_survival_function(log_hz, torch.ones(2), torch.tensor([1, 2]))
    assert_close(
        survival_function_cox(baseline, log_hz, [1, 2]),
        torch.tensor([[1 / torch.e, 0], [1, 1 / torch.e]]),
    )


def test_float64_time_equals_its_float32_rounding():
    baseline = baseline_survival_function(torch.zeros(1), torch.ones(1), torch.tensor([0.1]))
    assert survival_function_cox(baseline, torch.zeros(1), 0.1) < 1


@pytest.mark.parametrize(
    ("strata", "overrides", "message"),
    [
        (True, {"new_strata": [0, 3]}, "stratum 3"),
        (True, {"new_strata": [0, 0.5]}, "stratum 0.5"),
        (True, {}, "new_strata is required"),
        (False, {"new_strata": [0, 3]}, "has only one"),
        (False, {"new_log_hz": torch.zeros(2, 2)}, r"new_log_hz must have shape .*\(n, 3\)"),
        (False, {"eval_time": [1, 2]}, r"new_log_hz must have shape \(n, K\)"),
        (False, {"new_log_hz": torch.zeros(2, 2), "eval_time": [2, 1]}, "strictly increasing"),
        (False, {"given": [1, torch.nan]}, "given is nan in row 1"),
        (False, {"new_time": [1, torch.nan]}, "new_time is nan in point 1"),
        (False, {"new_log_hz": torch.tensor([0, torch.nan])}, "new_log_hz is NaN in row 1"),
        (False, {"given": [1, 2, 3]}, "one for each of 2 rows"),
        (False, {"baseline_survival": torch.ones(3)}, "result of baseline_survival_function"),
    ],
)
def test_invalid_arguments_are_rejected(strata, overrides, message):
    inputs = {
        "baseline_survival": fit_baseline(strata)[0],
        "new_log_hz": torch.zeros(2),
        "new_time": [1, 2, 3],
    }
    with pytest.raises((TypeError, ValueError), match=message):
        survival_function_cox(**{**inputs, **overrides})


@pytest.mark.parametrize(
    ("start", "message"),
    [([0, 0, 1], "rows 1 and 2 of id 'b' overlap"), ([0, 3, 2], "start is 3 in row 1")],
)
def test_invalid_paths_are_rejected(baseline, start, message):
    with pytest.raises(ValueError, match=message):
        path_survival(baseline, torch.zeros(3), ["a", "b", "b"], start, [2, 2, 3], [1])


@pytest.mark.parametrize("given", [None, 3])
def test_curve_on_a_grid_does_not_depend_on_the_requested_times(device, given):
    """The model depends on time. 100 float32 rows take the matrix product, and float64 does not."""
    inputs = make_cox_inputs("grid", 100, dtype=torch.float32, column_count=16)
    baseline = baseline_survival_function(**move_to_device(inputs, device))
    log_hz, grid = inputs["log_hz"].to(device), inputs["eval_time"]
    expected = survival_function_cox(baseline, log_hz.double(), grid, given=given)[:, 11].float()
    for other_times in ([], [1, 9], [9.5, 0.3, 2, 2]):
        new_time = [grid[11].item(), *other_times]
        curves = survival_function_cox(baseline, log_hz, new_time, given=given, eval_time=grid)
        assert_close(curves[:, 0], expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize("grid_dtype", [torch.float32, torch.float64])
def test_curves_assign_events_to_the_columns_of_the_loss(grid_dtype):
    """The cumulative hazards at the subjects' own times sum to the number of events."""
    time = torch.randint(1, 10, (50,)).double() / 10
    time[0] = time[1] + 1e-12
    event, log_hz = torch.ones(50), torch.randn(50, 9).double()
    grid = (torch.arange(1, 10).double() / 10).to(grid_dtype)
    baseline = baseline_survival_function(
        log_hz, event, time, eval_time=grid, ties_method="breslow"
    )
    curves = survival_function_cox(baseline, log_hz, time, eval_time=grid)
    assert -curves.diagonal().log().sum().item() == pytest.approx(50, rel=1e-12)


def test_nan_is_ignored_in_columns_without_events(baseline):
    log_hz = torch.tensor([[torch.nan, 0, torch.nan, torch.nan]])
    curves = survival_function_cox(baseline, log_hz, [1.9], eval_time=[0, 1, 1.5, 2])
    assert_close(curves, torch.tensor([[0.606531]]))
    with pytest.raises(ValueError, match="NaN in row 0, column 3"):
        survival_function_cox(baseline, log_hz, [2], eval_time=[0, 1, 1.5, 2])


def test_single_stratum_baseline_rejects_other_strata(tmp_path):
    baseline = baseline_survival_function(
        torch.zeros(2), torch.ones(2), torch.tensor([1, 2]), torch.zeros(2)
    )
    torch.save(baseline, tmp_path / "baseline.pt")
    baseline, log_hz = torch.load(tmp_path / "baseline.pt", weights_only=True), torch.zeros(1)
    for strata in (None, [0]):
        assert_close(survival_function_cox(baseline, log_hz, 1, strata), torch.tensor([[0.606531]]))
    with pytest.raises(ValueError, match="new_strata holds stratum 7, which has no baseline"):
        survival_function_cox(baseline, log_hz, 1, [7])
    with pytest.raises(ValueError, match="strata holds stratum 7, which has no baseline"):
        path_survival(baseline, log_hz, ["a"], [0], [1], [1], [7])


@pytest.mark.parametrize("event_time", [0.3, 0.1 + 0.2])
@pytest.mark.parametrize(("stop", "start"), [(0.1 + 0.2, 0.3), (0.3, 0.1 + 0.2)])
def test_event_at_a_rounded_boundary_counts_once_in_the_earlier_row(event_time, stop, start):
    baseline = baseline_survival_function(torch.zeros(1), torch.ones(1), to_float64([event_time]))
    curves = path_survival(baseline, torch.tensor([0.0, 5]), [1, 1], [0, start], [stop, 1], [1])
    assert_close(curves, torch.tensor([[1 / torch.e]]))


def test_float32_time_does_not_include_later_events_of_a_path():
    time = to_float64([1.7e9 - 10, 1.7e9 + 10])
    baseline = baseline_survival_function(torch.zeros(2), torch.ones(2), time)
    start, stop = [0, 1.7e9 + 50], [1.7e9 + 50, 2e9]
    curves = path_survival(baseline, torch.zeros(2), [1, 1], start, stop, torch.tensor([1.7e9]))
    assert_close(curves, torch.tensor([[0.606531]]))


def test_grid_curve_given_the_start_equals_the_path_with_late_entry():
    id, event = torch.tensor([0, 0, 1, 2, 2]), torch.tensor([0, 1, 1, 0, 1])
    start, stop = torch.tensor([0, 1, 0, 3, 5]), torch.tensor([1, 4, 2, 5, 6])
    log_hz, times = torch.tensor([0.3, -0.2, 0.5, 1.0, -1.0]), [2, 4, 6]
    baseline = baseline_survival_function(log_hz, event, stop, start=start)
    grid = intervals_to_grid(id, start, stop, event)
    curves = survival_function_cox(
        baseline, log_hz[grid.row], times, given=grid.start, eval_time=grid.eval_time
    )
    assert curves[2, 0] == 1  # Subject 2 enters after the event at time 2.
    assert_close(curves, path_survival(baseline, log_hz, id, start, stop, times))
