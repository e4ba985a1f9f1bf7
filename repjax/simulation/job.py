"""The immutable description of a policy's runs in one or more cells."""

from collections.abc import Hashable, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from numpy.typing import NDArray

from .._config.options import Options
from .._config.parameters import as_arrays
from .._xla.keys import make_replicate_key
from ..engines import select_engine
from ..engines.engine import LoopBounds
from ..engines.error_messages import explain_tracing_errors
from ..engines.measurement import check_recommendation
from ..engines.run import get_horizon
from ..metrics.metric import Metrics
from ..protocols import Environment, Policy, Problem
from ..protocols.arrival import bind_for_problem
from ..protocols.play_order import PlayOrder
from ..protocols.policy import get_play_order
from .machine import require_memory
from .result_schema import check_diagnostics, choose_checkpoints
from .seed_program import RunInputs, count_bytes
from .seed_summary import SeedSummary
from .trace_cache import Trace

_CHECKPOINT_PADDING = 128
"""The checkpoints are padded to a multiple of this, so that another τ rarely recompiles."""
_RECORDED_TASK_PADDING = 4
"""The same for the tasks within which regret is recorded."""


@dataclass(frozen=True, eq=False)
class BatchGroup:
    """Jobs that can share calls: see `batching.py`."""

    lane_indices: tuple[int, ...]
    """The indices of the program's arguments that differ between the jobs."""
    job_count: int


class BatchMembership(NamedTuple):
    group: BatchGroup
    lane_values: tuple[NDArray[Any], ...]
    """This job's value of each argument in `group.lane_indices`."""


@dataclass(frozen=True, eq=False)
class JobSpec:
    """A policy in one cell, or in several whose tasks are prefixes of the last one's."""

    policy: Policy
    bound_policy: Policy
    metrics: Metrics
    """Bound to the problem."""
    options: Options
    engine: str
    """Resolved: "tasks" or "rounds"."""
    axis_names: Set[str]
    """The results' coordinates, whose names no diagnostic may take."""
    all_envs: tuple[Environment, ...]
    """By ascending number of tasks. These set the program's shapes, whichever are selected."""
    checkpoints_by_cell: tuple[NDArray[np.int64], ...]
    all_checkpoints: NDArray[np.int64]
    cell_positions: tuple[int, ...]
    """The cells to compute, as indices into `all_envs`."""
    trace: Trace | None = None
    batch: BatchMembership | None = None
    """Set if it can share calls. `unbatch_if_large` clears it, once the seeds are known."""

    def select_cells(self, indices: Sequence[int]) -> Self:
        """Return the job for the cells at `indices` of `envs`."""
        return replace(self, cell_positions=tuple(self.cell_positions[index] for index in indices))

    def select_all_cells(self) -> Self:
        return replace(self, cell_positions=tuple(range(len(self.all_envs))))

    def with_options(self, options: Options) -> Self:
        """Return the job on other seeds. `options` must keep the engine and the dtype."""
        return replace(self, options=options)

    @property
    def envs(self) -> list[Environment]:
        return [self.all_envs[position] for position in self.cell_positions]

    @property
    def cell_checkpoints(self) -> list[NDArray[np.int64]]:
        return [self.checkpoints_by_cell[position] for position in self.cell_positions]

    @property
    def lane_count(self) -> int:
        """The number of seeds that its program is planned for, with those of its whole group."""
        return self.options.seeds * (self.batch.group.job_count if self.batch else 1)

    @property
    def lane_indices(self) -> tuple[int, ...]:
        return self.batch.group.lane_indices if self.batch else ()

    @property
    def longest_env(self) -> Environment:
        return self.all_envs[self.cell_positions[-1]]

    @property
    def shape_key(self) -> Hashable:
        """A value that is equal for jobs that are likely to share one compilation."""
        return jax.tree.structure((self.policy, self.longest_env, self.metrics)), self.engine

    @property
    def seed_seconds(self) -> float:
        """A rough time for one seed on one CPU core, which is the same on every machine."""
        problem = self.longest_env.problem
        step_count = self.longest_env.total_tasks * (problem.N if self.engine == "rounds" else 1)
        step_nanoseconds = 100 + (12 + 2 * (problem.K or 0)) * problem.d
        return step_count * step_nanoseconds * 1e-9

    @property
    def length_key(self) -> tuple[float, float]:
        """Sorts jobs of one shape. The last is timed, since short tasks predict long ones badly."""
        return self.longest_env.problem.N, self.seed_seconds

    @property
    def cell_rows(self) -> list[NDArray[np.intp]]:
        """For each cell, the indices of its checkpoints in `all_checkpoints`."""
        return [np.searchsorted(self.all_checkpoints, x) for x in self.cell_checkpoints]

    @property
    def padded_checkpoint_count(self) -> int:
        return -(-self.all_checkpoints.size // _CHECKPOINT_PADDING) * _CHECKPOINT_PADDING

    @property
    def padded_recorded_task_count(self) -> int:
        """The round engine records within the first task, and within each cell's last."""
        if self.engine != "rounds":
            return 0
        return (len(self.all_envs) // _RECORDED_TASK_PADDING + 1) * _RECORDED_TASK_PADDING

    def build_inputs(self) -> RunInputs:
        """Return the program's arguments as host arrays. Call it under the job's precision."""
        env = self.all_envs[-1]
        task_counts = [int(cell.total_tasks) for cell in self.envs]
        checkpoint_dtype = jax.dtypes.canonicalize_dtype(get_horizon(env)[1])
        checkpoints = np.zeros(self.padded_checkpoint_count, checkpoint_dtype)
        checkpoints[: self.all_checkpoints.size] = self.all_checkpoints
        recorded_tasks = np.zeros(self.padded_recorded_task_count, "int32")
        if recorded_tasks.size:
            recorded_tasks[: 1 + len(task_counts)] = 1, *task_counts
        return RunInputs(
            policy=as_arrays(self.bound_policy, on_host=True),
            env=as_arrays(env, on_host=True),
            metrics=as_arrays(self.metrics, on_host=True),
            checkpoints=checkpoints,
            seed=np.array(self.options.seed, "uint32"),
            task_limit=np.array(task_counts[-1], "int32"),
            recorded_tasks=recorded_tasks,
            engine=self.engine,
            block_size=LoopBounds.from_env(env).block_size,
        )

    def split_summary(self, summary: SeedSummary) -> list[SeedSummary]:
        """Return the part of `summary` that belongs to each cell."""
        return [summary.select_cell(index, rows) for index, rows in enumerate(self.cell_rows)]


def create_job(
    policy: Policy,
    envs: Sequence[Environment],
    options: Options,
    axis_names: Set[str] = frozenset(),
    metrics: Metrics = (),
) -> JobSpec:
    """Validate the combination, select its engine and bind the policy. Nothing is compiled."""
    longest_env = envs[-1]
    with options.use_precision():
        engine = select_engine(policy, longest_env, options.engine, metrics)
        bound_policy = bind_for_problem(policy, longest_env.problem)
        check_diagnostics({metric._name for metric in metrics}, axis_names, kind="metric")
        bound_metrics = tuple(metric.bind(longest_env.problem) for metric in metrics)
        check_recommendation(bound_metrics, bound_policy, longest_env)
        if get_play_order(bound_policy) is not PlayOrder.SEQUENCE:
            _require_state_memory(type(policy).__name__, bound_policy, longest_env, options)
    if options.dtype == "float32":
        longest_env._base_env._check_float32(policy)
    simplified_envs = tuple(env._simplify() for env in envs)
    cell_checkpoints = tuple(map(choose_checkpoints, simplified_envs))
    return JobSpec(
        policy=policy,
        bound_policy=bound_policy,
        metrics=bound_metrics,
        options=options,
        engine=engine,
        axis_names=axis_names,
        checkpoints_by_cell=cell_checkpoints,
        cell_positions=tuple(range(len(envs))),
        all_envs=simplified_envs,
        all_checkpoints=np.unique(np.concatenate(cell_checkpoints)),
    )


def count_round_bytes(problem: Problem, task_count: int, dtype: Any) -> int:
    """Return the size of every task's θ, action and arms in one round."""
    return np.dtype(dtype).itemsize * task_count * problem.d * (2 + (problem.K or 0))


def _require_state_memory(name: str, policy: Policy, env: Environment, options: Options) -> None:
    """Reject a policy that plays all tasks, before tracing it, if its state cannot fit."""
    tau = int(env.total_tasks)
    d = env.problem.d
    if tau * (d**2 + tau // 100) <= 10**6:
        return
    with explain_tracing_errors(policy, env):
        state = jax.eval_shape(lambda: as_arrays(policy).init(make_replicate_key(0, 0)))
    required_bytes = 4 * (count_bytes(state) + count_round_bytes(env.problem, tau, options.dtype))
    subject = f"One seed of {name} with all tau = {tau:,} tasks at d = {d}"
    require_memory(required_bytes, subject, "Lower tau or d.")
