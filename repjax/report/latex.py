"""Tables as LaTeX, which require the package booktabs."""

import textwrap
from collections.abc import Iterable
from typing import Any

import numpy as np
import xarray as xr

from ..analysis import ScalingFit
from ..analysis.metric_selection import REGRET, select_metric
from ..analysis.typeset import format_latex_name, format_latex_number
from .cells import ensure_policy_dim, find_varied_parameters, format_compact
from .escaping import escape_latex
from .number_format import format_mean_and_error
from .tables import compare_policies, flatten_cells, format_seed_count, list_cell_parameters

# The capacity of a page of LaTeX's article class at 10 points.
_PAGE_WIDTH_CHARACTERS = 64
_PAGE_HEIGHT_LINES = 36

_MAX_LABEL_CHARACTERS = 30
"""A longer label wraps."""


def latex_table(results: xr.Dataset, *, metric: str = "regret") -> str:
    r"""Format `comparison_table` as a booktabs tabular, or as several if one would not fit a page.

    The page is that of LaTeX's `article` at 10 points, estimated as 64 characters wide. Labels wrap
    and are escaped: Greek letters, accents and common symbols are typeset, and any other character
    appears as its code point, such as `[U+4E2D]`. An error or a difference under a millionth of the
    mean is rounding error, so the tables omit such an error, and count such a difference as 0. An
    entry that omits NaN seeds states how many seeds it uses.

    Args:
        results: The results of a sweep or of `simulate`.
        metric: The name of the metric or diagnostic to tabulate.

    Returns:
        LaTeX source in ASCII, which requires only the package booktabs.

    Raises:
        InputError: If `metric` is unknown, or no policy has it.

    Examples:
        >>> import xarray as xr
        >>> from repjax.report import latex_table
        >>> regret = [[1.0, 2.0, 3.0], [11.0, 12.5, 12.5]]
        >>> results = xr.Dataset({"regret": (("policy", "seed"), regret)}, {"policy": ["a", "b"]})
        >>> for line in latex_table(results).splitlines():
        ...     if "&" in line:
        ...         print(line)
        Policy & Regret \\
        a & {\boldmath$2.00 \pm 0.58$} \\
        b & $12.00 \pm 0.50$ \\
    """
    results = ensure_policy_dim(results)
    selected_metric = select_metric(results, metric)
    selected_metric.warn_about_undefined_values()
    comparison = compare_policies(selected_metric)
    means = flatten_cells(results, comparison["mean"])
    errors = flatten_cells(results, comparison["error"])
    is_bold = flatten_cells(results, comparison["bold"])
    with np.errstate(invalid="ignore"):
        entry_texts = np.vectorize(format_mean_and_error, [object])(means, errors)
    seed_count = results.sizes["seed"]
    counts = flatten_cells(results, selected_metric.values.count("seed"))
    suffixes = np.where(counts, np.vectorize(format_seed_count, [object])(counts, seed_count), "")
    entries = np.vectorize(_format_mean_entry, [object])(entry_texts, is_bold) + suffixes

    cells = list_cell_parameters(results)
    parameter_names = find_varied_parameters(results)
    labels = list(map(str, results.policy.values))
    header_rows = [
        [f"${format_latex_name(name)}$", *(_format_parameter_value(cell[name]) for cell in cells)]
        for name in parameter_names
    ]
    body_rows = [[_wrap_text(label), *row] for label, row in zip(labels, entries, strict=True)]

    max_label_length = max(len(escape_latex(text)) for text in (*labels, *parameter_names))
    first_column_width = min(max_label_length, _MAX_LABEL_CHARACTERS)
    header_texts = [
        format_compact(value)[:_MAX_LABEL_CHARACTERS] for cell in cells for value in cell.values()
    ]
    typeset_texts = [text.replace("e-", "·10^-") for text in (entry_texts + suffixes).flat]
    column_width = 3 + max(map(len, [*typeset_texts, *header_texts]))
    max_columns = max((_PAGE_WIDTH_CHARACTERS - first_column_width) // column_width, 1)

    title = ""
    if not header_rows:
        header_rows = [["Policy", "Regret" if metric == REGRET else _wrap_text(metric)]]
    elif metric != REGRET:
        title = _wrap_text(f"Mean {metric}", 60)
    tabulars = _paginate_table("r", header_rows, body_rows, max_columns, title)
    comment = (
        f"% Mean {escape_latex(metric)} and its standard error over {seed_count} seeds. Bold: the "
        "least, and those that a paired t-test at 5% cannot separate from it.\n"
        "% Needs \\usepackage{booktabs}.\n"
    )
    return comment + tabulars


def _format_mean_entry(text: str, is_bold: bool) -> str:
    if text == "nan":
        return "--"
    formula = r" \pm ".join(
        format_latex_number(part).replace(",", "{,}") for part in text.split(" ± ")
    )
    return rf"{{\boldmath${formula}$}}" if is_bold else f"${formula}$"


def _format_parameter_value(value: Any) -> str:
    text = format_compact(value)
    is_power_of_ten = value != text and not text.isascii()  # It has a superscript exponent.
    return f"$10^{{{np.log10(value):.0f}}}$" if is_power_of_ten else _wrap_text(text, alignment="r")


def format_exponents_table(fits: Iterable[ScalingFit]) -> str:
    """Return LaTeX for any bound, followed by a tabular of exponents for each of `fits`."""
    fits = list(fits)
    axes = list(dict.fromkeys(axis for fit in fits for axis in fit.power_law))
    header_rows = [["Exponent of", *(f"${format_latex_name(axis)}$" for axis in axes)]]

    def format_fit(fit: ScalingFit) -> str:
        body_rows = []
        for row_name, exponents in fit._format_exponent_rows().items():
            exponents_by_axis = dict(zip(fit.power_law, exponents, strict=True))
            entries = [_format_exponent(exponents_by_axis.get(axis)) for axis in axes]
            body_rows.append([_wrap_text(row_name, 13), *entries])
        title = _wrap_text(fit.policy, 60)
        return _paginate_table("c", header_rows, body_rows, max_columns=4, title=title)

    comment = "% Exponents with 95% bootstrap intervals. Needs \\usepackage{booktabs}.\n"
    heading = f"{{\\raggedright {_format_heading(fits[0])}\\par}}\\nopagebreak\\medskip\n"
    tabulars = "".join(map(format_fit, fits))
    return comment + heading + "{\\setlength{\\tabcolsep}{2.5pt}%\n" + tabulars + "}\n"


def _format_heading(fit: ScalingFit) -> str:
    statistic = escape_latex(fit._statistic_name)
    if fit.verdict is None:
        return f"Power law of the {statistic}"
    formula = " + ".join(fit._parsed_bound.format_latex_terms())
    if fit.metric != REGRET:
        return f"Bound on the {statistic}: ${formula}$"
    quantile_suffix = "" if fit.quantile is None else f" on the {fit.quantile:g} quantile"
    return f"Bound{quantile_suffix}: ${formula}$"


def _format_exponent(exponent: Any) -> str:
    """Format the value of `exponent` above its interval, or a dash if it is missing."""
    text = f"${exponent}$".replace("~", r"{\approx}").replace(" [", "$\n\\scriptsize$[")
    return _stack_lines(text.split("\n"), "c") if exponent else "--"


def _wrap_text(text: str, max_characters: int = _MAX_LABEL_CHARACTERS, alignment: str = "l") -> str:
    if "U+" in escape_latex(text):  # A code point is as wide as ten characters.
        max_characters //= 10
    lines = textwrap.wrap(text, max_characters)
    return _stack_lines(list(map(escape_latex, lines)), alignment)


def _stack_lines(lines: list[str], alignment: str) -> str:
    text = r"\\ ".join(lines)
    if len(lines) <= 1:
        return text
    return rf"\begin{{tabular}}[t]{{@{{}}{alignment}@{{}}}}{text}\end{{tabular}}"


def _paginate_table(
    alignment: str,
    header_rows: list[list[str]],
    body_rows: list[list[str]],
    max_columns: int,
    title: str = "",
) -> str:
    """Split a table into tabulars that each fit a page.

    Each repeats `header_rows` and the first column, and has up to `max_columns` other columns.
    """
    lines_per_row = 1 + max(row[0].count(r"\\ ") for row in body_rows)
    max_rows = max(_PAGE_HEIGHT_LINES // lines_per_row - len(header_rows), 1)
    tabulars = []
    for column_start in range(1, len(header_rows[0]), max_columns):
        columns = slice(column_start, column_start + max_columns)
        header = [[row[0], *row[columns]] for row in header_rows]
        for row_start in range(0, len(body_rows), max_rows):
            body = [[row[0], *row[columns]] for row in body_rows[row_start : row_start + max_rows]]
            tabulars.append(_format_tabular(alignment, header, body, title))
    return "".join(tabulars)


def _format_tabular(
    alignment: str, header_rows: list[list[str]], body_rows: list[list[str]], title: str
) -> str:
    column_count = len(header_rows[0])
    if title:
        header_rows = [[rf"\multicolumn{{{column_count}}}{{l}}{{{title}}}"], *header_rows]
    return (
        f"\\noindent\\begin{{tabular}}{{l{alignment * (column_count - 1)}}}\n\\toprule\n"
        + _format_rows(header_rows)
        + "\\midrule\n"
        + _format_rows(body_rows)
        + "\\bottomrule\n\\end{tabular}\\par\\medskip\n"
    )


def _format_rows(rows: list[list[str]]) -> str:
    return "".join(" & ".join(row) + " \\\\\n" for row in rows)
