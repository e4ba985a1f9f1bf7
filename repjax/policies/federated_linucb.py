"""DisLinUCB, after Wang, Hu, Chen and Wang, "Distributed Bandit Learning".

The sums ΔVᵢ are never formed. One posterior learns from every round, so it is always what a
synchronisation would produce. A client's own posterior expires when the count of synchronisations
changes. So a round costs O(d²) to learn from, whatever τ is and whether or not it synchronises.
"""

from functools import partial
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._xla.gradient_guards import guard_gradient
from .._xla.rows import broadcast_rows, take_tree_row, update_tree_row
from ..decisions import select_greedy_action
from ..linalg import KahanSum, matmul
from ..posterior import Gaussian
from ..protocols import ArrivalPolicy, Problem, param
from ..protocols.arrival import Arrival
from ..protocols.observation import as_arms
from . import regression
from .linucb import LinUCB


class Posterior(NamedTuple):
    """The attributes of a `Gaussian` that LinUCB reads."""

    mean: Float[Array, " d"]
    root: Float[Array, "d d"]
    information: Float[Array, ""]

    @classmethod
    def from_gaussian(cls, gaussian: Gaussian) -> Self:
        return cls(gaussian.mean, gaussian.root, gaussian.information)


class Client(NamedTuple):
    """The posterior of (V + ΔVᵢ, b + Δbᵢ). Kahan sums replace the larger buffer of a `Gaussian`."""

    mean: Float[Array, " d"]
    root: KahanSum
    log_det_ratio: KahanSum
    """ln(det(V + ΔVᵢ)/det V)."""
    round_count: Int[Array, ""]
    sync_count: Int[Array, ""]
    """The number of synchronisations that V includes."""

    @classmethod
    def from_shared(cls, shared: Posterior, sync_count: Int[Array, ""]) -> Self:
        root = KahanSum(shared.root, jnp.zeros_like(shared.root))
        return cls(shared.mean, root, KahanSum.zeros(()), jnp.int32(0), sync_count)

    def add_round(self, x: Float[Array, " d"], y: Float[Array, ""], sigma: Array) -> Self:
        """Apply Potter's update."""
        projection = matmul(x, self.root.value) / sigma
        squared_width = jnp.sum(projection * projection)
        variance = 1 + squared_width
        direction = matmul(self.root.value, projection)
        residual = (y - jnp.sum(x * self.mean)) / sigma
        return self._replace(
            mean=self.mean + direction * (residual / variance),
            root=self.root.add(jnp.outer(direction / -(variance + jnp.sqrt(variance)), projection)),
            log_det_ratio=self.log_det_ratio.add(jnp.log1p(squared_width)),
            round_count=self.round_count + 1,
        )


class State(NamedTuple):
    pooled: regression.State
    """LinUCB's state after the rounds of all clients."""
    shared: Posterior
    """The posterior of (V, b), which is that of `pooled` at the last synchronisation."""
    clients: Client
    sync_count: Int[Array, ""]


class FederatedLinUCB(ArrivalPolicy):
    """Arriving tasks are clients that play LinUCB, and pool their data when one has enough.

    Each synchronisation adds 2τ to the diagnostic `message_count`.

    Examples:
        At `threshold` = 0, each of the τN rounds synchronises.

        >>> import repjax
        >>> env = repjax.envs.Arrivals(repjax.envs.Arms(d=3, tau=4, N=10, clusters=1))
        >>> policy = repjax.policies.FederatedLinUCB(threshold=0)
        >>> repjax.simulate(policy, env, seeds=2).message_count.values.tolist()
        [320.0, 320.0]
    """

    threshold: float | None = param(
        None,
        doc="a client synchronises all once nᵢ·ln(det(V + ΔVᵢ)/det V) exceeds it "
        "(default: N/(d·ln τN))",
        low=0,
        high=1e30,
    )
    lam: float = param(
        None, doc="λ, to start from V = λI instead of the isotropic prior", low=1e-8, high=1e24
    )
    beta: float | None = param(
        None, doc="constant β (default: the self-normalised bound)", low=0, high=1e9
    )
    delta: float = param(0.05, doc="probability that the bound ever fails", low=1e-30, high=1)

    def prepare(self, problem: Problem) -> LinUCB:
        return LinUCB(lam=self.lam, beta=self.beta, delta=self.delta).bind(problem)

    def _relies_on_reward_scale(self, problem: Problem) -> bool:
        return LinUCB(lam=self.lam)._relies_on_reward_scale(problem)

    def init(self, key: PRNGKeyArray) -> State:
        pooled = self._linucb.init(key)._replace(squared_widths=None)
        shared = Posterior.from_gaussian(pooled.belief)
        sync_count = jnp.int32(0)
        clients = broadcast_rows(Client.from_shared(shared, sync_count), self.problem.tau)
        return State(pooled, shared, clients, sync_count)

    def act(self, state: State, observation: Arrival, key: PRNGKeyArray) -> Float[Array, " d"]:
        task_index, arms = observation
        client = _get_client(state, task_index)
        information = state.shared.information + client.log_det_ratio.value
        posterior = Posterior(client.mean, client.root.value, information)
        action = self._linucb.act(state.pooled._replace(belief=posterior), as_arms(self, arms), key)
        return self._guard_gradient(action, state)

    def step(self, state: State, observation: Arrival, action: Array, reward: Array) -> State:
        task_index, arms = observation
        action = jnp.asarray(action, float)
        client = _get_client(state, task_index).add_round(action, reward, self._linucb.belief.noise)
        clients = update_tree_row(state.clients, task_index, lambda _: client)
        pooled = self._linucb.step(state.pooled, arms, action, reward)
        should_sync = client.round_count * client.log_det_ratio.value > self._compute_threshold()
        shared = _select_tree(should_sync, Posterior.from_gaussian(pooled.belief), state.shared)
        return State(pooled, shared, clients, state.sync_count + should_sync)

    def recommend(self, state: State, observation: Arrival) -> Float[Array, " d"]:
        """Choose the best action for the arriving client's estimate, with no bonus.

        Args:
            state: The current state.
            observation: The task's index, and its arms [K, d] or None on the unit ball.

        Returns:
            The action [d].
        """
        task_index, arms = observation
        action = select_greedy_action(_get_client(state, task_index).mean, as_arms(self, arms))
        return self._guard_gradient(action, state)

    def diagnostics(self, state: State) -> dict[str, Array]:
        message_count = 2 * (self.problem.tau or 1) * state.sync_count.astype(float)
        return {"message_count": self._guard_gradient(message_count, state)}

    def _compute_threshold(self) -> Float[Array, ""]:
        if self.threshold is not None:
            return jnp.asarray(self.threshold, float)
        problem = self.problem
        return problem.N / (problem.d * jnp.log(jnp.maximum(problem._round_count, 2)))

    def _guard_gradient(self, value: Array, state: State) -> Array:
        inputs = self, state.pooled.belief.mean
        return guard_gradient(value, inputs, "the synchronisations of FederatedLinUCB")

    @property
    def _linucb(self) -> LinUCB:
        return self.setup


def _get_client(state: State, task_index: Int[Array, ""]) -> Client:
    row = take_tree_row(state.clients, task_index)
    is_current = row.sync_count == state.sync_count
    return _select_tree(is_current, row, Client.from_shared(state.shared, state.sync_count))


def _select_tree[T](flag: Array, if_true: T, if_false: T) -> T:
    return jax.tree.map(partial(jnp.where, flag), if_true, if_false)
