"""Running a compiled job's chunks on a pool of threads."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any

import numpy as np

from .._xla.products import get_local_devices
from ..engines import Rollout
from ..engines.error_messages import describe_nan_causes
from ..errors import SimulationError
from ..protocols.play_order import PlayOrder
from .compilation import CompiledJob, compile_job
from .job import JobSpec
from .resources import create_thread_pool
from .result_schema import check_diagnostics
from .seed_summary import SeedSummary, summarize_rollouts

_MAX_INLINE_SECONDS = 0.1
"""A shorter call runs on the caller's thread, which need not stay free to handle a signal."""
_MAX_SILENT_SECONDS = 30
"""A longer call is recompiled to report its tasks as it runs."""
_QUEUED_CHUNKS_PER_THREAD = 4


def run_chunks(
    compiled: CompiledJob,
    seeds: range,
    on_progress: Callable[[float], None] | None = None,
    get_pool: Callable[[int], ThreadPoolExecutor] | None = None,
    call_seconds: float = 0,
) -> Iterator[SeedSummary]:
    """Start the first chunks now, and return an iterator over their results in order.

    Args:
        compiled: The job.
        seeds: The replicates to run.
        on_progress: Receives each further amount of finished work, in seeds.
        get_pool: Returns a shared pool with that many threads, which the caller shuts down.
        call_seconds: The expected time of one call, if it has been measured.
    """
    job = compiled.job
    plan = compiled.plan
    tracker = None
    if on_progress is not None:
        tracker = ProgressTracker(seeds, plan.chunk_size, job.longest_env.total_tasks, on_progress)
        # With several devices, each would report its own part of a call.
        if call_seconds > _MAX_SILENT_SECONDS and len(get_local_devices()) == 1:
            compiled = compile_job(job, on_progress=tracker.update_chunk)
    chunks = (seeds[i : i + plan.chunk_size] for i in range(0, len(seeds), plan.chunk_size))

    is_brief = len(seeds) <= plan.chunk_size and plan.max_call_seconds < _MAX_INLINE_SECONDS
    if tracker is None and is_brief:
        return iter([_run_and_summarize(compiled, seeds)])

    pool = (get_pool or create_thread_pool)(plan.thread_count)
    unsubmitted = (pool.submit(_run_and_summarize, compiled, chunk) for chunk in chunks)
    futures = deque(islice(unsubmitted, _QUEUED_CHUNKS_PER_THREAD * plan.thread_count))

    def iter_results() -> Iterator[SeedSummary]:
        try:
            while futures:
                summary = futures.popleft().result()
                futures.extend(islice(unsubmitted, 1))
                if tracker is not None:
                    tracker.finish_chunk(summary.seeds.start)
                yield summary
        finally:
            for future in futures:
                future.cancel()
            if get_pool is None:
                pool.shutdown(wait=False)

    return iter_results()


class ProgressTracker:
    """Converts each chunk's count of played tasks into increments of finished seeds."""

    def __init__(
        self, seeds: range, chunk_size: int, task_count: int, on_progress: Callable[[float], None]
    ) -> None:
        self._seeds = seeds
        self._chunk_size = chunk_size
        self._task_count = task_count
        self._on_progress = on_progress
        self._played_tasks: dict[int, float] = defaultdict(float)

    def update_chunk(self, first_replicate: Any, played_tasks: Any) -> None:
        first_replicate = int(first_replicate)
        increment = float(played_tasks) - self._played_tasks[first_replicate]
        self._played_tasks[first_replicate] = float(played_tasks)
        seed_count = min(self._chunk_size, self._seeds.stop - first_replicate)
        self._on_progress(seed_count * increment / self._task_count)

    def finish_chunk(self, first_replicate: int) -> None:
        self.update_chunk(first_replicate, self._task_count)


def _run_and_summarize(compiled: CompiledJob, seeds: range) -> SeedSummary:
    with compiled.job.options.use_precision():
        return summarize_and_check(compiled.job, compiled.run_chunk(seeds.start), seeds)


def summarize_and_check(job: JobSpec, rollouts: Rollout, seeds: range) -> SeedSummary:
    """Reduce the `rollouts` of `seeds`. Raise SimulationError for a value that is not finite."""
    check_diagnostics(rollouts.diagnostics.keys(), job.axis_names)
    final_rows = np.array([rows[-1] for rows in job.cell_rows])
    summary = summarize_rollouts(rollouts, seeds, final_rows)
    if not np.isfinite(summary.finals["regret"]).all():
        raise _make_nan_error(job, seeds.start, np.asarray(rollouts.curve))
    for metric in job.metrics:
        values = summary.finals[metric._name]
        if not np.isfinite(values).all():
            offset, cell = np.argwhere(~np.isfinite(values))[0]
            raise SimulationError(
                f"{type(job.policy).__name__} has {metric._name} = {values[offset, cell]} in "
                f"replicate {seeds.start + offset}. Look for a NaN or an infinity in "
                f"{type(metric).__name__}, or a recommendation outside the unit ball or the arms."
            )
    return summary


def _make_nan_error(job: JobSpec, first_replicate: int, curves: Any) -> SimulationError:
    unit = "task" if job.longest_env.problem._play_order is PlayOrder.SEQUENCE else "round"
    offset, row = np.argwhere(~np.isfinite(curves[:, : job.all_checkpoints.size]))[0]
    return SimulationError(
        f"{type(job.policy).__name__} has regret {curves[offset, row]} in replicate "
        f"{first_replicate + offset}, by {unit} {job.all_checkpoints[row]}. "
        + describe_nan_causes(job.policy, job.longest_env)
    )
