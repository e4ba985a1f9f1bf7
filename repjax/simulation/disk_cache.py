"""Compiled programs, kept on disk between processes. An error here costs only time."""

import functools
import hashlib
import os
import pickle
import platform
import tempfile
from collections.abc import Callable
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import platformdirs

from .._config import source
from .._xla.products import get_local_devices

CACHE_VARIABLE = "REPJAX_CACHE"
MAX_BYTES = 2**30

_selected_directory: list[Path | None] = []
"""Empty until `cache_programs` is called."""


def cache_programs(folder: str | os.PathLike[str] | bool = True) -> Path | None:
    """Keep compiled programs on disk from now on, so that a later process need not compile them.

    The cache keeps up to 1 GB. Its contents get executed, so let no one else write to it.

    Args:
        folder: The cache directory. True means the value of REPJAX_CACHE if that is set, and
            otherwise the user's cache directory. False turns the cache off.

    Returns:
        The directory in use, or None if the cache is off.
    """
    if folder is True:
        default = platformdirs.user_cache_path("repjax")
        _selected_directory[:] = [_read_variable() if os.environ.get(CACHE_VARIABLE) else default]
    else:
        _selected_directory[:] = [Path(folder).expanduser() if folder else None]
    return _selected_directory[0]


def get_directory() -> Path | None:
    """Return the directory in use. The variable alone also enables it, as on a Dask worker."""
    return _selected_directory[0] if _selected_directory else _read_variable()


def _read_variable() -> Path | None:
    text = os.environ.get(CACHE_VARIABLE, "")
    return None if text.lower() in ("", "0", "off", "false", "no") else Path(text).expanduser()


def load_or_compute[T](
    cache_key: str,
    compute: Callable[[], T],
    serialize: Callable[[T], Any] = lambda value: value,
    deserialize: Callable[[Any], T] = lambda value: value,
) -> T:
    """Return `compute()`, or its stored result for `cache_key`, this hardware and software."""
    directory = get_directory()
    if directory is None:
        return compute()
    identity = (
        cache_key,
        _describe_machine(get_local_devices()[0]),
        source.hash_source(),
        describe_jax_settings(),
        os.environ.get("XLA_FLAGS"),
    )
    file = directory / f"{hashlib.sha256(repr(identity).encode()).hexdigest()}.program"
    with suppress(Exception):
        return deserialize(_read_entry(file))
    value = compute()
    with suppress(Exception):
        _write_entry(file, serialize(value))
        _evict_oldest(directory)
    return value


def describe_jax_settings() -> str:
    """Return JAX's settings, but for those that only say where an operation came from."""
    return repr(sorted(item for item in jax.config.values.items() if "traceback" not in item[0]))


@functools.cache
def _describe_machine(device: Any) -> tuple[Any, ...]:
    """A home directory may be shared by machines whose processors differ."""
    processor = platform.node()
    with suppress(OSError, StopIteration), open("/proc/cpuinfo") as lines:
        processor = next(line for line in lines if line.startswith(("flags", "Features")))
    libraries = [metadata.version(name) for name in ("jax", "jaxlib", "equinox", "optax")]
    return processor, device.device_kind, device.client.platform_version, libraries


def _read_entry(file: Path) -> Any:
    if hasattr(os, "getuid") and file.stat().st_uid != os.getuid():
        raise PermissionError(
            "The file belongs to another user, whose code must not run as this one."
        )
    content = file.read_bytes()
    if content[:32] != hashlib.sha256(file.name.encode() + content[32:]).digest():
        raise ValueError("The checksum does not match.")
    with suppress(OSError):
        file.touch()
    return pickle.loads(content[32:])


def _write_entry(file: Path, value: Any) -> None:
    content = pickle.dumps(value)
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=file.parent, suffix=".program", delete=False) as temporary:
        temporary.write(hashlib.sha256(file.name.encode() + content).digest() + content)
    os.replace(temporary.name, file)


def _evict_oldest(directory: Path) -> None:
    """Delete the least recently used files above MAX_BYTES."""
    files = [(file.stat(), file) for file in directory.glob("*.program")]
    total_bytes = 0
    for status, file in sorted(files, key=lambda entry: -entry[0].st_mtime_ns):
        if (total_bytes := total_bytes + status.st_size) > MAX_BYTES:
            file.unlink(missing_ok=True)
