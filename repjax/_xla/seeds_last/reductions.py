"""Reductions and products on arrays whose last axis is the seeds, in forms that LLVM vectorises."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from ..primitives import call_as_kernel

MAX_UNROLLED = 32
"""LLVM vectorises a reduction over seeds only if it is short enough to be unrolled."""


def materialise_array(x: Array) -> Array:
    """Return x from a kernel of its own, so that XLA computes it once for all its consumers."""
    return call_as_kernel(lambda y: lax.max(y, y), x)


def drop_unit_sizes(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def reduce_in_blocks(x: Array, axes: Sequence[int], reduce: Callable[..., Array]) -> Array:
    """Reduce in steps that are short enough to be vectorised, each in a kernel of its own."""
    if x.ndim - 1 in axes or math.prod(x.shape[axis] for axis in axes) <= MAX_UNROLLED:
        result = reduce(x, tuple(axes))
        # Fused into a further reduction, it would make that one too long.
        return materialise_array(result) if len(drop_unit_sizes(result.shape)) > 1 else result
    axis = axes[0]
    size = x.shape[axis]
    if size <= MAX_UNROLLED:
        remaining_axes = [other - 1 for other in axes[1:]]
        partly_reduced = call_as_kernel(lambda x: reduce(x, (axis,)), x)
        return reduce_in_blocks(partly_reduced, remaining_axes, reduce)
    block_size = size // math.ceil(size / MAX_UNROLLED)
    block_count = size // block_size

    def reduce_each_block(x: Array) -> Array:
        blocks = lax.slice_in_dim(x, 0, block_count * block_size, axis=axis)
        shape = *x.shape[:axis], block_count, block_size, *x.shape[axis + 1 :]
        return reduce(blocks.reshape(shape), (axis + 1,))

    remainder = lax.slice_in_dim(x, block_count * block_size, size, axis=axis)
    partly_reduced = jnp.concatenate([call_as_kernel(reduce_each_block, x), remainder], axis)
    return reduce_in_blocks(partly_reduced, axes, reduce)


def find_first_extreme(x: Array, axis: int, is_maximum: bool) -> Array:
    """Compute `argmax` or `argmin` as two reductions, since XLA vectorises no variadic one."""
    size = x.shape[axis]

    def find_first_match(matches: Array) -> Array:
        indices = lax.broadcasted_iota("int32", x.shape, axis)
        return reduce_in_blocks(jnp.where(matches, indices, size), [axis], lax.reduce_min)

    def find_numeric_extreme(x: Array) -> Array:
        indices = lax.broadcasted_iota("int32", x.shape, axis)
        extreme = reduce_in_blocks(x, [axis], lax.reduce_max if is_maximum else lax.reduce_min)
        is_extreme = x == jnp.expand_dims(extreme, axis)
        # A NaN comes before any number.
        ranks = jnp.where(x != x, indices - size, jnp.where(is_extreme, indices, size))
        first = reduce_in_blocks(ranks, [axis], lax.reduce_min)
        return jnp.where(first < 0, first + size, first)

    if x.dtype == bool:
        return find_first_match(x == is_maximum) % size
    # As a kernel's operand x is in memory, so both reductions see the same rounding of it.
    return call_as_kernel(find_numeric_extreme, x)


def multiply_and_sum(left: Array, right: Array, summed_axes: Any, batch_axes: Any) -> Array:
    """Compute `dot_general` on transposed operands, in kernels that include their transposes.

    `summed_axes` and `batch_axes` are its dimension numbers, for the operands before transposing.
    """
    summed_count = len(summed_axes[0])

    def align_axes(array: Array, operand_index: int) -> tuple[Array, int]:
        """Order the axes as summed, free, batch. Also return the number of free ones."""
        bound_axes = *batch_axes[operand_index], *summed_axes[operand_index]
        free_axes = [axis for axis in range(array.ndim) if axis not in bound_axes]
        order = [*batch_axes[operand_index], *free_axes, *summed_axes[operand_index]]
        return lax.transpose(array, [array.ndim - 1 - axis for axis in order[::-1]]), len(free_axes)

    def sum_block(start: int, left: Array, right: Array) -> Array:
        left, left_free_count = align_axes(left, 0)
        right, right_free_count = align_axes(right, 1)
        if summed_count:
            left = left[start : start + block_size]
            right = right[start : start + block_size]
        right_free_end = summed_count + right_free_count
        left = jnp.expand_dims(left, range(summed_count, right_free_end))
        right = jnp.expand_dims(right, range(right_free_end, right_free_end + left_free_count))
        return lax.reduce_sum(left * right, tuple(range(summed_count)))

    size = max(left.shape[left.ndim - 1 - summed_axes[0][-1]], 1) if summed_count else 1
    block_size = math.ceil(size / math.ceil(size / MAX_UNROLLED))
    sums = [
        call_as_kernel(partial(sum_block, start), left, right)
        for start in range(0, size, block_size)
    ]
    return sum(sums[1:], sums[0])
