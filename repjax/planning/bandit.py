"""An MDP of one step, as an environment for the bandit policies."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._config.parameters import contains_tracer, param
from ..errors import InputError
from ..protocols import Environment, Info, Problem
from ..protocols.linear import MAX_D, MAX_N
from .episodes import compute_interval_starts, select_outcome
from .mdp import PreparedMDP, TabularMDP, check_mdp


class ContextualBandit(Environment):
    """A one-step MDP: each round samples s from `start`, and action a has mean reward R[s, a].

    The arms in state s are the axes s·A to s·A + A − 1 of d = S·A dimensions, so θ is R,
    flattened. With one state the arms are fixed, which is a multi-armed bandit.

    Raises:
        InputError: If `mdp` is not a `TabularMDP`, has a horizon above 1, has a reward of −inf or
            has too many state-action pairs, or if a parameter is out of range.

    Examples:
        >>> from repjax.planning import ContextualBandit, TabularMDP
        >>> mdp = TabularMDP(P=[[[1.0], [1.0]]], R=[[0.0, 1.0]])
        >>> ContextualBandit(mdp, N=500).problem.K
        2
    """

    mdp: TabularMDP = eqx.field(metadata={"doc": "an MDP with horizon 1, or without a horizon"})
    N: float = param(1000, doc="number of rounds", low=1, high=MAX_N, whole=True)
    noise: float = param(1.0, doc="standard deviation of a reward", low=0, high=1e6)

    def __check_init__(self) -> None:
        check_mdp(self.mdp)
        if self.mdp.horizon not in (None, 1):
            raise InputError(
                f"mdp has {self.mdp.horizon} steps, and a contextual bandit has 1. "
                "Give it the P and R of one step."
            )
        if not contains_tracer(self.mdp.R) and np.isinf(self.mdp.R).any():
            raise InputError("mdp has R = -inf, but a bandit cannot forbid an arm. Make R finite.")
        if self.mdp.R.size > MAX_D:
            raise InputError(
                f"mdp has {self.mdp.R.size} pairs of state and action. Use {MAX_D} or fewer."
            )

    @property
    def problem(self) -> Problem:
        R = self.mdp.R
        S, A = R.shape[-2:]
        # Policies divide by the norm, so it has the other environments' lower bound, even if R = 0.
        norm: Any
        if contains_tracer(R):
            norm = jnp.maximum(jnp.linalg.norm(R.ravel()), 1e-6)
        else:
            norm = max(float(np.linalg.norm(np.asarray(R, float))), 1e-6)
        return Problem(S * A, S * A, self.N, self.noise, norm, norm, K=A, fresh=S > 1)

    @property
    def total_tasks(self) -> int:
        return 1

    def init(self, key: PRNGKeyArray) -> Int[Array, ""]:
        model = PreparedMDP.from_mdp(self.mdp)
        return jnp.where(model.is_valid, self._sample_state(key), -1)

    def observe(self, state: Int[Array, ""]) -> Float[Array, "A d"]:
        S, A = self.mdp.R.shape[-2:]
        return jax.nn.one_hot(state * A + jnp.arange(A, dtype="int32"), S * A, dtype=float)

    def step(
        self, state: Int[Array, ""], action: Float[Array, " d"], key: PRNGKeyArray
    ) -> tuple[Int[Array, ""], Float[Array, ""], Info]:
        noise_key, state_key = jax.random.split(key)
        R = jnp.asarray(self.mdp.R, float).reshape(self.mdp.R.shape[-2:])
        is_played = jnp.all(self.observe(state) == action, axis=1) & (state >= 0)
        mean_reward = jnp.where(is_played.any(), R[state, jnp.argmax(is_played)], jnp.nan)
        reward = mean_reward + self.noise * jax.random.normal(noise_key)
        return self._sample_state(state_key), reward, Info(R[state].max() - mean_reward, R.ravel())

    def _sample_state(self, key: PRNGKeyArray) -> Int[Array, ""]:
        interval_starts = compute_interval_starts(jnp.asarray(self.mdp.start, float))
        return select_outcome(interval_starts, jax.random.uniform(key))
