"""The tutorial's program runs, and its ONNX file gives calibrated forecasts for new patients."""

import os
import re
from pathlib import Path
from unittest import mock

import onnxruntime
import pandas as pd
import pytest
import torch

from examples import visits_to_onnx
from examples.data import simulate_visits

SOURCE_PATH = Path(visits_to_onnx.__file__)


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tutorial")
    # A subprocess would import Lightning and the exporter again, which is slower than training.
    # Lightning sets environment variables.
    with mock.patch.dict(os.environ), torch.random.fork_rng():
        visits_to_onnx.main(directory)
    return directory


def compute_forecast(output_directory, batch, length):
    session = onnxruntime.InferenceSession(output_directory / "forecaster.onnx")
    return torch.from_numpy(session.run(None, {"x": batch.x.numpy(), "length": length.numpy()})[0])


def test_metrics_are_logged_each_epoch_and_the_plot_is_written(output_directory):
    log = pd.read_csv(output_directory / "lightning_logs/version_0/metrics.csv")
    assert log.epoch.tolist() == list(range(visits_to_onnx.EPOCH_COUNT))
    assert log.notna().all().all()
    assert log.ConcordanceIndex.iloc[-1] > 0.72 and log.Auc.iloc[-1] > 0.75
    assert log.BrierScore.iloc[-1] < 0.16
    assert (output_directory / "calibration.png").stat().st_size > 10_000


@pytest.mark.parametrize("visit_count", [1, 4])
def test_forecast_is_calibrated_for_new_patients(output_directory, visit_count):
    """The new patients are followed for over 3 years after the visit, so no estimator is needed."""
    table = simulate_visits.simulate_visits(20_000, seed=1, censor=False)
    batch = visits_to_onnx.build_dataset(table)[:]
    has_visit = batch.length >= visit_count
    risk = 1 - compute_forecast(output_directory, batch, batch.length.clamp_max(visit_count))
    is_landmark = batch.padded_index % batch.x.shape[1] == visit_count - 1
    time, event = batch.residual_time[is_landmark], batch.final_event[is_landmark]
    horizons = torch.tensor(visits_to_onnx.HORIZONS)
    assert (event | (time > horizons[-1])).all()
    has_died = (event[:, None] & (time[:, None] <= horizons)).float()
    for predicted, observed in zip(risk[has_visit].T, has_died.T, strict=True):
        errors = torch.stack(
            [(predicted - observed)[x].mean() for x in predicted.argsort().chunk(5)]
        )
        assert errors.mean().abs() < 0.025 and errors.abs().max() < 0.05


def test_forecast_takes_one_patient_with_one_visit(output_directory):
    table = simulate_visits.simulate_visits(20, seed=2)
    batch, first_visit = (visits_to_onnx.build_dataset(rows)[:] for rows in (table, table[:1]))
    expected = compute_forecast(output_directory, batch, torch.ones_like(batch.length))[:1]
    actual = compute_forecast(output_directory, first_visit, first_visit.length)
    torch.testing.assert_close(actual, expected)


def test_forecast_does_not_depend_on_later_visits_or_the_outcome(output_directory):
    table = simulate_visits.simulate_visits(200, seed=2)
    batch = visits_to_onnx.build_dataset(table)[:]
    known = table.groupby("patient").head(2).assign(died=0, last_contact=pd.Timestamp("2030-01-01"))
    known_batch = visits_to_onnx.build_dataset(known)[:]
    expected = compute_forecast(output_directory, known_batch, known_batch.length)
    torch.testing.assert_close(
        compute_forecast(output_directory, batch, known_batch.length), expected
    )

    model = visits_to_onnx.Forecaster()  # The outputs that are trained and scored.
    log_hz, row, _ = model.predict_visits(batch)
    is_known = torch.isin(row, torch.tensor(known.index))
    torch.testing.assert_close(log_hz[is_known], model.predict_visits(known_batch)[0])


def test_program_is_short_and_the_page_quotes_it():
    source_lines = [line.strip() for line in SOURCE_PATH.read_text().splitlines()]
    page = (SOURCE_PATH.parents[1] / "docs/tutorial.md").read_text()
    quoted_lines = "".join(re.findall(r"^```py\n(.*?)^```", page, re.S | re.M)).splitlines()
    assert len(source_lines) < 100
    assert quoted_lines and set(quoted_lines) <= set(source_lines)
