"""Tasks in parallel: `mlingreedy` against NumPy, `e2tc`'s time in N, and peak memory."""

import math
import sys
from functools import partial

import numpy as np
from measuring import get_peak_gigabytes, measure_median_seconds, measure_seconds
from numpy_baselines import run_in_chunks
from threadpoolctl import threadpool_limits
from throughput import print_program_size, require_agreement, simulate_regrets

from repjax.envs import Arms, Parallel, Subspace
from repjax.policies import E2TC, RE, LinTS, MLinGreedy, TraceNorm
from repjax.simulation.machine import count_cores

COMPARISON_ENV = Arms(d=20, r=2, tau=50, N=10_000, K=5, fresh=True)
SEED_COUNT = 32
ROUNDS_PER_BLOCK = 256
"""The rounds of an epoch that NumPy plays at once. Larger blocks are slower."""


def run_mlingreedy(rng: np.random.Generator, seed_count: int, env: Arms) -> np.ndarray:
    """Run in float32. Normalise only the chosen arms, and skip the last epoch's statistics."""
    d = env.d
    r = env.r
    tau = env.tau
    N = int(env.N)
    epoch_ends = [int(N ** (1 - 2**-m)) for m in range(1, math.ceil(math.log2(math.log2(N))))]

    def run_seed() -> float:
        weights = rng.normal(size=(tau, r))
        weights /= np.linalg.norm(weights, axis=1, keepdims=True)
        # The last axis holds each task's θ and its estimate, so that one product gives both scores.
        parameters = np.zeros((tau, d, 2), "float32")
        regret = 0.0
        parameters[..., 0] = weights @ np.linalg.qr(rng.normal(size=(d, r)))[0].T
        for epoch_start, epoch_end in zip([0, *epoch_ends], [*epoch_ends, N], strict=True):
            grams = np.zeros((tau, d, d))
            sums = np.zeros((tau, d))
            for block_start in range(epoch_start, epoch_end, ROUNDS_PER_BLOCK):
                block_size = min(ROUNDS_PER_BLOCK, epoch_end - block_start)
                arms = rng.standard_normal((tau, block_size * env.K, d), "float32")
                norms = np.sqrt(np.einsum("tkd,tkd->tk", arms, arms))[..., None]
                products = (arms @ parameters / norms).reshape(tau, block_size, -1, 2)
                means, scores = np.moveaxis(products, -1, 0)
                chosen_arms = scores.argmax(axis=2)
                chosen_means = np.take_along_axis(means, chosen_arms[..., None], 2)[..., 0]
                regret += float(np.sum(means.max(axis=2) - chosen_means))
                if epoch_end < N:
                    rows = np.arange(tau)[:, None], env.K * np.arange(block_size) + chosen_arms
                    x = arms[rows] / norms[rows]
                    y = chosen_means + rng.standard_normal((tau, block_size), "float32")
                    grams += x.transpose(0, 2, 1) @ x
                    sums += (y[:, None] @ x)[:, 0]
            if epoch_end < N:
                parameters[..., 1] = fit_low_rank(grams, sums, r)
        return regret

    return np.array([run_seed() for _ in range(seed_count)])


def fit_low_rank(grams: np.ndarray, sums: np.ndarray, r: int) -> np.ndarray:
    """Return each task's θ in a fit of rank `r`, by alternating least squares."""
    basis = np.linalg.svd(sums, full_matrices=False)[2][:r].T
    for iteration in range(11):
        projected_grams = basis.T @ grams @ basis + 1e-6 * np.eye(r)
        weights = np.linalg.solve(projected_grams, (sums @ basis)[..., None])[..., 0]
        if iteration < 10:
            system = np.einsum("ta,tb,tij->aibj", weights, weights, grams, optimize=True)
            system = system.reshape(basis.size, -1) + 1e-6 * np.eye(basis.size)
            solution = np.linalg.solve(system, (weights.T @ sums).ravel())
            basis = np.linalg.qr(solution.reshape(r, -1).T)[0]
    return weights @ basis.T


def compare_mlingreedy_with_numpy() -> None:
    runs = {"repjax": partial(simulate_regrets, MLinGreedy(), Parallel(COMPARISON_ENV), SEED_COUNT)}
    print_program_size(*runs["repjax"].args)
    for thread_count in sorted({1, count_cores()}):
        runs[f"NumPy, threads: {thread_count}"] = partial(
            run_in_chunks, run_mlingreedy, COMPARISON_ENV, SEED_COUNT, 4, thread_count
        )
    samples = {label: run() for label, run in runs.items()}
    seconds = measure_median_seconds(runs)
    for label, sample in samples.items():
        require_agreement(label, sample, samples["repjax"])
        speedup = seconds[label] / seconds["repjax"]
        print(f"  {label:20} {seconds[label]:6.2f} s  repjax is {speedup:.1f}x")


def measure_scaling_in_rounds() -> None:
    runs = {
        N: partial(simulate_regrets, E2TC(), Parallel(Subspace(N=float(N))), 1024)
        for N in ("1e4", "1e12")
    }
    for run in runs.values():
        run()
    seconds = measure_median_seconds(runs)
    ratio = seconds["1e12"] / seconds["1e4"]
    print(f"  e2tc: {seconds['1e4']:.2f} s, and at N = 1e12 {ratio:.2f} times as long")


def measure_peak_memory() -> None:
    """Print the peak memory. This runs first, since the peak covers the process's lifetime."""
    ball = Parallel(Subspace(tau=10_000, N=1e8))
    arms = Parallel(Arms(d=20, r=3, tau=10_000, N=64, K=5, fresh=True))
    for policy in E2TC(), RE(), MLinGreedy(), TraceNorm(), LinTS():
        env = ball if type(policy) in (E2TC, RE) else arms
        seconds = measure_seconds(partial(simulate_regrets, policy, env, 8))
        peak_gigabytes = get_peak_gigabytes()
        print(f"  {type(policy).__name__}: {seconds:.0f} s, peak so far {peak_gigabytes:.2f} GB")


def main() -> None:
    benchmarks = {
        "memory": measure_peak_memory,
        "race": compare_mlingreedy_with_numpy,
        "flat": measure_scaling_in_rounds,
    }
    for name in sys.argv[1:] or benchmarks:
        print(name)
        with threadpool_limits(1):
            benchmarks[name]()


if __name__ == "__main__":
    main()
