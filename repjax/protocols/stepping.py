"""The state machine that plays a task's phases one arm at a time."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from .._xla.branching import any_over_seeds, when
from .._xla.gradient_guards import ROUNDING_DISCONTINUITY, guard_gradient
from .._xla.keys import wrap_key_data
from .._xla.loops import bounded_while_loop
from ..decisions import is_same_action
from ..linalg import KahanSum
from .phase import (
    COMMITMENT,
    PHASE_KINDS,
    Phase,
    Task,
    derive_next_pass_key,
    derive_phase_task,
    plan_pulls,
)
from .problem import Problem
from .pulls import Pulls


class PhasedCarry(NamedTuple):
    """What a phased policy carries from task to task."""

    memory: Any
    model: Any
    refit_count: Int[Array, ""]
    truncated_count: Int[Array, ""]
    """The number of tasks that ended before their planned pulls did."""


class PhasedState(NamedTuple):
    """A phased policy's state between rounds. Arms are padded to those of the widest phase."""

    carry: PhasedCarry
    note: Any
    played_rounds: KahanSum
    is_pass_empty: Bool[Array, ""]
    """Whether the current pass over the phases has played no round."""
    is_task_open: Bool[Array, ""]
    """Whether `remember` has yet to be called for this task."""
    key_data: UInt32[Array, " 2"]
    next_phase_index: Int[Array, ""]
    is_in_phase: Bool[Array, ""]
    """False once the policy has committed."""
    phase_kind: Int[Array, ""]
    is_truncated: Bool[Array, ""]
    arms: Float[Array, "k d"]
    span: Float[Array, "k d"] | None
    planned_counts: Float[Array, " k"]
    pull_counts: Float[Array, " k"]
    reward_sums: Float[Array, " k"]
    committed_action: Float[Array, " d"]


def init_state(
    phases: Sequence[Phase], carry: PhasedCarry, task: Task, problem: Problem
) -> PhasedState:
    d = problem.d
    k = max((_infer_pull_shapes(phase, task, problem).counts.size for phase in phases), default=1)
    return PhasedState(
        carry=carry,
        note=task.note,
        played_rounds=KahanSum.zeros(()),
        is_pass_empty=jnp.array(True),
        is_task_open=jnp.array(False),
        key_data=jax.random.key_data(task.key),
        next_phase_index=jnp.int32(0),
        is_in_phase=jnp.array(False),
        phase_kind=jnp.int32(COMMITMENT),
        is_truncated=jnp.array(False),
        arms=jnp.zeros((k, d)),
        span=None if problem.K is None else jnp.zeros((k, d)),
        planned_counts=jnp.zeros(k),
        pull_counts=jnp.zeros(k),
        reward_sums=jnp.zeros(k),
        committed_action=jnp.full(d, jnp.nan, float),
    )


def reset_state(state: PhasedState, carry: PhasedCarry, task: Task) -> PhasedState:
    """Return the state at the start of `task`, before its first phase is planned."""
    return state._replace(
        carry=carry,
        note=task.note,
        played_rounds=KahanSum.zeros(()),
        is_pass_empty=jnp.array(True),
        is_task_open=jnp.array(True),
        key_data=jax.random.key_data(task.key),
        next_phase_index=jnp.int32(0),
        is_in_phase=jnp.array(False),
        is_truncated=jnp.array(False),
    )


def get_action(state: PhasedState) -> Float[Array, " d"]:
    action = jnp.where(state.is_in_phase, state.arms[_find_next_arm(state)], state.committed_action)
    return guard_gradient(action, state.planned_counts, ROUNDING_DISCONTINUITY)


def count_remaining_pulls(state: PhasedState, N: Float[Array, ""]) -> Float[Array, ""]:
    """Return the next arm's remaining pulls, or infinity if they last until the task's end."""
    remaining = (state.planned_counts - state.pull_counts)[_find_next_arm(state)]
    ends_early = state.is_in_phase & (remaining < N - state.played_rounds.value)
    return jnp.where(ends_early, remaining, jnp.inf)


def record_reward(
    state: PhasedState, action: Array, reward: Float[Array, ""], pulls: Any
) -> PhasedState:
    """Add the reward to the sum of the arm that equals `action`.

    If no arm with remaining pulls equals it, only the number of played rounds changes.
    """
    next_arm = _find_next_arm(state)
    arm_indices = jnp.arange(state.planned_counts.size, dtype="int32")

    def search_arms(_: Array) -> Array:
        # Arms that differ only in a column of small scale all equal the action up to rounding.
        distances = jnp.sum((state.arms - action) ** 2, axis=1)
        is_match = is_same_action(state.arms, action) & (distances <= 2 * distances.min())
        is_eligible = (state.pull_counts < state.planned_counts) & is_match
        return jnp.where(is_eligible.any(), _find_next_arm(state, is_eligible), -1)

    is_unexpected = state.is_in_phase & jnp.any(state.arms[next_arm] != action)
    played_arm = when(is_unexpected, search_arms, next_arm)
    is_played = state.is_in_phase & (arm_indices == played_arm)
    return state._replace(
        played_rounds=state.played_rounds.add(pulls),
        is_pass_empty=state.is_pass_empty & (pulls == 0),
        pull_counts=state.pull_counts + jnp.where(is_played, pulls, 0),
        reward_sums=state.reward_sums + jnp.where(is_played, pulls * reward, 0),
    )


def is_phase_complete(state: PhasedState) -> Bool[Array, ""]:
    return state.is_in_phase & ~jnp.any(state.pull_counts < state.planned_counts)


def advance_phases(
    phases: Sequence[Phase],
    choose_action: Callable[[Task], Array],
    problem: Problem,
    is_repeating: bool,
    state: PhasedState,
) -> PhasedState:
    """Absorb and plan phases until one has a round to play. If none has, commit."""

    def continue_pass(state: PhasedState) -> PhasedState:
        for index, phase in enumerate(phases):
            is_next = ~state.is_in_phase & (state.next_phase_index == index)
            next_phase_index = state.next_phase_index + is_next.astype("int32")
            state = state._replace(next_phase_index=next_phase_index)
            applies = phase.applies(derive_phase_task(_get_task(state, problem), index))
            state = when(is_next & applies, partial(_begin_phase, phase, index, problem), state)
            is_complete = is_phase_complete(state) & (state.next_phase_index == index + 1)
            state = when(is_complete, partial(_end_phase, phase, index, problem), state)
        return state

    def restart_pass(state: PhasedState) -> PhasedState:
        key = derive_next_pass_key(_get_task(state, problem).key, len(phases))
        return state._replace(
            key_data=jax.random.key_data(key),
            next_phase_index=jnp.int32(0),
            is_pass_empty=jnp.array(True),
        )

    def advance_pass(carry: tuple[Array, PhasedState]) -> tuple[Array, PhasedState]:
        """For a seed that did not restart, a second `continue_pass` changes nothing."""
        _, state = carry
        state = continue_pass(state)
        has_rounds_left = state.played_rounds.value < problem.N
        should_restart = ~state.is_in_phase & has_rounds_left & ~state.is_pass_empty
        state = when(should_restart, restart_pass, state)
        return any_over_seeds(should_restart), state

    if is_repeating:  # A restarted pass is empty, so it is the last. A loop traces the phases once.
        initial = jnp.array(True), state
        _, state = bounded_while_loop(lambda carry: carry[0], advance_pass, initial, 2)
    else:
        state = continue_pass(state)
    action = choose_action(derive_phase_task(_get_task(state, problem), len(phases)))
    return state._replace(
        committed_action=jnp.where(jnp.isnan(state.played_rounds.value), jnp.nan, action),
        phase_kind=jnp.where(state.is_in_phase, state.phase_kind, COMMITMENT),
    )


def _begin_phase(phase: Phase, index: int, problem: Problem, state: PhasedState) -> PhasedState:
    width, d = state.arms.shape
    task = derive_phase_task(_get_task(state, problem), index)
    pulls, is_truncated = plan_pulls(phase, task, problem)
    padding = (0, width - pulls.counts.size)
    played_rounds = state.played_rounds.value + 0 * pulls.counts.sum()  # Propagates NaN.
    return state._replace(
        played_rounds=state.played_rounds._replace(value=played_rounds),
        is_in_phase=jnp.array(True),
        phase_kind=jnp.int32(PHASE_KINDS.index(phase.kind)),
        is_truncated=state.is_truncated | is_truncated,
        arms=jnp.pad(jnp.eye(d) if pulls.arms is None else pulls.arms, (padding, (0, 0))),
        span=state.span if pulls.span is None else jnp.pad(pulls.span, (padding, (0, 0))),
        planned_counts=jnp.pad(pulls.counts, padding),
        pull_counts=jnp.zeros(width),
        reward_sums=jnp.zeros(width),
    )


def _end_phase(phase: Phase, index: int, problem: Problem, state: PhasedState) -> PhasedState:
    task = derive_phase_task(_get_task(state, problem), index)
    shapes = _infer_pull_shapes(phase, task, problem)
    k = shapes.counts.size
    arms = None if shapes.arms is None else state.arms[:k]
    span = None if shapes.span is None or state.span is None else state.span[:k]
    pulls = Pulls(state.pull_counts[:k], arms, shapes.orthonormal, span, shapes.on_ball)
    note = phase.absorb(task, pulls, state.reward_sums[:k])
    return state._replace(note=note, is_in_phase=jnp.array(False))


def _find_next_arm(state: PhasedState, is_eligible: Any = True) -> Int[Array, ""]:
    """Return the least pulled of the eligible arms that have pulls remaining: a round robin."""
    is_pending = is_eligible & (state.pull_counts < state.planned_counts)
    return jnp.argmin(jnp.where(is_pending, state.pull_counts, jnp.inf)).astype("int32")


def _get_task(state: PhasedState, problem: Problem) -> Task:
    remaining_rounds = jnp.maximum(problem.N - state.played_rounds.value, 0)
    key = wrap_key_data(state.key_data)
    return Task(state.carry.memory, state.carry.model, state.note, remaining_rounds, key)


def _infer_pull_shapes(phase: Phase, task: Task, problem: Problem) -> Pulls:
    return eqx.filter_eval_shape(lambda task: plan_pulls(phase, task, problem)[0], task)
