"""Times every loss under every option, size and layout, relative to a limit for each.

The default configuration may take half the time of its best peer. A variant may take a stated
multiple of the default configuration's time.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from bench import losses
from bench.measure import Call, measure_median_seconds
from bench.runner import make_batches, make_call
from bench.workload import Implementation, Workload, make_cohort
from survext import neg_log_likelihood, neg_partial_log_likelihood

# The (row count, column count) pairs of each loss.
SHAPES: dict[str, list[tuple[int, int | None]]] = {
    "vector": [(33, None), (1001, None), (65_537, None), (2_000_003, None)],
    "square": [(33, 33), (777, 777), (5003, 5003)],
    "grid": [(33, 21), (200_003, 5), (100_003, 150), (4001, 5000)],
    "flexible": [(33, 21), (200_003, 5), (100_003, 150), (4001, 5000)],
}
# Each variant's limit on the time ratio, and its arguments of `make_cohort`.
_INPUT_VARIANTS: dict[str, tuple[float, dict[str, Any]]] = {
    "bfloat16": (1, {"dtype": torch.bfloat16}),
    "float16": (1, {"dtype": torch.float16}),
    "float64": (2.5, {"dtype": torch.float64}),
    "sorted": (1.5, {"options": ("sorted",)}),
    "1% events": (1.5, {"events": 0.01}),
    "all events": (1.5, {"events": 1}),
    "100 times": (1.5, {"days": 100}),
    "all tied": (1.5, {"days": 1}),
    "1 stratum": (1.5, {"strata": 1}),
    "10,000 strata": (1.5, {"strata": 10_000}),
    "weight": (1.5, {"options": ("weight",)}),
    "start": (2.5, {"options": ("start",)}),
    "transposed": (2, {"layout": "transposed"}),
    "expanded": (2, {"layout": "expanded"}),
}
_INAPPLICABLE_ARGUMENT = {"vector": "layout", "flexible": "strata"}
TABLE_HEADER = "| Configuration | ms | Time ratio | Limit |\n|---|--:|---|--:|"


class Comparison(NamedTuple):
    name: str
    seconds: float
    baseline_name: str
    ratio: float  # `seconds` divided by the baseline's time.
    max_ratio: float

    @property
    def fraction_of_limit(self) -> float:
        return self.ratio / self.max_ratio

    def format_row(self) -> str:
        ratio = f"{self.ratio:.2f} of {self.baseline_name}"
        return f"| {self.name} | {self.seconds * 1e3:.3g} | {ratio} | {self.max_ratio} |"


def _list_variants(
    loss_name: str, loss: Implementation
) -> Iterator[tuple[str, float, Implementation, dict[str, Any]]]:
    """Yields (name, limit on the time ratio, implementation, arguments of `make_cohort`)."""
    for name, (max_ratio, arguments) in _INPUT_VARIANTS.items():
        if _INAPPLICABLE_ARGUMENT.get(loss_name) not in arguments:
            yield name, max_ratio, loss, arguments
    yield "terms", 1.5, lambda **inputs: loss(**inputs, reduction="none").sum(), {}
    yield "compiled", 1.5, torch.compile(loss, fullgraph=True), {}
    if loss_name != "flexible":
        yield "Breslow", 1.5, partial(loss, ties_method="breslow"), {"days": 100}


def compare_variants(
    loss_name: str, row_count: int, column_count: int | None, device: torch.device, budget: float
) -> Iterator[Comparison]:
    """Times one loss at one shape: the default configuration, and then each variant."""
    is_flexible = loss_name == "flexible"
    loss: Implementation = neg_log_likelihood if is_flexible else neg_partial_log_likelihood
    label = f"{loss_name} {row_count}" + (f" x {column_count}" if column_count else "")
    grid_options = ("eval_time",) if loss_name in ("grid", "flexible") else ()

    def prepare_call(
        implementation: Implementation, options: tuple[str, ...] = (), **arguments: Any
    ) -> Call:
        options += grid_options
        make_inputs = partial(make_cohort, row_count, column_count, options, **arguments)
        batches = make_batches(Workload(label, make_inputs, implementation), device)
        return make_call(implementation, batches)

    def compare(
        name: str, call: Call, baseline_name: str, baseline_call: Call, max_ratio: float
    ) -> Comparison:
        seconds, baseline_seconds = measure_median_seconds([call, baseline_call], device, budget)
        return Comparison(name, seconds, baseline_name, seconds / baseline_seconds, max_ratio)

    torch.compiler.reset()
    default_call = prepare_call(loss)
    if loss_name == "grid" and column_count and row_count * column_count < 10**7:
        # The sort takes longer than reading so small a matrix, so a copy is no useful baseline.
        vector_workload = Workload(label, partial(make_cohort, row_count), loss)
        vector_call = make_call(loss, make_batches(vector_workload, device))
        yield compare(label, default_call, "the vector form", vector_call, 2 + column_count / 50)
    else:
        peer, max_ratio = {
            "vector": (losses.make_pycox_peer(), 0.5),
            "square": (losses.make_compiled_square_peer(), 0.5),
            "grid": (losses.COPY, 1),
            "flexible": (losses.make_compiled_flexible_peer(), 0.5),
        }[loss_name]
        yield compare(label, default_call, peer.name, prepare_call(peer.implementation), max_ratio)
    for name, max_ratio, implementation, arguments in _list_variants(loss_name, loss):
        call = prepare_call(implementation, **arguments)
        yield compare(f"{label}, {name}", call, "the default", default_call, max_ratio)
