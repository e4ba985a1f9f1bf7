"""The linear-quadratic regulator."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._config.parameters import contains_tracer
from ..errors import InputError
from .inputs import as_count, as_floats
from .riccati import (
    InputCostMatrix,
    InputMatrix,
    StateMatrix,
    solve_finite_horizon,
    solve_infinite_horizon,
    symmetrize_matrix,
)

_SYMMETRY_TOLERANCE = 1e-5
"""The asymmetry that rounding may cause in a cost matrix, as a fraction of its largest entry."""
_NEGATIVE_EIGENVALUE_TOLERANCE = 1e-6
"""The magnitude of a negative eigenvalue that rounding may cause, as a fraction of the largest."""


class Regulator(NamedTuple):
    """The result of `lqr`."""

    P: Float[Array, "*steps n n"]
    """The minimum cost from state x is xᵀPx."""
    K: Float[Array, "*steps m n"]
    """The optimal input is u = −Kx."""


def lqr(
    A: Any, B: Any, Q: Any, R: Any, horizon: int | None = None, *, terminal: Any = None
) -> Regulator:
    """Minimise Σ xᵀQx + uᵀRu, where x ← Ax + Bu.

    With a `horizon`, the result is differentiable. Without one, it is the optimal controller among
    those that make A − BK stable, and is not differentiable.

    A number stands for a 1×1 matrix. Cost matrices must be symmetric to within 10⁻⁵ of their
    largest entry. Concrete input is solved in float64, and the result is rounded to JAX's current
    precision. Traced input that is invalid, or has no solution at that precision, gives NaN. Use
    float64 for many unstable states with few inputs.

    Args:
        A: The state transition matrix, shape [n, n].
        B: The input matrix, shape [n, m], or [n] for one input.
        Q: The state cost, positive semidefinite, shape [n, n]. It may ignore an unstable mode.
        R: The input cost, positive definite, shape [m, m].
        horizon: The number of steps H. Static. Infinite by default.
        terminal: The cost matrix P[H] of the final state, positive semidefinite, shape [n, n].
            0 by default. Requires `horizon`.

    Returns:
        A named tuple of `P` and `K`: the minimum cost from state x is xᵀPx, and the optimal input
        is u = −Kx. Their shapes are [H + 1, n, n] and [H, m, n] with a horizon, and [n, n] and
        [m, n] without.

    Raises:
        InputError: If an argument has another shape, concrete input is invalid, or its solution
            overflows. Also if a concrete infinite-horizon problem has no solution: (A, B) is not
            stabilisable, or Q ignores a mode on the unit circle.

    Examples:
        >>> import numpy as np
        >>> from repjax.planning import lqr
        >>> P, K = lqr(A=2, B=1, Q=0, R=1)
        >>> np.allclose(P, 3) and np.allclose(K, 1.5)
        True
    """
    if horizon is not None:
        horizon = as_count("horizon", horizon)
    elif terminal is not None:
        raise InputError("terminal has no effect without a horizon. Pass horizon too.")
    A = as_floats("A", A)
    B = as_floats("B", B)
    A = A.reshape(1, 1) if A.size == 1 else A
    if A.ndim != 2 or A.shape[0] != A.shape[1]:
        raise InputError(f"A has shape {A.shape}. Give a square matrix, and vmap over many.")
    n = len(A)
    if B.ndim > 2 or (B.shape or (1,))[0] != n:
        raise InputError(f"B has shape {B.shape}. Give ({n}, m): a row for each of A's states.")
    B = B.reshape(n, -1)
    Q = _as_cost_matrix("Q", Q, n, must_be_definite=False)
    R = _as_cost_matrix("R", R, B.shape[1], must_be_definite=True)
    if terminal is None:
        terminal = np.zeros((n, n))
    else:
        terminal = _as_cost_matrix("terminal", terminal, n, must_be_definite=False)
    if contains_tracer(A, B, Q, R, terminal):
        return _solve_riccati(A, B, Q, R, terminal, horizon)

    with jax.core.eval_context(), jax.enable_x64(True):
        P, K = map(np.asarray, _solve_riccati(A, B, Q, R, terminal, horizon))
    if horizon is None and np.isnan(P).any():
        raise InputError(_describe_failure(A, B))
    float_info = jnp.finfo(jax.dtypes.canonicalize_dtype(float))
    if not all((np.abs(matrix) <= float(float_info.max)).all() for matrix in (P, K)):
        raise InputError(
            f"P or K overflows {float_info.dtype}. Rescale the problem, or reduce horizon."
        )
    return Regulator(jnp.asarray(P, float), jnp.asarray(K, float))


@partial(jax.jit, static_argnames="horizon")
def _solve_riccati(
    A: StateMatrix,
    B: InputMatrix,
    Q: StateMatrix,
    R: InputCostMatrix,
    terminal: StateMatrix,
    horizon: int | None,
) -> Regulator:
    with jax.default_matmul_precision("highest"):
        if horizon is None:
            P, K, is_solved = solve_infinite_horizon(A, B, Q, R)
        else:
            P, K = solve_finite_horizon(A, B, Q, R, terminal, horizon)
            is_solved = jnp.array(True)
    is_solved &= jnp.isfinite(P).all() & jnp.isfinite(K).all()
    return Regulator(jnp.where(is_solved, P, jnp.nan), jnp.where(is_solved, K, jnp.nan))


def _as_cost_matrix(name: str, value: Any, size: int, must_be_definite: bool) -> Any:
    """Return the symmetric part of a cost matrix, or NaN if it is traced and invalid."""
    matrix = as_floats(name, value)
    matrix = matrix.reshape(1, 1) if matrix.size == size == 1 else matrix
    if matrix.shape != (size, size):
        raise InputError(f"{name} has shape {matrix.shape}. A and B require ({size}, {size}).")
    asymmetry = abs(matrix - matrix.T)
    is_symmetric = asymmetry.max() <= _SYMMETRY_TOLERANCE * abs(matrix).max()
    if contains_tracer(matrix):
        eigenvalues = jnp.linalg.eigvalsh(jax.lax.stop_gradient(matrix))
        is_valid = is_symmetric & _is_positive(eigenvalues, must_be_definite)
        return jnp.where(is_valid, symmetrize_matrix(matrix), jnp.nan)
    if not is_symmetric:
        i, j = np.unravel_index(asymmetry.argmax(), asymmetry.shape)
        raise InputError(
            f"{name} is not symmetric: {name}[{i}, {j}] = {matrix[i, j]:.7g}, but "
            f"{name}[{j}, {i}] = {matrix[j, i]:.7g}. Pass ({name} + {name}.T) / 2 if you mean that."
        )
    eigenvalues = np.linalg.eigvalsh(symmetrize_matrix(matrix))
    if not _is_positive(eigenvalues, must_be_definite):
        requirement = "definite" if must_be_definite else "semidefinite"
        raise InputError(
            f"{name} has the eigenvalue {eigenvalues[0]:.7g}. Make it positive {requirement}."
        )
    return symmetrize_matrix(matrix)


def _is_positive(
    eigenvalues: Float[Array | np.ndarray, " n"], must_be_definite: bool
) -> Bool[Array, ""]:
    if must_be_definite:
        return eigenvalues[0] > 0
    return eigenvalues[0] >= -_NEGATIVE_EIGENVALUE_TOLERANCE * eigenvalues[-1]


def _describe_failure(A: np.ndarray, B: np.ndarray) -> str:
    scaled_B = B / (np.abs(B).max() or 1)
    modes = np.linalg.eigvals(A)
    for mode in modes[np.abs(modes) >= 1 - 1e-7]:
        # The Hautus test: a mode is controllable if this matrix has full row rank.
        hautus_matrix = np.hstack([A - mode * np.eye(len(A)), scaled_B])
        singular_values = np.linalg.svd(hautus_matrix, compute_uv=False)
        if singular_values[-1] <= 1e-7 * max(singular_values[0], 1):
            return (
                f"(A, B) is not stabilisable: A's mode at {mode:.4g} is uncontrollable and does "
                "not decay. Change B, or pass a horizon."
            )
    if np.any(np.abs(np.abs(modes) - 1) <= 1e-4):
        return (
            "No stabilising controller is optimal: A has a mode on the unit circle, and "
            "detectability requires that Q penalise it. Add to Q's diagonal, or pass a horizon."
        )
    return "A, B, Q and R are too ill-conditioned for float64. Rescale the states and the inputs."
