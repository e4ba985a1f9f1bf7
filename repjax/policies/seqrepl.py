"""Sequential representation learning."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from .._xla.gradient_guards import ROUNDING_DISCONTINUITY, guard_gradient
from ..linalg import top_eigenvectors
from ..protocols import Phase, PhasedPolicy, Problem, Pulls, exploration
from ..protocols.schedule import (
    Memory,
    Schedule,
    compute_exploration_count,
    define_c1_field,
    define_rank_field,
)
from .exploration_fields import (
    define_explore_full_field,
    define_explore_scale_field,
    define_explore_subspace_field,
)


class Setup(eqx.Module):
    L: Any
    """The number of RE tasks in a cycle."""
    full: Float[Array, " d"]
    """RE's number of pulls of each arm."""
    subspace: Float[Array, " r"]
    """RT's number of pulls of each arm."""


class SeqRepL(PhasedPolicy):
    """Algorithm 3: cycle n plays L tasks with RE, refits B̂, and plays nL tasks with RT.

    Raises:
        ImpossibleError: From `bind`, if `rank` exceeds d.

    Examples:
        B̂ is fitted once in cycle 1, which has L = 2 tasks of RE and 2 of RT.

        >>> import repjax
        >>> env = repjax.envs.Subspace(d=3, r=1, N=100, tau=4)
        >>> run = repjax.simulate(repjax.policies.SeqRepL(c1=2), env, seeds=2)
        >>> int(run.refits.max())
        1
    """

    c1: float = define_c1_field()
    rank: int | None = define_rank_field()
    explore_full: float | None = define_explore_full_field()
    explore_subspace: float | None = define_explore_subspace_field()
    explore_scale: float = define_explore_scale_field()

    def prepare(self, problem: Problem) -> Any:
        r = self._get_rank(problem)
        full = exploration(problem, problem.d, self.explore_full, self.explore_scale)
        return Setup(
            L=compute_exploration_count(self.c1, r, problem.d),
            full=guard_gradient(full, self.c1, ROUNDING_DISCONTINUITY),
            subspace=exploration(problem, r, self.explore_subspace, self.explore_scale),
        )

    def new_memory(self, key: PRNGKeyArray) -> Memory:
        return Memory.create_initial(self.problem.d)

    def exploring(self, memory: Memory) -> Bool[Array, ""]:
        """Decide whether the next task is played with RE.

        Args:
            memory: The current memory.

        Returns:
            A boolean scalar. If it is false, the task is played with RT.
        """
        return self._schedule.is_exploring(memory)

    def phases(self) -> list[Phase]:
        re = Phase(
            lambda task: Pulls(self.setup.full), applies=lambda task: self.exploring(task.memory)
        )
        rt = Phase(
            lambda task: Pulls(self.setup.subspace, task.model.T, orthonormal=True),
            applies=lambda task: ~self.exploring(task.memory),
        )
        return [re, rt]

    def remember[M: Memory](
        self, memory: M, note: Float[Array, " d"], counts: Array | bool = True
    ) -> M:
        """Advance the schedule, and add an RE task's estimate to P̂.

        Args:
            memory: The memory before the task.
            note: The task's θ̂ [d].
            counts: Whether the task is counted. If it is false, `memory` is returned unchanged.

        Returns:
            The next memory.
        """
        return self._schedule.record_task(memory, note, self.exploring(memory), counts)

    def new_model(self) -> Float[Array, "d r"]:
        return jnp.zeros((self.problem.d, self._rank))

    def stale(self, memory: Memory) -> Bool[Array, ""]:
        return self._schedule.is_refit_due(memory)

    def fit(self, memory: Memory, model: Float[Array, "d r"]) -> Float[Array, "d r"]:
        return top_eigenvectors(memory.gram, self._rank, guess=model)

    def holds(self, memory: Memory) -> Int[Array, ""]:
        return self._schedule.count_remaining_tasks(memory, self.exploring(memory))

    @property
    def tile(self) -> int:
        """The number of tasks to play at once: 2r, or 8 if r exceeds 8."""
        # Every block is a multiple of L, which is 2r by default.
        return 2 * self._rank if self._rank <= 8 else 8

    def describe(self, memory: Memory, model: Float[Array, "d r"]) -> dict[str, Array]:
        return {"basis": jnp.where(self._schedule.has_transferred(memory), model, 0)}

    def _find_discontinuity(self, is_isotropic: bool) -> str | None:
        return None if is_isotropic else "the signs of B̂'s columns"

    @property
    def _rank(self) -> int:
        return self._get_rank(self.problem)

    def _get_rank(self, problem: Problem) -> int:
        return self.rank or problem.r

    @property
    def _schedule(self) -> Schedule:
        return Schedule(self.setup.L)
