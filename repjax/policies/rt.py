"""Representation transfer with an imperfect basis."""

from typing import Any

from jaxtyping import Array, Float, PRNGKeyArray

from ..priors.given_basis import Basis, check_eps, tilt_to_distance
from ..protocols import Problem, param
from .oracle import Oracle


class RT(Oracle):
    """Algorithm 2: explore inside span(B̂), then commit. B̂ is the true basis, tilted at random."""

    eps: float = param(0.1, doc="error ‖B̂ᵀB⊥‖_F of the basis that it receives", low=0)

    def prepare(self, problem: Problem) -> Float[Array, " r"]:
        check_eps(self.eps, problem)
        return super().prepare(problem)

    def remember_basis(self, memory: Basis, basis: Basis, key: PRNGKeyArray) -> Basis:
        return tilt_to_distance(key, basis, self.eps, self.problem)

    def describe(self, memory: Basis, model: Any) -> dict[str, Array]:
        return {"basis": memory}
