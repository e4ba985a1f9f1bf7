"""A phase plays the arms that it names, and estimates by least squares."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from repjax import simulate, trace
from repjax.envs import Dataset
from repjax.protocols import Phase, PhasedPolicy, Pulls

ARMS = np.array([[0.6, 0.8], [1, 0], [0, 1], [-0.8, 0.6]])
estimate_theta = jax.jit(lambda counts, arms, sums: Pulls(counts, arms).estimate(sums))


class Planned(PhasedPolicy):
    counts: jax.Array
    rows: jax.Array = None

    def phases(self):
        rows = self.problem.arms if self.rows is None else self.rows
        return [Phase(lambda task: Pulls(self.counts, rows))]


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["tasks", "rounds"])
def test_arms_that_are_not_orthonormal_give_the_true_theta(engine):
    policy = Planned(np.array([10.0, 10]), np.array([[1, 0], [0.8, 0.6]]))
    results = simulate(policy, Dataset(tasks=[[0, 1]], N=1020, noise=0), seeds=1, engine=engine)
    assert results.regret.item() == pytest.approx(14, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [None, ARMS], ids=["problem.arms", "a copy"])
def test_rows_that_are_arms_are_played_themselves(rows):
    env = Dataset(tasks=[[1, 0]], arms=ARMS, N=1000, noise=0)
    regrets = [
        simulate(Planned(1000 * one_hot, rows), env, seeds=1).regret.item() for one_hot in np.eye(4)
    ]
    assert regrets == pytest.approx([400, 0, 1000, 1800])


@pytest.mark.slow
def test_a_substitute_arm_complements_the_exact_arms_and_ignores_rows_without_pulls():
    policy = Planned(np.array([0.0, 1, 1]), np.array([[0.1, 0.1], [0.5, 0.5], ARMS[0]]))
    trajectory = trace(policy, Dataset(tasks=[[0, 1]], arms=ARMS, N=3, noise=0))
    np.testing.assert_allclose(trajectory.action[0], ARMS[[3, 0, 2]], rtol=1e-6)


@given(st.integers(0, 999), st.integers(1, 5), st.integers(-6, 6), st.integers(0, 12))
def test_the_estimate_is_numpys_least_squares_for_any_rank_scale_and_counts(
    seed, rank, log_scale, max_log_count
):
    rng = np.random.default_rng(seed)
    coefficients = 10.0**log_scale * rng.normal(size=(8, rank))
    basis, _ = np.linalg.qr(rng.normal(size=(5, rank)))
    arms = coefficients @ basis.T
    counts = np.floor(10 ** rng.uniform(0, max_log_count, 8)) * (rng.random(8) < 0.8)
    means = 10.0**log_scale * rng.normal(size=8)
    weights = np.sqrt(counts)
    expected = np.linalg.lstsq(arms * weights[:, None], means * weights, rcond=1e-11)[0]
    actual = estimate_theta(jnp.array(counts), jnp.array(arms), jnp.array(counts * means))
    np.testing.assert_allclose(actual, expected, atol=2e-3 * np.abs(expected).max())
