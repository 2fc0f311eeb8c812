"""The datasets in tests/oracle, with the values that R's `survival` gives for them."""

import json
from pathlib import Path

import torch


def _load_datasets(pattern):
    paths = sorted((Path(__file__).parents[1] / "oracle").glob(pattern))
    return {path.stem: json.loads(path.read_text()) for path in paths}


R_DATASETS = _load_datasets("*.json")
R_COMPETING_RISKS = _load_datasets("competing_risks/*.json")
R_LIKELIHOODS = _load_datasets("likelihoods/*.json")


def to_float64(values):
    return torch.tensor(values, dtype=torch.float64)


def find_datasets_with(key):
    return [name for name, dataset in R_DATASETS.items() if dataset[key]]


def load_outcomes(dataset):
    """Returns the outcome columns of `dataset` as keyword arguments of the losses."""
    inputs = {"event": torch.tensor(dataset["event"]), "time": to_float64(dataset["stop"])}
    for argument, key in {"start": "start", "strata": "strata", "weight": "weights"}.items():
        if dataset[key] is not None:
            inputs[argument] = to_float64(dataset[key])
    return inputs
