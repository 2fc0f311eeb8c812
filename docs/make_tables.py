"""Rewrites the tables of docs/performance.md from the JSON file of a benchmark run.

A run on the CPU replaces the CPU tables, and a run on a GPU replaces the GPU table.
"""

import argparse
from dataclasses import replace
from pathlib import Path

from bench.results import Run, format_header, load_run

PAGE = Path(__file__).with_name("performance.md")

# The workloads of the leading table, with their descriptions.
_HEADLINES = {
    "vector 200": "Cox loss, a batch of 200",
    "vector 5000": "Cox loss, a batch of 5,000",
    "vector 1.3e6, days": "Cox loss, 1.3 million rows, times in days",
    "vector 1.3e6, days, start": "The same with (start, stop] rows",
    "square 4500": "Extended Cox loss, 4,500 x 4,500 log hazards",
    "flexible 3000 x 101": "Flexible loss, 3,000 rows at 101 times",
    "flexible 300000 x 150": "Flexible loss, 300,000 rows at 150 times",
    "training step, vector 4096": "A training step of a small network, 4,096 rows",
    "C-index 1e5": "C-index, 100,000 rows",
    "AUC 1e5 x 100": "AUC, 100,000 rows at 100 times",
    "Brier 1e5 x 100": "Brier score, 100,000 rows at 100 times",
    "Kaplan-Meier 1e6": "Kaplan-Meier, a million rows",
    "fit_cox 1e5 x 20": "A linear Cox fit, 100,000 rows by 20 columns",
}


def _format_sections(run: Run) -> dict[str, str]:
    if run.on_gpu:
        return {"gpu": run.format_table()}
    results = {result.name: result for result in run.results}
    headlines = [
        replace(results.pop(name), name=description).format_row(on_gpu=False)
        for name, description in _HEADLINES.items()
    ]
    others = [result.format_row(on_gpu=False) for result in results.values()]
    header = format_header(on_gpu=False)
    return {
        "headlines": "\n".join([f"{run.format_title()}.\n", header, *headlines]),
        "cpu": "\n".join([header, *others]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m docs.make_tables", description=__doc__)
    parser.add_argument("results", type=Path, help="written by `python -m bench --output`")
    page = PAGE.read_text()
    for name, table in _format_sections(load_run(parser.parse_args().results)).items():
        begin, end = f"<!-- begin {name} -->\n", f"\n<!-- end {name} -->"
        page = page[: page.index(begin)] + begin + table + page[page.index(end) :]
    PAGE.write_text(page)


if __name__ == "__main__":
    main()
