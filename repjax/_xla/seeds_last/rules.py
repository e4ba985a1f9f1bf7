"""How each primitive applies to transposed operands, to give its transposed result."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.extend.core import primitives
from jaxtyping import Array

from .. import branching, gradient_guards, normal, rows
from ..loops import split_while
from ..primitives import CUSTOM_VMAP, call_as_kernel
from .buffers import as_seeds_last, convert_carry, is_scattered
from .reductions import (
    MAX_UNROLLED,
    drop_unit_sizes,
    find_first_extreme,
    multiply_and_sum,
    reduce_in_blocks,
)

_MAX_PRODUCT_TERMS = 2**18
"""The maximum number of terms in one seed's product. A larger product is left to BLAS."""


class RewriteContext(NamedTuple):
    """An equation that is being rewritten. Its shapes and axes are those before transposing."""

    equation: Any
    evaluate: Callable[..., list[Array]]
    """Applies an inner jaxpr to transposed operands."""

    @property
    def params(self) -> dict[str, Any]:
        return self.equation.params

    @property
    def operand_rank(self) -> int:
        return self.equation.invars[0].aval.ndim

    @property
    def result_shape(self) -> tuple[int, ...]:
        return self.equation.outvars[0].aval.shape

    def bind(self, *operands: Any, **replacements: Any) -> Any:
        return self.equation.primitive.bind(*operands, **self.params | replacements)


class Rule(NamedTuple):
    apply: Callable[..., Any]
    """Takes a `RewriteContext` and the transposed operands."""
    parameters: frozenset[str]
    """The parameters of which it handles every value. Any other must be absent or None."""
    condition: Callable[[Any], bool]
    """A further predicate that the equation must satisfy."""


RULES: dict[core.Primitive, Rule] = {}


def find_rule(equation: core.JaxprEqn) -> Callable[..., Any] | None:
    """Return the function that rewrites the equation, if its rule handles every parameter."""
    rule = RULES.get(equation.primitive)
    if rule is None:
        return None
    unknown = (value for name, value in equation.params.items() if name not in rule.parameters)
    if any(value is not None for value in unknown) or not rule.condition(equation):
        return None
    return rule.apply


def _register_rule[F: Callable[..., Any]](
    targets: Iterable[core.Primitive],
    parameters: str = "",
    condition: Callable[[Any], bool] = lambda equation: True,
) -> Callable[[F], F]:
    def register_function(apply: F) -> F:
        rule = Rule(apply, frozenset(parameters.split()), condition)
        RULES.update(dict.fromkeys(targets, rule))
        return apply

    return register_function


def _flip_axes(axes: Sequence[int], rank: int) -> tuple[int, ...]:
    """Return the axes' indices after transposing, in the order that they then have."""
    return tuple(rank - 1 - axis for axis in reversed(axes))


# Elementwise primitives

_ELEMENTWISE_NAMES = """
    abs acos add and asin atan atan2 atanh bitcast_convert_type cbrt ceil clamp
    convert_element_type copy cos div eq erf erf_inv erfc exp exp2 expm1 floor ge gt integer_pow
    is_finite le lgamma log log1p logistic lt max min mul ne neg not or population_count pow
    rem round rsqrt select_n shift_left shift_right_arithmetic shift_right_logical
    sign sin sqrt square sub tan tanh xor
"""
_ELEMENTWISE = [
    *(getattr(lax, f"{name}_p") for name in _ELEMENTWISE_NAMES.split()),
    primitives.add_jaxvals_p,
    primitives.random_fold_in_p,
    primitives.stop_gradient_p,
    branching.KNOWN_TRUE,
]


def _has_equal_ranks(equation: Any) -> bool:
    return all(atom.aval.ndim in (0, equation.outvars[0].aval.ndim) for atom in equation.invars)


@_register_rule(
    _ELEMENTWISE, "accuracy new_dtype out_dtype rounding_method weak_type y", _has_equal_ranks
)
def _apply_elementwise(context: RewriteContext, *operands: Array) -> Array:
    return context.bind(*operands)


@_register_rule(
    [gradient_guards.GUARD],
    "allows_forward_mode is_tangent message",
    lambda equation: not equation.params["is_tangent"],
)
def _drop_guard(context: RewriteContext, value: Array, *inputs: Array) -> Array:
    return value


@_register_rule([lax.optimization_barrier_p])
def _apply_barrier(context: RewriteContext, *operands: Array) -> list[Array]:
    return context.bind(*operands)


@_register_rule([normal.NORMAL], "count")
def _draw_normals(context: RewriteContext, key_data: Array) -> Array:
    return normal.draw_transposed_normals(key_data, context.params["count"])


# Reductions and products

REDUCTIONS = {
    lax.reduce_and_p: lax.reduce_and,
    lax.reduce_max_p: lax.reduce_max,
    lax.reduce_min_p: lax.reduce_min,
    lax.reduce_or_p: lax.reduce_or,
    lax.reduce_prod_p: lax.reduce_prod,
    lax.reduce_sum_p: lax.reduce_sum,
}


@_register_rule(REDUCTIONS, "axes")
def _apply_reduction(context: RewriteContext, x: Array) -> Array:
    axes = sorted(_flip_axes(context.params["axes"], x.ndim))
    return reduce_in_blocks(x, axes, REDUCTIONS[context.equation.primitive])


@_register_rule([lax.argmax_p, lax.argmin_p], "axes index_dtype")
def _apply_arg_extreme(context: RewriteContext, x: Array) -> Array:
    (axis,) = _flip_axes(context.params["axes"], x.ndim)
    index = find_first_extreme(x, axis, is_maximum=context.equation.primitive is lax.argmax_p)
    return index.astype(context.params["index_dtype"])


@_register_rule([lax.cumsum_p], "axis reverse")
def _apply_cumsum(context: RewriteContext, x: Array) -> Array:
    """XLA's own would move the seeds off the last axis, so a short one is a masked sum."""
    (axis,) = _flip_axes([context.params["axis"]], x.ndim)
    if x.shape[axis] > MAX_UNROLLED or axis == x.ndim - 1:
        return context.bind(x, axis=axis)
    terms = jnp.repeat(jnp.expand_dims(x, axis + 1), x.shape[axis], axis + 1)
    term_indices = lax.broadcasted_iota("int32", terms.shape, axis)
    sum_indices = lax.broadcasted_iota("int32", terms.shape, axis + 1)
    is_reversed = context.params["reverse"]
    is_included = term_indices >= sum_indices if is_reversed else term_indices <= sum_indices
    terms = lax.select(is_included, terms, jnp.zeros_like(terms))
    return reduce_in_blocks(terms, [axis], lax.reduce_sum)


def _is_small_product(equation: Any) -> bool:
    """Whether it is small, and needs no more precision than a sum in its operands' own dtype."""
    (summed_axes, _), _ = equation.params["dimension_numbers"]
    left, right, result = (atom.aval for atom in (*equation.invars, *equation.outvars))
    summed_sizes = [left.shape[axis] for axis in summed_axes]
    precision = equation.params["precision"]
    return (
        left.dtype == right.dtype == result.dtype
        and result.dtype.itemsize >= 4
        and not isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset)
        and all(size <= 4 * MAX_UNROLLED for size in summed_sizes)
        and math.prod(result.shape[1:]) * math.prod(summed_sizes) <= _MAX_PRODUCT_TERMS
    )


@_register_rule(
    [lax.dot_general_p], "dimension_numbers precision preferred_element_type", _is_small_product
)
def _apply_product(context: RewriteContext, left: Array, right: Array) -> Array:
    return multiply_and_sum(left, right, *context.params["dimension_numbers"])


# Shapes and indices


@_register_rule([lax.broadcast_in_dim_p], "broadcast_dimensions shape")
def _apply_broadcast(context: RewriteContext, x: Array) -> Array:
    axes = _flip_axes(context.params["broadcast_dimensions"], len(context.result_shape))
    return lax.broadcast_in_dim(x, context.result_shape[::-1], axes)


@_register_rule([lax.iota_p], "dimension dtype shape")
def _apply_iota(context: RewriteContext) -> Array:
    axis = len(context.result_shape) - 1 - context.params["dimension"]
    return lax.broadcasted_iota(context.params["dtype"], context.result_shape[::-1], axis)


@_register_rule([lax.rev_p, lax.squeeze_p], "dimensions")
def _apply_along_dimensions(context: RewriteContext, x: Array) -> Array:
    return context.bind(
        x, dimensions=tuple(sorted(_flip_axes(context.params["dimensions"], x.ndim)))
    )


@_register_rule([lax.concatenate_p], "dimension")
def _apply_concatenate(context: RewriteContext, *operands: Array) -> Array:
    return context.bind(*operands, dimension=context.operand_rank - 1 - context.params["dimension"])


@_register_rule([lax.split_p], "axis sizes")
@_register_rule([lax.unstack_p, rows.PUT_ROW], "axis")
def _apply_along_axis(context: RewriteContext, *operands: Array) -> Any:
    return context.bind(*operands, axis=context.operand_rank - 1 - context.params["axis"])


@_register_rule([rows.TAKE_ROW], "axis")
def _take_row(context: RewriteContext, *operands: Array) -> Array:
    if len(context.result_shape) > 1:  # Fused, its index keeps a sum from vectorising.
        return call_as_kernel(partial(_apply_along_axis, context), *operands)
    return _apply_along_axis(context, *operands)


@_register_rule([lax.stack_p], "axis")
def _apply_stack(context: RewriteContext, *operands: Array) -> Array:
    return context.bind(*operands, axis=context.operand_rank - context.params["axis"])


@_register_rule([lax.transpose_p], "permutation")
def _apply_transpose(context: RewriteContext, x: Array) -> Array:
    return lax.transpose(x, _flip_axes(context.params["permutation"], x.ndim))


@_register_rule([lax.pad_p], "padding_config")
@_register_rule([lax.slice_p], "limit_indices start_indices strides")
@_register_rule([lax.tile_p], "reps")
def _reverse_parameters(context: RewriteContext, *operands: Array) -> Array:
    """For a primitive whose parameters all have one entry for each axis."""
    per_axis = {name: value for name, value in context.params.items() if value is not None}
    return context.bind(*operands, **{name: value[::-1] for name, value in per_axis.items()})


def _is_unit_axis_reshape(equation: Any) -> bool:
    operand_shape = equation.invars[0].aval.shape
    result_shape = equation.outvars[0].aval.shape
    return drop_unit_sizes(operand_shape) == drop_unit_sizes(result_shape)


@_register_rule([lax.reshape_p], "new_sizes", _is_unit_axis_reshape)
def _apply_reshape(context: RewriteContext, x: Array) -> Array:
    return lax.reshape(x, context.result_shape[::-1])


@_register_rule(
    [lax.gather_p],
    "dimension_numbers fill_value indices_are_sorted mode slice_sizes unique_indices",
)
def _apply_gather(context: RewriteContext, x: Array, indices: Array) -> Array:
    """The indices are transposed except for their last axis, which holds each start index."""
    axes = context.params["dimension_numbers"]
    flipped = lax.GatherDimensionNumbers(
        offset_dims=_flip_axes(axes.offset_dims, len(context.result_shape)),
        collapsed_slice_dims=_flip_axes(axes.collapsed_slice_dims, x.ndim),
        start_index_map=_flip_axes(axes.start_index_map, x.ndim)[::-1],
        operand_batching_dims=_flip_axes(axes.operand_batching_dims, x.ndim),
        start_indices_batching_dims=_flip_axes(axes.start_indices_batching_dims, indices.ndim - 1),
    )
    return context.bind(
        x,
        jnp.moveaxis(indices, 0, -1),
        dimension_numbers=flipped,
        slice_sizes=context.params["slice_sizes"][::-1],
        indices_are_sorted=False,
    )


def _is_row_scatter(equation: Any) -> bool:
    """Whether it is `x.at[seeds].set(rows, mode="drop")`, as in `when_rare`."""
    x, indices, updates = (atom.aval for atom in equation.invars)
    row_axes = lax.ScatterDimensionNumbers(tuple(range(1, x.ndim)), (0,), (0,))
    return (
        equation.params["dimension_numbers"] == row_axes
        and equation.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
        and not equation.params["update_consts"]
        and indices.ndim == 2
        and updates.shape[1:] == x.shape[1:]
        and min(x.size, updates.size) > 0
    )


@_register_rule(
    [lax.scatter_p],
    "dimension_numbers indices_are_sorted mode unique_indices update_consts",
    _is_row_scatter,
)
def _set_columns(context: RewriteContext, x: Array, indices: Array, columns: Array) -> Array:
    """XLA's own scatter would transpose the whole array, and back."""
    axis = x.ndim - 1

    def set_column(position: Array, x: Array) -> Array:
        index = indices[0, position]
        old = lax.dynamic_index_in_dim(x, index, axis)
        new = lax.dynamic_index_in_dim(columns, position, axis)
        is_in_range = (index >= 0) & (index < x.shape[axis])
        return lax.dynamic_update_index_in_dim(x, lax.select(is_in_range, new, old), index, axis)

    return lax.fori_loop(0, columns.shape[axis], set_column, x)


# Calls and control flow

CALLS = {
    CUSTOM_VMAP: "call",
    primitives.custom_jvp_call_p: "call_jaxpr",
    primitives.custom_vjp_call_p: "call_jaxpr",
    primitives.jit_p: "jaxpr",
    primitives.remat_p: "jaxpr",
}
"""Primitives that only apply a jaxpr, and the parameter that holds it."""

CONTROL_FLOW = {*CALLS, lax.cond_p, lax.scan_p, lax.while_p}
"""Their rules also accept and return `SeedsFirst`."""


@_register_rule([CUSTOM_VMAP], "call in_tree out_tree rule")
@_register_rule(
    [primitives.custom_jvp_call_p], "call_jaxpr jvp_jaxpr_fun num_consts symbolic_zeros"
)
@_register_rule(
    [primitives.custom_vjp_call_p],
    "bwd call_jaxpr fwd_jaxpr_thunk num_consts out_trees symbolic_zeros",
)
@_register_rule([primitives.remat_p], "differentiated jaxpr policy prevent_cse")
def _inline_call(context: RewriteContext, *operands: Array) -> list[Array]:
    return context.evaluate(context.params[CALLS[context.equation.primitive]], *operands)


@_register_rule(
    [primitives.jit_p],
    "compiler_options_kvs ctx_mesh donated_invars in_layouts in_shardings inline jaxpr keep_unused "
    "name out_layouts out_shardings",
)
def _apply_jit(context: RewriteContext, *operands: Array) -> list[Array]:
    if context.equation.ctx.xla_metadata:  # It must remain a separate kernel.
        return jax.jit(partial(_inline_call, context))(*operands)
    return _inline_call(context, *operands)


@_register_rule([lax.cond_p], "branches branches_platforms")
def _apply_cond(context: RewriteContext, index: Array, *operands: Array) -> list[Array]:
    branches = [partial(context.evaluate, branch) for branch in context.params["branches"]]
    platforms = context.params.get("branches_platforms")
    if platforms is None:
        converted = [
            lambda *operands, branch=branch: list(map(as_seeds_last, branch(*operands)))
            for branch in branches
        ]
        return lax.switch(as_seeds_last(index), converted, *operands)
    pairs = zip(branches, platforms, strict=True)
    return next(branch for branch, names in pairs if names is None or "cpu" in names)(*operands)


@_register_rule([lax.while_p], "body_jaxpr body_nconsts cond_jaxpr cond_nconsts")
def _apply_while(context: RewriteContext, *operands: Array) -> list[Array]:
    """If the condition differs between seeds, those that have finished keep their values."""
    evaluate_condition, advance_carry, initial_carry = split_while(
        operands, context.params, context.evaluate
    )
    body = context.params["body_jaxpr"]
    is_condition_shared = not context.params["cond_jaxpr"].out_avals[0].ndim
    is_buffer = [is_condition_shared and is_scattered(body, atom) for atom in body.outvars]

    def evaluate_body(carry: list[Array]) -> list[Array]:
        next_carry = convert_carry(advance_carry(carry), is_buffer)
        if is_condition_shared:
            return next_carry
        is_active = as_seeds_last(evaluate_condition(carry))
        return [
            lax.select(jnp.broadcast_to(is_active, old.shape), new, old)
            for new, old in zip(next_carry, carry, strict=True)
        ]

    return lax.while_loop(
        lambda carry: jnp.any(as_seeds_last(evaluate_condition(carry))),
        evaluate_body,
        convert_carry(initial_carry, is_buffer),
    )


@_register_rule([lax.scan_p], "ft_in ft_out jaxpr length reverse unroll")
def _apply_scan(context: RewriteContext, *operands: Array) -> list[Array]:
    constants, initial_carry, inputs = map(list, context.params["ft_in"].update(operands).unpack())
    body = context.params["jaxpr"]
    carry_atoms, _ = context.params["ft_out"].update(body.outvars).unpack()
    is_buffer = [is_scattered(body, atom) for atom in carry_atoms]

    def evaluate_body(carry: list[Array], row: list[Array]) -> tuple[list[Array], list[Array]]:
        results = context.evaluate(body, *constants, *carry, *row)
        next_carry, outputs = context.params["ft_out"].update(results).unpack()
        return convert_carry(list(next_carry), is_buffer), list(map(as_seeds_last, outputs))

    carry, outputs = lax.scan(
        evaluate_body,
        convert_carry(initial_carry, is_buffer),
        [jnp.moveaxis(as_seeds_last(array), -1, 0) for array in inputs],
        **{name: context.params[name] for name in ("length", "reverse", "unroll")},
    )
    return [*carry, *(jnp.moveaxis(output, 0, -1) for output in outputs)]
