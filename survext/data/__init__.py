"""Converts a table of visits to the tensors that the losses take.

Columns may be tensors, NumPy arrays, pandas columns or lists, and ids may be strings.
"""

from survext.data.binning import compute_quantile_edges, discretize_time
from survext.data.dates import compute_elapsed_time
from survext.data.grid import GridRows, intervals_to_grid, rows_at
from survext.data.landmarks import LandmarkRows, make_landmark_dataset
from survext.data.missing import carry_forward
from survext.data.sampler import SubjectBatchSampler
from survext.data.sequences import VisitBatch, VisitDataset, collate_visits, unpad_visits
from survext.data.times import merge_close_times
from survext.data.visits import Intervals, visits_to_intervals

__all__ = [
    "GridRows",
    "Intervals",
    "LandmarkRows",
    "SubjectBatchSampler",
    "VisitBatch",
    "VisitDataset",
    "carry_forward",
    "collate_visits",
    "compute_elapsed_time",
    "compute_quantile_edges",
    "discretize_time",
    "intervals_to_grid",
    "make_landmark_dataset",
    "merge_close_times",
    "rows_at",
    "unpad_visits",
    "visits_to_intervals",
]
