"""RAGE as an expert would write it in Numba, with the design steps of `optimal_design`.

It visits only the active pairs, through the Gram matrix of the whitened arms, and solves a design
again only after an elimination. The arms must have full rank.
"""

import math
from collections.abc import Callable
from functools import cache

import numpy as np
from numba_baselines import draw_unit_vector, f32, inline, kernel
from numpy.random import Generator
from numpy_baselines import Floats

from repjax.envs import Arms, Dataset

DELTA = 0.05


@cache
def build_kernel(d: int, K: int) -> Callable[..., np.ndarray]:
    """Return a kernel in which d and K are constants. Arms are columns, so that loops vectorise."""

    @inline
    def whiten_arms(arms: Floats, weights: Floats, whitened: Floats) -> None:
        """Orthonormalise the rows of `arms` [d, K] in the inner product of `weights`."""
        for i in range(d):
            for k in range(K):
                whitened[i, k] = arms[i, k]
            for j in range(i):
                overlap = f32(0)
                for k in range(K):
                    overlap += weights[k] * whitened[i, k] * whitened[j, k]
                for k in range(K):
                    whitened[i, k] -= overlap * whitened[j, k]
            squared_norm = f32(0)
            for k in range(K):
                squared_norm += weights[k] * whitened[i, k] ** 2
            scale = f32(1) / np.sqrt(squared_norm)
            for k in range(K):
                whitened[i, k] *= scale

    @kernel
    def find_design(given_arms: Floats, active_count: int, best: Floats, buffer: Floats) -> float:
        """Write the design for the first `active_count` arms to `best`, and return its ρ."""
        # Constant offsets into one buffer let LLVM prove that the arrays do not overlap.
        matrices = buffer.reshape((6, K, K))
        whitened, pair_weights, scatter, sums = matrices[0], matrices[1], matrices[2], matrices[3]
        arms, vectors = matrices[4], matrices[5]
        weights, factors, gains = vectors[0], vectors[1], vectors[2]
        variances, projection = vectors[3], vectors[4]
        for i in range(d):
            for k in range(K):
                arms[i, k] = given_arms[i, k]
        weights[:] = 1 / K
        factors[:] = 1
        pair_weights[:active_count] = 1
        weight_sum = f32(active_count * (active_count - 1))
        min_weight = f32(1e-3) / weight_sum
        upper_bound = f32(1e30)
        lower_bound = f32(0)
        for step in range(4096):
            whiten_arms(arms, weights, whitened)
            scale = f32(1) / weight_sum
            weight_sum = f32(0)
            max_variance = f32(0)
            for a in range(active_count):
                variances[:] = 0
                for i in range(d):
                    for k in range(K):
                        variances[k] += (whitened[i, a] - whitened[i, k]) ** 2
                for k in range(K):
                    variance = variances[k] if k < active_count else f32(0)
                    pair_weights[a, k] = max(pair_weights[a, k] * scale, min_weight) * variance
                    weight_sum += pair_weights[a, k]
                for k in range(active_count):
                    max_variance = max(max_variance, variances[k])
                for i in range(d):
                    total = f32(0)
                    for k in range(K):
                        total += pair_weights[a, k] * (whitened[i, a] - whitened[i, k])
                    sums[i, a] = total
            mean_variance = f32(0)
            for i in range(d):
                for j in range(i + 1):
                    total = f32(0)
                    for a in range(active_count):
                        total += sums[i, a] * whitened[j, a]
                    scatter[i, j] = f32(2) * total / weight_sum
                mean_variance += scatter[i, i]
            gains[:] = 0
            for i in range(d):
                for k in range(K):
                    projection[k] = scatter[i, i] * whitened[i, k]
                for j in range(i):
                    for k in range(K):
                        projection[k] += f32(2) * scatter[i, j] * whitened[j, k]
                for k in range(K):
                    gains[k] += projection[k] * whitened[i, k] / mean_variance
            if max_variance < upper_bound:
                upper_bound = max_variance
                for k in range(K):
                    best[k] = weights[k]
            max_gain = f32(0)
            for k in range(K):
                max_gain = max(max_gain, gains[k])
            lower_bound = max(lower_bound, mean_variance / max_gain)
            if upper_bound <= f32(1.019) * lower_bound:
                break
            total = f32(0)
            for k in range(K):
                plain = np.sqrt(max(gains[k], f32(1e-12)))
                factors[k] = plain * np.sqrt(plain * factors[k]) if step < 256 else plain
                weights[k] *= factors[k]
                total += weights[k]
            floored_total = f32(0)
            for k in range(K):
                weights[k] = max(weights[k] / total, f32(1e-3 / K))
                floored_total += weights[k]
            for k in range(K):
                weights[k] /= floored_total
        return upper_bound

    @kernel
    def run_kernel(
        rng: Generator, seed_count: int, given: Floats, is_given: bool, N: float, norm: float
    ) -> np.ndarray:
        """`given` [K + 1, d] has unit arms and then θ. Unless it `is_given`, seeds draw theirs."""
        results = np.empty((seed_count, 2))
        arms = np.empty((d, K), f32)
        whitened = np.empty((d, K), f32)
        buffer = np.empty(6 * K * K, f32)
        first_design = np.empty(K, f32)
        design = np.empty(K, f32)
        counts = np.empty(K, f32)
        true_means = np.empty(K, f32)
        reward_sums = np.empty(K, f32)
        means = np.empty(K, f32)
        is_beaten = np.empty(K, np.bool_)
        first_rho = 0.0
        for seed in range(seed_count):
            if not is_given:
                for k in range(K + 1):
                    draw_unit_vector(rng, given[k])
            for k in range(K):
                true_means[k] = 0
                for i in range(d):
                    arms[i, k] = given[k, i]
                    true_means[k] += given[k, i] * given[K, i]
            if seed == 0 or not is_given:
                first_rho = find_design(arms, K, first_design, buffer)
            design[:] = first_design
            rho = first_rho
            best_mean = true_means.max()
            active_count = K
            sample_count = 0.0
            regret = 0.0
            level = 0
            while active_count > 1 and sample_count < N:
                level += 1
                log_term = math.log(2 * (K * level) ** 2 / DELTA)
                total = f32(2.2 * 4.0**level * rho * log_term / norm**2)
                for k in range(K):
                    counts[k] = np.ceil(total * design[k])
                    noise = np.sqrt(counts[k]) * rng.standard_normal()
                    reward_sums[k] = counts[k] * true_means[k] + noise
                    sample_count += counts[k]
                    regret += counts[k] * (best_mean - true_means[k])
                whiten_arms(arms, counts, whitened)
                means[:] = 0
                for i in range(d):
                    coordinate = f32(0)
                    for k in range(K):
                        coordinate += whitened[i, k] * reward_sums[k]
                    for k in range(K):
                        means[k] += coordinate * whitened[i, k]
                for a in range(active_count):
                    is_beaten[a] = False
                    for k in range(active_count):
                        if means[k] > means[a]:
                            variance = f32(0)
                            for i in range(d):
                                variance += (whitened[i, a] - whitened[i, k]) ** 2
                            if (means[k] - means[a]) ** 2 > 2 * log_term * variance:
                                is_beaten[a] = True
                                break
                previous_count = active_count
                for a in range(previous_count - 1, -1, -1):
                    if is_beaten[a]:  # The active arms stay first.
                        active_count -= 1
                        k = active_count
                        true_means[a], true_means[k] = true_means[k], true_means[a]
                        for i in range(d):
                            arms[i, a], arms[i, k] = arms[i, k], arms[i, a]
                if 1 < active_count < previous_count:
                    rho = find_design(arms, active_count, design, buffer)
            results[seed, 0] = min(sample_count, N)
            results[seed, 1] = regret
        return results

    return run_kernel


def run_rage(rng: Generator, seed_count: int, env: Arms | Dataset) -> np.ndarray:
    """Return each seed's sample count and regret [seed_count, 2], for one task with σ = 1."""
    problem = env.problem
    is_given = isinstance(env, Dataset)
    given = np.zeros((problem.K + 1, problem.d))
    if is_given:
        given[:] = np.vstack([np.asarray(env.arms), np.asarray(env.tasks)])
    run_kernel = build_kernel(problem.d, problem.K)
    return run_kernel(rng, seed_count, given.astype(f32), is_given, problem.N, problem.norm_max)
