"""Losses, curves and metrics from their definitions, row by row. Shares no code with survext."""

import bisect
import itertools
import math

import torch


def _to_list(values, default, row_count):
    return [default] * row_count if values is None else values.tolist()


def _reduce_terms(log_hz, terms, reduction, divisor):
    differentiable_zero = log_hz.flatten()[:0].sum()
    terms = torch.stack([differentiable_zero + term for term in terms])
    if reduction == "none":
        return terms
    return terms.sum() / (1 if reduction == "sum" or divisor == 0 else divisor)


def _iterate_event_groups(log_hz, event, time, ties_method, strata, start, weight, eval_time):
    """Yields ((stratum, time), event rows, their columns, log denominators) per event group."""
    row_count = len(time)
    time, start = time.tolist(), _to_list(start, -math.inf, row_count)
    strata, weight = _to_list(strata, 0, row_count), _to_list(weight, 1, row_count)
    active_rows = [j for j in range(row_count) if weight[j] > 0]
    event_groups = {}
    for i in active_rows:
        if event[i]:
            event_groups.setdefault((strata[i], time[i]), []).append(i)

    for (stratum, t), event_rows in event_groups.items():
        at_risk = [j for j in active_rows if strata[j] == stratum and start[j] < t <= time[j]]
        if eval_time is None:
            columns = [log_hz if log_hz.ndim == 1 else log_hz[:, i] for i in event_rows]
        else:
            column_index = max(bisect.bisect_right(eval_time.tolist(), t) - 1, 0)
            columns = [log_hz[:, column_index]] * len(event_rows)
        log_denominators = []
        for r, eta in enumerate(columns):
            efron_coefficient = r / len(event_rows) if ties_method == "efron" else 0
            counts = [weight[j] * (1 - efron_coefficient * (j in event_rows)) for j in at_risk]
            hazards = eta[at_risk] + torch.tensor(counts, dtype=torch.float64).log()
            log_denominators.append(hazards.logsumexp(0))
        yield (stratum, t), event_rows, columns, log_denominators


def compute_cox_loss(
    log_hz,
    event,
    time,
    ties_method="efron",
    reduction="mean",
    strata=None,
    start=None,
    weight=None,
    eval_time=None,
):
    event_groups = list(
        _iterate_event_groups(log_hz, event, time, ties_method, strata, start, weight, eval_time)
    )
    terms, weight = [0] * len(time), _to_list(weight, 1, len(time))
    for _, event_rows, columns, log_denominators in event_groups:
        mean_log_denominator = sum(log_denominators) / len(event_rows)
        for i, eta in zip(event_rows, columns, strict=True):
            terms[i] = weight[i] * (mean_log_denominator - eta[i])

    event_weight = sum(weight[i] for _, event_rows, _, _ in event_groups for i in event_rows)
    return _reduce_terms(
        log_hz, terms, reduction, len(event_groups) if reduction == "mean" else event_weight
    )


def _interpolate_hazard(u, grid, log_hz):
    k = bisect.bisect_left(grid, u)
    if k == len(grid):
        return log_hz[-1].exp()
    if k == 0 or grid[k] == u:
        return log_hz[k].exp()
    left, right = log_hz[k - 1].exp() * (grid[k] - u), log_hz[k].exp() * (u - grid[k - 1])
    return (left + right) / (grid[k] - grid[k - 1])


def compute_flexible_loss(
    log_hz, event, time, eval_time, reduction="mean", start=None, weight=None
):
    row_count = len(time)
    time, start, weight = (
        time.tolist(),
        _to_list(start, 0, row_count),
        _to_list(weight, 1, row_count),
    )
    terms = [0] * row_count
    for i, grid in enumerate(eval_time.expand_as(log_hz).tolist()):
        if weight[i] == 0:
            continue
        knots = sorted({start[i], time[i], *(u for u in grid if start[i] < u < time[i])})
        hazard = {u: _interpolate_hazard(u, grid, log_hz[i]) for u in knots}
        integral = sum((b - a) * (hazard[a] + hazard[b]) / 2 for a, b in itertools.pairwise(knots))
        terms[i] = weight[i] * (integral - (hazard[time[i]].log() if event[i] else 0))
    return _reduce_terms(log_hz, terms, reduction, sum(weight))


def compute_baseline_jumps(
    log_hz, event, time, ties_method, strata=None, start=None, weight=None, eval_time=None
):
    """Returns {(stratum, time): jump of the cumulative baseline hazard}."""
    weights = _to_list(weight, 1, len(time))
    return {
        key: sum(weights[i] for i in event_rows)
        / len(event_rows)
        * sum((-x).exp() for x in log_denominators)
        for key, event_rows, _, log_denominators in _iterate_event_groups(
            log_hz, event, time, ties_method, strata, start, weight, eval_time
        )
    }


def compute_cox_survival(jumps, get_log_hz, new_time):
    """Returns one subject's curve. `get_log_hz(stratum, u)` is None where no hazard accrues."""
    accrued = [
        (u, math.exp(eta) * float(jump))
        for (stratum, u), jump in jumps.items()
        if (eta := get_log_hz(stratum, u)) is not None
    ]
    return [math.exp(-sum(hazard for u, hazard in accrued if u <= t)) for t in new_time]


def compute_weibull_loss(log_params, event, time, reduction="mean", start=None, weight=None):
    row_count = len(time)
    time, start, weight = (
        time.tolist(),
        _to_list(start, 0, row_count),
        _to_list(weight, 1, row_count),
    )
    terms = [0] * row_count
    for i, (log_scale, *log_shape) in enumerate(log_params.reshape(row_count, -1)):
        if weight[i] == 0 or start[i] == time[i]:
            continue
        scale, shape = log_scale.exp(), log_shape[0].exp() if log_shape else 1
        integral = (time[i] / scale) ** shape - ((start[i] / scale) ** shape if start[i] > 0 else 0)
        hazard = shape / scale * (time[i] / scale) ** (shape - 1)
        terms[i] = weight[i] * (integral - (hazard.log() if event[i] else 0))
    return _reduce_terms(log_params, terms, reduction, sum(weight))


def compute_concordance(
    estimate,
    event,
    time,
    weight=None,
    tmax=math.inf,
    start=None,
    strata=None,
    case_weight=None,
    tied_tol=0,
):
    """Differentiable in `case_weight`."""
    row_count = len(time)
    risk = estimate.reshape(row_count, -1).expand(row_count, row_count).tolist()
    time, start = time.tolist(), _to_list(start, -math.inf, row_count)
    strata, weight = _to_list(strata, 0, row_count), _to_list(weight, 1, row_count)
    concordance_score, pair_weight = torch.zeros(2, row_count, row_count, dtype=torch.float64)
    for i, j in itertools.product(range(row_count), repeat=2):
        outlives = time[j] > time[i] or (time[j] == time[i] and not event[j])
        if (
            event[i]
            and time[i] < tmax
            and outlives
            and start[j] < time[i]
            and strata[i] == strata[j]
        ):
            difference = risk[i][i] - risk[j][i]
            pair_weight[i, j] = weight[i] ** 2
            concordance_score[i, j] = weight[i] ** 2 * (
                1 if difference > tied_tol else 0 if difference < -tied_tol else 0.5
            )
    row_weight = torch.ones(row_count).double() if case_weight is None else case_weight.double()
    return (row_weight @ concordance_score @ row_weight) / (row_weight @ pair_weight @ row_weight)


def compute_censoring_weights(event, time, at, counts):
    """Returns 1 / G(`at`-), with row i repeated `counts[i]` times. Differentiable in `counts`."""
    inverse = torch.ones(len(at), dtype=torch.float64)
    for u in time[~event].unique():
        survivor_count, censored_count = counts[time > u].sum(), counts[(time == u) & ~event].sum()
        if censored_count > 0:
            inverse = inverse * torch.where(
                at > u,
                (survivor_count + censored_count) / survivor_count
                if survivor_count > 0
                else 0 * survivor_count,
                1,
            )
    return inverse


def _has_survived(event, time, at):
    return (time > at) | ((time == at) & ~event)


def compute_auc(estimate, event, time, new_time, auc_type, weight, counts):
    values = []
    for risk, t in zip(
        estimate.reshape(len(time), -1).expand(-1, len(new_time)).T, new_time, strict=True
    ):
        cases = weight * counts * event * (time <= t if auc_type == "cumulative" else time == t)
        controls, concordance_score = (
            counts * _has_survived(event, time, t),
            ((risk[:, None] - risk).sign().double() + 1) / 2,
        )
        values.append(cases @ concordance_score @ controls / (cases.sum() * controls.sum()))
    return torch.stack(values)


def compute_brier_score(estimate, event, time, new_time, weight, weight_new_time, counts):
    is_survivor = _has_survived(event[:, None], time[:, None], new_time)
    errors = torch.where(
        is_survivor, (1 - estimate) ** 2 * weight_new_time, estimate**2 * (weight * event)[:, None]
    )
    return torch.where(weight_new_time > 0, counts @ errors / counts.sum(), torch.nan)
