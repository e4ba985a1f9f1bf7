"""Duong, Wang and Zhang, "Beyond Task Diversity: Provable Representation Transfer for Sequential
Multi-Task Linear Bandits"."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from .._xla.gradient_guards import guard_gradient
from ..linalg import haar
from ..protocols import Phase, PhasedPolicy, Problem, Pulls, Task, exploration, param
from ..protocols.phase import store_estimate
from .exploration_fields import (
    define_explore_full_field,
    define_explore_scale_field,
    define_explore_subspace_field,
)


class Setup(NamedTuple):
    full: Float[Array, " d"]
    """RE's number of pulls of each arm."""
    subspace: Float[Array, " r"]
    """RT's number of pulls of each arm."""
    radius: Any


class Note(NamedTuple):
    estimate: Float[Array, " d"]
    is_exploring: Bool[Array, ""]
    expert_index: Int[Array, ""]


class Memory(NamedTuple):
    candidates: Float[Array, "r d experts"]
    """With the experts last, a fit vectorises over them."""
    estimate: Float[Array, " d"]
    """The last task's θ̂."""
    was_exploring: Bool[Array, ""]
    """Whether the last task was played with RE."""
    must_explore: Bool[Array, ""]


class Model(NamedTuple):
    miss_counts: Float[Array, " experts"]
    cumulative_weights: Float[Array, " experts"]
    leader_index: Int[Array, ""]
    """The first of the candidates with the fewest misses."""


class BOSS(PhasedPolicy):
    """Exponential weights over random candidate subspaces; it needs no diverse tasks.

    It plays the first task, and each later one with probability `p`, with RE, and then lowers the
    weight of each candidate that is farther than `radius` from θ̂. Otherwise it plays RT in a
    candidate drawn by weight.

    A seed keeps experts·d·r floats, which is 250 kB at d = 20 and r = 3. The best `p` depends on τ,
    unknown to the policy. The default `radius` is RE's root mean square error. At the default
    `learning_rate`, only the candidates with the fewest misses are drawn; in the authors' code a
    miss costs a log-weight of order N/`p`, with the same effect.

    Their code also explores the first task. It differs in that it explores along random actions and
    not the axes, estimates by ridge regression, sets `p` and the lengths from τ, and can put the
    true B among the candidates. Its radius has no σ, and comes from a shorter N₁ than the one that
    their comparisons play.
    """

    experts: int = param(1024, doc="number of candidate subspaces", low=1, high=10**7, static=True)
    p: float = param(0.1, doc="probability that a task is played with RE", low=0, high=1)
    radius: float | None = param(
        None, doc="distance from θ̂ that counts as a miss (default: σd/√N₁)", low=0
    )
    learning_rate: float = param(1e6, doc="decrease in log-weight for each miss", low=0, high=1e6)
    explore_full: float | None = define_explore_full_field()
    explore_subspace: float | None = define_explore_subspace_field()
    explore_scale: float = define_explore_scale_field()
    explore_first: bool = param(True, doc="whether the first task always uses RE", static=True)

    def prepare(self, problem: Problem) -> Setup:
        full = exploration(problem, problem.d, self.explore_full, self.explore_scale)
        subspace = exploration(problem, problem.r, self.explore_subspace, self.explore_scale)
        rms_error = problem.noise * problem.d / full.sum() ** 0.5 / problem.arm_norm
        return Setup(full, subspace, radius=rms_error if self.radius is None else self.radius)

    def new_note(self, memory: Memory, model: Model, key: PRNGKeyArray) -> Note:
        exploration_draw, expert_draw = jax.random.uniform(key, (2,))
        weights = model.cumulative_weights
        expert_index = jnp.searchsorted(weights, (1 - expert_draw) * weights[-1])
        return Note(
            estimate=jnp.zeros(self.problem.d),
            is_exploring=(exploration_draw < self.p) | memory.must_explore,
            expert_index=expert_index,
        )

    def phases(self) -> list[Phase]:
        def plan_exploration(task: Task) -> Pulls:
            return Pulls(self.setup.full)

        def plan_transfer(task: Task) -> Pulls:
            candidate = task.memory.candidates[..., task.note.expert_index]
            return Pulls(self.setup.subspace, candidate, orthonormal=True)

        return [
            Phase(plan_exploration, store_estimate, applies=lambda task: task.note.is_exploring),
            Phase(plan_transfer, store_estimate, applies=lambda task: ~task.note.is_exploring),
        ]

    def estimate(self, task: Task) -> Float[Array, " d"]:
        return guard_gradient(task.note.estimate, (self, task.note), "the draws of BOSS")

    def new_memory(self, key: PRNGKeyArray) -> Memory:
        d = self.problem.d
        r = self.problem.r
        keys = jax.random.split(key, self.experts)
        candidates = jax.lax.map(lambda key: haar(key, d, r), keys, batch_size=16)
        return Memory(
            candidates=candidates.T,
            estimate=jnp.zeros(d),
            was_exploring=jnp.array(False),
            must_explore=jnp.array(self.explore_first),
        )

    def remember(self, memory: Memory, note: Note) -> Memory:
        return memory._replace(
            estimate=note.estimate, was_exploring=note.is_exploring, must_explore=jnp.array(False)
        )

    def new_model(self) -> Model:
        return Model(
            miss_counts=jnp.zeros(self.experts),
            cumulative_weights=jnp.arange(1.0, self.experts + 1),
            leader_index=jnp.int32(0),
        )

    def stale(self, memory: Memory) -> Bool[Array, ""]:
        return memory.was_exploring

    def fit(self, memory: Memory, model: Model) -> Model:
        projections = jnp.sum(memory.candidates * memory.estimate[:, None], axis=1)
        # Fused into one kernel, the two sums take nine times as long on a CPU.
        squared_projections = jnp.sum(jax.lax.optimization_barrier(projections) ** 2, axis=0)
        squared_distances = jnp.sum(memory.estimate**2) - squared_projections
        is_miss = squared_distances > self.setup.radius**2
        miss_counts = model.miss_counts + is_miss.astype(float)
        weights = jnp.exp(-self.learning_rate * (miss_counts - miss_counts.min()))
        indices = jnp.arange(self.experts, dtype="int32")
        leader_index = jnp.where(miss_counts == miss_counts.min(), indices, self.experts - 1).min()
        return Model(miss_counts, jnp.cumsum(weights), leader_index)

    def describe(self, memory: Memory, model: Model) -> dict[str, Array]:
        return {"basis": memory.candidates[..., model.leader_index].T}
