"""After Lattimore and Szepesvári, "Bandit Algorithms", chapters 21 and 22."""

from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from .._xla.gradient_guards import round_length
from ..errors import ImpossibleError
from ..linalg import get_machine_epsilon, matvec
from ..linalg.columns import get_column_scales, get_gains
from ..linalg.g_optimal import search_design
from ..linalg.pivoting import solve_least_squares
from ..protocols import Phase, PhasedPolicy, Problem, Pulls, Task, param
from ..protocols.phase import get_fixed_arms


class Note(NamedTuple):
    is_active: Bool[Array, " K"]
    """Whether each arm has not been eliminated."""
    level: Float[Array, ""]
    """ℓ, the number of the next phase."""
    estimate: Float[Array, " d"]


class PhasedElimination(PhasedPolicy):
    """Measures the arms to within ε by an optimal design, drops suboptimal ones, and halves ε.

    Raises:
        ImpossibleError: From `bind`, unless the arms are finite and fixed.
    """

    repeating: ClassVar[bool] = True

    delta: float | None = param(
        None, doc="probability of eliminating the best arm (default: 1/N)", low=1e-30, high=1
    )

    def prepare(self, problem: Problem) -> None:
        if problem.K is None:
            raise ImpossibleError(
                'PhasedElimination needs fixed arms. Use the environment "arms" or "dataset".'
            )

    def new_note(self, memory: Any, model: Any, key: PRNGKeyArray) -> Note:
        return Note(
            is_active=jnp.ones(len(self._arms), bool),
            level=jnp.ones(()),
            estimate=jnp.zeros(self.problem.d),
        )

    def phases(self) -> list[Phase]:
        def has_distinct_active_arms(task: Task) -> Bool[Array, ""]:
            first_active_arm = self._arms[jnp.argmax(task.note.is_active)]
            is_distinct = jnp.any(self._arms != first_active_arm, axis=1)
            return jnp.any(task.note.is_active & is_distinct)

        def plan_commitment(task: Task) -> Pulls:
            is_first_active = jnp.arange(len(self._arms)) == jnp.argmax(task.note.is_active)
            return Pulls(is_first_active * task.left, self._arms)

        elimination = Phase(self._plan_design, self._eliminate_arms, has_distinct_active_arms)
        commitment = Phase(
            plan_commitment,
            absorb=lambda task, *_: task.note,
            applies=lambda task: ~has_distinct_active_arms(task),
            kind="commitment",
        )
        return [elimination] if self.stops else [elimination, commitment]

    def _plan_design(self, task: Task) -> Pulls:
        problem = self.problem
        level = task.note.level
        arms = self._mask_arms(task)
        weights, rank = search_design(arms * get_gains(get_column_scales(arms)))
        delta = 1 / problem.N if self.delta is None else self.delta
        log_term = jnp.log(len(arms) * level * (level + 1)) - jnp.log(delta)
        # Without noise, the means have rounding error, and tied arms must lengthen the phases.
        magnitude = matvec(jnp.abs(arms), jnp.abs(task.note.estimate)).max()
        epsilon = get_machine_epsilon()
        rounding_error = epsilon * jnp.maximum(magnitude, epsilon * self._compute_accuracy(0))
        noise = jnp.maximum(problem.noise, rounding_error)
        counts = 2 * rank * weights * (noise / self._compute_accuracy(level)) ** 2 * log_term
        return Pulls(round_length(counts), self._arms)

    def _eliminate_arms(self, task: Task, pulls: Pulls, reward_sums: Float[Array, " K"]) -> Note:
        level = task.note.level
        # The active arms' means do not depend on the units in which θ is fitted.
        gains = get_gains(get_column_scales(self._mask_arms(task)))
        estimate = gains * solve_least_squares(self._arms * gains, reward_sums, pulls.counts)
        means = jnp.where(task.note.is_active, self._arms @ estimate, -jnp.inf)
        is_active = means >= means.max() - 2 * self._compute_accuracy(level)
        return Note(is_active, level + 1, estimate)

    def estimate(self, task: Task) -> Float[Array, " d"]:
        return task.note.estimate

    def choose_action(self, task: Task) -> Float[Array, " d"]:
        means = jnp.where(task.note.is_active, matvec(self._arms, self.estimate(task)), -jnp.inf)
        return self._arms[jnp.argmax(means)] + 0 * task.note.estimate  # Propagates NaN.

    @property
    def tile(self) -> int:
        """The number of tasks to play at once, which is 1."""
        return 1

    def _compute_accuracy(self, level: Any) -> Float[Array, ""]:
        """Return the ε of phase `level`."""
        return 0.5**level * self.problem.norm_max * jnp.linalg.norm(self._arms, axis=1).max()

    def _mask_arms(self, task: Task) -> Float[Array, "K d"]:
        """Return the arms, with zeros for those that were eliminated."""
        return jnp.where(task.note.is_active[:, None], self._arms, 0)

    @property
    def _arms(self) -> Any:
        return get_fixed_arms(self.problem)
