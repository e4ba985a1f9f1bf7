"""What an expert would write in Numba for one algorithm: a compiled loop over seeds and tasks.

Kernels release the GIL, so that a thread runs on each core with its own generator,
whose ziggurat is faster than `np.random` inside `prange`. Everything is float32 with fast math,
nothing is allocated in a task, transfer works in r dimensions, and no diagnostics are kept.
"""

import math

import numba
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from numpy_baselines import Floats

from repjax.detection import calibrate_repeats, calibrate_xi
from repjax.envs import Arms, Subspace, Switching

Regrets = NDArray[np.float64]
f32 = np.float32
kernel = numba.njit(nogil=True, fastmath=True, error_model="numpy")
inline = numba.njit(nogil=True, fastmath=True, error_model="numpy", inline="always")


@inline
def draw_unit_vector(rng: Generator, out: Floats) -> None:
    squared_norm = f32(0)
    for i in range(out.size):
        out[i] = rng.standard_normal()
        squared_norm += out[i] * out[i]
    scale = f32(1) / np.sqrt(squared_norm)
    for i in range(out.size):
        out[i] *= scale


@inline
def combine_rows(weights: Floats, rows: Floats, out: Floats) -> None:
    """Set `out` to weights @ rows[:, :len(out)]."""
    out[:] = 0
    for i in range(weights.size):
        for j in range(out.size):
            out[j] += weights[i] * rows[i, j]


@inline
def add_outer(matrix: Floats, vector: Floats) -> None:
    for i in range(vector.size):
        for j in range(vector.size):
            matrix[i, j] += vector[i] * vector[j]


@inline
def explore_then_commit(
    rng: Generator, means: Floats, plan: Floats, round_count: float, estimate: Floats
) -> float:
    """Return the regret of a task with ‖θ‖ = 1, and write its estimate to `estimate`.

    Row 0 of `plan` has each arm's pull count, and row 1 the standard deviation of its mean reward.
    """
    exploration_regret = 0.0
    exploration_rounds = 0.0
    overlap = 0.0
    squared_norm = 0.0
    for j in range(means.size):
        estimate[j] = means[j] + plan[1, j] * rng.standard_normal()
        exploration_regret += plan[0, j] * (1 - means[j])
        exploration_rounds += plan[0, j]
        overlap += estimate[j] * means[j]
        squared_norm += estimate[j] * estimate[j]
    cosine = overlap / math.sqrt(squared_norm)
    return exploration_regret + (round_count - exploration_rounds) * (1 - cosine)


@kernel
def draw_basis(rng: Generator, d: int, r: int) -> Floats:
    return np.ascontiguousarray(np.linalg.qr(rng.standard_normal((d, r)).astype(f32))[0].T)


@kernel
def compute_top_eigenvectors(gram: Floats, count: int) -> Floats:
    """Return the top `count` eigenvectors as columns, each with its largest entry positive."""
    vectors = np.ascontiguousarray(np.linalg.eigh(gram)[1][:, ::-1][:, :count])
    for j in range(count):
        if vectors[:, j].max() < -vectors[:, j].min():
            vectors[:, j] *= f32(-1)
    return vectors


def plan_exploration(arm_count: int, env: Subspace) -> Floats:
    length = math.ceil(arm_count * math.sqrt(env.N))
    counts = length // arm_count + (np.arange(arm_count) < length % arm_count)
    return np.array([counts, env.noise / np.sqrt(counts)], f32)


def run_seqrepl(rng: Generator, seed_count: int, env: Subspace) -> Regrets:
    return _run_seqrepl_kernel(
        rng, seed_count, plan_exploration(env.d, env), plan_exploration(env.r, env), env.N, env.tau
    )


@kernel
def _run_seqrepl_kernel(
    rng: Generator, seed_count: int, re_plan: Floats, rt_plan: Floats, N: float, tau: int
) -> Regrets:
    d = re_plan.shape[1]
    r = rt_plan.shape[1]
    alpha = np.empty(r, f32)
    means = np.empty(r, f32)
    theta = np.empty(d, f32)
    estimate = np.empty(d, f32)
    regret = np.zeros(seed_count)
    for seed in range(seed_count):
        basis = draw_basis(rng, d, r)
        gram = np.zeros((d, d), f32)
        remaining_tasks = tau
        cycle = 1
        total_regret = 0.0
        while remaining_tasks:
            for _ in range(min(2 * r, remaining_tasks)):
                draw_unit_vector(rng, alpha)
                combine_rows(alpha, basis, theta)
                total_regret += explore_then_commit(rng, theta, re_plan, N, estimate)
                add_outer(gram, estimate)
                remaining_tasks -= 1
            if remaining_tasks:
                overlap = basis @ compute_top_eigenvectors(gram, r)
                for _ in range(min(cycle * 2 * r, remaining_tasks)):
                    draw_unit_vector(rng, alpha)
                    combine_rows(alpha, overlap, means)
                    total_regret += explore_then_commit(rng, means, rt_plan, N, estimate)
                    remaining_tasks -= 1
            cycle += 1
        regret[seed] = total_regret
    return regret


def run_adarepl(rng: Generator, seed_count: int, env: Switching) -> Regrets:
    xi = calibrate_xi(env.d - env.r)
    repeats = calibrate_repeats(env.d - env.r, xi, 1.0, env.noise)
    plans = plan_exploration(env.d, env), plan_exploration(env.r, env)
    return _run_adarepl_kernel(
        rng, seed_count, *plans, env.N, env.tau, env.contexts, env.noise, xi, repeats
    )


@kernel
def _run_adarepl_kernel(
    rng: Generator,
    seed_count: int,
    re_plan: Floats,
    rt_plan: Floats,
    N: float,
    tau: int,
    context_count: int,
    noise: float,
    xi: float,
    repeats: float,
) -> Regrets:
    d = re_plan.shape[1]
    r = rt_plan.shape[1]
    L = 2 * r
    signal_scale = math.sqrt(repeats) / noise
    regret = np.zeros(seed_count)
    alpha = np.empty(r, f32)
    means = np.empty(d, f32)
    theta = np.empty(d, f32)
    estimate = np.empty(d, f32)
    subspace_means = means[:r]
    for seed in range(seed_count):
        gram = np.zeros((d, d), f32)
        outlier_gram = np.zeros((d, d), f32)
        vectors = np.zeros((d, d), f32)
        cycle = 1
        cycle_position = 0
        outlier_streak = 0
        total_regret = 0.0
        for _ in range(context_count):
            basis = draw_basis(rng, d, r)
            overlap = basis @ vectors
            for _ in range(tau):
                if cycle_position == L and outlier_streak == 0:
                    vectors[:] = compute_top_eigenvectors(gram, d)
                    overlap[:] = basis @ vectors
                draw_unit_vector(rng, alpha)
                combine_rows(alpha, overlap, means)
                is_outlier = False
                round_count = N
                if cycle > 1 or cycle_position >= L:
                    squared_norm = 0.0
                    for j in range(r, d):
                        squared_norm += (signal_scale * means[j] + rng.standard_normal()) ** 2
                        total_regret += repeats * (1 - means[j])
                    is_outlier = abs(math.sqrt(squared_norm) - math.sqrt(d - r)) > xi
                    round_count -= repeats * (d - r)
                if is_outlier or cycle_position < L:
                    combine_rows(alpha, basis, theta)
                    total_regret += explore_then_commit(rng, theta, re_plan, round_count, estimate)
                    if is_outlier and outlier_streak == 0:
                        outlier_gram[:] = 0
                    add_outer(outlier_gram if is_outlier else gram, estimate)
                else:
                    total_regret += explore_then_commit(
                        rng, subspace_means, rt_plan, round_count, estimate
                    )
                if is_outlier:
                    outlier_streak += 1
                else:
                    outlier_streak = 0
                    cycle_position += 1
                if cycle_position == (cycle + 1) * L:
                    cycle += 1
                    cycle_position = 0
                if outlier_streak == 2:
                    gram[:] = outlier_gram
                    cycle = 1
                    cycle_position = 0
                    outlier_streak = 0
        regret[seed] = total_regret
    return regret


def run_linucb(rng: Generator, seed_count: int, env: Arms) -> Regrets:
    """As in the NumPy baseline, update V⁻¹ by Sherman–Morrison and recompute every width."""
    return _run_linucb_kernel(rng, seed_count, env.d, env.K, int(env.N), env.noise)


@kernel
def _run_linucb_kernel(
    rng: Generator, seed_count: int, d: int, K: int, N: int, noise: float
) -> Regrets:
    arms = np.empty((K, d), f32)
    theta = np.empty(d, f32)
    regret = np.zeros(seed_count)
    images = np.empty((d, K), f32)
    squared_widths = np.empty(K, f32)
    predicted = np.empty(K, f32)
    image = np.empty(d, f32)
    for seed in range(seed_count):
        for k in range(K):
            draw_unit_vector(rng, arms[k])
        draw_unit_vector(rng, theta)
        means = arms @ theta
        columns = np.ascontiguousarray(arms.T)
        best_mean = means.max()
        inverse = np.eye(d, dtype=f32)
        estimate = np.zeros(d, f32)
        log_det = 0.0
        for _ in range(N):
            np.dot(inverse, columns, images)
            squared_widths[:] = 0
            predicted[:] = 0
            for i in range(d):
                for k in range(K):
                    squared_widths[k] += images[i, k] * columns[i, k]
                    predicted[k] += estimate[i] * columns[i, k]
            beta = f32(noise * math.sqrt(log_det - 2 * math.log(0.05)) + 1)
            arm = 0
            best_score = f32(-1e30)
            for k in range(K):
                score = predicted[k] + beta * np.sqrt(squared_widths[k])
                if score > best_score:
                    arm = k
                    best_score = score
            residual = f32(means[arm] + noise * rng.standard_normal() - predicted[arm])
            shrink = f32(1) / (f32(1) + squared_widths[arm])
            for i in range(d):
                image[i] = images[i, arm]
            for i in range(d):
                gain = image[i] * shrink
                estimate[i] += gain * residual
                for j in range(d):
                    inverse[i, j] -= gain * image[j]
            log_det += math.log1p(squared_widths[arm])
            regret[seed] += best_mean - means[arm]
    return regret


def run_lints(rng: Generator, seed_count: int, env: Subspace) -> Regrets:
    """Run on the ball or on fresh arms, with Potter's update of a root of V⁻¹."""
    return _run_potter_kernel(
        rng, seed_count, env.d, env.problem.K or 0, int(env.N), env.noise, False
    )


def run_linucb_fresh(rng: Generator, seed_count: int, env: Arms) -> Regrets:
    return _run_potter_kernel(rng, seed_count, env.d, env.K, int(env.N), env.noise, True)


@kernel
def _run_potter_kernel(
    rng: Generator, seed_count: int, d: int, K: int, N: int, noise: float, is_optimistic: bool
) -> Regrets:
    arms = np.empty((K, d), f32)
    images = np.empty((K, d), f32)
    regret = np.zeros(seed_count)
    theta = np.empty(d, f32)
    z = np.empty(d, f32)
    x = np.empty(d, f32)
    projection = np.empty(d, f32)
    direction = np.empty(d, f32)
    for seed in range(seed_count):
        draw_unit_vector(rng, theta)
        root = np.eye(d, dtype=f32)
        mean = np.zeros(d, f32)
        log_det = 0.0
        for _ in range(N):
            for k in range(K):
                draw_unit_vector(rng, arms[k])
            if is_optimistic:
                np.dot(arms, root, images)
            else:
                for i in range(d):
                    z[i] = noise * rng.standard_normal()
                for i in range(d):
                    x[i] = mean[i] + _compute_inner_product(root[i], z)
            best_mean = f32(1)
            if K:
                beta = f32(noise * math.sqrt(log_det - 2 * math.log(0.05)) + 1)
                arm = 0
                best_score = f32(-1e30)
                best_mean = f32(-1e30)
                for k in range(K):
                    if is_optimistic:
                        predicted = _compute_inner_product(arms[k], mean)
                        width = np.sqrt(_compute_inner_product(images[k], images[k]))
                        score = predicted + beta * width
                    else:
                        score = _compute_inner_product(arms[k], x)
                    best_mean = max(best_mean, _compute_inner_product(arms[k], theta))
                    if score > best_score:
                        arm = k
                        best_score = score
                for i in range(d):
                    x[i] = arms[arm, i]
            else:
                x *= f32(1) / np.sqrt(_compute_inner_product(x, x))
            projection[:] = 0
            for i in range(d):
                for j in range(d):
                    projection[j] += x[i] * root[i, j]
            mean_reward = _compute_inner_product(x, theta)
            variance = f32(1) + _compute_inner_product(projection, projection)
            reward = mean_reward + noise * rng.standard_normal()
            gain = f32(reward - _compute_inner_product(x, mean)) / variance
            shrink = f32(1) / (variance + np.sqrt(variance))
            for i in range(d):
                direction[i] = _compute_inner_product(root[i], projection)
                mean[i] += gain * direction[i]
                for j in range(d):
                    root[i, j] -= shrink * direction[i] * projection[j]
            if is_optimistic:
                log_det += math.log(variance)
            regret[seed] += best_mean - mean_reward
    return regret


@inline
def _compute_inner_product(first: Floats, second: Floats) -> np.float32:
    total = f32(0)
    for i in range(first.size):
        total += first[i] * second[i]
    return total
