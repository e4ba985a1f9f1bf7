"""Least squares for many tasks at once, from each task's G = Σxxᵀ and b = Σyx."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from .._xla.eager import jit_if_eager
from .._xla.products import matmul
from .columns import get_column_scales, get_gains
from .spectrum import compute_row_spectrum
from .subspaces import orthonormalize_columns, top_eigenvectors
from .vectors import matvec

TaskGrams = Float[Array, "tau d d"]
TaskVectors = Float[Array, "tau d"]

_ALTERNATION_COUNT = 10
_FISTA_STEP_COUNT = 100
_RELATIVE_RIDGE = 2e-6
"""A fraction of a system's trace, so that it is scale-invariant and float32 cannot cancel it."""


@jit_if_eager("r")
def solve_factored_least_squares(
    grams: TaskGrams, sums: TaskVectors, r: int
) -> tuple[Float[Array, "d r"], TaskVectors]:
    """Minimise Σ(xᵀBw − y)² alternately over a basis B and each task's w. Return B and each Bw."""
    # The minimum does not depend on the columns' units, but the ridge would erase a small column.
    column_norms = jnp.sqrt(jnp.diagonal(grams, axis1=1, axis2=2))
    gains = get_gains(get_column_scales(column_norms), max_ratio=16)
    scaled_grams = grams * gains[:, None] * gains
    basis, weights = _run_alternating_least_squares(scaled_grams, sums * gains, r)
    estimates = matmul(weights, basis.T) * gains
    return orthonormalize_columns(basis * (gains / gains.max())[:, None]), estimates


def _run_alternating_least_squares(
    grams: TaskGrams, sums: TaskVectors, r: int
) -> tuple[Float[Array, "d r"], Float[Array, "tau r"]]:
    tau, d = sums.shape

    def fit_weights(basis: Float[Array, "d r"]) -> Float[Array, "tau r"]:
        projected_grams = jax.vmap(lambda gram: matmul(basis.T, matmul(gram, basis)))(grams)
        projected_sums = matmul(sums, basis)
        # The full traces, since a task whose arms are orthogonal to the basis has a projected Gram
        # matrix that is only rounding error.
        traces = jnp.trace(grams, axis1=1, axis2=2)
        return jax.vmap(_solve_with_ridge)(projected_grams, projected_sums, traces)

    def update_basis(_: int, basis: Float[Array, "d r"]) -> Float[Array, "d r"]:
        w = fit_weights(basis)
        # The normal equations of B's concatenated columns have the matrix Σ wwᵀ ⊗ G.
        outer_products = (w[:, :, None] * w[:, None]).reshape(tau, -1)
        blocks = matmul(outer_products.T, grams.reshape(tau, -1))
        system = blocks.reshape(r, r, d, d).transpose(0, 2, 1, 3).reshape(r * d, r * d)
        columns = _solve_with_ridge(system, matmul(w.T, sums).ravel(), jnp.trace(system))
        return orthonormalize_columns(columns.reshape(r, d).T)

    # LAPACK rounds differently at scales far from 1, and the alternation would amplify that.
    scaled_sums = sums / jnp.maximum(jnp.abs(sums).max(), jnp.finfo(sums.dtype).tiny)
    initial_basis = top_eigenvectors(matmul(scaled_sums.T, scaled_sums), r)
    basis = lax.fori_loop(0, _ALTERNATION_COUNT, update_basis, initial_basis)
    return basis, fit_weights(basis)


class _FistaCarry(NamedTuple):
    theta: TaskVectors
    extrapolated_theta: TaskVectors
    t: Float[Array, ""]
    """Beck and Teboulle's momentum parameter."""
    rank: Float[Array, ""]


@jit_if_eager()
def solve_trace_norm_least_squares(
    grams: TaskGrams, sums: TaskVectors, penalty: ArrayLike, initial_theta: TaskVectors
) -> tuple[TaskVectors, Float[Array, ""]]:
    """Minimise ½Σ(xᵀθ − y)² + penalty·‖Θ‖∗ by Beck and Teboulle's FISTA. Return Θ and its rank."""
    max_eigenvalue = jnp.linalg.eigvalsh(grams).max()
    step_size = 1 / jnp.maximum(max_eigenvalue, jnp.finfo(sums.dtype).tiny ** 0.5)

    def take_proximal_step(_: int, carry: _FistaCarry) -> _FistaCarry:
        gradient = jax.vmap(matvec)(grams, carry.extrapolated_theta) - sums
        descended_theta = carry.extrapolated_theta - step_size * gradient
        theta, rank = _threshold_singular_values(descended_theta, step_size * penalty)
        next_t = (1 + jnp.sqrt(1 + 4 * carry.t**2)) / 2
        extrapolated_theta = theta + (carry.t - 1) / next_t * (theta - carry.theta)
        return _FistaCarry(theta, extrapolated_theta, next_t, rank)

    initial_carry = _FistaCarry(initial_theta, initial_theta, t=jnp.ones(()), rank=jnp.zeros(()))
    carry = lax.fori_loop(0, _FISTA_STEP_COUNT, take_proximal_step, initial_carry)
    return carry.theta, carry.rank


def _threshold_singular_values(
    rows: TaskVectors, threshold: Array
) -> tuple[TaskVectors, Float[Array, ""]]:
    """Return `rows` with its singular values soft-thresholded, and the resulting rank."""
    if len(rows) < rows.shape[1]:
        columns, rank = _threshold_singular_values(rows.T, threshold)
        return columns.T, rank
    eigenvalues, axes = compute_row_spectrum(rows, threshold**2)
    singular_values = jnp.sqrt(jnp.maximum(eigenvalues, 0))
    factors = jnp.where(
        singular_values > threshold,
        1 - threshold / jnp.where(singular_values > threshold, singular_values, 1),
        0,
    )
    return matmul(rows, matmul(axes * factors, axes.T)), jnp.sum(factors > 0, dtype=rows.dtype)


def _solve_with_ridge(
    system: Float[Array, "n n"], right_side: Float[Array, " n"], trace: Float[Array, ""]
) -> Float[Array, " n"]:
    scale = jnp.maximum(trace, jnp.finfo(system.dtype).tiny ** 0.75)
    regularized_system = system / scale + _RELATIVE_RIDGE * jnp.eye(len(system))
    return jnp.linalg.solve(regularized_system, right_side / scale)
