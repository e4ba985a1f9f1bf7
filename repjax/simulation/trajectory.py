"""`trace`: one replicate, round by round."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jax.typing import ArrayLike
from jaxtyping import Array, PyTree
from numpy.typing import NDArray

from .._config.options import Options
from .._config.parameters import MAX_INT, as_arrays, to_python_scalar
from .._xla.keys import make_replicate_key
from ..engines import select_engine
from ..engines.base import RoundResult
from ..engines.error_messages import explain_tracing_errors
from ..engines.measurement import get_offered_arms
from ..engines.trajectories import PLAYED, MeasureFn, Trajectory, record_trajectory
from ..errors import InputError, RepjaxWarning, as_integer, format_value
from ..protocols import Environment, Policy, Problem
from ..protocols.arrival import bind_for_problem
from ..protocols.play_order import PlayOrder
from ..protocols.policy import get_play_order
from .executables import get_executable
from .resources import CPU_CHUNK
from .result_schema import build_attributes
from .seed_program import list_arrays
from .trace_cache import TraceCache

MAX_NUMBERS = 5 * 10**7
MAX_ROUNDS = 10**8

WatchFn = Callable[[PyTree], Mapping[str, ArrayLike]]
_RESERVED_NAMES = ("action", "reward", "regret", "task", "round", "d")
_WATCHED = "watched/"
"""Prefixes the names from `watch`, which take precedence over those that are not reserved."""
_ROUND_DIMS = {
    PlayOrder.SEQUENCE: ("task", "round"),
    PlayOrder.PARALLEL: ("round", "task"),
    PlayOrder.ARRIVALS: ("round",),
}


def trace(
    policy: Policy,
    env: Environment,
    seed: int = 0,
    replicate: int = 0,
    *,
    tasks: int | Iterable[int] | None = None,
    watch: WatchFn | None = None,
    dtype: str = "float32",
) -> xr.Dataset:
    """Play one replicate as `simulate(..., engine="rounds")` does, and record every round.

    A regret that is not finite gives a warning, and not an error. So do fresh arms of over 5 × 10⁷
    numbers, which are then left out.

    Args:
        policy: The policy.
        env: The environment.
        seed: The base seed, as in `simulate`.
        replicate: The replicate's index, from 0.
        tasks: The tasks to record, counted from 1; by default all. Earlier ones are still played.
        watch: Maps the policy's state before it acts to a dict of further arrays to record.
        dtype: "float32" or "float64".

    Returns:
        A dataset with `action` [task, round, d], and `reward` and `regret` [task, round]; and
        where the environment has them, `theta` [task, round, d] and `arms` [task, round, arm, d].
        Rounds count from 1. With arrivals, `task` is not a dimension but a coordinate of each
        round. A policy that can stop adds `played` [task, round]. After it has stopped, the regret
        is 0, and other floats are NaN.

    Raises:
        InputError: If an argument is invalid, or if the run would record over 5 × 10⁷ numbers or
            play over 10⁸ rounds.

    Examples:
        >>> import repjax
        >>> env = repjax.envs.Subspace(d=3, r=1, N=20, tau=4)
        >>> repjax.trace(repjax.policies.Random(), env, tasks=[2]).action.shape
        (1, 20, 3)
    """
    options = Options(1, seed, "rounds", dtype)
    replicate = as_integer("replicate", replicate, 0, MAX_INT)
    with options.use_precision():
        select_engine(policy, env, "rounds")
    problem = env.problem
    order = PlayOrder.ARRIVALS if problem.arrivals else get_play_order(policy)
    total_tasks = int(env.total_tasks)
    requested = _parse_tasks(tasks, total_tasks)
    recorded_count = total_tasks if order is PlayOrder.ARRIVALS else requested.size
    _check_size(
        recorded_count=recorded_count,
        played_count=int(requested[-1]) if order is PlayOrder.SEQUENCE else total_tasks,
        N=int(problem.N),
        d=problem.d,
    )
    measure_fn: Any = _RoundMeasurement(
        watch,
        task_indices=requested - 1 if order is PlayOrder.PARALLEL else None,
        records_arms=problem.fresh and _can_record_arms(problem, recorded_count),
    )
    trajectories = record_trajectories(policy, env, measure_fn, requested, options, replicate)
    arrays, fixed_arms = jax.tree.map(lambda batch: batch[0], trajectories)
    watched = {
        name.removeprefix(_WATCHED): arrays.pop(name)
        for name in list(arrays)
        if name.startswith(_WATCHED)
    }
    if PLAYED in arrays:
        if order is PlayOrder.PARALLEL:
            arrays[PLAYED] = np.broadcast_to(arrays[PLAYED][:, None], arrays["regret"].shape)
        arrays["regret"] = np.where(arrays[PLAYED], arrays["regret"], 0)
    if fixed_arms is not None:  # A view, which takes no memory.
        arrays["arms"] = np.broadcast_to(fixed_arms, arrays["regret"].shape + fixed_arms.shape)
    task_coordinate = ("round", arrays.pop("task")) if order is PlayOrder.ARRIVALS else requested
    variables = {name: (_get_dims(name, order), array) for name, array in arrays.items()}
    variables |= {name: (_infer_dims(name, x.ndim, order), x) for name, x in watched.items()}
    result = xr.Dataset(
        variables,
        {"task": task_coordinate, "round": np.arange(int(problem._round_count)) + 1},
        build_attributes(options) | {"replicate": replicate},
    ).transpose("task", "round", ..., missing_dims="ignore")
    if (is_invalid := ~np.isfinite(result.regret)).any():
        first = result.isel(is_invalid.argmax(...))
        warnings.warn(
            f"{type(policy).__name__} first has a regret that is not finite in task "
            f"{first.task.item()}, round {first['round'].item()}. Look at its action there.",
            RepjaxWarning,
            stacklevel=2,
        )
    if order is PlayOrder.ARRIVALS:
        result = result.isel(round=result.task.isin(requested).values)
    return result


def record_trajectories(
    policy: Policy,
    env: Environment,
    measure_fn: MeasureFn,
    tasks: Any,
    options: Options,
    first_replicate: int = 0,
) -> Trajectory:
    """Apply `measure_fn` to each round of `tasks`. The arrays have a first axis of seeds."""
    chunk_size = min(options.seeds, CPU_CHUNK)
    with options.use_precision(), explain_tracing_errors(policy, env):
        inputs = _TrajectoryInputs(
            policy=as_arrays(bind_for_problem(policy, env.problem)),
            env=as_arrays(env._simplify()),
            measure_fn=measure_fn,
            round_count=int(env.problem._round_count),
            recorded_tasks=np.array(tasks, "int32"),
            seed=np.uint32(options.seed),
        )
        compiled, _ = get_executable(TraceCache().get_trace(inputs), inputs, chunk_size)
        chunks = [
            compiled(list_arrays(inputs), np.arange(start, start + chunk_size, dtype="uint32"))
            for start in range(first_replicate, first_replicate + options.seeds, chunk_size)
        ]
    return jax.tree.map(lambda *parts: np.concatenate(parts)[: options.seeds], *chunks)


class _TrajectoryInputs(NamedTuple):
    """The `ProgramInputs` of `trace`."""

    policy: Policy
    env: Environment
    measure_fn: MeasureFn
    round_count: int
    recorded_tasks: Any
    seed: Any
    engine: str = "rounds"

    def run_seed(self, replicate: Array, on_progress: object) -> Trajectory:
        key = make_replicate_key(self.seed, replicate)
        return record_trajectory(
            self.policy, self.env, self.measure_fn, self.round_count, self.recorded_tasks, key
        )


class _RoundMeasurement(NamedTuple):
    watch: WatchFn | None
    task_indices: Any
    """The tasks to record, for a policy that plays all at once."""
    records_arms: bool

    def __call__(
        self, policy: Policy, env_state: Any, policy_state: Any, result: RoundResult
    ) -> dict[str, Any]:
        watched = {} if self.watch is None else self.watch(policy_state)
        if not isinstance(watched, Mapping) or any(name in _RESERVED_NAMES for name in watched):
            raise InputError(
                'watch must return a dict such as {"estimate": array}, without the names '
                f"{', '.join(_RESERVED_NAMES)}."
            )
        values: dict[str, Any] = {
            "action": result.action,
            "reward": result.reward,
            "regret": result.info.regret,
        }
        observation = result.observation
        if policy.problem.arrivals:
            task_index, observation = observation
            values["task"] = task_index + 1
        if getattr(result.info.theta, "shape", None) == result.action.shape:
            values["theta"] = result.info.theta
        if self.records_arms:
            get_arms = partial(get_offered_arms, policy)
            if self.task_indices is not None:
                get_arms = jax.vmap(get_arms, axis_size=len(result.action))
            if (arms := get_arms(observation)) is not None:
                values["arms"] = arms
        rows = ... if self.task_indices is None else self.task_indices
        values = {name: jnp.asarray(value)[rows] for name, value in values.items()}
        return values | {f"{_WATCHED}{name}": value for name, value in watched.items()}


def _get_dims(name: str, order: PlayOrder) -> tuple[str, ...]:
    inner_dims = {"action": ("d",), "theta": ("d",), "arms": ("arm", "d")}
    return *_ROUND_DIMS[order], *inner_dims.get(name, ())


def _infer_dims(name: str, ndim: int, order: PlayOrder) -> tuple[str, ...]:
    """A policy that plays all tasks has one state for all of them, and so no `task` axis in it."""
    dims = ["task", "round"] if order is PlayOrder.SEQUENCE else ["round"]
    return *dims, *(f"{name}_{axis}" for axis in range(ndim - len(dims)))


def _parse_tasks(tasks: int | Iterable[int] | None, total_tasks: int) -> NDArray[np.int32]:
    if tasks is None:
        return np.arange(1, total_tasks + 1, dtype="int32")
    value: Any = to_python_scalar(tasks)
    items = value if isinstance(value, Iterable) else [value]
    numbers = {as_integer("tasks", item, 1, total_tasks) for item in items}
    if not numbers:
        raise InputError(
            f"tasks = {format_value(tasks)} is empty. List some from 1 to {total_tasks}."
        )
    return np.array(sorted(numbers), "int32")


def _can_record_arms(problem: Problem, task_count: int) -> bool:
    number_count = task_count * int(problem.N) * (problem.K or 0) * problem.d
    if number_count > MAX_NUMBERS:
        warnings.warn(
            f"The trace leaves out `arms`, whose {number_count:,} numbers are more than "
            f"{MAX_NUMBERS:,}. To record them, lower N or pass fewer tasks.",
            RepjaxWarning,
            stacklevel=3,
        )
    return number_count <= MAX_NUMBERS


def _check_size(recorded_count: int, played_count: int, N: int, d: int) -> None:
    max_tasks = MAX_NUMBERS // (N * (d + 2))
    if recorded_count > max_tasks:
        alternative = f", or pass up to {max_tasks:,} of them, as in tasks=[1]" if max_tasks else ""
        raise InputError(
            f"{recorded_count:,} tasks of N = {N:,} rounds at d = {d} are more than the "
            f"{MAX_NUMBERS:,} numbers that a trace keeps. Lower N{alternative}."
        )
    if played_count * N > MAX_ROUNDS:
        raise InputError(
            f"Reaching task {played_count:,} at N = {N:,} takes more than the {MAX_ROUNDS:,} "
            "rounds that a trace plays. Lower N or tau, or pass earlier tasks."
        )
