"""Kernels that are fast outside `jit`, and that add nothing to a traced program."""

import functools
from collections.abc import Callable
from typing import Any, cast

import jax
import numpy as np


def jit_if_eager[F: Callable[..., Any]](*static_names: str) -> Callable[[F], F]:
    """Return a decorator that compiles a function for calls whose arguments are all concrete.

    Called eagerly, a loop with a new closure as its body would be compiled in every call. The
    function must not validate the values of its arguments, which it would then no longer see.
    """

    def decorate_function(function: F) -> F:
        jitted = jax.jit(function, static_argnames=static_names)

        @functools.wraps(function)
        def call_function(*arguments: Any, **keywords: Any) -> Any:
            is_eager = all(map(_is_concrete_numeric, jax.tree.leaves((arguments, keywords))))
            return (jitted if is_eager else function)(*arguments, **keywords)

        return cast(F, call_function)

    return decorate_function


def is_concrete_array(value: Any) -> bool:
    return not isinstance(value, jax.core.Tracer) and isinstance(value, jax.Array)


def _is_concrete_numeric(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return isinstance(value, int | float) or is_concrete_array(value)
