"""After Fiez, Jain, Jamieson and Ratliff, "Sequential Experimental Design for Transductive Linear
Bandits". It uses only public names, and so can serve as a template."""

from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from ..decisions import optimal_design
from ..errors import ImpossibleError
from ..linalg import compute_whitener
from ..protocols import Phase, PhasedPolicy, Problem, Pulls, Task, param, when_rare

MAX_ARMS = 1000
"""A design compares every pair of arms."""


class Design(NamedTuple):
    weights: Float[Array, " K"]
    rho: Float[Array, ""]
    """The largest variance of a difference between active arms, which is 0 if none differ."""


class Memory(NamedTuple):
    features: Float[Array, "K k"]
    """The arms, or their coordinates in the true basis."""
    differences: Float[Array, "pairs k"]
    """Between each pair of them. As part of the state, they limit the seeds that run at once."""
    first_design: Design


class Note(NamedTuple):
    level: Float[Array, ""]
    """ℓ, the number of the next phase."""
    is_active: Bool[Array, " K"]
    design: Design
    means: Float[Array, " K"]


class RAGE(PhasedPolicy):
    """Measures the differences between the remaining arms, and stops when one arm remains.

    Raises:
        ImpossibleError: From `bind`, unless there are at most 1000 fixed arms.
    """

    repeating: ClassVar[bool] = True
    stops: ClassVar[bool] = True

    delta: float = param(0.05, doc="probability of recommending a wrong arm", low=1e-30, high=1)
    in_subspace: bool = param(
        False, doc="whether it receives the true basis, and works inside it", static=True
    )

    def prepare(self, problem: Problem) -> None:
        if problem.K is None:
            raise ImpossibleError('RAGE needs fixed arms. Use the environment "arms" or "dataset".')
        if problem.K > MAX_ARMS:
            raise ImpossibleError(
                f"K = {problem.K} has too many pairs of arms for RAGE. Use K <= {MAX_ARMS}."
            )

    @property
    def told(self) -> bool:  # type: ignore[override]
        """Whether it receives the true basis, which `in_subspace` decides."""
        return self.in_subspace

    @property
    def tile(self) -> int:
        """The number of tasks to play at once, which is 1."""
        return 1

    def new_memory(self, key: PRNGKeyArray) -> Memory:
        if self.in_subspace:  # A loop that omits `tell` gets NaN.
            return self._create_memory(jnp.full((len(self._arms), self.problem.r), jnp.nan, float))
        return self._create_memory(self._arms)

    def remember_basis(self, memory: Memory, basis: Array, key: PRNGKeyArray) -> Memory:
        return self._create_memory(self._arms @ basis)

    def new_note(self, memory: Memory, model: Any, key: PRNGKeyArray) -> Note:
        K = len(self._arms)
        return Note(jnp.ones(()), jnp.ones(K, bool), memory.first_design, means=jnp.zeros(K))

    def phases(self) -> list[Phase]:
        return [
            Phase(self._plan_pulls, self._eliminate_arms, lambda task: task.note.design.rho != 0)
        ]

    def choose_action(self, task: Task) -> Float[Array, " d"]:
        _, is_active, _, means = task.note
        best_index = jnp.argmax(jnp.where(is_active, means, -jnp.inf))
        return self._arms[best_index] + 0 * means.sum()  # Propagates NaN.

    def _plan_pulls(self, task: Task) -> Pulls:
        level, _, (weights, rho), _ = task.note
        sigma, reward_scale = self._compute_scales(task)
        total = 2.2 * (2**level * sigma / reward_scale) ** 2 * rho * self._compute_log_term(level)
        return Pulls(jnp.ceil(total * weights), self._arms)

    def _eliminate_arms(self, task: Task, pulls: Pulls, reward_sums: Float[Array, " K"]) -> Note:
        features, differences, _ = task.memory
        level, was_active, design, previous_means = task.note
        sigma, _ = self._compute_scales(task)
        whitened = features @ compute_whitener(features, pulls.counts)
        means = _fit_means(whitened, pulls.counts, reward_sums)
        distances = jnp.linalg.norm(whitened[:, None] - whitened, axis=-1)
        margins = sigma * jnp.sqrt(2 * self._compute_log_term(level)) * distances
        is_beaten = jnp.any(was_active & (means - means[:, None] > margins), axis=1)

        # A phase that N has cut short may have measured too little to be worth more than the last.
        is_complete = pulls.counts.sum() >= 0.999 * self._plan_pulls(task).counts.sum()
        is_active = was_active & ~(is_beaten & is_complete)
        means = jnp.where(is_complete | (level == 1), means, previous_means)

        design = design._replace(rho=jnp.where(is_active.sum() > 1, design.rho, 0))
        is_stale = jnp.any(is_active != was_active) & (design.rho != 0)
        design = when_rare(
            is_stale, lambda _: _find_design(features, differences, is_active), design
        )
        return Note(level + 1, is_active, design, means)

    def _create_memory(self, features: Float[Array, "K k"]) -> Memory:
        first, second = _list_pairs(len(features))
        differences = features[first] - features[second]
        is_active = jnp.ones(len(features), bool)
        return Memory(features, differences, _find_design(features, differences, is_active))

    def _compute_log_term(self, level: Float[Array, ""]) -> Float[Array, ""]:
        return jnp.log(2 * (len(self._arms) * level) ** 2) - jnp.log(self.delta)

    def _compute_scales(self, task: Task) -> tuple[Float[Array, ""], Float[Array, ""]]:
        """Return σ, which is at least the means' rounding error, and the largest possible mean."""
        reward_scale = self.problem.norm_max * jnp.linalg.norm(task.memory.features, axis=1).max()
        rounding_error = 16 * jnp.finfo(reward_scale.dtype).eps * reward_scale
        return jnp.maximum(self.problem.noise, rounding_error), reward_scale

    @property
    def _arms(self) -> Any:
        return self.problem.arms


def _list_pairs(K: int) -> tuple[Any, Any]:
    """Return the indices of both arms in each pair. A single arm is paired with itself."""
    return np.triu_indices(K, min(K - 1, 1))


def _find_design(features: Array, differences: Array, is_active: Bool[Array, " K"]) -> Design:
    first, second = _list_pairs(len(features))
    directions = jnp.where((is_active[first] & is_active[second])[:, None], differences, 0)
    weights = optimal_design(features, directions=directions)
    variances = jnp.sum((directions @ compute_whitener(features, weights)) ** 2, axis=1)
    return Design(weights, rho=variances.max())


def _fit_means(whitened: Float[Array, "K m"], counts: Array, reward_sums: Array) -> Array:
    """Return each arm's xᵀθ̂ [K] by least squares. A second step removes most rounding error."""
    means = whitened @ (reward_sums @ whitened)
    return means + whitened @ ((reward_sums - counts * means) @ whitened)
