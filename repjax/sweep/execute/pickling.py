"""Pickling a job whose classes come from a script or a notebook, and so are sent by value."""

import copy
import dataclasses
import io
import sys
from types import FunctionType
from typing import Any, ForwardRef, TypeAliasType

import cloudpickle
import equinox as eqx

from ..._config.field_types import get_alias_value, get_field_type


def serialize_unit(unit: object) -> bytes:
    file = io.BytesIO()
    _Pickler(file).dump(unit)
    return file.getvalue()


class _Pickler(cloudpickle.Pickler):
    """A worker lacks the script's globals, so annotations are resolved before they are sent."""

    def reducer_override(self, value: Any) -> Any:
        if value is dataclasses.MISSING:  # It is compared by identity.
            return getattr, (dataclasses, "MISSING")
        if isinstance(value, ForwardRef):  # It may refer to all of its module's globals.
            return ForwardRef, (value.__forward_arg__,)
        if isinstance(value, TypeAliasType) and not _is_importable(value):
            return _create_alias, (value.__name__, get_alias_value(value), value.__type_params__)
        try:
            reduced = super().reducer_override(value)
        except NameError:  # cloudpickle evaluates a function's deferred annotations.
            if not isinstance(value, FunctionType):
                raise
            return super().reducer_override(_copy_without_annotations(value))
        is_module = isinstance(value, type) and issubclass(value, eqx.Module)
        if reduced is NotImplemented or not is_module:
            return reduced
        return _reduce_module_class(value, reduced)


def _reduce_module_class(module_class: Any, reduced: tuple[Any, ...]) -> tuple[Any, ...]:
    """cloudpickle creates an empty class and then sets its attributes, which is too late for
    Equinox to register the fields in the pytree. So the empty class gets placeholder fields."""
    create_class, arguments, (attributes, slot_state), *remainder = reduced
    fields = dict(module_class.__dataclass_fields__)
    is_static = {}
    for field in dataclasses.fields(module_class):
        fields[field.name] = copy.copy(field)
        fields[field.name].type = get_field_type(module_class, field)
        is_static[field.name] = field.metadata.get("static", False)
    attributes = attributes | {
        "__dataclass_fields__": fields,
        "__annotations__": {name: fields[name].type for name in is_static},
    }
    class_arguments = (is_static, create_class, *arguments)
    return _create_class_with_fields, class_arguments, (attributes, slot_state), *remainder


def _create_class_with_fields(
    is_static: dict[str, bool], create_class: Any, *arguments: Any
) -> Any:
    metaclass, name, bases, namespace, *remainder = arguments
    fields = {
        field_name: eqx.field(static=flag, kw_only=True) for field_name, flag in is_static.items()
    }
    namespace = namespace | fields | {"__annotations__": dict.fromkeys(is_static, Any)}
    return create_class(metaclass, name, bases, namespace, *remainder)


def _is_importable(alias: TypeAliasType) -> bool:
    module = None if alias.__module__ == "__main__" else sys.modules.get(alias.__module__ or "")
    return getattr(module, alias.__name__, None) is alias


def _create_alias(name: str, value: Any, type_parameters: tuple[Any, ...]) -> TypeAliasType:
    return TypeAliasType(name, value, type_params=type_parameters)


def _copy_without_annotations(function: FunctionType) -> FunctionType:
    duplicate = FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    for name in ("name", "qualname", "module", "doc", "defaults", "kwdefaults", "dict"):
        setattr(duplicate, f"__{name}__", getattr(function, f"__{name}__"))
    return duplicate
