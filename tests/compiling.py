"""Settings under which tests compile less."""

from contextlib import contextmanager

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

from repjax.simulation import resources, seed_program


@contextmanager
def skip_optimiser():
    """Compile without XLA's optimiser, which halves the time."""
    was_disabled = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    try:
        yield
    finally:
        jax.config.update("jax_disable_most_optimizations", was_disabled)


@contextmanager
def compile_quickly():
    """Also skip the seeds-last pass, and give any number of seeds the same program."""
    with skip_optimiser(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(seed_program, "move_seeds_last", lambda function: function)
        patch.setattr(resources, "CPU_CHUNK", 32)
        yield


def set_jax_cache(directory):
    """Set JAX's persistent compilation cache to `directory`. None disables it."""
    jax.config.update("jax_compilation_cache_dir", directory)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    compilation_cache.reset_cache()


@contextmanager
def suspend_jax_cache():
    directory = jax.config.jax_compilation_cache_dir
    set_jax_cache(None)
    try:
        yield
    finally:
        set_jax_cache(directory)
