"""Tasks that end early, on the round engine.

Under `vmap`, freezing a seed that has stopped would cost a select of its whole state in every
round, and would give each seed its own loop counters. So that seed idles until all have stopped,
and its rounds are discarded: the task's result is a snapshot of the states where it stopped.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PyTree

from .._xla.branching import when
from ..protocols import Policy
from ..protocols.policy import compute_should_stop

States = tuple[PyTree, PyTree]
"""The environment's state, and the policy's."""


class StopRecord(NamedTuple):
    is_active: Bool[Array, ""]
    """Whether the task has a next round. Once it has not, the other fields are final."""
    round_count: Int[Array, ""]
    states: States

    @classmethod
    def create_if_needed(cls, policy: Policy, states: States) -> "StopRecord | None":
        if not policy._get_capabilities().can_stop:
            return None
        _, policy_state = states
        return cls(~compute_should_stop(policy, policy_state), jnp.int32(0), states)

    def record_round(
        self, policy: Policy, round_index: Int[Array, ""], before: States, after: States
    ) -> "StopRecord":
        """Take the snapshot, if the round that led from `before` to `after` is the task's last."""
        _, policy_state = after
        round_count = round_index + 1
        is_last_round = round_count >= policy.problem._round_count.astype("int32")
        has_ended = self.is_active & (compute_should_stop(policy, policy_state) | is_last_round)

        def take_snapshot(record: StopRecord) -> StopRecord:
            # A leaf that no round changes, such as a table of arms, stays shared between seeds.
            states = jax.tree.map(
                lambda stored, old, new: stored if new is old else new, record.states, before, after
            )
            return StopRecord(jnp.array(False), round_count, states)

        return when(has_ended, take_snapshot, self)
