"""`fit_cox` beyond the values of R: extreme data, prediction, storage and error messages."""

import io
import pickle
import warnings

import numpy as np
import pytest
import torch

import survext
from survext.stats import fit_cox
from tests.support.cox_inference import compute_cox_terms, simulate_cohort

ALL_OPTIONS = ("start", "strata", "weight")


@pytest.fixture
def pandas():
    return pytest.importorskip("pandas")


def make_frame(pandas, x):
    return pandas.DataFrame(x.numpy(), columns=["age", "dose", "weight"])


def assert_is_maximum(fit, inputs, penalty=0.0):
    """Checks the score, the variances and the residuals against their definitions."""
    coef = fit.coef.cpu()
    terms = compute_cox_terms(coef, **inputs)
    variance = (terms.information + penalty * torch.eye(len(coef))).inverse()
    score = terms.score - penalty * coef
    assert score @ variance @ score < 1e-16
    influence = terms.score_residuals * inputs.get("weight", torch.ones(1))[:, None] @ variance
    for actual, expected in [
        (fit.variance, variance),
        (fit.robust_variance, influence.T @ influence),
        (fit.compute_residuals("martingale"), terms.martingale_residuals),
        (fit.compute_residuals("score"), terms.score_residuals),
    ]:
        tolerance = 1e-6 * expected.abs().max().item()
        torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("resolution", [None, 2])
@pytest.mark.parametrize("penalty", [0.0, 3.0])
def test_fit_satisfies_definitions(device, resolution, penalty):
    inputs = simulate_cohort(600, options=ALL_OPTIONS, resolution=resolution)
    fit = fit_cox(**{**inputs, "x": inputs["x"].to(device)}, penalty=penalty)
    assert_is_maximum(fit, inputs, penalty)


@pytest.mark.parametrize("resolution", [None, 4])
def test_hazards_beyond_float64_range_cancel_nothing(device, resolution):
    """An offset that is constant within each risk set changes no result."""
    inputs = simulate_cohort(200, resolution=resolution)
    period = torch.randint(5, (200,))
    inputs.update(start=100.0 * period.double(), time=inputs["time"] + 100 * period)
    offset = torch.tensor([0.0, 60, -900, 2000, 495])[period]
    fit = fit_cox(**{**inputs, "x": inputs["x"].to(device)}, offset=offset, id=range(200))
    assert_is_maximum(fit, inputs)


def test_outlier_in_first_event_has_finite_coefficient():
    inputs = simulate_cohort(200)
    inputs["x"][0, 0], inputs["time"][0], inputs["event"][0] = 5000, 1e-9, True
    fit = fit_cox(**inputs)
    assert fit.coef[0] * 5000 > 1500
    assert_is_maximum(fit, inputs)


def test_rare_category_with_large_effect_converges():
    """An unbounded first step would reach a coefficient in the thousands."""
    time = torch.arange(1, 20_001)
    x = (time <= 40) & (time != 39)
    fit = fit_cox(x, time % 1000 <= 40, time)
    assert not fit.diverging_columns
    assert_is_maximum(fit, {"x": x[:, None], "event": time % 1000 <= 40, "time": time})


def test_intervals_cover_true_coefficient_with_clustered_rows():
    """Each subject is entered three times, so only the robust interval has its nominal level."""
    covered = []
    for _ in range(150):
        inputs = simulate_cohort(100, coef=(0.5,))
        subject = torch.arange(100).repeat(3)
        fit = fit_cox(**{name: value[subject] for name, value in inputs.items()}, id=subject)
        summaries = fit.summary(), fit.summary(robust=False)
        covered.append([each.lower.log() < 0.5 < each.upper.log() for each in summaries])
    robust_coverage, model_coverage = torch.tensor(covered).double().mean(0)
    assert robust_coverage > 0.89 and model_coverage < 0.82


def test_masked_rows_may_hold_nan():
    inputs = simulate_cohort(100, options=ALL_OPTIONS, resolution=3)
    inputs["offset"], unmasked = torch.randn(100), inputs["weight"] != 0
    expected = fit_cox(**{name: value[unmasked] for name, value in inputs.items()})
    for name in inputs.keys() - {"weight"}:
        inputs[name] = inputs[name].double()
        inputs[name][~unmasked] = torch.nan
    fit = fit_cox(**inputs)
    assert repr(fit.summary()) == repr(expected.summary())
    assert repr(fit.test_proportional_hazards()) == repr(expected.test_proportional_hazards())
    torch.testing.assert_close(fit.compute_baseline(), expected.compute_baseline())


@pytest.mark.parametrize("container", ["tensor", "array", "strings", "pandas"])
def test_masked_rows_may_have_missing_id(device, pandas, container):
    inputs = simulate_cohort(100, options=ALL_OPTIONS, resolution=3)
    inputs["x"], subject = inputs["x"].to(device), torch.randint(30, (100,))
    expected = fit_cox(**inputs, id=subject)
    subject = subject.double().masked_fill(inputs["weight"] == 0, torch.nan)
    subject = {
        "tensor": subject.to(device),
        "array": subject.numpy(),
        "strings": [None if np.isnan(value) else str(value) for value in subject.tolist()],
        "pandas": pandas.Series(subject.numpy()).astype("Int64"),
    }[container]
    fit = fit_cox(**inputs, id=subject)
    torch.testing.assert_close(fit.robust_variance, expected.robust_variance)
    row = int((inputs["weight"] == 0).nonzero()[-1])
    inputs["weight"][row] = 1
    with pytest.raises(ValueError, match=f"id is missing in row {row}$"):
        fit_cox(**inputs, id=subject)


def test_robust_variance_of_intervals_needs_id():
    fit = fit_cox(**simulate_cohort(100, options=("start",)))
    assert not fit.summary().is_robust
    with pytest.raises(ValueError, match="needs id"):
        fit.summary(robust=True)
    with pytest.raises(ValueError, match="needs id"):
        _ = fit.robust_variance


def test_robust_variance_of_one_cluster_is_rejected():
    fit = fit_cox(**simulate_cohort(100), id=["site"] * 100)
    with pytest.raises(ValueError, match="at least 2 distinct values of id"):
        fit.summary()


def test_data_frame_matches_tensors(pandas):
    inputs = simulate_cohort(100, options=ALL_OPTIONS, resolution=3)
    inputs["x"][:, 1], inputs["x"][:, 2] = inputs["x"][:, 1] > 0, inputs["x"][:, 2].round()
    subject = torch.randint(30, (100,))
    expected = fit_cox(**inputs, id=subject)
    columns = {name: pandas.Series(value.numpy()) for name, value in inputs.items() if name != "x"}
    columns["strata"] = columns["strata"].map("site {}".format)
    frame = make_frame(pandas, inputs["x"]).astype({"dose": bool, "weight": "Int64"})
    fit = fit_cox(frame, **columns, id=[f"patient {index}" for index in subject.tolist()])
    torch.testing.assert_close(fit.coef, expected.coef)
    torch.testing.assert_close(fit.robust_variance, expected.robust_variance)
    table = fit.summary().to_frame()
    assert table.index.tolist() == ["age", "dose", "weight"]
    assert table["hazard_ratio"].tolist() == fit.coef.exp().tolist()
    assert list(fit.compute_baseline()) == ["site 0", "site 1", "site 2"]

    reordered = frame[["weight", "age", "dose"]].assign(note="unused")
    torch.testing.assert_close(fit.predict_log_hazard(reordered), inputs["x"] @ fit.coef)
    with pytest.raises(ValueError, match=r"new_x lacks the fitted columns \['dose'\]"):
        fit.predict_log_hazard(frame.drop(columns="dose"))
    assert fit_cox(frame["age"], **columns).names == ["age"]


def test_network_features_are_copied_and_detached():
    inputs = simulate_cohort(100)
    features = inputs["x"].T.bfloat16().contiguous().T.requires_grad_()
    expected = fit_cox(**{**inputs, "x": features.detach().double()}).compute_residuals("score")
    with torch.autocast("cpu"):
        fit = fit_cox(**{**inputs, "x": features})
    with torch.inference_mode():
        inference_fit = fit_cox(**{**inputs, "x": features})
    for value in (features, inputs["time"], inputs["event"]):
        value.detach().zero_()
    assert not fit.coef.requires_grad
    assert torch.equal(fit.compute_residuals("score"), expected)
    assert torch.equal(inference_fit.compute_residuals("score"), expected)


@pytest.mark.parametrize("ties_method", ["efron", "breslow"])
def test_curves_match_baseline_function(ties_method):
    inputs = simulate_cohort(200, options=ALL_OPTIONS, resolution=3)
    x, offset = inputs.pop("x"), torch.randn(200).double()
    shifted_x = x + torch.tensor([5000, 0, 0])  # exp(x @ coef) overflows.
    fit = fit_cox(shifted_x, **inputs, offset=offset, ties_method=ties_method)
    log_hz, new_time = x @ fit.coef + offset, [1, 3, 6]
    baseline = survext.baseline_survival_function(log_hz, **inputs, ties_method=ties_method)
    expected = survext.survival_function_cox(baseline, log_hz, new_time, inputs["strata"])
    new_log_hz = fit.predict_log_hazard(shifted_x, offset)
    actual = survext.survival_function_cox(
        fit.compute_baseline(), new_log_hz, new_time, inputs["strata"]
    )
    torch.testing.assert_close(actual, expected)
    with pytest.raises(ValueError, match="new_offset is required"):
        fit.predict_log_hazard(x)
    with pytest.raises(ValueError, match=r"new_x must have shape \(n, 3\), as x had; got \(3,\)"):
        fit.predict_log_hazard(x[0])


def test_fit_survives_pickle_and_torch_save(device):
    inputs = simulate_cohort(100, options=ALL_OPTIONS, resolution=3)
    fit = fit_cox(**{**inputs, "x": inputs["x"].to(device)}, id=torch.arange(100) // 2)
    file = io.BytesIO()
    torch.save(fit, file)
    file.seek(0)
    with torch.serialization.safe_globals([survext.stats.CoxFit]):
        loaded = torch.load(file, map_location="cpu")
    for restored in (pickle.loads(pickle.dumps(fit)), loaded):
        assert repr(restored.summary()) == repr(fit.summary())
        torch.testing.assert_close(
            restored.compute_residuals("score").cpu(), fit.compute_residuals("score").cpu()
        )


def test_summary_prints_a_table():
    x, event = torch.tensor([1, 1, 1, 0, 0, 0]), torch.tensor([1, 0, 1, 1, 0, 1])
    assert str(fit_cox(x, event, torch.tensor([1, 1, 6, 6, 8, 9])).summary()).splitlines() == [
        "6 rows, 4 events, log partial likelihood -3.359",
        "",
        "     coef     se  hazard ratio  lower 95%  upper 95%     z      p",
        "x0  1.677  1.278         5.349     0.4373      65.43  1.31  0.189",
        "",
        "                  chi-squared  df      p",
        "Likelihood ratio         1.84   1  0.175",
        "Wald                     1.72   1  0.189",
        "Score                    2.04   1  0.154",
    ]


def test_proportional_hazards_test_takes_a_function_and_rejects_degenerate_times():
    inputs = simulate_cohort(100, resolution=3)
    fit = fit_cox(**inputs)
    torch.testing.assert_close(
        fit.test_proportional_hazards(torch.log).statistic,
        fit.test_proportional_hazards("log").statistic,
    )
    with pytest.raises(ValueError, match="transform must be one of"):
        fit.test_proportional_hazards("kaplan")
    with pytest.raises(ValueError, match="'log' is not finite at the event time 0"):
        fit_cox(**{**inputs, "time": inputs["time"] - 1}).test_proportional_hazards("log")
    with pytest.raises(ValueError, match="has one value"):
        fit_cox(**{**inputs, "time": torch.ones(100)}).test_proportional_hazards()


@pytest.mark.parametrize(
    ("make_column", "message"),
    [
        (lambda inputs: torch.full((100,), 0.1), "constant within every risk set in column 'x3'"),
        (lambda inputs: 0.1 * inputs["strata"], "constant within every risk set in column 'x3'"),
        (
            lambda inputs: (inputs["x"][:, 0] - 3 * inputs["x"][:, 2]).float() + inputs["strata"],
            "column 'x3' is a linear function of columns 'x0', 'x2'",
        ),
    ],
)
def test_redundant_column_is_named_unless_penalized(make_column, message):
    inputs = simulate_cohort(100, options=ALL_OPTIONS)
    inputs["x"] = torch.column_stack([inputs["x"], make_column(inputs)])
    with pytest.raises(ValueError, match=message):
        fit_cox(**inputs)
    fit = fit_cox(**inputs, penalty=0.5)
    assert_is_maximum(fit, inputs, penalty=0.5)
    assert fit.summary().score_test.degrees_of_freedom == 3
    assert fit.test_proportional_hazards().degrees_of_freedom == 3


def test_function_of_time_is_named_as_constant():
    inputs = simulate_cohort(100)
    period = torch.arange(100) % 2
    inputs.update(start=10.0 * period.double(), time=inputs["time"] + 10 * period)
    inputs["x"][:, 1] = period
    with pytest.raises(ValueError, match="constant within every risk set in column 'x1'"):
        fit_cox(**inputs)


@pytest.mark.parametrize("row_count", [60, 20_000])
@pytest.mark.parametrize("column_scale", [1e-6, 1e6])
def test_category_without_events_warns_and_leaves_other_coefficients_valid(row_count, column_scale):
    inputs = simulate_cohort(row_count)
    is_member = ~inputs["event"] & (torch.rand(row_count) < 0.3)
    expected = fit_cox(**{name: value[~is_member] for name, value in inputs.items()})
    inputs["x"] = torch.column_stack([inputs["x"], is_member * column_scale])
    with pytest.warns(RuntimeWarning, match="coefficient of column 'x3' of x diverges") as record:
        fit = fit_cox(**inputs)
    assert record[0].filename == __file__
    assert fit.diverging_columns == ["x3"]
    assert "Diverging coefficients: x3" in str(fit.summary())
    torch.testing.assert_close(fit.coef[:3], expected.coef)
    torch.testing.assert_close(fit.variance[:3, :3], expected.variance)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        fit_cox(**inputs, penalty=column_scale**2)


@pytest.mark.parametrize("row_count", [10, 2000])
def test_column_that_orders_events_perfectly_warns(row_count):
    inputs = simulate_cohort(row_count, coef=(0.0,))
    inputs["x"] = -inputs["time"]
    with pytest.warns(RuntimeWarning, match="column 'x0' of x diverges"):
        assert fit_cox(**inputs).coef.isfinite().all()


def replace_element(values, index, value):
    values = values.double().clone()
    values[index] = value
    return values


@pytest.mark.parametrize(
    ("name", "make_value", "error", "message"),
    [
        ("event", torch.zeros_like, ValueError, "got no events in 50 rows"),
        ("weight", lambda _: torch.zeros(50), ValueError, "got no events in 50 rows"),
        ("event", lambda event: event + 1, ValueError, "For R's 1/2 coding"),
        ("time", lambda t: replace_element(t, 4, np.nan), ValueError, "time is nan in row 4"),
        (
            "x",
            lambda x: replace_element(x, (7, 1), np.nan),
            ValueError,
            r"x is missing \(NaN\) in row 7 of column 'x1'",
        ),
        ("x", lambda x: replace_element(x, (7, 2), -np.inf), ValueError, "-inf in row 7 of col"),
        ("x", lambda x: x.T, ValueError, "x must have 50 rows"),
        ("x", lambda x: x[:, :0], ValueError, "x must have at least one column"),
        ("x", lambda x: x[..., None], ValueError, r"x must have shape \(n, p\)"),
        ("offset", lambda _: torch.full((50,), np.nan), ValueError, "offset is nan in row 0"),
        ("offset", lambda _: torch.zeros(49), ValueError, "offset must have 50 rows"),
        ("id", lambda _: range(49), ValueError, "id must have 50 rows"),
        ("id", lambda _: ["a"] * 49 + [None], ValueError, "id is missing in row 49"),
        ("penalty", lambda _: -1, ValueError, "penalty must be finite and not negative"),
        ("penalty", lambda _: "ridge", TypeError, "penalty must be a number"),
        ("ties_method", lambda _: "exact", ValueError, "ties_method must be one of"),
    ],
)
def test_invalid_argument_is_named(name, make_value, error, message):
    inputs = simulate_cohort(50)
    with pytest.raises(error, match=message):
        fit_cox(**{**inputs, name: make_value(inputs.get(name))})


def test_empty_cohort_is_rejected():
    with pytest.raises(ValueError, match="got no events in 0 rows"):
        fit_cox(torch.zeros(0, 2), torch.zeros(0), torch.zeros(0))


def test_invalid_data_frame_column_is_named(pandas):
    inputs = simulate_cohort(50)
    frame = make_frame(pandas, inputs.pop("x"))
    for dose in [
        ["low", "high"] * 25,
        ["1", "2"] * 25,
        pandas.Categorical([1, 2] * 25),
        pandas.date_range("2020-01-01", periods=50),
    ]:
        with pytest.raises(TypeError, match="column 'dose' of x must hold numbers"):
            fit_cox(frame.assign(dose=dose), **inputs)
    with pytest.raises(TypeError, match="column 'x0' of x must hold numbers"):
        fit_cox(pandas.Series([1, 2] * 25, dtype="category"), **inputs)
    for dtype in ("Int64", "boolean", object):
        dose = pandas.Series([0, 1, 1, None, 0] * 10, dtype=dtype)
        with pytest.raises(ValueError, match=r"missing \(NaN\) in row 3 of column 'dose'"):
            fit_cox(frame.assign(dose=dose), **inputs)
    with pytest.raises(ValueError, match="several columns named 'age'"):
        fit_cox(frame.rename(columns={"dose": "age"}), **inputs)
