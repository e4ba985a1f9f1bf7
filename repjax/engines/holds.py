"""The task engine for a policy that holds its actions."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from .._xla.branching import any_over_seeds
from .._xla.hoisting import hoist_loop_invariants
from ..linalg import KahanSum
from ..protocols import LinearEnvironment
from ..protocols.held import compute_hold_length, select_unless_idle
from ..protocols.policy import compute_action, compute_should_stop
from .base import BaseEngine, PlayedTask
from .curves import Curve, count_regret_components, extend_curve, split_regret
from .engine import RunState
from .measurement import TaskTotals
from .recorder import CheckpointRecorder, Diagnostics

_BLOCK_SIZE = 16
"""The number of decisions whose random numbers are drawn at once."""


class _DecisionCarry(NamedTuple):
    policy_state: PyTree
    remaining_rounds: KahanSum
    diagnostics: Diagnostics | None
    task_totals: TaskTotals | None
    round_count: Float[Array, ""]
    """N, until the policy stops."""

    @property
    def is_active(self) -> Bool[Array, ""]:
        return self.remaining_rounds.value > 0


class _Decision(NamedTuple):
    regret: Float[Array, " components"]
    first_round: Float[Array, ""] | None = None
    pulls: Float[Array, ""] | None = None
    """This and `first_round` are needed only for a curve within the task."""


class _TaskOutput(NamedTuple):
    policy_state: PyTree
    regret: KahanSum
    curve: Curve | None


class _BlockCarry(NamedTuple):
    first_decision: Int[Array, ""]
    decision_carry: _DecisionCarry
    output: _TaskOutput
    """A seed that has finished idles until all have. Its output is frozen here, so that not even
    its rounding depends on the other seeds."""


class HoldEngine(BaseEngine):
    """Takes one step for each decision, and draws the reward sum of its repeated pulls."""

    env: LinearEnvironment

    def advance(
        self, state: RunState[CheckpointRecorder], end_index: Int[Array, ""]
    ) -> RunState[CheckpointRecorder]:
        policy = self.policy
        N = policy.problem.N
        can_stop = policy._get_capabilities().can_stop
        recorder = state.recorder
        round_records = recorder.rounds
        keys = self.derive_round_keys(recorder.task_count)
        env_state, policy_state = self.begin_task(
            state.env_state, state.policy_state, recorder.task_count
        )

        def play_decision(carry: _DecisionCarry, index: Array) -> tuple[_DecisionCarry, _Decision]:
            policy_state, remaining, diagnostics, task_totals, round_count = carry
            observation = self.env.observe(env_state)
            action_key = jax.random.fold_in(keys.action, index)
            action = compute_action(policy, policy_state, observation, action_key)
            hold_length = compute_hold_length(policy, policy_state, action)
            pulls = jnp.where(carry.is_active, jnp.minimum(hold_length, remaining.value), 0)
            noise_key = jax.random.fold_in(keys.noise, index)
            reward_sum, regret = self.env._step_held(env_state, action, pulls, noise_key)
            first_round = N - remaining.value + remaining.compensation
            diagnostics = self.update_round_diagnostics(
                state, policy_state, diagnostics, first_round, pulls
            )
            mean_reward = reward_sum / jnp.maximum(pulls, 1)
            next_state = policy.step_held(policy_state, action, mean_reward, pulls)
            if policy._get_capabilities().needs_repeater:
                next_state = select_unless_idle(pulls, next_state, policy_state)
            is_active = pulls < remaining.value
            if can_stop:
                regret = jnp.where(carry.is_active, regret, 0)  # An idle action may be invalid.
                has_stopped = is_active & compute_should_stop(policy, next_state)
                round_count = jnp.where(has_stopped, first_round + pulls, round_count)
                is_active &= ~has_stopped
            next_remaining = jax.tree.map(
                lambda x: jnp.where(is_active, x, 0), remaining.add(-pulls)
            )
            if task_totals is not None:
                task_totals = task_totals.add_rounds(observation, regret, carry.is_active)
            interval = () if round_records is None else (first_round, pulls)
            decision = _Decision(split_regret(regret), *interval)
            return _DecisionCarry(
                next_state, next_remaining, diagnostics, task_totals, round_count
            ), decision

        round_count = jnp.where(compute_should_stop(policy, policy_state), 0, N) if can_stop else N
        decision_carry = _DecisionCarry(
            policy_state=policy_state,
            remaining_rounds=KahanSum(round_count, jnp.zeros(())),
            diagnostics=recorder.round_diagnostics,
            task_totals=TaskTotals.create_if_needed(self.metrics, policy),
            round_count=round_count,
        )
        loop, decision_carry = hoist_loop_invariants(play_decision, decision_carry, _BLOCK_SIZE)

        def should_continue(step: Array, carry: _DecisionCarry) -> Array:
            return (step < loop.block_size) & any_over_seeds(carry.is_active)

        def play_block(carry: _BlockCarry) -> _BlockCarry:
            decision_carry, decisions = loop.run(
                carry.decision_carry, carry.first_decision, should_continue
            )
            _, regret, curve = carry.output
            if round_records is not None and curve is not None:
                curve = extend_curve(
                    curve,
                    round_records.checkpoints,
                    regret.value,
                    decisions.first_round,
                    decisions.pulls,
                    decisions.regret,
                )
            regret = regret.add(decisions.regret.sum(axis=0))
            output = jax.tree.map(
                partial(jnp.where, carry.decision_carry.is_active),
                _TaskOutput(decision_carry.policy_state, regret, curve),
                carry.output,
            )
            return _BlockCarry(carry.first_decision + loop.block_size, decision_carry, output)

        initial_output = _TaskOutput(
            decision_carry.policy_state,
            KahanSum.zeros((count_regret_components(policy),)),
            None if round_records is None else round_records.curves[0],
        )
        final = lax.while_loop(
            lambda carry: any_over_seeds(carry.decision_carry.is_active),
            play_block,
            _BlockCarry(jnp.int32(0), decision_carry, initial_output),
        )

        task = PlayedTask(
            env_state=env_state,
            policy_state=final.output.policy_state,
            round_count=final.decision_carry.round_count,
            regret=final.output.regret.value,
            curve=final.output.curve,
            diagnostics=final.decision_carry.diagnostics,
            task_totals=final.decision_carry.task_totals,
            metric_sums={},
            metric_curves={},
        )
        return self.finish_task(state, task)
