import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from agreement import assert_mean
from hypothesis import given
from hypothesis import strategies as st
from pseudocode import compute_top_vectors, draw_context

from repjax import InputError, linalg
from repjax.linalg.roots import compute_inverse_root
from repjax.linalg.spectrum import compute_row_spectrum
from repjax.linalg.subspace_iteration import iterate_subspace

RNGS = st.integers(0, 2**32 - 1).map(np.random.default_rng)


@pytest.mark.slow
@given(RNGS, st.sampled_from([2, 9]))
def test_least_squares_matches_numpy_when_underdetermined_and_overdetermined(rng, n):
    X = rng.normal(size=(n, 4))
    y = rng.normal(size=n)
    with jax.enable_x64(True):
        np.testing.assert_allclose(linalg.least_squares(X, y), np.linalg.pinv(X) @ y, atol=1e-9)


@pytest.mark.slow
@given(RNGS)
def test_least_squares_on_sums_equals_least_squares_on_every_reward(rng):
    arms = rng.normal(size=(5, 3))
    counts = rng.integers(0, 4, size=5)
    arm_indices = np.repeat(np.arange(5), counts)
    y = rng.normal(size=arm_indices.size)
    with jax.enable_x64(True):
        actual = linalg.least_squares(arms, np.bincount(arm_indices, y, 5), counts.astype(float))
    np.testing.assert_allclose(
        actual, np.linalg.pinv(arms[arm_indices], rcond=1e-10) @ y, atol=1e-8
    )


@given(RNGS)
def test_svd_and_eigh_recover_the_same_signed_ordered_basis(rng):
    W = rng.normal(size=(7, 5))
    with jax.enable_x64(True):
        np.testing.assert_allclose(
            linalg.top_eigenvectors(W @ W.T, 3), compute_top_vectors(W, 3), atol=1e-8
        )
        np.testing.assert_allclose(
            linalg.top_singular_vectors(W, 3), compute_top_vectors(W, 3), atol=1e-8
        )


def test_fewer_estimates_than_the_rank_still_give_a_basis():
    basis = linalg.top_singular_vectors(jnp.ones((5, 1)), 3)
    np.testing.assert_allclose(basis.T @ basis, np.eye(3), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_top_eigenvectors_do_not_depend_on_the_guess(dtype):
    rng = np.random.default_rng(0)
    grams = []
    guesses = []
    is_easy = []
    for fourth_eigenvalue in (0.0, 0.02, 0.5, 0.95):
        Q = np.linalg.qr(rng.normal(size=(20, 20)))[0]
        spectrum = np.r_[3, 2, 1, fourth_eigenvalue * 0.5 ** np.arange(17)]
        close_guess = Q[:, :3] + 0.01 * rng.normal(size=(20, 3))
        # The third guess is an invariant subspace, but not the leading one.
        for guess in (close_guess, np.zeros((20, 3)), Q[:, [0, 1, 3]], rng.normal(size=(20, 3))):
            grams.append(Q * spectrum @ Q.T)
            guesses.append(guess)
            is_easy.append(guess is close_guess and fourth_eigenvalue < 0.1)
    with jax.enable_x64(dtype == "float64"):
        actual = jax.vmap(lambda P, g: linalg.top_eigenvectors(P, 3, g))(
            *map(jnp.array, (grams, guesses))
        )
        is_certified = jax.vmap(iterate_subspace)(jnp.array(grams), jnp.array(guesses))[1]
    np.testing.assert_allclose(
        actual, [compute_top_vectors(P, 3) for P in grams], atol=500 * np.finfo(dtype).eps
    )
    assert np.asarray(is_certified)[is_easy].all() and not np.asarray(is_certified).all()


@given(RNGS, st.sampled_from([2, 3, 4]))
def test_angles_distance_and_complement_match_scipy(rng, k):
    A = draw_context(rng, 7, k, 1)[0]
    B = draw_context(rng, 7, 3, 1)[0]
    with jax.enable_x64(True):
        angles = linalg.principal_angles(A, B)
        distance = float(linalg.subspace_distance(A, B))
        complete_basis = np.hstack([B, linalg.orthogonal_complement(B)])
    np.testing.assert_allclose(angles, scipy.linalg.subspace_angles(A, B)[::-1], atol=1e-7)
    assert distance == pytest.approx(np.linalg.norm(A.T @ scipy.linalg.null_space(B.T)))
    np.testing.assert_allclose(complete_basis.T @ complete_basis, np.eye(7), atol=1e-12)


def test_tiny_angles_are_accurate_in_float32():
    B = jnp.array([[1.0], [0.0]])
    A = jnp.array([[1.0], [1e-6]])
    assert linalg.principal_angles(A, B)[0] == pytest.approx(1e-6, rel=1e-4)
    assert linalg.subspace_distance(A, B) == pytest.approx(1e-6, rel=1e-4)


def test_haar_entries_have_the_moments_of_the_sphere():
    keys = jax.random.split(jax.random.key(0), 20_000)
    bases = np.asarray(jax.jit(jax.vmap(lambda key: linalg.haar(key, 5, 2)))(keys))
    for entry in (bases[:, 0, 0], bases[:, 1, 1], bases[:, 4, 0]):
        assert_mean(entry, 0)
        assert_mean(entry**2, 1 / 5)
        assert_mean(entry**4, 3 / (5 * 7))


@pytest.mark.parametrize(("d", "sines"), [(8, [0.3] * 3), (4, [0, 0, 0.3]), (3, [0] * 3)])
def test_tilt_gives_the_requested_angles(x64, d, sines):
    basis = draw_context(np.random.default_rng(0), d, 3, 0)[0]
    tilted = np.asarray(jax.jit(linalg.tilt)(jax.random.key(1), basis, 0.3))
    np.testing.assert_allclose(tilted.T @ tilted, np.eye(3), atol=1e-12)
    actual = np.sin(scipy.linalg.subspace_angles(tilted, np.asarray(basis)))
    np.testing.assert_allclose(np.sort(actual), sines, atol=1e-7)


def test_gradients_of_differentiable_kernels_match_finite_differences(x64):
    rng = np.random.default_rng(0)
    W = rng.normal(size=(6, 4))
    B = draw_context(rng, 6, 2, 1)[0]
    direction = rng.normal(size=(6, 4))

    def compute_loss(W):
        first = linalg.top_eigenvectors(W @ W.T, 2)
        second = linalg.top_singular_vectors(W, 2)
        tilted = linalg.tilt(jax.random.key(0), second, 0.2)
        fitted = linalg.least_squares(W, B[:, 0]).sum()
        return linalg.subspace_distance(first, B) + linalg.principal_angles(tilted, B)[0] + fitted

    value_and_grad_fn = jax.jit(jax.value_and_grad(compute_loss))
    finite_difference = (
        value_and_grad_fn(W + 1e-6 * direction)[0] - value_and_grad_fn(W - 1e-6 * direction)[0]
    ) / 2e-6
    assert np.sum(value_and_grad_fn(W)[1] * direction) == pytest.approx(
        float(finite_difference), rel=1e-5
    )


def test_normalize_vector_maps_zero_to_the_first_axis_and_propagates_nan():
    np.testing.assert_array_equal(linalg.normalize_vector(jnp.zeros(3)), [1, 0, 0])
    assert jnp.isnan(linalg.normalize_vector(jnp.array([jnp.nan, 1.0]))).all()


def test_a_rank_above_the_dimension_is_rejected():
    with pytest.raises(InputError, match="r = 4 does not fit d = 3"):
        linalg.top_eigenvectors(jnp.eye(3), 4)


def test_principal_angles_depend_only_on_the_column_spaces(x64):
    A, B = np.random.default_rng(0).normal(size=(2, 6, 3)) * [1e-3, 1, 50]
    np.testing.assert_allclose(linalg.principal_angles(A, A), 0, atol=1e-12)
    np.testing.assert_allclose(
        linalg.principal_angles(A, B), scipy.linalg.subspace_angles(A, B)[::-1], atol=1e-7
    )


def test_row_spectrum_is_accurate_below_the_rounding_error_of_the_gram_matrix():
    rotations = np.linalg.qr(np.random.default_rng(0).normal(size=(2, 6, 6)))[0]
    singular_values = np.array([1, 0.3, 1e-3, 1e-4, 0, 0])
    values, vectors = compute_row_spectrum(
        jnp.asarray(rotations[0] * singular_values @ rotations[1].T), 0.0
    )
    np.testing.assert_allclose(values, singular_values**2, rtol=0.01, atol=1e-11)
    np.testing.assert_allclose(np.abs(np.sum(vectors * rotations[1], axis=0))[:4], 1, atol=1e-4)


def test_inverse_root_is_accurate_far_from_the_identity():
    rows = np.random.default_rng(0).normal(size=(9, 4))
    perturbation = 1e7 * rows.T @ rows
    root = np.asarray(compute_inverse_root(jnp.asarray(perturbation, "float32")), float)
    np.testing.assert_allclose(root.T @ (np.eye(4) + perturbation) @ root, np.eye(4), atol=1e-5)
