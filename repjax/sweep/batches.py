"""Merging units of few seeds into batches, whose members share calls."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import batched

from ..simulation import CompiledJob, JobSpec
from ..simulation.batch_execution import BatchItem, run_batch_call, split_into_calls
from ..simulation.batching import unbatch_if_large
from ..simulation.chunk_planning import plan_chunks
from ..simulation.job import BatchGroup
from ..simulation.resources import Hardware, detect_hardware, get_device_name
from .units import UnitResult, WorkUnit, create_batch

_MAX_BATCH_SECONDS = 10.0
"""A worker returns a batch only at its end. This is a rough time on one core."""
_MAX_BATCH_MEMBERS = 256


def merge_into_batches(units: list[WorkUnit]) -> list[WorkUnit]:
    """Return `units`, in which those that share calls on this machine are merged."""
    hardware = detect_hardware()
    merged_units = []
    groups: dict[BatchGroup, list[WorkUnit]] = defaultdict(list)
    for unit in units:
        if unit.job.batch is None:
            merged_units.append(unit)
        else:
            groups[unit.job.batch.group].append(unit)
    for members in groups.values():
        job = unbatch_if_large(members[0].job, hardware)
        if job.batch is None:
            merged_units += [unit._replace(job=replace(unit.job, batch=None)) for unit in members]
        else:
            merged_units += map(create_batch, batched(members, _choose_member_count(job, hardware)))
    return merged_units


def start_batch(
    compiled: CompiledJob, members: Sequence[WorkUnit], pool: ThreadPoolExecutor
) -> Iterator[tuple[WorkUnit, UnitResult]]:
    """Submit every call now. Return an iterator over each call's members, with their results."""
    items = [BatchItem(member.job, member.seeds) for member in members]
    calls = list(split_into_calls(items, compiled.plan.chunk_size))
    futures = [pool.submit(run_batch_call, compiled, items[call]) for call in calls]
    return (
        (create_batch(members[call]), UnitResult(future.result(), get_device_name()))
        for call, future in zip(calls, futures, strict=True)
    )


def _choose_member_count(job: JobSpec, hardware: Hardware) -> int:
    """Return a number of units that fills an integer number of calls, and occupies every thread."""
    assert job.trace is not None, "A batched job has been traced."
    plan = plan_chunks(job, job.trace, hardware)
    members_per_call = plan.chunk_size // job.options.seeds
    max_calls_by_time = int(_MAX_BATCH_SECONDS / (job.seed_seconds * plan.chunk_size))
    call_count = min(max_calls_by_time, _MAX_BATCH_MEMBERS // members_per_call)
    return members_per_call * max(call_count, plan.thread_count)
