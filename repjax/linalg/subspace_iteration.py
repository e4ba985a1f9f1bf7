"""Leading eigenvectors from a nearby guess, with a certificate that they are the leading ones."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._xla.branching import mean_over_seeds
from .._xla.eager import jit_if_eager
from .._xla.loops import bounded_fori_loop
from .._xla.products import matmul
from .._xla.rows import take_row

_MAX_UNCONVERGED_FRACTION = 1 / 32
"""The iteration stops when at most this fraction of the seeds has to fall back on `eigh`."""


class _IterationCarry(NamedTuple):
    power_count: Int[Array, ""]
    rows: Float[Array, "r d"]
    images: Float[Array, "r d"]
    """`rows` times the normalised Gram matrix."""
    projected_gram: Float[Array, "r r"]
    has_converged: Bool[Array, ""]


@jit_if_eager()
def iterate_subspace(
    gram: Float[Array, "d d"], guess: Float[Array, "d r"]
) -> tuple[Float[Array, "d r"], Bool[Array, ""]]:
    """Run subspace iteration, then Rayleigh–Ritz. A `guess` of zeros means no guess.

    Returns:
        The vectors, and whether they are certified: they are eigenvectors to within rounding, as
        those of `eigh` are, and every other eigenvalue is smaller than theirs. Uncertified vectors
        must not be used.
    """
    float_info = jnp.finfo(gram.dtype)
    scale = lax.rsqrt(jnp.sum(gram**2))

    def multiply_by_gram(rows: Float[Array, "r d"]) -> Float[Array, "r d"]:
        return matmul(rows, gram) * scale

    def apply_two_powers(carry: _IterationCarry) -> _IterationCarry:
        # Orthonormalisation dominates the cost, so it runs once for two multiplications.
        rows = orthonormalize_rows(multiply_by_gram(carry.images))
        images = multiply_by_gram(rows)
        projected_gram = matmul(images, rows.T)
        squared_residual = jnp.sum((images - matmul(projected_gram, rows)) ** 2)
        power_count = carry.power_count + 2
        has_converged = squared_residual <= (8 * float_info.eps) ** 2
        return _IterationCarry(power_count, rows, images, projected_gram, has_converged)

    def should_continue(carry: _IterationCarry) -> Bool[Array, ""]:
        is_below_limit = carry.power_count < float_info.nmant
        unconverged_fraction = mean_over_seeds(jnp.float32(~carry.has_converged))
        return is_below_limit & (unconverged_fraction > _MAX_UNCONVERGED_FRACTION)

    r = guess.shape[1]
    initial_rows = jnp.where(jnp.any(guess != 0), guess.T, jnp.eye(r, len(gram), dtype=gram.dtype))
    initial_carry = _IterationCarry(
        power_count=jnp.int32(0),
        rows=initial_rows,
        images=initial_rows,
        projected_gram=jnp.zeros((r, r), initial_rows.dtype),
        has_converged=jnp.array(False),
    )
    carry = lax.while_loop(should_continue, apply_two_powers, initial_carry)
    eigenvalues, rotation = jnp.linalg.eigh(carry.projected_gram)
    # The other eigenvalues' squares sum to this, so none is larger than its square root.
    remaining_squares = 1 + 64 * float_info.eps - jnp.sum(eigenvalues**2)
    is_leading = (eigenvalues[0] > 0) & (remaining_squares < 0.9 * eigenvalues[0] ** 2)
    return matmul(carry.rows.T, rotation[:, ::-1]), carry.has_converged & is_leading


@jit_if_eager()
def orthonormalize_rows(rows: Float[Array, "r d"]) -> Float[Array, "r d"]:
    """Run modified Gram–Schmidt, which unlike LAPACK's QR vectorises. Zero rows stay zero."""

    def eliminate_row(i: Array, rows: Float[Array, "r d"]) -> Float[Array, "r d"]:
        row = take_row(rows, i)
        indices = lax.broadcasted_iota("int32", (len(rows), 1), 0)
        products = jnp.sum(rows * row, axis=1, keepdims=True)
        squared_norm = jnp.maximum(take_row(products, i), jnp.finfo(rows.dtype).tiny)
        weights = jnp.where(
            indices > i, -products, jnp.where(indices == i, jnp.sqrt(squared_norm), 0)
        )
        return jnp.where(indices == i, 0, rows) + weights / squared_norm * row

    return bounded_fori_loop(len(rows), eliminate_row, rows, max_steps=len(rows))
