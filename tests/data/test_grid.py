"""`intervals_to_grid` and `rows_at`."""

import math

import pytest
import torch
from torch.testing import assert_close

from survext import baseline_survival_function, neg_partial_log_likelihood
from survext.data import intervals_to_grid, rows_at
from tests.support.r_oracle import R_DATASETS, to_float64


def load_shuffled_rows(name, dtype, device="cpu"):
    """Times are doubled, so that they are whole numbers."""
    dataset = R_DATASETS[name]
    order = torch.randperm(len(dataset["id"]))
    x = to_float64(dataset["x"])[order].to(device)
    start, stop = (
        (2 * to_float64(dataset[key]))[order].to(device, dtype) for key in ("start", "stop")
    )
    id, event = (torch.tensor(dataset[key])[order] for key in ("id", "event"))
    return x, {"id": id, "start": start, "stop": stop, "event": event}


def assert_matches_r_fit(fit, x, outcomes):
    """R's coefficients must give R's log likelihood, and a gradient of 0."""
    coef = x.new_tensor(fit["coef"]).requires_grad_()
    loss = neg_partial_log_likelihood(x @ coef, **outcomes, reduction="sum")
    assert -loss.item() == pytest.approx(fit["loglik"], rel=1e-12)
    newton_step = x.new_tensor(fit["var"]) @ torch.autograd.grad(loss, coef)[0]
    assert newton_step.abs().max() < 1e-7


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.int32])
@pytest.mark.parametrize("grid_name", ["default", "visit times", "event times"])
@pytest.mark.parametrize("name", ["heart", "pbcseq"])
def test_grid_form_matches_r(device, name, grid_name, dtype):
    x, rows = load_shuffled_rows(name, dtype, device)
    eval_time = {
        "default": None,
        "visit times": rows["start"].unique(),
        "event times": rows["stop"][rows["event"] == 1].unique(),
    }[grid_name]
    grid = intervals_to_grid(**rows, eval_time=eval_time)
    assert {field.device.type for field in grid} == {device}
    assert grid.eval_time.dtype == grid.time.dtype == grid.start.dtype
    outcomes = grid._asdict()
    x, fit = x[outcomes.pop("row")], R_DATASETS[name]["fits"]["efron"]
    assert_matches_r_fit(fit, x, outcomes)

    baseline = baseline_survival_function(x @ x.new_tensor(fit["coef"]), **outcomes)
    at_event = torch.isin(baseline["time"], grid.time[grid.event])
    expected = x.new_tensor(fit["baseline"][0]["cumhaz"])
    assert_close(baseline["log_cumulative_hazard"][at_event].exp(), expected, rtol=1e-10, atol=0)


@pytest.mark.parametrize("name", ["heart", "pbcseq"])
def test_square_form_matches_r(name):
    x, rows = load_shuffled_rows(name, torch.float64)
    grid = intervals_to_grid(**rows)
    row = rows_at(rows["id"], rows["start"], grid.time, side="left")
    outcomes = {"event": grid.event, "time": grid.time, "start": grid.start}
    assert_matches_r_fit(R_DATASETS[name]["fits"]["efron"], x[row], outcomes)


@pytest.mark.parametrize("has_explicit_grid", [False, True])
@pytest.mark.parametrize("time_dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("grid_dtype", [torch.float32, torch.float64])
def test_grid_form_equals_vector_form_with_late_entry_and_empty_rows(
    time_dtype, grid_dtype, has_explicit_grid
):
    boundaries = torch.randint(20, (80, 5)).sort().values.double() / 10
    boundaries[0] = 0.7  # A subject that is never at risk.
    boundaries[1:, -1] += 0.05 * torch.randint(2, (79,))  # Outcomes on and between the visits.
    start, stop = (x.flatten().to(time_dtype) for x in (boundaries[:, :-1], boundaries[:, 1:]))
    id = torch.arange(80).repeat_interleave(4)
    event = (start < stop) & (stop == stop.view(80, 4)[id, -1]) & (id % 3 > 0)
    eval_time = (torch.arange(20).double() / 10).to(grid_dtype) if has_explicit_grid else None
    outcomes = intervals_to_grid(id, start, stop, event, eval_time)._asdict()
    log_hz = torch.randn(320).double()
    assert len(outcomes["row"]) == 80
    assert_close(
        neg_partial_log_likelihood(log_hz[outcomes.pop("row")], **outcomes),
        neg_partial_log_likelihood(log_hz, event, stop, start=start),
        rtol=1e-12,
        atol=0,
    )


@pytest.mark.parametrize(
    ("stop", "eval_time", "expected"),
    [
        ([2.0], [0, 1], [0, 5e-324, 1, math.nextafter(1, 2)]),
        ([2], [0, 1, 5], [0, 1, 2, 5, 6]),
        ([2], [0.5, 7.0], [0, 1, 7, 8]),
        (torch.tensor([2], dtype=torch.uint8), [255], [255, 256]),
    ],
)
@pytest.mark.parametrize("event", [0, 1])
def test_explicit_grid_gains_successors(stop, eval_time, expected, event):
    grid = intervals_to_grid([7], [0], stop, [event], eval_time)
    assert grid.eval_time.tolist() == expected and grid.row.shape == (1, len(expected))


def test_visit_between_grid_points_takes_effect_at_the_next_point():
    grid = intervals_to_grid([1, 1, 1], [0, 4, 10], [4, 10, 30], [0, 0, 1], [0, 10, 20])
    assert grid.eval_time.tolist() == [0, 1, 10, 11, 20, 21]
    assert grid.row.tolist() == [[0, 0, 1, 2, 2, 2]]


@pytest.mark.parametrize(("stop", "start"), [(0.1 + 0.2, 0.3), (0.3, 0.1 + 0.2)])
def test_rounding_error_is_neither_a_gap_nor_an_overlap(stop, start):
    assert intervals_to_grid([1, 1], [0, start], [stop, 1], [0, 1]).row.tolist() == [[1]]


@pytest.mark.parametrize("row_count", [0, 2])
def test_batch_without_events_has_zero_loss(row_count):
    zeros = torch.zeros(row_count)
    outcomes = intervals_to_grid(range(row_count), zeros, zeros + 1, zeros)._asdict()
    assert neg_partial_log_likelihood(zeros[outcomes.pop("row")], **outcomes) == 0


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"start": [0, 0, 4]}, "rows 1 and 2 of id 'b' leave a gap.* vector form"),
        ({"event": [1, 1, 1]}, "id 'b' has an event in row 1.* recurrent.* vector form"),
        ({"start": [0, 0, 2]}, "rows 1 and 2 of id 'b' overlap"),
        ({"start": [2, 0, 3]}, "start is 2 in row 0"),
        ({"stop": [2, 3, math.inf]}, "stop is inf in row 2"),
        ({"event": [2, 1, 2]}, "event == 2"),
        ({"eval_time": [1, 1]}, "strictly increasing"),
        ({"eval_time": []}, "at least one point"),
        ({"eval_time": [4, 8]}, r"eval_time\[0\] = 4 is after the event at 2.* id 'b'"),
    ],
)
def test_intervals_to_grid_rejects_invalid_rows(overrides, message):
    rows = {"id": ["a", "b", "b"], "start": [0, 0, 3], "stop": [2, 3, 8], "event": [1, 0, 1]}
    with pytest.raises(ValueError, match=message):
        intervals_to_grid(**{**rows, **overrides})


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("point_count", [2, 8, 13])
@pytest.mark.parametrize("per_subject_grid", [False, True])
def test_rows_at_matches_the_definition(device, per_subject_grid, point_count, side):
    ids, start = torch.randint(9, (60,)) * 5 - 7, torch.randint(2, 20, (60,))
    subjects = ids.unique().tolist()
    grid = torch.randint(24, (len(subjects), point_count) if per_subject_grid else (point_count,))
    index = rows_at(ids, start.to(device), grid.float(), side)
    assert index.device.type == device
    for subject, times, actual in zip(subjects, grid.expand(len(subjects), -1), index, strict=True):
        rows = sorted((ids == subject).nonzero()[:, 0].tolist(), key=lambda row: start[row])
        has_begun = torch.lt if side == "left" else torch.le
        expected = [[rows[0], *(r for r in rows if has_begun(start[r], t))][-1] for t in times]
        assert actual.tolist() == expected


@pytest.mark.parametrize("eval_time", [[0, 3], [[0, 1], [0, 3]]])
def test_rows_at_requires_side_at_the_start_of_a_later_row(eval_time):
    with pytest.raises(ValueError, match=r"""3, the start of row 2 of id 'b'.*"left".*"right"""):
        rows_at(["a", "b", "b"], [0, 0, 3], eval_time)


def test_rows_at_needs_no_side_where_both_agree():
    assert rows_at(["a", "b", "b"], [0, 0, 3], [0, 2, 4]).tolist() == [[0, 0, 0], [1, 1, 2]]
    assert rows_at([], [], [0, 1]).shape == (0, 2)
    with pytest.raises(ValueError, match="side must be one of"):
        rows_at([0], [0], [1], side="both")


@pytest.mark.parametrize("side", [None, "left", "right"])
@pytest.mark.parametrize(
    ("start", "eval_time"),
    [
        ([1.7e9, 1.7e9 + 50], torch.tensor([1.7e9])),
        ([1.7e9 + 0.25, 1.7e9 + 0.5], torch.tensor([1.7e9])),
        ([0.0, 1.7e9 + 50], torch.tensor([[1.0, 1.7e9]])),
        (torch.tensor([0, 1.7e9]), [1.7e9 - 50]),
    ],
)
def test_rows_at_does_not_round_unix_seconds_to_float32(start, eval_time, side):
    assert not rows_at([0, 0], start, eval_time, side).any()


@pytest.mark.parametrize("time", [0.1, 0.7])  # In float32, 0.1 rounds up and 0.7 rounds down.
def test_rows_at_equates_float32_and_float64_decimals(time):
    for start, eval_time in [([0, time], torch.tensor([time])), (torch.tensor([0, time]), [time])]:
        assert [rows_at([0, 0], start, eval_time, x).item() for x in ("left", "right")] == [0, 1]
