"""The numeric parameters of a sweep's environment and policies in each cell."""

import json

import numpy as np
import xarray as xr

from ..simulation.result_schema import FACT_ATTRIBUTE

_TUNED_PREFIX = "tuned_"


def get_cell_parameters(results: xr.Dataset) -> dict[str, xr.DataArray]:
    """Return every numeric parameter and derived quantity that a bound can use.

    A policy parameter is NaN for a policy that lacks it. It is named `policy_NAME` if the
    environment has a parameter of the same name.
    """
    coordinates = {
        str(name): xr.DataArray(values.variable)
        for name, values in results.regret.coords.items()
        if values.dtype.kind in "iuf" and name not in ("seed", "cell", "policy")
    }
    return coordinates | get_derived_quantities(results) | get_policy_parameters(results)


def get_derived_quantities(results: xr.Dataset) -> dict[str, xr.DataArray]:
    """Return the quantities that follow from each cell's parameters, such as `path_length`."""
    return {
        str(name): xr.DataArray(values.variable)
        for name, values in results.data_vars.items()
        if values.attrs.get(FACT_ATTRIBUTE)
    }


def get_policy_parameters(results: xr.Dataset) -> dict[str, xr.DataArray]:
    """Return the `get_configured_parameters`, overridden by the values that tuning selected."""
    parameters = get_configured_parameters(results)
    for name, tuned in get_tuned_values(results).items():
        if tuned.dtype.kind == "f":
            parameters[name] = xr.DataArray(tuned.variable).fillna(parameters.get(name, np.nan))
    return parameters


def get_configured_parameters(results: xr.Dataset) -> dict[str, xr.DataArray]:
    """Return the policies' numeric parameters, including defaults and those of nested components.

    Older results have only the parameters that their labels show.
    """
    if "policy" not in results.coords:
        return {}
    labels = results.policy
    parameters_by_label = json.loads(results.attrs.get("policy_keys", "{}"))
    rows = [parameters_by_label.get(str(label), {}) for label in labels.values.ravel()]
    names = dict.fromkeys(name for row in rows for name in row)
    parameters = {}
    for name in names:
        column = [row.get(name, np.nan) for row in rows]
        parameters[name] = xr.DataArray(np.reshape(column, labels.shape), dims=labels.dims)
    for name, values in results.coords.items():
        if values.dims == ("policy",) and values.dtype.kind in "iuf":
            parameters.setdefault(str(name), xr.DataArray(values.variable))
    return parameters


def get_tuned_values(results: xr.Dataset) -> dict[str, xr.DataArray]:
    """Return the values that tuning selected, by parameter name."""
    return {
        str(name).removeprefix(_TUNED_PREFIX): values
        for name, values in results.data_vars.items()
        if values.attrs.get("tuned")
    }


def get_table_label(label: str) -> str:
    """Return the label of a policy's `[[policy]]` table: `label` without its swept parameters."""
    if not label.endswith(")"):
        return label
    depth = 0
    for index in reversed(range(len(label))):
        depth += {")": 1, "(": -1}.get(label[index], 0)
        if depth == 0:
            return label[:index] if "=" in label[index:] else label
    return label


def select_policy_table(results: xr.Dataset, policy: str | None) -> xr.Dataset | None:
    """Return the results of all policies that the `[[policy]]` table `policy` expands to.

    If `policy` is None, that is the only table, provided that it expands to several policies.
    Return None if `policy` identifies no such table.
    """
    labels = list(map(str, results.policy.values)) if "policy" in results.dims else []
    table_labels = list(map(get_table_label, labels))
    if policy is None and len(labels) > 1 and len(set(table_labels)) == 1:
        return results
    if policy in labels or policy not in table_labels:
        return None
    indices = [index for index, table_label in enumerate(table_labels) if table_label == policy]
    return results.isel(policy=indices)
