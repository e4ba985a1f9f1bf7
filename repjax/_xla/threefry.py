"""PRNG keys that are cheap to derive, and Threefry-2x32 in one kernel for each draw.

JAX hashes at every `split` and `fold_in`, in a loop of small steps that does not vectorise when
each seed draws only a few numbers. Here a derivation only mixes the key, in a few operations that
XLA fuses, and the hash is left to the draw, for which the whole batch is flattened.
JAX's `rbg` keys are unsuitable: they are not independent under `vmap`.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.random import define_prng_impl
from jax.typing import ArrayLike
from jaxtyping import Array, UInt, UInt32

from .primitives import call_without_fusion, define_primitive

WordPair = tuple[Array, Array]
KeyData = UInt32[Array, "*keys 2"]


def hash_threefry(first_word: Array, second_word: Array, counter: Array) -> WordPair:
    """Hash `counter` under the key with the two given words.

    The algorithm is from Salmon, Moraes, Dror and Shaw, "Parallel Random Numbers: As Easy as
    1, 2, 3".
    """
    parity_word = lax.bitwise_xor(lax.bitwise_xor(first_word, second_word), np.uint32(0x1BD11BDA))
    key_schedule = first_word, second_word, parity_word
    high = first_word
    low = lax.add(counter, second_word)
    for block in range(1, 6):
        rotations = (13, 15, 26, 6) if block % 2 else (17, 29, 16, 24)
        for rotation in rotations:
            high = lax.add(high, low)
            low = lax.bitwise_xor(_rotate_left(low, rotation), high)
        high = lax.add(high, key_schedule[block % 3])
        low = lax.add(lax.add(low, key_schedule[(block + 1) % 3]), np.uint32(block))
    return high, low


def _rotate_left(word: Array, bit_count: int) -> Array:
    upper_bits = lax.shift_left(word, np.uint32(bit_count))
    lower_bits = lax.shift_right_logical(word, np.uint32(32 - bit_count))
    return lax.bitwise_or(upper_bits, lower_bits)


@partial(jax.jit, static_argnums=(0, 1))
def _apply_flat_kernel(
    kernel: Callable[..., Array], count: int, key_data: UInt32[Array, "n 2"]
) -> Array:
    with set_xla_metadata(inlineable=None):
        shape = len(key_data), count
        counters = lax.broadcasted_iota("uint32", shape, 1)
        key_words = [
            lax.broadcast_in_dim(lax.index_in_dim(key_data, index, 1, keepdims=False), shape, [0])
            for index in (0, 1)
        ]
        flat_shape = (math.prod(shape),)
        return kernel(*(lax.reshape(operand, flat_shape) for operand in (*key_words, counters)))


def draw_samples(
    key_data: KeyData, *, kernel: Callable[..., Array], count: int, dtype: str
) -> Array:
    """Return `kernel(first_word, second_word, counter)` for each key, with shape [*keys, count]."""
    apply_kernel = partial(_apply_flat_kernel, kernel, count)
    samples = call_without_fusion(apply_kernel, key_data.reshape(-1, 2))
    return samples.reshape(*key_data.shape[:-1], count)


def infer_sample_type(key_data: Any, *, kernel: Any, count: int, dtype: str) -> Any:
    return jax.core.ShapedArray((*key_data.shape[:-1], count), jnp.dtype(dtype))


def _batch_draw(operands: list[Array], axes: list[int], **parameters: Any) -> tuple[Array, int]:
    return _DRAW.bind(jnp.moveaxis(operands[0], axes[0], 0), **parameters), 0


_DRAW = define_primitive(
    "draw", implementation=draw_samples, abstract_eval=infer_sample_type, batching_rule=_batch_draw
)


def _hash_to_word(*hash_inputs: Array) -> UInt32[Array, " n"]:
    return lax.bitwise_xor(*hash_threefry(*hash_inputs))


def _make_key_data(seed: Array) -> KeyData:
    return jnp.stack([jnp.uint32(0), seed.astype("uint32")])


def _fold_in(key: KeyData, data: ArrayLike) -> KeyData:
    """Apply two rounds of a Feistel network, which is a bijection of `key` for any `data`.

    A key's children differ in their first word, so no two of its grandchildren are equal.
    """

    def mix_word(word: Array, factor: int, shift: int) -> Array:
        word = lax.mul(word, np.uint32(factor))
        return lax.bitwise_xor(word, lax.shift_right_logical(word, np.uint32(shift)))

    first_word = lax.index_in_dim(key, 0, keepdims=False)
    second_word = lax.index_in_dim(key, 1, keepdims=False)
    offset = lax.add(lax.convert_element_type(data, "uint32"), np.uint32(0x7F4A7C15))
    second_word = lax.add(second_word, offset)
    first_word = lax.bitwise_xor(first_word, mix_word(second_word, 0x9E3779B1, 16))
    second_word = lax.bitwise_xor(second_word, mix_word(first_word, 0x85EBCA6B, 13))
    columns = [lax.expand_dims(word, [word.ndim]) for word in (first_word, second_word)]
    return lax.concatenate(columns, first_word.ndim)


def _split_key(key: KeyData, shape: tuple[int, ...]) -> KeyData:
    return _fold_in(key, jnp.arange(math.prod(shape), dtype="uint32").reshape(shape))


def _draw_bits(key: KeyData, bit_width: int, shape: tuple[int, ...]) -> UInt[Array, "..."]:
    word_count = math.prod(shape) * max(bit_width // 32, 1)
    words = _DRAW.bind(key, kernel=_hash_to_word, count=word_count, dtype="uint32")
    if bit_width < 64:
        return words.astype(f"uint{bit_width}").reshape(shape)
    high, low = words.astype("uint64").reshape(2, *shape)
    return high << np.uint64(32) | low


_FLAT_THREEFRY = define_prng_impl(
    key_shape=(2,),
    seed=_make_key_data,
    split=_split_key,
    random_bits=_draw_bits,
    fold_in=_fold_in,
    name="repjax_threefry",
    tag="repjax",
)
KEY_DTYPE = jax.random.key_dtype(_FLAT_THREEFRY)
