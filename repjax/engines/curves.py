"""Cumulative regret within a task, at given numbers of rounds: the round checkpoints."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ..linalg import matmul
from ..protocols import Policy
from ..protocols.phase import EXPLORATION, PHASE_KINDS
from ..protocols.play_order import PlayOrder

Curve = Float[Array, "checkpoints components"]
"""Its components are those of `split_regret`."""

STEP_COUNT = 64
"""The most points at which regret is recorded within the first task and the last."""


def compute_step_stride(round_count: Any) -> Any:
    """Return the number of rounds between those points."""
    return (round_count - 1) // STEP_COUNT + 1


def compute_step_checkpoints(N: Float[Array, ""]) -> Float[Array, " 64"]:
    """Return those points, padded with 0, which is never reached."""
    round_count = N.astype("int32")
    starts = jnp.arange(STEP_COUNT, dtype="int32") * compute_step_stride(round_count)
    ends = starts + jnp.minimum(compute_step_stride(round_count), round_count - starts)
    return jnp.where(starts < round_count, ends, 0).astype(float)


def split_regret(
    regret: Array, phase_kind: Int[Array, ""] | int | None = None
) -> Float[Array, " components"]:
    """Return the components in which `regret` is accumulated.

    For a vector of all tasks' regrets, they are its sum, its first entry and its last. For a
    scalar there is one for each kind of phase, or a single one if `phase_kind` is None.
    """
    regret = jnp.asarray(regret, float)
    if regret.ndim:
        return jnp.stack([regret.sum(), regret[0], regret[-1]])
    if phase_kind is None:
        return regret[None]
    return jnp.where(jnp.arange(len(PHASE_KINDS), dtype="int32") == phase_kind, regret, 0)


def count_regret_components(policy: Policy) -> int:
    capabilities = policy._get_capabilities()
    if capabilities.play_order is PlayOrder.PARALLEL:
        return 3
    return len(PHASE_KINDS) if capabilities.has_phases else 1


def to_regret_by_phase(
    components: Float[Array, " components"], has_phases: bool
) -> Float[Array, " kinds"]:
    """All the regret of a policy without phases counts as exploration."""
    return components if has_phases else split_regret(components[0], EXPLORATION)


def compute_elapsed_fractions(
    checkpoints: Array, starts: Any, lengths: Any
) -> Float[Array, "checkpoints n"]:
    """Return the fraction of each of n intervals of rounds that precedes each checkpoint."""
    return jnp.clip((checkpoints[:, None] - starts) / jnp.maximum(lengths, 1), 0, 1)


def extend_curve(
    curve: Curve,
    checkpoints: Float[Array, " checkpoints"],
    previous_regret: Float[Array, " components"],
    starts: Float[Array, " n"],
    lengths: Any,
    regrets: Float[Array, "n components"],
) -> Curve:
    """Return `curve` after n more intervals of rounds, which follow `previous_regret`."""
    # A matrix product, since a cumulative sum is several times slower.
    fractions = compute_elapsed_fractions(checkpoints, starts, lengths)
    cumulative_regret = previous_regret + matmul(fractions, regrets)
    return jnp.where((checkpoints > starts[0])[:, None], cumulative_regret, curve)
