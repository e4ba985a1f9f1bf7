"""The dry run: a sweep's cells, time, memory and disk space, estimated from short trials."""

import time
from collections import defaultdict
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd

from ..errors import format_duration
from ..simulation import JobSpec, compile_job, disk_cache
from ..simulation.batching import unbatch_if_large
from ..simulation.machine import count_cores, get_free_memory
from ..simulation.resources import Hardware, detect_hardware
from ..simulation.runtime_estimation import RuntimeModel, build_runtime_models
from .cell_errors import CellError, to_cell_error
from .plan import CellIndex, format_cell_name
from .run import Sweep
from .spec import Spec
from .store.result_chunks import ChunkStore
from .tuning import Tuner
from .units import BATCHED_OVERHEAD_SECONDS, OVERHEAD_SECONDS, Shard, WorkUnit, list_pending_units

_PROCESS_BYTES = 6e8
"""JAX, the other libraries and the running chunks."""
_PROGRAM_BYTES = 4e7


def format_dry_run(spec: Spec, output_directory: Path | None, shard: Shard) -> str:
    """Return a row for each policy and cell, then the totals. No file is written.

    A tuned cell's time is that of its trials plus the mean over its candidates.
    """
    sweep = Sweep(spec)
    store = ChunkStore(output_directory)
    units = list_pending_units(sweep.plan, sweep.hashes, store, shard)
    units += Tuner(spec, sweep.hasher, store).list_trials(units)

    jobs_by_shape: dict[Hashable, list[JobSpec]] = defaultdict(list)
    hardware = detect_hardware()
    possible_jobs = [_list_possible_jobs(unit, hardware) for unit in units]
    for jobs in possible_jobs:
        for job in jobs:
            jobs_by_shape[job.shape_key].append(job)
    models, compile_seconds = _measure_runtime_models(list(jobs_by_shape.values()))

    seed_counts: dict[CellIndex, int] = defaultdict(int)
    cell_seconds: dict[CellIndex, float] = defaultdict(float)
    for unit, jobs in zip(units, possible_jobs, strict=True):
        for cell_index in unit.cell_indices:
            seed_counts[cell_index] += len(unit.seeds)
        longest_cell = unit.cell_indices[-1]  # The other cells are prefixes of its run.
        for job in jobs:
            model = models[job]
            if isinstance(model, RuntimeModel):
                job_seconds = model.predict_seconds(job, len(unit.seeds))
                job_seconds += BATCHED_OVERHEAD_SECONDS if job.batch else OVERHEAD_SECONDS
                cell_seconds[longest_cell] += job_seconds / len(jobs)
            else:
                sweep.layout.reason.values[longest_cell] = str(model)

    table = _format_cell_table(sweep, seed_counts, cell_seconds)
    pending_count = sum(map(bool, seed_counts.values()))
    program_count = len(jobs_by_shape)
    total_seconds = sum(cell_seconds.values()) + compile_seconds
    results_bytes = sweep.results_bytes if shard.total == 1 else 0
    memory_bytes = _PROCESS_BYTES + _PROGRAM_BYTES * program_count + results_bytes
    free_bytes = get_free_memory()
    return "\n".join(
        [
            table,
            "",
            f"Cells:  {spec.cell_count:,}, of which {pending_count:,} are to run",
            f"Time:   roughly {format_duration(total_seconds)} on this machine, with "
            f"{format_duration(compile_seconds)} of compiling (programs: {program_count:,})",
            f"Memory: about {_format_bytes(memory_bytes)}; {_format_bytes(free_bytes)} are free",
            f"Disk:   up to {_format_bytes(sweep.estimate_disk_bytes(units, shard))}",
        ]
    )


def _list_possible_jobs(unit: WorkUnit, hardware: Hardware) -> list[JobSpec]:
    """Before tuning, each candidate is equally likely to run."""
    jobs = [candidate.job for candidate in unit.candidates] or [unit.job]
    return [unbatch_if_large(job, hardware) for job in jobs]


def _measure_runtime_models(
    job_groups: list[list[JobSpec]],
) -> tuple[dict[JobSpec, RuntimeModel | CellError], float]:
    """Return each job's runtime model, and the seconds that the real run will spend compiling.

    The jobs in each of `job_groups` have one shape.
    """
    start_time = time.perf_counter()
    with ThreadPoolExecutor(min(count_cores(), 4)) as pool:
        compilations = [
            pool.submit(compile_job, max(jobs, key=lambda job: job.length_key))
            for jobs in job_groups
        ]
    compile_seconds = 0 if disk_cache.get_directory() else time.perf_counter() - start_time
    models: dict[JobSpec, RuntimeModel | CellError] = {}
    for jobs, compilation in zip(job_groups, compilations, strict=True):
        if error := compilation.exception():
            models |= dict.fromkeys(jobs, to_cell_error(error))
        else:
            models |= build_runtime_models(jobs)
    return models, compile_seconds


def _format_cell_table(
    sweep: Sweep, seed_counts: dict[CellIndex, int], cell_seconds: dict[CellIndex, float]
) -> str:
    reasons = sweep.layout.reason.values
    rows = [
        (
            format_cell_name(sweep.spec, cell_index),
            engine or "-",
            f"{seed_counts.get(cell_index, 0):,}",
            f"{cell_seconds.get(cell_index, 0):,.2f}",
            reasons[cell_index],
        )
        for cell_index, engine in np.ndenumerate(sweep.layout.engine.values)
    ]
    table = pd.DataFrame(rows, columns=["cell", "engine", "seeds to run", "seconds", "note"])
    if not table.note.any():
        table = table.drop(columns="note")
    return table.to_string(index=False)


def _format_bytes(byte_count: float) -> str:
    return f"{byte_count / 1e9:,.1f} GB" if byte_count >= 1e8 else f"{byte_count / 1e6:.1f} MB"
