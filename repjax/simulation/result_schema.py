"""The names and coordinates of results."""

import functools
import itertools
import json
from collections.abc import Mapping, Set
from typing import Any

import jax
import numpy as np
import xarray as xr
from numpy.typing import NDArray

from .._config import source
from .._config.options import Options
from .._config.parameters import Configured, get_parameter_values, get_parameters
from .._config.registry import get_registered_name
from .._config.version import __version__
from .._xla.keys import STREAM_VERSION
from ..data.sources import InMemoryTable
from ..engines.curves import STEP_COUNT, compute_step_stride
from ..engines.run import get_horizon
from ..envs.multi_task import MultiTaskEnvironment
from ..errors import InputError
from ..metrics.metric import Metrics
from ..protocols import Environment
from ..protocols.phase import PHASE_KINDS
from .seed_summary import Variables

RESERVED_NAMES = (
    *("policy", "cell", "seed", "checkpoint", "path", "phase", "task", "switch"),
    *("step", "round", "component", "spectrum", "first_task"),
    *("regret", "engine", "skipped", "reason", "outside_theorem", "work_key"),
)
"""Names that results use, which no parameter of an environment and no diagnostic may take."""

CHECKPOINT_ROUND = "checkpoint_round"
"""Unless the tasks come in sequence, the rounds played by each checkpoint."""


FACT_ATTRIBUTE = "fact"
"""The attribute of a number that follows from a cell's parameters, and that a bound may name."""


def get_coordinate_name(parameter: str) -> str:
    """Return the name of an environment's `parameter` in the results, where `path` is taken."""
    return "env_path" if parameter == "path" else parameter


def get_axis_names(env_class: type[Environment]) -> frozenset[str]:
    """Return the coordinates that a sweep over such environments may have."""
    return frozenset({"d", "r", "N", "tau", *map(get_coordinate_name, get_parameters(env_class))})


def check_diagnostics(names: Set[str], axes: Set[str], kind: str = "diagnostic") -> None:
    curves = {name + end for name in (*names, "first_task") for end in ("_curve", "_curve_se")}
    for name in names:
        if name in axes:
            reason = "that is a key of the environment"
        elif name in RESERVED_NAMES or name in curves or name.startswith("regret_"):
            reason = "the results use that name"
        elif not name.isidentifier():
            reason = "a name takes letters, digits and underscores"
        else:
            continue
        raise InputError(f'A {kind} cannot be called "{name}": {reason}. Give it another name.')


def list_switches(env: Environment) -> list[int]:
    """Return the number of tasks before each of the first 32 switches."""
    ends = (int(env.context_end(number)) for number in range(32))
    return list(itertools.takewhile(lambda end: end < env.total_tasks, ends))


def choose_checkpoints(env: Environment) -> NDArray[np.int64]:
    """Choose up to 172 numbers of tasks: evenly spaced, and closer after the start and switches.

    Unless the tasks come in sequence, they are numbers of rounds.
    """
    return _choose_checkpoints(int(get_horizon(env)[0]), tuple(list_switches(env))).copy()


@functools.lru_cache(maxsize=256)
def _choose_checkpoints(horizon: int, switches: tuple[int, ...]) -> NDArray[np.int64]:
    if horizon <= 100:
        return np.arange(1, horizon + 1)
    after_switches = np.add.outer(switches[:8], [1, 2, 4, 10, 20]).ravel()
    evenly_spaced = np.linspace(0, horizon, 81)[1:]
    points = np.concatenate([evenly_spaced, np.geomspace(1, horizon, 21), switches, after_switches])
    return np.unique(np.rint(points).astype(int).clip(1, horizon))


def build_cell_variables(env: Environment) -> Variables:
    """Return the variables of the results that depend on the cell and not on the policy."""
    checkpoints = choose_checkpoints(env)
    problem = env.problem
    stride = compute_step_stride(problem.N)
    step_starts = np.arange(STEP_COUNT) * stride
    step_ends = np.where(
        step_starts < problem.N, np.minimum(step_starts + stride, problem.N), np.nan
    )
    variables: Variables = {
        "task": (("checkpoint",), checkpoints.astype(float)),
        "round": (("step",), step_ends),
    }
    if switches := list_switches(env):
        variables["switch"] = ("checkpoint",), np.isin(checkpoints, switches).astype(float)
    if problem.tau is not None:
        variables[CHECKPOINT_ROUND] = variables["task"]
        variables["task"] = ("checkpoint",), np.full(checkpoints.size, float(problem.tau))
    return variables | env._base_env._get_cell_variables()


def build_report_attributes(envs: list[Environment]) -> dict[str, str]:
    """Return each distinct description of the tables read, and the environment's own labels."""
    attributes = {}
    descriptions = []
    for env in (env._base_env for env in envs):
        if tables := env._describe_tables():
            sourced = {name: _describe_source(getattr(env, name)) | x for name, x in tables.items()}
            descriptions.append(json.dumps(sourced))
    if descriptions:
        attributes["data_read"] = f"[{', '.join(dict.fromkeys(descriptions))}]"
    # The shortest names only the parameters that matter in every cell.
    all_labels = (json.dumps(env._base_env._get_report_labels()) for env in envs)
    if (labels := min(all_labels, key=len, default="{}")) != "{}":
        attributes["wording"] = labels
    return attributes


def build_metric_attributes(metrics: Metrics) -> dict[str, str]:
    """Return the names of the variables that are metrics, as opposed to diagnostics."""
    return {"metrics": json.dumps([metric._name for metric in metrics])} if metrics else {}


def to_spec_table(owner: Configured) -> dict[str, Any]:
    """Return the name and the keys with which a spec would give the object."""
    if isinstance(owner, MultiTaskEnvironment):
        return to_spec_table(owner.env) | {owner._play_order.value: True}
    return {"name": get_registered_name(type(owner)), **get_parameter_values(owner)}


def _describe_source(table: Any) -> dict[str, str]:
    if isinstance(table, InMemoryTable):
        return {"sha256": table.digest}
    return {"file": table} if isinstance(table, str) else {}


def build_dataset(variables: Mapping[str, Any]) -> xr.Dataset:
    """Return a dataset of `variables`, with the coordinates that all results have."""
    if "first_task_curve" not in variables:
        variables = {name: x for name, x in variables.items() if "step" not in x[0]}
    sizes = {
        dim: n for x in variables.values() for dim, n in zip(x[0], np.shape(x[1]), strict=True)
    }
    labels = {dim: np.arange(sizes[dim]) for dim in ("seed", "path") if dim in sizes}
    labels |= {"phase": np.array(PHASE_KINDS)} if "phase" in sizes else {}
    coords = {
        name: variables[name]
        for name in ("task", "switch", "round", CHECKPOINT_ROUND)
        if name in variables
    }
    return xr.Dataset({k: x for k, x in variables.items() if k not in coords}, coords | labels)


def has_truncated_tasks(variables: Variables) -> bool:
    """Whether the end of a task truncated an exploration, which is outside the theorem too."""
    return bool("truncated_tasks" in variables and variables["truncated_tasks"][1].any())


def get_versions(source_hash: str | None = None) -> dict[str, Any]:
    """Return the versions of all that decides a seed's numbers. Their work is never mixed."""
    return {
        "repjax_version": __version__,
        "jax_version": jax.__version__,
        "stream_version": STREAM_VERSION,
        "source_hash": source_hash or source.hash_source(),
    }


def build_attributes(options: Options, source_hash: str | None = None) -> dict[str, Any]:
    return get_versions(source_hash) | {"dtype": options.dtype, "base_seed": options.seed}
