"""What the engines that call a policy's own `init`, `begin_task` and `end_task` share."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from .._config.parameters import MAX_INT
from .._xla.gradient_guards import STOPPING_DISCONTINUITY, guard_gradient
from .._xla.keys import KeyStreams
from ..metrics.metric import Metrics
from ..protocols import Environment, Info, Policy
from ..protocols.environment import step_with_validation
from ..protocols.play_order import PlayOrder
from ..protocols.policy import compute_action, get_play_order
from .curves import Curve, to_regret_by_phase
from .engine import LoopBounds, RunState, TaskPrior
from .measurement import MetricValues, TaskTotals, measure_final_state
from .recorder import CheckpointRecorder, Diagnostics


class RoundKeys(NamedTuple):
    """One task's keys, into which the index of a round or of a decision is folded."""

    action: PRNGKeyArray
    noise: PRNGKeyArray


class RoundResult(NamedTuple):
    """Both states after a round, and what happened in it."""

    env_state: PyTree
    policy_state: PyTree
    observation: PyTree
    action: Float[Array, " d"]
    reward: Float[Array, ""]
    info: Info


class PlayedTask(NamedTuple):
    """A task after its last round, before the policy's `end_task`."""

    env_state: PyTree
    policy_state: PyTree
    round_count: Float[Array, ""]
    regret: Float[Array, " components"]
    curve: Curve | None
    diagnostics: Diagnostics | None
    task_totals: TaskTotals | None
    metric_sums: MetricValues
    """Over the rounds."""
    metric_curves: MetricValues


@dataclass(frozen=True, eq=False)
class BaseEngine:
    """All of an `Engine` but `advance`, with the steps from which to build that."""

    policy: Policy
    env: Environment
    keys: KeyStreams
    bounds: LoopBounds
    metrics: Metrics

    copy_tile_size: ClassVar[int] = 1

    def init_policy(self, key: PRNGKeyArray) -> PyTree:
        return jax.tree.map(jnp.asarray, self.policy.init(key))

    def tell_policy(
        self,
        policy_state: PyTree,
        basis: Float[Array, "d r"],
        task_prior: TaskPrior | None,
        key: PRNGKeyArray,
    ) -> PyTree:
        policy_state = self.policy.tell(policy_state, basis, key)
        if task_prior is None:
            return policy_state
        return self.policy.tell_prior(policy_state, *task_prior)

    def compute_diagnostics(self, policy_state: PyTree) -> dict[str, Array]:
        return self.policy.diagnostics(policy_state)

    def derive_round_keys(self, task_index: Int[Array, ""]) -> RoundKeys:
        return RoundKeys(
            action=jax.random.fold_in(self.keys.policy_round, task_index),
            noise=jax.random.fold_in(self.keys.noise, task_index),
        )

    def begin_task(
        self, env_state: PyTree, policy_state: PyTree, task_index: Int[Array, ""]
    ) -> tuple[PyTree, PyTree]:
        task_key = self.keys.task
        if self._is_sequential:  # Otherwise the environment folds in each task's index.
            task_key = jax.random.fold_in(task_key, task_index)
        env_state = self.env.begin_task(env_state, task_index, task_key)
        policy_key = jax.random.fold_in(self.keys.policy_task, task_index)
        return env_state, self.policy.begin_task(policy_state, policy_key)

    def play_round(
        self, keys: RoundKeys, round_index: Array, env_state: PyTree, policy_state: PyTree
    ) -> RoundResult:
        observation = self.env.observe(env_state)
        action_key = jax.random.fold_in(keys.action, round_index)
        action = compute_action(self.policy, policy_state, observation, action_key)
        noise_key = jax.random.fold_in(keys.noise, round_index)
        env_state, reward, info = step_with_validation(self.env, env_state, action, noise_key)
        policy_state = self.policy.step(policy_state, observation, action, reward)
        return RoundResult(env_state, policy_state, observation, action, reward, info)

    def end_task(self, policy_state: PyTree, task_index: Int[Array, ""]) -> PyTree:
        key = jax.random.fold_in(self.keys.policy_end, task_index)
        return self.policy.end_task(policy_state, key)

    def update_round_diagnostics(
        self,
        initial: RunState[CheckpointRecorder],
        policy_state: PyTree,
        diagnostics: Diagnostics | None,
        first_round: Any,
        round_count: Any,
    ) -> Diagnostics | None:
        """Record those of `policy_state`, within the task that began from `initial`."""
        diagnostics_fn = partial(self.compute_diagnostics, policy_state)
        basis = self.env.basis(initial.env_state)
        return initial.recorder.update_round_diagnostics(
            diagnostics, first_round, round_count, diagnostics_fn, basis
        )

    def finish_task(
        self, initial: RunState[CheckpointRecorder], task: PlayedTask
    ) -> RunState[CheckpointRecorder]:
        """Measure, end and record `task`, which began from `initial`."""
        recorder = initial.recorder
        capabilities = self.policy._get_capabilities()
        if capabilities.can_stop:
            task = self._complete_stopped_task(initial, task)
        regret = to_regret_by_phase(task.regret, capabilities.has_phases)
        values = measure_final_state(
            self.metrics,
            self.policy,
            self.env,
            task.env_state,
            task.policy_state,
            key=jax.random.fold_in(self.derive_round_keys(recorder.task_count).noise, MAX_INT),
            round_count=task.round_count,
            regret=regret.sum(),
            totals=task.task_totals,
        )
        for name, total in task.metric_sums.items():
            values[name] = values.get(name, 0) + total
        if capabilities.can_stop:
            inputs = self.policy, task.policy_state
            regret, values = guard_gradient((regret, values), inputs, STOPPING_DISCONTINUITY)

        policy_state = self.end_task(task.policy_state, recorder.task_count)
        # If all tasks were played at once, the final state has an extra axis of tasks.
        env_state = task.env_state if self._is_sequential else initial.env_state
        diagnostics_fn = partial(self.compute_diagnostics, policy_state)
        recorder = recorder.record_rounds(task.curve, task.diagnostics, task.metric_curves)
        recorder = recorder.record_task(regret, values, diagnostics_fn, self.env.basis(env_state))
        return RunState(env_state, policy_state, recorder)

    def _complete_stopped_task(
        self, initial: RunState[CheckpointRecorder], task: PlayedTask
    ) -> PlayedTask:
        """Give the checkpoints that follow the task's last round its final values."""
        if initial.recorder.rounds is None:
            return task
        checkpoints = initial.recorder.rounds.checkpoints[:, None]
        is_past_end = (checkpoints >= task.round_count) & (checkpoints > 0)
        curves = jax.tree.map(
            partial(jnp.where, is_past_end),
            (task.regret, {name: task.metric_sums[name] for name in task.metric_curves}),
            (task.curve, task.metric_curves),
        )
        inputs = self.policy, task.policy_state
        curve, metric_curves = guard_gradient(curves, inputs, STOPPING_DISCONTINUITY)
        diagnostics = self.update_round_diagnostics(
            initial, task.policy_state, task.diagnostics, task.round_count, jnp.inf
        )
        return task._replace(curve=curve, metric_curves=metric_curves, diagnostics=diagnostics)

    @property
    def _is_sequential(self) -> bool:
        return get_play_order(self.policy) is PlayOrder.SEQUENCE
