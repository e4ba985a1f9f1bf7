"""Parsing one table of a spec into its class, its fixed values and its lists of values."""

import itertools
import math
import os
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .._config.parameters import Parameter, get_parameters
from ..beliefs import Belief
from ..errors import InputError, check_keys, format_value, prefix_errors
from ..priors import Prior
from ..protocols import Policy
from .component_config import (
    ComponentConfig,
    Table,
    format_inline,
    get_table_parameters,
    resolve_class,
)

MAX_CELLS = 10**5


def read_table(
    table: Any, base_class: Any, directory: Path, extra_names: list[str]
) -> tuple[ComponentConfig, Table]:
    """Return the config of a table, a name or an object, and the parameters with a list of values.

    `extra_names` are keys that the table may have, and that are not parameters.
    """
    if isinstance(table, base_class):
        return ComponentConfig.from_instance(table), {}
    if not isinstance(table, Mapping):
        table = {"name": table}
    component_class = resolve_class(table, base_class, directory)
    parameters = get_parameters(component_class)
    nested_names = [
        name
        for name, parameter in parameters.items()
        if _get_component_type(parameter) and table.get(name) is not None
    ]
    fixed, varied = split_table(table, component_class, extra_names + nested_names)
    for name in nested_names:
        is_axis = _is_axis(parameters[name], table[name])
        items = table[name] if is_axis else [table[name]]
        with prefix_errors(f"{name}:"):
            values = _read_nested_values(items, parameters[name], directory)
        if is_axis or len(values) > 1:
            varied[name] = values
        else:
            fixed[name] = values[0]
    return ComponentConfig(component_class, fixed), varied


def _get_component_type(parameter: Parameter) -> type | None:
    """Return the type of `parameter`, or of its elements, if that is a policy, prior or belief."""
    annotation = parameter.kind
    if parameter.is_list:
        annotation = next(iter(typing.get_args(annotation)), None)
    if isinstance(annotation, type) and issubclass(annotation, Policy | Prior | Belief):
        return annotation
    return None


def _read_nested_values(items: Any, parameter: Parameter, directory: Path) -> list[Any]:
    """Return the distinct values of a component parameter, from names, tables and objects.

    A table that contains lists gives one value for each combination.
    """

    def read_configs(item: Any) -> list[ComponentConfig]:
        base_class = _get_component_type(parameter)
        config, varied = read_table(item, base_class, directory, extra_names=["name"])
        check_required(config, varied)
        return [config.with_values(values) for values in expand_combinations(varied)]

    def read_config_tuples(group: Any) -> list[tuple[ComponentConfig, ...]]:
        if not (isinstance(group, list | tuple) and group):
            raise InputError(f"{format_value(group)} must be a list of one name or table, or more.")
        configs_by_position = dict(enumerate(map(read_configs, group)))
        return [tuple(configs.values()) for configs in expand_combinations(configs_by_position)]

    if not items:
        raise InputError("the list is empty. Give it a name that `repjax list` shows.")
    values: list[Any] = []
    for item in items:
        values += read_config_tuples(item) if parameter.is_list else read_configs(item)
    return list({_get_identity(value): value for value in values}.values())


def _get_identity(value: Any) -> Any:
    """Objects are compared by `id`, since they may differ in arrays that their text omits."""
    if isinstance(value, ComponentConfig):
        if value.instance:
            return id(value.instance)
        return value.component_class, *map(_get_identity, value.fixed.items())
    return tuple(map(_get_identity, value)) if isinstance(value, tuple) else format_inline(value)


def expand_combinations(varied: dict[Any, list[Any]]) -> list[Table]:
    """Return the Cartesian product of the lists in `varied`."""
    check_size("policies", math.prod(map(len, varied.values())))
    combinations = itertools.product(*varied.values())
    return [dict(zip(varied, values, strict=True)) for values in combinations]


def split_table(
    table: Mapping[str, Any], component_class: type, extra_names: list[str]
) -> tuple[Table, Table]:
    """Validate `table`, and return its parameters with one value and those with a list."""
    parameters = get_table_parameters(component_class)
    check_keys(table, [*parameters, *extra_names])
    fixed = {}
    varied = {}
    for name, value in table.items():
        if name in extra_names:
            continue
        parameter = parameters[name]
        if isinstance(value, np.ndarray | range) and not parameter.is_data:
            if not parameter.is_list:
                value_count = len(value) if isinstance(value, range) else value.size
                check_size(f"values of {name}", value_count)
            value = np.asarray(value).tolist()
        if not _is_axis(parameter, value):
            fixed[name] = parameter.coerce_value(value)
        elif not value or any(item is None for item in value):
            raise InputError(
                f"{name} = {format_value(value)} must list one value or more, and no None."
            )
        else:
            varied[name] = drop_duplicates([parameter.coerce_value(item) for item in value])
    return fixed, varied


def _is_axis(parameter: Parameter, value: Any) -> bool:
    if not isinstance(value, list | tuple):
        return False
    if parameter.is_data:
        return all(isinstance(item, str | os.PathLike) for item in value)
    return not parameter.is_list or any(isinstance(item, list | tuple) for item in value)


def check_required(config: ComponentConfig, varied: Table) -> None:
    for name, parameter in config.parameters.items():
        if parameter.is_required and config.instance is None and name not in config.fixed | varied:
            raise InputError(f"needs a value for {name}, which has no default.")


def check_size(plural_noun: str, count: int) -> None:
    if count > MAX_CELLS:
        raise InputError(
            f"{count:,} {plural_noun} are too many. Shorten the lists to {MAX_CELLS:,}."
        )


def drop_duplicates(values: list[Any]) -> list[Any]:
    return list({repr(value): value for value in values}.values())
