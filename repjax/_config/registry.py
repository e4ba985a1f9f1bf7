"""The names by which a spec refers to policies, priors, beliefs, metrics and environments."""

import pkgutil
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from ..errors import InputError, format_value, suggest_choice
from .modules import prioritise_directory

POLICIES = {
    "re": "repjax.policies:RE",
    "rt": "repjax.policies:RT",
    "oracle": "repjax.policies:Oracle",
    "seqrepl": "repjax.policies:SeqRepL",
    "adarepl": "repjax.policies:AdaRepL",
    "seqrepl_told": "repjax.policies:SeqRepLTold",
    "boss": "repjax.policies:BOSS",
    "bress": "repjax.policies:BRESS",
    "autorepl": "repjax.policies:AutoRepL",
    "e2tc": "repjax.policies:E2TC",
    "mlingreedy": "repjax.policies:MLinGreedy",
    "trace_norm": "repjax.policies:TraceNorm",
    "club": "repjax.policies:CLUB",
    "hierts": "repjax.policies:HierTS",
    "federated_linucb": "repjax.policies:FederatedLinUCB",
    "pooled": "repjax.policies:Pooled",
    "pege": "repjax.policies:PEGE",
    "phased_elimination": "repjax.policies:PhasedElimination",
    "rage": "repjax.policies:RAGE",
    "linucb": "repjax.policies:LinUCB",
    "lints": "repjax.policies:LinTS",
    "e2d": "repjax.policies:E2D",
    "random": "repjax.policies:Random",
    "wcst_rep": "repjax.policies:WCSTRep",
    "tabular_q": "repjax.policies:TabularQ",
    "dqn": "repjax.policies:DQN",
}

PRIORS = {
    "isotropic": "repjax.priors:Isotropic",
    "told": "repjax.priors:Told",
    "cycles": "repjax.priors:Cycles",
    "hierarchical": "repjax.priors:Hierarchical",
    "learned": "repjax.priors:Learned",
    "tracking": "repjax.priors:Tracking",
}

BELIEFS = {
    "exact": "repjax.beliefs:Exact",
    "discounted": "repjax.beliefs:Discounted",
    "window": "repjax.beliefs:Window",
    "restart": "repjax.beliefs:Restart",
    "laplace": "repjax.beliefs:Laplace",
}

METRICS = {
    "simple_regret": "repjax.metrics:SimpleRegret",
    "identification_error": "repjax.metrics:IdentificationError",
    "sample_count": "repjax.metrics:SampleCount",
}

ENVIRONMENTS = {
    "subspace": "repjax.envs:Subspace",
    "switching": "repjax.envs:Switching",
    "arms": "repjax.envs:Arms",
    "gaussian": "repjax.envs:Gaussian",
    "drifting": "repjax.envs:Drifting",
    "dataset": "repjax.envs:Dataset",
    "ratings": "repjax.envs:Ratings",
    "labelled": "repjax.envs:Labelled",
    "wcst": "repjax.envs:WCST",
}

imported_user_names: set[str] = set()
"""The unregistered names that this process has resolved."""


def resolve_name(name: str, registry: Mapping[str, str], directory: Path | None = None) -> Any:
    """Import the object for a name in `registry`, or for a "module:Class" path.

    The module of such a path is looked up in `directory` first.
    """
    is_registered = name in registry
    if not is_registered and ":" not in name:
        raise InputError(
            f"name = {format_value(name)} is not known. {suggest_choice(name, registry)} "
            'A class of your own is written "module:Class".'
        )
    if not is_registered:
        imported_user_names.add(name)
    try:
        with (
            nullcontext() if is_registered or directory is None else prioritise_directory(directory)
        ):
            return pkgutil.resolve_name(registry.get(name, name))
    except Exception as error:  # Importing runs the user's code, which may raise anything.
        raise InputError(
            f"name = {format_value(name)} cannot be imported ({type(error).__name__}: {error}). "
            "Install the module or put it in the spec's directory, and check that it imports."
        ) from error


def get_registered_name(component_class: type) -> str:
    """Return the name from which `resolve_name` imports a class."""
    package = component_class.__module__.rpartition(".")[0]
    for name, path in (POLICIES | PRIORS | BELIEFS | METRICS | ENVIRONMENTS).items():
        if path == f"{package}:{component_class.__name__}":
            return name
    return f"{component_class.__module__}:{component_class.__qualname__}"
