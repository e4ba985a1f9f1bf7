"""Whole-program analyses, which run before the pass rewrites any equation."""

from collections import Counter
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from .. import rows
from .rules import CALLS, REDUCTIONS

_LARGE_SCATTER_SIZE = 512

_WRITES = {
    lax.dynamic_update_slice_p,
    lax.scatter_add_p,
    lax.scatter_max_p,
    lax.scatter_min_p,
    lax.scatter_mul_p,
    lax.scatter_p,
    lax.scatter_sub_p,
}
_SELECTIONS = {
    lax.argmax_p,
    lax.argmin_p,
    lax.cummax_p,
    lax.cummin_p,
    lax.reduce_max_p,
    lax.reduce_min_p,
    lax.sort_p,
    lax.top_k_p,
}
_EXACT = {
    lax.abs_p,
    lax.broadcast_in_dim_p,
    lax.clamp_p,
    lax.concatenate_p,
    lax.convert_element_type_p,
    lax.copy_p,
    lax.dynamic_slice_p,
    lax.gather_p,
    lax.max_p,
    lax.min_p,
    lax.neg_p,
    lax.pad_p,
    lax.reshape_p,
    lax.rev_p,
    lax.select_n_p,
    lax.slice_p,
    lax.split_p,
    lax.squeeze_p,
    lax.stack_p,
    lax.tile_p,
    lax.transpose_p,
    lax.unstack_p,
    core.primitives.stop_gradient_p,
    rows.TAKE_ROW,
    rows.PUT_ROW,
    *_WRITES,
}
"""Primitives whose result is the same in every fusion that has the same operands."""
_MATERIALISED = {lax.cond_p, lax.dot_general_p, lax.scan_p, lax.while_p, *CALLS, *REDUCTIONS}
"""Primitives whose result is in memory already, or is analysed inside their own jaxpr."""


def iter_equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    """Yield the equations at every depth."""
    for equation in jaxpr.eqns:
        yield equation
        for inner_jaxpr in core.jaxprs_in_params(equation.params):
            yield from iter_equations(inner_jaxpr)


def has_only_arrays(jaxpr: core.Jaxpr) -> bool:
    """Whether every value can be transposed, which a `jax.Ref` or a token cannot."""
    return all(
        isinstance(atom.aval, jax.core.ShapedArray)
        for equation in iter_equations(jaxpr)
        for atom in (*equation.invars, *equation.outvars)
    )


def has_large_scatter(jaxpr: core.Jaxpr) -> bool:
    """Whether one seed writes into a large array, which each write would have to transpose."""
    writes: Iterator[Any] = (eqn for eqn in iter_equations(jaxpr) if eqn.primitive in _WRITES)
    return any(write.invars[0].aval.size > _LARGE_SCATTER_SIZE for write in writes)


class _Use(IntEnum):
    """How a variable's elements are consumed, following only the primitives in `_EXACT`."""

    NOT_SELECTED = 0
    SELECTED = 1
    SELECTED_AND_REUSED = 2


def find_shared_scores(jaxpr: core.Jaxpr) -> set[core.Var]:
    """Return the rounded floats that feed a maximum, a minimum or a sort, and another consumer.

    XLA repeats an elementwise expression in each fusion that reads it, and two fusions may round
    differently. `x == x.max()` would then hold nowhere, unless x is materialised.
    """
    shared_scores: set[core.Var] = set()
    _propagate_uses(jaxpr, [], shared_scores)
    return shared_scores


def _propagate_uses(
    jaxpr: core.Jaxpr, result_uses: Sequence[_Use], shared_scores: set[core.Var]
) -> list[_Use]:
    """Add the jaxpr's variables to `shared_scores`, and return the uses of its inputs."""
    read_atoms = [*(atom for equation in jaxpr.eqns for atom in equation.invars), *jaxpr.outvars]
    read_counts = Counter(atom for atom in read_atoms if isinstance(atom, core.Var))
    uses: dict[core.Var, _Use] = {}

    def record_use(atom: Any, use: _Use) -> None:
        if use and jnp.issubdtype(atom.aval.dtype, jnp.floating) and isinstance(atom, core.Var):
            is_reused = read_counts[atom] > 1
            uses[atom] = _Use.SELECTED_AND_REUSED if is_reused else use

    for atom, use in zip(jaxpr.outvars, result_uses, strict=False):
        record_use(atom, use)
    for equation in reversed(jaxpr.eqns):
        primitive = equation.primitive
        output_uses = [uses.get(variable, _Use.NOT_SELECTED) for variable in equation.outvars]
        for inner_jaxpr in core.jaxprs_in_params(equation.params):
            is_inlined = primitive in CALLS or primitive is lax.cond_p
            inner_uses = output_uses if is_inlined else []
            input_uses = _propagate_uses(inner_jaxpr, inner_uses, shared_scores)
            # A branch's index and a condition's constants come before the body's operands.
            for atom, use in zip(equation.invars[::-1], input_uses[::-1], strict=False):
                record_use(atom, use)
        if primitive in _SELECTIONS:
            for atom in equation.invars:
                record_use(atom, _Use.SELECTED)
        elif primitive in _EXACT:
            for atom in equation.invars:
                record_use(atom, max(output_uses))
        elif primitive not in _MATERIALISED:
            pairs = zip(equation.outvars, output_uses, strict=True)
            shared_scores.update(
                variable for variable, use in pairs if use is _Use.SELECTED_AND_REUSED
            )
    return [uses.get(variable, _Use.NOT_SELECTED) for variable in jaxpr.invars]
