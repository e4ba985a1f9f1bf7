"""Every built-in that has an estimate recommends its best action."""

from dataclasses import replace

import numpy as np
import pytest
from agreement import assert_same_distribution
from custom import create_builtin_policy, wrap_in_play_order
from user_metrics import RecommendedMean

from repjax import simulate, trace
from repjax._config import registry
from repjax.envs import WCST, Arms, Labelled, Parallel, Subspace
from repjax.policies import E2TC, RE, LinUCB, Random
from repjax.protocols import HeldPolicy

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", sorted(registry.POLICIES.keys() - {"random"}))
def test_a_built_in_recommends_far_better_than_at_random(name):
    policy = create_builtin_policy(name)
    sizes = {"d": 3, "r": 2, "N": 400, "tau": 4, "noise": 0.05, "clusters": 1}
    if name in ("wcst_rep", "tabular_q", "dqn"):
        env = WCST(rounds=600, period=600)
    elif name in ("autorepl", "e2tc"):
        env = Subspace(**sizes)
    else:
        env = Arms(**sizes, K=8, fresh=name in ("mlingreedy", "trace_norm"))
    run = simulate(policy, wrap_in_play_order(policy, env), seeds=8, metrics=["simple_regret"])
    # A random action's gap is at least 0.75 in each of these environments. In card sorting each
    # trial is a task, so the mean includes the trials in which a policy is still learning.
    assert 0 <= run.simple_regret.mean() < (0.75 / 2 if env.problem.cards else 0.15)


def test_linucb_recommends_the_direction_of_the_ridge_estimate():
    env = Subspace(d=3, r=3, N=20, tau=1)
    run = simulate(LinUCB(lam=2), env, seeds=1, metrics=[RecommendedMean()], dtype="float64")
    rounds = trace(LinUCB(lam=2), env, dtype="float64").isel(task=0)
    actions = rounds.action.values
    estimate = np.linalg.solve(
        actions.T @ actions + 2 * np.eye(3), actions.T @ rounds.reward.values
    )
    expected = rounds.theta.values[0] @ estimate / np.linalg.norm(estimate)
    np.testing.assert_allclose(run.recommended_mean, expected)


def test_a_recommendation_includes_a_hold_that_the_end_of_the_task_truncates():
    class OneLongHold(HeldPolicy):
        def init(self, key):
            return 0.0

        def act(self, state, observation, key):
            return np.eye(1)[0]

        def hold(self, state, action):
            return 1000.0

        def step_held(self, state, action, reward, pulls):
            return state + reward

        def recommend(self, state, observation):
            return state[None]

    env = Subspace(d=1, r=1, N=10, tau=1, noise=0)
    for engine in ("tasks", "rounds"):
        run = simulate(OneLongHold(), env, seeds=4, engine=engine, metrics=[RecommendedMean()])
        np.testing.assert_allclose(run.recommended_mean, 1, rtol=1e-5)


def test_both_engines_commit_to_and_recommend_a_phased_policys_own_choice():
    class Cautious(RE):
        def choose_action(self, task):
            return 0.5 * super().choose_action(task)

    env = Subspace(d=3, r=1, N=100, tau=2, noise=0)
    for engine in ("tasks", "rounds"):
        run = simulate(Cautious(), env, seeds=4, engine=engine, metrics=["simple_regret"])
        np.testing.assert_allclose(run.simple_regret, 0.5, rtol=1e-5)
        np.testing.assert_allclose(run.regret_by_phase.sel(phase="commitment"), 70, rtol=1e-5)


def test_e2tc_recommends_from_the_axes_if_the_task_ends_before_its_second_stage():
    env = Parallel(Subspace(d=4, r=1, N=4, tau=8, noise=0))
    assert simulate(E2TC(), env, seeds=4, metrics=["simple_regret"]).simple_regret.max() < 1e-6


def test_on_recorded_rewards_a_recommendation_is_scored_on_a_further_round():
    class FirstArm(Random):
        def recommend(self, state, observation):
            return observation[0]

    rng = np.random.default_rng(0)
    env = Labelled(features=rng.normal(size=(200, 3)), labels=np.arange(200) % 4, K=4, N=5, tau=1)
    run = simulate(FirstArm(), env, seeds=512, metrics=["simple_regret"])
    one_round = simulate(Random(), replace(env, N=1), seeds=512, seed=1)
    assert_same_distribution(run.simple_regret, one_round.regret)
