"""The oracle prior, which receives the tasks' true distribution."""

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ..linalg.subspaces import orthonormalize_columns
from .prior import Prior, Proposal


class Told(Prior):
    """The true prior: N(0, ρ²BBᵀ/r), or the tasks' distribution if that is Gaussian."""

    _starts_at_zero = True

    def init(self, key: PRNGKeyArray) -> Proposal:
        # NaN, so that a loop that omits `tell` cannot produce a valid result.
        problem = self.problem
        return jnp.zeros(problem.d), jnp.full((problem.d, problem.r), jnp.nan, float)

    def tell(
        self, state: Proposal, mean: Float[Array, " d"], root: Float[Array, "d r"]
    ) -> Proposal:
        return mean, root

    def propose(self, state: Proposal, key: PRNGKeyArray) -> Proposal:
        return state

    def diagnostics(self, state: Proposal) -> dict[str, Array]:
        _, root = state
        return {"basis": orthonormalize_columns(root)}
