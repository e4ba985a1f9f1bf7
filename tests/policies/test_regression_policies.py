import jax
import jax.numpy as jnp
import numpy as np
import pseudocode
import pytest
from agreement import assert_mean
from mabwiser.mab import MAB, LearningPolicy
from scipy import optimize

from repjax import InputError, simulate
from repjax.analysis import trace_linucb
from repjax.envs import Arms, Subspace
from repjax.policies import E2D, LinTS, LinUCB
from repjax.protocols import Problem

pytestmark = pytest.mark.usefixtures("x64")

rng = np.random.default_rng(0)
X = rng.normal(size=(15, 4)) / 2
Y = rng.normal(size=15)
ARMS = rng.normal(size=(6, 4)) / 2
BASIS = pseudocode.draw_context(rng, 4, 2, 0)[0]
PROBLEM = Problem(d=4, r=2, N=100, noise=0.7, norm_max=1.5, K=6)


def train_on_history(policy):
    """Return the bound policy, its state after the history, and the basis that it works in."""
    policy = policy.bind(PROBLEM)

    @jax.jit
    def play_history(key):
        state = policy.init(key)
        state = policy.tell(state, BASIS, key) if policy.told else state
        state = policy.step(state, None, X[0], 99.0)  # `begin_task` must discard this round.
        state = policy.begin_task(state, key)
        return jax.lax.scan(lambda s, row: (policy.step(s, None, *row), None), state, (X, Y))[0]

    state = play_history(jax.random.key(0))
    return policy, state, BASIS if policy.told else np.eye(4)


def sample_actions(policy, state, arms, n=20_000):
    act = jax.jit(jax.vmap(lambda key: policy.act(state, arms, key)))
    return np.asarray(act(jax.random.split(jax.random.key(1), n)))


@pytest.mark.parametrize("in_subspace", [False, True])
def test_linucb_has_the_pseudocodes_scores_and_maximises_them(in_subspace):
    policy, state, B = train_on_history(LinUCB(lam=0.5, delta=0.1, in_subspace=in_subspace))

    def compute_expected_scores(arms):
        return pseudocode.compute_linucb_scores(X @ B, Y, arms @ B, 0.5, 0.7, 1.5, 0.1)

    np.testing.assert_allclose(policy.scores(state, ARMS), compute_expected_scores(ARMS))
    expected_arm = ARMS[compute_expected_scores(ARMS).argmax()]
    np.testing.assert_array_equal(sample_actions(policy, state, ARMS, 1)[0], expected_arm)
    sphere = pseudocode.draw_context(np.random.default_rng(1), 4, 4, 200_000)[1]
    on_ball = sample_actions(policy, state, None, 1)
    assert np.linalg.norm(on_ball) == pytest.approx(1)
    assert 0 <= compute_expected_scores(on_ball)[0] - compute_expected_scores(sphere).max() < 0.01


def test_linucb_has_mabwisers_scores():
    mabwiser_model = MAB([0], LearningPolicy.LinUCB(alpha=1.7, l2_lambda=0.5))
    mabwiser_model.fit([0] * len(Y), Y, X)
    policy, state, _ = train_on_history(LinUCB(lam=0.5, beta=1.7))
    expected = [scores[0] for scores in mabwiser_model.predict_expectations(ARMS)]
    np.testing.assert_allclose(policy.scores(state, ARMS), expected)


def test_without_data_the_bonus_is_beta_over_root_lambda_and_unit_arms_tie():
    policy = LinUCB(lam=4, beta=3).bind(PROBLEM)
    state = policy.init(jax.random.key(0))
    arms = ARMS[:4] / np.linalg.norm(ARMS[:4], axis=1, keepdims=True)
    np.testing.assert_allclose(policy.bonus(state, arms), 1.5)
    for arm in arms:
        assert_mean((sample_actions(policy, state, arms) == arm).all(axis=1), 0.25)


@pytest.mark.parametrize("in_subspace", [False, True])
def test_thompson_sampling_plays_as_often_as_the_pseudocode(in_subspace):
    policy, state, B = train_on_history(LinTS(lam=2, in_subspace=in_subspace))
    V, estimate = pseudocode.solve_ridge(X @ B, Y, 2)
    covariance = 0.7**2 * np.linalg.inv(V)
    samples = np.random.default_rng(1).multivariate_normal(estimate, covariance, 10**6)
    best_indices = (samples @ B.T @ ARMS.T).argmax(axis=1)
    played_arms = sample_actions(policy, state, ARMS)
    on_ball = sample_actions(policy, state, None)
    for i, arm in enumerate(ARMS):
        probability = np.mean(best_indices == i)
        assert_mean(
            (played_arms == arm).all(axis=1),
            probability,
            (probability / 20_000) ** 0.5 * (probability < 1e-3),
        )
    directions = samples @ B.T / np.linalg.norm(samples, axis=1, keepdims=True)
    for coordinate, expected in zip(on_ball.T, directions.mean(axis=0), strict=True):
        assert_mean(coordinate, expected, 1e-3)


def test_e2d_plays_by_inverse_gap_weighting():
    policy, state, _ = train_on_history(E2D())
    means = ARMS @ pseudocode.solve_ridge(X, Y, 4 * (0.7 / 1.5) ** 2)[1]
    gaps = np.sqrt(6 * 16 / 4) / 0.7 * (means.max() - means)
    p = 1 / (gaps + optimize.brentq(lambda nu: np.sum(1 / (nu + gaps)) - 1, 1, 6))
    np.testing.assert_allclose(policy.probabilities(state, ARMS), p)
    played_arms = sample_actions(policy, state, ARMS)
    for arm, probability in zip(ARMS, p, strict=True):
        assert_mean((played_arms == arm).all(axis=1), probability)


def test_the_default_regulariser_follows_each_problem_that_the_policy_is_bound_to():
    def compute_prior_std(policy):
        _, root = policy.posterior(policy.init(jax.random.key(0)))
        return root[0, 0]

    first = LinTS().bind(Problem(d=2, r=2, N=9, noise=3, norm_max=2))
    second = first.bind(Problem(d=2, r=2, N=9))
    assert compute_prior_std(first) == pytest.approx(2**0.5)
    assert compute_prior_std(second) == pytest.approx(0.5**0.5)
    assert compute_prior_std(LinTS(lam=4).bind(first.problem)) == 1.5


@pytest.mark.slow
def test_thompson_sampling_explores_enough_at_low_and_zero_noise():
    low_noise, noiseless = (
        simulate(LinTS(), Arms(d=5, noise=noise, N=8000), seeds=128).regret for noise in (0.1, 0)
    )
    assert noiseless.mean() < low_noise.mean() < 10
    assert simulate(LinTS(lam=1), Arms(d=5, noise=0.1, N=8000), seeds=128).regret.mean() > 100


@pytest.mark.parametrize("policy", [LinUCB(), LinTS(), E2D()], ids=["linucb", "lints", "e2d"])
def test_a_nan_reward_propagates_to_the_action(policy):
    policy, state, _ = train_on_history(policy)
    assert np.isnan(sample_actions(policy, policy.step(state, None, X[0], jnp.nan), ARMS, 1)).all()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: LinUCB(lam=0), "lam = 0 is too small"),
        (lambda: simulate(E2D(), Subspace()), "E2D needs finite arms"),
        (lambda: simulate(LinTS(eps=0.1), Subspace()), "Set in_subspace = true"),
    ],
)
def test_invalid_parameters_are_rejected(build, message):
    with pytest.raises(InputError, match=message):
        build()


@pytest.mark.slow
@pytest.mark.parametrize(
    "env", [Arms(d=3, K=8, N=300, fresh=True), Subspace(d=3, N=150, tau=1)], ids=["fresh", "ball"]
)
def test_the_steps_of_linucbs_analysis_hold(env):
    trace = trace_linucb(LinUCB(lam=1, delta=0.3), env, seeds=256)
    assert (trace.potential <= trace.log_det + 1e-5).all()
    # The widths are at most 1.
    assert (trace.potential >= trace.log_det / (2 * np.log(2)) - 1e-5).all()
    assert 0.7 <= trace.covered.all("round").mean() < 1
    assert ((trace.regret <= 2 * trace.bonus + 1e-5) | ~trace.covered).all()


@pytest.mark.slow
def test_the_trace_and_the_curve_within_a_task_are_the_same_run():
    env = Arms(d=3, K=8, N=300, fresh=True)
    run = simulate(LinUCB(), env, seeds=256)
    trace = trace_linucb(LinUCB(), env, seeds=256)
    run = run.isel(step=run["round"].notnull().values)
    assert run["round"].values.tolist() == list(range(5, 301, 5))
    expected = trace.regret.cumsum("round").sel(round=run["round"].values).mean("seed")
    np.testing.assert_allclose(run.first_task_curve, expected.values, rtol=2e-3)
