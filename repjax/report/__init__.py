"""Plots, tables and the HTML report.

Every plot returns matplotlib axes. It draws into any `ax`, or else creates a figure for print whose
`width` is "column" (3.25 inches), "page" (6.75) or a number of inches. Plotting sets matplotlib's
`pdf.fonttype` and `ps.fonttype` to 42, so that a saved figure has no Type 3 fonts.
"""

from .bars import plot_diagnostic, plot_phases, plot_spectrum
from .curves import (
    plot_curves,
    plot_over_tasks,
    plot_regret_per_task,
    plot_subspace_error,
    plot_within_task,
)
from .latex import latex_table
from .page import write_report
from .scaling import plot_collapse, plot_regret
from .tables import comparison_table
from .trajectory import plot_trace

__all__ = [
    "comparison_table",
    "latex_table",
    "plot_collapse",
    "plot_curves",
    "plot_diagnostic",
    "plot_over_tasks",
    "plot_phases",
    "plot_regret",
    "plot_regret_per_task",
    "plot_spectrum",
    "plot_subspace_error",
    "plot_trace",
    "plot_within_task",
    "write_report",
]
