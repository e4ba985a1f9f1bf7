"""Plotting functions and the figure directory that the experiments share."""

from pathlib import Path
from typing import Any

import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter, NullLocator

from repjax.analysis import mean_interval
from repjax.report import style
from repjax.report.cells import format_compact

FIGURE_DIRECTORY = Path(__file__).parents[1] / "docs/figures"


class _DecimalLogFormatter(LogFormatter):
    """Formats a tick as 0.02 instead of 2 × 10⁻²."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        return f"{x:g}" if super().__call__(x, pos) else ""


def create_panels(panel_count: int) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(9.6, 3.2), layout="constrained")
    axes = [style.prepare_axes(ax) for ax in figure.subplots(1, panel_count, squeeze=False)[0]]
    for ax in axes:
        ax.set_prop_cycle(color=style.COLORS)
    return figure, axes


def plot_mean(ax: Axes, x: Any, values: xr.DataArray, label: str | None = None) -> None:
    """Plot the mean of `values` over seeds with its 95 % interval, on logarithmic axes."""
    mean = mean_interval(values)
    series_index = len(ax.containers)
    error_bars = (mean.value - mean.low).clip(0), (mean.high - mean.value).clip(0)
    line_style = {
        "color": style.get_color(series_index),
        "marker": style.get_marker(series_index),
        "markersize": 4,
    }
    ax.errorbar(x, mean.value, error_bars, label=label, **line_style)
    ax.set(xscale="log", yscale="log")
    ax.yaxis.set_minor_formatter(_DecimalLogFormatter(minor_thresholds=(1.2, 0.5)))
    if len(x) <= 6:
        rounded_ticks = [float(f"{float(value):.3g}") for value in x]
        ax.set_xticks(x, [format_compact(tick) for tick in rounded_ticks])
        ax.xaxis.set_minor_locator(NullLocator())


def plot_reference_slope(ax: Axes, x: Any, last_y: float, slope: float) -> None:
    """Plot a power law of exponent `slope` through the point (`x[-1]`, `last_y`)."""
    x_limits = [float(x[0]), float(x[-1])]
    y_limits = [float(last_y) * (x_limit / x_limits[1]) ** slope for x_limit in x_limits]
    ax.plot(x_limits, y_limits, "k--", lw=1, label=f"slope {slope:g}")


def save_figure(figure: Figure, name: str) -> None:
    figure.savefig(FIGURE_DIRECTORY / f"{name}.png", dpi=150)
