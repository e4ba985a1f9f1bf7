"""The update of `Learned()`, against a NumPy reference and against the isotropic prior."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import isotonic_regression

from repjax import simulate
from repjax.beliefs import Discounted, Laplace, Restart, Window
from repjax.envs import Arms, Gaussian, Subspace, Switching
from repjax.policies import LinTS
from repjax.posterior import Gaussian as Posterior
from repjax.priors import Learned
from repjax.priors.calibrated import fit_nonincreasing
from repjax.protocols import Problem

jit_fit_nonincreasing = jax.jit(fit_nonincreasing)


def fit_with_scipy(sums, weights):
    fit = isotonic_regression(sums / weights, weights=weights, increasing=False)
    return fit.x, np.repeat(fit.weights, np.diff(fit.blocks))


@given(st.integers(0, 999), st.integers(0, 12))
def test_nonincreasing_fit_matches_scipy_isotonic_regression(seed, weight_decades):
    rng = np.random.default_rng(seed)
    weights = 10 ** rng.uniform(0, weight_decades, 6)
    sums = weights * rng.exponential(size=6)
    with jax.enable_x64(True):
        np.testing.assert_allclose(
            jit_fit_nonincreasing(sums, weights), fit_with_scipy(sums, weights), rtol=1e-9
        )


def iter_reference_priors(data, d, norm):
    """Yield the mean and the covariance after each task, from its G = Σxxᵀ and b = Σyx."""
    identity = np.eye(d)
    initial_variance = norm**2 / d
    mean = np.zeros(d)
    axes = np.eye(d)
    variances = eigenvalues = np.full(d, initial_variance)
    precision = weighted_mean = 0
    for task_count, (G, b) in enumerate(data, 1):
        system = identity + G @ (axes * variances) @ axes.T
        information = np.linalg.solve(system, G)
        mean_score = np.linalg.solve(system, b - G @ mean)
        rotated_information = axes.T @ information @ axes
        rotated_score = axes.T @ mean_score
        covariance_score = np.outer(rotated_score, rotated_score) - rotated_information
        axis_information = rotated_information.diagonal()
        task_weights = axis_information**2
        if task_count == 1:
            weights = np.full(d, axis_information.mean() ** 2)
            sums = weights * variances
            fisher = weights[0]
        decay = (1 - 1 / (task_count + 2)) ** 4
        sums = decay * sums + covariance_score.diagonal() + task_weights * variances
        weights = decay * weights + task_weights

        fisher = fisher + np.outer(axis_information, axis_information)
        score_shift = np.diag(task_weights * (variances - eigenvalues))
        covariance = np.diag(eigenvalues) + (covariance_score + score_shift) / fisher
        eigenvalues, rotation = (array[..., ::-1] for array in np.linalg.eigh(covariance))
        axes = axes @ rotation
        fisher = 1 / (rotation.T**2 @ (1 / fisher) @ rotation**2)
        values, block_weights = fit_with_scipy(sums, weights)
        variances = np.maximum(values, 0) + 0.5 / np.sqrt(block_weights)

        precision = precision + information
        weighted_mean = weighted_mean + mean_score + information @ mean
        regularized_precision = precision + identity / initial_variance
        estimate = np.linalg.solve(regularized_precision, weighted_mean)
        degrees_of_freedom = np.trace(np.linalg.solve(regularized_precision, precision))
        threshold = degrees_of_freedom + np.sqrt(2 * degrees_of_freedom)
        mean = estimate * max(1 - threshold / (estimate @ weighted_mean), 0)
        yield mean, (axes * variances) @ axes.T


def test_proposals_match_the_reference_implementation(x64):
    rng = np.random.default_rng(0)
    d = 4
    task_actions = rng.normal(size=(30, 9, d))
    thetas = rng.normal([1, 0, 0, 0], [0.3, 1, 0.1, 0], (30, d))
    data = [
        (X.T @ X, X.T @ (X @ theta + rng.normal(size=9)))
        for X, theta in zip(task_actions, thetas, strict=True)
    ]
    prior = Learned().bind(Problem(d, d, 9, norm_max=2.0))
    state = prior.init(None)
    learn = jax.jit(prior.learn)
    reference_priors = iter_reference_priors(data, d, 2)
    for (G, b), (expected_mean, expected_covariance) in zip(data, reference_priors, strict=True):
        mean, root = map(np.asarray, prior.propose(state, None))
        C = np.linalg.inv(np.linalg.inv(root @ root.T) + G)
        state = learn(state, Posterior.init(mean + C @ (b - G @ mean), np.linalg.cholesky(C)))
        mean, root = prior.propose(state, None)
        np.testing.assert_allclose(mean, expected_mean, atol=1e-8)
        np.testing.assert_allclose(root @ root.T, expected_covariance, atol=1e-8)


def compute_regret_ratio(env, seeds, dtype="float32", **parameters):
    """Return the ratio of the learned to the isotropic prior's regret, and its standard error."""
    learned, isotropic = (
        simulate(LinTS(prior=prior, **parameters), env, seeds=seeds, dtype=dtype).regret.values
        for prior in ("learned", "isotropic")
    )
    ratio = learned.mean() / isotropic.mean()
    return ratio, (learned - ratio * isotropic).std() / isotropic.mean() / seeds**0.5


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize(
    ("env", "lazy", "expected"),
    [
        (Subspace(), 1, 0.256),
        (Arms(d=20, r=3, K=10, fresh=True, N=200, tau=100, noise=0.5), 0, 0.475),
        (Gaussian(d=8, K=20, fresh=True, N=200, tau=20), 0, 0.350),
        (Subspace(d=8, r=8), 1, 0.993),
        (Subspace(N=1e6, off_subspace=0.05), 1, 0.885),
        (Subspace(d=10, r=2, N=1e10, tau=100), 1, 0.431),
    ],
    ids=["W1", "W3", "W4", "nothing to learn", "off the subspace", "N = 1e10"],
)
def test_regret_ratio_matches_an_independent_simulation(env, lazy, expected):
    ratio, error = compute_regret_ratio(env, 64, lazy=lazy)
    assert abs(ratio - expected) < 4 * np.hypot(error, 0.01)


@pytest.mark.slow
def test_float32_agrees_with_float64_where_variances_are_far_apart():
    env = Switching(d=6, r=2, N=1e10, tau=60, contexts=2, noise=0.1)
    float32_ratio, error = compute_regret_ratio(env, 64, "float32", lazy=1)
    float64_ratio, _ = compute_regret_ratio(env, 64, "float64", lazy=1)
    assert abs(float32_ratio - float64_ratio) < 4 * 2**0.5 * error


@pytest.mark.slow
@pytest.mark.parametrize("belief", [Discounted(0.99), Window(40), Restart(40), Laplace()], ids=repr)
def test_learned_prior_reduces_regret_under_every_belief(belief):
    parameters = {"rewards": "clicks", "norm_min": 5, "norm_max": 5} if belief == Laplace() else {}
    env = Arms(d=8, r=1, K=10, fresh=True, N=60, tau=40, **parameters)
    ratio, error = compute_regret_ratio(env, 32, belief=belief)
    assert ratio + 4 * error < 1
