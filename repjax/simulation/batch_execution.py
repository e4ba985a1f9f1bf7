"""Running the jobs of one `BatchGroup` in shared calls."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import lax

from .._xla.products import is_on_cpu
from ..engines import Rollout
from ..errors import SimulationError
from .compilation import CompiledJob
from .execution import summarize_and_check
from .job import JobSpec
from .seed_summary import SeedSummary


class BatchItem(NamedTuple):
    job: JobSpec
    seeds: range


def split_into_calls(items: Sequence[BatchItem], lane_count: int) -> Iterator[slice]:
    """Fill calls in order. No item is divided, so its moments do not depend on its lanes."""
    start = 0
    used_lanes = 0
    for index, item in enumerate(items):
        if used_lanes + len(item.seeds) > lane_count:
            yield slice(start, index)
            start = index
            used_lanes = 0
        used_lanes += len(item.seeds)
    yield slice(start, len(items))


def run_batch_call(
    compiled: CompiledJob, items: Sequence[BatchItem]
) -> list[SeedSummary | SimulationError]:
    """Run `items`, which must fit in one call. `compiled` may be any job of their group.

    Returns:
        For each cell of each item, its summary, or the error of a regret that is not finite.
    """
    lane_counts = [len(item.seeds) for item in items]
    first_lanes = np.cumsum([0, *lane_counts[:-1]]).tolist()
    padding = compiled.plan.chunk_size - sum(lane_counts)
    # The padding repeats the last lane, and so prolongs no loop.
    item_indices = np.pad(np.repeat(np.arange(len(items)), lane_counts), (0, padding), "edge")
    replicates = np.concatenate([np.asarray(item.seeds, "uint32") for item in items])
    values_by_item = [item.job.batch.lane_values for item in items if item.job.batch]
    lane_arguments = [np.stack(x)[item_indices] for x in zip(*values_by_item, strict=True)]

    with compiled.job.options.use_precision():
        rollouts = compiled.run_lanes(lane_arguments, np.pad(replicates, (0, padding), "edge"))
        if is_on_cpu():
            rollouts = jax.tree.map(np.asarray, rollouts)
        results = []
        for item, first_lane in zip(items, first_lanes, strict=True):
            results += _summarize_cells(item, _slice_lanes(rollouts, first_lane, len(item.seeds)))
    return results


def _slice_lanes(rollouts: Rollout, first_lane: int, lane_count: int) -> Rollout:
    if isinstance(rollouts.regret, np.ndarray):
        return jax.tree.map(lambda x: x[first_lane : first_lane + lane_count], rollouts)
    # A static slice would compile for each `first_lane`.
    return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, first_lane, lane_count), rollouts)


def _summarize_cells(item: BatchItem, rollouts: Rollout) -> list[SeedSummary | SimulationError]:
    """A batch plays all of a job's cells, whichever of them are selected."""
    job = item.job.select_all_cells()
    try:
        summaries = job.split_summary(summarize_and_check(job, rollouts, item.seeds))
    except SimulationError as error:
        return [error] * len(item.job.cell_positions)
    return [summaries[position] for position in item.job.cell_positions]
