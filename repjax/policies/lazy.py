"""The rarely switching form of a policy, after Abbasi-Yadkori, Pál and Szepesvári."""

import abc
import math
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray

from .._config.parameters import MAX_INT, contains_tracer
from .._xla.gradient_guards import guard_line_gradient, round_length
from ..errors import ImpossibleError, InputError, format_value
from ..linalg import get_machine_epsilon
from ..protocols import Problem, param
from ..protocols.capabilities import PolicyCapabilities
from ..protocols.component import MIN_LAM
from ..protocols.held import Hold
from ..protocols.observation import as_arms
from ..protocols.policy import find_overridden_method
from .regression import Observation, RegressionPolicy, State


class LazyPolicy(RegressionPolicy):
    """With `lazy`, each action is held. The state counts the rounds, so any loop can call it."""

    lazy: float | None = param(
        None,
        doc="hold each action until det V grows by the factor 1 + lazy (default: 0)",
        low=0,
        high=1e6,
        kw_only=True,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        # lazy = 0 compiles to a different program, which None selects statically.
        if isinstance(self.lazy, float) and self.lazy == 0:
            object.__setattr__(self, "lazy", None)
        if self.lazy is not None and not self.belief._supports_step_held:
            raise InputError(
                f"lazy = {format_value(self.lazy)} needs a belief that takes many pulls at once, "
                f"and {type(self.belief).__name__} has no step_held. Leave lazy out."
            )

    def prepare(self, problem: Problem) -> None:
        super().prepare(problem)
        if self.lazy is not None:
            _validate_lazy(self.lazy, problem)

    @abc.abstractmethod
    def _choose_action(
        self, state: State, arms: Observation, key: PRNGKeyArray
    ) -> Float[Array, " d"]:
        """Return a new action, ignoring any hold. `arms` is None on the unit ball."""

    def hold(self, state: State, action: Float[Array, " d"]) -> Float[Array, ""]:
        """Count the pulls of `action` that make det V grow by the factor 1 + `lazy`.

        Args:
            state: The state that `act` received.
            action: The action [d] that `act` returned.

        Returns:
            The number of rounds, which is 1 without `lazy`.
        """
        lazy = 0.0 if self.lazy is None else self.lazy
        return round_length(lazy / self._compute_width(state, action) ** 2, jnp.floor) + 1

    def act(self, state: State, observation: Observation, key: PRNGKeyArray) -> Float[Array, " d"]:
        arms = as_arms(self, observation)
        prior_rank = state.prior_root.shape[1]
        action = guard_line_gradient(self._choose_action(state, arms, key), prior_rank)
        return action if state.hold is None else state.hold.continue_or_start(action).action

    def step(self, state: State, observation: Observation, action: Array, reward: Array) -> State:
        if state.hold is None:
            return super().step(state, observation, action, reward)
        action = jnp.asarray(action, float)
        hold = state.hold.continue_or_start(action, self.hold(state, action))
        remaining_rounds = jnp.where(jnp.isnan(reward), 0, hold.remaining_rounds - 1)
        state = state._replace(hold=Hold(hold.action, remaining_rounds))
        return self.step_held(state, action, reward, 1.0)

    def _init_task_state(self, memory: Any, key: PRNGKeyArray) -> State:
        hold = None if self.lazy is None else Hold.create_empty(self)
        return super()._init_task_state(memory, key)._replace(hold=hold)

    def _is_holding(self, state: State) -> ArrayLike:
        return False if state.hold is None else state.hold.remaining_rounds > 0

    def _get_capabilities(self) -> PolicyCapabilities:
        skip_obstacle: str | None
        if self.lazy is None:
            skip_obstacle = f"{type(self).__name__} is not a PhasedPolicy, and has lazy = 0"
        else:
            skip_obstacle = find_overridden_method(self, LazyPolicy, "act", "step")
        return replace(
            super()._get_capabilities(),
            skip_obstacle=skip_obstacle,
            holds_actions=self.lazy is not None,
        )


def _validate_lazy(lazy: float, problem: Problem) -> None:
    if problem.fresh:
        raise ImpossibleError(
            f"lazy = {format_value(lazy)} plays one arm in consecutive rounds, but fresh = true "
            "replaces the arms in each round. Leave lazy out, or set fresh = false."
        )
    if contains_tracer(lazy, problem.N, problem.noise, problem._reward_scale):
        return
    max_decisions = min(problem.N, problem.d * math.log(problem.N) / math.log1p(lazy))
    if max_decisions > MAX_INT / 8:
        raise ImpossibleError(
            f"lazy = {format_value(lazy)} leaves too many decisions in "
            f"N = {format_value(problem.N)} rounds. Raise lazy, or lower N."
        )
    relative_error = max(problem.noise / problem._reward_scale, MIN_LAM**0.5) / problem.N**0.5
    if relative_error < 0.8 * get_machine_epsilon():  # At a tenth of this, regret is 20 % too high.
        raise ImpossibleError(
            f"lazy at N = {format_value(problem.N)} and noise = {format_value(problem.noise)} "
            "estimates a mean reward more precisely than float32 can represent it. "
            'Use dtype = "float64".'
        )
