"""Riccati equations. The caller sets the precision of matrix products."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

StateMatrix = Float[Array, "n n"]
InputMatrix = Float[Array, "n m"]
InputCostMatrix = Float[Array, "m m"]
GainMatrix = Float[Array, "m n"]

_MAX_NEWTON_STEPS = 200
"""Far from the solution a step only halves the error."""


def symmetrize_matrix(matrix: StateMatrix) -> StateMatrix:
    return (matrix + matrix.T) / 2


def compute_optimal_gain(
    A: StateMatrix, B: InputMatrix, R: InputCostMatrix, P: StateMatrix
) -> GainMatrix:
    """Return the optimal K for one step, if xᵀPx is the cost from the next step onward."""
    return jnp.linalg.solve(R + B.T @ P @ B, B.T @ P @ A)


def solve_finite_horizon(
    A: StateMatrix,
    B: InputMatrix,
    Q: StateMatrix,
    R: InputCostMatrix,
    terminal: StateMatrix,
    horizon: int,
) -> tuple[Float[Array, "H+1 n n"], Float[Array, "H m n"]]:
    def apply_riccati_step(
        next_P: StateMatrix, _: None
    ) -> tuple[StateMatrix, tuple[StateMatrix, GainMatrix]]:
        K = compute_optimal_gain(A, B, R, next_P)
        # A sum of squares. The shorter form subtracts, and rounding can make it indefinite.
        P = symmetrize_matrix(Q + K.T @ R @ K + (A - B @ K).T @ next_P @ (A - B @ K))
        return P, (P, K)

    _, (P, K) = lax.scan(apply_riccati_step, terminal, length=horizon, reverse=True)
    return jnp.concatenate([P, terminal[None]]), K


class _NewtonCarry(NamedTuple):
    step_count: Int[Array, ""]
    previous_P: StateMatrix
    P: StateMatrix
    K: GainMatrix


def solve_infinite_horizon(
    A: StateMatrix, B: InputMatrix, Q: StateMatrix, R: InputCostMatrix
) -> tuple[StateMatrix, GainMatrix, Bool[Array, ""]]:
    """Return P, K, and whether half of P's digits have converged and A − BK is stable.

    Newton's method is policy iteration: from a stabilising gain, every iterate is stabilising. The
    recursion from P = 0 would not be, since it does not stabilise a mode that Q ignores.
    """
    eps = jnp.finfo(A.dtype).eps

    def take_newton_step(carry: _NewtonCarry) -> _NewtonCarry:
        K = carry.K
        P = _solve_lyapunov(A - B @ K, Q + K.T @ R @ K)
        return _NewtonCarry(carry.step_count + 1, carry.P, P, compute_optimal_gain(A, B, R, P))

    def should_continue(carry: _NewtonCarry) -> Array:
        # Each state is tested at its own scale, since their units may differ by any factor.
        scales = jnp.abs(jnp.diag(carry.P))
        changes = jnp.abs(jnp.diag(carry.P - carry.previous_P))
        is_changing = changes > eps**0.75 * scales + eps**2 * scales.max()
        step_count = carry.step_count
        return (step_count < 2) | ((step_count < _MAX_NEWTON_STEPS) & is_changing.any())

    initial_carry = _NewtonCarry(
        step_count=jnp.int32(0),
        previous_P=jnp.zeros_like(A),
        P=jnp.zeros_like(A),
        K=_find_stabilising_gain(A, B, R),
    )
    _, previous_P, P, K = lax.while_loop(should_continue, take_newton_step, initial_carry)
    has_converged = jnp.abs(P - previous_P).max() <= eps**0.5 * jnp.abs(P).max()
    is_stable = jnp.isfinite(_solve_lyapunov(A - B @ K, Q)).all()
    return P, K, has_converged & is_stable


class _LyapunovCarry(NamedTuple):
    step_count: Int[Array, ""]
    F: StateMatrix
    """The transition matrix over as many steps as `partial_sum` has terms."""
    partial_sum: StateMatrix


class _DoublingCarry(NamedTuple):
    """The iterates of the structure-preserving doubling algorithm."""

    step_count: Int[Array, ""]
    F: StateMatrix
    G: StateMatrix
    P: StateMatrix


def _should_continue_doubling(carry: _LyapunovCarry | _DoublingCarry) -> Array:
    float_info = jnp.finfo(carry.F.dtype)
    return (carry.step_count < float_info.nmant) & (jnp.abs(carry.F).max() > float_info.eps)


def _solve_lyapunov(F: StateMatrix, cost: StateMatrix) -> StateMatrix:
    """Return Σ (Fᵗ)ᵀ cost Fᵗ by doubling, or NaN unless F is stable beyond rounding error."""

    def double_terms(carry: _LyapunovCarry) -> _LyapunovCarry:
        step_count, F, partial_sum = carry
        return _LyapunovCarry(step_count + 1, F @ F, partial_sum + F.T @ partial_sum @ F)

    initial_carry = _LyapunovCarry(jnp.int32(0), F, cost)
    carry = lax.while_loop(_should_continue_doubling, double_terms, initial_carry)
    is_stable = jnp.abs(carry.F).max() <= jnp.finfo(F.dtype).eps
    return jnp.where(is_stable, symmetrize_matrix(carry.partial_sum), jnp.nan)


def _find_stabilising_gain(A: StateMatrix, B: InputMatrix, R: InputCostMatrix) -> GainMatrix:
    """Return the optimal gain for a Q that penalises every state, by doubling the horizon."""
    identity = jnp.eye(len(A), dtype=A.dtype)
    G = B @ jnp.linalg.solve(R, B.T)
    scale = jnp.where(jnp.trace(G) > 0, jnp.trace(G), 1)

    def double_horizon(carry: _DoublingCarry) -> _DoublingCarry:
        step_count, F, G, P = carry
        # W is the inverse of I + GP.
        WF, WG = jnp.split(jnp.linalg.solve(identity + G @ P, jnp.hstack([F, G])), 2, axis=1)
        return _DoublingCarry(
            step_count=step_count + 1,
            F=F @ WF,
            G=symmetrize_matrix(G + F @ WG @ F.T),
            P=symmetrize_matrix(P + F.T @ P @ WF),
        )

    initial_carry = _DoublingCarry(jnp.int32(0), A, G / scale, identity)
    carry = lax.while_loop(_should_continue_doubling, double_horizon, initial_carry)
    return compute_optimal_gain(A, B, R, carry.P / scale)
