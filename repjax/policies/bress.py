"""The successor of BOSS, by its authors. In place of the candidates it has the algorithm of Warmuth
and Kuzmin, "Randomized Online PCA Algorithms with Regret Bounds that are Logarithmic in the
Dimension"."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from .._xla.gradient_guards import guard_gradient
from ..linalg import normalize_signs, normalize_vector
from ..linalg.secular import add_outer_product
from ..linalg.spectrum import Spectrum
from ..protocols import Phase, PhasedPolicy, Problem, Pulls, Task, exploration, param
from ..protocols.phase import store_estimate
from .exploration_fields import (
    define_explore_full_field,
    define_explore_scale_field,
    define_explore_subspace_field,
)

_MIN_LOG_WEIGHT = -80.0
"""Near e⁻⁸⁷, float32 underflows."""
_INITIAL_LOG_WEIGHT_RANGE = 0.01
"""With equal initial weights, the eigenvectors would depend on rounding error."""


class Setup(NamedTuple):
    full: Float[Array, " d"]
    """RE's number of pulls of each arm."""
    subspace: Float[Array, " r"]
    """RT's number of pulls of each arm."""


class Note(NamedTuple):
    estimate: Float[Array, " d"]
    is_exploring: Bool[Array, ""]
    directions: Float[Array, "r d"]


class Memory(NamedTuple):
    estimate: Float[Array, " d"]
    """The last task's θ̂."""
    was_exploring: Bool[Array, ""]
    """Whether the last task was played with RE."""
    is_first_task: Bool[Array, ""]


class Model(NamedTuple):
    """W, whose weight lies on the directions to exclude."""

    log_weights: Float[Array, " d"]
    """The logarithms of its eigenvalues, in ascending order."""
    eigenvectors: Float[Array, "d d"]


class BRESS(PhasedPolicy):
    """Randomised online PCA on the tasks that explore; it needs no diverse tasks.

    After a task of RE, the direction of θ̂ loses a log-weight of `learning_rate`. The other tasks
    play RT on r eigenvectors, drawn so that those of low weight are kept. The authors' rate needs
    τ. The default had the lowest regret among rates from 0.4 to 32, over τ from 40 to 4000 and N
    from 10⁴ to 10⁸.
    """

    p: float = param(0.1, doc="probability that a task is played with RE", low=0, high=1)
    learning_rate: float = param(
        16.0, doc="decrease in log-weight along a task's θ̂", low=0, high=1e3
    )
    explore_full: float | None = define_explore_full_field()
    explore_subspace: float | None = define_explore_subspace_field()
    explore_scale: float = define_explore_scale_field()

    def prepare(self, problem: Problem) -> Setup:
        return Setup(
            full=exploration(problem, problem.d, self.explore_full, self.explore_scale),
            subspace=exploration(problem, problem.r, self.explore_subspace, self.explore_scale),
        )

    def new_note(self, memory: Memory, model: Model, key: PRNGKeyArray) -> Note:
        d = self.problem.d
        r = self.problem.r
        exploration_draw, offset = jax.random.uniform(key, (2,))
        inclusion_probabilities = 1 - (d - r) * jnp.exp(model.log_weights)
        indices = sample_systematically(inclusion_probabilities, r, offset)
        return Note(
            estimate=jnp.zeros(d),
            is_exploring=(exploration_draw < self.p) | memory.is_first_task,
            directions=model.eigenvectors.T[indices],
        )

    def phases(self) -> list[Phase]:
        def plan_exploration(task: Task) -> Pulls:
            return Pulls(self.setup.full)

        def plan_transfer(task: Task) -> Pulls:
            return Pulls(self.setup.subspace, task.note.directions, orthonormal=True)

        return [
            Phase(plan_exploration, store_estimate, applies=lambda task: task.note.is_exploring),
            Phase(plan_transfer, store_estimate, applies=lambda task: ~task.note.is_exploring),
        ]

    def estimate(self, task: Task) -> Float[Array, " d"]:
        return guard_gradient(task.note.estimate, (self, task.note), "the draws of BRESS")

    def new_memory(self, key: PRNGKeyArray) -> Memory:
        estimate = jnp.zeros(self.problem.d)
        return Memory(estimate, was_exploring=jnp.array(False), is_first_task=jnp.array(True))

    def remember(self, memory: Memory, note: Note) -> Memory:
        return Memory(note.estimate, note.is_exploring, is_first_task=jnp.array(False))

    def new_model(self) -> Model:
        d = self.problem.d
        log_weights = jnp.linspace(0, _INITIAL_LOG_WEIGHT_RANGE, d)
        return Model(cap_log_weights(log_weights, self._excluded_count), jnp.eye(d))

    def stale(self, memory: Memory) -> Bool[Array, ""]:
        return memory.was_exploring

    def fit(self, memory: Memory, model: Model) -> Model:
        # Subtracting an outer product from log W adds it to −log W.
        loss_root = jnp.sqrt(self.learning_rate) * normalize_vector(memory.estimate)
        losses, eigenvectors = add_outer_product(
            Spectrum(-model.log_weights, model.eigenvectors), loss_root
        )
        log_weights = cap_log_weights(-losses, self._excluded_count)
        return Model(jnp.maximum(log_weights, _MIN_LOG_WEIGHT), normalize_signs(eigenvectors))

    def describe(self, memory: Memory, model: Model) -> dict[str, Array]:
        is_initial = jnp.all(model.eigenvectors == jnp.eye(self.problem.d))
        return {"basis": jnp.where(is_initial, 0, model.eigenvectors[:, : self.problem.r])}

    @property
    def _excluded_count(self) -> int:
        return max(self.problem.d - self.problem.r, 1)


def cap_log_weights(log_weights: Float[Array, " d"], m: int) -> Float[Array, " d"]:
    """Scale ascending log-weights so that the weights sum to 1 when each is capped at 1/m."""
    # With the j largest at the cap, the others sum to 1 − j/m. The correct j has the largest scale.
    is_uncapped = np.tri(len(log_weights), dtype=bool)[::-1][:m]
    largest_uncapped = log_weights[::-1][:m]
    relative_weights = jnp.where(is_uncapped, jnp.exp(log_weights - largest_uncapped[:, None]), 0)
    log_uncapped_sums = largest_uncapped + jnp.log(jnp.sum(relative_weights, axis=1))
    log_scale = jnp.max(jnp.log1p(-jnp.arange(m, dtype=float) / m) - log_uncapped_sums)
    return jnp.minimum(log_weights + log_scale, -jnp.log(float(m)))


def sample_systematically(
    probabilities: Float[Array, " d"], r: int, offset: Float[Array, ""]
) -> Int[Array, " r"]:
    """Draw r distinct indices, with inclusion `probabilities` that sum to r.

    `offset` must be uniform on [0, 1).
    """
    draw_indices = jnp.arange(r, dtype="int32")
    is_before_draw = jnp.cumsum(probabilities) <= (offset + draw_indices)[:, None]
    indices = jnp.sum(is_before_draw, axis=1, dtype="int32")
    # Rounding error must not produce a duplicate or out-of-range index.
    return jnp.minimum(lax.cummax(indices - draw_indices), probabilities.size - r) + draw_indices
