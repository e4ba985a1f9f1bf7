"""Primitives with a custom batching rule, and calls that XLA does not fuse.

`custom_vmap` also defines a batching rule, but retraces its function at each pass of `vmap` over
each loop.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.custom_batching import sequential_vmap
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jaxtyping import Array

from .._config.parameters import contains_tracer

REPJAX_PRIMITIVES: set[Primitive] = set()
"""Every primitive that `define_primitive` has created."""


def find_primitive(function: Callable[..., Any], *arguments: Any) -> Primitive:
    """Return the first primitive that `function` binds, for one that JAX does not export."""
    return jax.make_jaxpr(function)(*arguments).eqns[0].primitive


CUSTOM_VMAP = find_primitive(sequential_vmap(lambda x: x), 0.0)


def define_primitive(
    name: str,
    *,
    implementation: Callable[..., Any],
    abstract_eval: Callable[..., Any],
    batching_rule: Callable[..., Any],
) -> Primitive:
    """Create and register a primitive with one result.

    Args:
        name: Its name in a jaxpr, after the prefix "repjax_". Match on the object, not on this.
        implementation: Computes the result, both eagerly and for lowering.
        abstract_eval: Returns the type of the result, given the types of the operands.
        batching_rule: Takes the operands and their batch axes, of which at least one is not None.
            Returns the result and its batch axis.
    """
    primitive = Primitive(f"repjax_{name}")

    def apply_batched(axis_data: Any, operands: Any, axes: Any, **parameters: Any) -> Any:
        if all(axis is None for axis in axes):
            return primitive.bind(*operands, **parameters), None
        return batching_rule(operands, axes, **parameters)

    primitive.def_impl(implementation)
    primitive.def_abstract_eval(abstract_eval)
    mlir.register_lowering(primitive, mlir.lower_fun(implementation, multiple_results=False))
    batching.fancy_primitive_batchers[primitive] = apply_batched
    REPJAX_PRIMITIVES.add(primitive)
    return primitive


def call_without_fusion(function: Callable[..., Any], *arguments: Array) -> Any:
    """Compute `function(*arguments)` once. On a CPU, XLA would fuse a copy into each consumer."""

    def call_without_inlining(*arguments: Array) -> Any:
        with set_xla_metadata(inlineable="false"):
            return function(*arguments)

    if not contains_tracer(arguments):
        return function(*arguments)  # Called eagerly, `platform_dependent` would itself compile.
    return jax.lax.platform_dependent(*arguments, cpu=call_without_inlining, default=function)


def call_as_kernel(function: Callable[..., Any], *arguments: Array) -> Any:
    """Compute `function(*arguments)` as a CPU kernel that XLA neither fuses into nor duplicates."""

    def run_kernel_body(*arguments: Array) -> Any:
        with set_xla_metadata(inlineable=None):
            return function(*arguments)

    with set_xla_metadata(inlineable="false"):
        return jax.jit(run_kernel_body)(*arguments)
