"""An engine that records every round of selected tasks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from .._xla.branching import when
from .._xla.keys import KeyStreams
from .._xla.rows import take_tree_row
from ..protocols import Environment, Policy
from ..protocols.arrival import Copies
from ..protocols.play_order import PlayOrder
from ..protocols.policy import compute_should_stop, get_play_order
from ..protocols.wrapper import ByRounds, wrap_for_round_engine
from .base import BaseEngine, RoundResult
from .engine import DiagnosticsFn, LoopBounds, RunState, start_engine
from .multi_task import init_copy, start_shared_context
from .sequence import play_sequence

MeasureFn = Callable[[Policy, PyTree, PyTree, RoundResult], dict[str, Any]]
"""Takes the policy, the environment's and the policy's state before a round, and its result."""

PLAYED = "played"
"""For a policy that can stop, whether each round was played. If not, its floats are NaN."""


class TrajectoryBuffer(NamedTuple):
    """The `Recorder` of `trace`."""

    task_count: Int[Array, ""]
    measurements: dict[str, Array]
    """Each has the axes [recorded tasks, rounds, …]."""

    def record_context(
        self, index: Int[Array, ""], diagnostics_fn: DiagnosticsFn
    ) -> "TrajectoryBuffer":
        return self


class Trajectory(NamedTuple):
    measurements: dict[str, Any]
    """Each has the axes [tasks, rounds, …]. For a policy that plays all tasks, [rounds, …]."""
    fixed_arms: Any
    """The arms [K, d], if they are the same in every round."""


@dataclass(frozen=True, eq=False)
class TrajectoryEngine(BaseEngine):
    """Plays the same rounds as the round engine, and applies `measure_fn` to each."""

    unwrapped_policy: Policy
    """`policy` without the repeater that the round engine may add."""
    measure_fn: MeasureFn
    round_count: int
    recorded_tasks: Int[Array, " tasks"]

    def advance(
        self, state: RunState[TrajectoryBuffer], end_index: Int[Array, ""]
    ) -> RunState[TrajectoryBuffer]:
        index, buffers = state.recorder
        (env_state, policy_state), values = self.play_task(
            state.env_state, state.policy_state, index
        )
        # An unrecorded task goes to the row of the next recorded one, which overwrites it.
        row = jnp.searchsorted(self.recorded_tasks, index + 1)
        buffers = jax.tree.map(lambda buffer, new: buffer.at[row].set(new), buffers, values)
        policy_state = self.end_task(policy_state, index)
        return RunState(env_state, policy_state, TrajectoryBuffer(index + 1, buffers))

    def play_task(
        self, env_state: PyTree, policy_state: PyTree, task_index: Int[Array, ""]
    ) -> tuple[tuple[PyTree, PyTree], dict[str, Array]]:
        """Return both states after the task's last round, and the measurements [rounds, …]."""
        keys = self.derive_round_keys(task_index)

        def play_round(states: tuple[PyTree, PyTree], round_index: Array) -> tuple[Any, Any]:
            env_state, policy_state = states
            result = self.play_round(keys, round_index, env_state, policy_state)
            before = self._unwrap_state(policy_state, env_state)
            after = result._replace(policy_state=self._unwrap_state(result.policy_state, env_state))
            values = jax.tree.map(
                jnp.asarray, self.measure_fn(self.policy, env_state, before, after)
            )
            next_states = result.env_state, result.policy_state
            if not self.policy._get_capabilities().can_stop:
                return next_states, values
            has_stopped = compute_should_stop(self.policy, policy_state)
            values = jax.tree.map(lambda x: jnp.where(has_stopped, _get_fill_value(x), x), values)
            return when(has_stopped, lambda _: states, next_states), values | {PLAYED: ~has_stopped}

        states = self.begin_task(env_state, policy_state, task_index)
        return lax.scan(play_round, states, jnp.arange(self.round_count, dtype="int32"))

    def init_buffer(self, env_state: PyTree, policy_state: PyTree) -> TrajectoryBuffer:
        _, shapes = jax.eval_shape(
            lambda index: self.play_task(env_state, policy_state, index), jnp.int32(0)
        )
        row_count = len(self.recorded_tasks)
        buffers = jax.tree.map(lambda x: jnp.zeros((row_count, *x.shape), x.dtype), shapes)
        return TrajectoryBuffer(jnp.int32(0), buffers)

    def _unwrap_state(self, policy_state: PyTree, env_state: Any) -> PyTree:
        """Return the state of the user's policy, which may have been copied or repeated."""
        policy = self.unwrapped_policy
        if type(policy) is Copies:
            copy_state = take_tree_row(policy_state[0], env_state.task_index)
            return copy_state[0] if isinstance(policy.inner, ByRounds) else copy_state
        return policy_state[0] if policy._get_capabilities().needs_repeater else policy_state


def _get_fill_value(value: Array) -> Array:
    return jnp.full_like(value, jnp.nan if jnp.issubdtype(value.dtype, jnp.floating) else 0)


@jax.default_matmul_precision("highest")
def record_trajectory(
    policy: Policy,
    env: Environment,
    measure_fn: MeasureFn,
    round_count: int,
    recorded_tasks: Int[Array, " tasks"],
    key: PRNGKeyArray,
) -> Trajectory:
    """Play one seed, and measure the `recorded_tasks`, which ascend from 1."""

    def create_engine(policy: Policy, env: Environment, keys: KeyStreams) -> TrajectoryEngine:
        base_fields = wrap_for_round_engine(policy), env, keys, LoopBounds(), ()
        return TrajectoryEngine(*base_fields, policy, measure_fn, round_count, recorded_tasks)

    engine: Any
    if env.problem._play_order is PlayOrder.SEQUENCE:
        engine, env_state = start_engine(create_engine, policy, env, key)
        policy_state = engine.init_policy(engine.keys.policy_init)
        state = RunState(env_state, policy_state, engine.init_buffer(env_state, policy_state))
        measurements = play_sequence(engine, state, recorded_tasks[-1]).measurements
        return Trajectory(measurements, engine.policy.problem.arms)

    engine, shared_state = start_shared_context(create_engine, policy, env, key)

    def play_copy(copy_index: Array) -> dict[str, Array]:
        return engine.play_task(*init_copy(engine, shared_state, copy_index), copy_index)[1]

    if get_play_order(policy) is PlayOrder.SEQUENCE:
        measurements = lax.map(play_copy, jnp.asarray(recorded_tasks) - 1)
    else:
        measurements = play_copy(jnp.int32(0))
    return Trajectory(measurements, engine.policy.problem.arms)
