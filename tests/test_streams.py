"""Stored numbers that guard the stream version.

If a change alters them on purpose, increment `keys.STREAM_VERSION` and run this file as a script.
"""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from custom import create_builtin_policy

from repjax import envs, simulate
from repjax._config import registry
from repjax._xla.keys import STREAM_VERSION

STREAMS_FILE = Path(__file__).parent / "data" / f"streams-{STREAM_VERSION}.json"

SMALL = {"d": 6, "r": 2, "N": 400, "tau": 20}
TASK_OPTIONS = {"norm_max": 2, "off_subspace": 0.1, "condition": 2}
ARMS = envs.Arms(d=3, K=4, N=30, tau=2, fresh=True)
TASKS = np.cos(np.arange(24).reshape(6, 4) ** 2)
CASES = {
    "re": envs.Subspace(**SMALL, **TASK_OPTIONS),
    "seqrepl": envs.Subspace(**SMALL),
    "rt": envs.Subspace(**SMALL, noise_kind="rademacher"),
    "oracle": envs.Dataset(tasks=TASKS, r=2, order="shuffle"),
    "adarepl": envs.Switching(**SMALL, noise=0.3, kappa=0.9, outlier_rate=0.1),
    "seqrepl_told": envs.Switching(**SMALL),
    "boss": envs.Subspace(**SMALL),
    "bress": envs.Subspace(**SMALL),
    "autorepl": envs.Switching(**SMALL, noise=0.3),
    "e2tc": envs.Parallel(envs.Subspace(**SMALL)),
    "mlingreedy": envs.Parallel(replace(ARMS, r=1, tau=4)),
    "trace_norm": envs.Parallel(replace(ARMS, r=1, tau=4)),
    "club": envs.Arrivals(replace(ARMS, tau=6, clusters=2)),
    "hierts": envs.Arrivals(ARMS),
    "federated_linucb": envs.Arrivals(replace(ARMS, tau=6, clusters=1)),
    "pooled": envs.Arrivals(ARMS),
    "pege": envs.Dataset(tasks=TASKS, N=100, order="resample"),
    "phased_elimination": envs.Arms(d=3, K=6, N=3000, tau=2, noise=0.3),
    "linucb": ARMS,
    "lints": envs.Subspace(d=3, r=1, N=30, tau=2, noise_kind="uniform"),
    "e2d": ARMS,
    "random": ARMS,
    "wcst_rep": envs.WCST(),
    "tabular_q": envs.WCST(schedule="clinical"),
    "dqn": envs.WCST(rounds=40),
}
QUICK_NAMES = ("re", "seqrepl", "random")


POLICY_NAMES = [
    pytest.param(name, marks=[] if name in QUICK_NAMES else pytest.mark.slow)
    for name in registry.POLICIES
]


def compute_regrets(name, env=None):
    results = simulate(create_builtin_policy(name), env or CASES[name], seeds=32, seed=7)
    return results.regret.values[:4].tolist()


def scale_rewards(env, factor):
    base_env = env._base_env
    names = ["tasks"] if isinstance(base_env, envs.Dataset) else ["norm_min", "norm_max"]
    scaled_values = {name: factor * getattr(base_env, name) for name in ["noise", *names]}
    scaled_env = replace(base_env, **scaled_values)
    return scaled_env if base_env is env else type(env)(scaled_env)


@pytest.mark.parametrize("name", POLICY_NAMES)
def test_a_seed_gives_the_numbers_of_its_stream_version_in_any_unit_of_reward(name):
    stored = np.array(json.loads(STREAMS_FILE.read_text())[name])
    np.testing.assert_allclose(compute_regrets(name), stored, rtol=1e-3)
    if CASES[name]._base_env.problem.cards:
        return
    for factor in (0.01, 100):
        scaled_env = scale_rewards(CASES[name], factor)
        np.testing.assert_allclose(compute_regrets(name, scaled_env), factor * stored, rtol=1e-3)


if __name__ == "__main__":
    stored = json.loads(STREAMS_FILE.read_text()) if STREAMS_FILE.exists() else {}
    numbers = {name: stored.get(name) or compute_regrets(name) for name in CASES}
    lines = (f' "{name}": {json.dumps(values)}' for name, values in numbers.items())
    STREAMS_FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
