"""The guarantees for code that defines, wraps or subclasses a policy."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pseudocode
import pytest
from custom import Delegating, FirstAxis, FixedTasks

from repjax import ImpossibleError, InputError, rollout, simulate
from repjax.analysis import trace_sorting
from repjax.envs import WCST, Arms, Subspace, Switching
from repjax.policies import E2D, RE, LinUCB, SeqRepL, SeqRepLTold
from repjax.protocols import Phase, PhasedPolicy, Problem, Pulls, exploration, when, when_rare
from repjax.testing import check_policy

TINY_ENV = Subspace(d=3, r=1, N=10, tau=4)
KEY = jax.random.key(0)


class ShortExploration(SeqRepL):
    """Ends each cycle's exploration after two tasks."""

    def remember(self, memory, note):
        memory = super().remember(memory, note)
        return replace(memory, played=jnp.where(memory.played == 2, self.setup.L, memory.played))


@pytest.mark.slow
def test_a_subclass_that_changes_the_memory_has_one_regret_on_both_engines():
    rng = np.random.default_rng(0)
    basis, thetas = pseudocode.draw_context(rng, 6, 2, 12)
    bandits = [pseudocode.Bandit(theta, 100, 0.0, rng) for theta in thetas]
    P = np.zeros((6, 6))
    for task_index, bandit in enumerate(bandits):
        if task_index % 6 < 2:  # A cycle has 2 tasks of exploration and 4 of transfer.
            estimate = pseudocode.explore_then_commit(bandit, np.eye(6), 60)
            P += np.outer(estimate, estimate)
        else:
            pseudocode.explore_then_commit(bandit, pseudocode.compute_top_vectors(P, 2), 20)
    env = FixedTasks(d=6, r=2, N=100, tau=12, noise=0, span=basis, thetas=thetas)
    for engine in ("auto", "rounds"):
        results = simulate(ShortExploration(), env, seeds=1, engine=engine, dtype="float64")
        assert results.regret.item() == pytest.approx(sum(bandit.regret for bandit in bandits))


def test_a_declaration_is_invalidated_only_by_overriding_a_method_that_affects_play():
    class ExploringMixin:
        def exploring(self, memory):
            return memory.played < 1

    class Compatible(SeqRepL):
        c1: float = 3.0

        def describe(self, memory, model):
            return {}

        def get_unrelated_value(self):
            return None

    class Redeclared(ShortExploration):
        def holds(self, memory):
            return 2

    class WithMixin(ExploringMixin, SeqRepL):
        pass

    class MultiplyInherited(SeqRepLTold, ShortExploration):
        pass

    def get_declarations(policy_class):
        policy = policy_class().bind(Problem(d=6, r=2, N=100))
        return int(policy._count_playable_tasks(policy.new_memory(KEY))), policy._tile_size

    assert get_declarations(SeqRepL) == get_declarations(SeqRepLTold) == (4, 4)
    assert get_declarations(Compatible) == (6, 4)
    for policy_class in ShortExploration, WithMixin, MultiplyInherited:
        assert get_declarations(policy_class) == (1, 1)
    assert get_declarations(Redeclared)[0] == 2
    envs = Arms(), Switching(), type("Same", (Arms,), {})()
    assert [env._get_capabilities().is_open_ended for env in envs] == [True, False, False]


def test_a_model_that_is_always_stale_is_fitted_before_every_task():
    class Counting(RE):
        def new_model(self):
            return 0

        def stale(self, memory):
            return True

        def fit(self, memory, model):
            return model + 1

        def describe(self, memory, model):
            return {"fitted": model}

    assert simulate(Counting(), TINY_ENV, seeds=1).fitted_curve.values.tolist() == [1, 2, 3, 4]


class CountingTells(FirstAxis):
    def init(self, key):
        return 0

    def tell(self, state, basis, key):
        return state + 1

    def diagnostics(self, state):
        return {"tell_count": state}


def test_overriding_the_method_that_receives_the_basis_sets_told():
    class OptedOut(CountingTells):
        told = False

    class Phased(RE):
        def remember_basis(self, memory, basis, key):
            return memory

    env = Switching(d=3, r=1, N=10, tau=2, contexts=3)
    assert simulate(CountingTells(), env, seeds=1).tell_count.item() == 3
    assert Phased().told and not OptedOut().told and not RE().told and not LinUCB().told


class Counter(FirstAxis):
    """Its state is Python numbers, and one of them is promoted to a float."""

    def init(self, key):
        return {"n": 0, "reward_sum": 0, "n_at_end": 0, "draw": 0.0}

    def step(self, state, observation, action, reward):
        return state | {"n": state["n"] + 1, "reward_sum": state["reward_sum"] + reward}

    def end_task(self, state, key):
        return state | {"n_at_end": state["n"], "draw": jax.random.uniform(key)}

    def diagnostics(self, state):
        return state


def test_end_task_comes_after_the_last_reward_and_before_the_diagnostics():
    env = FixedTasks(d=2, r=2, N=10, tau=2, noise=0, span=np.eye(2), thetas=np.full((2, 2), 0.25))
    results = simulate(Counter(), env, seeds=1)
    assert results.n_at_end_curve.values.tolist() == [10, 20] and results.reward_sum.item() == 5
    assert len({0, *results.draw_curve.values}) == 3
    check_policy(Counter(), env)


@pytest.mark.slow
def test_a_phased_policy_with_end_task_uses_the_engine_that_calls_it():
    class Resetting(SeqRepL):
        def end_task(self, state, key):
            return self.init(key)

    env = Subspace(d=3, r=1, N=100, tau=6)
    resetting = simulate(Resetting(), env, seeds=2)
    expected = simulate(RE(), env, seeds=2, engine="rounds")
    np.testing.assert_allclose(resetting.regret, expected.regret, rtol=1e-5)


def test_trace_sorting_calls_end_task():
    class CyclingPiles(FirstAxis):
        def init(self, key):
            return 0

        def act(self, state, observation, key):
            return jnp.eye(4)[state % 4]

        def end_task(self, state, key):
            return state + 1

    log = trace_sorting(CyclingPiles(), WCST(rounds=5), seeds=1)
    assert log.choice.values.tolist() == [[1, 2, 3, 4, 1]]


@pytest.mark.slow
@pytest.mark.parametrize("inner", [LinUCB(), RE()], ids=["plain", "phased"])
def test_a_policy_inside_two_wrappers_has_its_unwrapped_regret(inner):
    env = Arms(d=3, K=5, N=40, tau=2)
    wrapped = simulate(Delegating(Delegating(inner)), env, seeds=4)
    unwrapped = simulate(inner, env, seeds=4, engine="rounds")
    np.testing.assert_allclose(wrapped.regret, unwrapped.regret, rtol=1e-5)


def test_binding_recurses_into_containers_and_skips_explicitly_bound_policies():
    prebound = LinUCB().bind(Problem(d=2, r=2, N=7))
    container = Delegating({"a": (LinUCB(), prebound)})
    container = container.bind(Problem(d=5, r=2, N=9)).bind(TINY_ENV.problem)
    assert [member.problem.d for member in container.inner["a"]] == [3, 2]
    with pytest.raises(ImpossibleError, match="E2D needs finite arms"):
        simulate(Delegating(E2D()), TINY_ENV)


def test_replacing_a_field_of_a_bound_policy_recomputes_its_setup():
    problem = Problem(d=2, r=1, N=100)
    assert replace(RE().bind(problem), explore_scale=2).setup.tolist() == [20, 20]
    wrapper = replace(Delegating(RE()).bind(problem), inner=RE(explore_full=7))
    assert wrapper.inner.setup.tolist() == [4, 3]
    scaled = jax.jit(lambda policy, scale: replace(policy, explore_scale=scale).setup)
    assert scaled(RE().bind(problem), 3.0).tolist() == [30, 30]


@pytest.mark.parametrize(
    "use_as_shape", [lambda N: jnp.zeros((N, 3)), jnp.arange, lambda N: jnp.ones(99)[:N], range]
)
def test_n_used_as_a_shape_is_explained(use_as_shape):
    class Logging(FirstAxis):
        def init(self, key):
            return use_as_shape(self.problem.N)

    jitted = jax.jit(lambda key: rollout(Logging(), TINY_ENV, key))
    for call in (lambda: simulate(Logging(), TINY_ENV), lambda: jitted(KEY)):
        with pytest.raises(InputError, match=r"N is traced.*running sums"):
            call()
    with pytest.raises(AssertionError, match="N is traced"):
        check_policy(Logging())


@pytest.mark.parametrize("branch", [when, when_rare])
def test_the_public_branches_accept_python_numbers(branch):
    def apply_branch(flag):
        return branch(flag, lambda s: {"n": s["n"] + 0.5, "set": 1}, {"n": 0, "set": 0})

    actual = jax.vmap(apply_branch)(jnp.array([0, 2]))
    assert (actual["n"].tolist(), actual["set"].tolist()) == ([0, 0.5], [0, 1])


def test_re_can_be_written_from_public_names():
    class CustomRE(PhasedPolicy):
        def phases(self):
            return [Phase(lambda task: Pulls(exploration(self.problem, self.problem.d)))]

    env = Subspace(d=3, r=1, N=110, tau=4)
    custom, builtin = (simulate(policy, env, seeds=2).regret for policy in (CustomRE(), RE()))
    np.testing.assert_allclose(custom, builtin, rtol=1e-6)
