"""Q-learning with a row for each card."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ..protocols import param
from .sorting import Card, Pile, QLearner


class State(NamedTuple):
    """A round's update needs the next card, so the previous round is stored until that is known."""

    table: Float[Array, "64 4"]
    previous_index: Int[Array, ""]
    """The previous card's row of `table`."""
    previous_pile: Pile
    """All zeros before the first round."""
    previous_reward: Float[Array, ""]


class TabularQ(QLearner):
    """ε-greedy Q-learning on a table of 64 cards by 4 piles.

    Raises:
        ImpossibleError: From `bind`, if the environment is not card sorting.
    """

    learning_rate: float = param(0.1, doc="step size of each update", low=0, high=1)
    initial: float = param(0.0, doc="initial value of every entry", low=-1e6, high=1e6)

    def init(self, key: PRNGKeyArray) -> State:
        return State(
            table=jnp.full((64, 4), self.initial, float),
            previous_index=jnp.int32(0),
            previous_pile=jnp.zeros(4),
            previous_reward=jnp.zeros(()),
        )

    def scores(self, state: State, card: Card) -> Float[Array, " 4"]:
        index = _get_card_index(card)
        updated_row = self._compute_updated_row(state, index)
        should_use_update = (index == state.previous_index) | jnp.isnan(updated_row)
        return jnp.where(should_use_update, updated_row, state.table[index])

    def step(
        self, state: State, observation: Card, action: Pile, reward: Float[Array, ""]
    ) -> State:
        index = _get_card_index(observation)
        table = state.table.at[state.previous_index].set(self._compute_updated_row(state, index))
        return State(table, index, jnp.asarray(action, float), jnp.asarray(reward, float))

    def _compute_updated_row(self, state: State, next_index: Int[Array, ""]) -> Float[Array, " 4"]:
        """Return the previous card's values, given the index of the card that follows it."""
        values = state.table[state.previous_index]
        target = state.previous_reward + self.discount * state.table[next_index].max()
        return values + self.learning_rate * state.previous_pile * (target - values)


def _get_card_index(card: Card) -> Int[Array, ""]:
    return jnp.sum(jnp.argmax(card, axis=0) * jnp.array([16, 4, 1])).astype("int32")
