"""Times survext beside its peers, checks that the values agree, and prints a Markdown table."""

import argparse
import re
from pathlib import Path

import torch

from bench import results, runner, sweep


def run_sweep(args: argparse.Namespace) -> None:
    runner.suppress_warnings()
    comparisons = [
        comparison
        for loss_name, shapes in sweep.SHAPES.items()
        for row_count, column_count in shapes
        if re.search(args.only, f"{loss_name} {row_count}")
        for comparison in sweep.compare_variants(
            loss_name, row_count, column_count, args.device, args.seconds / 10
        )
    ]
    comparisons.sort(key=lambda comparison: comparison.fraction_of_limit, reverse=True)
    print(sweep.TABLE_HEADER, *(comparison.format_row() for comparison in comparisons), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--only", default="", help="a regular expression for the workloads' names")
    parser.add_argument("--skip", nargs="*", default=[], help="the names of peers to omit")
    parser.add_argument("--no-peers", action="store_true", help="omit every peer")
    parser.add_argument("--seconds", type=float, default=1, help="per implementation")
    parser.add_argument("--output", type=Path, help="a JSON file, rewritten after each workload")
    parser.add_argument("--commit", default=results.get_commit(), help="to record in the output")
    parser.add_argument("--sweep", action="store_true", help="rank every option of every loss")
    args = parser.parse_args()

    run = results.start_run(args.device, args.commit)
    print(run.format_title(), end="\n\n")
    if args.sweep:
        return run_sweep(args)
    print(results.format_header(run.on_gpu), flush=True)
    skipped_peers = None if args.no_peers else args.skip
    for result in runner.run_workloads(args.only, args.device, args.seconds, skipped_peers):
        print(result.format_row(run.on_gpu), flush=True)
        run.results.append(result)
        if args.output:
            run.save(args.output)


if __name__ == "__main__":
    main()
