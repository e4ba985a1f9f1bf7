"""Evaluates a jaxpr on transposed operands, one equation at a time."""

from collections.abc import Callable, Set
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from .buffers import (
    SeedsFirst,
    as_seeds_first,
    as_seeds_last,
    is_seed_scatter,
)
from .inspection import find_shared_scores, has_only_arrays
from .reductions import materialise_array
from .rules import CONTROL_FLOW, RewriteContext, find_rule


def move_seeds_last(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function with the same results, whose intermediate arrays are transposed."""

    def run_transformed(*arguments: Any) -> Any:
        jaxpr, result_shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        operands = jax.tree.leaves(arguments)
        if has_only_arrays(jaxpr):
            shared_scores = find_shared_scores(jaxpr)
            transposed = _evaluate_jaxpr(shared_scores, jaxpr, *map(jnp.transpose, operands))
            results = [as_seeds_first(result).array for result in transposed]
        else:
            results = core.jaxpr_as_fun(jaxpr)(*operands)
        return jax.tree.unflatten(jax.tree.structure(result_shapes), results)

    return run_transformed


def _evaluate_jaxpr(shared_scores: Set[core.Var], jaxpr: core.Jaxpr, *operands: Any) -> list[Any]:
    """Return the transposed results of `jaxpr`, given its transposed operands."""
    inputs = [*map(jnp.transpose, jaxpr.consts), *operands]
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

    def read_atom(atom: Any) -> Any:
        if isinstance(atom, core.Literal):
            return atom.val.T if np.ndim(atom.val) else atom.val
        return values[atom]

    for equation in jaxpr.eqns:
        context = RewriteContext(equation, partial(_evaluate_jaxpr, shared_scores))
        with equation.ctx.manager:
            results = _apply_equation(context, list(map(read_atom, equation.invars)))
        if not equation.primitive.multiple_results:
            results = [results]
        for variable, result in zip(equation.outvars, results, strict=True):
            is_shared_score = variable in shared_scores
            values[variable] = (
                materialise_array(as_seeds_last(result)) if is_shared_score else result
            )
    return [read_atom(atom) for atom in jaxpr.outvars]


def _apply_equation(context: RewriteContext, operands: list[Any]) -> Any:
    equation = context.equation
    if is_seed_scatter(equation):
        return SeedsFirst(_bind_original(equation, operands))
    apply_rule = find_rule(equation)
    is_buffer_read = equation.primitive is lax.gather_p and isinstance(operands[0], SeedsFirst)
    if apply_rule is None or is_buffer_read:  # This fallback is correct for any primitive.
        return jax.tree.map(jnp.transpose, _bind_original(equation, operands))
    if equation.primitive in CONTROL_FLOW:
        return apply_rule(context, *operands)
    return apply_rule(context, *map(as_seeds_last, operands))


def _bind_original(equation: core.JaxprEqn, operands: list[Any]) -> Any:
    """Apply the equation in its original layout."""
    parameters = equation.primitive.get_bind_params(equation.params)
    return equation.primitive.bind(*(as_seeds_first(x).array for x in operands), **parameters)
