"""Strings as strata keep their meaning between calls, batches, files and ranks."""

import hashlib
import io
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import survext
from survext import (
    Momentum,
    RiskSets,
    baseline_survival_function,
    neg_partial_log_likelihood,
    survival_function_cox,
)
from survext._common.categories import convert_strata
from survext.training import compute_streamed_baseline
from tests.support.process_groups import get_local_rows

NAMES = np.array(["oslo", "time", "stratum", "København"], dtype=object)
GRID = torch.tensor([0.0, 3.0])


def make_cohort():
    """Returns log_hz, event, time and integer strata. Most blocks of rows lack some strata."""
    generator = torch.Generator().manual_seed(0)
    log_hz = torch.randn(24, dtype=torch.float64, generator=generator)
    time = torch.randint(1, 6, (24,), generator=generator)
    return log_hz, torch.arange(24) % 3 > 0, time, torch.arange(24) // 6


def save_and_load(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def rename_strata(baseline):
    return {NAMES[code]: stored for code, stored in baseline.items()}


@pytest.mark.parametrize(
    "convert", [list, pd.Categorical, lambda names: np.char.encode(names.astype(str))]
)
@pytest.mark.parametrize("query", [[3, 1], [2], [1, 0, 3, 2, 1], []])
def test_saved_baseline_serves_any_subset_in_any_order(device, convert, query):
    log_hz, event, time, strata = make_cohort()
    log_hz = log_hz.to(device)
    by_code = baseline_survival_function(log_hz, event, time, strata)
    by_name = save_and_load(baseline_survival_function(log_hz, event, time, convert(NAMES[strata])))
    assert list(by_name) == sorted(NAMES)
    arguments = log_hz[: len(query)], [2, 4]
    assert_close(
        survival_function_cox(by_name, *arguments, convert(NAMES[query])),
        survival_function_cox(by_code, *arguments, torch.tensor(query)),
    )


@pytest.mark.parametrize("row_count", [6, 24], ids=["one stratum", "several"])
@pytest.mark.parametrize(
    ("new_strata", "message"),
    [
        (["oslo", "rome"], "new_strata holds stratum 'rome', which has no baseline.*'oslo'"),
        ([0, 0], "new_strata holds stratum 0, which has no baseline.*'oslo'"),
        (["oslo", None], "new_strata is missing in row 1"),
        (pd.Categorical([None, "oslo"]), "new_strata is missing in row 0"),
        (["oslo"], "new_strata must have 2 rows"),
    ],
)
def test_unknown_or_missing_stratum_is_named(row_count, new_strata, message):
    *data, strata = (column[:row_count] for column in make_cohort())
    baseline = save_and_load(baseline_survival_function(*data, NAMES[strata]))
    with pytest.raises(ValueError, match=message):
        survival_function_cox(baseline, torch.zeros(2), [2], new_strata)


@pytest.mark.parametrize("convert", [list, pd.Series, pd.Categorical, pd.array])
def test_missing_stratum_is_an_error_unless_its_row_is_masked(convert):
    log_hz, event, time, strata = make_cohort()
    names = convert([None, *NAMES[strata[1:]]])
    with pytest.raises(ValueError, match="strata is missing in row 0"):
        neg_partial_log_likelihood(log_hz, event, time, strata=names)
    weight = [0] + [1] * 23
    assert_close(
        neg_partial_log_likelihood(log_hz, event, time, strata=names, weight=weight),
        neg_partial_log_likelihood(log_hz, event, time, strata=strata, weight=weight),
    )


def test_binned_column_is_stored_by_its_text():
    log_hz, event, time, strata = make_cohort()
    bands = pd.cut(pd.Series(strata * 10 + 45), [0, 60, 120])
    baseline = save_and_load(baseline_survival_function(log_hz, event, time, bands))
    assert list(baseline) == ["(0, 60]", "(60, 120]"]
    by_code = baseline_survival_function(log_hz, event, time, strata // 2)
    assert_close(
        survival_function_cox(baseline, log_hz[-1:], [3], bands[-1:]),
        survival_function_cox(by_code, log_hz[-1:], [3], [1]),
    )


def test_code_of_a_string_is_fixed_for_saved_files():
    digest = hashlib.blake2b(b"oslo", digest_size=8).digest()
    assert convert_strata("strata", ["oslo"]).item() == int.from_bytes(digest, "little") >> 1


def test_momentum_matches_strata_between_batches_and_checkpoints():
    log_hz, event, time, strata = make_cohort()
    state = None
    for rows in torch.arange(24).split([8, 0, 8, 8]):
        model = Momentum(nn.Identity(), neg_partial_log_likelihood, batchsize=8, steps=3)
        if state is not None:
            model.load_state_dict(state)
        loss = model(log_hz[rows], event[rows], time[rows], strata=list(NAMES[strata[rows]]))
        state = save_and_load(model.state_dict())
    assert_close(loss, neg_partial_log_likelihood(log_hz, event, time, strata=strata))


def test_risk_sets_equal_the_function_bit_for_bit():
    generator = torch.Generator().manual_seed(0)
    time, strata = torch.randint(1, 20, (2, 300), generator=generator)
    labels = {"event": time % 3 > 0, "time": time, "strata": [f"site {x}" for x in strata]}
    risk_sets = RiskSets(**labels)
    for log_hz in torch.randn(8, 300, dtype=torch.float64, generator=generator):
        assert risk_sets.loss(log_hz) == neg_partial_log_likelihood(log_hz, **labels)


def test_masked_missing_stratum_does_not_merge_large_integers():
    log_hz, event, time, strata = make_cohort()
    strata, weight = strata + 2**60, torch.arange(24) > 0
    nullable = pd.Series(strata.numpy(), dtype="Int64")
    nullable[0] = pd.NA
    for function in (baseline_survival_function, survext.ConcordanceIndex()):
        options = {"weight" if function is baseline_survival_function else "case_weight": weight}
        assert_close(
            function(log_hz, event, time, strata=nullable, **options),
            function(log_hz, event, time, strata=strata, **options),
        )


def test_pickled_risk_sets_name_the_streamed_baseline():
    log_hz, event, time, strata = make_cohort()
    matrix = torch.stack([log_hz, -log_hz], 1)
    risk_sets = pickle.loads(pickle.dumps(RiskSets(event, time, NAMES[strata]).to("cpu")))
    expected = baseline_survival_function(matrix, event, time, strata, eval_time=GRID)
    actual = compute_streamed_baseline(nn.Identity(), matrix.split(7), risk_sets, GRID)
    assert_close(actual, rename_strata(expected))


def check_ranks_agree_on_strata(row_counts):
    log_hz, event, time, strata = make_cohort()
    table = pd.DataFrame({"event": event, "time": time, "site": NAMES[strata]})
    rows = get_local_rows(row_counts)
    shard = table.iloc[rows]
    site = shard.site.astype("category") if dist.get_rank() else shard.site
    assert_close(
        survext.distributed.neg_partial_log_likelihood(
            log_hz[rows], shard.event, shard.time, strata=site
        ),
        neg_partial_log_likelihood(log_hz, event, time, strata=strata),
    )
    matrix, risk_sets = torch.stack([log_hz, -log_hz], 1), RiskSets(shard.event, shard.time, site)
    assert_close(
        compute_streamed_baseline(nn.Identity(), [matrix[rows]], risk_sets, GRID.tolist()),
        rename_strata(baseline_survival_function(matrix, event, time, strata, eval_time=GRID)),
    )


@pytest.mark.parametrize("row_counts", [[8, 8, 8], [15, 0, 9]])
def test_ranks_with_different_strata_match_one_process(run_on_ranks, row_counts):
    run_on_ranks(check_ranks_agree_on_strata, row_counts)
