"""After Yang, Lei, Lee and Du, "Nearly Minimax Algorithms for Linear Bandits with Shared
Representation"."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._xla.gradient_guards import guard_line_gradient
from ..errors import ImpossibleError
from ..linalg import matmul, normalize_vector, top_eigenvectors
from ..protocols import ParallelPolicy, Problem, param, when
from ..protocols.pulls import round_up_product


class Setup(NamedTuple):
    axis_pulls: Any
    """The number of pulls of each standard axis."""
    column_pulls: Any
    """The number of pulls of each column of B̂."""


class State(NamedTuple):
    step_index: Int[Array, ""]
    """The d axes come first, then the r columns of B̂, and then the commitment."""
    mean_rewards: Float[Array, "tau d"]
    """For each task, those of the axes, and once there is a B̂, those of its columns."""
    basis: Float[Array, "d r"]
    signs: Float[Array, " r"]


class E2TC(ParallelPolicy):
    """Tasks in parallel explore the axes, then the estimated subspace, and then commit.

    Raises:
        ImpossibleError: From `bind`, on a finite set of arms.
    """

    c1: float = param(1.0, doc="each axis gets ⌈c1·√(rN/τ)⌉ pulls", low=1e-6, high=1e6)
    c2: float = param(1.0, doc="each column of B̂ gets ⌈c2·√N⌉ pulls", low=1e-6, high=1e6)

    def prepare(self, problem: Problem) -> Setup:
        if problem.K is not None:
            raise ImpossibleError(
                "E2TC pulls the axes, so it needs the unit ball. On arms, use mlingreedy or "
                "trace_norm."
            )
        return Setup(
            axis_pulls=1.0 * round_up_product(self.c1, root=problem.r * problem.N / problem.tau),
            column_pulls=1.0 * round_up_product(self.c2, root=problem.N),
        )

    def init(self, key: PRNGKeyArray) -> State:
        d = self.problem.d
        r = self.problem.r
        # The columns' signs change the regret of exploring them, so they are uniformly random.
        signs = jax.random.rademacher(key, (r,), float)
        return State(
            step_index=jnp.int32(0),
            mean_rewards=jnp.zeros(self._action_shape),
            basis=jnp.zeros((d, r)),
            signs=signs,
        )

    def act(self, state: State, observation: None, key: PRNGKeyArray) -> Float[Array, "tau d"]:
        d, r = state.basis.shape
        step_index = state.step_index

        def compute_greedy_actions(_: Array) -> Array:
            coordinates = guard_line_gradient(state.mean_rewards[:, :r], r)
            return jax.vmap(normalize_vector)(matmul(coordinates, state.basis.T))

        column = state.basis[:, jnp.clip(step_index - d, 0, r - 1)]
        arm = jnp.where(step_index < d, jnp.arange(d) == step_index, column)
        is_committed = step_index >= d + r
        return when(is_committed, compute_greedy_actions, jnp.broadcast_to(arm, self._action_shape))

    def hold(self, state: State, action: Float[Array, "tau d"]) -> Float[Array, ""]:
        d, r = state.basis.shape
        return jnp.select(
            [state.step_index < d, state.step_index < d + r],
            [self.setup.axis_pulls, self.setup.column_pulls],
            default=self.problem.N,
        )

    def step_held(self, state: State, action: Array, reward: Array, pulls: Any) -> State:
        d, r = state.basis.shape
        step_index = state.step_index
        is_measured = jnp.arange(d) == jnp.where(step_index < d, step_index, step_index - d)
        mean_rewards = jnp.where(is_measured, reward[:, None], state.mean_rewards)

        def fit_basis(_: Array) -> Array:
            return state.signs * top_eigenvectors(matmul(mean_rewards.T, mean_rewards), r)

        return state._replace(
            step_index=step_index + 1,
            mean_rewards=mean_rewards,
            basis=when(step_index == d - 1, fit_basis, state.basis),
        )

    def recommend(self, state: State, observation: None) -> Float[Array, "tau d"]:
        d, r = state.basis.shape
        # N may end the task before every column of B̂, or before any, has been measured.
        is_measured = jnp.arange(r) < state.step_index - d
        coordinates = guard_line_gradient(jnp.where(is_measured, state.mean_rewards[:, :r], 0), r)
        projections = matmul(coordinates, state.basis.T)
        return jax.vmap(normalize_vector)(
            jnp.where(is_measured[0], projections, state.mean_rewards)
        )

    def diagnostics(self, state: State) -> dict[str, Array]:
        d, r = state.basis.shape
        exploration_rounds = d * self.setup.axis_pulls + r * self.setup.column_pulls
        truncated_count = jnp.where(exploration_rounds > self.problem.N, len(state.mean_rewards), 0)
        return {"basis": state.basis, "truncated_tasks": truncated_count}
