import numpy as np
import pseudocode
import pytest
from agreement import assert_same_distribution
from custom import FirstAxis, FixedPulls, FixedTasks, Reexploring

from repjax import SimulationError, simulate
from repjax.envs import Subspace
from repjax.policies import RE, Oracle, SeqRepL

ALGORITHMS = {
    "re": (RE(), pseudocode.run_re),
    "oracle": (Oracle(), pseudocode.run_oracle),
    "seqrepl": (SeqRepL(), pseudocode.run_seqrepl),
}
SMALL_PARAMETERS = {"d": 5, "r": 2, "N": 130, "tau": 22, "noise": 0.7}


@pytest.mark.parametrize(
    ("name", "noise_kind"),
    [
        *((name, "gaussian") for name in ALGORITHMS),
        pytest.param("re", "rademacher", marks=pytest.mark.slow),
    ],
)
def test_both_engines_and_the_pseudocode_agree_in_distribution(name, noise_kind):
    policy, algorithm = ALGORITHMS[name]
    env = Subspace(**SMALL_PARAMETERS, noise_kind=noise_kind)
    tasks = simulate(policy, env, seeds=2048, seed=1, engine="tasks")
    rounds = simulate(policy, env, seeds=2048, seed=2, engine="rounds")
    reference = pseudocode.simulate_total_regrets(
        algorithm, 600, **SMALL_PARAMETERS, kind=noise_kind
    )
    assert_same_distribution(tasks.regret, rounds.regret)
    assert_same_distribution(tasks.regret_by_phase[2], rounds.regret_by_phase[2])
    assert_same_distribution(tasks.regret, reference)
    assert_same_distribution(rounds.regret, reference)


@pytest.mark.slow
def test_uniform_noise_runs_round_by_round_and_matches_the_pseudocode():
    results = simulate(RE(), Subspace(**SMALL_PARAMETERS, noise_kind="uniform"), seeds=2048)
    assert results.attrs["engine"] == "rounds"
    reference = pseudocode.simulate_total_regrets(
        pseudocode.run_re, 600, **SMALL_PARAMETERS, kind="uniform"
    )
    assert_same_distribution(results.regret, reference)


def assert_engines_match_pseudocode(policy, algorithm, d, N, **options):
    rng = np.random.default_rng(3)
    basis, thetas = pseudocode.draw_context(rng, d, 2, 45)
    thetas = thetas * rng.uniform(0.5, 2, (45, 1)) + 0.02 * rng.normal(size=thetas.shape)
    expected = pseudocode.simulate_task_regrets(
        algorithm, basis, thetas, N, 0.0, rng, **options
    ).cumsum()
    env = FixedTasks(d=d, r=2, N=N, tau=45, noise=0, span=basis, thetas=thetas)
    tasks, rounds = (
        simulate(policy, env, seeds=1, engine=engine, dtype="float64")
        for engine in ("tasks", "rounds")
    )
    np.testing.assert_allclose(tasks.regret_curve, expected, rtol=1e-10)
    np.testing.assert_allclose(rounds.regret_curve, expected, rtol=1e-10)
    for name in tasks.data_vars:
        np.testing.assert_allclose(tasks[name], rounds[name], rtol=1e-9, atol=1e-9, err_msg=name)
    return tasks


@pytest.mark.slow
# At d = 16: equal pulls; unequal pulls; truncated exploration; arms never pulled; one round.
@pytest.mark.parametrize("N", [400, 410, 100, 11, 1])
@pytest.mark.parametrize("name", ["re", "oracle"])
def test_without_noise_the_baselines_agree_to_rounding(name, N):
    results = assert_engines_match_pseudocode(*ALGORITHMS[name], d=16, N=N)
    assert results.outside_theorem == (N <= 16**2)
    assert results.truncated_tasks.item() == (45 if {"re": 256, "oracle": 4}[name] > N else 0)


@pytest.mark.parametrize(("N", "c1"), [(400, 2), (410, 2), (100, 2), (410, 1), (410, 2.3)])
def test_without_noise_seqrepl_agrees_to_rounding(N, c1):
    assert_engines_match_pseudocode(SeqRepL(c1=c1), pseudocode.run_seqrepl, d=16, N=N, c1=c1)


@pytest.mark.slow
def test_without_noise_seqrepl_with_a_wrong_rank_agrees_to_rounding():
    assert_engines_match_pseudocode(SeqRepL(rank=3), pseudocode.run_seqrepl, d=16, N=410, rank=3)


@pytest.mark.slow
def test_an_exploration_that_depends_on_the_rewards_keeps_the_task_engine():
    env = Subspace(**SMALL_PARAMETERS)
    tasks = simulate(Reexploring(), env, seeds=2048)
    assert tasks.attrs["engine"] == "tasks"
    assert_same_distribution(
        tasks.regret, simulate(Reexploring(), env, seeds=2048, seed=1, engine="rounds").regret
    )
    baseline = simulate(SeqRepL(), env, seeds=2048)
    disabled = simulate(Reexploring(threshold=0), env, seeds=2048)
    np.testing.assert_allclose(disabled.regret, baseline.regret, rtol=1e-4)
    extra_regret = (tasks.regret_by_phase - baseline.regret_by_phase).sel(phase="exploration")
    assert extra_regret.mean() > 10 and (abs(extra_regret) < 1e-2).any()


def test_regret_is_against_the_current_tasks_best_action():
    env = FixedTasks(d=2, r=2, N=50, tau=2, span=np.eye(2), thetas=np.eye(2))
    assert simulate(FirstAxis(), env, seeds=1).regret.item() == 50


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["tasks", "rounds"])
@pytest.mark.parametrize("invalid_parameters", [{"arm_norm": 1.1}, {"count": 2.5}, {"count": -1}])
def test_an_invalid_plan_raises_an_error(engine, invalid_parameters):
    env = Subspace(d=3, r=1, N=20, tau=2)
    assert np.isfinite(simulate(FixedPulls(), env, seeds=2, engine=engine).regret).all()
    with pytest.raises(SimulationError, match="regret nan in replicate 0, by task 1"):
        simulate(FixedPulls(**invalid_parameters), env, seeds=2, engine=engine)
