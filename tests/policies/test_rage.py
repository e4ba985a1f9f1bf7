import ast
import importlib
import inspect

import numpy as np
import pytest
from agreement import assert_same_distribution
from rage_rule import compute_phase_length, eliminate_arms

from repjax import ImpossibleError, simulate, trace
from repjax.envs import Arms, Dataset, Parallel, Subspace
from repjax.policies import RAGE, rage

METRICS = ["sample_count", "identification_error"]
slow = pytest.mark.slow


def make_authors_instance(d, omega, **parameters):
    arms = np.vstack([np.eye(d), np.pad([np.cos(omega), np.sin(omega)], (0, d - 2))])
    return Dataset(**{"tasks": 2 * np.eye(1, d), "arms": arms, "r": 1, "N": 1e9} | parameters)


@slow
@pytest.mark.parametrize("in_subspace", [False, True])
def test_each_phase_follows_the_numpy_rule(in_subspace):
    env = Arms(d=4, r=2, K=7, N=20_000, noise=0.4, norm_min=2, norm_max=2)

    def watch(state):
        features = state.carry.memory.features
        return {"level": state.note.level, "active": state.note.is_active, "features": features}

    stop_count = 0
    for replicate in range(4):
        policy = RAGE(delta=0.1, in_subspace=in_subspace)
        rounds = trace(policy, env, replicate=replicate, watch=watch, dtype="float64").isel(task=0)
        rounds = rounds.isel(round=rounds.played.values)
        arms = rounds.arms.values[0]
        features = rounds.features.values[0]
        # The features must be projections that keep every arm's mean.
        assert features.shape == (7, 2 if in_subspace else 4)
        assert np.linalg.lstsq(features, arms @ rounds.theta.values[0])[1] < 1e-20
        is_active = np.ones(7, bool)
        for level, phase in rounds.groupby("level"):
            np.testing.assert_array_equal(phase.active[0], is_active)
            if phase["round"][-1] == env.N:
                break
            length = compute_phase_length(features, is_active, level, 0.4, 2, 0.1)
            assert 0.999 * length <= phase["round"].size <= 1.02 * length + 7
            actions = features[(phase.action.values @ arms.T).argmax(axis=1)]
            rewards = phase.reward.values
            is_active = eliminate_arms(features, is_active, level, actions, rewards, 0.4, 0.1)
        else:
            assert is_active.sum() == 1
            stop_count += 1
    assert stop_count >= 2


@slow
@pytest.mark.parametrize(("d", "omega", "expected"), [(5, 0.1, 6730), (10, 0.01, 885_000)])
def test_sample_count_on_the_authors_instance_matches_its_reference(d, omega, expected):
    run = simulate(RAGE(), make_authors_instance(d, omega), seeds=1500, metrics=METRICS)
    assert run.attrs["engine"] == "tasks"
    assert run.sample_count.mean() == pytest.approx(expected, rel=0.1)
    assert run.identification_error.mean() < 0.05


@slow
def test_engines_precisions_and_orders_of_play_agree():
    env = make_authors_instance(3, 0.4, N=1e5, tau=2, order="resample")
    expected = simulate(RAGE(), env, seeds=512, metrics=METRICS).sample_count
    for other_env, options in (env, {"engine": "rounds"}), (Parallel(env), {"dtype": "float64"}):
        run = simulate(RAGE(), other_env, seeds=512, seed=1, metrics=METRICS, **options)
        assert_same_distribution(run.sample_count, expected)


@slow
def test_ties_duplicates_and_short_tasks_end_with_a_best_arm():
    def run_on(arms, **parameters):
        env = Dataset(**{"tasks": [[1.0, 0]], "arms": arms, "r": 1, "N": 1e12} | parameters)
        run = simulate(RAGE(), env, seeds=64, metrics=METRICS)
        assert run.identification_error.max() == 0
        return run.sample_count

    np.testing.assert_allclose(run_on([[0.5, 0.5], [0.5, -0.5], [0, 1]]), 1e12, rtol=1e-5)
    assert run_on([[1, 0], [1, 0], [0, 1]]).max() < 1e4
    assert (run_on([[1, 0], [0.999, 0.01], [0, 1]], noise=0) == 3).all()
    assert (run_on([[1, 0], [0, 1], [-1, 0]], noise=0.1, N=3) == 3).all()
    assert (run_on([[1, 0]] * 3) == 0).all()


def test_rage_rejects_problems_without_few_fixed_arms():
    for env, message in [
        (Subspace(), "RAGE needs fixed arms"),
        (Arms(fresh=True), "RAGE pulls the same arms many times"),
        (Arms(K=1001), "K = 1001 has too many pairs"),
    ]:
        with pytest.raises(ImpossibleError, match=message):
            simulate(RAGE(), env)


def test_rage_imports_only_public_names():
    imports = [x for x in ast.parse(inspect.getsource(rage)).body if getattr(x, "level", 0)]
    assert imports
    for node in imports:
        module = "repjax" if node.module == "errors" else f"repjax.{node.module}"
        assert {alias.name for alias in node.names} <= set(importlib.import_module(module).__all__)
