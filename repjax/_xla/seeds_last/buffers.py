"""Arrays that keep the seeds first, because each seed writes into them at its own index.

Such a buffer, like the states of all arriving tasks, is large, and a step touches one row of it.
With the seeds first that row is contiguous, so only the row is transposed.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jaxtyping import Array


class SeedsFirst(NamedTuple):
    """In place of a transposed value, the value in its original layout."""

    array: Array


def as_seeds_last(value: Array | SeedsFirst) -> Array:
    return jnp.transpose(value.array) if isinstance(value, SeedsFirst) else value


def as_seeds_first(value: Array | SeedsFirst) -> SeedsFirst:
    return value if isinstance(value, SeedsFirst) else SeedsFirst(jnp.transpose(value))


def is_seed_scatter(equation: core.JaxprEqn) -> bool:
    """Whether it is `x.at[index].set(row)` under `vmap`, with an index for each seed."""
    is_scatter = equation.primitive is lax.scatter_p
    return is_scatter and bool(equation.params["dimension_numbers"].operand_batching_dims)


def is_scattered(jaxpr: core.Jaxpr, atom: Any) -> bool:
    """Whether such a scatter produces `atom`, perhaps inside calls and loops."""
    for equation in jaxpr.eqns:
        if any(atom is variable for variable in equation.outvars):
            index = equation.outvars.index(atom)
            return is_seed_scatter(equation) or any(
                is_scattered(inner_jaxpr, inner_jaxpr.outvars[index])
                for inner_jaxpr in core.jaxprs_in_params(equation.params)
                if len(inner_jaxpr.outvars) == len(equation.outvars)
            )
    return False


def convert_carry(carry: list[Any], is_buffer: list[bool]) -> list[Any]:
    """Give each entry of a loop's carry the layout that it has in every step."""
    pairs = zip(carry, is_buffer, strict=True)
    return [as_seeds_first(x) if flag else as_seeds_last(x) for x, flag in pairs]
