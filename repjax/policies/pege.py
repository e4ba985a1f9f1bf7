"""Rusmevichientong and Tsitsiklis, "Linearly Parameterized Bandits"."""

from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ..linalg import normalize_vector
from ..protocols import Phase, PhasedPolicy, Pulls, Task


class Note(NamedTuple):
    estimate: Float[Array, " d"]
    cycle_count: Float[Array, ""]


class PEGE(PhasedPolicy):
    """Phased exploration: cycle c pulls each of d arms once, then plays greedily for c rounds."""

    repeating: ClassVar[bool] = True

    def new_note(self, memory: Any, model: Any, key: PRNGKeyArray) -> Note:
        return Note(estimate=jnp.zeros(self.problem.d), cycle_count=jnp.zeros(()))

    def phases(self) -> list[Phase]:
        def update_mean_estimate(task: Task, pulls: Pulls, reward_sums: Float[Array, " d"]) -> Note:
            estimate, cycle_count = task.note
            estimate = estimate + (pulls.estimate(reward_sums) - estimate) / (cycle_count + 1)
            return Note(estimate, cycle_count + 1)

        def plan_exploitation(task: Task) -> Pulls:
            return Pulls(task.note.cycle_count[None], normalize_vector(task.note.estimate)[None])

        return [
            Phase(lambda task: Pulls(jnp.ones(self.problem.d)), update_mean_estimate),
            Phase(plan_exploitation, lambda task, pulls, reward_sums: task.note, kind="commitment"),
        ]

    @property
    def tile(self) -> int:
        """The number of tasks to play at once, which is 1."""
        return 1

    def estimate(self, task: Task) -> Float[Array, " d"]:
        return task.note.estimate
