"""A bound to test: its formula, and the condition under which it applies."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from ..errors import InputError
from . import typeset
from .expression import Expression
from .metric_selection import REGRET

PAPER_BOUND = "d*sqrt(tau*r*N) + tau*r*sqrt(N)"
TERM_NAMES = ("first", "second", "third", "fourth", "fifth", "sixth", "seventh", "eighth")


class Bound(NamedTuple):
    formula: Expression
    where: Expression | None
    is_custom: bool
    """Whether `formula` is any other than `PAPER_BOUND`."""
    is_absent: bool = False
    """Whether there is no bound to test. `formula` is then 1, and only `where` has an effect."""

    @classmethod
    def from_text(cls, bound: str | None, where: str | None, metric: str = REGRET) -> "Bound":
        """Parse a bound on `metric`. Only regret has a default, which is `PAPER_BOUND`."""
        is_absent = bound is None and metric != REGRET
        default_formula = "1" if is_absent else PAPER_BOUND
        formula = Expression.from_text("bound", default_formula if bound is None else bound)
        if len(formula.terms) > len(TERM_NAMES):
            raise InputError(
                f"bound has {len(formula.terms)} terms. Use {len(TERM_NAMES)} or fewer: write some "
                "as one, with 1*(a + b)."
            )
        condition = None
        if where is not None:
            condition = Expression.from_text("where", where, is_condition=True)
        return cls(formula, condition, bound is not None or is_absent, is_absent)

    @property
    def names(self) -> list[str]:
        """The parameters that `formula` or `where` uses, without duplicates."""
        condition_names = self.where.names if self.where else []
        return list(dict.fromkeys(self.formula.names + condition_names))

    def check_names(self, valid_names: Collection[str]) -> None:
        for expression in filter(None, (self.formula, self.where)):
            expression.check_names(valid_names)

    def evaluate_formula(
        self, parameters: Mapping[str, Any], constants: Sequence[float] | None = None
    ) -> Any:
        """Return the sum of the terms, each multiplied by its constant (1 by default)."""
        terms = self.formula.terms
        constants = constants or [1] * len(terms)
        return sum(
            constant * term(parameters) for constant, term in zip(constants, terms, strict=True)
        )

    def compute_cell_mask(
        self, results: xr.Dataset, parameters: Mapping[str, xr.DataArray]
    ) -> xr.DataArray:
        """Return a mask of the cells in which the bound applies."""
        is_outside_theorem = False if self.is_custom else results.get("outside_theorem", False)
        satisfies_condition = self.where(parameters) if self.where else True
        return xr.DataArray(np.logical_not(is_outside_theorem) & satisfies_condition)

    def format_text(self, constants: Sequence[str] = ()) -> str:
        """Return the formula as Unicode text, with any `constants` in front of the terms."""
        terms = [typeset.to_text(term.tree) for term in self.formula.terms]
        if constants:
            terms = [f"{constant}·{term}" for constant, term in zip(constants, terms, strict=False)]
        return " + ".join(terms)

    def format_latex_terms(self, constants: Sequence[float] | None = None) -> list[str]:
        """Return each term as LaTeX without `$` delimiters, preceded by its constant if given."""
        terms = [typeset.to_latex(term.tree) for term in self.formula.terms]
        if not constants:
            return terms
        numbers = [typeset.format_latex_number(f"{constant:.3g}") for constant in constants]
        return [rf"{number}\cdot {term}" for number, term in zip(numbers, terms, strict=False)]
