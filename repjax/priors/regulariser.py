"""The priors that `lam` and `in_subspace` describe, for a policy that is given no other."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from .given_basis import Basis, create_nan_basis
from .prior import Prior, Proposal


class Regulariser(Prior):
    """N(0, σ²I/λ), from which every task starts at V = λI. Without λ it is isotropic."""

    lam: float | None

    def propose(self, state: None, key: PRNGKeyArray) -> Proposal:
        return jnp.zeros(self.problem.d), self._scale_axes(jnp.eye(self.problem.d))

    def _scale_axes(self, axes: Float[Array, "d k"]) -> Float[Array, "d k"]:
        if self.lam is None:
            return axes * (self.problem.norm_max / axes.shape[1] ** 0.5)
        return axes * (self.noise / jnp.sqrt(self.lam))


class ToldRegulariser(Regulariser):
    """A `Regulariser` that is restricted to the subspace that `tell` receives."""

    def init(self, key: PRNGKeyArray) -> Basis:
        return create_nan_basis(self.problem)

    def tell(self, state: Basis, mean: Float[Array, " d"], root: Basis) -> Basis:
        return root / jnp.linalg.norm(root, axis=0)

    def propose(self, state: Any, key: PRNGKeyArray) -> Proposal:
        return jnp.zeros(self.problem.d), self._scale_axes(state)
