"""The base class of `Parallel` and `Arrivals`."""

import copy
from dataclasses import replace
from typing import ClassVar, Self

import equinox as eqx
import jax
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from .._config.parameters import contains_tracer
from ..errors import ImpossibleError, InputError, format_value
from ..protocols import Environment, Problem
from ..protocols.play_order import PlayOrder


class MultiTaskEnvironment(Environment):
    """The τ tasks of `env` all begin at once. A subclass defines which of them act in a round."""

    _play_order: ClassVar[PlayOrder]
    """Its value is the key that selects this class in a spec."""

    env: Environment
    _tau: int = eqx.field(default=0, static=True, init=False, repr=False)

    def __post_init__(self) -> None:
        env = self.env
        order = self._play_order
        if not isinstance(env, Environment) or isinstance(env, MultiTaskEnvironment):
            raise InputError(
                f"env = {format_value(env)} must be an environment whose tasks come in "
                "sequence, such as repjax.envs.Subspace()."
            )
        if not env._get_capabilities().has_independent_tasks:
            raise ImpossibleError(
                f"{order} = true does not apply to {type(env).__name__}, in which a task may "
                f"depend on those before it. Leave {order} out, or use subspace, arms, gaussian, "
                "dataset, ratings, labelled, or a LinearEnvironment of one context that keeps "
                "begin_task."
            )
        if contains_tracer(env.total_tasks):
            raise InputError(f"With {order} = true, tau is a shape. Give it as a Python number.")
        object.__setattr__(self, "_tau", int(env.total_tasks))

    @property
    def problem(self) -> Problem:
        return replace(
            self.env.problem, tau=self._tau, arrivals=self._play_order is PlayOrder.ARRIVALS
        )

    @property
    def total_tasks(self) -> int:
        return self._tau

    def init(self, key: PRNGKeyArray) -> PyTree:
        return self.env.init(key)

    def begin_context(self, state: PyTree, number: Int[Array, ""], key: PRNGKeyArray) -> PyTree:
        return self.env.begin_context(state, number, key)

    def basis(self, state: PyTree) -> Float[Array, "d r"] | None:
        return self.env.basis(state)

    def task_prior(self, state: PyTree) -> tuple[Float[Array, " d"], Float[Array, "d r"]] | None:
        return self.env.task_prior(state)

    def begin_task(self, state: PyTree, index: Int[Array, ""], key: PRNGKeyArray) -> PyTree:
        # Begins every task. Task i has the key `fold_in(key, i)`, as it has in sequence.
        def begin_one_task(task_index: Array) -> PyTree:
            task_key = jax.random.fold_in(key, task_index)
            task_state = self.env._with_new_arms(state, task_key)
            return self.env.begin_task(task_state, task_index, task_key)

        begin_tasks = jax.vmap(begin_one_task, out_axes=self.env._get_task_axes())
        return begin_tasks(lax.iota("int32", self._tau))

    @property
    def _base_env(self) -> Environment:
        return self.env

    def _simplify(self) -> Self:
        simplified = copy.copy(self)
        vars(simplified)["env"] = self.env._simplify()
        return simplified

    def _get_fixed_arms(self, state: PyTree) -> Float[Array, "K d"] | None:
        return self.env._get_fixed_arms(state)

    def _get_cluster_labels(self, state: PyTree) -> Int[Array, " tau"] | None:
        return self.env._get_cluster_labels(state)

    def _is_outside_theorem(self) -> bool:
        return self.env._is_outside_theorem()
