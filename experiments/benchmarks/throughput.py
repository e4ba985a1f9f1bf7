"""Throughput of `repjax.simulate` against NumPy and Numba, in one run on the same cores."""

import itertools
import math
import os
import subprocess
import sys
import tempfile
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numba_baselines
import numpy as np
import numpy_baselines
from measuring import get_peak_gigabytes, measure_median_seconds, measure_seconds
from numpy_baselines import Baseline, run_in_chunks
from threadpoolctl import threadpool_limits

import repjax
from repjax._xla.keys import make_replicate_key
from repjax._xla.normal import sample_normal
from repjax._xla.products import is_on_cpu
from repjax.envs import Arms, Subspace, Switching
from repjax.policies import BOSS, BRESS, AdaRepL, AutoRepL, LinTS, LinUCB, SeqRepL
from repjax.posterior import Gaussian
from repjax.protocols import Policy
from repjax.simulation import Options, compile_job, create_job
from repjax.simulation.machine import count_cores

FIXED_ARMS = Arms(d=10, K=20, N=2000)
FRESH_ARMS = Arms(d=10, K=20, N=2000, fresh=True)
ON_GPU = not is_on_cpu()


class Workload(NamedTuple):
    policy: Policy
    env: Subspace
    seeds: int
    gpu_seeds: int
    """The seed count of repjax on a GPU, which fewer seeds would not saturate."""
    numpy: Baseline | None
    numba: Baseline


class CustomThompson(Policy):
    """Thompson sampling as a user would write it."""

    def init(self, key: jax.Array) -> Gaussian:
        return Gaussian.init(jnp.zeros(self.problem.d), jnp.eye(self.problem.d))

    def act(self, state: Gaussian, observation: None, key: jax.Array) -> jax.Array:
        draw = state.sample(key)
        return draw / jnp.linalg.norm(draw)

    def step(
        self, state: Gaussian, observation: None, action: jax.Array, reward: jax.Array
    ) -> Gaussian:
        return state.update(action, reward, self.problem.noise)


def make_unit_ball(d: int) -> Subspace:
    return Subspace(d=d, r=d, N=2000, tau=1)


LINTS_BASELINES = numpy_baselines.run_lints, numba_baselines.run_lints
SEQREPL_BASELINES = numpy_baselines.run_seqrepl, numba_baselines.run_seqrepl
ADAREPL_BASELINES = numpy_baselines.run_adarepl, numba_baselines.run_adarepl
WORKLOADS = {
    "w1": Workload(SeqRepL(), Subspace(), 4096, 10**6, *SEQREPL_BASELINES),
    "wide": Workload(
        SeqRepL(), Subspace(d=100, r=5, N=1e6), 1024, 2**14, None, SEQREPL_BASELINES[1]
    ),
    "w2": Workload(AdaRepL(), Switching(N=2000, noise=0.3), 1024, 2**17, *ADAREPL_BASELINES),
    "linucb": Workload(
        LinUCB(lam=1),
        FIXED_ARMS,
        1024,
        2**18,
        numpy_baselines.run_linucb,
        numba_baselines.run_linucb,
    ),
    "lints10": Workload(
        LinTS(lam=1), make_unit_ball(10), 512, 2**17, None, numba_baselines.run_lints
    ),
    "lints20": Workload(LinTS(lam=1), make_unit_ball(20), 512, 2**17, *LINTS_BASELINES),
    "lints24": Workload(
        LinTS(lam=1), make_unit_ball(24), 512, 2**17, None, numba_baselines.run_lints
    ),
    "lints50": Workload(LinTS(lam=1), make_unit_ball(50), 128, 2**15, *LINTS_BASELINES),
    "own": Workload(
        CustomThompson(), make_unit_ball(20), 512, 2**17, None, numba_baselines.run_lints
    ),
    "own_long": Workload(
        CustomThompson(), make_unit_ball(20), 8192, 2**17, None, numba_baselines.run_lints
    ),
    "linucb_fresh": Workload(
        LinUCB(lam=1), FRESH_ARMS, 256, 2**17, None, numba_baselines.run_linucb_fresh
    ),
    "lints_fresh": Workload(LinTS(lam=1), FRESH_ARMS, 256, 2**17, None, numba_baselines.run_lints),
}


def simulate_regrets(policy: Policy, env: Subspace, seed_count: int) -> np.ndarray:
    return repjax.simulate(policy, env, seeds=seed_count).regret.values


def compute_standard_error(sample: np.ndarray) -> float:
    return sample.std(ddof=1) / math.sqrt(sample.size)


def require_agreement(name: str, baseline_regrets: np.ndarray, repjax_regrets: np.ndarray) -> None:
    """Exit unless the mean regrets agree within four standard errors."""
    errors = compute_standard_error(baseline_regrets), compute_standard_error(repjax_regrets)
    if not abs(baseline_regrets.mean() - repjax_regrets.mean()) <= 4 * math.hypot(*errors):
        sys.exit(
            f"{name} has mean regret {baseline_regrets.mean():,.0f}, "
            f"and repjax {repjax_regrets.mean():,.0f}."
        )


def print_program_size(policy: Policy, env: Subspace, seed_count: int) -> None:
    """Compile the program, and print its number of XLA fusions and the compilation time."""
    compile_durations = []

    def record_duration(event: str, duration: float, **_: object) -> None:
        if event.endswith("backend_compile_duration"):
            compile_durations.append(duration)

    job = create_job(policy, [env], Options(seed_count))
    jax.monitoring.register_event_duration_secs_listener(record_duration)
    total_seconds = measure_seconds(partial(compile_job, job))
    jax.monitoring.unregister_event_duration_listener(record_duration)
    fusion_count = compile_job(job).executable.compiled.as_text().count(" fusion(")
    xla_seconds = sum(compile_durations)
    tracing_seconds = total_seconds - xla_seconds
    print(
        f"  {fusion_count} kernels, tracing {tracing_seconds:.1f} s, compiling {xla_seconds:.1f} s"
    )


def compare_with_baselines(name: str) -> None:
    policy, env, seed_count, gpu_seed_count, numpy_baseline, numba_baseline = WORKLOADS[name]
    runs = {
        "repjax": partial(simulate_regrets, policy, env, gpu_seed_count if ON_GPU else seed_count)
    }
    print_program_size(*runs["repjax"].args)
    runs["Numba"] = partial(run_in_chunks, numba_baseline, env, seed_count, 32, count_cores())
    cold_seconds = {"Numba": measure_seconds(runs["Numba"])}
    for thread_count in sorted({1, count_cores()}) if numpy_baseline else ():
        max_chunk_size = 2 ** int(math.log2(seed_count // thread_count))
        chunk_sizes = sorted({min(size, max_chunk_size) for size in (256, 512, max_chunk_size)})
        candidates = [
            partial(run_in_chunks, numpy_baseline, env, seed_count, size, thread_count)
            for size in chunk_sizes
        ]
        runs[f"NumPy, threads: {thread_count}"] = min(candidates, key=measure_seconds)
    if name == "w1":
        runs["NumPy, every reward"] = partial(
            run_in_chunks, numpy_baselines.run_seqrepl_by_rounds, env, 8, 1, 1
        )

    samples = {label: run() for label, run in runs.items()}
    seconds = measure_median_seconds(runs)
    step_count, unit = (env.N, "rounds") if env.total_tasks == 1 else (env.total_tasks, "tasks")
    rates = {label: samples[label].size * step_count / seconds[label] for label in runs}
    for label, sample in samples.items():
        require_agreement(label, sample, samples["repjax"])
        compile_text = ""
        if label in cold_seconds:
            compile_text = f"  compiling {cold_seconds[label] - seconds[label]:.1f} s"
        print(
            f"  {label:20} {sample.size:7} seeds {seconds[label]:6.2f} s  "
            f"{rates[label]:9.3g} {unit}/s  repjax is {rates['repjax'] / rates[label]:5.1f}x  "
            f"regret {sample.mean():,.1f} ± {compute_standard_error(sample):,.1f}"
            f"{compile_text}"
        )


def measure_w1_limits() -> None:
    """Time W1 at N = 1e12, and a lower bound that only draws W1's normal variates."""
    workload = WORKLOADS["w1"]
    env = workload.env
    seed_count = workload.gpu_seeds if ON_GPU else workload.seeds
    chunk_size = 10**4 if ON_GPU else 128
    re_task_count = 66  # Each draws d noise variates, where an RT task draws r.
    variate_count = env.tau * env.r + re_task_count * env.d + (env.tau - re_task_count) * env.r

    @jax.jit
    @jax.vmap
    def sum_variates(replicate: jax.Array) -> jax.Array:
        return sample_normal(make_replicate_key(0, replicate), (variate_count,)).sum()

    def draw_chunk(rng: np.random.Generator, seed_count: int, env: Subspace) -> np.ndarray:
        return np.asarray(sum_variates(np.arange(seed_count)))

    runs = {
        N: partial(simulate_regrets, SeqRepL(), Subspace(N=float(N)), seed_count)
        for N in ("1e4", "1e12")
    }
    thread_count = 1 if ON_GPU else count_cores()
    runs["floor"] = partial(run_in_chunks, draw_chunk, env, seed_count, chunk_size, thread_count)
    runs["floor"]()
    seconds = measure_median_seconds(runs)
    print(f"  at N = 1e12 it takes {seconds['1e12'] / seconds['1e4']:.2f} times as long")
    print(f"  its normal variates alone: {seed_count * env.tau / seconds['floor']:.3g} tasks/s")


def measure_transfer_costs() -> None:
    """Print the time that holding an action saves, and the time that learning a prior adds."""
    w3_env = Arms(d=20, r=3, K=10, fresh=True, N=200, tau=100, noise=0.5)
    short_env, long_env = (Subspace(d=10, r=10, N=N, tau=1) for N in (1e4, 1e12))
    runs = {
        "plain": partial(simulate_regrets, LinTS(lam=1), short_env, 512),
        "lazy": partial(simulate_regrets, LinTS(lazy=0.1), short_env, 512),
        "long": partial(simulate_regrets, LinTS(lazy=0.1), long_env, 512),
        "none": partial(simulate_regrets, LinTS(prior="isotropic"), w3_env, 64),
        "learned": partial(simulate_regrets, LinTS(prior="learned"), w3_env, 64),
    }
    for run in runs.values():
        run()
    seconds = measure_median_seconds(runs)
    plain_ratio = seconds["plain"] / seconds["lazy"]
    long_ratio = seconds["long"] / seconds["lazy"]
    learned_ratio = seconds["learned"] / seconds["none"]
    print(f"  lazy takes {seconds['lazy']:.3f} s, and plain {plain_ratio:.1f} times as long")
    print(f"  at N = 1e12 it takes {long_ratio:.2f} times as long")
    print(f"  on W3 a learned prior takes {learned_ratio:.2f} times as long as none")


def measure_refit_costs() -> None:
    """Time the policies that refit most often, on W1, against `seqrepl`."""
    policies = SeqRepL(), AutoRepL(), BOSS(), BRESS()
    runs = {type(x).__name__: partial(simulate_regrets, x, Subspace(), 1024) for x in policies}
    for run in runs.values():
        run()
    seconds = measure_median_seconds(runs)
    for name, elapsed in seconds.items():
        print(f"  {name:8} {elapsed:5.2f} s, {elapsed / seconds['SeqRepL']:.1f} times SeqRepL's")


def measure_mabwiser() -> None:
    """Time one seed, since MABWiser does not batch. The arms are contexts of a single model."""
    from mabwiser.mab import MAB, LearningPolicy

    rng = np.random.default_rng(0)
    arms, theta = np.split(
        numpy_baselines.draw_unit_rows(rng, FIXED_ARMS.K + 1, FIXED_ARMS.d), [FIXED_ARMS.K]
    )
    model = MAB([0], LearningPolicy.LinUCB(alpha=3.0))
    model.fit([0], [0.0], np.zeros((1, FIXED_ARMS.d)))

    def run() -> None:
        for _ in range(int(FIXED_ARMS.N)):
            expectations = [scores[0] for scores in model.predict_expectations(arms)]
            arm = arms[np.argmax(expectations)]
            model.partial_fit([0], [arm @ theta[0] + rng.normal()], arm[None])

    print(f"  MABWiser, one seed: {FIXED_ARMS.N / measure_seconds(run):.3g} rounds/s")


def measure_scaling_command() -> None:
    """Time new processes of `repjax scaling`, with fits and report, against NumPy's simulation."""
    with tempfile.TemporaryDirectory() as directory:
        variables = os.environ | {"REPJAX_CACHE": f"{directory}/cache"}
        command_seconds = []
        for seed in "0", "1":
            output_directory = f"{directory}/{seed}"
            arguments = ["scaling", "--seed", seed, "--out", output_directory]
            command = [sys.executable, "-m", "repjax", *arguments]
            run = partial(subprocess.run, command, check=True, capture_output=True, env=variables)
            command_seconds.append(measure_seconds(run))
        # The results for smaller τ are prefixes of the longest run, so NumPy runs only that one.
        regret = repjax.load(output_directory).regret.isel(tau=-1)

    def run_numpy_sweep() -> None:
        axes = [regret[parameter].values.tolist() for parameter in ("d", "r", "N")]
        for cell in itertools.product(*axes):
            env = Subspace(*cell, tau=regret.tau.item())
            for name in regret.policy.values:
                baseline = getattr(numpy_baselines, f"run_{name}")
                numpy_regrets = run_in_chunks(baseline, env, regret.seed.size, 256, 1)
                repjax_regrets = regret.loc[name, *cell].values
                require_agreement(f"{name} at {cell}", numpy_regrets, repjax_regrets)

    numpy_seconds = measure_seconds(run_numpy_sweep)
    labels = "first run", "again, with another seed"
    for label, repjax_seconds in zip(labels, command_seconds, strict=True):
        print(
            f"  {label}: {repjax_seconds:.0f} s, NumPy on one thread {numpy_seconds:.0f} s: "
            f"{numpy_seconds / repjax_seconds:.1f}x"
        )


def main() -> None:
    benchmarks = {name: partial(compare_with_baselines, name) for name in WORKLOADS}
    benchmarks |= {
        "limits": measure_w1_limits,
        "transfer": measure_transfer_costs,
        "refits": measure_refit_costs,
        "mabwiser": measure_mabwiser,
    }
    benchmarks["scaling"] = measure_scaling_command
    names = sys.argv[1:] or list(benchmarks)
    if not set(names) <= benchmarks.keys():
        sys.exit(f"Unknown benchmark in {names}. Choose from: {', '.join(benchmarks)}")
    device = jax.devices()[0]
    print(f"JAX {jax.__version__} on {device.device_kind}, {count_cores()} cores")
    for name in names:
        print(name)
        with threadpool_limits(1):  # BLAS's own threads slow matrices this small.
            benchmarks[name]()
        print(f"  peak memory so far: {get_peak_gigabytes():.2f} GB")
    if ON_GPU:
        print(f"Peak memory of the GPU: {device.memory_stats()['peak_bytes_in_use'] / 1e9:.1f} GB")


if __name__ == "__main__":
    main()
