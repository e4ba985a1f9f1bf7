"""The base of the low-rank greedy policies, which refit between epochs."""

import abc
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from .._xla.eager import jit_if_eager
from ..decisions import best_arm, select_greedy_action
from ..errors import ImpossibleError
from ..linalg import matvec
from ..protocols import ParallelPolicy, Problem, when
from ..protocols.observation import as_shaped_observation

MAX_EPOCHS = 32
"""The maximum number of epochs that end before the task does."""


class State(NamedTuple):
    rounds: Float[Array, ""]
    grams: Float[Array, "tau d d"]
    """Each task's G = Σxxᵀ."""
    sums: Float[Array, "tau d"]
    """Each task's b = Σyx."""
    estimates: Float[Array, "tau d"]
    model: Any
    """The other result of the last fit, which `diagnostics` reports."""


class EpochGreedy(ParallelPolicy):
    """Its `setup` lists the rounds after which it refits, padded with zeros."""

    @abc.abstractmethod
    def _compute_epoch_ends(self, N: Any) -> Any:
        """Return the `MAX_EPOCHS` rounds that end an epoch. Values of N or more are ignored."""

    @abc.abstractmethod
    def _refit_model(self, state: State) -> State: ...

    def prepare(self, problem: Problem) -> Float[Array, " epochs"]:
        if problem.K is None:
            raise ImpossibleError(
                f"{type(self).__name__} explores only through the variation of the arms, so it "
                'needs finite arms. Use the environment "arms" with fresh = true, or on the unit '
                "ball use e2tc."
            )
        ends = self._compute_epoch_ends(problem.N)
        return ends * (ends < problem.N)

    def init(self, key: PRNGKeyArray) -> State:
        tau, d = self._action_shape
        zeros = jnp.zeros((tau, d))
        return State(
            rounds=jnp.zeros(()),
            grams=jnp.zeros((tau, d, d)),
            sums=zeros,
            estimates=zeros,
            model=None,
        )

    def act(
        self, state: State, observation: Float[Array, "tau K d"], key: PRNGKeyArray
    ) -> Float[Array, "tau d"]:
        return _choose_greedy_arms(key, self._as_arms(observation), state.estimates)

    def recommend(self, state: State, observation: Array) -> Float[Array, "tau d"]:
        return jax.vmap(select_greedy_action)(state.estimates, self._as_arms(observation))

    def step(self, state: State, observation: Array, action: Array, reward: Array) -> State:
        epoch_ends = self.setup

        def accumulate_round(statistics: tuple[Array, Array]) -> tuple[Array, Array]:
            grams, sums = statistics
            return grams + action[:, :, None] * action[:, None], sums + reward[:, None] * action

        # No fit would use the rounds of the last epoch.
        has_future_fit = state.rounds < epoch_ends.max()
        grams, sums = when(has_future_fit, accumulate_round, (state.grams, state.sums))
        state = state._replace(rounds=state.rounds + 1, grams=grams, sums=sums)
        return when(jnp.any(state.rounds == epoch_ends), self._refit_model, state)

    def _as_arms(self, observation: Array) -> Float[Array, "tau K d"]:
        tau, d = self._action_shape
        return as_shaped_observation(self, observation, (tau, self.problem.K or 0, d))


@jit_if_eager()
def _choose_greedy_arms(
    key: PRNGKeyArray, arms: Float[Array, "tau K d"], estimates: Float[Array, "tau d"]
) -> Float[Array, "tau d"]:
    scores = jax.vmap(matvec)(arms, estimates)
    return jax.vmap(best_arm)(jax.random.split(key, len(arms)), arms, scores)
