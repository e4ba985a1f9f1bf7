"""Normal variates, two from each hash, which in float32 reach 6.7 standard deviations.

XLA would recompute the inverse error function of `jax.random.normal` in each consumer.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jaxtyping import Array, Complex, Float, PRNGKeyArray, UInt32

from .primitives import call_as_kernel, call_without_fusion, define_primitive
from .threefry import KEY_DTYPE, KeyData, draw_samples, hash_threefry, infer_sample_type


def sample_normal(key: PRNGKeyArray, shape: tuple[int, ...]) -> Float[Array, "..."]:
    """Sample standard normal variates. For one of JAX's own keys it is `jax.random.normal`."""
    if key.dtype != KEY_DTYPE or jax.dtypes.canonicalize_dtype(float) != np.float32 or 0 in shape:
        return jax.random.normal(key, shape)
    return NORMAL.bind(jax.random.key_data(key), count=math.prod(shape)).reshape(shape)


def _compute_normal_pairs(*hash_inputs: Array) -> Complex[Array, " n"]:
    """Apply the Box-Muller transform. A pair is complex, since a CPU kernel has one result."""
    high, low = hash_threefry(*hash_inputs)
    uniform = _scale_to_float(lax.shift_right_logical(high, np.uint32(1)), 2.0**-31)
    uniform = lax.min(uniform, np.float32(1 - 2**-24))
    radius = lax.sqrt(lax.mul(lax.log(uniform), np.float32(-2)))
    angle = _scale_to_float(low, math.pi / 2**32)
    angle_squared = lax.mul(angle, angle)
    # The bit that the radius does not use sets the cosine's sign, and so the half of the circle.
    cosine_bits = lax.bitcast_convert_type(_sum_taylor_series(angle_squared, 12), "uint32")
    sign_bit = lax.shift_left(high, np.uint32(31))
    cosine = lax.bitcast_convert_type(lax.bitwise_xor(cosine_bits, sign_bit), "float32")
    sine = lax.mul(angle, _sum_taylor_series(angle_squared, 11))
    return lax.complex(lax.mul(radius, cosine), lax.mul(radius, sine))


def _scale_to_float(word: Array, scale: float) -> Array:
    """Return (`word` + 0.5) * `scale`, with `word` read as a signed integer."""
    signed_word = lax.bitcast_convert_type(word, "int32")
    midpoint = lax.add(lax.convert_element_type(signed_word, "float32"), np.float32(0.5))
    return lax.mul(midpoint, np.float32(scale))


def _sum_taylor_series(angle_squared: Array, degree: int) -> Array:
    """Approximate cos(x) for an even `degree`, or sin(x) / x for an odd one, for |x| <= π/2."""

    def compute_coefficient(power: int) -> np.float32:
        return np.float32((-1) ** (power // 2) / math.factorial(power))

    total: Any = compute_coefficient(degree)
    for power in range(degree - 2, -1, -2):
        total = lax.add(lax.mul(total, angle_squared), compute_coefficient(power))
    return total


def _draw_normals(key_data: KeyData, *, count: int) -> Float[Array, "*keys count"]:
    pair_count = -(-count // 2)
    pairs = draw_samples(
        key_data, kernel=_compute_normal_pairs, count=pair_count, dtype="complex64"
    )
    if count == 1:
        return lax.real(pairs)
    return call_without_fusion(partial(_unpack_pairs, count), pairs)


@partial(jax.jit, static_argnums=0)
def _unpack_pairs(count: int, pairs: Complex[Array, "*keys n"]) -> Float[Array, "*keys count"]:
    with set_xla_metadata(inlineable=None):
        imaginary_parts = lax.slice_in_dim(lax.imag(pairs), 0, count // 2, axis=-1)
        return lax.concatenate([lax.real(pairs), imaginary_parts], pairs.ndim - 1)


def draw_transposed_normals(
    key_data: UInt32[Array, "2 *keys"], count: int
) -> Float[Array, "count *keys"]:
    """Compute `NORMAL` with the axes of its operand and of its result reversed."""

    def draw_pairs(key_data: Array) -> Array:
        shape = -(-count // 2), *key_data.shape[1:]
        key_words = [jnp.broadcast_to(word, shape) for word in key_data]
        counters = lax.broadcasted_iota("uint32", shape, 0)
        return _compute_normal_pairs(*key_words, counters)

    def unpack_pairs(pairs: Array) -> Array:
        return jnp.concatenate([pairs.real, pairs.imag[: count // 2]])

    return call_as_kernel(unpack_pairs, call_as_kernel(draw_pairs, key_data))


def _batch_normals(operands: list[Array], axes: list[int], *, count: int) -> tuple[Array, int]:
    return NORMAL.bind(jnp.moveaxis(operands[0], axes[0], 0), count=count), 0


NORMAL: Any = define_primitive(
    "normal",
    implementation=_draw_normals,
    abstract_eval=partial(infer_sample_type, kernel=None, dtype="float32"),
    batching_rule=_batch_normals,
)
