"""Dask workers on this machine, each with its own cores or GPUs."""

import asyncio
import logging
import os
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import distributed
import jax
from distributed.core import Status

from ...errors import SimulationError
from ...simulation import disk_cache, resources
from ...simulation.machine import CORES_VARIABLE, count_cores

MAX_START_ATTEMPTS = 3
"""Consecutive processes of one worker that may exit before they are ready for work."""

_LOOPBACK = "127.0.0.1"
_SPAWN_POLL_SECONDS = 0.005
_PREALLOCATE_VARIABLE = "XLA_PYTHON_CLIENT_PREALLOCATE"
_FRACTION_VARIABLE = "XLA_CLIENT_MEM_FRACTION"
_LEGACY_FRACTION_VARIABLE = "XLA_PYTHON_CLIENT_MEM_FRACTION"


def init_jax_without_preallocation() -> None:
    """Initialize JAX, if necessary, without preallocating the GPU memory that workers need."""
    with ExitStack() as stack:
        stack.callback(_restore_environment, dict(os.environ))
        os.environ.setdefault(_PREALLOCATE_VARIABLE, "false")
        jax.local_devices()


class _Nanny(distributed.Nanny):
    """Spawns its worker, and every replacement, with `env` already in the environment.

    A worker imports the user's script, which may start JAX, before Dask applies `env`.
    """

    def __init__(self, address: str, spawn_lock: asyncio.Lock, **options: Any) -> None:
        super().__init__(address, **options)
        self._spawn_lock = spawn_lock
        self._worker_variables = options["env"]
        self._is_abandoned = False
        self.start_attempts = 0

    @property
    def has_failed(self) -> bool:
        return self._is_abandoned or self.status in (Status.closed, Status.failed)

    async def instantiate(self) -> Status:
        if self.start_attempts >= MAX_START_ATTEMPTS:
            self._is_abandoned = True
            return Status.failed
        self.start_attempts += 1
        async with self._spawn_lock:  # Held until the child process has inherited os.environ.
            os.environ.update(self._worker_variables)
            startup = asyncio.ensure_future(super().instantiate())
            while not startup.done() and self.pid is None:
                await asyncio.sleep(_SPAWN_POLL_SECONDS)
        return await startup


class LocalWorkers:
    """The nannies are not in SpecCluster's `worker_spec`, because it closes a nanny whose
    replacement worker takes longer than Dask's `lost-worker-timeout` to start."""

    def __init__(self, scheduler_address: str) -> None:
        self.scheduler_address = scheduler_address
        self._nannies: list[_Nanny] = []

    async def start(self, environments: list[dict[str, str]], options: dict[str, Any]) -> None:
        spawn_lock = asyncio.Lock()
        for index, variables in enumerate(environments):
            nanny = _Nanny(self.scheduler_address, spawn_lock, name=index, env=variables, **options)
            self._nannies.append(nanny)
        for result in await asyncio.gather(*self._nannies, return_exceptions=True):
            if isinstance(result, BaseException):
                raise SimulationError(
                    f"A worker failed to start ({result.__cause__ or result}). In a script, call "
                    'run_sweep under `if __name__ == "__main__":`.'
                ) from result

    async def close(self) -> None:
        await asyncio.gather(*(nanny.close() for nanny in self._nannies))

    def check_health(self, ready_addresses: Collection[str]) -> None:
        """Record which workers are ready, and raise if none can become ready again."""
        for nanny in self._nannies:
            if nanny.worker_address in ready_addresses and nanny.is_alive():
                nanny.start_attempts = 0
        if all(nanny.has_failed for nanny in self._nannies):
            raise SimulationError(
                "Every worker has exited, and the replacements failed to start. Finished work is "
                "stored: check the free memory, and run the same command again."
            )


@contextmanager
def start_local_workers(worker_count: int) -> Iterator[LocalWorkers]:
    """Start a scheduler and `worker_count` processes that listen on the loopback interface only."""
    network_options = {"host": _LOOPBACK, "dashboard": False, "dashboard_address": f"{_LOOPBACK}:0"}
    options = network_options | {"nthreads": 1, "memory_limit": 0, "silence_logs": logging.CRITICAL}
    environments = [get_worker_variables(index, worker_count) for index in range(worker_count)]
    scheduler = {"cls": distributed.Scheduler, "options": network_options | {"port": 0}}
    with ExitStack() as stack:
        stack.callback(_restore_environment, dict(os.environ))
        cluster = distributed.SpecCluster(scheduler=scheduler, silence_logs=logging.CRITICAL)
        stack.enter_context(cluster)
        workers = LocalWorkers(cluster.scheduler_address)
        stack.callback(cluster.sync, workers.close)
        cluster.sync(workers.start, environments, options)
        yield workers


def get_worker_variables(index: int, worker_count: int) -> dict[str, str]:
    """Return the environment variables that assign cores and GPUs to worker `index`."""
    variables = {
        CORES_VARIABLE: str(max(count_cores() // worker_count, 1)),
        disk_cache.CACHE_VARIABLE: str(disk_cache.get_directory() or "off"),
    }
    if not resources.is_on_cpu():
        visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        if all(visible_devices):
            gpus = visible_devices
        else:
            gpus = list(map(str, range(jax.local_device_count())))
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[index % len(gpus) :: worker_count])
        variables[_PREALLOCATE_VARIABLE] = "false"
        # jaxlib rejects the two names together, and the workers inherit the user's.
        uses_legacy_name = bool(os.environ.get(_LEGACY_FRACTION_VARIABLE))
        fraction_variable = _LEGACY_FRACTION_VARIABLE if uses_legacy_name else _FRACTION_VARIABLE
        workers_per_gpu = -(-worker_count // len(gpus))
        total_fraction = float(os.environ.get(fraction_variable) or 0.75)
        variables[fraction_variable] = f"{total_fraction / workers_per_gpu:.4g}"
    return variables


def _restore_environment(variables: dict[str, str]) -> None:
    """Dask sets some variables of its workers, such as OMP_NUM_THREADS, in this process too."""
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)
