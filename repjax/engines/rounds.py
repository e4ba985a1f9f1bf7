"""The round engine: any policy in any environment, one reward at a time."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from .._xla.branching import any_over_seeds, when
from .._xla.hoisting import hoist_loop_invariants
from .._xla.loops import bounded_while_loop
from ..linalg import KahanSum
from .base import BaseEngine, PlayedTask, RoundKeys
from .curves import extend_curve, split_regret
from .engine import RunState
from .measurement import TaskTotals, measure_round
from .recorder import CheckpointRecorder, Diagnostics
from .stopping import StopRecord


class _RoundCarry(NamedTuple):
    env_state: PyTree
    policy_state: PyTree
    diagnostics: Diagnostics | None
    task_totals: TaskTotals | None
    stop: StopRecord | None


class _Series[T](NamedTuple):
    """A value for each quantity that is summed over rounds."""

    regret: T
    metrics: dict[str, T]


class _BlockCarry(NamedTuple):
    block_index: Int[Array, ""]
    round_carry: _RoundCarry
    sums: _Series[KahanSum]
    curves: _Series[Array]


class RoundEngine(BaseEngine):
    """Takes one step for each round, in blocks whose random numbers are drawn at once."""

    def advance(
        self, state: RunState[CheckpointRecorder], end_index: Int[Array, ""]
    ) -> RunState[CheckpointRecorder]:
        recorder = state.recorder
        round_records = recorder.rounds
        assert round_records is not None, "The round engine always records within some tasks."
        checkpoints = round_records.checkpoints
        keys = self.derive_round_keys(recorder.task_count)
        states = self.begin_task(state.env_state, state.policy_state, recorder.task_count)
        round_count = self.policy.problem._round_count.astype("int32")
        round_carry = _RoundCarry(
            *states,
            diagnostics=round_records.diagnostics,
            task_totals=TaskTotals.create_if_needed(self.metrics, self.policy),
            stop=StopRecord.create_if_needed(self.policy, states),
        )
        loop, round_carry = hoist_loop_invariants(
            partial(self._play_and_measure, state, keys), round_carry, self.bounds.block_size
        )

        def play_block(carry: _BlockCarry) -> _BlockCarry:
            first_round = carry.block_index * loop.block_size
            step_count = jnp.minimum(round_count - first_round, loop.block_size)
            with jax.named_scope("rounds"):
                round_carry, terms = loop.run(
                    carry.round_carry,
                    first_round,
                    lambda step, carry: _limit_to_active(step < step_count, carry),
                )
            starts = (first_round + jnp.arange(loop.block_size, dtype="int32")).astype(float)
            is_in_block = (checkpoints > starts[0]) & (
                jnp.minimum(checkpoints, round_count.astype(float)) <= starts[-1] + 1
            )

            def extend_series(curve: Array, total: KahanSum, terms: Array) -> Array:
                return extend_curve(curve, checkpoints, total.value, starts, 1, terms)

            curves = when(
                recorder.match_current_task(round_records).any() & is_in_block.any(),
                # A metric has no curve within a task unless the checkpoints are rounds.
                lambda curves: _Series(
                    extend_series(curves.regret, carry.sums.regret, terms.regret),
                    {
                        name: extend_series(curve, carry.sums.metrics[name], terms.metrics[name])
                        for name, curve in curves.metrics.items()
                    },
                ),
                carry.curves,
            )
            sums = jax.tree.map(lambda x, total: total.add(x.sum(axis=0)), terms, carry.sums)
            if (stop := carry.round_carry.stop) is not None:
                # Even a term of 0 can change a compensated sum's rounding.
                sums = jax.tree.map(partial(jnp.where, stop.is_active), sums, carry.sums)
            return _BlockCarry(carry.block_index + 1, round_carry, sums, curves)

        empty_curve = jnp.full_like(round_records.curves[0], jnp.nan)
        names = [metric._name for metric in self.metrics if metric._measures_rounds]
        initial = _BlockCarry(
            block_index=jnp.int32(0),
            round_carry=round_carry,
            sums=_Series(
                KahanSum.zeros(empty_curve.shape[1:]), dict.fromkeys(names, KahanSum.zeros((1,)))
            ),
            curves=_Series(empty_curve, round_records.metric_curves),
        )
        max_blocks = self.bounds.round_count and -(-self.bounds.round_count // loop.block_size)
        block_count = (round_count - 1) // loop.block_size + 1
        final = bounded_while_loop(
            lambda carry: _limit_to_active(carry.block_index < block_count, carry.round_carry),
            play_block,
            initial,
            max_blocks,
        )
        return self.finish_task(state, self._to_played_task(final))

    def _play_and_measure(
        self,
        initial: RunState[CheckpointRecorder],
        keys: RoundKeys,
        carry: _RoundCarry,
        round_index: Int[Array, ""],
    ) -> tuple[_RoundCarry, _Series[Float[Array, " components"]]]:
        policy = self.policy
        diagnostics = self.update_round_diagnostics(
            initial, carry.policy_state, carry.diagnostics, round_index.astype(float), 1
        )
        result = self.play_round(keys, round_index, carry.env_state, carry.policy_state)
        _, _, observation, action, reward, info = result
        phase_kind = (
            carry.policy_state.phase_kind if policy._get_capabilities().has_phases else None
        )
        values = measure_round(self.metrics, policy, self.env, observation, action, reward, info)
        terms = _Series(
            split_regret(info.regret, phase_kind), {name: x[None] for name, x in values.items()}
        )
        task_totals = carry.task_totals
        stop = carry.stop
        if task_totals is not None:
            is_played = True if stop is None else stop.is_active
            task_totals = task_totals.add_rounds(observation, info.regret, is_played)
        states = result.env_state, result.policy_state
        if stop is not None:
            is_active = stop.is_active
            terms = jax.tree.map(lambda term: jnp.where(is_active, term, 0), terms)
            previous_states = carry.env_state, carry.policy_state
            stop = stop.record_round(policy, round_index, previous_states, states)
        return _RoundCarry(*states, diagnostics, task_totals, stop), terms

    def _to_played_task(self, final: _BlockCarry) -> PlayedTask:
        env_state, policy_state, diagnostics, task_totals, stop = final.round_carry
        round_count = self.policy.problem._round_count
        if stop is not None:
            env_state, policy_state = stop.states
            round_count = stop.round_count.astype(float)
        return PlayedTask(
            env_state=env_state,
            policy_state=policy_state,
            round_count=round_count,
            regret=final.sums.regret.value,
            curve=final.curves.regret,
            diagnostics=diagnostics,
            task_totals=task_totals,
            metric_sums={name: total.value[0] for name, total in final.sums.metrics.items()},
            metric_curves=final.curves.metrics,
        )


def _limit_to_active(condition: Array, carry: _RoundCarry) -> Array:
    """Return `condition`, or False once every seed has stopped."""
    return condition if carry.stop is None else condition & any_over_seeds(carry.stop.is_active)
