import tomllib
from pathlib import Path

import jax
import numpy as np
import pseudocode
import pytest
from agreement import assert_mean, assert_same_distribution
from custom import FixedTasks

from repjax import InputError, report, run_sweep, simulate
from repjax.analysis import expected_regret
from repjax.envs import Switching
from repjax.policies import AdaRepL
from repjax.protocols import Problem

W2 = Switching(d=20, r=3, N=2000, noise=0.3, tau=400, contexts=4)


@pytest.fixture(scope="module")
def w2():
    spec = tomllib.loads((Path(__file__).parents[2] / "experiments/w2.toml").read_text())
    return run_sweep(spec | {"seeds": 256}, progress=False)


@pytest.mark.parametrize(
    ("label", "mean", "error"),
    [
        ("adarepl", 544_846, 105),
        ("adarepl, as printed", 763_600, 7_000),
        ("seqrepl", 1_568_900, 4_000),
        ("re", 1_464_920, 122),
        ("oracle", 222_073, 113),
    ],
)
@pytest.mark.slow
def test_w2_matches_the_reference_means(w2, label, mean, error):
    assert_mean(w2.regret.sel(policy=label), mean, error)


@pytest.mark.slow
def test_w2_matches_the_reference_restarts_and_calibration(w2):
    # The references are rounded, which is an error uniform within half their last digit.
    assert_mean(w2.restarts.sel(policy="adarepl"), 3.00, 0.01 / 12**0.5)
    assert_mean(w2.restarts.sel(policy="adarepl, as printed"), 2.8, 0.1 / 12**0.5)
    setup = AdaRepL().prepare(W2.problem)
    assert (round(setup.xi, 2), setup.repeats) == (2.30, 4)


@pytest.mark.slow
def test_seqrepl_told_equals_seqrepl_restarted_in_each_context(w2):
    told = w2.sel(policy="seqrepl_told")
    seqrepl = w2.sel(policy="seqrepl")
    first_context = seqrepl.isel(checkpoint=int(np.flatnonzero(w2.task == 400)[0]))
    assert_mean(
        told.regret, 4 * first_context.regret_curve.item(), 4 * first_context.regret_curve_se.item()
    )
    assert (told.restarts == 3).all() and not told.detection_delay.any()


@pytest.mark.slow
def test_the_printed_detector_is_slow_and_each_probe_costs_the_norm(w2):
    run = w2.sel(policy="adarepl, as printed")
    assert run.missed_switches.any() and run.detection_delay.min() >= 2
    assert_mean(run.regret_by_phase.sel(phase="probing") - 17 * run.probed_tasks, 0)
    assert_mean(run.probing_share * run.regret - 17 * run.probed_tasks, 0)


@pytest.mark.slow
def test_the_report_marks_the_switches_and_shows_the_detection(w2, tmp_path):
    report.write_report(w2, tmp_path)
    assert (tmp_path / "figures/detection.pdf").exists()
    lines = report.plot_over_tasks(w2, "subspace_error").lines
    assert [line.get_xdata()[0] for line in lines[-3:]] == [400, 800, 1200]
    marker = report.plot_diagnostic(w2, "detection_delay").lines[0]
    assert marker.get_xdata()[0] == pytest.approx(w2.detection_delay[0].values.mean())


@pytest.mark.slow
def test_w2_fits_at_most_100_times_a_seed_counting_the_padding():
    batch_sizes = []

    def record_batch_size(cycles):
        batch_sizes.append(cycles.size)
        return np.zeros(cycles.shape, "float32")

    class CountingAdaRepL(AdaRepL):
        def fit(self, memory, model):
            shape = jax.ShapeDtypeStruct((), "float32")
            zero = jax.pure_callback(
                record_batch_size, shape, memory.cycle, vmap_method="expand_dims"
            )
            return jax.tree.map(lambda leaf: leaf + zero, super().fit(memory, model))

    run = simulate(CountingAdaRepL(), W2, seeds=256)
    assert 40 * 256 < run.refits.sum() <= sum(batch_sizes) <= 100 * 256


class NoiselessEnvironment(FixedTasks):
    """Rewards without noise, though the problem declares noise = 0.02."""

    @property
    def problem(self):
        return Problem(self.d, self.r, self.N, noise=0.02)


@pytest.mark.slow
# Letters are tasks from three orthogonal planes. L is 4.
@pytest.mark.parametrize(
    ("task_planes", "k_c", "restarts"),
    [
        ("aaaaaaaaaaaaaaaaaaaaaaaaaa", 2, 0),
        ("aaaabaabaacabaaaaaaaaaaaab", 2, 0),
        ("aaaaacabbbbbbbbbbbbbbbbbbb", 2, 1),
        ("aaaaaabbaaaaaabbbbbbbbbbbb", 3, 1),
        ("aaaabbbbbbbbbccccccccccccc", 1, 2),
    ],
)
def test_without_noise_both_engines_follow_the_pseudocode(task_planes, k_c, restarts):
    rng = np.random.default_rng(0)
    frame = pseudocode.draw_context(rng, 6, 6, 0)[0]
    planes = dict(zip("abc", np.split(frame, 3, axis=1), strict=True))
    angles = rng.uniform(0, 2 * np.pi, len(task_planes))
    thetas = np.array(
        [planes[c] @ [np.cos(a), np.sin(a)] for c, a in zip(task_planes, angles, strict=True)]
    )
    log = []
    bandits = [pseudocode.Bandit(theta, 130, 0.0, rng) for theta in thetas]
    pseudocode.run_adarepl(bandits, planes["a"], 130, 0.02, xi=5, repeats=2, log=log, k_c=k_c)
    probing_regrets, expected_restarts = np.transpose(log)
    assert expected_restarts[-1] == restarts

    env = NoiselessEnvironment(
        d=6, r=2, N=130, tau=len(task_planes), noise=0, span=planes["a"], thetas=thetas
    )
    for engine in ("tasks", "rounds"):
        run = simulate(
            AdaRepL(xi=5, repeats=2, k_c=k_c), env, seeds=1, engine=engine, dtype="float64"
        )
        np.testing.assert_array_equal(run.restarts_curve, expected_restarts)
        # The probes' regret depends on which basis of the complement they are.
        non_probing_regret = run.regret_by_phase.drop_sel(phase="probing").sum().item()
        total_regret = sum(bandit.regret for bandit in bandits)
        assert non_probing_regret == pytest.approx(total_regret - probing_regrets.sum())
        if not restarts:  # Isolated outliers leave the subspace exact.
            assert run.subspace_error_curve.max() < 1e-12
            assert run.flagged_tasks.item() == len(task_planes) - task_planes.count("a")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("n_od", "engines"),
    [(None, ["tasks", "rounds"]), (2, ["tasks"])],
)
def test_the_engines_and_the_pseudocode_agree_in_distribution(n_od, engines):
    rng = np.random.default_rng(0)
    reference_regrets = []
    restarts = []
    for _ in range(600):
        contexts = [pseudocode.draw_context(rng, 6, 2, tau) for tau in (14, 10)]
        bandits = [pseudocode.Bandit(t, 130, 0.4, rng) for _, thetas in contexts for t in thetas]
        first_basis, _ = contexts[0]
        log = []
        pseudocode.run_adarepl(
            bandits, first_basis, 130, sigma=0.4, xi=1.2, repeats=2, n_od=n_od, rng=rng, log=log
        )
        reference_regrets.append(sum(bandit.regret for bandit in bandits))
        _, restart_count = log[-1]
        restarts.append(restart_count)
    env = Switching(d=6, r=2, N=130, noise=0.4, lengths=[14, 10])
    policy = AdaRepL(xi=1.2, repeats=2, n_od=n_od)
    runs = [simulate(policy, env, seeds=2048, seed=i, engine=e) for i, e in enumerate(engines)]
    for run in runs:
        assert_same_distribution(run.regret, reference_regrets)
        assert_same_distribution(run.restarts, restarts)
    for run in runs[1:]:
        assert_same_distribution(run.regret, runs[0].regret)
        assert_same_distribution(run.false_alarms, runs[0].false_alarms)


@pytest.mark.slow
@pytest.mark.parametrize("parameters", [{}, {"condition": 30}, {"N": 1e12, "tau": 3000}])
def test_float32_rounding_causes_no_false_alarm_and_no_missed_switch(parameters):
    env = Switching(**{"d": 8, "r": 2, "tau": 60, "contexts": 2, "noise": 1e-8} | parameters)
    run = simulate(AdaRepL(), env, seeds=32)
    assert (run.restarts == 1).all() and (run.detection_delay == 2).all()


@pytest.mark.slow
def test_no_task_is_probed_when_r_equals_d():
    env = Switching(d=2, r=2, N=100, tau=10)
    run = simulate(AdaRepL(), env, seeds=512)
    assert_mean(run.regret, 40 * expected_regret(2, 100))
    assert not run.probed_tasks.any()


def test_fewer_or_shorter_probes_are_repeated_more():
    problem = Problem(d=20, r=3, N=10**8, noise=10.0)
    default_repeats = AdaRepL(xi=2).prepare(problem).repeats
    half_norm_repeats = AdaRepL(xi=2, delta=0.5).prepare(problem).repeats
    assert half_norm_repeats == pytest.approx(4 * default_repeats, abs=4)
    assert AdaRepL(xi=2, n_od=4).prepare(problem).repeats > 2 * default_repeats


@pytest.mark.parametrize(
    ("policy", "parameters", "message"),
    [
        (AdaRepL(), {"N": 500}, "do not fit in N = 500. Raise N, or lower repeats"),
        (AdaRepL(n_od=18), {}, "n_od = 18 is more than the d - r = 17"),
        (AdaRepL(), {"noise": 0}, "noise = 0"),
        (AdaRepL(xi=2, repeats=1), {"noise": 0}, "noise = 0"),
    ],
)
def test_invalid_parameters_are_rejected(policy, parameters, message):
    with pytest.raises(InputError, match=message):
        simulate(policy, Switching(**parameters))
