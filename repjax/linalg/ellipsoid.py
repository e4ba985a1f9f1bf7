"""The farthest point of an ellipsoid from the origin, without an eigendecomposition.

With A = root·rootᵀ the point is centre + A·w, where w = (μI − A)⁻¹·centre, and μ is the smallest
number above A's eigenvalues at which wᵀAw ≤ 1. If wᵀAw < 1 there, a multiple of A's leading
eigenvector is added to w to reach 1 (Moré and Sorensen, "Computing a Trust Region Step"). Once A is
tridiagonal, testing a μ costs O(d), and unlike LAPACK's `eigh` every step vectorises over seeds.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .._xla.eager import jit_if_eager
from .._xla.products import matmul
from .._xla.rows import take_row
from .shapes import check_shapes
from .vectors import get_machine_epsilon, matvec

Scalar = Float[Array, ""]
Vector = Float[Array, " d"]
SquareMatrix = Float[Array, "d d"]


def farthest_in_ellipsoid(centre: Vector, root: Float[Array, "d k"]) -> Vector:
    """Return the point of largest norm among centre + root·u, ‖u‖ ≤ 1.

    Its direction is the optimistic action on the unit ball. Differentiable where `root` is not 0.

    Args:
        centre: The centre of the ellipsoid, shape [d].
        root: The matrix that maps the unit ball onto the centred ellipsoid, shape [d, k].

    Returns:
        The point, shape [d].

    Raises:
        InputError: If an argument has another shape.
    """
    check_shapes("farthest_in_ellipsoid", centre=(centre, "d"), root=(root, "d k"))
    return find_farthest_point(
        jnp.asarray(centre, float), jnp.asarray(root, float), get_machine_epsilon() ** 0.5
    )


@partial(jax.custom_jvp, nondiff_argnums=(2,))
@jit_if_eager("min_curvature")
def find_farthest_point(centre: Vector, root: Float[Array, "d k"], min_curvature: float) -> Vector:
    """Compute `farthest_in_ellipsoid`, without checks of the arguments.

    The gradient ignores directions in which the norm's relative curvature is below `min_curvature`.
    """
    float_info = jnp.finfo(centre.dtype)
    root_scale = jnp.abs(root).max()
    min_scale = jnp.maximum(float_info.eps * jnp.abs(centre).max(), float_info.tiny)
    scale = jnp.maximum(root_scale, min_scale)
    A = matmul(root / scale, root.T / scale)
    reflectors, diagonal, subdiagonal = _reduce_to_tridiagonal(A, centre / scale)
    w = _solve_tridiagonal_problem(diagonal, jnp.abs(subdiagonal))

    def apply_reflector(w: Vector, v: Vector) -> tuple[Vector, None]:
        return w - v * jnp.sum(v * w), None

    # Restore the signs of the subdiagonal, and then undo the reflections.
    w = w * jnp.cumprod(jnp.where(subdiagonal < 0, -1, 1).astype(w.dtype))
    w, _ = lax.scan(apply_reflector, w, reflectors, reverse=True)
    return centre + scale * matvec(A, w)


@find_farthest_point.defjvp
def _farthest_point_jvp(
    min_curvature: float, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Vector, Vector]:
    """Differentiate point = centre + root·u implicitly, from rootᵀ·point = μu and ‖u‖ = 1."""
    centre, root = primals
    centre_tangent, root_tangent = tangents
    point = find_farthest_point(centre, root, min_curvature)
    gradient = matmul(point, root)
    mu = jnp.linalg.norm(gradient)
    u = gradient / mu
    identity = jnp.eye(root.shape[1])
    projector = identity - jnp.outer(u, u)
    hessian = identity - matmul(root.T, root) / mu
    projected_hessian = matmul(matmul(projector, hessian), projector)
    eigenvalues, eigenvectors = jnp.linalg.eigh(projected_hessian)
    inverse_eigenvalues = jnp.where(eigenvalues > min_curvature, 1 / eigenvalues, 0)
    tangent_at_fixed_u = centre_tangent + matvec(root_tangent, u)
    right_side = (matmul(point, root_tangent) + matmul(tangent_at_fixed_u, root)) / mu
    u_tangent = matvec(eigenvectors, inverse_eigenvalues * matmul(right_side, eigenvectors))
    return point, tangent_at_fixed_u + matvec(root, u_tangent)


class _HouseholderCarry(NamedTuple):
    """A matrix, and its pending reflection A − vpᵀ − pvᵀ."""

    A: SquareMatrix
    v: Vector
    p: Vector


def _reduce_to_tridiagonal(A: SquareMatrix, centre: Vector) -> tuple[SquareMatrix, Vector, Vector]:
    """Apply Householder reflections I − vvᵀ until A is tridiagonal and `centre` is on axis 0.

    Returns:
        The vectors v as rows, the diagonal, and the subdiagonal preceded by the coordinate of
        `centre` on axis 0.
    """
    indices = jnp.arange(len(A), dtype="int32")

    def build_carry(A: SquareMatrix, v: Vector) -> _HouseholderCarry:
        product = matmul(A, v)
        return _HouseholderCarry(A, v, p=product - v * (jnp.sum(v * product) / 2))

    # Each step applies the previous step's reflection. XLA would otherwise recompute v and p for
    # every entry of A.
    def reduce_row(
        carry: _HouseholderCarry, index: Array
    ) -> tuple[_HouseholderCarry, tuple[Vector, Scalar, Scalar]]:
        A = carry.A - carry.v[:, None] * carry.p - carry.p[:, None] * carry.v
        row = take_row(A, index)
        row_tail = jnp.where(indices > index, row, 0)
        v, subdiagonal_entry = _compute_reflector(row_tail, jnp.minimum(index + 1, len(A) - 1))
        return build_carry(A, v), (carry.v, take_row(row, index), subdiagonal_entry)

    v, centre_coordinate = _compute_reflector(centre, jnp.int32(0))
    _, reduced_rows = lax.scan(reduce_row, build_carry(A, v), indices)
    reflectors, diagonal, subdiagonal = reduced_rows
    return reflectors, diagonal, jnp.append(centre_coordinate, subdiagonal[:-1])


def _compute_reflector(x: Vector, axis: Array) -> tuple[Vector, Scalar]:
    """Return the v for which I − vvᵀ maps `x` onto `axis`, and the image's coordinate there."""
    entry = take_row(x, axis)
    norm = jnp.sqrt(jnp.sum(x * x))
    image_coordinate = jnp.where(entry < 0, norm, -norm)
    half_squared_norm = norm * (norm + jnp.abs(entry))
    v = jnp.where(jnp.arange(x.size, dtype="int32") == axis, entry - image_coordinate, x)
    normalizer = jnp.where(half_squared_norm > 1e-30, lax.rsqrt(half_squared_norm), 0)
    return v * normalizer, image_coordinate


def _solve_tridiagonal_problem(a: Vector, b: Vector) -> Vector:
    """Return w, for the centre b[0]·e₁ and a matrix with diagonal `a` and subdiagonal b[1:] ≥ 0."""
    superdiagonal = jnp.append(b[1:], 0)
    mu = _find_multiplier(a, b, superdiagonal)
    w, leading_eigenvector = _solve_shifted_system(a, b, superdiagonal, mu)
    z = leading_eigenvector / leading_eigenvector.max()

    def compute_bilinear_form(x: Vector, y: Vector) -> Scalar:
        return jnp.sum(a * x * y) + jnp.sum(b[1:] * (x[1:] * y[:-1] + x[:-1] * y[1:]))

    # Add the multiple of z at which wᵀAw = 1, which is a root of a quadratic.
    slack = jnp.maximum(1 - compute_bilinear_form(w, w), 0)
    cross_term = compute_bilinear_form(w, z)
    denominator = cross_term + jnp.sqrt(cross_term**2 + slack * compute_bilinear_form(z, z))
    return w + z * jnp.where(denominator > 0, slack / denominator, 0)


class _PivotCarry(NamedTuple):
    """Functions of a pivot q of μI − A, which is eliminated from the last row to the first."""

    reciprocal: Scalar
    """1/q, or NaN unless every pivot so far is positive."""
    derivative: Scalar
    """dq/dμ."""
    quadratic_form: Scalar
    """μ·dq/dμ − q. At the first row, this is wᵀAw / w[0]²."""


def _find_multiplier(a: Vector, b: Vector, superdiagonal: Vector) -> Scalar:
    """Return the smallest feasible μ, by bisection."""
    float_info = jnp.finfo(a.dtype)
    superdiagonal_squares = superdiagonal**2
    max_off_diagonal = jnp.maximum(superdiagonal, b.at[0].set(0))
    eigenvalue_bound = jnp.maximum(jnp.max(a + 2 * max_off_diagonal), 1)

    def is_feasible(mu: Scalar) -> Bool[Array, ""]:
        """Return whether all pivots of μI − A are positive, and wᵀAw ≤ 1."""

        def eliminate_row(carry: _PivotCarry, row: tuple[Array, Array]) -> tuple[_PivotCarry, None]:
            diagonal_entry, superdiagonal_square = row
            schur_term = superdiagonal_square * carry.reciprocal
            pivot = mu - diagonal_entry - schur_term
            derivative_term = schur_term * carry.reciprocal * carry.derivative
            next_carry = _PivotCarry(
                reciprocal=jnp.where(pivot > 0, 1 / pivot, jnp.nan),
                derivative=1 + derivative_term,
                quadratic_form=diagonal_entry + schur_term + mu * derivative_term,
            )
            return next_carry, None

        zero = jnp.zeros_like(mu)
        initial_carry = _PivotCarry(zero, zero, zero)
        rows = (a, superdiagonal_squares)
        first_pivot, _ = lax.scan(eliminate_row, initial_carry, rows, reverse=True, unroll=32)
        return (b[0] * first_pivot.reciprocal) ** 2 * first_pivot.quadratic_form <= 1

    def bisect_interval(mu: Scalar, step_index: Scalar) -> tuple[Scalar, None]:
        candidate = mu - eigenvalue_bound * jnp.exp2(-step_index)
        return jnp.where(is_feasible(candidate), candidate, mu), None

    step_indices = jnp.arange(float_info.nmant + 2, dtype=a.dtype)
    upper_bound = b[0] * jnp.sqrt(jnp.maximum(a[0], 0)) + 2 * eigenvalue_bound
    mu, _ = lax.scan(bisect_interval, upper_bound, step_indices)
    return mu * (1 + 4 * float_info.eps)


class _EliminatedRow(NamedTuple):
    pivot_reciprocal: Scalar
    right_side: Scalar


def _solve_shifted_system(
    a: Vector, b: Vector, superdiagonal: Vector, mu: Scalar
) -> tuple[Vector, Vector]:
    """Solve with μI − A for two right sides in one pass.

    The centre gives w. A constant right side gives the leading eigenvector by inverse iteration,
    since that vector's entries are positive.
    """
    min_relative_pivot = jnp.finfo(a.dtype).eps

    def eliminate_row(
        row_below: _EliminatedRow, row: tuple[Array, Array]
    ) -> tuple[_EliminatedRow, _EliminatedRow]:
        diagonal_entry, superdiagonal_entry = row
        pivot = mu - diagonal_entry - superdiagonal_entry**2 * row_below.pivot_reciprocal
        pivot = jnp.maximum(pivot, min_relative_pivot * mu)
        eliminated_row = _EliminatedRow(
            pivot_reciprocal=1 / pivot,
            right_side=(mu + superdiagonal_entry * row_below.right_side) / pivot,
        )
        return eliminated_row, eliminated_row

    def substitute_row(previous_entries: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        ratio, right_side = row
        entries = ratio * previous_entries + right_side * jnp.array([0, 1], a.dtype)
        return entries, entries

    zero = jnp.zeros_like(mu)
    _, rows = lax.scan(eliminate_row, _EliminatedRow(zero, zero), (a, superdiagonal), reverse=True)
    initial_entries = jnp.array([1, 0], a.dtype)
    ratios = b * rows.pivot_reciprocal
    _, solutions = lax.scan(substitute_row, initial_entries, (ratios, rows.right_side))
    w, leading_eigenvector = solutions.T
    return w, leading_eigenvector
