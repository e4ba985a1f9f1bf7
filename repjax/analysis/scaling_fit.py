"""The result of `fit_scaling`, and its formats: text, HTML and JSON."""

import dataclasses
import html
import math
from collections.abc import Iterable
from typing import Any

import pandas as pd

from .bounds import Bound
from .estimate import Estimate
from .metric_selection import REGRET, get_statistic_name
from .typeset import SYMBOLS
from .verdict import Side, Verdict

EstimatesByAxis = dict[str, Estimate | None]

_BOUND_FIELDS = (
    *("constants", "exponents", "residual_slopes", "regret_over_bound", "regret_over_fitted"),
    *("logs", "sides", "loose_along"),
)
"""The attributes of a `ScalingFit` that have a meaning only with a bound."""


@dataclasses.dataclass(frozen=True, repr=False)
class ScalingFit:
    """The result of `fit_scaling`: a policy's regret, or another metric, compared with a bound.

    An estimate is None if the grid cannot identify it: its axis has one value or is collinear with
    another, the free fit has no residual degrees of freedom, or its term is under 1 % of the metric
    in every cell. A term whose constant is 0 has no exponents either. An exponent whose entire
    interval is within 0.005 of zero is printed as 0.00.

    For a metric other than regret without a bound, only `power_law` is fitted. `verdict` is then
    None, `misfit` is that of the power law, and the attributes that need a bound are empty.

    Attributes:
        policy: The label of the policy, or of its `[[policy]]` table.
        verdict: "consistent", "inconsistent" or "inconclusive", or None without a bound.
        misfit: The `median` and `worst` relative error of the bound with fitted constants.
        constants: The constant of the bound's `first` term, its `second` and so on, with the
            exponents fixed.
        exponents: The exponents of each term, by axis, when they are free.
        power_law: The exponents of a single power law, which blends the terms.
        residual_slopes: The slope of log(metric / fitted bound) along the logarithm of each axis.
        regret_over_bound: The `min` and `max` of metric / bound over the cells, with constants 1.
        cells: The number of cells that were fitted.
        cells_left_out: The number of cells that were excluded.
        seeds: The number of seeds in each cell.
        bound: The formula as it was passed. For regret, None means the paper's bound.
        where: The condition as it was passed, or None.
        logs: How many powers of a logarithm the bound was allowed to hide.
        sides: The evidence for the verdict. Along an `axis` from `start` to `end`, each has a
            `slope` with its `limit`, and the `persistent_slope` that does not decay with its
            `tolerance`.
        loose_along: The axes along which metric / fitted bound falls faster than the limit.
        regret_over_fitted: The `min` and `max` of metric / fitted bound over the cells. The `max`
            is the worst cell.
        quantile: The quantile of the metric that was fitted. None means the mean.
        metric: The name of the metric or diagnostic that was fitted.
    """

    policy: str
    verdict: Verdict | None
    misfit: dict[str, float]
    constants: dict[str, Estimate | None]
    exponents: dict[str, EstimatesByAxis]
    power_law: EstimatesByAxis
    residual_slopes: EstimatesByAxis
    regret_over_bound: dict[str, float]
    cells: int
    cells_left_out: int
    seeds: int
    bound: str | None = None
    where: str | None = None
    _bound_exponents: list[list[str]] = dataclasses.field(default_factory=list, compare=False)
    """Each term's exponents in the bound. A tilde marks the mean of one that varies."""
    _fitted_constants: list[float] = dataclasses.field(default_factory=list, compare=False)
    """One optimal choice of constants, even where the grid does not identify them."""
    logs: float = 2
    sides: list[Side] = dataclasses.field(default_factory=list)
    loose_along: list[str] = dataclasses.field(default_factory=list)
    regret_over_fitted: dict[str, float] = dataclasses.field(default_factory=dict)
    quantile: float | None = None
    metric: str = REGRET

    def to_dict(self) -> dict[str, Any]:
        """Return this policy's entry in `fit.json`.

        Returns:
            The attributes other than `policy` that are not None, as JSON types with None for NaN.
            A custom bound adds `bound_latex`. `metric` is omitted if it is regret, and so are the
            attributes that need a bound if there is none.
        """
        entry = {
            name: _to_json_value(value)
            for name, value in vars(self).items()
            if value is not None and name != "policy" and not name.startswith("_")
        }
        if self.metric == REGRET:
            del entry["metric"]
        if self.verdict is None:
            return {name: value for name, value in entry.items() if name not in _BOUND_FIELDS}
        if self.bound:
            entry["bound_latex"] = " + ".join(self._parsed_bound.format_latex_terms())
        return entry

    @property
    def _parsed_bound(self) -> Bound:
        return Bound.from_text(self.bound, self.where, self.metric)

    @property
    def _statistic_name(self) -> str:
        return get_statistic_name(self.metric, self.quantile)

    def __repr__(self) -> str:
        return "\n\n".join(
            [
                self._format_summary(),
                self._format_details(),
                self._make_exponent_table().to_string(),
            ]
        )

    def _repr_html_(self) -> str:
        verdict = html.escape(self._format_verdict())
        evidence_table = (
            self._make_evidence_table().to_html(border=0, index=False) if self.verdict else ""
        )
        details = html.escape(self._format_details())
        exponent_table = self._make_exponent_table().to_html(border=0)
        return f"<p><b>{verdict}</b></p>{evidence_table}<p>{details}</p>{exponent_table}"

    def _format_summary(self) -> str:
        """Return the verdict as a sentence, followed by the table of evidence."""
        table = [self._make_evidence_table().to_string(index=False)] if self.sides else []
        return "\n".join([self._format_verdict(), *table])

    def _format_verdict(self) -> str:
        subject = self._statistic_name + (f" of {self.policy}" if self.policy else "")
        condition = f" where {self._parsed_bound.where}" if self.where else ""
        if self.verdict is None:
            return f"The {subject}{condition} has {self._describe_power_law()}"
        bound = self._parsed_bound.format_text() + condition
        side = max(self.sides, key=_get_severity, default=None)
        if side is None or self.verdict == "inconclusive":
            reason = self._explain_inconclusive_verdict(side)
            return f"The {subject} is inconclusive about {bound}: {reason}"
        if self.verdict == "inconsistent":
            return (
                f"The {subject} is inconsistent with {bound}: {_format_excess(side)}, "
                f"and logarithms explain {side.limit:.2f}."
            )
        loose_axes = _format_axis_names(self.loose_along)
        looseness_note = f" The bound is loose along {loose_axes}." if self.loose_along else ""
        return (
            f"The {subject} is consistent with {bound}: {self._describe_passed_sides()}, "
            f"but for logarithms.{looseness_note}"
        )

    def _describe_passed_sides(self) -> str:
        """State what each side shows, which depends on whether the bound falls along it."""
        falling_axes = _format_axis_names(side.axis for side in self.sides if _is_falling(side))
        other_axes = _format_axis_names(side.axis for side in self.sides if not _is_falling(side))
        clauses = [f"along {other_axes} it grows no faster than the bound"] if other_axes else []
        if falling_axes:
            clauses.append(f"along {falling_axes} it falls at least as fast as the bound")
        return ", and ".join(clauses)

    def _describe_power_law(self) -> str:
        exponents = [
            f"{exponent._format_as_exponent()} along {_format_axis_names([axis])}"
            for axis, exponent in self.power_law.items()
            if exponent is not None
        ]
        if not exponents:
            return "no exponent that this grid identifies. Vary its keys independently."
        return f"the exponent {', '.join(exponents)}. A verdict needs a bound."

    def _make_evidence_table(self) -> pd.DataFrame:
        """Return each side's exponents of the metric and the fitted bound, and their difference."""
        rows = [
            [
                _format_axis_names([side.axis]),
                f"{side.start:g} to {side.end:g}",
                f"{side.growth:z.2f}",
                f"{side.growth - side.slope.value:z.2f}",
                side.slope._format_as_exponent(),
                f"{side.limit:.3f}",
                side.persistent_slope._format_as_exponent(),
            ]
            for side in self.sides
        ]
        columns = ("along", "from", "exponent", "the bound's", "excess", "allowed", "persistent")
        return pd.DataFrame(rows, columns=columns)

    def _explain_inconclusive_verdict(self, side: Side | None) -> str:
        """Return why the verdict is inconclusive, and what would resolve it."""
        if side is not None and side.may_violate_bound and self.cells >= 3:
            symbol = _format_axis_names([side.axis])
            if side.is_across_one:
                return (
                    f"it may outgrow the bound from {symbol} = {side.start:g} to {side.end:g}, "
                    f"but on either side of 1. Add {side.axis} = 1 to the sweep."
                )
            return _explain_inconclusive_side(side)
        if self.bound is None:
            return "the grid is too narrow to tell the bound from τd√N. Vary more of d, r and τ."
        return (
            "the grid is too narrow to reject a bound that is too low by a square root. "
            "Vary a key by a factor of two or more on one side of 1, over three cells or more."
        )

    def _format_details(self) -> str:
        exclusions = f" ({self.cells_left_out} more left out)" if self.cells_left_out else ""
        return (
            f"{self._describe_misfit()}\n"
            f"Cells: {self.cells}{exclusions}. Seeds: {self.seeds:,}. Intervals are 95 % and "
            "show sampling error alone, not the misfit."
        )

    def _describe_misfit(self) -> str:
        if self.verdict is None:
            return (
                f"The power law's median relative error: {self.misfit['median']:.1%}. "
                f"Its worst: {self.misfit['worst']:.1%}."
            )
        constants = list(self.constants.values())
        fitted = (
            self._parsed_bound.format_text(list(map(str, constants)))
            if all(constants)
            else "not identified"
        )
        over_fitted = " to ".join(map(_format_ratio, self.regret_over_fitted.values()))
        over_bound = " to ".join(map(_format_ratio, self.regret_over_bound.values()))
        return (
            f"Fitted bound: {fitted}.\nIts median relative error: {self.misfit['median']:.1%}. "
            f"Over the cells, the {self._statistic_name} is {over_fitted} times "
            f"that, and {over_bound} times the bound with constants 1."
        )

    def _format_exponent_rows(self) -> dict[str, list[Any]]:
        rows: dict[str, list[Any]] = {}
        for term, bound_exponents in zip(self.exponents, self._bound_exponents, strict=False):
            rows[f"{term} term, bound"] = bound_exponents
            rows[f"{term} term, fitted"] = _format_exponents(self.exponents[term])
        rows["one power law"] = _format_exponents(self.power_law)
        if self.verdict is not None:
            rows["excess over the bound"] = _format_exponents(self.residual_slopes)
        return rows

    def _make_exponent_table(self) -> pd.DataFrame:
        rows = {
            name: [text or "–" for text in row]
            for name, row in self._format_exponent_rows().items()
        }
        columns = pd.Index([SYMBOLS.get(axis, axis) for axis in self.power_law], name="exponent of")
        return pd.DataFrame(list(rows.values()), index=list(rows), columns=columns)


def _get_severity(side: Side) -> tuple[bool, bool, float]:
    """Return a sort key that is largest for the side with the most evidence against the bound."""
    return side.is_violation, side.may_violate_bound, side.excess


def _is_falling(side: Side) -> bool:
    """Return whether the fitted bound's exponent is negative on a side above 1."""
    return side.end > side.start and side.growth - side.slope.value < -0.005


def _explain_inconclusive_side(side: Side) -> str:
    """Return why `side` neither passes nor fails, and what would resolve it."""
    excess = _format_excess(side)
    if side.max_decay is not None and (side.is_above_limit or side.is_persistent):
        return (
            f"{excess}, but two values cannot distinguish a power from a logarithm or a "
            f"lower-order term. Add a third value of {side.axis} on that side of 1."
        )
    if side.is_persistent:
        return (
            f"{excess}. That is too little to reject the bound, but "
            f"{side.persistent_slope.value:.2f} of it persists as a power would. "
            f"Test a bound whose exponent of {side.axis} is higher by that much."
        )
    if side.is_above_limit and not side.may_persist:
        return (
            f"{excess}, but the excess decays as that of a logarithm or a lower-order term does. "
            f"Use values of {side.axis} further from 1."
        )
    if side.may_exceed_limit and not side.is_above_limit:
        return (
            f"{_format_direction(side)}, the interval of its excess over the bound includes "
            f"the {side.limit:.3g} that logarithms explain. Run more seeds."
        )
    return (
        f"{excess}, and the interval of the part that persists, "
        f"{side.persistent_slope._format_as_exponent()}, is too wide to distinguish a power from a "
        f"logarithm. Run more seeds, or a wider range of {side.axis}."
    )


def _format_exponents(exponents: EstimatesByAxis) -> list[str | None]:
    return [
        None if estimate is None else estimate._format_as_exponent()
        for estimate in exponents.values()
    ]


def _format_axis_names(axes: Iterable[str]) -> str:
    return ", ".join(SYMBOLS.get(axis, axis) for axis in dict.fromkeys(axes))


def _format_direction(side: Side) -> str:
    symbol = _format_axis_names([side.axis])
    return f"along {symbol}" if side.end > side.start else f"as {symbol} falls"


def _format_excess(side: Side) -> str:
    return f"{_format_direction(side)} its exponent exceeds the bound's by {side.slope.value:.2f}"


def _format_ratio(ratio: float) -> str:
    if 100 <= ratio < 1e6:
        return f"{ratio:,.0f}"
    if 0.1 <= ratio < 100:
        return f"{ratio:.2f}"
    return f"{ratio:.3g}"


def _to_json_value(value: Any) -> Any:
    if isinstance(value, Estimate | Side):
        value = value._asdict()
    if isinstance(value, dict):
        return {name: _to_json_value(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_to_json_value, value))
    return None if isinstance(value, float) and math.isnan(value) else value
