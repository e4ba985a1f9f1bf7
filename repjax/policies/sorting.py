"""The base classes of the card sorting policies."""

import abc

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from .._xla.gradient_guards import guard_gradient
from ..decisions import best_arm, select_greedy_action
from ..errors import ImpossibleError
from ..protocols import Policy, Problem, param
from ..protocols.observation import as_shaped_observation

Card = Float[Array, "4 3"]
"""One-hot columns: the piles that match the card's shape, its number and its colour."""
Pile = Float[Array, " 4"]


class SortingPolicy(Policy):
    def prepare(self, problem: Problem) -> None:
        if not problem.cards:
            raise ImpossibleError(
                f'{type(self).__name__} only sorts cards. Use the environment "wcst", or a policy '
                "for linear bandits, such as linucb."
            )

    def recommend(self, state: PyTree, observation: Card) -> Pile:
        return select_greedy_action(self.scores(state, self._as_card(observation)), jnp.eye(4))

    def _as_card(self, observation: PyTree) -> Card:
        return as_shaped_observation(self, observation, (4, 3))

    @abc.abstractmethod
    def scores(self, state: PyTree, card: Card) -> Float[Array, " 4"]:
        """Estimate the value of sorting `card` onto each pile.

        Args:
            state: The current state.
            card: The card [4, 3], whose one-hot columns give its matching pile under each rule.

        Returns:
            The four piles' values [4].
        """


class QLearner(SortingPolicy):
    """A Q-learner sorts ε-greedily, and breaks ties at random."""

    epsilon: float = param(0.1, doc="probability of choosing a random pile", low=0, high=1)
    discount: float = param(0.0, doc="weight of the next card's value", low=0, high=0.999)

    def act(self, state: PyTree, observation: Card, key: PRNGKeyArray) -> Pile:
        exploration_key, tie_key = jax.random.split(key)
        is_greedy = jax.random.uniform(exploration_key) >= self.epsilon
        # To explore, all piles tie. Multiplication, unlike selection, propagates NaN.
        scores = self.scores(state, self._as_card(observation)) * jnp.where(is_greedy, 1.0, 0.0)
        pile = best_arm(tie_key, jnp.eye(4), scores)
        return guard_gradient(pile, self.epsilon, "the toss of a coin")
