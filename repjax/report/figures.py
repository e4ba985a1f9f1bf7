"""The figures that a report shows, with their captions."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..analysis import ScalingFit
from ..analysis.metric_selection import REGRET, get_statistic_name, list_requested_metrics
from ..sweep.store.report_files import FigureName
from . import bars, curves, style
from .cells import (
    CellSelector,
    find_varied_parameters,
    format_cell_title,
    get_time_axis,
    has_parallel_tasks,
    select_cell,
)
from .scaling import (
    find_policy_axes,
    get_fit_quantile,
    group_policies_by_axis,
    plot_collapse,
    plot_regret,
)
from .scope import group_covarying_parameters, has_variation
from .style import Width

_DETECTION_DIAGNOSTICS = (
    "restarts",
    "detection_delay",
    "false_alarms",
    "missed_switches",
    "probing_share",
)
_DIAGNOSTIC_CURVE_CAPTIONS: dict[FigureName, str] = {
    "estimated_rank": "The mean rank in use, with 95 % bands.",
    "subspace_error": "Error of the subspace in use, with 95 % bands. A gap means that no seed "
    "had an estimate.",
    "estimated_clusters": "The number of clusters that a policy has formed, with 95 % bands.",
    "cluster_agreement": "The adjusted Rand index between the estimated and true clusters.",
}


class ReportFigure(NamedTuple):
    name: FigureName | None
    """The stem of its files in `figures/`, or None if only the page shows it."""
    caption: str
    figure: Figure


def generate_figures(
    results: xr.Dataset,
    fit: ScalingFit | None,
    width: Width | None,
    uses_paper_bound: bool = False,
    metric: str = REGRET,
) -> Iterator[ReportFigure | str]:
    """Yield each figure for which `results` has data, or a sentence if its values are constant.

    `fit` gives the bound to draw, and `uses_paper_bound` says whether the report tests the paper's.
    A report of regret also shows the diagnostics and the spec's metrics. Others show only `metric`.
    """
    yield from _generate_scaling_figures(results, metric, fit, width)
    if fit is not None and fit.verdict is not None:
        caption = (
            f"Every cell against the bound fitted to {fit.policy}. A policy that follows the "
            "bound lies on the diagonal. A hollow marker is a cell outside the bound's range."
        )
        figure = _draw_figure(plot_collapse, results, width, metric=metric, fit=fit)
        yield ReportFigure("collapse", caption, figure)
    if metric != REGRET:
        yield _draw_metric_in_cell(results, metric, width)
        return
    yield from _generate_regret_figures(results, width, uses_paper_bound)
    for name in list_requested_metrics(results):
        scaling_items = _generate_scaling_figures(results, name, None, width)
        for item in (*scaling_items, _draw_metric_in_cell(results, name, width)):
            yield item if isinstance(item, str) else item._replace(name=None)


def _draw_figure(
    plot: Callable[..., Axes], results: xr.Dataset, width: Width | None, **options: Any
) -> Figure:
    figure = style.create_figure(width or "column")
    plot(results, ax=figure.subplots(), **options)
    return figure


def _select_max_tau(results: xr.Dataset) -> dict[str, Any]:
    return {"tau": results.tau.values.max()} if "tau" in results.dims else {}


def _draw_metric_in_cell(results: xr.Dataset, metric: str, width: Width | None) -> ReportFigure:
    """Draw the curve of `metric`, or its final values if it is defined at only one checkpoint."""
    at = _select_max_tau(results)
    cell = select_cell(results, at)
    if f"{metric}_curve" in cell and cell[f"{metric}_curve"].count("checkpoint").max() > 1:
        caption = f"The mean {metric} during a run, with 95 % bands."
        figure = _draw_figure(curves.plot_curves, results, width, metric=metric, at=at)
        return ReportFigure("curves", caption, figure)
    figure = _draw_figure(bars.plot_diagnostic, results, width, name=metric, at=at)
    (ax,) = figure.axes
    ax.set_xlabel(style.escape_label(metric))
    style.add_title_and_legend(ax, format_cell_title(results, cell))
    caption = f"The final {metric}. Markers are means; bars span the central 90 % of the seeds."
    return ReportFigure("curves", caption, figure)


def _generate_regret_figures(
    results: xr.Dataset, width: Width | None, uses_paper_bound: bool
) -> Iterator[ReportFigure | str]:
    """Yield the figures of one cell's regret and diagnostics."""
    at = _select_max_tau(results)
    cell = select_cell(results, at)
    has_switches = np.any(cell.coords.get("switch") == 1)

    def has_values(name: str) -> bool:
        return name in cell and bool(cell[name].notnull().any())

    def draw_figure(
        name: FigureName, caption: str, plot: Callable[..., Axes], /, **options: Any
    ) -> ReportFigure:
        return ReportFigure(name, caption, _draw_figure(plot, results, width, **options))

    if has_values("regret_curve"):
        caption = "Cumulative regret, with 95 % bands."
        yield draw_figure("curves", caption, curves.plot_curves, at=at)
    if has_values("regret_curve") and cell.task.max() > 1 and not has_parallel_tasks(cell):
        caption = "Regret per task, with 95 % bands. Transfer shows as a decreasing line."
        yield draw_figure("per_task", caption, curves.plot_regret_per_task, at=at)
        if has_values("regret_last_task_curve") and get_time_axis(cell).unit == "task":
            caption = "Regret within the first and last tasks, for policies on the round engine."
            yield draw_figure("within_task", caption, curves.plot_within_task, at=at)
    if has_values("regret_by_phase") and len(bars.find_phases_with_regret(cell)) > 1:
        caption = "Mean regret by kind of phase."
        yield draw_figure("phases", caption, bars.plot_phases, at=at)
    if has_values("spectrum"):
        caption = "The spectrum of the tasks. A good r is where the line levels off."
        yield draw_figure("spectrum", caption, bars.plot_spectrum, at=at)
    if "restarts" in results and "switch" in results.coords:
        detection_at = at if has_switches else _find_cell_with_max_switches(results) | at
        yield from _generate_detection_figure(results, detection_at, width or "page")
    for name, caption in _DIAGNOSTIC_CURVE_CAPTIONS.items():
        if not has_values(f"{name}_curve"):
            continue
        if not has_variation(cell[f"{name}_curve"], "checkpoint", scale=1):
            yield _describe_constant_curve(cell, name)
        elif (
            uses_paper_bound
            and name == "subspace_error"
            and not has_switches
            and curves.is_subspace_learned_in_cycles(cell)
        ):
            caption = (
                "Error of the estimated subspace after each cycle, with 95 % bands. The proof of "
                "the bound predicts a slope of −½; the dashed line has that slope, and passes "
                "through the last point."
            )
            yield draw_figure(name, caption, curves.plot_subspace_error, at=at)
        else:
            yield draw_figure(name, caption, curves.plot_over_tasks, name=name, at=at)


def _find_cell_with_max_switches(results: xr.Dataset) -> dict[str, Any]:
    switch_counts = results.switch.sum("checkpoint")
    cell_index = np.unravel_index(switch_counts.values.argmax(), switch_counts.shape)
    return {
        str(dim): switch_counts[dim][index].item()
        for dim, index in zip(switch_counts.dims, cell_index, strict=True)
    }


def _describe_constant_curve(cell: xr.Dataset, name: str) -> str:
    values_by_label = cell[f"{name}_curve"].max("checkpoint").dropna("policy").to_series()
    descriptions = [f"{round(value, 4):g} for {label}" for label, value in values_by_label.items()]
    return f"The {name.replace('_', ' ')} stays at {', '.join(descriptions)}."


def _generate_scaling_figures(
    results: xr.Dataset, metric: str, fit: ScalingFit | None, width: Width | None
) -> Iterator[ReportFigure | str]:
    """Yield figures with a panel for each parameter that changes `metric`.

    Parameters whose values correspond one to one share a panel.
    """
    environment_groups = group_covarying_parameters(
        {name: results[name] for name in find_varied_parameters(results)}
    )
    policy_axes = find_policy_axes(results)
    statistic = get_statistic_name(metric, get_fit_quantile(fit))

    def has_effect_on_metric(parameter: str) -> bool:
        if parameter in environment_groups:
            dim = str(results[parameter].dims[0])
            return has_variation(select_cell(results, keep_dim=dim)[metric].mean("seed"), dim)
        means = select_cell(results)[metric].mean("seed")
        groups = group_policies_by_axis(results, parameter).values()
        return any(has_variation(means.isel(policy=indices), "policy") for indices in groups)

    no_effect_names = [
        name for name in (*environment_groups, *policy_axes) if not has_effect_on_metric(name)
    ]
    if names := [name for name in environment_groups if name not in no_effect_names]:
        caption = (
            f"The final {statistic} against each parameter, with the others fixed at the values "
            "in the titles. Bands are 95 % intervals, often thinner than the line."
        )
        for name in names:
            if covarying_names := environment_groups[name]:
                caption += f" The panel of {name} also represents {', '.join(covarying_names)}."
        yield ReportFigure(
            "scaling", caption, _draw_scaling_panels(results, metric, names, fit, width)
        )
    if names := [name for name in policy_axes if name not in no_effect_names]:
        caption = f"The final {statistic} against the policies' parameters, with 95 % bands."
        yield ReportFigure(
            "policy_keys", caption, _draw_scaling_panels(results, metric, names, fit, width)
        )
    if no_effect_names and results[metric].notnull().all():
        joined_names = " or ".join(no_effect_names)
        yield f"In the middle of the grid, {metric} does not change with {joined_names}."


def _create_panel_grid(
    panel_count: int, column_count: int, width: Width, row_height: float
) -> tuple[Figure, list[Axes]]:
    row_count = math.ceil(panel_count / column_count)
    figure = style.create_figure(width, row_height * row_count)
    panels = list(figure.subplots(row_count, column_count, sharey=True, squeeze=False).ravel())
    for ax in panels[panel_count:]:
        ax.remove()
    return figure, panels[:panel_count]


def _draw_scaling_panels(
    results: xr.Dataset,
    metric: str,
    parameters: list[str],
    fit: ScalingFit | None,
    width: Width | None,
) -> Figure:
    """Draw `metric` against each of `parameters`, with a shared legend."""
    panel_count = len(parameters)
    width = width or ("page" if panel_count > 1 else "column")
    column_count = min(panel_count, int(style.to_inches(width) / 1.6))
    row_height = 2.2 if panel_count <= column_count else 1.8
    figure, panels = _create_panel_grid(panel_count, column_count, width, row_height)
    for panel_index, (parameter, ax) in enumerate(zip(parameters, panels, strict=True)):
        plot_regret(results, parameter, metric=metric, fit=fit, ax=ax)
        if panel_index % column_count:
            ax.set_ylabel("")
    if panel_count > 1:
        style.add_shared_legend(figure)
    return figure


def _generate_detection_figure(
    results: xr.Dataset, at: CellSelector, width: Width
) -> Iterator[ReportFigure | str]:
    """Yield a sentence on the detection diagnostics that are all 0, and a figure of the others."""
    cell = select_cell(results, at)
    row_labels = bars.find_policies_with_diagnostic(cell, "restarts")
    recorded_names = [name for name in _DETECTION_DIAGNOSTICS if cell[name].notnull().any()]
    zero_names = [name for name in recorded_names if not cell[name].fillna(0).any()]
    nonzero_names = [name for name in recorded_names if name not in zero_names]
    if zero_names:
        zero_labels = ", ".join(map(curves.get_diagnostic_label, zero_names))
        yield f"These diagnostics are 0 in every seed: {zero_labels}."
    if not nonzero_names:
        return
    width_inches = style.to_inches(width)
    column_count = min(len(nonzero_names), 3) if width_inches > 5 else 1
    lines_per_label = 1 + max(map(len, row_labels)) // 16
    row_height = 0.6 + 0.14 * lines_per_label * len(row_labels)
    figure, panels = _create_panel_grid(len(nonzero_names), column_count, width, row_height)
    for name, ax in zip(nonzero_names, panels, strict=True):
        bars.draw_diagnostic_ranges(style.prepare_axes(ax), cell, name, row_labels)
    title = style.escape_label(format_cell_title(results, cell))
    figure.suptitle(style.wrap_label(title, 14 * width_inches), fontsize=style.FONT_SIZE)
    caption = (
        "Detection of the switches. Markers are means; bars span the central 90 % of the "
        "seeds. The first restart after a switch detects it, and any other is a false alarm."
    )
    yield ReportFigure("detection", caption, figure)
