"""The tables that a sweep prints."""

import pandas as pd
import xarray as xr

from ..analysis.metric_selection import REGRET, list_requested_metrics
from . import tables
from .cells import find_varied_parameters
from .number_format import format_mean_and_error
from .scope import should_test_theorem


def format_results(results: xr.Dataset, metric: str = REGRET) -> str:
    """Format the tuned values and a table of `metric`. Regret is followed by the spec's metrics."""
    sections = []
    if (tuning_table := tables.build_tuning_table(results)) is not None:
        sections.append(f"Tuning chose:\n{tuning_table.to_string(index=False)}")
    for name in [REGRET, *list_requested_metrics(results)] if metric == REGRET else [metric]:
        sections.append(_format_metric_table(results, name))
    return "\n\n".join(sections)


def _format_metric_table(results: xr.Dataset, metric: str) -> str:
    """Format a row for each grid point and policy, with the grid point's policies together."""
    shows_theorem = metric == REGRET and should_test_theorem(results)
    parameter_names = find_varied_parameters(results)
    parameter_count = len(parameter_names)
    labels = list(map(str, results.policy.values))
    mean_rows = tables.build_mean_table(results, shows_theorem, metric).values
    header = [*parameter_names, "policy", f"{metric} "]  # An entry ends with a space or asterisk.
    rows = [
        [*mean_row[:parameter_count], label, entry]
        for mean_row in mean_rows
        for label, entry in zip(labels, mean_row[parameter_count:], strict=True)
    ]
    if len(labels) > 1:
        header.append(f"minus {labels[0]}")
        difference_rows = _build_difference_table(results, metric).values
        entries = [entry for row in difference_rows for entry in ("", *row[parameter_count:])]
        rows = [[*row, entry] for row, entry in zip(rows, entries, strict=True)]
    lines = _align_columns([header, *rows], left_aligned_index=parameter_count)
    if shows_theorem and results.outside_theorem.any():
        lines.append(
            "* outside the theorem's range: N <= d², tau <= r², or an exploration cut short"
        )
    return "\n".join(lines)


def _build_difference_table(results: xr.Dataset, metric: str) -> pd.DataFrame:
    """Return the mean ± standard error of each later policy's paired difference from the first."""

    def format_entry(mean: float, error: float, tolerance: float, pair_count: int) -> str:
        if not pair_count:
            return ""
        if error > tolerance:
            text = format_mean_and_error(mean, error, "+")
        else:
            text = format_mean_and_error(mean, 0, "+") if abs(mean) > tolerance else "0"
        return text + tables.format_seed_count(pair_count, results.sizes["seed"])

    differences, tolerances = tables.compute_differences(results, metric)
    means, errors = tables.compute_mean_and_error(differences)
    pair_counts = differences.count("seed")
    return tables.build_cell_table(results, format_entry, means, errors, tolerances, pair_counts)


def _align_columns(rows: list[list[str]], left_aligned_index: int) -> list[str]:
    """Return a line for each of `rows`. All columns but one are aligned to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            text.ljust(width) if index == left_aligned_index else text.rjust(width)
            for index, (text, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]
