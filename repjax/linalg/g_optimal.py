"""The design that minimises the largest variance of an arm's estimated mean."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Bool, Float

from .._xla.eager import jit_if_eager
from .._xla.gradient_guards import DESIGN_DISCONTINUITY, guard_gradient
from .pivoting import pivot_rows
from .vectors import matvec


class _DesignCarry(NamedTuple):
    step_count: Float[Array, ""]
    weights: Float[Array, " K"]
    whitened_arms: Float[Array, "K m"]
    """The arms in coordinates in which V is the identity, so that xᵀV⁺x is a squared norm."""


@jit_if_eager()
def search_design(arms: Float[Array, "K d"]) -> tuple[Float[Array, " K"], Float[Array, ""]]:
    """Return an optimal design and the rank, for arms whose columns have similar scales.

    This is the Frank–Wolfe method with Atwood's away steps, initialised with a spanning set.
    """
    constant_arms = lax.stop_gradient(arms)
    coordinates, axes, pivot_indices = pivot_rows(constant_arms)
    axis_mask = jnp.any(axes != 0, axis=1).astype(float)
    rank = jnp.maximum(axis_mask.sum(), 1)
    spanning_arms = coordinates[pivot_indices] * axis_mask[:, None] + jnp.diag(1 - axis_mask)
    whitened_arms = jnp.sqrt(rank) * solve_triangular(spanning_arms.T, coordinates.T).T

    def should_continue(carry: _DesignCarry) -> Bool[Array, ""]:
        max_variance = jnp.sum(carry.whitened_arms**2, axis=1).max()
        return (max_variance > 1.009 * rank) & (carry.step_count < 1000 * rank)

    def update_design(carry: _DesignCarry) -> _DesignCarry:
        step_count, weights, whitened_arms = carry
        variances = jnp.sum(whitened_arms**2, axis=1)
        toward_index = jnp.argmax(variances)
        away_index = jnp.argmin(jnp.where(weights > 0, variances, jnp.inf))
        is_toward_step = variances[toward_index] - rank >= rank - variances[away_index]
        index = jnp.where(is_toward_step, toward_index, away_index)
        variance = variances[index]
        x = whitened_arms[index]
        # V becomes (V + step_size·xxᵀ)/(1 + step_size), with the step size that maximises det V.
        step_size = (variance - rank) / (variance * jnp.maximum(rank - 1, 1e-3))
        step_size = jnp.maximum(step_size, -weights[index])
        dilation = jnp.sqrt(1 + step_size * variance)
        rank_one_term = jnp.outer(matvec(whitened_arms, x), x)
        whitened_arms = whitened_arms - rank_one_term * (step_size / (dilation * (1 + dilation)))
        weights = weights + jnp.where(jnp.arange(len(arms)) == index, step_size, 0)
        return _DesignCarry(
            step_count + 1, weights / (1 + step_size), whitened_arms * jnp.sqrt(1 + step_size)
        )

    initial_carry = _DesignCarry(
        step_count=jnp.zeros(()),
        weights=jnp.zeros(len(arms)).at[pivot_indices].add(axis_mask / rank),
        whitened_arms=whitened_arms,
    )
    weights = lax.while_loop(should_continue, update_design, initial_carry).weights
    weights = weights + 0 * constant_arms.sum()  # Propagates NaN from the arms.
    return guard_gradient(weights, arms, DESIGN_DISCONTINUITY), rank
