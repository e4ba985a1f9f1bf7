"""Solving concrete problems in float64, regardless of JAX's current precision."""

import warnings
import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._config.parameters import contains_tracer
from ..errors import RepjaxWarning
from ..linalg import get_machine_epsilon

_float64_originals: dict[int, np.ndarray] = {}
"""The float64 source of each array from `round_to_current_precision`, by the array's id.

It is stored outside the pytree, so it cannot become stale when a leaf is replaced.
"""


def round_to_current_precision(values: Any) -> Array:
    """Return floats at the current precision, and keep the originals for `solve_in_float64`."""
    array = jnp.asarray(values, float)
    if not contains_tracer(array) and array.dtype != np.float64:
        _float64_originals[id(array)] = values
        weakref.finalize(array, _float64_originals.pop, id(array), None)
    return array


def solve_in_float64[T](solve_fn: Callable[..., T], *inputs: Any) -> T:
    """Return `solve_fn(*inputs)`, computed in float64 unless an input is traced."""
    if contains_tracer(inputs):
        return solve_fn(*inputs)

    def to_float64(leaf: Any) -> Any:
        is_float = isinstance(leaf, jax.Array | np.ndarray) and leaf.dtype.kind == "f"
        return np.asarray(_float64_originals.get(id(leaf), leaf), float) if is_float else leaf

    with jax.core.eval_context(), jax.enable_x64(True):
        float64_inputs = jax.tree.map(to_float64, inputs)
        result = jax.device_get(solve_fn(*float64_inputs))
    return jax.tree.map(jnp.asarray, result)


def warn_about_rounding_drift(horizon: int, gamma: Any, *inputs: Any) -> None:
    """Warn if a traced recursion, which may round every step in one direction, can lose 0.1 %."""
    effective_horizon: float = horizon
    if not contains_tracer(gamma) and gamma != 1:
        effective_horizon = min(horizon, 1 / (1 - gamma))
    drift = effective_horizon * get_machine_epsilon() / 2
    if contains_tracer(gamma, inputs) and drift > 1e-3:
        warnings.warn(
            f"horizon = {horizon} lets traced float32 values drift by up to {drift:.1%}. Call "
            "this outside jit and vmap, or under jax.enable_x64(True).",
            RepjaxWarning,
            stacklevel=3,
        )
