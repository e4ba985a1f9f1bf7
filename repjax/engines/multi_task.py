"""The driver for tasks that all begin at once: in parallel, or arriving at random.

A policy that is written for that order plays them as one long task. In parallel, a sequential
policy runs as τ copies, which are independent, and so are played a few at a time in memory that
does not grow with τ.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from .._xla.loops import bounded_fori_loop
from ..linalg import KahanSum
from ..protocols import Environment, Policy
from ..protocols.play_order import PlayOrder
from ..protocols.policy import get_play_order
from .curves import Curve, count_regret_components
from .engine import (
    Engine,
    EngineFactory,
    ProgressCallback,
    Recorder,
    RunState,
    start_engine,
    tell_context,
)
from .measurement import MetricValues
from .recorder import CheckpointRecorder, Diagnostics, RoundRecords, init_recorder

_MAX_PROGRESS_REPORTS = 64


class MultiTaskOutput(NamedTuple):
    curve: Curve
    """Summed over the tasks."""
    first_and_last_curves: Float[Array, "2 checkpoints"]
    diagnostics: Diagnostics
    """For copies, their mean; but `truncated_tasks` is their sum."""
    metric_sums: MetricValues
    """Over the tasks. One that measures tasks is NaN until they have ended."""


def start_shared_context[R: Recorder](
    create_engine: EngineFactory[R], policy: Policy, env: Environment, key: PRNGKeyArray
) -> tuple[Engine[R], PyTree]:
    """Return the engine, and the environment's state in the context that all tasks share."""
    if get_play_order(policy) is PlayOrder.SEQUENCE:
        env = env._base_env
    engine, env_state = start_engine(create_engine, policy, env, key)
    context_key = jax.random.fold_in(engine.keys.context, 0)
    return engine, env.begin_context(env_state, jnp.int32(0), context_key)


def init_copy(
    engine: Engine[Any], shared_state: PyTree, copy_index: Int[Array, ""]
) -> tuple[PyTree, PyTree]:
    """Return the states of the environment and of a new copy of the policy, before its task."""
    policy_state = engine.init_policy(jax.random.fold_in(engine.keys.policy_init, copy_index))
    arm_key = jax.random.fold_in(engine.keys.task, copy_index)
    env_state = engine.env._with_new_arms(shared_state, arm_key)
    if get_play_order(engine.policy) is PlayOrder.ARRIVALS:
        clusters = engine.env._get_cluster_labels(env_state)
        if clusters is not None:
            policy_state = engine.policy._tell_clusters(policy_state, clusters)
    return env_state, tell_context(engine, env_state, policy_state, copy_index)


def play_multi_task(
    engine: Engine[CheckpointRecorder],
    shared_state: PyTree,
    task_count: int,
    checkpoints: Float[Array, " checkpoints"],
    diagnostic_count: int,
    copy_limit: ArrayLike,
    on_progress: ProgressCallback | None,
) -> MultiTaskOutput:
    """Play all `task_count` tasks, with at most `copy_limit` copies of the policy.

    `checkpoints` are numbers of rounds. The first `diagnostic_count` also record the diagnostics.
    """
    policy = engine.policy
    play_order = get_play_order(policy)
    # The last checkpoint then has all the regret, however the sums of pulls were rounded.
    checkpoints = jnp.where(checkpoints >= policy.problem._round_count, jnp.inf, checkpoints)
    copy_count = task_count if play_order is PlayOrder.SEQUENCE else 1
    tile_size = min(engine.copy_tile_size, copy_count)
    played_count = jnp.minimum(jnp.int32(copy_count), copy_limit)

    def init_state(copy_index: Array) -> RunState[CheckpointRecorder]:
        env_state, policy_state = init_copy(engine, shared_state, copy_index)
        diagnostics_fn = partial(engine.compute_diagnostics, policy_state)
        task_number = copy_index[None] + 1
        recorder = init_recorder(task_number, diagnostics_fn, engine.env, env_state, engine.metrics)
        nan_column = jnp.full(diagnostic_count, jnp.nan, float)
        rounds = RoundRecords.create_empty(
            task_number, checkpoints, count_regret_components(policy)
        )
        rounds = rounds._replace(
            diagnostics=dict.fromkeys(recorder.rows.diagnostics, nan_column),
            metric_curves={
                metric._name: jnp.full((checkpoints.size, 1), jnp.nan, float)
                for metric in engine.metrics
                if not metric._measures_tasks
            },
        )
        recorder = recorder._replace(task_count=copy_index, rounds=rounds)
        return RunState(env_state, policy_state, recorder)

    def extract_output(copy_index: Array, recorder: Any) -> MultiTaskOutput:
        """Return one copy's term of the total."""
        curve = recorder.rounds.curves[0]
        is_at_end = checkpoints[:diagnostic_count] == jnp.inf
        diagnostics = jax.tree.map(
            partial(jnp.where, is_at_end), recorder.rows.diagnostics, recorder.rounds.diagnostics
        )
        partial_sums = {
            name: curve[:diagnostic_count, 0]
            for name, curve in recorder.rounds.metric_curves.items()
        }
        metric_sums = {
            name: jnp.where(is_at_end, total, partial_sums.get(name, jnp.nan))
            for name, total in recorder.rows.metric_sums.items()
        }
        if play_order is PlayOrder.PARALLEL:
            return MultiTaskOutput(curve[:, :1], curve[:, 1:].T, diagnostics, metric_sums)
        is_first_or_last = jnp.array([[0], [copy_count - 1]], "int32") == copy_index
        terms = {
            name: values if name == "truncated_tasks" else values / copy_count
            for name, values in diagnostics.items()
        }
        task_curves = jnp.where(is_first_or_last, curve.sum(axis=1), 0)
        return MultiTaskOutput(curve, task_curves, terms, metric_sums)

    def play_copy(copy_index: Array) -> MultiTaskOutput:
        """An index past the end pads the last tile, and contributes zeros."""
        valid_index = jnp.minimum(copy_index, copy_count - 1)
        final = engine.advance(init_state(valid_index), valid_index + 1)
        output = extract_output(copy_index, final.recorder)
        return jax.tree.map(lambda x: jnp.where(copy_index < played_count, x, 0), output)

    def play_tile(tile_index: Array, totals: list[KahanSum]) -> list[KahanSum]:
        first_copy = tile_index * tile_size
        if on_progress is not None:
            report_interval = -(-copy_count // (tile_size * _MAX_PROGRESS_REPORTS))
            is_due = tile_index % report_interval == 0
            lax.cond(is_due, on_progress, lambda _: None, first_copy.astype(float))
        if tile_size == 1:
            terms = jax.tree.leaves(play_copy(first_copy))
        else:
            outputs = jax.vmap(play_copy)(first_copy + jnp.arange(tile_size, dtype="int32"))
            terms = [leaf.sum(axis=0) for leaf in jax.tree.leaves(outputs)]
        return [total.add(term) for total, term in zip(totals, terms, strict=True)]

    shapes = jax.eval_shape(lambda i: extract_output(i, init_state(i).recorder), played_count)
    zeros = [KahanSum.zeros(leaf.shape) for leaf in jax.tree.leaves(shapes)]
    max_tiles = engine.bounds.task_count and copy_count
    totals = bounded_fori_loop(-(-played_count // tile_size), play_tile, zeros, max_tiles)
    return jax.tree.unflatten(jax.tree.structure(shapes), [total.value for total in totals])
