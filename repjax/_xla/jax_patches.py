"""The only module that modifies JAX's registries for JAX's own primitives.

| Primitive      | Rule     | Applies to                  | Effect                                |
|----------------|----------|-----------------------------|---------------------------------------|
| `while`        | JVP      | loops marked by `loops.py`  | Reverse mode works, through a scan.   |
| `while`        | lowering | such loops, if short; CUDA  | The host reads no condition.          |
| `random_gamma` | lowering | keys of dtype `KEY_DTYPE`   | All variates are sampled in parallel. |

Each patch delegates every other equation to JAX's original rule. JAX has no public API for them,
so a test in `tests/xla/` fails on a release of JAX that defeats one.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax import lax
from jax._src.interpreters.mlir import _lowerings
from jax._src.random.core import _gamma_one
from jax.extend.core.primitives import random_gamma_p
from jax.interpreters import ad, mlir
from jaxtyping import Array, PRNGKeyArray

from .graph_loops import count_graph_steps, run_conditional_steps
from .loops import find_step_bound, run_loop_as_scan, split_while
from .threefry import KEY_DTYPE


def install_jax_patches() -> None:
    """Wrap JAX's rules. It is called once, when the `_xla` package is imported."""
    original_jvp = ad.primitive_jvps[lax.while_p]
    ad.primitive_jvps[lax.while_p] = partial(_differentiate_while, original_jvp)

    lowering: Any = partial(_lower_while, _lowerings[lax.while_p].rule)
    mlir.register_lowering(lax.while_p, lowering, platform="cuda")

    lowering = partial(_lower_gamma, _lowerings[random_gamma_p].rule)
    for platform in ("cpu", "cuda", "rocm"):
        mlir.register_lowering(random_gamma_p, lowering, platform=platform)


def _differentiate_while(
    original_rule: Callable[..., Any],
    primals: Sequence[Array],
    tangents: Sequence[Any],
    **parameters: Any,
) -> Any:
    """Differentiate a marked loop as a scan, which unlike `while` has a transpose rule."""
    cond_jaxpr = parameters["cond_jaxpr"]
    bound = find_step_bound(cond_jaxpr)
    is_condition_batched = cond_jaxpr.out_avals[0].ndim > 0
    if bound is None or is_condition_batched:
        return original_rule(primals, tangents, **parameters)
    has_tangent: list[bool] = []

    def run_loop(perturbed_operands: dict[int, Array]) -> list[Array]:
        operands = [perturbed_operands.get(index, primal) for index, primal in enumerate(primals)]
        cond_fn, body_fn, carry = split_while(operands, parameters)
        results = run_loop_as_scan(cond_fn, body_fn, bound.max_steps, carry)
        has_tangent.extend(isinstance(result, ad.JVPTracer) for result in results)
        return results

    nonzero_tangents = {
        index: tangent for index, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)
    }
    perturbed_primals = {index: primals[index] for index in nonzero_tangents}
    results, result_tangents = jax.jvp(run_loop, (perturbed_primals,), (nonzero_tangents,))
    # An unperturbed result needs a symbolic zero: `guard_gradient` would reject an array of zeros.
    return results, [
        tangent if is_perturbed else ad.Zero(jax.typeof(result).to_tangent_aval())
        for result, tangent, is_perturbed in zip(results, result_tangents, has_tangent, strict=True)
    ]


def _lower_while(
    original_rule: Callable[..., Any], context: Any, *operands: Any, **parameters: Any
) -> Any:
    step_count = count_graph_steps(parameters["cond_jaxpr"], parameters["body_jaxpr"])
    if step_count is None:
        return original_rule(context, *operands, **parameters)

    def run_loop(*operands: Array) -> list[Array]:
        cond_fn, body_fn, carry = split_while(operands, parameters)
        return run_conditional_steps(cond_fn, body_fn, step_count, carry)

    rule: Any = mlir.lower_fun(run_loop, multiple_results=True)
    return rule(context, *operands)


def _lower_gamma(
    original_rule: Callable[..., Any], context: Any, *operands: Any, **parameters: Any
) -> Any:
    """Vectorise the gamma sampler, on which `beta`, `t` and `dirichlet` also depend.

    JAX vectorises it only for its own Threefry keys, and would otherwise loop over the elements.
    """
    key_type, concentration_type = context.avals_in
    if key_type.dtype != KEY_DTYPE or concentration_type.size == 0:
        return original_rule(context, *operands, **parameters)
    vectorised_rule: Any = mlir.lower_fun(_sample_gamma_batch, multiple_results=False)
    return vectorised_rule(context, *operands, **parameters)


def _sample_gamma_batch(
    key: PRNGKeyArray, concentration: Array, *, log_space: bool, **_: Any
) -> Array:
    split_key = partial(jax.random.split, num=math.prod(concentration.shape[key.ndim :]))
    element_keys = jax.vmap(split_key)(key.ravel()).ravel()
    sample_element: Any = partial(_gamma_one, log_space=log_space)
    samples = jax.vmap(sample_element)(element_keys, concentration.ravel())
    return samples.reshape(concentration.shape)
