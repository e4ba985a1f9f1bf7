"""The lock that gives one command exclusive use of an output directory."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from ...errors import InputError
from ..execute.signals import release_on_fatal_signal
from .files import PARTIAL_SUFFIX
from .result_chunks import CHUNK_DIRECTORY


@contextmanager
def lock_directory(out: str | os.PathLike[str]) -> Iterator[Path]:
    """Create and lock `out`, and delete the partial files of any interrupted command.

    The operating system releases the lock if the process dies. Without `flock`, the lock is an
    ordinary file, which a signal handler must remove.
    """
    directory = Path(out)
    lock = filelock.FileLock(directory / ".lock", timeout=0)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
        lock.acquire()
    except filelock.Timeout:
        raise InputError(
            f'out = "{directory}" is in use by another repjax command. Wait for that to end, or '
            "choose another directory; each shard needs its own. If none is running on any host, "
            f'a killed command left a stale lock: delete "{lock.lock_file}".'
        ) from None
    except (OSError, NotImplementedError) as error:
        cause = getattr(error, "strerror", None) or "its file system has no locks"
        raise InputError(
            f'out = "{directory}" cannot be written to ({cause}). Choose another directory.'
        ) from error
    try:
        with release_on_fatal_signal(lock.release):
            for pattern in (f"*.nc{PARTIAL_SUFFIX}", f"{CHUNK_DIRECTORY}/*{PARTIAL_SUFFIX}"):
                for partial_path in directory.glob(pattern):
                    partial_path.unlink()
            yield directory
    finally:
        lock.release()
