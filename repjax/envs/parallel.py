"""All of an environment's tasks at once."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from ..protocols import Info
from ..protocols.environment import step_with_validation
from ..protocols.play_order import PlayOrder
from .multi_task import MultiTaskEnvironment


class Parallel(MultiTaskEnvironment):
    """The τ tasks of `env`, played at once for N rounds. In a spec it is `parallel = true`.

    A `ParallelPolicy` plays them together. Any other policy runs as τ independent copies, each with
    one task. From `begin_task` on, the methods take and return arrays with a first axis of τ.

    Args:
        env: An environment whose tasks are in sequence and independent of each other.

    Raises:
        InputError: If `env` is not such an environment, or if its number of tasks is traced.

    Examples:
        >>> from repjax.envs import Parallel, Subspace
        >>> Parallel(Subspace(d=6, r=2, tau=50)).problem.tau
        50
    """

    _play_order = PlayOrder.PARALLEL
    _validates_actions = True

    def observe(self, state: PyTree) -> Float[Array, "tau K d"] | None:
        return self._vmap_tasks(self.env.observe)(state)

    def step(
        self, state: PyTree, action: Float[Array, "tau d"], key: PRNGKeyArray
    ) -> tuple[PyTree, Float[Array, " tau"], Info]:
        step_task = partial(step_with_validation, self.env)
        step_tasks = self._vmap_tasks(step_task, 0, 0, out_axes=(self.env._get_task_axes(), 0, 0))
        return step_tasks(state, action, self._derive_task_keys(key))

    def _step_held(
        self, state: PyTree, action: Float[Array, "tau d"], pulls: Array, key: PRNGKeyArray
    ) -> tuple[Float[Array, " tau"], Float[Array, " tau"]]:
        step_tasks = self._vmap_tasks(self.env._step_held, 0, None, 0)  # type: ignore[attr-defined]
        return step_tasks(state, action, pulls, self._derive_task_keys(key))

    def _vmap_tasks(
        self, method: Callable[..., Any], *in_axes: Any, out_axes: Any = 0
    ) -> Callable[..., Any]:
        """Vectorize `method` over the tasks. `in_axes` is for its arguments after the state."""
        return jax.vmap(method, (self.env._get_task_axes(), *in_axes), out_axes)

    def _derive_task_keys(self, key: PRNGKeyArray) -> PRNGKeyArray:
        return jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(self._tau, dtype="int32"))
