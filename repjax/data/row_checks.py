"""Detecting rows that may not be data: a numeric header, units, or a total.

An ambiguous row is rejected, with the parameter that resolves the ambiguity.
"""

import re
from typing import Any

import numpy as np
import pandas as pd

from ..errors import InputError, format_brief
from .cells import ID_HEADER_PATTERN, VALUE_PATTERN, is_number, is_summary_label
from .column_inference import Matrix, is_index_header
from .layout import Row
from .reader import Table
from .sources import File

_FRACTIONAL_PATTERN = re.compile(r".*[.,]\d*[1-9]\d*")


def has_numeric_header(rows: list[Row]) -> bool:
    """Return whether a first row of numbers is a header, as pandas and spreadsheets write one."""
    first_row, *body = (row.cells[: row.width] for row in rows)
    if not body:
        return False
    if is_index_header(first_row[0]):
        if any(_FRACTIONAL_PATTERN.fullmatch(cells[0]) for cells in body):
            return False
        return all(name.isdecimal() or ID_HEADER_PATTERN.fullmatch(name) for name in first_row[1:])
    default_header = [str(index) for index in range(len(first_row))]
    if len(first_row) <= 2 or first_row != default_header:
        return False
    return not any(_is_integer_literal(cell) for cells in body for cell in cells)


def _is_integer_literal(cell: str) -> bool:
    return cell.lstrip("+-").isdecimal()


def check_units_row(table: Table, parameter_template: str) -> None:
    """Reject a first row below the header that has text where all later rows have numbers.

    `parameter_template` formats a line number as the parameter that starts the data there.
    """
    if not table.header or len(table.sample) < 2:
        return
    columns = (table.get_sample_column(index) for index in range(len(table.names)))
    first_cells = [first_cell for first_cell, *body in columns if all(map(is_number, body))]
    # A dash is the unit of a dimensionless column.
    units = [
        cell for cell in first_cells if cell in ("-", "–", "—") or not VALUE_PATTERN.fullmatch(cell)
    ]
    has_empty_cell = "" in table.sample[0].cells[: len(table.names)]
    number_count = sum(map(is_number, first_cells))
    if not units or (len(units) <= number_count and not has_empty_cell):
        return
    cause = f"has {format_brief(units[0])} above a column of numbers, so it may hold units"
    if not isinstance(table.source, File):
        raise InputError(f"row 1 {cause}. Pass `table.iloc[1:]`, which leaves it out.")
    line = table.sample[0].line
    header_line = table.header.line
    raise InputError(
        f"line {line} {cause}. {parameter_template.format(line + 1)} leaves it out, and keeps line "
        f"{header_line} as the header. If line {header_line} is a title, insert an empty line "
        "below it."
    )


def check_summary_labels(
    table: Table, unselected_columns: pd.DataFrame, content: Any, lines_parameter: str
) -> None:
    """Reject a row that is labelled as a total. If `content` is a DataFrame, only its last row."""
    if isinstance(content, pd.DataFrame):
        for label in map(str, [content.index[-1], *unselected_columns.iloc[-1]]):
            if is_summary_label(label):
                raise InputError(
                    f"ends with a row labelled {format_brief(label)}. Drop or rename that row."
                )
        return
    for (row_index, _), cell in unselected_columns.stack().items():
        if is_summary_label(str(cell).strip()):
            line = table.find_line_number(row_index)
            cause = f"is labelled {format_brief(cell)}"
            raise _make_ambiguous_line_error(table, line, cause, lines_parameter)


def check_first_row(
    table: Table, column_indices: list[int], values: Matrix, lines_parameter: str
) -> None:
    """Reject a first row that may be a header, in a table without one."""
    if table.header:
        return
    first_row = table.sample[0]
    id_headers = list(filter(ID_HEADER_PATTERN.fullmatch, first_row.cells))
    if id_headers:
        cause = f"has {format_brief(id_headers[0])}, so it may be a header or data"
        raise _make_ambiguous_line_error(table, first_row.line, cause, lines_parameter)
    first_values = values[0]
    if min(values.shape) <= 1 or first_values[0] < 0:
        return
    columns = map(table.get_sample_column, column_indices)
    is_integer = np.array([list(map(_is_integer_literal, cells)) for cells in columns]).T
    steps = np.diff(first_values)
    is_integer_row = is_integer[0].all()
    is_counter = (
        is_integer_row and (steps == 1).all() and (first_values[0] <= 1 or len(first_values) > 2)
    )
    is_only_integer_row = is_integer_row and (steps > 0).all() and not is_integer[1:].any()
    if is_counter or is_only_integer_row or first_values.min() > 10 * np.abs(values[1:]).max() > 0:
        cause = "may be a header or data"
        raise _make_ambiguous_line_error(table, first_row.line, cause, lines_parameter)


def check_last_row(table: Table, values: Matrix, lines_parameter: str) -> None:
    """Reject a last row that is the sum or the mean of the others."""
    other_rows = values[:-1]
    if len(other_rows) < 2 or np.isin(values, (-1, 0, 1)).all():
        return
    column_ranges = np.ptp(other_rows, axis=0)
    if not column_ranges.any():
        return
    tolerance = 1e-3 * column_ranges + 1e-12 * np.abs(values[-1])
    summaries = [other_rows.sum(axis=0)]
    if len(other_rows) > 2:
        summaries.append(other_rows.mean(axis=0))
    if any((np.abs(values[-1] - summary) <= tolerance).all() for summary in summaries):
        line = max(row.line for row in table.iter_rows() if row.width and not row.is_comment)
        cause = "is the sum or the mean of the others"
        raise _make_ambiguous_line_error(table, line, cause, lines_parameter)


def _make_ambiguous_line_error(
    table: Table, line: int, cause: str, lines_parameter: str
) -> InputError:
    first_line = table.sample[0].line
    remaining_lines = [first_line, line - 1] if line > first_line else [line + 1]
    return InputError(
        f"line {line} {cause}. Say which lines hold data: {lines_parameter} = {remaining_lines} "
        f"leaves it out, and {lines_parameter} = [{first_line}] keeps it."
    )
