"""Finished work on disk: a file in `pieces/` for each cell and range of seeds."""

import io
import json
import re
import warnings
import zipfile
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..._config.paths import UnreadableFileError, list_directory, wrap_os_errors
from ...errors import RepjaxWarning
from ...simulation.seed_summary import Moments, SeedSummary
from .files import FORMAT_VERSION, check_format, open_atomic

CHUNK_DIRECTORY = "pieces"

_MAX_RETAINED_BYTES = 2**26
"""Chunks up to this total stay in memory after they are written, so they are not read back."""

_FILE_NAME_PATTERN = re.compile(r"(?P<work_hash>[0-9a-f]{32})\.(?P<start>\d+)-(?P<stop>\d+)\.npz")

TuningChoice = dict[str, Any]
"""The stored JSON object for a tuned cell.

It has the candidate's index (`number`), its `values` and its `engine`; the parameters at the
`edge` of their list; and, if several candidates were best, the parameters in which they `tie`.
"""


class ResultChunk(NamedTuple):
    work_hash: str
    summary: SeedSummary
    device: str
    choice: TuningChoice | None = None


class ChunkStore:
    def __init__(self, output_directory: Path | None) -> None:
        """Index the chunks in `output_directory`. With None, the store is empty."""
        self._directory = Path(output_directory or "", CHUNK_DIRECTORY)
        self._seed_ranges: dict[str, set[range]] = defaultdict(set)
        self._damaged_paths: list[Path] = []
        self._retained_chunks: dict[tuple[str, range], ResultChunk] = {}
        self._retained_bytes = 0
        if output_directory is None:
            return
        for name in list_directory(self._directory):
            if match := _FILE_NAME_PATTERN.fullmatch(name):
                seeds = range(int(match["start"]), int(match["stop"]))
                self._seed_ranges[match["work_hash"]].add(seeds)

    def add_chunk(self, chunk: ResultChunk) -> None:
        seeds, finals, moments, paths = chunk.summary
        path = self._get_path(chunk.work_hash, seeds)
        metadata: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "name": path.name,
            "device": chunk.device,
            "finals": list(finals),
            "moments": list(moments),
        }
        if chunk.choice:
            metadata["choice"] = chunk.choice
        arrays = {f"finals/{name}": values for name, values in finals.items()}
        arrays |= {f"moments/{name}": np.array(values) for name, values in moments.items()}
        with open_atomic(path) as file:
            np.savez(file, about=json.dumps(metadata), paths=paths, allow_pickle=False, **arrays)
        self._seed_ranges[chunk.work_hash].add(seeds)
        self._retained_bytes += paths.nbytes + sum(array.nbytes for array in arrays.values())
        if self._retained_bytes <= _MAX_RETAINED_BYTES:
            self._retained_chunks[chunk.work_hash, seeds] = chunk

    def read_chunks(self, work_hash: str, seed_count: int) -> list[ResultChunk]:
        """Return, in order, the intact chunks that best cover a cell's first `seed_count` seeds."""
        stored_ranges = self._seed_ranges.get(work_hash, ())
        usable_ranges = [seeds for seeds in stored_ranges if seeds.stop <= seed_count]
        chunks = []
        for seeds in find_best_cover(usable_ranges):
            try:
                chunks.append(self._read_chunk(work_hash, seeds))
            except (UnreadableFileError, MemoryError):
                raise
            except Exception:  # Damage raises errors of many types. ZIP's checksums detect it.
                self._damaged_paths.append(self._get_path(work_hash, seeds))
                self._seed_ranges[work_hash].remove(seeds)
                return self.read_chunks(work_hash, seed_count)
        return chunks

    def warn_about_damage(self, *, quarantine: bool = False) -> None:
        """Report the files that `read_chunks` rejected. `quarantine` renames them to *.damaged."""
        paths = self._damaged_paths
        self._damaged_paths = []
        if not paths:
            return
        if quarantine:
            for path in paths:
                path.replace(path.with_suffix(".damaged"))
        others = f" So are {len(paths) - 1:,} more." if len(paths) > 1 else ""
        consequence = "is computed again" if quarantine else "counts as missing"
        message = f'"{paths[0]}" is damaged.{others} That work {consequence}.'
        warnings.warn(message, RepjaxWarning, stacklevel=2)

    def _get_path(self, work_hash: str, seeds: range) -> Path:
        return self._directory / f"{work_hash}.{seeds.start}-{seeds.stop}.npz"

    def _read_chunk(self, work_hash: str, seeds: range) -> ResultChunk:
        if chunk := self._retained_chunks.get((work_hash, seeds)):
            return chunk
        path = self._get_path(work_hash, seeds)
        with wrap_os_errors(path), _open_verified_npz(path) as file:
            metadata = json.loads(file["about"].item())
            check_format(path, metadata["format_version"])
            if metadata["name"] != path.name:
                raise ValueError(f"{path.name} was written as {metadata['name']}.")
            finals = {name: file[f"finals/{name}"] for name in metadata["finals"]}
            moments = {name: Moments(*file[f"moments/{name}"]) for name in metadata["moments"]}
            summary = SeedSummary(seeds, finals, moments, file["paths"])
            return ResultChunk(work_hash, summary, metadata["device"], metadata.get("choice"))


def _open_verified_npz(path: Path) -> Any:
    """Read and verify the entire file first, so that damage is not mistaken for an I/O error."""
    content = io.BytesIO(path.read_bytes())
    if name := zipfile.ZipFile(content).testzip():
        raise ValueError(f"{name} fails its checksum.")
    content.seek(0)
    return np.load(content, allow_pickle=False)


class _Cover(NamedTuple):
    stop: int
    seed_count: int
    ranges: list[range]


def find_best_cover(ranges: list[range]) -> list[range]:
    """Return the disjoint subset of `ranges` that covers the most seeds.

    This is weighted interval scheduling, because a chunk's moments cannot be split.
    """
    covers = [_Cover(stop=0, seed_count=0, ranges=[])]
    for seeds in sorted(filter(None, ranges), key=lambda seeds: (seeds.stop, seeds.start)):
        prefix = next(cover for cover in reversed(covers) if cover.stop <= seeds.start)
        seed_count = prefix.seed_count + len(seeds)
        if seed_count > covers[-1].seed_count:
            covers.append(_Cover(seeds.stop, seed_count, [*prefix.ranges, seeds]))
    return covers[-1].ranges


def find_gaps(stored: list[range], requested: range) -> list[range]:
    """Return the parts of `requested` outside the ascending ranges `stored`."""
    starts = [0, *(seeds.stop for seeds in stored)]
    stops = [*(seeds.start for seeds in stored), requested.stop]
    gaps = (
        range(max(start, requested.start), min(stop, requested.stop))
        for start, stop in zip(starts, stops, strict=True)
    )
    return [gap for gap in gaps if gap]
