"""Labels that are not tensors: missing values, dtypes, tables of outcomes, and compilation."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch.testing import assert_close

from survext import neg_partial_log_likelihood
from survext.loss import discrete, piecewise

LOG_HZ = torch.linspace(-1, 1, 8).view(4, 2)
EVENT, TIME = [True, True, False, True], [0.7, 0.1, 2.0, 0.7]


def test_float64_labels_are_rounded_as_a_float32_time_was():
    labels = {"cuts": [0.7], "start": np.array([0, 0, 2, 0.1]), "time_upper": pd.Series(TIME)}
    tensors = {name: torch.tensor(list(values)).float() for name, values in labels.items()}
    time = torch.tensor(TIME)
    actual = piecewise.neg_log_likelihood(LOG_HZ, EVENT, time, **labels)
    assert actual == piecewise.neg_log_likelihood(LOG_HZ, EVENT, time, **tensors)


@pytest.mark.parametrize("dtype", ["boolean", "Int64", "Float64", object, "category"])
def test_missing_event_is_an_error_unless_its_row_is_masked(dtype):
    event = pd.Series([True, None, False, True], dtype="boolean").astype(dtype)
    with pytest.raises(ValueError, match="event is nan in row 1"):
        neg_partial_log_likelihood(LOG_HZ[:, 0], event, TIME)
    weight = [1, 0, 1, 1]
    actual = neg_partial_log_likelihood(LOG_HZ[:, 0], event, TIME, weight=weight)
    assert actual == neg_partial_log_likelihood(LOG_HZ[:, 0], EVENT, TIME, weight=weight)


@pytest.mark.parametrize("dtype", [bool, "Int64"])
def test_data_frame_holds_many_outcomes(dtype):
    event = pd.DataFrame({"stroke": EVENT, "death": pd.Series(EVENT[::-1], dtype=dtype)})
    tensor = torch.tensor([EVENT, EVENT[::-1]]).T
    assert neg_partial_log_likelihood(LOG_HZ, event, TIME) == neg_partial_log_likelihood(
        LOG_HZ, tensor, TIME
    )
    logits, interval = LOG_HZ[:, None], [0] * 4
    actual = discrete.neg_log_likelihood(logits, event, interval)
    assert actual == discrete.neg_log_likelihood(logits, tensor, interval)


def test_array_may_be_reused_before_the_backward_pass():
    log_hz, time, cuts = LOG_HZ.clone().requires_grad_(), np.array(TIME), [0.5]
    expected = torch.autograd.grad(piecewise.neg_log_likelihood(log_hz, EVENT, TIME, cuts), log_hz)
    loss = piecewise.neg_log_likelihood(log_hz, EVENT, time, cuts)
    time[:] = 9
    assert_close(torch.autograd.grad(loss, log_hz), expected)


@pytest.mark.parametrize(
    ("convert", "strata", "fullgraph"),
    [
        (list, [0, 1, 1, 0], True),
        (np.array, [0, 1, 1, 0], True),
        (list, list("abba"), False),
        (np.array, list("abba"), False),
        (pd.Series, list("abba"), False),
    ],
)
def test_compiled_losses_take_the_same_labels(convert, strata, fullgraph):
    def compute_loss(log_hz, event, time, strata):
        cox_loss = neg_partial_log_likelihood(log_hz[:, 0], event, time, strata=strata)
        return cox_loss + piecewise.neg_log_likelihood(log_hz, event, time, [0.5])

    torch.compiler.reset()
    compiled = torch.compile(compute_loss, fullgraph=fullgraph, backend="eager")
    for step in (1, -1):
        arguments = (
            LOG_HZ,
            convert(EVENT[::step]),
            convert(TIME),
            convert(strata[step:] + strata[:step]),
        )
        assert_close(compiled(*arguments), compute_loss(*arguments))
