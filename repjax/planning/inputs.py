"""Checks of numeric input, which raise if it is concrete and return NaN if it is traced."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._config.parameters import MAX_INT, contains_tracer, to_python_scalar
from ..errors import InputError, as_integer, as_number, format_value
from .precision import round_to_current_precision

PROBABILITY_SUM_TOLERANCE = 1e-5
"""The maximum distance from 1 of a sum of probabilities, which allows for rounding error."""


class Discount(NamedTuple):
    gamma: Float[Array, ""]
    complement: Float[Array, ""]
    """1 − γ, computed before γ is rounded: in float32, 1 − 0.9999 is wrong in the fourth digit."""


def as_array(name: str, value: Any) -> Any:
    """Return `value` as a traced array or a NumPy array of real numbers, keeping its dtype."""
    try:
        array = jnp.asarray(value) if contains_tracer(value) else np.asarray(value)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{name} is not an array. Give rows of numbers of equal length."
        ) from error
    if array.dtype.kind not in "biuf" or not array.size:
        raise InputError(
            f"{name} has shape {array.shape} and type {array.dtype}. "
            "Give a dense array of one real number or more."
        )
    return array


def as_floats(name: str, value: Any, allow_negative_infinity: bool = False) -> Any:
    """Return traced floats, or a NumPy float64 array that is finite at JAX's current precision.

    With `allow_negative_infinity`, −inf is allowed too.
    """
    array = as_array(name, value)
    if contains_tracer(array):
        return array.astype(float)
    array = array.astype(float)
    float_info = jnp.finfo(jax.dtypes.canonicalize_dtype(float))
    is_finite = np.abs(array) <= float(float_info.max)
    is_allowed = is_finite | (allow_negative_infinity & (array == -np.inf))
    for index in np.argwhere(~is_allowed)[:1]:
        location = f"{name}{index.tolist()}" if array.ndim else name
        raise InputError(
            f"{location} = {array[tuple(index)]} must be finite in {float_info.dtype}."
        )
    return array


def as_distributions(name: str, array: Any, axis_names: Sequence[str]) -> Array:
    """Check and normalise rows of probabilities, which come from `as_floats`.

    `axis_names` ends with the names of all but the last axis. Traced rows are returned unchanged,
    and `compute_probability_sums` validates them.
    """
    if contains_tracer(array):
        return array

    def format_location(row: Sequence[int]) -> str:
        if not row:
            return name
        named_indices = zip(axis_names[-len(row) :], row, strict=True)
        return f"{name} at " + ", ".join(f"{axis} {index}" for axis, index in named_indices)

    for *row, column in np.argwhere(array < 0)[:1]:
        raise InputError(
            f"{format_location(row)} has the probability {array[*row, column]:.7g} in entry "
            f"{column}. Use 0 or more."
        )
    sums = array.sum(axis=-1, keepdims=True)
    for *row, _ in np.argwhere(np.abs(sums - 1) > PROBABILITY_SUM_TOLERANCE)[:1]:
        raise InputError(
            f"{format_location(row)} sums to {sums[*row, 0]:.7g}. Make the probabilities along "
            "the last axis sum to 1."
        )
    return round_to_current_precision(array / sums)


def compute_probability_sums(rows: Float[Array, "*rows n"]) -> Float[Array, "*rows"]:
    """Return each row's sum, or NaN where the row is not a distribution."""
    sums = jnp.where(rows >= 0, rows, jnp.nan).sum(axis=-1)
    return jnp.where(jnp.abs(sums - 1) <= PROBABILITY_SUM_TOLERANCE, sums, jnp.nan)


def as_scalar(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> Any:
    """Return a Python float in [low, high], or a traced scalar that is NaN outside that range."""
    if not contains_tracer(value):
        return as_number(name, to_python_scalar(value), low, high)
    value = jnp.asarray(value, float)
    if value.ndim:
        raise InputError(f"{name} has shape {value.shape}. Give one number, and vmap over many.")
    return jnp.where(jnp.isfinite(value) & (low <= value) & (value <= high), value, jnp.nan)


def as_positive(name: str, value: Any) -> Any:
    value = as_scalar(name, value)
    if contains_tracer(value):
        return jnp.where(value > 0, value, jnp.nan)
    if value <= 0:
        raise InputError(f"{name} = {format_value(value)} is too small. Use more than 0.")
    return value


def as_count(name: str, value: Any) -> int:
    if contains_tracer(value):
        raise InputError(f"{name} cannot be traced. Pass a Python integer, static under jit.")
    return as_integer(name, to_python_scalar(value), 1, MAX_INT)


def as_discount(value: Any, is_infinite_horizon: bool) -> Discount:
    gamma = as_scalar("discount", value, 0, 1)
    if is_infinite_horizon and contains_tracer(gamma):
        gamma = jnp.where(gamma < 1, gamma, jnp.nan)
    elif is_infinite_horizon and gamma == 1:
        raise InputError(
            "discount = 1 has no finite return without a horizon. Use less than 1, or a finite "
            "horizon with backward_induction or evaluate_policy."
        )
    return Discount(gamma, 1 - gamma)
