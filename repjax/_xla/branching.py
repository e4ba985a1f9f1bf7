"""Branches that stay cheap under `vmap`.

`lax.cond` runs both branches for every seed as soon as its predicate differs between seeds.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jax.typing import ArrayLike
from jaxtyping import Array, Bool

from .._config.parameters import contains_tracer
from .eager import is_concrete_array
from .loops import bounded_while_loop
from .primitives import define_primitive

MIN_GROUP_SIZE = 8
"""The minimum number of seeds that `when_rare` updates at a time. The last group is padded."""
_GROUPS_PER_BATCH = 32
"""In a large batch, a group has the batch size divided by this."""
_LARGE_SEED_SIZE = 2**15
"""With more elements than this, one seed fills the vector lanes, so padding would only add work."""


def _define_seed_reduction(name: str, reduce: Callable[..., Array]) -> Callable[[Array], Array]:
    """Return a function that reduces a scalar over all the enclosing `vmap`s."""

    def reduce_batch(operands: list[Array], axes: list[int]) -> tuple[Array, None]:
        return primitive.bind(reduce(operands[0])), None

    primitive = define_primitive(
        name,
        implementation=lambda value: value,
        abstract_eval=lambda value_type: value_type,
        batching_rule=reduce_batch,
    )
    return primitive.bind


any_over_seeds = _define_seed_reduction("any_over_seeds", jnp.any)
mean_over_seeds = _define_seed_reduction("mean_over_seeds", jnp.mean)

KNOWN_TRUE = define_primitive(
    "known_true",
    implementation=lambda flag: jnp.array(True),
    abstract_eval=lambda flag_type: flag_type,
    batching_rule=lambda operands, axes: (operands[0], axes[0]),
)
"""A flag, given that it is set for some seed. An unbatched flag then lowers to a constant."""


def when[T](flag: ArrayLike, change: Callable[[T], T], value: T) -> T:
    """Return `change(value) if flag else value`, at no cost while no seed's flag is set.

    Under `vmap`, `change` runs for all seeds if any seed's flag is set. Leaves that all seeds share
    stay unbatched, so branches on them remain real branches. As with `jnp.where`, a gradient under
    `vmap` needs the derivative of `change` to be finite for the other seeds too.

    Args:
        flag: A boolean scalar, which may be traced. A Python `bool` is resolved during tracing.
        change: A pure function that preserves the structure, shapes and dtypes of `value`.
        value: A pytree of arrays, for one seed.

    Returns:
        A pytree with the structure, shapes and dtypes of `value`.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> from repjax.protocols import when
        >>> def halve_if_large(x):
        ...     return when(x > 2, lambda x: x / 2, x)
        >>> jax.jit(jax.vmap(halve_if_large))(jnp.array([1.0, 8.0])).tolist()
        [1.0, 4.0]
    """
    if isinstance(flag, bool):
        return change(value) if flag else value
    if _is_eager(flag, value):
        return _apply_eagerly(flag, change, value)
    flag_array = jnp.asarray(flag, bool)

    def apply_masked_change(value: T) -> T:
        seed_flag = KNOWN_TRUE.bind(flag_array)
        return jax.tree.map(partial(_select_leaf, seed_flag), change(value), value)

    return _apply_if(any_over_seeds(flag_array), apply_masked_change, value)


def _is_eager(flag: ArrayLike, value: Any) -> bool:
    return is_concrete_array(flag) and not contains_tracer(value)


def _apply_eagerly[T](flag: ArrayLike, change: Callable[[T], T], value: T) -> T:
    """Outside a program, a loop would be compiled in every call."""
    return jax.tree.map(jnp.asarray, change(value) if flag else value)


def _select_leaf(flag: Bool[Array, ""], new: Any, old: Array) -> Array:
    if new is old:
        return old
    # `where` also promotes a Python number, but takes longer to trace.
    has_same_dtype = getattr(new, "dtype", None) == old.dtype
    return lax.select(flag, new, old) if has_same_dtype else jnp.where(flag, new, old)


def _apply_if[T](flag: Bool[Array, ""], change: Callable[[T], T], value: T) -> T:
    """Branch with a loop of zero steps or one.

    XLA updates a loop's carry in place, but copies the operands of a `cond`.
    """

    def is_pending(carry: tuple[ArrayLike, T]) -> ArrayLike:
        flag, _ = carry
        return flag

    def apply_change(carry: tuple[ArrayLike, T]) -> tuple[ArrayLike, T]:
        _, value = carry
        # Only with a literal False does XLA leave the body's invariant work inside the loop.
        return False, change(value)

    initial_carry: tuple[ArrayLike, T] = flag, value
    _, result = bounded_while_loop(is_pending, apply_change, initial_carry, 1)
    return result


def when_rare[T](flag: ArrayLike, change: Callable[[T], T], value: T) -> T:
    """Return `change(value) if flag else value`, running `change` only for the flagged seeds.

    Use it in place of `when` if `change` is expensive and few seeds need it at a time. Under
    `vmap`, the flagged seeds are gathered in groups, and every leaf of the result is batched.

    Args:
        flag: A boolean scalar, which may be traced. A Python `bool` is resolved during tracing.
        change: A pure function that preserves the structure, shapes and dtypes of `value`.
        value: A pytree of arrays, for one seed.

    Returns:
        A pytree with the structure, shapes and dtypes of `value`.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> from repjax.protocols import when_rare
        >>> def sort_if_unsorted(x):
        ...     return when_rare(x[0] > x[1], jnp.sort, x)
        >>> jax.jit(jax.vmap(sort_if_unsorted))(jnp.array([[1, 2], [4, 3]])).tolist()
        [[1, 2], [3, 4]]
    """
    if isinstance(flag, bool):
        return change(value) if flag else value
    if _is_eager(flag, value):
        return _apply_eagerly(flag, change, value)
    value = _promote_weak_types(change, value)
    # A batching rule sees only arguments, so the arrays that `change` closes over must become one.
    converted_change = eqx.filter_closure_convert(change, value)
    closure, static_change = eqx.partition(converted_change, eqx.is_array)

    def apply_change(closure: Any, value: T) -> T:
        return eqx.combine(closure, static_change)(value)

    def apply_gathered(flag: Array, closure: Any, value: T) -> T:
        return _make_gathering_branch(apply_change)(flag, closure, value)

    def apply_masked(flag: Array, closure: Any, value: T) -> T:
        return when(flag, partial(apply_change, closure), value)

    # JAX cannot differentiate the batching rule, so gradients use `when`.
    branch: Any = jax.custom_jvp(apply_gathered)
    branch.defjvp(lambda primals, tangents: jax.jvp(apply_masked, primals, tangents))
    return branch(jnp.asarray(flag, bool), closure, value)


def _promote_weak_types[T](change: Callable[[T], T], value: T) -> T:
    """Convert `value` to arrays, giving each Python number the dtype that `change` gives it."""
    value = jax.tree.map(jnp.asarray, value)
    if not any(jax.typeof(leaf).weak_type for leaf in jax.tree.leaves(value)):
        return value
    result_types = jax.eval_shape(change, value)
    return jax.tree.map(lambda old, new: old.astype(jnp.result_type(old, new)), value, result_types)


def _make_gathering_branch[T](change: Callable[[Any, T], T]) -> Callable[[Array, Any, T], T]:
    """Return a branch whose batching rule applies `change(closure, value)` to flagged seeds."""

    @custom_vmap
    def apply_branch(flag: Array, closure: Any, value: T) -> T:
        return _apply_if(flag, partial(change, closure), value)

    @apply_branch.def_vmap
    def apply_batched_branch(
        batch_size: int, in_batched: list[Any], flags: Array, closure: Any, value: T
    ) -> tuple[T, Any]:
        is_flag_batched, closure_batched, value_batched = in_batched
        value = jax.tree.map(
            lambda leaf, is_batched: leaf if is_batched else lax.broadcast(leaf, (batch_size,)),
            value,
            value_batched,
        )
        closure_axes = jax.tree.map(lambda is_batched: 0 if is_batched else None, closure_batched)
        change_batch = jax.vmap(change, in_axes=(closure_axes, 0))
        out_batched = jax.tree.map(lambda _: True, value)
        if not is_flag_batched:
            return _make_gathering_branch(change_batch)(flags, closure, value), out_batched
        group_size = _choose_group_size(batch_size, (closure, value))

        def has_pending_seeds(carry: tuple[Array, T]) -> Array:
            pending_seeds, _ = carry
            return jnp.any(pending_seeds < batch_size)

        def change_next_group(carry: tuple[Array, T]) -> tuple[Array, T]:
            pending_seeds, value = carry
            group = lax.sort(pending_seeds, is_stable=False)[:group_size]

            def gather_rows(leaf: Array, is_batched: bool = True) -> Array:
                return leaf.at[group].get(mode="clip") if is_batched else leaf

            def scatter_rows(leaf: Array, rows: ArrayLike) -> Array:
                return leaf.at[group].set(rows, mode="drop")

            group_closure = jax.tree.map(gather_rows, closure, closure_batched)
            group_value = jax.tree.map(gather_rows, value)
            changed_rows = change_batch(group_closure, group_value)
            pending_seeds = jnp.where(pending_seeds <= group[-1], batch_size, pending_seeds)
            return pending_seeds, jax.tree.map(scatter_rows, value, changed_rows)

        # A pending seed has its index here. Any other has `batch_size`, which is out of range.
        pending_seeds = jnp.where(flags, jnp.arange(batch_size, dtype="uint32"), batch_size)
        _, result = lax.while_loop(has_pending_seeds, change_next_group, (pending_seeds, value))
        return result, out_batched

    return apply_branch


def _choose_group_size(batch_size: int, operands: Any) -> int:
    element_count = sum(leaf.size for leaf in jax.tree.leaves(operands))
    min_group_size = 1 if element_count > batch_size * _LARGE_SEED_SIZE else MIN_GROUP_SIZE
    return min(max(min_group_size, batch_size // _GROUPS_PER_BATCH), batch_size)
