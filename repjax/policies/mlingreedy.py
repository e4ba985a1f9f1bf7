"""After Yang, Hu, Lee and Du, "Impact of Representation Learning in Linear Bandits"."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from ..linalg.multitask import solve_factored_least_squares
from ..protocols import param
from .epochs import MAX_EPOCHS, EpochGreedy, State


class MLinGreedy(EpochGreedy):
    """Tasks in parallel play greedily, and fit Θ = BW of rank r between ⌈log₂log₂N⌉ epochs.

    Raises:
        ImpossibleError: From `bind`, on the unit ball.
    """

    pool: bool = param(
        False, doc="whether to fit all rounds, not only the last epoch's", static=True
    )

    def _compute_epoch_ends(self, N: Any) -> Any:
        xp = np if isinstance(N, float) else jnp
        m = np.arange(1.0, MAX_EPOCHS + 1)
        # The margin makes 10⁴ to the power ¾ round down to 1000, and not to 999.
        ends = xp.floor(N ** (1 - 2**-m) * (1 + 1e-12))
        return xp.where(2 ** xp.minimum(2**m, 64) < N, ends, 0)

    def init(self, key: PRNGKeyArray) -> State:
        return super().init(key)._replace(model=jnp.zeros((self.problem.d, self.problem.r)))

    def _refit_model(self, state: State) -> State:
        basis, estimates = solve_factored_least_squares(state.grams, state.sums, self.problem.r)
        state = state._replace(estimates=estimates, model=basis)
        return state if self.pool else state._replace(grams=0 * state.grams, sums=0 * state.sums)

    def diagnostics(self, state: State) -> dict[str, Array]:
        return {"basis": state.model}
