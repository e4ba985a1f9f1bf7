"""An environment's tasks, of which a random one acts in each round."""

from collections.abc import Callable
from typing import NamedTuple

import jax
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from .._xla.rows import replace_tree_row, take_tree_row
from ..protocols import Info
from ..protocols.environment import step_with_validation
from ..protocols.play_order import PlayOrder
from .multi_task import MultiTaskEnvironment


class ArrivalState(NamedTuple):
    task_states: PyTree
    task_index: Int[Array, ""]
    """The task that acts in the next round."""


class Arrivals(MultiTaskEnvironment):
    """τ·N rounds, in each of which a uniformly random one of the τ tasks of `env` takes an action.

    In a spec it is `arrivals = true`. An `ArrivalPolicy` plays all the tasks. Any other policy runs
    as τ independent copies.

    Args:
        env: An environment whose tasks are in sequence and independent of each other.

    Raises:
        InputError: If `env` is not such an environment, or if its number of tasks is traced.

    Examples:
        >>> from repjax.envs import Arms, Arrivals
        >>> problem = Arrivals(Arms(d=3, tau=50)).problem
        >>> problem.tau, problem.arrivals
        (50, True)
    """

    _play_order = PlayOrder.ARRIVALS
    _validates_actions = True

    def begin_task(self, state: PyTree, index: Int[Array, ""], key: PRNGKeyArray) -> ArrivalState:
        first_task_index = self._draw_task_index(jax.random.fold_in(key, self._tau))
        return ArrivalState(super().begin_task(state, index, key), first_task_index)

    def observe(self, state: ArrivalState) -> tuple[Int[Array, ""], PyTree]:
        return state.task_index, self.env.observe(self._get_active_state(state))

    def step(
        self, state: ArrivalState, action: Float[Array, " d"], key: PRNGKeyArray
    ) -> tuple[ArrivalState, Float[Array, ""], Info]:
        step_key, arrival_key = jax.random.split(key)
        before = self._get_active_state(state)
        after, reward, info = step_with_validation(self.env, before, action, step_key)

        def replace_active_row(rows: PyTree, old_row: PyTree, new_row: PyTree) -> PyTree:
            return replace_tree_row(rows, state.task_index, old_row, new_row)

        task_states = self._map_unshared(replace_active_row, state, before, after)
        return ArrivalState(task_states, self._draw_task_index(arrival_key)), reward, info

    def _get_active_state(self, state: ArrivalState) -> PyTree:
        return self._map_unshared(lambda rows: take_tree_row(rows, state.task_index), state)

    def _map_unshared(
        self, map_fn: Callable[..., PyTree], state: ArrivalState, *other_states: PyTree
    ) -> PyTree:
        """Apply `map_fn` to the subtrees of the state that have a task axis."""
        return jax.tree.map(
            lambda axis, subtree, *others: subtree if axis is None else map_fn(subtree, *others),
            self.env._get_task_axes(),
            state.task_states,
            *other_states,
            is_leaf=lambda axis: axis is None,
        )

    def _draw_task_index(self, key: PRNGKeyArray) -> Int[Array, ""]:
        return jax.random.randint(key, (), 0, self._tau, "int32")
