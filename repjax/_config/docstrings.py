"""The `Args:` section of a built-in class, generated from its fields so that it is written once."""

import inspect
import re
from collections.abc import Iterable
from typing import Any

from .parameters import Configured, Parameter, get_parameters

_FIRST_SECTION = re.compile(r"^(?=(Attributes|Raises|Examples):$)|\Z", re.MULTILINE)


def add_parameter_sections(values: Iterable[Any]) -> None:
    """Insert the section into the docstring of each `Configured` class among `values`."""
    for value in values:
        if isinstance(value, type) and issubclass(value, Configured) and value.__doc__:
            _add_parameter_section(value)


def _add_parameter_section(owner: type) -> None:
    docstring = inspect.cleandoc(owner.__doc__ or "") + "\n\n"
    lines = [f"    {_describe_parameter(x)}\n" for x in get_parameters(owner).values()]
    if lines and "\nArgs:\n" not in docstring:
        section = f"Args:\n{''.join(lines)}\n"
        owner.__doc__ = _FIRST_SECTION.sub(lambda _: section, docstring, count=1).rstrip()


def _describe_parameter(parameter: Parameter) -> str:
    description = f"{parameter.name}: {parameter.doc}."
    if parameter.is_required or parameter.default is None:
        return description
    return f"{description} Default: {parameter.default!r}."
