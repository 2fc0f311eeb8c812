"""The Cox loss of many outcomes, forward and backward."""

from collections.abc import Iterator
from functools import partial

import torch

from bench import peers, scale
from bench.losses import DAYS, make_loss_workload
from bench.workload import Inputs, Peer, Workload, make_cohort
from survext import neg_partial_log_likelihood

_breslow_loss = partial(neg_partial_log_likelihood, ties_method="breslow", reduction="event_mean")


def make_outcome_columns(
    n: int, outcome_count: int, days: int = 0, shares_time: bool = False
) -> Inputs:
    cohorts = [make_cohort(n, days=days) for _ in range(outcome_count)]
    inputs = {name: torch.stack([cohort[name] for cohort in cohorts], 1) for name in cohorts[0]}
    return {**inputs, "time": cohorts[0]["time"]} if shares_time else inputs


def list_workloads(device: torch.device) -> Iterator[Workload]:
    batched = Peer("batched", peers.compute_batched_loss, _breslow_loss)
    for n, outcome_count in ((50, 1000), (128, 1000), (4000, 1000), (500_001, 3)):
        name, make_inputs = (
            f"outcomes {n} x {outcome_count}",
            partial(make_outcome_columns, n, outcome_count),
        )
        yield make_loss_workload(name, make_inputs, neg_partial_log_likelihood, [batched])
        yield make_loss_workload(
            f"{name}, shared time",
            partial(make_inputs, shares_time=True),
            neg_partial_log_likelihood,
            [batched],
        )
    make_inputs = partial(make_outcome_columns, 4000, 1000)
    yield make_loss_workload(
        "outcomes 4000 x 1000, RiskSets", make_inputs, scale.PresortedLoss(), [batched]
    )
    yield make_loss_workload(  # The peer ignores ties, so its value is not compared.
        "outcomes 4000 x 1000, days",
        partial(make_inputs, days=DAYS),
        neg_partial_log_likelihood,
        [Peer("batched", peers.compute_batched_loss)],
    )
