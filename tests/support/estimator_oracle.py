"""R's Kaplan-Meier estimates and log-rank tests."""

import json
from pathlib import Path

import numpy as np
import torch
from torch.testing import assert_close

_DIRECTORY = Path(__file__).parents[1] / "oracle"
SMALL_CASES = json.loads((_DIRECTORY / "estimators" / "small_cases.json").read_text())
REAL_DATASETS = {
    path.stem: json.loads(path.read_text()) for path in sorted(_DIRECTORY.glob("inference/*.json"))
}


def assert_matches_r(actual, expected, null=np.nan):
    """`null` is the value that R's NA stands for."""
    expected = torch.tensor(np.array(expected, dtype=float)).nan_to_num(nan=null)
    assert_close(actual.cpu(), expected, rtol=1e-8, atol=1e-7, equal_nan=True)
