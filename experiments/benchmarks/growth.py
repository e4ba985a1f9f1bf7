"""How a sweep's time and memory grow with seeds and τ, and the overhead of each cell."""

import multiprocessing
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from measuring import get_peak_gigabytes

import repjax

SIZES = {"W1": (4096, 400), "10× the seeds": (40_960, 400), "10× τ": (4096, 4000)}
REPEATS = 3
SMALL_CELL_COUNT = 100
LARGE_CELL_COUNT = 1100


class SweepCost(NamedTuple):
    wall_seconds: float
    cpu_seconds: float
    """The CPU time of this process, without any workers."""
    result_bytes: float
    disk_bytes: float


def measure_sweep(spec: dict[str, Any], workers: int | None = None) -> SweepCost:
    with tempfile.TemporaryDirectory() as output_directory:
        wall_start = time.perf_counter()
        cpu_start = time.process_time()
        results = repjax.run_sweep(spec, output_directory, progress=False, workers=workers)
        wall_seconds = time.perf_counter() - wall_start
        cpu_seconds = time.process_time() - cpu_start
        disk_bytes = sum(path.stat().st_size for path in Path(output_directory).rglob("*"))
        return SweepCost(wall_seconds, cpu_seconds, results.nbytes, disk_bytes)


def make_w1_spec(seed_count: int, tau: int) -> dict[str, Any]:
    return {
        "seeds": seed_count,
        "env": {"name": "subspace", "tau": tau},
        "policy": [{"name": "seqrepl"}],
    }


def make_trivial_spec(cell_count: int) -> dict[str, Any]:
    """Return a spec whose cells have results of typical size and a negligible run time."""
    env = {"name": "subspace", "d": 1, "r": 1, "tau": 100, "N": list(range(100, 100 + cell_count))}
    return {"seeds": 256, "env": env, "policy": [{"name": "re"}]}


def measure_memory(seed_count: int, tau: int) -> tuple[float, float]:
    """Return the megabytes of results and of peak memory. Call it in a new process."""
    cost = measure_sweep(make_w1_spec(seed_count, tau))
    return cost.result_bytes / 1e6, get_peak_gigabytes() * 1e3


def print_growth() -> None:
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        memories = pool.starmap(measure_memory, SIZES.values(), chunksize=1)
    repetitions = [
        [measure_sweep(make_w1_spec(*size)).wall_seconds for size in SIZES.values()]
        for _ in range(1 + REPEATS)
    ]
    # The first repetition compiles.
    medians = [statistics.median(column) for column in zip(*repetitions[1:], strict=True)]
    for name, seconds, memory_use in zip(SIZES, medians, memories, strict=True):
        result_megabytes, peak_megabytes = memory_use
        print(
            f"{name:14} {seconds:5.2f} s warm, {seconds / medians[0]:4.1f}x;  "
            f"results {result_megabytes:.1f} MB, peak {peak_megabytes:.0f} MB"
        )


def print_cell_overhead() -> None:
    """Print the cost of a cell from the difference of two sweeps, which excludes startup."""
    measure_sweep(make_trivial_spec(1))
    for workers in (None, 1):
        small_cost = measure_sweep(make_trivial_spec(SMALL_CELL_COUNT), workers)
        large_cost = measure_sweep(make_trivial_spec(LARGE_CELL_COUNT), workers)
        extra_cell_count = LARGE_CELL_COUNT - SMALL_CELL_COUNT
        cell_cost = SweepCost._make(np.subtract(large_cost, small_cost) / extra_cell_count)
        print(
            f"A cell {'on a Dask worker' if workers else 'in one process':16}: "
            f"{cell_cost.wall_seconds * 1e3:.0f} ms, "
            f"{cell_cost.cpu_seconds * 1e3:.0f} ms of the command's own CPU; "
            f"results {cell_cost.result_bytes / 1e3:.0f} kB, "
            f"disk {cell_cost.disk_bytes / 1e3:.0f} kB"
        )


if __name__ == "__main__":
    print_growth()
    print_cell_overhead()
