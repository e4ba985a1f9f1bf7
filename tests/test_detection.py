import jax
import jax.numpy as jnp
import numpy as np
import pytest
from agreement import assert_mean
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from repjax import InputError, detection, linalg


def compute_reference_probability(n, xi, noncentrality):
    """Return the alarm probability, with the noncentral χ as a Poisson mixture of central ones."""
    j = np.arange(2000)
    acceptance_probabilities = stats.chi.cdf(n**0.5 + xi, n + 2 * j) - stats.chi.cdf(
        n**0.5 - xi, n + 2 * j
    )
    return 1 - stats.poisson.pmf(j, noncentrality / 2) @ acceptance_probabilities


@pytest.mark.slow
@pytest.mark.parametrize(
    ("n_od", "repeats", "off_subspace_norm"), [(7, 1, 0), (7, 3, 0.6), (7, 8, 1), (2, 5, 0)]
)
def test_measured_alarm_rates_match_the_chi_distributions(n_od, repeats, off_subspace_norm):
    basis = linalg.haar(jax.random.key(0), 10, 3)
    complement = linalg.orthogonal_complement(basis)
    xi = detection.calibrate_xi(n_od, 0.05)
    theta = basis[:, 0] + off_subspace_norm * complement[:, 0]

    def sample_alarm(key):
        arms_key, noise_key = jax.random.split(key)
        arms = detection.probe_arms(arms_key, complement, n_od)
        rewards = arms @ theta + 0.8 * jax.random.normal(noise_key, (repeats, n_od))
        return detection.is_outlier(rewards.sum(axis=0), repeats, 0.8, xi)

    alarms = jax.jit(jax.vmap(sample_alarm))(jax.random.split(jax.random.key(1), 100_000))
    noncentrality = repeats * off_subspace_norm**2 / 0.8**2
    assert_mean(
        alarms,
        compute_reference_probability(n_od, xi, noncentrality) if off_subspace_norm else 0.05,
    )


@given(st.integers(1, 200), st.floats(1e-6, 0.2), st.floats(0.1, 5), st.floats(0.3, 0.99))
def test_calibration_gives_the_false_alarm_rate_and_the_minimum_repeats(n_od, alpha, noise, power):
    xi = detection.calibrate_xi(n_od, alpha)
    repeats = detection.calibrate_repeats(n_od, xi, 0.5, noise, power)
    noncentrality_per_pull = (0.5 / noise) ** 2
    assert compute_reference_probability(n_od, xi, 0) == pytest.approx(alpha, rel=1e-5)
    assert compute_reference_probability(n_od, xi, (repeats - 1) * noncentrality_per_pull) < power
    assert compute_reference_probability(n_od, xi, repeats * noncentrality_per_pull) >= power


def test_the_detector_as_published_has_almost_no_power():
    xi = detection.calibrate_xi(17, 0.01)
    assert detection.alarm_probability(17, xi, 1.0) == pytest.approx(0.014, abs=5e-4)


def test_nan_is_an_outlier_and_zero_noise_is_rejected():
    assert detection.is_outlier(jnp.array([jnp.nan]), 1, 1.0, 2.0)
    with pytest.raises(InputError, match="noise = 0"):
        detection.calibrate_repeats(3, 2.0, 1.0, 0.0)
