"""The curve module of the Cox model."""

import json
import reprlib
from typing import Any

import torch
from torch import Tensor

from survext._common.categories import convert_strata, hash_strings, holds_strings
from survext._common.dtypes import NUMERIC_OR_BOOL_DTYPES
from survext._common.search import searchsorted
from survext._common.time_dtypes import promote_to_64_bits
from survext._common.time_offsets import add_times, round_up_origin
from survext._validation.arguments import validate_model_output, validate_row_vector
from survext._validation.curves import convert_given, replace_unused_nan, validate_relative_time
from survext._validation.violations import (
    FINITE,
    Violation,
    find_grid_violations,
    find_nan,
    raise_if_invalid,
)
from survext.curves._baseline_lookup import BaselineLookup, MergedSteps, list_strata
from survext.curves._evaluation import (
    compute_hazard,
    compute_survival,
    convert_to_matrix_product,
    select_rows,
)
from survext.curves.baseline import Baseline
from survext.curves.cox import ColumnWeights, make_column_weights
from survext.nn._module import CurveModule, convert_buffer_times, mask_invalid_rows

_FLOAT64_BUFFER_NAMES = ("log_scale", "at_time", "at_boundary", "step_value")
_TABLE_NAMES = (*_FLOAT64_BUFFER_NAMES, "step_time", "step_key", "stratum_code", "stratum_json")


def _build_tables(baseline: Baseline, new_time: Tensor, eval_time: Tensor) -> dict[str, Tensor]:
    """Returns the buffers of `_TABLE_NAMES`. `CoxSurvival` describes them."""
    labels = list_strata(baseline)
    lookup = BaselineLookup(baseline, "strata", labels or None, len(labels), new_time.device)
    codes = range(len(labels)) if holds_strings(labels) else labels
    steps = lookup.merged_steps
    return {
        "log_scale": lookup.log_scale,
        "at_time": lookup.tabulate(new_time),
        "at_boundary": lookup.tabulate_before(eval_time[1:]),
        "step_time": steps.time,
        "step_key": steps.key,
        "step_value": steps.value,
        "stratum_code": torch.tensor(codes, dtype=torch.int64),
        "stratum_json": torch.tensor(list(json.dumps(labels).encode()), dtype=torch.uint8),
    }


class CoxSurvival(CurveModule):
    """`survext.survival_function_cox` as a module, with a copy of the baseline in its buffers.

    Args:
        baseline: The result of `baseline_survival_function`. With None, the module is empty until
            `load_state_dict` or `set_baseline` is called.
        new_time: (T,) times, in any order. It may be omitted with a `baseline` of None, for
            `load_state_dict` to supply.
        eval_time: (K,) strictly increasing times of the columns of an (n, K) `log_hz`, as in the
            loss. Without it, `log_hz` is constant over time.
        relative_time: Whether `new_time` counts from each subject's `given`.
        checks: On an invalid input, such as an unknown stratum, True raises ValueError, and False
            gives that subject NaN. None is True in eager mode on the CPU. An exported program
            always gives NaN.

    Attributes:
        strata: The baseline's strata in ascending order, as a list. It is empty without strata.

    Example:
        >>> from survext import baseline_survival_function
        >>> baseline = baseline_survival_function(torch.zeros(2), event=[1, 1], time=[1, 2])
        >>> CoxSurvival(baseline, new_time=[1, 2])(torch.zeros(1))
        tensor([[0.6065, 0.2231]])
    """

    new_time: Tensor
    eval_time: Tensor  # (K,), or empty.
    # With S strata, and H0 scaled as in `BaselineLookup`:
    log_scale: Tensor  # (S, 1), or empty without a baseline.
    at_time: Tensor  # (S, T): H0 at `new_time`.
    at_boundary: Tensor  # (S, K - 1): H0 just before each point of `eval_time` but the first.
    step_time: Tensor  # These three are the fields of `MergedSteps`, for H0 at `given`.
    step_key: Tensor
    step_value: Tensor
    stratum_code: Tensor  # (S,), ascending: each integer stratum, or the index of each string.
    stratum_json: Tensor  # The attribute `strata` in UTF-8, because safetensors has no strings.

    def __init__(
        self,
        baseline: Baseline | None = None,
        new_time: Any = None,
        eval_time: Any = None,
        relative_time: bool = False,
        checks: bool | None = None,
    ) -> None:
        super().__init__(relative_time, checks)
        for name, values in (("new_time", new_time), ("eval_time", eval_time)):
            self.register_buffer(name, convert_buffer_times(name, [] if values is None else values))
        raise_if_invalid([find_nan("new_time", self.new_time)])
        raise_if_invalid(find_grid_violations(self.eval_time))
        for name in _TABLE_NAMES:
            self.register_buffer(name, torch.empty(0, dtype=torch.float64))
        self.strata: list[Any] = []
        if baseline is not None:
            self.set_baseline(baseline)

    def set_baseline(self, baseline: Baseline) -> None:
        """Replaces the baseline, as after each epoch of training. The module keeps its device.

        Args:
            baseline: The result of `baseline_survival_function`.
        """
        if not len(self.new_time):
            raise ValueError("CoxSurvival requires at least 1 value in new_time; got none")
        # An inference tensor could be neither loaded into nor saved for a backward pass.
        with torch.inference_mode(False), torch.no_grad():
            for name, table in _build_tables(baseline, self.new_time, self.eval_time).items():
                setattr(self, name, table.to(self.new_time.device, copy=True))
        self._read_buffers()

    def _read_buffers(self) -> None:
        super()._read_buffers()
        self.strata = json.loads(bytes(self.stratum_json.tolist()) or b"[]")

    def _get_float64_buffer_names(self) -> tuple[str, ...]:
        return _FLOAT64_BUFFER_NAMES

    def _validate_log_hz(self, log_hz: Tensor) -> Tensor:
        """Returns shape (n, K), with K = 1 without `eval_time`."""
        if not len(self.log_scale):
            raise RuntimeError("CoxSurvival has no baseline. Call set_baseline or load_state_dict")
        log_hz = validate_model_output("log_hz", log_hz)
        log_hz = log_hz[:, None] if log_hz.ndim == 1 else log_hz
        column_count = max(1, len(self.eval_time))
        if log_hz.ndim != 2 or log_hz.shape[1] != column_count:
            raise ValueError(
                f"log_hz must have shape (n, {column_count}): one column, or one for each point of "
                f"eval_time; got {tuple(log_hz.shape)}"
            )
        return log_hz

    def _index_strata(self, strata: Any, log_hz: Tensor, checks: bool) -> tuple[Tensor, Tensor]:
        """Returns each row's index into the tables, and whether its stratum has no baseline."""
        if not self.strata:
            raise ValueError("strata must be None, because the baseline was fitted without strata")
        values = convert_strata("strata", strata)
        values = validate_row_vector("strata", values, NUMERIC_OR_BOOL_DTYPES, log_hz.shape[0])
        codes, order = self.stratum_code, None
        if not isinstance(strata, Tensor) and holds_strings(strata):
            codes, order = codes.new_tensor(hash_strings(map(str, self.strata))).sort()
        codes, values = promote_to_64_bits(codes, values.to(codes.device))
        index = searchsorted(codes, values).clamp_max(len(codes) - 1)
        is_unknown = codes[index] != values
        if checks and is_unknown.any():
            raise ValueError(
                f"strata holds a stratum without a baseline in row {int(is_unknown.nonzero()[0])}. "
                f"The baseline's strata are {reprlib.repr(self.strata)}"
            )
        return (index if order is None else order[index]), is_unknown

    def _compute_weights(self, stratum_index: Tensor, given: Tensor | None) -> ColumnWeights:
        """Both arguments are (n,) or (1,)."""
        steps = MergedSteps(self.step_time, self.step_key, self.step_value)
        if given is not None and self._relative_time:
            at_time = steps.evaluate(add_times(given, self.new_time), stratum_index[:, None])
            given = round_up_origin(given)
        else:
            at_time = self.at_time[stratum_index]
        at_boundary = self.at_boundary[stratum_index] if len(self.eval_time) > 1 else None
        weights = make_column_weights(at_time, at_boundary, is_on_grid=False)
        if given is None:
            return weights
        return weights.condition_on(steps.evaluate(given[:, None], stratum_index[:, None]))

    def _compute_survival(
        self, log_hz: Tensor, stratum_index: Tensor, given: Tensor | None, checks: bool
    ) -> Tensor:
        """Evaluates blocks of rows, so that the float64 temporaries do not grow with n."""
        shared_weights = integrate_shared = None
        time_count, column_count = len(self.new_time), log_hz.shape[1]
        if stratum_index.shape[0] == 1 and (given is None or given.shape[0] == 1):
            shared_weights = self._compute_weights(stratum_index, given)
            if column_count > 1:
                integrate = shared_weights.integrate
                integrate_shared = convert_to_matrix_product(integrate, log_hz, time_count)

        def get_weights(rows: slice) -> ColumnWeights:
            if shared_weights is not None:
                return shared_weights
            row_given = None if given is None else select_rows(given, rows)
            return self._compute_weights(select_rows(stratum_index, rows), row_given)

        if checks:
            log_hz = replace_unused_nan(
                "log_hz", log_hz, lambda rows: get_weights(rows).get_used_mask()
            )

        def compute_cumulative_hazard(rows: slice) -> Tensor:
            weights, block = get_weights(rows), log_hz[rows]
            if not checks and column_count > 1:
                block = block.where(weights.get_used_mask(), -torch.inf)
            log_scale = self.log_scale[select_rows(stratum_index, rows)]
            hazard = compute_hazard(block.double() + log_scale, inplace=True)
            return (weights.integrate if integrate_shared is None else integrate_shared)(hazard)

        shape = log_hz.shape[0], time_count
        return compute_survival(
            compute_cumulative_hazard, shape, max(time_count, column_count), log_hz
        )

    def forward(self, log_hz: Tensor, strata: Any = None, given: Any = None) -> Tensor:
        """Computes the curves.

        Args:
            log_hz: Log relative hazards: (n,) or (n, 1), or (n, K) at `eval_time`.
            strata: (n,). Each subject's stratum, required if the baseline has several. For strata
                that are strings, pass strings or, as an exported program must, indices into the
                attribute `strata`.
            given: A time that the subjects are known to have survived: a number, or one for each.
                The result is then S(t) / S(given). Required with `relative_time`.

        Returns:
            (n, T): float64 if `log_hz` is, and otherwise float32. It is differentiable.
        """
        log_hz = self._validate_log_hz(log_hz)
        validate_relative_time(self._relative_time, given)
        checks, invalid_masks = self._should_raise(log_hz), []
        if strata is not None:
            stratum_index, is_unknown = self._index_strata(strata, log_hz, checks)
            invalid_masks.append(is_unknown)
        elif len(self.strata) > 1:
            raise ValueError(f"the baseline has {len(self.strata)} strata, so strata is required")
        else:
            stratum_index = self.step_key.new_zeros(1)
        if given is not None:
            given = convert_given(given, log_hz.shape[0], log_hz.device)
            is_invalid = ~given.isfinite() if self._relative_time else given.isnan()
            if checks:
                raise_if_invalid([Violation(is_invalid, "given", given, FINITE)])
            invalid_masks.append(is_invalid)

        survival = self._compute_survival(log_hz, stratum_index, given, checks)
        return survival if checks else mask_invalid_rows(survival, invalid_masks)
