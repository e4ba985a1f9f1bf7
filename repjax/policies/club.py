"""Gentile, Li and Zappella, "Online Clustering of Bandits"."""

import math
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from .._xla.branching import any_over_seeds
from .._xla.eager import jit_if_eager
from .._xla.gradient_guards import guard_gradient
from .._xla.loops import bounded_while_loop
from .._xla.rows import broadcast_rows, take_tree_row, update_tree_row
from ..decisions import best_arm, farthest_in_ellipsoid, select_greedy_action
from ..linalg import KahanSum, matmul, normalize_vector
from ..linalg.graph import Graph
from ..linalg.roots import compute_inverse_root
from ..posterior import compute_width
from ..protocols import ArrivalPolicy, param
from ..protocols.arrival import Arrival
from ..protocols.observation import as_arms


class State(NamedTuple):
    task_sums: KahanSum
    """Each task's M − I, with b as a last column."""
    estimates: Float[Array, "d tau"]
    """Each task's w = M⁻¹b."""
    round_counts: Float[Array, " tau"]
    """Each task's T."""
    graph: Graph
    cluster_labels: Int[Array, " tau"]
    """The first task of each task's connected component."""
    cluster_sums: KahanSum
    """At each label, the sum of `task_sums` over that component."""


class ReclusterCarry(NamedTuple):
    is_unassigned: Bool[Array, " tau"]
    cluster_labels: Int[Array, " tau"]
    cluster_sums: KahanSum


class CLUB(ArrivalPolicy):
    """Arriving tasks share their data within the connected components of a shrinking graph.

    It works in units in which the arms' norm and `norm_max` are 1.
    """

    alpha: float = param(0.1, doc="α, the scale of the exploration bonus", low=0, high=1e6)
    alpha2: float = param(
        0.7, doc="α₂, the scale of the distance at which an edge is cut", low=0, high=1e6
    )
    graph: Literal["complete", "sparse"] = param(
        "complete",
        doc="initial graph: complete, or sparse (connected, with edge probability 3 ln τ/τ)",
        static=True,
    )

    def init(self, key: PRNGKeyArray) -> State:
        tau = self.problem.tau or 1
        d = self.problem.d
        edge_probability = 3 * math.log(tau) / tau if self.graph == "sparse" else 1
        graph = Graph.sample_connected(key, tau, edge_probability)
        zero_sums = broadcast_rows(KahanSum.zeros((d, d + 1)), tau)
        return State(
            task_sums=zero_sums,
            estimates=jnp.zeros((d, tau)),
            round_counts=jnp.zeros(tau),
            graph=graph,
            cluster_labels=jnp.zeros(tau, "int32"),
            cluster_sums=zero_sums,
        )

    def act(self, state: State, observation: Arrival, key: PRNGKeyArray) -> Float[Array, " d"]:
        task_index, arms = observation
        arms = as_arms(self, arms)
        estimate, root = _solve_cluster(state, task_index)
        root = root * (self.alpha * jnp.sqrt(jnp.log(state.round_counts.sum() + 2)))
        if arms is not None:
            action = best_arm(key, arms, matmul(arms, estimate) + compute_width(root, arms))
        else:
            action = normalize_vector(farthest_in_ellipsoid(estimate, root))
        return guard_gradient(action, (self, state.estimates), "the cuts of CLUB")

    def step(self, state: State, observation: Arrival, action: Array, reward: Array) -> State:
        task_index, _ = observation
        labels = state.cluster_labels
        x = action / self.problem.arm_norm
        term = jnp.outer(x, jnp.append(x, reward / self.problem._reward_scale))
        sums = take_tree_row(state.task_sums, task_index).add(term)
        task_sums = update_tree_row(state.task_sums, task_index, lambda _: sums)
        estimate, _ = _solve_ridge(sums)
        cluster_sums = update_tree_row(
            state.cluster_sums, labels[task_index], lambda sums: sums.add(term)
        )
        estimates = state.estimates.at[:, task_index].set(estimate)
        round_counts = update_tree_row(state.round_counts, task_index, lambda count: count + 1)

        radii = jnp.sqrt((1 + jnp.log1p(round_counts)) / (1 + round_counts))
        distances = jnp.linalg.norm(estimates - estimate[:, None], axis=0)
        is_distant = distances > self.alpha2 * (radii + radii[task_index])
        is_cut = is_distant & state.graph.get_neighbours(task_index)
        graph = state.graph.remove_edges(task_index, is_cut)
        has_split = jnp.any(is_cut & ~graph.find_component(task_index, is_cut))
        next_state = State(task_sums, estimates, round_counts, graph, labels, cluster_sums)
        return _assign_clusters(next_state, has_split & (labels == labels[task_index]))

    def recommend(self, state: State, observation: Arrival) -> Float[Array, " d"]:
        task_index, arms = observation
        estimate, _ = _solve_cluster(state, task_index)
        action = select_greedy_action(estimate, as_arms(self, arms))
        return guard_gradient(action, (self, state.estimates), "the cuts of CLUB")

    def diagnostics(self, state: State) -> dict[str, Array]:
        return {"clusters": state.cluster_labels}


def _solve_cluster(state: State, task_index: Int[Array, ""]) -> tuple[Array, Array]:
    return _solve_ridge(take_tree_row(state.cluster_sums, state.cluster_labels[task_index]))


def _solve_ridge(sums: KahanSum) -> tuple[Float[Array, " d"], Float[Array, "d d"]]:
    """Return w = M⁻¹b, and a square root of M⁻¹."""
    root = compute_inverse_root(sums.value[:, :-1])
    return matmul(root, matmul(sums.value[:, -1], root)), root


@jit_if_eager()
def _assign_clusters(state: State, is_unassigned: Bool[Array, " tau"]) -> State:
    """Partition the tasks of a component that has split into their new components."""

    def has_unassigned_tasks(carry: ReclusterCarry) -> Any:
        return any_over_seeds(carry.is_unassigned.any())

    def assign_next_cluster(carry: ReclusterCarry) -> ReclusterCarry:
        label = jnp.argmax(carry.is_unassigned).astype("int32")
        is_member = carry.is_unassigned & state.graph.find_component(label, carry.is_unassigned)
        task_sums = state.task_sums.value
        member_sum = matmul(is_member.astype(float), task_sums.reshape(len(task_sums), -1))
        member_sum = member_sum.reshape(task_sums.shape[1:])

        def replace_sum(previous: KahanSum) -> KahanSum:
            # A seed with no unassigned task keeps its previous sum.
            value = jnp.where(is_member[label], member_sum, previous.value)
            return KahanSum(value, ~is_member[label] * previous.compensation)

        return ReclusterCarry(
            is_unassigned=carry.is_unassigned & ~is_member,
            cluster_labels=jnp.where(is_member, label, carry.cluster_labels),
            cluster_sums=update_tree_row(carry.cluster_sums, label, replace_sum),
        )

    carry = ReclusterCarry(is_unassigned, state.cluster_labels, state.cluster_sums)
    carry = bounded_while_loop(has_unassigned_tasks, assign_next_cluster, carry, is_unassigned.size)
    return state._replace(cluster_labels=carry.cluster_labels, cluster_sums=carry.cluster_sums)
