"""The devices and threads on which chunks run."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax

from .._xla.products import get_local_devices, is_on_cpu
from .machine import count_cores

CPU_CHUNK = 256
"""The most seeds in a call on a CPU. One call uses one core."""

GPU_CHUNK = 2**18
"""The most seeds in a call on a GPU: enough that launching kernels and waiting cost little."""

CPU_BUDGET = 2**30
"""Bytes of working memory for all the chunks that run at once."""

_CORES_PER_GPU = 200


class Hardware(NamedTuple):
    """All that `plan_chunks` needs to know about this machine."""

    is_cpu: bool
    device_count: int
    worker_count: int
    """The number of chunks that can run at once."""
    memory_budget: int
    """Bytes for all those chunks."""
    max_chunk_size: int
    shared_chunk_size: int
    """The chunk size to which cheap jobs are padded, so that they share one program."""


def detect_hardware() -> Hardware:
    devices = get_local_devices()
    if is_on_cpu():
        worker_count = max(count_cores(), len(devices))
        return Hardware(True, len(devices), worker_count, CPU_BUDGET, CPU_CHUNK, CPU_CHUNK)
    limits = [(device.memory_stats() or {}).get("bytes_limit", 2**32) for device in devices]
    memory_budget = len(devices) * min(limits) // 2
    return Hardware(False, len(devices), len(devices), memory_budget, GPU_CHUNK, 16 * CPU_CHUNK)


def create_thread_pool(thread_count: int) -> ThreadPoolExecutor:
    """Return a pool whose threads have this thread's `jax.default_device`."""
    device = jax.config.jax_default_device
    return ThreadPoolExecutor(
        thread_count, initializer=lambda: jax.default_device(device).__enter__()
    )


def estimate_core_equivalents() -> float:
    """Estimate this process's throughput in CPU cores."""
    return count_cores() if is_on_cpu() else _CORES_PER_GPU * len(get_local_devices())


def count_concurrent_seeds() -> int:
    """Return the number of seeds that keeps all cores or devices busy for one call."""
    hardware = detect_hardware()
    return hardware.worker_count * hardware.max_chunk_size


def get_device_name() -> str:
    return get_local_devices()[0].device_kind
