"""Policies for tasks that arrive at random, one in each round."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from .._xla.rows import take_tree_row, update_tree_row
from ..errors import ImpossibleError
from .capabilities import PolicyCapabilities
from .declarations import overrides
from .play_order import PlayOrder
from .policy import Policy, compute_action, get_play_order
from .problem import Problem
from .wrapper import Wrapper, WrapperState

Arrival = tuple[Int[Array, ""], Any]
"""The task's index, from 0, and its arms [K, d], or None on the ball."""


class ArrivalPolicy(Policy):
    """A `Policy` whose observation is the pair (the arriving task's index from 0, its arms).

    There are τ = `problem.tau` tasks and τ·N rounds. `begin_task` and `end_task` are called once.
    Its diagnostic "clusters" [τ] gives each task an integer cluster label, and is recorded as
    `estimated_clusters` and `cluster_agreement`.
    """

    def _get_capabilities(self) -> PolicyCapabilities:
        return replace(super()._get_capabilities(), play_order=PlayOrder.ARRIVALS)


class Copies(ArrivalPolicy, Wrapper):
    """Each task has its own copy of a sequential policy, and a round updates only that copy."""

    def prepare(self, problem: Problem) -> None:
        if get_play_order(self.inner) is not PlayOrder.SEQUENCE:
            raise ImpossibleError(
                f"{type(self.inner).__name__} already plays all tasks. Leave pooled out."
            )
        if self.inner._get_capabilities().can_stop and self._count_copies(problem) > 1:
            raise ImpossibleError(
                f"{type(self.inner).__name__} stops its task, but with arrivals = true a task must "
                "act whenever it arrives. Use parallel = true, where each copy can stop, or pooled."
            )

    def init(self, key: PRNGKeyArray) -> WrapperState:
        return jax.vmap(self.inner.init)(self._split_key(key)), None

    def tell(
        self, state: WrapperState, basis: Float[Array, "d r"], key: PRNGKeyArray
    ) -> WrapperState:
        return self._map_copies(lambda x, key: self.inner.tell(x, basis, key), state, key)

    def tell_prior(
        self, state: WrapperState, mean: Float[Array, " d"], root: Float[Array, "d r"]
    ) -> WrapperState:
        return self._map_copies(lambda x: self.inner.tell_prior(x, mean, root), state)

    def begin_task(self, state: WrapperState, key: PRNGKeyArray) -> WrapperState:
        return self._map_copies(self.inner.begin_task, state, key)

    def act(
        self, state: WrapperState, observation: Arrival, key: PRNGKeyArray
    ) -> Float[Array, " d"]:
        task_index, arms = observation
        return compute_action(self.inner, self._take_copy_state(state, task_index), arms, key)

    def step(
        self, state: WrapperState, observation: Arrival, action: Array, reward: Array
    ) -> WrapperState:
        task_index, arms = observation
        copy_states = update_tree_row(
            state[0],
            self._get_copy_index(state, task_index),
            lambda copy_state: self.inner.step(copy_state, arms, action, reward),
        )
        return copy_states, state[1]

    def should_stop(self, state: WrapperState) -> ArrayLike:
        return self.inner.should_stop(take_tree_row(state[0], jnp.int32(0)))  # The only copy.

    def recommend(self, state: WrapperState, observation: Arrival) -> Float[Array, " d"]:
        task_index, arms = observation
        return self.inner.recommend(self._take_copy_state(state, task_index), arms)

    def end_task(self, state: WrapperState, key: PRNGKeyArray) -> WrapperState:
        return self._map_copies(self.inner.end_task, state, key)

    def diagnostics(self, state: WrapperState) -> dict[str, Array]:
        by_copy = jax.vmap(self.inner.diagnostics, axis_size=self._copy_count)(state[0])
        return {
            name: values if name == "basis" else values.mean(axis=0)
            for name, values in by_copy.items()
        }

    def _get_capabilities(self) -> PolicyCapabilities:
        inner = self.inner._get_capabilities()
        return replace(
            super()._get_capabilities(),
            can_recommend=inner.can_recommend or overrides(self, Copies, "recommend"),
            can_stop=inner.can_stop or overrides(self, Copies, "should_stop"),
        )

    def _is_holding(self, state: WrapperState) -> ArrayLike:
        if self._copy_count > 1:
            return False
        return self.inner._is_holding(take_tree_row(state[0], jnp.int32(0)))

    @property
    def _copy_count(self) -> int:
        return self._count_copies(self.problem)

    def _count_copies(self, problem: Problem) -> int:
        return problem.tau or 1

    def _get_copy_index(self, state: WrapperState, task_index: Int[Array, ""]) -> Int[Array, ""]:
        return task_index

    def _take_copy_state(self, state: WrapperState, task_index: Int[Array, ""]) -> PyTree:
        return take_tree_row(state[0], self._get_copy_index(state, task_index))

    def _tell_clusters(self, state: WrapperState, clusters: Int[Array, " tau"]) -> WrapperState:
        return state

    def _split_key(self, key: PRNGKeyArray) -> PRNGKeyArray:
        return jax.random.split(key, self._copy_count)

    def _map_copies(
        self, method: Callable[..., PyTree], state: WrapperState, *keys: PRNGKeyArray
    ) -> WrapperState:
        """Apply `method` to every copy's state, and to its split of each of `keys`."""
        mapped = jax.vmap(method, axis_size=self._copy_count)
        return mapped(state[0], *map(self._split_key, keys)), state[1]


def bind_for_problem(policy: Policy, problem: Problem) -> Policy:
    """Bind `policy`. If it is sequential and the tasks arrive at random, bind copies of it."""
    if problem._play_order is PlayOrder.ARRIVALS and get_play_order(policy) is PlayOrder.SEQUENCE:
        policy = Copies(policy)
    return policy.bind(problem)
