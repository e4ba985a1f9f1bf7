"""The design that minimises the largest variance among given directions.

It alternates multiplicative updates of the arms' weights π and of an adversary's distribution μ
over the directions. Let A = Σπₓxxᵀ, v_y = yᵀA⁻¹y and gₓ = Σμ_y(xᵀA⁻¹y)². Then max v bounds the
optimum from above and (μ·v)²/max g from below, so the search ends with a certificate.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._xla.branching import any_over_seeds
from .._xla.eager import jit_if_eager
from .._xla.gradient_guards import DESIGN_DISCONTINUITY, guard_gradient
from .._xla.products import matmul
from .._xla.rows import put_row, take_row
from .columns import get_column_scales
from .roots import compute_inverse_root
from .whitening import compute_whitener

_MAX_RATIO = 1.019
"""Between the two bounds. The margin to 2 % is for rounding."""
_UNIFORM_FRACTION = 1e-3
"""This much of π and of μ is spread evenly, which keeps A invertible and lets weights recover."""
_ACCELERATED_STEPS = 256
"""Momentum halves the steps, to about 20. If it has not converged by now, plain steps follow."""
_MAX_STEPS = 4096
_BLOCK_SIZE = 16
"""Directions are visited in blocks, up to the last that is not zero for some seed."""
_SPAN_TOLERANCE = 1e-3


class _Adversary(NamedTuple):
    """The sums are over the blocks visited so far, and `weights` is not normalised."""

    block_index: Int[Array, ""]
    weights: Float[Array, "blocks size"]
    weight_sum: Float[Array, ""]
    scatter: Float[Array, "m m"]
    """Σμ_y·yyᵀ, in coordinates in which A is the identity."""
    max_variance: Float[Array, ""]


class _SearchCarry(NamedTuple):
    step_count: Int[Array, ""]
    weights: Float[Array, " K"]
    factors: Float[Array, " K"]
    """By which the last step multiplied the weights."""
    direction_weights: Float[Array, "blocks size"]
    direction_weight_sum: Float[Array, ""]
    best_weights: Float[Array, " K"]
    upper_bound: Float[Array, ""]
    lower_bound: Float[Array, ""]


@jit_if_eager()
def search_directional_design(
    arms: Float[Array, "K d"], directions: Float[Array, "n d"]
) -> Float[Array, " K"]:
    """Return the weights, or NaN if a direction is outside the span of `arms`."""
    inputs = arms, directions
    arms, directions = lax.stop_gradient(inputs)
    is_arm = jnp.any(arms != 0, axis=1)
    uniform_weights = is_arm / jnp.maximum(is_arm.sum(dtype=float), 1)
    whitener = compute_whitener(arms)
    whitened_arms = matmul(arms, whitener)
    whitened_directions = matmul(directions, whitener)

    # Squaring the projector onto the span's complement squares its rounding error.
    projector = jnp.eye(arms.shape[1]) - matmul(whitener, matmul(whitened_arms.T, arms))
    residuals = matmul(directions, matmul(projector, projector))
    scales = get_column_scales(arms)
    sizes = jnp.maximum(jnp.abs(directions / scales).max(axis=1, keepdims=True), 1)
    is_in_span = jnp.all(jnp.abs(residuals) / scales <= _SPAN_TOLERANCE * sizes)

    max_entry = jnp.abs(whitened_directions).max()
    weights = _run_search(
        whitened_arms * jnp.sqrt(is_arm.sum(dtype=float)),
        whitened_directions / jnp.where(max_entry == 0, 1, max_entry),
        uniform_weights,
    )
    return guard_gradient(jnp.where(is_in_span, weights, jnp.nan), inputs, DESIGN_DISCONTINUITY)


def _run_search(
    arms: Float[Array, "K m"], directions: Float[Array, "n m"], uniform_weights: Float[Array, " K"]
) -> Float[Array, " K"]:
    """Under `uniform_weights`, A must be the identity, apart from columns of zeros."""
    blocks, direction_count = _pack_into_blocks(directions)
    block_size = blocks.shape[1]
    identity_on_span = jnp.diag(jnp.any(arms != 0, axis=0).astype(float))

    def is_unfinished(carry: _SearchCarry) -> Bool[Array, ""]:
        has_gap = carry.upper_bound > _MAX_RATIO * carry.lower_bound
        return has_gap & (direction_count > 0) & (carry.step_count < _MAX_STEPS)

    def update_adversary(carry: _SearchCarry, root: Float[Array, "m m"]) -> _Adversary:
        def visit_block(adversary: _Adversary) -> _Adversary:
            index = adversary.block_index
            whitened = matmul(take_row(blocks, index), root)
            variances = jnp.sum(whitened**2, axis=1)
            weights = take_row(adversary.weights, index) / carry.direction_weight_sum
            weights = jnp.maximum(weights, _UNIFORM_FRACTION / direction_count) * variances
            return _Adversary(
                block_index=index + 1,
                weights=put_row(adversary.weights, weights, index),
                weight_sum=adversary.weight_sum + weights.sum(),
                scatter=adversary.scatter + matmul(whitened.T * weights, whitened),
                max_variance=jnp.maximum(adversary.max_variance, variances.max()),
            )

        zero = jnp.zeros(())
        initial = _Adversary(jnp.int32(0), carry.direction_weights, zero, 0 * root, zero)
        if len(blocks) == 1:
            return visit_block(initial)
        pending_count = jnp.where(is_unfinished(carry), direction_count, 0)
        return lax.while_loop(
            lambda x: any_over_seeds(x.block_index * block_size < pending_count),
            visit_block,
            initial,
        )

    def take_step(carry: _SearchCarry) -> _SearchCarry:
        root = compute_inverse_root(matmul(arms.T * carry.weights, arms) - identity_on_span)
        adversary = update_adversary(carry, root)
        scatter = adversary.scatter / adversary.weight_sum
        mean_variance = jnp.trace(scatter)
        whitened = matmul(arms, root)
        gains = jnp.sum(matmul(whitened, scatter) * whitened, axis=1) / mean_variance
        plain_factors = jnp.sqrt(jnp.maximum(gains, 1e-12))
        accelerated_factors = plain_factors * jnp.sqrt(plain_factors * carry.factors)
        is_accelerated = carry.step_count < _ACCELERATED_STEPS
        factors = jnp.where(is_accelerated, accelerated_factors, plain_factors)
        weights = carry.weights * factors
        weights = jnp.maximum(weights / weights.sum(), _UNIFORM_FRACTION * uniform_weights)
        is_best = adversary.max_variance < carry.upper_bound
        return _SearchCarry(
            step_count=carry.step_count + 1,
            weights=weights / weights.sum(),
            factors=factors,
            direction_weights=adversary.weights,
            direction_weight_sum=adversary.weight_sum,
            best_weights=jnp.where(is_best, carry.weights, carry.best_weights),
            upper_bound=jnp.minimum(carry.upper_bound, adversary.max_variance),
            lower_bound=jnp.maximum(carry.lower_bound, mean_variance / gains.max()),
        )

    initial = _SearchCarry(
        step_count=jnp.int32(0),
        weights=uniform_weights,
        factors=jnp.ones(len(arms)),
        direction_weights=jnp.ones(blocks.shape[:2]),
        direction_weight_sum=direction_count.astype(float),
        best_weights=uniform_weights,
        upper_bound=jnp.full((), jnp.inf, float),
        lower_bound=jnp.zeros(()),
    )
    return lax.while_loop(is_unfinished, take_step, initial).best_weights


def _pack_into_blocks(
    directions: Float[Array, "n m"],
) -> tuple[Float[Array, "blocks size m"], Int[Array, ""]]:
    """Return the directions with those that are not zero first, and the number of those."""
    row_count, width = directions.shape
    is_nonzero = jnp.any(directions != 0, axis=1)
    if row_count > _BLOCK_SIZE:
        directions = directions[jnp.argsort(~is_nonzero, stable=True)]
        directions = jnp.pad(directions, ((0, -row_count % _BLOCK_SIZE), (0, 0)))
    blocks = directions.reshape(-1, min(row_count, _BLOCK_SIZE), width)
    return blocks, is_nonzero.sum(dtype="int32")
