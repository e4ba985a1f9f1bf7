"""The scales of a matrix's columns, for features whose units differ by orders of magnitude."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

_FLOAT64_ROUNDING_LEVEL = 1e-14
"""A column below this fraction of the largest is the rounding error of float64 preprocessing."""


def get_column_scales(rows: Float[Array, "n d"]) -> Float[Array, " d"]:
    """Return each column's largest magnitude. A column of zeros or noise gets the largest scale."""
    scales = jnp.abs(lax.stop_gradient(rows)).max(axis=0)
    max_scale = jnp.maximum(scales.max(), jnp.finfo(scales.dtype).tiny)
    return jnp.where(scales > _FLOAT64_ROUNDING_LEVEL * max_scale, scales, max_scale)


def get_gains(scales: Float[Array, " d"], max_ratio: float = 256) -> Float[Array, " d"]:
    """Return the smallest factors ≥ 1 that bring all `scales` within `max_ratio` of the largest.

    They are exactly 1 for columns of similar scales, whose results they leave unchanged.
    """
    return jnp.maximum(scales.max() / scales / max_ratio, 1)
