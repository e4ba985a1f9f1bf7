"""The plot of one replicate's trajectory, round by round."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from ..errors import InputError
from . import style
from .fonts import with_font_settings
from .style import Width

_MAX_DRAWN_ROUNDS = 2000
_MAX_TASKS_WITH_BOUNDARIES = 40
"""Above this number of tasks, the lines between them are omitted."""


@with_font_settings
def plot_trace(trace: xr.Dataset, *, width: Width = "page") -> list[Axes]:
    """Draw the actions, the rewards and the cumulative regret of one replicate.

    The tasks are concatenated. Above 2000 rounds, an evenly spaced subset is drawn.

    Args:
        trace: The result of `repjax.trace`, with `action` [task, round, d], and `reward` and
            `regret` [task, round].
        width: The figure's width: "column" (3.25 inches), "page" (6.75), or 2 to 20 inches.

    Returns:
        The axes of the actions, of the rewards and of the regret.

    Raises:
        InputError: If `trace` lacks "action" or the dimension "round", or `width` is invalid.
    """
    from matplotlib import pyplot  # Imported lazily, since the import selects a backend.

    if not (isinstance(trace, xr.Dataset) and "action" in trace and "round" in trace.dims):
        raise InputError(
            'plot_trace takes the result of repjax.trace: a dataset with the variable "action" '
            'and the dimension "round".'
        )
    if "task" not in trace.dims:
        trace = trace.drop_vars("task", errors="ignore").expand_dims("task")
    trace = trace.transpose("task", "round", ...)
    rounds_per_task = trace.sizes["round"]
    round_count = trace.reward.size
    sample_positions = np.linspace(0, round_count - 1, min(round_count, _MAX_DRAWN_ROUNDS))
    round_indices = np.unique(sample_positions.round().astype(int))
    figure = style.create_figure(width, 4.5, pyplot.figure)
    panels = [style.prepare_axes(ax) for ax in figure.subplots(3, sharex=True)]
    action_ax, reward_ax, regret_ax = panels

    actions = trace.action.values.reshape(round_count, -1)[round_indices].T
    color_limit = np.nan_to_num(np.abs(actions)).max() or 1.0
    extent: Any = (0.5, round_count + 0.5, len(actions) + 0.5, 0.5)
    colormap = pyplot.get_cmap("RdBu_r").with_extremes(bad="black")
    image = action_ax.imshow(
        actions,
        colormap,
        aspect="auto",
        interpolation="none",
        vmin=-color_limit,
        vmax=color_limit,
        extent=extent,
    )
    colorbar = figure.colorbar(image, ax=action_ax, pad=0.01)
    colorbar.ax.tick_params(labelsize=style.FONT_SIZE - 1)
    action_ax.set(ylabel="action coordinate")
    action_ax.grid(False)

    rewards = trace.reward.values.ravel()[round_indices]
    reward_ax.plot(round_indices + 1, rewards, ".", ms=2, color=style.get_color(0))
    reward_ax.set(ylabel="reward")

    cumulative_regret = trace.regret.values.cumsum(dtype=float)[round_indices]
    regret_ax.plot(round_indices + 1, cumulative_regret, color=style.get_color(1))
    xlabel = "rounds, tasks concatenated" if rounds_per_task < round_count else "rounds"
    regret_ax.set(xlabel=xlabel, ylabel="cumulative regret")

    for axis in (action_ax.yaxis, regret_ax.xaxis):
        style.set_integer_ticks(axis)
    if trace.sizes["task"] <= _MAX_TASKS_WITH_BOUNDARIES:
        for ax in panels:
            for task_end in range(rounds_per_task, round_count, rounds_per_task):
                ax.axvline(task_end + 0.5, **style.REFERENCE_LINE_STYLE)
    return panels
