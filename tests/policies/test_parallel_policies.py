import numpy as np
import parallel_rules
import pytest
from agreement import assert_mean, assert_same_distribution

import repjax
from repjax.envs import Arms, Parallel, Subspace
from repjax.policies import E2TC, MLinGreedy, TraceNorm


def make_ball_env(**parameters):
    return Parallel(Subspace(**{"d": 10, "r": 2, "tau": 50, "N": 1e4} | parameters))


def make_arms_env(**parameters):
    return Parallel(
        Arms(**{"d": 10, "r": 2, "tau": 20, "N": 1000, "K": 5, "fresh": True} | parameters)
    )


def test_e2tc_agrees_with_the_reference_and_with_numpy():
    assert_mean(repjax.simulate(E2TC(), make_ball_env(), seeds=256).regret, 26_736, 76)
    rng = np.random.default_rng(0)
    for N, parameters in ((1e4, {"c1": 3, "c2": 0.5}), (1e12, {})):
        reference_regrets = [
            parallel_rules.simulate_e2tc_regret(rng, 10, 2, 50, N, **parameters) for _ in range(256)
        ]
        run = repjax.simulate(E2TC(**parameters), make_ball_env(N=N), seeds=256)
        assert_same_distribution(run.regret, reference_regrets)


def test_e2tc_follows_its_schedule_and_counts_truncated_tasks():
    trace = repjax.trace(E2TC(c1=2), Parallel(Subspace(d=3, r=1, tau=4, N=100)))
    actions = trace.action.values
    np.testing.assert_array_equal(actions[0, :30], np.repeat(np.eye(3), 10, axis=0))
    change_rounds = np.flatnonzero(np.any(np.diff(actions, axis=1) != 0, axis=(0, 2))) + 1
    assert change_rounds.tolist() == [10, 20, 30, 40]
    truncated_run = repjax.simulate(E2TC(), make_ball_env(N=16), seeds=256)
    assert (truncated_run.truncated_tasks == 50).all() and truncated_run.outside_theorem


@pytest.mark.slow
@pytest.mark.parametrize(
    ("policy", "tau", "fit_reference"),
    [
        (MLinGreedy(), 9, lambda x, y: parallel_rules.fit_mlingreedy_epochs(x, y, 2, False)),
        (
            MLinGreedy(pool=True),
            9,
            lambda x, y: parallel_rules.fit_mlingreedy_epochs(x, y, 2, True),
        ),
        (
            TraceNorm(scale=0.7),
            9,
            lambda x, y: parallel_rules.fit_trace_norm_epochs(x, y, 0.5, 0.7),
        ),
        (TraceNorm(), 3, lambda x, y: parallel_rules.fit_trace_norm_epochs(x, y, 0.5, 1)),
    ],
)
def test_every_fit_matches_numpy_on_the_same_rounds(policy, tau, fit_reference):
    env = make_arms_env(d=5, tau=tau, N=300, noise=0.5)
    trace = repjax.trace(
        policy, env, watch=lambda state: {"theta": state.estimates}, dtype="float64"
    )
    expected = fit_reference(trace.action.values, trace.reward.values)
    actual = trace.theta.values
    change_rounds = np.flatnonzero(np.any(np.diff(actual, axis=0) != 0, axis=(1, 2))) + 1
    assert change_rounds.tolist() == [n for n, theta in expected.items() if theta.any()]
    for n, theta in expected.items():
        np.testing.assert_allclose(actual[n], theta, atol=2e-4)


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize(
    ("policy", "small", "large"),
    [
        (MLinGreedy(), (1028, 11), (5481, 150)),
        (MLinGreedy(pool=True), (929, 11), (5130, 160)),
        (TraceNorm(), (707, 8), (2663, 87)),
    ],
)
def test_the_greedy_policies_match_the_reference_values(policy, small, large):
    assert_mean(repjax.simulate(policy, make_arms_env(), seeds=128).regret, *small)
    large_env = make_arms_env(d=20, tau=50, N=1e4)
    assert_mean(repjax.simulate(policy, large_env, seeds=16).regret, *large)


@pytest.mark.slow
@pytest.mark.optimised
def test_e2tc_matches_the_reference_values_of_many_tasks():
    for N, expected in ((1e4, (266_330, 360)), (1e12, (2.593e9, 4e6))):
        env = make_ball_env(d=20, r=3, tau=400, N=N)
        assert_mean(repjax.simulate(E2TC(), env, seeds=256).regret, *expected)


@pytest.mark.slow
@pytest.mark.parametrize("policy", [E2TC(), MLinGreedy(), TraceNorm()], ids=type)
def test_regret_distribution_does_not_depend_on_scale_or_dtype(policy):
    make_env = make_ball_env if isinstance(policy, E2TC) else make_arms_env

    def simulate_regrets(scale, noise=1, **options):
        env = make_env(d=5, tau=8, N=200, noise=noise * scale, norm_min=scale, norm_max=scale)
        return repjax.simulate(policy, env, seeds=128, **options).regret / scale

    expected = simulate_regrets(1)
    for actual in (
        simulate_regrets(1e-5),
        simulate_regrets(1e5),
        simulate_regrets(1, dtype="float64"),
    ):
        assert_same_distribution(actual, expected)
    assert simulate_regrets(1, noise=0).mean() < expected.mean()


def test_unsupported_action_sets_are_rejected():
    with pytest.raises(repjax.ImpossibleError, match=r"needs the unit ball.*mlingreedy"):
        repjax.simulate(E2TC(), make_arms_env())
    with pytest.raises(repjax.ImpossibleError, match=r"needs finite arms.*e2tc"):
        repjax.simulate(TraceNorm(), make_ball_env())
