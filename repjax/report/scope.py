"""What applies to a sweep: whether the paper's theorem does, and which figures are redundant."""

import json
from typing import Any

import pandas as pd
import xarray as xr

from .._config import registry
from ..analysis.parameters import get_table_label

THEOREM_TEST_ATTRIBUTE = "tests_theorem"
"""The attribute of results that requests a fit of the paper's bound, whatever their policies."""

RELATIVE_ROUNDING_ERROR = 1e-6
"""The relative error that float32 may leave in a regret."""

_THEOREM_POLICY_NAMES = {
    spelling
    for name in ("seqrepl", "seqrepl_told", "e2tc")
    for spelling in (name, registry.POLICIES[name])
}
"""The policies for which the bound is proved, by registered name and by import path."""


def should_test_theorem(results: xr.Dataset) -> bool:
    """Return whether `results` request the paper's bound, or include SeqRepL or E2TC."""
    if results.attrs.get(THEOREM_TEST_ATTRIBUTE):
        return True
    policy_tables = json.loads(results.attrs.get("spec", "{}")).get("policy", [])
    if not isinstance(policy_tables, list):
        policy_tables = [policy_tables]
    unrelated_labels = [
        table.get("label", table["name"])
        for table in policy_tables
        if table["name"] not in _THEOREM_POLICY_NAMES
    ]
    if len(unrelated_labels) == len(policy_tables):
        return False
    # The results may contain only a subset of the spec's policies.
    return any(
        label not in unrelated_labels and get_table_label(label) not in unrelated_labels
        for label in map(str, results.policy.values)
    )


def has_variation(values: xr.DataArray, dim: Any, scale: Any = None) -> bool:
    """Return whether any slice along `dim` varies by more than rounding error, relative to `scale`.

    `scale` defaults to the magnitude of the slice's maximum.
    """
    maximum = values.max(dim)
    minimum = values.min(dim)
    # Rounding errors accumulate along a curve, hence the factor.
    tolerance = 10 * RELATIVE_ROUNDING_ERROR * (abs(maximum) if scale is None else scale)
    return bool((maximum - minimum > tolerance).any())


def group_covarying_parameters(coords: dict[str, Any]) -> dict[str, list[str]]:
    """Group the parameters whose values correspond one to one.

    The result maps each group's representative, a dimension if it has one, to its other members.
    """
    dimensions_first = sorted(coords, key=lambda name: name not in coords[name].dims)
    names_by_pattern: dict[Any, list[str]] = {}
    for name in dimensions_first:
        codes, _ = pd.factorize(coords[name].values)
        names_by_pattern.setdefault((coords[name].dims, *codes), []).append(name)
    groups = {representative: others for representative, *others in names_by_pattern.values()}
    return {name: groups[name] for name in coords if name in groups}
