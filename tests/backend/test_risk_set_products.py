"""The products with the risk-set matrix, against that matrix."""

import pytest
import torch

from survext._common.event_groups import build_event_groups
from survext._common.outcomes import Outcomes
from survext.ops.risk_set_products import RiskSetProducts


def make_outcomes(row_count, max_duration, has_start, stratum_count):
    start = torch.randint(-5, 1000, (row_count,)) * has_start
    time = start.clamp_min(0) + torch.randint(max_duration, (row_count,))
    return Outcomes(
        event=(torch.rand(row_count) < 0.6) & ((start < time) | (not has_start)),
        time=time,
        start=start if has_start else None,
        strata=torch.randint(stratum_count, (row_count,)) if stratum_count > 1 else None,
        weight=(torch.rand(row_count) < 0.9).float(),
    )


# A block has 256 positions, and a CPU tile has 64 columns.
@pytest.mark.parametrize(
    ("row_count", "max_duration", "stratum_count", "column_count"),
    [
        (7, 3, 1, 1),
        (256, 5, 1, 2),
        (300, 1000, 2, 67),
        pytest.param(1400, 1000, 1, 3, marks=pytest.mark.sanitize),
        (1500, 30, 3, 3),
        (1100, 1000, 300, 2),
    ],
)
@pytest.mark.parametrize("has_start", [False, True])
def test_products_match_dense_matrix(
    native_backend, row_count, max_duration, stratum_count, column_count, has_start
):
    device = torch.device(native_backend.device)
    outcomes = make_outcomes(row_count, max_duration, has_start, stratum_count)
    groups, products = build_event_groups(outcomes), RiskSetProducts(outcomes.to(device))
    group_index = torch.arange(len(groups.group_size))[:, None]
    at_risk = ((groups.first_group <= group_index) & (group_index < groups.end_group)).double()
    assert products.event_row.tolist() == groups.event_row.tolist()
    assert products.event_group.tolist() == groups.event_group.tolist()
    assert products.is_at_risk.tolist() == at_risk.any(0).tolist()

    def assert_matches(actual, expected):
        torch.testing.assert_close(actual.cpu(), expected, rtol=1e-12, atol=0)

    # Positive values of very different magnitudes, which any subtraction would cancel.
    values = torch.rand(row_count, column_count).double()
    weight = (40 * torch.randn(row_count).double()).exp()
    masked_values = values.masked_fill(outcomes.weight[:, None] == 0, torch.nan).to(device)
    sums = products.sum_risk_sets(masked_values, weight.to(device))
    assert_matches(sums, at_risk * weight @ values)

    selected = torch.arange(0, len(at_risk), 2)
    event_values = (values * weight[:, None])[groups.event_row]
    expected = torch.zeros_like(sums.cpu()).index_add(0, groups.event_group, event_values)
    sums = products.sum_events(masked_values, weight.to(device), selected.to(device))
    assert_matches(sums, expected[selected])

    group_values = (40 * torch.randn(len(at_risk), column_count).double()).exp()
    output = values.to(device, copy=True)
    products.add_span_sums_(output, weight.to(device), group_values.to(device))
    assert_matches(output, values + weight[:, None] * (at_risk.T @ group_values))
