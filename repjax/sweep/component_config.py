"""The policies, priors, beliefs, metrics and environments of a spec, by name or as objects."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from .._config import registry
from .._config.parameters import Configured, Limits, Parameter, get_parameter_values, get_parameters
from ..beliefs import Belief
from ..envs import Arrivals, Parallel
from ..envs.multi_task import MultiTaskEnvironment
from ..errors import ImpossibleError, InputError, format_value
from ..metrics import Metric
from ..priors import Prior
from ..protocols import Environment, Policy

Table = dict[str, Any]
"""Parameter values by name."""

_PLAY_ORDER_WRAPPERS = {"parallel": Parallel, "arrivals": Arrivals}
_PLAY_ORDER_DOCS = {"parallel": "all tasks act at once", "arrivals": "a random task acts"}
PLAY_ORDER_PARAMETERS = {
    name: Parameter(name, bool, False, False, doc, Limits(), False)
    for name, doc in _PLAY_ORDER_DOCS.items()
}
"""Flags in an [env] table that wrap the environment, and are not passed to it."""

_REGISTRIES = {
    Policy: (registry.POLICIES, "protocols"),
    Prior: (registry.PRIORS, "priors"),
    Belief: (registry.BELIEFS, "beliefs"),
    Metric: (registry.METRICS, "metrics"),
    Environment: (registry.ENVIRONMENTS, "protocols"),
}
"""For each base class, its registry and the public module that exports it."""


class NumericParameter(NamedTuple):
    value: float
    limits: Limits


class ComponentConfig(NamedTuple):
    """The class and the parameter values of a policy, an environment or another component."""

    component_class: Any
    fixed: Table
    instance: Configured | None = None
    """The user's object, if one was given. It is used unchanged: an array in it is no axis."""

    @classmethod
    def from_instance(cls, instance: Configured) -> "ComponentConfig":
        if isinstance(instance, MultiTaskEnvironment):
            fixed = _get_non_default_values(instance.env) | {instance._play_order.value: True}
            return cls(type(instance.env), fixed, instance.env)
        return cls(type(instance), _get_non_default_values(instance), instance)

    @property
    def parameters(self) -> dict[str, Parameter]:
        return get_table_parameters(self.component_class)

    @property
    def parameter_values(self) -> Table:
        """The fixed values, and the defaults of all other parameters."""
        defaults = {name: parameter.default for name, parameter in self.parameters.items()}
        return defaults | self.fixed

    def with_values(self, values: Table) -> "ComponentConfig":
        return self._replace(fixed=self.fixed | values)

    def build(self, directory: Path, varied: Table) -> Any:
        """Return the component with the values `varied`. Data paths are relative to `directory`."""
        values = self.fixed | varied
        arguments = {}
        for name, value in (values if self.instance is None else varied).items():
            parameter = self.parameters[name]
            if parameter is PLAY_ORDER_PARAMETERS.get(name):
                continue
            is_path = parameter.is_data and type(value) is str
            arguments[name] = directory / value if is_path else _build_nested(value, directory)

        if self.instance is None:
            component = self.component_class(**arguments)
        elif arguments:
            component = dataclasses.replace(self.instance, **arguments)
        else:
            component = self.instance

        wrappers = [wrapper for name, wrapper in _PLAY_ORDER_WRAPPERS.items() if values.get(name)]
        if not (wrappers and isinstance(component, Environment)):
            return component
        if len(wrappers) > 1:
            raise ImpossibleError("parallel = true and arrivals = true are two orders. Keep one.")
        return wrappers[0](component)


def _build_nested(value: Any, directory: Path) -> Any:
    if isinstance(value, ComponentConfig):
        return value.build(directory, {})
    if type(value) is tuple:
        return tuple(_build_nested(item, directory) for item in value)
    return value


def get_table_parameters(component_class: type) -> dict[str, Parameter]:
    """Return the parameters that a spec's table for `component_class` accepts."""
    parameters = get_parameters(component_class)
    is_environment = issubclass(component_class, Environment)
    reserved_names = list(PLAY_ORDER_PARAMETERS) if is_environment else []
    if issubclass(component_class, Policy):
        reserved_names += ["tune", "tune_metric"]
    for name in reserved_names:
        if name in parameters:
            raise InputError(
                f'{component_class.__name__} has a field "{name}", which specs use. Rename it.'
            )
    return parameters | PLAY_ORDER_PARAMETERS if is_environment else parameters


def resolve_class(table: Mapping[str, Any], base_class: Any, directory: Path) -> Any:
    """Return the class for a table's `name`: a registered name, an import path or a class."""
    root_class = next(root for root in _REGISTRIES if issubclass(base_class, root))
    registered, module_name = _REGISTRIES[root_class]
    example = next(iter(registered))
    if "name" not in table:
        raise InputError(f'needs a name, such as name = "{example}".')
    name = table["name"]
    resolved = registry.resolve_name(name, registered, directory) if isinstance(name, str) else name
    if not (isinstance(resolved, type) and issubclass(resolved, base_class)):
        expected = base_class.__name__
        if base_class in _REGISTRIES:
            expected = f'repjax.{module_name}.{expected}, such as "{example}"'
        raise InputError(f"name = {format_value(name)} must name one subclass of {expected}.")
    if missing := sorted(vars(resolved)["__abstractmethods__"]):
        raise InputError(f"name = {format_value(name)} is incomplete. Define {', '.join(missing)}.")
    return resolved


def _get_non_default_values(component: Configured) -> Table:
    parameters = get_parameters(type(component))
    return {
        name: value
        for name, value in get_parameter_values(component).items()
        if format_inline(value) != format_inline(parameters[name].default)
    }


def format_assignments(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={format_inline(value)}" for name, value in values.items())


def format_label(name: str, values: Table) -> str:
    return f"{name}({format_assignments(values)})" if values else name


def format_inline(value: Any) -> str:
    """Format a value on one line, as labels and coordinates show it."""
    if isinstance(value, ComponentConfig):
        return format_label(registry.get_registered_name(value.component_class), value.fixed)
    if isinstance(value, Configured):
        name = registry.get_registered_name(type(value))
        return format_label(name, _get_non_default_values(value))
    if isinstance(value, list | tuple) and any(
        isinstance(item, Configured | ComponentConfig) for item in value
    ):
        return f"[{', '.join(map(format_inline, value))}]"
    return value if isinstance(value, str) else " ".join(format_value(value).split())


def collect_numeric_parameters(
    values: Table, parameters: dict[str, Parameter]
) -> dict[str, NumericParameter]:
    """Return the numbers in `values`, including those of nested policies, priors and beliefs.

    A name that occurs twice is qualified by its path, as `inner_v` or `experts_2_v`.
    """
    by_path: dict[tuple[str, ...], NumericParameter] = {}
    for name, value in values.items():
        by_path.update(_iter_numeric_parameters(value, (name,), parameters[name].limits))
    name_counts = Counter(path[-1] for path in by_path)
    return {
        "_".join(path) if name_counts[path[-1]] > 1 else path[-1]: parameter
        for path, parameter in by_path.items()
    }


def _iter_numeric_parameters(
    value: Any, path: tuple[str, ...], limits: Limits
) -> Iterator[tuple[tuple[str, ...], NumericParameter]]:
    if isinstance(value, Policy | Prior | Belief):
        value = ComponentConfig.from_instance(value)
    if isinstance(value, ComponentConfig):
        for name, inner_value in value.parameter_values.items():
            inner_limits = value.parameters[name].limits
            yield from _iter_numeric_parameters(inner_value, (*path, name), inner_limits)
    elif isinstance(value, tuple):
        for position, item in enumerate(value, start=1):
            yield from _iter_numeric_parameters(item, (*path, str(position)), limits)
    elif isinstance(value, int | float) and not isinstance(value, bool):
        is_tuple_element = path[-1].isdigit()
        if not is_tuple_element:
            yield path, NumericParameter(value, limits)
