import numpy as np
import pseudocode
import pytest
from agreement import assert_mean, assert_same_distribution
from custom import FixedTasks

from repjax import simulate
from repjax.analysis import expected_regret
from repjax.envs import Subspace
from repjax.policies import PEGE


@pytest.mark.slow
def test_the_engines_and_the_pseudocode_agree_in_distribution():
    parameters = {"d": 3, "r": 3, "N": 200, "tau": 2, "noise": 1.0}
    reference_regrets = pseudocode.simulate_total_regrets(pseudocode.run_pege, 1500, **parameters)
    task_engine_run = simulate(PEGE(), Subspace(**parameters), seeds=4096)
    round_engine_run = simulate(PEGE(), Subspace(**parameters), seeds=4096, seed=1, engine="rounds")
    assert_same_distribution(task_engine_run.regret, round_engine_run.regret)
    assert_same_distribution(task_engine_run.regret, reference_regrets)
    assert_same_distribution(round_engine_run.regret, reference_regrets)


@pytest.mark.slow
@pytest.mark.parametrize("N", [2, 4, 9, 100, 104])  # It ends in either phase, or between them.
def test_without_noise_the_regret_equals_that_of_the_pseudocode(N):
    basis, thetas = pseudocode.draw_context(np.random.default_rng(0), 3, 2, 4)
    expected = pseudocode.simulate_task_regrets(
        pseudocode.run_pege, basis, thetas, N, 0.0, np.random.default_rng(0)
    )
    env = FixedTasks(d=3, r=2, N=N, tau=4, noise=0, span=basis, thetas=thetas)
    run = simulate(PEGE(), env, seeds=1, dtype="float64")
    np.testing.assert_allclose(run.regret_curve, expected.cumsum())


@pytest.mark.slow
def test_a_billion_rounds_in_float32_match_the_exact_expectation():
    cycles = 45_000
    N = 3 * cycles + cycles * (cycles + 1) // 2
    c = np.arange(1, cycles + 1)
    # After c pulls of each arm a greedy round costs 1 − E cos, which is 1/c once c is large.
    early_gaps = [expected_regret(3, 3 * n + 1, pulls=n) - 3 * n for n in range(1, 60)]
    gaps = np.r_[early_gaps, 1 / c[59:]]
    run = simulate(PEGE(), Subspace(d=3, r=3, N=N, tau=1), seeds=64)
    assert run.attrs["engine"] == "tasks"
    assert_mean(run.regret_by_phase.sel(phase="commitment"), c @ gaps)
    assert_mean(run.regret_by_phase.sel(phase="exploration"), 3 * cycles)
