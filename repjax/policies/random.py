"""The policy that learns nothing."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ..linalg import normalize_vector
from ..protocols import Policy
from ..protocols.observation import as_arms


class Random(Policy):
    """A uniformly random unit action, arm or pile in every round."""

    def init(self, key: PRNGKeyArray) -> None:
        return None

    def act(
        self, state: None, observation: Float[Array, "K d"] | None, key: PRNGKeyArray
    ) -> Float[Array, " d"]:
        if self.problem.cards:
            return jax.random.choice(key, jnp.eye(self.problem.d))
        arms = as_arms(self, observation)
        if arms is None:
            return normalize_vector(jax.random.normal(key, (self.problem.d,)))
        return jax.random.choice(key, arms)
