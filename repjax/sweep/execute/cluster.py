"""Running units on dask.distributed. The client stores the results, so no disk is shared."""

import asyncio
import time
from collections import deque
from collections.abc import Collection, Iterator
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from contextlib import ExitStack, closing, contextmanager
from typing import Any, NamedTuple

from ...errors import InputError, SimulationError
from ...simulation.result_schema import get_versions
from ..sources import collect_module_sources, find_user_classes
from ..units import ProgressCallback, UnitOutcome, WorkUnit
from .dispatch import Dispatcher

try:
    import distributed
except ImportError as error:
    raise InputError(
        'Workers need dask.distributed. In the clone of repjax, run: pip install ".[cluster]"'
    ) from error

from . import worker
from .local_cluster import LocalWorkers, start_local_workers
from .pickling import serialize_unit

MAX_SUBMISSIONS = 4
"""A unit fails once this many of its submissions were lost with their workers."""

_POLL_SECONDS = 1.0
_CONNECT_SECONDS = 10
_WORKERS_DIED_MESSAGE = "Every worker that ran it died, perhaps for lack of memory."


class _Submission(NamedTuple):
    unit: WorkUnit
    address: str
    attempt: int
    task: distributed.Future
    result: Future[Any]
    """Done only once the result is in this process, where a worker's exit cannot lose it."""


def run_on_cluster(
    units: list[WorkUnit],
    on_progress: ProgressCallback,
    worker_count: int | None,
    scheduler_address: str | None,
) -> Iterator[UnitOutcome]:
    if not units:
        return
    with ExitStack() as stack:
        local_workers = None
        if worker_count is not None:
            local_workers = stack.enter_context(start_local_workers(worker_count))
            scheduler_address = local_workers.scheduler_address
        client = stack.enter_context(_connect_client(scheduler_address))
        try:
            yield from _dispatch_units(client, units, on_progress, local_workers)
        except (OSError, CancelledError) as error:
            raise SimulationError(
                f"The scheduler was lost ({error}). Finished work is stored: start it again, "
                "and run the same command."
            ) from error


def _dispatch_units(
    client: Any,
    units: list[WorkUnit],
    on_progress: ProgressCallback,
    local_workers: LocalWorkers | None,
) -> Iterator[UnitOutcome]:
    """Submit one slice at a time to each worker, and resubmit it elsewhere if the worker exits."""
    components = (
        part
        for unit in units
        for part in (unit.job.policy, unit.job.longest_env, *unit.job.metrics)
    )
    module_sources = collect_module_sources(find_user_classes(components))
    expected_versions = get_versions()
    dispatcher = Dispatcher(units)
    capacities: dict[str, worker.Capacity] = {}
    running: dict[Future[Any], _Submission] = {}
    retries: deque[_Submission] = deque()
    outcomes: list[UnitOutcome] = []
    failed_hashes: set[str] = set()

    def submit_next_unit(address: str) -> None:
        while True:
            unit: WorkUnit | None
            if retries:
                previous = retries.popleft()
                unit = previous.unit
                attempt = previous.attempt + 1
            else:
                unit = dispatcher.take_slice(address, *capacities[address])
                attempt = 1
            if unit is None:
                return
            if unit.work_hashes[0] not in failed_hashes:
                break
            on_progress(unit, len(unit.seeds))
        arguments = (
            expected_versions,
            module_sources,
            unit.job.options,
            serialize_unit(unit),
        )
        task = client.submit(
            worker.run_unit, *arguments, pure=False, workers=[address], allow_other_workers=True
        )
        result = asyncio.run_coroutine_threadsafe(_fetch_result(task), client.loop.asyncio_loop)
        running[result] = _Submission(unit, address, attempt, task, result)

    def record_outcome(unit: WorkUnit, outcome: Any) -> None:
        on_progress(unit, len(unit.seeds))
        outcomes.append((unit, outcome))
        if isinstance(outcome, Exception):
            failed_hashes.update(unit.work_hashes)

    next_poll_time = time.monotonic()
    while dispatcher or retries or running or outcomes:
        if time.monotonic() >= next_poll_time:
            capacities = _poll_capacities(client, capacities)
            next_poll_time = time.monotonic() + _POLL_SECONDS
            dispatcher.drop_absent_workers(set(capacities))
            for submission in _find_lost_submissions(client, running.values(), capacities):
                del running[submission.result]
                submission.task.cancel()
                if submission.attempt < MAX_SUBMISSIONS:
                    retries.append(submission)
                else:
                    record_outcome(submission.unit, SimulationError(_WORKERS_DIED_MESSAGE))
        busy_addresses = {submission.address for submission in running.values()}
        for address in capacities.keys() - busy_addresses:
            submit_next_unit(address)
        yield from outcomes  # After resubmitting, so that workers run while these are stored.
        outcomes.clear()
        if local_workers and (dispatcher or retries or running):
            local_workers.check_health(capacities)
        for result in _wait_for_results(running):
            record_outcome(running.pop(result).unit, result.result())


async def _fetch_result(task: distributed.Future) -> Any:
    """Runs on the client's event loop, since `gather` blocks while a lost result has no worker."""
    try:
        return await task.client.gather(task, asynchronous=True)
    except (OSError, CancelledError):
        raise
    except distributed.KilledWorker:
        return SimulationError(_WORKERS_DIED_MESSAGE)
    except Exception as error:
        return SimulationError(f"{error}.")


def _wait_for_results(results: Collection[Future[Any]]) -> set[Future[Any]]:
    """Return the futures that are done, after at most one polling interval."""
    if not results:
        time.sleep(_POLL_SECONDS / 10)
        return set()
    return wait(results, _POLL_SECONDS, FIRST_COMPLETED).done


def _find_lost_submissions(
    client: Any, submissions: Collection[_Submission], addresses: Collection[str]
) -> list[_Submission]:
    """Return the unfinished submissions whose worker has left, and that no other worker has.

    Dask reassigns a restricted task only to a worker that is running when its own worker exits,
    and never to one that joins later.
    """
    orphans = [submission for submission in submissions if submission.address not in addresses]
    if not orphans:
        return []
    assigned_keys = {key for keys in client.processing().values() for key in keys}
    return [
        orphan
        for orphan in orphans
        if orphan.task.key not in assigned_keys and not orphan.result.done()
    ]


def _poll_capacities(client: Any, cached: dict[str, worker.Capacity]) -> dict[str, worker.Capacity]:
    """Return the capacities of the connected workers, which change under dask-jobqueue."""
    if client.status != "running":
        raise OSError(f"the connection is {client.status}")
    addresses = set(client.nthreads())
    responses = {}
    if new_addresses := sorted(addresses - cached.keys()):
        responses = client.run(worker.get_capacity, workers=new_addresses, on_error="return")
    for address, response in responses.items():
        if isinstance(response, Exception) and not isinstance(response, OSError):
            raise InputError(
                f"The worker at {address} cannot run repjax ({response!r}). Install it there."
            )
    return {
        address: capacity
        for address, capacity in (cached | responses).items()
        if address in addresses and isinstance(capacity, worker.Capacity)
    }


@contextmanager
def _connect_client(scheduler_address: str | None) -> Iterator[Any]:
    try:
        # A client that is given a malformed address hangs when it is closed.
        distributed.comm.get_address_host_port(str(scheduler_address))
        client = distributed.Client(
            scheduler_address, timeout=_CONNECT_SECONDS, set_as_default=False
        )
    except (OSError, ValueError, NotImplementedError) as error:
        raise InputError(
            f'scheduler = "{scheduler_address}" cannot be reached ({error}). Give the address of a '
            "running Dask scheduler, such as tcp://10.0.0.1:8786."
        ) from error
    with closing(client), client.as_current():
        yield client
