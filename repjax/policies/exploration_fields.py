"""The exploration-length parameters of the explore-then-commit policies."""

from typing import Any

from ..protocols import param
from ..protocols.linear import MAX_N


def define_explore_full_field() -> Any:
    doc = "rounds of exploration in RE (default: ⌈d√N⌉)"
    return param(None, doc=doc, low=1, high=MAX_N, whole=True)


def define_explore_subspace_field() -> Any:
    doc = "rounds of exploration in RT (default: ⌈r√N⌉)"
    return param(None, doc=doc, low=1, high=MAX_N, whole=True)


def define_explore_scale_field() -> Any:
    return param(1.0, doc="multiplier of the exploration lengths", low=1e-6, high=1e6)
