"""Export of results as a CSV file."""

import os
from pathlib import Path

import pandas as pd
import xarray as xr

from ..errors import InputError
from ..sweep.store.files import open_atomic


def export_csv(results: xr.Dataset, path: str | os.PathLike[str]) -> None:
    """Write one row for each policy, cell and seed. On failure, an existing file is unchanged."""
    if Path(path).suffix.lower() != ".csv":
        raise InputError(f'"{path}" does not end in .csv. Name a CSV file to write.')
    dims = results.regret.dims
    variable_names = [
        name
        for name, variable in results.data_vars.items()
        if set(variable.dims) <= set(dims) and name != "regret"
    ]
    table = results[["regret", *variable_names]]
    if "regret_by_phase" in results:
        for phase in results.phase.values:
            table[f"regret_{phase}"] = results.regret_by_phase.sel(phase=phase, drop=True)
    auxiliary_coords = [name for name in table.coords if name not in dims]
    columns = [*dims[:-1], *auxiliary_coords, "seed", *table.data_vars]
    with open_atomic(Path(path).resolve()) as file:
        for policy_index in range(results.sizes["policy"]):
            frame = table.isel(policy=[policy_index]).to_dataframe(dims).reset_index()[columns]
            frame.apply(_escape_formulas).to_csv(file, index=False, header=policy_index == 0)


def _escape_formulas(column: pd.Series) -> pd.Series:
    """Prefix an apostrophe to each string that a spreadsheet would evaluate as a formula."""
    if pd.api.types.is_numeric_dtype(column):
        return column
    return column.mask(column.str.match(r"[=+\-@]"), "'" + column)
