"""Bayesian linear regression."""

from typing import Any

from jaxtyping import Array, Float

from ..posterior import Gaussian
from .belief import Belief, Mean, Root


class Exact(Belief):
    """The posterior of a constant θ under Gaussian noise: ridge regression."""

    _has_exact_state = True

    def start(self, mean: Mean, root: Root) -> Gaussian:
        return Gaussian.init(mean, root)

    def step(self, state: Gaussian, action: Array, reward: Array) -> Gaussian:
        return state.update(action, reward, self.noise)

    def step_held(self, state: Gaussian, action: Array, reward: Array, pulls: Any) -> Gaussian:
        return state.update(action, reward, self.noise, pulls)

    def read(self, state: Gaussian) -> tuple[Mean, Root]:
        return state.mean, state.root

    def _compute_information(self, state: Gaussian, prior_root: Root) -> Float[Array, ""]:
        return state.information
