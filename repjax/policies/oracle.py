"""Representation transfer with the true basis."""

from typing import ClassVar

from jaxtyping import Array, Float, PRNGKeyArray

from ..priors.given_basis import Basis, create_nan_basis
from ..protocols import Phase, PhasedPolicy, Problem, Pulls, exploration
from .exploration_fields import define_explore_scale_field, define_explore_subspace_field


class Oracle(PhasedPolicy):
    """Algorithm 2 with each context's true basis: the baseline for a known representation."""

    told: ClassVar[bool] = True

    explore_subspace: float | None = define_explore_subspace_field()
    explore_scale: float = define_explore_scale_field()

    def prepare(self, problem: Problem) -> Float[Array, " r"]:
        return exploration(problem, problem.r, self.explore_subspace, self.explore_scale)

    def new_memory(self, key: PRNGKeyArray) -> Basis:
        return create_nan_basis(self.problem)

    def remember_basis(self, memory: Basis, basis: Basis, key: PRNGKeyArray) -> Basis:
        return basis

    def phases(self) -> list[Phase]:
        return [Phase(lambda task: Pulls(self.setup, task.memory.T, orthonormal=True))]
