"""The card sorting task, and its integration with sweeps, reports and the other policies."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from agreement import assert_mean
from custom import create_builtin_policy
from matplotlib.figure import Figure
from scipy import stats

import repjax
from repjax import InputError, SimulationError, simulate
from repjax._config import registry
from repjax.analysis import clinical_scores, trace_sorting
from repjax.envs import WCST, Arms, Subspace
from repjax.errors import ImpossibleError
from repjax.policies import Random, WCSTRep
from repjax.protocols import Policy

SEEDS = 128
CARD_POLICIES = ("wcst_rep", "tabular_q", "dqn")


@pytest.fixture
@functools.cache  # A module-scoped fixture would run before the optimiser is turned off.
def results():
    spec = {
        "seeds": SEEDS,
        "env": {"name": "wcst", "period": [20, 50]},
        "policy": [{"name": "wcst_rep"}, {"name": "random"}],
    }
    return repjax.run_sweep(spec, progress=False)


def compute_card_indices(log):
    return (16 * log["shape"] + 4 * log["number"] + log["colour"] - 21).values


def test_mean_reward_is_092_for_wcst_rep_and_a_quarter_for_random(results):
    reward = 1 - results.regret.sel(period=20) / 600
    assert reward.sel(policy="wcst_rep").mean() >= 0.92
    assert_mean(reward.sel(policy="random"), 0.25)


def test_the_rule_changes_each_period_and_regret_counts_wrong_sorts(results):
    log = trace_sorting(WCSTRep(), WCST(), seeds=SEEDS)
    regret = results.regret.sel(policy="wcst_rep", period=20)
    np.testing.assert_array_equal((~log.correct).sum("round"), regret)
    rules = np.unique(log.rule, return_inverse=True)[1].reshape(SEEDS, 30, 20)
    assert (rules == rules[..., :1]).all()
    shifts = np.diff(rules[..., 0]) % 3
    assert set(shifts.ravel()) == {1, 2}
    assert_mean(shifts.ravel(), 1.5)
    for draws, value_count in ((rules[:, 0, 0], 3), (compute_card_indices(log).ravel(), 64)):
        counts = np.bincount(draws, minlength=value_count)
        assert stats.chisquare(counts).pvalue > 2 * stats.norm.sf(4)


@pytest.mark.slow
def test_the_clinical_test_uses_two_decks_and_changes_rule_after_ten_correct_sorts():
    env = WCST(schedule="clinical")
    log = trace_sorting(WCSTRep(), env, seeds=16)
    decks = compute_card_indices(log).reshape(32, 64)
    assert (np.sort(decks) == np.arange(64)).all() and len(np.unique(decks, axis=0)) == 32
    for rules, correct in zip(log.rule.values, log.correct.values, strict=True):
        remaining_rules = ["colour", "shape", "number"] * 2
        streak_length = 0
        for rule, is_correct in zip(rules, correct, strict=True):
            assert rule == (remaining_rules or ["number"])[0]
            streak_length = streak_length + 1 if is_correct else 0
            if streak_length == 10:
                remaining_rules = remaining_rules[1:]
                streak_length = 0
        assert not remaining_rules
    assert clinical_scores(log).identical(clinical_scores(log.drop_vars("rule")))


class LateFailingPolicy(WCSTRep):
    """After 90 rounds, it always takes the first pile."""

    def init(self, key):
        return super().init(key), jnp.int32(0)

    def act(self, state, observation, key):
        inner_state, round_count = state
        action = super().act(inner_state, observation, key)
        return jnp.where(round_count < 90, action, jnp.eye(4)[0])

    def step(self, state, observation, action, reward):
        inner_state, round_count = state
        return super().step(inner_state, observation, action, reward), round_count + 1


@pytest.mark.slow
def test_sorts_after_the_end_of_the_clinical_test_have_no_regret():
    env = WCST(schedule="clinical")
    log = trace_sorting(LateFailingPolicy(), env, seeds=16)
    errors = clinical_scores(log).errors
    assert ((~log.correct).sum("round") > errors).all()
    np.testing.assert_array_equal(simulate(LateFailingPolicy(), env, seeds=16).regret, errors)


class CallCountingPolicy(Random):
    def init(self, key):
        return jnp.int32(0)

    def begin_task(self, state, key):
        return state + 1

    def tell(self, state, basis, key):
        return state + 1000

    def diagnostics(self, state):
        return {"calls": state}


@pytest.mark.slow
def test_policy_callbacks_do_not_reveal_rule_changes():
    results = simulate(CallCountingPolicy(), WCST(rounds=50), seeds=2)
    np.testing.assert_array_equal(results.calls_curve, np.arange(1, 51))
    assert list(results.task[results.switch == 1]) == [20, 40]


def test_plots_count_rounds_and_mark_the_rule_changes(results):
    ax = repjax.report.plot_curves(results, at={"period": 50}, ax=Figure().subplots())
    assert [line.get_xdata()[0] for line in ax.lines[2:]] == list(range(50, 600, 50))
    assert (ax.get_xlabel(), ax.get_title()) == (
        "rounds played",
        "schedule = periodic, period = 50",
    )


@pytest.mark.slow
def test_a_sweep_over_both_schedules_is_stored_and_reported_without_a_verdict(tmp_path):
    spec = {
        "seeds": SEEDS,
        "env": {"name": "wcst", "schedule": ["periodic", "clinical"]},
        "policy": [{"name": "random"}],
    }
    repjax.run_sweep(spec, tmp_path, progress=False)
    results = repjax.load(tmp_path)
    assert_mean(results.regret.sel(policy="random", schedule="clinical"), 0.75 * 128)
    assert repjax.report.write_report(results, tmp_path) == {}
    assert "No verdict" not in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert (tmp_path / "figures/curves.png").exists()


@pytest.mark.slow
def test_the_period_can_be_traced(results):
    def compute_regret(period):
        key = jax.random.fold_in(jax.random.key(0), 3)
        return repjax.rollout(WCSTRep(), WCST(period=period), key).regret

    periods = jnp.array([20, 50, 2**31 - 1])
    *switching_regrets, fixed_rule_regret = jax.jit(jax.vmap(compute_regret))(periods)
    np.testing.assert_array_equal(switching_regrets, results.regret.sel(policy="wcst_rep", seed=3))
    assert fixed_rule_regret <= 2  # Each wrong sort eliminates a rule.


@pytest.mark.parametrize("name", sorted(registry.POLICIES.keys() - {"random"}))
def test_a_policy_in_the_wrong_kind_of_environment_is_rejected(name):
    policy = create_builtin_policy(name)
    if name in CARD_POLICIES:
        for env in (Subspace(), Arms(d=3, K=4, fresh=True)):
            with pytest.raises(ImpossibleError, match="only sorts cards"):
                simulate(policy, env)
        return
    for run_fn in (simulate, trace_sorting):
        with pytest.raises(ImpossibleError, match="cannot sort cards"):
            run_fn(policy, WCST())


def test_trace_sorting_rejects_other_environments():
    with pytest.raises(InputError, match=r"Pass a repjax\.envs\.WCST"):
        trace_sorting(Random(), Subspace())


class FractionalActionPolicy(Policy):
    def init(self, key):
        return None

    def act(self, state, observation, key):
        return observation.mean(axis=1)


@pytest.mark.slow
@pytest.mark.parametrize("run_fn", [simulate, trace_sorting])
def test_an_action_that_is_not_a_pile_raises_an_error(run_fn):
    with pytest.raises(SimulationError, match=r"FractionalActionPolicy .* replicate 0"):
        run_fn(FractionalActionPolicy(), WCST(rounds=10), seeds=2)
