import numpy as np
import pseudocode
import pytest
from agreement import assert_mean, assert_same_distribution, compute_standard_error
from custom import FixedTasks

from repjax import InputError, report, run_sweep, simulate
from repjax.envs import Arms, Subspace, Switching
from repjax.policies import RE, AutoRepL, SeqRepL
from repjax.protocols import Problem

W2 = {"N": 2000, "noise": 0.3}


def assert_mean_below(sample, limit):
    assert np.mean(sample) + 4 * compute_standard_error(sample) < limit


@pytest.mark.optimised
@pytest.mark.parametrize(
    ("parameters", "limit"),
    [
        ({"contexts": 1}, 0.66 * 337_866),
        (W2, 0.25 * 544_846),
        ({"N": 10_000, "noise": 1}, 0.40 * 2_464_000),
    ],
)
@pytest.mark.slow
def test_regret_is_far_below_the_papers_algorithms_and_the_rank_is_recovered(parameters, limit):
    run = simulate(AutoRepL(), Switching(**parameters), seeds=32)
    assert_mean_below(run.regret, limit)
    assert run.estimated_rank.median() == 3 and not run.missed_switches.any()


@pytest.mark.slow
@pytest.mark.optimised
def test_rounding_adds_no_rank_at_a_trillion_rounds():
    run = simulate(AutoRepL(), Switching(N=1e12, noise=0.01, contexts=1), seeds=32)
    assert run.estimated_rank.median() == 3 and run.estimated_rank.max() <= 4
    regret_without_transfer = 400 * 20 * 0.01 * 1e6
    assert_mean_below(run.regret, regret_without_transfer / 3)


@pytest.mark.optimised
@pytest.mark.slow
def test_float32_rounding_fails_no_check_and_causes_no_restart():
    run = simulate(AutoRepL(), Switching(N=1e10, noise=1e-3, contexts=1), seeds=32)
    assert_mean(run.regret, 188_500, 500)  # From float64.
    run = simulate(AutoRepL(), Switching(N=1e8, noise=1e-8, condition=100, contexts=1), seeds=32)
    assert not run.restarts.any()


class LooseNormBoundEnvironment(Switching):
    """Tasks of norm 1, though the problem declares norm_min = 0.05."""

    @property
    def problem(self):
        return Problem(self.d, self.r, self.N, self.noise, 0.05, 1.0)


@pytest.mark.slow
def test_a_loose_norm_min_causes_no_missed_switch():
    run = simulate(AutoRepL(), LooseNormBoundEnvironment(**W2), seeds=32)
    assert not run.missed_switches.any()
    # Scheduled wide tasks alone come every √(2t/k) = 16 tasks, and would take 9 on average.
    assert_mean_below(run.detection_delay, 7)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("baseline_class", "parameters"),
    [(SeqRepL, {"N": 500}), (SeqRepL, {"N": 1000, "noise": 2}), (RE, {"d": 5, "r": 5, "tau": 100})],
)
def test_regret_is_below_the_baseline_at_low_signal_and_at_full_rank(baseline_class, parameters):
    regret = simulate(AutoRepL(), Subspace(**parameters), seeds=32).regret
    baseline_regret = simulate(baseline_class(), Subspace(**parameters), seeds=32).regret
    assert_mean_below(regret - baseline_regret, 0)


class NoiselessEnvironment(FixedTasks):
    """Rewards without noise, though the problem declares noise = 0.1."""

    @property
    def problem(self):
        return Problem(self.d, self.r, self.N, 0.1, 0.05, 1.95)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["tasks", "rounds"])
def test_without_noise_each_engine_follows_the_pseudocode(engine):
    rng = np.random.default_rng(1)
    contexts = [pseudocode.draw_context(rng, 7, 2, 30) for _ in range(2)]
    thetas = np.vstack([tasks for _, tasks in contexts])
    thetas[20] = thetas[-1]  # An isolated outlier.
    log = []
    bandits = [pseudocode.Bandit(theta, 400, 0.0, rng) for theta in thetas]
    pseudocode.AutoRepL(bandits, contexts[0][0], 400, 0.1, 0.05, 1.95, log)
    ranks, restarts = np.transpose(log)
    assert restarts[-1] == 1 and ranks[-1] == 2

    env = NoiselessEnvironment(d=7, r=2, N=400, tau=60, noise=0, span=contexts[0][0], thetas=thetas)
    run = simulate(AutoRepL(), env, seeds=1, engine=engine, dtype="float64")
    np.testing.assert_allclose(run.regret_curve, np.cumsum([b.regret for b in bandits]), rtol=1e-6)
    np.testing.assert_array_equal(run.estimated_rank_curve, ranks)
    np.testing.assert_array_equal(run.restarts_curve, restarts)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["tasks", "rounds"])
def test_each_engine_and_the_pseudocode_agree_in_distribution(engine):
    rng = np.random.default_rng(0)
    reference_regrets = []
    final_diagnostics = []
    for _ in range(300):
        contexts = [pseudocode.draw_context(rng, 6, 2, tau) for tau in (16, 10)]
        bandits = [pseudocode.Bandit(t, 130, 0.3, rng) for _, thetas in contexts for t in thetas]
        log = []
        pseudocode.AutoRepL(bandits, contexts[0][0], 130, 0.3, log=log)
        reference_regrets.append(sum(bandit.regret for bandit in bandits))
        final_diagnostics.append(log[-1])
    env = Switching(d=6, r=2, N=130, noise=0.3, lengths=[16, 10])
    run = simulate(AutoRepL(), env, seeds=512, engine=engine)
    assert_same_distribution(run.regret, reference_regrets)
    ranks, restarts = np.transpose(final_diagnostics)
    assert_mean(run.estimated_rank, ranks.mean(), compute_standard_error(ranks))
    assert_mean(run.restarts, restarts.mean(), compute_standard_error(restarts))


@pytest.mark.slow
def test_each_feature_lowers_the_regret_and_the_report_plots_the_rank(tmp_path):
    options = [{"in_subspace": True}, {}, {"dither": False}, {"transfer": False}]
    policies = [
        {"name": "autorepl", "label": str(i), **parameters} for i, parameters in enumerate(options)
    ]
    env = {"name": "subspace", "d": 10, "r": 2, "tau": 100}
    results = run_sweep({"seeds": 32, "env": env, "policy": policies}, progress=False)
    for increase in results.regret.diff("policy"):
        assert_mean_below(-increase, 0)
    assert (results.estimated_rank[0] == 2).all() and not results.estimated_rank[3].any()
    assert results.subspace_error[0].max() < 1e-5
    report.write_report(results, tmp_path)
    assert (tmp_path / "figures/estimated_rank.png").exists()


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (Subspace(noise=1e-8, condition=1e4), 'Use dtype = "float64"'),
        (Arms(), "unit ball"),
        (Subspace(noise=0), "noise = 0"),
        (Subspace(N=79), "N = 79 is too"),
    ],
)
def test_unsupported_environments_are_rejected(env, message):
    with pytest.raises(InputError, match=message):
        simulate(AutoRepL(), env)
