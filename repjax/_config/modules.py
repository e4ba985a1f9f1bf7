"""Detection and reloading of the user's modules, and the source from which each was loaded."""

import importlib
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.util import cache_from_source
from pathlib import Path
from typing import Any, NamedTuple

from .paths import is_file, path_exists
from .source import PACKAGE_DIRECTORY

_LIBRARY_DIRECTORIES = [
    str(PACKAGE_DIRECTORY),
    sysconfig.get_path("stdlib"),
    site.getusersitepackages(),
    *site.getsitepackages(),
]


class _SourceSnapshot(NamedTuple):
    module_spec: Any
    """The module's `__spec__`, which is a new object after each load."""
    source: bytes


_source_snapshots: dict[str, _SourceSnapshot] = {}
"""The snapshot of each module, by name."""
_managed_module_specs: dict[str, Any] = {}
"""The `__spec__` of each module that was loaded under `prioritise_directory`, by name."""


@cache
def is_user_file(file: str) -> bool:
    """Whether a file belongs neither to Python, nor to an installed package, nor to repjax."""
    if file.startswith("<frozen"):
        return False
    return not any(map(Path(file).is_relative_to, _LIBRARY_DIRECTORIES))


def get_module_file(name: str) -> str:
    """Return a loaded module's Python file, or "" if it has none."""
    file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    return file if isinstance(file, str) and file.endswith(".py") else ""


def get_import_root(name: str) -> Path:
    """Return the directory from which a module was imported."""
    file = Path(get_module_file(name))
    package_depth = name.count(".") + (file.stem == "__init__")
    return file.parents[min(package_depth, len(file.parents) - 1)]


def list_user_modules() -> dict[str, Path]:
    """Return the import root of each of the user's modules, except for the main script."""
    files = {name: get_module_file(name) for name in list(sys.modules) if not name.startswith("__")}
    return {
        name: get_import_root(name) for name, file in files.items() if file and is_user_file(file)
    }


def get_module_source(name: str) -> bytes:
    """Return a module's source as first read after its last load, ignoring subsequent edits."""
    module_spec = _get_module_spec(name)
    if name not in _source_snapshots or _source_snapshots[name].module_spec is not module_spec:
        _source_snapshots[name] = _SourceSnapshot(module_spec, _read_source(name))
    return _source_snapshots[name].source


@contextmanager
def prioritise_directory(directory: Path) -> Iterator[None]:
    """In this context, import modules from `directory` first, and from their current source."""
    directory = directory.resolve()
    saved_dont_write_bytecode = sys.dont_write_bytecode
    local_modules = _unload_conflicting_modules(directory)
    preloaded_modules = set(sys.modules)
    sys.path.insert(0, str(directory))
    sys.dont_write_bytecode = True  # Python's cache misses an edit within the same second.
    importlib.invalidate_caches()
    try:
        preloaded_modules -= _reload_stale_modules(local_modules)
        yield
    finally:
        sys.dont_write_bytecode = saved_dont_write_bytecode
        sys.path.remove(str(directory))
        for name in filter(get_module_file, sys.modules.keys() - preloaded_modules):
            if get_import_root(name) == directory:
                _managed_module_specs[name] = _get_module_spec(name)
                get_module_source(name)  # Takes the snapshot.


def _unload_conflicting_modules(directory: Path) -> list[str]:
    """Unload the modules of other sweep specs, and any that shadows one in `directory`.

    Return the names of the loaded modules that are from `directory`.
    """
    local_modules = []
    for name, root in list_user_modules().items():
        top_level_path = directory / name.partition(".")[0]
        local_files = top_level_path.with_suffix(".py"), top_level_path / "__init__.py"
        is_shadowing = any(map(path_exists, local_files))
        if root.resolve() == directory and path_exists(Path(get_module_file(name))):
            local_modules.append(name)
        elif is_shadowing or _is_managed(name):
            del sys.modules[name]
    return local_modules


def _reload_stale_modules(names: list[str]) -> set[str]:
    """Reload the first stale module and all after it, which may have imported it. Return them."""
    stale_names = [name for name in names if not _is_up_to_date(name)]
    if not stale_names:
        return set()
    names_to_reload = names[names.index(stale_names[0]) :]
    for name in stale_names:
        with suppress(OSError):
            Path(cache_from_source(get_module_file(name))).unlink()
    for name in stale_names[1:]:  # An edit may have made a module import one that follows it.
        with suppress(Exception):
            importlib.reload(sys.modules[name])
    for name in names_to_reload:
        importlib.reload(sys.modules[name])
    return set(names_to_reload)


def _is_up_to_date(name: str) -> bool:
    """A module that the user imported has no snapshot, so its file must predate this process."""
    import psutil

    if _is_managed(name):
        return get_module_source(name) == _read_source(name)
    file = Path(get_module_file(name))
    return is_file(file) and file.stat().st_ctime < psutil.Process().create_time()


def _is_managed(name: str) -> bool:
    """Whether the module was last loaded under `prioritise_directory`."""
    return _managed_module_specs.get(name) is _get_module_spec(name)


def _get_module_spec(name: str) -> Any:
    return getattr(sys.modules[name], "__spec__", None) or sys.modules[name]


def _read_source(name: str) -> bytes:
    """Read a module's file with normalised line endings. A missing file reads as empty."""
    file = Path(get_module_file(name))
    return file.read_bytes().replace(b"\r\n", b"\n") if is_file(file) else b""
