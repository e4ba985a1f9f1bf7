"""Running or resuming a sweep."""

import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import xarray as xr

from ..errors import InputError, RepjaxWarning, SimulationError, as_integer, format_value
from ..simulation.machine import require_memory
from .batches import merge_into_batches
from .cell_errors import CellError
from .execute.local import run_in_process
from .execute.progress import open_progress_bar
from .plan import CellIndex, check_tune_metrics, format_cell_name, make_plan, trace_plan
from .spec import Spec, SpecSource, read_spec
from .store.assemble import assemble_results, estimate_results_bytes, warn_about_tuning
from .store.layout import make_layout
from .store.lock import lock_directory
from .store.output_directory import prepare_directory, require_disk_space, save_layout, save_results
from .store.provenance import record_provenance
from .store.result_chunks import ChunkStore, ResultChunk
from .store.work_hash import WorkHasher
from .tuning import Tuner
from .units import ProgressCallback, Shard, UnitOutcome, UnitResult, WorkUnit, list_pending_units

MAX_WORKERS = 1024
_MAX_LISTED_CELLS = 5

Executor = Callable[[list[WorkUnit], ProgressCallback], Iterator[UnitOutcome]]


def run_sweep(
    spec: SpecSource,
    out: str | os.PathLike[str] | None = None,
    *,
    progress: bool = True,
    workers: int | None = None,
    scheduler: str | None = None,
) -> xr.Dataset:
    """Run every policy of a spec in every cell.

    Args:
        spec: The path of a TOML file, or a dict with the same structure. In a dict, `env` may be
            an environment object, and the lists `policy` and `metrics` may contain objects too.
        out: The output directory. Work is stored there as it finishes, only missing work is
            computed, and the results are written to `results.nc`. With None, nothing is kept.
        progress: Whether to show a progress bar on standard error.
        workers: The number of Dask workers to start on this machine, from 1 to 1024.
        scheduler: The address of a running Dask scheduler, as `tcp://HOST:PORT`. Without this
            or `workers`, the sweep runs in this process.

    Returns:
        The results. `regret` has the dimensions `policy`, one for each axis of the spec, and
        `seed`. An impossible cell is skipped with a warning: it is NaN, and has a `reason`.

    Raises:
        InputError: An argument or the spec is invalid, the results do not fit in memory or on
            the disk, or `out` is unwritable or in use.
        SimulationError: A cell raised or gave NaN. The other cells are run and stored first.

    Examples:
        >>> import repjax
        >>> env = {"name": "subspace", "d": 3, "r": 1, "N": [100, 400], "tau": 2}
        >>> spec = {"seeds": 4, "env": env, "policy": [{"name": "re"}]}
        >>> results = repjax.run_sweep(spec, progress=False)
        >>> dict(results.regret.sizes)
        {'policy': 1, 'N': 2, 'seed': 4}
    """
    executor = create_executor(workers, scheduler)  # First, as the spec's modules may start JAX.
    return run_unsharded(read_spec(spec), out, executor, progress)


def create_executor(workers: int | None, scheduler: str | None) -> Executor:
    if workers is None and scheduler is None:
        return run_in_process
    if workers is not None and scheduler is not None:
        raise InputError(f"workers = {workers} and scheduler are both set. Keep one.")
    if workers is not None:
        workers = as_integer("workers", workers, 1, MAX_WORKERS)
    elif not (isinstance(scheduler, str) and scheduler.strip()):
        raise InputError(
            f"scheduler = {format_value(scheduler)} must be an address: tcp://HOST:PORT."
        )
    from .execute.cluster import run_on_cluster
    from .execute.local_cluster import init_jax_without_preallocation

    init_jax_without_preallocation()
    return partial(run_on_cluster, worker_count=workers, scheduler_address=scheduler)


def run_unsharded(
    spec: Spec, out: str | os.PathLike[str] | None, executor: Executor, show_progress: bool
) -> xr.Dataset:
    fix = "Use fewer seeds or cells."
    min_bytes = estimate_results_bytes(spec.cell_count, spec.options.seeds, checkpoint_count=1)
    require_memory(min_bytes, "The results", fix)
    sweep = Sweep(spec)
    require_memory(sweep.results_bytes, "The results", fix)

    is_persistent = out is not None
    path_context = (
        tempfile.TemporaryDirectory(prefix="repjax-") if out is None else nullcontext(out)
    )
    with path_context as path, lock_directory(path) as directory:
        store = sweep.compute_pending(directory, Shard(), executor, show_progress, is_persistent)
        results = assemble_results(sweep.layout, store)
        if is_persistent:
            save_results(directory, results)
    warn_about_tuning(results)
    sweep.raise_failures(directory if is_persistent else None)
    return results


def run_shard(spec: Spec, out: Path, executor: Executor, shard: Shard) -> None:
    sweep = Sweep(spec)
    if sweep.hasher.non_reusable_names and shard.total > 1:
        raise InputError(
            f"{sweep.non_reusable_message}, and shards cannot be merged. Leave out --shard."
        )
    with lock_directory(out) as directory:
        sweep.compute_pending(directory, shard, executor, show_progress=True, is_persistent=True)
    sweep.raise_failures(directory)


class Sweep:
    """A validated spec with its plan, its work hashes and the cells that have failed so far."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.plan = trace_plan(make_plan(spec))
        check_tune_metrics(spec, self.plan)
        self.hasher = WorkHasher()
        self.hashes = self.hasher.hash_plan(self.plan, spec)
        self.layout = make_layout(spec, self.plan, self.hashes)
        self.failed = dict(self.plan.failed)

    @property
    def results_bytes(self) -> int:
        checkpoint_count = self.layout.sizes["checkpoint"]
        seed_count = self.spec.options.seeds
        return estimate_results_bytes(self.spec.cell_count, seed_count, checkpoint_count)

    @property
    def non_reusable_message(self) -> str:
        names = ", ".join(sorted(self.hasher.non_reusable_names))
        return (
            f"{names} calls out of JAX, as a callback does. "
            "Changes to that code cannot be detected, so its work is never reused"
        )

    def estimate_disk_bytes(self, units: list[WorkUnit], shard: Shard) -> float:
        """Estimate the size of the units' chunks, plus `results.nc` unless this is a shard."""
        run_count = sum(len(unit.seeds) * len(unit.work_hashes) for unit in units)
        pending_fraction = run_count / self.spec.options.seeds / self.spec.cell_count
        results_file_count = 1 if shard.total == 1 else 0
        return self.results_bytes * (pending_fraction / 2 + results_file_count)

    def compute_pending(
        self,
        directory: Path,
        shard: Shard,
        executor: Executor,
        show_progress: bool,
        is_persistent: bool,
    ) -> ChunkStore:
        """Compute and store what `directory` lacks. It outlives the sweep if `is_persistent`."""
        store = ChunkStore(directory)
        units = list_pending_units(self.plan, self.hashes, store, shard)
        tuner = Tuner(self.spec, self.hasher, store)
        trials = tuner.list_trials(units)
        require_disk_space(directory, self.estimate_disk_bytes(trials + units, shard))
        if self.plan.skipped:
            message = self._format_cell_list("Skipped", self.plan.skipped)
            warnings.warn(message, RepjaxWarning, stacklevel=4)
        if is_persistent:
            if self.hasher.non_reusable_names:
                warnings.warn(f"{self.non_reusable_message}.", RepjaxWarning, stacklevel=4)
            prepare_directory(directory, self.layout)
            record_provenance(directory, self.spec, self.plan, self.layout)
        store.warn_about_damage(quarantine=True)
        if show_progress:
            self._print_pending_count(units, shard)

        errors_by_hash: dict[str, CellError] = {}

        def run_and_store(units: list[WorkUnit]) -> None:
            units = merge_into_batches(units)
            with (
                open_progress_bar(self.spec, units, show_progress) as on_progress,
                closing(executor(units, on_progress)) as outcomes,  # type: ignore[type-var]
            ):
                for unit, outcome in outcomes:
                    if not isinstance(outcome, UnitResult):
                        errors_by_hash.update(dict.fromkeys(unit.work_hashes, outcome))
                        continue
                    for work_hash, summary in zip(unit.work_hashes, outcome.summaries, strict=True):
                        if isinstance(summary, CellError):
                            errors_by_hash[work_hash] = summary
                            continue
                        choice = tuner.choices.get(work_hash)
                        store.add_chunk(ResultChunk(work_hash, summary, outcome.device, choice))

        if trials and show_progress:
            tuning_seed_count = self.spec.tuning_options.seeds
            print(f"Tuning first, on {tuning_seed_count:,} other seeds.", file=sys.stderr)
        run_and_store(trials)
        run_and_store(list(tuner.resolve_units(units, errors_by_hash)))
        self._record_failures(errors_by_hash)
        if is_persistent and errors_by_hash:
            save_layout(directory, self.layout)
        return store

    def raise_failures(self, directory: Path | None) -> None:
        """Raise if any cell has failed. `directory` is where the others are stored."""
        if not self.failed:
            return
        message = self._format_cell_list("Failed in", self.failed)
        if directory:
            message += f'\nThe other cells are stored in "{directory}".'
        if all(isinstance(error, InputError) for error in self.failed.values()):
            raise InputError(message)
        raise SimulationError(message)

    def _record_failures(self, errors_by_hash: dict[str, CellError]) -> None:
        for cell_index, work_hash in self.hashes.items():
            if work_hash in errors_by_hash:
                self.failed[cell_index] = errors_by_hash[work_hash]
        for cell_index, error in self.failed.items():
            self.layout.reason.values[cell_index] = str(error)

    def _print_pending_count(self, units: list[WorkUnit], shard: Shard) -> None:
        pending_hashes = {work_hash for unit in units for work_hash in unit.work_hashes}
        pending_count = sum(work_hash in pending_hashes for work_hash in self.hashes.values())
        cell_count = len(self.hashes)
        if pending_count < cell_count:
            status = "stored" if shard.total == 1 else "stored, or other shards'"
            print(
                f"{pending_count:,} of {cell_count:,} cells to compute; the rest are {status}.",
                file=sys.stderr,
            )

    def _format_cell_list(self, verb: str, reasons: Mapping[CellIndex, Any]) -> str:
        lines = [f"{verb} {len(reasons):,} of the cells:"]
        for cell_index in sorted(reasons)[:_MAX_LISTED_CELLS]:
            lines.append(f"  {format_cell_name(self.spec, cell_index)}: {reasons[cell_index]}")
        if len(reasons) > _MAX_LISTED_CELLS:
            lines.append("  and more: the results' variable `reason` lists all.")
        return "\n".join(lines)
