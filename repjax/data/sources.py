"""Hashable references to a table in a file or in memory, for use as cache keys."""

import hashlib
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from .._config.parameters import contains_tracer
from ..errors import InputError, prefix_errors

MAX_BYTES = 10**9

_tables_by_digest: "weakref.WeakValueDictionary[str, InMemoryTable]" = weakref.WeakValueDictionary()


class InMemoryTable:
    """A table in memory, wrapped so that `jit` can hash it as a field.

    Instances are interned: tables with equal contents share one object.
    """

    def __init__(self, content: Any, digest: str) -> None:
        self.content = content
        self.digest = digest

    @classmethod
    def from_table(cls, table: Any) -> "InMemoryTable":
        """Return the instance for a DataFrame, a Series or an array-like."""
        if contains_tracer(table):
            raise InputError(
                "is traced by jit, vmap or grad, but its values are read when the environment is "
                "constructed. Construct the environment outside the transformed function."
            )
        if isinstance(table, pd.Series):
            table = table.to_frame()
        if isinstance(table, pd.DataFrame):
            metadata: Any = list(map(str, [table.index.name, *table.columns]))
            try:
                hashed_values = pd.util.hash_pandas_object(table).to_numpy()
            except TypeError as error:
                raise InputError(
                    "has cells that are not single values, such as lists. Give each value its own "
                    "cell, as DataFrame.explode does."
                ) from error
        elif sparse.issparse(table):
            raise InputError("is a sparse array. Give what its toarray() returns.")
        else:
            try:
                table = np.asarray(table)
            except ValueError as error:
                raise InputError("has rows of different lengths. Make them equal.") from error
            metadata = (table.shape, table.dtype)
            hashed_values = table
            if table.dtype == object and table.ndim:
                hashed_values = pd.util.hash_array(table.ravel())
        digest = hashlib.sha256(repr(metadata).encode() + hashed_values.tobytes()).hexdigest()
        interned = _tables_by_digest.get(digest)
        return interned or _tables_by_digest.setdefault(digest, cls(table.copy(), digest))

    def __repr__(self) -> str:
        return f"{type(self.content).__name__} of shape {self.content.shape}"


class File(NamedTuple):
    """One version of a file. It compares unequal after the file has changed."""

    path: Path
    version: tuple[int, ...]
    """Its mtime, ctime and size. A copy may preserve the original's mtime, but not its ctime."""

    def iter_lines(self, first_line: int = 1, last_line: int | None = None) -> Iterator[str]:
        with self.path.open(encoding="utf-8-sig", errors="backslashreplace") as stream:
            yield from islice(stream, first_line - 1, last_line)


Source = File | InMemoryTable


def as_field(table: Any) -> str | InMemoryTable:
    """Return a path or a table as a hashable value for a field of an environment."""
    if isinstance(table, str | os.PathLike):
        return str(os.fspath(table))
    return table if isinstance(table, InMemoryTable) else InMemoryTable.from_table(table)


@contextmanager
def open_source(field: str | InMemoryTable) -> Iterator[Source]:
    """Yield the source for `field`. Errors raised in the block are prefixed with its path."""
    if isinstance(field, InMemoryTable):
        yield field
        return
    with prefix_errors(f'"{field}"'):
        try:
            status = os.stat(field)
            if status.st_size > MAX_BYTES:
                raise InputError("is larger than 1 GB, the limit for a data file. Use fewer rows.")
            version = (status.st_mtime_ns, status.st_ctime_ns, status.st_size)
            yield File(Path(field).resolve(), version)
        except OSError as error:
            raise InputError(f"cannot be read ({error.strerror}). Check the path.") from error


def load_source(source: Source) -> Any:
    """Return the array or the DataFrame of `source`. A text file is returned unread."""
    if isinstance(source, InMemoryTable):
        return source.content
    if source.path.suffix.lower() != ".npy":
        return source
    try:
        return np.load(source.path, mmap_mode="r", allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise InputError(
            "is damaged, or holds Python objects. Save an array of numbers with numpy.save."
        ) from error
