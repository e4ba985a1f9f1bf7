"""The cores and the memory that this process may use."""

import functools
import os
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import joblib
import psutil
import threadpoolctl

from ..errors import InputError, as_integer

CORES_VARIABLE = "REPJAX_CORES"
"""The environment variable that lowers the number of cores in use."""


def count_cores() -> int:
    if text := os.environ.get(CORES_VARIABLE):
        return as_integer(CORES_VARIABLE, int(text) if text.isdecimal() else repr(text), 1, 4096)
    return joblib.cpu_count()  # Under the affinity mask and any container's quota.


def limit_blas_threads() -> Any:
    """Limit BLAS, which would start threads inside ours, until the result is exited or restored."""
    return _get_threadpool_controller().limit(limits=1, user_api="blas")


@functools.cache
def _get_threadpool_controller() -> threadpoolctl.ThreadpoolController:
    import_module("scipy.linalg")  # JAX calls SciPy's LAPACK, and may not have loaded it yet.
    return threadpoolctl.ThreadpoolController()


def get_free_memory() -> float:
    """Return the free bytes, under any limit from `ulimit`, SLURM or a container."""
    process = psutil.Process()
    usage = process.memory_info()
    candidates = [
        psutil.virtual_memory().available,
        *(limit - usage.rss for limit in _read_cgroup_limits()),
    ]
    if hasattr(psutil, "RLIMIT_AS") and (limit := process.rlimit(psutil.RLIMIT_AS)[0]) > 0:
        candidates.append(limit - usage.vms)
    return max(min(candidates), 0)


def _read_cgroup_limits(root: Path = Path("/")) -> Iterator[int]:
    """Read the limits of this process's cgroup and those above it, in either version.

    Dask's `memory_limit` reads the top level alone, and so misses the limit of a SLURM job.
    """
    groups = ""
    with suppress(OSError):
        groups = (root / "proc/self/cgroup").read_text()
    controllers = {"": ("", "memory.max"), "memory": ("memory", "memory.limit_in_bytes")}
    paths = dict(line.split(":", 2)[1:] for line in groups.splitlines())
    for controller, (mount, name) in controllers.items():
        group = Path(paths.get(controller, "").lstrip("/"))
        for level in (group, *group.parents):
            with (
                suppress(OSError, ValueError),
                open(root / "sys/fs/cgroup" / mount / level / name) as limit,
            ):
                yield int(limit.read())


def get_memory_map_usage() -> float:
    """Return the fraction in use of the memory maps that Linux allows a process; elsewhere 0."""
    try:
        max_count = int(Path("/proc/sys/vm/max_map_count").read_text())
        return Path("/proc/self/maps").read_bytes().count(b"\n") / max_count
    except OSError:
        return 0.0


def require_memory(required_bytes: float, subject: str, fix: str) -> None:
    if required_bytes <= 2**22:  # Asking the system takes as long as a short call.
        return
    free_bytes = get_free_memory()
    if required_bytes > free_bytes:
        raise InputError(
            f"{subject} would need about {required_bytes / 1e9:,.1f} GB of memory, and "
            f"{free_bytes / 1e9:,.1f} GB are free. {fix}"
        )
