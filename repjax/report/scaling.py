"""Plots of the final regret, or another metric, across a sweep's cells."""

import re
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullLocator
from numpy.typing import NDArray

from ..analysis import ScalingFit
from ..analysis.bootstrap import estimate_over_defined_seeds
from ..analysis.bounds import Bound
from ..analysis.compare import get_scaling_axes
from ..analysis.metric_selection import SelectedMetric, select_metric
from ..analysis.parameters import get_cell_parameters, get_configured_parameters, get_table_label
from ..errors import InputError, as_choice
from . import style
from .cells import (
    CellSelector,
    ensure_policy_dim,
    find_varied_parameters,
    format_cell_title,
    format_compact,
    select_cell,
)
from .fonts import with_font_settings
from .style import Width


class _DrawnSlice(NamedTuple):
    """The results along one parameter, with each point's x coordinate, parameter and estimate."""

    results: xr.Dataset
    x: NDArray[Any]
    parameter_values: NDArray[Any]
    estimates: xr.Dataset


@with_font_settings
def plot_regret(
    results: xr.Dataset,
    axis: str,
    *,
    metric: str = "regret",
    at: CellSelector = None,
    fit: ScalingFit | None = None,
    ax: Axes | None = None,
    width: Width = "column",
) -> Axes:
    """Draw each policy's mean `metric` against one parameter, with 95 % bands and a fit's bound.

    Args:
        results: The results of a sweep.
        axis: The parameter on the x axis. It is one that the environment varies, or one that a
            policy's table lists; policies that do not vary it are then horizontal lines.
        metric: The name of the metric or diagnostic on the y axis.
        at: The values of the other axes, such as `{"N": 400}`. An omitted axis takes its middle
            value.
        fit: A result of `fit_scaling`, for `metric`, whose bound is drawn. If it was fitted to a
            quantile, that quantile replaces the mean.
        ax: The axes to draw into. If None, a new figure is created.
        width: The new figure's width: "column" (3.25 inches), "page" (6.75), or 2 to 20 inches.

    Returns:
        The axes, which are logarithmic where the values are positive.

    Raises:
        InputError: If the sweep does not vary `axis`, `fit` is of another metric, or `metric`,
            `at` or `width` is invalid.
    """
    environment_axes = find_varied_parameters(results)
    as_choice("axis", axis, [*environment_axes, *find_policy_axes(results)])
    _select_plotted_metric(results, metric, fit)
    ax = style.prepare_axes(ax, width)
    draw_slice = (
        _draw_along_environment_axis if axis in environment_axes else _draw_along_policy_axis
    )
    cells, x, parameter_values, estimates = draw_slice(ax, results, metric, axis, at, fit)
    is_numeric = parameter_values.dtype.kind in "iuf"
    if is_numeric and np.nanmin(x) > 0:
        ax.set_xscale("log")
    if estimates.value.min() > 0:
        ax.set_yscale("log")
    if np.unique(x).size <= 8 or not is_numeric:
        _set_tick_at_each_value(ax, x, parameter_values)
    elif np.all(x % 1 == 0) and (x.min() <= 0 or x.max() < 10 * x.min()):
        style.set_integer_ticks(ax.xaxis)
    ax.set(
        xlabel=style.get_parameter_label(axis),
        ylabel=style.format_statistic_label(metric, get_fit_quantile(fit)),
    )
    style.add_title_and_legend(ax, format_cell_title(results, cells))
    return ax


def _select_plotted_metric(
    results: xr.Dataset, metric: str, fit: ScalingFit | None
) -> SelectedMetric:
    selected_metric = select_metric(results, metric)
    if fit is not None and fit.metric != metric:
        raise InputError(
            f'metric = "{metric}", but fit is of {fit.metric}. Pass metric="{fit.metric}", or a '
            f"fit of {metric}."
        )
    selected_metric.warn_about_undefined_values(stacklevel=4)
    return selected_metric


def _set_tick_at_each_value(ax: Axes, x: NDArray[Any], parameter_values: NDArray[Any]) -> None:
    tick_labels = [
        style.wrap_label(style.escape_label(format_compact(value)), 0)
        for value in parameter_values.tolist()
    ]
    required_width = np.unique(x).size * (max(map(len, tick_labels)) + 1)
    should_rotate = required_width > style.estimate_width_in_characters(ax, style.FONT_SIZE - 1)
    text_options: Any = {"rotation": 45, "ha": "right"} if should_rotate else {}
    ax.set_xticks(x, tick_labels, **text_options)
    ax.xaxis.set_minor_locator(NullLocator())


def _draw_along_environment_axis(
    ax: Axes, results: xr.Dataset, metric: str, axis: str, at: CellSelector, fit: ScalingFit | None
) -> _DrawnSlice:
    cells = select_cell(results, at, keep_dim=str(results[axis].dims[0]))
    is_numeric = cells[axis].dtype.kind in "iuf"
    if is_numeric:
        cells = cells.sortby(axis)
    parameter_values = cells[axis].values
    x = parameter_values if is_numeric else np.unique(parameter_values, return_inverse=True)[1]
    connect_points = is_numeric and np.unique(x).size == x.size
    estimates = estimate_over_defined_seeds(cells[metric], get_fit_quantile(fit))
    for policy_index, label in enumerate(cells.policy.values):
        _draw_estimate_line(ax, policy_index, label, x, estimates.sel(policy=label), connect_points)
    if fit is not None and fit.verdict is not None:
        label = next(iter(_find_fitted_labels(cells, fit)), cells.policy.values[0])
        parameters = {
            name: coord.values
            for name, coord in get_cell_parameters(cells.sel(policy=label)).items()
        }
        varied_names = {
            name for name in fit._parsed_bound.formula.names if np.ndim(parameters.get(name, 0))
        }
        bound_x = x
        if connect_points and varied_names == {axis} and x[0] > 0:
            # The bound can be evaluated between the grid's points, which gives a smooth line.
            bound_x = np.geomspace(x[0], x[-1], 50)
            parameters[axis] = bound_x
        bound_values = fit._parsed_bound.evaluate_formula(parameters, fit._fitted_constants)
        _draw_bound(ax, fit, bound_x, np.broadcast_to(bound_values, bound_x.shape), connect_points)
    return _DrawnSlice(cells, x, parameter_values, estimates)


def _draw_along_policy_axis(
    ax: Axes, results: xr.Dataset, metric: str, axis: str, at: CellSelector, fit: ScalingFit | None
) -> _DrawnSlice:
    cell = select_cell(results, at)
    estimates = estimate_over_defined_seeds(cell[metric], get_fit_quantile(fit))
    parameter_values = get_configured_parameters(cell)[axis].values
    groups = group_policies_by_axis(cell, axis)
    swept_indices = [index for indices in groups.values() if len(indices) > 1 for index in indices]
    x = np.unique(parameter_values[swept_indices])
    for group_label, indices in groups.items():
        style_index = min(indices)
        if len(indices) > 1:
            group_estimates = estimates.isel(policy=indices)
            _draw_estimate_line(
                ax, style_index, group_label, parameter_values[indices], group_estimates
            )
        else:  # A horizontal line, with the same value at both ends.
            label = cell.policy.values[indices[0]]
            _draw_estimate_line(
                ax, style_index, label, x[[0, -1]], estimates.isel(policy=indices * 2)
            )
    if fit is not None and axis in fit._parsed_bound.formula.names:
        fitted_labels = _find_fitted_labels(cell, fit)
        fitted_groups = [
            indices for indices in groups.values() if cell.policy[indices[-1]] in fitted_labels
        ]
        if fitted_groups:
            indices = fitted_groups[0]
            bound_values = fit._parsed_bound.evaluate_formula(
                get_cell_parameters(cell), fit._fitted_constants
            ).isel(policy=indices)
            _draw_bound(ax, fit, parameter_values[indices], bound_values, connect_points=True)
    return _DrawnSlice(cell, x, x, estimates)


def find_policy_axes(results: xr.Dataset) -> list[str]:
    """Return the numeric parameters for which some policy's table lists several values."""
    parameters = get_configured_parameters(results) if "policy" in results.dims else {}
    return [
        name
        for name in parameters
        if any(len(indices) > 1 for indices in group_policies_by_axis(results, name).values())
    ]


def group_policies_by_axis(results: xr.Dataset, axis: str) -> dict[str, list[int]]:
    """Group the policies whose labels differ only in the parameter `axis`.

    The result maps each label, without that parameter, to policy indices sorted by its value.
    """
    parameters = get_configured_parameters(results)
    labels = list(map(str, results.policy.values))
    axis_values = parameters[axis].values
    # A label shows both `policy_v` and `inner_v` as `v`. So every `v=...` is removed from it, and
    # those other than `axis` are appended again under their full names.
    suffixes = (axis.split("_", count)[-1] for count in range(axis.count("_") + 1))
    all_labels = " ".join(labels)
    short_name = next(
        (suffix for suffix in suffixes if re.search(rf"\b{suffix}=", all_labels)), axis
    )
    colliding_names = [
        name for name in parameters if name != axis and f"_{name}".endswith(f"_{short_name}")
    ]
    pattern = rf"\b{short_name}=[^,()]*"
    groups = defaultdict(list)
    for index, label in enumerate(labels):
        group_label = re.sub(rf", {pattern}|{pattern}, |\({pattern}\)", "", label)
        if len(re.findall(pattern, label)) > 1:
            for name in colliding_names:
                group_label += f", {name}={format_compact(parameters[name].values[index])}"
        if not np.isfinite(axis_values[index]):
            # The policy lacks the parameter. The space keeps it out of a group of the same name.
            group_label = f"{label} "
        groups[group_label].append(index)
    return {
        group_label: sorted(indices, key=lambda index: axis_values[index])
        for group_label, indices in groups.items()
    }


def _draw_estimate_line(
    ax: Axes,
    style_index: int,
    label: str,
    x: Any,
    estimates: xr.Dataset,
    connect_points: bool = True,
) -> None:
    line_style: Any = style.get_line_style(style_index) | ({} if connect_points else {"ls": ""})
    ax.plot(x, estimates.value, label=style.escape_label(label), **line_style)
    if connect_points:
        ax.fill_between(
            x, estimates.low, estimates.high, color=line_style["color"], alpha=0.2, lw=0
        )
    else:
        ax.vlines(x, estimates.low, estimates.high, color=line_style["color"])


def _draw_bound(ax: Axes, fit: ScalingFit, x: Any, bound_values: Any, connect_points: bool) -> None:
    line_style = style.REFERENCE_LINE_STYLE | ({} if connect_points else {"ls": "", "marker": "_"})
    positive_values = np.where(np.asarray(bound_values) > 0, bound_values, np.nan)
    label = style.escape_label(f"bound fitted to {fit.policy}")
    ax.plot(x, positive_values, label=label, **line_style)


@with_font_settings
def plot_collapse(
    results: xr.Dataset,
    *,
    metric: str = "regret",
    fit: ScalingFit | None = None,
    ax: Axes | None = None,
    width: Width = "column",
) -> Axes:
    """Draw every cell's mean `metric` against the value of a bound in that cell.

    A policy that follows the bound lies on the diagonal. A hollow marker is a cell outside the
    bound's range.

    Args:
        results: The results of a sweep.
        metric: The name of the metric or diagnostic on the y axis.
        fit: A result of `fit_scaling` for `metric`, whose bound, constants and quantile are used.
            If None, the bound is the paper's on regret, with constants of 1.
        ax: The axes to draw into. If None, a new figure is created.
        width: The new figure's width: "column" (3.25 inches), "page" (6.75), or 2 to 20 inches.

    Returns:
        The log-log axes, with one marker for each policy and cell.

    Raises:
        InputError: If the bound is the paper's and `results` lacks d, r, N or tau, if `metric` is
            not regret and `fit` has no bound on it, or if `metric` or `width` is invalid.
    """
    results = ensure_policy_dim(results)
    selected_metric = _select_plotted_metric(results, metric, fit)
    bound = fit._parsed_bound if fit else Bound.from_text(None, None, metric)
    if bound.is_absent:
        raise InputError(
            f'metric = "{metric}" has no default bound, since the paper\'s is on regret. Pass '
            f'fit=fit_scaling(results, metric="{metric}", bound=...).'
        )
    constants = fit._fitted_constants if fit else None
    if not bound.is_custom:
        get_scaling_axes(results)  # Raises if a coordinate of the paper's bound is missing.
    parameters = get_cell_parameters(results)
    estimates = estimate_over_defined_seeds(selected_metric.values, get_fit_quantile(fit))
    bound_values = xr.DataArray(bound.evaluate_formula(parameters, constants))
    estimates["bound"] = bound_values.where((bound_values > 0) & (bound_values < np.inf))
    estimates["is_in_range"] = bound.compute_cell_mask(results, parameters)
    ax = style.prepare_axes(ax, width)
    for policy_index, label in enumerate(results.policy.values):
        cells = estimates.sel(policy=[label]).to_dataframe().dropna(subset=["bound", "value"])
        if cells.empty:
            continue
        color = style.get_color(policy_index)
        ax.vlines(cells["bound"], cells["low"], cells["high"], color=color, lw=0.8)
        ax.scatter(
            cells["bound"],
            cells["value"],
            s=10,
            marker=style.get_marker(policy_index),
            facecolors=np.where(cells["is_in_range"], color, "white").tolist(),
            edgecolors=color,
            linewidths=0.6,
            alpha=0.8,
            label=style.escape_label(label),
        )
    min_bound = float(estimates["bound"].min())
    max_bound = float(estimates["bound"].max())
    diagonal = [min_bound, max_bound]
    diagonal_label = style.escape_label(f"{metric} = bound")
    ax.plot(diagonal, diagonal, label=diagonal_label, **style.REFERENCE_LINE_STYLE)
    ax.set(
        xscale="log",
        yscale="log",
        xlabel=_format_bound_label(ax, bound, constants),
        ylabel=style.format_statistic_label(metric, get_fit_quantile(fit)),
    )
    if max_bound > 4 * min_bound:  # More tick labels between the powers of ten would overlap.
        ax.xaxis.set_minor_locator(LogLocator(subs=(2, 5)))
    style.add_legend(ax)
    return ax


def _format_bound_label(ax: Axes, bound: Bound, constants: list[float] | None) -> str:
    """Return what fits `ax`: the formula on one line, one term a line, or a generic label."""
    max_characters = style.estimate_width_in_characters(ax, style.get_label_font_size(ax))
    terms = [f"${term}$" for term in bound.format_latex_terms(constants)]
    estimated_length = len(bound.format_text()) + 6 * len(terms)
    if estimated_length <= max_characters:
        return " + ".join(terms)
    if len(terms) <= 4 and estimated_length <= max_characters * len(terms) * 0.8:
        return "\n+ ".join(terms)
    return "fitted bound"


def get_fit_quantile(fit: ScalingFit | None) -> float | None:
    """Return the quantile that `fit` used, or None for the mean. A figure shows that statistic."""
    return None if fit is None else fit.quantile


def _find_fitted_labels(results: xr.Dataset, fit: ScalingFit) -> list[str]:
    """Return the label of the fitted policy, or all labels of the fitted policy table."""
    labels = list(map(str, results.policy.values))
    if fit.policy in labels:
        return [fit.policy]
    return [label for label in labels if get_table_label(label) == fit.policy]
