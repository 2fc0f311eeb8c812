"""Calls whose results differ between TorchSurv and survext, as listed in docs/torchsurv.md."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pytest
import torch
from torch import inf, nan, ones, randn, tensor, zeros

import survext
from tests.support.backends import import_torchsurv
from tests.support.r_oracle import to_float64

torchsurv = import_torchsurv()
pytestmark = pytest.mark.filterwarnings("ignore")
bool_tensor = partial(tensor, dtype=torch.bool)


class Difference(NamedTuple):
    """`torchsurv` and `survext` are the results of `call(library)`: 3 digits, or "error"."""

    description: str
    call: Callable
    torchsurv: str
    survext: str


def call_estimator(estimator_class, *args, **kwargs):
    estimator = estimator_class()
    estimator(*args, **kwargs)
    return estimator


class Library:
    """A package's public names, its summed losses, and functions that return called estimators."""

    def __init__(self, package):
        self.package = package
        self.cox_loss = partial(package.neg_partial_log_likelihood, reduction="sum")
        self.flexible_loss = partial(package.neg_log_likelihood, reduction="sum")
        self.weibull_loss = partial(package.neg_log_likelihood_weibull, reduction="sum")
        self.compute_cindex = partial(call_estimator, package.ConcordanceIndex)
        self.compute_auc = partial(call_estimator, package.Auc)
        self.compute_brier_score = partial(call_estimator, package.BrierScore)
        self.fit_kaplan_meier = partial(call_estimator, package.KaplanMeierEstimator)

    def __getattr__(self, name):
        return getattr(self.package, name)

    def fit_baseline(self):
        return self.baseline_survival_function(zeros(2), bool_tensor([1, 1]), tensor([1.0, 2]))


def compute_gradient(loss, log_hz, *args):
    return torch.autograd.grad(loss(log_hz.requires_grad_(), *args), log_hz)[0]


def count_rows_queued_in_eval_mode(library):
    model = library.Momentum(torch.nn.Linear(1, 1), library.cox_loss, batchsize=4).eval()
    model(randn(4, 1), bool_tensor([1] * 4), tensor([1.0, 2, 3, 4]))
    return len(model.memory_k)


def simulate_cohort(row_count):
    """Returns the risk, event, time and true survival at 0.5 of an exponential model."""
    generator = torch.Generator().manual_seed(1)
    risk = randn(row_count, generator=generator)
    event = torch.rand(row_count, generator=generator) < 0.7
    time = -torch.rand(row_count, generator=generator).log() / risk.exp()
    return risk, event, time, (-risk.exp() / 2).exp()[:, None]


RISK, EVENT, TIME, SURVIVAL = simulate_cohort(60)
FIVE_RISKS = tensor([5.0, 1, 4, 2, 3])
DIFFERENCES = [
    # The Cox loss
    Difference(
        "row censored at an event time is at risk",
        lambda library: library.cox_loss(
            tensor([0.0, 0, 0]), bool_tensor([0, 1, 1]), tensor([1.0, 1, 2])
        ),
        torchsurv="0.693",
        survext="1.1",
    ),
    Difference(
        "tied events are summed in log space",
        lambda library: library.cox_loss(
            tensor([100.0, 100, 100]), bool_tensor([1, 1, 1]), tensor([1.0, 1, 2])
        ),
        torchsurv="NaN",
        survext="1.79",
    ),
    Difference(
        "integer times are not cast to float32",
        lambda library: library.cox_loss(
            tensor([2.0, 1, 0, -1]), bool_tensor([1, 1, 1, 1]), 1700000000 + tensor([0, 10, 20, 30])
        ),
        torchsurv="5.39",
        survext="1.16",
    ),
    Difference(
        "zero hazard has zero gradient",
        lambda library: compute_gradient(
            library.cox_loss, tensor([0, 0, -inf]), bool_tensor([1, 1, 0]), tensor([1.0, 2, 3])
        ),
        torchsurv="[-0.5, 0.5, NaN]",
        survext="[-0.5, 0.5, 0]",
    ),
    Difference(
        "batch without events has zero gradient",
        lambda library: compute_gradient(
            library.cox_loss, zeros(2), bool_tensor([0, 0]), tensor([1.0, 2])
        ),
        torchsurv="error",
        survext="[0, 0]",
    ),
    Difference(
        "each tied event uses its own column",
        lambda library: compute_gradient(
            library.cox_loss, zeros(3, 3), bool_tensor([1, 1, 0]), tensor([1.0, 1, 2])
        )[2],
        torchsurv="[0.833, 0, 0]",
        survext="[0.333, 0.5, 0]",
    ),
    Difference(
        "batch of one row is accepted",
        lambda library: library.cox_loss(tensor([0.3]), bool_tensor([1]), tensor([1.0])),
        torchsurv="error",
        survext="0",
    ),
    Difference(
        "event code 2 is rejected",
        lambda library: library.cox_loss(zeros(3), tensor([1, 2, 0]), tensor([1.0, 2, 3])),
        torchsurv="1.79",
        survext="error",
    ),
    Difference(
        "ties_method is validated without ties",
        lambda library: library.cox_loss(zeros(2), bool_tensor([1, 1]), tensor([1.0, 2]), "exact"),
        torchsurv="0.693",
        survext="error",
    ),
    # The flexible and Weibull losses
    Difference(
        "flexible loss counts censored rows without events",
        lambda library: library.flexible_loss(
            zeros(2, 3), bool_tensor([0, 0]), tensor([1.0, 2]), tensor([0.0, 1, 2])
        ),
        torchsurv="0",
        survext="3",
    ),
    Difference(
        "flexible integral includes the last partial cell",
        lambda library: library.flexible_loss(
            zeros(2, 3), bool_tensor([1, 1]), tensor([0.9, 1.9]), tensor([0.0, 1, 2])
        ),
        torchsurv="1",
        survext="2.8",
    ),
    Difference(
        "flexible integral starts at 0",
        lambda library: library.flexible_loss(
            zeros(2, 3), bool_tensor([1, 1]), tensor([2.0, 3]), tensor([1.0, 2, 3])
        ),
        torchsurv="3",
        survext="5",
    ),
    Difference(
        "flexible hazard is not clamped",
        lambda library: library.flexible_loss(
            zeros(2, 2) + 25, bool_tensor([1, 1]), tensor([1.0, 1]), tensor([0.0, 1])
        ),
        torchsurv="2e+10",
        survext="1.44e+11",
    ),
    Difference(
        "Weibull row censored at 0 adds 0",
        lambda library: library.weibull_loss(zeros(2, 2), bool_tensor([1, 0]), tensor([1.0, 0])),
        torchsurv="NaN",
        survext="1",
    ),
    Difference(
        "Weibull event at 0 is rejected",
        lambda library: library.weibull_loss(
            tensor([[0, -0.5], [0, 0]]), bool_tensor([1, 1]), tensor([0.0, 1])
        ),
        torchsurv="-1e+10",
        survext="error",
    ),
    Difference(
        "Weibull gradient is not clamped",
        lambda library: compute_gradient(
            library.weibull_loss,
            tensor([[0, 1.5], [0, 0]]),
            bool_tensor([1, 1]),
            tensor([365.0, 1]),
        )[0],
        torchsurv="[4.48, -27.4]",
        survext="[-1.36e+12, 8.05e+12]",
    ),
    Difference(
        "Weibull loss is defined without events",
        lambda library: library.weibull_loss(zeros(2, 2), bool_tensor([0, 0]), tensor([1.0, 2])),
        torchsurv="error",
        survext="3",
    ),
    Difference(
        "late grid without start is rejected",
        lambda library: library.flexible_loss(
            zeros(2, 3), bool_tensor([1, 1]), tensor([70.0, 80]), tensor([60.0, 70, 80])
        ),
        torchsurv="30",
        survext="error",
    ),
    Difference(
        "Momentum is unchanged in eval mode",
        count_rows_queued_in_eval_mode,
        torchsurv="4",
        survext="0",
    ),
    # Survival curves
    Difference(
        "time-varying Cox curve accumulates hazard",
        lambda library: library.survival_function_cox(
            library.fit_baseline(), tensor([[0.0, -2], [0, -2]]), tensor([1.0, 2])
        )[0],
        torchsurv="[0.607, 0.816]",
        survext="[0.607, 0.53]",
    ),
    Difference(
        "survival is 1 before the first event",
        lambda library: library.survival_function_cox(
            library.fit_baseline(), zeros(2), tensor([0.0, 0.5])
        )[0],
        torchsurv="[0.607, 0.607]",
        survext="[1, 1]",
    ),
    Difference(
        "single new_time is accepted",
        lambda library: library.survival_function_cox(
            library.fit_baseline(), zeros(2), tensor([2.0])
        ),
        torchsurv="error",
        survext="[0.223, 0.223]",
    ),
    Difference(
        "unknown stratum is rejected",
        lambda library: library.survival_function_cox(
            library.fit_baseline(), zeros(2), tensor([1.0, 2]), tensor([0, 1])
        )[0],
        torchsurv="[0.607, 0.223]",
        survext="error",
    ),
    Difference(
        "baseline does not underflow",
        lambda library: library.survival_function_cox(
            library.baseline_survival_function(
                zeros(2) + 20, bool_tensor([1, 1]), tensor([1.0, 2])
            ),
            zeros(2) + 20,
            tensor([1.0, 2]),
        )[0],
        torchsurv="[1, 1]",
        survext="[0.607, 0.223]",
    ),
    Difference(
        "flexible curve integrates up to new_time",
        lambda library: library.survival_function(
            zeros(2, 3), tensor([0.5, 3]), tensor([0.0, 1, 2])
        )[0],
        torchsurv="[1, 0.135]",
        survext="[0.607, 0.0498]",
    ),
    Difference(
        "Weibull survival keeps small values",
        lambda library: library.survival_function_weibull(zeros(1, 2), tensor([17.0, 20])),
        torchsurv="[5.96e-08, 0]",
        survext="[4.14e-08, 2.06e-09]",
    ),
    Difference(
        "log_hazard at time 0 is the limit",
        lambda library: library.log_hazard(zeros(1, 2), tensor([0.0])),
        torchsurv="NaN",
        survext="0",
    ),
    Difference(
        "respective_times needs one time per subject",
        lambda library: library.log_hazard(zeros(1, 2), tensor([1.0, 2]), respective_times=True),
        torchsurv="[0, 0]",
        survext="error",
    ),
    Difference(
        "baseline defaults to Efron",
        lambda library: library.baseline_survival_function(
            zeros(3), bool_tensor([1, 1, 0]), tensor([1.0, 1, 2])
        )["baseline_survival"][0],
        torchsurv="0.513",
        survext="0.435",
    ),
    Difference(
        "stratum without a baseline is rejected",
        lambda library: library.survival_function_cox(
            library.baseline_survival_function(
                zeros(2), bool_tensor([1, 1]), tensor([1.0, 2]), tensor([0, 0])
            ),
            zeros(2),
            tensor([1.0, 2]),
            tensor([7, 7]),
        )[0],
        torchsurv="[0.607, 0.223]",
        survext="error",
    ),
    # Kaplan-Meier
    Difference(
        "Kaplan-Meier compares times exactly",
        lambda library: library.fit_kaplan_meier(
            bool_tensor([1, 1, 1]), tensor([1e-8, 5e-8, 9e-8])
        ).predict(tensor([0, 2e-8, 6e-8])),
        torchsurv="[0.667, 0.333, 0]",
        survext="[1, 0.667, 0.333]",
    ),
    Difference(
        "Kaplan-Meier accepts integer times",
        lambda library: library.fit_kaplan_meier(bool_tensor([1, 1]), tensor([1, 2])).predict(
            tensor([1])
        ),
        torchsurv="error",
        survext="0.5",
    ),
    Difference(
        "Kaplan-Meier rejects event code 2",
        lambda library: library.fit_kaplan_meier(tensor([2, 1, 0]), tensor([1.0, 2, 3])).km_est[0],
        torchsurv="0.333",
        survext="error",
    ),
    Difference(
        "Kaplan-Meier without events is 1",
        lambda library: library.fit_kaplan_meier(bool_tensor([0, 0]), tensor([1.0, 2])).km_est,
        torchsurv="error",
        survext="[1, 1]",
    ),
    Difference(
        "censoring weight is the left limit",
        lambda library: library.get_ipcw(bool_tensor([1, 0, 1, 1]), tensor([1.0, 1, 2, 3])),
        torchsurv="[1.5, 1.5, 1.5, 1.5]",
        survext="[1, 1, 1.5, 1.5]",
    ),
    # The C-index
    Difference(
        "C-index standard error matches R",
        lambda library: library.compute_cindex(RISK, EVENT, TIME).confidence_interval(),
        torchsurv="[0.508, 0.884]",
        survext="[0.599, 0.793]",
    ),
    Difference(
        "C-index comparison uses the covariance",
        lambda library: library.compute_cindex(RISK, EVENT, TIME).compare(
            library.compute_cindex(RISK + randn(60) / 2, EVENT, TIME)
        ),
        torchsurv="0.355",
        survext="0.251",
    ),
    Difference(
        "C-index comparison detects opposite models",
        lambda library: library.compute_cindex(RISK, EVENT, TIME).compare(
            library.compute_cindex(-RISK, EVENT, TIME)
        ),
        torchsurv="1",
        survext="9.89e-05",
    ),
    Difference(
        "permutation p-value is at least 1 / (n_bootstraps + 1)",
        lambda library: library.compute_cindex(RISK, EVENT, TIME).p_value(
            "bootstrap", "greater", 99
        ),
        torchsurv="0",
        survext="0.01",
    ),
    Difference(
        "C-index bootstrap resamples the weights",
        lambda library: library.compute_cindex(
            RISK, EVENT, TIME, tmax=TIME.median()
        ).confidence_interval("bootstrap"),
        torchsurv="[0.469, 0.893]",
        survext="[0.547, 0.829]",
    ),
    Difference(
        "C-index risks are not cast to float32",
        lambda library: (
            library.compute_cindex(
                to_float64([1 + 3e-8, 1, 0]), bool_tensor([1, 1, 1]), tensor([1.0, 2, 3])
            ).cindex
        ),
        torchsurv="0.833",
        survext="1",
    ),
    Difference(
        "C-index times are not cast to float32",
        lambda library: (
            library.compute_cindex(
                tensor([1.0, 2, 3, 0]),
                bool_tensor([1, 1, 1, 1]),
                1.7e9 + to_float64([0, 10, 20, 1000]),
            ).cindex
        ),
        torchsurv="1",
        survext="0.5",
    ),
    Difference(
        "C-index rejects a NaN risk",
        lambda library: (
            library.compute_cindex(
                tensor([nan, 2, 1]), bool_tensor([1, 1, 1]), tensor([1.0, 2, 3])
            ).cindex
        ),
        torchsurv="0.333",
        survext="error",
    ),
    Difference(
        "C-index accepts integer times with weights",
        lambda library: (
            library.compute_cindex(
                tensor([3.0, 2, 1]), bool_tensor([1, 1, 1]), tensor([1, 2, 3]), tensor([1.0, 2, 1])
            ).cindex
        ),
        torchsurv="error",
        survext="1",
    ),
    Difference(
        "C-index without a comparable pair is rejected",
        lambda library: (
            library.compute_cindex(tensor([2.0, 1]), bool_tensor([1, 1]), tensor([1.0, 1])).cindex
        ),
        torchsurv="NaN",
        survext="error",
    ),
    Difference(
        "C-index rejects unequal lengths",
        lambda library: (
            library.compute_cindex(
                tensor([5.0, 4, 3, 2, 1]), bool_tensor([1, 1, 1]), tensor([1.0, 2, 3])
            ).cindex
        ),
        torchsurv="1",
        survext="error",
    ),
    Difference(
        "C-index standard error may be 0",
        lambda library: library.compute_cindex(
            tensor([3.0, 2, 1]), bool_tensor([1, 1, 1]), tensor([1.0, 2, 3])
        ).confidence_interval(),
        torchsurv="error",
        survext="[1, 1]",
    ),
    Difference(
        "C-index tied_tol defaults to 0",
        lambda library: (
            library.compute_cindex(
                tensor([3e-9, 2e-9, 1e-9]), bool_tensor([1, 1, 1]), tensor([1.0, 2, 3])
            ).cindex
        ),
        torchsurv="0.5",
        survext="1",
    ),
    # The AUC
    Difference(
        "AUC estimates censoring weights by default",
        lambda library: (
            library.compute_auc(
                tensor([5.0, 3, 1, 2]),
                bool_tensor([1, 0, 1, 0]),
                tensor([1.0, 2, 3, 4]),
                new_time=tensor([3.5]),
            ).auc
        ),
        torchsurv="0.5",
        survext="0.4",
    ),
    Difference(
        "AUC uses the column of each event time",
        lambda library: (
            library.compute_auc(
                tensor([[0.0, 0, 0], [1, 1, 0], [2, 0, 0]]),
                bool_tensor([0, 1, 0]),
                tensor([1.0, 2, 3]),
            ).auc
        ),
        torchsurv="0",
        survext="1",
    ),
    Difference(
        "AUC is not cast to the integer dtype of time",
        lambda library: (
            library.compute_auc(FIVE_RISKS, bool_tensor([1] * 5), tensor([1, 2, 3, 4, 5])).auc
        ),
        torchsurv="[1, 0, 0, 0]",
        survext="[1, 0.5, 0.667, 0.5]",
    ),
    Difference(
        "AUC times are not cast to float32",
        lambda library: (
            library.compute_auc(
                FIVE_RISKS, bool_tensor([1] * 5), to_float64([0.1, 0.2, 0.3, 0.4, 0.5])
            ).auc
        ),
        torchsurv="[NaN, 1, 0.5, 0.667]",
        survext="[1, 0.5, 0.667, 0.5]",
    ),
    Difference(
        "AUC accepts integer events",
        lambda library: (
            library.compute_auc(FIVE_RISKS, tensor([1] * 5), tensor([1.0, 2, 3, 4, 5])).auc
        ),
        torchsurv="[1, 0.5]",
        survext="[1, 0.5, 0.667, 0.5]",
    ),
    Difference(
        "AUC integral omits only the last time",
        lambda library: library.compute_auc(
            FIVE_RISKS, bool_tensor([1] * 5), tensor([0.1, 0.2, 0.3, 0.4, 0.5]), "incident"
        ).integral(),
        torchsurv="0",
        survext="0.667",
    ),
    Difference(
        "AUC accepts a float new_time",
        lambda library: (
            library.compute_auc(
                FIVE_RISKS, bool_tensor([1] * 5), tensor([1.0, 2, 3, 4, 5]), new_time=2.5
            ).auc
        ),
        torchsurv="error",
        survext="0.5",
    ),
    Difference(
        "AUC rejects a NaN risk",
        lambda library: (
            library.compute_auc(
                tensor([nan, 2, 1]), bool_tensor([1, 1, 1]), tensor([1.0, 2, 3])
            ).auc
        ),
        torchsurv="[0, 0.5]",
        survext="error",
    ),
    Difference(
        "AUC standard error accounts for the weights",
        lambda library: library.compute_auc(
            RISK, EVENT, TIME, new_time=tensor([0.5])
        ).confidence_interval(),
        torchsurv="[0.578, 0.854]",
        survext="[0.537, 0.898]",
    ),
    Difference(
        "AUC comparison uses the covariance",
        lambda library: library.compute_auc(RISK, EVENT, TIME, new_time=tensor([0.5])).compare(
            library.compute_auc(RISK + randn(60) / 2, EVENT, TIME, new_time=tensor([0.5]))
        ),
        torchsurv="0.584",
        survext="0.554",
    ),
    # The Brier score
    Difference(
        "Brier score estimates censoring weights by default",
        lambda library: (
            library.compute_brier_score(
                zeros(4, 1) + 0.5, bool_tensor([0, 0, 1, 0]), tensor([1.0, 1, 2, 4]), tensor([3.0])
            ).brier_score
        ),
        torchsurv="0.125",
        survext="0.25",
    ),
    Difference(
        "Brier standard error accounts for estimated weights",
        lambda library: library.compute_brier_score(
            SURVIVAL,
            EVENT,
            TIME,
            tensor([0.5]),
            library.get_ipcw(EVENT, TIME),
            library.get_ipcw(EVENT, TIME, tensor([0.5])),
        ).confidence_interval(),
        torchsurv="[0.112, 0.21]",
        survext="[0.115, 0.208]",
    ),
    Difference(
        "Brier p-value takes its tail from null_value",
        lambda library: library.compute_brier_score(
            SURVIVAL, EVENT, TIME, tensor([0.5]), ones(60), ones(1)
        ).p_value("parametric", null_value=0.1),
        torchsurv="1",
        survext="0.069",
    ),
    Difference(
        "Brier score needs one column per time",
        lambda library: (
            library.compute_brier_score(
                zeros(2, 4), bool_tensor([1, 1]), tensor([1.0, 2]), tensor([1.0, 2])
            ).brier_score
        ),
        torchsurv="[0.5, 0, 0, 0]",
        survext="error",
    ),
    Difference(
        "Brier score rejects a NaN probability",
        lambda library: (
            library.compute_brier_score(
                zeros(2, 1) + nan, bool_tensor([1, 1]), tensor([1.0, 2]), tensor([1.0])
            ).brier_score
        ),
        torchsurv="NaN",
        survext="error",
    ),
    Difference(
        "Brier residuals are in order of time",
        lambda library: (
            library.compute_brier_score(
                tensor([[0.1], [0.2]]), bool_tensor([1, 1]), tensor([2.0, 1]), tensor([2.0])
            ).residuals
        ),
        torchsurv="[0.01, 0.04]",
        survext="[0.04, 0.01]",
    ),
    Difference(
        "row censored at new_time has survived it",
        lambda library: (
            library.compute_brier_score(
                zeros(4, 1) + 0.5, bool_tensor([1, 0, 0, 0]), tensor([2.0, 5, 5, 5]), tensor([5.0])
            ).brier_score
        ),
        torchsurv="0.0625",
        survext="0.25",
    ),
    Difference(
        "Brier score after the last censoring time is rejected",
        lambda library: (
            library.compute_brier_score(
                zeros(4, 1) + 0.5,
                bool_tensor([1, 0, 1, 0]),
                tensor([1.0, 2, 3, 4]),
                tensor([5.0]),
                ones(4),
                zeros(1),
            ).brier_score
        ),
        torchsurv="0.125",
        survext="error",
    ),
]


def format_value(value):
    if isinstance(value, torch.Tensor):
        value = value.detach().squeeze().tolist()
    if isinstance(value, list):
        return f"[{', '.join(map(format_value, value))}]"
    return "NaN" if math.isnan(value) else f"{value + 0:.3g}"


def run_call(call, package, error_types):
    torch.manual_seed(0)
    try:
        return format_value(call(Library(package)))
    except error_types:
        return "error"


@pytest.mark.parametrize("difference", DIFFERENCES, ids=lambda difference: difference.description)
def test_each_library_gives_its_listed_result(difference):
    input_errors = ValueError, TypeError
    internal_errors = RuntimeError, AttributeError, KeyError, IndexError
    assert run_call(difference.call, survext, input_errors) == difference.survext
    assert (
        run_call(difference.call, torchsurv, input_errors + internal_errors) == difference.torchsurv
    )
    assert difference.survext != difference.torchsurv
