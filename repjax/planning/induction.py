"""Optimal finite-horizon policies."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from ..errors import InputError
from .inputs import as_discount
from .mdp import (
    PreparedMDP,
    TabularMDP,
    check_mdp,
    compute_greedy_values,
    resolve_horizon,
    select_greedy_actions,
)
from .precision import solve_in_float64, warn_about_rounding_drift


class Induction(NamedTuple):
    """The result of `backward_induction`."""

    values: Float[Array, "H+1 S"]
    """The optimal return from step h onward. Steps count from 0, and `values[H]` is 0."""
    policy: Int[Array, "H S"]
    q: Float[Array, "H S A"]
    expected_return: Float[Array, ""]
    """From the start distribution."""


def backward_induction(
    mdp: TabularMDP, horizon: int | None = None, *, discount: ArrayLike = 1.0
) -> Induction:
    """Solve a finite-horizon MDP.

    The values are differentiable where the optimal actions are unique. With traced input in
    float32, H steps may accumulate a relative rounding error of H × 6 × 10⁻⁸. Above 0.1 %, that
    causes a `RepjaxWarning`.

    Args:
        mdp: An MDP with S states and A actions.
        horizon: The number of steps H. Static. Optional if `mdp` depends on the step.
        discount: The scalar γ, from 0 to 1.

    Returns:
        A named tuple of the optimal `values` [H + 1, S], whose last row is 0, `policy` [H, S],
        `q` [H, S, A], and the scalar `expected_return` from the start distribution.

    Raises:
        InputError: If the horizon is missing or differs from that of `mdp`, or a concrete argument
            is invalid.

    Examples:
        >>> from repjax.planning import TabularMDP, backward_induction
        >>> mdp = TabularMDP(P=[[[1.0], [1.0]]], R=[[0.0, 1.0]])
        >>> backward_induction(mdp, horizon=2).values.tolist()
        [[2.0], [1.0], [0.0]]
    """
    check_mdp(mdp)
    horizon = resolve_horizon(horizon, mdp=mdp.horizon)
    if horizon is None:
        raise InputError("horizon is missing, and the MDP has none. Pass one, such as horizon=10.")
    gamma = as_discount(discount, is_infinite_horizon=False).gamma
    warn_about_rounding_drift(horizon, gamma, mdp)
    return solve_in_float64(partial(_run_backward_induction, horizon=horizon), mdp, gamma)


@partial(jax.jit, static_argnames="horizon")
def _run_backward_induction(mdp: TabularMDP, gamma: Float[Array, ""], horizon: int) -> Induction:
    model = PreparedMDP.from_mdp(mdp)

    def apply_backup(next_values: Float[Array, " S"], h: Int[Array, ""]) -> tuple[Array, Array]:
        q = model.select_step(h).compute_q(next_values, gamma)
        return compute_greedy_values(q), q

    is_valid = model.is_valid & jnp.isfinite(gamma)
    terminal_values = jnp.where(is_valid, jnp.zeros_like(model.start), jnp.nan)
    initial_values, q = lax.scan(apply_backup, terminal_values, jnp.arange(horizon), reverse=True)
    values = jnp.concatenate([compute_greedy_values(q), terminal_values[None]])
    return Induction(values, select_greedy_actions(q), q, jnp.sum(model.start * initial_values))
