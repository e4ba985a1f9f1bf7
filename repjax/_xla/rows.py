"""Reading and writing one row of a buffer, at an index that is in range.

`vmap` turns these into a gather or a scatter even where all seeds share the index, which takes
twice as long and adds kernels that check the index.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad
from jaxtyping import Array, Int

from .primitives import call_without_fusion, define_primitive


def take_row(buffer: Array, index: Int[Array, ""], axis: int = 0) -> Array:
    """Return `buffer[index]`, indexing along `axis`."""
    if jax.dtypes.issubdtype(buffer.dtype, jax.dtypes.prng_key):
        return lax.dynamic_index_in_dim(buffer, index, axis, keepdims=False)
    return TAKE_ROW.bind(buffer, index, axis=axis)


def put_row(buffer: Array, row: Array, index: Int[Array, ""]) -> Array:
    """Return `buffer.at[index].set(row)`."""
    return PUT_ROW.bind(buffer, jnp.asarray(row, buffer.dtype), index, axis=0)


_take_row_jitted = jax.jit(take_row)


def take_tree_row[T](tree: T, index: Int[Array, ""]) -> T:
    """Return row `index` of every leaf. A read fused into a write would make XLA copy the leaf."""
    return jax.tree.map(lambda leaf: call_without_fusion(_take_row_jitted, leaf, index), tree)


def update_tree_row[T](tree: T, index: Int[Array, ""], change: Callable[[T], T]) -> T:
    """Replace row `index` of every leaf by the result of `change`."""
    row = take_tree_row(tree, index)
    return replace_tree_row(tree, index, row, change(row))


def replace_tree_row[T](tree: T, index: Int[Array, ""], old_row: T, new_row: T) -> T:
    """Write the leaves of `new_row` that are not those of `old_row`, which is row `index`."""

    def put_leaf_row(buffer: Array, old: Array, new: Any) -> Array:
        if new is old:
            return buffer
        if jax.typeof(buffer).weak_type:  # It was created from a Python number.
            buffer = buffer.astype(jnp.result_type(buffer, new))
        return put_row(buffer, new, index)

    return jax.tree.map(put_leaf_row, tree, old_row, new_row)


def broadcast_rows[T](tree: T, row_count: Any) -> T:
    return jax.tree.map(lambda leaf: lax.broadcast(leaf, (row_count,)), tree)


def _slice_row(buffer: Array, index: Array, *, axis: int) -> Array:
    return lax.dynamic_index_in_dim(
        buffer, index, axis, keepdims=False, allow_negative_indices=False
    )


def _update_row(buffer: Array, row: Array, index: Array, *, axis: int) -> Array:
    return lax.dynamic_update_index_in_dim(buffer, row, index, axis, allow_negative_indices=False)


def _infer_row_type(buffer: Any, index: Any, *, axis: int) -> Any:
    shape = buffer.shape[:axis] + buffer.shape[axis + 1 :]
    return jax.core.ShapedArray(shape, buffer.dtype, buffer.weak_type)


def _define_row_primitive(
    name: str, implementation: Callable[..., Array], abstract_eval: Callable[..., Any]
) -> Primitive:
    """Define a primitive that is linear in its operands, except for the last one, the index."""

    def apply_batched(operands: list[Array], axes: list[Any], *, axis: int) -> tuple[Array, int]:
        *arrays, index = operands
        *array_axes, index_axis = axes
        if index_axis is not None:
            return jax.vmap(partial(implementation, axis=axis), tuple(axes))(*operands), 0
        pairs = list(zip(arrays, array_axes, strict=True))
        batch_size = next(
            array.shape[batch_axis] for array, batch_axis in pairs if batch_axis is not None
        )
        batched_arrays = [
            lax.broadcast(array, (batch_size,))
            if batch_axis is None
            else jnp.moveaxis(array, batch_axis, 0)
            for array, batch_axis in pairs
        ]
        return primitive.bind(*batched_arrays, index, axis=axis + 1), 0

    def compute_jvp(primals: list[Array], tangents: list[Any], *, axis: int) -> Any:
        result = primitive.bind(*primals, axis=axis)
        index = primals[-1]
        array_tangents = map(ad.instantiate_zeros, tangents[:-1])
        # The tangent uses JAX's own operation, which has a transpose rule.
        return result, implementation(*array_tangents, index, axis=axis)

    primitive = define_primitive(
        name,
        implementation=implementation,
        abstract_eval=abstract_eval,
        batching_rule=apply_batched,
    )
    ad.primitive_jvps[primitive] = compute_jvp
    return primitive


TAKE_ROW = _define_row_primitive("take_row", _slice_row, _infer_row_type)
PUT_ROW = _define_row_primitive("put_row", _update_row, lambda buffer, *_, axis: buffer)
