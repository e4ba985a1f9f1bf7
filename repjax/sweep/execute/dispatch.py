"""The assignment of units' seeds to workers."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Hashable

from ..units import COMPILE_SECONDS, WorkUnit

_SLICE_SECONDS = 20.0
"""The target duration of one slice of a unit. A worker returns results only at its end."""


class Dispatcher:
    """Keeps each worker on shapes that it has compiled, while that saves time."""

    def __init__(self, units: list[WorkUnit]) -> None:
        self._queues: dict[Hashable, deque[WorkUnit]] = defaultdict(deque)
        self._queued_seconds: dict[Hashable, float] = defaultdict(float)
        self._compiled_shapes: dict[str, set[Hashable]] = defaultdict(set)
        for unit in units:
            self._queues[unit.job.shape_key].append(unit)
            self._queued_seconds[unit.job.shape_key] += unit.estimated_seconds

    def __bool__(self) -> bool:
        return bool(self._queues)

    def drop_absent_workers(self, present_workers: set[str]) -> None:
        """Remove the workers that have disconnected, so that their shapes are reassigned."""
        for worker in self._compiled_shapes.keys() - present_workers:
            del self._compiled_shapes[worker]

    def take_slice(
        self, worker: str, core_equivalents: float, concurrent_seed_count: int
    ) -> WorkUnit | None:
        """Dequeue the next seeds for `worker`, or return None if it should remain idle."""
        shape = self._choose_shape(worker, core_equivalents)
        if shape is None:
            return None
        self._compiled_shapes[worker].add(shape)
        unit = self._queues[shape].popleft()
        wave_seconds = unit.job.seed_seconds * concurrent_seed_count
        wave_count = max(math.floor(_SLICE_SECONDS * core_equivalents / wave_seconds), 1)
        seed_count = len(unit.seeds) if unit.members else concurrent_seed_count * wave_count
        remainder = unit._replace(seeds=unit.seeds[seed_count:])
        self._queued_seconds[shape] -= unit.estimated_seconds
        if remainder.seeds:
            self._queues[shape].appendleft(remainder)
            self._queued_seconds[shape] += remainder.estimated_seconds
        if not self._queues[shape]:
            del self._queues[shape]
        return unit._replace(seeds=unit.seeds[:seed_count])

    def _choose_shape(self, worker: str, core_equivalents: float) -> Hashable | None:
        for shape in self._compiled_shapes[worker] & self._queues.keys():
            return shape
        worker_counts = Counter(
            shape for shapes in self._compiled_shapes.values() for shape in shapes
        )

        def should_compile(shape: Hashable) -> bool:
            run_seconds = self._queued_seconds[shape] / core_equivalents
            return not worker_counts[shape] or run_seconds >= COMPILE_SECONDS * worker_counts[shape]

        def get_priority(shape: Hashable) -> tuple[bool, float]:
            is_unassigned = not worker_counts[shape]
            return is_unassigned, self._queued_seconds[shape] / (worker_counts[shape] + 1)

        return max(filter(should_compile, self._queues), key=get_priority, default=None)
