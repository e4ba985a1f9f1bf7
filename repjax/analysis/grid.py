"""The cells that a fit uses, as flat arrays."""

import re
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from ..errors import PYTHON_HINT_PREFIX, InputError, format_value
from .bootstrap import FloatArray, compute_statistic
from .bounds import Bound
from .compare import get_scaling_axes
from .metric_selection import REGRET, SelectedMetric, get_statistic_name, select_metric
from .parameters import get_cell_parameters, get_derived_quantities, get_tuned_values
from .theory import AXES

_NESTED_NUMBER = re.compile(r"=[-+.\de]+(?=[,)])")
"""A number in the label of an inner policy or a prior. It is a separate axis with its own name."""
_LOG_STEP = 1e-5
"""The step in ln x of the finite differences that give the bound's local exponents."""


class Grid(NamedTuple):
    axes: list[str]
    log_axes: FloatArray
    """The logarithm of each axis [cells, axes]."""
    terms: FloatArray
    """The bound's terms with constants 1 [cells, terms]."""
    exponents: FloatArray
    """The local exponent of each term along each axis [cells, terms, axes]."""
    observations: FloatArray
    """The metric of each seed [cells, seeds]."""
    cell_indices: NDArray[np.intp]
    """The flat index of each cell in the results."""
    excluded_cell_count: int


def make_grid(
    results: xr.Dataset, bound: Bound, quantile: float | None = None, metric: str = REGRET
) -> Grid:
    """Select the cells of `results` in which `bound` is tested, and the axes of the fit."""
    selected_metric = select_metric(results, metric)
    cells = selected_metric.has_result
    if not bound.is_custom:
        get_scaling_axes(results)  # Raises if a coordinate is missing.
    parameters = {
        name: array for name, array in get_cell_parameters(results).items() if array.notnull().any()
    }
    bound.check_names(parameters)

    seeds_last = selected_metric.values.transpose(*cells.dims, ...).values
    observations = seeds_last.reshape(cells.size, -1).astype(float)
    condition = xr.DataArray(bound.where(parameters) if bound.where else True)
    satisfies_condition = _flatten_over_cells(condition, cells)
    if not satisfies_condition.any():
        raise InputError(f'where = "{bound.where}" holds in no cell. Loosen it.')
    is_applicable = _flatten_over_cells(bound.compute_cell_mask(results, parameters), cells)
    has_results = satisfies_condition & cells.values.ravel()
    is_used = has_results & is_applicable
    if selected_metric.is_regret:
        is_used &= np.isfinite(observations).all(axis=1)
        is_used[is_used] = compute_statistic(observations[is_used], quantile) > 0
    else:
        _require_logarithms(selected_metric, observations, is_used, quantile)
    cell_indices = np.flatnonzero(is_used)
    observations = observations[is_used]
    values = {
        name: _flatten_over_cells(array, cells)[is_used].astype(float)
        for name, array in parameters.items()
    }

    # A derived quantity that the bound names replaces the parameters that determine it. No other
    # derived quantity is an axis.
    bound_names = set(bound.formula.names)
    derived_names = get_derived_quantities(results).keys()
    replacements = [values[name] for name in derived_names if name in bound_names]
    replaced_names = set()
    for name, coordinate in cells.coords.items():
        labels = _flatten_over_cells(coordinate, cells)[is_used]
        if name not in bound_names and any(_is_one_to_one(labels, x) for x in replacements):
            replaced_names.add(str(name))
    tuned_names = {
        name for name, tuned in get_tuned_values(results).items() if tuned.notnull().any()
    }
    excluded_names = tuned_names | replaced_names | (derived_names - bound_names)
    axes = _select_axes(values, bound_names, excluded_names) if bound.is_custom else list(AXES)

    if bound.is_custom and "r" in axes and "d" in bound_names and "r" not in bound_names:
        # r cannot exceed d, so such a bound applies to the worst r, and has no slope along r.
        axes.remove("r")
        replaced_names.add("r")
        statistics = compute_statistic(observations, quantile)
        worst_cells = _find_worst_cells(statistics, [values[axis] for axis in axes])
        observations = observations[worst_cells]
        cell_indices = cell_indices[worst_cells]
        values = {name: column[worst_cells] for name, column in values.items()}

    _reject_unmodelled_coordinates(
        cells, is_used if bound.is_custom else has_results, {*axes, *replaced_names}, bound
    )
    if not is_used.any():
        advice = " within the theorem's range. Sweep cells with N > d² and tau > r²."
        raise InputError(f"No cell has a positive {metric}{'.' if bound.is_custom else advice}")
    if bound.is_absent and not axes:
        raise InputError(
            f"No numeric key varies over the selected cells with results, so {metric} has no "
            "exponents. Sweep more values of a key."
        )

    terms = _evaluate_terms(bound, values, len(observations))
    _require_positive_terms(bound, terms, values)
    log_axes, exponents = _compute_local_exponents(bound, terms, values, axes)
    return Grid(axes, log_axes, terms, exponents, observations, cell_indices, int(np.sum(~is_used)))


def format_cell(metric: SelectedMetric, cell_index: int) -> str:
    """Format the policy and the varied parameters of the cell with the flat index `cell_index`."""
    cells = metric.has_result
    assignments = [
        f"{name} = {format_value(_flatten_over_cells(coordinate, cells).tolist()[cell_index])}"
        for name, coordinate in cells.coords.items()
        if name == "policy" or (coordinate.ndim and name != "cell")
    ]
    return ", ".join(assignments) or "the only cell"


def _require_logarithms(
    metric: SelectedMetric,
    observations: FloatArray,
    is_used: NDArray[np.bool_],
    quantile: float | None,
) -> None:
    """Raise unless each used row of `observations` [cells, seeds] has a positive statistic.

    Omitting such a cell or seed would select on the outcome, and so bias the exponents.
    """
    for cell_index in np.flatnonzero(is_used).tolist():
        cell_values = observations[cell_index]
        if invalid_count := np.sum(~np.isfinite(cell_values)):
            raise InputError(
                f'metric = "{metric.name}" is NaN or infinite in {invalid_count:,} of the '
                f"{cell_values.size:,} seeds at {format_cell(metric, cell_index)}, and a fit needs "
                f"every seed. Exclude such cells with `where`. {PYTHON_HINT_PREFIX} you can also "
                "give those seeds a value with fillna."
            )
        if (statistic := compute_statistic(cell_values, quantile)) <= 0:
            advice = ""
            if statistic == 0:
                advice = ", or run more seeds" if quantile is None else ", or raise `quantile`"
            raise InputError(
                f"The {get_statistic_name(metric.name, quantile)} is {statistic:zg} at "
                f"{format_cell(metric, cell_index)}, and a fit needs its logarithm. Exclude the "
                f"cells where it is not positive with `where`{advice}."
            )


def _flatten_over_cells(array: xr.DataArray, cells: xr.DataArray) -> NDArray[Any]:
    """Broadcast `array` to the dimensions of `cells`, and flatten it."""
    return array.variable.set_dims(dict(cells.sizes)).values.ravel()


def _is_one_to_one(labels: NDArray[Any], values: FloatArray) -> bool:
    label_texts = list(map(str, labels))
    value_texts = [f"{value:.9g}" for value in values]
    pairs = set(zip(label_texts, value_texts, strict=True))
    return len(set(label_texts)) == len(set(value_texts)) == len(pairs)


def _select_axes(
    values: dict[str, FloatArray], bound_names: set[str], excluded_names: set[str]
) -> list[str]:
    """Return the parameters that the bound names or the sweep varies, those in `AXES` first."""
    axes = [
        name
        for name, column in values.items()
        if np.isfinite(column).all()
        and (name in bound_names or len(set(column)) > 1)
        and name not in excluded_names
    ]
    return [name for name in AXES if name in axes] + [name for name in axes if name not in AXES]


def _find_worst_cells(statistics: FloatArray, axis_values: list[FloatArray]) -> NDArray[np.intp]:
    """Return the index of the largest statistic in each group of cells with equal `axis_values`."""
    descending_order = np.argsort(-statistics, kind="stable")
    points = np.column_stack(axis_values)[descending_order]
    _, first_indices = np.unique(points, axis=0, return_index=True)
    return np.sort(descending_order[first_indices])


def _reject_unmodelled_coordinates(
    cells: xr.DataArray, cell_mask: NDArray[np.bool_], modelled_names: set[str], bound: Bound
) -> None:
    """Raise if a coordinate outside `modelled_names` varies over the cells in `cell_mask`."""
    for name, coordinate in cells.coords.items():
        labels = {str(label) for label in _flatten_over_cells(coordinate, cells)[cell_mask]}
        if bound.is_custom:
            labels = {_NESTED_NUMBER.sub("=", label) for label in labels}
        if name not in (*modelled_names, "cell", "policy") and len(labels) > 1:
            model = "a power law" if bound.is_absent else "the bound"
            raise InputError(
                f"The results also vary {name}, which {model} does not model. "
                "Sweep again with one value of it, which recomputes nothing. "
                f"{PYTHON_HINT_PREFIX} narrow it with results.sel({coordinate.dims[0]}=...)."
            )


def _evaluate_terms(bound: Bound, values: dict[str, FloatArray], cell_count: int) -> FloatArray:
    columns = [np.broadcast_to(term(values), cell_count) for term in bound.formula.terms]
    return np.column_stack(columns)


def _require_positive_terms(bound: Bound, terms: FloatArray, values: dict[str, FloatArray]) -> None:
    is_valid = (terms > 0) & np.isfinite(terms)
    if is_valid.all():
        return
    cell_index, term_index = np.argwhere(~is_valid)[0]
    term = bound.formula.terms[term_index]
    assignments = ", ".join(
        f"{name} = {format_value(values[name][cell_index].item())}" for name in term.names
    )
    location = f" at {assignments}" if assignments else ""
    raise InputError(
        f"bound has the term {term}, which is {terms[cell_index, term_index]:g}{location}. "
        "Each term must be positive and finite: rewrite it, or exclude cells with `where`."
    )


def _compute_local_exponents(
    bound: Bound, terms: FloatArray, values: dict[str, FloatArray], axes: list[str]
) -> tuple[FloatArray, FloatArray]:
    """Return `Grid.log_axes`, and `Grid.exponents` by forward differences along them."""
    cell_count = len(terms)
    log_axes = np.empty((cell_count, len(axes)))
    exponents = np.empty((*terms.shape, len(axes)))
    for axis_index, axis in enumerate(axes):
        offset = _compute_axis_offset(values[axis])
        log_axes[:, axis_index] = np.log(values[axis] + offset)
        perturbed_values = values | {axis: np.exp(log_axes[:, axis_index] + _LOG_STEP) - offset}
        with np.errstate(all="ignore"):
            perturbed_terms = _evaluate_terms(bound, perturbed_values, cell_count)
            exponents[..., axis_index] = np.log(perturbed_terms / terms) / _LOG_STEP
    return log_axes, np.nan_to_num(exponents)


def _compute_axis_offset(values: FloatArray) -> float:
    """An axis that reaches 0 has no logarithm, so it is shifted to start at its smallest step."""
    if values.min() > 0:
        return 0.0
    steps = np.diff(np.unique(values))
    smallest_step = steps.min() if steps.size else 1.0
    return smallest_step - values.min()
