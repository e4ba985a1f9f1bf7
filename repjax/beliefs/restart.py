"""Zhao, Zhang, Jiang and Zhou, "A Simple Approach for Non-stationary Linear Bandits"."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .._config.parameters import make_positional
from ..posterior import Gaussian
from ..protocols import param, when
from .belief import Belief, Mean, Root


class State(NamedTuple):
    prior: tuple[Mean, Root]
    posterior: Gaussian
    round_count: Int[Array, ""]


class Restart(Belief):
    """Resets to the task's prior at a fixed period. Under `linucb` it is RestartUCB.

    It does not restart after a task's last round, which would leave a prior nothing to learn from.
    """

    rounds: int = make_positional(param(doc="number of rounds between restarts", low=1))

    def start(self, mean: Mean, root: Root) -> State:
        return State((mean, root), Gaussian.init(mean, root), jnp.int32(0))

    def step(self, state: State, action: Float[Array, " d"], reward: Array) -> State:
        posterior = state.posterior.update(action, reward, self.noise)
        round_count = state.round_count + 1
        is_period_end = round_count % self.rounds == 0
        may_continue = self.problem.arrivals | (round_count.astype(float) != self.problem.N)
        should_restart = is_period_end & may_continue
        posterior = when(should_restart, lambda _: Gaussian.init(*state.prior), posterior)
        return State(state.prior, posterior, round_count)

    def read(self, state: State) -> tuple[Mean, Root]:
        return state.posterior.mean, state.posterior.root

    def _compute_information(self, state: State, prior_root: Root) -> Float[Array, ""]:
        return state.posterior.information
