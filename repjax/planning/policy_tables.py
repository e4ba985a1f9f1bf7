"""Markov policies as tables of probabilities."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._config.parameters import contains_tracer
from ..errors import InputError
from .inputs import as_array, as_distributions, as_floats, compute_probability_sums
from .mdp import TabularMDP


def as_policy_table(policy: Any, mdp: TabularMDP) -> Array:
    """Return a validated array of integer actions [*H, S] or float probabilities [*H, S, A]."""
    S, A = mdp.R.shape[-2:]
    table = as_array("policy", policy)
    step_shape = (S, A) if is_stochastic(table) else (S,)
    if step_shape not in (table.shape, table.shape[1:]):
        raise InputError(
            f"policy has shape {table.shape} and type {table.dtype}. Give integer actions of shape "
            f"({S},) or (H, {S}), or float probabilities of shape ({S}, {A}) or (H, {S}, {A})."
        )
    if is_stochastic(table):
        return as_distributions("policy", as_floats("policy", table), ("step", "state"))
    if not contains_tracer(table):
        for index in np.argwhere((table < 0) | (table >= A))[:1]:
            raise InputError(
                f"policy{index.tolist()} = {table[tuple(index)]} is not an action. "
                f"Use 0 to {A - 1}."
            )
    return jnp.asarray(table, int)


def reject_forbidden_actions(table: Array, mdp: TabularMDP) -> None:
    if contains_tracer(table, mdp.R):
        return
    entries = np.asarray(table)
    R = np.asarray(mdp.R)
    is_taken = entries > 0 if is_stochastic(table) else entries[..., None] == np.arange(R.shape[-1])
    for *_, state, action in np.argwhere(is_taken & np.isinf(R))[:1]:
        raise InputError(
            f"policy takes action {action} in state {state}, where R = -inf forbids it. "
            "Choose another."
        )


def is_stochastic(table: Array) -> bool:
    return table.dtype.kind == "f"


def get_table_horizon(table: Array) -> int | None:
    ndim_with_steps = 3 if is_stochastic(table) else 2
    return len(table) if table.ndim == ndim_with_steps else None


def to_action_probabilities(table: Array, A: int) -> Float[Array, "*states A"]:
    """Return each action's probability, or a row of NaN for an invalid action or distribution."""
    rows = (table if is_stochastic(table) else table[..., None] == jnp.arange(A)).astype(float)
    return rows / compute_probability_sums(rows)[..., None]
