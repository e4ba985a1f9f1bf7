"""Optimal infinite-horizon policies: value iteration and policy iteration."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from ..errors import InputError
from ..linalg import get_machine_epsilon, matvec
from .inputs import Discount, as_count, as_discount, as_positive
from .markov_chains import ChainSolver, compute_advantages, compute_relative_values
from .mdp import PreparedMDP, TabularMDP, check_mdp, compute_greedy_values, select_greedy_actions
from .precision import solve_in_float64

_MAX_BACKUPS = 1000
"""After this many backups, or S if that is larger, value iteration starts per-state refinement."""
_MAX_EVALUATIONS = 100
"""After this many evaluations, policy iteration starts per-state refinement."""


class Solution(NamedTuple):
    """The result of `value_iteration` or `policy_iteration`."""

    values: Float[Array, " S"]
    policy: Int[Array, " S"]
    q: Float[Array, "S A"]
    expected_return: Float[Array, ""]
    """From the start distribution."""
    converged: Bool[Array, ""]
    """Whether each state's error is at most the tolerance times the magnitude of its own value."""
    error: Float[Array, ""]
    """A bound on the error of every value, including rounding error."""
    iterations: Int[Array, ""]


def value_iteration(
    mdp: TabularMDP,
    discount: ArrayLike,
    *,
    tol: ArrayLike | None = None,
    max_iterations: int = 100_000,
) -> Solution:
    """Solve a discounted infinite-horizon MDP by repeated Bellman backups.

    The error bound comes from the smallest and the largest change that one more backup makes.
    Where that is too coarse for the smaller values, or after 1000 backups, the solver finishes with
    steps of `policy_iteration`. Not differentiable: use `evaluate_policy` on the returned policy,
    whose gradient equals that of the optimal values.

    Concrete input is solved in float64, and the result is rounded to JAX's current precision. Each
    value is then accurate at its own scale, even beside one that is 10³⁰ times as large, or at a
    discount of 1 − 10⁻¹². Traced input is solved at the current precision. For float64, build and
    solve the MDP under `with jax.enable_x64(True)`.

    Args:
        mdp: An MDP with S states and A actions that does not depend on the step.
        discount: The scalar γ, with 0 ≤ γ < 1.
        tol: The relative tolerance, a positive scalar. Iteration stops once each value's error is
            at most `tol` times its magnitude, or is mostly rounding error. With None, only the
            latter stops it, and `converged` means that half of the digits are correct, which in
            float32 is a tolerance of 3.5 × 10⁻⁴.
        max_iterations: The maximum number of iterations. Static.

    Returns:
        A named tuple of the optimal `values` [S], `policy` [S] and `q` [S, A], and of the scalars
        `expected_return` (from the start distribution), `converged`, `error` (a bound on the error
        of every value, including rounding error) and `iterations`.

    Raises:
        InputError: If `mdp` depends on the step, or a concrete argument is invalid.

    Examples:
        >>> from repjax.planning import TabularMDP, value_iteration
        >>> mdp = TabularMDP(P=[[[1.0], [1.0]]], R=[[0.0, 1.0]])
        >>> solution = value_iteration(mdp, discount=0.5)
        >>> solution.values.tolist(), solution.policy.tolist()
        ([2.0], [1])
    """
    _check_stationary(mdp)
    tol = None if tol is None else as_positive("tol", tol)
    max_iterations = as_count("max_iterations", max_iterations)
    checked_discount = as_discount(discount, is_infinite_horizon=True)
    return solve_in_float64(
        _run_value_iteration, mdp, checked_discount, tol, max_iterations, get_machine_epsilon()
    )


def policy_iteration(
    mdp: TabularMDP, discount: ArrayLike, *, max_iterations: int = 1000
) -> Solution:
    """Solve a discounted infinite-horizon MDP by alternating evaluation and greedy improvement.

    An iteration costs O(S³), but the number of iterations hardly grows with the discount.
    Not differentiable.

    Args:
        mdp: An MDP with S states and A actions that does not depend on the step.
        discount: The scalar γ, with 0 ≤ γ < 1.
        max_iterations: The maximum number of iterations. Static.

    Returns:
        The same named tuple as `value_iteration`, with `values` [S], `policy` [S] and `q` [S, A].
        `converged` means that half of the digits are correct.

    Raises:
        InputError: If `mdp` depends on the step, or a concrete argument is invalid.
    """
    _check_stationary(mdp)
    max_iterations = as_count("max_iterations", max_iterations)
    checked_discount = as_discount(discount, is_infinite_horizon=True)
    return solve_in_float64(
        _run_policy_iteration, mdp, checked_discount, max_iterations, get_machine_epsilon()
    )


class _ValueBounds(NamedTuple):
    """Bounds on the optimal values from one Bellman backup T of any vector w.

    With d = Tw − w, they are Tw + min(d)·γ/(1 − γ) and Tw + max(d)·γ/(1 − γ). A constant added to w
    changes neither bound. So w is centred, and rounding error scales with the differences between
    values, not with their magnitude.
    """

    q: Float[Array, "S A"]
    greedy_values: Float[Array, " S"]
    """Tw."""
    midpoint_offset: Float[Array, ""]
    """The midpoint of the bounds, minus `greedy_values`."""
    half_width: Float[Array, ""]
    rounding_error: Float[Array, ""]

    @classmethod
    def from_backup(
        cls, model: PreparedMDP, discount: Discount, w: Float[Array, " S"]
    ) -> "_ValueBounds":
        w = w - (w.max() + w.min()) / 2
        q = model.compute_q(w, discount.gamma)
        greedy_values = q.max(axis=1)
        min_change = (greedy_values - w).min()
        max_change = (greedy_values - w).max()
        magnitude = (2 + w.size**0.5 / 2) * w.max() + 4 * jnp.maximum(max_change, -min_change)
        geometric_sum = discount.gamma / discount.complement
        rounding_error = jnp.finfo(w.dtype).eps * magnitude / discount.complement
        midpoint_offset = geometric_sum * (max_change + min_change) / 2
        half_width = geometric_sum * (max_change - min_change) / 2
        return cls(q, greedy_values, midpoint_offset, half_width, rounding_error)

    def is_within_tolerance(self, tol: ArrayLike) -> Bool[Array, ""]:
        error = self.half_width + self.rounding_error
        return error <= tol * jnp.abs(self.greedy_values + self.midpoint_offset).min()


class _Estimate(NamedTuple):
    """An approximate solution with a separate error for each state."""

    q: Float[Array, "S A"]
    policy: Int[Array, " S"]
    errors: Float[Array, " S"]
    magnitudes: Float[Array, " S"]
    """The sum of the magnitudes of each value's terms, which unlike the value cannot cancel."""

    def is_within_tolerance(self, tol: ArrayLike | None) -> Bool[Array, ""]:
        tol = get_machine_epsilon() ** 0.5 if tol is None else tol
        return (self.errors <= tol * self.magnitudes).all()


class _ValueIterationCarry(NamedTuple):
    iteration_count: Int[Array, ""]
    bounds: _ValueBounds


class _PolicyIterationCarry(NamedTuple):
    iteration_count: Int[Array, ""]
    is_improving: Bool[Array, ""]
    policy: Int[Array, " S"]
    bounds: _ValueBounds


class _RefinementCarry(NamedTuple):
    iteration_count: Int[Array, ""]
    is_improving: Bool[Array, ""]
    estimate: _Estimate


def _compute_initial_bounds(
    model: PreparedMDP, discount: Discount, is_valid: Bool[Array, ""]
) -> _ValueBounds:
    """Return the bounds from the best immediate rewards, which are NaN unless `is_valid`."""
    best_rewards = jnp.where(is_valid, model.R.max(axis=1), jnp.nan)
    return _ValueBounds.from_backup(model, discount, best_rewards)


def _take_actions(table: Array, policy: Int[Array, " S"]) -> Array:
    """Return table[s, policy[s]] for each state s."""
    return table[jnp.arange(len(policy)), policy]


def _compute_policy_transitions(
    model: PreparedMDP, policy: Int[Array, " S"]
) -> Float[Array, "S S"]:
    return _take_actions(model.P, policy) / _take_actions(model.row_sums, policy)[:, None]


@jax.jit
def _run_value_iteration(
    mdp: TabularMDP,
    discount: Discount,
    tol: Array | None,
    max_iterations: Array,
    output_epsilon: Array,
) -> Solution:
    model = PreparedMDP.from_mdp(mdp)
    max_backups = jnp.minimum(max_iterations, max(_MAX_BACKUPS, len(model.R)))

    def should_continue(carry: _ValueIterationCarry) -> Array:
        iteration_count, bounds = carry
        can_improve = (iteration_count < max_backups) & (bounds.half_width > bounds.rounding_error)
        return can_improve if tol is None else can_improve & ~bounds.is_within_tolerance(tol)

    def apply_backup(carry: _ValueIterationCarry) -> _ValueIterationCarry:
        return _ValueIterationCarry(
            iteration_count=carry.iteration_count + 1,
            bounds=_ValueBounds.from_backup(model, discount, carry.bounds.greedy_values),
        )

    is_valid = model.is_valid & (tol is None or tol > 0)
    initial_bounds = _compute_initial_bounds(model, discount, is_valid)
    initial_carry = _ValueIterationCarry(jnp.int32(1), initial_bounds)
    iteration_count, bounds = lax.while_loop(should_continue, apply_backup, initial_carry)
    return _finalize_solution(
        model,
        discount,
        initial_bounds,
        bounds,
        iteration_count,
        tol,
        max_iterations,
        output_epsilon,
    )


@jax.jit
def _run_policy_iteration(
    mdp: TabularMDP, discount: Discount, max_iterations: Array, output_epsilon: Array
) -> Solution:
    model = PreparedMDP.from_mdp(mdp)
    initial_bounds = _compute_initial_bounds(model, discount, model.is_valid)
    max_evaluations = jnp.minimum(max_iterations, _MAX_EVALUATIONS)

    def should_continue(carry: _PolicyIterationCarry) -> Array:
        return (carry.iteration_count < max_evaluations) & carry.is_improving

    def improve_policy(carry: _PolicyIterationCarry) -> _PolicyIterationCarry:
        transitions = _compute_policy_transitions(model, carry.policy)
        rewards = _take_actions(model.R, carry.policy)
        w = compute_relative_values(transitions, rewards, discount.gamma)
        bounds = _ValueBounds.from_backup(model, discount, w)
        improvements = bounds.greedy_values - _take_actions(bounds.q, carry.policy)
        # An improvement within one backup's rounding error is a tie. Switching on ties can cycle.
        should_switch = improvements > bounds.rounding_error * discount.complement
        is_improving = should_switch.any() & (bounds.half_width > bounds.rounding_error)
        return _PolicyIterationCarry(
            iteration_count=carry.iteration_count + 1,
            is_improving=is_improving,
            policy=jnp.where(should_switch, select_greedy_actions(bounds.q), carry.policy),
            bounds=bounds,
        )

    initial_carry = _PolicyIterationCarry(
        iteration_count=jnp.int32(0),
        is_improving=jnp.isfinite(initial_bounds.half_width),
        policy=select_greedy_actions(initial_bounds.q),
        bounds=initial_bounds,
    )
    carry = lax.while_loop(should_continue, improve_policy, initial_carry)
    return _finalize_solution(
        model,
        discount,
        initial_bounds,
        carry.bounds,
        carry.iteration_count,
        tol=None,
        max_iterations=max_iterations,
        output_epsilon=output_epsilon,
    )


def _finalize_solution(
    model: PreparedMDP,
    discount: Discount,
    initial_bounds: _ValueBounds,
    bounds: _ValueBounds,
    iteration_count: Array,
    tol: Array | None,
    max_iterations: Array,
    output_epsilon: Array,
) -> Solution:
    """Build the solution from `bounds`, after per-state refinement if that is needed.

    The bounds are cheap, but have one width for all states, which may be too large for the smaller
    values. `output_epsilon` is the machine epsilon of the floats that the caller returns.
    """
    q = bounds.q + bounds.midpoint_offset
    has_finite_bounds = jnp.isfinite(bounds.half_width)
    policy = select_greedy_actions(jnp.where(has_finite_bounds, bounds.q, initial_bounds.q))
    absolute_model = model._replace(R=jnp.abs(model.R))
    magnitudes = absolute_model.compute_q(jnp.abs(compute_greedy_values(q)), discount.gamma)
    errors = jnp.full_like(bounds.greedy_values, bounds.half_width + bounds.rounding_error)
    estimate = _Estimate(q, policy, errors, _take_actions(magnitudes, policy))
    needs_refinement = jnp.isfinite(initial_bounds.half_width) & ~estimate.is_within_tolerance(tol)
    initial_carry = _RefinementCarry(iteration_count, needs_refinement, estimate)
    iteration_count, _, estimate = _refine_per_state(model, discount, initial_carry, max_iterations)
    values = compute_greedy_values(estimate.q)
    is_finite = jnp.isfinite(values).all()
    return Solution(
        values=values,
        policy=jnp.where(is_finite, estimate.policy, -1),
        q=estimate.q,
        expected_return=jnp.sum(model.start * values),
        converged=(
            is_finite & estimate.is_within_tolerance(tol) & (tol is None or tol >= output_epsilon)
        ),
        error=jnp.where(
            is_finite, (estimate.errors + output_epsilon * jnp.abs(values)).max(), jnp.nan
        ),
        iterations=iteration_count,
    )


def _refine_per_state(
    model: PreparedMDP, discount: Discount, initial_carry: _RefinementCarry, max_iterations: Array
) -> _RefinementCarry:
    """Run policy iteration, with each state's error measured at its own scale."""

    def should_continue(carry: _RefinementCarry) -> Array:
        return (carry.iteration_count < max_iterations) & carry.is_improving

    def improve_policy(carry: _RefinementCarry) -> _RefinementCarry:
        policy = carry.estimate.policy
        solver = ChainSolver.from_transitions(_compute_policy_transitions(model, policy), discount)
        rewards = _take_actions(model.R, policy)
        values, evaluation_errors = solver.compute_values(rewards)
        action_major = compute_advantages(model.P.swapaxes(0, 1), model.R.T, values, discount)
        advantages, rounding_errors = (array.T for array in action_major)
        greedy_policy = select_greedy_actions(advantages)
        improvements = _take_actions(advantages, greedy_policy) - _take_actions(advantages, policy)
        # An improvement within rounding error is a tie. Switching on ties can cycle.
        transition_differences = jnp.abs(_take_actions(model.P, greedy_policy) - solver.P)
        tie_threshold = (
            get_machine_epsilon() * matvec(transition_differences, jnp.abs(values))
            + _take_actions(rounding_errors, policy)
            + _take_actions(rounding_errors, greedy_policy)
        )
        should_switch = improvements > tie_threshold
        suboptimality = jnp.where(
            should_switch.any(),
            improvements.max() / discount.complement,
            solver.solve_system(improvements),
        )
        magnitudes = jnp.abs(solver.solve_system(jnp.abs(rewards)))
        estimate = _Estimate(
            q=values[:, None] + advantages - _take_actions(advantages, policy)[:, None],
            policy=jnp.where(should_switch, greedy_policy, policy),
            errors=evaluation_errors + jnp.abs(suboptimality),
            magnitudes=magnitudes,
        )
        return _RefinementCarry(carry.iteration_count + 1, should_switch.any(), estimate)

    return lax.while_loop(should_continue, improve_policy, initial_carry)


def _check_stationary(mdp: TabularMDP) -> None:
    check_mdp(mdp)
    if mdp.horizon is not None:
        raise InputError(
            f"mdp depends on the step, with horizon {mdp.horizon}. Use backward_induction, or "
            "vmap if its leading axis is a batch of MDPs."
        )
