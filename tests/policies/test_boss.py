import numpy as np
import pseudocode
import pytest
from agreement import assert_mean, assert_same_distribution

from repjax import simulate
from repjax.analysis import expected_regret
from repjax.envs import Subspace
from repjax.policies import BOSS

ENV = Subspace(d=4, r=1, N=100, tau=30, noise=0.5)
PARAMETERS = {"experts": 24, "p": 0.3, "radius": 0.6, "learning_rate": 1.5}


@pytest.mark.slow
def test_the_engines_and_the_pseudocode_agree_in_distribution():
    rng = np.random.default_rng(0)
    reference_regrets = []
    for _ in range(600):
        basis, thetas = pseudocode.draw_context(rng, 4, 1, 30)
        bandits = [pseudocode.Bandit(theta, 100, 0.5, rng) for theta in thetas]
        pseudocode.run_boss(bandits, basis, 100, rng, **PARAMETERS)
        reference_regrets.append(sum(bandit.regret for bandit in bandits))
    task_engine_run = simulate(BOSS(**PARAMETERS), ENV, seeds=2048)
    round_engine_run = simulate(BOSS(**PARAMETERS), ENV, seeds=2048, seed=1, engine="rounds")
    assert_same_distribution(task_engine_run.regret, round_engine_run.regret)
    assert_same_distribution(task_engine_run.regret, reference_regrets)
    assert_same_distribution(round_engine_run.regret, reference_regrets)
    assert_mean(task_engine_run.refits, 1 + 28 * 0.3)


def test_exploring_in_every_task_has_the_regret_of_re():
    run = simulate(BOSS(**PARAMETERS | {"p": 1}), ENV, seeds=2048)
    assert_mean(run.regret, 30 * expected_regret(4, 100, noise=0.5))


def test_the_default_radius_is_the_root_mean_square_error_of_re():
    rng = np.random.default_rng(0)
    theta = np.eye(4)[0]
    bandits = [pseudocode.Bandit(theta, 100, 0.3, rng) for _ in range(2000)]
    estimates = np.array([pseudocode.explore_then_commit(b, np.eye(4), 40) for b in bandits])
    radius = BOSS().prepare(Subspace(d=4, r=1, N=100, noise=0.3).problem).radius
    assert_mean(np.sum((estimates - theta) ** 2, axis=1), radius**2)
