"""Representation learning in sequential linear bandits, simulated in JAX."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ._config.version import __version__ as __version__

if TYPE_CHECKING:
    from . import (
        analysis,
        beliefs,
        decisions,
        detection,
        envs,
        linalg,
        metrics,
        planning,
        policies,
        posterior,
        priors,
        protocols,
        report,
        testing,
    )
    from .analysis import fit_scaling
    from .engines import rollout
    from .errors import ImpossibleError, InputError, RepjaxWarning, SimulationError
    from .simulation import simulate
    from .simulation.disk_cache import cache_programs
    from .simulation.trajectory import trace
    from .sweep.run import run_sweep
    from .sweep.store.output_directory import load

__all__ = [
    "ImpossibleError",
    "InputError",
    "RepjaxWarning",
    "SimulationError",
    "analysis",
    "beliefs",
    "cache_programs",
    "decisions",
    "detection",
    "envs",
    "fit_scaling",
    "linalg",
    "load",
    "metrics",
    "planning",
    "policies",
    "posterior",
    "priors",
    "protocols",
    "report",
    "rollout",
    "run_sweep",
    "simulate",
    "testing",
    "trace",
]

_DEFINING_MODULES = {
    "ImpossibleError": "errors",
    "InputError": "errors",
    "RepjaxWarning": "errors",
    "SimulationError": "errors",
    "cache_programs": "simulation.disk_cache",
    "fit_scaling": "analysis",
    "load": "sweep.store.output_directory",
    "rollout": "engines",
    "run_sweep": "sweep.run",
    "simulate": "simulation",
    "trace": "simulation.trajectory",
}


def __getattr__(name: str) -> Any:
    # Names are imported on first use, so that `repjax --help` does not wait for JAX.
    if name in _DEFINING_MODULES:
        module = import_module(f".{_DEFINING_MODULES[name]}", __name__)
        return getattr(module, name)
    if name in __all__:
        return import_module(f".{name}", __name__)
    raise AttributeError(f"module 'repjax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
