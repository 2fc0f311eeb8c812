"""The pair-counting kernels of each backend, against a count of all pairs and against the CPU."""

import pytest
import torch
from torch.testing import assert_close

from survext import _core
from survext._backend import launch
from survext._common.outcomes import Outcomes
from survext.metrics._functional.pairs import build_comparable_pairs, compute_pair_sums
from survext.ops.concordance import compute_pair_totals
from survext.ops.risk_sets import build_risk_sets
from tests.support.input_factories import COX_OPTIONS, make_outcome_columns, make_outcomes
from tests.support.pair_counts import compute_comparable_mask, compute_pair_masks


def run_kernel(device, outcomes, score, tolerance=0.0, transitive=False, weights=(None, None)):
    pairs = build_comparable_pairs(outcomes.to(torch.device(device)), tolerance, transitive)
    weights = [None if weight is None else weight.to(device) for weight in weights]
    return compute_pair_sums(pairs, score.to(device)[:, None], *weights, True).cpu()


def count_all_pairs(outcomes, score, tolerance=0.0, transitive=False, weights=(None, None)):
    score = score.double()
    if transitive:
        values, order = score.sort()
        is_new_chain = values.diff(prepend=values[:1]) > tolerance
        score, tolerance = is_new_chain.cumsum(0)[order.argsort()].double(), 0
    comparable = compute_comparable_mask(**outcomes._asdict())
    masks = compute_pair_masks(score.expand(len(score), -1), comparable, tolerance)
    event_weight, partner_weight = (torch.ones_like(score) if w is None else w for w in weights)
    return torch.stack([(masks @ partner_weight).T, (event_weight @ masks).T])


@pytest.mark.parametrize(("tolerance", "transitive"), [(0, False), (0.03, False), (0.02, True)])
@pytest.mark.parametrize("distinct_time_count", [None, 5])
@pytest.mark.parametrize("options", [(), ("strata",), ("start",), COX_OPTIONS[-1]], ids="+".join)
def test_matches_count_of_all_pairs(
    native_backend, options, distinct_time_count, tolerance, transitive
):
    """Some scores are tied and some are not. The AUC passes negative weights."""
    outcomes = Outcomes(**make_outcomes(131, options, distinct_time_count))
    arguments = torch.randn(131).round(decimals=2), tolerance, transitive
    weights = torch.randn(2, 131).double() if distinct_time_count else (None, None)
    actual = run_kernel(native_backend.device, outcomes, *arguments, weights)
    assert_close(actual, count_all_pairs(outcomes, *arguments, weights), rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    "score",
    [
        torch.tensor(
            [1 + 2e-16 * k for k in (3, 1, 0, 2, 1)] + [-1e300, 1e300], dtype=torch.double
        ),
        torch.tensor([2**40 + k for k in (3, 1, 0, 2, 1)] + [-5, 0]),
        torch.tensor([2**30 + k for k in (3, 1, 0, 2, 1)] + [-5, 0], dtype=torch.int32),
        torch.tensor([0.0, torch.inf, -0.0, -torch.inf, torch.inf, -1e-40, -torch.inf]),
        torch.tensor([3, -1, 2, 2, -4, 0, 1], dtype=torch.bfloat16),
        torch.tensor([3, -1, 2, 2, -4, 0, 1], dtype=torch.float16),
        torch.tensor([True, False, True, True, False, False, True]),
        torch.zeros(1).expand(7),
    ],
    ids=lambda score: str(score.dtype),
)
def test_orders_scores_of_each_dtype_exactly(native_backend, score):
    outcomes = Outcomes(torch.ones(7), torch.arange(7))
    actual = run_kernel(native_backend.device, outcomes, score)
    assert torch.equal(actual, count_all_pairs(outcomes, score))


@pytest.mark.parametrize("event", [[1], [0], [0, 0, 0], [1, 1, 1]])
def test_cohort_without_pairs_has_zero_sums(native_backend, event):
    outcomes = Outcomes(torch.tensor(event), torch.ones(len(event)))
    actual = run_kernel(native_backend.device, outcomes, torch.randn(len(event)))
    assert torch.equal(actual, torch.zeros(2, len(event), 3).double())


def test_nan_score_matters_only_in_a_risk_set(native_backend):
    outcomes = Outcomes(torch.tensor([0, 1, 1, 0]), torch.arange(4))
    score = torch.tensor([-torch.nan, 2, 0, 1])
    actual = run_kernel(native_backend.device, outcomes, score)
    assert torch.equal(actual, count_all_pairs(outcomes, score.nan_to_num()))
    assert run_kernel(native_backend.device, outcomes, score.flip(0)).isnan().all()


def select_cpu_kernels(monkeypatch):
    backend = _core.Backend(_core.get_cpu_targets()[0], launch.CPU)
    monkeypatch.setattr(launch, "cpu_backend", launch.attach_violation_flags(backend))


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("options", "distinct_time_count", "dtype"),
    [((), None, torch.float32), (COX_OPTIONS[-1], 40, torch.float64)],
)
def test_many_blocks_match_cpu_kernel(
    native_backend, monkeypatch, options, distinct_time_count, dtype
):
    outcomes = Outcomes(**make_outcomes(4201, options, distinct_time_count))
    score = torch.randn(4201, dtype=dtype).round(decimals=3)
    weights = torch.rand(2, 4201).double()
    actual = run_kernel(native_backend.device, outcomes, score, weights=weights)
    select_cpu_kernels(monkeypatch)
    assert_close(actual, run_kernel("cpu", outcomes, score, weights=weights), rtol=0, atol=1e-9)


@pytest.mark.sanitize
def test_totals_of_two_long_columns_match_cpu_kernel(native_backend, monkeypatch):
    """On CUDA, all the blocks count each column in turn."""
    inputs = make_outcome_columns(4201, 2, ("strata",), 8, False)
    score, outcomes = inputs.pop("log_hz").float(), Outcomes(**inputs)

    def compute_totals(device):
        return compute_pair_totals(
            score.to(device),
            risk_sets=build_risk_sets(outcomes.to(torch.device(device))),
            has_start=False,
            has_strata=True,
            tolerance=0,
            event_weight=None,
            partner_weight=None,
        ).cpu()

    actual = compute_totals(native_backend.device)
    select_cpu_kernels(monkeypatch)
    assert torch.equal(actual, compute_totals("cpu"))


@pytest.mark.parametrize("options", [(), COX_OPTIONS[-1]], ids="+".join)
def test_million_rows_match_cpu_and_repeat_exactly(gpu, options):
    row_count = 1_000_003
    outcomes, score = Outcomes(**make_outcomes(row_count, options)), torch.randn(row_count)
    assert torch.equal(run_kernel(gpu, outcomes, score), run_kernel("cpu", outcomes, score))
    weights = torch.rand(2, row_count).double()
    first, second = (run_kernel(gpu, outcomes, score, weights=weights) for _ in range(2))
    assert torch.equal(first, second)
    assert_close(first, run_kernel("cpu", outcomes, score, weights=weights), rtol=0, atol=1e-6)
