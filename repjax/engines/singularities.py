"""Rejecting a gradient at a parameter value where one seed's derivative is not finite."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._config.parameters import contains_tracer
from ..errors import InputError, format_value


def guard_singularities[T](result: T, owners: Iterable[Any]) -> T:
    """Return `result`, whose gradient raises at the `_singular_values` of any of `owners`."""
    guards = [
        _guard_parameter(name, singular_value, jnp.asarray(getattr(owner, name), float))
        for owner in owners
        for name, singular_values in owner._singular_values.items()
        if contains_tracer(getattr(owner, name))
        for singular_value in singular_values
    ]
    if not guards:
        return result
    return jax.tree.map(lambda x: x + sum(guards) if eqx.is_inexact_array(x) else x, result)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _guard_parameter(name: str, singular_value: float, value: Float[Array, ""]) -> Float[Array, ""]:
    """Return 0. Only its derivative, which is traced only if `value` varies, checks anything."""
    return jnp.zeros_like(value)


@_guard_parameter.defjvp
def _guard_parameter_jvp(
    name: str, singular_value: float, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    (value,) = primals
    (tangent,) = tangents
    nearby_value = abs(singular_value - 0.01)
    message = (
        f"There is no gradient in {name} at {name} = {format_value(singular_value)}, where the "
        "derivative of one seed's regret is not finite. Take it at a value such as "
        f"{name} = {nearby_value:g}, or use a one-sided finite difference of the mean regret."
    )
    zero = jnp.zeros_like(value)
    is_singular = value == singular_value
    if contains_tracer(is_singular):  # Under `jit`, the value is known only when the program runs.
        return zero, tangent * eqx.error_if(zero, is_singular, message)
    if is_singular:
        raise InputError(message)
    return zero, tangent * zero
