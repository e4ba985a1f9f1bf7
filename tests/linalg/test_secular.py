"""Rank-one updates of a spectrum, and Householder completion, against LAPACK in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from repjax.linalg.reflections import complete_axes
from repjax.linalg.secular import add_outer_product
from repjax.linalg.spectrum import Spectrum, compute_orthogonal_spectrum

SEED_COUNT = 50
add_outer_products = jax.jit(jax.vmap(add_outer_product))


def sample_problem(rng, kind, d):
    """Return descending eigenvalues, eigenvectors and a vector."""
    values = np.abs(rng.normal(size=d))
    vectors = np.linalg.qr(rng.normal(size=(d, d)))[0]
    vector = rng.normal(size=d)
    graded_vector = vectors @ (vector * 10 ** rng.uniform(-8, 0, d))
    values, vectors, vector = {
        "generic": (values, vectors, vector),
        "tied": (np.round(values), vectors, vector),
        "indefinite": (np.round(3 * rng.normal(size=d)), vectors, vector),
        "low_rank": (values * (np.arange(d) < rng.integers(d)), vectors, vector),
        "graded": (10 ** rng.uniform(-14, 0, d), vectors, graded_vector),
        "clustered": (1 + 10 ** rng.uniform(-8, 0, d), vectors, graded_vector),
        "integer": (np.round(3 * values), np.eye(d), np.round(vector) * (rng.random(d) < 0.3)),
        "zero_vector": (values * rng.integers(2), vectors, 0 * vector),
        "small": (1e-18 * values, vectors, 1e-9 * vector),
        "large": (1e24 * values, vectors, 1e12 * vector),
        "dominant_vector": (values, vectors, 1e6 * vector),
    }[kind]
    return np.sort(values)[::-1], vectors, vector


def compose_matrices(values, vectors):
    return np.einsum("sij,sj,skj->sik", vectors, values, vectors)


@pytest.mark.parametrize(
    "kind",
    [
        *("generic", "tied", "indefinite", "low_rank", "graded", "clustered", "integer"),
        *("zero_vector", "small", "large", "dominant_vector"),
    ],
)
@pytest.mark.parametrize(("d", "dtype"), [(1, "float32"), (12, "float32"), (12, "float64")])
def test_an_update_is_accurate_to_a_few_rounding_errors(kind, d, dtype):
    rng = np.random.default_rng(d)
    problems = [sample_problem(rng, kind, d) for _ in range(SEED_COUNT)]
    values, vectors, vector = map(np.array, zip(*problems, strict=True))
    with jax.enable_x64(dtype == "float64"):
        result = add_outer_products(Spectrum(values, vectors), vector)
    assert result.eigenvalues.dtype == dtype
    actual_values, actual_vectors = (np.asarray(x, float) for x in result)

    expected = compose_matrices(values, vectors) + vector[:, :, None] * vector[:, None]
    tolerance = 4 * d * np.finfo(dtype).eps
    scales = np.abs(values).max(axis=1) + np.sum(vector**2, axis=1)
    value_errors = np.abs(actual_values - np.linalg.eigvalsh(expected)[:, ::-1]).max(axis=1)
    matrix_errors = np.abs(compose_matrices(actual_values, actual_vectors) - expected).max((1, 2))
    assert np.all(value_errors <= tolerance * scales)
    assert np.all(matrix_errors <= tolerance * scales)
    assert np.abs(actual_vectors.mT @ actual_vectors - np.eye(d)).max() <= tolerance


def test_many_updates_keep_eigenvalues_that_a_gram_matrix_would_lose():
    d = 12
    rng = np.random.default_rng(0)
    basis = np.linalg.qr(rng.normal(size=(d, 2)))[0]
    rows = rng.normal(size=(3000, 2)) @ basis.T + 1e-4 * rng.normal(size=(3000, d))

    @jax.jit
    def add_rows(rows):
        initial = Spectrum(jnp.zeros(d), jnp.eye(d))
        return lax.scan(lambda x, row: (add_outer_product(x, row), None), initial, rows)[0]

    values, vectors = add_rows(rows)
    expected = np.linalg.svdvals(rows) ** 2
    assert expected[2] < np.finfo("float32").eps * expected[0]
    np.testing.assert_allclose(values, expected, rtol=0.01)
    np.testing.assert_allclose(vectors.T @ vectors, np.eye(d), atol=1e-6)


def test_nan_propagates_and_affects_no_other_seed():
    rng = np.random.default_rng(1)
    problems = [sample_problem(rng, "generic", 12) for _ in range(SEED_COUNT)]
    values, vectors, vector = map(np.array, zip(*problems, strict=True))
    expected = add_outer_products(Spectrum(values, vectors), vector)
    vector[0, 3] = np.nan
    values[1], vectors[1], vector[1] = sample_problem(rng, "clustered", 12)  # It takes more steps.
    actual = add_outer_products(Spectrum(values, vectors), vector)
    for actual_leaf, expected_leaf in zip(actual, expected, strict=True):
        assert np.isnan(actual_leaf[0]).all()
        np.testing.assert_array_equal(actual_leaf[2:], expected_leaf[2:])


def test_completed_axes_are_those_of_lapack():
    d = 6
    column_counts = np.arange(d + 1)
    columns = np.random.default_rng(0).normal(size=(d + 1, d, d))
    columns[2] = -np.eye(d)  # LAPACK skips a reflection that has nothing to eliminate.
    actual = jax.jit(jax.vmap(complete_axes))(columns, column_counts)
    masked_columns = np.where(np.arange(d) < column_counts[:, None, None], columns, 0)
    np.testing.assert_allclose(actual, np.linalg.qr(masked_columns)[0].mT, atol=1e-5)


def test_orthogonal_columns_have_their_squared_norms_as_eigenvalues():
    columns = np.linalg.qr(np.random.default_rng(0).normal(size=(6, 2)))[0] * [3.0, 2.0]
    values, vectors = jax.jit(compute_orthogonal_spectrum)(columns)
    np.testing.assert_allclose(values, [9, 4, 0, 0, 0, 0], rtol=1e-6)
    np.testing.assert_allclose((vectors * values) @ vectors.T, columns @ columns.T, atol=1e-5)
