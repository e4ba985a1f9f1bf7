"""The source of user-defined classes, to store with the results and to send to workers."""

import linecache
from collections.abc import Iterable
from pathlib import Path
from types import FunctionType

from .._config import modules
from .._config.builtin_detection import is_builtin
from .._config.parameters import Configured
from ..protocols import Environment
from ..protocols.binding import Bindable, iter_components


def find_user_classes(components: Iterable[Configured]) -> set[type]:
    """Return the user-defined classes and bases of `components` and of those nested in them."""
    classes: set[type] = set()
    for component in components:
        if isinstance(component, Bindable):
            classes.update(type(nested) for nested in iter_components(component))
        elif isinstance(component, Environment):
            classes.add(type(component._base_env))
    return {base for cls in classes for base in cls.__mro__ if not is_builtin(base)}


def collect_module_sources(classes: Iterable[type]) -> dict[str, bytes]:
    """Return, by relative path, the loaded user modules that share an import root with a class."""
    import_roots = set()
    for module_name in {cls.__module__ for cls in classes}:
        file = modules.get_module_file(module_name)
        if file and modules.is_user_file(file):
            import_roots.add(modules.get_import_root(module_name))
    user_modules = modules.list_user_modules()
    return _read_sources(name for name, root in user_modules.items() if root in import_roots)


def collect_provenance_sources(classes: set[type]) -> dict[str, bytes]:
    """Also include the installed modules, scripts and notebook cells that define `classes`."""
    sources = collect_module_sources(classes)
    for cls in classes:
        if cls.__module__ == "__main__":
            sources[f"__main__.{cls.__name__}.py"] = _read_method_files(cls)
        elif issubclass(cls, Configured) and modules.get_module_file(cls.__module__):
            sources |= _read_sources([cls.__module__])
    return sources


def _read_method_files(cls: type) -> bytes:
    """Concatenate the scripts or notebook cells in which the methods of `cls` are defined."""
    methods = [value for value in vars(cls).values() if isinstance(value, FunctionType)]
    files = {method.__code__.co_filename for method in methods}
    user_files = sorted(filter(modules.is_user_file, files))
    return "\n".join("".join(linecache.getlines(file)) for file in user_files).encode()


def _read_sources(module_names: Iterable[str]) -> dict[str, bytes]:
    sources = {}
    for name in module_names:
        path = Path(modules.get_module_file(name)).relative_to(modules.get_import_root(name))
        sources[path.as_posix()] = modules.get_module_source(name)
    return sources
