"""The types of a dataclass's fields, with string annotations and aliases resolved."""

import dataclasses
import sys
import types
import typing
from collections.abc import Mapping
from typing import Annotated, Any, Final, NewType, TypeAliasType, TypeVar, Union


def materialize_annotations(owner: type) -> None:
    """Evaluate the deferred annotations of `owner`, keeping undefined names as forward references.

    Equinox reads them when it creates a class, and would raise NameError for a name that is
    imported under TYPE_CHECKING or defined later.
    """
    if sys.version_info >= (3, 14):
        from annotationlib import Format, get_annotations

        try:
            get_annotations(owner)
        except NameError:
            owner.__annotations__ = get_annotations(owner, format=Format.FORWARDREF)


def get_field_type(owner: type, field: dataclasses.Field[Any]) -> Any:
    """Return the type of one field of `owner`, whether or not its other fields' types resolve."""
    declaring_class = next(
        base
        for base in reversed(owner.__mro__)
        if vars(base).get("__dataclass_fields__", {}).get(field.name) is field
    )
    # Module globals take precedence, as a field's default may have the name of its type.
    namespace = {**vars(declaring_class), **_get_namespace(declaring_class)}
    return _expand_aliases(_evaluate_annotation(field.type, namespace), {}, ())


def get_alias_value(alias: TypeAliasType) -> Any:
    """Return the type for which `alias` stands, with its type parameters left unbound."""
    return _expand_aliases(alias, {}, ())


def _get_namespace(definition: Any) -> dict[str, Any]:
    """Return the module globals and the type parameters of a class or an alias."""
    module_globals = getattr(sys.modules.get(definition.__module__), "__dict__", {})
    return module_globals | {variable.__name__: variable for variable in definition.__type_params__}


def _evaluate_annotation(annotation: Any, namespace: dict[str, Any]) -> Any:
    """Evaluate forward references. A name that only a type checker can resolve becomes Any."""
    holder = type("Holder", (), {"__annotations__": {"value": annotation}})
    try:
        return typing.get_type_hints(holder, namespace, {})["value"]
    except NameError as error:
        if error.name is None or error.name in namespace:
            return Any
        return _evaluate_annotation(annotation, namespace | {error.name: Any})
    except (AttributeError, TypeError):  # Such a name has a subscript or an attribute.
        return Any


def _expand_aliases(
    annotation: Any, bindings: Mapping[Any, Any], enclosing_aliases: tuple[TypeAliasType, ...]
) -> Any:
    """Replace aliases and NewTypes by their values. `bindings` maps type variables to types."""

    def expand_argument(argument: Any) -> Any:
        return _expand_aliases(argument, bindings, enclosing_aliases)

    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if isinstance(alias := origin or annotation, TypeAliasType):
        if alias in enclosing_aliases:
            return Any
        try:
            value = _evaluate_annotation(alias.__value__, _get_namespace(alias))
        except NameError:
            return Any
        bindings_in_alias = dict(
            zip(alias.__type_params__, map(expand_argument, arguments), strict=False)
        )
        return _expand_aliases(value, bindings_in_alias, (*enclosing_aliases, alias))
    if isinstance(annotation, TypeVar):
        return bindings.get(annotation, annotation)
    if isinstance(annotation, NewType):
        return expand_argument(annotation.__supertype__)
    if origin in (Annotated, Final):
        return expand_argument(arguments[0])
    if origin in (types.UnionType, Union):
        return Union[tuple(map(expand_argument, arguments))]  # noqa: UP007
    if origin in (tuple, list) and arguments:
        return origin[tuple(map(expand_argument, arguments))]
    return annotation
