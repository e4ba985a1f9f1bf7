"""Algorithm 3's schedule: cycle n explores in L tasks, refits, and transfers in nL tasks."""

from dataclasses import replace
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from .._config.parameters import param
from .._xla.branching import when
from ..errors import ImpossibleError
from .linear import MAX_D
from .pulls import round_up_product


def define_c1_field() -> Any:
    return param(2.0, doc="a cycle has L = ⌈c1·r⌉ exploring tasks", low=1e-6, high=1e5)


def define_rank_field() -> Any:
    return param(None, doc="the r that it assumes", low=1, high=MAX_D, static=True)


def compute_exploration_count(c1: Any, rank: int, d: int) -> Any:
    """Return L, the number of tasks that explore in each cycle."""
    if rank > d:
        raise ImpossibleError(f"rank = {rank} is larger than d = {d}. Use rank <= d.")
    L = round_up_product(c1, rank)
    return L.astype("int32") if isinstance(L, Array) else L


class Memory(eqx.Module):
    """The accumulated estimates, and the position in the schedule. A policy may add fields."""

    gram: Float[Array, "d d"]
    """P̂."""
    cycle: Int[Array, ""]
    """n."""
    played: Int[Array, ""]
    """The number of tasks played in this cycle."""

    @classmethod
    def create_initial(cls, d: int, **extra_fields: Any) -> Self:
        return cls(jnp.zeros((d, d)), cycle=jnp.int32(1), played=jnp.int32(0), **extra_fields)


class Schedule(NamedTuple):
    L: Int[Array, ""]

    def is_exploring(self, memory: Memory) -> Bool[Array, ""]:
        """Whether the next task is one of its cycle's first L."""
        return memory.played < self.L

    def is_refit_due(self, memory: Memory) -> Bool[Array, ""]:
        return memory.played == self.L

    def has_basis(self, memory: Memory) -> Bool[Array, ""]:
        """Whether B̂ has been fitted by the time that the next task begins."""
        return (memory.cycle > 1) | ~self.is_exploring(memory)

    def has_transferred(self, memory: Memory) -> Bool[Array, ""]:
        return (memory.cycle > 1) | (memory.played > self.L)

    def count_remaining_tasks(self, memory: Memory, is_exploring: ArrayLike) -> Int[Array, ""]:
        """Return the tasks until this cycle's exploration ends, or else until the cycle does."""
        return jnp.where(is_exploring, self.L, self._get_cycle_length(memory)) - memory.played

    def record_task[M: Memory](
        self, memory: M, estimate: Float[Array, " d"], is_exploring: Array, is_counted: Array | bool
    ) -> M:
        """Return the memory after a task, which is unchanged unless the task `is_counted`."""
        played = memory.played + jnp.asarray(is_counted, "int32")
        has_ended = played == self._get_cycle_length(memory)
        gram = when(
            is_counted & is_exploring,
            lambda gram: gram + jnp.outer(estimate, estimate),
            memory.gram,
        )
        return replace(
            memory,
            gram=gram,
            cycle=jnp.where(has_ended, memory.cycle + 1, memory.cycle),
            played=jnp.where(has_ended, 0, played),
        )

    def restart_if[M: Memory](self, memory: M, should_restart: Bool[Array, ""]) -> M:
        """Return to the start of cycle 1 if `should_restart`. The caller chooses the new P̂."""
        return replace(
            memory,
            cycle=jnp.where(should_restart, 1, memory.cycle),
            played=jnp.where(should_restart, 0, memory.played),
        )

    def _get_cycle_length(self, memory: Memory) -> Int[Array, ""]:
        return (memory.cycle + 1) * self.L
