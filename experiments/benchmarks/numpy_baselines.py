"""What an expert would write in NumPy for one algorithm: batched over seeds, with reward sums.

Everything is float32, a block of tasks is drawn at once, and no diagnostics are kept.
"""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from repjax.detection import calibrate_repeats, calibrate_xi
from repjax.envs import Arms, Subspace, Switching

Floats = NDArray[np.float32]
Baseline = Callable[[Generator, int, Subspace], NDArray[np.float64]]


def run_in_chunks(
    baseline: Baseline, env: Subspace, seed_count: int, chunk_size: int, thread_count: int
) -> Floats:
    """Return each seed's final regret. NumPy releases the GIL, so threads use several cores."""
    rngs = np.random.default_rng(0).spawn(seed_count // chunk_size)
    with ThreadPoolExecutor(thread_count) as pool:
        return np.concatenate(list(pool.map(lambda rng: baseline(rng, chunk_size, env), rngs)))


def draw_normal(rng: Generator, *shape: int) -> Floats:
    return rng.standard_normal(shape, dtype=np.float32)


def compute_norms(vectors: Floats) -> Floats:
    return np.sqrt(np.einsum("...i,...i->...", vectors, vectors))


def draw_unit_rows(rng: Generator, *shape: int) -> Floats:
    draws = draw_normal(rng, *shape)
    return draws / compute_norms(draws)[..., None]


def explore_then_commit(
    rng: Generator, means: Floats, env: Subspace, round_count: float | Floats
) -> tuple[Floats, Floats]:
    """Return the regret and estimate of unit tasks, given `means` [..., k] of orthonormal arms."""
    arm_count = means.shape[-1]
    length = math.ceil(arm_count * math.sqrt(env.N))
    counts = (length // arm_count + (np.arange(arm_count) < length % arm_count)).astype(np.float32)
    estimate = means + draw_normal(rng, *means.shape) * (env.noise / np.sqrt(counts))
    cosine = np.einsum("...i,...i->...", estimate, means) / compute_norms(estimate)
    return length - means @ counts + (round_count - length) * (1 - cosine), estimate


def compute_eigenvectors(gram: Floats) -> Floats:
    """Return columns by descending eigenvalue, each with its largest entry positive."""
    vectors = np.linalg.eigh(gram)[1][..., ::-1]
    signs = np.where(vectors.max(-2) < -vectors.min(-2), -1, 1).astype(np.float32)
    return vectors * signs[:, None]


def run_seqrepl(rng: Generator, seed_count: int, env: Subspace) -> NDArray[np.float64]:
    d = env.d
    r = env.r
    L = 2 * env.r
    basis = np.linalg.qr(draw_normal(rng, seed_count, d, r))[0].mT
    gram = np.zeros((seed_count, d, d), np.float32)
    regret = np.zeros(seed_count)
    remaining_tasks = env.tau
    cycle = 1
    while remaining_tasks:
        block_size = min(L, remaining_tasks)
        thetas = draw_unit_rows(rng, seed_count, block_size, r) @ basis
        block_regret, estimates = explore_then_commit(rng, thetas, env, env.N)
        gram += estimates.mT @ estimates
        regret += block_regret.sum(axis=1)
        remaining_tasks -= block_size
        if block_size := min(cycle * L, remaining_tasks):
            overlap = basis @ compute_eigenvectors(gram)[..., :r]
            means = draw_unit_rows(rng, seed_count, block_size, r) @ overlap
            regret += explore_then_commit(rng, means, env, env.N)[0].sum(axis=1)
            remaining_tasks -= block_size
        cycle += 1
    return regret


def run_re(rng: Generator, seed_count: int, env: Subspace) -> NDArray[np.float64]:
    basis = np.linalg.qr(draw_normal(rng, seed_count, env.d, env.r))[0].mT
    thetas = (
        draw_unit_rows(rng, seed_count, size, env.r) @ basis for size in split_into_blocks(env.tau)
    )
    return sum(explore_then_commit(rng, theta, env, env.N)[0].sum(1, float) for theta in thetas)


def run_oracle(rng: Generator, seed_count: int, env: Subspace) -> NDArray[np.float64]:
    alphas = (draw_unit_rows(rng, seed_count, size, env.r) for size in split_into_blocks(env.tau))
    return sum(explore_then_commit(rng, alpha, env, env.N)[0].sum(1, float) for alpha in alphas)


def split_into_blocks(task_count: int, block_size: int = 32) -> list[int]:
    return [min(block_size, task_count - start) for start in range(0, task_count, block_size)]


def run_seqrepl_by_rounds(rng: Generator, seed_count: int, env: Subspace) -> NDArray[np.float64]:
    """Run SeqRepL as it is usually written: seed by seed, with a reward for every round."""
    d = env.d
    r = env.r
    N = int(env.N)
    L = 2 * env.r
    regret = np.zeros(seed_count)
    for seed in range(seed_count):
        basis = np.linalg.qr(draw_normal(rng, d, r))[0]
        gram = np.zeros((d, d), np.float32)
        cycle = 1
        cycle_position = 0
        for theta in draw_unit_rows(rng, env.tau, r) @ basis.T:
            if cycle_position == 0:
                arms = np.eye(d, dtype=np.float32)
            elif cycle_position == L:
                arms = compute_eigenvectors(gram[None])[0, :, :r].T
            arm_indices = np.arange(math.ceil(len(arms) * math.sqrt(N))) % len(arms)
            means = (arms @ theta)[arm_indices]
            noise = env.noise * draw_normal(rng, N)
            reward_sums = np.bincount(arm_indices, means + noise[: arm_indices.size])
            estimate = reward_sums / np.bincount(arm_indices) @ arms
            commit_reward = (N - arm_indices.size) * estimate @ theta / compute_norms(estimate)
            regret[seed] += N - means.sum() - commit_reward
            if cycle_position < L:
                gram += np.outer(estimate, estimate)
            cycle_position += 1
            if cycle_position == (cycle + 1) * L:
                cycle += 1
                cycle_position = 0
    return regret


def run_adarepl(rng: Generator, seed_count: int, env: Switching) -> NDArray[np.float64]:
    """Refit, and play RE, only for the seeds that need it."""
    d = env.d
    r = env.r
    L = 2 * env.r
    xi = calibrate_xi(d - r)
    repeats = calibrate_repeats(d - r, xi, 1.0, env.noise)
    gram, outlier_gram, vectors = np.zeros((3, seed_count, d, d), np.float32)
    # The true basis, in each seed's eigenbasis.
    overlap = np.zeros((seed_count, r, d), np.float32)
    cycle = np.ones(seed_count, int)
    cycle_position = np.zeros(seed_count, int)
    outlier_streak = np.zeros(seed_count, int)
    regret = np.zeros(seed_count)
    for task_index in range(env.total_tasks):
        if task_index % env.tau == 0:
            basis = np.linalg.qr(draw_normal(rng, seed_count, d, r))[0].mT
            overlap = basis @ vectors
        if (stale_seeds := np.flatnonzero((cycle_position == L) & (outlier_streak == 0))).size:
            vectors[stale_seeds] = compute_eigenvectors(gram[stale_seeds])
            overlap[stale_seeds] = basis[stale_seeds] @ vectors[stale_seeds]
        alpha = draw_unit_rows(rng, seed_count, 1, r)
        means = (alpha @ overlap)[:, 0]

        is_probing = (cycle > 1) | (cycle_position >= L)
        probe_means = means[:, r:] * (math.sqrt(repeats) / env.noise)
        probe_rewards = probe_means + draw_normal(rng, seed_count, d - r)
        is_outlier = is_probing & (np.abs(compute_norms(probe_rewards) - math.sqrt(d - r)) > xi)
        regret += is_probing * repeats * (d - r - means[:, r:].sum(axis=1))
        round_count = env.N - is_probing * repeats * (d - r)

        should_play_re = is_outlier | (cycle_position < L)
        if (rt_seeds := np.flatnonzero(~should_play_re)).size:
            rt_regret, _ = explore_then_commit(rng, means[rt_seeds, :r], env, round_count[rt_seeds])
            regret[rt_seeds] += rt_regret
        if (re_seeds := np.flatnonzero(should_play_re)).size:
            theta = (alpha[re_seeds] @ basis[re_seeds])[:, 0]
            re_regret, estimate = explore_then_commit(rng, theta, env, round_count[re_seeds])
            regret[re_seeds] += re_regret
            outer = estimate[:, :, None] * estimate[:, None]
            is_re_outlier = is_outlier[re_seeds]
            gram[re_seeds[~is_re_outlier]] += outer[~is_re_outlier]
            outlier_seeds = re_seeds[is_re_outlier]
            outlier_gram[outlier_seeds] = (
                outlier_gram[outlier_seeds] * (outlier_streak[outlier_seeds, None, None] > 0)
                + outer[is_re_outlier]
            )

        outlier_streak = np.where(is_outlier, outlier_streak + 1, 0)
        cycle_position += ~is_outlier
        is_cycle_over = cycle_position == (cycle + 1) * L
        cycle[is_cycle_over] = cycle[is_cycle_over] + 1
        cycle_position[is_cycle_over] = 0
        if (restart_seeds := np.flatnonzero(outlier_streak == 2)).size:
            gram[restart_seeds] = outlier_gram[restart_seeds]
            cycle[restart_seeds] = 1
            cycle_position[restart_seeds] = 0
            outlier_streak[restart_seeds] = 0
    return regret


def run_linucb(rng: Generator, seed_count: int, env: Arms) -> NDArray[np.float64]:
    """Run on fixed arms. Update V⁻¹ by Sherman–Morrison, the fastest general form in NumPy."""
    arms = draw_unit_rows(rng, seed_count, env.K, env.d)
    theta = draw_unit_rows(rng, seed_count, env.d)
    means = (arms @ theta[..., None])[..., 0]
    seed_indices = np.arange(seed_count)
    gaps = means.max(axis=1, keepdims=True) - means
    inverse = np.tile(np.eye(env.d, dtype=np.float32), (seed_count, 1, 1))
    estimate = np.zeros_like(theta)
    log_det = np.zeros(seed_count, np.float32)
    regret = np.zeros(seed_count)
    for _ in range(int(env.N)):
        images = arms @ inverse
        squared_widths = np.einsum("skd,skd->sk", images, arms)
        predicted = (arms @ estimate[..., None])[..., 0]
        beta = env.noise * np.sqrt(log_det - 2 * math.log(0.05)) + 1
        arm = (predicted + beta[:, None] * np.sqrt(squared_widths)).argmax(axis=1)
        image = images[seed_indices, arm]
        squared_width = squared_widths[seed_indices, arm]
        reward = means[seed_indices, arm] + env.noise * draw_normal(rng, seed_count)
        residual = reward - predicted[seed_indices, arm]
        gain = image / (1 + squared_width)[:, None]
        estimate += gain * residual[:, None]
        inverse -= np.einsum("si,sj->sij", gain, image)
        log_det += np.log1p(squared_width)
        regret += gaps[seed_indices, arm]
    return regret


def run_lints(rng: Generator, seed_count: int, env: Subspace) -> NDArray[np.float64]:
    """Run on the ball, with Potter's update of a root of V⁻¹."""
    theta = draw_unit_rows(rng, seed_count, env.d)
    regret = np.zeros(seed_count)
    root = np.tile(np.eye(env.d, dtype=np.float32), (seed_count, 1, 1))
    mean = np.zeros_like(theta)
    for _ in range(int(env.N)):
        action = mean + env.noise * (root @ draw_normal(rng, seed_count, env.d, 1))[..., 0]
        action /= compute_norms(action)[:, None]
        projection = (action[:, None] @ root)[:, 0]
        mean_reward = np.einsum("sd,sd->s", action, theta)
        variance = 1 + np.einsum("sd,sd->s", projection, projection)
        gain = (root @ projection[..., None])[..., 0]
        reward = mean_reward + env.noise * draw_normal(rng, seed_count)
        residual = reward - np.einsum("sd,sd->s", action, mean)
        mean += gain * (residual / variance)[:, None]
        root -= np.einsum("si,sj->sij", gain / (variance + np.sqrt(variance))[:, None], projection)
        regret += 1 - mean_reward
    return regret
