"""Bar charts of one cell's final values."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from . import style
from .cells import CellSelector, format_cell_title, require_variable, select_cell
from .curves import get_diagnostic_label, is_count_diagnostic
from .fonts import with_font_settings
from .scope import RELATIVE_ROUNDING_ERROR
from .style import Width

_PHASE_STYLES = {
    "probing": ("#E69F00", "////"),
    "exploration": ("#33527A", None),
    "commitment": ("#A9C4E4", None),
}
"""The colour and the hatch pattern of each kind of phase."""


@with_font_settings
def plot_phases(
    results: xr.Dataset, *, at: CellSelector = None, ax: Axes | None = None, width: Width = "column"
) -> Axes:
    """Draw each phased policy's mean regret, split by the kind of phase that incurred it.

    Args:
        results: The results of a sweep or of `simulate`.
        at: The cell, as values of the sweep's axes, such as `{"N": 400}`. An omitted axis takes its
            middle value.
        ax: The axes to draw into. If None, a new figure is created.
        width: The new figure's width: "column" (3.25 inches), "page" (6.75), or 2 to 20 inches.

    Returns:
        The axes, with one stacked bar for each phased policy.

    Raises:
        InputError: If `results` has no "regret_by_phase", or `at` or `width` is invalid.
    """
    require_variable(results, "regret_by_phase")
    cell = select_cell(results, at)
    ax = style.prepare_axes(ax, width)
    means = cell.regret_by_phase.mean("seed", skipna=False).dropna("policy")
    rows = np.arange(means.sizes["policy"])
    left_edges = np.zeros(means.sizes["policy"])
    for phase in find_phases_with_regret(cell):
        bar_widths = means.sel(phase=phase).values
        color, hatch = _PHASE_STYLES[phase]
        ax.barh(rows, bar_widths, 0.6, left=left_edges, facecolor=color, hatch=hatch, label=phase)
        left_edges = left_edges + bar_widths
    style.set_row_labels(ax, list(means.policy.values))
    ax.grid(False, axis="y")
    ax.ticklabel_format(axis="x", scilimits=(-3, 4), useMathText=True)
    ax.set_xlabel("mean regret")
    style.add_title_and_legend(ax, format_cell_title(results, cell))
    return ax


def find_phases_with_regret(cell: xr.Dataset) -> list[str]:
    """Return the kinds of phase in which some policy's regret exceeds rounding error."""
    means = abs(cell.regret_by_phase.mean("seed", skipna=False))
    has_regret = means > RELATIVE_ROUNDING_ERROR * means.sum("phase")
    return [phase for phase in _PHASE_STYLES if has_regret.sel(phase=phase).any()]


@with_font_settings
def plot_diagnostic(
    results: xr.Dataset,
    name: str,
    *,
    at: CellSelector = None,
    ax: Axes | None = None,
    width: Width = "column",
) -> Axes:
    """Draw each policy's final diagnostic: the mean, and the central 90 % of the seeds.

    Args:
        results: The results of a sweep or of `simulate`.
        name: The diagnostic, such as "restarts".
        at: The cell, as values of the sweep's axes, such as `{"N": 400}`. An omitted axis takes its
            middle value.
        ax: The axes to draw into. If None, a new figure is created.
        width: The new figure's width: "column" (3.25 inches), "page" (6.75), or 2 to 20 inches.

    Returns:
        The axes, with one row for each policy that records the diagnostic.

    Raises:
        InputError: If `results` has no variable `name`, or `at` or `width` is invalid.
    """
    require_variable(results, name)
    cell = select_cell(results, at)
    ax = style.prepare_axes(ax, width)
    draw_diagnostic_ranges(ax, cell, name, find_policies_with_diagnostic(cell, name))
    return ax


def find_policies_with_diagnostic(cell: xr.Dataset, name: str) -> list[str]:
    return list(cell.policy.values[cell[name].notnull().any("seed")])


def draw_diagnostic_ranges(ax: Axes, cell: xr.Dataset, name: str, row_labels: list[str]) -> None:
    """Draw the mean and the 5–95 % range of diagnostic `name`, for the policies in `row_labels`."""
    for policy_index, label in enumerate(cell.policy.values):
        values = cell[name].sel(policy=label).dropna("seed").values
        if values.size and label in row_labels:
            row = row_labels.index(label)
            color = style.get_color(policy_index)
            ax.hlines(row, *np.quantile(values, [0.05, 0.95]), color=color, lw=5, alpha=0.3)
            ax.plot(
                values.mean(), row, color=color, marker=style.get_marker(policy_index), markersize=4
            )
    ax.update_datalim([(0, 0)])
    if is_count_diagnostic(cell, name):
        ax.update_datalim([(1, 0)])
        style.set_integer_ticks(ax.xaxis)
    ax.autoscale_view()
    style.set_row_labels(ax, row_labels)
    ax.set_xlabel(get_diagnostic_label(name))


@with_font_settings
def plot_spectrum(
    results: xr.Dataset, *, at: CellSelector = None, ax: Axes | None = None, width: Width = "column"
) -> Axes:
    """Draw the fraction of a dataset's squared norm in each principal direction, and its sum.

    A good r is where the cumulative sum levels off.

    Args:
        results: The results of a sweep or of `simulate`.
        at: The cell, as values of the sweep's axes, such as `{"N": 400}`. An omitted axis takes its
            middle value.
        ax: The axes to draw into. If None, a new figure is created.
        width: The new figure's width: "column" (3.25 inches), "page" (6.75), or 2 to 20 inches.

    Returns:
        The axes, with a bar for each direction and a line for the cumulative sum.

    Raises:
        InputError: If `results` has no "spectrum", or `at` or `width` is invalid.
    """
    require_variable(results, "spectrum")
    cell = select_cell(results, at)
    ax = style.prepare_axes(ax, width)
    squared_values = cell.spectrum.dropna("component").values ** 2
    fractions = squared_values / squared_values.sum()
    ranks = np.arange(1, squared_values.size + 1)
    ax.bar(ranks, fractions, color=style.get_color(0), label="per direction")
    ax.plot(ranks, fractions.cumsum(), ".-", color=style.get_color(1), label="cumulative")
    style.set_integer_ticks(ax.xaxis)
    ax.set(xlabel="rank r", ylabel="fraction of the tasks' squared norm", ylim=(0, 1.02))
    style.add_legend(ax)
    return ax
