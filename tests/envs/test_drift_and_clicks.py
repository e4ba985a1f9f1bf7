import jax
import numpy as np
import pytest
from agreement import assert_mean
from scipy.special import expit

import repjax
from repjax.envs import Arms, Dataset, Drifting, Gaussian, Parallel, Subspace, Switching
from repjax.policies import E2TC, RE, LinTS, LinUCB, Random

slow = pytest.mark.slow
PATH = np.array([[1.0, 0], [0, -2], [0.5, 0.5]])


def record_thetas(env, N):
    """Return θ in each round of the first task, and the basis."""

    @jax.jit
    def run_task(key):
        def step_fn(state, _):
            state, _, info = env.step(state, np.zeros(env.d), key)
            return state, info.theta

        initial_state = env.init(key)
        _, thetas = jax.lax.scan(step_fn, env.begin_task(initial_state, 0, key), length=N)
        return thetas, env.basis(initial_state)

    return map(np.asarray, run_task(jax.random.key(0)))


@pytest.mark.parametrize(("M", "N"), [(3, 10), (50, 7), (70_001, 99_999)])
def test_round_t_uses_path_row_floor_of_t_m_over_n(M, N):
    rows = np.random.default_rng(0).normal(size=(M, 2)).astype("float32")
    env = Drifting(path=rows, N=N)
    thetas, _ = record_thetas(env, N)
    np.testing.assert_array_equal(thetas, rows[np.arange(N) * M // N])
    step_lengths = np.linalg.norm(np.diff(thetas, axis=0), axis=1)
    assert env.path_length == pytest.approx(step_lengths.sum(dtype=float), rel=1e-5)


def test_without_a_path_theta_rotates_at_a_constant_rate_in_the_subspace():
    env = Drifting(d=6, r=3, N=400, turn=2.0, norm_min=3, norm_max=3)
    thetas, basis = record_thetas(env, 400)
    np.testing.assert_allclose(thetas @ basis @ basis.T, thetas, atol=1e-5)
    np.testing.assert_allclose(thetas @ thetas[0], 9 * np.cos(np.linspace(0, 2, 400)), atol=1e-4)
    step_lengths = np.linalg.norm(np.diff(thetas, axis=0), axis=1)
    assert env.path_length == pytest.approx(step_lengths.sum(), rel=1e-4)


def test_regret_uses_each_rounds_best_action_and_every_task_restarts_the_path():
    trace = repjax.trace(Random(), Drifting(path=PATH, N=6, tau=2, noise=0))
    means = np.sum(trace.action.values * np.repeat(PATH, 2, axis=0), axis=2)
    np.testing.assert_allclose(trace.reward, means, atol=1e-6)
    best_means = np.repeat(np.linalg.norm(PATH, axis=1), 2)
    np.testing.assert_allclose(trace.regret, best_means - means, atol=1e-6)


def test_click_probability_is_the_sigmoid_and_regret_is_a_probability_gap():
    arms = np.array([[1.0, 0], [0, 1], [-3, 0]])
    theta = np.array([2.0, -0.5])
    env = Dataset(tasks=[theta.tolist()], arms=arms, N=30_000, rewards="clicks")
    trace = repjax.trace(Random(), env).isel(task=0)
    assert set(np.unique(trace.reward)) == {-0.5, 0.5} and env.problem.noise == 0.5
    for arm in arms:
        arm_trace = trace.where((trace.action == arm).all("d"), drop=True)
        assert_mean(arm_trace.reward + 0.5, expit(arm @ theta))
        np.testing.assert_allclose(arm_trace.regret, expit(2) - expit(arm @ theta), atol=1e-6)


@slow
@pytest.mark.parametrize(
    "env",
    [
        Subspace(d=3, r=2, N=200, tau=2, rewards="clicks"),
        Switching(d=3, r=1, N=200, tau=1, contexts=2, rewards="clicks"),
        Gaussian(d=3, N=200, tau=2, K=5, rewards="clicks"),
        Drifting(d=3, N=200, turn=0.3, fresh=True, rewards="clicks"),
        Parallel(Drifting(path=PATH[:1], N=200, tau=3, rewards="clicks")),
        Parallel(Arms(d=3, N=200, tau=3, rewards="clicks")),
    ],
    ids=type,
)
def test_every_linear_environment_has_learnable_clicks(env):
    random_regret, lints_regret = (
        repjax.simulate(policy, env, seeds=64).regret.mean()
        for policy in (Random(), LinTS(belief="laplace"))
    )
    assert lints_regret < 0.7 * random_regret


@slow
def test_clicks_select_the_round_engine():
    env = Subspace(d=3, r=1, N=200, tau=4, rewards="clicks")
    for policy, policy_env in ((RE(), env), (LinUCB(lazy=0.5), env), (E2TC(), Parallel(env))):
        assert repjax.simulate(policy, policy_env, seeds=4).engine == "rounds"


@slow
def test_a_bound_can_use_path_length_from_either_path_or_turn(tmp_path, run_cli):
    for name, turn in (("a", 2), ("b", 4), ("c", 16)):
        angles = np.linspace(0, turn, 100)
        np.savetxt(tmp_path / f"{name}.csv", np.c_[np.cos(angles), np.sin(angles)], delimiter=",")
    (tmp_path / "s.toml").write_text("""
        seeds = 32
        env = { name = "drifting", path = ["a.csv", "b.csv", "c.csv"], N = [100, 400, 1600], K = 8 }
        [[policy]]
        name = "linucb"
        belief = { name = "discounted", gamma = [0.5, 0.9, 0.99, 1] }
        tune = true
        [[policy]]
        name = "random"
    """)
    assert run_cli("sweep", "s.toml", "--out", "a").returncode == 0
    assert run_cli("report", "a", "--bound", "path_length**(1/4) * N**(3/4)").returncode == 0
    assert run_cli("export", "a", "out.csv").returncode == 0
    path_results = repjax.load(tmp_path / "a")
    np.testing.assert_allclose(path_results.path_length.sel(N=400), [2, 4, 16], rtol=2e-3)
    assert (path_results.tuned_gamma.sel(policy="linucb", N=1600, env_path="c.csv") < 1).all()
    env = {"name": "drifting", "d": 2, "K": 8, "turn": [2, 4, 16], "N": [100, 400, 1600]}
    turn_results = repjax.run_sweep({"seeds": 32, "env": env, "policy": Random()})
    for results in path_results, turn_results:
        valid_fit, invalid_fit = (
            repjax.fit_scaling(results, "random", bound=f"path_length**(1/9) * N**{power}")
            for power in (1, 0.75)
        )
        assert (valid_fit.verdict, invalid_fit.verdict) == ("consistent", "inconsistent")
        assert set(valid_fit.power_law) == {"N", "path_length"}
    assert set(repjax.fit_scaling(turn_results, bound="N").power_law) == {"N", "turn"}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Drifting(path=[[1, 0], [1]]), "path"),
        (lambda: Drifting(path=[[1, 0], [np.nan, 1]]), "path.*nan"),
        (lambda: Drifting(path=PATH, turn=1), "turn = 1 and path"),
        (lambda: Drifting(path=PATH, d=3), "path has 2 columns"),
        (lambda: Drifting(d=3, r=1), "needs a plane"),
        (lambda: Arms(rewards="click"), '"clicks"'),
        (lambda: Arms(rewards="clicks", noise=0.3), "Leave noise out"),
        (lambda: repjax.simulate(RE(), Subspace(N=1e12, rewards="clicks")), "clicks.*Use N <="),
        (lambda: repjax.simulate(RE(), Drifting(), engine="tasks"), "θ drifts"),
    ],
)
def test_invalid_input_is_rejected_with_its_cause(call, message):
    with pytest.raises(repjax.InputError, match=message):
        call()
