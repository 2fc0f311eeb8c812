"""The concordance index and its standard error."""

import pytest
import torch
from torch.testing import assert_close

from bench.measure import measure_peak_bytes
from survext import ConcordanceIndex, get_ipcw
from tests.support import brute_force
from tests.support.backends import move_to_device
from tests.support.input_factories import COX_OPTIONS, make_outcomes
from tests.support.metric_inputs import (
    get_standard_error,
    make_untied_sksurv_outcomes,
    simulate_cohort,
)
from tests.support.r_oracle import R_DATASETS, load_outcomes, to_float64


def rename_weight_to_case_weight(inputs):
    return {"case_weight" if name == "weight" else name: column for name, column in inputs.items()}


@pytest.mark.parametrize("name", R_DATASETS)
def test_matches_r(native_backend, name):
    dataset, cindex = R_DATASETS[name], ConcordanceIndex()
    expected, inputs = dataset["concordance"], rename_weight_to_case_weight(load_outcomes(dataset))
    estimate = to_float64(expected["eta"]).to(native_backend.device)
    assert cindex(estimate, **inputs).item() == pytest.approx(expected["c"], rel=1e-12)
    counts = [
        pairs.sum().item() for pairs in (cindex.concordant, cindex.discordant, cindex.tied_risk)
    ]
    expected_counts = [expected[key] for key in ("concordant", "discordant", "tied.x")]
    assert counts == pytest.approx(expected_counts)
    assert get_standard_error(cindex).item() ** 2 == pytest.approx(expected["variance"], rel=1e-9)
    cindex(estimate, **inputs, id=dataset["id"])
    assert get_standard_error(cindex).item() ** 2 == pytest.approx(
        expected["variance_by_id"], rel=1e-9
    )


@pytest.mark.parametrize("tied_tol", [0, 0.3])
@pytest.mark.parametrize("distinct_time_count", [None, 6])
@pytest.mark.parametrize("options", COX_OPTIONS, ids="+".join)
@pytest.mark.parametrize("is_square", [False, True])
def test_matches_definition(
    device, instruction_set, is_square, options, distinct_time_count, tied_tol
):
    inputs = rename_weight_to_case_weight(make_outcomes(40, options, distinct_time_count))
    estimate = torch.randn((40, 40) if is_square else 40).round(decimals=1)
    times = {name: inputs[name].double() for name in ("time", "start") if name in inputs}
    inputs.update(times, weight=torch.rand(40), tmax=5)
    cindex = ConcordanceIndex(tied_tol)
    actual = cindex(estimate.to(device), **move_to_device(inputs, device))
    case_weight = inputs.pop("case_weight", torch.ones(40)).double().requires_grad_()
    expected = brute_force.compute_concordance(
        estimate, **inputs, case_weight=case_weight, tied_tol=tied_tol
    )
    assert actual.device.type == device
    assert_close(actual.cpu(), expected, rtol=1e-12, atol=0)
    influence = case_weight * torch.autograd.grad(expected, case_weight)[0]
    assert get_standard_error(cindex).item() == pytest.approx(influence.norm().item(), rel=1e-9)


@pytest.mark.parametrize("row_count", [15, 16, 255, 256, 4097])
def test_vector_matches_square_estimate(instruction_set, row_count):
    inputs = make_outcomes(row_count, ["start", "strata"], distinct_time_count=row_count // 2)
    estimate = 1 + torch.randn(row_count).double() * 1e-6
    vector, square = ConcordanceIndex(1e-8), ConcordanceIndex(1e-8)
    assert vector(estimate, **inputs) == square(estimate[:, None].repeat(1, row_count), **inputs)
    assert_close(vector.confidence_interval(), square.confidence_interval())
    assert torch.equal(vector.tied_risk, square.tied_risk)


def test_uno_concordance_matches_scikit_survival():
    sksurv = pytest.importorskip("sksurv.metrics")
    (event, time), estimate = make_outcomes(300, distinct_time_count=40).values(), torch.randn(300)
    event[0], time[0] = True, 50
    table = make_untied_sksurv_outcomes(event, time)
    actual = ConcordanceIndex()(estimate, event, time, get_ipcw(event, time), tmax=30)
    expected = sksurv.concordance_index_ipcw(table, table, estimate, 30)[0]
    assert actual == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    ("estimate", "time", "expected"),
    [
        (to_float64([1 + 3e-8, 1, 0]), [1, 2, 3], 1),
        ([3e-9, 2e-9, 1e-9], [1, 2, 3], 1),
        ([[3e-9, 0], [2e-9, 0]], [1, 2], 1),
        ([1, 2, 3, 0], 1.7e9 + to_float64([0, 10, 20, 1000]), 0.5),
        ([torch.inf, torch.inf, -torch.inf], [1, 2, 3], 5 / 6),
        ([0.0, -0.0], [1, 2], 0.5),
        ([[1, torch.nan], [0, 1]], [1, 2], 1),
        (torch.tensor([[True], [False]]), torch.tensor([[1], [2]]), 1),
    ],
)
def test_small_cohorts_give_expected_index(estimate, time, expected):
    ones = torch.ones(len(time))
    assert ConcordanceIndex()(estimate, ones, time, weight=ones / 2) == pytest.approx(expected)


def test_interval_with_zero_standard_error():
    cindex = ConcordanceIndex()
    cindex([3, 2, 1], [1, 1, 1], [1, 2, 3])
    assert cindex.confidence_interval().tolist() == [1, 1]
    cindex([0, 0, 0], [1, 1, 1], [1, 2, 3])
    assert cindex.confidence_interval("conservative").tolist() == [0, 1]
    assert cindex.p_value() == 1


def test_conservative_interval_contains_normal_interval_with_early_tmax():
    (risk, event, time, _), cindex = simulate_cohort(3000, 0.1), ConcordanceIndex()
    cindex(risk, event, time, tmax=0.2)
    lower, upper = cindex.confidence_interval()
    conservative_lower, conservative_upper = cindex.confidence_interval("conservative")
    assert conservative_lower < lower and upper < conservative_upper


def test_subjects_are_the_resampling_unit():
    risk, event, time, _ = simulate_cohort(50, 0.1)
    unsplit, split, subject = ConcordanceIndex(), ConcordanceIndex(), torch.arange(50)
    unsplit(risk, event, time, id=subject)
    start, stop = torch.cat([0 * time, time / 2]), torch.cat([time / 2, time])
    split(risk.repeat(2), torch.cat([0 * event, event]), stop, start=start, id=subject.repeat(2))
    for method in ("noether", "bootstrap"):
        results = []
        for metric in (unsplit, split):
            torch.manual_seed(1)
            limits = metric.confidence_interval(method, n_bootstraps=9)
            results.append((limits, metric.p_value(method, n_bootstraps=9)))
        assert_close(*results)


def simulate_recurrent_events(subject_count, effect):
    """Returns up to 8 (start, time] rows per subject, whose rate has a log-normal frailty."""
    risk, log_frailty = torch.randn(2, subject_count, 1).double()
    gaps = torch.empty(subject_count, 8).double().exponential_()
    stop = (gaps / (effect * risk + log_frailty).exp()).cumsum(1)
    start = torch.nn.functional.pad(stop[:, :-1], (1, 0))
    is_observed = start < 3
    subject = is_observed.nonzero()[:, 0]
    return {
        "estimate": risk[subject, 0],
        "event": stop[is_observed] <= 3,
        "time": stop[is_observed].clamp_max(3),
        "start": start[is_observed],
        "id": subject,
    }


def test_randomization_test_with_id_has_nominal_size_on_recurrent_events():
    cindex, p_values = ConcordanceIndex(), torch.empty(400)
    for run in range(len(p_values)):
        cindex(**simulate_recurrent_events(60, effect=0))
        p_values[run] = cindex.p_value("bootstrap", n_bootstraps=39)
    assert 0.02 <= (p_values <= 0.0501).float().mean() <= 0.08
    cindex(**simulate_recurrent_events(200, effect=1))
    assert cindex.p_value("bootstrap", "greater", 99) == pytest.approx(0.01)


def test_permutation_test_permutes_within_strata():
    """Only the 2 rows of stratum 0 differ in risk, so half of the permutations reach this C."""
    strata = torch.arange(40).clamp(1, 2) - 1
    risk, cindex = torch.tensor([1.0] + [0] * 39), ConcordanceIndex()
    cindex(risk, torch.ones(40), torch.arange(40), strata=strata)
    assert cindex.p_value("bootstrap", "greater", 399) == pytest.approx(0.5, abs=0.08)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"estimate": [torch.nan, 2, 1]}, "estimate is NaN in row 0"),
        ({"estimate": [[1, 1, 1], [1, 1, 1], [torch.nan] * 3]}, "row 2, column 0"),
        ({"estimate": torch.zeros(5)}, "estimate must have 3 rows"),
        ({"estimate": torch.zeros(3, 2)}, "got 2 columns"),
        ({"time": [1, 1, 1]}, "no comparable pairs"),
        ({"event": [0, 0, 0]}, "no comparable pairs"),
        ({"tmax": 1}, "no comparable pairs"),
        ({"event": [1, 2, 1]}, "event is 2 in row 1"),
        ({"weight": [1, -1, 1]}, "weight is -1.0 in row 1"),
        ({"id": [1, 2]}, "id must have 3 rows"),
    ],
)
def test_rejects_invalid_input(overrides, message):
    inputs = {"estimate": [3, 2, 1], "event": [1, 1, 1], "time": [1, 2, 3]}
    with pytest.raises(ValueError, match=message):
        ConcordanceIndex()(**{**inputs, **overrides})


def test_memory_is_linear_in_row_count():
    row_count, cindex = 1_500_000, ConcordanceIndex()
    time = torch.rand(row_count)

    def compute_interval():
        assert cindex(-time.round(), torch.ones(row_count), time) == pytest.approx(0.75, abs=1e-3)
        assert cindex.confidence_interval().diff() < 1e-3

    assert measure_peak_bytes(compute_interval, torch.device("cpu")) < 250 * row_count


def test_float32_tmax_does_not_round_unix_seconds():
    time = 1.7e9 + torch.tensor([-40, -20, 10, 30, 50], dtype=torch.float64)
    value = ConcordanceIndex()([4, 1, 2, 3, 0], [1, 1, 1, 1, 0], time, tmax=torch.tensor(1.7e9))
    assert value.item() == pytest.approx(5 / 7)  # The pairs of the first two events.
