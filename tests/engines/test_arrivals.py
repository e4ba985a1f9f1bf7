import json
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from agreement import assert_mean, assert_same_distribution, assert_same_results
from scipy import stats
from sklearn.metrics import adjusted_rand_score
from test_parallel import create_envs

import repjax
from repjax.engines.cluster_agreement import score_clusters
from repjax.envs import WCST, Arms, Arrivals, Drifting, Parallel, Subspace, Switching
from repjax.policies import CLUB, E2TC, RE, HierTS, LinTS, LinUCB, Pooled, Random
from repjax.protocols import ArrivalPolicy, HeldPolicy, Policy, Wrapper
from repjax.testing import check_policy

SMALL_ENV = Subspace(d=3, r=2, N=20, tau=7, clusters=3)
slow = pytest.mark.slow


class CountingState(NamedTuple):
    round_count: int
    reward_sum: float
    key: jax.Array


class Counting(Policy):
    """Cycles through the axes. Its `reward_sum` starts as a Python int."""

    def init(self, key):
        return CountingState(0, 0, key)

    def act(self, state, observation, key):
        return jnp.eye(self.problem.d)[state.round_count % self.problem.d]

    def step(self, state, observation, action, reward):
        next_key = jax.random.fold_in(state.key, 0)
        return CountingState(state.round_count + 1, state.reward_sum + reward, next_key)

    def diagnostics(self, state):
        return {"round_count": state.round_count, "reward_sum": state.reward_sum}


class ByParity(ArrivalPolicy):
    axis: int = 0

    def init(self, key):
        return None

    def act(self, state, observation, key):
        return jnp.eye(self.problem.d)[(observation[0] + self.axis) % 2]

    def diagnostics(self, state):
        return {"clusters": jnp.arange(self.problem.tau) % 2}


def recover_thetas(env):
    """Without noise, the first d rewards of a task are its θ."""
    trace = repjax.trace(Counting(), env)
    if "task" in trace.dims:
        return trace.reward.values[:, :3]
    return np.array([task_rewards.values[:3] for _, task_rewards in trace.reward.groupby("task")])


def test_each_copy_sees_only_its_tasks_rounds_and_the_curves_sum_over_tasks():
    env = Arrivals(SMALL_ENV)
    trace = repjax.trace(Counting(), env, watch=lambda state: {"round_count": state.round_count})
    assert trace.action.dims == ("round", "d") and trace.sizes["round"] == 140
    for _, task_trace in trace.groupby("task"):
        np.testing.assert_array_equal(task_trace.round_count, np.arange(task_trace.sizes["round"]))
    results = repjax.simulate(Counting(), env, seeds=1)
    rounds = results.checkpoint_round.values.astype(int)
    assert rounds[-1] == 140 and json.loads(results.env)["arrivals"] is True
    for name, values in (("regret", trace.regret), ("reward_sum", trace.reward / 7)):
        expected = values.cumsum().sel(round=rounds)
        np.testing.assert_allclose(results[f"{name}_curve"], expected, rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(results.round_count_curve, rounds / 7, rtol=1e-6)


@slow
@pytest.mark.parametrize(("skew", "sizes"), [(0, [2, 2, 3]), (2, [1, 1, 5])])
def test_a_seed_has_the_same_clusters_in_all_three_orders(skew, sizes):
    env = replace(SMALL_ENV, N=21, noise=0, skew=skew, norm_max=2)
    thetas = [recover_thetas(ordered_env) for ordered_env in (env, Parallel(env), Arrivals(env))]
    np.testing.assert_allclose(thetas[1:], [thetas[0]] * 2, atol=1e-6)
    assert sorted(np.unique(thetas[0], axis=0, return_counts=True)[1]) == sizes


@slow
def test_tasks_arrive_uniformly_and_differently_in_each_replicate():
    env = Arrivals(replace(SMALL_ENV, N=1000))
    first, second = (repjax.trace(Random(), env, replicate=i).task.values - 1 for i in (0, 1))
    for pairs in (7 * first + second, 7 * first[::2] + first[1::2]):
        assert stats.chisquare(np.bincount(pairs, minlength=49)).pvalue > 1e-4
    subset = repjax.trace(Random(), env, tasks=[2, 5])
    np.testing.assert_array_equal(subset["round"], np.flatnonzero(np.isin(first, [1, 4])) + 1)
    assert len(repjax.report.plot_trace(subset)) == 3


@slow
@pytest.mark.parametrize("policy", [LinTS(prior="told"), LinUCB(lazy=0.5)], ids=["told", "lazy"])
def test_pooling_one_cluster_equals_one_long_task(policy):
    env = Arms(d=3, r=2, K=5, N=20, tau=7, clusters=1)
    pooled = repjax.simulate(Pooled(policy), Arrivals(env), seeds=1024)
    single_task = repjax.simulate(policy, replace(env, N=140, tau=1), seeds=1024, seed=1)
    assert_same_distribution(pooled.regret, single_task.regret)


@slow
def test_a_held_policy_repeats_its_action_over_its_own_rounds():
    class HoldingThreeRounds(HeldPolicy):
        def init(self, key):
            return 0

        def act(self, state, observation, key):
            return jnp.eye(3)[state % 3]

        def hold(self, state, action):
            return 3

        def step_held(self, state, action, reward, pulls):
            return state + 1

    trace = repjax.trace(
        HoldingThreeRounds(), Arrivals(SMALL_ENV), watch=lambda state: {"holds": state}
    )
    for _, task_trace in trace.groupby("task"):
        np.testing.assert_array_equal(task_trace.holds, np.arange(task_trace.sizes["round"]) // 3)
        np.testing.assert_array_equal(task_trace.action.argmax("d"), task_trace.holds % 3)


EXTRA_ENVS = {
    "clicks": Arms(d=4, K=3, N=30, tau=6, rewards="clicks"),
    "drifting": Drifting(d=4, K=3, N=30, tau=6),
}


@slow
@pytest.mark.parametrize("name", [*create_envs(), *EXTRA_ENVS])
def test_random_play_has_its_sequential_regret_in_every_environment_and_club_has_less(name):
    env = (create_envs() | EXTRA_ENVS)[name]
    sequential = repjax.simulate(Random(), env, seeds=1024).regret
    arriving = repjax.simulate(Random(), Arrivals(env), seeds=1024).regret
    assert_mean(arriving - sequential, 0)
    if name in ("ratings", "clicks"):
        assert repjax.simulate(CLUB(), Arrivals(env), seeds=1024).regret.mean() < sequential.mean()


@slow
def test_a_custom_policy_is_checked_tuned_swept_and_reported(tmp_path, run_cli):
    class OutsideBall(ByParity):
        def act(self, state, observation, key):
            return 2 * super().act(state, observation, key)

    check_policy(ByParity())
    check_policy(Wrapper(Pooled(Counting(), oracle=True)))
    with pytest.raises(AssertionError, match="unit ball"):
        check_policy(OutsideBall())
    env = {"name": "subspace", "d": 3, "N": 20, "tau": [4, 7], "clusters": 2}
    custom = {"name": ByParity, "label": "custom", "axis": [0, 1], "tune": True}
    pooled = {"name": "pooled", "inner": {"name": "lints", "v": [0, 100]}, "tune": True}
    spec = {
        "seeds": 16,
        "env": env | {"arrivals": [False, True]},
        "policy": [custom, pooled, LinTS()],
    }
    with pytest.warns(repjax.RepjaxWarning, match="arrivals = true|edge"):
        results = repjax.run_sweep(spec, tmp_path / "a", progress=False)
    assert_same_results(repjax.load(tmp_path / "a"), results)
    cells = results.sel(arrivals=True)
    assert (cells.tuned_v.sel(policy="pooled") == 0).all()
    assert (cells.estimated_clusters.sel(policy="custom") == 2).all()
    # The clusters follow tau, so a shorter run is not a prefix of a longer one.
    expected = repjax.simulate(LinTS(), Subspace(d=3, N=20, tau=4, clusters=2), seeds=16)
    swept = results.regret.sel(arrivals=False, tau=4, policy="lints")
    np.testing.assert_allclose(swept, expected.regret, rtol=1e-4)
    ax = repjax.report.plot_curves(results, at={"arrivals": True, "tau": 7})
    assert ax.get_xlabel() == "rounds played" and np.nanmax(ax.lines[0].get_xdata()) == 140
    assert run_cli("report", "a").returncode == run_cli("export", "a", "a.csv").returncode == 0


def test_the_agreement_of_clusters_is_the_adjusted_rand_index():
    rng = np.random.default_rng(0)
    jitted_score = jax.jit(score_clusters)
    random_cases = [(rng.integers(-5, n, 30), rng.integers(3, size=30)) for n in range(-4, 40, 4)]
    edge_cases = [(labels, labels) for labels in (np.arange(30), np.zeros(30, int))]
    for estimated_labels, true_labels in random_cases + edge_cases:
        scores = jitted_score(estimated_labels, true_labels)
        assert scores["estimated_clusters"] == len(set(estimated_labels))
        expected = adjusted_rand_score(true_labels, estimated_labels)
        assert scores["cluster_agreement"] == pytest.approx(expected, abs=1e-5)


INVALID_CALLS = {
    "exact length": lambda: repjax.simulate(RE(), Arrivals(SMALL_ENV)),
    "RE plans": lambda: repjax.simulate(Pooled(RE()), Arrivals(SMALL_ENV)),
    "Set parallel = true": lambda: repjax.simulate(E2TC(), Arrivals(SMALL_ENV)),
    "CLUB.*all at once.*Set arrivals = true": lambda: repjax.simulate(CLUB(), Parallel(SMALL_ENV)),
    "Pooled.*in sequence": lambda: repjax.simulate(Pooled("lints"), SMALL_ENV),
    "Leave pooled out": lambda: repjax.simulate(Pooled(HierTS()), Arrivals(SMALL_ENV)),
    "needs true clusters": lambda: repjax.simulate(Pooled("lints", oracle=True), Arrivals(Arms())),
    "arrive at random": lambda: repjax.simulate(LinTS(lazy=1), Arrivals(SMALL_ENV), engine="tasks"),
    "tau·N = ": lambda: repjax.simulate(LinTS(), Arrivals(Subspace(N=1e6))),
    "GB of memory": lambda: repjax.simulate(CLUB(), Arrivals(Arms(d=2, N=1, tau=10**7))),
    "Switching.*Leave arrivals out": lambda: Arrivals(Switching()),
    "WCST.*Leave arrivals out": lambda: Arrivals(WCST()),
    "come in sequence": lambda: Parallel(Arrivals(SMALL_ENV)),
    "skew = 2 has no effect": lambda: Subspace(skew=2),
    "clusters = 3 is more than": lambda: Arms(clusters=3),
    "leave reveal_at out": lambda: replace(SMALL_ENV, reveal_at=(0, 1)),
    "two orders": lambda: repjax.run_sweep(
        {"env": {"name": "arms", "parallel": True, "arrivals": True}, "policy": [LinTS()]}
    ),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_an_invalid_combination_is_rejected_with_its_cause(message):
    with pytest.raises(repjax.InputError, match=message):
        INVALID_CALLS[message]()
