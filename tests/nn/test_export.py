"""Exported modules equal the eager ones at any batch size, in processes without survext."""

import copy
import subprocess
import sys

import numpy as np
import pytest
import torch

import survext
from survext._common.search import searchsorted
from tests.support.curve_modules import (
    export_module,
    insert_extreme_rows,
    make_module_case,
)

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

# Together, these reach every formula.
EXPORTED_NAMES = [
    "cox-strata-grid-relative",
    "flexible-relative",
    "piecewise-outcomes-relative",
    "weibull-given",
    "discrete",
]
ROW_COUNTS = [1, 40]

# Each program reads ROWS.inputs.npz, and writes ROWS.outputs.npz. An import of a None entry fails.
ONNX_PROGRAM = """
import pathlib, sys
sys.modules["survext"] = sys.modules["torch"] = None
import numpy, onnxruntime
session = onnxruntime.InferenceSession("model.onnx")
for path in pathlib.Path().glob("*.inputs.npz"):
    arrays = zip(session.get_inputs(), numpy.load(path).values(), strict=True)
    outputs = session.run(None, {x.name: array for x, array in arrays})
    numpy.savez(path.name.replace("inputs", "outputs"), *outputs)
"""
TORCH_PROGRAM = """
import pathlib, sys
sys.modules["survext"] = None
import numpy, torch
module = torch.export.load("model.pt2").module()
for path in pathlib.Path().glob("*.inputs.npz"):
    outputs = module([torch.from_numpy(array) for array in numpy.load(path).values()])
    numpy.savez(path.name.replace("inputs", "outputs"), *outputs)
"""


class CombinedModule(torch.nn.Module):
    """Calls each case's module on its own inputs, so that one export covers all of them."""

    def __init__(self, cases):
        super().__init__()
        self.curves = torch.nn.ModuleList(case.module for case in cases)
        self.input_counts = [1 + len(case.argument_names) for case in cases]

    def forward(self, inputs):
        outputs = []
        for module, count in zip(self.curves, self.input_counts, strict=True):
            outputs.append(module(*inputs[:count]))
            inputs = inputs[count:]
        return outputs


def make_served_inputs(case, row_count):
    """A large batch has extreme rows, rows with a NaN output, and an invalid row for each input."""
    output, arguments = case.make_inputs(row_count)
    if row_count == 1:
        return output, arguments, case.compute_expected(output, **arguments)
    output = insert_extreme_rows(output)
    expected = case.compute_expected(output, **arguments)
    for row, (name, values) in enumerate(arguments.items(), start=-3):
        values[row], expected[row] = 8 if name == "strata" else torch.nan, torch.nan
    # Each column is NaN in two rows. With `given` 0, a time is exactly at a grid point.
    nan_rows, column_count = torch.arange(24, 33), output.shape[1]
    output[nan_rows[:-1], nan_rows[:-1] % column_count] = output[nan_rows[-1]] = torch.nan
    if "given" in arguments:
        arguments["given"][nan_rows[:4]] = 0
    unchecked = copy.copy(case.module)
    unchecked.checks = False
    expected[nan_rows] = unchecked(output, **arguments)[nan_rows]
    assert expected[nan_rows].isnan().any()
    return output, arguments, expected


def make_combined_inputs(cases, row_count):
    """Returns the inputs of `CombinedModule`, and its expected outputs by name."""
    inputs, expected = [], {}
    for name, case in cases.items():
        output, arguments, expected[name] = make_served_inputs(case, row_count)
        inputs += [output, *arguments.values()]
    return inputs, expected


@pytest.fixture(scope="module")
def exported_cases():
    torch.manual_seed(0)
    # An exported search has a step for each bit of the baseline's length, so a short one is fast.
    cases = {name: make_module_case(name, baseline_row_count=15) for name in EXPORTED_NAMES}
    inputs, _ = make_combined_inputs(cases, 40)
    shapes = [{0: torch.export.Dim("batch")}] * len(inputs)
    examples = [x[:6].clone() for x in inputs]
    module = CombinedModule(cases.values())
    return cases, torch.export.export(module, (examples,), dynamic_shapes=(shapes,))


@pytest.mark.parametrize("file_format", ["pt2", "onnx"])
def test_saved_program_runs_without_survext(exported_cases, file_format, tmp_path):
    (cases, program), expected, actual = exported_cases, {}, {}
    if file_format == "onnx":
        pytest.importorskip("onnxruntime")
        torch.onnx.export(program, dynamo=True, verbose=False).save(tmp_path / "model.onnx")
    else:
        torch.export.save(program, tmp_path / "model.pt2")
    for row_count in ROW_COUNTS:
        inputs, expected[row_count] = make_combined_inputs(cases, row_count)
        np.savez(tmp_path / f"{row_count}.inputs.npz", *inputs)
    source = ONNX_PROGRAM if file_format == "onnx" else TORCH_PROGRAM
    subprocess.run([sys.executable, "-c", source], cwd=tmp_path, check=True)
    for row_count in ROW_COUNTS:
        outputs = np.load(tmp_path / f"{row_count}.outputs.npz").values()
        actual[row_count] = dict(zip(cases, map(torch.from_numpy, outputs), strict=True))
    torch.testing.assert_close(actual, expected, equal_nan=True)


@pytest.mark.parametrize(("name", "strict"), [("cox-strata-given", True), ("piecewise", False)])
def test_export_has_a_dynamic_batch(name, strict):
    case = make_module_case(name, baseline_row_count=15)
    module = export_module(case, strict=strict).module()
    output, arguments = case.make_inputs(50)
    expected = case.compute_expected(output, **arguments)
    torch.testing.assert_close(module(output, **arguments), expected)


def test_cox_module_compiles_without_a_graph_break(device):
    case = make_module_case("cox-strata-grid-relative")
    output, arguments = case.make_inputs(50)
    compiled = torch.compile(case.module.to(device), fullgraph=True, backend="eager")
    actual = compiled(output.to(device), **{key: x.to(device) for key, x in arguments.items()})
    torch.testing.assert_close(actual.cpu(), case.compute_expected(output, **arguments))


def test_exported_lookup_keeps_times_that_float32_would_merge():
    time = 1.7e9 + torch.tensor([-10.0, 10.0, 500.0], dtype=torch.float64)
    baseline = survext.baseline_survival_function(torch.zeros(3), [1, 1, 1], time)
    inputs = torch.zeros(2), None, torch.full((2,), 1.7e9)
    module = torch.export.export(survext.nn.CoxSurvival(baseline, time[1:2]), inputs).module()
    torch.testing.assert_close(module(*inputs), torch.full((2, 1), -0.5).exp())


@pytest.mark.parametrize("right", [False, True])
def test_binary_search_equals_searchsorted(monkeypatch, right):
    monkeypatch.setattr(torch.compiler, "is_exporting", lambda: True)
    values = torch.arange(-1, 10).repeat(3, 1)
    for point_count in range(19):
        points = torch.randint(9, (3, point_count)).sort().values
        for selected in points, points[0]:
            expected = torch.searchsorted(selected, values, right=right)
            assert torch.equal(searchsorted(selected, values, right), expected)
