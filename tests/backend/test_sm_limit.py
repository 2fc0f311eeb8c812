"""A cooperative launch that the context has too few SMs for is repeated with fewer blocks."""

import pytest

from survext.reference import neg_partial_log_likelihood as reference_loss
from tests.support.backends import assert_matches_reference
from tests.support.input_factories import make_cox_inputs


@pytest.mark.parametrize("sm_limit", ["1", "3"])
def test_context_with_fewer_sms_than_the_device(native_backend, monkeypatch, sm_limit):
    if native_backend.name != "cuda_emulator":
        pytest.skip("only the emulator reads these variables")
    monkeypatch.setenv("SURVEXT_EMULATOR_SM_COUNT", "9")
    monkeypatch.setenv("SURVEXT_EMULATOR_SM_LIMIT", sm_limit)
    inputs = make_cox_inputs("vector", 5000, ("start",))
    assert_matches_reference(native_backend.compute_cox_loss, reference_loss, **inputs)
