"""Every public function gives the same result for labels in any container as for tensors.

The functions are those of the API reference, and get their arguments by parameter name. A new
function is therefore covered once `make_arguments` or `OVERRIDES` has its required parameters.
"""

import functools
import importlib.util
import inspect
import re

import numpy as np
import pandas as pd
import pytest
import torch
from torch import Tensor, nn

import survext
from docs.make_api import list_entries
from survext.loss import competing_risks
from survext.metrics import torchmetrics

ROW_COUNT = 40
STRATUM_NAMES = np.array(["lyon", "oslo", "time"], dtype=object)  # "time" is a baseline's key too.
CATEGORICAL_LABELS = {"strata", "new_strata", "id", "group"}
LABELS = CATEGORICAL_LABELS | {
    *("event", "time", "start", "stop", "weight", "case_weight", "time_upper", "visit_time"),
    *("interval", "first_interval", "given", "new_time", "eval_time", "cuts", "edges"),
    *("landmark_time", "weight_new_time"),
}


def make_read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def make_series(array):
    return pd.Series(array, index=np.arange(len(array))[::-1] + 5)


def make_big_endian(array):
    array = np.array(array.tolist())
    return array.astype(array.dtype.newbyteorder(">"))


CONTAINERS = {
    "list": lambda array: array.tolist(),
    "read-only": make_read_only,
    "negative strides": lambda array: array[::-1].copy()[::-1],
    "big-endian": make_big_endian,
    "series": make_series,
    "nullable": lambda array: make_series(array).convert_dtypes(),
    "object": lambda array: make_series(array).astype(object),
    "categorical": lambda array: pd.Series(pd.Categorical(array, np.unique(array)[::-1])),
}
if importlib.util.find_spec("pyarrow"):
    CONTAINERS["arrow"] = lambda array: make_series(array).convert_dtypes(dtype_backend="pyarrow")


def make_values(*shape):
    return torch.randn(ROW_COUNT, *shape, dtype=torch.float64)


def make_arguments(module_name, name):
    """Returns a value for each parameter name. Each subject has one row."""
    torch.manual_seed(0)
    row = torch.arange(ROW_COUNT)
    event, time = row % 4 != 0, (row % 7 + 2).double() + 0.1
    start, strata, grid = (row % 2).double(), row % 3, torch.tensor([0, 2.1, 5.5]).double()
    call = f"{module_name}.{name}"
    has_causes = bool(re.search("competing|incidence|Aalen", call))
    event = event * (1 + row % 5 % 2) if has_causes else event
    if re.search("weibull|log_hazard", call):
        shape = (2,)
    elif re.search(r"piecewise|discrete|loss\.survival|reference\.neg_log", call):
        shape = (3, 2) if has_causes else (3,)
    else:
        shape = (2,) if has_causes and "fine_gray" not in call else ()
    survival = (-make_values(1).exp() * torch.tensor([0.3, 0.6])).exp()
    return {
        **dict.fromkeys(["log_hz", "logits", "log_params", "estimate"], make_values(*shape)),
        **dict.fromkeys(["new_log_hz", "new_log_params"], make_values(*shape)),
        **dict.fromkeys(["start", "given", "visit_time"], start),
        **dict.fromkeys(["time", "stop"], time),
        **dict.fromkeys(["strata", "new_strata"], strata),
        **dict.fromkeys(["weight", "case_weight"], (row % 5 + 1) / 2.0),
        **({"eval_time": grid} if 3 in shape or "data" in call or "training" in call else {}),
        "event": event,
        "id": row,
        "time_upper": time + row % 2,
        "interval": row % 2 + 1,
        "first_interval": row % 2,
        "cuts": grid[1:],
        "edges": torch.tensor([2.1, 4.1, 5.1, 6.1, 7.1, 8.1], dtype=torch.float64),
        "new_time": torch.tensor([3.1, 6.0], dtype=torch.float64),
        "interval_count": 3,
        "tau": 5.0,
        "x": make_values(2),
        "survival": survival,
    }


def run_momentum(**labels):
    model = survext.Momentum(nn.Identity(), survext.neg_partial_log_likelihood, ROW_COUNT)
    return [model(make_values(), **labels) for _ in range(2)]


def run_risk_sets_loss(eval_time):
    return survext.RiskSets([1, 1], [1, 6]).loss(make_values(3)[:2], eval_time=eval_time)


def make_streamed_arguments(arguments):
    risk_sets = survext.RiskSets(arguments["event"], arguments["time"])
    chunks = make_values(3).requires_grad_().split(16)
    return {"model": nn.Identity(), "chunks": chunks, "risk_sets": risk_sets}


def make_fitted_call(cls, method_name):
    """Returns a call of a method of an instance that has seen the data."""

    def call(**arguments):
        instance = cls()
        instance(**select_arguments(cls.__call__, "", cls.__name__ + ".__call__"))
        return getattr(instance, method_name)(**arguments)

    return call


# By a pattern of the name: the arguments that differ from `make_arguments`. None omits one.
OVERRIDES = {
    r"^(Auc|BrierScore|ConcordanceIndex)": lambda arguments: {"weight": None},
    r"^BrierScore": lambda arguments: {"estimate": arguments["survival"]},
    r"^compute_(restricted_mean|survival_quantile)": lambda arguments: {
        "time": arguments["new_time"]
    },
    r"^compute_log_rank": lambda arguments: {"group": arguments["id"] % 2},
    r"^FlexibleSurvival$": lambda arguments: {"eval_time": arguments["cuts"]},
    r"^rows_at": lambda arguments: {"side": "left"},
    r"^(accumulate_cox|compute_streamed)": make_streamed_arguments,
    r"^RiskSets.loss": lambda arguments: {"log_hz": None, "eval_time": torch.tensor([0, 3, 5])},
    r"^Momentum": lambda arguments: {"inputs": None},
}


def make_module_call(cls):
    """Returns a call of the constructor of a `survext.nn` module, which returns its buffers."""

    def call(**arguments):
        return [x for x in cls(**arguments).buffers() if x.is_floating_point()]

    return call


def run_cox_module(log_hz, strata, given):
    labels = make_arguments("", "")
    baseline = survext.baseline_survival_function(log_hz, labels["event"], labels["time"], strata)
    return survext.nn.CoxSurvival(baseline, [3, 6]).to(log_hz.device)(log_hz, strata, given)


def make_accumulated_call(cls, *options):
    """Returns a call of the constructor of a torchmetrics class or, with `options`, of `update`."""

    def call(**arguments):
        if options:
            return cls(*options)(**arguments)
        return cls(**arguments)(**select_arguments(cls.update, "", cls.__name__))

    return call


# How to call an entry that is not a plain function, and get tensors back.
CALLS = {
    **{name: make_module_call(getattr(survext.nn, name)) for name in survext.nn.__all__},
    "CoxSurvival.forward": run_cox_module,
    "FlexibleSurvival.forward": functools.partial(
        survext.nn.FlexibleSurvival([3], [0, 2]), make_values(2)
    ),
    "PiecewiseSurvival.forward": functools.partial(
        survext.nn.PiecewiseSurvival([3], [2]), make_values(2)
    ),
    "WeibullSurvival.forward": functools.partial(survext.nn.WeibullSurvival([3]), make_values(2)),
    **{name: make_accumulated_call(getattr(torchmetrics, name)) for name in torchmetrics.__all__},
    "Auc.update": make_accumulated_call(torchmetrics.Auc, [3, 6]),
    "BrierScore.update": make_accumulated_call(torchmetrics.BrierScore, [3, 6]),
    "ConcordanceIndex.update": make_accumulated_call(torchmetrics.ConcordanceIndex, 7),
    "RiskSets": lambda **labels: survext.RiskSets(**labels).loss(make_values()),
    "RiskSets.loss": run_risk_sets_loss,
    "Momentum.forward": run_momentum,
    "compute_log_rank_test": lambda **labels: (
        survext.stats.compute_log_rank_test(**labels).expected
    ),
    "SubjectBatchSampler": lambda id: list(survext.data.SubjectBatchSampler(id, 8)),
    "VisitDataset": lambda **table: survext.data.VisitDataset(**table)[:],
}


def select_arguments(function, module_name, name):
    arguments = make_arguments(module_name, name)
    for pattern, get_overrides in OVERRIDES.items():
        if re.search(pattern, name):
            arguments |= get_overrides(arguments)
    parameters = inspect.signature(function).parameters
    return {key: x for key, x in arguments.items() if key in parameters and x is not None}


def make_call(module_name, name, function):
    if name in CALLS:
        return CALLS[name]
    class_name, _, method_name = name.partition(".")
    if not method_name:
        return function
    cls = getattr(importlib.import_module(module_name), class_name)
    if method_name != "__call__":
        return make_fitted_call(cls, method_name)

    def call(**arguments):
        instance = cls()
        result = instance(**arguments)
        return instance.predict([3.0, 6.0]) if hasattr(instance, "predict") else result

    return call


def add_baseline(function, name, module_name, arguments, convert):
    """Fits the baseline that `function` takes, if it takes one, on labels from `convert`."""
    key = next(iter(inspect.signature(function).parameters))
    if not key.startswith("baseline"):
        return arguments
    fit = survext.baseline_survival_function
    if "fine_gray" in name:
        fit = competing_risks.baseline_fine_gray_function
    elif "competing" in module_name:
        fit = competing_risks.baseline_cumulative_incidence_function
    return {key: fit(**convert(select_arguments(fit, module_name, name))), **arguments}


def list_tensors(result):
    """Returns the tensors of a result, without the keys of its strata."""
    if isinstance(result, Tensor):
        return [result.detach().cpu().double()]
    if isinstance(result, dict | list | tuple):
        parts = result.values() if isinstance(result, dict) else result
        return [tensor for part in parts for tensor in list_tensors(part)]
    if isinstance(result, int | float):
        return [torch.tensor(float(result))]
    attributes = getattr(result, "__dict__", {})
    return [x for key in attributes if key[0] != "_" for x in list_tensors(attributes[key])]


ENTRIES = [
    pytest.param(module_name, name, function, id=f"{module_name.removeprefix('survext.')}.{name}")
    for module_name, name, function in list_entries()
    if not hasattr(function, "_fields")  # A result type.
    and (LABELS - {"group"}) & inspect.signature(function).parameters.keys()
]


@pytest.mark.parametrize(("module_name", "name", "function"), ENTRIES)
def test_result_equals_that_of_tensors(device, module_name, name, function):
    def compute_result(convert_label):
        def convert(arguments):
            return {
                key: convert_label(key, value) if key in LABELS else move_to_device(value)
                for key, value in arguments.items()
            }

        arguments = convert(select_arguments(function, module_name, name))
        arguments = add_baseline(function, name, module_name, arguments, convert)
        torch.manual_seed(0)
        return list_tensors(make_call(module_name, name, function)(**arguments))

    def move_to_device(value):
        return value.to(device) if isinstance(value, Tensor) else value

    def convert_label(container, key, tensor):
        array = tensor.numpy()
        if key == "id":
            array = np.array([f"p{index:02}" for index in array], dtype=object)
        elif key in CATEGORICAL_LABELS:
            array = STRATUM_NAMES[array]
        return CONTAINERS[container](array)

    expected = compute_result(lambda key, tensor: tensor.to(device))
    assert any(tensor.isfinite().any() for tensor in expected)
    for container in CONTAINERS:
        actual = compute_result(functools.partial(convert_label, container))
        torch.testing.assert_close({container: actual}, {container: expected}, equal_nan=True)
