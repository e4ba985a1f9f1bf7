"""Row spaces and least squares, by Gram–Schmidt with pivoting.

Unlike an SVD this vectorises over seeds.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import cho_solve
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from .._xla.branching import when
from .._xla.eager import jit_if_eager
from .._xla.loops import bounded_fori_loop
from .._xla.products import matmul
from .columns import get_column_scales, get_gains
from .shapes import check_shapes
from .subspaces import orthonormalize_columns
from .vectors import get_machine_epsilon, matvec


class PivotedFactorization(NamedTuple):
    """rows = `coordinates` @ `axes`. Beyond the rank of the rows, both are padded with zeros."""

    coordinates: Float[Array, "n m"]
    axes: Float[Array, "m d"]
    """Orthonormal rows."""
    pivot_indices: Int[Array, " m"]
    """The index of the pivot row of each axis."""


@jit_if_eager()
def pivot_rows(
    rows: Float[Array, "n d"],
    weights: ArrayLike = 1.0,
    forced_pivots: Int[Array, " m"] | None = None,
) -> PivotedFactorization:
    """Factorise `rows`, pivoting at each step on the largest weighted squared residual.

    `forced_pivots` gives the pivot's index for each step, or −1 for no constraint. Rounding error
    is measured against the longest row, so columns of different scales need `get_gains` first.
    """
    n, d = rows.shape
    scale = lax.stop_gradient(jnp.maximum(jnp.abs(rows).max(), jnp.finfo(rows.dtype).tiny))
    max_squared_norm = jnp.sum((rows / scale) ** 2, axis=1).max()
    tolerance = d * (4 * get_machine_epsilon()) ** 2 * max_squared_norm

    def eliminate_pivot(
        residuals: Float[Array, "n d"], forced_index: Int[Array, ""]
    ) -> tuple[Array, PivotedFactorization]:
        squared_norms = jnp.sum(residuals**2, axis=1)
        residuals = jnp.where(squared_norms[:, None] <= tolerance, 0, residuals)
        squared_norms = squared_norms * (squared_norms > tolerance)
        # Take the first near-maximal row, so that rounding does not choose among unit arms.
        is_near_maximal = weights * squared_norms >= 0.999 * jnp.max(weights * squared_norms)
        best_index = jnp.argmax(is_near_maximal).astype("int32")
        index = jnp.where(forced_index < 0, best_index, forced_index)
        pivot_row = residuals[index]
        axis = pivot_row * lax.rsqrt(jnp.where(squared_norms[index] == 0, 1, squared_norms[index]))
        coordinates = matvec(residuals, axis)
        residuals = residuals - jnp.outer(coordinates, axis)
        # Reorthogonalise, since one pass leaves rounding error as large as a short residual.
        corrections = matvec(residuals, axis)
        residuals = residuals - jnp.outer(corrections, axis)
        return residuals, PivotedFactorization(coordinates + corrections, axis, index)

    forced_indices = (
        jnp.full(min(n, d), -1, "int32") if forced_pivots is None else forced_pivots.astype("int32")
    )
    _, steps = lax.scan(eliminate_pivot, rows / scale, forced_indices)
    coordinates, axes, pivot_indices = steps
    return PivotedFactorization(scale * coordinates.T, axes, pivot_indices)


def find_span(rows: Float[Array, "n d"]) -> Float[Array, "m d"]:
    """Return orthonormal rows that span `rows`, padded with zeros, for any column scales."""
    gains = get_gains(get_column_scales(rows))
    axes = pivot_rows(rows * gains).axes
    return when(gains.max() > 1, lambda axes: orthonormalize_columns((axes / gains).T).T, axes)


class Projection(NamedTuple):
    """The coordinates of some rows along orthonormal `axes`."""

    coordinates: Float[Array, "n m"]
    axes: Float[Array, "m d"]
    gains: Float[Array, " m"]
    """Factors for the coordinates, as from `get_gains`. They do not amplify rounding error."""


def project_rows(rows: Float[Array, "n d"], axes: Float[Array, "m d"]) -> Projection:
    """Project `rows` onto the span of `axes`, which are orthonormal or zero.

    A large column that entered every coordinate would round the small columns away. So if the
    columns' scales differ, the axes are rotated within their span until it enters the first alone.
    """
    scales = get_column_scales(rows)

    def rotate_axes(axes: Float[Array, "m d"]) -> Float[Array, "m d"]:
        weights = (scales / scales.max()) ** 2
        unforced_pivots = jnp.full(len(axes), -1)
        rotation = pivot_rows(lax.stop_gradient(axes).T, weights, unforced_pivots).axes
        return matmul(rotation, axes)

    axes = when(get_gains(scales).max() > 1, rotate_axes, axes)
    projected_scales = jnp.maximum(matvec(jnp.abs(lax.stop_gradient(axes)), scales), scales.min())
    return Projection(matmul(rows, axes.T), axes, get_gains(projected_scales))


def least_squares(
    actions: Float[Array, "n d"],
    rewards: Float[Array, " n"],
    counts: Float[Array, " n"] | None = None,
) -> Float[Array, " d"]:
    """Return the minimum-norm least-squares estimate of θ.

    The fit does not depend on the columns' units. In a direction that only columns below about
    10⁻⁶ of the largest determine (10⁻¹⁵ in float64), the norm may not be minimal.
    Differentiable where the rank of `actions` does not change.

    Args:
        actions: One action in each row, shape [n, d].
        rewards: The reward of each row, shape [n]. With `counts`, the sum of the row's rewards.
        counts: The number of pulls of each row, shape [n]. By default, one pull each.

    Returns:
        The estimate, shape [d].

    Raises:
        InputError: If an argument has another shape.

    Examples:
        >>> import numpy as np
        >>> from repjax.linalg import least_squares
        >>> theta = least_squares(np.eye(2), np.array([3.0, 8.0]), counts=np.array([1.0, 4.0]))
        >>> np.allclose(theta, [3, 2])
        True
    """
    check_shapes(
        "least_squares", actions=(actions, "n d"), rewards=(rewards, "n"), counts=(counts, "n")
    )
    actions = jnp.asarray(actions, jnp.result_type(actions, float))
    rewards = jnp.asarray(rewards, jnp.result_type(rewards, float))
    pulled_actions = actions
    if counts is not None:
        pulled_actions = jnp.where(jnp.asarray(counts)[:, None] == 0, 0, actions)
    gains = get_gains(get_column_scales(pulled_actions))
    return solve_with_gains(actions, rewards, counts, gains)


@jit_if_eager()
def solve_with_gains(
    actions: Float[Array, "n d"],
    rewards: Float[Array, " n"],
    counts: Float[Array, " n"] | None,
    gains: Float[Array, " d"],
) -> Float[Array, " d"]:
    """Compute `least_squares`. Unless all `gains` are 1, a scaled pass then fits the residuals."""
    pulls = 1.0 if counts is None else jnp.asarray(counts, rewards.dtype)

    def fit_residuals(pass_index: Array, theta: Float[Array, " d"]) -> Float[Array, " d"]:
        factors = jnp.where(pass_index == 0, 1, gains)
        residuals = rewards - jnp.where(pulls == 0, 0, pulls * matvec(actions, theta))
        return theta + factors * solve_least_squares(actions * factors, residuals, counts)

    pass_count = 1 + (gains.max() > 1).astype("int32")
    zeros = jnp.zeros(actions.shape[1], jnp.result_type(actions, rewards))
    return bounded_fori_loop(pass_count, fit_residuals, zeros, max_steps=2)


@jit_if_eager()
def solve_least_squares(
    actions: Float[Array, "n d"], rewards: Float[Array, " n"], counts: Float[Array, " n"] | None
) -> Float[Array, " d"]:
    """Compute `least_squares` for columns of similar scales."""
    weights = jnp.ones_like(rewards) if counts is None else jnp.asarray(counts, rewards.dtype)
    coordinates, axes, _ = pivot_rows(jnp.where(weights[:, None] == 0, 0, actions))
    factors = [axes]
    # The rank is now fixed, so a large weight cannot make rounding error count as a direction.
    if counts is not None:
        coordinates, rotation, _ = pivot_rows(coordinates, weights)
        factors.append(rotation)
    # After pivoting, normal equations with equilibrated columns lose almost no accuracy (Peters and
    # Wilkinson, "The least squares problem and pseudo-inverses").
    sqrt_weights = jnp.sqrt(jnp.where(weights == 0, 1, weights))
    column_scales = lax.stop_gradient(jnp.abs(coordinates * sqrt_weights[:, None]).max(axis=0))
    is_zero_column = column_scales == 0
    column_scales = jnp.where(column_scales == 0, 1, column_scales)
    design = coordinates * sqrt_weights[:, None] / column_scales
    normal_matrix = matmul(design.T, design) + jnp.diag(is_zero_column.astype(design.dtype))
    cholesky_factor = jnp.linalg.cholesky(normal_matrix)
    right_side = matvec(design.T, rewards / sqrt_weights)
    solution = cho_solve((cholesky_factor, True), right_side) / column_scales
    for factor in reversed(factors):
        solution = _combine_axes(factor, solution)
    return solution


@jit_if_eager()
def _combine_axes(axes: Float[Array, "m d"], coordinates: Float[Array, " m"]) -> Float[Array, " d"]:
    """Return axesᵀ·coordinates, corrected for the axes' loss of orthogonality.

    Uncorrected, the rounding error of θ's large entries would reach its small ones, which multiply
    the large columns. Iterating from the last axis to the first is Björck's back substitution.
    """

    def add_axis(total: Float[Array, " d"], row: tuple[Array, Array]) -> tuple[Array, None]:
        axis, coordinate = row
        return total + axis * (coordinate - jnp.sum(axis * total)), None

    zeros = jnp.zeros(axes.shape[1], coordinates.dtype)
    total, _ = lax.scan(add_axis, zeros, (axes, coordinates), reverse=True)
    return total
