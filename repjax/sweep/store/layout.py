"""The layout of a sweep's results: labels, coordinates and each cell's work hash.

With it, stored work can be reported and merged without the spec, its data or the user's code.
"""

import hashlib
import json
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from ..._config.parameters import get_parameter_values
from ...protocols import Environment, LinearEnvironment
from ...simulation import result_schema
from ..component_config import Table, format_inline
from ..plan import CellIndex, EnvIndex, Plan
from ..spec import Spec
from .assemble import get_result_name
from .files import FORMAT_VERSION


def make_layout(spec: Spec, plan: Plan, work_hashes: dict[CellIndex, str]) -> xr.Dataset:
    dims = ("policy", *spec.axes)
    shape = (len(spec.swept_policies), *map(len, spec.axes.values()))
    envs = {}
    engines = {}
    for planned in plan.planned_jobs:
        for cell_index, env in zip(planned.cell_indices, planned.job.envs, strict=True):
            envs[cell_index[1:]] = env
            engines[cell_index] = planned.job.engine

    def build_variable(
        values: dict[CellIndex, Any], fill_value: Any
    ) -> tuple[tuple[str, ...], NDArray[Any]]:
        array = np.full(shape, fill_value, bool if fill_value is False else object)
        for cell_index, value in values.items():
            array[cell_index] = value
        return dims, array

    outside_theorem = {index: envs[index[1:]]._is_outside_theorem() for index in work_hashes}
    reasons = plan.skipped | {index: str(error) for index, error in plan.failed.items()}
    variables = {
        "engine": build_variable(engines, ""),
        "outside_theorem": build_variable(outside_theorem, False),
        "skipped": build_variable(dict.fromkeys(plan.skipped, True), False),
        "reason": build_variable(reasons, ""),
        "work_key": build_variable(work_hashes, ""),
        **_build_env_variables(envs, dims[1:], shape[1:]),
    }
    coords = _build_coordinates(spec, envs)
    attributes = _build_sweep_attributes(spec, work_hashes)
    attributes |= result_schema.build_report_attributes(list(envs.values()))
    layout = xr.Dataset(variables, coords, attributes)
    values_by_label = {
        policy.label: {
            get_result_name(name, layout): value for name, value in policy.untuned_values.items()
        }
        for policy in spec.swept_policies
    }
    return layout.assign_attrs(policy_keys=json.dumps(values_by_label))


def _build_sweep_attributes(spec: Spec, work_hashes: dict[CellIndex, str]) -> dict[str, Any]:
    labels = [policy.label for policy in spec.swept_policies]
    identity = json.dumps([spec.json_text, spec.options.seeds, labels, sorted(work_hashes.items())])
    attributes = result_schema.build_attributes(spec.options) | {
        "format_version": FORMAT_VERSION,
        "spec": spec.json_text,
        "seeds": spec.options.seeds,
        "sweep_id": hashlib.sha256(identity.encode()).hexdigest()[:16],
    }
    attributes |= result_schema.build_metric_attributes(spec.metrics)
    if any(policy.candidates for policy in spec.swept_policies):
        attributes["tune_seeds"] = spec.tuning_options.seeds
    return attributes


def _build_env_variables(
    envs: dict[EnvIndex, Environment], axis_dims: tuple[str, ...], axis_shape: tuple[int, ...]
) -> dict[str, xr.Variable]:
    """Return the variables that do not depend on the policy, padded with NaN."""
    variables_by_env = {
        env_index: result_schema.build_cell_variables(env) for env_index, env in envs.items()
    }
    inner_sizes = {"checkpoint": 1}
    inner_dims: dict[str, tuple[str, ...]] = {"task": ("checkpoint",)}
    for env_variables in variables_by_env.values():
        for name, (dims, values) in env_variables.items():
            inner_dims[name] = dims
            for dim in dims:
                inner_sizes[dim] = max(inner_sizes.get(dim, 0), values.size)

    variables = {}
    for name, dims in inner_dims.items():
        array = np.full((*axis_shape, *(inner_sizes[dim] for dim in dims)), np.nan)
        for env_index, env_variables in variables_by_env.items():
            if name in env_variables:
                _, values = env_variables[name]
                region: Any = (*env_index, *map(slice, values.shape))
                array[region] = values
        attributes = {} if dims else {result_schema.FACT_ATTRIBUTE: 1}
        variables[name] = xr.Variable((*axis_dims, *dims), array, attributes)
    return variables


def _build_coordinates(spec: Spec, envs: dict[EnvIndex, Environment]) -> dict[str, Any]:
    coords = _build_env_coordinates(spec, envs)
    coords["policy"] = [policy.label for policy in spec.swept_policies]
    for name in dict.fromkeys(
        name for policy in spec.swept_policies for name in policy.label_values
    ):
        is_taken = name in coords or name in result_schema.RESERVED_NAMES
        values = [policy.label_values.get(name) for policy in spec.swept_policies]
        coords[f"policy_{name}" if is_taken else name] = "policy", _to_coordinate_array(values)
    return coords


def _build_env_coordinates(spec: Spec, envs: dict[EnvIndex, Environment]) -> dict[str, Any]:
    """Return each environment parameter along the axis on which it varies, or as a scalar."""
    coords: dict[str, Any] = {}
    if "cell" in spec.axes:
        coords["cell"] = np.arange(len(spec.axes["cell"]))
    # An environment may derive a default, or d, from its other parameters.
    tables = {env_index: _get_env_values(env) for env_index, env in envs.items()}
    parameters = spec.env.parameters
    for name in dict.fromkeys(["d", "r", *parameters]):
        values = {env_index: table.get(name) for env_index, table in tables.items()}
        is_integer = name in parameters and parameters[name].limits.whole
        coordinate = _build_env_coordinate(spec, name, values, is_integer)
        if coordinate is not None:
            coords[name] = coordinate
    return {result_schema.get_coordinate_name(name): value for name, value in coords.items()}


def _build_env_coordinate(
    spec: Spec, name: str, values: dict[EnvIndex, Any], is_integer: bool
) -> Any:
    """Return a scalar or `(dim, array)`, or None if the parameter's `values` fit neither."""
    if not all(isinstance(value, int | float | str | tuple | None) for value in values.values()):
        return None
    explicit_dims = [dim for dim, axis in spec.axes.items() if any(name in table for table in axis)]
    distinct_values = set(values.values())
    if not explicit_dims and len(distinct_values) == 1:
        if distinct_values == {None}:
            return None
        return _to_coordinate_array(list(distinct_values), is_integer)[0]
    for dim in explicit_dims or spec.axes:
        axis_number = list(spec.axes).index(dim)
        by_position = {env_index[axis_number]: value for env_index, value in values.items()}
        if explicit_dims or all(
            by_position[env_index[axis_number]] == value for env_index, value in values.items()
        ):
            axis_values = [
                table.get(name, by_position.get(position))
                for position, table in enumerate(spec.axes[dim])
            ]
            return dim, _to_coordinate_array(axis_values, is_integer)
    return None


def _get_env_values(env: Environment) -> Table:
    """Return the parameter values of `env`, with its d, its r and its play order."""
    base_env = env._base_env
    values: Table = {"d": base_env.problem.d}
    if isinstance(base_env, LinearEnvironment):
        values["r"] = base_env.r
    values |= get_parameter_values(base_env)
    if base_env is not env:
        values[env.problem._play_order.value] = True
    return values


def _to_coordinate_array(values: list[Any], is_integer: bool = False) -> NDArray[Any]:
    """Return numbers, with NaN for None, if possible. Otherwise return text, with "" for None."""
    if not all(value is None or isinstance(value, int | float) for value in values):
        return np.array(["" if value is None else format_inline(value) for value in values])
    if None in values:
        return np.array(values, float)
    return np.array(values, "int64" if is_integer else None)
