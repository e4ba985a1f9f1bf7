"""Cells of few seeds share calls, and no result shows that they do."""

import os
import subprocess
import sys
import warnings

import jax
import numpy as np
import pytest
import xarray as xr
from agreement import assert_same_results
from custom import FirstAxis, create_builtin_policy
from hypothesis import given
from hypothesis import strategies as st
from test_streams import CASES

from repjax import SimulationError, load, run_sweep, simulate
from repjax.envs import Arms, Arrivals, Parallel, Subspace
from repjax.policies import LinTS, SeqRepL
from repjax.simulation import CompiledJob, batching
from repjax.simulation.batch_execution import BatchItem, split_into_calls
from repjax.sweep.batches import merge_into_batches
from repjax.sweep.dry_run import format_dry_run
from repjax.sweep.run import Sweep
from repjax.sweep.spec import read_spec
from repjax.sweep.store.result_chunks import ChunkStore
from repjax.sweep.units import Shard, list_pending_units

SEED_COUNT = 3
NOISES = [0.1, 0.5, 2.0, 7.0]
TASK_SPEC = {
    "seeds": SEED_COUNT,
    "env": {
        "name": "subspace",
        "d": 6,
        "r": 2,
        "noise": NOISES,
        "N": [9, 400, 1e9],
        "tau": [7, 20],
    },
    "policy": [{"name": "seqrepl"}],
}
ARMS = Arms(d=3, K=4, N=40, tau=2)
SCALES = [0.1, 0.3, 1.0, 3.0, 10.0]
ROUND_SPEC = {"seeds": SEED_COUNT, "env": ARMS, "policy": [{"name": "lints", "v": SCALES}]}


def run_quietly(spec, out=None, **options):
    return run_sweep(spec, out, progress=False, **options)


def count_batch_members(spec):
    """Return the number of jobs in each unit that a sweep would run, which is 0 without a batch."""
    sweep = Sweep(read_spec(spec))
    units = list_pending_units(sweep.plan, sweep.hashes, ChunkStore(None), Shard())
    return sorted(len(unit.members) for unit in merge_into_batches(units))


def assert_cell_matches(cell, expected):
    for name in set(expected.data_vars) - {"outside_theorem"}:
        actual = cell[name].values[tuple(map(slice, expected[name].shape))]
        np.testing.assert_allclose(actual, expected[name], rtol=1e-7, atol=1e-7, err_msg=name)


@pytest.fixture
def batched_calls(monkeypatch):
    """A log of the replicates in each call that cells share."""
    log = []
    run_lanes = CompiledJob.run_lanes

    def run_and_log(compiled, lane_arguments, replicates):
        log.append(replicates)
        return run_lanes(compiled, lane_arguments, replicates)

    monkeypatch.setattr(CompiledJob, "run_lanes", run_and_log)
    return log


def test_batched_cells_on_the_task_engine_equal_simulate(batched_calls):
    results = run_quietly(TASK_SPEC | {"dtype": "float64"}).isel(policy=0)
    assert len(batched_calls) == 2  # Twelve jobs of three seeds, in calls of 32 lanes.
    for noise, N, tau in [(0.1, 9, 20), (0.5, 1e9, 20), (2.0, 400, 7), (7.0, 1e9, 7)]:
        env = Subspace(d=6, r=2, N=N, tau=tau, noise=noise)
        expected = simulate(SeqRepL(), env, seeds=SEED_COUNT, dtype="float64")
        assert_cell_matches(results.sel(noise=noise, N=N, tau=tau), expected)


@pytest.mark.parametrize(
    "env",
    [
        ARMS,
        pytest.param(Parallel(ARMS), marks=pytest.mark.slow),
        pytest.param(Arrivals(ARMS), marks=pytest.mark.slow),
    ],
    ids=["sequence", "parallel", "arrivals"],
)
def test_batched_cells_on_the_round_engine_equal_simulate(env, batched_calls):
    results = run_quietly(ROUND_SPEC | {"env": env, "dtype": "float64"})
    assert len(batched_calls) == 1
    for index, v in enumerate(SCALES):
        expected = simulate(LinTS(v=v), env, seeds=SEED_COUNT, dtype="float64")
        assert_cell_matches(results.isel(policy=index), expected)


@pytest.mark.parametrize(
    "spec",
    [
        pytest.param(TASK_SPEC, id="quick"),
        pytest.param(TASK_SPEC, id="tasks", marks=[pytest.mark.slow, pytest.mark.optimised]),
        pytest.param(ROUND_SPEC, id="rounds", marks=[pytest.mark.slow, pytest.mark.optimised]),
    ],
)
def test_a_resumed_sweep_is_identical_to_an_uninterrupted_one(spec, tmp_path, batched_calls):
    expected = run_quietly(spec, tmp_path)
    chunk_paths = sorted((tmp_path / "pieces").iterdir())
    for missing_paths in chunk_paths[1::3], chunk_paths[:1]:
        batched_calls.clear()
        for path in missing_paths:
            path.unlink()
        xr.testing.assert_identical(run_quietly(spec, tmp_path), expected)
        assert len(batched_calls) == 1


def test_a_cell_with_an_invalid_action_fails_alone(tmp_path, batched_calls):
    policies = [FirstAxis(scale=scale) for scale in (0.0, 0.5, 2.0, 1.0)]
    spec = {"seeds": SEED_COUNT, "env": Subspace(d=1, r=1, N=9, tau=2), "policy": policies}
    with pytest.raises(SimulationError, match=r"(?s)Failed in 1 of the cells.*nan in replicate 0"):
        run_quietly(spec, tmp_path)
    regret = load(tmp_path).regret
    assert len(batched_calls) == 1
    assert regret.isnull().all("seed").values.tolist() == [False, False, True, False]
    np.testing.assert_allclose(regret[0], 18, rtol=1e-6)


def test_tuning_chooses_the_same_values_with_and_without_batches(monkeypatch, batched_calls):
    policy = {"name": "lints", "v": SCALES, "tune": True}
    spec = ROUND_SPEC | {"policy": [policy], "tune_seeds": 5, "dtype": "float64"}
    with warnings.catch_warnings(action="ignore"):
        results = run_quietly(spec)
        assert len(batched_calls) == 2  # The trials, and then the chosen value.
        monkeypatch.setattr(batching, "MIN_GROUP_SIZE", 99)
        expected = run_quietly(spec)
    assert len(batched_calls) == 2
    assert results.tuned_v == expected.tuned_v
    np.testing.assert_allclose(results.regret, expected.regret, rtol=1e-9)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, [5]),
        ({"seeds": 1024}, [0] * 5),
        ({"policy": [{"name": "lints", "v": SCALES[:3]}]}, [0] * 3),
        ({"policy": [{"name": "lints", "lazy": SCALES}]}, [0] * 5),
        ({"env": {"name": "arms", "d": 3, "K": 4, "tau": 2, "N": [40, 4000]}}, [5, 5]),
        ({"env": Subspace(d=6, r=2), "policy": [{"name": "seqrepl", "c1": [1, 2, 3, 4]}]}, [0] * 4),
    ],
    ids=["few seeds", "many seeds", "few cells", "held actions", "two lengths", "four schedules"],
)
def test_only_small_cells_of_equal_length_share_calls(changes, expected):
    assert count_batch_members(ROUND_SPEC | changes) == expected


def test_a_policy_with_a_batching_rule_of_its_own_shares_no_call():
    @jax.custom_batching.custom_vmap
    def pass_through(x):
        return x

    pass_through.def_vmap(lambda size, is_batched, x: (x, is_batched[0]))

    class CustomRule(FirstAxis):
        def act(self, state, observation, key):
            return pass_through(super().act(state, observation, key))

    spec = {"seeds": SEED_COUNT, "env": Subspace(d=1, r=1, N=9, tau=2)}
    for policy_class, expected in (FirstAxis, [4]), (CustomRule, [0] * 4):
        policies = [policy_class(scale=scale) for scale in (0.1, 0.2, 0.3, 0.4)]
        assert count_batch_members(spec | {"policy": policies}) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "rt",
        "seqrepl_told",
        "bress",
        "linucb",
        "mlingreedy",
        "trace_norm",
        "club",
        "hierts",
        "federated_linucb",
    ],
)
def test_built_in_policies_give_the_same_regret_in_a_batch(name, batched_calls):
    policy = create_builtin_policy(name)
    spec = {"seeds": SEED_COUNT, "env": CASES[name], "policy": [policy], "dtype": "float64"}
    cells = [{"noise": noise} for noise in (0.1, 0.2, 0.3, 0.5)]
    regret = run_quietly(spec | {"cell": cells}).regret
    assert len(batched_calls) == 1
    expected = run_quietly(spec | {"cell": cells[2:]}).regret
    assert len(batched_calls) == 1
    np.testing.assert_allclose(regret[:, 2:], expected, rtol=1e-6)


def test_the_dry_run_divides_a_call_among_its_cells(monkeypatch):
    monkeypatch.setattr(CompiledJob, "time_trial", lambda _, task_count, N: 5.0 * task_count)
    rows = format_dry_run(read_spec(ROUND_SPEC), None, Shard()).splitlines()[1:6]
    assert sum(float(row.split()[-1]) for row in rows) == pytest.approx(5.0 * ARMS.tau, abs=0.1)


@given(st.lists(st.integers(1, 8), min_size=1, max_size=30), st.integers(8, 40))
def test_calls_contain_each_item_once_and_fit_their_lanes(seed_counts, lane_count):
    items = [BatchItem(None, range(seed_count)) for seed_count in seed_counts]
    calls = [seed_counts[call] for call in split_into_calls(items, lane_count)]
    assert [seed_count for call in calls for seed_count in call] == seed_counts
    assert all(0 < sum(call) <= lane_count for call in calls)


@pytest.mark.slow
@pytest.mark.optimised
def test_a_worker_gives_the_results_of_this_process():
    xr.testing.assert_identical(run_quietly(TASK_SPEC, workers=1), run_quietly(TASK_SPEC))


@pytest.mark.slow
@pytest.mark.optimised
def test_three_devices_share_a_batch(tmp_path):
    code = f"import repjax; repjax.run_sweep({TASK_SPEC}, {str(tmp_path)!r}, progress=False)"
    variables = os.environ | {"JAX_NUM_CPU_DEVICES": "3", "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", code], env=variables, check=True)
    assert_same_results(load(tmp_path), run_quietly(TASK_SPEC), rtol=1e-3)
