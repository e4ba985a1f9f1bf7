"""The representation learner of the paper's case study."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ..decisions import best_arm
from ..linalg import matvec
from .sorting import Card, Pile, SortingPolicy

_TOLERANCE = 1e-3
"""The data are zeros and ones, so the compared values are simple fractions. Distinct ones differ by
far more than this, and rounding error is far less."""


class State(NamedTuple):
    estimate: Float[Array, " 3"]
    """The estimate of the rule b: the least-squares solution nearest to (⅓, ⅓, ⅓)."""
    null_projector: Float[Array, "3 3"]
    """Projects onto the null space of ΣAᵀxxᵀA, so it is 0 once that is invertible."""


class WCSTRep(SortingPolicy):
    """Estimates the sorting rule by least squares, and restarts when a reward contradicts it.

    Raises:
        ImpossibleError: From `bind`, if the environment is not card sorting.
    """

    def init(self, key: PRNGKeyArray) -> State:
        return _create_initial_state()

    def scores(self, state: State, card: Card) -> Float[Array, " 4"]:
        return matvec(card, state.estimate)

    def act(self, state: State, observation: Card, key: PRNGKeyArray) -> Pile:
        scores = self.scores(state, self._as_card(observation))
        return best_arm(key, jnp.eye(4), jnp.round(scores / _TOLERANCE))

    def step(
        self, state: State, observation: Card, action: Pile, reward: Float[Array, ""]
    ) -> State:
        matches = matvec(observation.T, action)
        updated_state = _add_round(state, matches, reward)
        is_contradicted = jnp.abs(reward - jnp.sum(matches * updated_state.estimate)) > _TOLERANCE
        restarted_state = _add_round(_create_initial_state(), matches, reward)
        return jax.tree.map(partial(jnp.where, is_contradicted), restarted_state, updated_state)


def _create_initial_state() -> State:
    return State(estimate=jnp.full(3, 1 / 3, float), null_projector=jnp.eye(3))


def _add_round(state: State, matches: Float[Array, " 3"], reward: Float[Array, ""]) -> State:
    """Update the least-squares solution with one round.

    The earlier rounds all fit exactly, so the estimate moves only within their null space, and no
    inverse is needed.
    """
    null_component = matvec(state.null_projector, matches)
    squared_norm = jnp.sum(null_component**2)
    gain = jnp.where(
        squared_norm > _TOLERANCE, null_component / jnp.maximum(squared_norm, _TOLERANCE), 0
    )
    residual = reward - jnp.sum(matches * state.estimate)
    return State(
        estimate=state.estimate + gain * residual,
        null_projector=state.null_projector - jnp.outer(gain, null_component),
    )
