"""Tasks that arrive at random: policies against NumPy and Numba, and a round's cost against τ."""

import math
import sys
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import numpy as np
from joblib import Parallel, delayed
from measuring import get_peak_gigabytes, measure_median_seconds
from numba_baselines import draw_unit_vector, f32, inline, kernel
from numpy.random import Generator
from numpy_baselines import Floats, run_in_chunks
from threadpoolctl import threadpool_limits
from throughput import print_program_size, require_agreement, simulate_regrets

import repjax
from repjax.envs import Arms, Arrivals
from repjax.policies import CLUB, FederatedLinUCB, HierTS, LinUCB, Pooled
from repjax.simulation.machine import count_cores

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from arrival_rules import Club

PAPER_ENV = Arms(d=25, K=10, fresh=True, tau=500, N=110, clusters=2, noise=0.1 / 3**0.5)
SEED_COUNT = 32

FEDERATED_POLICY = FederatedLinUCB(threshold=1, lam=1, beta=0.3)
FEDERATED_WORKLOADS = {
    "reference": (Arms(d=8, K=10, fresh=True, tau=20, N=100, clusters=1, noise=0.3), 1024),
    "large": (Arms(d=20, K=20, fresh=True, tau=200, N=50, clusters=1, noise=0.3), 128),
}
"""Each environment, whose tasks must have one θ, with its number of seeds."""
MAX_UNROLLED_DIMENSION = 16
"""Above this d, the Numba kernel multiplies the arms by the root with BLAS."""


class Tuned:
    """An optimised `Club`: it caches each component's sums, and rarely searches the graph."""

    def __init__(self, tau: int, d: int, alpha: float, alpha2: float) -> None:
        self.alpha = alpha
        self.alpha2 = alpha2
        self.t = 1
        self.eye = np.eye(d)
        self.M = np.tile(self.eye, (tau, 1, 1))
        self.b = np.zeros((tau, d))
        self.w = np.zeros((tau, d))
        self.T = np.zeros(tau)
        self.F = np.ones(tau)
        self.edges = ~np.eye(tau, dtype=bool)
        self.cluster = np.zeros(tau, int)
        self.cluster_sums = {0: (self.eye, np.zeros(d))}

    def scores(self, i: int, arms: np.ndarray) -> np.ndarray:
        M, b = self.cluster_sums[self.cluster[i]]
        solved = np.linalg.solve(M, arms.T).T
        return solved @ b + self.alpha * np.sqrt(np.sum(solved * arms, 1) * np.log(self.t + 1))

    def learn(self, i: int, x: np.ndarray, y: float) -> None:
        outer_product = np.outer(x, x)
        M, b = self.cluster_sums[self.cluster[i]]
        self.cluster_sums[self.cluster[i]] = M + outer_product, b + y * x
        self.M[i] += outer_product
        self.b[i] += y * x
        self.T[i] += 1
        self.t += 1
        self.w[i] = np.linalg.solve(self.M[i], self.b[i])
        self.F[i] = np.sqrt((1 + np.log(1 + self.T[i])) / (1 + self.T[i]))
        differences = self.w - self.w[i]
        distances = np.sqrt(np.einsum("jd,jd->j", differences, differences))
        is_far = distances > self.alpha2 * (self.F + self.F[i])
        is_removed = is_far & self.edges[i]
        if is_removed.any():
            self.edges[i, is_removed] = self.edges[is_removed, i] = False
            # The cluster stays connected if each removed neighbour shares a neighbour with task i.
            if not (self.edges[is_removed] & self.edges[i]).any(axis=1).all():
                self.split_cluster(self.cluster == self.cluster[i])

    def split_cluster(self, unassigned: np.ndarray) -> None:
        """Assign the tasks of the mask `unassigned` to their connected components."""
        cluster_size = unassigned.sum()
        while unassigned.any():
            first_task = unassigned.argmax()
            component = frontier = np.arange(len(unassigned)) == first_task
            while (frontier := self.edges[frontier].any(axis=0) & ~component).any():
                component = component | frontier
            if component.sum() < cluster_size:
                M = self.eye + (self.M[component] - self.eye).sum(axis=0)
                self.cluster[component] = first_task
                self.cluster_sums[first_task] = M, self.b[component].sum(axis=0)
            unassigned = unassigned & ~component


def run_numpy_club(club_class: type, seed: int) -> float:
    """Return one seed's regret, drawing the random numbers for τ rounds at once."""
    rng = np.random.default_rng(seed)
    tau = PAPER_ENV.tau
    K = PAPER_ENV.K
    d = PAPER_ENV.d
    regret = 0.0
    club = club_class(tau, d, CLUB().alpha, CLUB().alpha2)
    centers = rng.normal(size=(2, d))
    thetas = (centers / np.linalg.norm(centers, axis=1, keepdims=True))[np.arange(tau) % 2]
    for _ in range(int(PAPER_ENV.N)):
        tasks = rng.integers(tau, size=tau)
        arm_sets = rng.normal(size=(tau, K, d))
        arm_sets /= np.linalg.norm(arm_sets, axis=2, keepdims=True)
        means = np.einsum("tkd,td->tk", arm_sets, thetas[tasks])
        noises = rng.normal(0, PAPER_ENV.noise, tau)
        regret = regret + means.max(axis=1).sum()
        for task_index, arms, mean, noise in zip(tasks, arm_sets, means, noises, strict=True):
            arm_index = club.scores(task_index, arms).argmax()
            club.learn(task_index, arms[arm_index], mean[arm_index] + noise)
            regret -= mean[arm_index]
    return regret


def compare_club_with_numpy() -> None:
    run_repjax = partial(simulate_regrets, CLUB(), Arrivals(PAPER_ENV), SEED_COUNT)
    print_program_size(*run_repjax.args)
    repjax_regrets = run_repjax()
    round_count = PAPER_ENV.tau * PAPER_ENV.N
    repjax_rate = SEED_COUNT * round_count / measure_median_seconds({"club": run_repjax})["club"]
    peak_gigabytes = get_peak_gigabytes()
    print(f"  club: {repjax_rate:,.0f} rounds a second, in {peak_gigabytes:.2f} GB")
    with Parallel(2) as pool:
        # Start the worker processes before timing.
        pool(delayed(run_numpy_club)(Tuned, seed) for seed in range(2))
        for club_class, seed_count in (Tuned, 8), (Club, 4):
            start = time.perf_counter()
            numpy_regrets = np.array(
                pool(delayed(run_numpy_club)(club_class, seed) for seed in range(seed_count))
            )
            numpy_rate = seed_count * round_count / (time.perf_counter() - start)
            require_agreement(club_class.__name__, numpy_regrets, repjax_regrets)
            print(
                f"  {repjax_rate / numpy_rate:.1f}x NumPy's {club_class.__name__} on two processes"
            )


@cache
def build_federated_kernel(d: int, K: int) -> Callable[..., np.ndarray]:
    """Return a Numba kernel in which d and K are constants, so that LLVM unrolls their loops.

    It takes the shortcuts of `FederatedLinUCB`, and omits its Kahan sums. A posterior is an array
    [d + 1, d]: a root of V⁻¹, and then the mean.
    """

    @inline
    def project_action(posterior: Floats, x: Floats, projection: Floats) -> None:
        for j in range(d):
            total = f32(0)
            for i in range(d):
                total += x[i] * posterior[i, j]
            projection[j] = total

    @inline
    def add_round(posterior: Floats, x: Floats, projection: Floats, reward: float) -> float:
        """Apply Potter's update, and return the factor by which det V grows."""
        variance = f32(1)
        residual = reward
        for i in range(d):
            variance += projection[i] * projection[i]
            residual -= x[i] * posterior[d, i]
        gain = residual / variance
        shrink = f32(1) / (variance + np.sqrt(variance))
        for i in range(d):
            direction = f32(0)
            for j in range(d):
                direction += posterior[i, j] * projection[j]
            posterior[d, i] += gain * direction
            for j in range(d):
                posterior[i, j] -= shrink * direction * projection[j]
        return variance

    @inline
    def copy_posterior(source: Floats, destination: Floats) -> None:
        for i in range(d + 1):
            for j in range(d):
                destination[i, j] = source[i, j]

    @kernel
    def run_kernel(
        rng: Generator,
        seed_count: int,
        tau: int,
        N: int,
        noise: float,
        threshold: float,
        lam: float,
        beta: float,
    ) -> np.ndarray:
        results = np.empty((seed_count, 2))
        theta = np.empty(d, f32)
        x = np.empty(d, f32)
        projection = np.empty(d, f32)
        arms = np.empty((K, d), f32)
        images = np.empty((K, d), f32)
        pooled = np.empty((d + 1, d), f32)
        shared = np.empty((d + 1, d), f32)
        clients = np.empty((tau, d + 1, d), f32)
        log_det_ratios = np.empty(tau, f32)
        round_counts = np.empty(tau, f32)
        sync_counts = np.empty(tau, np.int64)
        for seed in range(seed_count):
            draw_unit_vector(rng, theta)
            pooled[:] = 0
            for i in range(d):
                pooled[i, i] = 1 / math.sqrt(lam)
            copy_posterior(pooled, shared)
            sync_counts[:] = -1
            sync_count = 0
            regret = 0.0
            for _ in range(tau * N):
                task_index = int(rng.random() * tau)
                client = clients[task_index]
                if sync_counts[task_index] != sync_count:
                    copy_posterior(shared, client)
                    sync_counts[task_index] = sync_count
                    log_det_ratios[task_index] = 0
                    round_counts[task_index] = 0

                # A score is linear in its arm's norm, so only the chosen arm is normalised.
                for k in range(K):
                    for i in range(d):
                        arms[k, i] = rng.standard_normal()
                if d > MAX_UNROLLED_DIMENSION:
                    np.dot(arms, client[:d], images)
                else:
                    for k in range(K):
                        project_action(client, arms[k], images[k])
                arm_index = 0
                arm_scale = f32(0)
                mean_reward = f32(0)
                best_score = f32(-1e30)
                best_mean = f32(-1e30)
                for k in range(K):
                    squared_norm = f32(0)
                    squared_width = f32(0)
                    predicted = f32(0)
                    mean = f32(0)
                    for i in range(d):
                        squared_norm += arms[k, i] * arms[k, i]
                        squared_width += images[k, i] * images[k, i]
                        predicted += arms[k, i] * client[d, i]
                        mean += arms[k, i] * theta[i]
                    scale = f32(1) / np.sqrt(squared_norm)
                    score = scale * (predicted + f32(beta) * np.sqrt(squared_width))
                    best_mean = max(best_mean, scale * mean)
                    if score > best_score:
                        arm_index = k
                        arm_scale = scale
                        mean_reward = scale * mean
                        best_score = score
                regret += best_mean - mean_reward
                reward = f32(mean_reward + noise * rng.standard_normal())

                for i in range(d):
                    x[i] = arm_scale * arms[arm_index, i]
                    projection[i] = arm_scale * images[arm_index, i]
                log_det_ratios[task_index] += np.log(add_round(client, x, projection, reward))
                round_counts[task_index] += 1
                project_action(pooled, x, projection)
                add_round(pooled, x, projection, reward)
                if round_counts[task_index] * log_det_ratios[task_index] > threshold:
                    copy_posterior(pooled, shared)
                    sync_count += 1
            results[seed, 0] = regret
            results[seed, 1] = 2 * tau * sync_count
        return results

    return run_kernel


def run_numba_federated(rng: Generator, seed_count: int, env: Arms) -> np.ndarray:
    """Return each seed's regret and number of messages [seed_count, 2]."""
    parameters = env.noise, FEDERATED_POLICY.threshold, FEDERATED_POLICY.lam, FEDERATED_POLICY.beta
    run_kernel = build_federated_kernel(env.d, env.K)
    return run_kernel(rng, seed_count, env.tau, int(env.N), *parameters)


def run_repjax_federated(seed_count: int, env: Arms) -> np.ndarray:
    run = repjax.simulate(FEDERATED_POLICY, Arrivals(env), seeds=seed_count)
    return np.column_stack([run.regret, run.message_count])


def compare_federated_with_numba() -> None:
    for name, (env, seed_count) in FEDERATED_WORKLOADS.items():
        print_program_size(FEDERATED_POLICY, Arrivals(env), seed_count)
        runs = {
            "repjax": partial(run_repjax_federated, seed_count, env),
            "Numba": partial(run_in_chunks, run_numba_federated, env, seed_count, 8, count_cores()),
        }
        with threadpool_limits(1):  # BLAS's own threads slow matrices this small.
            numba_regrets, numba_message_counts = runs["Numba"]().T
            regrets, message_counts = runs["repjax"]().T
            require_agreement("Numba", numba_regrets, regrets)
            require_agreement("Numba's message count", numba_message_counts, message_counts)
            seconds = measure_median_seconds(runs)
        rate = seed_count * env.tau * env.N / seconds["repjax"]
        speedup = seconds["Numba"] / seconds["repjax"]
        print(f"  federated_linucb, {name}: {rate:,.0f} rounds a second, {speedup:.1f}x Numba")


def measure_scaling_in_tau() -> None:
    for policy in LinUCB(), Pooled(LinUCB()), HierTS(), FederatedLinUCB():
        envs = {tau: Arms(d=10, K=10, fresh=True, tau=tau, N=20_000 // tau) for tau in (10, 1000)}
        runs = {
            tau: partial(simulate_regrets, policy, Arrivals(env), 64) for tau, env in envs.items()
        }
        for run in runs.values():
            run()
        seconds = measure_median_seconds(runs)
        name = type(policy).__name__
        ratio = seconds[1000] / seconds[10]
        print(f"  {name}: {seconds[10]:.2f} s, and at tau = 1000 {ratio:.2f} times as long")


def main() -> None:
    benchmarks = {
        "race": compare_club_with_numpy,
        "federated": compare_federated_with_numba,
        "flat": measure_scaling_in_tau,
    }
    for name, run_benchmark in benchmarks.items():
        if name in (sys.argv[1:] or benchmarks):
            run_benchmark()


if __name__ == "__main__":
    main()
