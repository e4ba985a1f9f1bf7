"""Assembling stored chunks into one labelled dataset."""

import warnings
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from ...errors import RepjaxWarning
from ...protocols.phase import PHASE_KINDS
from ...simulation import result_schema
from ...simulation.run import BYTES_PER_SEED
from ...simulation.seed_summary import PATH_COUNT, join_summaries
from ..plan import CellIndex
from .result_chunks import ChunkStore, TuningChoice

TUNING_EDGE_VARIABLE = "tuning_edge"
_TIE_VARIABLE = "tuning_tie"
_TUNING_WARNINGS = {
    TUNING_EDGE_VARIABLE: (
        "Tuning {label} chose a value on the edge of its list for {names}, in {cell_count} of the "
        "cells. A better one may lie beyond: extend the list."
    ),
    _TIE_VARIABLE: (
        "Tuning {label} found a tie between values of {names}, in {cell_count} of the cells. They "
        "gave the same mean, and the least was taken."
    ),
}
UNFINISHED_REASON = "Not finished yet. Run the sweep again, or merge all its shards."
_MIXED_TUNING_REASON = (
    "Its seeds were tuned to different values in different directories. Run it in a new directory."
)


def estimate_results_bytes(cell_count: int, seed_count: int, checkpoint_count: int) -> int:
    """Return a high estimate of the dataset's size. Its chunks take about half as much."""
    curve_bytes = 8 * checkpoint_count * (min(seed_count, PATH_COUNT) + 32)
    return cell_count * (BYTES_PER_SEED * seed_count + curve_bytes)


def assemble_results(layout: xr.Dataset, store: ChunkStore) -> xr.Dataset:
    """Return the results. A cell that lacks any of its seeds is NaN, and has a `reason`."""
    seed_count = int(layout.attrs["seeds"])
    work_hashes = layout.work_key
    sizes = {
        **layout.sizes,
        "seed": seed_count,
        "path": min(seed_count, PATH_COUNT),
        "phase": len(PHASE_KINDS),
    }
    variables: dict[str, tuple[tuple[Any, ...], NDArray[Any]]] = {}

    def get_or_allocate(name: str, dims: tuple[str, ...]) -> NDArray[Any]:
        if name not in variables:
            shape = (*work_hashes.shape, *(sizes[dim] for dim in dims))
            variables[name] = (*work_hashes.dims, *dims), np.full(shape, np.nan)
        _, array = variables[name]
        return array

    get_or_allocate("regret", ("seed",))
    reasons = layout.reason.values.astype(object)
    outside_theorem = layout.outside_theorem.values.copy()
    devices = set()
    choices: dict[CellIndex, TuningChoice] = {}
    for cell_index, work_hash in np.ndenumerate(work_hashes.values):
        chunks = store.read_chunks(work_hash, seed_count)
        if sum(len(chunk.summary.seeds) for chunk in chunks) < seed_count:
            reasons[cell_index] = reasons[cell_index] or UNFINISHED_REASON
            outside_theorem[cell_index] = False
            continue
        choice = chunks[0].choice
        if any(chunk.choice != choice for chunk in chunks):
            reasons[cell_index] = _MIXED_TUNING_REASON
            outside_theorem[cell_index] = False
            continue
        cell_variables = join_summaries(chunk.summary for chunk in chunks).to_variables()
        for name, (dims, values) in cell_variables.items():
            unpadded_region = tuple(map(slice, values.shape))
            get_or_allocate(name, dims)[cell_index][unpadded_region] = values
        reasons[cell_index] = ""
        if not outside_theorem[cell_index]:
            outside_theorem[cell_index] = result_schema.has_truncated_tasks(cell_variables)
        devices |= {chunk.device for chunk in chunks}
        if choice:
            choices[cell_index] = choice
    store.warn_about_damage()

    variables["reason"] = work_hashes.dims, reasons
    variables["outside_theorem"] = work_hashes.dims, outside_theorem
    layout_variables = {
        str(name): (variable.dims, variable.values, variable.attrs)
        for name, variable in layout.drop_vars("work_key").data_vars.items()
    }
    results = result_schema.build_dataset(layout_variables | variables)
    results = results.assign(_build_tuning_variables(layout, choices))
    # A policy's parameter may have the same name as one of its diagnostics.
    coords = {
        f"policy_{name}" if name in results else name: coordinate.variable
        for name, coordinate in layout.coords.items()
    }
    results = results.assign_coords(coords)
    return results.assign_attrs(layout.attrs, device=", ".join(sorted(devices)))


def _build_tuning_variables(
    layout: xr.Dataset, choices: dict[CellIndex, TuningChoice]
) -> dict[str, xr.Variable]:
    def build_variable(
        values: dict[CellIndex, Any], defaults: xr.DataArray | None = None, **attributes: Any
    ) -> xr.Variable:
        is_text = any(isinstance(value, str) for value in values.values())
        array: NDArray[Any]
        if defaults is not None:
            array = defaults.values.astype(object)
        elif is_text:
            array = np.full(layout.engine.shape, "", object)
        else:
            array = np.full(layout.engine.shape, np.nan, float)
        for cell_index, value in values.items():
            array[cell_index] = str(value) if is_text else value
        return xr.Variable(layout.engine.dims, array, attributes)

    if not choices:
        return {}
    engines = {index: choice["engine"] for index, choice in choices.items()}
    edge_names = {index: ", ".join(choice["edge"]) for index, choice in choices.items()}
    variables = {
        "engine": build_variable(engines, defaults=layout.engine),
        TUNING_EDGE_VARIABLE: build_variable(edge_names),
    }
    if any("tie" in choice for choice in choices.values()):
        tied_names = {index: ", ".join(choice.get("tie", ())) for index, choice in choices.items()}
        variables[_TIE_VARIABLE] = build_variable(tied_names)
    tuned_names = dict.fromkeys(name for choice in choices.values() for name in choice["values"])
    for name in tuned_names:
        values = {
            index: choice["values"][name]
            for index, choice in choices.items()
            if name in choice["values"]
        }
        variables[f"tuned_{get_result_name(name, layout)}"] = build_variable(values, tuned=1)
    return variables


def get_result_name(name: str, layout: xr.Dataset) -> str:
    """Return a policy parameter's name in the results, where the environment's have priority."""
    is_env_coordinate = name in layout.coords and layout[name].dims != ("policy",)
    return f"policy_{name}" if is_env_coordinate or name in result_schema.RESERVED_NAMES else name


def list_tuning_warnings(results: xr.Dataset) -> list[str]:
    """Return a message for each policy whose tuning chose the end of a list, or found a tie."""
    messages = []
    for variable_name, template in _TUNING_WARNINGS.items():
        if variable_name not in results:
            continue
        for label in results.policy.values:
            entries = list(filter(None, results[variable_name].sel(policy=label).values.flat))
            if not entries:
                continue
            names = dict.fromkeys(name for entry in entries for name in entry.split(", "))
            message = template.format(label=label, names=", ".join(names), cell_count=len(entries))
            messages.append(message)
    return messages


def warn_about_tuning(results: xr.Dataset) -> None:
    for message in list_tuning_warnings(results):
        warnings.warn(message, RepjaxWarning, stacklevel=4)


def count_missing_cells(results: xr.Dataset) -> int:
    """Count the cells that failed or are unfinished."""
    return int(((results.reason != "") & ~results.skipped).sum())
