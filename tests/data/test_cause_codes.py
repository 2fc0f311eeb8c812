"""Competing causes, from a table of visits to the loss and the incidences."""

import pytest
import torch
from torch.testing import assert_close

from survext.data import intervals_to_grid, visits_to_intervals
from survext.loss import competing_risks

VISITS = {"id": list("babc"), "visit_time": [3, 0, 0, 1], "time": [8, 5, 8, 4]}
INTERVALS = {"id": list("babc"), "start": [3, 0, 0, 1], "stop": [8, 5, 3, 4]}


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.float32], ids=str)
def test_last_row_of_a_subject_has_its_cause(dtype):
    event = torch.tensor([2, 1, 2, 0], dtype=dtype)
    rows = visits_to_intervals(**VISITS, event=event, cause_count=3)
    assert_close(rows.event, torch.tensor([1, 0, 2, 0]))
    event[2] = 0
    grid = intervals_to_grid(**INTERVALS, event=event, cause_count=3)
    assert_close(grid.event, torch.tensor([1, 2, 0]))
    assert grid.eval_time.tolist() == [5, 8]


@pytest.mark.parametrize(
    ("convert", "columns"), [(visits_to_intervals, VISITS), (intervals_to_grid, INTERVALS)]
)
def test_invalid_codes_are_named(convert, columns):
    with pytest.raises(ValueError, match=r"event is 2 in row 1.* pass cause_count"):
        convert(**columns, event=[0, 2, 0, 0])
    for code in (3, -1, 1.5):
        with pytest.raises(ValueError, match=f"event is {code} in row 1.* from 1 to 2"):
            convert(**columns, event=[0, code, 0, 0], cause_count=2)
    with pytest.raises(ValueError, match="cause_count"):
        convert(**columns, event=[0, 0, 0, 0], cause_count=0)


def test_even_code_is_an_event_in_the_checks_of_follow_up():
    with pytest.raises(ValueError, match="can hold the event"):
        visits_to_intervals([1], [3], [3], [2], cause_count=2)
    with pytest.raises(ValueError, match="recurrent events"):
        intervals_to_grid(**INTERVALS, event=[0, 0, 2, 0], cause_count=2)


def test_visit_table_recovers_a_known_incidence_in_both_forms():
    """Each subject's two hazards are constant before and after its second visit, at time 1."""
    subject_count = 20_000
    log_hz = 0.5 * torch.randn(subject_count, 2, 2, dtype=torch.float64) - 1.5
    latent_time = torch.empty_like(log_hz).exponential_() / log_hz.exp()
    latent_time[:, 0].masked_fill_(latent_time[:, 0] > 1, torch.inf)
    latent_time[:, 1] += 1
    failure, index = latent_time.flatten(1).min(1)
    event, time = (index % 2 + 1) * (failure <= 3), failure.clamp_max(3)

    visit = torch.randperm(2 * subject_count)
    subject = visit // 2
    rows = visits_to_intervals(subject, visit % 2, time[subject], event[subject], cause_count=2)
    row_log_hz = log_hz.flatten(0, 1)[visit][rows.row]
    labels = {"event": rows.event, "time": rows.stop, "start": rows.start}
    baseline = competing_risks.baseline_cumulative_incidence_function(row_log_hz, **labels)
    hazard = torch.tensor([[0.1, 0.3], [0.4, 0.1]])
    incidence = competing_risks.path_cumulative_incidence(
        baseline, hazard.log(), [0, 0], [0, 1], [1, 2], [2]
    )
    survival = (-hazard.sum(1, keepdim=True)).exp()
    first, second = hazard / hazard.sum(1, keepdim=True) * (1 - survival)
    assert_close(incidence[0, 0], first + survival[0] * second, rtol=0, atol=0.015)

    grid = intervals_to_grid(
        subject[rows.row], rows.start, rows.stop, rows.event, [0, 1], cause_count=2
    )
    grid_loss = competing_risks.neg_partial_log_likelihood(
        row_log_hz[grid.row], grid.event, grid.time, start=grid.start, eval_time=grid.eval_time
    )
    assert_close(grid_loss, competing_risks.neg_partial_log_likelihood(row_log_hz, **labels))
