"""A policy that stops, against the first rounds of the same policy when it does not."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from agreement import assert_same_distribution
from custom import FirstAxis
from user_metrics import ConfidentLinTS, RewardTarget, SquaredCount, StoppingRE, Violations

from repjax import ImpossibleError, InputError, rollout, simulate, trace
from repjax.envs import Arms, Arrivals, Drifting, Parallel, Subspace
from repjax.policies import RE, HierTS, LinTS, MLinGreedy, PhasedElimination, Pooled, SeqRepL
from repjax.protocols import ByRounds, Wrapper
from repjax.testing import check_policy

FRESH = Arms(d=3, r=2, K=5, N=70, tau=3, noise=0.5, fresh=True)
BALL = Subspace(d=3, r=1, N=100, tau=4)
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("inner", "env", "target"),
    [
        pytest.param(LinTS(), replace(FRESH, fresh=False), 30, id="sequence"),
        pytest.param(LinTS(), Drifting(d=3, N=70, tau=3), 20, id="drift", marks=slow),
        pytest.param(LinTS(), Parallel(FRESH), 30, id="copies", marks=slow),
        pytest.param(MLinGreedy(), Parallel(FRESH), 60, id="parallel", marks=slow),
        pytest.param(HierTS(), Arrivals(FRESH), 60, id="arrivals", marks=slow),
    ],
)
def test_a_run_that_stops_is_a_prefix_of_one_that_does_not(inner, env, target):
    policy = RewardTarget(inner, target)
    metrics = ["sample_count", Violations(floor=0.5)]
    run = simulate(policy, env, seeds=6, metrics=metrics, dtype="float64")
    are_tasks_independent = isinstance(inner, LinTS)
    assert run.sample_count.min() < run.sample_count.max() <= 210
    curves = []
    for replicate in range(6):
        rounds = trace(inner, env, replicate=replicate, dtype="float64")
        rewards = rounds.reward
        if not are_tasks_independent and "task" in rewards.dims:
            rewards = rewards.sum("task")
        is_played = (rewards.cumsum("round") - rewards >= target).cumsum("round") == 0
        is_played = is_played.broadcast_like(rounds.regret)
        regrets = rounds.regret.where(is_played, 0)
        is_violation = (rounds.action * rounds.theta).sum("d") < 0.5
        assert run.sample_count[replicate] == is_played.sum()
        assert run.violations[replicate] == (is_violation & is_played).sum()
        np.testing.assert_allclose(run.regret[replicate], regrets.sum())
        if env.problem.tau is None:
            curves.append(regrets[0].cumsum().values[1::2])
        else:
            by_round = regrets.values.reshape(-1, rounds["round"].size).sum(axis=0)
            curves.append(by_round.cumsum()[run.checkpoint_round.values.astype(int) - 1])
    curve = run.first_task_curve[:35] if env.problem.tau is None else run.regret_curve
    np.testing.assert_allclose(curve, np.mean(curves, axis=0))

    stopped = trace(policy, env, replicate=5, dtype="float64")
    assert stopped.played.sum() == run.sample_count[5]
    np.testing.assert_allclose(stopped.regret.sum(), run.regret[5])
    assert (stopped.reward.isnull() == ~stopped.played).all()


@slow
def test_the_next_task_starts_from_the_state_where_the_seed_stopped():
    policy = RewardTarget(LinTS(prior="learned"), 10)
    run = simulate(policy, FRESH, seeds=8, dtype="float64")
    expected = [trace(policy, FRESH, replicate=i, dtype="float64").regret.sum() for i in range(8)]
    np.testing.assert_allclose(run.regret, expected)


@pytest.mark.parametrize(
    ("policy", "env", "engine"),
    [
        (StoppingRE(), BALL, "tasks"),
        (StoppingRE(), BALL, "rounds"),
        (Wrapper(StoppingRE()), BALL, "tasks"),
        pytest.param(ByRounds(StoppingRE()), BALL, "rounds", marks=slow),
        pytest.param(StoppingRE(), Parallel(BALL), "tasks", marks=slow),
        pytest.param(Wrapper(StoppingRE()), Parallel(BALL), "tasks", marks=slow),
        pytest.param(StoppingRE(), Parallel(BALL), "rounds", marks=slow),
    ],
)
def test_a_phased_policy_stops_where_it_would_commit(policy, env, engine):
    run = simulate(policy, env, seeds=8, engine=engine, metrics=["sample_count", "simple_regret"])
    committing = simulate(RE(), env, seeds=8, metrics=["simple_regret"])
    assert (run.sample_count == 4 * 30).all()
    exploration_regret = committing.regret_by_phase.sel(phase="exploration")
    np.testing.assert_allclose(run.regret, exploration_regret, rtol=1e-5)
    assert np.isfinite(run.regret_curve).all()
    assert (run.truncated_tasks_curve == 0).all()
    if policy == StoppingRE() and engine == "tasks":
        np.testing.assert_allclose(run.simple_regret, committing.simple_regret, rtol=1e-5)


@slow
def test_stopping_keeps_a_subclass_learning_and_its_tiles():
    class StoppingSeqRepL(SeqRepL):
        stops = True

    env = replace(BALL, tau=40)
    run = simulate(StoppingSeqRepL(), env, seeds=8)
    assert StoppingSeqRepL()._tile_size == SeqRepL()._tile_size
    np.testing.assert_allclose(run.subspace_error, simulate(SeqRepL(), env, seeds=8).subspace_error)


@slow
def test_phased_elimination_stops_with_one_arm_left():
    class Identifying(PhasedElimination):
        stops = True

    env = Arms(d=3, K=4, N=1e9, noise=0.1)
    metrics = ["sample_count", "identification_error"]
    run = simulate(Identifying(), env, seeds=32, metrics=metrics)
    assert run.sample_count.max() < 1e9
    assert run.identification_error.max() == 0


@slow
@pytest.mark.parametrize("wrap", [lambda policy: policy, Wrapper])
def test_both_engines_stop_a_lazy_policy_between_holds(wrap):
    policy = wrap(ConfidentLinTS(lazy=1.0, variance=0.03))
    env = Arms(d=2, K=4, arm_kind="random", N=400, noise=0.5)
    by_tasks, by_rounds = (
        simulate(policy, env, seeds=1024, engine=engine, metrics=["sample_count", "simple_regret"])
        for engine in ("tasks", "rounds")
    )
    assert by_tasks.sample_count.median() < 400
    assert_same_distribution(by_tasks.sample_count, by_rounds.sample_count)
    assert_same_distribution(by_tasks.regret, by_rounds.regret)


@pytest.mark.parametrize("lazy", [0, pytest.param(1, marks=slow)])
def test_a_policy_may_stop_before_its_first_round(lazy):
    policy = ConfidentLinTS(lazy=lazy, variance=100)
    run = simulate(policy, Parallel(BALL), seeds=2, metrics=["sample_count"])
    assert (run.sample_count == 0).all()
    assert (run.regret_curve == 0).all()


def test_rounds_end_with_the_last_seed_to_stop():
    step_counts = []

    class Counting(RewardTarget):
        def act(self, state, observation, key):
            jax.debug.callback(lambda: step_counts.append(1))
            return super().act(state, observation, key)

    def count_rounds(key):
        env = replace(BALL, N=10**7, tau=1)
        policy = Counting(LinTS(), 20)
        return rollout(policy, env, key, metrics=[SquaredCount()]).diagnostics["squared_count"]

    squares = jax.jit(jax.vmap(count_rounds))(jax.random.split(jax.random.key(0), 4))
    assert len(step_counts) == jnp.sqrt(squares).max() < 1000


def test_arriving_copies_cannot_stop():
    with pytest.raises(ImpossibleError, match="ConfidentLinTS stops its task, but with arrivals"):
        simulate(ConfidentLinTS(), Arrivals(FRESH))


@slow
def test_a_pooled_policy_stops_all_arriving_tasks():
    metrics = ["sample_count", "simple_regret"]
    run = simulate(Pooled(ConfidentLinTS()), Arrivals(FRESH), seeds=8, metrics=metrics)
    watch = lambda state: {"variance": jnp.sum(state[0].belief.root ** 2)}  # noqa: E731
    variances = trace(Pooled(LinTS()), Arrivals(FRESH), watch=watch).variance
    assert run.sample_count[0] == (variances > 0.1).sum() < 210


@pytest.mark.parametrize(
    ("flag", "description"),
    [(None, "None"), (1.0, r"float32\[\]"), (np.ones(2, bool), r"bool\[2\]")],
)
def test_should_stop_must_return_one_boolean(flag, description):
    class Ambiguous(FirstAxis):
        def should_stop(self, state):
            return flag

    with pytest.raises(InputError, match=f"Ambiguous.should_stop returned {description}"):
        simulate(Ambiguous(), BALL, seeds=2)
    with pytest.raises(AssertionError, match=r"Ambiguous\.should_stop returned"):
        check_policy(Ambiguous(), BALL)


@slow
def test_a_gradient_through_a_stopping_rule_is_rejected():
    def compute_regret(target):
        return rollout(RewardTarget(FirstAxis(), target), BALL, jax.random.key(0)).regret

    with pytest.raises(InputError, match="a stopping rule"):
        jax.grad(compute_regret)(3.0)
