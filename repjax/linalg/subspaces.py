"""Estimating, sampling and comparing subspaces."""

from functools import partial
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray

from .._xla.branching import when_rare
from .._xla.gradient_guards import guard_gradient
from .._xla.normal import sample_normal
from .._xla.products import matmul
from ..errors import InputError
from .shapes import check_key, check_shapes
from .subspace_iteration import iterate_subspace, orthonormalize_rows


def top_eigenvectors(
    gram: Float[Array, "d d"], r: int, guess: Float[Array, "d r"] | None = None
) -> Float[Array, "d r"]:
    """Return the r leading eigenvectors of a symmetric matrix, such as Σ θ̂θ̂ᵀ.

    Differentiable where each of the r eigenvalues differs from all others.

    Args:
        gram: A symmetric matrix, shape [d, d].
        r: The number of eigenvectors, from 1 to d. Static.
        guess: An approximation of the result, shape [d, r]. A close one makes the call several
            times as fast. The result does not depend on it.

    Returns:
        The eigenvectors as columns, shape [d, r], in descending order of eigenvalue. In each, the
        entry of largest magnitude is positive.

    Raises:
        InputError: If an array has another shape, or `r` is not an integer from 1 to d.

    Examples:
        >>> import numpy as np
        >>> from repjax.linalg import top_eigenvectors
        >>> basis = top_eigenvectors(np.diag([1.0, 3.0, 2.0]), r=2)
        >>> np.allclose(basis, [[0, 0], [1, 0], [0, 1]])
        True
    """
    check_shapes("top_eigenvectors", gram=(gram, "d d"))
    _check_rank(r, len(gram))
    advice = "Pass an earlier result, or None."
    check_shapes("top_eigenvectors", advice, guess=(guess, f"{len(gram)} {r}"))
    return _compute_top_eigenvectors(jnp.asarray(gram, jnp.result_type(gram, float)), r, guess)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _compute_top_eigenvectors(gram: Float[Array, "d d"], r: int, guess: Any) -> Float[Array, "d r"]:
    def decompose_gram(_: object = None) -> Float[Array, "d r"]:
        # The transpose is the same matrix in LAPACK's column-major order, which avoids a copy.
        _, eigenvectors = jnp.linalg.eigh(gram.T)
        return eigenvectors[:, ::-1][:, :r]

    if guess is None or len(gram) < max(16, 4 * r):  # At these sizes `eigh` is as fast.
        return normalize_signs(decompose_gram())
    vectors, is_certified = iterate_subspace(gram, guess)
    return normalize_signs(when_rare(~is_certified, decompose_gram, vectors))


@_compute_top_eigenvectors.defjvp
def _top_eigenvectors_jvp(r: int, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """JAX's rule gives NaN if any two eigenvalues are equal, such as a low-rank matrix's zeros."""
    gram, guess = primals
    gram_tangent, _ = tangents
    eigenvalues, eigenvectors = jnp.linalg.eigh(gram)
    top_vectors = _compute_top_eigenvectors(gram, r, guess)
    gaps = eigenvalues[::-1][:r] - eigenvalues[:, None]
    coupling = matmul(eigenvectors.T, matmul(gram_tangent + gram_tangent.T, top_vectors)) / 2
    return top_vectors, matmul(eigenvectors, coupling * jnp.where(gaps == 0, 0, 1 / gaps))


def top_singular_vectors(estimates: Float[Array, "d k"], r: int) -> Float[Array, "d r"]:
    """Return a basis of the r-dimensional subspace nearest to k estimates, by SVD.

    Differentiable where k ≥ r and the singular values are distinct.

    Args:
        estimates: One estimate in each column, shape [d, k].
        r: The dimension of the subspace, from 1 to d. Static.

    Returns:
        The basis, shape [d, r], with the order and signs of
        `top_eigenvectors(estimates @ estimates.T, r)`.

    Raises:
        InputError: If `estimates` has another shape, or `r` is not an integer from 1 to d.
    """
    check_shapes("top_singular_vectors", estimates=(estimates, "d k"))
    d, k = estimates.shape
    _check_rank(r, d)
    left_vectors, _, _ = jnp.linalg.svd(estimates, full_matrices=k < r)
    return normalize_signs(left_vectors[:, :r])


def orthogonal_complement(basis: Float[Array, "d r"]) -> Float[Array, "d d-r"]:
    """Return a basis of the directions orthogonal to the columns of `basis`.

    It has no gradient: differentiating it raises `InputError`.

    Args:
        basis: Linearly independent columns, shape [d, r] with r ≤ d.

    Returns:
        Orthonormal columns, shape [d, d − r].

    Raises:
        InputError: If `basis` has another shape.
    """
    check_shapes("orthogonal_complement", basis=(basis, "d r"))
    _check_column_count("orthogonal_complement", basis=basis)
    complete_basis, _ = jnp.linalg.qr(jax.lax.stop_gradient(basis), mode="complete")
    complement = complete_basis[:, basis.shape[1] :]
    return guard_gradient(complement, basis, "the choice of an orthogonal complement")


def subspace_distance(
    estimate: Float[Array, "d k"], basis: Float[Array, "d r"]
) -> Float[Array, ""]:
    """Return ‖B̂ᵀB⊥‖_F for two bases, **whose columns must be orthonormal** or zero.

    For other matrices take the norm of the sines of `principal_angles`. Differentiable where the
    distance is not zero.

    Args:
        estimate: The basis B̂, shape [d, k].
        basis: The basis B, shape [d, r] with r ≤ d.

    Returns:
        The distance, a scalar from 0 to √k.

    Raises:
        InputError: If an argument has another shape.
    """
    check_shapes("subspace_distance", estimate=(estimate, "d k"), basis=(basis, "d r"))
    _check_column_count("subspace_distance", basis=basis)
    # Equal to sqrt(k - |BᵀB̂|²), without its cancellation at small angles.
    return jnp.linalg.norm(_project_onto_complement(estimate, basis))


def principal_angles(first: Float[Array, "d k"], second: Float[Array, "d r"]) -> Float[Array, " m"]:
    """Return the principal angles between the column spaces of two matrices.

    The columns of each must be linearly independent, and need not be orthonormal. Accurate near 0
    and near π/2. Differentiable where the angles are distinct and strictly between those limits.

    Args:
        first: A matrix of shape [d, k] with k ≤ d.
        second: A matrix of shape [d, r] with r ≤ d.

    Returns:
        The angles in radians, in ascending order, shape [min(k, r)].

    Raises:
        InputError: If an argument has another shape.
    """
    check_shapes("principal_angles", first=(first, "d k"), second=(second, "d r"))
    _check_column_count("principal_angles", first=first, second=second)
    bases = [_orthonormalize_by_qr(first), _orthonormalize_by_qr(second)]
    smaller_basis, larger_basis = sorted(bases, key=lambda basis: basis.shape[1])
    cosines = jnp.linalg.svdvals(matmul(larger_basis.T, smaller_basis))
    sines = jnp.linalg.svdvals(_project_onto_complement(smaller_basis, larger_basis))[::-1]
    return jnp.arctan2(sines, cosines)


def haar(key: PRNGKeyArray, d: int, r: int) -> Float[Array, "d r"]:
    """Sample a uniformly random basis.

    It has no gradient, since no argument is a float.

    Args:
        key: One PRNG key.
        d: The ambient dimension. Static.
        r: The number of columns, from 1 to d. Static.

    Returns:
        Orthonormal columns, shape [d, r].

    Raises:
        InputError: If `key` is not one PRNG key, or `d` and `r` are not integers with 1 ≤ r ≤ d.
    """
    check_key("haar", key)
    _check_rank(r, d)
    normal_samples = sample_normal(key, (d, r))
    if r > 32:
        return jax.lax.platform_dependent(
            normal_samples, cpu=_orthonormalize_by_qr, default=orthonormalize_columns
        )
    return orthonormalize_columns(normal_samples, reorthogonalize=4 * r > d - 4)


def orthonormalize_columns(
    columns: Float[Array, "d r"], reorthogonalize: bool = True
) -> Float[Array, "d r"]:
    """Return the Q of a QR factorisation, in a form that vectorises over seeds.

    Columns that may be nearly dependent need `reorthogonalize`.
    """
    rows = jnp.stack(jnp.unstack(columns, axis=1))  # A transpose is slower.
    rows = orthonormalize_rows(rows)
    return (orthonormalize_rows(rows) if reorthogonalize else rows).T


def tilt(key: PRNGKeyArray, basis: Float[Array, "d r"], sine: ArrayLike) -> Float[Array, "d r"]:
    """Sample a random basis at a given angle to `basis`.

    Differentiable in `basis`, and in `sine` below 1.

    Args:
        key: One PRNG key.
        basis: Orthonormal columns, shape [d, r] with r ≤ d.
        sine: The sine of the angle, a scalar from 0 to 1.

    Returns:
        Orthonormal columns, shape [d, r]. Of their principal angles to `basis`, min(r, d − r) have
        the given sine and the others are zero.

    Raises:
        InputError: If `key` is not one PRNG key, or an array has another shape.
    """
    check_key("tilt", key)
    check_shapes("tilt", basis=(basis, "d r"), sine=(sine, ""))
    _check_column_count("tilt", basis=basis)
    d, r = basis.shape
    plane_count = min(r, d - r)
    if plane_count == 0:
        return basis
    inner_key, outer_key = jax.random.split(key)
    inner_directions = haar(inner_key, r, plane_count)
    normal_samples = jax.random.normal(outer_key, (d, plane_count), basis.dtype)
    outer_directions = _orthonormalize_by_qr(jnp.hstack([basis, normal_samples]))[:, r:]
    cosine = jnp.sqrt(1 - jnp.square(sine))
    displacement = (cosine - 1) * matmul(basis, inner_directions) + sine * outer_directions
    return basis + matmul(displacement, inner_directions.T)


def _project_onto_complement(
    columns: Float[Array, "d k"], basis: Float[Array, "d r"]
) -> Float[Array, "d k"]:
    return columns - matmul(basis, matmul(basis.T, columns))


def _orthonormalize_by_qr(columns: Float[Array, "d k"]) -> Float[Array, "d k"]:
    q, triangular_factor = jnp.linalg.qr(columns)
    # QR's signs are not uniformly distributed (Mezzadri, "How to generate random matrices from the
    # classical compact groups").
    return jnp.where(jnp.diagonal(triangular_factor) < 0, -q, q)


def normalize_signs(columns: Any) -> Any:
    """Make each column's entry of largest magnitude positive, in a JAX or NumPy array."""
    where = columns.__array_namespace__().where
    return where(columns.max(axis=0) < -columns.min(axis=0), -columns, columns)


def _check_column_count(kernel: str, **bases: Float[Array, "d r"]) -> None:
    for name, basis in bases.items():
        d, column_count = jnp.shape(basis)
        if column_count > d:
            raise InputError(
                f"{kernel}: {name} has shape {(d, column_count)}, but a basis [d, r] has r <= d. "
                "If its vectors are rows, transpose it."
            )


def _check_rank(r: int, d: int) -> None:
    for name, size in (("r", r), ("d", d)):
        if not isinstance(size, Integral):
            raise InputError(
                f"{name} = {size} sets a shape, so it must be a Python int. Under jax.jit, list it "
                "in static_argnames."
            )
    if not 1 <= r <= d:
        raise InputError(f"r = {r} does not fit d = {d}. A subspace needs 1 <= r <= d.")
