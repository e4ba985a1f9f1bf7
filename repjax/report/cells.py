"""Selection and labelling of the grid cells that a figure or a table shows."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from ..analysis.theory import AXES
from ..analysis.typeset import SYMBOLS
from ..errors import InputError, check_keys, format_value, prefix_errors
from ..simulation.result_schema import CHECKPOINT_ROUND

CellSelector = Mapping[str, Any] | None
"""Values of a sweep's axes, by name, such as {"N": 400}."""

_SUPERSCRIPT_DIGITS = str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹")


class TimeAxis(NamedTuple):
    """The number of tasks or rounds played at each checkpoint."""

    positions: xr.DataArray
    unit: str
    """Either "task" or "round"."""


def ensure_policy_dim(results: xr.Dataset) -> xr.Dataset:
    """Return `results` with a `policy` dimension, which the result of `simulate` lacks."""
    if "policy" in results.dims:
        return results
    runs = results.drop_vars("spectrum", errors="ignore")  # It does not depend on the policy.
    runs = runs.expand_dims("policy" if "policy" in results.coords else {"policy": ["policy"]})
    return runs.assign(spectrum=results.spectrum.variable) if "spectrum" in results else runs


def get_terminology(results: xr.Dataset) -> dict[str, Any]:
    """Return the labels for "regret" and "switch", and under "keys" the parameters of a title."""
    defaults = {"regret": "regret", "switch": "true switch", "keys": AXES}
    return defaults | json.loads(results.attrs.get("wording", "{}"))


def has_parallel_tasks(cell: xr.Dataset) -> bool:
    return CHECKPOINT_ROUND in cell.coords and bool(cell[CHECKPOINT_ROUND].notnull().any())


def get_time_axis(cell: xr.Dataset) -> TimeAxis:
    if has_parallel_tasks(cell):
        return TimeAxis(cell[CHECKPOINT_ROUND], "round")
    has_one_round_per_task = "round" in cell.coords and cell["round"].max() == 1
    return TimeAxis(cell.task, "round" if has_one_round_per_task else "task")


def get_cell_dims(results: xr.Dataset) -> list[str]:
    return [str(dim) for dim in results.regret.dims if dim not in ("policy", "seed")]


def find_varied_parameters(results: xr.Dataset) -> list[str]:
    """Return the environment parameters that take more than one value."""
    coords = {str(name): coord for name, coord in results.regret.coords.items() if name != "cell"}
    return [
        name
        for dim in get_cell_dims(results)
        for name, coord in coords.items()
        if coord.dims == (dim,) and pd.unique(coord.values).size > 1
    ]


def select_cell(
    results: xr.Dataset, at: CellSelector = None, keep_dim: str | None = None
) -> xr.Dataset:
    """Return the cell that `at` selects, without indexing the dimension `keep_dim`.

    On the axes that `at` omits, it is the cell nearest to the grid's centre among those with the
    most results.
    """
    results = ensure_policy_dim(results)
    with prefix_errors("at"):
        check_keys(at or {}, [str(name) for name in results.regret.coords])
    for name, value in (at or {}).items():
        if keep_dim not in results[name].dims:
            results = _select_value(results, name, value)
    free_dims = [dim for dim in get_cell_dims(results) if dim != keep_dim]
    if not free_dims:
        return results
    has_result = results.regret.isel(seed=0).notnull()
    other_dims = [dim for dim in has_result.dims if dim not in free_dims]
    result_counts = has_result.sum(other_dims).transpose(*free_dims).values
    candidate_indices = np.argwhere(result_counts == result_counts.max())
    center_index = np.array(result_counts.shape) // 2
    distances = np.abs(candidate_indices - center_index).sum(axis=1)
    nearest_index = candidate_indices[distances.argmin()]
    return results.isel(dict(zip(free_dims, nearest_index, strict=True)))


def _select_value(results: xr.Dataset, name: str, value: Any) -> xr.Dataset:
    """Select on the coordinate `name`, which may be fixed, or vary together with others."""
    coordinate = results[name]
    if coordinate.ndim > 1:
        raise InputError(f"at cannot select on {name}, which varies along several axes. Omit it.")
    values = np.ravel(coordinate.values).tolist()
    indices = [index for index, candidate in enumerate(values) if candidate == value]
    if not indices:
        choices = format_value(list(dict.fromkeys(values)))
        raise InputError(f"{name} = {format_value(value)} was not run. Choose from {choices}.")
    if coordinate.ndim == 0:
        return results
    (dim,) = coordinate.dims
    keeps_dim = len(indices) > 1 or (dim == "policy" and name != "policy")
    return results.isel({dim: indices if keeps_dim else indices[0]})


def format_cell_title(results: xr.Dataset, cell: xr.Dataset) -> str:
    """Format the main and the swept parameters that have a single value in `cell`."""
    names = dict.fromkeys([*get_terminology(results)["keys"], *find_varied_parameters(results)])
    fixed_names = [name for name in names if name in cell.coords and cell[name].ndim == 0]
    return format_parameters({name: cell[name].item() for name in fixed_names})


def format_parameters(parameters: Mapping[str, Any]) -> str:
    """Format `parameters` as in "N = 10⁴, τ = 40"."""
    return ", ".join(
        f"{SYMBOLS.get(name, name)} = {format_compact(value)}" for name, value in parameters.items()
    )


def format_compact(value: Any) -> str:
    """Format `value` compactly. A power of ten from 10⁴ upwards gets a superscript exponent."""
    if isinstance(value, str | bool):
        return value if isinstance(value, str) else format_value(value)
    digits = f"{value:.0f}" if float(value).is_integer() else ""
    if len(digits) > 4 and digits.rstrip("0") == "1":
        return "10" + str(len(digits) - 1).translate(_SUPERSCRIPT_DIGITS)
    return digits or f"{value:g}"


def require_variable(results: xr.Dataset, name: str) -> None:
    if name not in results:
        raise InputError(f'The results have no "{name}". Run a policy that records it.')
