"""A sweep's output directory: reading, writing and archiving its plan and its results."""

import hashlib
import itertools
import os
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import xarray as xr

from ..._config.paths import (
    UnreadableFileError,
    is_directory,
    list_directory,
    path_exists,
    wrap_os_errors,
)
from ...errors import InputError, RepjaxWarning
from .assemble import assemble_results, count_missing_cells
from .files import check_format, open_atomic
from .report_files import REPORT_FILES
from .result_chunks import ChunkStore

RESULTS_FILE = "results.nc"
PLAN_FILE = "plan.nc"

_CHECKSUM_MARKER = b"\nrepjax sha256 "
_CHECKSUM_BYTES = 32
_READ_BLOCK_BYTES = 2**24


def require_disk_space(directory: Path, required_bytes: float) -> None:
    free_bytes = shutil.disk_usage(directory).free
    if required_bytes > free_bytes:
        raise InputError(
            f'The results would need about {required_bytes / 1e9:,.2f} GB in "{directory}", and '
            f"{free_bytes / 1e9:,.2f} GB are free. Use fewer seeds or cells, or another disk."
        )


def prepare_directory(directory: Path, layout: xr.Dataset) -> None:
    """Save `layout` in `directory`. Another sweep's results and report move to `previous/`."""
    plan_attributes = _read_attributes(directory / PLAN_FILE)
    results_attributes = _read_attributes(directory / RESULTS_FILE)
    if mismatch := describe_version_mismatch(plan_attributes, layout.attrs):
        warnings.warn(
            f'"{directory}" holds work from {mismatch}. Their numbers may differ, so that work '
            "is kept but not used.",
            RepjaxWarning,
            stacklevel=2,
        )
    has_results = path_exists(directory / RESULTS_FILE, follow_symlinks=False)
    stored_attributes = results_attributes if has_results else plan_attributes
    if stored_attributes.get("sweep_id") != layout.attrs["sweep_id"]:
        _archive_outputs(directory, include_results=True)
    save_layout(directory, layout)


def describe_version_mismatch(actual: dict[Any, Any], expected: dict[Any, Any]) -> str | None:
    for name in ("stream_version", "repjax_version", "jax_version", "source_hash"):
        if name in actual and name in expected and actual[name] != expected[name]:
            return f"{name.replace('_', ' ')} {actual[name]}, not {expected[name]}"
    return None


def save_layout(directory: Path, layout: xr.Dataset) -> None:
    _write_dataset(layout, directory / PLAN_FILE)


def save_results(directory: Path, results: xr.Dataset) -> None:
    if count_missing_cells(results):  # Complete results contain all of this sweep's earlier ones.
        _archive_outputs(directory, include_results=True)
    elif not _has_complete_results(directory):  # Any report describes partial results.
        _archive_outputs(directory, include_results=False)
    _write_dataset(results, directory / RESULTS_FILE)


def _has_complete_results(directory: Path) -> bool:
    try:
        with _open_dataset(directory / RESULTS_FILE, "reason") as results:
            return not count_missing_cells(results)
    except UnreadableFileError:
        raise
    except InputError:
        return False


def _write_dataset(dataset: xr.Dataset, target: Path) -> None:
    # HDF5 does not recover from a failed write, so the file is built in memory.
    content = dataset.to_netcdf(engine="h5netcdf")
    with open_atomic(target) as file:
        file.write(content)
        file.write(_CHECKSUM_MARKER + hashlib.sha256(content).digest())


def _verify_checksum(file: Path) -> None:
    """Verify the checksum that follows the HDF5 data, which HDF5 ignores.

    HDF5's own checksums would not cover strings. A file without a checksum is accepted: it was
    written by another program, or by an earlier release.
    """
    with file.open("rb") as stream:
        content_bytes = file.stat().st_size - len(_CHECKSUM_MARKER) - _CHECKSUM_BYTES
        checksum = hashlib.sha256()
        while (remaining_bytes := content_bytes - stream.tell()) > 0:
            checksum.update(stream.read(min(remaining_bytes, _READ_BLOCK_BYTES)))
        has_checksum = stream.read(len(_CHECKSUM_MARKER)) == _CHECKSUM_MARKER
        if has_checksum and stream.read() != checksum.digest():
            raise ValueError("its checksum is wrong")


def _archive_outputs(directory: Path, include_results: bool) -> None:
    """Move any report to `previous/report-N/`, and the results to `previous/results-N.nc`."""
    archive = directory / "previous"
    used_numbers = {
        Path(name).stem.rpartition("-")[2] for name in list_directory(archive) if "-" in name
    }
    number = next(n for n in itertools.count(1) if str(n) not in used_numbers)
    targets = {name: archive / f"report-{number}" / name for name in REPORT_FILES}
    if include_results:
        targets[RESULTS_FILE] = archive / f"results-{number}.nc"
    # Every path is checked before the first move, so that a read error moves nothing.
    existing_names = [
        name for name in targets if path_exists(directory / name, follow_symlinks=False)
    ]
    for name in existing_names:
        targets[name].parent.mkdir(parents=True, exist_ok=True)
        (directory / name).rename(targets[name])
    with suppress(OSError):  # It remains if it contains the user's files.
        (directory / "figures").rmdir()


def _read_attributes(file: Path) -> dict[Any, Any]:
    """Return a file's attributes, or none if it is missing or damaged."""
    try:
        with _open_dataset(file, "skipped") as dataset:
            return dataset.attrs
    except UnreadableFileError:
        raise
    except InputError:
        return {}


def load(path: str | os.PathLike[str]) -> xr.Dataset:
    """Read the results of a sweep.

    For an unfinished sweep, this warns and returns the finished cells. The others are NaN.

    Args:
        path: The sweep's output directory, or a results file such as its `results.nc`.

    Returns:
        The dataset that `run_sweep` returns, loaded into memory.

    Raises:
        InputError: `path` is missing, unreadable, damaged, in a newer format or not from a sweep,
            or the sweep has no finished cell.

    Examples:
        >>> import tempfile
        >>> import repjax
        >>> env = {"name": "subspace", "d": 3, "r": 1, "N": [100, 400], "tau": 2}
        >>> spec = {"seeds": 4, "env": env, "policy": [{"name": "re"}]}
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     results = repjax.run_sweep(spec, directory, progress=False)
        ...     repjax.load(directory).equals(results)
        True
    """
    path = Path(path)
    if path_exists(path / RESULTS_FILE) or not path_exists(path / PLAN_FILE):
        file = path / RESULTS_FILE if is_directory(path) else path
        with _open_dataset(file, "regret") as results:
            return results.load()
    results = assemble_results(load_layout(path), ChunkStore(path))
    missing_count = count_missing_cells(results)
    cell_count = int((~results.skipped).sum())
    fix = "Run the sweep again to resume it, or merge all its shards."
    if missing_count == cell_count:
        raise InputError(f'"{path}" has no finished cell yet. {fix}')
    if missing_count:
        warnings.warn(
            f'"{path}" lacks {missing_count:,} of its {cell_count:,} cells: see `reason`. {fix}',
            RepjaxWarning,
            stacklevel=2,
        )
    return results


def load_layout(directory: Path) -> xr.Dataset:
    with _open_dataset(directory / PLAN_FILE, "work_key") as layout:
        return layout.load()


@contextmanager
def _open_dataset(file: Path, required_variable: str) -> Iterator[xr.Dataset]:
    if not path_exists(file):
        raise InputError(f'"{file}" does not exist. Give the --out directory of a sweep.')
    try:
        with wrap_os_errors(file):
            _verify_checksum(file)  # First, because a damaged file can crash HDF5.
        with wrap_os_errors(file), xr.open_dataset(file, engine="h5netcdf") as dataset:
            if "format_version" in dataset.attrs:
                check_format(file, dataset.attrs["format_version"])
            if "format_version" not in dataset.attrs or required_variable not in dataset:
                raise InputError(
                    f'"{file}" was not written by a repjax sweep. Give a sweep\'s directory.'
                )
            yield dataset
    except InputError:
        raise
    except (OSError, ValueError, KeyError, RuntimeError) as error:
        raise InputError(
            f'"{file}" is damaged or is not a results file ({error}). Run the sweep again: '
            "it computes only what is missing."
        ) from error
