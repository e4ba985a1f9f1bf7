"""Nested policies: what a `Wrapper` delegates, and what is rejected without one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from custom import Delegating, create_builtin_policy
from test_streams import CASES

from repjax import InputError, SimulationError, simulate, trace
from repjax._config import registry
from repjax.envs import Dataset, Subspace, Switching
from repjax.policies import RE, AdaRepL, LinTS, Oracle, SeqRepL
from repjax.protocols import ByRounds, HeldPolicy, Problem, Wrapper, when
from repjax.testing import check_policy

THETA = np.array([0.1, 0.3, 0.5, 0.8])
ONE_TASK = Dataset(tasks=[THETA], N=5000, noise=0)
EXPLORATION_REGRET = 100 * (np.linalg.norm(THETA) - THETA).sum()
KEY = jax.random.key(0)


class Axes(HeldPolicy):
    """Holds each axis for 100 rounds, and commits."""

    def init(self, key):
        return jnp.zeros(4), 0

    def act(self, state, observation, key):
        means, axis = state
        return jnp.where(axis < 4, jnp.eye(4)[axis % 4], means / jnp.linalg.norm(means))

    def hold(self, state, action):
        _, axis = state
        return jnp.where(axis < 4, 100, self.problem.N)

    def step_held(self, state, action, reward, pulls):
        means, axis = state
        return means + (axis < 4) * reward * action, axis + 1


class OverridingStep(Wrapper):
    def step(self, state, observation, action, reward):
        return super().step(state, observation, action, reward)


class Restarting(Wrapper):
    every: int = 5

    def init(self, key):
        return self.inner.init(key), 0

    def end_task(self, state, key):
        inner, task_count = super().end_task(state, key)
        should_restart = (task_count + 1) % self.every == 0
        return when(should_restart, lambda _: self.inner.init(key), inner), task_count + 1


class Delayed(Wrapper):
    """Delays each reward by three rounds."""

    def init(self, key):
        return self.inner.init(key), (jnp.zeros((3, self.problem.d)), jnp.zeros(3), 0)

    def step(self, state, observation, action, reward):
        inner, (actions, rewards, round_index) = state
        slot = round_index % 3

        def step_inner(inner):
            return self.inner.step(inner, observation, actions[slot], rewards[slot])

        inner = when(round_index >= 3, step_inner, inner)
        return inner, (actions.at[slot].set(action), rewards.at[slot].set(reward), round_index + 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("policy", "engine"),
    [
        (Wrapper(Axes()), "tasks"),
        (OverridingStep(Wrapper(Axes())), "rounds"),
        (Delegating(ByRounds(Axes())), "rounds"),
    ],
)
def test_a_held_policy_holds_its_actions_inside_a_wrapper(policy, engine):
    results = simulate(policy, ONE_TASK, seeds=1)
    assert results.engine == engine
    assert results.regret.item() == pytest.approx(EXPLORATION_REGRET, rel=1e-4)


def test_a_held_policy_inside_a_non_wrapper_is_rejected_with_both_names():
    for inner in Axes(), {"a": [Wrapper(Axes())]}:
        with pytest.raises(
            InputError, match=r"Delegating contains (Axes|Wrapper).*Wrapper.*ByRounds"
        ):
            simulate(Delegating(inner), ONE_TASK)


def test_by_rounds_runs_a_held_policy_in_a_custom_loop():
    policy = ByRounds(Axes()).bind(Problem(d=4, r=4, N=450))
    act = jax.jit(policy.act)
    step = jax.jit(policy.step)
    state = policy.init(KEY)
    actions = []
    for _ in range(450):
        action = np.asarray(act(state, None, KEY))
        actions.append(action)
        state = step(state, None, action, action @ THETA)
    np.testing.assert_allclose(actions[:400], np.repeat(np.eye(4), 100, axis=0))
    np.testing.assert_allclose(actions[-1], THETA / np.linalg.norm(THETA), rtol=1e-5)
    (_, hold_count), _ = policy.end_task(state, KEY)
    assert hold_count == 5  # `step_held` also receives the hold that the task's end truncated.


def test_delayed_rewards_are_attributed_to_their_arms():
    trajectory = trace(Delayed(RE(explore_full=40)), Dataset(tasks=[THETA], N=99, noise=0))
    np.testing.assert_allclose(trajectory.action[0, -1], THETA / np.linalg.norm(THETA), rtol=1e-5)


@pytest.mark.slow
def test_delayed_rewards_do_not_keep_a_held_policy_on_an_old_action():
    env = Subspace(d=3, r=3, N=3000, tau=1, noise=0.3)
    lazy = LinTS(lazy=1)
    delayed = simulate(Delayed(lazy), env, seeds=64).regret
    undelayed = simulate(lazy, env, seeds=64).regret
    assert delayed.mean() < undelayed.mean() + 3 * 6 + 4 * (delayed - undelayed).std() / 8


@pytest.mark.slow
@pytest.mark.parametrize("N", [400, 10**10])
def test_a_restarting_wrapper_keeps_the_task_engine_and_equals_separate_runs(N):
    tasks = np.tile(np.cos(np.arange(20).reshape(5, 4) ** 2), (3, 1))
    restarted, short = (
        simulate(policy, Dataset(tasks=tasks, r=1, N=N, tau=tau, noise=0), seeds=1)
        for policy, tau in ((Restarting(SeqRepL()), 15), (SeqRepL(), 5))
    )
    assert restarted.engine == "tasks"
    assert restarted.regret.item() == pytest.approx(3 * short.regret.item(), rel=1e-4)


@pytest.mark.slow
def test_a_wrappers_step_held_is_called_on_both_engines():
    class NegatingRewards(Wrapper):
        def step_held(self, state, action, reward, pulls):
            return super().step_held(state, action, -reward, pulls)

    for engine in ("tasks", "rounds"):
        results = simulate(NegatingRewards(RE(explore_full=400)), ONE_TASK, seeds=1, engine=engine)
        expected = EXPLORATION_REGRET + 4600 * 2 * np.linalg.norm(THETA)
        assert results.regret.item() == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_a_wrapper_reports_no_phase_variables():
    env = Switching(d=6, r=2, N=400, tau=20, noise=0.3)
    wrapped = simulate(Wrapper(AdaRepL()), env, seeds=8)
    unwrapped = simulate(AdaRepL(), env, seeds=8)
    assert unwrapped.probing_share.min() > 0 and "restarts" in wrapped
    probing_names = {"probing_share", "probing_share_curve", "probing_share_curve_se"}
    assert unwrapped.keys() - wrapped.keys() == {"regret_by_phase", *probing_names}


def test_not_delegating_tell_gives_an_error_that_names_it():
    with pytest.raises(SimulationError, match=r"Oracle must be told.*`tell`"):
        simulate(Delegating(Oracle()), Subspace(d=3, r=1, N=10, tau=4), seeds=1)


def test_a_policy_field_accepts_a_registered_name():
    assert Wrapper("re") == Wrapper(RE())
    with pytest.raises(InputError, match=r"inner = .* is not a policy"):
        Wrapper({"name": "re"})


@pytest.mark.slow
@pytest.mark.parametrize("name", [*registry.POLICIES, "lazy"])
def test_an_identity_wrapper_has_each_builtin_policys_regret(name):
    policy = create_builtin_policy(name) if name in CASES else LinTS(lazy=0.3)
    env = CASES.get(name, CASES["seqrepl"])
    wrapped = simulate(Wrapper(policy), env, seeds=256)
    unwrapped = simulate(policy, env, seeds=256)
    assert wrapped.engine == unwrapped.engine
    # The task engine draws different noise for a wrapped phased policy.
    difference = wrapped.regret - unwrapped.regret
    assert abs(difference.mean()) <= 4 * difference.std() / 16 + 1e-5 * unwrapped.regret.mean()


@pytest.mark.slow
@pytest.mark.parametrize(
    "policy", [Restarting(SeqRepL()), Delayed(LinTS(lazy=0.5)), Wrapper(Oracle())]
)
def test_wrappers_pass_check_policy(policy):
    check_policy(policy)
