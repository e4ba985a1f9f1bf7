import warnings

import numpy as np
import pytest

from repjax import RepjaxWarning, simulate
from repjax.envs import Arms, Subspace
from repjax.policies import PEGE, LinTS, LinUCB, Random, SeqRepL
from repjax.simulation import (
    CompiledJob,
    Options,
    compile_job,
    create_job,
    run_chunks,
    runtime_estimation,
)
from repjax.simulation.chunk_planning import ChunkPlan
from repjax.simulation.runtime_estimation import build_runtime_models, measure_runtime, warn_if_slow
from repjax.sweep.dry_run import format_dry_run
from repjax.sweep.spec import read_spec
from repjax.sweep.units import Shard


class FakeCompiledJob:
    """Its trials take `task_seconds(N)` for each task, and run nothing."""

    plan = ChunkPlan(256, 1, 2, bytes_per_seed=0, max_call_seconds=np.inf)

    def __init__(self, job, task_seconds):
        self.job = job
        self.task_seconds = task_seconds
        self.trial_seconds = 0

    def time_trial(self, task_count, N):
        seconds = 0.01 + task_count * self.task_seconds(N)
        self.trial_seconds += seconds
        return seconds


def make_fake_job(task_seconds, policy, env):
    return FakeCompiledJob(create_job(policy, [env], Options()), task_seconds)


@pytest.fixture
def register(monkeypatch):
    """Makes `compile_job` return the given fakes for their jobs, and returns those jobs."""
    fakes = {}
    monkeypatch.setattr(runtime_estimation, "compile_job", fakes.__getitem__)

    def register_fakes(*compiled_jobs):
        fakes.update({compiled.job: compiled for compiled in compiled_jobs})
        return [compiled.job for compiled in compiled_jobs]

    return register_fakes


@pytest.mark.parametrize(
    ("cost", "policy", "N", "max_trial_seconds"),
    [
        (lambda N: 3e-4, SeqRepL(), 1e12, 4),
        (lambda N: 1e-4 + 2e-5 * N, Random(), 1e7, 4),
        (lambda N: 1e-3 + 1e-4 * N**0.5, PEGE(), 1e12, 4),
        (lambda N: 1e-3 * np.log(N), PEGE(), 1e12, 4),
        (lambda N: 0.3, PEGE(), 1e8, 4),
        (lambda N: 1e-5 * N, PEGE(), 1e9, 15),
    ],
)
def test_short_trials_predict_a_long_run(cost, policy, N, max_trial_seconds):
    compiled = make_fake_job(cost, policy, Subspace(N=N, tau=10**5))
    seconds = measure_runtime(compiled).predict_seconds(compiled.job, seed_count=1000)
    assert seconds == pytest.approx(2 * 10**5 * cost(N), rel=0.2)
    assert compiled.trial_seconds < max_trial_seconds


def test_the_short_cells_of_a_sweep_are_predicted_despite_a_noisy_overhead():
    class NoisyJob(FakeCompiledJob):
        def time_trial(self, task_count, N):
            return super().time_trial(task_count, N) + (0.002 if task_count == 0 else 0)

    def create_pege_job(N):
        return create_job(PEGE(), [Subspace(N=N, tau=1000)], Options())

    model = measure_runtime(NoisyJob(create_pege_job(1e8), lambda N: 1e-5 * N**0.5))
    for N in 1e3, 1e4, 1e6:
        expected = 1000 * 1e-5 * N**0.5
        assert model.predict_seconds(create_pege_job(N), 1) == pytest.approx(expected, rel=0.2)


@pytest.mark.parametrize("first_length", [1, 10, 100, 1000])
def test_a_time_that_is_logarithmic_in_n_is_not_extrapolated_as_a_power(first_length, register):
    """Each phase is twice as long as the last, and takes as long to plan."""

    def compute_cost(N):
        return 9 * np.ceil(np.log2(1 + N / first_length)) / np.log2(1e9 / first_length)

    compiled = make_fake_job(compute_cost, PEGE(), Subspace(N=1e9, tau=1))
    (job,) = register(compiled)
    assert 3 < measure_runtime(compiled).predict_seconds(job, 1) < 27
    assert warn_if_slow(compiled, [(job, 1)]).total_seconds < 60


def test_a_short_simulation_makes_no_trial(monkeypatch):
    monkeypatch.setattr(CompiledJob, "time_trial", None)
    simulate(SeqRepL(), Subspace(d=6, r=2, N=1e12), seeds=32)
    simulate(Random(), Subspace(d=4, N=100), seeds=32)


def test_shorter_tasks_are_predicted_from_the_trials_of_the_longest(register):
    fakes = [
        make_fake_job(lambda N: 1e-5 * N**0.5, PEGE(), Subspace(N=N)) for N in (1e4, 1e12, 1e6)
    ]
    for job, model in build_runtime_models(register(*fakes)).items():
        expected = 0.01 + 4e-3 * job.longest_env.N**0.5
        assert model.predict_seconds(job, 1) == pytest.approx(expected, rel=0.1)
    assert [fake.trial_seconds > 0 for fake in fakes] == [False, True, False]


def test_a_trial_that_queued_behind_other_work_gives_no_warning(register):
    queue_seconds = [5.0]
    compiled = make_fake_job(lambda N: 1e-3 + sum(queue_seconds), PEGE(), Subspace(d=3, N=200))
    workload = [(*register(compiled), 1)]
    with pytest.warns(RepjaxWarning, match="may take about"):
        warn_if_slow(compiled, workload)
    estimate = warn_if_slow(compiled, workload, wait_until_idle=queue_seconds.clear)
    assert estimate.total_seconds == pytest.approx(0.41)


@pytest.mark.parametrize("lazy", [[0.002, 1], [1, 0.002], [0.05, 1, 0.002, 0.01]])
def test_each_cell_is_forecast_at_its_own_cost_in_any_order(lazy, monkeypatch):
    def compile_fake(job):
        return FakeCompiledJob(job, lambda N: 0.1 / job.policy.lazy)

    monkeypatch.setattr(runtime_estimation, "compile_job", compile_fake)
    monkeypatch.setattr("repjax.sweep.dry_run.compile_job", compile_fake)
    env = Subspace(d=3, N=200, tau=10)
    spec = read_spec({"seeds": 1, "env": env, "policy": [{"name": "lints", "lazy": lazy}]})
    rows = format_dry_run(spec, None, Shard()).splitlines()[1 : 1 + len(lazy)]
    expected = 1 / np.array(lazy)
    np.testing.assert_allclose([float(row.split()[-1]) for row in rows], expected, rtol=0.1)
    jobs = [create_job(LinTS(lazy=value), [env], Options()) for value in 10 * np.array(lazy)]
    estimate = warn_if_slow(compile_fake(jobs[0]), [(job, 1) for job in jobs])
    assert estimate.total_seconds == pytest.approx(expected.sum() / 10, rel=0.1)


def list_decision_rounds(d, arms, lazy, N):
    """Return the rounds in which a lazy policy acts: LinUCB on arms, or LinTS on the ball."""
    rng = np.random.default_rng(0)
    V = d * np.eye(d)
    b = np.zeros(d)
    starts = [0]
    while starts[-1] < N:
        root = np.linalg.inv(np.linalg.cholesky(V)).T
        mean = root @ (root.T @ b)
        if arms is None:
            action = mean + root @ rng.normal(size=d)
            action /= np.linalg.norm(action)
        else:
            action = arms[np.argmax(arms @ mean + 4 * np.linalg.norm(arms @ root, axis=1))]
        pull_count = lazy // np.sum((action @ root) ** 2) + 1
        V += pull_count * np.outer(action, action)
        b += action * (pull_count * action[0] + pull_count**0.5 * rng.normal())
        starts.append(starts[-1] + pull_count)
    return starts


@pytest.mark.parametrize("K", [None, 20])
def test_a_lazy_policy_is_forecast_though_its_first_trial_holds_no_action(K, register):
    arms = np.random.default_rng(1).normal(size=(20, 6))
    arms /= np.linalg.norm(arms, axis=1, keepdims=True)
    starts = list_decision_rounds(6, K and arms, 0.02, 1e12)

    def compute_cost(N):
        return 0.002 * np.searchsorted(starts, N)

    envs = [Arms(d=6, K=K, N=N) if K else Subspace(d=6, N=N) for N in (1e3, 1e6, 1e12)]
    jobs = register(*(make_fake_job(compute_cost, LinUCB(lazy=0.02), env) for env in envs))
    for job, model in build_runtime_models(jobs).items():
        expected = job.longest_env.tau * compute_cost(job.longest_env.N)
        assert 1 / 3 < model.predict_seconds(job, 1) / expected < 3


def test_a_few_trials_predict_many_settings(register):
    env = Subspace(N=200)
    fakes = [make_fake_job(lambda N, n=n: 0.3 * n, LinTS(lazy=n), env) for n in range(10, 60)]
    for job, model in build_runtime_models(register(*fakes)).items():
        expected = env.tau * 0.3 * job.policy.lazy
        assert model.predict_seconds(job, 1) == pytest.approx(expected, rel=0.6)
    assert sum(fake.trial_seconds > 0 for fake in fakes) <= 8


def test_trials_end_as_soon_as_the_run_is_known_to_be_short():
    compiled = make_fake_job(lambda N: 1e-4, PEGE(), Subspace(N=1000))
    measure_runtime(compiled, negligible_seconds=1)
    assert compiled.trial_seconds < 0.04


@pytest.mark.slow
@pytest.mark.parametrize(
    ("policy", "env", "engine", "message"),
    [
        (PEGE(), Subspace(d=3, N=1e12, tau=10**5), "auto", "This may take about"),
        (Random(), Subspace(d=3, N=1e7, tau=10**5), "rounds", "This may take about"),
        (
            Random(),
            Subspace(d=3, N=1e7, tau=10**5),
            "auto",
            "not a PhasedPolicy or a HeldPolicy, and may take",
        ),
    ],
)
def test_a_long_job_warns_before_it_starts(policy, env, engine, message):
    with warnings.catch_warnings(action="error"), pytest.raises(RepjaxWarning, match=message):
        simulate(policy, env, seeds=64, engine=engine)


def test_a_long_call_reports_progress_and_gives_the_same_numbers():
    env = Subspace(d=3, r=1, N=9, tau=80)
    compiled = compile_job(create_job(Random(), [env], Options(seeds=1)))
    increments = []
    (silent,) = run_chunks(compiled, range(1))
    (reporting,) = run_chunks(compiled, range(1), increments.append, call_seconds=1000)
    np.testing.assert_allclose(np.cumsum(increments)[[0, 39, -1]], [1 / 80, 0.5, 1])
    np.testing.assert_allclose(reporting.paths, silent.paths, rtol=1e-6)
