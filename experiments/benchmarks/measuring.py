"""Time and memory measurements for the benchmarks."""

import resource
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import jax

REPEATS = 5


def measure_seconds(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(run())
    return time.perf_counter() - start


def measure_median_seconds(runs: dict[str, Callable[[], Any]]) -> dict[str, float]:
    """Time the `runs` interleaved, so that transient load on the machine slows them equally."""
    repetitions = [
        {name: measure_seconds(run) for name, run in runs.items()} for _ in range(REPEATS)
    ]
    return {
        name: statistics.median(repetition[name] for repetition in repetitions) for name in runs
    }


def get_peak_gigabytes() -> float:
    """Return the peak resident memory of this process so far."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (1e9 if sys.platform == "darwin" else 1e6)
