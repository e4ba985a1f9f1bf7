"""Which of its ancestors' declarations a subclass keeps.

A declaration is a class attribute, such as `holds`, that states a fact about some methods, and on
which an engine relies. It is valid for a subclass only while those methods are the ones that the
declaring class has. The comparison is made on each use, so no class is modified.
"""

import dataclasses
from collections.abc import Collection, Iterator
from typing import Any


def overrides(instance: object, base: type, *methods: str) -> bool:
    """Return whether `instance` has another implementation than `base` of any of `methods`."""
    instance_class = type(instance)
    if instance_class is base:
        return False
    return any(getattr(instance_class, name) is not getattr(base, name) for name in methods)


def is_declaration_valid(
    instance: object,
    name: str,
    *,
    depends_on: Collection[str] | None = None,
    ignoring: Collection[str] = (),
) -> bool:
    """Return whether the attribute `name` still describes the methods of `instance`.

    Args:
        instance: A policy, a component or an environment.
        name: The declaration. The nearest class that defines it is its declaring class.
        depends_on: The methods that it describes. None means every member of the declaring class
            that is not a field, since any method may call any other.
        ignoring: Members to leave out if `depends_on` is None.
    """
    declaring_class = find_defining_class(type(instance), name)
    if depends_on is None:
        redefined = _iter_redefined_members(type(instance), declaring_class)
        depends_on = set(redefined).difference(ignoring)
    return not overrides(instance, declaring_class, *depends_on)


def get_declared_flag(instance: object, name: str, **dependencies: Any) -> bool:
    """Return whether the boolean declaration `name` is both set and valid."""
    return getattr(instance, name) and is_declaration_valid(instance, name, **dependencies)


def find_defining_class(subclass: type, *names: str) -> type:
    """Return the first class in the MRO of `subclass` that defines any of `names`."""
    return next(base for base in subclass.__mro__ if not vars(base).keys().isdisjoint(names))


def _iter_redefined_members(subclass: type, base: Any) -> Iterator[str]:
    """Yield the non-field members of `base` that `subclass` or one of its mixins defines again."""
    fields = base.__dataclass_fields__ if dataclasses.is_dataclass(base) else {}
    for added_class in set(subclass.__mro__).difference(base.__mro__):
        for name in vars(added_class):
            is_internal = name.startswith("__") or name == "_abc_impl"
            if not is_internal and name not in fields and hasattr(base, name):
                yield name
