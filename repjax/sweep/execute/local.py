"""Running units in this process."""

import time
from collections import defaultdict
from collections.abc import Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import islice, takewhile
from threading import Event

from ...simulation import CompiledJob, JobSpec, compile_job, resources, run_chunks
from ...simulation.machine import count_cores, limit_blas_threads
from ...simulation.resources import create_thread_pool
from ...simulation.runtime_estimation import warn_if_slow
from ...simulation.seed_summary import SeedSummary, join_summaries
from ..batches import start_batch
from ..cell_errors import to_cell_error
from ..units import ProgressCallback, UnitOutcome, UnitResult, WorkUnit

SAVE_INTERVAL_SECONDS = 10.0
"""A long unit yields its finished seeds this often, so that a crash loses little work."""

_LOOKAHEAD = 4
"""The maximum number of shapes that compile in advance, and of short units that run at once."""
_SHORT_UNIT_SECONDS = 5.0
"""On one core."""


def run_in_process(units: list[WorkUnit], on_progress: ProgressCallback) -> Iterator[UnitOutcome]:
    # Ordering by environment interleaves cheap and costly policies, so that the throughput so far
    # predicts the remaining time.
    ordered_units = sorted(units, key=lambda unit: unit.cell_indices[0][1:])
    pipeline = _UnitPipeline(ordered_units, on_progress)
    blas_limit = limit_blas_threads()
    try:
        for index, unit in enumerate(ordered_units):
            startup = pipeline.advance_to(index)
            try:
                yield from startup.result()
            except Warning:  # The user has turned warnings into errors.
                raise
            except Exception as error:
                yield unit, to_cell_error(error)
    finally:
        blas_limit.restore_original_limits()
        pipeline.close()


class _UnitPipeline:
    """Compiles and starts units in order, ahead of the unit whose results are being consumed.

    The main thread calls `advance_to` and `close`. It never compiles, because it must remain able
    to handle signals. The private methods run on the single thread of `_start_pool`.
    """

    def __init__(self, units: list[WorkUnit], on_progress: ProgressCallback) -> None:
        self._units = units
        self._on_progress = on_progress
        self._shape_groups = _group_by_shape(units)
        self._unsubmitted_groups = iter(self._shape_groups)

        self._compile_pool = create_thread_pool(min(count_cores(), _LOOKAHEAD))
        self._start_pool = create_thread_pool(1)
        self._chunk_pools: dict[int, ThreadPoolExecutor] = {}
        """By thread count."""

        self._compilations: dict[int, Future[CompiledJob]] = {}
        self._startups: dict[int, Future[Iterator[UnitOutcome]]] = {}
        self._predecessors_finished = [Event() for _ in units]
        """These three are indexed by unit."""

        self._estimated_seconds = 0.0
        self._call_seconds: dict[JobSpec, float] = {}

    def advance_to(self, index: int) -> Future[Iterator[UnitOutcome]]:
        """Return the future results of unit `index`. All earlier units must have finished."""
        self._predecessors_finished[index].set()
        # Short units start early, so that no core is idle while results are stored.
        window = self._units[index : index + _LOOKAHEAD]
        short_units = takewhile(lambda unit: unit.estimated_seconds < _SHORT_UNIT_SECONDS, window)
        start_count = max(len(list(short_units)), 1)
        for next_index in range(index, index + start_count):
            if next_index not in self._startups:
                self._startups[next_index] = self._start_pool.submit(self._start_unit, next_index)
        return self._startups.pop(index)

    def close(self) -> None:
        """Unblock the start thread and cancel queued work, without waiting for running work."""
        for event in self._predecessors_finished:
            event.set()
        for pool in (self._compile_pool, self._start_pool, *self._chunk_pools.values()):
            pool.shutdown(wait=False, cancel_futures=True)

    def _start_unit(self, index: int) -> Iterator[UnitOutcome]:
        unit = self._units[index]
        self._submit_compilations()
        if index in self._shape_groups:
            self._estimate_group_runtime(index)
        compiled = compile_job(unit.job)
        if unit.members:
            pool = self._get_chunk_pool(compiled.plan.thread_count)
            return self._report_calls(unit, start_batch(compiled, unit.members, pool))
        chunks = run_chunks(
            compiled,
            unit.seeds,
            partial(self._on_progress, unit),
            self._get_chunk_pool,
            self._call_seconds.get(unit.job, 0),
        )
        return _join_chunks_periodically(unit, chunks)

    def _report_calls(self, batch: WorkUnit, calls: Iterator[UnitOutcome]) -> Iterator[UnitOutcome]:
        for members, result in calls:
            self._on_progress(batch, len(members.seeds))
            yield members, result

    def _submit_compilations(self) -> None:
        """Compile the longest job of each upcoming shape, up to `_LOOKAHEAD` shapes."""
        for first_index in islice(self._unsubmitted_groups, _LOOKAHEAD - len(self._compilations)):
            jobs = [unit.job for unit in self._shape_groups[first_index]]
            longest_job = max(jobs, key=lambda job: job.length_key)
            self._compilations[first_index] = self._compile_pool.submit(compile_job, longest_job)

    def _estimate_group_runtime(self, first_index: int) -> None:
        """Wait for the shape's compilation, and warn if its units will take long."""
        longest_job = self._compilations.pop(first_index).result()
        finished = self._predecessors_finished[first_index]
        wait_until_idle = None if finished.is_set() else finished.wait
        workload = [
            (member.job, len(member.seeds))
            for unit in self._shape_groups[first_index]
            for member in unit.members or [unit]
        ]
        estimate = warn_if_slow(longest_job, workload, self._estimated_seconds, wait_until_idle)
        self._estimated_seconds = estimate.total_seconds
        self._call_seconds.update(estimate.call_seconds)

    def _get_chunk_pool(self, thread_count: int) -> ThreadPoolExecutor:
        return self._chunk_pools.setdefault(thread_count, create_thread_pool(thread_count))


def _group_by_shape(units: list[WorkUnit]) -> dict[int, list[WorkUnit]]:
    """Return the units of each shape, by the index of the first of them."""
    first_indices: dict[Hashable, int] = {}
    groups = defaultdict(list)
    for index, unit in enumerate(units):
        first_index = first_indices.setdefault(unit.job.shape_key, index)
        groups[first_index].append(unit)
    return dict(groups)


def _join_chunks_periodically(
    unit: WorkUnit, chunks: Iterator[SeedSummary]
) -> Iterator[UnitOutcome]:
    for first_chunk in chunks:
        summary = join_summaries(_take_chunks_until_deadline(first_chunk, chunks))
        yield unit, UnitResult(unit.job.split_summary(summary), resources.get_device_name())


def _take_chunks_until_deadline(
    first_chunk: SeedSummary, remaining_chunks: Iterator[SeedSummary]
) -> Iterator[SeedSummary]:
    """Yield `first_chunk`, then `remaining_chunks` until SAVE_INTERVAL_SECONDS have elapsed."""
    deadline = time.monotonic() + SAVE_INTERVAL_SECONDS
    yield first_chunk
    while time.monotonic() < deadline and (chunk := next(remaining_chunks, None)):
        yield chunk
