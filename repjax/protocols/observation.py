"""Reading the arms from what an environment's `observe` returned."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from ..errors import InputError
from .binding import Bindable


def is_arm_matrix(observation: PyTree, d: int) -> bool:
    """Whether `observation` is one array with d columns."""
    return eqx.is_array(observation) and observation.ndim == 2 and observation.shape[1] == d


def as_arms(policy: Bindable, observation: PyTree) -> Float[Array, "K d"] | None:
    """Return the arms, or None on the ball, for a policy that can use no other observation."""
    problem = policy.problem
    if observation is None:
        return None
    arms = _to_array(observation)
    if not is_arm_matrix(arms, problem.d):
        expected = f"the arms alone, as an array [{problem.K or 'K'}, {problem.d}]"
        raise _make_observation_error(policy, observation, expected)
    return arms


def as_shaped_observation(policy: Bindable, observation: PyTree, shape: tuple[int, ...]) -> Array:
    """Return `observation`, for a policy that can use only an array of this `shape`."""
    array = None if observation is None else _to_array(observation)
    if array is None or array.shape != shape:
        raise _make_observation_error(policy, observation, f"an array of shape {shape}")
    return array


def _to_array(observation: PyTree) -> Array | None:
    try:
        return jnp.asarray(observation, float)
    except (TypeError, ValueError):
        return None


def _make_observation_error(policy: Bindable, observation: Any, expected: str) -> InputError:
    shapes = jax.tree.map(lambda leaf: list(jnp.shape(leaf)), observation)
    return InputError(
        f"{type(policy).__name__} needs as its observation {expected}, but got the shapes "
        f"{shapes}. Return only that from the environment's observe. To withhold an arm, put a "
        "copy of another in its row, and set fresh = true if that changes between rounds."
    )
