"""The programs in examples/ run, and report the expected results."""

import re
import subprocess
import sys
from pathlib import Path

import pytest


def run_module(*arguments):
    """Returns the standard output."""
    root = Path(__file__).parents[2]
    process = subprocess.run(
        [sys.executable, "-m", *arguments], cwd=root, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


def test_pbc_matches_r_in_every_form_and_is_calibrated(device, tmp_path):
    output = run_module("examples.pbc", "--device", device, "--plot", str(tmp_path / "curves.png"))
    assert f"deaths, on {device}" in output
    assert re.search(r"log_bili( +1\.0846 \(0\.\d+\)){2}", output)
    assert len(re.findall(r"log likelihood, \w+ form( +-489\.4647){2}", output)) == 3
    observed_risk = float(re.search(r"Observed \(Kaplan-Meier\) +(0\.\d+)", output)[1])
    scores = re.findall(r"(?:Linear|Neural) [a-zA-Z ]+(0\.\d+) +(0\.\d+)", output)
    assert len(scores) == 4
    for risk, cindex in scores:
        assert float(risk) == pytest.approx(observed_risk, abs=0.03) and float(cindex) > 0.8
    assert (tmp_path / "curves.png").stat().st_size > 10_000


def test_million_patients_recovers_the_simulated_effects(device):
    output = run_module("examples.million_patients", "--device", device, "--patients", "50000")
    effects = re.findall(r" (-?\d\.\d{3}) +(-?\d\.\d{3})$", output, re.MULTILINE)
    assert len(effects) == 5
    for actual, expected in effects:
        assert float(actual) == pytest.approx(float(expected), abs=0.06)


def test_million_patients_recovers_an_effect_that_changes_with_time(device, tmp_path):
    plot_path = tmp_path / "effect.png"
    options = "--model", "time-varying", "--patients", "20000", "--plot", str(plot_path)
    output = run_module("examples.million_patients", "--device", device, *options)
    rows = re.findall(r"^(\w+) +(\d\.\d{3}) +(\d\.\d{3})$", output, re.MULTILINE)
    columns = {name: (float(first), float(second)) for name, first, second in rows}
    # The best constant treatment effect has an RMS error of 0.21.
    assert columns["treatment"][0] < 0.1
    assert columns["marker"][0] < 0.05
    for actual, expected in columns["untreated"], columns["treated"]:
        assert actual == pytest.approx(expected, abs=0.02)
    assert plot_path.stat().st_size > 10_000


def test_competing_risks_models_are_calibrated_and_discriminate(device, tmp_path):
    plot_path = tmp_path / "incidence.png"
    output = run_module("examples.competing_risks", "--device", device, "--plot", str(plot_path))

    def read_row(label):
        row = re.search(rf"^  {label}  +(.*)", output, re.MULTILINE)[1]
        return [float(number) for number in re.findall(r"\d\.\d{3}", row)]

    for cause, model in [
        ("Death", "cause-specific"),
        ("Death", "Fine-Gray"),
        ("Transplant", "cause-specific"),
    ]:
        _, observed_lower, observed_upper = read_row(cause)
        mean_risk, cindex, _, _, auc, *_ = read_row(f"{cause}, {model}")
        assert observed_lower < mean_risk < observed_upper
        assert cindex > 0.7 and auc > 0.7
    assert plot_path.stat().st_size > 10_000
