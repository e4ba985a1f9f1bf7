"""Serialization of a compiled program, for the same kind of device."""

import functools
from typing import Any

import jax
import numpy as np
from jax.experimental import serialize_executable

from .products import get_local_devices


def serialize_program(compiled: jax.stages.Compiled) -> Any:
    return serialize_executable.serialize(compiled)


def deserialize_program(serialized: Any) -> jax.stages.Compiled:
    _load_lapack()
    devices = get_local_devices()[:1]
    return serialize_executable.deserialize_and_load(*serialized, execution_devices=devices)  # type: ignore[misc]


@functools.cache
def _load_lapack() -> None:
    """Load LAPACK by lowering a call to it, without which a deserialized call can segfault.

    JAX 0.11.2 needs this. In JAX 0.12.2, a deserialized `cholesky` runs without it.
    """
    jax.jit(jax.lax.linalg.cholesky).lower(np.eye(2, dtype="float32"))
