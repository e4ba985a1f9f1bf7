"""Optimal control of a one-dimensional drone, as an example of `lqr`."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from ..errors import InputError
from ..linalg import matvec
from .inputs import as_count, as_floats, as_positive, as_scalar
from .regulator import lqr


class Flight(NamedTuple):
    """The result of `fly_drone`."""

    positions: Float[Array, " H+1"]
    velocities: Float[Array, " H+1"]
    forces: Float[Array, " H"]
    cost: Float[Array, ""]


def fly_drone(
    target: ArrayLike,
    horizon: int,
    *,
    start: Any = (0.0, 0.0),
    mass: ArrayLike = 1.0,
    gamma: ArrayLike = 1.0,
) -> Flight:
    """Return the trajectory that minimises Σ (x − target)² + γu², where x ← x + v, v ← v + u/m.

    Differentiable in every argument except `horizon`.

    Args:
        target: The target position, a scalar.
        horizon: The number of steps H. Static.
        start: The initial position and velocity (x, v), shape [2].
        mass: The mass m, a positive scalar.
        gamma: The weight γ of the squared force u, a positive scalar.

    Returns:
        A named tuple of `positions` [H + 1], `velocities` [H + 1], `forces` [H] and the scalar
        `cost`.

    Raises:
        InputError: If an argument has another shape, or is concrete and out of range.
    """
    target = as_scalar("target", target)
    horizon = as_count("horizon", horizon)
    mass = as_positive("mass", mass)
    gamma = as_positive("gamma", gamma)
    start = as_floats("start", start)
    if start.shape != (2,):
        raise InputError(f"start has shape {start.shape}. Give a position and a velocity.")
    A = np.array([[1.0, 1.0], [0.0, 1.0]])
    B = np.array([0.0, 1.0]) / mass
    gains = lqr(A, B, np.diag([1.0, 0.0]), gamma, horizon).K[:, 0]

    def advance_state(x: Float[Array, " 2"], K: Float[Array, " 2"]) -> tuple[Array, Any]:
        force = -jnp.sum(K * x)
        return matvec(jnp.asarray(A), x) + B * force, (x, force)

    # Hovering at the target needs no force, so the offset from it obeys the same dynamics.
    initial_offset = jnp.asarray(start - target * np.array([1.0, 0.0]), float)
    final_state, (states, forces) = lax.scan(advance_state, initial_offset, gains)
    cost = jnp.sum(states[:, 0] ** 2 + gamma * forces**2)
    states = jnp.concatenate([states, final_state[None]])
    return Flight(states[:, 0] + target, states[:, 1], forces, cost)
