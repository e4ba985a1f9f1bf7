"""The exact value of a Markov policy."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from ..errors import InputError
from .inputs import Discount, as_discount
from .markov_chains import ChainSolver
from .mdp import PreparedMDP, TabularMDP, average_over_actions, check_mdp, resolve_horizon
from .policy_tables import (
    as_policy_table,
    get_table_horizon,
    reject_forbidden_actions,
    to_action_probabilities,
)
from .precision import solve_in_float64, warn_about_rounding_drift


class Evaluation(NamedTuple):
    """The result of `evaluate_policy`."""

    values: Float[Array, "*steps S"]
    """[H + 1, S] with a horizon, where `values[H]` is 0, and [S] without."""
    expected_return: Float[Array, ""]
    """J(π), from the start distribution."""


def evaluate_policy(
    mdp: TabularMDP, policy: Any, *, horizon: int | None = None, discount: ArrayLike | None = None
) -> Evaluation:
    """Return the exact values of a Markov policy.

    Differentiable in the MDP, the policy's probabilities and the discount.

    Args:
        mdp: An MDP with S states and A actions.
        policy: Integer actions of shape [S] or [H, S], or float probabilities of shape [S, A] or
            [H, S, A].
        horizon: The number of steps H. Static. By default, that of `mdp` or `policy` if either
            depends on the step, and otherwise infinite.
        discount: The scalar γ. With a finite horizon it is from 0 to 1, and 1 by default. With an
            infinite horizon it is required, and below 1.

    Returns:
        A named tuple of `values`, shape [H + 1, S] for a finite horizon and [S] otherwise, and the
        scalar `expected_return` from the start distribution.

    Raises:
        InputError: If `policy` is a function or takes a forbidden action, the horizons are
            inconsistent, there is no horizon and no discount, or a concrete argument is invalid.

    Examples:
        >>> from repjax.planning import TabularMDP, evaluate_policy
        >>> mdp = TabularMDP(P=[[[1.0], [1.0]]], R=[[0.0, 1.0]])
        >>> float(evaluate_policy(mdp, [[0.5, 0.5]], horizon=4).expected_return)
        2.0
    """
    check_mdp(mdp)
    if callable(policy):
        raise InputError(
            "policy is a function. Give a table, or estimate its value with sample_episodes."
        )
    table = as_policy_table(policy, mdp)
    horizon = resolve_horizon(horizon, mdp=mdp.horizon, policy=get_table_horizon(table))
    reject_forbidden_actions(table, mdp)
    if horizon is not None:
        gamma = as_discount(1.0 if discount is None else discount, is_infinite_horizon=False).gamma
        warn_about_rounding_drift(horizon, gamma, mdp, table)
        evaluate_fn = partial(_evaluate_finite_horizon, horizon=horizon)
        return solve_in_float64(evaluate_fn, mdp, table, gamma)
    if discount is None:
        raise InputError("horizon and discount are both missing. Pass one, such as discount=0.9.")
    checked_discount = as_discount(discount, is_infinite_horizon=True)
    return solve_in_float64(_evaluate_infinite_horizon, mdp, table, checked_discount)


@partial(jax.jit, static_argnames="horizon")
def _evaluate_finite_horizon(
    mdp: TabularMDP, table: Array, gamma: Float[Array, ""], horizon: int
) -> Evaluation:
    model = PreparedMDP.from_mdp(mdp)
    policy = to_action_probabilities(table, model.R.shape[-1])

    def apply_backup(next_values: Float[Array, " S"], h: Int[Array, ""]) -> tuple[Array, Array]:
        weights = policy[h] if policy.ndim == 3 else policy
        values = average_over_actions(weights, model.select_step(h).compute_q(next_values, gamma))
        return values, values

    is_valid = model.is_valid & jnp.isfinite(policy).all() & jnp.isfinite(gamma)
    terminal_values = jnp.where(is_valid, jnp.zeros_like(model.start), jnp.nan)
    initial_values, values = lax.scan(
        apply_backup, terminal_values, jnp.arange(horizon), reverse=True
    )
    values = jnp.concatenate([values, terminal_values[None]])
    return Evaluation(values, jnp.sum(model.start * initial_values))


@jax.jit
def _evaluate_infinite_horizon(mdp: TabularMDP, table: Array, discount: Discount) -> Evaluation:
    model = PreparedMDP.from_mdp(mdp)
    policy = to_action_probabilities(table, model.R.shape[-1])
    transitions = jnp.sum((policy / model.row_sums)[..., None] * model.P, axis=1)
    rewards = average_over_actions(policy, model.R)
    solver = ChainSolver.from_transitions(transitions, discount)
    values, errors = solver.compute_values(rewards)
    is_accurate = (errors <= 0.01 * jnp.abs(solver.solve_system(jnp.abs(rewards)))).all()
    values = jnp.where(model.is_valid & is_accurate, values, jnp.nan)
    return Evaluation(values, jnp.sum(model.start * values))
