"""The basis that a baseline receives: the true one, tilted until ‖B̂ᵀB⊥‖_F = eps."""

import math

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from .._config.parameters import contains_tracer
from ..errors import ImpossibleError, format_value
from ..linalg import tilt
from ..protocols import Problem

Basis = Float[Array, "d r"]


def create_nan_basis(problem: Problem) -> Basis:
    """Return a basis of NaN, so that a loop that omits `tell` cannot produce a valid result."""
    return jnp.full((problem.d, problem.r), jnp.nan, float)


def check_eps(eps: float, problem: Problem) -> None:
    max_eps = math.sqrt(_count_tilt_planes(problem))
    if not contains_tracer(eps) and eps > max_eps:
        raise ImpossibleError(
            f"eps = {format_value(eps)} is farther than two subspaces can be at d = {problem.d}, "
            f"r = {problem.r}. Use eps <= sqrt(min(r, d - r)) = {max_eps:.4g}."
        )


def tilt_to_distance(key: PRNGKeyArray, basis: Basis, eps: float, problem: Problem) -> Basis:
    """Tilt `basis` in random directions until its distance ‖B̂ᵀB⊥‖_F is `eps`."""
    sine = eps / math.sqrt(max(_count_tilt_planes(problem), 1))
    return tilt(key, basis, jnp.minimum(sine, 1))


def _count_tilt_planes(problem: Problem) -> int:
    """Return the number of principal angles that can be nonzero."""
    return min(problem.r, problem.d - problem.r)
