"""The eigendecomposition of A + wwᵀ from that of A, in a form that vectorises over seeds.

In A's eigenvectors the matrix is diag(p) + zzᵀ. Its eigenvalues are the roots of the secular
equation 1 + Σ zᵢ²/(pᵢ − λ) = 0, which has one above each pole pᵢ. The iteration is the "middle way"
of Li, "Solving Secular Equations Stably and Efficiently". The eigenvectors are those of Gu and
Eisenstat, "A Stable and Efficient Algorithm for the Rank-One Modification of the Symmetric
Eigenproblem".

LAPACK removes equal poles and negligible weights, which would give each seed another shape. Here
they are perturbed by a rounding error instead.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._xla.branching import any_over_seeds
from .._xla.eager import jit_if_eager
from .._xla.loops import bounded_while_loop
from .._xla.products import matmul
from .spectrum import Spectrum

Vector = Float[Array, " d"]


class _Roots(NamedTuple):
    """Each root is measured from its nearer pole, so that their difference has no cancellation."""

    is_above_origin: Bool[Array, " d"]
    """Whether root j is measured upwards from pole j, and not downwards from pole j − 1."""
    pole_distances: Float[Array, "poles roots"]
    """From each root's origin, in the direction of that root."""
    distances: Vector


class _SearchCarry(NamedTuple):
    step_count: Int[Array, ""]
    distances: Vector
    lower_bounds: Vector
    upper_bounds: Vector
    has_converged: Bool[Array, " d"]


@jit_if_eager()
def add_outer_product(spectrum: Spectrum, vector: Vector) -> Spectrum:
    """Return the spectrum of A + `vector`·`vector`ᵀ, where `spectrum` is that of A.

    If A is positive semidefinite, its small eigenvalues keep the accuracy of squared singular
    values. The eigenvectors' signs are arbitrary.
    """
    eigenvalues, eigenvectors = spectrum
    float_info = jnp.finfo(eigenvalues.dtype)
    coordinates = matmul(vector, eigenvectors)
    scale = jnp.maximum(jnp.abs(eigenvalues).max() + jnp.sum(coordinates**2), float_info.tiny)
    poles = _separate_poles(eigenvalues / scale)
    weights = jnp.maximum(coordinates**2 / scale, float_info.eps**2)

    roots = _find_roots(poles, weights)
    rotation = _compute_eigenvectors(poles, roots, signs=jnp.where(coordinates < 0, -1, 1))
    # The perturbations of the poles are left out, so that they do not accumulate.
    offsets = scale * roots.distances
    updated_values = jnp.where(
        roots.is_above_origin, eigenvalues + offsets, jnp.roll(eigenvalues, 1) - offsets
    )
    return Spectrum(updated_values, _restore_orthogonality(matmul(eigenvectors, rotation)))


def _separate_poles(poles: Vector) -> Vector:
    """Raise descending poles of magnitude at most 1 until no two are equal."""
    epsilon = jnp.finfo(poles.dtype).eps
    min_gaps = 2 * epsilon * jnp.abs(poles) + epsilon**2
    rows, columns = _get_indices(len(poles))
    lower_bounds = poles[:, None] + (rows - columns).astype(poles.dtype) * min_gaps[:, None]
    return jnp.where(rows >= columns, lower_bounds, -jnp.inf).max(axis=0)


def _find_roots(poles: Vector, weights: Vector) -> _Roots:
    """Solve the secular equation, for strictly descending `poles` and positive `weights`."""
    float_info = jnp.finfo(poles.dtype)
    is_largest = jnp.arange(len(poles)) == 0
    upper_poles = jnp.roll(poles, 1)
    # The largest root exceeds its pole by at most the sum of the weights.
    widths = jnp.where(is_largest, 2 * weights.sum(), upper_poles - poles)
    midpoints = widths / 2
    midpoint_values = 1 + jnp.sum(weights[:, None] / (poles[:, None] - poles - midpoints), axis=0)
    is_above_origin = is_largest | (midpoint_values > 0)
    directions = jnp.where(is_above_origin, 1, -1).astype(poles.dtype)
    pole_distances = directions * (poles[:, None] - jnp.where(is_above_origin, poles, upper_poles))
    # About four steps are typical. A root that coincides with a pole of negligible weight gains one
    # bit in each.
    max_steps = 2 * float_info.nmant

    def should_continue(carry: _SearchCarry) -> Array:
        return (carry.step_count < max_steps) & any_over_seeds(~carry.has_converged.all())

    def refine_roots(carry: _SearchCarry) -> _SearchCarry:
        step_count, distances, lower_bounds, upper_bounds, has_converged = carry
        # These are at most 1 in magnitude, and so cannot overflow when they are squared.
        ratios = distances / (pole_distances - distances)
        terms = weights[:, None] * ratios
        residuals = directions * distances + terms.sum(axis=0)
        factors = _solve_two_pole_model(
            residuals,
            near_slopes=jnp.sum(terms * jnp.minimum(ratios, 0), axis=0),
            far_slopes=jnp.sum(terms * jnp.maximum(ratios, 0), axis=0),
            fractions=distances / widths,
        )
        lower_bounds = jnp.where(residuals < 0, distances, lower_bounds)
        upper_bounds = jnp.where(residuals > 0, distances, upper_bounds)
        proposals = distances * factors
        # Convergence is quadratic, so the error after such a step is a rounding error.
        is_last_step = jnp.abs(factors - 1) <= float_info.eps**0.5 / 4
        is_accepted = is_last_step | ((lower_bounds < proposals) & (proposals < upper_bounds))
        proposals = jnp.where(is_accepted, proposals, (lower_bounds + upper_bounds) / 2)
        is_bracketed = upper_bounds - lower_bounds <= 2 * float_info.eps * upper_bounds
        return _SearchCarry(
            step_count=step_count + 1,
            # A converged root is frozen, so that it does not depend on the other seeds.
            distances=jnp.where(has_converged, distances, proposals),
            lower_bounds=lower_bounds,
            upper_bounds=upper_bounds,
            has_converged=has_converged | is_last_step | is_bracketed | jnp.isnan(residuals),
        )

    initial_carry = _SearchCarry(
        jnp.int32(0), midpoints, jnp.zeros_like(poles), midpoints, jnp.zeros(len(poles), bool)
    )
    final_carry = bounded_while_loop(should_continue, refine_roots, initial_carry, max_steps)
    return _Roots(is_above_origin, pole_distances, final_carry.distances)


def _solve_two_pole_model(
    residuals: Vector, near_slopes: Vector, far_slopes: Vector, fractions: Vector
) -> Vector:
    """Return the factor u on each distance at which a model of the secular function is zero.

    The model is a constant, plus a pole at the origin, plus one at the interval's other end, which
    is at u = 1/`fractions`. At u = 1 its value is `residuals`, and its two poles have the given
    slopes. Clearing the denominators gives a·u² − b·u + 1 = 0.
    """
    residuals = residuals / near_slopes
    far_term = far_slopes / near_slopes * (1 - fractions)
    a = (residuals + 1) * fractions - far_term
    b = residuals + 1 + fractions - far_term
    discriminant_root = jnp.sqrt(jnp.maximum(b * b - 4 * a, 0))
    return jnp.where(b > 0, 2 / (b + discriminant_root), (b - discriminant_root) / (2 * a))


def _compute_eigenvectors(poles: Vector, roots: _Roots, signs: Array) -> Float[Array, "d d"]:
    """Return the eigenvectors for the z of which `roots` are exact, since they are orthogonal."""
    rows, columns = _get_indices(len(poles))
    differences = roots.pole_distances - roots.distances
    pole_gaps = jnp.where(rows == columns, 1, poles[:, None] - poles)
    weights = jnp.prod(jnp.abs(differences / pole_gaps), axis=1)
    vectors = (signs * jnp.sqrt(weights))[:, None] * (roots.distances / differences)
    return vectors * lax.rsqrt(jnp.sum(vectors**2, axis=0))


def _restore_orthogonality(columns: Float[Array, "d d"]) -> Float[Array, "d d"]:
    """Take a Newton–Schulz step, without which rounding errors would grow with each update."""
    error = matmul(columns.T, columns) - jnp.eye(len(columns), dtype=columns.dtype)
    return columns - matmul(columns, error) / 2


def _get_indices(d: int) -> tuple[Int[Array, "d d"], Int[Array, "d d"]]:
    return lax.broadcasted_iota("int32", (d, d), 0), lax.broadcasted_iota("int32", (d, d), 1)
