"""The code that runs on a Dask worker. It needs repjax installed, and no file of the client's."""

import asyncio
import importlib
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle

from ...errors import InputError
from ...simulation import Options, compile_job, resources, run_chunks
from ...simulation.result_schema import get_versions
from ...simulation.seed_summary import join_summaries
from ..batches import start_batch
from ..cell_errors import CellError, to_cell_error
from ..store.output_directory import describe_version_mismatch
from ..units import UnitResult, WorkUnit


class Capacity(NamedTuple):
    core_equivalents: float
    concurrent_seed_count: int


class _Installation(NamedTuple):
    module_sources: dict[str, bytes]
    directory: tempfile.TemporaryDirectory[str]


_installations: list[_Installation] = []
"""The user modules on `sys.path`. It has at most one element."""


async def get_capacity() -> Capacity:
    return await asyncio.to_thread(
        lambda: Capacity(resources.estimate_core_equivalents(), resources.count_concurrent_seeds())
    )


def run_unit(
    expected_versions: dict[str, Any],
    module_sources: dict[str, bytes],
    options: Options,
    serialized_unit: bytes,
) -> UnitResult | CellError:
    """The unit is unpickled here, after the modules that define its classes are installed."""
    if mismatch := describe_version_mismatch(get_versions(), expected_versions):
        return InputError(f"A worker has {mismatch}. Install the same versions everywhere.")
    try:
        _install_modules(module_sources)
        with options.use_precision():  # Its arrays would otherwise be rounded.
            unit = cloudpickle.loads(serialized_unit)
        return _run_batch(unit) if unit.members else _run_single_job(unit)
    except Exception as error:
        return to_cell_error(error)


def _run_single_job(unit: WorkUnit) -> UnitResult:
    summary = join_summaries(run_chunks(compile_job(unit.job), unit.seeds))
    return UnitResult(unit.job.split_summary(summary), resources.get_device_name())


def _run_batch(batch: WorkUnit) -> UnitResult:
    compiled = compile_job(batch.job)
    with resources.create_thread_pool(compiled.plan.thread_count) as pool:
        calls = start_batch(compiled, batch.members, pool)
        summaries = [summary for _, result in calls for summary in result.summaries]
    return UnitResult(summaries, resources.get_device_name())


def _install_modules(module_sources: dict[str, bytes]) -> None:
    """Make `module_sources` importable, replacing any that an earlier sweep sent."""
    if not module_sources:
        return
    if _installations and _installations[0].module_sources == module_sources:
        return
    for installation in _installations:
        sys.path.remove(installation.directory.name)
    directory = tempfile.TemporaryDirectory(prefix="repjax-")
    for relative_path, source in module_sources.items():
        path = Path(directory.name, relative_path)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(source)
        module_name = relative_path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
        sys.modules.pop(module_name, None)
    _installations[:] = [_Installation(module_sources, directory)]
    sys.path.insert(0, directory.name)
    importlib.invalidate_caches()
