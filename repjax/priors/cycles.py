"""SeqRepL's transfer, for policies that start from a Gaussian."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from .._xla.gradient_guards import ROUNDING_DISCONTINUITY, guard_gradient, guard_line_gradient
from ..linalg import top_eigenvectors
from ..posterior import Gaussian
from ..protocols import Problem, when
from ..protocols.schedule import (
    Memory,
    Schedule,
    compute_exploration_count,
    define_c1_field,
    define_rank_field,
)
from .prior import Prior, Proposal


class State(NamedTuple):
    memory: Memory
    basis: Float[Array, "d r"]


class Cycles(Prior):
    """Algorithm 3's schedule: L tasks from the isotropic prior, then nL from N(0, ρ²B̂B̂ᵀ/r).

    Raises:
        ImpossibleError: From `bind`, if `rank` exceeds d.
    """

    _starts_at_zero = True

    c1: float = define_c1_field()
    rank: int | None = define_rank_field()

    def prepare(self, problem: Problem) -> Any:
        return compute_exploration_count(self.c1, self.rank or problem.r, problem.d)

    def init(self, key: PRNGKeyArray) -> State:
        d = self.problem.d
        return State(Memory.create_initial(d), jnp.zeros((d, self.rank or self.problem.r)))

    def propose(self, state: State, key: PRNGKeyArray) -> Proposal:
        mean, isotropic_root = self.isotropic()
        d, r = state.basis.shape
        scaled_basis = state.basis * (self.problem.norm_max / r**0.5)
        subspace_root = jnp.pad(scaled_basis, ((0, 0), (0, d - r)))
        is_exploring = Schedule(self.setup).is_exploring(state.memory)
        root = jnp.where(is_exploring, isotropic_root, guard_line_gradient(subspace_root, r))
        return mean, guard_gradient(root, self.c1, ROUNDING_DISCONTINUITY)

    def learn(self, state: State, posterior: Gaussian) -> State:
        schedule = Schedule(self.setup)
        is_exploring = schedule.is_exploring(state.memory)
        memory = schedule.record_task(state.memory, posterior.mean, is_exploring, True)

        def refit_basis(basis: Float[Array, "d r"]) -> Float[Array, "d r"]:
            return top_eigenvectors(memory.gram, basis.shape[1])

        return State(memory, when(schedule.is_refit_due(memory), refit_basis, state.basis))

    def diagnostics(self, state: State) -> dict[str, Array]:
        return {"basis": state.basis}
