"""Each module of survext.nn, with inputs for it and the curve function that it must equal."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

import survext
from survext.loss import discrete, piecewise

NEW_TIME = [3.0, 0.0, 0.7, 1.3, 50.0]
GRID = [0.0, 0.7, 2.0, 4.0]
STRATA = [-4, 7, 2**40]


class ModuleCase(NamedTuple):
    module: torch.nn.Module
    compute_expected: Callable  # Takes the arguments of `forward`.
    output_shape: tuple[int, ...]  # Of one row.
    argument_names: tuple[str, ...]  # Those after the network's output.

    def make_inputs(self, row_count, dtype=torch.float32):
        """Returns the network's output, and the keyword arguments. Times are tenths, with ties."""
        arguments = {
            "strata": torch.tensor(STRATA)[torch.randint(3, (row_count,))],
            "given": (torch.randint(40, (row_count,)).double() / 10).to(dtype),
        }
        output = torch.randn(row_count, *self.output_shape, dtype=dtype) - 1
        return output, {name: arguments[name] for name in self.argument_names}


def fit_baseline(strata=None, row_count=300, shift=0.0):
    time = torch.randint(1, 60, (row_count,)).double() / 10
    strata = None if strata is None else [strata[i % len(strata)] for i in range(row_count)]
    log_hz = torch.randn(row_count, dtype=torch.float64) + shift
    return survext.baseline_survival_function(log_hz, torch.rand(row_count) < 0.7, time, strata)


def make_module_case(name, baseline_row_count=300):
    """`name` is a model, and any of "strata", "grid", "outcomes", "given" and "relative"."""
    model, *features = name.split("-")
    options = {"relative_time": "relative" in features}
    argument_names = ("given",) if {"given", "relative"} & set(features) else ()
    grid = torch.tensor(GRID, dtype=torch.float64)
    outcome_shape = (2,) if "outcomes" in features else ()
    if model == "cox":
        baseline = fit_baseline(STRATA if "strata" in features else None, baseline_row_count)
        options["eval_time"] = grid if "grid" in features else None

        def compute_expected(log_hz, strata=None, given=None):
            return survext.survival_function_cox(
                baseline, log_hz, NEW_TIME, strata, given, **options
            )

        return ModuleCase(
            survext.nn.CoxSurvival(baseline, NEW_TIME, **options),
            compute_expected,
            (4,) if "grid" in features else (),
            ("strata",) * ("strata" in features) + argument_names,
        )
    if model == "discrete":
        module = survext.nn.DiscreteSurvival()
        return ModuleCase(module, discrete.survival_function, (4, *outcome_shape), ())
    module_class, function, output_shape, grids = {
        "flexible": ("FlexibleSurvival", survext.survival_function, (4,), {"eval_time": grid}),
        "piecewise": ("PiecewiseSurvival", piecewise.survival_function, (4,), {"cuts": grid[1:]}),
        "weibull": ("WeibullSurvival", survext.survival_function_weibull, (2,), {}),
    }[model]
    options.update(grids, new_time=NEW_TIME)
    module = getattr(survext.nn, module_class)(**options)
    return ModuleCase(
        module, partial(function, **options), output_shape + outcome_shape, argument_names
    )


CASE_NAMES = [
    *[
        f"{model}{conditioning}"
        for model in ("cox", "cox-strata", "cox-strata-grid", "flexible", "piecewise", "weibull")
        for conditioning in ("", "-given", "-relative")
    ],
    "cox-grid",
    "cox-grid-relative",
    "piecewise-outcomes-relative",
    "discrete",
    "discrete-outcomes",
]


def insert_extreme_rows(output):
    """Returns a copy whose first rows have extreme values, in all columns or in the first two."""
    output = output.clone()
    values = [-1e30, -1e4, -90, -20, 90, 1e4, 1e30]
    for index, value in enumerate(values):
        output[index] = value
        if output.ndim > 1:
            output[len(values) + index, 0] = output[2 * len(values) + index, 1] = value
    return output


def export_module(case, dtype=torch.float32, strict=False):
    output, arguments = case.make_inputs(6, dtype)
    batch = torch.export.Dim("batch")
    shapes = [{0: batch}] * (1 + len(arguments))
    return torch.export.export(
        case.module, (output,), arguments, dynamic_shapes=shapes, strict=strict
    )
