"""`fit_cox` against R's `coxph`, `residuals.coxph` and `cox.zph`."""

import json
from pathlib import Path

import pytest
import torch

from survext.stats import fit_cox
from tests.support.r_oracle import load_outcomes, to_float64

ORACLE_DIRECTORY = Path(__file__).parents[1] / "oracle"
DATASET_NAMES = ["cgd_clustered", "heart", "lung_weighted_strata", "pbc_years"]
SIMULATED_CASES = json.loads((ORACLE_DIRECTORY / "cox_fit/simulated.json").read_text())
RESIDUAL_KINDS = ["martingale", "deviance", "score", "schoenfeld"]


def assert_matches(actual, expected):
    actual = torch.as_tensor(actual, dtype=torch.float64).cpu()
    torch.testing.assert_close(actual, to_float64(expected), rtol=1e-7, atol=1e-8)


@pytest.mark.parametrize("ties_method", ["efron", "breslow"])
@pytest.mark.parametrize("name", DATASET_NAMES)
def test_public_datasets_match_r(native_backend, name, ties_method):
    dataset = json.loads((ORACLE_DIRECTORY / f"inference/{name}.json").read_text())
    expected = dataset["fits"][ties_method]
    x = torch.tensor(dataset["x"], device=native_backend.device)
    fit = fit_cox(x, **load_outcomes(dataset), ties_method=ties_method, id=dataset["id"])
    assert fit.coef.device == x.device
    assert_matches(fit.coef, expected["coef"])
    assert_matches(fit.variance, expected["var"])
    assert_matches(fit.robust_variance, expected["robust_var"])
    for kind in RESIDUAL_KINDS:
        assert_matches(fit.compute_residuals(kind), expected[kind])
    assert fit.event_rows.tolist() == expected["schoenfeld_rows"]
    for transform, expected_test in expected["zph"].items():
        test = fit.test_proportional_hazards(transform)
        assert_matches(test.statistic, expected_test["chisq"])
        assert_matches(test.global_statistic, expected_test["global_chisq"])
    assert fit.summary().is_robust == (name in ("cgd_clustered", "lung_weighted_strata"))


@pytest.mark.parametrize(
    ("scale", "shift"),
    [([1, 1, 1], [0, 0, 0]), ([1e-9, 1, 1e8], [0, 1e9, 1e12])],
    ids=["original", "badly_scaled"],
)
@pytest.mark.parametrize("case", SIMULATED_CASES)
def test_simulated_cohorts_match_r(device, case, scale, shift):
    scale, inputs = to_float64(scale), case["inputs"]
    x = to_float64(inputs["x"]) * scale + to_float64(shift)
    subject = inputs["id"] or (range(len(x)) if inputs["start"] else None)
    fit = fit_cox(**{**inputs, "x": x.to(device), "id": subject})
    assert_matches(fit.coef.cpu() * scale, case["coef"])
    assert_matches(fit.variance.cpu() * scale.outer(scale), case["variance"])
    assert_matches(fit.robust_variance.cpu() * scale.outer(scale), case["robust_variance"])
    assert_matches([fit.null_log_likelihood, fit.log_likelihood], case["log_likelihoods"])

    summary = fit.summary(alpha=0.1)
    assert summary.is_robust == case["is_robust"]
    assert_matches(summary.p_value, case["p_value"])
    assert_matches([summary.lower[1].log(), summary.upper[1].log()], case["log_limits"][1])
    for name in ["likelihood_ratio_test", "wald_test", "score_test", "robust_score_test"]:
        if case[name] is not None:
            assert_matches(getattr(summary, name), case[name])

    unmasked = torch.tensor(inputs["weight"] or [1] * len(x)) != 0
    for kind, expected in case["residuals"].items():
        residuals = fit.compute_residuals(kind).cpu()
        if kind != "schoenfeld":
            assert not residuals[~unmasked].any()
            residuals = residuals[unmasked]
        assert_matches(residuals / scale if residuals.ndim == 2 else residuals, expected)

    for transform, table in case["zph"].items():
        test = fit.test_proportional_hazards(transform)
        statistics, _, p_values = zip(*table, strict=True)
        assert_matches([*test.statistic, test.global_statistic], statistics)
        assert_matches([*test.p_value, test.global_p_value], p_values)


@pytest.mark.parametrize("case", [case for case in SIMULATED_CASES if case["ridge"]])
def test_penalized_fit_matches_r_ridge(case):
    ridge = case["ridge"]
    fit = fit_cox(**case["inputs"], penalty=ridge["penalty"])
    assert_matches(fit.coef, ridge["coef"])
    assert_matches(fit.variance, ridge["variance"])
    assert_matches(fit.log_likelihood, ridge["log_likelihood"])
    assert_matches(fit.summary().likelihood_ratio_test.degrees_of_freedom, ridge["df"])
