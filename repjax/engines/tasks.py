"""The task engine for a phased policy: a task in time independent of N, from reward sums."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from .._xla.branching import when
from .._xla.gradient_guards import STOPPING_DISCONTINUITY, guard_gradient
from .._xla.keys import KeyStreams
from .._xla.loops import bounded_fori_loop
from .._xla.rows import take_row
from ..linalg import KahanSum
from ..metrics import TaskOutcome
from ..metrics.metric import Metrics
from ..protocols import LinearEnvironment, Phase, PhasedPolicy, Task
from ..protocols.declarations import overrides
from ..protocols.linear import LinearState, compute_regret, compute_unit_regret
from ..protocols.phase import (
    COMMITMENT,
    PHASE_KINDS,
    derive_next_pass_key,
    derive_phase_task,
    plan_pulls,
)
from ..protocols.stepping import PhasedCarry
from .curves import Curve, compute_elapsed_fractions, split_regret
from .engine import LoopBounds, RunState, TaskPrior
from .measurement import MetricValues, measure_task
from .recorder import CheckpointRecorder


class _TaskProgress(NamedTuple):
    """The part of a task that has been played so far."""

    note: Any
    played_rounds: Float[Array, ""]
    is_truncated: Bool[Array, ""]
    regret_by_phase: tuple[Float[Array, ""], ...]
    curve: Curve | None

    def add_rounds(
        self, phase_kind: int, regret: Array, round_count: Array, checkpoints: Array | None
    ) -> "_TaskProgress":
        """Append `round_count` rounds, over which `regret` is spread evenly."""
        regret_by_phase = list(self.regret_by_phase)
        regret_by_phase[phase_kind] += regret
        progress = self._replace(
            played_rounds=self.played_rounds + round_count, regret_by_phase=tuple(regret_by_phase)
        )
        if checkpoints is None or self.curve is None:
            return progress
        fractions = compute_elapsed_fractions(checkpoints, self.played_rounds, round_count)
        return progress._replace(curve=self.curve + fractions * split_regret(regret, phase_kind))


class _PassCarry(NamedTuple):
    """There may be 10⁶ passes over the phases, so the sums are compensated."""

    should_continue: Bool[Array, ""]
    note: Any
    played_rounds: KahanSum
    regret_by_phase: KahanSum
    policy_key: PRNGKeyArray
    noise_key: PRNGKeyArray
    curve: Curve | None


class _TileCarry(NamedTuple):
    policy_state: PhasedCarry
    recorder: CheckpointRecorder


@dataclass(frozen=True, eq=False)
class TaskEngine:
    """Takes one step for each phase. The policy's state is a `PhasedCarry`."""

    policy: PhasedPolicy
    env: LinearEnvironment
    keys: KeyStreams
    bounds: LoopBounds
    metrics: Metrics

    copy_tile_size: ClassVar[int] = 8

    def init_policy(self, key: PRNGKeyArray) -> PhasedCarry:
        return self.policy._init_carry(key)

    def tell_policy(
        self,
        policy_state: PhasedCarry,
        basis: Float[Array, "d r"],
        task_prior: TaskPrior | None,
        key: PRNGKeyArray,
    ) -> PhasedCarry:
        return self.policy._store_basis(policy_state, basis, key)

    def compute_diagnostics(self, policy_state: PhasedCarry) -> dict[str, Array]:
        return self.policy._describe_carry(policy_state)

    def advance(
        self, state: RunState[CheckpointRecorder], end_index: Int[Array, ""]
    ) -> RunState[CheckpointRecorder]:
        """Play a tile of tasks under `vmap`, and keep as many as the policy's `holds` allows."""
        policy = self.policy
        env_state, policy_state, recorder = state
        checkpoints = None if recorder.rounds is None else recorder.rounds.checkpoints
        tile_size = policy._tile_size if checkpoints is None else 1
        policy_state = policy._refit_if_stale(policy_state)
        basis = self.env.basis(env_state)
        diagnostics_fn = partial(self.compute_diagnostics, policy_state)
        diagnostics = recorder.update_round_diagnostics(
            recorder.round_diagnostics, 0, jnp.inf, diagnostics_fn, basis
        )
        play_task = partial(self._play_task, env_state, policy_state, checkpoints)

        def record_task(task: _TaskProgress, values: MetricValues, carry: _TileCarry) -> _TileCarry:
            policy_state = policy._finish_task(carry.policy_state, task.note, task.is_truncated)
            diagnostics_fn = partial(self.compute_diagnostics, policy_state)
            regret = jnp.stack(task.regret_by_phase)
            return _TileCarry(
                policy_state, carry.recorder.record_task(regret, values, diagnostics_fn, basis)
            )

        if tile_size == 1:  # Under a second `vmap`, `when_rare` could not gather seeds.
            task, values = play_task(recorder.task_count)
            recorder = recorder.record_rounds(task.curve, diagnostics, metric_curves={})
            return RunState(
                env_state, *record_task(task, values, _TileCarry(policy_state, recorder))
            )

        tile = jax.vmap(play_task)(recorder.task_count + jnp.arange(tile_size, dtype="int32"))

        def record_tile_row(offset: Any, carry: _TileCarry) -> _TileCarry:
            task, values = jax.tree.map(lambda leaf: take_row(leaf, offset), tile)
            return record_task(task, values, carry)

        playable_count = jnp.clip(policy._count_playable_tasks(policy_state.memory), 1, tile_size)
        kept_count = jnp.minimum(playable_count.astype("int32"), end_index - recorder.task_count)
        initial = _TileCarry(policy_state, recorder)
        return RunState(
            env_state, *bounded_fori_loop(kept_count, record_tile_row, initial, tile_size)
        )

    def _play_task(
        self,
        env_state: LinearState,
        policy_state: PhasedCarry,
        checkpoints: Array | None,
        task_index: Int[Array, ""],
    ) -> tuple[_TaskProgress, MetricValues]:
        policy = self.policy
        task_key = jax.random.fold_in(self.keys.task, task_index)
        env_state = self.env.begin_task(env_state, task_index, task_key)
        policy_key = jax.random.fold_in(self.keys.policy_task, task_index)
        task = policy._create_task(policy_state, policy_key)
        noise_key = jax.random.fold_in(self.keys.noise, task_index)
        play_phases = self._repeat_phases if policy.repeating else self._play_phases
        task, progress = play_phases(env_state, task, noise_key, checkpoints)

        action = policy._compute_commitment(derive_phase_task(task, len(policy.phases())))
        if env_state.arms is None and not overrides(policy, PhasedPolicy, "choose_action"):
            gap = compute_unit_regret(env_state.theta, action)
        else:
            gap = compute_regret(env_state, action)
        sample_count = progress.played_rounds
        if not policy.stops:
            progress = progress.add_rounds(COMMITMENT, task.left * gap, task.left, checkpoints)
            sample_count = policy.problem.N
        outcome = TaskOutcome(
            theta=env_state.theta,
            basis=self.env.basis(env_state),
            arms=env_state.arms,
            recommendation=action,
            sample_count=sample_count,
            regret=jnp.stack(progress.regret_by_phase).sum(),
            gap=gap,
        )
        values = measure_task(self.metrics, policy, self.env, outcome)
        if policy.stops:
            totals = progress.regret_by_phase, progress.curve, values
            regret_by_phase, curve, values = guard_gradient(
                totals, (policy, task.note), STOPPING_DISCONTINUITY
            )
            progress = progress._replace(regret_by_phase=regret_by_phase, curve=curve)
        return progress, values

    def _play_phases(
        self,
        env_state: LinearState,
        initial_task: Task,
        noise_key: PRNGKeyArray,
        checkpoints: Array | None,
    ) -> tuple[Task, _TaskProgress]:
        def get_task(progress: _TaskProgress) -> Task:
            remaining_rounds = jnp.maximum(initial_task.left - progress.played_rounds, 0)
            return initial_task._replace(note=progress.note, left=remaining_rounds)

        def play_phase(phase: Phase, index: int, progress: _TaskProgress) -> _TaskProgress:
            task = derive_phase_task(get_task(progress), index)
            pulls, is_truncated = plan_pulls(phase, task, self.policy.problem)
            kind = PHASE_KINDS.index(phase.kind)
            reward_sums, regret = self.env._pull_arms(
                env_state,
                pulls,
                jax.random.fold_in(noise_key, index),
                is_near_optimal=kind == COMMITMENT,
            )
            progress = progress.add_rounds(kind, regret, pulls.counts.sum(), checkpoints)
            note = phase.absorb(derive_phase_task(get_task(progress), index), pulls, reward_sums)
            return progress._replace(note=note, is_truncated=progress.is_truncated | is_truncated)

        zero = jnp.zeros(())
        progress = _TaskProgress(
            note=initial_task.note,
            played_rounds=zero,
            is_truncated=jnp.array(False),
            regret_by_phase=(zero,) * len(PHASE_KINDS),
            curve=_init_curve(checkpoints),
        )
        for index, phase in enumerate(self.policy.phases()):
            applies = phase.applies(derive_phase_task(get_task(progress), index))
            progress = when(applies, partial(play_phase, phase, index), progress)
        return get_task(progress), progress

    def _repeat_phases(
        self,
        env_state: LinearState,
        initial_task: Task,
        noise_key: PRNGKeyArray,
        checkpoints: Array | None,
    ) -> tuple[Task, _TaskProgress]:
        """Call `_play_phases` until the task ends, or until a pass plays no round."""
        phase_count = len(self.policy.phases())

        def get_task(carry: _PassCarry) -> Task:
            remaining_rounds = jnp.maximum(initial_task.left - carry.played_rounds.value, 0)
            return initial_task._replace(
                note=carry.note, left=remaining_rounds, key=carry.policy_key
            )

        def play_pass(carry: _PassCarry) -> _PassCarry:
            offsets = None if checkpoints is None else checkpoints - carry.played_rounds.value
            _, progress = self._play_phases(env_state, get_task(carry), carry.noise_key, offsets)
            curve = carry.curve
            if offsets is not None and curve is not None and progress.curve is not None:
                is_ahead = offsets[:, None] > 0
                curve = jnp.where(is_ahead, carry.regret_by_phase.value + progress.curve, curve)
            played_rounds = carry.played_rounds.add(progress.played_rounds)
            regret_by_phase = carry.regret_by_phase.add(jnp.stack(progress.regret_by_phase))
            should_continue = (progress.played_rounds > 0) & (
                played_rounds.value < initial_task.left
            )
            next_key = derive_next_pass_key(carry.policy_key, phase_count)
            return _PassCarry(
                should_continue=should_continue,
                note=progress.note,
                played_rounds=played_rounds,
                regret_by_phase=regret_by_phase,
                policy_key=lax.select(should_continue, next_key, carry.policy_key),
                noise_key=derive_next_pass_key(carry.noise_key, phase_count),
                curve=curve,
            )

        initial = _PassCarry(
            should_continue=jnp.array(True),
            note=initial_task.note,
            played_rounds=KahanSum.zeros(()),
            regret_by_phase=KahanSum.zeros((len(PHASE_KINDS),)),
            policy_key=initial_task.key,
            noise_key=noise_key,
            curve=_init_curve(checkpoints),
        )
        final = lax.while_loop(lambda carry: carry.should_continue, play_pass, initial)
        progress = _TaskProgress(
            note=final.note,
            played_rounds=final.played_rounds.value,
            is_truncated=jnp.array(False),
            regret_by_phase=tuple(final.regret_by_phase.value),
            curve=final.curve,
        )
        return get_task(final), progress


def _init_curve(checkpoints: Array | None) -> Curve | None:
    return None if checkpoints is None else jnp.zeros((checkpoints.size, len(PHASE_KINDS)))
