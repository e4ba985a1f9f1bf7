"""A hash of a traced function, which is equal only for functions with equal results."""

import enum
import functools
import hashlib
from typing import Any

import jax
import numpy as np
from jax.extend import core

from . import branching
from .primitives import CUSTOM_VMAP, REPJAX_PRIMITIVES, find_primitive

_JAX_PRIMITIVES = {
    value
    for module in (core.primitives, jax.lax, jax.lax.linalg)
    for value in vars(module).values()
    if isinstance(value, core.Primitive)
} | {
    CUSTOM_VMAP,
    find_primitive(lambda: jax.lax.platform_dependent(cpu=tuple, default=tuple)),
    find_primitive(jax.random.key_data, jax.eval_shape(jax.random.key, 0)),
    find_primitive(
        lambda data: jax.random.wrap_key_data(data, dtype="threefry2x32"), np.zeros(2, "uint32")
    ),
}
_DIFFERENTIATION_PARAMETERS = {"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees"}
"""Parameters that do not affect a function's value."""


class OpaqueError(Exception):
    """The jaxpr does not determine the function, as with a user-defined batching rule."""


def hash_jaxpr(jaxpr: core.Jaxpr) -> str:
    """Hash the equations and the constants, but not the source locations.

    Raises:
        OpaqueError: If the jaxpr has an effect, or an unknown primitive or parameter type.
    """
    hashes_by_id: dict[int, str] = {}
    hash_context = functools.cache(hash_repr)

    def describe_value(value: Any) -> Any:
        """Return an object whose `repr` identifies `value` in any process."""
        if isinstance(value, int | float | str | np.dtype | enum.Enum | None):
            return value
        if isinstance(value, core.Jaxpr):
            if id(value) not in hashes_by_id:
                hashes_by_id[id(value)] = hash_repr(describe_jaxpr(value))
            return hashes_by_id[id(value)]
        if hasattr(value, "random_bits"):  # A PRNG implementation.
            return _get_library_function_name(value.random_bits)
        if isinstance(value, tuple | list):
            return [describe_value(item) for item in value]
        if hasattr(value, "__array__") and not isinstance(value, type):
            return hash_array(value)
        if isinstance(value, jax.sharding.Mesh) and value.empty:
            return None
        if callable(value) or not type(value).__module__.startswith("jax") or "0x" in repr(value):
            raise OpaqueError(value)
        return repr(value)

    def describe_jaxpr(jaxpr: core.Jaxpr) -> list[Any]:
        variable_indices: dict[core.Var, int] = {}

        def describe_atom(atom: Any) -> Any:
            if isinstance(atom, core.Literal):
                return hash_array(atom.val), atom.aval
            if atom in variable_indices:
                return variable_indices[atom]
            variable_indices[atom] = len(variable_indices)
            return variable_indices[atom], atom.aval

        inputs = *jaxpr.constvars, *jaxpr.invars
        entries = [describe_value(jaxpr.consts), *map(describe_atom, inputs)]
        for equation in jaxpr.eqns:
            primitive = equation.primitive
            is_known = primitive in _JAX_PRIMITIVES or primitive in REPJAX_PRIMITIVES
            if equation.effects or not is_known:
                raise OpaqueError(primitive.name)
            atoms = [describe_atom(atom) for atom in (*equation.invars, *equation.outvars)]
            parameters = describe_value(_list_hashed_parameters(equation))
            # The context has settings that only lowering reads, such as Threefry's counter layout.
            entries.append((primitive.name, atoms, parameters, hash_context(equation.ctx)))
        return [*entries, *map(describe_atom, jaxpr.outvars)]

    return hash_repr(describe_value(jaxpr))


def _list_hashed_parameters(equation: core.JaxprEqn) -> list[tuple[str, Any]]:
    parameters = {
        name: value
        for name, value in equation.params.items()
        if name not in _DIFFERENTIATION_PARAMETERS
    }
    batching_rule = getattr(parameters.get("rule"), "rule", None)
    if getattr(batching_rule, "__module__", None) == branching.__name__:
        del parameters["rule"]  # The other parameters determine the rule of `when_rare`.
    return sorted(parameters.items())


def hash_array(value: Any) -> str:
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    array = np.asarray(value)
    return hash_repr((array.dtype.name, array.shape, hashlib.sha256(array.tobytes()).digest()))


def hash_repr(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]


def _get_library_function_name(function: Any) -> str:
    """Return the qualified name, which identifies only a function of JAX or of repjax."""
    if function.__module__.partition(".")[0] not in ("jax", "repjax"):
        raise OpaqueError(function)
    return f"{function.__module__}.{function.__name__}"
