"""`relative_time=True`, against one call for each subject at its absolute times."""

import pytest
import torch
from torch.testing import assert_close

import survext
from survext.loss import competing_risks, cox, piecewise, survival

SUBJECT_COUNT = 12
NEW_TIME = [7, 0, 30, 2, 7]
GRID = [0, 3, 8, 10, 17]


class Curves:
    """Every curve function on one cohort with tied times. `convert_time` maps integer times."""

    def __init__(self, convert_time, device="cpu", subject_count=SUBJECT_COUNT):
        generator = torch.Generator().manual_seed(0)

        def draw_integers(end, *shape):
            return torch.randint(end, shape, generator=generator).to(device)

        self.convert_time = lambda times: convert_time(torch.as_tensor(times, device=device))
        self.grid, self.given = self.convert_time(GRID), draw_integers(20, subject_count)
        self.log_hz = (draw_integers(100, subject_count, 5, 2).double() / 50 - 2).requires_grad_()
        self.strata = draw_integers(3, subject_count, 3)
        boundaries = draw_integers(6, subject_count, 6).cumsum(1)  # Three rows, with gaps.
        self.start, self.stop = (self.convert_time(boundaries[:, k::2]) for k in (0, 1))
        cause, time = draw_integers(3, 300), self.convert_time(draw_integers(40, 300) + 1)
        log_hz, strata = self.log_hz.new_zeros(300, 2), draw_integers(3, 300)
        self.baselines = {
            is_stratified: (
                cox.baseline_survival_function(log_hz[:, 0], cause > 0, time, labels),
                competing_risks.baseline_cumulative_incidence_function(log_hz, cause, time, labels),
            )
            for is_stratified, labels in ((False, None), (True, strata))
        }

    def predict(self, name, rows, new_time, given, **options):
        name, _, suffix = name.partition(", ")
        baseline, cause_baseline = self.baselines[suffix == "strata"]
        log_hz, grid, times = self.log_hz[rows], self.grid, self.convert_time(new_time)
        first, options = log_hz[..., 0], {"given": self.convert_time(given), **options}
        strata = self.strata[rows, 0] if suffix else None
        row_strata = self.strata[rows].flatten() if suffix else None
        id = torch.arange(len(log_hz)).repeat_interleave(3)
        paths = id, self.start[rows].flatten(), self.stop[rows].flatten(), times
        row_log_hz, row_grid_log_hz = log_hz[:, :3].flatten(0, 1), first.repeat_interleave(3, 0)
        row_grid_log_hz = row_grid_log_hz + row_log_hz[:, 1:]
        function, *arguments = {
            "cox": (cox.survival_function_cox, baseline, first[:, 0], times, strata),
            "cox grid": (cox.survival_function_cox, baseline, first, times, strata),
            "cox columns": (cox.survival_function_cox, baseline, first, times, strata),
            "cox path": (cox.path_survival, baseline, row_log_hz[:, 0], *paths, row_strata),
            "incidence": (INCIDENCE, cause_baseline, log_hz[:, 0], times, strata),
            "incidence grid": (INCIDENCE, cause_baseline, log_hz, times, strata),
            "event-free grid": (EVENT_FREE, cause_baseline, log_hz, times, strata),
            "incidence path": (PATH_INCIDENCE, cause_baseline, row_log_hz, *paths, row_strata),
            "flexible": (survival.survival_function, first - 2, times, grid),
            "flexible per row": (
                survival.survival_function,
                *(first - 2, times, grid + self.strata[rows, :1]),
            ),
            "flexible path": (survival.path_survival, row_grid_log_hz - 1, *paths, grid),
            "piecewise": (piecewise.survival_function, log_hz - 2, times, grid[1:]),
            "piecewise incidence": (PIECEWISE_INCIDENCE, log_hz - 2, times, grid[1:]),
            "weibull": (survext.survival_function_weibull, first[:, :2] * 0.3 + 1, times),
            "exponential": (survext.survival_function_weibull, first[:, 0] + 4, times),
        }[name]
        if name.endswith("grid"):
            options["eval_time"] = grid
        return function(*arguments, **options)

    def predict_relative(self, name, new_time=NEW_TIME):
        return self.predict(name, slice(None), new_time, self.given, relative_time=True)


INCIDENCE = competing_risks.cumulative_incidence_function
EVENT_FREE = competing_risks.survival_function
PATH_INCIDENCE = competing_risks.path_cumulative_incidence
PIECEWISE_INCIDENCE = competing_risks.piecewise_incidence_function
STEP_NAMES = ["cox", "cox grid", "cox columns", "cox path"]
STEP_NAMES += ["incidence", "incidence grid", "event-free grid", "incidence path"]
STEP_NAMES += [f"{name}, strata" for name in STEP_NAMES]
TRACEABLE_NAMES = ["flexible", "piecewise", "piecewise incidence", "weibull"]
NAMES = [*STEP_NAMES, *TRACEABLE_NAMES, "flexible per row", "flexible path", "exponential"]


@pytest.mark.parametrize("name", NAMES)
def test_values_and_gradients_match_absolute_times(device, name):
    curves = Curves(lambda times: times, device)
    for new_time in (NEW_TIME, GRID):
        times = curves.given.new_tensor(new_time)
        expected = torch.cat(
            [
                curves.predict(name, slice(i, i + 1), times + given, given)
                for i, given in enumerate(curves.given)
            ]
        )
        result = curves.predict_relative(name, new_time)
        assert_close(result, expected)
        gradients = (
            torch.autograd.grad(x.square().sum(), curves.log_hz) for x in (result, expected)
        )
        assert_close(*gradients)
    shared = curves.predict(name, slice(None), times, 4, relative_time=True)
    assert_close(shared, curves.predict(name, slice(None), times + 4, 4))
    assert curves.predict_relative(name, GRID)[:, 0].unique().tolist() in ([0], [1])


@pytest.mark.parametrize("name", STEP_NAMES)
@pytest.mark.parametrize(
    ("dtype", "divisor"), [(torch.float32, 10), (torch.float64, 10), (torch.float32, 365.25)]
)
def test_rounded_sum_reaches_tied_event(name, dtype, divisor):
    curves = Curves(lambda times: (times.double() / divisor).to(dtype), subject_count=100)
    exact = Curves(lambda times: times, subject_count=100)
    assert_close(curves.predict_relative(name, GRID), exact.predict_relative(name, GRID))


@pytest.mark.parametrize("baseline_dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("given_dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("time_dtype", [torch.float32, torch.float64])
def test_mixed_dtypes_reach_tied_event(baseline_dtype, given_dtype, time_dtype):
    def predict(times, given, new_time):
        baseline = cox.baseline_survival_function(torch.zeros(200), times > 0, times)
        log_hz = torch.zeros(100)
        return cox.survival_function_cox(
            baseline, log_hz, new_time, given=given, relative_time=True
        )

    columns = torch.arange(1, 201), torch.arange(100), torch.arange(100)
    dtypes = baseline_dtype, given_dtype, time_dtype
    decimals = ((x.double() / 10).to(dtype) for x, dtype in zip(columns, dtypes, strict=True))
    assert torch.equal(predict(*decimals), predict(*columns))


@pytest.mark.parametrize("name", ["cox path, strata", "flexible path", "incidence path", "weibull"])
def test_given_conditions_on_survival(name):
    curves = Curves(lambda times: times)
    result = curves.predict(name, slice(None), [5, 9, 25], 9)
    unconditional = curves.predict(name, slice(None), [9, 9, 25], 0)
    if result.ndim == 3:
        result, unconditional = 1 - result.sum(2), 1 - unconditional.sum(2)
    assert_close(result, unconditional / unconditional[:, :1])


@pytest.mark.parametrize("name", NAMES)
def test_blocks_and_empty_batch(name, monkeypatch):
    curves = Curves(lambda times: times)
    expected = curves.predict_relative(name)
    for module in ("_evaluation", "_incidence", "piecewise"):
        monkeypatch.setattr(f"survext.curves.{module}.get_rows_per_block", lambda *_: 5)
    with torch.no_grad():
        assert_close(curves.predict_relative(name), expected)
        empty = curves.predict(name, slice(0), NEW_TIME, curves.given[:0], relative_time=True)
    assert empty.shape == (0, *expected.shape[1:])


@pytest.mark.parametrize("name", [name for name in NAMES if "strata" not in name])
def test_missing_or_infinite_given_raises(name):
    curves = Curves(lambda times: times)
    with pytest.raises(ValueError, match="given is inf"):
        curves.predict(name, slice(None), NEW_TIME, torch.inf, relative_time=True)
    curves.convert_time = lambda times: times if times is None else torch.tensor(times)
    with pytest.raises(ValueError, match="but given is None"):
        curves.predict(name, slice(None), NEW_TIME, None, relative_time=True)


@pytest.mark.parametrize("name", TRACEABLE_NAMES)
def test_compiles_without_graph_break(name):
    curves = Curves(lambda times: times / 2)
    compiled = torch.compile(curves.predict_relative, fullgraph=True, backend="eager")
    assert_close(compiled(name), curves.predict_relative(name))
