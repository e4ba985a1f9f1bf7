"""Matrix products at full precision, in the form that suits the device."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

_MAX_SUM_DIMENSION = 16
"""On a GPU, a batch of products with a dimension up to this is faster as a sum, which fuses."""
_MAX_LOOP_DIMENSION = 64
"""Up to this dimension, a CPU usually has the seeds last, and vectorises a product over them."""


def get_local_devices() -> list[Any]:
    """Return the devices to run on, which `jax.default_device` may restrict."""
    default_device = jax.config.jax_default_device
    if default_device is None or isinstance(default_device, str):
        return jax.local_devices(backend=default_device)
    return [default_device]


def is_on_cpu() -> bool:
    return get_local_devices()[0].platform == "cpu"


def matmul(left: Float[Array, "m n"], right: Float[Array, "n k"]) -> Float[Array, "m k"]:
    dimensions = (*jnp.shape(left), *jnp.shape(right))
    if len(dimensions) == 3 and min(dimensions) > _MAX_LOOP_DIMENSION:
        return _multiply_large_vector(left, right)
    if len(dimensions) != 4 or min(dimensions) > _MAX_SUM_DIMENSION:
        return _multiply_with_dot(left, right)
    return _multiply_for_platform(left, right)


@jax.jit
def _multiply_for_platform(
    left: Float[Array, "m n"], right: Float[Array, "n k"]
) -> Float[Array, "m k"]:
    """Select the implementation during lowering, so that every device has the same trace."""
    return jax.lax.platform_dependent(
        left, right, cpu=_multiply_with_dot, default=_multiply_with_sum
    )


@jax.jit
def _multiply_large_vector(left: Array, right: Array) -> Float[Array, " n"]:
    return jax.lax.platform_dependent(
        left, right, cpu=_multiply_with_two_rows, default=_multiply_with_dot
    )


def _multiply_with_two_rows(left: Array, right: Array) -> Float[Array, " n"]:
    """XLA runs a batch of matrix-vector products as scalar loops, and two rows in its library.

    That is five times as fast. The barrier keeps XLA from removing the second row.
    """
    if left.ndim == 1:
        products = jnp.matmul(jnp.stack([left, left]), right, precision="highest")
    else:
        products = jnp.inner(jnp.stack([right, right]), left, precision="highest")
    return jax.lax.optimization_barrier(products)[0]


def _multiply_with_dot(
    left: Float[Array, "m n"], right: Float[Array, "n k"]
) -> Float[Array, "m k"]:
    return jnp.matmul(left, right, precision="highest")


def _multiply_with_sum(
    left: Float[Array, "m n"], right: Float[Array, "n k"]
) -> Float[Array, "m k"]:
    return jnp.sum(left[:, :, None] * right, axis=1)
