"""Loops with a known maximum step count, which unlike JAX's own support reverse mode.

Such a loop is a `lax.while_loop` whose condition is marked with that count, so on a CPU it compiles
as any other does. `jax_patches.py` replaces it by a checkpointed scan when JAX differentiates it,
and by the conditional steps of `graph_loops.py` when JAX lowers it for a GPU.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jaxtyping import Array

from .primitives import define_primitive

_MAX_FLAT_SCAN_STEPS = 64
"""A loop of up to this many steps stores each step's carry. One of n > this stores about 2√n."""


class StepBound(NamedTuple):
    max_steps: int
    is_exact: bool = False
    """Whether the loop always takes `max_steps`."""


def _batch_mark(operands: list[Array], axes: list[int], bound: StepBound) -> tuple[Array, int]:
    return _STEP_BOUND_MARK.bind(*operands, bound=bound), axes[0]


_STEP_BOUND_MARK: Any = define_primitive(
    "step_bound",
    implementation=lambda flag, bound: flag,
    abstract_eval=lambda flag_type, bound: flag_type,
    batching_rule=_batch_mark,
)


def bounded_while_loop[T](
    cond_fn: Callable[[T], Any], body_fn: Callable[[T], T], initial_carry: T, max_steps: int | None
) -> T:
    """Run `lax.while_loop`, declaring that it takes at most `max_steps` (None if unknown).

    The bound must hold, since under a gradient or on a GPU the loop stops there.
    """
    bound = None if max_steps is None else StepBound(max_steps)
    return _run_marked_loop(cond_fn, body_fn, initial_carry, bound)


def bounded_fori_loop[T](
    step_count: Any, body_fn: Callable[[Array, T], T], initial_carry: T, max_steps: int | None
) -> T:
    """Run `lax.fori_loop` from 0 to `step_count`, declaring that `step_count` <= `max_steps`."""

    def has_next_step(state: tuple[Array, T]) -> Array:
        index, _ = state
        return index < step_count

    def run_step(state: tuple[Array, T]) -> tuple[Array, T]:
        index, carry = state
        return index + 1, body_fn(index, carry)

    is_exact = isinstance(step_count, int) and step_count == max_steps
    bound = None if max_steps is None else StepBound(max_steps, is_exact)
    _, carry = _run_marked_loop(has_next_step, run_step, (jnp.int32(0), initial_carry), bound)
    return carry


def _run_marked_loop[T](
    cond_fn: Callable[[T], Any], body_fn: Callable[[T], T], carry: T, bound: StepBound | None
) -> T:
    if bound is None:
        return lax.while_loop(cond_fn, body_fn, carry)
    return lax.while_loop(lambda x: _STEP_BOUND_MARK.bind(cond_fn(x), bound=bound), body_fn, carry)


def find_step_bound(cond_jaxpr: core.Jaxpr) -> StepBound | None:
    """Return the bound with which `bounded_while_loop` marked a condition, or None."""
    for equation in cond_jaxpr.eqns:
        if equation.primitive is _STEP_BOUND_MARK:
            return equation.params["bound"]
    return None


def _evaluate_jaxpr(jaxpr: core.Jaxpr, *operands: Array) -> list[Array]:
    return core.jaxpr_as_fun(jaxpr)(*operands)


def split_while(
    operands: Sequence[Array],
    parameters: dict[str, Any],
    evaluate: Callable[..., list[Array]] = _evaluate_jaxpr,
) -> tuple[Callable[[list[Array]], Array], Callable[[list[Array]], list[Array]], list[Array]]:
    """Return the condition, the body and the initial carry of a `while` equation.

    Both functions apply their jaxpr by calling `evaluate(jaxpr, *operands)`.
    """
    # The operands are the condition's constants, the body's constants and the carry.
    body_start = parameters["cond_nconsts"]
    carry_start = body_start + parameters["body_nconsts"]

    def cond_fn(carry: list[Array]) -> Array:
        return evaluate(parameters["cond_jaxpr"], *operands[:body_start], *carry)[0]

    def body_fn(carry: list[Array]) -> list[Array]:
        return evaluate(parameters["body_jaxpr"], *operands[body_start:carry_start], *carry)

    return cond_fn, body_fn, list(operands[carry_start:])


def run_loop_as_scan[T](
    cond_fn: Callable[[T], Any], body_fn: Callable[[T], T], max_steps: int, carry: T
) -> T:
    """Compute the result of a while loop with checkpointed scans, nested if the loop is long."""
    if max_steps == 1:
        return lax.cond(cond_fn(carry), body_fn, lambda carry: carry, carry)
    if max_steps <= _MAX_FLAT_SCAN_STEPS:
        return _scan_with_checkpoints(cond_fn, body_fn, max_steps, carry)
    inner_length = math.isqrt(max_steps)
    outer_length = -(-max_steps // inner_length)
    run_inner_scan = partial(_scan_with_checkpoints, cond_fn, body_fn, inner_length)
    return _scan_with_checkpoints(cond_fn, run_inner_scan, outer_length, carry)


def _scan_with_checkpoints[T](
    cond_fn: Callable[[T], Any], body_fn: Callable[[T], T], length: int, carry: T
) -> T:
    run_step = jax.checkpoint(partial(run_loop_as_scan, cond_fn, body_fn, 1), prevent_cse=False)
    final_carry, _ = lax.scan(lambda carry, _: (run_step(carry), None), carry, length=length)
    return final_carry
