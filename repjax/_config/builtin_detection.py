"""Detection of built-in classes, and of monkeypatches to this package's code."""

import operator
import sys
from collections.abc import Iterator
from functools import cached_property
from itertools import chain
from types import FunctionType, ModuleType
from typing import Any

from .modules import get_module_file, is_user_file
from .source import hash_source

_UNTRACED_PACKAGES = ("cli", "testing", "report", "analysis", "sweep", "simulation")
"""The subpackages whose code is never part of a traced program."""
_WRAPPER_ATTRIBUTES = ("__wrapped__", "__func__", "func", "fget")
_get_code_and_defaults = operator.attrgetter("__code__", "__defaults__")


def is_builtin(definition: Any) -> bool:
    """Whether a class or a function is defined by repjax, and bound there to its own name."""
    module_name = definition.__module__ or ""
    if not module_name.startswith("repjax."):
        return False
    return getattr(sys.modules[module_name], definition.__name__, None) is definition


class PatchDetector:
    """A snapshot of the modules, classes and functions from which programs are traced.

    Attributes:
        generation: A token that successive snapshots share for as long as nothing is patched.
        has_user_code: Whether any attribute of those modules and classes is the user's code.
    """

    def __init__(self, previous: "PatchDetector | None" = None) -> None:
        modules = [
            sys.modules[name]
            for name in list(sys.modules)
            if name.startswith("repjax.") and name.split(".")[1] not in _UNTRACED_PACKAGES
        ]
        classes = {
            value
            for module in modules
            for value in vars(module).values()
            if isinstance(value, type)
        }
        self._owners = [*modules, *filter(is_builtin, classes)]
        members = [member for owner in self._owners for member in _iter_explicit_members(owner)]
        self._functions = list({member for member in members if isinstance(member, FunctionType)})
        self._module_count = len(sys.modules)
        self._all_members = self._list_all_members()
        self._explicit_members = self._list_explicit_members()
        self.generation: object = (
            object() if previous is None or previous._is_patched() else previous.generation
        )
        self.has_user_code = any(
            _is_user_code(value)
            for owner in self._owners
            for name, value in vars(owner).items()
            if name[:2] != "__"
        )

    @cached_property
    def source_hash(self) -> str:
        """It can be cached: an edit takes effect only on an import, which ends this snapshot."""
        return hash_source()

    def get_current(self) -> "PatchDetector":
        """Return this snapshot if it is still valid, and otherwise a new one."""
        has_same_modules = self._module_count == len(sys.modules)
        if has_same_modules and _has_identical_items(self._all_members, self._list_all_members()):
            return self
        return PatchDetector(self)

    def _is_patched(self) -> bool:
        return not _has_identical_items(self._explicit_members, self._list_explicit_members())

    def _list_all_members(self) -> list[Any]:
        members = (vars(owner).values() for owner in self._owners)
        return list(chain(*members, *map(_get_code_and_defaults, self._functions)))

    def _list_explicit_members(self) -> list[Any]:
        members = map(_iter_explicit_members, self._owners)
        return list(chain(*members, *map(_get_code_and_defaults, self._functions)))


def _iter_explicit_members(owner: Any) -> Iterator[Any]:
    """Skip what Python adds implicitly: non-callable dunder attributes, and submodules."""
    for name, value in list(vars(owner).items()):
        if callable(value) or not (name[:2] == "__" or isinstance(value, ModuleType)):
            yield value


def _has_identical_items(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _is_user_code(value: Any) -> bool:
    """Whether `value` is a user-defined function, class or instance, or wraps such a function."""
    if isinstance(value, FunctionType):
        file = value.__code__.co_filename
    else:
        value_class = value if isinstance(value, type) else type(value)
        module_name = value_class.__module__
        file = module_name if module_name == "__main__" else get_module_file(module_name)
    if file and is_user_file(file):
        return True
    wrapped_values = (getattr(value, name, None) for name in _WRAPPER_ATTRIBUTES)
    return any(
        isinstance(wrapped, FunctionType) and _is_user_code(wrapped) for wrapped in wrapped_values
    )
