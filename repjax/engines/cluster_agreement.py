"""A policy's clusters of tasks, scored against the true ones."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

Labels = Int[Array, " tau"]


def score_clusters(estimated: Labels, true: Labels | None) -> dict[str, Array]:
    """The agreement is Hubert and Arabie's adjusted Rand index: 1 if equal, and 0 by chance."""
    estimated, true_within = lax.sort((estimated, estimated if true is None else true), num_keys=2)
    estimated_starts = _mark_run_starts(estimated)
    scores = {"estimated_clusters": estimated_starts.sum(dtype=float)}
    if true is None:
        return scores
    estimated_pairs = _count_pairs(estimated_starts)
    true_pairs = _count_pairs(_mark_run_starts(jnp.sort(true)))
    shared_pairs = _count_pairs(estimated_starts | _mark_run_starts(true_within))
    expected_pairs = estimated_pairs * true_pairs / max(true.size * (true.size - 1) / 2, 1)
    max_pairs = (estimated_pairs + true_pairs) / 2
    rand_index = (shared_pairs - expected_pairs) / (max_pairs - expected_pairs)
    is_identical = (estimated_pairs == shared_pairs) & (true_pairs == shared_pairs)
    return scores | {"cluster_agreement": jnp.where(is_identical, 1, rand_index)}


def _mark_run_starts(labels: Labels) -> Bool[Array, " tau"]:
    return jnp.append(True, labels[1:] != labels[:-1])


def _count_pairs(run_starts: Bool[Array, " tau"]) -> Float[Array, ""]:
    """Count the pairs of tasks that lie in the same run of equal labels."""
    indices = jnp.arange(run_starts.size)
    return jnp.sum(indices - lax.cummax(indices * run_starts), dtype=float)
