"""Square roots of symmetric matrices."""

import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

from .._xla.eager import jit_if_eager
from .._xla.rows import take_row

_MAX_ELIMINATION_SIZE = 24
"""Up to this size, elimination is several times as fast as LAPACK: it vectorises over seeds."""


def join_roots(*roots: Float[Array, "d *k"]) -> Float[Array, "d d"]:
    """Return a lower triangular root of Σ root·rootᵀ. `roots` need at least d columns in total."""
    return jnp.linalg.qr(jnp.column_stack(roots).T, mode="r").T


@jit_if_eager()
def compute_inverse_root(perturbation: Float[Array, "k k"]) -> Float[Array, "k k"]:
    """Return the upper triangular T with TTᵀ = (I + perturbation)⁻¹, for a symmetric argument."""
    k = len(perturbation)
    identity = jnp.eye(k)
    if k > _MAX_ELIMINATION_SIZE:
        cholesky_factor = jnp.linalg.cholesky(identity + perturbation)
        return solve_triangular(cholesky_factor, identity, lower=True).T
    i = lax.broadcasted_iota("int32", (k, k), 0)
    j = lax.broadcasted_iota("int32", (k, k), 1)

    def eliminate_column(workspace: Array, index: Array) -> tuple[Array, None]:
        """Each row holds the inverse's row up to column `index`, and then the unreduced entries."""
        row = take_row(workspace, index)
        column = take_row(workspace, index, axis=1)[:, None]
        pivot = 1 + take_row(row, index)
        ratios = jnp.where(i > index, column / pivot, 0)
        return jnp.where((j == index) & (i > index), -ratios, workspace - ratios * row), None

    workspace, _ = lax.scan(eliminate_column, perturbation, jnp.arange(k - 1, dtype="int32"))
    scales = lax.rsqrt(1 + jnp.sum(workspace * identity, axis=1, keepdims=True))
    return (jnp.where(j < i, workspace, identity) * scales).T
