"""Rows, a collection of torchmetrics classes, and the values that it must give for those rows."""

import torch
from torchmetrics import MetricCollection

import survext
from survext.metrics.torchmetrics import Auc, BrierScore, ConcordanceIndex

NEW_TIME = [2, 4]


def make_rows(row_count, seed=0):
    """Returns keyword arguments of `update`. Times are whole numbers, so many are tied."""
    generator = torch.Generator().manual_seed(seed)
    log_hz = torch.randn(row_count, generator=generator)
    event_time, censoring_time = 5 * torch.empty(2, row_count).exponential_(generator=generator)
    event_time = event_time / log_hz.exp()
    return {
        "estimate": log_hz,
        "survival": (-log_hz.exp()[:, None] * torch.tensor(NEW_TIME) / 5).exp(),
        "event": event_time < censoring_time.clamp_max(8),
        "time": event_time.minimum(censoring_time).clamp_max(8).ceil().long(),
    }


def select_rows(columns, rows):
    return {name: column[rows] for name, column in columns.items()}


def make_collection(**options):
    metrics = {
        "cindex": ConcordanceIndex(),
        "auc": Auc(NEW_TIME[0]),
        "auc_integral": Auc(NEW_TIME, integrate=True),
        "brier": BrierScore(NEW_TIME, integrate=True),
    }
    return MetricCollection(metrics, **options)


def compute_expected_values(rows):
    estimate, event, time = rows["estimate"], rows["event"], rows["time"]
    auc, brier = survext.Auc(), survext.BrierScore()
    brier(rows["survival"], event, time, NEW_TIME)
    return {
        "cindex": survext.ConcordanceIndex()(estimate, event, time),
        "auc": auc(estimate, event, time, new_time=NEW_TIME)[0],
        "auc_integral": auc.integral(),
        "brier": brier.integral(),
    }
