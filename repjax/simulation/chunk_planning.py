"""How many seeds go into one call, and how many calls run at once. Everything here is pure."""

import math
from typing import NamedTuple

from .._xla.hoisting import BLOCK_BYTES
from ..protocols import PhasedPolicy
from ..protocols.play_order import PlayOrder
from ..protocols.policy import get_play_order
from .job import JobSpec, count_round_bytes
from .resources import Hardware
from .trace_cache import Trace

CPU_CACHE_BYTES = 2**20
"""The size of one core's cache."""
BYTES_PER_SECOND = 10 * 2**30
"""The memory traffic that one core sustains."""

_NEGLIGIBLE_SEED_TRAFFIC = BYTES_PER_SECOND / 10 / 256
"""256 such seeds take a tenth of a second, which is less than compiling another chunk size."""

_STATE_COPIES = 4
"""The working memory has about this many copies of the state, and one for each task of a tile."""
_BYTES_PER_CHECKPOINT = 256
_BYTES_PER_RECORDED_TASK = 1024
_TEMPORARY_BYTES_PER_FEATURE = 64
"""What a step reads and writes besides the state, for each coordinate of an action or an arm."""
_TILE_BYTES_PER_FEATURE = 32
"""Each task of a tile has about eight vectors of d floats, such as θ and its estimate."""
_HOLD_DECISION_COUNT = 500
"""The typical number of decisions in a task, for a policy that holds its actions."""
_LARGE_TASK_STATE_BYTES = 2**17
"""On the task engine, a smaller state is read too rarely for the cache to limit the chunk."""
_LARGE_BATCH_MINOR_STATE_BYTES = 2**14
_MIN_BATCH_MINOR_CHUNK = 32
"""LLVM would unroll a loop over fewer seeds, and then round differently."""


class SeedCost(NamedTuple):
    """Generous estimates for one seed."""

    memory_bytes: int
    hot_bytes: int = 0
    """What it reads again in every few rounds, and so should stay in the cache."""
    step_traffic: float = math.inf
    """The bytes read and written in one step of every task."""
    step_count: float = 1
    """The typical number of steps in a task."""
    min_chunk_size: int = 16
    """The cache does not make a chunk smaller than this."""


class ChunkPlan(NamedTuple):
    seeds_per_device: int
    device_count: int
    thread_count: int
    """The number of calls that may run at once."""
    bytes_per_seed: int
    max_call_seconds: float
    """A guess from the sizes alone, if every round takes a step."""

    @property
    def chunk_size(self) -> int:
        """The number of seeds in one call, over all devices."""
        return self.seeds_per_device * self.device_count

    @property
    def concurrent_seed_count(self) -> int:
        return self.chunk_size * self.thread_count


def plan_chunks(job: JobSpec, trace: Trace, hardware: Hardware) -> ChunkPlan:
    if job.batch is not None:
        job = job.select_all_cells()
    cost = estimate_seed_cost(job, trace)
    seeds_per_device, worker_count = choose_chunk_size(job.lane_count, cost, hardware)
    if job.batch is not None:  # A batch never divides a job's seeds between calls.
        seeds_per_device = max(seeds_per_device, _round_up_to_power_of_two(job.options.seeds))
    if trace.prefers_batch_minor and hardware.is_cpu:
        seeds_per_device = max(seeds_per_device, _MIN_BATCH_MINOR_CHUNK)
        chunks_in_memory = hardware.memory_budget // (seeds_per_device * cost.memory_bytes)
        worker_count = min(worker_count, max(chunks_in_memory, 1))
    max_step_count = 1 if has_constant_step_count(job) else float(job.bound_policy.problem.N)
    device_count = min(hardware.device_count, worker_count)
    return ChunkPlan(
        seeds_per_device=seeds_per_device,
        device_count=device_count,
        thread_count=worker_count // device_count,
        bytes_per_seed=cost.memory_bytes,
        max_call_seconds=seeds_per_device * cost.step_traffic * max_step_count / BYTES_PER_SECOND,
    )


def has_constant_step_count(job: JobSpec) -> bool:
    """Whether a task takes the same number of steps at any N."""
    policy = job.bound_policy
    return job.engine == "tasks" and isinstance(policy, PhasedPolicy) and not policy.repeating


def has_linear_step_count(job: JobSpec) -> bool:
    """Whether a task takes one step for each of its N rounds."""
    return job.engine == "rounds" and not job.bound_policy._get_capabilities().can_stop


def estimate_seed_cost(job: JobSpec, trace: Trace) -> SeedCost:
    policy = job.bound_policy
    problem = policy.problem
    task_count = int(job.longest_env.total_tasks)
    play_order = get_play_order(policy)
    is_multi_task = play_order is not PlayOrder.SEQUENCE
    tile_size = policy._tile_size if isinstance(policy, PhasedPolicy) else 0

    state_bytes = trace.state_bytes
    if is_multi_task:
        state_bytes += count_round_bytes(problem, task_count, job.options.dtype)
    memory_bytes = (
        (_STATE_COPIES + tile_size) * state_bytes
        + _BYTES_PER_CHECKPOINT * job.padded_checkpoint_count
        + _BYTES_PER_RECORDED_TASK * job.padded_recorded_task_count
    )

    if is_multi_task:
        hot_bytes = state_bytes
    elif job.engine == "rounds" or state_bytes > _LARGE_TASK_STATE_BYTES:
        hot_bytes = state_bytes + BLOCK_BYTES * problem.fresh
    elif trace.prefers_batch_minor:
        hot_bytes = _TILE_BYTES_PER_FEATURE * tile_size * problem.d
    else:
        hot_bytes = 0

    step_bytes = state_bytes + _TEMPORARY_BYTES_PER_FEATURE * problem.d * (1 + (problem.K or 0))
    if job.engine == "rounds":
        step_count = float(problem.N)
    else:
        step_count = 1 if tile_size else min(float(problem.N), _HOLD_DECISION_COUNT)

    if trace.prefers_batch_minor:  # The seeds must fill the vector lanes.
        is_large = is_multi_task or state_bytes > _LARGE_BATCH_MINOR_STATE_BYTES
        min_chunk_size = 32 if is_large else 64
    elif play_order is PlayOrder.PARALLEL:  # The tasks are a batch already.
        min_chunk_size = 1
    else:
        min_chunk_size = 8 if problem._play_order is PlayOrder.ARRIVALS else 16

    step_traffic = step_bytes if is_multi_task else step_bytes * task_count
    return SeedCost(memory_bytes, hot_bytes, step_traffic, step_count, min_chunk_size)


def choose_chunk_size(seed_count: int, cost: SeedCost, hardware: Hardware) -> tuple[int, int]:
    """Return the seeds in a chunk and the number of chunks that run at once.

    The size is a power of two, so that few shapes are compiled.
    """
    max_size = hardware.max_chunk_size
    if hardware.is_cpu:
        cached_seeds = max(CPU_CACHE_BYTES // max(cost.hot_bytes, 1), cost.min_chunk_size)
        max_size = min(max_size, _round_down_to_power_of_two(cached_seeds))
    seeds_in_memory = max(hardware.memory_budget // cost.memory_bytes, 1)
    worker_count = min(hardware.worker_count, seeds_in_memory)
    max_size = min(max_size, _round_down_to_power_of_two(seeds_in_memory // worker_count))

    requested_size = _round_up_to_power_of_two(math.ceil(seed_count / worker_count))
    if cost.step_traffic * cost.step_count <= _NEGLIGIBLE_SEED_TRAFFIC:
        requested_size = max(requested_size, hardware.shared_chunk_size)
    return min(requested_size, max_size), worker_count


def _round_up_to_power_of_two(value: int) -> int:
    return 2 ** math.ceil(math.log2(value))


def _round_down_to_power_of_two(value: int) -> int:
    return 2 ** int(math.log2(value))
