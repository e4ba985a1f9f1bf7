"""The driver that plays tasks one after another, through all their contexts."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Int

from .._xla.loops import bounded_while_loop
from ..protocols import Environment
from ..protocols.declarations import overrides
from .engine import Engine, Recorder, RunState, tell_context


class _ContextCarry[R: Recorder](NamedTuple):
    context_index: Int[Array, ""]
    state: RunState[R]


def play_sequence[R: Recorder](
    engine: Engine[R],
    initial_state: RunState[R],
    task_limit: ArrayLike,
    on_advance: Callable[[R, R], None] | None = None,
) -> R:
    """Play every context, but at most `task_limit` tasks, and return the final recorder.

    `on_advance` is traced after each `engine.advance`, with the recorder before and after it.
    """
    env = engine.env
    max_tasks = engine.bounds.task_count

    def advance_engine(end_index: Array, state: RunState[R]) -> RunState[R]:
        next_state = engine.advance(state, end_index)
        if on_advance is not None:
            on_advance(state.recorder, next_state.recorder)
        return next_state

    def play_context(carry: _ContextCarry[R]) -> _ContextCarry[R]:
        index, (env_state, policy_state, recorder) = carry
        context_key = jax.random.fold_in(engine.keys.context, index)
        env_state = env.begin_context(env_state, index, context_key)
        policy_state = tell_context(engine, env_state, policy_state, index)
        recorder = recorder.record_context(index, partial(engine.compute_diagnostics, policy_state))
        end_index = jnp.minimum(jnp.asarray(env.context_end(index), "int32"), task_limit)
        with jax.named_scope("tasks"):
            state = bounded_while_loop(
                lambda state: state.recorder.task_count < end_index,
                partial(advance_engine, end_index),
                RunState(env_state, policy_state, recorder),
                max_tasks,
            )
        return _ContextCarry(index + 1, state)

    initial = _ContextCarry(jnp.int32(0), initial_state)
    if not overrides(env, Environment, "context_end"):
        # There is one context. Each nested loop would make `vmap` trace the whole body again.
        return play_context(initial).state.recorder
    task_count = jnp.minimum(jnp.asarray(env.total_tasks, "int32"), task_limit)

    def has_tasks_left(carry: _ContextCarry[R]) -> Array:
        # A context has at least one task, so the second test terminates a faulty `context_end`.
        return (carry.state.recorder.task_count < task_count) & (carry.context_index < task_count)

    return bounded_while_loop(has_tasks_left, play_context, initial, max_tasks).state.recorder
