"""The tables that a fitted Cox model reports."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from survext._common.extras import import_optional

if TYPE_CHECKING:
    import pandas


def _format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Aligns the first column to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return "\n".join(
        "  ".join([label.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
        for label, *cells in (header, *rows)
    )


def _format_number(value: float) -> str:
    return f"{value:#.4g}".removesuffix(".")


def _format_p_value(p_value: float) -> str:
    return "<1e-300" if p_value < 1e-300 else f"{p_value:#.3g}"


def _format_test(label: str, statistic: float, degrees: float, p_value: float) -> list[str]:
    return [label, f"{statistic:.2f}", f"{round(degrees, 2):g}", _format_p_value(p_value)]


_TEST_HEADER = ("", "chi-squared", "df", "p")


class GlobalTest(NamedTuple):
    """A test of the hypothesis that every coefficient is 0.

    Attributes:
        statistic: The chi-squared statistic.
        degrees_of_freedom: The number of columns, or with a penalty their effective number.
        p_value: The upper tail probability of `statistic`.
    """

    statistic: float
    degrees_of_freedom: float
    p_value: float


class CoxSummary(NamedTuple):
    """The result of `CoxFit.summary`, which prints as a table. Each tensor is (p,) and float64.

    Attributes:
        names: The names of the columns of `x`.
        coef, hazard_ratio: The log hazard ratios, and their exponentials.
        standard_error: That of `coef`, from the robust variance if `is_robust`. The intervals,
            `z`, `p_value` and the Wald test use the same variance.
        model_standard_error: That from the inverse information.
        z, p_value: `coef / standard_error`, and its two-sided normal tail probability.
        lower, upper: The confidence limits of `hazard_ratio`, at the level 1 - `alpha`.
        alpha, is_robust: The arguments of `summary`, as resolved.
        likelihood_ratio_test, wald_test, score_test: Each is a `GlobalTest`. The first and the
            last assume independent rows and frequency weights.
        robust_score_test: A score test without those assumptions, or None unless `is_robust`.
        row_count, event_count: The numbers of rows and of events with a non-zero weight.
        log_likelihood: The log partial likelihood, without the penalty.
        diverging_columns: The names of the columns whose coefficients did not converge.
    """

    names: list[str]
    coef: Tensor
    hazard_ratio: Tensor
    standard_error: Tensor
    model_standard_error: Tensor
    z: Tensor
    p_value: Tensor
    lower: Tensor
    upper: Tensor
    alpha: float
    is_robust: bool
    likelihood_ratio_test: GlobalTest
    wald_test: GlobalTest
    score_test: GlobalTest
    robust_score_test: GlobalTest | None
    row_count: int
    event_count: int
    log_likelihood: float
    diverging_columns: list[str]

    def to_frame(self) -> "pandas.DataFrame":
        """Converts the table of coefficients. It needs pandas.

        Returns:
            A DataFrame with a row for each of `names`, and a column for each tensor.
        """
        fields = self._asdict().items()
        columns = {name: value.tolist() for name, value in fields if isinstance(value, Tensor)}
        return import_optional("pandas").DataFrame(columns, self.names)

    def __repr__(self) -> str:
        level = f"{100 * (1 - self.alpha):g}%"
        columns = {"coef": self.coef, "se": self.model_standard_error}
        if self.is_robust:
            columns["robust se"] = self.standard_error
        columns["hazard ratio"] = self.hazard_ratio
        columns |= {f"lower {level}": self.lower, f"upper {level}": self.upper}
        cells = [map(_format_number, column.tolist()) for column in columns.values()]
        z = [f"{value:.2f}" for value in self.z.tolist()]
        p_value = map(_format_p_value, self.p_value.tolist())
        rows = list(zip(self.names, *cells, z, p_value, strict=True))
        tests = {
            "Likelihood ratio": self.likelihood_ratio_test,
            "Robust Wald" if self.is_robust else "Wald": self.wald_test,
            "Score": self.score_test,
            "Robust score": self.robust_score_test,
        }
        test_rows = [_format_test(label, *test) for label, test in tests.items() if test]
        paragraphs = [
            f"{self.row_count} rows, {self.event_count} events, "
            f"log partial likelihood {self.log_likelihood:.3f}",
            _format_table(["", *columns, "z", "p"], rows),
            _format_table(_TEST_HEADER, test_rows),
        ]
        if self.is_robust:
            paragraphs.append(
                "The intervals, z and p use the robust se. The likelihood ratio and score tests "
                "are not robust."
            )
        if self.diverging_columns:
            paragraphs.append(
                f"Diverging coefficients: {', '.join(self.diverging_columns)}. Their rows and the "
                "Wald test are not valid."
            )
        return "\n\n".join(paragraphs)


class ProportionalHazardsTest(NamedTuple):
    """The result of `CoxFit.test_proportional_hazards`, which prints as a table.

    Attributes:
        names: The names of the columns of `x`.
        statistic, p_value: (p,). Each column's chi-squared test, on one degree of freedom. NaN for
            a column whose effect cannot vary with time, as when all its events are tied.
        global_statistic, global_p_value: Scalar tensors: the test of all the columns together.
        degrees_of_freedom: That of the global test.
    """

    names: list[str]
    statistic: Tensor
    p_value: Tensor
    global_statistic: Tensor
    global_p_value: Tensor
    degrees_of_freedom: int

    def __repr__(self) -> str:
        tests = zip(self.names, self.statistic.tolist(), self.p_value.tolist(), strict=True)
        rows = [_format_test(name, statistic, 1, p_value) for name, statistic, p_value in tests]
        statistic, p_value = self.global_statistic.item(), self.global_p_value.item()
        rows.append(_format_test("Global", statistic, self.degrees_of_freedom, p_value))
        return _format_table(_TEST_HEADER, rows)
