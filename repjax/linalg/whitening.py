"""Coordinates in which the Gram matrix of some pulls is the identity."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._xla.eager import jit_if_eager
from .._xla.products import matmul
from .._xla.rows import put_row, take_row
from .columns import get_column_scales
from .pivoting import pivot_rows
from .shapes import check_shapes


@jit_if_eager()
def compute_whitener(
    actions: Float[Array, "n d"], counts: Float[Array, " n"] | None = None
) -> Float[Array, "d m"]:
    """Return a matrix T such that ‖yT‖² = yᵀG⁺y for each y in the span of the pulled actions.

    Here G = Σ count·xxᵀ, so σ‖yT‖ is the standard error of yᵀθ̂ from `least_squares`. The norms do
    not depend on the columns' units, and their relative error is about the machine epsilon times
    the square root of G's condition number. Differentiable where the rank does not change.

    Args:
        actions: One action in each row, shape [n, d].
        counts: The number of pulls or the weight of each row, shape [n]. By default, one each.

    Returns:
        T, shape [d, min(n, d)]. Its columns beyond the rank are zero.

    Raises:
        InputError: If an argument has another shape.

    Examples:
        >>> import numpy as np
        >>> from repjax.linalg import compute_whitener
        >>> whitener = compute_whitener(np.eye(2), counts=np.array([4.0, 100.0]))
        >>> np.allclose(np.linalg.norm(whitener, axis=1), [0.5, 0.1])
        True
    """
    check_shapes("compute_whitener", actions=(actions, "n d"), counts=(counts, "n"))
    actions = jnp.asarray(actions, float)
    weights = jnp.ones(len(actions)) if counts is None else jnp.asarray(counts, float)
    actions = jnp.where(weights[:, None] == 0, 0, actions)
    scales = get_column_scales(actions)
    # The rank is fixed first, so that a large weight cannot make rounding error a direction.
    axes = pivot_rows(actions / scales).axes / scales
    images = matmul(axes, actions.T) * jnp.sqrt(jnp.where(weights == 0, 1, weights))
    return _orthonormalize_images(images, axes).T


def _orthonormalize_images(
    images: Float[Array, "m n"], axes: Float[Array, "m d"]
) -> Float[Array, "m d"]:
    """Return `axes` after the row operations that make `images` orthonormal, or leave them zero.

    This is Gram–Schmidt with reorthogonalisation, whose error grows with the condition number,
    where that of a Cholesky factor would grow with its square.
    """
    row_count, n = images.shape
    rows = jnp.concatenate([images, axes], axis=1)

    def add_row(finished_rows: Array, index: Array) -> tuple[Array, None]:
        row = take_row(rows, index)
        for _ in range(2):
            row = row - matmul(matmul(finished_rows[:, :n], row[:n]), finished_rows)
        squared_norm = jnp.sum(row[:n] ** 2)
        row = row * lax.rsqrt(jnp.where(squared_norm == 0, 1, squared_norm))
        return put_row(finished_rows, row, index), None

    finished_rows, _ = lax.scan(add_row, jnp.zeros_like(rows), jnp.arange(row_count, dtype="int32"))
    return finished_rows[:, n:]
