"""Policies that play all tasks at once."""

from dataclasses import replace
from typing import Any

from jaxtyping import Array, Float, PyTree

from .capabilities import PolicyCapabilities
from .declarations import overrides
from .play_order import PlayOrder
from .policy import Policy, find_overridden_method


class ParallelPolicy(Policy):
    """A `Policy` for τ = `problem.tau` tasks at once. Only `init` and `act` are required.

    It observes arms [τ, K, d], or None on the ball. It acts with [τ, d], and gets rewards [τ].
    `begin_task` and `end_task` are called once. If it defines `hold` and `step_held` instead of
    `step`, it skips rounds as a `HeldPolicy` does; its `hold` is one number for all tasks.
    """

    def step(self, state: PyTree, observation: PyTree, action: Array, reward: Array) -> PyTree:
        """Learn from one round of every task.

        Args:
            state: The state that `act` received.
            observation: The arms [τ, K, d], or None on the unit ball.
            action: The actions [τ, d] that were played.
            reward: Their rewards [τ].

        Returns:
            The next state.
        """
        return self.step_held(state, action, reward, 1.0)

    def step_held(
        self, state: PyTree, action: Float[Array, "tau d"], reward: Float[Array, " tau"], pulls: Any
    ) -> PyTree:
        """Learn from repeated pulls of one action in each task.

        Args:
            state: The state that `act` received.
            action: The actions [τ, d] that were repeated.
            reward: Their mean rewards [τ].
            pulls: The number of rounds, which is the same for all tasks.

        Returns:
            The next state.
        """
        return state

    def _get_capabilities(self) -> PolicyCapabilities:
        holds_actions = overrides(self, ParallelPolicy, "hold")
        if holds_actions:
            skip_obstacle = find_overridden_method(self, ParallelPolicy, "step")
        else:
            skip_obstacle = f"{type(self).__name__} does not hold its actions"
        return replace(
            super()._get_capabilities(),
            play_order=PlayOrder.PARALLEL,
            skip_obstacle=skip_obstacle,
            holds_actions=holds_actions,
            needs_repeater=holds_actions,
        )
