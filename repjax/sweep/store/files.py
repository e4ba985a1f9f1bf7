"""Atomic writes, and the version of the stored formats."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from ..._config.paths import UnreadableFileError
from ...errors import InputError

FORMAT_VERSION = 1
PARTIAL_SUFFIX = ".unfinished"


@contextmanager
def open_atomic(target: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file, which replaces `target` after it has been synced to the disk."""
    partial_path = target.with_name(target.name + PARTIAL_SUFFIX)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with partial_path.open("w+b") as file:
            with suppress(OSError):  # `target` may not exist, or have no mode bits.
                shutil.copymode(target, partial_path)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial_path.replace(target)
    except OSError as error:
        raise InputError(
            f'"{target}" cannot be written ({error.strerror or error}). What was stored before is '
            "kept: free some space or fix the permissions, and run the same command again."
        ) from error
    finally:
        with suppress(OSError):  # It was renamed, or the next write overwrites it.
            partial_path.unlink()


def check_format(file: Path, version: Any) -> None:
    if version != FORMAT_VERSION:
        raise UnreadableFileError(
            f'"{file}" has format version {version}, and this repjax reads version '
            f"{FORMAT_VERSION}. Upgrade repjax."
        )
