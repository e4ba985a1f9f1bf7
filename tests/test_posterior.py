import jax
import jax.numpy as jnp
import numpy as np
import pytest
from agreement import assert_mean
from hypothesis import given
from hypothesis import strategies as st

from repjax import InputError
from repjax.policies import LinUCB
from repjax.posterior import Gaussian
from repjax.protocols import Problem


@jax.jit
def apply_updates(belief, *rows):
    return jax.lax.scan(lambda belief, row: (belief.update(*row), None), belief, rows)[0]


@pytest.mark.optimised
def test_float32_is_within_a_percent_after_a_million_updates_mostly_of_one_arm():
    rng = np.random.default_rng(0)
    n = 10**6
    d = 6
    arms = rng.normal(size=(20, d)) / d**0.5
    X = arms[np.where(rng.random(n) < 0.98, 0, rng.integers(20, size=n))]
    y = X @ rng.normal(size=d) + rng.normal(size=n)
    V = np.eye(d) + X.T @ X
    belief = jax.device_get(apply_updates(Gaussian.init(np.zeros(d), np.eye(d)), X, y))
    root = belief.root.astype(float)
    mean_error = belief.mean - np.linalg.solve(V, X.T @ y)
    np.testing.assert_allclose(np.linalg.eigvalsh(root.T @ V @ root), 1, rtol=0.01)
    assert mean_error @ V @ mean_error < 0.1  # The statistical error is about d in this norm.
    assert belief.information == pytest.approx(np.linalg.slogdet(V)[1], rel=0.01)


@pytest.mark.parametrize("k", [2, 4, 7])
@given(st.integers(0, 10**6), st.sampled_from([1e-4, 1, 1e4]))
def test_updating_equals_conditioning_on_all_rewards_at_once(k, seed, scale):
    rng = np.random.default_rng(seed)
    mean = scale * rng.normal(size=4)
    root = scale * rng.normal(size=(4, k))
    X = rng.normal(size=(70, 4))
    y = scale * rng.normal(size=70)
    noise = scale * rng.uniform(0.5, 2, 70)
    pulls = rng.choice([0.0, 1, 5, 1000], 70)
    # In the coordinates of the root's columns, the prior is standard.
    weights = pulls / noise**2
    F = X @ root
    precision = np.eye(k) + F.T * weights @ F
    shift = np.linalg.solve(precision, F.T * weights @ (y - X @ mean))
    covariance = root @ np.linalg.solve(precision, root.T)
    with jax.enable_x64(True):
        belief = apply_updates(Gaussian.init(mean, root), X, y, noise, pulls)
        np.testing.assert_allclose(belief.mean, mean + root @ shift, atol=1e-8 * scale)
        np.testing.assert_allclose(belief.covariance, covariance, atol=1e-12 * scale**2)
        np.testing.assert_allclose(belief.width(X) ** 2, np.sum(X @ covariance * X, 1), rtol=1e-5)
        np.testing.assert_allclose(belief.information, np.linalg.slogdet(precision)[1])


def test_a_noiseless_update_is_exact_and_idempotent():
    rows = np.array([[1.0, 0], [1, 0]]), np.full(2, 3.0), np.zeros(2)
    belief = apply_updates(Gaussian.init([0, 1], np.eye(2)), *rows)
    assert belief.mean.tolist() == [3, 1] and belief.covariance.tolist() == [[0, 0], [0, 1]]


def test_samples_have_the_covariance_and_stay_in_its_span():
    belief = Gaussian.init([1, 2], [[3], [4]])
    keys = jax.random.split(jax.random.key(0), 20_000)
    offsets = np.asarray(jax.vmap(lambda key: belief.sample(key, 0.5))(keys)) - [1, 2]
    np.testing.assert_allclose(offsets @ [4, -3], 0, atol=1e-4)
    assert_mean(offsets[:, 0], 0)
    assert_mean(offsets[:, 0] * offsets[:, 1], 3)


def test_seeds_may_have_made_different_numbers_of_updates():
    X = np.random.default_rng(0).normal(size=(80, 3)).astype("float32")

    def apply_first_updates(n):
        initial_state = Gaussian.init(jnp.zeros(3), jnp.eye(3))
        return jax.lax.fori_loop(0, n, lambda i, b: b.update(jnp.asarray(X)[i], 0.0), initial_state)

    counts = np.array([5, 32, 80])
    covariances = jax.vmap(lambda n: apply_first_updates(n).covariance)(counts)
    for n, actual in zip(counts, covariances, strict=True):
        np.testing.assert_allclose(actual, np.linalg.inv(np.eye(3) + X[:n].T @ X[:n]), atol=1e-6)


def test_a_root_of_the_wrong_shape_is_rejected():
    with pytest.raises(InputError, match=r"root has shape \(2, 3\)"):
        Gaussian.init(np.zeros(3), np.ones((2, 3)))


@pytest.mark.parametrize("lam", [1e-6, 1, 100])
def test_cached_widths_equal_recomputed_widths(lam):
    rng = np.random.default_rng(0)
    arms = jnp.asarray(rng.normal(size=(7, 4)))

    policy = LinUCB(lam=lam, beta=1).bind(Problem(4, 4, 200, arms=arms))

    def update_and_compare_widths(state, x):
        state = policy.step(state, arms, x, 0.0)
        return state, [(policy.bonus(state, x), state.belief.width(x)) for x in (arms, 2 * arms)]

    initial_state = policy.init(jax.random.key(0))
    assert initial_state.squared_widths is not None
    actions = arms[rng.integers(7, size=200)]
    _, width_pairs = jax.lax.scan(update_and_compare_widths, initial_state, actions)
    root_rounding_error = 1.2e-7 / lam**0.5
    for cached_widths, recomputed_widths in width_pairs:
        np.testing.assert_allclose(
            cached_widths, recomputed_widths, rtol=1e-5, atol=root_rounding_error
        )


def test_the_bonus_of_a_subclass_follows_its_own_posterior():
    class Inflated(LinUCB):
        def posterior(self, state):
            mean, root = super().posterior(state)
            return mean, 3 * root

    arms = np.random.default_rng(0).normal(size=(5, 3)) / 2
    policy = Inflated(lam=1, beta=1).bind(Problem(3, 3, 100, arms=arms))
    state = policy.init(jax.random.key(0))
    actions = arms[np.arange(40) % 5]
    for action in actions:
        state = policy.step(state, arms, action, 1.0)
    covariance = np.linalg.inv(np.eye(3) + actions.T @ actions)
    expected = 3 * np.sqrt(np.diag(arms @ covariance @ arms.T))
    np.testing.assert_allclose(policy.bonus(state, policy.problem.arms), expected, rtol=1e-5)
