"""1000 random discounted MDPs under `vmap`, against a loop over quantecon, in one run."""

import os
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
import quantecon
from measuring import measure_median_seconds, measure_seconds
from quantecon.markov import DiscreteDP

from repjax.planning import TabularMDP, policy_iteration, value_iteration

MDP_COUNT = 1000
SHAPES = [(10, 4), (20, 4), (50, 5), (100, 5)]
DISCOUNT = 0.95
TOLERANCE = 1e-5
"""Relative to the largest value. It is requested of both libraries, and checked for both."""
TARGET_SPEEDUP = 10

REPJAX_SOLVERS = {
    "value_iteration": partial(value_iteration, tol=TOLERANCE),
    "policy_iteration": policy_iteration,
}
QUANTECON_OPTIONS = [
    {"method": "value_iteration"},
    {"method": "policy_iteration"},
    *({"method": "modified_policy_iteration", "k": k} for k in (0, 1, 2, 3, 5, 10, 20)),
]
Run = Callable[[], Any]


def solve_each(
    problems: list[DiscreteDP], epsilons: np.ndarray, options: dict[str, Any]
) -> list[Any]:
    return [
        problem.solve(epsilon=epsilon, max_iter=10_000, **options).v
        for problem, epsilon in zip(problems, epsilons, strict=False)
    ]


def select_quantecon_method(
    problems: list[DiscreteDP], exact_values: np.ndarray
) -> tuple[str, Run]:
    """Return the name and run of quantecon's fastest method. Building `problems` is not timed."""
    epsilons = 2 * TOLERANCE * np.abs(exact_values).max(axis=1)  # Values are within ε/2.

    def measure_method(options: dict[str, Any]) -> float:
        run = partial(solve_each, problems[:50], epsilons, options)
        return min(measure_seconds(run) for _ in range(5))

    best_options = min(QUANTECON_OPTIONS, key=measure_method)
    name = "quantecon " + ", ".join(f"{option}={value}" for option, value in best_options.items())
    return name.replace("method=", ""), partial(solve_each, problems, epsilons, best_options)


def compile_batched_solver(
    solver: Callable[..., Any], P: np.ndarray, R: np.ndarray
) -> tuple[Run, float]:
    """Return the compiled `solver`, with its input validation, and the seconds of compilation."""
    solve = jax.jit(jax.vmap(lambda P, R: solver(TabularMDP(P, R), DISCOUNT)))
    arrays = jax.block_until_ready(jax.device_put((P, R)))
    start = time.perf_counter()
    compiled = solve.lower(*arrays).compile()
    return lambda: compiled(*arrays).values, time.perf_counter() - start


def compare_solvers(S: int, A: int) -> None:
    rng = np.random.default_rng(0)
    P = rng.dirichlet(np.ones(S), (MDP_COUNT, S, A))
    R = rng.random((MDP_COUNT, S, A))
    problems = [
        DiscreteDP(rewards, transitions, DISCOUNT)
        for transitions, rewards in zip(P, R, strict=True)
    ]
    exact_values = np.array([problem.solve("policy_iteration").v for problem in problems])

    baseline_name, run = select_quantecon_method(problems, exact_values)
    runs = {baseline_name: run}
    suffixes = {baseline_name: ""}
    for name, solver in REPJAX_SOLVERS.items():
        runs[name], compile_seconds = compile_batched_solver(solver, P, R)
        suffixes[name] = f"compiling {compile_seconds:.1f} s"

    errors = {}
    for name, run in runs.items():  # Also the warm-up.
        absolute_errors = np.abs(np.asarray(run()) - exact_values).max(1)
        errors[name] = np.max(absolute_errors / np.abs(exact_values).max(1))
        if not errors[name] <= TOLERANCE:
            sys.exit(
                f"{name} has relative error {errors[name]:.1e}, above the tolerance {TOLERANCE}."
            )
    seconds = measure_median_seconds(runs)

    print(f"S = {S}, A = {A}")
    for name, elapsed in seconds.items():
        print(
            f"  {name:42} {1000 * elapsed:7.1f} ms  "
            f"{seconds[baseline_name] / elapsed:5.1f}x  "
            f"error {errors[name]:.0e}  {suffixes[name]}"
        )
    speedup = seconds[baseline_name] / min(seconds[name] for name in REPJAX_SOLVERS)
    print(
        f"  the target of {TARGET_SPEEDUP}x is {'met' if speedup >= TARGET_SPEEDUP else 'missed'}"
    )


def main() -> None:
    print(
        f"JAX {jax.__version__} on {jax.devices()[0].device_kind} in "
        f"{jax.dtypes.canonicalize_dtype(float)}, quantecon {quantecon.__version__} in float64, "
        f"{os.cpu_count()} cores; {MDP_COUNT} MDPs, discount {DISCOUNT}"
    )
    for S, A in SHAPES:
        compare_solvers(S, A)


if __name__ == "__main__":
    main()
