"""Reward noise of mean 0 and variance 1: one draw, or the exact sum of many in constant time."""

import math
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from .._xla.normal import sample_normal

NoiseKind = Literal["gaussian", "rademacher", "uniform"]

SUMMABLE_KINDS = ("gaussian", "rademacher")

_MAX_BITWISE_COUNT = 64
"""Up to this many signs are drawn one by one, as bits."""


def sample_noise(kind: NoiseKind, key: PRNGKeyArray) -> Float[Array, ""]:
    if kind == "gaussian":
        return sample_normal(key, ())
    if kind == "rademacher":
        return jax.random.rademacher(key, dtype=float)
    return jax.random.uniform(key, minval=-math.sqrt(3), maxval=math.sqrt(3))


def sample_noise_sums(
    kind: NoiseKind, key: PRNGKeyArray, counts: Float[Array, " k"]
) -> Float[Array, " k"]:
    """Draw, for each count, the sum of that many noises. `kind` is one of SUMMABLE_KINDS."""
    if kind == "gaussian":
        return jnp.sqrt(counts) * sample_normal(key, counts.shape)
    small_key, large_key = jax.random.split(key)
    is_large = jnp.isfinite(counts) & (counts > _MAX_BITWISE_COUNT)
    sums = _sample_large_sign_sums(large_key, jnp.where(is_large, counts, _MAX_BITWISE_COUNT))
    return jnp.where(is_large, sums, _sample_small_sign_sums(small_key, counts))


def _sample_small_sign_sums(key: PRNGKeyArray, n: Float[Array, " k"]) -> Float[Array, " k"]:
    bit_counts = jnp.clip(jnp.stack([n, n - 32]), 0, 32).astype("uint32")
    bits = jax.random.bits(key, bit_counts.shape, "uint32") >> (32 - bit_counts)
    return 2 * lax.population_count(bits).sum(axis=0).astype(n.dtype) - n


def _sample_large_sign_sums(key: PRNGKeyArray, n: Float[Array, " k"]) -> Float[Array, " k"]:
    """Hörmann's transformed rejection ("The generation of binomial random variates") at p = ½.

    It works on the centred sum throughout. `jax.random.binomial` does not, and in float32 its
    variance is 0.5 % too large at n = 10⁷ and 39 % at 10⁹.
    """
    std = jnp.sqrt(n) / 2
    parity = n % 2
    b = 1.15 + 2.53 * std
    a = -0.0823 + 0.0248 * b
    alpha = (2.83 + 5.1 / b) * std

    def compute_log_mass(total: Array) -> Array:
        x = total / n
        log_complement = jnp.log1p(-x * x)
        heads_and_tails = jnp.stack([n + total, n - total]) / 2
        stirling = 1 / (12 * heads_and_tails) - 1 / (360 * heads_and_tails**3)
        return -(n + 1) / 2 * log_complement - total * jnp.arctanh(x) - stirling.sum(axis=0)

    def propose_sums(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        attempt, sums = carry
        u, v = jax.random.uniform(jax.random.fold_in(key, attempt), (2, *n.shape))
        edge = 0.5 - jnp.abs(u - 0.5)
        total = 2 * jnp.floor((2 * a / edge + b) * (u - 0.5) + (1 + parity) / 2) - parity
        is_accepted = jnp.log(v * alpha / (a / edge**2 + b)) <= compute_log_mass(
            total
        ) - compute_log_mass(parity)
        return attempt + 1, jnp.where(
            jnp.isnan(sums) & is_accepted & (jnp.abs(total) < n), total, sums
        )

    initial = jnp.int32(0), jnp.full_like(n, jnp.nan)
    return lax.while_loop(lambda carry: jnp.isnan(carry[1]).any(), propose_sums, initial)[1]
