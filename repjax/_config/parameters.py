"""Declared and validated parameters of policies and environments."""

import dataclasses
import functools
import math
import os
import types
import typing
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import numpy as np

from ..errors import InputError, as_choice, as_integer, as_number, format_value
from .field_types import get_field_type, materialize_annotations

MAX_INT = 2**31 - 1


class Limits(NamedTuple):
    """The arguments of `param` that constrain a number. Both bounds are inclusive."""

    low: float = -math.inf
    high: float = math.inf
    whole: bool = False


class Parameter(NamedTuple):
    """The declaration of one field of a `Configured` class."""

    name: str
    kind: Any
    """The annotation, without `| None`."""
    is_optional: bool
    default: Any
    doc: str
    limits: Limits
    is_data: bool
    is_variadic: bool = False
    """Whether a list may be empty, and a scalar is accepted as a list of one item."""

    @property
    def is_required(self) -> bool:
        return self.default is dataclasses.MISSING

    @property
    def is_list(self) -> bool:
        return self.kind in (tuple, list) or typing.get_origin(self.kind) in (tuple, list)

    def coerce_value(self, value: Any) -> Any:
        """Return `value` in its canonical form, or raise InputError if it is invalid."""
        if (value is None and self.is_optional) or contains_tracer(value):
            return value
        if self.is_data:
            self._check_limits(value)
            return os.fspath(value) if isinstance(value, os.PathLike) else value
        if not self.is_list:
            return self._coerce_item(self.kind, value)
        if isinstance(value, range) or _is_array(value):
            value = np.asarray(value).tolist()
        if self.is_variadic:
            value = value if isinstance(value, list | tuple) else [value]
        elif not isinstance(value, list | tuple) or not value:
            raise InputError(
                f"{self.name} = {format_value(value)} must be a list of one value or more."
            )
        item_type = next(iter(typing.get_args(self.kind)), Any)
        return tuple(self._coerce_item(item_type, item) for item in value)

    def _coerce_item(self, item_type: Any, value: Any) -> Any:
        value = to_python_scalar(value)
        low, high, is_integer = self.limits
        if item_type is int:
            return as_integer(self.name, value, max(low, -MAX_INT), min(high, MAX_INT))
        if item_type is float:
            convert_number = as_integer if is_integer else as_number
            return float(convert_number(self.name, value, low, high))
        if typing.get_origin(item_type) is Literal:
            return as_choice(self.name, value, typing.get_args(item_type))
        if isinstance(item_type, type) and issubclass(item_type, Configured):
            return item_type._from_setting(self.name, value)
        if item_type in (bool, str) and not isinstance(value, item_type):
            expected = "true or false" if item_type is bool else "a quoted string"
            raise InputError(f"{self.name} = {format_value(value)} must be {expected}.")
        self._check_limits(value)
        return value

    def _check_limits(self, value: Any) -> None:
        """Enforce the limits on each number in a `value` whose type is neither int nor float."""
        if self.limits == Limits():
            return
        low, high, is_integer = self.limits
        check_number = as_integer if is_integer else as_number
        for array in map(np.asarray, jax.tree.leaves(value)):
            if array.dtype.kind not in "iuf":
                continue
            is_valid = np.isfinite(array) & (low <= array) & (array <= high)
            if is_integer:
                is_valid &= array == np.floor(array)
            if not is_valid.all():
                check_number(self.name, array[~is_valid][0].item(), low, high)


def param(
    default: Any = dataclasses.MISSING,
    *,
    doc: str = "",
    low: float = -math.inf,
    high: float = math.inf,
    whole: bool = False,
    static: bool = False,
    data: bool = False,
    kw_only: bool = False,
) -> Any:
    """Declare a parameter of a policy, a prior, a belief or an environment.

    On construction, a value is checked against the field's annotation and against these limits, and
    an invalid one raises `InputError`. Traced values are not checked.

    Args:
        default: The default value. Without one, the parameter is required and keyword-only.
        doc: A short description, for the generated documentation and the command line.
        low: The inclusive lower bound on the value, or on each number in it.
        high: The inclusive upper bound on the value, or on each number in it.
        whole: Whether the value must be an integer although it is stored as a float, as for a
            count that may not fit in 32 bits.
        static: Whether the value determines a shape, so that each value compiles a new program.
        data: Whether the value is an array or the path of one. In a spec, the path is relative to
            the spec's directory.
        kw_only: Whether to exclude the parameter from the positional arguments.

    Returns:
        A dataclass field, to be assigned to an annotated name in the class body.

    Examples:
        >>> from repjax.policies import RE
        >>> from repjax.protocols import param
        >>> class ScaledRE(RE):
        ...     scale: float = param(1.0, doc="a factor on the exploration length", low=0)
        >>> ScaledRE(scale=2).scale
        2.0
        >>> ScaledRE(scale=-1)
        Traceback (most recent call last):
            ...
        repjax.errors.InputError: scale = -1 is too small. Use 0 or more.
    """
    metadata = {"doc": doc, "limits": Limits(low, high, whole), "data": data}
    # Only a keyword-only field without a default may follow inherited fields that have one.
    is_keyword_only = kw_only or default is dataclasses.MISSING
    return eqx.field(default=default, static=static, metadata=metadata, kw_only=is_keyword_only)


def make_positional(field: Any) -> Any:
    """Make a required `param` positional, in a class that inherits no parameters."""
    field.kw_only = False
    return field


@functools.cache
def get_parameters(owner: type) -> dict[str, Parameter]:
    """Return the parameters of a class, by name."""
    parameters = {}
    for field in dataclasses.fields(owner):
        if field.name.startswith("_") or not field.init:
            continue
        field_type = get_field_type(owner, field)
        is_union = typing.get_origin(field_type) in (types.UnionType, typing.Union)
        member_types = typing.get_args(field_type) if is_union else (field_type,)
        non_none_types = [member for member in member_types if member is not types.NoneType]
        factory = field.default_factory
        default = field.default if factory is dataclasses.MISSING else factory()
        parameters[field.name] = Parameter(
            name=field.name,
            kind=non_none_types[0] if len(non_none_types) == 1 else Any,
            is_optional=len(non_none_types) < len(member_types) or default is None,
            default=default,
            doc=field.metadata.get("doc", ""),
            limits=field.metadata.get("limits", Limits()),
            is_data=field.metadata.get("data", False),
            is_variadic=field.metadata.get("variadic", False),
        )
    return parameters


class Configured(eqx.Module):
    """An immutable pytree whose fields are checked against their annotations."""

    def __init_subclass__(cls, **options: Any) -> None:
        materialize_annotations(cls)
        super().__init_subclass__(**options)

    def __post_init__(self) -> None:
        for name, parameter in get_parameters(type(self)).items():
            object.__setattr__(self, name, parameter.coerce_value(getattr(self, name)))

    if not typing.TYPE_CHECKING:

        def __getattribute__(self, name: str) -> Any:
            # Equinox makes a pytree of every bound method, which takes longer than most of our
            # private methods do. None of those is ever passed as an argument of a transformation.
            value = object.__getattribute__(self, name)
            if type(value) is not types.MethodType:
                return value
            is_private = name.startswith("_") and (value.__module__ or "").startswith("repjax.")
            return value if is_private else super().__getattribute__(name)

    def __hash__(self) -> int:
        # `jax.jit(policy.act)` hashes the policy, which has arrays once it is bound to a problem.
        try:
            return super().__hash__()
        except TypeError:
            return id(self)

    @classmethod
    def _from_setting(cls, key: str, value: Any) -> Any:
        """Validate and convert `value`, for the parameter named `key` whose type is this class."""
        return value

    def _set_defaults(self, **values: Any) -> None:
        """Set each of the given fields that is None. Call it in `__post_init__`."""
        for name, value in values.items():
            if getattr(self, name) is None:
                object.__setattr__(self, name, value)


def get_parameter_values(owner: Configured) -> dict[str, Any]:
    """Return the values of the parameters of `owner`, by name, except those that are None."""
    values = {name: getattr(owner, name) for name in get_parameters(type(owner))}
    return {name: value for name, value in values.items() if value is not None}


def get_integer_values(owner: Configured) -> list[Any]:
    """Return the values of the parameters of `owner` that are integers or tuples of integers."""
    return [
        getattr(owner, parameter.name)
        for parameter in get_parameters(type(owner)).values()
        if parameter.limits.whole or parameter.kind in (int, tuple[int, ...])
    ]


def contains_tracer(*values: Any) -> bool:
    """Whether any value is known only when the program runs, and so cannot be checked."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


def to_python_scalar(value: Any) -> Any:
    """Convert a concrete 0-dimensional array to a Python number. Return any other value as is."""
    if _is_array(value) and value.ndim == 0 and not contains_tracer(value):
        return value.item()
    return value


def _is_array(value: Any) -> bool:
    return hasattr(value, "__array__") and hasattr(value, "item")


def as_arrays[T](tree: T, on_host: bool = False) -> T:
    """Convert numbers to arrays, so that `jit` traces them. Floats get JAX's current precision."""
    float_dtype = jax.dtypes.canonicalize_dtype(float)

    def convert_leaf(leaf: Any) -> np.ndarray | None:
        if isinstance(leaf, bool) or not isinstance(leaf, int | float | np.ndarray | np.number):
            return None
        array = np.asarray(leaf)
        if array.dtype.kind == "i" and (np.abs(array) <= MAX_INT).all():
            return array.astype("int32")
        return array.astype(float_dtype) if array.dtype.kind in "if" else None

    leaves, structure = jax.tree.flatten(tree)
    arrays: list[Any] = list(map(convert_leaf, leaves))
    if not on_host:
        arrays = jax.device_put(arrays)  # One call takes half as long as one for each array.
    pairs = zip(leaves, arrays, strict=True)
    return jax.tree.unflatten(
        structure, [leaf if array is None else array for leaf, array in pairs]
    )
