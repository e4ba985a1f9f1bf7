"""Machine code for a chunk of seeds: from this process, from the disk, or compiled now."""

from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from .._xla.options import compile_lowered
from .._xla.products import is_on_cpu
from .._xla.serialization import deserialize_program, serialize_program
from . import disk_cache
from .program_cache import PROGRAM_CACHE
from .seed_program import ChunkProgressCallback, ProgramInputs, is_phase_level, is_tiled
from .trace_cache import Trace


class Executable(NamedTuple):
    compiled: Any
    """Maps `list_arrays(inputs)` and the replicate indices to those replicates' results."""
    working_bytes: int
    """What one call needs besides its arguments and results."""


def get_executable(
    trace: Trace,
    inputs: ProgramInputs,
    chunk_size: int,
    mesh: Mesh | None = None,
    on_progress: ChunkProgressCallback | None = None,
    lane_indices: tuple[int, ...] = (),
) -> Executable:
    batch_minor = trace.prefers_batch_minor and is_on_cpu()

    def compile_executable() -> Executable:
        has_short_sums = is_tiled(inputs) or (is_phase_level(inputs) and not batch_minor)
        program = trace.get_program(inputs, on_progress)
        lowered = program.lower_chunk(
            inputs, chunk_size, mesh, batch_minor=batch_minor, lane_indices=lane_indices
        )
        has_arrivals = inputs.policy.problem.arrivals
        compiled = compile_lowered(lowered, has_short_sums, batch_minor, has_arrivals)
        memory: Any = compiled.memory_analysis()
        return Executable(compiled, memory.temp_size_in_bytes)

    if on_progress is not None:  # The callback is part of the program.
        return compile_executable()
    disk_key = repr((trace.cache_key, chunk_size, is_on_cpu(), batch_minor, lane_indices))
    memory_key = disk_key, mesh, disk_cache.describe_jax_settings(), disk_cache.get_directory()
    executable = PROGRAM_CACHE.get_executable(memory_key)
    if executable is None:
        if trace.is_reusable and mesh is None:
            executable = disk_cache.load_or_compute(
                disk_key, compile_executable, _serialize_executable, _deserialize_executable
            )
        else:
            executable = compile_executable()
        PROGRAM_CACHE.add_executable(memory_key, executable)
    return executable


def _serialize_executable(executable: Executable) -> Any:
    if jax.config.jax_compilation_cache_dir:
        raise ValueError("What JAX loads from its own cache would be stored without its code.")
    return serialize_program(executable.compiled), executable.working_bytes


def _deserialize_executable(stored: Any) -> Executable:
    serialized, working_bytes = stored
    return Executable(deserialize_program(serialized), working_bytes)
