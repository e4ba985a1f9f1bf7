"""Shape checks for the public kernels. They run while tracing, and add nothing to a program."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Shaped, jaxtyped

from ..errors import InputError

_NONEMPTY_AXES = {"d", "K", "n"}
_VMAP_ADVICE = "For a batch, use jax.vmap."


def check_shapes(kernel: str, advice: str = _VMAP_ADVICE, /, **arguments: tuple[Any, str]) -> None:
    """Raise InputError unless each argument, given as (value, axes), has a matching shape.

    `axes` is in jaxtyping's notation, such as "K d", or "" for a scalar. Axes of one name must have
    one size in all `arguments`. A value of None is an optional argument that was omitted.
    """
    checked_shapes: list[str] = []
    with jaxtyped("context"):
        for name, (value, axes) in arguments.items():
            if value is None:
                continue
            shape = _get_shape(value)
            annotation: Any = Shaped[jax.ShapeDtypeStruct, axes]
            if not isinstance(jax.ShapeDtypeStruct(shape, "float32"), annotation):
                context = ""
                if checked_shapes and axes:
                    context = f", given {' and '.join(checked_shapes)}"
                raise InputError(
                    f"{kernel}: {name} has shape {shape}, but must be "
                    f"{_format_axes(axes)}{context}. {advice}"
                )
            for axis, size in zip(reversed(axes.split()), reversed(shape), strict=False):
                if size == 0 and axis in _NONEMPTY_AXES:
                    raise InputError(f"{kernel}: {name} has shape {shape}. Use {axis} >= 1.")
            if axes:
                checked_shapes.append(f"{name} {_format_axes(axes)} = {shape}")


def check_key(kernel: str, key: Any) -> None:
    """Raise InputError unless `key` is one PRNG key, typed or as raw uint32 data."""
    dtype = getattr(key, "dtype", None)
    is_typed = dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key)
    is_single_key = key.ndim == 0 if is_typed else dtype == "uint32" and key.ndim == 1
    if not is_single_key:
        raise InputError(
            f"{kernel}: key has shape {_get_shape(key)} and type {dtype or type(key).__name__}, "
            f"but must be one PRNG key, such as jax.random.key(0). {_VMAP_ADVICE}"
        )


def _get_shape(value: Any) -> tuple[int, ...]:
    # NumPy cannot convert a list that contains tracers.
    return jnp.asarray(value).shape if isinstance(value, list | tuple) else np.shape(value)


def _format_axes(axes: str) -> str:
    return f"[{', '.join(axes.split())}]" if axes else "a scalar"
