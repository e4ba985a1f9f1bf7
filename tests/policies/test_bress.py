import jax
import jax.numpy as jnp
import numpy as np
import pseudocode
import pytest
from agreement import assert_same_distribution
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg

from repjax import simulate
from repjax.envs import Subspace
from repjax.policies import BRESS
from repjax.policies.bress import cap_log_weights, sample_systematically


def cap_weights_iteratively(weights, m):
    weights = weights / weights.sum()
    while weights.max() > 1 / m + 1e-12:
        is_capped = weights >= 1 / m
        weights = np.where(
            is_capped, 1 / m, weights * (1 - is_capped.sum() / m) / weights[~is_capped].sum()
        )
    return weights


@given(st.lists(st.floats(-20, 3), min_size=5, max_size=5), st.integers(1, 4))
def test_capping_gives_the_excess_to_the_others_in_proportion(log_weights, m):
    log_weights = np.sort(log_weights)
    actual = np.exp(cap_log_weights(jnp.asarray(log_weights, "float32"), m))
    np.testing.assert_allclose(actual, cap_weights_iteratively(np.exp(log_weights), m), rtol=1e-4)


def test_each_direction_is_drawn_with_its_probability_and_none_twice():
    probabilities = jnp.array([1.0, 0.9, 0.55, 0.35, 0.2, 0.0])
    offsets = jnp.arange(2000) / 2000
    indices = jax.vmap(lambda offset: sample_systematically(probabilities, 3, offset))(offsets)
    assert (np.diff(indices) > 0).all()
    frequencies = np.bincount(indices.ravel(), minlength=6) / 2000
    np.testing.assert_allclose(frequencies, probabilities, atol=1e-3)


@pytest.mark.slow
def test_regret_matches_a_numpy_reference_in_distribution():
    rng = np.random.default_rng(0)
    reference_regrets = []
    for _ in range(400):
        W = np.eye(4) / 4
        total_regret = 0.0
        for task_index, theta in enumerate(pseudocode.draw_context(rng, 4, 1, 30)[1]):
            bandit = pseudocode.Bandit(theta, 100, 0.5, rng)
            w, V = np.linalg.eigh(W)
            if task_index == 0 or rng.random() < 0.3:
                u = pseudocode.explore_then_commit(bandit, np.eye(4), 40)
                W = linalg.expm(V * np.log(w) @ V.T - 1.5 * np.outer(u, u) / (u @ u))
                w, V = np.linalg.eigh(W)
                W = V * cap_weights_iteratively(w, 3) @ V.T
            else:
                probabilities = (1 - 3 * w).clip(0)
                index = rng.choice(4, p=probabilities / probabilities.sum())
                pseudocode.explore_then_commit(bandit, V[:, [index]], 10)
            total_regret += bandit.regret
        reference_regrets.append(total_regret)
    env = Subspace(d=4, r=1, N=100, tau=30, noise=0.5)
    run = simulate(BRESS(p=0.3, learning_rate=1.5), env, seeds=2048)
    assert_same_distribution(run.regret, reference_regrets)
