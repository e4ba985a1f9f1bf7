"""The work that remains to be computed, and its division into shards."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from ..errors import InputError
from ..simulation import JobSpec
from ..simulation.seed_summary import SeedSummary
from .cell_errors import CellError
from .plan import Candidate, CellIndex, Plan, PlannedJob
from .store.result_chunks import ChunkStore, find_gaps

COMPILE_SECONDS = 6.0
"""A rough time on one core to compile one shape."""
OVERHEAD_SECONDS = 0.03
"""A rough fixed cost of one job."""
BATCHED_OVERHEAD_SECONDS = 0.005
"""The same for a job that shares its calls."""

_SHARD_BLOCK_SIZE = 256
"""Shards divide a cell's seeds at multiples of this."""


class WorkUnit(NamedTuple):
    """Consecutive seeds of a job, with the work hash and the index of each of its cells."""

    job: JobSpec
    seeds: range
    work_hashes: list[str]
    cell_indices: list[CellIndex]
    candidates: tuple[Candidate, ...] = ()
    """If there are any, tuning has yet to replace `job` with one of them."""
    members: Sequence["WorkUnit"] = ()
    """If there are any, this is a batch of them. `job` is the first, and `seeds` counts lanes."""

    @property
    def estimated_seconds(self) -> float:
        return self.job.seed_seconds * len(self.seeds) + OVERHEAD_SECONDS


class UnitResult(NamedTuple):
    summaries: Sequence[SeedSummary | CellError]
    """One for each of the unit's cells. In a batch, a cell can fail alone."""
    device: str


UnitOutcome = tuple[WorkUnit, UnitResult | CellError]
ProgressCallback = Callable[[WorkUnit, float], None]
"""Receives a unit, and the number of its seeds that have finished since the last call."""


class Shard(NamedTuple):
    number: int = 0
    total: int = 1

    @classmethod
    def from_text(cls, text: str) -> "Shard":
        """Parse "i/n". Shard n is shard 0, so that a job array may count from 0 or from 1."""
        match = re.fullmatch(r"(\d{1,6})/(\d{1,6})", text.strip())
        if not match or int(match[2]) < max(int(match[1]), 1):
            raise InputError(f'--shard is "{text}". Write i/n, with i from 1 to n, such as 2/8.')
        total = int(match[2])
        return cls(int(match[1]) % total, total)


def create_batch(members: Sequence[WorkUnit]) -> WorkUnit:
    return WorkUnit(
        job=members[0].job,
        seeds=range(sum(len(member.seeds) for member in members)),
        work_hashes=[work_hash for member in members for work_hash in member.work_hashes],
        cell_indices=[index for member in members for index in member.cell_indices],
        members=members,
    )


def list_pending_units(
    plan: Plan, work_hashes: dict[CellIndex, str], store: ChunkStore, shard: Shard
) -> list[WorkUnit]:
    """Return the work of `shard` that is not in `store`."""
    units = []
    visited = set()  # Two labels may have the same work hash.
    for planned, shard_seeds in _assign_shard_seeds(plan, shard):
        if not shard_seeds:
            continue
        positions_by_gap = defaultdict(list)
        for position, cell_index in enumerate(planned.cell_indices):
            work_hash = work_hashes[cell_index]
            if (work_hash, shard_seeds) in visited:
                continue
            visited.add((work_hash, shard_seeds))
            chunks = store.read_chunks(work_hash, planned.job.options.seeds)
            for gap in find_gaps([chunk.summary.seeds for chunk in chunks], shard_seeds):
                positions_by_gap[gap].append(position)
        for gap, positions in positions_by_gap.items():
            units.append(_create_unit(planned, positions, gap, work_hashes))
    return units


def _create_unit(
    planned: PlannedJob, positions: list[int], seeds: range, work_hashes: dict[CellIndex, str]
) -> WorkUnit:
    """Return the unit for the cells at `positions` within `planned`."""
    cell_indices = [planned.cell_indices[position] for position in positions]
    return WorkUnit(
        job=planned.job.select_cells(positions),
        seeds=seeds,
        work_hashes=[work_hashes[cell_index] for cell_index in cell_indices],
        cell_indices=cell_indices,
        candidates=tuple(
            candidate._replace(job=candidate.job.select_cells(positions))
            for candidate in planned.candidates
        ),
    )


def _assign_shard_seeds(plan: Plan, shard: Shard) -> list[tuple[PlannedJob, range]]:
    """Return each job's seeds in `shard`.

    With the jobs ordered by shape, each shard gets an equal interval of the cumulative cost.
    A tuned job is not divided, so that it is tuned once.
    """
    job_costs = _estimate_job_costs(plan)
    total_cost = sum(cost for _, cost in job_costs)
    shard_bounds = [total_cost * n / shard.total for n in (shard.number, shard.number + 1)]
    preceding_cost = 0.0
    assignments = []
    for planned, cost in job_costs:
        seed_count = planned.job.options.seeds
        block_size = seed_count if planned.candidates else _SHARD_BLOCK_SIZE
        block_count = -(-seed_count // block_size)
        seed_bounds = []
        for bound in shard_bounds:
            fraction = (bound - preceding_cost) / cost
            block_index = max(round(fraction * block_count), 0)
            seed_bounds.append(min(block_index * block_size, seed_count))
        assignments.append((planned, range(*seed_bounds)))
        preceding_cost += cost
    return assignments


def _estimate_job_costs(plan: Plan) -> list[tuple[PlannedJob, float]]:
    """Return each job with its seconds on one core. Jobs of one shape are adjacent."""
    jobs_by_shape: dict[Hashable, list[PlannedJob]] = defaultdict(list)
    for planned in plan.planned_jobs:
        jobs_by_shape[planned.job.shape_key].append(planned)
    job_costs = []
    for group in jobs_by_shape.values():
        for planned in group:
            tuning_factor = 1 + len(planned.candidates) / 4
            run_seconds = planned.job.seed_seconds * planned.job.options.seeds * tuning_factor
            cost = run_seconds + OVERHEAD_SECONDS + COMPILE_SECONDS / len(group)
            job_costs.append((planned, cost))
    return job_costs
