"""Baselines for tasks that arrive at random: one learner for all, or one for each true cluster."""

from dataclasses import replace

import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray

from ..errors import ImpossibleError
from ..protocols import Problem, param
from ..protocols.arrival import Copies
from ..protocols.wrapper import WrapperState


class Pooled(Copies):
    """One copy of `inner` serves all arriving tasks, as if they had one θ.

    Each copy's `problem.N` is the mean number of rounds that a copy plays, rounded up.

    Raises:
        ImpossibleError: From `bind`, if `inner` does not play tasks in sequence, or if `oracle` is
            set and the environment has no clusters.

    Examples:
        >>> import repjax
        >>> env = repjax.envs.Arrivals(repjax.envs.Arms(tau=10, N=50))
        >>> policy = repjax.policies.Pooled(repjax.policies.LinUCB()).bind(env.problem)
        >>> int(policy.inner.problem.N)
        500
    """

    oracle: bool = param(False, doc="whether to use one copy for each true cluster", static=True)

    def _get_component_problem(self, problem: Problem) -> Problem:
        if self.oracle and not problem.clusters:
            raise ImpossibleError(
                "oracle = true needs true clusters. Set clusters in subspace or arms."
            )
        rounds_per_copy = -(-problem._round_count // self._count_copies(problem))
        return replace(problem, N=rounds_per_copy)

    def init(self, key: PRNGKeyArray) -> WrapperState:
        copy_states, _ = super().init(key)
        clusters = jnp.zeros(self.problem.tau, "int32") if self.oracle else None
        return copy_states, clusters

    def _tell_clusters(self, state: WrapperState, clusters: Int[Array, " tau"]) -> WrapperState:
        copy_states, _ = state
        return (copy_states, clusters) if self.oracle else state

    def _count_copies(self, problem: Problem) -> int:
        return (self.oracle and problem.clusters) or 1

    def _get_copy_index(self, state: WrapperState, task_index: Int[Array, ""]) -> Int[Array, ""]:
        _, clusters = state
        return clusters[task_index] if self.oracle else jnp.int32(0)
