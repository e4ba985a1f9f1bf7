"""The figures' shared style: sizes for print, and lines that stay distinct in greyscale."""

import math
import textwrap
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.ticker import MaxNLocator, NullLocator, StrMethodFormatter
from matplotlib.transforms import offset_copy

from ..analysis.metric_selection import get_statistic_name
from ..analysis.typeset import SYMBOLS
from ..errors import as_choice, as_number
from .fonts import resolve_font_families

Width = Literal["column", "page"] | float
WIDTHS_IN_INCHES = {"column": 3.25, "page": 6.75}
"""The widths of a two-column paper."""

COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#7F3C8D", "#666666")
"""Based on the palette of Okabe and Ito, which stays distinct under colour blindness."""
MARKERS = "os^Dv<>PX"
DASH_PATTERNS = (
    (),
    (4, 1.5),
    (1, 1.2),
    (5, 1.2, 1, 1.2),
    (8, 1.5),
    (2, 2.5),
    (4, 1, 1, 1, 1, 1),
    (8, 1, 3, 1),
)
REFERENCE_LINE_STYLE: Any = {"color": "k", "ls": "--", "lw": 0.7}

Z_SCORE_95 = 1.96
"""The half-width of a 95 % confidence band, in standard errors."""

FONT_SIZE = 8
"""The font size of axis labels, in points."""

_POINTS_PER_INCH = 72
_LEGEND_HANDLE_CHARACTERS = 7
"""The width of a legend entry's handle and padding."""
_MANAGED_FIGURE_GID = "repjax"
"""Marks a figure that this module created, and whose fonts and height it may therefore set."""
_PARAMETER_LABELS = {"d": "dimension d", "r": "rank r", "N": "rounds per task N", "tau": "tasks τ"}


def to_inches(width: Width) -> float:
    if isinstance(width, str):
        return WIDTHS_IN_INCHES[as_choice("width", width, WIDTHS_IN_INCHES)]
    return as_number("width", width, 2, 20)


def create_figure(
    width: Width, height: float | None = None, figure_factory: Any = Figure
) -> Figure:
    """Create a managed figure: its text is sized for print, and it grows to fit its legend."""
    width_inches = to_inches(width)
    height_inches = height or min(0.7 * width_inches, 3)
    figure = figure_factory(figsize=(width_inches, height_inches), dpi=150, layout="constrained")
    figure.set_gid(_MANAGED_FIGURE_GID)
    return figure


def prepare_axes(ax: Axes | None, width: Width = "column") -> Axes:
    """Apply the shared style to `ax`, or if it is None to the axes of a new figure of `width`."""
    if ax is None:
        from matplotlib import pyplot  # Imported lazily, since the import selects a backend.

        ax = create_figure(width, figure_factory=pyplot.figure).subplots()
    if ax.figure.get_gid() == _MANAGED_FIGURE_GID:
        ax.tick_params(which="both", labelsize=FONT_SIZE - 1)
        for axis in (ax.xaxis, ax.yaxis):
            axis.label.set_fontsize(FONT_SIZE)
            axis.get_offset_text().set_fontsize(FONT_SIZE - 1)
    else:  # The existing text objects were created under the user's rcParams.
        font_families = resolve_font_families()
        for text in (ax.title, *ax.xaxis.findobj(Text), *ax.yaxis.findobj(Text)):
            text.set(usetex=False, parse_math=True, fontfamily=font_families)
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(alpha=0.25, linewidth=0.5)
    ax.set_axisbelow(True)
    return ax


def set_integer_ticks(axis: Axis) -> None:
    axis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    if axis.get_scale() == "log":
        axis.set_major_formatter(StrMethodFormatter("{x:.0f}"))
        axis.set_minor_locator(NullLocator())


def get_color(index: int) -> str:
    return COLORS[index % len(COLORS)]


def get_marker(index: int) -> str:
    return MARKERS[index % len(MARKERS)]


def get_line_style(index: int, point_count: int = 0) -> dict[str, Any]:
    """Return the style of line `index`. Above 12 points, it gets only a few staggered markers."""
    dashes = DASH_PATTERNS[(index + index // len(DASH_PATTERNS)) % len(DASH_PATTERNS)]
    return {
        "color": get_color(index),
        "ls": (0, dashes) if dashes else "-",
        "lw": 1.1,
        "marker": get_marker(index),
        "markersize": 3.5,
        "markevery": (0.03 * (index % 8) + 0.03, 0.25) if point_count > 12 else None,
    }


def get_parameter_label(parameter: str) -> str:
    return _PARAMETER_LABELS.get(parameter, SYMBOLS.get(parameter, parameter))


def get_label_font_size(ax: Axes) -> float:
    return float(ax.xaxis.label.get_fontsize())


def escape_label(label: Any) -> str:
    """Escape `label`, so that matplotlib neither parses it as math nor omits it from a legend."""
    text = str(label).replace("$", r"\$")
    return " " + text if text.startswith("_") else text


def format_statistic_label(metric: str, quantile: float | None = None) -> str:
    """Return the axis label of a metric's mean or `quantile`, wrapped to a panel's height."""
    return wrap_label(escape_label(get_statistic_name(metric, quantile)), 28)


def wrap_label(escaped_label: str, max_characters: float) -> str:
    """Wrap `escaped_label`, without a line break in "name = value" or in an escaped dollar sign."""
    protected_text = escaped_label.replace(" = ", "\0=\0").replace(r"\$", "\1")
    line_width = max(int(max_characters), 12)
    wrapped_text = textwrap.fill(protected_text, line_width, max_lines=5, placeholder="…")
    return wrapped_text.replace("\0", " ").replace("\1", r"\$")


def estimate_width_in_characters(ax: Axes, font_size: float) -> float:
    return ax.bbox.width / ax.figure.dpi * _POINTS_PER_INCH / (0.58 * font_size)


def add_title_and_legend(ax: Axes, title: str) -> None:
    font_size = get_label_font_size(ax)
    max_characters = estimate_width_in_characters(ax, font_size)
    ax.set_title(wrap_label(escape_label(title), max_characters), fontsize=font_size)
    add_legend(ax)


def set_row_labels(ax: Axes, labels: list[str]) -> None:
    """Label the y ticks from the top down. A managed figure with one panel is resized to fit."""
    font_size = get_label_font_size(ax)
    max_characters = estimate_width_in_characters(ax, font_size) / 2
    tick_labels = [wrap_label(escape_label(label), max_characters) for label in labels]
    row_count = len(tick_labels)
    ax.set_yticks(range(row_count), tick_labels)
    ax.set_ylim(max(row_count, 1) - 0.5, -0.5)
    if _can_resize_figure(ax):
        lines_per_row = max((label.count("\n") + 1.6 for label in tick_labels), default=1)
        figure: Any = ax.figure
        figure.set_figheight(0.9 + row_count * lines_per_row * 1.05 * font_size / _POINTS_PER_INCH)


def draw_confidence_band(ax: Axes, x: Any, mean: Any, standard_error: Any, color: str) -> None:
    mean = np.asarray(mean)
    margin = Z_SCORE_95 * np.nan_to_num(np.asarray(standard_error))
    ax.fill_between(x, mean - margin, mean + margin, color=color, alpha=0.2, lw=0)


def add_legend(ax: Axes, **options: Any) -> None:
    """Add a legend: below the axes if it would cover them and the layout can make space there."""
    handles, labels = ax.get_legend_handles_labels()
    if not labels:
        return
    figure: Any = ax.figure
    font_size = 0.9 * get_label_font_size(ax)
    max_characters = estimate_width_in_characters(ax, font_size)
    is_large = len(labels) > 4 or max(map(len, labels)) > max_characters / 2
    labels, layout_options = _compute_legend_layout(labels, max_characters, font_size)
    if _can_resize_figure(ax) or (is_large and figure.get_layout_engine() and not options):
        xaxis_bbox: Any = ax.xaxis.get_tightbbox()
        offset_points = (ax.bbox.y0 - xaxis_bbox.y0) / figure.dpi * _POINTS_PER_INCH + 2
        transform = offset_copy(ax.transAxes, figure, y=-offset_points, units="points")
        options = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "bbox_transform": transform}
    else:
        layout_options["ncols"] = 1
    legend_artist = ax.legend(handles, labels, **layout_options | options)
    if _can_resize_figure(ax):
        _extend_figure_height(figure, legend_artist)


def add_shared_legend(figure: Figure) -> None:
    """Replace the panels' legends with one legend below all of them."""
    handles_by_label: dict[str, Any] = {}
    for ax in figure.axes:
        if panel_legend := ax.get_legend():
            panel_legend.remove()
        handles, labels = ax.get_legend_handles_labels()
        handles_by_label |= dict(zip(labels, handles, strict=True))
    font_size = 0.9 * get_label_font_size(figure.axes[0])
    max_characters = figure.get_figwidth() * _POINTS_PER_INCH / (0.6 * font_size)
    labels, layout_options = _compute_legend_layout(
        list(handles_by_label), max_characters, font_size
    )
    layout_options["loc"] = "outside lower center"
    legend_artist = figure.legend(handles_by_label.values(), labels, **layout_options)
    _extend_figure_height(figure, legend_artist)


def _compute_legend_layout(
    labels: list[str], max_characters: float, font_size: float
) -> tuple[list[str], dict[str, Any]]:
    """Return the wrapped labels, and the options that fit a legend into `max_characters`."""
    labels = [wrap_label(label, max_characters - _LEGEND_HANDLE_CHARACTERS) for label in labels]
    max_line_length = max(len(line) for label in labels for line in label.split("\n"))
    max_columns = max(int(max_characters // (max_line_length + _LEGEND_HANDLE_CHARACTERS)), 1)
    row_count = math.ceil(len(labels) / max_columns)
    column_count = math.ceil(len(labels) / row_count)
    spacing = {"handlelength": 2.8, "handletextpad": 0.5, "columnspacing": 1, "borderpad": 0}
    return labels, spacing | {"ncols": column_count, "fontsize": font_size, "frameon": False}


def _can_resize_figure(ax: Axes) -> bool:
    """Return whether `ax` is the only panel of a managed figure."""
    return ax.figure.get_gid() == _MANAGED_FIGURE_GID and len(ax.figure.axes) == 1


def _extend_figure_height(figure: Figure, artist: Any) -> None:
    figure.set_figheight(figure.get_figheight() + artist.get_window_extent().height / figure.dpi)
