"""Merging the output directories of one sweep's shards."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import xarray as xr

from ..._config.paths import is_directory, path_exists
from ...errors import InputError, SimulationError
from ...simulation.machine import require_memory
from .assemble import (
    UNFINISHED_REASON,
    assemble_results,
    count_missing_cells,
    estimate_results_bytes,
    warn_about_tuning,
)
from .lock import lock_directory
from .output_directory import (
    describe_version_mismatch,
    load_layout,
    prepare_directory,
    require_disk_space,
    save_results,
)
from .provenance import get_provenance_directory
from .result_chunks import ChunkStore


def merge_shards(shard_directories: Sequence[Path], out: Path) -> xr.Dataset:
    """Copy the shards' work into `out`, and write the results. The shards are not modified."""
    layout = _merge_layouts(shard_directories)
    results_bytes = estimate_results_bytes(
        layout.work_key.size, int(layout.attrs["seeds"]), layout.sizes["checkpoint"]
    )
    require_memory(results_bytes, "The results", "Merge on a machine with more.")
    with lock_directory(out) as directory:
        require_disk_space(directory, 1.5 * results_bytes)
        prepare_directory(directory, layout)
        store = ChunkStore(directory)
        for shard_directory in shard_directories:
            if not shard_directory.samefile(directory):
                _copy_chunks(ChunkStore(shard_directory), store, layout)
                _copy_provenance(shard_directory, directory, layout)
        results = assemble_results(layout, store)
        if not (results.reason == UNFINISHED_REASON).any():
            save_results(directory, results)
    if missing_count := count_missing_cells(results):
        is_missing = (results.reason != "") & ~results.skipped
        raise SimulationError(
            f'"{directory}" lacks {missing_count:,} of its cells, and holds the others. '
            f"The first: {results.reason.values[is_missing][0]}"
        )
    warn_about_tuning(results)
    return results


def _copy_chunks(source: ChunkStore, target: ChunkStore, layout: xr.Dataset) -> None:
    seed_count = int(layout.attrs["seeds"])
    for work_hash in set(layout.work_key.values.flat):
        for chunk in source.read_chunks(work_hash, seed_count):
            target.add_chunk(chunk)
    source.warn_about_damage()


def _copy_provenance(shard_directory: Path, output_directory: Path, layout: xr.Dataset) -> None:
    source = get_provenance_directory(shard_directory, layout)
    target = get_provenance_directory(output_directory, layout)
    if is_directory(source) and not path_exists(target):
        shutil.copytree(source, target)


def _merge_layouts(shard_directories: Sequence[Path]) -> xr.Dataset:
    """Return the first shard's layout, with the failure reasons of all shards."""
    first_directory, *other_directories = shard_directories
    layout = load_layout(first_directory)
    for directory in other_directories:
        other_layout = load_layout(directory)
        if mismatch := describe_version_mismatch(other_layout.attrs, layout.attrs):
            raise InputError(
                f'"{directory}" holds work from {mismatch} as in "{first_directory}". Their random '
                "numbers may differ: run that shard again with the same versions."
            )
        if other_layout.attrs["sweep_id"] != layout.attrs["sweep_id"]:
            raise InputError(
                f'"{directory}" and "{first_directory}" differ in their spec, source or data. '
                "Merge only the shards of one sweep."
            )
        reasons = np.where(layout.reason == "", other_layout.reason, layout.reason)
        layout["reason"] = layout.reason.dims, reasons.astype(object)
    return layout
