"""What a JAX user would write for one algorithm: a `scan` for one seed, to go under `vmap`.

Like the other baselines they draw reward sums, and keep no diagnostics.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from repjax.envs import Subspace


def draw_unit_vector(key: Array, size: int) -> Array:
    vector = jax.random.normal(key, (size,))
    return vector / jnp.linalg.norm(vector)


def explore_then_commit(key: Array, means: Array, env: Subspace) -> tuple[Array, Array]:
    """Return the regret and estimate of a unit task, given the mean rewards of orthonormal arms."""
    arm_count = means.size
    length = math.ceil(arm_count * math.sqrt(env.N))
    counts = length // arm_count + (np.arange(arm_count) < length % arm_count)
    estimate = means + jax.random.normal(key, means.shape) * (env.noise / np.sqrt(counts))
    cosine = estimate @ means / jnp.linalg.norm(estimate)
    return length - means @ counts + (env.N - length) * (1 - cosine), estimate


def run_seqrepl(env: Subspace, key: Array) -> Array:
    """Return one seed's regret. All seeds share the schedule, so each `cond` is a real branch."""
    d = env.d
    r = env.r
    block_length = 2 * env.r
    schedule: list[bool] = []
    for cycle in range(1, math.isqrt(2 * env.tau) + 2):
        schedule += [True] * block_length + [False] * (cycle * block_length)
    is_exploring = np.array(schedule[: env.tau])
    needs_refit = ~is_exploring & np.roll(is_exploring, 1)
    basis_key, tasks_key = jax.random.split(key)
    basis = jnp.linalg.qr(jax.random.normal(basis_key, (d, r)))[0].T

    def compute_overlap(gram: Array) -> Array:
        vectors = jnp.linalg.eigh(gram)[1][:, -r:]
        return basis @ (vectors * jnp.where(vectors.max(0) < -vectors.min(0), -1, 1))

    def play_task(carry: tuple[Array, ...], inputs: tuple[Array, ...]) -> tuple:
        gram, overlap, total_regret = carry
        task_key, should_explore, should_refit = inputs
        alpha_key, noise_key = jax.random.split(task_key)
        alpha = draw_unit_vector(alpha_key, r)
        overlap = lax.cond(should_refit, compute_overlap, lambda _: overlap, gram)

        def play_re() -> tuple[Array, Array]:
            regret, estimate = explore_then_commit(noise_key, alpha @ basis, env)
            return regret, gram + jnp.outer(estimate, estimate)

        def play_rt() -> tuple[Array, Array]:
            return explore_then_commit(noise_key, alpha @ overlap, env)[0], gram

        regret, gram = lax.cond(should_explore, play_re, play_rt)
        return (gram, overlap, total_regret + regret), None

    initial_carry = jnp.zeros((d, d)), jnp.zeros((r, r)), jnp.zeros(())
    inputs = jax.random.split(tasks_key, env.tau), is_exploring, needs_refit
    (_, _, total_regret), _ = lax.scan(play_task, initial_carry, inputs)
    return total_regret


def run_lints(env: Subspace, key: Array) -> Array:
    """Return one seed's regret on the ball, with Potter's update of a root of V⁻¹."""
    theta_key, rounds_key = jax.random.split(key)
    theta = draw_unit_vector(theta_key, env.d)

    def play_round(carry: tuple[Array, ...], round_index: Array) -> tuple:
        mean, root, total_regret = carry
        normals = jax.random.normal(jax.random.fold_in(rounds_key, round_index), (env.d + 1,))
        action = mean + env.noise * (root @ normals[1:])
        action /= jnp.linalg.norm(action)
        mean_reward = action @ theta
        residual = mean_reward + env.noise * normals[0] - action @ mean
        projection = action @ root
        variance = 1 + projection @ projection
        gain = root @ projection
        mean += gain * (residual / variance)
        root -= jnp.outer(gain / (variance + jnp.sqrt(variance)), projection)
        return (mean, root, total_regret + 1 - mean_reward), None

    initial_carry = jnp.zeros(env.d), jnp.eye(env.d), jnp.zeros(())
    (_, _, total_regret), _ = lax.scan(play_round, initial_carry, jnp.arange(int(env.N)))
    return total_regret
