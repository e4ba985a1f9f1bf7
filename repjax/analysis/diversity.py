"""Task diversity: how well a window of consecutive tasks spans its subspace."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from .._config.parameters import as_arrays
from .._xla.keys import KeyStreams, make_replicate_key
from ..errors import InputError, as_integer
from ..protocols import LinearEnvironment
from ..simulation import Options
from ..simulation.machine import require_memory
from ..simulation.resources import CPU_CHUNK
from ..simulation.trace_cache import force_retrace


class _ContextState(NamedTuple):
    """The current context, whose task indices are `range(start_index, end_index)`."""

    env_state: PyTree
    next_context_index: Int[Array, ""]
    start_index: Int[Array, ""]
    end_index: Int[Array, ""]


class _WindowCarry(NamedTuple):
    context: _ContextState
    window: Float[Array, "L d"]
    """A circular buffer of the last L task vectors."""


def task_diversity(
    env: LinearEnvironment,
    L: int | None = None,
    *,
    seeds: int = 256,
    seed: int = 0,
    dtype: str = "float32",
) -> xr.DataArray:
    """Return σ_r(WWᵀ) for each seed and task, where the columns of W are the last L tasks.

    Its `.min("task")` is each seed's ν in Assumption III.4. The tasks are those that `simulate`
    plays with the same `seed` and `dtype`.

    Args:
        env: A linear environment.
        L: The window length in tasks, from r to the total number of tasks. The default is 2r.
        seeds: The number of independent replicates.
        seed: The root random seed.
        dtype: The precision of the computation, "float32" or "float64".

    Returns:
        An array over `seed` and `task`, where tasks count from 1. It is NaN where the window does
        not lie within one context.

    Raises:
        InputError: If `env` is not a `LinearEnvironment`, an argument is invalid, or the result
            would not fit in memory.

    Examples:
        >>> from repjax.analysis import task_diversity
        >>> from repjax.envs import Subspace
        >>> diversity = task_diversity(Subspace(d=3, r=1, tau=4), seeds=1)
        >>> diversity.isnull().values.tolist()
        [[True, False, False, False]]
    """
    if not isinstance(env, LinearEnvironment):
        raise InputError(f"env = {env!r} has no task vectors. Pass a LinearEnvironment.")
    options = Options(seeds, seed, dtype=dtype)
    L = as_integer("L", 2 * env.r if L is None else L, env.r, env.total_tasks)
    require_memory(16.0 * options.seeds * env.total_tasks, "The result", "Use fewer seeds.")

    def compute_replicate(replicate: Array) -> Array:
        return _compute_diversity(
            as_arrays(env), env.total_tasks, L, make_replicate_key(options.seed, replicate)
        )

    batch_size = min(options.seeds, CPU_CHUNK)
    padding = -options.seeds % batch_size
    replicates = np.arange(options.seeds + padding, dtype="uint32")
    with options.use_precision(), force_retrace():
        values = lax.map(compute_replicate, replicates, batch_size=batch_size)[: options.seeds]
    coords = {"seed": np.arange(options.seeds), "task": np.arange(1, env.total_tasks + 1)}
    return xr.DataArray(np.asarray(values, float), coords, name="diversity")


@jax.default_matmul_precision("highest")
def _compute_diversity(
    env: LinearEnvironment, task_count: int, L: int, key: PRNGKeyArray
) -> Float[Array, " tasks"]:
    keys = KeyStreams.from_key(key)

    def begin_next_context(context: _ContextState) -> _ContextState:
        context_index = context.next_context_index
        context_key = jax.random.fold_in(keys.context, context_index)
        return _ContextState(
            env_state=env.begin_context(context.env_state, context_index, context_key),
            next_context_index=context_index + 1,
            start_index=context.end_index,
            end_index=jnp.asarray(env.context_end(context_index), "int32"),
        )

    def advance_window(carry: _WindowCarry, task_index: Array) -> tuple[_WindowCarry, Array]:
        is_context_start = task_index == carry.context.end_index
        context = lax.cond(is_context_start, begin_next_context, lambda state: state, carry.context)
        task_key = jax.random.fold_in(keys.task, task_index)
        theta = env.begin_task(context.env_state, task_index, task_key).theta
        window = carry.window.at[task_index % L].set(theta)
        diversity = jnp.linalg.svdvals(window)[env.r - 1] ** 2
        is_within_context = task_index + 1 - context.start_index >= L
        return _WindowCarry(context, window), jnp.where(is_within_context, diversity, jnp.nan)

    env_state = env.init(keys.env_init)
    zero = jnp.int32(0)
    initial_context = _ContextState(env_state, zero, zero, zero)
    initial_carry = _WindowCarry(initial_context, jnp.zeros((L, env.d)))
    _, diversities = lax.scan(advance_window, initial_carry, jnp.arange(task_count, dtype="int32"))
    return diversities
