"""`repjax.simulate` against a plain `vmap` of `scan`, on whichever device JAX picks.

Arguments name workloads, as `w1` or `w1:1024` for one number of seeds. By default each runs with
1024 seeds, and on a GPU also with enough to saturate it.
"""

import sys
from collections.abc import Callable
from functools import partial

import jax
import jax_baselines
import numpy as np
from measuring import measure_median_seconds, measure_seconds
from throughput import ON_GPU, WORKLOADS, require_agreement, simulate_regrets

BASELINES = {"w1": jax_baselines.run_seqrepl, "lints20": jax_baselines.run_lints}
MAX_SEEDS_PER_CALL = 2**18


def build_plain_run(name: str, seed_count: int) -> Callable[[], np.ndarray]:
    run_seed = partial(BASELINES[name], WORKLOADS[name].env)
    run_seeds = jax.jit(jax.vmap(lambda seed: run_seed(jax.random.key(seed))))
    chunks = np.array_split(np.arange(seed_count), -(-seed_count // MAX_SEEDS_PER_CALL))

    @jax.default_matmul_precision("highest")
    def run_chunks() -> np.ndarray:
        return np.concatenate([run_seeds(chunk) for chunk in chunks])

    return run_chunks


def compare_with_plain_jax(name: str, seed_count: int) -> None:
    policy, env, *_ = WORKLOADS[name]
    runs = {
        "repjax": partial(simulate_regrets, policy, env, seed_count),
        "plain": build_plain_run(name, seed_count),
    }
    cold_seconds = {label: measure_seconds(run) for label, run in runs.items()}
    require_agreement("Plain JAX", runs["plain"](), runs["repjax"]())
    warm_seconds = measure_median_seconds(runs)
    step_count, unit = (env.N, "rounds") if env.total_tasks == 1 else (env.total_tasks, "tasks")
    print(f"{name}, {seed_count:,} seeds")
    for label, elapsed in warm_seconds.items():
        print(
            f"  {label:7} {elapsed:7.3f} s  {seed_count * step_count / elapsed:9.3g} {unit}/s  "
            f"repjax is {elapsed / warm_seconds['repjax']:5.2f}x  "
            f"compiling {cold_seconds[label] - elapsed:.0f} s"
        )


def main() -> None:
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    for argument in sys.argv[1:] or BASELINES:
        name, _, seeds = argument.partition(":")
        if name not in BASELINES:
            sys.exit(f"Unknown workload {name!r}. Choose from: {', '.join(BASELINES)}")
        default_counts = [1024, WORKLOADS[name].gpu_seeds] if ON_GPU else [1024]
        for seed_count in [int(seeds)] if seeds else default_counts:
            compare_with_plain_jax(name, seed_count)


if __name__ == "__main__":
    main()
