"""The losses, forward and backward, with default arguments."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from bench import peers, scale
from bench.workload import Implementation, Inputs, Peer, Workload, make_cohort
from survext import neg_log_likelihood, neg_log_likelihood_weibull, neg_partial_log_likelihood

DAYS = 3650
_cox_loss = neg_partial_log_likelihood
_breslow_loss = partial(_cox_loss, ties_method="breslow", reduction="event_mean")
make_loss_workload = partial(Workload, is_capturable=True)


def select_arguments(formula: Implementation, *names: str) -> Implementation:
    """Passes only `log_hz`, `event`, `time` and `names` to `formula`, by position."""
    return lambda **inputs: formula(*(inputs[name] for name in ("log_hz", "event", "time", *names)))


def make_compiled_peer(
    formula: Implementation, expected: Implementation | None, *names: str
) -> Peer:
    compiled = torch.compile(formula, dynamic=False, fullgraph=True)
    return Peer("compiled", select_arguments(compiled, *names), expected)


def _make_torchsurv_peer(function: str, expected: Implementation | None, *names: str) -> Peer:
    loss = peers.import_lazily("torchsurv", function)
    return Peer("TorchSurv", select_arguments(loss, *names), expected)


make_pycox_peer = partial(Peer, "pycox", select_arguments(peers.compute_pycox_loss))
make_compiled_square_peer = partial(make_compiled_peer, peers.compute_square_loss, _breslow_loss)
make_compiled_flexible_peer = partial(
    make_compiled_peer, peers.compute_flexible_loss, neg_log_likelihood, "eval_time"
)
_make_torchsurv_cox_peer = partial(_make_torchsurv_peer, "neg_partial_log_likelihood")
COPY = Peer("copy", lambda log_hz, **_: log_hz.detach().clone())


def _list_vector_workloads(on_gpu: bool) -> Iterator[Workload]:
    for n in (256, 4096, 50_001) if on_gpu else (200, 5000, 50_001):
        small_peers = [make_pycox_peer(_breslow_loss), _make_torchsurv_cox_peer(_cox_loss)]
        yield make_loss_workload(f"vector {n}", partial(make_cohort, n), _cox_loss, small_peers)
    make_large = partial(make_cohort, 1_300_000)
    yield make_loss_workload(
        "vector 1.3e6", make_large, _cox_loss, [make_pycox_peer(_breslow_loss)]
    )
    # The remaining values are not compared: both peers mishandle ties, which 1e7 float32 times
    # also have, and pycox has no `start`.
    if on_gpu:
        make_largest = partial(make_cohort, 10**7)
        yield make_loss_workload("vector 1e7", make_largest, _cox_loss, [make_pycox_peer()])
    yield make_loss_workload(
        "vector 1.3e6, days",
        partial(make_large, days=DAYS),
        _cox_loss,
        [make_pycox_peer(), _make_torchsurv_cox_peer(None)],
    )
    for name, days in (("vector 1.3e6", 0), ("vector 1.3e6, days", DAYS)):
        with_start = partial(make_large, options=("start",), days=days)
        yield make_loss_workload(f"{name}, start", with_start, _cox_loss, [make_pycox_peer()])
        yield make_loss_workload(
            f"{name}, RiskSets",
            partial(make_large, days=days),
            scale.PresortedLoss(),
            [make_pycox_peer()],
        )


def _list_square_workloads(on_gpu: bool) -> Iterator[Workload]:
    for n in (127, 1023, 30_000 if on_gpu else 4500):
        square_peers = [make_compiled_square_peer(), _make_torchsurv_cox_peer(_cox_loss), COPY]
        yield make_loss_workload(f"square {n}", partial(make_cohort, n, n), _cox_loss, square_peers)


def _make_grid_factory(n: int, columns: int, *options: str) -> Callable[[], Inputs]:
    return partial(make_cohort, n, columns, ("eval_time", *options))


def _list_grid_workloads(large_row_count: int) -> Iterator[Workload]:
    for n, columns in ((4096, 128), (100_003, 21), (large_row_count, 150)):
        make_inputs = _make_grid_factory(n, columns)
        yield make_loss_workload(f"grid {n} x {columns}", make_inputs, _cox_loss, [COPY])
    factories: dict[str, Callable[[], Inputs]] = {
        "start": _make_grid_factory(large_row_count, 150, "start"),
        "transposed": partial(
            make_cohort, large_row_count, 150, ("eval_time",), layout="transposed"
        ),
    }
    for option, make_inputs in factories.items():
        name = f"grid {large_row_count} x 150, {option}"
        yield make_loss_workload(name, make_inputs, _cox_loss, [COPY])


def _list_flexible_workloads(large_row_count: int) -> Iterator[Workload]:
    # TorchSurv omits the last cell of each row, so its value is not compared.
    torchsurv = _make_torchsurv_peer("neg_log_likelihood", None, "eval_time")
    for n, columns in ((64, 20), (3000, 101), (500_000, 7), (large_row_count, 150)):
        yield make_loss_workload(
            f"flexible {n} x {columns}",
            _make_grid_factory(n, columns),
            neg_log_likelihood,
            [make_compiled_flexible_peer(), *[torchsurv] * (n <= 3000), COPY],
        )

    def make_per_row_inputs() -> Inputs:
        inputs = _make_grid_factory(500_000, 7)()
        return inputs | {"eval_time": inputs["eval_time"] * (1 + torch.rand(500_000, 1))}

    name = "flexible 500000 x 7, per-row grids"
    yield make_loss_workload(name, make_per_row_inputs, neg_log_likelihood, [COPY])


def _list_weibull_workloads() -> Iterator[Workload]:
    def make_inputs(n: int) -> Inputs:
        return {**make_cohort(n), "log_hz": torch.randn(n, 2) / 4}

    loss = select_arguments(neg_log_likelihood_weibull)
    weibull_peers = [
        Peer("plain", select_arguments(peers.compute_weibull_loss), loss),
        make_compiled_peer(peers.compute_weibull_loss, loss),
        _make_torchsurv_peer("neg_log_likelihood_weibull", loss),
    ]
    for label, n in {"1e3": 1000, "1e6": 10**6}.items():
        yield Workload(f"Weibull {label}", partial(make_inputs, n), loss, weibull_peers)


def list_workloads(device: torch.device) -> Iterator[Workload]:
    on_gpu = device.type == "cuda"
    large_row_count = 10**6 if on_gpu else 300_000
    yield from _list_vector_workloads(on_gpu)
    yield from _list_square_workloads(on_gpu)
    yield from _list_grid_workloads(large_row_count)
    yield from _list_flexible_workloads(large_row_count)
    yield from _list_weibull_workloads()
