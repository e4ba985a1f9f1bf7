"""SeqRepL with perfect detection."""

from typing import Any, ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ..protocols.schedule import Memory
from .seqrepl import SeqRepL


class ToldMemory(Memory):
    context_count: Int[Array, ""]


class SeqRepLTold(SeqRepL):
    """SeqRepL, restarted at the true switches: the baseline for AdaRepL's cost of detection."""

    told: ClassVar[bool] = True

    # A restart comes between contexts, and so between tiles.
    holds = SeqRepL.holds
    tile = SeqRepL.tile

    def new_memory(self, key: PRNGKeyArray) -> ToldMemory:
        return ToldMemory.create_initial(self.problem.d, context_count=jnp.int32(0))

    def remember_basis(
        self, memory: ToldMemory, basis: Float[Array, "d r"], key: PRNGKeyArray
    ) -> ToldMemory:
        """Restart, since a context begins.

        Args:
            memory: The current memory.
            basis: The context's basis [d, r]. It is unused.
            key: A PRNG key. It is unused.

        Returns:
            The initial memory, with the context counted.
        """
        return ToldMemory.create_initial(self.problem.d, context_count=memory.context_count + 1)

    def describe(self, memory: Any, model: Float[Array, "d r"]) -> dict[str, Array]:
        diagnostics = super().describe(memory, model)
        return diagnostics | {"restarts": jnp.maximum(memory.context_count - 1, 0)}
