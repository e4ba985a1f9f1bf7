"""Policies that hold an action for many rounds, and learn from its mean reward."""

import abc
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from .._xla.gradient_guards import ROUNDING_DISCONTINUITY, guard_gradient
from ..errors import InputError
from .capabilities import PolicyCapabilities
from .play_order import PlayOrder
from .policy import Policy, find_overridden_method, get_play_order


class HeldPolicy(Policy):
    """A policy that repeats each action, and then learns from the mean reward.

    The engines call `act` and `hold`, repeat that action, and call `step_held` once. The task
    engine draws the sum of those rewards at once, so its time depends on the number of decisions
    and not on N. `init`, `act`, `hold` and `step_held` are required.
    """

    @abc.abstractmethod
    def hold(self, state: PyTree, action: Float[Array, " d"]) -> Float[Array, ""]:
        """Choose how long to repeat an action.

        Args:
            state: The state that `act` received.
            action: The action [d] that `act` returned.

        Returns:
            The number of rounds, an integer of at least 1. It is truncated at the task's end.
        """

    @abc.abstractmethod
    def step_held(
        self, state: PyTree, action: Float[Array, " d"], reward: Float[Array, ""], pulls: Any
    ) -> PyTree:
        """Learn from repeated pulls of one action.

        Args:
            state: The state that `act` received.
            action: The action [d] that was repeated.
            reward: The mean reward of those rounds.
            pulls: The number of those rounds.

        Returns:
            The next state.
        """

    def step(self, state: PyTree, observation: PyTree, action: Array, reward: Array) -> PyTree:
        # This repeats no action. `ByRounds` does that.
        return self.step_held(state, action, reward, 1.0)

    def _get_capabilities(self) -> PolicyCapabilities:
        return replace(
            super()._get_capabilities(),
            skip_obstacle=find_overridden_method(self, HeldPolicy, "step"),
            holds_actions=True,
            needs_repeater=True,
        )


class Hold(NamedTuple):
    """An action that is being repeated, one round at a time."""

    action: Float[Array, " d"]
    remaining_rounds: Float[Array, ""]

    @classmethod
    def create_empty(cls, policy: Policy) -> "Hold":
        return cls(jnp.zeros(policy._action_shape), jnp.zeros(()))

    def continue_or_start(self, new_action: Float[Array, " d"], new_length: Any = 0) -> "Hold":
        """Return this hold while it has rounds remaining, and otherwise a hold of `new_action`."""
        is_active = self.remaining_rounds > 0
        action = jnp.where(is_active, self.action, new_action)
        return Hold(
            guard_gradient(action, self.remaining_rounds, ROUNDING_DISCONTINUITY),
            jnp.where(is_active, self.remaining_rounds, new_length),
        )


def compute_hold_length(policy: Policy, state: PyTree, action: Array) -> Float[Array, ""]:
    """Call `policy.hold`. A result that is not a positive integer becomes NaN, as does regret."""
    length = jnp.asarray(policy.hold(state, action), float)
    if length.ndim and get_play_order(policy) is PlayOrder.PARALLEL:
        raise InputError(
            f"{type(policy).__name__}.hold returned shape {length.shape}. Return one number, "
            "since all tasks play in step."
        )
    is_valid = (length >= 1) & (length == jnp.floor(length))
    return guard_gradient(jnp.where(is_valid, length, jnp.nan), length, ROUNDING_DISCONTINUITY)


def select_unless_idle(pulls: Any, updated: PyTree, previous: PyTree) -> PyTree:
    """Return `updated`, or `previous` where `pulls` is 0.

    A seed that has finished its task idles with 0 pulls until the other seeds have finished.
    """
    if isinstance(pulls, float):
        return updated

    def select_leaf(new: Array, old: Array) -> Array:
        return new if new is old else jnp.where(pulls > 0, new, old)

    return jax.tree.map(select_leaf, updated, previous)
