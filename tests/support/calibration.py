"""Simulated cohorts whose true curves and uncensored event times are known."""

from typing import NamedTuple

import torch


class Cohort(NamedTuple):
    """Weibull proportional hazards: the cumulative hazard of all causes is rate * t^SHAPE."""

    rate: torch.Tensor
    event_time: torch.Tensor  # Before censoring.
    cause: torch.Tensor  # Before censoring.
    labels: dict  # event, time, and start under delayed entry.

    def compute_survival(self, new_time, hazard_ratio=1.0, slope=1.0):
        new_time = torch.as_tensor(new_time, dtype=torch.float64)
        rate = hazard_ratio * BASE_RATE * (self.rate / BASE_RATE) ** slope
        return torch.exp(-rate[:, None] * new_time**SHAPE)


SHAPE, BASE_RATE, FIRST_CAUSE_PROBABILITY = 1.3, 0.1, 0.6


def simulate_cohort(
    row_count, seed=0, whole_times=False, level_count=None, delayed_entry=False, competing=False
):
    """Censoring depends on the covariate, and follow-up ends at time 8."""
    generator = torch.Generator().manual_seed(seed)

    def draw_uniform():
        return torch.rand(row_count, dtype=torch.float64, generator=generator)

    x = torch.randn(row_count, dtype=torch.float64, generator=generator)
    if level_count is not None:
        x = (draw_uniform() * level_count).floor() - (level_count - 1) / 2
    rate = BASE_RATE * (0.8 * x).exp()
    event_time = (-draw_uniform().log() / rate) ** (1 / SHAPE)
    censoring_time = (-draw_uniform().log() / (0.1 * (0.4 * x).exp())).clamp_max(8)
    start = (3 * draw_uniform() - 1).clamp_min(0)
    if delayed_entry:
        censoring_time = (censoring_time + start).clamp_max(8)
    if whole_times:
        event_time, censoring_time, start = event_time.ceil(), censoring_time.ceil(), start.floor()
    cause = 1 + (competing & (draw_uniform() > FIRST_CAUSE_PROBABILITY)).long()
    labels = {
        "event": cause * (event_time <= censoring_time),
        "time": torch.minimum(event_time, censoring_time),
    }
    rows = slice(None)
    if delayed_entry:
        labels["start"], rows = start, start < labels["time"]
    labels = {name: column[rows] for name, column in labels.items()}
    return Cohort(rate[rows], event_time[rows], cause[rows], labels)
