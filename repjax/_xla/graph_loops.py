"""Short loops in the form that a GPU runs without waiting for its host.

The host evaluates the condition of a `while` before every step, for which it must drain the GPU's
queue. It need not do so if the loop has a constant trip count, and XLA records a `cond` in a CUDA
graph, which branches on the device. So a loop of at most n steps becomes n conditional steps.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jaxtyping import Array

from .loops import find_step_bound

MAX_GRAPH_STEPS = 32
"""Each skipped step still costs a launch, so a loop with a larger bound is left as it is."""

_LIBRARY_CALLS = {value for value in vars(lax.linalg).values() if isinstance(value, core.Primitive)}
"""These go to cuSOLVER, which a CUDA graph cannot record."""


def count_graph_steps(cond_jaxpr: core.Jaxpr, body_jaxpr: core.Jaxpr) -> int | None:
    """Return the conditional steps that replace this loop, or None if they would save no wait."""
    bound = find_step_bound(cond_jaxpr)
    if bound is None or bound.is_exact or bound.max_steps > MAX_GRAPH_STEPS:
        return None
    return bound.max_steps if _can_record(cond_jaxpr) and _can_record(body_jaxpr) else None


def run_conditional_steps(
    cond_fn: Callable[[list[Array]], Array],
    body_fn: Callable[[list[Array]], list[Array]],
    max_steps: int,
    carry: list[Array],
) -> list[Array]:
    """Compute the result of a while loop of at most `max_steps`.

    After `vmap`, the condition may have a flag for each seed, on the leading axes of the carry.
    """

    def run_step(is_active: Array, carry: list[Array]) -> list[Array]:
        next_carry = body_fn(carry)
        if not is_active.ndim:
            return next_carry
        seed_axes = tuple(range(is_active.ndim))
        return [
            lax.select(lax.broadcast_in_dim(is_active, old.shape, seed_axes), new, old)
            for new, old in zip(next_carry, carry, strict=True)
        ]

    def run_step_if_active(carry: list[Array]) -> list[Array]:
        is_active = cond_fn(carry)
        return lax.cond(jnp.any(is_active), partial(run_step, is_active), lambda x: x, carry)

    if max_steps == 1:
        return run_step_if_active(carry)
    run_named_step = jax.named_call(run_step_if_active, name="conditional_step")
    return lax.fori_loop(0, max_steps, lambda _, carry: run_named_step(carry), carry)


def _can_record(jaxpr: core.Jaxpr) -> bool:
    """Whether a CUDA graph can hold all of `jaxpr`. By default XLA records no loop in one."""
    return not jaxpr.effects and all(map(_can_record_equation, jaxpr.eqns))


def _can_record_equation(equation: core.JaxprEqn) -> bool:
    if equation.primitive is lax.while_p:
        # A single conditional step is a branch, and no longer a loop.
        return count_graph_steps(equation.params["cond_jaxpr"], equation.params["body_jaxpr"]) == 1
    if equation.primitive is lax.scan_p or equation.primitive in _LIBRARY_CALLS:
        return False
    return all(map(_can_record, core.jaxprs_in_params(equation.params)))
