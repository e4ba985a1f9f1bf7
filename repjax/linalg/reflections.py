"""Householder reflections, which complete a few vectors to a basis."""

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from .._xla.branching import any_over_seeds
from .._xla.eager import jit_if_eager
from .._xla.loops import bounded_while_loop
from .._xla.products import matmul
from .._xla.rows import take_row

Axes = Float[Array, "d d"]


@jit_if_eager()
def complete_axes(columns: Float[Array, "d k"], column_count: ArrayLike) -> Axes:
    """Return Qᵀ for the complete QR factorisation of the first `column_count` columns.

    Q has LAPACK's signs. `column_count` may be traced, and the cost is proportional to it.
    """
    d, k = columns.shape
    indices = jnp.arange(d, dtype="int32")

    def has_next_column(carry: tuple[Array, Axes]) -> Array:
        index, _ = carry
        return any_over_seeds(index < column_count)

    def reflect_column(carry: tuple[Array, Axes]) -> tuple[Array, Axes]:
        index, axes = carry
        coordinates = matmul(axes, take_row(columns, index, axis=1))
        head = take_row(coordinates, index)
        tail = jnp.where(indices > index, coordinates, 0)
        squared_tail_norm = jnp.sum(tail**2)
        diagonal = jnp.where(head < 0, 1, -1) * jnp.sqrt(head**2 + squared_tail_norm)
        is_skipped = (index >= column_count) | (squared_tail_norm == 0)
        # The reflection is I − gain·vvᵀ, where v is 1 at `index`.
        gain = jnp.where(is_skipped, 0, 1 - head / diagonal)
        normal = jnp.where(
            indices == index, 1, tail * jnp.where(is_skipped, 0, 1 / (head - diagonal))
        )
        return index + 1, axes - (gain * normal)[:, None] * matmul(normal, axes)

    initial_carry = jnp.int32(0), jnp.eye(d, dtype=columns.dtype)
    _, axes = bounded_while_loop(has_next_column, reflect_column, initial_carry, k)
    return axes
