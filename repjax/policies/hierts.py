"""After Hong, Kveton, Zaheer and Ghavamzadeh, "Hierarchical Bayesian Bandits".

Write a task's θ as μ + s·z, where z ~ N(0, I). If μ were 0, its rounds would leave z ~ N(m, C), and
given μ they leave θ ~ N(Cμ + s·m, s²C). So a reward is one more linear observation of μ, and the
paper's sums over all tasks, which cancel at large N, are never formed.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from .._xla.rows import broadcast_rows, take_tree_row, update_tree_row
from ..decisions import best_arm, select_greedy_action
from ..linalg import matmul, normalize_vector
from ..posterior import Gaussian
from ..priors import Hierarchical
from ..protocols import ArrivalPolicy, Problem, param
from ..protocols.arrival import Arrival
from ..protocols.component import is_noise_floored
from ..protocols.observation import as_arms


class State(NamedTuple):
    mu: Gaussian
    tasks: Gaussian
    """Each task's N(m, C)."""


class HierTS(ArrivalPolicy):
    """Thompson sampling for arriving tasks θ ~ N(μ, task_scale²I), with μ ~ N(0, mean_scale²I).

    By default the scales are those of the prior `hierarchical`.

    Raises:
        InputError: From `bind`, if both scales are 0.
    """

    mean_scale: float | None = param(None, doc="standard deviation of μ", low=0, high=1e6)
    task_scale: float | None = param(None, doc="standard deviation of θ around μ", low=0, high=1e6)

    def prepare(self, problem: Problem) -> Hierarchical:
        return Hierarchical(self.mean_scale, self.task_scale).bind(problem)

    def _relies_on_reward_scale(self, problem: Problem) -> bool:
        return is_noise_floored(problem)

    def init(self, key: PRNGKeyArray) -> State:
        mean_scale, _ = self._hierarchical_prior.setup
        zeros = jnp.zeros(self.problem.d)
        identity = jnp.eye(self.problem.d)
        tasks = broadcast_rows(Gaussian.init(zeros, identity), self.problem.tau)
        return State(mu=Gaussian.init(zeros, mean_scale * identity), tasks=tasks)

    def act(self, state: State, observation: Arrival, key: PRNGKeyArray) -> Float[Array, " d"]:
        task_index, arms = observation
        arms = as_arms(self, arms)
        _, task_scale = self._hierarchical_prior.setup
        keys = jax.random.split(key, 3)
        z = take_tree_row(state.tasks, task_index)
        mu = state.mu.sample(keys[0])
        theta = _multiply_by_covariance(z, mu) + task_scale * z.sample(keys[1])
        if arms is None:
            return normalize_vector(theta)
        return best_arm(keys[2], arms, matmul(arms, theta))

    def step(self, state: State, observation: Arrival, action: Array, reward: Array) -> State:
        task_index, _ = observation
        _, task_scale = self._hierarchical_prior.setup
        sigma = self._hierarchical_prior.noise
        z = take_tree_row(state.tasks, task_index)
        residual = reward - task_scale * jnp.sum(action * z.mean)
        residual_std = jnp.hypot(sigma, task_scale * z.width(action))
        mu = state.mu.update(_multiply_by_covariance(z, action), residual, residual_std)
        tasks = update_tree_row(
            state.tasks, task_index, lambda z: z.update(task_scale * action, reward, sigma)
        )
        return State(mu, tasks)

    def recommend(self, state: State, observation: Arrival) -> Float[Array, " d"]:
        task_index, arms = observation
        _, task_scale = self._hierarchical_prior.setup
        z = take_tree_row(state.tasks, task_index)
        mean = _multiply_by_covariance(z, state.mu.mean) + task_scale * z.mean
        return select_greedy_action(mean, as_arms(self, arms))

    @property
    def _hierarchical_prior(self) -> Hierarchical:
        return self.setup


def _multiply_by_covariance(z: Gaussian, x: Float[Array, " d"]) -> Float[Array, " d"]:
    return matmul(z.root, matmul(x, z.root))
