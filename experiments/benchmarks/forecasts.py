"""The time that a dry run forecasts for a cell, beside the time that the cell then takes."""

import sys
import warnings
from dataclasses import replace
from functools import partial

from measuring import measure_seconds

import repjax
from repjax import policies
from repjax.envs import Arms, Arrivals, Parallel, Subspace, Switching
from repjax.protocols import Environment, Policy
from repjax.simulation import Options, create_job
from repjax.simulation.runtime_estimation import build_runtime_models

FRESH_ARMS = Arms(d=10, r=2, K=10, fresh=True, N=1000, tau=20)
WORKLOADS: dict[str, tuple[Policy, Environment, int]] = {
    "seqrepl": (policies.SeqRepL(), Subspace(tau=4000), 2048),
    "adarepl": (policies.AdaRepL(), Switching(N=2000, noise=0.3), 4096),
    "autorepl": (policies.AutoRepL(), Subspace(), 1024),
    "boss": (policies.BOSS(), Subspace(), 512),
    "bress": (policies.BRESS(), Subspace(), 2048),
    "pege": (policies.PEGE(), Subspace(tau=400), 512),
    "pege_long": (policies.PEGE(), Subspace(N=1e9, tau=1), 512),
    "pege_wide": (policies.PEGE(), Subspace(d=100, N=1e6, tau=4), 512),
    "phased_elimination": (policies.PhasedElimination(), Arms(d=10, K=40, N=1e8, tau=4), 512),
    "lazy": (policies.LinTS(lazy=0.1), Subspace(d=10, N=1e9, tau=10), 512),
    "linucb": (policies.LinUCB(), FRESH_ARMS, 256),
    "mlingreedy": (policies.MLinGreedy(), Parallel(FRESH_ARMS), 256),
    "club": (policies.CLUB(), Arrivals(FRESH_ARMS), 64),
}
SHORTEST_OF_A_SWEEP = {"pege"}
"""These are forecast from the trials of a cell with 100 times the N."""


def compare_with_run(name: str) -> None:
    policy, env, seed_count = WORKLOADS[name]
    job = create_job(policy, [env], Options(seed_count))
    jobs = [job]
    if name in SHORTEST_OF_A_SWEEP:
        jobs.append(create_job(policy, [replace(env, N=100 * env.N)], Options(seed_count)))
    forecast_seconds = build_runtime_models(jobs)[job].predict_seconds(job, seed_count)
    run = partial(repjax.simulate, policy, env, seeds=seed_count)
    seconds = min(measure_seconds(run) for _ in range(2))  # The first also times trials.
    print(
        f"{name:20} forecast {forecast_seconds:5.1f} s, run {seconds:5.1f} s: "
        f"{forecast_seconds / seconds:.2f} times"
    )


def main() -> None:
    warnings.simplefilter("ignore", repjax.RepjaxWarning)
    for name in sys.argv[1:] or WORKLOADS:
        if name not in WORKLOADS:
            sys.exit(f"Unknown workload {name!r}. Choose from: {', '.join(WORKLOADS)}")
        compare_with_run(name)


if __name__ == "__main__":
    main()
