"""A hash of this package's source."""

import hashlib
import os
from glob import glob
from pathlib import Path

PACKAGE_DIRECTORY = Path(__file__).parents[1]


def _hash_source_files() -> str:
    digest = hashlib.sha256()
    paths = glob("**/*.py", root_dir=PACKAGE_DIRECTORY, recursive=True)
    # Separators and line endings are normalised, so the hash is the same on every platform.
    for path in sorted(path.replace(os.sep, "/") for path in paths):
        with open(os.path.join(PACKAGE_DIRECTORY, path), "rb") as file:
            digest.update(path.encode() + file.read().replace(b"\r\n", b"\n"))
    return digest.hexdigest()[:16]


_HASH_AT_IMPORT = _hash_source_files()


def hash_source() -> str:
    """Hash the package's source.

    After an edit, a running process may have modules of either version, so the result then
    joins both hashes.
    """
    return "+".join(dict.fromkeys([_HASH_AT_IMPORT, _hash_source_files()]))
