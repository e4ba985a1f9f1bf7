"""Foster, Kakade, Qian and Rakhlin, "The Statistical Complexity of Interactive Decision Making"."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from .._xla.gradient_guards import ARGMAX_DISCONTINUITY, guard_gradient
from ..decisions import inverse_gap_weights
from ..errors import ImpossibleError, InputError
from ..linalg import matvec
from ..protocols import Problem, param
from ..protocols.observation import as_arms
from .regression import Observation, RegressionPolicy, State


class E2D(RegressionPolicy):
    """Estimation to decisions on finite arms: ridge regression, then inverse gap weighting.

    Arm a has probability 1/(ν + γ·gap(a)), which solves the min-max step exactly over all vectors
    of means, with value (K − 1)/γ. That bounds the step for linear means too, but does not use
    their structure to explore.

    Raises:
        ImpossibleError: From `bind`, on the unit ball or in card sorting.
        InputError: If `prior` is combined with `lam`, `in_subspace` or `eps`. From `bind`, if
            `eps` is set without `in_subspace`.
    """

    gamma: float | None = param(
        None, doc="constant γ (default: √(Kt/d)/σ in round t)", low=0, high=1e15
    )

    def prepare(self, problem: Problem) -> None:
        super().prepare(problem)
        if problem.K is None:
            raise ImpossibleError('E2D needs finite arms. Use the environment "arms" or "dataset".')

    def _relies_on_reward_scale(self, problem: Problem) -> bool:
        return self.gamma is None or super()._relies_on_reward_scale(problem)

    def act(self, state: State, observation: Observation, key: PRNGKeyArray) -> Float[Array, " d"]:
        arms = as_arms(self, observation)
        if arms is None:
            raise InputError("E2D needs finite arms. Pass them [K, d] as the observation.")
        probabilities = self.probabilities(state, arms)
        arm = jax.random.choice(key, arms, p=probabilities)
        action = jnp.where(jnp.isnan(probabilities.sum()), jnp.nan, arm)
        return guard_gradient(action, probabilities, ARGMAX_DISCONTINUITY)

    def probabilities(self, state: State, arms: Float[Array, "K d"]) -> Float[Array, " K"]:
        """Compute the distribution of this round's action.

        Args:
            state: The current state.
            arms: The arms [K, d].

        Returns:
            Each arm's probability [K].
        """
        estimate, _ = self.posterior(state)
        dimension = self.problem.r if self.in_subspace else self.problem.d
        # Without noise the estimate still has an error, along the arms that have not been played.
        min_sigma = self.problem._reward_scale / jnp.sqrt(state.rounds + 1)
        sigma = jnp.maximum(self.problem.noise, min_sigma)
        default_gamma = jnp.sqrt(len(arms) * (state.rounds + 1) / dimension) / sigma
        gamma = default_gamma if self.gamma is None else self.gamma
        return inverse_gap_weights(matvec(jnp.asarray(arms, float), estimate), gamma)
