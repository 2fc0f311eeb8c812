"""Inputs with several causes, and the competing-risks formulas written as loops."""

import math

import torch

from tests.support.backends import move_to_device

OPTION_SETS = [(), ("strata",), ("start",), ("start", "strata")]


def make_cause_labels(row_count, options=(), time_count=None, cause_count=3):
    """`time_count` is the number of distinct times, or None for no ties. Some starts are < 0."""
    if time_count is None:
        time = torch.randperm(row_count).double() + 1
    else:
        time = torch.randint(1, time_count + 1, (row_count,)).double()
    labels = {"event": torch.randint(cause_count + 1, (row_count,)), "time": time}
    if "start" in options:
        labels["start"] = ((time + 1) * torch.rand(row_count)).floor() - 1
    if "strata" in options:
        labels["strata"] = torch.randint(3, (row_count,)) * 5 - 2
    if "weight" in options:
        labels["weight"] = (torch.rand(row_count) + 0.5) * (torch.rand(row_count) < 0.9)
    return labels


def simulate_delayed_entry(row_count):
    """Returns labels whose times are below 4. Cause 1 has the incidence (1 - exp(-0.8 t)) / 4."""
    event_time = torch.empty(row_count, dtype=torch.float64).exponential_(0.8)
    time = event_time.minimum(torch.rand(row_count) * 4)
    event = (1 + (torch.rand(row_count) > 0.25)) * (event_time == time)
    start = (torch.rand(row_count).double() * 1.3 - 0.5).clamp_min(0)
    labels = {"event": event, "time": time, "start": start}
    return {name: values[start < time] for name, values in labels.items()}


def append_isolated_rows(labels):
    """Delays the rows by 1, and appends censored rows in (0, 0.5] and (6, 7] to each stratum."""
    strata = labels.get("strata", torch.zeros(1)).unique()
    rows = {
        "event": torch.zeros(2 * len(strata)),
        "start": torch.tensor([0, 6]).repeat(len(strata)),
        "time": torch.tensor([0.5, 7]).repeat(len(strata)),
        "strata": strata.repeat_interleave(2),
    }
    shifted = {**labels, "start": labels["start"] + 1, "time": labels["time"] + 1}
    return {name: torch.cat([values, rows[name].to(values)]) for name, values in shifted.items()}


def bind_loss(backend, name):
    """Returns the function `name` of `competing_risks` on a Backend, for CPU tensors."""
    package = backend.module if backend.name == "reference" else backend.module.loss
    loss = getattr(package.competing_risks, name)
    return lambda log_hz, **inputs: loss(
        log_hz.to(backend.device), **move_to_device(inputs, backend.device)
    ).cpu()


def _compute_weight_factors(event, time, start):
    """Returns one stratum's distinct endpoints u, and the factor of G H at each.

    An infinitesimal row is always at risk, so that the zero factors of G and H cancel. The factor
    is 0 where events empty the risk set.
    """
    endpoints, factors = torch.cat([start, time]).unique(), []
    for u in endpoints:
        remaining = int(((start < u) & (u < time)).sum()) or 1e-30
        censored, entries = int(((time == u) & (event == 0)).sum()), int((start == u).sum())
        g_factor, h_factor = remaining / (remaining + censored), remaining / (remaining + entries)
        is_emptied_by_events = remaining + censored < 1 and (time == u).any()
        factors.append(0 if is_emptied_by_events else g_factor / h_factor)
    return endpoints, torch.tensor(factors, dtype=torch.float64)


def compute_fine_gray_terms(log_hz, event, time, cause, ties_method, start=None, strata=None):
    """Returns the n terms, from a weight for every pair of a row and an event time."""
    start = torch.full_like(time, -math.inf) if start is None else start
    strata = torch.zeros_like(event) if strata is None else strata
    terms = log_hz * 0
    for stratum in strata.unique():
        member = (strata == stratum) & (start < time)
        endpoints, factors = _compute_weight_factors(event[member], time[member], start[member])
        for point in time[member & (event == cause)].unique().tolist():
            is_retained = (event != 0) & (event != cause) & (time < point)
            is_in_range = (time[:, None] <= endpoints) & (endpoints < point)
            weight = is_retained * factors.where(is_in_range, 1).prod(1)
            weight = member * (weight + ((start < point) & (point <= time)))
            is_tied = member & (event == cause) & (time == point)
            size = int(is_tied.sum())
            fraction = torch.arange(size).double()[:, None] / size * (ties_method == "efron")
            log_weight = (weight * (1 - fraction * is_tied)).log()
            terms = terms + is_tied * ((log_hz + log_weight).logsumexp(1).mean() - log_hz)
    return terms


def compute_incidence_by_loop(baseline, get_log_hz, new_time):
    """Returns (T, C) incidences. `get_log_hz(time)` is (C,), or None for no hazard."""
    survival, total = 1.0, torch.zeros_like(baseline["baseline_hazard"][0])
    result = total.repeat(len(new_time), 1)
    for time, jump in zip(baseline["time"].tolist(), baseline["baseline_hazard"], strict=True):
        if (log_hz := get_log_hz(time)) is not None and jump.any():
            hazard = jump * log_hz.exp()
            total = total + survival * (1 - math.exp(-hazard.sum())) * hazard / hazard.sum()
            survival *= math.exp(-hazard.sum())
            result[new_time >= time] = total
    return result
