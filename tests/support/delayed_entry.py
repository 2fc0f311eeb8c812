"""Left-truncated cohorts, and the metrics with `start` and `case_weight` by their definitions."""

import math

import torch

from tests.support.metric_inputs import BASELINE_HAZARD


def simulate_population(row_count, time_step=None, competing_hazard=0.0):
    """Returns the risk, the uncensored time and cause, and the labels of the observed rows.

    A third of the subjects enter at 0, and the others within 6 years. A subject that fails before
    its entry is not observed. With `time_step`, entries are rounded down to its multiples, and
    exits up.
    """
    risk = torch.randn(row_count).double()
    first, second, follow_up = torch.empty(3, row_count).double().exponential_()
    failure, index = torch.stack(
        [first / (BASELINE_HAZARD * risk.exp()), second / competing_hazard]
    ).min(0)
    start = (9 * torch.rand(row_count).double() - 3).clamp_min(0)
    censoring = start + 10 * follow_up
    if time_step is not None:
        start = (start / time_step).floor() * time_step
        failure, censoring = ((x / time_step).ceil() * time_step for x in (failure, censoring))
    is_observed = start < failure
    labels = {
        "event": (index + 1) * (failure <= censoring),
        "time": failure.minimum(censoring),
        "start": start,
    }
    observed = {name: column[is_observed] for name, column in labels.items()}
    return risk, failure, index + 1, is_observed, observed


def compute_survival_between_ages(risk, first_age, last_age):
    """The true probability for `simulate_age_cohort`, whose hazard is Gompertz."""
    first, last = ((0.09 * (torch.as_tensor(age) - 70)).exp() for age in (first_age, last_age))
    return (0.15 * risk.exp() * (first - last)).exp()


def simulate_age_cohort(row_count, correlation):
    """Returns the risk and the ages at entry, failure and censoring of a population alive at 40.

    Subjects enter between 40 and 70, unless they have failed, and are followed for 6 to 12 years.
    `correlation` is that of the risk, a standard normal log hazard, and the age at entry.
    """
    entry, follow_up = torch.rand(2, row_count).double()
    noise = torch.randn_like(entry)
    risk = correlation * 12**0.5 * (entry - 0.5) + (1 - correlation**2) ** 0.5 * noise
    baseline_cumulative_hazard = torch.empty_like(risk).exponential_() / risk.exp()
    failure = 70 + (baseline_cumulative_hazard / 0.15 + math.exp(-2.7)).log() / 0.09
    start = 40 + 30 * entry
    return risk, start, failure, start + 6 + 6 * follow_up


def make_entry_inputs(row_count, is_tied, has_start, weight_kind, has_cause=False):
    """Returns labels with large early risk sets, and event times that have controls."""
    time = torch.rand(row_count).double() * 20 + 1
    start = (torch.rand(row_count).double() * 1.5 - 0.5).clamp_min(0) * time
    if is_tied:
        time, start = time.ceil(), start.floor()
    event = torch.randint(3, (row_count,))
    event[:3], time[:3], start[:3] = 0, 30, 0
    labels = {"event": event if has_cause else event > 0, "time": time}
    if has_start:
        labels["start"] = start
    if weight_kind == "integer":
        labels["case_weight"] = torch.randint(1, 4, (row_count,))
    elif weight_kind == "fractional":
        labels["case_weight"] = torch.rand(row_count).double() * 3 + 0.1
    return labels, time[labels["event"] == 1].unique()


def compute_entry_weights(event, time, start, at, counts):
    """N S(t-) / Y(t) at each t of `at`. Differentiable in `counts`."""

    def count_at_risk(times):
        return ((start < times[:, None]) & (time >= times[:, None])).double() @ counts

    event_times = time[event > 0].unique()
    event_count = ((time == event_times[:, None]) & (event > 0)).double() @ counts
    factors = 1 - event_count / count_at_risk(event_times).clamp_min(1e-300)
    survival = torch.where(event_times < at[:, None], factors, 1).prod(1)
    return counts.sum() * survival / count_at_risk(at).clamp_min(1e-300)


def compute_group_weights(labels, new_time, counts, auc_type="cumulative"):
    """Returns the (n, K) weights of the cases, of the competing events and of the survivors."""
    event, time = labels["event"].long(), labels["time"]
    start = labels.get("start", torch.zeros_like(time))
    per_row = (counts * compute_entry_weights(event, time, start, time, counts))[:, None]
    per_time = compute_entry_weights(event, time, start, new_time, counts)
    event, time, start = event[:, None], time[:, None], start[:, None]
    has_exited = time <= new_time
    is_case = (event == 1) & (has_exited if auc_type == "cumulative" else time == new_time)
    is_survivor = (start < new_time) & (~has_exited | ((time == new_time) & (event == 0)))
    return (
        per_row * is_case,
        per_row * ((event > 1) & has_exited),
        counts[:, None] * per_time * is_survivor,
    )


def compute_auc(estimate, labels, new_time, counts, auc_type="cumulative"):
    case, competing, survivor = compute_group_weights(labels, new_time, counts, auc_type)
    estimate, control = estimate.view(len(counts), -1).expand_as(case), competing + survivor
    score = ((estimate[:, None] - estimate).sign().double() + 1) / 2
    return torch.einsum("ik,ijk,jk->k", case, score, control) / (case.sum(0) * control.sum(0))


def compute_brier_score(risk, labels, new_time, counts):
    case, competing, survivor = compute_group_weights(labels, new_time, counts)
    return (case * (1 - risk) ** 2 + (competing + survivor) * risk**2).sum(0) / counts.sum()
