"""Logistic regression, by the online Laplace approximation.

Chapelle and Li, "An Empirical Evaluation of Thompson Sampling", keep only the diagonal of this
covariance.
"""

from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Float

from ..posterior import Gaussian
from .belief import Belief, Mean, Root

_MAX_LOGIT = 30.0
"""Logits are clipped to this, so that a round's negligible weight does not underflow to 0."""


class Laplace(Belief):
    """A positive reward is a click, with probability sigmoid(xᵀθ). One Newton step per round."""

    _needs_clicks: ClassVar[bool] = True

    def start(self, mean: Mean, root: Root) -> Gaussian:
        return Gaussian.init(mean, root)

    def step(self, state: Gaussian, action: Float[Array, " d"], reward: Array) -> Gaussian:
        logit = jnp.sum(action * state.mean)
        sign = jnp.where(reward > 0, 1, -1) + 0 * reward  # Propagates NaN.
        # The odds against the observed outcome.
        odds = jnp.exp(-sign * jnp.clip(logit, -_MAX_LOGIT, _MAX_LOGIT))
        # The Newton step regresses on logit + (y − p)/w, with the weight w = p(1 − p).
        working_response = logit + sign * (1 + odds)
        weight = odds / (1 + odds) ** 2
        return state.update(action, working_response, pulls=weight)

    def read(self, state: Gaussian) -> tuple[Mean, Root]:
        return state.mean, state.root

    def _compute_information(self, state: Gaussian, prior_root: Root) -> Float[Array, ""]:
        return state.information
