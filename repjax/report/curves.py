"""Curves over the tasks or the rounds of one cell."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter
from numpy.typing import NDArray

from ..analysis.metric_selection import select_metric
from ..errors import InputError
from . import style
from .cells import (
    CellSelector,
    format_cell_title,
    format_compact,
    get_terminology,
    get_time_axis,
    has_parallel_tasks,
    require_variable,
    select_cell,
)
from .fonts import with_font_settings
from .style import Width

_DIAGNOSTIC_LABELS = {
    "subspace_error": r"subspace error $\Vert\hat B^\top B_\perp\Vert_F$",
    "detection_delay": "detection delay (tasks)",
    "probing_share": "fraction of regret from probing",
}
_MAX_WIDTH_RATIO = 1.125
"""The widest window over the narrowest. Checkpoints are integers, so widths may differ by 1."""


@with_font_settings
def plot_curves(
    results: xr.Dataset,
    *,
    metric: str = "regret",
    at: CellSelector = None,
    ax: Axes | None = None,
    width: Width = "column",
) -> Axes:
    """Draw the mean cumulative regret with 95 % bands, over the tasks or a single task's rounds.

    For parallel tasks it is their sum, over the rounds. For a single sequential task, a policy that
    ran on the task engine shows only its last point. Another metric has no curve within a task, so
    it is drawn at the checkpoints where it is defined.

    Args:
        results: The results of a sweep or of `simulate`.
        metric: The name of the metric or diagnostic whose mean curve is drawn.
        at: The cell, as values of the sweep's axes, such as `{"N": 400}`. An omitted axis takes its
            middle value.
        ax: The axes to draw into. If None, a new figure is created.
        width: The new figure's width: "column" (3.25 inches), "page" (6.75), or 2 to 20 inches.

    Returns:
        The axes, with one line for each policy.

    Raises:
        InputError: If `results` has no curve of `metric`, or `at` or `width` is invalid.

    Examples:
        >>> import repjax
        >>> from matplotlib.figure import Figure
        >>> env = repjax.envs.Subspace(d=3, r=1, N=100, tau=5)
        >>> results = repjax.simulate(repjax.policies.RE(), env, seeds=4)
        >>> ax = repjax.report.plot_curves(results, ax=Figure().subplots())
        >>> ax.get_xlabel(), ax.get_ylabel()
        ('tasks played', 'mean cumulative regret')
    """
    selected_metric = select_metric(results, metric)
    selected_metric.warn_about_undefined_values(stacklevel=3)
    require_variable(results, f"{metric}_curve")
    cell = select_cell(results, at)
    ax = style.prepare_axes(ax, width)
    if not selected_metric.is_regret:
        _draw_checkpoint_curves(ax, results, cell, metric)
        ax.set_ylabel(style.format_statistic_label(metric))
        ax.ticklabel_format(axis="y", scilimits=(-3, 4), useMathText=True)
        style.add_title_and_legend(ax, format_cell_title(results, cell))
        return ax
    if "first_task_curve" in cell and cell.task.max() == 1 and not has_parallel_tasks(cell):
        _draw_mean_curves(ax, cell, "first_task", cell["round"])
        _draw_task_engine_endpoints(ax, cell)
        ax.set(xlabel="rounds played", xlim=(0, None))
        style.set_integer_ticks(ax.xaxis)
        style.add_title_and_legend(ax, format_cell_title(results, cell))
    else:
        plot_over_tasks(results, "regret", at=at, ax=ax)
    _configure_regret_axis(ax, f"mean cumulative {get_terminology(results)['regret']}")
    return ax


@with_font_settings
def plot_over_tasks(
    results: xr.Dataset,
    name: str,
    *,
    at: CellSelector = None,
    ax: Axes | None = None,
    width: Width = "column",
) -> Axes:
    """Draw the mean curve of a diagnostic with 95 % bands, and mark the true switches.

    Args:
        results: The results of a sweep or of `simulate`.
        name: The diagnostic, such as "subspace_error".
        at: The cell, as values of the sweep's axes, such as `{"N": 400}`. An omitted axis takes its
            middle value.
        ax: The axes to draw into. If None, a new figure is created.
        width: The new figure's width: "column" (3.25 inches), "page" (6.75), or 2 to 20 inches.

    Returns:
        The axes, with one line for each policy that records the diagnostic.

    Raises:
        InputError: If `results` has no curve of `name`, or `at` or `width` is invalid.
    """
    require_variable(results, f"{name}_curve")
    cell = select_cell(results, at)
    ax = style.prepare_axes(ax, width)
    _draw_checkpoint_curves(ax, results, cell, name)
    ax.set_ylabel(get_diagnostic_label(name))
    if is_count_diagnostic(cell, name):
        ax.update_datalim([(0, 0), (0, 1)])
        ax.autoscale_view(scalex=False)
        style.set_integer_ticks(ax.yaxis)
    style.add_title_and_legend(ax, format_cell_title(results, cell))
    return ax


@with_font_settings
def plot_regret_per_task(
    results: xr.Dataset, *, at: CellSelector = None, ax: Axes | None = None, width: Width = "column"
) -> Axes:
    """Draw the mean regret of a task against its number. Transfer shows as a decreasing line.

    Above 100 tasks, each point is the mean over a window of tasks, and the windows are equally
    wide. The 95 % bands use the standard deviation of the seeds whose full curves are stored. For
    parallel tasks it is the regret of a round.

    Args:
        results: The results of a sweep or of `simulate`.
        at: The cell, as values of the sweep's axes, such as `{"N": 400}`. An omitted axis takes its
            middle value.
        ax: The axes to draw into. If None, a new figure is created.
        width: The new figure's width: "column" (3.25 inches), "page" (6.75), or 2 to 20 inches.

    Returns:
        The axes, with one line for each policy.

    Raises:
        InputError: If `results` has no "regret_curve", or `at` or `width` is invalid.
    """
    require_variable(results, "regret_curve")
    cell = select_cell(results, at)
    ax = style.prepare_axes(ax, width)
    cell = cell.isel(checkpoint=cell.task.notnull().values)
    windows = cell.isel(checkpoint=select_even_checkpoints(get_time_axis(cell).positions.values))
    window_ends, unit = get_time_axis(windows)
    window_widths = np.diff(window_ends, prepend=0)
    midpoints = window_ends.values - (window_widths - 1) / 2
    for policy_index, label in enumerate(cell.policy.values):
        run = windows.sel(policy=label)
        mean = np.diff(run.regret_curve, prepend=0) / window_widths
        if np.isfinite(mean).any():
            paths = np.diff(run.regret_paths.transpose("path", ...), prepend=0) / window_widths
            std = paths.std(axis=0, ddof=1) if len(paths) > 1 else 0
            standard_error = std / cell.sizes["seed"] ** 0.5
            line_style = style.get_line_style(policy_index, mean.size)
            ax.plot(midpoints, mean, label=style.escape_label(label), **line_style)
            style.draw_confidence_band(ax, midpoints, mean, standard_error, line_style["color"])
    _mark_switches(ax, results, cell)
    style.set_integer_ticks(ax.xaxis)
    window_suffix = (
        f", in windows of {window_widths.mean():,.0f}" if window_widths.max() > 1 else ""
    )
    ax.set(xlabel=unit + window_suffix, xlim=(0, None))
    style.add_title_and_legend(ax, format_cell_title(results, cell))
    _configure_regret_axis(ax, f"mean {get_terminology(results)['regret']} per {unit}")
    return ax


@with_font_settings
def plot_within_task(
    results: xr.Dataset, *, at: CellSelector = None, ax: Axes | None = None, width: Width = "column"
) -> Axes:
    """Draw the mean cumulative regret within the first task and, beside it, within the last.

    It shows only the policies that ran on the round engine, since the task engine skips the rounds.

    Args:
        results: The results of a sweep or of `simulate`.
        at: The cell, as values of the sweep's axes, such as `{"N": 400}`. An omitted axis takes its
            middle value.
        ax: The axes to draw into. If None, a new figure is created.
        width: The new figure's width: "column" (3.25 inches), "page" (6.75), or 2 to 20 inches.

    Returns:
        The axes, with two lines for each such policy.

    Raises:
        InputError: If no policy ran on the round engine, or `at` or `width` is invalid.
    """
    if "regret_last_task_curve" not in results:
        raise InputError(
            'The results have no curve within the last task. Run the sweep with engine = "rounds".'
        )
    cell = select_cell(results, at)
    ax = style.prepare_axes(ax, width)
    N = float(cell["round"].max())
    task_count = float(cell.task.max())
    offset = 1.3 * N  # The x coordinate at which the last task starts.
    _draw_mean_curves(ax, cell, "first_task", cell["round"])
    _draw_mean_curves(ax, cell, "regret_last_task", cell["round"] + offset, show_in_legend=False)
    ax.axvline(offset, color="k", lw=0.8)
    ax.set_xticks([0, N, offset, offset + N], ["0", format_compact(N)] * 2)
    font_size = ax.xaxis.label.get_fontsize()
    transform = ax.get_xaxis_transform()
    for x, heading in ((N / 2, "task 1"), (offset + N / 2, f"task {task_count:,.0f}")):
        ax.text(x, 0.99, heading, transform=transform, ha="center", va="top", fontsize=font_size)
    ax.margins(y=0.15)
    ax.set(xlabel="rounds played in the task", xlim=(0, None))
    style.add_title_and_legend(ax, format_cell_title(results, cell))
    _configure_regret_axis(ax, "mean cumulative regret")
    return ax


@with_font_settings
def plot_subspace_error(
    results: xr.Dataset, *, at: CellSelector = None, ax: Axes | None = None, width: Width = "column"
) -> Axes:
    """Draw the mean ‖B̂ᵀB⊥‖_F after each cycle, with 95 % bands, beside the predicted slope of −½.

    If a policy learns its subspace without cycles, all are drawn against the tasks played.

    Args:
        results: The results of a sweep or of `simulate`.
        at: The cell, as values of the sweep's axes, such as `{"N": 400}`. An omitted axis takes its
            middle value.
        ax: The axes to draw into. If None, a new figure is created.
        width: The new figure's width: "column" (3.25 inches), "page" (6.75), or 2 to 20 inches.

    Returns:
        The axes, with one line for each policy that learns a subspace.

    Raises:
        InputError: If `results` has no "subspace_error_curve", or `at` or `width` is invalid.
    """
    require_variable(results, "subspace_error_curve")
    cell = select_cell(results, at)
    if not is_subspace_learned_in_cycles(cell):
        return plot_over_tasks(results, "subspace_error", at=at, ax=ax, width=width)
    ax = style.prepare_axes(ax, width)
    reference = None  # The cycles and the final error of the first policy that is drawn.
    for policy_index, label in enumerate(cell.policy.values):
        run = cell.sel(policy=label)
        has_estimate = (run.refits_curve >= 1) & run.subspace_error_curve.notnull()
        checkpoint_indices = np.flatnonzero(has_estimate)
        refit_counts = run.refits_curve.values[checkpoint_indices]
        cycles, first_indices = np.unique(refit_counts, return_index=True)
        if cycles.size and _has_cycles(run):
            run = run.isel(checkpoint=checkpoint_indices[first_indices])
            mean = run.subspace_error_curve
            standard_error = run.subspace_error_curve_se
            line_style = style.get_line_style(policy_index, cycles.size)
            ax.plot(cycles, mean, label=style.escape_label(label), **line_style)
            style.draw_confidence_band(ax, cycles, mean, standard_error, line_style["color"])
            reference = reference or (cycles, float(mean[-1]))
    if reference:
        _draw_predicted_slope(ax, *reference)
    ax.set(xlabel="cycle n", ylabel=get_diagnostic_label("subspace_error"))
    style.add_title_and_legend(ax, format_cell_title(results, cell))
    return ax


def select_even_checkpoints(checkpoints: NDArray[np.float64]) -> NDArray[np.intp]:
    """Return the indices of the largest subset of `checkpoints` that gives equally wide windows.

    A mean over a window divides a burst of regret by the window's width, so unequal windows would
    show equal bursts at unequal heights.
    """
    for window_count in range(checkpoints.size, 1, -1):
        ideal_ends = np.linspace(0, checkpoints[-1], window_count + 1)[1:]
        indices = np.abs(checkpoints - ideal_ends[:, None]).argmin(axis=1)
        widths = np.diff(checkpoints[indices], prepend=0)
        if widths.max() <= _MAX_WIDTH_RATIO * widths.min():
            return indices
    return np.array([checkpoints.size - 1])


def is_subspace_learned_in_cycles(cell: xr.Dataset) -> bool:
    """Return whether some policy learns a subspace, and every such policy does so in cycles."""
    runs = (cell.sel(policy=label) for label in cell.policy.values)
    # A policy that is given the true subspace has only rounding error, and does not learn.
    learning_runs = [run for run in runs if run.subspace_error_curve.max() > 1e-5]
    return "refits" in cell and bool(learning_runs) and all(map(_has_cycles, learning_runs))


def _has_cycles(run: xr.Dataset) -> bool:
    """Return whether the refit count is positive and equal in all seeds, and so counts cycles."""
    min_refits = run.refits.min("seed", skipna=False)
    max_refits = run.refits.max("seed", skipna=False)
    return bool(((min_refits == max_refits) & (max_refits > 0)).any())


def is_count_diagnostic(cell: xr.Dataset, name: str) -> bool:
    """Return whether diagnostic `name` is a count, or like the detection delay a mean of counts."""
    is_integer = name in cell and bool((cell[name].fillna(0) % 1 == 0).all())
    return name == "detection_delay" or (is_integer and name not in ("regret", *_DIAGNOSTIC_LABELS))


def get_diagnostic_label(name: str) -> str:
    return _DIAGNOSTIC_LABELS.get(name, name.replace("_", " "))


def _draw_checkpoint_curves(ax: Axes, results: xr.Dataset, cell: xr.Dataset, name: str) -> None:
    time_axis = get_time_axis(cell)
    _draw_mean_curves(ax, cell, name, time_axis.positions)
    _mark_switches(ax, results, cell)
    ax.set(xlabel=f"{time_axis.unit}s played", xlim=(0, None))
    style.set_integer_ticks(ax.xaxis)


def _draw_mean_curves(
    ax: Axes, cell: xr.Dataset, name: str, x: xr.DataArray, show_in_legend: bool = True
) -> None:
    for policy_index, label in enumerate(cell.policy.values):
        run = cell.sel(policy=label)
        mean = run[f"{name}_curve"]
        if point_count := int(mean.count()):
            line_style = style.get_line_style(policy_index, point_count)
            legend_label = style.escape_label(label) if show_in_legend else None
            ax.plot(x, mean, label=legend_label, **line_style)
            style.draw_confidence_band(ax, x, mean, run[f"{name}_curve_se"], line_style["color"])


def _draw_task_engine_endpoints(ax: Axes, cell: xr.Dataset) -> None:
    """Mark the final regret of each policy that has no curve within the task."""
    for policy_index, label in enumerate(cell.policy.values):
        run = cell.sel(policy=label)
        if run.first_task_curve.isnull().all() and run.regret.notnull().all():
            ax.plot(
                run["round"].max(),
                run.regret.mean(),
                style.get_marker(policy_index),
                color=style.get_color(policy_index),
                label=style.escape_label(label),
            )


def _draw_predicted_slope(ax: Axes, cycles: NDArray[Any], final_error: float) -> None:
    """Draw a line of log-log slope −½ through `final_error`, and make the axes logarithmic."""
    predicted_errors = final_error * np.sqrt(cycles[-1] / cycles)
    ax.plot(cycles, predicted_errors, label="slope −½", **style.REFERENCE_LINE_STYLE)
    ax.set(xscale="log", yscale="log" if final_error > 0 else "linear")
    log_axes = (ax.xaxis, ax.yaxis) if final_error > 0 else (ax.xaxis,)
    for axis in log_axes:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axis.set_minor_formatter(NullFormatter())
    if cycles[-1] < 5 * cycles[0]:
        style.set_integer_ticks(ax.xaxis)


def _mark_switches(ax: Axes, results: xr.Dataset, cell: xr.Dataset) -> None:
    label = get_terminology(results)["switch"]
    switch_tasks = cell.task.values[cell.switch == 1] if "switch" in cell.coords else ()
    for index, task in enumerate(switch_tasks):
        ax.axvline(task, color="k", ls=":", lw=0.6, label=label if index == 0 else None)


def _configure_regret_axis(ax: Axes, ylabel: str) -> None:
    ax.set(ylabel=ylabel, ylim=(0, None))
    ax.ticklabel_format(axis="y", scilimits=(-3, 4), useMathText=True)
