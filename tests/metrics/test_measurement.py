"""Metrics, against closed forms and against NumPy on the rounds of a trace."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from agreement import assert_mean
from custom import FirstAxis, NamedDiagnostics
from scipy import stats
from user_metrics import BestMean, RecommendedMean, SquaredCount, SquaredRegret, Violations

import repjax
from repjax import ImpossibleError, InputError, SimulationError, rollout, simulate, trace
from repjax.envs import Arms, Arrivals, Parallel, Subspace
from repjax.metrics import Metric, SimpleRegret
from repjax.policies import E2TC, RE, HierTS, LinTS, MLinGreedy, Random, SeqRepL
from repjax.protocols import ByRounds, Wrapper

ARMS = Arms(d=3, r=2, K=5, N=40, tau=3, noise=0.5)
FRESH = replace(ARMS, fresh=True)
BALL = Subspace(d=3, r=1, N=100, tau=4)
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("policy", "env"),
    [
        pytest.param(LinTS(), FRESH, id="sequence"),
        pytest.param(RE(), ARMS, id="phased", marks=slow),
        pytest.param(LinTS(), Parallel(FRESH), id="parallel copies", marks=slow),
        pytest.param(MLinGreedy(), Parallel(FRESH), id="parallel", marks=slow),
        pytest.param(LinTS(), Arrivals(ARMS), id="arriving copies", marks=slow),
        pytest.param(HierTS(), Arrivals(FRESH), id="arrivals"),
    ],
)
def test_metrics_equal_numpy_sums_over_a_trace(policy, env):
    metrics = [Violations(floor=0.2), BestMean(), SquaredRegret(), SquaredCount()]
    run = simulate(policy, env, seeds=1, metrics=metrics, dtype="float64")
    rounds = trace(policy, env, dtype="float64")
    is_violation = (rounds.action * rounds.theta).sum("d") < 0.2
    best_means = (rounds.arms * rounds.theta).sum("d").max("arm")
    tasks = rounds.task.broadcast_like(rounds.regret).values.ravel()
    task_regrets = np.bincount(tasks, rounds.regret.values.ravel())

    assert 0 < run.violations.item() == is_violation.sum() < 120
    np.testing.assert_allclose(run.best_mean, best_means.sum() / 3)
    np.testing.assert_allclose(run.squared_regret, np.sum(task_regrets**2))
    assert run.squared_count.item() == np.sum(np.bincount(tasks) ** 2)

    if env.problem.tau is None:
        np.testing.assert_array_equal(run.violations_curve, is_violation.sum("round").cumsum())
        expected_means = best_means.sum("round").cumsum() / [1, 2, 3]
        np.testing.assert_allclose(run.best_mean_curve, expected_means)
    else:
        by_round = is_violation.values.reshape(-1, rounds["round"].size).sum(axis=0)
        rows = run.checkpoint_round.values.astype(int) - 1
        np.testing.assert_array_equal(run.violations_curve, by_round.cumsum()[rows])
        assert np.isnan(run.squared_regret_curve[:-1]).all()


@pytest.mark.parametrize("engine", ["tasks", "rounds"])
def test_metrics_do_not_change_a_run(engine):
    plain = simulate(SeqRepL(), BALL, seeds=8, engine=engine)
    measured = simulate(SeqRepL(), BALL, seeds=8, engine=engine, metrics=["simple_regret"])
    np.testing.assert_allclose(measured.regret_paths, plain.regret_paths, rtol=1e-6)
    assert set(measured) - set(plain) == {
        "simple_regret",
        "simple_regret_curve",
        "simple_regret_curve_se",
    }


@pytest.mark.parametrize("norm", [1.0, 1e-4, 1e4])
@pytest.mark.parametrize("wrap", [lambda env: env, pytest.param(Parallel, marks=slow)])
def test_simple_regret_of_re_matches_closed_form(wrap, norm):
    # Each axis gets √N pulls, so the angle's square has the mean (d − 1)σ²/(‖θ‖²√N).
    env = Subspace(d=3, r=1, N=1e10, tau=4, noise=norm, norm_min=norm, norm_max=norm)
    run = simulate(RE(), wrap(env), seeds=1024, metrics=["simple_regret", "sample_count"])
    assert run.attrs["engine"] == "tasks"
    assert_mean(run.simple_regret, norm * (3 - 1) / (2 * 1e5))
    np.testing.assert_allclose(run.sample_count, 4e10, rtol=1e-6)


@pytest.mark.parametrize(
    ("policy", "engine"),
    [(RE(), "tasks"), pytest.param(RE(), "rounds", marks=slow), (Wrapper(RE()), "tasks")],
)
def test_identification_error_of_two_arms_matches_closed_form(policy, engine):
    # Each arm gets 4 pulls, so the estimated gap is N(0.5, 2/4).
    env = repjax.envs.Dataset(
        tasks=np.array([[1.0, 0.5]] * 2), arms=np.eye(2), N=16, tau=2, noise=1
    )
    metrics = ["identification_error", "simple_regret", RecommendedMean()]
    run = simulate(policy, env, seeds=2048, engine=engine, metrics=metrics)
    assert_mean(run.identification_error, stats.norm.cdf(-0.5 / 0.5**0.5))
    np.testing.assert_allclose(run.simple_regret, 0.5 * run.identification_error)
    np.testing.assert_allclose(run.recommended_mean, 2 * (1 - run.simple_regret))


@slow
def test_task_outcomes_of_a_parallel_policy_agree_between_engines():
    env = Parallel(Subspace(d=4, r=2, N=60, tau=5, noise=0))
    metrics = ["simple_regret", SquaredRegret(), SquaredCount()]
    by_tasks, by_rounds = (
        simulate(E2TC(), env, seeds=4, engine=engine, metrics=metrics, dtype="float64")
        for engine in ("tasks", "rounds")
    )
    np.testing.assert_allclose(by_tasks.squared_regret, by_rounds.squared_regret)
    assert (by_tasks.squared_count == 5 * 60**2).all()
    assert by_tasks.simple_regret.max() < 1e-12
    assert by_rounds.simple_regret.max() < 1e-12


class Both(Metric):
    def measure_round(self, outcome):
        return 1

    def measure_task(self, outcome):
        return 0.5 * self.problem.N + outcome.basis.shape[1]


def test_a_metric_with_both_methods_has_their_sum_in_rollout():
    run = rollout(FirstAxis(), BALL, jax.random.key(0), checkpoints=[1, 4], metrics=[Both()])
    assert run.diagnostics["both"].tolist() == [151, 604]


def test_a_round_metric_selects_the_round_engine():
    assert simulate(RE(), BALL, seeds=8, metrics=[Violations()]).attrs["engine"] == "rounds"
    with pytest.raises(ImpossibleError, match="the metric violations measures every round"):
        simulate(RE(), BALL, engine="tasks", metrics=[Violations()])


@pytest.mark.parametrize("policy", [Random(), Wrapper(Random()), ByRounds(Random())])
@pytest.mark.parametrize("metric", ["simple_regret", RecommendedMean()])
@pytest.mark.parametrize("env", [BALL, Arrivals(BALL)])
def test_a_metric_that_reads_a_recommendation_rejects_a_policy_without_one(policy, metric, env):
    with pytest.raises(ImpossibleError, match="needs a recommendation, but Random has no"):
        simulate(policy, env, metrics=[metric])


def test_other_task_metrics_need_no_recommendation():
    assert (simulate(Random(), BALL, seeds=2, metrics="sample_count").sample_count == 400).all()


def define_metric(name="Custom", **members):
    return type(name, (Metric,), members)()


@pytest.mark.parametrize(
    ("build_metrics", "message"),
    [
        (lambda: ["simple_regert"], 'Did you mean "simple_regret"'),
        (lambda: [SimpleRegret], "is not a metric. Pass an instance"),
        (lambda: [Violations(0), Violations(1)], 'more than one "violations"'),
        (lambda: ["identification_error"], "needs finite arms"),
        (lambda: [define_metric()], "Define measure_round or measure_task"),
        (lambda: [define_metric(reduction="max")], 'Custom.reduction = "max"'),
        (lambda: [define_metric("Regret", measure_task=lambda *_: 0)], "A metric cannot be called"),
        (lambda: [define_metric(measure_task=lambda _, x: x.theta)], r"returned shape \(3,\)"),
        (lambda: [define_metric(measure_round=lambda *_: None)], "returned NoneType"),
        (lambda: [BestMean()], "In Subspace, an outcome has no arms"),
        (
            lambda: [define_metric(measure_round=lambda _, x: 1 if x.reward > 0 else 0)],
            "Custom or Subspace uses a traced number",
        ),
        (lambda: [define_metric("Cost", measure_task=lambda *_: 0)], 'both called "cost"'),
    ],
)
def test_invalid_metrics_are_rejected_by_name(build_metrics, message):
    with pytest.raises(InputError, match=message):
        simulate(NamedDiagnostics(names=("cost",)), BALL, seeds=2, metrics=build_metrics())


def test_a_recommendation_that_is_not_an_arm_is_an_error():
    class Misleading(Random):
        def recommend(self, state, observation):
            return 2 * observation[0]

    with pytest.raises(SimulationError, match="identification_error = nan in replicate 0"):
        simulate(Misleading(), ARMS, seeds=2, metrics=["identification_error"])


@slow
def test_gradient_of_a_metric_is_right_or_rejected(x64):
    def compute_metric(scale, metric):
        run = rollout(FirstAxis(scale), BALL, jax.random.key(0), metrics=[metric])
        return jnp.sum(*run.diagnostics.values())

    total_mean = define_metric(measure_round=lambda _, x: x.action @ x.theta)
    slope = jax.grad(compute_metric)(0.5, total_mean)
    np.testing.assert_allclose(slope, compute_metric(1.0, total_mean))
    with pytest.raises(InputError, match="the boolean or the integer that Violations returns"):
        jax.grad(compute_metric)(0.5, Violations())
