from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from agreement import assert_mean
from hypothesis import given
from hypothesis import strategies as st
from russac import SquareArms
from scipy.special import expit

import repjax
from repjax._config.parameters import as_arrays
from repjax.beliefs import Discounted, Laplace, Restart, Window
from repjax.envs import Arms, Drifting, Subspace
from repjax.linalg.roots import compute_inverse_root
from repjax.policies import LinTS, LinUCB
from repjax.protocols import Problem

slow = pytest.mark.slow


def compute_round_weights(belief, round_count):
    """Return the weight of each round after `round_count` rounds."""
    rounds = np.arange(round_count)
    if isinstance(belief, Discounted):
        return belief.gamma ** (round_count - 1.0 - rounds)
    retained_count = belief.rounds if isinstance(belief, Window) else round_count % belief.rounds
    return 1.0 * (rounds >= round_count - retained_count)


def compute_reference_posterior(weights, mean, root, X, y, noise):
    """Return the mean, the root and the information of the weighted posterior."""
    features = X @ root / noise * np.sqrt(weights)[:, None]
    residuals = np.sqrt(weights) * (y - X @ mean) / noise
    upper = np.linalg.qr(np.vstack([features, np.eye(root.shape[1])]), mode="r")
    posterior_root = np.linalg.solve(upper.T, root.T).T
    whitened_mean = np.linalg.solve(upper.T, features.T @ residuals)
    information = 2 * np.log(np.abs(np.diag(upper))).sum()
    return mean + posterior_root @ whitened_mean, posterior_root, information


@jax.jit
def run_belief(belief, mean, root, X, y):
    """Return the mean, the root and the information after each round."""

    def step_fn(state, data):
        state = belief.step(state, *data)
        return state, (*belief.read(state), belief._get_information(state, None))

    return jax.lax.scan(step_fn, belief.start(mean, root), (X, y))[1]


def assert_matches_reference(belief, seed, k, scale, noise, tolerance, round_count=150):
    rng = np.random.default_rng(seed)
    mean = scale * rng.normal(size=4)
    root = scale * rng.normal(size=(4, k))
    X = rng.normal(size=(round_count, 4)) / 2
    y = X @ (mean + root @ rng.normal(size=k)) + scale * noise * rng.normal(size=round_count)
    bound_belief = as_arrays(belief.bind(Problem(4, k, 1000, scale * noise, scale, scale)))
    means, roots, informations = run_belief(bound_belief, *as_arrays((mean, root, X, y)))
    for t in range(round_count):
        expected_mean, expected_root, expected_information = compute_reference_posterior(
            compute_round_weights(belief, t + 1), mean, root, X[: t + 1], y[: t + 1], scale * noise
        )
        # Whitened by the true posterior, so that errors in directions of low variance count.
        whitening = np.linalg.pinv(expected_root)
        whitened_root = whitening @ np.asarray(roots[t], float)
        np.testing.assert_allclose(whitened_root @ whitened_root.T, np.eye(k), atol=tolerance)
        np.testing.assert_allclose(whitening @ (means[t] - expected_mean), 0, atol=10 * tolerance)
        np.testing.assert_allclose(informations[t], expected_information, atol=10 * tolerance)


@pytest.mark.parametrize("belief", [Discounted(0.9), Window(7), Restart(40)], ids=type)
@pytest.mark.parametrize(("scale", "noise"), [(1.0, 1.0), (1e-4, 0.3), (1e4, 0.01)])
def test_belief_matches_the_weighted_posterior_in_float32(belief, scale, noise):
    assert_matches_reference(belief, 0, 3, scale, noise, 5e-3)


@slow
@given(
    seed=st.integers(0, 99),
    belief=st.one_of(
        st.builds(Discounted, st.floats(0.01, 1)),
        st.builds(Restart, st.integers(1, 50)),
        st.sampled_from([Window(1), Window(20)]),
    ),
    k=st.sampled_from([1, 4]),
    noise=st.sampled_from([1e-3, 0.1, 10]),
)
def test_belief_matches_the_weighted_posterior_in_float64(seed, belief, k, noise):
    with jax.enable_x64(True):
        assert_matches_reference(belief, seed, k, 1, noise, 1e-6, round_count=70)


def test_laplace_matches_the_reference_recursion():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 3))
    mean = np.ones(3)
    C = 4 * np.eye(3)
    clicks = rng.random(200) < expit(X @ [2, -1, 0])
    belief = as_arrays(Laplace().bind(Problem(3, 3, 200)))
    means, roots, _ = run_belief(belief, *as_arrays((mean, 2 * np.eye(3), X, clicks - 0.5)))
    for x, y in zip(X, clicks, strict=True):
        probability = expit(x @ mean)
        weight = probability * (1 - probability)
        direction = C @ x
        denominator = 1 + weight * x @ direction
        mean = mean + direction * (y - probability) / denominator
        C = C - weight * np.outer(direction, direction) / denominator
    np.testing.assert_allclose(means[-1], mean, atol=1e-4)
    np.testing.assert_allclose(roots[-1] @ roots[-1].T, C, atol=1e-5)


@pytest.mark.parametrize("k", [1, 5, 30])
def test_inverse_root_matches_numpy_under_nested_vmap_and_jvp(k):
    rows = np.random.default_rng(0).normal(size=(2, 3, k, k)).astype("float32")
    precision_offsets = rows @ rows.swapaxes(2, 3) / k
    batched_jvp = jax.jit(
        lambda x: jax.jvp(jax.vmap(jax.vmap(compute_inverse_root), 1, 1), (x,), (x,))
    )
    roots, tangents = batched_jvp(precision_offsets)

    def compute_reference(x):
        return np.linalg.inv(np.linalg.cholesky(np.eye(k) + x)).swapaxes(2, 3)

    np.testing.assert_allclose(roots, compute_reference(precision_offsets), atol=1e-5)
    finite_difference = (
        compute_reference((1 + 1e-6) * precision_offsets.astype(float))
        - compute_reference(precision_offsets)
    ) / 1e-6
    np.testing.assert_allclose(tangents, finite_difference, atol=1e-4)


@slow
@pytest.mark.optimised
@pytest.mark.parametrize(
    "belief",
    [Discounted(0.999), Discounted(0.999999), Discounted(1), Window(1000), Restart(400_000)],
    ids=repr,
)
def test_float32_posterior_is_accurate_over_a_million_rounds_with_one_dominant_arm(belief):
    rng = np.random.default_rng(0)
    round_count = 10**6
    arms = rng.normal(size=(6, 4)) / 2
    X = arms[rng.choice(6, round_count, p=[0.98, *[0.004] * 5])]
    y = X @ np.ones(4) + rng.normal(size=round_count)
    inputs = np.zeros(4), np.eye(4), X, y
    bound_belief = as_arrays(belief.bind(Problem(4, 4, 2 * round_count)))
    means, roots, _ = run_belief(bound_belief, *as_arrays(inputs))
    weights = compute_round_weights(belief, round_count)
    expected_mean, expected_root, _ = compute_reference_posterior(weights, *inputs, 1)
    widths = np.linalg.norm(arms @ expected_root, axis=1)
    np.testing.assert_allclose(np.linalg.norm(arms @ roots[-1], axis=1), widths, rtol=0.01)
    assert np.all(np.abs(arms @ (means[-1] - expected_mean)) < 0.1 * widths)


@slow
@pytest.mark.optimised
@pytest.mark.parametrize(
    ("belief", "beta", "drift", "expected"),
    [
        ("exact", 5.08, "abrupt", 4199),
        (Window(170), 5.22, "abrupt", 744),
        (Discounted(0.99412), 5.08, "abrupt", 983),
        (Restart(170), 5.08, "abrupt", 720),
        (Window(388), 5.39, "slow", 295),
        (Discounted(0.99742), 5.25, "slow", 242),
        (Restart(388), 5.25, "slow", 407),
    ],
)
def test_russac_benchmark_matches_reference_values(belief, beta, drift, expected):
    policy = LinUCB(lam=0.1, beta=beta, belief=belief)
    # The reference has 100 seeds.
    regret = repjax.simulate(policy, SquareArms.from_path_name(drift), seeds=100).regret
    assert_mean(regret, expected, float(regret.std()) / 10)


make_click_env = partial(Arms, fresh=True, norm_min=5, norm_max=5, rewards="clicks")


@pytest.mark.parametrize(
    ("env", "prior", "expected"),
    [
        (make_click_env(d=5, K=20, N=500), "isotropic", (14.0, 0.1)),
        pytest.param(
            make_click_env(d=12, r=2, K=10, N=100, tau=60), "isotropic", (1112, 3), marks=slow
        ),
        pytest.param(
            make_click_env(d=12, r=2, K=10, N=100, tau=60),
            repjax.priors.Learned(4),
            (548, 3),
            marks=slow,
        ),
    ],
)
def test_logistic_thompson_sampling_matches_reference_values(env, prior, expected):
    assert_mean(
        repjax.simulate(LinTS(prior=prior, belief="laplace"), env, seeds=128).regret, *expected
    )


@slow
@pytest.mark.parametrize("policy_class", [LinTS, LinUCB])
@pytest.mark.parametrize("belief", [Discounted(0.95), Window(20), Restart(20), Laplace()], ids=type)
def test_learned_prior_reduces_regret_for_each_belief_and_policy(policy_class, belief):
    parameters = {"rewards": "clicks"} if isinstance(belief, Laplace) else {"noise": 2}
    env = Drifting(d=6, r=2, N=40, tau=30, K=8, turn=0.5, norm_min=4, norm_max=4, **parameters)
    isotropic, learned = (
        repjax.simulate(policy_class(prior=prior, belief=belief), env, seeds=64).regret
        for prior in ("isotropic", "learned")
    )
    difference = isotropic - learned
    assert difference.mean() > 4 * difference.std() / 8


@slow
def test_a_forward_gradient_in_gamma_matches_finite_differences(x64):
    env = Drifting(d=3, N=60)
    key = jax.random.key(0)

    @jax.jit
    def compute_regret(gamma):
        return repjax.rollout(LinTS(belief=Discounted(gamma)), env, key).regret

    slope = (compute_regret(0.9 + 1e-7) - compute_regret(0.9 - 1e-7)) / 2e-7
    gradient = jax.jacfwd(compute_regret)(jnp.array(0.9))
    assert float(gradient) == pytest.approx(float(slope), rel=1e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Discounted(0), "gamma = 0 is too small"),
        (lambda: Discounted(1.01), "gamma = 1.01"),
        (lambda: Discounted(float("nan")), "gamma = nan"),
        (lambda: Window(0), "rounds = 0"),
        (lambda: Restart(2.5), "rounds = 2.5"),
        (lambda: LinUCB(belief="window"), "needs a value for rounds"),
        (lambda: LinUCB(belief=Window(5), lazy=0.1), "Window has no step_held. Leave lazy out"),
        (lambda: LinTS(belief="laplace", lazy=0.1), "Laplace has no step_held"),
        (lambda: repjax.simulate(LinTS(belief="laplace"), Subspace()), 'rewards = "clicks"'),
    ],
)
def test_invalid_parameters_are_rejected_by_name(call, message):
    with pytest.raises(repjax.InputError, match=message):
        call()
