"""The arguments of each native loss. The fields are also those of its operators' schemas.

The native module reads the fields by name. In each type, `log_hz` is the first field and the only
one with a gradient, and the tensors precede the options.
"""

from typing import NamedTuple

from torch import Tensor

from survext._common.outcomes import Outcomes


class CoxInputs(NamedTuple):
    log_hz: Tensor
    eval_time: Tensor | None
    risk_sets: Tensor | None  # If None, the forward pass builds them.
    event: Tensor
    time: Tensor
    start: Tensor | None
    strata: Tensor | None
    weight: Tensor | None
    ties_method: str
    reduction: str


class CoxColumnsInputs(NamedTuple):
    """The vector form for each column of `log_hz`. A label is (n, T), or (n,) if it is shared."""

    log_hz: Tensor  # (n, T)
    risk_sets: Tensor | None  # Those of each column, or of one outcome if `event` is shared.
    event: Tensor
    time: Tensor
    start: Tensor | None
    strata: Tensor | None  # Always shared.
    weight: Tensor | None
    ties_method: str
    reduction: str
    # How reduced losses are combined. "outcomes": their sum or mean. "separate": they are not, and
    # the result is (T,). "causes": `event` holds (n,) codes, of which c + 1 is an event of column
    # c, and the sum of all terms is divided by the sum of the columns' divisors.
    combination: str


class LikelihoodInputs(NamedTuple):
    """A full likelihood. With T outcomes, a label is (n, T), or (n,) if it is shared."""

    log_hz: Tensor  # (n, K), or (n, K, T). In the discrete model, the logits.
    grid: Tensor | None  # `eval_time`, `cuts`, or None in the discrete model.
    event: Tensor
    time: Tensor  # In the discrete model, `interval`.
    start: Tensor | None  # In the discrete model, `first_interval`.
    strata: Tensor | None  # Always None.
    weight: Tensor | None
    time_upper: Tensor | None
    model: str  # "flexible", "piecewise" or "discrete".
    has_cause_codes: bool  # Whether `event` is (n,) codes, of which c + 1 is an event of outcome c.
    reduction: str

    def get_outcomes(self) -> Outcomes:
        return Outcomes(self.event, self.time, self.start, None, self.weight)


def make_likelihood_inputs(
    model: str,
    log_hz: Tensor,
    event: Tensor,
    time: Tensor,
    reduction: str,
    grid: Tensor | None = None,
    start: Tensor | None = None,
    weight: Tensor | None = None,
    time_upper: Tensor | None = None,
    has_cause_codes: bool = False,
) -> LikelihoodInputs:
    """The only code that depends on the order of the fields. Pass optional arguments by name."""
    strata = None
    return LikelihoodInputs(
        log_hz,
        grid,
        event,
        time,
        start,
        strata,
        weight,
        time_upper,
        model,
        has_cause_codes,
        reduction,
    )


class FineGrayInputs(NamedTuple):
    log_hz: Tensor
    event: Tensor  # 0 for censoring, and otherwise the cause.
    time: Tensor
    start: Tensor | None
    strata: Tensor | None
    weight: Tensor | None  # Always None.
    cause: int
    ties_method: str
    reduction: str


class WeibullInputs(NamedTuple):
    log_hz: Tensor  # `log_params`, of shape (n, 1) or (n, 2).
    event: Tensor
    time: Tensor
    start: Tensor | None
    strata: Tensor | None  # Always None.
    weight: Tensor | None
    time_upper: Tensor | None
    reduction: str
