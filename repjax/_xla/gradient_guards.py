"""Guards that reject a gradient that would be biased.

A discontinuity such as an argmax affects the mean regret, though for one seed its derivative is 0.
So its result gets a tangent that raises an error if it is used, and which `stop_gradient` drops.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad
from jaxtyping import Array

from ..errors import InputError
from .primitives import define_primitive

ARGMAX_DISCONTINUITY = "a choice among arms, such as an argmax"
DESIGN_DISCONTINUITY = "the search for a design"
STOPPING_DISCONTINUITY = "a stopping rule"
ROUNDING_DISCONTINUITY = "a rounded length, such as that of an exploration or a hold"


def guard_gradient[T](value: T, inputs: Any, discontinuity: str) -> T:
    """Return `value`, marked so that a gradient through `inputs` raises InputError.

    Args:
        value: A pytree that depends discontinuously on `inputs`.
        inputs: A pytree, of which only the traced floating-point leaves matter.
        discontinuity: A noun phrase that names the operation in the error message.
    """
    message = (
        f"This gradient would not be that of the mean regret, since it loses what passes through "
        f"{discontinuity}. Use finite differences of the mean, tuning or a score-function "
        "estimator; or accept the loss with jax.lax.stop_gradient."
    )
    return _attach_guard(value, inputs, message=message, allows_forward_mode=False)


def round_length(length: Any, round_fn: Callable[[Any], Any] = jnp.ceil) -> Any:
    return guard_gradient(round_fn(length), length, ROUNDING_DISCONTINUITY)


def guard_line_gradient[T](value: T, dimension: int) -> T:
    """Guard a vector that is normalised to an action, a discontinuity if `dimension` is 1."""
    discontinuity = "the choice between the two directions of a line, where d or r is 1"
    return guard_gradient(value, value, discontinuity) if dimension == 1 else value


def reject_reverse_mode[T](value: T, message: str) -> T:
    """Return `value`, marked so that reverse-mode differentiation raises InputError(message)."""
    return jax.tree.map(
        lambda leaf: _attach_guard(leaf, leaf, message=message, allows_forward_mode=True), value
    )


def _attach_guard[T](value: T, inputs: Any, **parameters: Any) -> T:
    float_tracers = [
        leaf
        for leaf in jax.tree.leaves(inputs)
        if isinstance(leaf, jax.core.Tracer) and jnp.issubdtype(leaf.dtype, jnp.floating)
    ]
    if not float_tracers:
        return value

    def guard_leaf(leaf: Any) -> Array:
        return GUARD.bind(jnp.asarray(leaf), *float_tracers, is_tangent=False, **parameters)

    return jax.tree.map(guard_leaf, value)


def _evaluate_guard(
    value: Array, *inputs: Array, is_tangent: bool, message: str, allows_forward_mode: bool
) -> Array:
    if is_tangent and not allows_forward_mode:
        raise InputError(message)
    return value


def _batch_guard(operands: Sequence[Array], axes: Sequence[Any], **parameters: Any) -> Any:
    return GUARD.bind(*operands, **parameters), axes[0]


def _differentiate_guard(primals: Any, tangents: Any, **parameters: Any) -> tuple[Array, Any]:
    value_tangent, *input_tangents = tangents
    nonzero_tangents = [tangent for tangent in input_tangents if not isinstance(tangent, ad.Zero)]
    if nonzero_tangents:
        if not jnp.issubdtype(primals[0].dtype, jnp.floating):  # It has no tangent to guard.
            raise InputError(parameters["message"])
        tangent_parameters = parameters | {"is_tangent": True}
        value_tangent = GUARD.bind(
            ad.instantiate_zeros(value_tangent), *nonzero_tangents, **tangent_parameters
        )
    return GUARD.bind(*primals, **parameters), value_tangent


def _reject_transpose(*_: Any, message: str, **__: Any) -> Any:
    raise InputError(message)


GUARD: Any = define_primitive(
    "gradient_guard",
    implementation=_evaluate_guard,
    abstract_eval=lambda value_type, *_, **__: value_type,
    batching_rule=_batch_guard,
)
"""The identity on its first operand. The others are the inputs whose tangents must be zero."""
ad.primitive_jvps[GUARD] = _differentiate_guard
ad.primitive_transposes[GUARD] = _reject_transpose
