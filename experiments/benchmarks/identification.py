"""Pure exploration: `rage` against Numba, and what metrics and stopping add to a run."""

import sys
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from measuring import measure_median_seconds
from numba_rage import run_rage
from numpy_baselines import run_in_chunks
from throughput import print_program_size, require_agreement

import repjax
from repjax.envs import Arms, Dataset, Subspace
from repjax.metrics import Metric, RoundOutcome
from repjax.policies import RAGE, LinTS, SeqRepL
from repjax.policies.regression import State
from repjax.simulation.machine import count_cores


def make_authors_instance(d: int, omega: float) -> Dataset:
    arms = np.vstack([np.eye(d), np.pad([np.cos(omega), np.sin(omega)], (0, d - 2))])
    return Dataset(tasks=2 * np.eye(1, d), arms=arms, r=1, N=1e9)


RAGE_WORKLOADS = {
    "the authors' instance, d = 5": (make_authors_instance(5, 0.1), 16384),
    "the authors' instance, d = 10": (make_authors_instance(10, 0.01), 4096),
    "20 random arms, d = 5": (Arms(d=5, K=20, N=1e10), 2048),
    "48 random arms, d = 12": (Arms(d=12, K=48, N=1e10), 512),
}


class Violations(Metric):
    def measure_round(self, outcome: RoundOutcome) -> jax.Array:
        return outcome.action @ outcome.theta < 0


class StoppingLinTS(LinTS):
    """Stops when its posterior is narrow, and by round 500."""

    def should_stop(self, state: State) -> jax.Array:
        _, root = self.posterior(state)
        return (jnp.sum(root**2) < 0.25) | (state.rounds >= 500)


def compare_rage_with_numba() -> None:
    for name, (env, seed_count) in RAGE_WORKLOADS.items():
        print_program_size(RAGE(), env, seed_count)
        runs = {
            "repjax": partial(
                repjax.simulate, RAGE(), env, seeds=seed_count, metrics=["sample_count"]
            ),
            "Numba": partial(run_in_chunks, run_rage, env, seed_count, 256, count_cores()),
        }
        # On random arms, the sample count has no finite mean.
        numba_counts, _ = runs["Numba"]().T
        counts = runs["repjax"]().sample_count.values
        require_agreement("Numba's log sample count", np.log(numba_counts), np.log(counts))
        seconds = measure_median_seconds(runs)
        rate = seed_count / seconds["repjax"]
        speedup = seconds["Numba"] / seconds["repjax"]
        print(f"  rage, {name}: {rate:,.0f} tasks a second, {speedup:.2f}x Numba", flush=True)


def print_time_ratio(name: str, baseline: partial, variant: partial) -> None:
    baseline()
    variant()
    seconds = measure_median_seconds({"baseline": baseline, "variant": variant})
    ratio = seconds["variant"] / seconds["baseline"]
    print(f"{name}: {ratio:.2f} times as long ({seconds['variant']:.2f} s)", flush=True)


def measure_metric_costs() -> None:
    w1 = partial(repjax.simulate, SeqRepL(), Subspace(), seeds=16384)
    print_time_ratio("W1 with simple_regret", w1, partial(w1, metrics=["simple_regret"]))
    lints = partial(repjax.simulate, LinTS(), Arms(d=10, N=2000), seeds=16384)
    print_time_ratio("lints with a round metric", lints, partial(lints, metrics=[Violations()]))


def measure_stopping_costs() -> None:
    env = Arms(d=5, N=1000)
    for seed_count in (1024, 16384):
        run = partial(repjax.simulate, StoppingLinTS(), seeds=seed_count, metrics=["sample_count"])
        name = f"Stopping by round 500 with {seed_count} seeds, at N = 10⁷ over N = 1000"
        print_time_ratio(name, partial(run, env), partial(run, replace(env, N=10**7)))


def main() -> None:
    benchmarks = {
        "rage": compare_rage_with_numba,
        "metrics": measure_metric_costs,
        "stopping": measure_stopping_costs,
    }
    for name, run_benchmark in benchmarks.items():
        if name in (sys.argv[1:] or benchmarks):
            run_benchmark()


if __name__ == "__main__":
    main()
