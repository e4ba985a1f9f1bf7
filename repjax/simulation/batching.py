"""Which jobs can share a call, in which each lane is one seed of one job.

Only the arguments that differ between those jobs get a lane axis. The groups depend on the whole
list of jobs, and not on which are still to run, so that a resumed sweep rounds as an uninterrupted
one does.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from .._xla.hashing import hash_array
from .chunk_planning import has_constant_step_count, has_linear_step_count, plan_chunks
from .job import BatchGroup, BatchMembership, JobSpec
from .resources import Hardware
from .seed_program import RunInputs, list_arrays
from .trace_cache import Trace, TraceCache

MIN_GROUP_SIZE = 4
"""Fewer jobs would save less time than compiling a program for them can cost."""
_MIN_JOBS_PER_FULL_CALL = 4
"""A job with so many seeds that fewer fit in the largest chunk wastes few lanes on its own."""
_MAX_LANE_ARGUMENT_SIZE = 1024
"""A larger array, such as a table of features, is never copied for each lane."""


class _TracedJob(NamedTuple):
    position: int
    job: JobSpec
    lane_arguments: list[Any]
    """Each of the program's arguments, or None for one that all lanes must share."""


def trace_and_group_jobs(jobs: Sequence[JobSpec]) -> list[JobSpec]:
    """Return `jobs` with their `trace`, and with a `batch` if they can share calls.

    All `jobs` have the same options.
    """
    traces = TraceCache()
    groups: dict[Hashable, list[_TracedJob]] = defaultdict(list)
    for position, job in enumerate(jobs):
        with job.options.use_precision():
            inputs = job.build_inputs()
            trace = traces.get_trace(inputs)
        arguments = list_arrays(inputs)
        can_share = len(jobs) >= MIN_GROUP_SIZE and _can_share_calls(job, trace)
        group_key = _build_group_key(job, trace, inputs, arguments) if can_share else position
        lane_arguments = [x if _can_vary(x) else None for x in arguments]
        groups[group_key].append(_TracedJob(position, replace(job, trace=trace), lane_arguments))

    grouped_jobs = list(jobs)
    for members in groups.values():
        for member, batch in zip(members, _list_memberships(members), strict=True):
            grouped_jobs[member.position] = replace(member.job, batch=batch)
    return grouped_jobs


def unbatch_if_large(job: JobSpec, hardware: Hardware) -> JobSpec:
    """Return `job`, without its `batch` if its own seeds fill a call well enough.

    Grouping cannot decide this, since tuning runs the same jobs on another number of seeds.
    """
    if job.batch is None or job.trace is None:
        return job
    seed_count = job.options.seeds
    if seed_count * _MIN_JOBS_PER_FULL_CALL <= hardware.max_chunk_size:
        chunk_size = plan_chunks(job, job.trace, hardware).chunk_size
        if chunk_size >= 2 * seed_count:
            return job
    return replace(job, batch=None)


def _can_share_calls(job: JobSpec, trace: Trace) -> bool:
    """Lanes wait for the longest, so the number of steps must be known in advance.

    A callback may raise or have effects, which one job's lanes must not impose on another's.
    A user's batching rule may assume that parameters are the same in all lanes.
    """
    if not trace.is_reusable or trace.has_custom_rules:
        return False
    return has_linear_step_count(job) or has_constant_step_count(job)


def _can_vary(argument: Any) -> bool:
    """Integers are left out, since they set schedules.

    With `seqrepl`'s cycle length differing between lanes, a lane takes 16 times as long.
    """
    return argument.size <= _MAX_LANE_ARGUMENT_SIZE and jnp.issubdtype(argument.dtype, jnp.floating)


def _build_group_key(
    job: JobSpec, trace: Trace, inputs: RunInputs, arguments: list[Any]
) -> Hashable:
    """A loop is fastest if all lanes share its counter.

    So the jobs of a group have the same tasks and checkpoints, and on the round engine the same N.
    """
    N = None if has_constant_step_count(job) else float(inputs.policy.problem.N)
    shared_values = (x.shape if _can_vary(x) else hash_array(x) for x in arguments)
    return trace.cache_key, N, inputs.checkpoints.tobytes(), *shared_values


def _list_memberships(members: list[_TracedJob]) -> list[BatchMembership | None]:
    if len(members) < MIN_GROUP_SIZE:
        return [None] * len(members)
    columns = zip(*(member.lane_arguments for member in members), strict=True)
    lane_indices = tuple(
        index
        for index, values in enumerate(columns)
        if values[0] is not None and len({np.asarray(x).tobytes() for x in values}) > 1
    )
    group = BatchGroup(lane_indices, job_count=len(members))
    return [
        BatchMembership(group, tuple(np.asarray(member.lane_arguments[i]) for i in lane_indices))
        for member in members
    ]
