"""File system queries that distinguish a missing path from one that cannot be read.

`Path.exists`, `is_file`, `is_dir` and `glob` report an error such as ESTALE or EIO as a missing
path, so they must not guard a write, a move or a delete.
"""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import InputError


class UnreadableFileError(InputError):
    """A file may be intact and must not be replaced: it has a newer format, or an I/O error."""


@contextmanager
def wrap_os_errors(file: Path) -> Iterator[None]:
    """Convert a system error, which may be transient. A parser's OSError has no errno."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        raise UnreadableFileError(
            f'"{file}" cannot be read ({os.strerror(error.errno)}). It is left as it is: check the '
            "disk and the permissions, and run the same command again."
        ) from error


def path_exists(path: Path, *, follow_symlinks: bool = True) -> bool:
    return _get_mode(path, follow_symlinks) is not None


def is_file(path: Path) -> bool:
    return stat.S_ISREG(_get_mode(path) or 0)


def is_directory(path: Path) -> bool:
    return stat.S_ISDIR(_get_mode(path) or 0)


def list_directory(directory: Path) -> list[str]:
    """Return the names in `directory`, or an empty list if it does not exist."""
    with wrap_os_errors(directory), suppress(FileNotFoundError, NotADirectoryError):
        return os.listdir(directory)
    return []


def _get_mode(path: Path, follow_symlinks: bool = True) -> int | None:
    """Return `st_mode`, or None if `path` does not exist. Raise for any other error."""
    with wrap_os_errors(path), suppress(FileNotFoundError, NotADirectoryError):
        return os.stat(path, follow_symlinks=follow_symlinks).st_mode
    return None
