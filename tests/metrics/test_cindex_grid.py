"""The concordance index of (n, K) risks with `eval_time`."""

import pickle

import pytest
import torch
from torch.testing import assert_close

from survext import ConcordanceIndex, get_ipcw
from survext.metrics._functional import cindex_arguments
from tests.support.backends import move_to_device
from tests.support.input_factories import COX_OPTIONS, make_outcomes
from tests.support.metric_inputs import get_standard_error
from tests.support.pair_counts import compute_comparable_mask, compute_pair_masks


def expand_to_square(estimate, eval_time, time):
    """Returns (n, n), with the risks at time[i] in column i."""
    return estimate[:, ((eval_time <= time[:, None]).sum(1) - 1).clamp_min(0)]


def define_index(estimate, eval_time, time, pair_weight, tied_tol=0):
    """Returns the index as a function of the case weights."""
    risk = expand_to_square(estimate, eval_time, time).T
    concordant, tied, comparable = compute_pair_masks(risk, pair_weight > 0, tied_tol) * pair_weight
    return lambda weight: weight @ (concordant + tied / 2) @ weight / (weight @ comparable @ weight)


def assert_matches_definition(cindex, actual, define, estimate, case_weight):
    """Checks the value, the standard error, a resample and a permutation."""
    compute_index, device = define(estimate), actual.device
    assert_close(actual.cpu(), compute_index(case_weight), rtol=1e-12, atol=0)
    influence = case_weight * torch.autograd.functional.jacobian(compute_index, case_weight)
    assert get_standard_error(cindex).item() == pytest.approx(influence.norm().item(), rel=1e-9)
    counts, permutation = torch.randint_like(case_weight, 3), torch.randperm(len(estimate))
    result = cindex._get_result()
    resampled = result.compute_resampled(counts.to(device))[0].cpu()
    assert_close(resampled, compute_index(counts * case_weight), rtol=1e-12, atol=0)
    permuted = result.compute_permuted(permutation)[0].cpu()
    assert_close(permuted, define(estimate[permutation])(case_weight), rtol=1e-12, atol=0)


def check_random_cohort(device, row_count, options, distinct_time_count, eval_time, tied_tol):
    inputs = make_outcomes(row_count, options, distinct_time_count)
    inputs |= {name: inputs[name].double() for name in ("time", "start") if name in inputs}
    case_weight, time = inputs.pop("weight", None), inputs["time"]
    estimate = torch.randn(len(eval_time), row_count).round(decimals=1).T
    weight, tmax = torch.rand(row_count).double(), 9
    pair_weight = compute_comparable_mask(**inputs) * (weight**2 * (time < tmax))[:, None]
    inputs |= {"weight": weight, "tmax": tmax, "case_weight": case_weight, "eval_time": eval_time}
    cindex = ConcordanceIndex(tied_tol)
    actual = cindex(estimate.to(device), **move_to_device(inputs, device))
    assert_matches_definition(
        cindex,
        actual,
        lambda values: define_index(values, eval_time, time, pair_weight, tied_tol),
        estimate,
        torch.ones_like(time) if case_weight is None else case_weight.double(),
    )


@pytest.mark.parametrize(
    ("distinct_time_count", "eval_time", "tied_tol"),
    [
        (None, torch.tensor([2.0, 3, 3.001, 7]), 0),
        (None, torch.linspace(0, 12, 70).double(), 0.25),
        (10, torch.arange(1, 11), 0),
        (10, torch.tensor([0.5, 3, 6.5]), 0.25),
    ],
    ids=["coarse_grid", "square_shape", "every_year", "some_years"],
)
@pytest.mark.parametrize("options", [(), ("strata",), ("start",), COX_OPTIONS[-1]], ids="+".join)
def test_matches_definition(native_backend, options, distinct_time_count, eval_time, tied_tol):
    check_random_cohort(
        native_backend.device, 70, options, distinct_time_count, eval_time, tied_tol
    )


@pytest.mark.sanitize
def test_many_blocks_match_definition(native_backend):
    eval_time = torch.linspace(0, 10, 60).double()
    check_random_cohort(native_backend.device, 601, COX_OPTIONS[-1], None, eval_time, 0)


@pytest.mark.parametrize("has_strata", [False, True])
def test_cause_matches_definition(native_backend, has_strata):
    event, time = torch.randint(4, (80,)), torch.randint(12, (80,)).double()
    strata = torch.randint(3, (80,)) if has_strata else torch.zeros(80)
    incidence, eval_time = torch.rand(80, 4, 3).round(decimals=1), torch.tensor([1, 3, 4, 8])
    weight, case_weight = torch.rand(2, 80).double() + 0.5
    is_case, is_competing = event == 2, (event == 1) | (event == 3)
    pair_weight = compute_comparable_mask(is_case, time) * weight[:, None] ** 2
    is_earlier_competing = is_case[:, None] & is_competing & (time < time[:, None])
    pair_weight += is_earlier_competing * weight[:, None] * weight
    pair_weight *= (strata[:, None] == strata) & (time[:, None] < 10)
    cindex = ConcordanceIndex()
    actual = cindex(
        incidence.to(native_backend.device),
        event,
        time,
        weight,
        tmax=10,
        strata=strata if has_strata else None,
        case_weight=case_weight,
        cause=2,
        eval_time=eval_time,
    )
    assert_matches_definition(
        cindex,
        actual,
        lambda values: define_index(values, eval_time, time, pair_weight),
        incidence[:, :, 1],
        case_weight,
    )


def test_attributes_and_tests_match_square_form():
    inputs = make_outcomes(200, ("start", "strata"), 15) | {"id": torch.arange(200) // 2}
    estimate, eval_time = torch.randn(200, 5).round(decimals=1), torch.tensor([1, 2, 6, 7, 12])
    grid, square, vector = ConcordanceIndex(), ConcordanceIndex(), ConcordanceIndex()
    value = grid(estimate, **inputs, eval_time=eval_time)
    assert value == square(expand_to_square(estimate, eval_time, inputs["time"]), **inputs)
    vector(estimate[:, 0], **inputs)
    grid = pickle.loads(pickle.dumps(grid))
    assert torch.equal(grid.estimate, estimate) and torch.equal(grid.eval_time, eval_time)
    for name in ("concordant", "tied_risk", "discordant"):
        assert torch.equal(getattr(grid, name), getattr(square, name))
    results = []
    for metric in (grid, square):
        torch.manual_seed(1)
        results.append(
            [
                metric.confidence_interval("conservative"),
                metric.confidence_interval("bootstrap", n_bootstraps=5),
                metric.p_value(),
                metric.compare(vector),
            ]
        )
    assert_close(*results)


def test_constant_columns_match_vector():
    inputs, risk = make_outcomes(20_000, distinct_time_count=300), torch.randn(20_000, 1)
    vector, grid = ConcordanceIndex(), ConcordanceIndex()
    expected = vector(risk, **inputs)
    for estimate in (risk, risk.expand(-1, 30), risk.repeat(1, 30)):
        eval_time = torch.arange(estimate.shape[1]) * 9
        assert grid(estimate, **inputs, eval_time=eval_time) == expected
        assert grid.estimate.shape == estimate.shape
        assert torch.equal(grid.concordant, vector.concordant)
        assert_close(grid.confidence_interval(), vector.confidence_interval())


def simulate_crossing_hazards(row_count, whole_years):
    """Weibull times whose shape varies, so that all the true curves cross at time 3."""
    shape = (0.7 * torch.randn(row_count).double()).exp()
    failure = 3 * torch.empty_like(shape).exponential_() ** (1 / shape)
    censoring = torch.empty_like(shape).exponential_(0.25)
    eval_time = torch.arange(1, 7) if whole_years else torch.linspace(0.1, 6, 60).double()
    if whole_years:
        failure, censoring = failure.ceil(), censoring.ceil()
    risk = 1 - (-((eval_time / 3) ** shape[:, None])).exp()
    return risk, eval_time, failure.clamp_max(100), censoring


@pytest.mark.parametrize("whole_years", [False, True])
def test_weighted_index_estimates_uncensored_value_with_crossing_hazards(whole_years):
    risk, eval_time, failure, censoring = simulate_crossing_hazards(40_000, whole_years)
    # A pair of two events in one year is not comparable. On whole years, the weight 1 / G(T-)^2
    # is still exact, since a row censored in year T is known to have survived it.
    is_counted = failure[:800, None] < failure[:800].clamp_max(6)
    ones = torch.ones(800).double()
    counted_truth = define_index(risk[:800], eval_time, failure[:800], is_counted.double())(ones)
    cindex, arguments = ConcordanceIndex(), {"tmax": 6, "eval_time": eval_time}
    assert_close(cindex(risk[:800], ones, failure[:800], **arguments), counted_truth)
    truth = cindex(risk, torch.ones(40_000), failure, **arguments)

    event, time = failure <= censoring, failure.minimum(censoring)
    assert abs(cindex(risk, event, time, get_ipcw(event, time), **arguments) - truth) < 0.005
    assert abs(cindex(risk, event, time, **arguments) - truth) > 0.01  # Censoring matters here.
    best_vector = max(
        cindex(column, event, time, get_ipcw(event, time), 6) for column in risk.T[::5]
    )
    assert best_vector < truth - 0.01

    covered_count = 0
    for rows in torch.arange(40_000).split(200):
        weight = get_ipcw(event[rows], time[rows])
        cindex(risk[rows], event[rows], time[rows], weight, **arguments)
        lower, upper = cindex.confidence_interval()
        covered_count += bool(lower <= truth <= upper)
    assert 0.9 <= covered_count / 200 <= 0.99


def test_nan_matters_only_where_a_pair_reads_it(native_backend):
    inputs = {"event": [1, 1, 1, 0], "time": [1, 2, 3, 3], "eval_time": [1, 2, 3, 4]}
    nan = torch.nan
    estimate = torch.tensor([[3, nan, nan, nan], [2, 3, nan, nan], [1, 4, 1, nan], [0, 0, 0, nan]])
    estimate = estimate.to(native_backend.device)
    assert ConcordanceIndex()(estimate, **inputs).item() == pytest.approx(5 / 6)
    for row, column in (~estimate.isnan()).nonzero().tolist():
        invalid = estimate.clone()
        invalid[row, column] = nan
        with pytest.raises(ValueError, match=f"estimate is NaN in row {row}, column {column}"):
            ConcordanceIndex()(invalid, **inputs)
        assert ConcordanceIndex(checks=False)(invalid, **inputs).isnan()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"eval_time": None}, "pass the K times of the columns as eval_time"),
        ({"eval_time": [1, 2, 3]}, "got 2 columns and 3 times"),
        ({"estimate": [1, 2, 3]}, "got 1 columns and 2 times"),
        ({"eval_time": [2, 1]}, "eval_time is 1 in point 1.*strictly increasing"),
        ({"eval_time": [1, torch.nan]}, "eval_time is nan in point 1"),
        ({"event": torch.ones(3, 2)}, r"eval_time must be None if event has shape \(n, T\)"),
        ({"event": [0, 0, 0]}, "no comparable pairs"),
        ({"estimate": torch.rand(3, 2, 2)}, "pass cause"),
        (
            {"estimate": [[1, torch.nan], [2, 2], [3, 3]], "event": [2, 1, 0], "cause": 1},
            "estimate is NaN in row 0, column 1",
        ),
    ],
)
def test_rejects_invalid_input(overrides, message):
    inputs = {"estimate": torch.rand(3, 2), "event": [1, 1, 1], "time": [1, 2, 3]}
    with pytest.raises(ValueError, match=message):
        ConcordanceIndex()(**inputs | {"eval_time": [1, 2]} | overrides)


def test_rejects_curves_with_n_columns_and_no_eval_time():
    inputs, eval_time = make_outcomes(20), torch.linspace(0.1, 10, 20)
    curves = torch.rand(20, 20).cumsum(1)
    with pytest.raises(ValueError, match="Pass the times of the columns as eval_time"):
        ConcordanceIndex()(curves, **inputs)
    square = expand_to_square(curves, eval_time, inputs["time"])
    expected = ConcordanceIndex()(curves, **inputs, eval_time=eval_time)
    assert ConcordanceIndex()(square, **inputs) == expected


@pytest.mark.parametrize(
    ("to_risk", "origin", "cause"),
    [
        (lambda survival: 1 - survival, 0, None),
        (lambda survival: 1 - survival, 1, 1),
        (torch.neg, 0.5, None),
        (lambda survival: (-survival.log()).log(), 0, None),
    ],
)
def test_constant_first_columns_of_curves_are_skipped(device, monkeypatch, to_risk, origin, cause):
    monkeypatch.setattr(cindex_arguments, "get_rows_per_block", lambda *_: 64)
    log_hz, eval_time = torch.randn(300).double(), torch.linspace(origin / 2, 2, 9)
    labels = {
        "event": torch.randint(3 if cause else 2, (300,)),
        "time": torch.empty_like(log_hz).exponential_() / log_hz.exp(),
        "case_weight": (torch.arange(300) > 0).double(),
    }
    log_hz[:100] = 0  # The first block of rows is constant in every column.
    risk = to_risk((-0.1 * log_hz.exp()[:, None] * (eval_time - origin).clamp_min(0)).exp())
    risk[0] = 7
    actual, expected = ConcordanceIndex(), ConcordanceIndex()
    actual(risk.to(device), **labels, cause=cause, eval_time=eval_time)
    assert_close(actual.cindex.cpu(), expected(log_hz, **labels, cause=cause))
    assert_close(actual.confidence_interval().cpu(), expected.confidence_interval())
    assert torch.equal(actual.eval_time.cpu(), eval_time)


@pytest.mark.parametrize("later_log_hz", [[0, 0, 1], [0, -1, -1], [torch.nan, 1, 2]])
def test_log_hazards_that_are_equal_at_time_0_do_not_read_a_later_treatment(later_log_hz):
    log_hz = torch.column_stack([torch.zeros(3), torch.tensor(later_log_hz)])
    assert ConcordanceIndex()(log_hz, [1, 0, 0], [1, 3, 3], eval_time=[0, 2]) == 0.5
