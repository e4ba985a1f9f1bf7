"""A job with its chunk plan, its executable and that executable's arguments."""

import math
import time
from dataclasses import dataclass, replace
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from .._xla.products import get_local_devices
from ..engines import Rollout
from ..engines.error_messages import explain_tracing_errors
from .chunk_planning import CPU_CACHE_BYTES, ChunkPlan, plan_chunks
from .executables import Executable, get_executable
from .job import JobSpec
from .machine import require_memory
from .resources import detect_hardware
from .seed_program import ChunkProgressCallback, RunInputs, add_lane_axes, list_arrays
from .trace_cache import TraceCache

_MIN_DEVICE_ARRAY_SIZE = 1000
"""An argument this large is transferred once, instead of in every call."""


@dataclass(frozen=True, eq=False)
class CompiledJob:
    """Call its methods under the job's precision."""

    job: JobSpec
    plan: ChunkPlan
    executable: Executable
    inputs: RunInputs
    arguments: list[Any]

    def run_chunk(self, first_replicate: int) -> Rollout:
        """Return the results of `plan.chunk_size` consecutive replicates."""
        stop = first_replicate + self.plan.chunk_size
        replicates = np.arange(first_replicate, stop, dtype="uint32")
        return self.executable.compiled(self.arguments, replicates)

    def run_lanes(self, lane_arguments: list[Any], replicates: Any) -> Rollout:
        """Return the results of `replicates`, each with its own row of `lane_arguments`."""
        arguments = list(self.arguments)
        for index, values in zip(self.job.lane_indices, lane_arguments, strict=True):
            arguments[index] = values
        return self.executable.compiled(arguments, replicates)

    def time_trial(self, task_count: int, N: float) -> float:
        """Return the seconds of a call that stops after `task_count` tasks of `N` rounds."""
        inputs = eqx.tree_at(
            lambda inputs: (inputs.task_limit, inputs.policy.problem.N),
            self.inputs,
            (np.array(task_count, "int32"), np.array(N, self.inputs.policy.problem.N.dtype)),
        )
        arguments = add_lane_axes(list_arrays(inputs), self.job.lane_indices, self.plan.chunk_size)
        replicates = np.arange(self.plan.chunk_size, dtype="uint32")
        start_time = time.perf_counter()
        jax.block_until_ready(self.executable.compiled(arguments, replicates))
        return time.perf_counter() - start_time


def compile_job(
    job: JobSpec,
    traces: TraceCache | None = None,
    on_progress: ChunkProgressCallback | None = None,
) -> CompiledJob:
    """Plan and compile `job`. If it has no trace yet, that comes from `traces`.

    With `on_progress`, the program reports its tasks during a call, and is never cached.
    """
    lane_indices = job.lane_indices
    if job.batch is not None:
        job = job.select_all_cells()
    with job.options.use_precision(), explain_tracing_errors(job.policy, job.longest_env):
        inputs = job.build_inputs()
        trace = job.trace or (traces or TraceCache()).get_trace(inputs)
        hardware = detect_hardware()
        plan = plan_chunks(job, trace, hardware)
        # Asking the system for its free memory takes as long as a small job.
        if hardware.is_cpu and plan.bytes_per_seed > CPU_CACHE_BYTES:
            require_memory(plan.bytes_per_seed, "One seed", "Lower d, or in parallel tau.")

        mesh = None
        if plan.device_count > 1:
            mesh = Mesh(np.array(get_local_devices()[: plan.device_count]), "seeds")
        executable = get_executable(trace, inputs, plan.chunk_size, mesh, on_progress, lane_indices)
        if hardware.is_cpu:
            call_count = min(plan.thread_count, math.ceil(job.lane_count / plan.chunk_size))
            subject = f"{type(inputs.policy).__name__} at d = {inputs.policy.problem.d}"
            fix = "Lower d, r or K, or in parallel tau."
            require_memory(executable.working_bytes * call_count, subject, fix)

        arguments = [
            array if index in lane_indices else _transfer_shared_array(array, mesh)
            for index, array in enumerate(list_arrays(inputs))
        ]
        arguments = add_lane_axes(arguments, lane_indices, plan.chunk_size)
    return CompiledJob(replace(job, trace=trace), plan, executable, inputs, arguments)


def _transfer_shared_array(array: Any, mesh: Mesh | None) -> Any:
    if mesh is not None:
        return jax.device_put(array, NamedSharding(mesh, PartitionSpec()))
    return jax.device_put(array) if array.size >= _MIN_DEVICE_ARRAY_SIZE else array
