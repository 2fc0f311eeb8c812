"""The results of a benchmark run, as a JSON file and as a Markdown table."""

import json
import platform
import re
import subprocess
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
import torch

import survext


def format_number(value: float) -> str:
    return np.format_float_positional(value, 3 if value >= 1 else 2, fractional=False, trim="-")


@dataclass
class Result:
    name: str
    seconds: float
    peak_bytes: int
    ratios: dict[str, float]  # Each peer's time divided by survext's.
    graph_seconds: float | None = None  # On CUDA, for a workload that a graph can capture.
    kernel_seconds: dict[str, float] = field(default_factory=dict)  # Likewise.

    def format_row(self, on_gpu: bool) -> str:
        graph = "" if self.graph_seconds is None else format_number(self.graph_seconds * 1e3)
        cells = [
            self.name,
            format_number(self.seconds * 1e3),
            *[graph] * on_gpu,
            format_number(self.peak_bytes / 1e6),
            ", ".join(f"{peer} {format_number(ratio)}x" for peer, ratio in self.ratios.items()),
        ]
        return f"| {' | '.join(cells)} |"


def format_header(on_gpu: bool) -> str:
    columns = ["ms", *["Graph ms"] * on_gpu, "Peak MB"]
    return (
        f"| Workload | {' | '.join(columns)} | Each peer's time over survext's |\n"
        f"|---|{'--:|' * len(columns)}---|"
    )


@dataclass
class Run:
    commit: str
    hardware: str
    torch_version: str
    on_gpu: bool
    results: list[Result] = field(default_factory=list)

    def format_title(self) -> str:
        return f"{self.hardware}; torch {self.torch_version}; commit {self.commit}"

    def format_table(self) -> str:
        rows = [result.format_row(self.on_gpu) for result in self.results]
        return "\n".join([f"{self.format_title()}.\n", format_header(self.on_gpu), *rows])

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(asdict(self), indent=1) + "\n")


def load_run(path: Path) -> Run:
    fields = json.loads(path.read_text())
    return Run(**fields | {"results": [Result(**result) for result in fields["results"]]})


def _describe_hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text() if cpuinfo.exists() else "")
    name = model[1] if model else platform.machine()
    return f"{name}, {survext.build_info()['cpu']}, {torch.get_num_threads()} threads"


def get_commit() -> str:
    command = "git describe --always --dirty --exclude '*'"
    git = subprocess.run(command, shell=True, capture_output=True, text=True)
    return git.stdout.strip() or "unknown"


def start_run(device: torch.device, commit: str) -> Run:
    return Run(commit, _describe_hardware(device), torch.__version__, device.type == "cuda")
