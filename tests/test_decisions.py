import jax
import jax.numpy as jnp
import numpy as np
import pytest
from agreement import assert_mean
from hypothesis import example, given
from hypothesis import strategies as st
from scipy import optimize

from repjax import decisions

jitted_farthest_in_ellipsoid = jax.jit(decisions.farthest_in_ellipsoid)
jitted_inverse_gap_weights = jax.jit(decisions.inverse_gap_weights)


def maximize_norm_numerically(centre, root):
    """Return the largest norm, by local optimisation from the best of many random directions."""

    def compute_negative_score(x):
        return -(x @ centre + np.linalg.norm(x @ root, axis=-1)) / np.linalg.norm(x, axis=-1)

    directions = np.random.default_rng(0).normal(size=(20_000, 3))
    initial_direction = directions[compute_negative_score(directions).argmin()]
    options = {"xatol": 1e-9, "fatol": 1e-13}
    return -optimize.minimize(
        compute_negative_score, initial_direction, method="Nelder-Mead", options=options
    ).fun


COORDINATES = st.sampled_from([0, 1e-12, -1e-4, 0.3, -1, 7])
RADII = st.sampled_from([0, 1e-3, 1, 1 + 1e-6, 2])


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-7), ("float32", 1e-5)])
@given(st.tuples(*[COORDINATES] * 3), st.tuples(*[RADII] * 3), st.booleans())
@example((0, 0, 0), (1, 1, 1), False)  # No data.
@example((0, 0.3, 0), (2, 1, 0.5), False)  # Orthogonal to the longest axis, which dominates.
@example((0, 0.3, 0), (2, 1, 0.5), True)
@example((0, 7, 0), (2, 1, 0.5), False)  # Orthogonal too, but the centre dominates.
@example((0, 3, 0), (2, 1, 0.5), False)  # On the boundary between the two cases.
def test_the_farthest_point_matches_brute_force(dtype, tolerance, centre, radii, is_rotated):
    rotation = (
        np.linalg.qr(np.random.default_rng(1).normal(size=(3, 3)))[0] if is_rotated else np.eye(3)
    )
    centre = rotation @ np.array(centre, float)
    root = rotation * np.array(radii, float)
    with jax.enable_x64(dtype == "float64"):
        point = np.asarray(jitted_farthest_in_ellipsoid(centre, root), float)
    expected_norm = maximize_norm_numerically(centre, root)
    assert np.linalg.norm(point) == pytest.approx(expected_norm, rel=tolerance, abs=1e-9)
    if expected_norm > 1e-6:
        action = point / np.linalg.norm(point)
        optimistic_value = action @ centre + np.linalg.norm(action @ root)
        assert optimistic_value == pytest.approx(expected_norm, rel=tolerance)


def test_tied_arms_are_chosen_uniformly_and_a_nan_score_gives_nan():
    keys = jax.random.split(jax.random.key(0), 20_000)
    select_arms = jax.vmap(decisions.best_arm, (0, None, None))
    chosen = np.asarray(select_arms(keys, jnp.eye(5), jnp.array([-2.0, -2, -2.001, -2, -2])))
    for arm in (0, 1, 3, 4):
        assert_mean(chosen[:, arm], 0.25)
    assert not chosen[:, 2].any()
    assert jnp.isnan(select_arms(keys, jnp.eye(5), jnp.array([1, jnp.nan, 0, 0, 0]))).all()


@given(st.integers(0, 10**6), st.floats(0.01, 1e4), st.sampled_from([2, 7, 3000]))
def test_inverse_gap_weights_equalise_the_min_max_problem(seed, gamma, K):
    means = np.random.default_rng(seed).normal(size=K)
    with jax.enable_x64(True):
        p = np.asarray(jitted_inverse_gap_weights(means, gamma))
    # With arm a the best, the adversary's optimal errors are 2(1[b = a] − p_b)/(γ p_b).
    for a in (0, K - 1, means.argmax()):
        errors = 2 * ((np.arange(K) == a) - p) / (gamma * p)
        true_means = means + errors
        value = true_means[a] - p @ true_means - gamma / 4 * p @ errors**2
        assert value == pytest.approx((K - 1) / gamma, rel=1e-6)


def test_one_nan_among_many_scores_gives_a_nan_action():
    scores = np.random.default_rng(0).random((256, 200), "float32")
    scores[:, 1] = np.nan
    select_arms = jax.vmap(
        lambda row: decisions.best_arm(jax.random.key(0), jnp.ones((200, 2)), row)
    )
    assert np.isnan(jax.jit(select_arms)(scores)).all()
