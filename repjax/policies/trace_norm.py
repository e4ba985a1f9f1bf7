"""After Cella, Lounici, Pacreau and Pontil, "Multi-task Representation Learning with Stochastic
Linear Bandits"."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from ..linalg.multitask import solve_trace_norm_least_squares
from ..protocols import param
from .epochs import MAX_EPOCHS, EpochGreedy, State


class TraceNorm(EpochGreedy):
    """Tasks in parallel play greedily, and fit Θ under a trace-norm penalty. It does not use r.

    Raises:
        ImpossibleError: From `bind`, on the unit ball.
    """

    scale: float = param(1.0, doc="the penalty is scale·σ(√d + √τ)√(n/d)·‖x‖", low=0, high=1e6)

    def _compute_epoch_ends(self, N: Any) -> Any:
        return 2.0 ** np.arange(MAX_EPOCHS)

    def init(self, key: PRNGKeyArray) -> State:
        return super().init(key)._replace(model=jnp.zeros(()))

    def _refit_model(self, state: State) -> State:
        tau, d = state.sums.shape
        penalty = self.scale * self.problem.noise * (d**0.5 + tau**0.5) * jnp.sqrt(state.rounds / d)
        penalty = penalty * self.problem.arm_norm
        estimates, rank = solve_trace_norm_least_squares(
            state.grams, state.sums, penalty, state.estimates
        )
        return state._replace(estimates=estimates, model=rank)

    def diagnostics(self, state: State) -> dict[str, Array]:
        return {"estimated_rank": state.model}
