"""Cheung, Simchi-Levi and Zhu, "Learning to Optimize under Non-Stationarity"."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float, Int

from .._config.parameters import make_positional
from .._xla.rows import put_row, take_row
from ..linalg import get_machine_epsilon, matmul
from ..posterior import Gaussian
from ..protocols import param, when_rare
from .belief import Belief, Mean, Root


class State(NamedTuple):
    prior: tuple[Mean, Root]
    posterior: Gaussian
    rows: Float[Array, "rounds+1 d+1"]
    """A ring buffer of actions with their rewards. A row of zeros has no effect on the fit."""
    write_index: Int[Array, ""]
    """The row that has just left the window, which the next round overwrites."""
    removed_information: Float[Array, ""]
    """The information that was subtracted since the posterior was last fitted to `rows`."""


class Window(Belief):
    """The posterior given only the most recent rounds. Under `linucb` it is SW-UCB.

    Examples:
        >>> from repjax.beliefs import Window
        >>> from repjax.policies import LinUCB
        >>> LinUCB(belief=Window(200)).belief.rounds
        200
    """

    rounds: int = make_positional(
        param(doc="number of rounds in the window", low=1, high=10**7, static=True)
    )

    def start(self, mean: Mean, root: Root) -> State:
        rows = jnp.zeros((self.rounds + 1, mean.size + 1))
        return State((mean, root), Gaussian.init(mean, root), rows, jnp.int32(0), jnp.zeros(()))

    def step(self, state: State, action: Float[Array, " d"], reward: Array) -> State:
        rows = put_row(state.rows, jnp.append(action, reward), state.write_index)
        write_index = (state.write_index + 1) % len(rows)
        expired_row = take_row(rows, write_index)
        updated = state.posterior.update(action, reward, self.noise)
        posterior = updated.update(expired_row[:-1], expired_row[-1], self.noise, pulls=-1.0)
        removed_information = (
            state.removed_information + updated.information - posterior.information
        )
        next_state = State(state.prior, posterior, rows, write_index, removed_information)
        return self._refit_if_inaccurate(next_state)

    def read(self, state: State) -> tuple[Mean, Root]:
        return state.posterior.mean, state.posterior.root

    def _compute_information(self, state: State, prior_root: Root) -> Float[Array, ""]:
        return state.posterior.information

    def _refit_if_inaccurate(self, state: State) -> State:
        """Removing rounds amplifies earlier rounding errors by up to exp(removed_information)."""

        def refit_posterior(_: Any) -> tuple[Gaussian, Float[Array, ""]]:
            return _with_entry_count(self._fit_posterior(state), None), jnp.zeros(())

        max_removed_information = -0.4 * math.log(get_machine_epsilon())
        # The update buffer's entry count bypasses the branch, so that all seeds still share it.
        posterior, removed_information = when_rare(
            ~(state.removed_information < max_removed_information),
            refit_posterior,
            (_with_entry_count(state.posterior, None), state.removed_information),
        )
        posterior = _with_entry_count(posterior, state.posterior.journal.entry_count)
        return state._replace(posterior=posterior, removed_information=removed_information)

    def _fit_posterior(self, state: State) -> Gaussian:
        """With θ = mean + root·z, fit z by least squares to the rows and to its prior N(0, I)."""
        prior_mean, prior_root = state.prior
        k = prior_root.shape[1]
        rows = put_row(state.rows, 0 * state.rows[0], state.write_index)
        actions = rows[:, :-1]
        rewards = rows[:, -1]
        features = matmul(actions, prior_root)
        residuals = rewards - matmul(actions, prior_mean)
        scaled_rows = jnp.column_stack([features, residuals]) / self.noise
        upper = jnp.linalg.qr(jnp.vstack([scaled_rows, jnp.eye(k, k + 1)]), mode="r")
        root = solve_triangular(upper[:k, :k], prior_root.T, trans="T").T
        posterior = Gaussian.init(prior_mean + matmul(root, upper[:k, k]), root)
        information = 2 * jnp.log(jnp.abs(jnp.diagonal(upper)[:k])).sum()
        return posterior._replace(recent=information)


def _with_entry_count(posterior: Gaussian, entry_count: Any) -> Gaussian:
    return posterior._replace(journal=posterior.journal._replace(entry_count=entry_count))
