"""Workarounds for the behaviour of JAX's transformations and of the XLA compiler."""

from .jax_patches import install_jax_patches

install_jax_patches()
