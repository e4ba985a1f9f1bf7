"""Discounted LinUCB and Laplace Thompson sampling against batched NumPy, and their memory.

The baselines are float32, keep no curves, and run on as many threads as repjax does.
"""

import math
import multiprocessing
from functools import partial

import numpy as np
from measuring import get_peak_gigabytes, measure_median_seconds, measure_seconds
from numpy.random import Generator
from numpy.typing import NDArray
from numpy_baselines import draw_normal, draw_unit_rows, run_in_chunks
from scipy.special import expit

import repjax
from repjax.beliefs import Discounted
from repjax.envs import Arms
from repjax.policies import LinTS, LinUCB
from repjax.simulation.machine import count_cores

SEED_COUNT = 1024
N = 500
GAMMA = 0.99
NORM = 5
CHUNK_SIZES = 128, 512
"""NumPy is timed with each chunk size, and the faster is reported."""


def run_discounted_linucb(rng: Generator, seed_count: int, env: Arms) -> NDArray[np.float64]:
    """Factor V in every round: the prior is not discounted, so V changes in every direction."""
    theta = draw_unit_rows(rng, seed_count, env.d)
    seed_indices = np.arange(seed_count)
    regret = np.zeros(seed_count)
    eye = np.eye(env.d, dtype=np.float32)
    V = np.tile(eye, (seed_count, 1, 1))
    b = np.zeros_like(theta)
    for _ in range(int(env.N)):
        arms = draw_unit_rows(rng, seed_count, env.K, env.d)
        cholesky = np.linalg.cholesky(V)
        # Substitution over all seeds at once is faster than np.linalg.inv or solve.
        inverse = np.tile(eye, (seed_count, 1, 1))
        pivots = np.einsum("sii->si", cholesky)
        for i in range(env.d):
            inverse[:, i] -= (cholesky[:, i : i + 1, :i] @ inverse[:, :i])[:, 0]
            inverse[:, i] /= pivots[:, i, None]
        whitened_arms = arms @ np.ascontiguousarray(inverse.mT)
        beta = np.sqrt(2 * np.log(pivots).sum(axis=1) - 2 * math.log(0.05)) + 1
        widths = np.sqrt(np.einsum("skd,skd->sk", whitened_arms, whitened_arms))
        predicted = (whitened_arms @ (inverse @ b[..., None]))[..., 0]
        arm = (predicted + beta[:, None] * widths).argmax(axis=1)
        x = arms[seed_indices, arm]
        means = (arms @ theta[..., None])[..., 0]
        V *= GAMMA
        V += np.einsum("si,sj->sij", x, x) + (1 - GAMMA) * eye
        b = GAMMA * b + (means[seed_indices, arm] + draw_normal(rng, seed_count))[:, None] * x
        regret += means.max(axis=1) - means[seed_indices, arm]
    return regret


def run_laplace_lints(rng: Generator, seed_count: int, env: Arms) -> NDArray[np.float64]:
    """Maintain a root of the covariance by Potter's update, which needs no factorisation."""
    theta = NORM * draw_unit_rows(rng, seed_count, env.d)
    seed_indices = np.arange(seed_count)
    regret = np.zeros(seed_count)
    root = np.tile(NORM * np.eye(env.d, dtype=np.float32), (seed_count, 1, 1))
    mean = np.zeros_like(theta)
    for _ in range(int(env.N)):
        arms = draw_unit_rows(rng, seed_count, env.K, env.d)
        sample = mean[..., None] + root @ draw_normal(rng, seed_count, env.d, 1)
        arm = (arms @ sample)[..., 0].argmax(axis=1)
        x = arms[seed_indices, arm]
        logits = (arms @ theta[..., None])[..., 0]
        click_probability = expit(logits[seed_indices, arm])
        predicted_probability = expit(np.einsum("sd,sd->s", x, mean))
        projection = (x[:, None] @ root)[:, 0]
        weight = predicted_probability * (1 - predicted_probability)
        variance = 1 + weight * np.einsum("sd,sd->s", projection, projection)
        gain = (root @ projection[..., None])[..., 0]
        clicks = rng.random(seed_count, np.float32) < click_probability
        mean += gain * ((clicks - predicted_probability) / variance)[:, None]
        shrink = weight / (variance + np.sqrt(variance))
        root -= np.einsum("si,sj->sij", gain * shrink[:, None], projection)
        regret += expit(logits.max(axis=1)) - click_probability
    return regret


make_arms = partial(Arms, d=10, K=20, fresh=True)
CASES = {
    "discounted linucb": (
        LinUCB(lam=1, belief=Discounted(GAMMA)),
        make_arms,
        run_discounted_linucb,
    ),
    "laplace lints": (
        LinTS(lam=(0.5 / NORM) ** 2, belief="laplace"),
        partial(make_arms, norm_min=NORM, norm_max=NORM, rewards="clicks"),
        run_laplace_lints,
    ),
}


def compare_speed(name: str) -> None:
    policy, make_env, baseline = CASES[name]
    env = make_env(N=N)
    runs = {"repjax": lambda: repjax.simulate(policy, env, seeds=SEED_COUNT).regret.values}
    for chunk_size in CHUNK_SIZES:
        runs[f"numpy {chunk_size}"] = partial(
            run_in_chunks, baseline, env, SEED_COUNT, chunk_size, count_cores()
        )
    cold_seconds = measure_seconds(runs["repjax"])
    repjax_regrets = runs["repjax"]()
    numpy_regrets = runs[f"numpy {CHUNK_SIZES[0]}"]()
    standard_error = math.sqrt((repjax_regrets.var() + numpy_regrets.var()) / SEED_COUNT)
    assert abs(repjax_regrets.mean() - numpy_regrets.mean()) < 4 * standard_error, (
        f"{name}: the baseline's mean regret is {numpy_regrets.mean():.1f}, "
        f"and repjax's is {repjax_regrets.mean():.1f}."
    )
    seconds = measure_median_seconds(runs)
    warm_seconds = seconds.pop("repjax")
    numpy_seconds = min(seconds.values())
    million_rounds = SEED_COUNT * N / 1e6
    print(
        f"{name:18} {million_rounds / warm_seconds:5.2f} M rounds/s, "
        f"NumPy {million_rounds / numpy_seconds:5.2f}: "
        f"{numpy_seconds / warm_seconds:.2f}x;  compiling {cold_seconds - warm_seconds:.1f} s;  "
        f"regret {repjax_regrets.mean():.1f} and {numpy_regrets.mean():.1f} "
        f"± {standard_error:.1f}",
        flush=True,
    )


def measure_peak_megabytes(name: str, round_count: int) -> float:
    """Return the peak megabytes of this process, which must run no other simulation."""
    policy, make_env, _ = CASES[name]
    repjax.simulate(policy, make_env(N=round_count), seeds=SEED_COUNT)
    return 1e3 * get_peak_gigabytes()


def main() -> None:
    # Memory comes first, since a child's peak starts from its parent's size.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name in CASES:
            short_peak, long_peak = pool.starmap(
                measure_peak_megabytes, [(name, N), (name, 10 * N)], chunksize=1
            )
            print(
                f"{name:18} peak {short_peak:.0f} MB, and {long_peak:.0f} MB at 10× the rounds",
                flush=True,
            )
    for name in CASES:
        compare_speed(name)


if __name__ == "__main__":
    main()
