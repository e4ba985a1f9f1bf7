"""Default parameters give correct results, in any units and on any environment."""

import numpy as np
import pandas as pd
import pytest
from agreement import assert_same_distribution
from custom import create_builtin_policy, wrap_in_play_order

from repjax import ImpossibleError, simulate
from repjax._config import registry
from repjax.beliefs import Discounted, Window
from repjax.envs import (
    WCST,
    Arms,
    Dataset,
    Drifting,
    Gaussian,
    Labelled,
    Parallel,
    Ratings,
    Subspace,
    Switching,
)
from repjax.policies import E2D, AdaRepL, LinTS, LinUCB, MLinGreedy, TraceNorm
from repjax.priors import Hierarchical

rng = np.random.default_rng(0)
TASKS = rng.normal(size=(12, 2)) @ rng.normal(size=(2, 4))
ARMS = rng.normal(size=(9, 4))
TASKS = TASKS / np.linalg.norm(TASKS, axis=1)[:, None]
ARMS = ARMS / np.abs(ARMS).max()
POLICIES = {name: create_builtin_policy(name) for name in registry.POLICIES}
SORTING_POLICIES = "wcst_rep", "tabular_q", "dqn"
VARIANTS = {name: LinTS(prior=name) for name in registry.PRIORS} | {"lazy": LinUCB(lazy=0.3)}


def simulate_in_units(policy, arm_scale=1.0, reward_scale=1.0, on_ball=False):
    env = Dataset(
        tasks=TASKS * reward_scale / arm_scale,
        arms=None if on_ball else arm_scale * ARMS,
        r=2,
        N=400,
        noise=0.2 * reward_scale,
    )
    return simulate(policy, wrap_in_play_order(policy, env), seeds=64).regret / reward_scale


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [name for name in POLICIES | VARIANTS if name not in SORTING_POLICIES],
)
def test_regret_does_not_depend_on_the_units_of_arms_or_rewards(name):
    policy = (POLICIES | VARIANTS)[name]
    on_ball = name in ("autorepl", "e2tc")
    scale_names = ["reward_scale"] if on_ball else ["reward_scale", "arm_scale"]
    expected = simulate_in_units(policy, on_ball=on_ball)
    # Powers of two do not change the rounding, which could otherwise reverse a near tie.
    for scale in 2.0 ** np.array([-19, -10, 10, 19]):
        for scale_name in scale_names:
            actual = simulate_in_units(policy, on_ball=on_ball, **{scale_name: scale})
            np.testing.assert_allclose(actual, expected, rtol=1e-3, err_msg=f"{scale_name}={scale}")


@pytest.mark.slow
@pytest.mark.parametrize("policy_class", [LinTS, LinUCB, E2D])
def test_the_default_prior_equals_the_isotropic_prior(policy_class):
    env = Arms(d=3, K=4, N=30, tau=2, fresh=True)
    default, isotropic = (
        simulate(policy_class(prior=prior), env, seeds=4).regret for prior in (None, "isotropic")
    )
    np.testing.assert_allclose(default, isotropic, rtol=1e-6)


def test_hierarchical_takes_the_scales_of_a_gaussian_environment():
    problem = Gaussian(d=8, mean_scale=2, task_scale=0.25).problem
    assert Hierarchical().bind(problem).setup == (2, 0.25)
    assert Hierarchical(task_scale=1).bind(problem).setup == (2, 1)
    assert Hierarchical().bind(Subspace(d=8).problem).setup == (0.25, 0.25)


@pytest.mark.slow
def test_e2d_without_noise_does_not_stay_on_a_suboptimal_arm():
    short, long = (simulate(E2D(), Arms(d=5, N=N, noise=0), seeds=256).regret for N in (500, 5000))
    assert (long - short).max() < 0.02 * 4500


@pytest.mark.slow
def test_low_rank_fits_agree_in_float32_and_float64():
    def simulate_in_both_dtypes(policy, env, seeds):
        return [simulate(policy, env, seeds=seeds, dtype=dtype) for dtype in ("float32", "float64")]

    runs = simulate_in_both_dtypes(MLinGreedy(), Parallel(Arms(d=5, r=2, K=12, N=300, tau=12)), 256)
    assert_same_distribution(*(run.regret for run in runs))
    low_noise_env = Parallel(Arms(d=10, r=2, K=5, fresh=True, N=2100, tau=20, noise=1e-3))
    runs = simulate_in_both_dtypes(TraceNorm(), low_noise_env, 8)
    assert [run.estimated_rank.median() for run in runs] == [2, 2]


def test_a_discount_that_float32_cannot_resolve_is_rejected():
    with pytest.raises(ImpossibleError, match=r"gamma = 1e-09 at noise = 0"):
        simulate(LinUCB(belief=Discounted(1e-9)), Arms(d=3, N=50, noise=0))


@pytest.mark.slow
def test_a_window_longer_than_the_task_equals_the_exact_belief():
    env = Arms(d=3, N=300)
    windowed, exact = (
        simulate(LinUCB(belief=belief), env, seeds=4).regret for belief in (Window(10**6), "exact")
    )
    np.testing.assert_allclose(windowed, exact, rtol=0.05)


@pytest.mark.slow
def test_the_detector_has_its_power_on_arms():
    # The last 40 tasks are orthogonal to the subspace of the first 3.
    inside = np.eye(8)[:1].repeat(3, 0)
    outside = np.pad(rng.normal(size=(40, 7)), ((0, 0), (1, 0)))
    tasks = np.vstack([inside, outside / np.linalg.norm(outside, axis=1)[:, None]])
    arms = rng.normal(size=(10, 8))
    run = simulate(AdaRepL(k_c=99), Dataset(tasks=tasks, arms=arms, r=1, N=1e6), seeds=64)
    assert (run.flagged_tasks / 40).mean() > 0.75


def test_ill_conditioned_or_custom_tasks_are_rejected_in_float32():
    class CustomSubspace(Subspace):
        def draw_task(self, context, index, key):
            return super().draw_task(context, index, key)

    ill_conditioned = Dataset(tasks=[[1, 0, 0], [1, 1e-4, 0]], r=2, noise=1e-4)
    for env in ill_conditioned, CustomSubspace(noise=1e-4):
        with pytest.raises(ImpossibleError, match=r'cannot represent. Use dtype = "float64"'):
            simulate(AdaRepL(), env)


def generate_environments():
    sizes = {"d": 4, "r": 2, "N": 300, "tau": 8}
    users, items = np.divmod(np.arange(400), 20)
    table = {"user": users, "item": items, "rating": (users * items) % 5 + 1}
    yield Subspace(**sizes)
    yield Switching(**sizes, noise=0.3)
    yield from (Arms(**sizes, K=6, fresh=fresh) for fresh in (False, True))
    yield Gaussian(d=4, N=300, tau=8)
    yield Drifting(**sizes)
    yield Dataset(tasks=TASKS, arms=ARMS, r=2, N=300)
    yield Ratings(pd.DataFrame(table), d=4, K=6, N=30, tau=8)
    yield Labelled(np.cos(np.arange(240).reshape(60, 4) ** 2), labels=np.arange(60) % 3, K=6, tau=8)
    yield WCST(rounds=60)


@pytest.mark.slow
@pytest.mark.parametrize("name", POLICIES)
def test_no_environment_that_accepts_a_policy_gives_nan(name):
    policy = POLICIES[name]
    accepted_count = 0
    for env in generate_environments():
        try:
            run = simulate(policy, wrap_in_play_order(policy, env), seeds=256)
        except ImpossibleError:
            continue
        accepted_count += 1
        assert np.isfinite(run.regret).all() and run.regret.min() >= 0
    assert accepted_count
