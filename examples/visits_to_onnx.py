"""From a CSV of visits to a validated forecast in ONNX: `python -m examples.visits_to_onnx`."""

import argparse
from pathlib import Path
from typing import Any

import lightning
import pandas as pd
import torch
from lightning.pytorch.loggers import CSVLogger
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.utils.data import DataLoader, random_split
from torchmetrics import MetricCollection

import survext
from survext.data import VisitBatch, VisitDataset, carry_forward, collate_visits
from survext.metrics.torchmetrics import Auc, BrierScore, ConcordanceIndex

HORIZONS, CUTS = [1.0, 2.0, 3.0], [1.0, 2.0]  # Years after a visit.
EPOCH_COUNT = 8


def build_dataset(table: pd.DataFrame) -> VisitDataset:
    features = table[["age", "marker_a", "marker_b"]].assign(age=(table.age - 60) / 10)
    x = carry_forward(features, table.patient, table.visit, fill_value=0)
    outcome = table.last_contact, table.died
    return VisitDataset(x, table.patient, table.visit, *outcome, time_unit="years")


class Forecaster(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.gru, self.head = nn.GRU(3, 16, batch_first=True), nn.Linear(16, len(CUTS) + 1)
        nn.init.constant_(self.head.bias, -2.0)  # About 0.1 deaths a year.
        self.curves = survext.nn.PiecewiseSurvival(HORIZONS, CUTS)
        self.metrics = MetricCollection(
            ConcordanceIndex(eval_time=HORIZONS),
            Auc(HORIZONS, integrate=True),
            BrierScore(HORIZONS, integrate=True),
        )

    def forward(self, x: Tensor, length: Tensor) -> Tensor:
        """Returns (patients, horizons): the survival from each patient's last visit."""
        state = self.gru(x)[0][torch.arange(x.shape[0], device=x.device), length - 1]
        return torch.as_tensor(self.curves(self.head(state)))

    def predict_visits(self, batch: VisitBatch) -> tuple[Tensor, Tensor, dict[str, Any]]:
        """Returns each visit's log hazards, its row in the table, and its outcome."""
        rows = batch.id, batch.start, batch.stop, batch.event
        landmarks = survext.data.make_landmark_dataset(*rows, horizon=HORIZONS[-1])
        log_hz = batch.unpad(self.head(self.gru(batch.x)[0]))[landmarks.row]
        return log_hz, batch.row[landmarks.row], {"event": landmarks.event, "time": landmarks.time}

    def training_step(self, batch: VisitBatch) -> Tensor:
        log_hz, _, outcome = self.predict_visits(batch)
        event, time = outcome["event"], outcome["time"]
        return survext.loss.piecewise.neg_log_likelihood(log_hz, event, time, self.curves.cuts)

    def validation_step(self, batch: VisitBatch) -> None:
        log_hz, row_id, outcome = self.predict_visits(batch)
        self.metrics.update(survival=self.curves(log_hz), row_id=row_id, **outcome)
        self.log_dict(self.metrics, prog_bar=True, batch_size=len(row_id))

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.Adam(self.parameters(), lr=0.05)
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCH_COUNT)]


def main(output_directory: Path) -> None:
    lightning.seed_everything(0)
    csv_path = Path(__file__).parent / "data/visits.csv"
    dataset = build_dataset(pd.read_csv(csv_path, parse_dates=["visit", "last_contact"]))
    training, held_out = random_split(dataset, [0.8, 0.2])  # By patient.
    model = Forecaster()
    lightning.Trainer(max_epochs=EPOCH_COUNT, devices=1, logger=CSVLogger(output_directory)).fit(
        model,
        DataLoader(training, batch_size=128, shuffle=True, collate_fn=collate_visits),
        DataLoader(held_out, batch_size=128, collate_fn=collate_visits),
    )

    batch, calibration, figure = dataset[held_out.indices], survext.Calibration(), Figure()
    log_hz, _, outcome = model.cpu().eval().requires_grad_(False).predict_visits(batch)
    ici = calibration(survival=model.curves(log_hz), new_time=HORIZONS, bin_count=5, **outcome)
    print("Integrated calibration index at 1, 2 and 3 years:", ici.numpy().round(3))
    calibration.plot_calibration(figure.subplots(), alpha=None)
    figure.savefig(output_directory / "calibration.png")

    shapes = {"x": {0: "patients", 1: "visits"}, "length": {0: "patients"}}
    example = torch.zeros(4, 2, 3), torch.tensor([1, 2, 1, 2])
    program = torch.onnx.export(model, example, dynamic_shapes=shapes, dynamo=True)
    assert program is not None
    program.save(output_directory / "forecaster.onnx")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output-directory", type=Path, default="build/visits_to_onnx")
    main(parser.parse_args().output_directory)
