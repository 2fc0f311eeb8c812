"""Runs everything that needs a real GPU, on a module that is already built, within a time limit.

The steps run in order of importance. Each writes a log, and `report.md` is rewritten after each, so
an interrupted run keeps what it has finished. `cuda.json` holds the benchmark results, from which
`python -m docs.make_tables` generates the GPU table of the docs.
"""

import argparse
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

import torch

from bench import results
from survext import _core

_DEFAULT_WORKLOADS = (
    "^(vector|square|grid|flexible|piecewise|discrete|outcomes|three causes [12]|Fine-Gray [12]"
    "|Weibull|fit_cox 1e5 x 20, robust|C-index (1e6|of outcomes|of curves 1e5)|(AUC|Brier).* 1e6)"
)
_TUNING_WORKLOADS = r"^(vector (4096|50001|1\.3e6|1e7)$|square 30000|(grid|flexible) \d{4,} x)"
_LOG_TAIL_LINE_COUNT = 30


@dataclass
class Step:
    name: str
    timeout: float  # In seconds.
    commands: list[str]  # Shell commands, which run concurrently.
    is_sequential: bool = False  # For timings, which need the GPU to themselves.


@dataclass
class Report:
    title: str
    path: Path
    sections: list[str] = field(default_factory=list)

    def append(self, section: str) -> None:
        print(section, flush=True)
        self.sections.append(section)
        self.path.write_text("\n\n".join([f"# {self.title}", *self.sections]) + "\n")


def _list_steps(args: argparse.Namespace, build_directory: Path) -> list[Step]:
    python, output = shlex.quote(sys.executable), shlex.quote(str(args.output))
    pytest = f"{python} -m pytest -q --backend cuda"
    bench = f"{python} -m bench --device cuda --commit {shlex.quote(args.commit)}"
    bench += "" if find_spec("torchsurv") else " --skip TorchSurv"
    # Without torch's caching allocator, each tensor is an allocation whose bounds can be checked.
    sanitizer = "PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 --tool"
    programs = {build_directory / source.stem: source for source in args.programs}
    worker_count = max(2, (os.cpu_count() or 1) - 4)
    return [
        Step(
            "tests",
            90,
            [
                f"OMP_NUM_THREADS=1 {pytest} -n {worker_count}",
                # Meanwhile, compile the peers into torch.compile's cache, and the programs.
                *(
                    f"{bench} --seconds 0.001 --only '^{name}' > /dev/null"
                    for name in ("square", "flexible")
                ),
                *(
                    f"nvcc -O3 -std=c++17 --extended-lambda -arch=native {source} -o {program}"
                    for program, source in programs.items()
                ),
            ],
        ),
        Step(
            "examples",
            45,
            [
                f"{python} -m examples.pbc --device cuda --plot {build_directory}/pbc.png",
                f"{python} -m examples.million_patients --device cuda",
            ],
        ),
        Step(
            "benchmark",
            70,
            [f"{bench} --seconds 0.1 --only '{args.only}' --output {output}/cuda.json"],
        ),
        Step(
            "candidates",
            45,
            [
                f"SURVEXT_CUDA_CANDIDATE={index} {bench} --no-peers --seconds 0.03 "
                f"--only '{_TUNING_WORKLOADS}' --output {output}/candidate_{index}.json > /dev/null"
                for index in range(1, _core.CUDA_CANDIDATE_COUNT)
            ],
            is_sequential=True,
        ),
        Step("programs", 30, [str(program) for program in programs], is_sequential=True),
        Step(
            "sanitizers",
            120,
            [
                *(
                    f"{sanitizer} {tool} --kernel-name kns=survext {pytest} -m sanitize"
                    for tool in ("memcheck", "racecheck", "synccheck")
                ),
                # initcheck must also see torch's kernels, or it reports their output as unwritten.
                f"{sanitizer} initcheck --check-api-memory-access no {pytest} -m sanitize",
            ],
        ),
    ]


def _run_concurrently(commands: list[str], deadline: float) -> list[tuple[str, str, str]]:
    """Returns (command, status, output) for each. The deadline is on `time.monotonic`."""
    running = []
    for command in commands:
        log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115  Closed below.
        environment = os.environ | {"PYTHONUNBUFFERED": "1"}
        process = subprocess.Popen(
            command, shell=True, stdout=log, stderr=log, env=environment, start_new_session=True
        )
        running.append((command, process, log))
    finished = []
    for command, process, log in running:
        try:
            exit_code = process.wait(max(0, deadline - time.monotonic()))
            status = "passed" if exit_code == 0 else f"failed with exit code {exit_code}"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            status = "timed out"
        with log:
            log.seek(0)
            finished.append((command, status, log.read()))
    return finished


def _run_step(step: Step, deadline: float, report: Report, log_path: Path) -> bool:
    """Returns whether every command passed."""
    begin = time.monotonic()
    deadline = min(deadline, begin + step.timeout)
    groups = [[command] for command in step.commands] if step.is_sequential else [step.commands]
    finished = [outcome for group in groups for outcome in _run_concurrently(group, deadline)]
    lines = [f"## {step.name}, {time.monotonic() - begin:.0f} s"]
    with log_path.open("a") as log:
        for command, status, output in finished:
            log.write(f"$ {command}\n{output}{status}\n\n")
            tail = "\n".join(output.splitlines()[-_LOG_TAIL_LINE_COUNT:])
            lines += [f"\n`{command}` {status}.", *[f"\n```\n{tail}\n```"] * bool(tail)]
    report.append("\n".join(lines))
    return all(status == "passed" for _, status, _ in finished)


def _format_kernel_times(paths: list[Path]) -> str:
    """Tabulates each kernel's microseconds, with one column for each results file."""
    runs = [{result.name: result for result in results.load_run(path).results} for path in paths]
    rows = [["Workload", "Kernel", *(path.stem for path in paths)], ["---"] * (2 + len(paths))]
    for name, result in runs[0].items():
        for kernel in result.kernel_seconds:
            seconds = [
                run[name].kernel_seconds.get(kernel) if name in run else None for run in runs
            ]
            rows.append([name, kernel, *("" if s is None else f"{s * 1e6:.0f}" for s in seconds)])
    return "## Microseconds in each kernel\n\n" + "\n".join(f"| {' | '.join(r)} |" for r in rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu_suite", description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("build/gpu"), help="a directory")
    parser.add_argument("--timeout", type=float, default=300, help="for all steps, in seconds")
    parser.add_argument("--steps", nargs="*", help="the names of the steps to run; default: all")
    parser.add_argument(
        "--only", default=_DEFAULT_WORKLOADS, help="selects the benchmark's workloads"
    )
    parser.add_argument("--commit", default=results.get_commit(), help="to record in the results")
    parser.add_argument(
        "--programs", type=Path, nargs="*", default=[], help="standalone .cu files to also run"
    )
    args = parser.parse_args()
    if not torch.cuda.is_available() or not _core.CUDA_VERSION:
        parser.error("this needs a GPU, a CUDA build of torch, and survext built with CUDA")

    deadline = time.monotonic() + args.timeout
    args.output.mkdir(parents=True, exist_ok=True)
    for stale_path in [*args.output.glob("c*.json"), *args.output.glob("steps.log")]:
        stale_path.unlink()
    title = results.start_run(torch.device("cuda"), args.commit).format_title()
    report = Report(title, args.output / "report.md")
    with tempfile.TemporaryDirectory() as build_directory:
        passed = [
            _run_step(step, deadline, report, args.output / "steps.log")
            for step in _list_steps(args, Path(build_directory))
            if step.commands and (args.steps is None or step.name in args.steps)
        ]
    if paths := [*args.output.glob("cuda.json"), *sorted(args.output.glob("candidate_*.json"))]:
        report.append(_format_kernel_times(paths))
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
