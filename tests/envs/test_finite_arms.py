import jax
import jax.numpy as jnp
import numpy as np
import pseudocode
import pytest
from agreement import assert_mean, assert_same_distribution
from scipy import stats

from repjax import InputError, detection, report, run_sweep, simulate
from repjax.envs import Arms, Dataset
from repjax.linalg.pivoting import pivot_rows
from repjax.policies import PEGE, RE, AdaRepL, LinUCB, Oracle, Random, SeqRepL
from repjax.protocols import Problem
from repjax.testing import check_policy

rng = np.random.default_rng(0)
BASIS, THETAS = pseudocode.draw_context(rng, 5, 2, 12)
THETAS = THETAS + 0.1 * rng.normal(size=THETAS.shape)
ARMS = rng.normal(size=(30, 5))
KEY = jax.random.key(0)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["tasks", "rounds"])
def test_without_noise_seqrepl_on_arms_is_pivoted_qr_and_least_squares(engine):
    task_regrets = []
    P = np.zeros((5, 5))
    B = None
    for task_index, theta in enumerate(THETAS):
        is_exploring = task_index % 8 < 4
        regret, estimate = pseudocode.simulate_finite_arm_task(
            ARMS, theta, np.eye(5) if is_exploring else B, 58 if is_exploring else 23, 130
        )
        P += is_exploring * np.outer(estimate, estimate)
        B = pseudocode.compute_top_vectors(P, 2)
        task_regrets.append(regret)
    env = Dataset(tasks=THETAS, arms=ARMS, r=2, N=130, noise=0)
    results = simulate(SeqRepL(), env, seeds=1, engine=engine, dtype="float64")
    np.testing.assert_allclose(results.regret_curve, np.cumsum(task_regrets))


def test_a_phased_policy_runs_in_a_custom_loop_of_jitted_methods():
    policy = RE().bind(Problem(d=5, r=5, N=36, arms=ARMS))
    act = jax.jit(policy.act)
    step = jax.jit(policy.step)
    state = jax.jit(policy.begin_task)(policy.init(KEY), KEY)
    for _ in range(36):
        action = act(state, ARMS, KEY)
        state = step(state, ARMS, action, action[0])
    np.testing.assert_allclose(action, ARMS[ARMS[:, 0].argmax()], rtol=1e-6)


def test_spanning_arms_skip_near_duplicates():
    arms = jnp.array([[1, 0, 0], [1, 0.01, 0], [1, 0, 0.01], [0, 0.5, 0], [0, 0, 0.2]])
    np.testing.assert_array_equal(pivot_rows(arms).pivot_indices, [0, 3, 4])


@pytest.mark.slow
@pytest.mark.parametrize("K", [2, 4, 9])
def test_policies_learn_with_k_below_at_and_above_d(K):
    env = Arms(d=4, K=K, N=400, noise=0.05)

    def begin_first_task(key):
        return env.begin_task(env.init(key), 0, jax.random.fold_in(key, 1))

    state = jax.vmap(begin_first_task)(jax.random.split(KEY, 1000))
    means = np.einsum("skd,sd->sk", state.arms, state.theta)
    random_regret = 400 * np.mean(means.max(axis=1) - means.mean(axis=1))
    assert 0 <= simulate(LinUCB(), env, seeds=64).regret.mean() < 0.05 * random_regret
    if K < 4:  # The arms do not span the space, and PEGE has to repeat some.
        commitment_regret = simulate(PEGE(), env, seeds=64).regret_by_phase.sel(phase="commitment")
        assert 0 <= commitment_regret.mean() < 0.01 * random_regret


def test_random_regret_on_basis_arms_is_the_mean_gap():
    results = simulate(Random(), Arms(d=2, arm_kind="basis", N=50), seeds=4096)
    assert_mean(results.regret, 50 * 2**0.5 / np.pi)  # E|cos − sin|/2.


def test_fresh_arms_change_each_round_and_fixed_ones_do_not():
    for fresh in (False, True):
        env = Arms(d=3, K=4, fresh=fresh)
        state = env.begin_task(env.init(KEY), 0, KEY)
        arms = env.observe(state)
        next_state, _, info = env.step(state, arms[1], jax.random.key(1))
        np.testing.assert_allclose(np.linalg.norm(arms, axis=1), 1, rtol=1e-6)
        assert np.array_equal(env.observe(next_state), arms) != fresh
        assert info.regret == pytest.approx(
            float((arms @ state.theta).max() - arms[1] @ state.theta), abs=1e-6
        )
        assert jnp.isnan(env.step(state, 0.9 * arms[1], KEY)[2].regret)


def test_inlier_residual_on_finite_arms_has_the_chi_distribution():
    arms = ARMS[np.asarray(pivot_rows(jnp.asarray(ARMS)).pivot_indices)]
    sums = 4 * arms @ BASIS[:, 0] + 2 * rng.normal(size=(5000, 5))
    residuals = jax.vmap(lambda sums: detection.compute_residual_sums(sums, arms, BASIS))(sums)
    assert_same_distribution(
        np.linalg.norm(residuals, axis=1) / 2, stats.chi.rvs(3, size=5000, random_state=0)
    )


@pytest.mark.slow
def test_adarepl_on_finite_arms_detects_a_switch():
    basis = pseudocode.draw_context(np.random.default_rng(1), 5, 4, 0)[0]
    angles = np.arange(40.0)[:, None]
    circle = np.hstack([np.cos(angles), np.sin(angles)])
    thetas = np.vstack([circle[:20] @ basis[:, :2].T, circle[20:] @ basis[:, 2:].T])
    env = Dataset(tasks=thetas, arms=ARMS, r=2, noise=0.1)
    results = simulate(AdaRepL(alpha=1e-6), env, seeds=64)
    np.testing.assert_array_equal(results.restarts_curve, np.arange(1, 41) >= 22)


@pytest.mark.slow
def test_oracle_passes_check_policy_on_arms():
    check_policy(Oracle(), Arms(d=4, r=2, K=7, N=60, tau=3))


@pytest.mark.parametrize("order", ["file", "shuffle", "resample"])
def test_a_dataset_plays_its_rows_in_the_requested_order(order):
    env = Dataset(tasks=np.diag([1.0, 2, 3, 4]), order=order)

    def draw_row_indices(key):
        state = env.init(key)
        draw_rows = jax.vmap(
            lambda i: env.begin_task(state, i, jax.random.fold_in(key, i)).theta.argmax()
        )
        return draw_rows(jnp.arange(4))

    row_indices = np.asarray(jax.jit(jax.vmap(draw_row_indices))(jax.random.split(KEY, 4000)))
    is_permutation = (np.sort(row_indices) == np.arange(4)).all(axis=1)
    assert_mean(is_permutation, 24 / 256 if order == "resample" else 1)
    assert_mean(row_indices[:, 0] == 0, 1 if order == "file" else 0.25)


def test_a_dataset_derives_its_problem_from_the_data():
    env = Dataset(tasks=THETAS.tolist(), r=2)
    problem = Dataset(tasks=[[3, 4], [0, 0], [-12, 5], [6, 8]]).problem
    assert (env.d, env.tau, problem.norm_min, problem.norm_max) == (5, 12, 5, 13)
    np.testing.assert_allclose(
        env.basis(env.init(KEY)), pseudocode.compute_top_vectors(THETAS.T, 2), atol=1e-6
    )
    np.testing.assert_allclose(env.spectrum, np.linalg.svdvals(THETAS))


@pytest.mark.slow
def test_a_sweep_resolves_files_relative_to_its_spec_and_reports_the_spectrum(tmp_path):
    np.savetxt(tmp_path / "tasks.csv", THETAS, delimiter=",")
    np.save(tmp_path / "arms.npy", ARMS)
    (tmp_path / "spec.toml").write_text(
        'seeds = 4\npolicy = [{name = "re"}, {name = "random"}]\n'
        '[env]\nname = "dataset"\ntasks = "tasks.csv"\narms = "arms.npy"\nN = 100\ntau = 1\n'
    )
    results = run_sweep(tmp_path / "spec.toml", tmp_path / "out", progress=False)
    assert results.d == 5
    report.write_report(results, tmp_path / "out")
    assert (tmp_path / "out/figures/spectrum.png").exists()
    variance_fractions = np.linalg.svdvals(THETAS) ** 2 / np.sum(THETAS**2)
    plotted_values = report.plot_spectrum(results.sel(policy="re")).lines[0].get_ydata()
    np.testing.assert_allclose(plotted_values, variance_fractions.cumsum())
    ax = report.plot_curves(results)
    assert ax.get_xlabel() == "rounds played" and len(ax.lines) == 2


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: simulate(RE(), Arms(fresh=True)), "Set fresh = false"),
        (lambda: Arms(arm_kind="basis", K=3), "Leave K and fresh out"),
        (lambda: Dataset(tasks=THETAS, tau=13), "more than the 12 tasks"),
        (lambda: Dataset(tasks=THETAS, r=6), "r = 6 is larger than d = 5"),
        (lambda: Dataset(tasks=THETAS, arms=ARMS[:, :4]), "arms has 4 columns and tasks has 5"),
        (lambda: Dataset(tasks=0 * THETAS), "tasks has entries up to 0"),
        (lambda: Dataset(tasks="nowhere.csv"), 'tasks "nowhere.csv" cannot be read'),
    ],
)
def test_invalid_parameters_are_rejected(build, message):
    with pytest.raises(InputError, match=message):
        build()
