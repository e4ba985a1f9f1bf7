import json
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from agreement import (
    assert_mean,
    assert_same_distribution,
    assert_same_results,
    compute_standard_error,
)

import repjax
from repjax.envs import (
    WCST,
    Arms,
    Dataset,
    Gaussian,
    Labelled,
    Parallel,
    Ratings,
    Subspace,
    Switching,
)
from repjax.policies import E2TC, PEGE, RE, LinTS, MLinGreedy, Oracle, Random, SeqRepL
from repjax.protocols import ParallelPolicy, Policy
from repjax.testing import check_policy

SMALL_ENV = Subspace(d=4, r=2, N=150, tau=11)
slow = pytest.mark.slow


class SignState(NamedTuple):
    round_count: jax.Array
    mean_rewards: jax.Array


class SignCommitting(ParallelPolicy):
    """Every task plays the first axis for ten rounds, and then that axis or its opposite."""

    def init(self, key):
        return SignState(jnp.zeros(()), jnp.zeros(self.problem.tau))

    def act(self, state, observation, key):
        signs = jnp.where((state.round_count >= 10) & (state.mean_rewards < 0), -1, 1)
        return signs[:, None] * jnp.eye(self.problem.d)[0]

    def hold(self, state, action):
        return jnp.where(state.round_count < 10, 10, self.problem.N)

    def step_held(self, state, action, reward, pulls):
        return SignState(state.round_count + pulls, reward)


class FirstArm(ParallelPolicy):
    def init(self, key):
        return None

    def act(self, state, observation, key):
        return observation[:, 0]


@pytest.mark.parametrize(
    ("policy", "N"),
    [
        (RE(), 1e12),
        (LinTS(), 150),
        pytest.param(LinTS(lazy=0.5), 1e12, marks=slow),
        pytest.param(Oracle(), 150, marks=slow),
        pytest.param(PEGE(), 1e4, marks=slow),
    ],
)
def test_copies_of_a_memoryless_policy_have_its_sequential_regret(policy, N):
    env = replace(SMALL_ENV, N=N)
    parallel = repjax.simulate(policy, Parallel(env), seeds=32)
    sequential = repjax.simulate(policy, env, seeds=32)
    assert parallel.engine == sequential.engine
    assert set(sequential.variables) < set(parallel.variables)
    assert json.loads(parallel.env)["parallel"] is True
    regret_names = {"regret", "regret_by_phase", "first_task_curve", "regret_last_task_curve"}
    for name in regret_names & set(sequential):
        # A lazy policy's rounding can change a hold, and so the draws after it.
        if getattr(policy, "lazy", None):
            assert_same_distribution(parallel[name], sequential[name])
        else:
            np.testing.assert_allclose(parallel[name], sequential[name], rtol=1e-4)
    assert parallel.checkpoint_round[[0, -1]].values.tolist() == [1, N]
    assert (parallel.regret_curve.diff("checkpoint") > 0).all()


def test_copies_learn_nothing_from_each_other():
    """SeqRepL's first task is RE's."""
    env = Parallel(replace(SMALL_ENV, N=1e12))
    np.testing.assert_allclose(
        repjax.simulate(SeqRepL(), env, seeds=32).regret,
        repjax.simulate(RE(), env, seeds=32).regret,
        rtol=1e-4,
    )


@slow
@pytest.mark.parametrize(
    "policy", [RE(), PEGE(), LinTS(lazy=0.5), SignCommitting(), E2TC()], ids=type
)
def test_both_engines_give_the_same_curve_over_the_rounds(policy):
    task_results, round_results = (
        repjax.simulate(policy, Parallel(SMALL_ENV), seeds=512, engine=engine)
        for engine in ("tasks", "rounds")
    )
    assert_same_distribution(task_results.regret, round_results.regret)
    errors = np.hypot(task_results.regret_curve_se, round_results.regret_curve_se)
    assert (abs(task_results.regret_curve - round_results.regret_curve) < 4.5 * errors).all()


def test_a_policy_that_holds_has_the_regret_of_its_closed_form():
    thetas = np.array([[0.6, 0.8], [-1.0, 0.0], [0.0, 2.0]])
    env = Parallel(Dataset(tasks=thetas, N=1e12, noise=1e-3, r=1))
    checkpoints = np.array([3, 10, 11, 10**6, 10**12])
    norms = np.linalg.norm(thetas, axis=1)
    exploration_regret = np.sum(norms - thetas[:, 0])
    commitment_regret = np.sum(norms - abs(thetas[:, 0]))
    expected = exploration_regret * np.minimum(checkpoints, 10)
    expected += commitment_regret * np.maximum(checkpoints - 10, 0)

    run_seed = jax.jit(
        lambda key: repjax.rollout(SignCommitting(), env, key, checkpoints=checkpoints)
    )
    actual = run_seed(jax.random.key(0))
    np.testing.assert_allclose(actual.curve, expected, rtol=1e-5)
    np.testing.assert_allclose(actual.regret, expected[-1], rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("policy", [E2TC(), LinTS(prior="learned")])
def test_a_trace_sums_to_the_curves(policy):
    env = Parallel(SMALL_ENV)
    results = repjax.simulate(policy, env, seeds=1, engine="rounds")
    trace = repjax.trace(policy, env)
    assert trace.action.dims == ("task", "round", "d")
    cumulative_regret = trace.regret.cumsum("round")
    rounds = results.checkpoint_round.values.astype(int)
    np.testing.assert_allclose(
        cumulative_regret.sum("task").sel(round=rounds), results.regret_curve, rtol=1e-4
    )
    steps = results["round"].dropna("step").values.astype(int)
    for task, name in ((1, "first_task_curve"), (11, "regret_last_task_curve")):
        expected = cumulative_regret.sel(task=task, round=steps)
        np.testing.assert_allclose(results[name].dropna("step"), expected, rtol=1e-4)
    subset = repjax.trace(policy, env, tasks=[3, 7])
    np.testing.assert_allclose(subset.reward, trace.reward.sel(task=[3, 7]), atol=1e-5)


def create_envs():
    rng = np.random.default_rng(0)
    ratings = [(user, item, rng.integers(5)) for user in range(30) for item in range(12)]
    sizes = {"N": 30, "tau": 6}
    return {
        "fresh": Arms(d=4, r=2, K=3, fresh=True, **sizes),
        "fixed": Arms(d=4, r=2, K=3, **sizes),
        "gaussian": Gaussian(d=4, K=3, fresh=True, **sizes),
        "dataset": Dataset(tasks=rng.normal(size=(9, 4)), arms=np.eye(4), order="shuffle", **sizes),
        "ratings": Ratings(ratings=pd.DataFrame(ratings), columns=[1, 2, 3], d=4, K=3, **sizes),
        "labelled": Labelled(
            features=rng.normal(size=(40, 4)), labels=np.arange(40) % 4, K=3, **sizes
        ),
    }


@slow
@pytest.mark.parametrize("name", create_envs())
def test_every_environment_gives_the_same_regret_in_parallel_and_in_sequence(name):
    env = create_envs()[name]
    sequential_regret = repjax.simulate(Random(), env, seeds=1024).regret
    # Where the arms are redrawn in each round, the first arm is a random one.
    for policy in [Random()] if name in ("dataset", "fixed") else [Random(), FirstArm()]:
        assert_same_distribution(
            repjax.simulate(policy, Parallel(env), seeds=1024, seed=1).regret, sequential_regret
        )
    if name == "fixed":  # One random arm throughout has the same mean, and a larger variance.
        first = repjax.simulate(FirstArm(), Parallel(env), seeds=1024, seed=1).regret
        assert_mean(
            first, sequential_regret.mean().item(), compute_standard_error(sequential_regret)
        )
    check_policy(MLinGreedy(), Parallel(env))


@pytest.mark.parametrize("policy", [FirstArm(), pytest.param(Random(), marks=slow)])
def test_no_two_tasks_share_fresh_arms(policy):
    trace = repjax.trace(policy, Parallel(Arms(d=3, K=1, fresh=True, N=4, tau=5)))
    assert len(np.unique(trace.action.values.reshape(20, 3), axis=0)) == 20


def test_parallel_tasks_equal_the_sequential_tasks():
    class Axis(Policy):
        def init(self, key):
            return None

        def act(self, state, observation, key):
            return jnp.eye(self.problem.d)[0]

    env = replace(SMALL_ENV, N=5)
    np.testing.assert_allclose(
        repjax.trace(SignCommitting(), Parallel(env)).regret,
        repjax.trace(Axis(), env).regret,
        rtol=1e-5,
    )


@slow
def test_check_policy_detects_the_errors_of_a_parallel_policy():
    class TooLong(SignCommitting):
        def act(self, state, observation, key):
            return 2 * super().act(state, observation, key)

    class OneRow(SignCommitting):
        def act(self, state, observation, key):
            return super().act(state, observation, key)[0]

    check_policy(SignCommitting())
    check_policy(RE(), Parallel(SMALL_ENV))
    for policy, message in ((TooLong(), "NaN|nan|unit ball"), (OneRow(), r"\[tau, d\]")):
        with pytest.raises(AssertionError, match=message):
            check_policy(policy)


def test_an_invalid_combination_is_rejected_with_the_fix():
    with pytest.raises(repjax.ImpossibleError, match="parallel = true"):
        repjax.simulate(E2TC(), SMALL_ENV)
    for env in (Switching(), WCST()):
        with pytest.raises(repjax.ImpossibleError, match="Leave parallel out"):
            Parallel(env)
    for env in ("subspace", Parallel(SMALL_ENV)):
        with pytest.raises(repjax.InputError, match="come in sequence"):
            Parallel(env)
    huge = {"name": "arms", "d": 1000, "r": 2, "tau": 10**7, "fresh": True, "parallel": True}
    with pytest.raises(repjax.InputError, match=r"GB of memory.*Lower tau or d"):
        repjax.run_sweep({"env": huge, "policy": [{"name": "mlingreedy"}]})
    with pytest.raises(repjax.InputError, match="parallel = 1 must be true or false"):
        repjax.run_sweep({"env": {"name": "arms", "parallel": 1}, "policy": [RE()]})


@slow
def test_a_sweep_over_both_orders_resumes_tunes_and_reports(tmp_path, run_cli):
    env = {"name": "subspace", "d": 4, "r": 2, "N": [1e4, 1e6, 1e8], "tau": [11, 30]}
    spec = {
        "seeds": 16,
        "env": env | {"parallel": [False, True]},
        "policy": [{"name": "e2tc", "c1": [1e-6, 1, 30], "tune": True}, {"name": "re"}],
    }
    with pytest.warns(repjax.RepjaxWarning, match="parallel = true"):
        repjax.run_sweep(spec, tmp_path / "a", progress=False)
        results = repjax.run_sweep(spec | {"seeds": 32}, tmp_path / "a", progress=False)
    assert_same_results(repjax.load(tmp_path / "a"), results)
    e2tc, re = (results.sel(policy=name) for name in ("e2tc", "re"))
    assert e2tc.skipped.sel(parallel=False).all() and (e2tc.tuned_c1.sel(parallel=True) == 1).all()
    np.testing.assert_allclose(*re.regret.transpose("parallel", ...), rtol=1e-4)
    # Each τ is a separate run, and equals the run of the same environment given as an object.
    single_cell = repjax.run_sweep(
        {"seeds": 32, "env": Parallel(replace(SMALL_ENV, N=1e6)), "policy": E2TC()}
    )
    assert single_cell.parallel and single_cell.tau == 11
    cell = e2tc.sel(parallel=True, N=1e6, tau=11)
    np.testing.assert_allclose(single_cell.regret[0], cell.regret, rtol=1e-5)
    assert repjax.fit_scaling(results, "e2tc").power_law["N"].value == pytest.approx(0.5, abs=0.03)
    ax = repjax.report.plot_curves(results, at={"parallel": True, "N": 1e6})
    assert ax.get_xlabel() == "rounds played" and np.nanmax(ax.lines[0].get_xdata()) == 1e6
    assert run_cli("report", "a").returncode == 0
    assert "e2tc" in json.loads((tmp_path / "a/fit.json").read_text())
    assert run_cli("export", "a", "a.csv").returncode == 0


class CountingPulls(ParallelPolicy):
    def init(self, key):
        return jnp.zeros(())

    def act(self, state, observation, key):
        return jnp.zeros(self._action_shape)

    def hold(self, state, action):
        return 7

    def step_held(self, state, action, reward, pulls):
        return state + pulls

    def diagnostics(self, state):
        return {"learned_from": state}


@pytest.mark.parametrize("engine", ["tasks", pytest.param("rounds", marks=slow)])
def test_diagnostics_are_recorded_at_each_checkpoint(engine):
    results = repjax.simulate(CountingPulls(), Parallel(SMALL_ENV), seeds=2, engine=engine)
    rounds = results.checkpoint_round
    expected = np.where(rounds == 150, 150, rounds // 7 * 7)
    np.testing.assert_array_equal(results.learned_from_curve, expected)
    if engine == "rounds":
        for policy in repjax.policies.RT(eps=0.3), LinTS(prior="told"):
            copies = repjax.simulate(policy, Parallel(SMALL_ENV), seeds=2)
            np.testing.assert_allclose(copies.subspace_error_curve, policy.eps, atol=1e-5)
