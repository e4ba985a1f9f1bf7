"""The discounted values of a Markov chain, each accurate relative to its own magnitude."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import lu_factor, lu_solve
from jaxtyping import Array, Float

from .inputs import Discount

Vector = Float[Array, " S"]

_REFINEMENT_COUNT = 4


class ChainSolver(NamedTuple):
    """A factorisation of I − γP, for the transition matrix P of a Markov chain."""

    P: Float[Array, "S S"]
    discount: Discount
    lu_factors: tuple[Array, Array]
    deflation: Float[Array, ""]

    @classmethod
    def from_transitions(cls, P: Float[Array, "S S"], discount: Discount) -> "ChainSolver":
        """Factorise I − γP.

        The matrix is diagonally dominant, so its transpose is eliminated without pivoting, and no
        state's equation is combined with that of a state which it cannot reach.

        Where the eigenvalue 1 − γ is below rounding error, adding γ/S to each entry moves it to 1.
        That keeps the solution accurate for a mixing chain, whose values are all nearly equal.
        """
        gamma, complement = discount
        off_diagonal = P * (1 - jnp.eye(len(P)))
        system = jnp.diag(complement + gamma * off_diagonal.sum(axis=1)) - gamma * off_diagonal
        # The exact solution of this test problem is a vector of ones.
        test_factors = lu_factor(lax.stop_gradient(system.T))
        test_rewards = lax.stop_gradient(jnp.full(len(P), complement))
        test_values = lu_solve(test_factors, test_rewards, trans=1)
        deflation = jnp.where((jnp.abs(test_values - 1) < 0.03).all(), 0, gamma)
        return cls(P, discount, lu_factor(system.T + deflation / len(P)), deflation)

    def solve_system(self, rewards: Vector) -> Vector:
        """Return (I − γP)⁻¹·rewards, without refinement."""
        with jax.default_matmul_precision("highest"):
            solution = lu_solve(self.lu_factors, rewards, trans=1)
        return solution + solution.mean() * self.deflation / self.discount.complement

    def compute_values(self, rewards: Vector) -> tuple[Vector, Vector]:
        """Return the values after iterative refinement, and an estimate of each one's error."""

        def refine_values(values: Vector, _: None) -> tuple[Vector, Vector]:
            residuals, _rounding = compute_advantages(self.P, rewards, values, self.discount)
            correction = self.solve_system(residuals)
            return values + correction, correction

        values, corrections = lax.scan(
            refine_values, jnp.zeros_like(rewards), length=1 + _REFINEMENT_COUNT
        )
        _, rounding_errors = compute_advantages(self.P, rewards, values, self.discount)
        eps = jnp.finfo(values.dtype).eps
        solver_errors = jnp.abs(corrections[-1]) + jnp.abs(self.solve_system(rounding_errors))
        return values, solver_errors + eps * jnp.abs(values)


def compute_advantages(
    P: Float[Array, "*actions S S"],
    rewards: Float[Array, "*actions S"],
    v: Vector,
    discount: Discount,
) -> tuple[Float[Array, "*actions S"], Float[Array, "*actions S"]]:
    """Return R + γPv − v, and its rounding error.

    It is summed from differences of values, which are exact where they are small.
    """
    gamma, complement = discount
    weighted_differences = P * (v - v[:, None])
    advantages = rewards - complement * v + gamma * weighted_differences.sum(axis=-1)
    magnitudes = (
        jnp.abs(rewards) + complement * jnp.abs(v) + jnp.abs(weighted_differences).sum(axis=-1)
    )
    return advantages, 4 * jnp.finfo(v.dtype).eps * magnitudes


def compute_relative_values(
    P: Float[Array, "S S"], rewards: Vector, gamma: Float[Array, ""]
) -> Vector:
    """Return the values up to a constant. Fast, but each has the rounding error of the largest."""
    with jax.default_matmul_precision("highest"):
        return jnp.linalg.solve(jnp.eye(len(P)) - gamma * (P - 1 / len(P)), rewards)
