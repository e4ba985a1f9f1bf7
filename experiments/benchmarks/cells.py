"""Stored sweeps of 256 cells with few seeds, beside one `simulate` call with as many seeds."""

import sys
import tempfile
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from measuring import measure_median_seconds, measure_seconds

import repjax
from repjax import envs, policies
from repjax.protocols import Environment, Policy

CELL_COUNT = 256


class Workload(NamedTuple):
    spec: dict[str, Any]
    policy: Policy
    env: Environment
    """This and `policy` are a typical cell of `spec`."""


def build_workloads() -> dict[str, Workload]:
    arms = envs.Arms(d=10, K=20, N=2000)
    v_grid = [{"name": "lints", "v": np.linspace(0.1, 1, CELL_COUNT).tolist()}]
    c1_grid = [{"name": "seqrepl", "c1": np.linspace(1, 8, CELL_COUNT).tolist()}]
    noise_and_N = {
        "name": "subspace",
        "noise": np.linspace(0.5, 2, 16).tolist(),
        "N": np.geomspace(1e4, 1e8, 16).round().tolist(),
    }
    seqrepl = policies.SeqRepL()
    w1 = envs.Subspace()
    return {
        "lints_v": Workload({"seeds": 4, "env": arms, "policy": v_grid}, policies.LinTS(), arms),
        "seqrepl_noise_N": Workload(
            {"seeds": 16, "env": noise_and_N, "policy": [seqrepl]}, seqrepl, w1
        ),
        "seqrepl_c1": Workload({"seeds": 16, "env": w1, "policy": c1_grid}, seqrepl, w1),
    }


def run_stored_sweep(spec: dict[str, Any]) -> None:
    with tempfile.TemporaryDirectory() as output_directory:
        repjax.run_sweep(spec, output_directory, progress=False)


def compare_with_simulate(name: str, workload: Workload) -> None:
    seed_count = CELL_COUNT * workload.spec["seeds"]
    runs = {
        "sweep": partial(run_stored_sweep, workload.spec),
        "simulate": partial(repjax.simulate, workload.policy, workload.env, seeds=seed_count),
    }
    cold_seconds = {label: measure_seconds(run) for label, run in runs.items()}
    seconds = measure_median_seconds(runs)
    print(
        f"{name:16} sweep {seconds['sweep']:.2f} s, simulate {seconds['simulate']:.2f} s: "
        f"{seconds['sweep'] / seconds['simulate']:.1f} times as long; "
        f"compiling {cold_seconds['sweep'] - seconds['sweep']:.1f} s"
    )


def main() -> None:
    workloads = build_workloads()
    for name in sys.argv[1:] or workloads:
        if name not in workloads:
            sys.exit(f"Name workloads from: {', '.join(workloads)}")
        compare_with_simulate(name, workloads[name])


if __name__ == "__main__":
    main()
