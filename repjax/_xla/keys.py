"""Random keys, derived from (seed, replicate, stream, task, round) and from nothing else."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, PRNGKeyArray, UInt32

from ..errors import InputError
from .primitives import call_without_fusion
from .threefry import KEY_DTYPE, hash_threefry

STREAM_VERSION = 4
"""Incremented when a seed's results change by more than rounding, which stored values detect."""


class KeyStreams(NamedTuple):
    """A replicate's independent keys. Reordering them changes every result; appending does not.

    All but `env_init` and `policy_init` are folded with the absolute index of a task or a context.
    """

    env_init: PRNGKeyArray
    context: PRNGKeyArray
    task: PRNGKeyArray
    noise: PRNGKeyArray
    policy_init: PRNGKeyArray
    policy_tell: PRNGKeyArray
    policy_task: PRNGKeyArray
    policy_round: PRNGKeyArray
    policy_end: PRNGKeyArray

    @classmethod
    def from_key(cls, key: PRNGKeyArray) -> "KeyStreams":
        if not isinstance(key, jax.Array) or jax.random.key_data(key).shape != (2,):
            raise InputError("key must be one Threefry key, such as jax.random.key(0).")
        # The keys of neighbouring seeds share their first word, and so would share children.
        root_key = jax.random.fold_in(wrap_key_data(jax.random.key_data(key)), 0)
        return cls(*(jax.random.fold_in(root_key, index) for index in range(len(cls._fields))))


def make_replicate_key(seed: ArrayLike, replicate: ArrayLike) -> PRNGKeyArray:
    """Return a key with the data of `jax.random.fold_in(jax.random.key(seed), replicate)`."""
    seed = jnp.asarray(seed, "uint32")
    replicate = jnp.asarray(replicate, "uint32")
    return wrap_key_data(call_without_fusion(_derive_replicate_key_data, seed, replicate))


@jax.jit
def _derive_replicate_key_data(seed: Array, replicate: Array) -> UInt32[Array, " 2"]:
    hash_inputs = [jnp.full(2, word, "uint32") for word in (0, seed, replicate)]
    is_first_word = lax.iota("int32", 2) == 0
    high, low = hash_threefry(*hash_inputs)
    return lax.select(is_first_word, high, low)


def wrap_key_data(key_data: UInt32[Array, " 2"]) -> PRNGKeyArray:
    return jax.random.wrap_key_data(key_data, dtype=KEY_DTYPE)
